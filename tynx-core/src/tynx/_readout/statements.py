"""A program as the statements that a printer wants: primitives, `linear` and `mean`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tynx._capture.builder import number_in
from tynx._capture.program import Op, Program, Value, used_values
from tynx._capture.trace import Trace
from tynx._devices import Device
from tynx._dim import same
from tynx._engine.dispatch import buffer_of
from tynx._engine.primitive import PRIMITIVES
from tynx._engine.state import using
from tynx._engine.tensor import wrap


class Statement(NamedTuple):
    """A primitive, by its name and with its settings, or one of these two.

    - `linear`: `x`, a 2-d weight and perhaps a 1-d bias. With `transposed` the weight is
      `[out, in]`, as `nn.Linear` has it, and otherwise `[in, out]`.
    - `mean`: as `sum`.

    `stop_gradient` remains, and `random_uniform` has lost its operand.
    """

    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    settings: Mapping[str, Any]
    label: str


class Decomposition(NamedTuple):
    """What an optional primitive is made of. `inputs` stand for its operands."""

    inputs: list[Value]
    statements: list[Statement]
    outputs: list[Value]


def decompose(statement: Statement, device: Device, *, as_traced: bool) -> Decomposition:
    """Take an optional primitive apart: into what `trace` would list, or else bare primitives."""
    primitive = PRIMITIVES[statement.name]
    if primitive.decomposition is None:
        raise ValueError(f"decompose: expected an optional primitive, got {statement.name!r}")
    trace = Trace(strict=True, device=device, defers_autograd=as_traced)
    inputs = [trace.builder.input(x.shape, x.dtype) for x in statement.inputs]
    with using(trace=trace, grad_enabled=False, label=statement.label):
        operands = [wrap(x, x.shape, x.dtype, device) for x in inputs]
        results = primitive.decomposition(*operands, **statement.settings)
        outputs = list(map(buffer_of, results if primitive.results > 1 else [results]))
    program = Program(inputs, outputs)
    if as_traced:
        return Decomposition(inputs, statements_of(program, set()), outputs)
    bare = [
        Statement(o.primitive.name, o.inputs, o.outputs, o.settings, o.label) for o in program.ops
    ]
    return Decomposition(inputs, bare, outputs)


def statements_between(known: Sequence[Value], wanted: Sequence[Value]) -> list[Statement] | None:
    """What computes `wanted` from `known` and constants, or None if they are not enough."""
    program, given = Program(known, wanted), set(known)
    sources = (value for value in used_values(program.ops, wanted) if value.op is None)
    if any(value.array is None and value not in given for value in sources):
        return None
    return statements_of(program, set())


def statements_of(program: Program, weights: set[Value]) -> list[Statement]:
    uses = used_values(program.ops, program.outputs)
    statements, needed = [], set(program.outputs)
    for op in reversed(program.ops):
        if not needed.isdisjoint(op.outputs):
            name = op.primitive.name
            plain = name, () if name == "random_uniform" else op.inputs, op.settings
            name, inputs, settings = _linear(op, weights, uses) or _mean(op) or plain
            statements.append(Statement(name, inputs, op.outputs, settings, op.label))
            needed.update(inputs)
    return statements[::-1]


_Recognised = tuple[str, tuple[Value, ...], Mapping[str, Any]] | None


def _made_by(value: Value, name: str) -> Op | None:
    return value.op if value.op is not None and value.op.primitive.name == name else None


def _linear(op: Op, weights: set[Value], uses: Mapping[Value, int]) -> _Recognised:
    if op.primitive.name == "add":
        for product, bias in (op.inputs, op.inputs[::-1]):
            inner = _made_by(product, "matmul")
            is_stored = bias in weights or bias.array is not None
            if inner and is_stored and uses[product] == 1 and same(bias.shape, product.shape[-1:]):
                found = _linear(inner, weights, uses)
                return found and ("linear", (*found[1], bias), found[2])
    if op.primitive.name != "matmul" or not op.outputs[0].dtype.is_floating_point:
        return None
    x, weight = op.inputs
    turned = _made_by(weight, "permute")
    weight = turned.inputs[0] if turned else weight
    if len(weight.shape) != 2 or not (weight in weights or weight.array is not None):
        return None
    return "linear", (x, weight), {"transposed": turned is not None}


def _mean(op: Op) -> _Recognised:
    total = _made_by(op.inputs[0], "sum") if op.primitive.name == "div" else None
    if total is None or not op.outputs[0].dtype.is_floating_point or op.inputs[1].shape:
        return None
    filled = _made_by(op.inputs[1], "full")
    divisor = filled.settings["value"] if filled else number_in(op.inputs[1])
    divisor = int(divisor) if type(divisor) is float and divisor.is_integer() else divisor
    count = math.prod(total.inputs[0].shape[axis] for axis in total.settings["axes"])
    return ("mean", total.inputs, total.settings) if same(divisor, count) else None
