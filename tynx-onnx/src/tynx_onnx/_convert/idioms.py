"""Rules that give statements the form in which people write them.

They add the statements `clamp`, `leaky_relu`, `ne`, `relu6`, `round_to_codes`, `select`, `silu` and
`wrap`, and leave each number that an elementwise statement reads as a 0-d `full`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tynx import float32
from tynx.extend.graph import Statement, Value
from tynx.extend.sizes import Shape, is_dynamic, same
from tynx_onnx._convert.bounds import tighten_sizes
from tynx_onnx._convert.decomposition import decomposing, recurrent_loop, recurrent_weights
from tynx_onnx._convert.network import Network, Rewriter, becomes, rewrite

BROADCASTING = frozenset(
    {"add", "sub", "mul", "div", "rem", "pow", "atan2", "maximum", "minimum", "where"}
    | {"eq", "ne", "lt", "le", "shift_left", "shift_right", "round_to_codes"}
    | {"bitwise_and", "bitwise_or", "bitwise_xor"}
)
MOVES = ("reshape", "permute", "expand", "flip", "slice", "select")

_Result = Statement | Value | None


def simplify(network: Network, is_whole: Callable[[Network, Statement], bool]) -> None:
    """Decompose the optional primitives that a target lacks, and find the idioms."""
    tighten_sizes(network)
    rewrite(
        network,
        recurrent_loop,
        _quantize,
        decomposing(is_whole),
        recurrent_weights,
        _wide_attention,
    )
    tighten_sizes(network)
    rules = [_stored_movement, _reshape, _permute, _numbers, _neutral, _select, _unpacked]
    rules += [_wrap, _needless_wrap, _activation, _ne]
    rules += [_linear_between_reshapes, _column_product, _bias]
    # A second round sees which values the first has left with a single reader.
    for _ in range(2):
        rewrite(network, *rules)
    _keep_views_with_their_sources(network)


def _keep_views_with_their_sources(network: Network) -> None:
    uses, groups = network.uses(), []
    group_of: dict[Value, list[Statement]] = {}
    for statement in network.statements:
        follows = (
            statement.name in MOVES
            and uses[statement.inputs[0]] == 1
            and statement.inputs[0] in group_of
        )
        if not follows:
            groups.append(list[Statement]())
        group = group_of[statement.outputs[0]] = (
            group_of[statement.inputs[0]] if follows else groups[-1]
        )
        group.append(statement)
    network.statements = [statement for group in groups for statement in group]


def _wide_attention(rewriter: Rewriter, statement: Statement) -> _Result:
    """Other libraries round the weights of 16-bit attention to 16 bits."""
    result = statement.outputs[0]
    if statement.name != "attention" or result.dtype.itemsize > 2:
        return None
    inputs = [rewriter.emit("cast", [x], x.shape, float32, dtype=float32) for x in statement.inputs]
    wide = rewriter.emit("attention", inputs, result.shape, float32, **statement.settings)
    return becomes(statement, "cast", [wide], dtype=result.dtype)


def _is(number: Any, expected: float) -> bool:
    return number is not None and not is_dynamic(number) and number == expected


def _stored_movement(rewriter: Rewriter, statement: Statement) -> _Result:
    """Store a tensor in the one arrangement in which it is used."""
    if statement.name not in ("reshape", "permute") or is_dynamic(statement.outputs[0].shape):
        return None
    (x,) = statement.inputs
    if x not in rewriter.stored or rewriter.uses[x] > 1:
        return None
    array = rewriter.stored[x].array
    if statement.name == "reshape":
        return rewriter.store(x, array.reshape(statement.outputs[0].shape))
    return rewriter.store(x, array.transpose(statement.settings["axes"]))


def _reshape(rewriter: Rewriter, statement: Statement) -> _Result:
    if statement.name == "stop_gradient" and not statement.inputs[0].dtype.is_floating_point:
        return statement.inputs[0]
    if statement.name not in ("reshape", "expand", "slice"):
        return None
    if same(statement.inputs[0].shape, statement.outputs[0].shape):
        return statement.inputs[0]
    inner = rewriter.maker(statement.inputs[0], "reshape") if statement.name == "reshape" else None
    return inner and statement._replace(inputs=inner.inputs)


def _covers(shapes: list[Shape], result: Shape) -> bool:
    """Whether these shapes alone broadcast to `result`."""
    if max(map(len, shapes), default=0) != len(result):
        return False
    return all(
        same(size, 1) or any(len(shape) >= back and same(shape[-back], size) for shape in shapes)
        for back, size in enumerate(reversed(result), 1)
    )


def _numbers(rewriter: Rewriter, statement: Statement) -> _Result:
    is_filled = statement.name in MOVES and rewriter.maker(statement.inputs[0], "full")
    if (is_filled or statement.name == "expand") and (
        number := rewriter.number(statement.inputs[0])
    ) is not None:
        (result,) = statement.outputs
        return becomes(statement, "full", [], shape=result.shape, value=number, dtype=result.dtype)
    if statement.name not in BROADCASTING:
        return None
    for index, value in enumerate(statement.inputs):
        number = rewriter.number(value)
        if number is None or (not value.shape and rewriter.maker(value, "full")):
            continue
        before, after = statement.inputs[:index], statement.inputs[index + 1 :]
        if _covers([other.shape for other in before + after], statement.outputs[0].shape):
            return statement._replace(
                inputs=(*before, rewriter.scalar(number, value.dtype), *after)
            )
    return None


def _compared_to_zero(rewriter: Rewriter, condition: Value, x: Value) -> str | None:
    """ "below" if the condition is `x < 0` or `x <= 0`, and "above" for the opposite."""
    test = rewriter.maker(condition, "lt", "le")
    if test and test.inputs[0] is x and _is(rewriter.number(test.inputs[1]), 0):
        return "below"
    if test and test.inputs[1] is x and _is(rewriter.number(test.inputs[0]), 0):
        return "above"
    return None


def _wrap(rewriter: Rewriter, statement: Statement) -> _Result:
    """What `from_front` records: negative indices are counted from the end."""
    if statement.name != "where" or statement.outputs[0].dtype != "int64":
        return None
    condition, shifted, indices = statement.inputs
    both, total = rewriter.maker(condition, "bitwise_and"), rewriter.maker(shifted, "add")
    if not both or not total or total.inputs[0] is not indices:
        return None
    size = rewriter.number(total.inputs[1])
    negative, within = rewriter.maker(both.inputs[0], "lt"), rewriter.maker(both.inputs[1], "le")
    if size is None or not negative or not within or within.inputs[1] is not indices:
        return None
    if _compared_to_zero(rewriter, both.inputs[0], indices) != "below":
        return None
    if not same(rewriter.number(within.inputs[0]), -size):
        return None
    return becomes(statement, "wrap", [indices], size=size)


def _unmoved(rewriter: Rewriter, value: Value) -> Value:
    while moved := rewriter.maker(value, *MOVES):
        value = moved.inputs[0]
    return value


def _needless_wrap(rewriter: Rewriter, statement: Statement) -> _Result:
    if statement.name != "wrap":
        return None
    origin = _unmoved(rewriter, statement.inputs[0])
    counted = rewriter.maker(origin, "arange", "argmax", "argmin", "argsort")
    if counted or (origin in rewriter.stored and (rewriter.stored[origin].array >= 0).all()):
        return statement.inputs[0]
    return None


def _select(rewriter: Rewriter, statement: Statement) -> _Result:
    """One position along an axis, which is dropped."""
    if statement.name == "take" and not statement.inputs[1].shape:
        index = rewriter.number(statement.inputs[1])
        if index is not None and len(statement.inputs[0].shape):
            return becomes(
                statement, "select", statement.inputs[:1], index=index, **statement.settings
            )
    part = (
        rewriter.only_maker(statement.inputs[0], "slice") if statement.name == "reshape" else None
    )
    if part is None:
        return None
    (x,), sizes = part.inputs, part.settings["sizes"]
    for axis, size in enumerate(sizes):
        rest = (*x.shape[:axis], *x.shape[axis + 1 :])
        whole = same((*sizes[:axis], *sizes[axis + 1 :]), rest)
        if same(size, 1) and whole and same(rest, statement.outputs[0].shape):
            return becomes(statement, "select", [x], axis=axis, index=part.settings["starts"][axis])
    return None


def _bound(rewriter: Rewriter, statement: Statement) -> tuple[Value, Any] | None:
    """The operand of a statement of two that is not a number, and the number."""
    for x, other in (statement.inputs, statement.inputs[::-1]):
        number = None if other.shape else rewriter.number(other)
        if number is not None and not is_dynamic(number) and not math.isnan(number):
            return x, number
    return None


def _activation(rewriter: Rewriter, statement: Statement) -> _Result:
    is_float = statement.outputs[0].dtype.is_floating_point
    if statement.name in ("maximum", "minimum") and (found := _bound(rewriter, statement)):
        x, number = found
        if statement.name == "maximum":
            return becomes(statement, "clamp", [x], min=number, max=None)
        inner = rewriter.only_maker(x, "clamp", "relu")
        low = inner.settings.get("min", 0.0) if inner else None
        if not inner or inner.settings.get("max") is not None or low > number:
            return becomes(statement, "clamp", [x], min=None, max=number)
        if is_float and (low, number) == (0, 6):
            return becomes(statement, "relu6", inner.inputs)
        return becomes(statement, "clamp", inner.inputs, min=low, max=number)
    if statement.name == "mul":
        for x, gate in (statement.inputs, statement.inputs[::-1]):
            if (sigmoid := rewriter.only_maker(gate, "sigmoid")) and sigmoid.inputs[0] is x:
                return becomes(statement, "silu", [x])
    if statement.name == "where" and is_float:
        condition, first, second = statement.inputs
        for x, leak, side in ((second, first, "below"), (first, second, "above")):
            product = rewriter.only_maker(leak, "mul")
            found = _bound(rewriter, product) if product else None
            if found and found[0] is x and _compared_to_zero(rewriter, condition, x) == side:
                return becomes(statement, "leaky_relu", [x], slope=found[1])
    return None


def _quantize(rewriter: Rewriter, statement: Statement) -> _Result:
    """Whole, so that the gradient still passes straight through the rounding."""
    if statement.name != "quantize" or statement.settings["dtype"] != statement.inputs[0].dtype:
        return None
    (x, scale, zero), bounds = statement.inputs, statement.settings
    steps = Value(x.shape, x.dtype, x.owner)
    rewriter.add(Statement("div", (x, scale), (steps,), {}, statement.label))
    low, high = float(bounds["low"]), float(bounds["high"])
    return becomes(statement, "round_to_codes", [steps, zero], min=low, max=high)


def _ne(rewriter: Rewriter, statement: Statement) -> _Result:
    equal = (
        rewriter.only_maker(statement.inputs[0], "eq") if statement.name == "bitwise_not" else None
    )
    return equal and becomes(statement, "ne", equal.inputs)


def _linear_between_reshapes(rewriter: Rewriter, statement: Statement) -> _Result:
    """A linear layer takes any leading axes, so they need not be merged for it, or added."""
    layer = (
        rewriter.only_maker(statement.inputs[0], "linear") if statement.name == "reshape" else None
    )
    if not layer or not rewriter.maker(layer.inputs[0], "reshape"):
        return None
    x, shape = layer.inputs[0], statement.outputs[0].shape
    if not same(shape[-1:], layer.outputs[0].shape[-1:]):
        return None
    rows = rewriter.reshaped(x, (*shape[:-1], x.shape[-1]))
    return becomes(statement, "linear", [rows, *layer.inputs[1:]], **layer.settings)


def _permute(rewriter: Rewriter, statement: Statement) -> _Result:
    """Exporters merge the leading axes around a swap of the last two."""
    if statement.name == "permute":
        axes = statement.settings["axes"]
        if inner := rewriter.maker(statement.inputs[0], "permute"):
            axes = tuple(inner.settings["axes"][axis] for axis in axes)
            return becomes(statement, "permute", inner.inputs, axes=axes)
        return statement.inputs[0] if axes == tuple(range(len(axes))) else None
    swap = (
        rewriter.only_maker(statement.inputs[0], "permute") if statement.name == "reshape" else None
    )
    merge = swap and rewriter.maker(swap.inputs[0], "reshape")
    if not swap or not merge or swap.settings["axes"] != (0, 2, 1):
        return None
    before, rank = merge.inputs[0].shape, len(merge.inputs[0].shape)
    if not same(before[-2:], swap.inputs[0].shape[1:]):
        return None
    if not same(statement.outputs[0].shape, (*before[:-2], before[-1], before[-2])):
        return None
    return becomes(statement, "permute", merge.inputs, axes=(*range(rank - 2), rank - 1, rank - 2))


def _unpacked(rewriter: Rewriter, statement: Statement) -> _Result:
    """Coordinates that were stacked for GatherND, and checked against their own range."""
    if statement.name == "select" and (stack := rewriter.maker(statement.inputs[0], "concat")):
        axis, index = statement.settings["axis"], statement.settings["index"]
        is_stack = all(same(part.shape[axis], 1) for part in stack.inputs)
        if is_stack and stack.settings["axis"] == axis and type(index) is int:
            return becomes(
                statement, "reshape", [stack.inputs[index]], shape=statement.outputs[0].shape
            )
    if statement.name == "take" and (counted := rewriter.maker(statement.inputs[0], "arange")):
        origin = rewriter.maker(_unmoved(rewriter, statement.inputs[1]), "arange")
        if origin and same(origin.settings["size"], counted.settings["size"]):
            return statement.inputs[1]
    return None


def _neutral(rewriter: Rewriter, statement: Statement) -> _Result:
    """Steps that change nothing, and products of integers with 0."""
    result = statement.outputs[0]
    if statement.name == "flip" and all(
        same(result.shape[axis], 1) for axis in statement.settings["axes"]
    ):
        return statement.inputs[0]
    if statement.name not in ("add", "mul", "bitwise_and"):
        return None
    for x, other in (statement.inputs, statement.inputs[::-1]):
        number = rewriter.number(other)
        if statement.name != "add" and _is(number, 0) and not result.dtype.is_floating_point:
            return becomes(
                statement, "full", [], shape=result.shape, value=number, dtype=result.dtype
            )
        has_neutral = statement.name != "bitwise_and" or result.dtype == "bool"
        if has_neutral and _is(number, statement.name != "add") and same(x.shape, result.shape):
            return x
    return None


def _column_product(rewriter: Rewriter, statement: Statement) -> _Result:
    """`weight @ x` for a vector `x`, as verification networks often write a linear layer."""
    product = (
        rewriter.only_maker(statement.inputs[0], "matmul") if statement.name == "reshape" else None
    )
    if not product or not statement.outputs[0].dtype.is_floating_point:
        return None
    weight, column = product.inputs
    if weight not in rewriter.stored or len(weight.shape) != 2:
        return None
    if not same(column.shape[1:], (1,)) or not same(statement.outputs[0].shape, weight.shape[:1]):
        return None
    x = rewriter.reshaped(column, column.shape[:1])
    return becomes(statement, "linear", [x, weight], transposed=True)


def _bias(rewriter: Rewriter, statement: Statement) -> _Result:
    """A weight that is added to each output channel of a layer without a bias."""
    if statement.name != "add":
        return None
    for product, bias in (statement.inputs, statement.inputs[::-1]):
        layer = rewriter.only_maker(product, "linear", "conv", "conv_input_grad")
        if not layer or len(layer.inputs) > 2 or bias not in rewriter.stored:
            continue
        trailing = 0 if layer.name == "linear" else len(product.shape) - 2
        channels = product.shape[-1 - trailing]
        expected = (*[1] * len(product.shape), channels, *[1] * trailing)[-len(bias.shape) :]
        fits = trailing < len(bias.shape) <= len(product.shape) and same(bias.shape, expected)
        if fits and rewriter.uses[bias] == 1:
            flat = rewriter.store(bias, rewriter.stored[bias].array.reshape(-1))
            return becomes(statement, layer.name, [*layer.inputs, flat], **layer.settings)
    return None
