"""Each statement in Python. tynx has PyTorch's interface, so only the module differs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tynx.extend.graph import Statement, Value
from tynx.extend.sizes import Shape, is_dynamic, same, size_max, size_min
from tynx_onnx._convert import forms, helpers, sizes
from tynx_onnx._convert.body import Body, call, float_text
from tynx_onnx._convert.layers import Layers, operands
from tynx_onnx._convert.names import Names
from tynx_onnx._convert.network import Network
from tynx_onnx._convert.sizes import ATOM, PRODUCT, SUM, UNARY, Code

_COMPARISON = 1
_OPERATORS = {
    "add": ("+", SUM),
    "sub": ("-", SUM),
    "mul": ("*", PRODUCT),
    "div": ("/", PRODUCT),
    "matmul": ("@", PRODUCT),
    "bitwise_or": ("|", 2),
    "bitwise_xor": ("^", 3),
    "bitwise_and": ("&", 4),
    "shift_left": ("<<", 5),
    "shift_right": (">>", 5),
    "eq": ("==", _COMPARISON),
    "ne": ("!=", _COMPARISON),
    "lt": ("<", _COMPARISON),
    "le": ("<=", _COMPARISON),
}
_MIRRORED = {"+": "+", "*": "*", "==": "==", "!=": "!=", "<": ">", "<=": ">=", "&": "&", "|": "|"}
_FUNCTIONS = frozenset(
    {"abs", "exp", "log", "log1p", "sqrt", "sin", "cos", "tanh", "erf", "floor", "round"}
    | {"sigmoid", "atan2", "maximum", "minimum"}
)
_CASTS = {
    "float32": "float",
    "float64": "double",
    "float16": "half",
    "bfloat16": "bfloat16",
    "int64": "long",
    "int32": "int",
    "bool": "bool",
}


def as_tuple(items: Iterable[object]) -> str:
    texts = list(map(str, items))
    return f"({texts[0]},)" if len(texts) == 1 else f"({', '.join(texts)})"


def per_axis(values: Shape, default: Shape | int | None = None) -> str | None:
    """A window's setting: one number if it is the same on every axis, and None for the default."""
    if values == default or set(values) == {default}:
        return None
    return str(values[0]) if len(set(values)) == 1 else as_tuple(values)


def eps_of(statement: Statement) -> str | None:
    text = float_text(statement.settings["eps"], "float32")
    return None if text == "1e-05" else text


def window_options(statement: Statement) -> dict[str, str | None]:
    """The options that a convolution's layer and function share."""
    settings = statement.settings
    extra = forms.output_padding(statement) if statement.name == "conv_input_grad" else None
    return {
        "stride": per_axis(settings["strides"], 1),
        "padding": per_axis(settings["pads_before"], 0),
        "output_padding": per_axis(extra, 0) if extra else None,
        "dilation": per_axis(settings["dilations"], 1),
        "groups": per_axis((settings["groups"],), 1),
    }


class PythonBody(Body):
    """`lib` is "tynx" or "torch"."""

    width = 88 - len("         = ")

    def __init__(self, lib: str, network: Network, layers: Layers, names: Names) -> None:
        super().__init__(network, layers, names)
        self.lib = lib

    def write_stored(self, value: Value) -> Code:
        return Code(f"self.{self.layers.path(value)}")

    def write_size_of(self, value: str, axis: int) -> Code:
        return Code(f"{value}.shape[{axis}]")

    def write(self, statement: Statement) -> Code:
        if layer := self.layers.applied.get(statement.outputs[0]):
            return call(f"self.{layer.name}", self.operand(operands(statement)[0]))
        if statement.name in _OPERATORS:
            return self._operator(statement)
        if statement.name in _FUNCTIONS:
            return call(f"{self.lib}.{statement.name}", *map(self.operand, statement.inputs))
        if statement.name in helpers.CELLS:
            return call(statement.name, *map(self.operand, statement.inputs))
        if statement.name in ("relu", "relu6", "silu"):
            return call(f"F.{statement.name}", self.operand(statement.inputs[0]))
        method: Callable[..., Code] | None = getattr(self, f"_write_{statement.name}", None)
        if method is None:
            raise self.network.refusal(
                statement, f"{self.lib} code has no form for {statement.name}"
            )
        return method(statement, *statement.inputs, **statement.settings)

    # Numbers

    def literal(self, number: Any, dtype: str) -> Code:
        if is_dynamic(number):
            return self.size(number)
        text = repr(number)
        if "float" in dtype:
            text = float_text(number, dtype) if math.isfinite(number) else f'float("{number}")'
        return Code(text, UNARY if text.startswith("-") else ATOM)

    def _number_or_tensor(self, value: Value, level: int = 0) -> str:
        if not self._is_number(value):
            return self.operand(value, level)
        return self.literal(self.number(value), value.dtype).at(level)

    def _is_number(self, value: Value) -> bool:
        number: Any = self.number(value)
        if number is None or value.dtype == "bool":
            return False
        return is_dynamic(number) or isinstance(number, float) or number < 1 << 63

    def _dtype(self, dtype: str, default: str = "float32") -> str | None:
        return None if dtype == default else f"{self.lib}.{dtype}"

    def _sizes(self, shape: Shape) -> list[str]:
        return [self.size(size).text for size in shape] or ["()"]

    def _method(self, x: Value, name: str, /, *arguments: object, **options: str | None) -> Code:
        return call(f"{self.receiver(x)}.{name}", *map(str, arguments), **options)

    def _write_full(self, statement: Statement, shape: Shape, value: Any, dtype: str) -> Code:
        text = self.literal(value, dtype).text
        inferred = "int64" if is_dynamic(value) else {bool: "bool", int: "int64"}.get(type(value))
        inferred = "float32" if "float" in dtype and not is_dynamic(value) else inferred
        options = {"dtype": self._dtype(dtype, inferred or "float32"), "device": "device"}
        if not shape:
            return call(f"{self.lib}.tensor", text, **options)
        if name := {"0": "zeros", "0.0": "zeros", "1": "ones", "1.0": "ones"}.get(text):
            options["dtype"] = self._dtype(dtype)
            return call(f"{self.lib}.{name}", *self._sizes(shape), **options)
        return call(f"{self.lib}.full", as_tuple(self._sizes(shape)), text, **options)

    def _write_arange(self, statement: Statement, size: int) -> Code:
        return call(f"{self.lib}.arange", self.size(size).text, device="device")

    def _write_random_uniform(self, statement: Statement, shape: Shape) -> Code:
        return call(f"{self.lib}.rand", *self._sizes(shape), device="device")

    # Elementwise

    def _operator(self, statement: Statement) -> Code:
        (a, b), (symbol, level) = statement.inputs, _OPERATORS[statement.name]
        if statement.name == "div" and a.dtype.is_integer:
            divisor = self._number_or_tensor(b)
            return call(f"{self.lib}.div", self.operand(a), divisor, rounding_mode='"trunc"')
        if self._is_number(a) and not self._is_number(b) and symbol in _MIRRORED:
            a, b, symbol = b, a, _MIRRORED[symbol]
        # PyTorch takes `2 / x` as `2 * (1 / x)`, which rounds twice.
        may_lead = symbol == "-" or (symbol == "/" and same(self.number(a), 1.0))
        write = self._number_or_tensor if may_lead and not self._is_number(b) else self.operand
        # Few remember how these operators rank, so their operands get parentheses.
        is_obscure = 1 < level < SUM or symbol == "@"
        left, right = (UNARY, UNARY) if is_obscure else (level + (level == 1), level + 1)
        return Code(f"{write(a, left)} {symbol} {self._number_or_tensor(b, right)}", level)

    def _write_neg(self, statement: Statement, x: Value) -> Code:
        return Code(f"-{self.operand(x, ATOM)}", UNARY)

    def _write_bitwise_not(self, statement: Statement, x: Value) -> Code:
        return Code(f"~{self.operand(x, ATOM)}", UNARY)

    def _write_rem(self, statement: Statement, a: Value, b: Value) -> Code:
        return call(f"{self.lib}.fmod", self.operand(a), self._number_or_tensor(b))

    def _write_pow(self, statement: Statement, a: Value, b: Value) -> Code:
        return self._method(a, "pow", self._number_or_tensor(b).removesuffix(".0"))

    def _write_where(self, statement: Statement, condition: Value, a: Value, b: Value) -> Code:
        is_usual = a.dtype in ("float32", "int64") and not is_dynamic([*map(self.number, (a, b))])
        needs_type = self._is_number(a) and self._is_number(b) and not is_usual
        first = self.operand(a) if needs_type else self._number_or_tensor(a)
        return call(f"{self.lib}.where", self.operand(condition), first, self._number_or_tensor(b))

    def _write_cast(self, statement: Statement, x: Value, dtype: str) -> Code:
        if dtype in _CASTS:
            return self._method(x, _CASTS[dtype])
        return self._method(x, "to", f"{self.lib}.{dtype}")

    def _write_stop_gradient(self, statement: Statement, x: Value) -> Code:
        return self._method(x, "detach")

    def _write_clamp(self, statement: Statement, x: Value, **bounds: Any) -> Code:
        texts = {k: self.literal(n, x.dtype).text for k, n in bounds.items() if n is not None}
        if len(texts) == 2:
            return self._method(x, "clamp", texts["min"], texts["max"])
        return self._method(x, "clamp", **texts)

    def _write_round_to_codes(
        self, statement: Statement, x: Value, zero: Value, **bounds: float
    ) -> Code:
        texts = [self._number_or_tensor(zero), *map(repr, bounds.values())]
        return call("quantize", self.operand(x), *(text.removesuffix(".0") for text in texts))

    def _write_leaky_relu(self, statement: Statement, x: Value, slope: float) -> Code:
        text = self.literal(slope, x.dtype).text
        return call("F.leaky_relu", self.operand(x), *([] if text == "0.01" else [text]))

    def _write_gelu(self, statement: Statement, x: Value, approximate: str) -> Code:
        return call("F.gelu", self.operand(x), approximate={"tanh": '"tanh"'}.get(approximate))

    def _write_wrap(self, statement: Statement, indices: Value, size: int) -> Code:
        return call("wrap_negative", self.operand(indices), self.size(size).text)

    # Shapes

    def _write_reshape(self, statement: Statement, x: Value, shape: Shape) -> Code:
        inserted, dropped = sizes.inserted_axes(x.shape, shape), sizes.inserted_axes(shape, x.shape)
        if inserted and len(inserted) == 1:
            return self._method(x, "unsqueeze", inserted[0])
        if inserted and x.shape:
            return self._subscript(x, dict.fromkeys(inserted, "None"), len(shape))
        if dropped and len(dropped) == 1:
            return self._method(x, "squeeze", dropped[0])
        if merged := sizes.merged_axes(x.shape, shape):
            first, last = merged
            if last < len(x.shape) - 1:
                return self._method(x, "flatten", first, last)
            return self._method(x, "flatten", *([first] if first else []))
        derived = [axis for axis, size in enumerate(shape) if not sizes.is_plain(size)]
        if len(derived) == 1 and not any(same(size, 0) for size in shape):
            shape = (*shape[: derived[0]], -1, *shape[derived[0] + 1 :])
        return self._method(x, "reshape", *self._sizes(shape))

    def _write_permute(self, statement: Statement, x: Value, axes: Shape) -> Code:
        if len(axes) == 2:
            return Code(f"{self.receiver(x)}.T")
        swapped = sizes.swapped_axes(axes)
        return (
            self._method(x, "transpose", *swapped) if swapped else self._method(x, "permute", *axes)
        )

    def _write_expand(self, statement: Statement, x: Value, shape: Shape) -> Code:
        before = (None,) * (len(shape) - len(x.shape)) + x.shape
        kept = [is_dynamic(new) and same(old, new) for old, new in zip(before, shape, strict=True)]
        shape = tuple(-1 if keeps else size for keeps, size in zip(kept, shape, strict=True))
        return self._method(x, "expand", *self._sizes(shape))

    def _write_flip(self, statement: Statement, x: Value, axes: Shape) -> Code:
        return self._method(x, "flip", axes[0] if len(axes) == 1 else as_tuple(axes))

    def _write_concat(self, statement: Statement, *parts: Value, axis: int) -> Code:
        listed = f"[{', '.join(map(self.operand, parts))}]"
        return call(f"{self.lib}.cat", listed, dim=str(axis) if axis else None)

    def _write_pad(
        self, statement: Statement, x: Value, before: Shape, after: Shape, value: Any
    ) -> Code:
        amounts = [n for pair in reversed(list(zip(before, after, strict=True))) for n in pair]
        while len(amounts) > 2 and same(amounts[-2:], (0, 0)):
            del amounts[-2:]
        text = self.literal(value, x.dtype).text
        filler = None if text in ("0", "0.0", "False") else text
        return call("F.pad", self.operand(x), as_tuple(self._sizes(tuple(amounts))), value=filler)

    # Indexing

    def _subscript(self, x: Value, keys: Mapping[int, str], rank: int) -> Code:
        first, last = min(keys), max(keys)
        texts = [keys.get(axis, ":") for axis in range(last + 1)]
        if last == rank - 1 and first > 1:
            texts[:first] = ["..."]
        return Code(f"{self.receiver(x)}[{', '.join(texts)}]")

    def _from_an_end(self, position: int, size: int) -> Code:
        back = position - size
        counts_back = is_dynamic(position) and type(back) is int and back < 0
        return Code(str(back), UNARY) if counts_back else self.size(position)

    def _region(self, size: int, start: int, count: int, step: int) -> list[Code | None]:
        """The start, stop and step of a slice, each None where it is the default."""
        stop = start + count if step == 1 else start + count * step
        to_the_end = same(size_min(stop, size), size) or same(count, size_max(size - start, 0))
        return [
            None if same(start, 0) else self._from_an_end(start, size),
            None if to_the_end else self._from_an_end(sizes.unclamped(stop, size), size),
            None if same(step, 1) else self.size(step),
        ]

    def _write_slice(
        self, statement: Statement, x: Value, starts: Shape, sizes: Shape, steps: Shape
    ) -> Code:
        keys = {}
        for axis, region in enumerate(zip(x.shape, starts, sizes, steps, strict=True)):
            parts = self._region(*region)
            if any(parts):
                is_simple = all(not part or " " not in part.text for part in parts)
                texts = [part.text if part else "" for part in parts[: 3 if parts[2] else 2]]
                keys[axis] = ":".join(texts) if is_simple else _spaced(texts)
        return self._subscript(x, keys or {0: ":"}, len(x.shape))

    def _write_slice_assign(
        self, statement: Statement, x: Value, update: Value, starts: Shape, steps: Shape
    ) -> Code:
        slices = []
        for region in zip(x.shape, starts, update.shape, steps, strict=True):
            texts = [part.text if part else "None" for part in self._region(*region)]
            texts = texts if texts[2] != "None" else texts[texts[0] == "None" : 2]
            slices.append(call("slice", *texts).text)
        return call("replaced", self.operand(x), self.operand(update), *slices)

    def _write_item(self, statement: Statement, pair: Value, index: int) -> Code:
        return Code(f"{self.receiver(pair)}[{index}]")

    def _write_select(self, statement: Statement, x: Value, axis: int, index: int) -> Code:
        key = self._from_an_end(index, x.shape[axis]).text
        return self._subscript(x, {axis: key}, len(x.shape))

    def _write_take(self, statement: Statement, x: Value, indices: Value, axis: int) -> Code:
        wrap = self.makers.get(indices)
        if wrap and wrap.name == "wrap" and same(wrap.settings["size"], x.shape[axis]):
            indices = wrap.inputs[0]
        if not indices.shape:  # A 0-d index would be read on the host.
            picked = self._subscript(x, {axis: f"{self.receiver(indices)}[None]"}, len(x.shape))
            return call(f"{picked.text}.squeeze", str(axis))
        return self._subscript(x, {axis: self.operand(indices)}, len(x.shape))

    def _write_gather(self, statement: Statement, x: Value, indices: Value, axis: int) -> Code:
        return self._method(x, "gather", axis, self.operand(indices))

    def _write_scatter(
        self, statement: Statement, x: Value, *others: Value, axis: int, reduce: str
    ) -> Code:
        if reduce in ("set", "add"):
            name = "scatter" if reduce == "set" else "scatter_add"
            return self._method(x, name, axis, *map(self.operand, others))
        how = {"mul": '"prod"', "max": '"amax"', "min": '"amin"'}[reduce]
        return self._method(x, "scatter_reduce", axis, *map(self.operand, others), how)

    def _write_index_add(self, statement: Statement, x: Value, *others: Value, axis: int) -> Code:
        return self._method(x, "index_add", axis, *map(self.operand, others))

    # Reductions

    def _own_dtype(self, x: Value) -> str | None:
        """PyTorch accumulates every integer as int64, unless told."""
        return self._dtype(x.dtype, "int64") if x.dtype.is_integer else None

    def _reduction(self, statement: Statement, x: Value, axes: Shape, keepdims: bool) -> Code:
        name = {"max": "amax", "min": "amin"}.get(statement.name, statement.name)
        dtype = self._own_dtype(x) if name in ("sum", "prod") else None
        options = {"keepdim": "True" if keepdims else None, "dtype": dtype}
        if len(axes) == len(x.shape) and not keepdims:
            return self._method(x, name, **options)
        text = self.receiver(x)
        # `prod` takes one axis at a time.
        for group in [(axis,) for axis in reversed(axes)] if name == "prod" else [axes]:
            dims = _axis(group[0], x) if len(axes) == 1 else per_axis(group) or ""
            text = call(f"{text}.{name}", dims, **options).text
        return Code(text)

    _write_sum = _write_mean = _write_prod = _write_max = _write_min = _reduction

    def _write_argmax(self, statement: Statement, x: Value, axis: int) -> Code:
        return self._method(x, statement.name, _axis(axis, x))

    _write_argmin = _write_argmax

    def _write_cumsum(self, statement: Statement, x: Value, axis: int) -> Code:
        return self._method(x, "cumsum", _axis(axis, x), dtype=self._own_dtype(x))

    def _write_argsort(self, statement: Statement, x: Value, axis: int, descending: bool) -> Code:
        order = "True" if descending else None
        return self._method(x, "argsort", dim=_axis(axis, x), descending=order, stable="True")

    def _write_softmax(self, statement: Statement, x: Value, axis: int) -> Code:
        is_own = (self.lib, statement.name) == ("torch", "log_softmax") and not same(
            x.shape[axis], 0
        )
        return call(
            f"{'' if is_own else 'F.'}{statement.name}", self.operand(x), dim=_axis(axis, x)
        )

    _write_log_softmax = _write_softmax

    # Layers whose weights are shared or computed, and those that have none

    def _write_linear(self, statement: Statement, *inputs: Value, transposed: bool) -> Code:
        return call("F.linear", *map(self.operand, inputs))

    def _write_conv(self, statement: Statement, *inputs: Value, **settings: Any) -> Code:
        kind = "conv" if statement.name == "conv" else "conv_transpose"
        function = f"F.{kind}{len(settings['strides'])}d"
        return call(function, *map(self.operand, inputs), **window_options(statement))

    _write_conv_input_grad = _write_conv

    def _write_max_pool(self, statement: Statement, x: Value, kernel: Shape, **window: Any) -> Code:
        return call(
            f"F.{statement.name}{len(kernel)}d",
            self.operand(x),
            per_axis(kernel) or "",
            stride=per_axis(window["strides"], kernel),
            padding=per_axis(window["pads_before"], 0),
            dilation=per_axis(window["dilations"], 1),
            **{flag: str(window[flag]) for flag in forms.POOLING_FLAGS if flag in window},
        )

    _write_avg_pool = _write_max_pool

    def _write_layer_norm(self, statement: Statement, x: Value, *affine: Value, eps: float) -> Code:
        named = zip(("weight", "bias"), affine, (1, 0), strict=True)
        given = {key: self.operand(v) for key, v, plain in named if not self.is_all(v, plain)}
        shape = as_tuple(self._sizes(x.shape[-1:]))
        return call("F.layer_norm", self.operand(x), shape, **given, eps=eps_of(statement))

    def _write_batch_norm(self, statement: Statement, *inputs: Value, eps: float) -> Code:
        return call("F.batch_norm", *map(self.operand, inputs), eps=eps_of(statement))

    def _write_attention(self, statement: Statement, *inputs: Value, scale: float) -> Code:
        text = None if forms.has_usual_scale(statement) else float_text(scale, inputs[0].dtype)
        return call("F.scaled_dot_product_attention", *map(self.operand, inputs), scale=text)


def _axis(axis: int, x: Value) -> str:
    return "-1" if 0 < axis == len(x.shape) - 1 else str(axis)


def _spaced(parts: list[str]) -> str:
    """A slice with bounds that are expressions, in which the colon is spaced as an operator."""
    text = parts[0]
    for part in parts[1:]:
        text += f"{' ' * bool(text and text[-1] != ':')}:{' ' * bool(part)}{part}"
    return text
