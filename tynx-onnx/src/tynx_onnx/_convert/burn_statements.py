"""Each statement as a Rust expression over Burn's tensors.

Burn has no rank 0, so a 0-d value is held with the shape `[1]`, and it broadcasts only between
equal ranks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

from tynx import float32
from tynx.extend import DType
from tynx.extend.graph import Statement, Value
from tynx.extend.sizes import Shape, is_dynamic, same
from tynx_onnx._convert import forms, helpers, sizes
from tynx_onnx._convert.body import Body, call, float_text
from tynx_onnx._convert.burnpack import dtype_variant
from tynx_onnx._convert.layers import operands
from tynx_onnx._convert.sizes import ATOM, PRODUCT, SUM, UNARY, Code

_OPERATORS = {"add": ("+", SUM), "sub": ("-", SUM), "mul": ("*", PRODUCT), "div": ("/", PRODUCT)}
_METHODS = frozenset(
    {"abs", "exp", "log", "log1p", "sqrt", "sin", "cos", "tanh", "erf", "floor", "round"}
)
_COMPARISONS = {
    "eq": ("equal", "equal"),
    "ne": ("not_equal", "not_equal"),
    "lt": ("lower", "greater"),
    "le": ("lower_equal", "greater_equal"),
}
_PAIRS = {"maximum": "max_pair", "minimum": "min_pair", "atan2": "atan2", "matmul": "matmul"}
_UPDATES = {"set": "Assign", "add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}


def rank(value: Value) -> int:
    return max(len(value.shape), 1)


def kind(dtype: DType) -> str:
    """What follows the rank in a tensor's type."""
    return "" if dtype.is_floating_point else ", Bool" if dtype == "bool" else ", Int"


def tensor_type(value: Value) -> str:
    return f"Tensor<{rank(value)}{kind(value.dtype)}>"


def array(items: Iterable[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


def creation_options(dtype: str, device: str) -> str:
    return device if dtype in ("float32", "bool") else f"({device}, DType::{dtype_variant(dtype)})"


class BurnBody(Body):
    width = 100 - len("        let  = ;")
    rust = True

    def write_stored(self, value: Value) -> Code:
        return Code(f"self.{self.layers.path(value)}.val()")

    def write_size_of(self, value: str, axis: int) -> Code:
        return Code(f"{value}.dims()[{axis}]")

    def write(self, statement: Statement) -> Code:
        if any(
            same(size, 0)
            for value in (*statement.inputs, *statement.outputs)
            for size in value.shape
        ):
            raise self.network.refusal(statement, "Burn's backends differ on empty tensors")
        if layer := self.layers.applied.get(statement.outputs[0]):
            return call(f"self.{layer.name}.forward", self.operand(operands(statement)[0]))
        if statement.name in _OPERATORS:
            return self._operator(statement)
        if statement.name in _COMPARISONS:
            return self._comparison(statement)
        if statement.name in _METHODS:
            return self._method(statement.inputs[0], statement.name)
        if statement.name in _PAIRS:
            return self._pair(statement, _PAIRS[statement.name])
        if statement.name in ("relu", "relu6", "silu", "sigmoid", *helpers.CELLS):
            return call(statement.name, *map(self.operand, statement.inputs))
        method: Callable[..., Code] | None = getattr(self, f"_write_{statement.name}", None)
        if method is None:
            raise self.network.refusal(statement, f"Burn has no exact {statement.name}")
        return method(statement, *statement.inputs, **statement.settings)

    # Numbers and sizes

    def size(self, size: int) -> Code:
        text, names = self.size_source(size)
        if sizes.is_plain(text):
            return sizes.spelled(text, {key: Code(name) for key, name in names.items()}, True)
        return Code(f"{self._signed(size).at(UNARY)} as usize", PRODUCT)

    def _signed(self, size: int) -> Code:
        text, names = self.size_source(size)
        codes = {key: Code(f"{name} as i64", PRODUCT) for key, name in names.items()}
        return sizes.spelled(text, codes, True)

    def _shape(self, shape: Shape) -> str:
        return array(self.size(size).text for size in shape or (1,))

    def _literal(self, number: Any, dtype: DType) -> Code:
        if is_dynamic(number):
            return self._signed(number)
        if dtype == "bool":
            return Code(str(bool(number)).lower())
        if not dtype.is_floating_point:
            text = (
                f"{number}{'' if abs(number) < 1 << 31 else 'i64' if number < 1 << 63 else 'u64'}"
            )
        elif math.isfinite(number):
            text = float_text(number, dtype)
        else:
            text = {"nan": "f64::NAN", "inf": "f64::INFINITY"}.get(str(number), "f64::NEG_INFINITY")
        return Code(text, UNARY if text.startswith("-") else ATOM)

    def _number(self, value: Value) -> Code | None:
        number = self.number(value)
        return None if number is None else self._literal(number, value.dtype)

    def _write_full(self, statement: Statement, shape: Shape, value: Any, dtype: DType) -> Code:
        constructor = f"Tensor::<{max(len(shape), 1)}{kind(dtype)}>"
        text, options = self._literal(value, dtype).text, creation_options(dtype, "&device")
        if name := {"0": "zeros", "0.0": "zeros", "1": "ones", "1.0": "ones"}.get(text):
            return call(f"{constructor}::{name}", self._shape(shape), options)
        return call(f"{constructor}::full", self._shape(shape), text, options)

    def _write_arange(self, statement: Statement, size: int) -> Code:
        span = f"0..{self._signed(size).text}"
        return call("Tensor::arange", span, creation_options("int64", "&device"))

    def _write_random_uniform(self, statement: Statement, shape: Shape) -> Code:
        constructor = f"Tensor::<{rank(statement.outputs[0])}>::random"
        return call(constructor, self._shape(shape), "Distribution::Default", "&device")

    # Elementwise

    def _method(self, x: Value, name: str, /, *arguments: object) -> Code:
        return call(f"{self.receiver(x)}.{name}", *map(str, arguments))

    def _aligned(self, value: Value, statement: Statement, level: int = 0) -> str:
        """An operand with the rank of the statement's result."""
        wanted = rank(statement.outputs[0])
        if rank(value) == wanted:
            return self.operand(value, level)
        if (number := self.number(value)) is not None:
            return self._write_full(statement, (1,) * wanted, number, value.dtype).text
        return self._method(value, f"unsqueeze::<{wanted}>").text

    def _expanded(self, value: Value, statement: Statement, level: int = 0) -> str:
        """An operand with the shape of the statement's result."""
        shape = statement.outputs[0].shape
        if same(value.shape or (1,), shape or (1,)):
            return self.operand(value, level)
        if (number := self.number(value)) is not None:
            return self._write_full(statement, shape, number, value.dtype).text
        return self._method(value, "expand", self._shape(shape)).text

    def _operator(self, statement: Statement) -> Code:
        (a, b), (symbol, level) = statement.inputs, _OPERATORS[statement.name]
        if self._number(a) and not self._number(b):
            if symbol in "+*":
                a, b = b, a
            elif symbol == "/" and same(self.number(a), 1.0):
                return self._method(b, "recip")
            elif symbol == "-" and same(self.number(a), 1.0):
                return Code(f"1.0f32 - {self.operand(b, level + 1)}", level)
        number = self._number(b)
        right = number.at(level + 1) if number else self._aligned(b, statement, level + 1)
        return Code(f"{self._aligned(a, statement, level)} {symbol} {right}", level)

    def _pair(self, statement: Statement, name: str, expand: bool = False) -> Code:
        write, (a, b) = self._expanded if expand else self._aligned, statement.inputs
        return call(f"{write(a, statement, ATOM)}.{name}", write(b, statement))

    def _comparison(self, statement: Statement) -> Code:
        (a, b), (name, mirrored) = statement.inputs, _COMPARISONS[statement.name]
        if a.dtype == "bool":
            if statement.name not in ("eq", "ne"):
                raise self.network.refusal(statement, "Burn does not order bools")
            return self._pair(statement, name, expand=True)
        if number := self._number(b):
            return self._method(a, f"{name}_elem", number.text)
        if number := self._number(a):
            return self._method(b, f"{mirrored}_elem", number.text)
        return self._pair(statement, name)

    def _write_neg(self, statement: Statement, x: Value) -> Code:
        return Code(f"-{self.operand(x, ATOM)}", UNARY)

    def _write_bitwise_not(self, statement: Statement, x: Value) -> Code:
        return self._method(x, "bool_not" if x.dtype == "bool" else "bitwise_not")

    def _write_bitwise_and(self, statement: Statement, a: Value, b: Value) -> Code:
        name = statement.name.replace("bitwise", "bool") if a.dtype == "bool" else statement.name
        return self._pair(statement, name, expand=True)

    _write_bitwise_or = _write_bitwise_xor = _write_bitwise_and

    def _write_shift_left(self, statement: Statement, x: Value, count: Value) -> Code:
        number = self.number(count)
        if type(number) is not int or not 0 <= number < 8 * x.dtype.itemsize:
            raise self.network.refusal(statement, "Burn defines only shifts by less than the width")
        return self._method(
            x, f"bitwise_{statement.name.removeprefix('shift_')}_shift_scalar", number
        )

    _write_shift_right = _write_shift_left

    def _write_rem(self, statement: Statement, a: Value, b: Value) -> Code:
        if a.dtype.is_floating_point:
            return self._pair(statement, "fmod", expand=True)
        x, y = (self._aligned(value, statement, UNARY) for value in (a, b))
        return Code(f"{x} - {x} / {y} * {y}", SUM)

    def _write_pow(self, statement: Statement, a: Value, b: Value) -> Code:
        number = self._number(b)
        return (
            self._method(a, "powf_scalar", number.text) if number else self._pair(statement, "powf")
        )

    def _write_where(self, statement: Statement, condition: Value, a: Value, b: Value) -> Code:
        if number := self._number(a):
            mask = self._expanded(condition, statement)
            return call(f"{self._expanded(b, statement, ATOM)}.mask_fill", mask, number.text)
        if number := self._number(b):
            mask = f"{self._expanded(condition, statement, ATOM)}.bool_not()"
            return call(f"{self._expanded(a, statement, ATOM)}.mask_fill", mask, number.text)
        mask, chosen = self._expanded(condition, statement), self._expanded(a, statement)
        return call(f"{self._expanded(b, statement, ATOM)}.mask_where", mask, chosen)

    def _write_cast(self, statement: Statement, x: Value, dtype: DType) -> Code:
        if dtype == "bool":
            return self._method(x, "bool")
        if dtype == "float32" and not x.dtype.is_floating_point:
            return self._method(x, "float")
        family = "FloatDType" if dtype.is_floating_point else "IntDType"
        return self._method(x, "cast", f"{family}::{dtype_variant(dtype)}")

    def _write_stop_gradient(self, statement: Statement, x: Value) -> Code:
        return self._method(x, "detach")

    def _write_clamp(self, statement: Statement, x: Value, **bounds: Any) -> Code:
        texts = {k: self._literal(n, x.dtype).text for k, n in bounds.items() if n is not None}
        name = "clamp" if len(texts) == 2 else f"clamp_{next(iter(texts))}"
        return self._method(x, name, *texts.values())

    def _write_round_to_codes(
        self, statement: Statement, x: Value, zero: Value, **bounds: float
    ) -> Code:
        text, number = self._method(x, "round").text, self._number(zero)
        if not number or number.text != "0.0":
            text = f"({text} + {number.text if number else self._aligned(zero, statement)})"
        return call(f"{text}.clamp", *map(repr, bounds.values()))

    def _write_leaky_relu(self, statement: Statement, x: Value, slope: float) -> Code:
        return call("leaky_relu", self.operand(x), self._literal(slope, x.dtype).text)

    def _write_gelu(self, statement: Statement, x: Value, approximate: str) -> Code:
        return call("gelu_approximate" if approximate == "tanh" else "gelu", self.operand(x))

    def _write_wrap(self, statement: Statement, indices: Value, size: int) -> Code:
        return call("wrap_negative", self.operand(indices), self.size(size).text)

    # Shapes

    def _write_reshape(self, statement: Statement, x: Value, shape: Shape) -> Code:
        before, after = x.shape or (1,), shape or (1,)
        if same(before, after):
            return Code(self.receiver(x))
        inserted, dropped = sizes.inserted_axes(before, after), sizes.inserted_axes(after, before)
        if inserted == list(range(len(after) - len(before))):
            return self._method(x, f"unsqueeze::<{len(after)}>")
        if inserted and len(inserted) == 1:
            return self._method(x, f"unsqueeze_dim::<{len(after)}>", inserted[0])
        if dropped and len(dropped) == 1:
            return self._method(x, f"squeeze_dim::<{len(after)}>", dropped[0])
        if merged := sizes.merged_axes(before, after):
            return self._method(x, f"flatten::<{len(after)}>", *merged)
        return self._method(x, "reshape", self._shape(shape))

    def _write_permute(self, statement: Statement, x: Value, axes: Shape) -> Code:
        if len(axes) == 2:
            return self._method(x, "transpose")
        if swapped := sizes.swapped_axes(axes):
            return self._method(x, "swap_dims", *swapped)
        return self._method(x, "permute", array(axes))

    def _write_expand(self, statement: Statement, x: Value, shape: Shape) -> Code:
        return self._method(x, "expand", self._shape(shape))

    def _write_flip(self, statement: Statement, x: Value, axes: Shape) -> Code:
        return self._method(x, "flip", array(axes)) if axes else Code(self.receiver(x))

    def _write_concat(self, statement: Statement, *parts: Value, axis: int) -> Code:
        return call("Tensor::cat", f"{array(map(self.operand, parts))}.into()", str(axis))

    def _write_pad(
        self, statement: Statement, x: Value, before: Shape, after: Shape, value: Any
    ) -> Code:
        pairs = zip(before, after, strict=True)
        amounts = array(f"({self.size(a).text}, {self.size(b).text})" for a, b in pairs)
        filler = self._literal(float(value), float32).text
        return self._method(x, "pad", amounts, f"PadMode::Constant({filler.replace('f64', 'f32')})")

    # Indexing

    def _ranges(self, x: Value, starts: Shape, counts: Shape, steps: Shape) -> str:
        ranges = []
        for size, start, count, step in zip(x.shape, starts, counts, steps, strict=True):
            stop = sizes.unclamped(start + (count - 1) * step + 1, size)
            first = "" if same(start, 0) else self.size(start).text
            last = "" if same(stop, size) else self.size(stop).text
            ranges.append(f"{first}..{last}" + f";{self.size(step).text}" * (not same(step, 1)))
        return f"s!{array(ranges or ['..'])}"

    def _write_slice(
        self, statement: Statement, x: Value, starts: Shape, sizes: Shape, steps: Shape
    ) -> Code:
        return self._method(x, "slice", self._ranges(x, starts, sizes, steps))

    def _write_slice_assign(
        self, statement: Statement, x: Value, update: Value, starts: Shape, steps: Shape
    ) -> Code:
        ranges = self._ranges(x, starts, update.shape, steps)
        return self._method(x, "slice_assign", ranges, self.operand(update))

    def _write_item(self, statement: Statement, pair: Value, index: int) -> Code:
        return Code(f"{self.receiver(pair)}.{index}")

    def _write_select(self, statement: Statement, x: Value, axis: int, index: int) -> Code:
        if len(x.shape) == 1:
            return self._method(x, "narrow", 0, self.size(index).text, 1)
        return self._method(x, f"select_dim::<{len(x.shape) - 1}>", axis, self.size(index).text)

    def _write_take(self, statement: Statement, x: Value, indices: Value, axis: int) -> Code:
        if len(indices.shape) > 1:
            name = f"take::<{len(indices.shape)}, {len(statement.outputs[0].shape)}>"
            return self._method(x, name, axis, self.operand(indices))
        taken = self._method(x, "select", axis, self.operand(indices))
        return taken if indices.shape else self._dropping(taken, x, (axis,))

    def _write_gather(self, statement: Statement, x: Value, indices: Value, axis: int) -> Code:
        return self._method(x, "gather", axis, self.operand(indices))

    def _write_scatter(
        self, statement: Statement, x: Value, *others: Value, axis: int, reduce: str
    ) -> Code:
        update = f"IndexingUpdateOp::{_UPDATES[reduce]}"
        return self._method(x, "scatter", axis, *map(self.operand, others), update)

    def _write_index_add(self, statement: Statement, x: Value, *others: Value, axis: int) -> Code:
        update = "IndexingUpdateOp::Add"
        return self._method(x, "select_assign", axis, *map(self.operand, others), update)

    # Reductions

    def _dropping(self, reduced: Code, x: Value, axes: Shape) -> Code:
        """Burn's reductions keep their axes."""
        left = len(x.shape) - len(axes)
        if left == 0:
            return reduced if len(axes) == 1 else call(f"{reduced.text}.reshape", "[1]")
        if len(axes) == 1:
            return call(f"{reduced.text}.squeeze_dim::<{left}>", str(axes[0]))
        return call(f"{reduced.text}.squeeze_dims::<{left}>", f"&{array(axes)}")

    def _reduction(self, statement: Statement, x: Value, axes: Shape, keepdims: bool) -> Code:
        if len(axes) == len(x.shape) and not keepdims:
            return self._method(x, statement.name)
        if len(axes) == 1:
            reduced = self._method(x, f"{statement.name}_dim", axes[0])
        else:
            reduced = self._method(x, f"{statement.name}_dims", f"&{array(axes)}")
        return reduced if keepdims else self._dropping(reduced, x, axes)

    _write_sum = _write_mean = _write_prod = _write_max = _write_min = _reduction

    def _write_argmax(self, statement: Statement, x: Value, axis: int) -> Code:
        found = call(f"{self._method(x, statement.name, axis).text}.cast", "IntDType::I64")
        return self._dropping(found, x, (axis,))

    _write_argmin = _write_argmax

    def _write_cumsum(self, statement: Statement, x: Value, axis: int) -> Code:
        return self._method(x, "cumsum", axis)

    def _write_softmax(self, statement: Statement, x: Value, axis: int) -> Code:
        return call(statement.name, self.operand(x), str(axis))

    _write_log_softmax = _write_softmax

    # Layers whose weights are shared or computed, and those that have none

    def _weighted(self, x: Value, weight: Value, *bias: Value) -> list[str]:
        optional = f"Some({self.operand(bias[0])})" if bias else "None"
        return [self.operand(x), self.operand(weight), optional]

    def _write_linear(self, statement: Statement, *inputs: Value, transposed: bool) -> Code:
        return call("linear", *self._weighted(*inputs))

    def _write_conv(
        self, statement: Statement, *inputs: Value, groups: int, **window: Shape
    ) -> Code:
        settings = [window["strides"], window["pads_before"], window["dilations"]]
        name, options = "conv", "ConvOptions"
        if statement.name == "conv_input_grad":
            name, options = "conv_transpose", "ConvTransposeOptions"
            settings.insert(2, forms.output_padding(statement) or ())
        given = call(f"{options}::new", *map(array, settings), str(groups)).text
        return call(f"{name}{len(settings[0])}d", *self._weighted(*inputs), given)

    _write_conv_input_grad = _write_conv

    def _write_max_pool(
        self, statement: Statement, x: Value, kernel: Shape, **window: Shape
    ) -> Code:
        options = f"{statement.name[:3].title()}PoolOptions::new({array(kernel)})"
        defaults = {
            "strides": kernel,
            "pads_before": (0,) * len(kernel),
            "dilations": (1,) * len(kernel),
        }
        for (key, default), name in zip(
            defaults.items(), ("stride", "padding", "dilation"), strict=True
        ):
            if window[key] != default:
                options += f".with_{name}({array(window[key])})"
        for flag in (flag for flag in forms.POOLING_FLAGS if flag in window):
            options += f".with_{flag}({str(window[flag]).lower()})"
        return call(f"{statement.name}{len(kernel)}d", self.operand(x), options)

    _write_avg_pool = _write_max_pool

    def _write_layer_norm(
        self, statement: Statement, x: Value, gain: Value, bias: Value, eps: float
    ) -> Code:
        given = self._weighted(x, gain, *([] if self.is_all(bias, 0) else [bias]))
        return call("layer_norm", *given, float_text(eps, "float32"))

    def _write_batch_norm(self, statement: Statement, x: Value, *others: Value, eps: float) -> Code:
        given = map(self.operand, (x, *others[2:], *others[:2]))
        return call("batch_norm", *given, float_text(eps, "float32"))

    def _write_attention(self, statement: Statement, *inputs: Value, scale: float) -> Code:
        q, k, _, *masks = inputs
        bias, scores = "None", (*q.shape[:3], k.shape[2])
        for mask in masks:
            whole = self._method(mask, "expand", self._shape(scores)).text
            bias = f"Some({self.operand(mask) if same(mask.shape, scores) else whole})"
        options = "Default::default()"
        if not forms.has_usual_scale(statement):
            field = f"scale: Some({float_text(scale, q.dtype)})"
            options = f"AttentionModuleOptions {{ {field}, ..{options} }}"
        return call("attention", *map(self.operand, inputs[:3]), "None", bias, options)
