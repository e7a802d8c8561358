"""RNN, GRU and LSTM.

The usual cells are the `recurrent` primitive. Those with other activations, clipping, peepholes or
coupled gates run outside the capture, which would otherwise be traced again for each length.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal

from tynx import Tensor
from tynx.extend.arrays import slice_axis, transposed, zeros_as
from tynx.extend.primitives import concat, recurrent
from tynx_onnx._ir.graph import OnnxNode
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators.common import expect_rank, permuted, reshaped
from tynx_onnx._operators.indexing import checked
from tynx_onnx._operators.recurrent_cells import Cell, activations_of
from tynx_onnx._operators.shapes import pieces

# The schema of GRU's first version misspells its default.
Direction = Literal["forward", "reverse", "bidirectional", "foward"]

_USUAL = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
# How the primitive's name for a cell ends, by its gates' activation and its other one.
_ENDINGS = {("sigmoid", "tanh"): "", ("sigmoid", "relu"): "+relu", ("hardsigmoid", "tanh"): "+hard"}
_HARD_SIGMOID = {"alpha": 0.2, "beta": 0.5}
# Where each of the primitive's gates is in ONNX's order.
_GATE_ORDER = {"RNN": (0,), "GRU": (1, 0, 2), "LSTM": (0, 2, 3, 1)}


def _primitive_name(cell: Cell) -> str | None:
    names = [function.name for function in cell.functions]
    settings = [setting for function in cell.functions for setting in function.settings]
    is_usual = all(math.isclose(n, _HARD_SIGMOID[key], rel_tol=1e-7) for key, n in settings)
    if cell.clip is not None or not is_usual or (cell.kind == "LSTM" and cell.variant):
        return None
    if cell.kind == "RNN":
        return f"rnn_{names[0]}" if names[0] in ("tanh", "relu") else None
    ending = _ENDINGS.get((names[0], names[1])) if names[1] == names[-1] else None
    kind = "gru_reset_first" if cell.kind == "GRU" and not cell.variant else cell.kind.lower()
    return None if ending is None else kind + ending


def _is_unusual(node: OnnxNode) -> bool:
    given, kind, each = node.attributes.get, node.op_type, len(_USUAL[node.op_type])
    names = [name.lower() for name in given("activations") or _USUAL[kind]]
    if any(node.inputs[7:]) or len(names) % each or not set().union(*_ENDINGS).issuperset(names):
        return True
    functions = activations_of(names, given("activation_alpha", []), given("activation_beta", []))
    groups = (tuple(functions[first : first + each]) for first in range(0, len(names), each))
    cells = (Cell(kind, own, given("clip"), bool(given("input_forget"))) for own in groups)
    return not all(map(_primitive_name, cells))


def _reordered(kind: str, x: Tensor) -> Tensor:
    order = _GATE_ORDER[kind]
    gates = pieces(x, [x.shape[0] // len(order)] * len(order), 0)
    return concat(*(gates[index] for index in order), axis=0)


def _layer(kind: str) -> Callable[..., tuple[Tensor, ...]]:
    def lowering(
        x: Tensor,
        w: Tensor,
        r: Tensor,
        b: Tensor | None = None,
        sequence_lens: Tensor | None = None,
        initial_h: Tensor | None = None,
        initial_c: Tensor | None = None,
        peepholes: Tensor | None = None,
        *,
        activation_alpha: list[float] | None = None,
        activation_beta: list[float] | None = None,
        activations: list[str] | None = None,
        clip: float | None = None,
        direction: Direction = "forward",
        hidden_size: int | None = None,
        input_forget: int = 0,
        layout: Literal[0, 1] = 0,
        linear_before_reset: int = 0,
    ) -> tuple[Tensor, ...]:
        for name, operand in (("X", x), ("W", w), ("R", r)):
            expect_rank(name, operand, 3)
        states = [initial_h, initial_c]
        if layout:
            x, states = (
                permuted(x, 1, 0, 2),
                [s if s is None else permuted(s, 1, 0, 2) for s in states],
            )
        directions, size = 1 + (direction == "bidirectional"), hidden_size or r.shape[2]
        rows, state_shape = len(_GATE_ORDER[kind]) * size, (directions, x.shape[1], size)
        h, c = (zeros_as(x, state_shape) if state is None else state for state in states)
        b = zeros_as(w, (directions, 2 * rows)) if b is None else b
        for name, operand, shape in (
            ("W", w, (directions, rows, x.shape[2])),
            ("R", r, (directions, rows, size)),
            ("B", b, (directions, 2 * rows)),
            ("initial_h", h, state_shape),
            ("initial_c", c, state_shape),
        ):
            if operand.shape != shape:
                raise ValueError(
                    f"expected {name} of shape {list(shape)}, got {list(operand.shape)}"
                )
        lengths = None if sequence_lens is None else checked(sequence_lens.long(), x.shape[0] + 1)

        each = len(_USUAL[kind])
        names = [name.lower() for name in activations or _USUAL[kind] * directions]
        if len(names) < each * directions:
            raise ValueError(f"expected {each * directions} activations, got {activations}")
        functions = activations_of(names, activation_alpha or [], activation_beta or [])
        results = []
        for index in range(directions):
            own = tuple(functions[index * each : (index + 1) * each])
            cell = Cell(
                kind, own, clip, bool(linear_before_reset if kind == "GRU" else input_forget)
            )
            weights = [_of_direction(w, index), _of_direction(r, index)]
            weights += pieces(_of_direction(b, index), [rows, rows], 0)
            first = _of_direction(h, index), _of_direction(c, index)
            reverse = index == 1 or direction == "reverse"
            if peepholes is None and (usual := _primitive_name(cell)):
                operands = [x, *(_reordered(kind, weight) for weight in weights), *first]
                operands += [] if lengths is None else [lengths]
                results.append(recurrent.many(*operands, cell=usual, reverse=reverse))
            else:
                fed, hidden = x @ transposed(weights[0]) + weights[2], weights[1::2]
                hidden += [] if peepholes is None else [_of_direction(peepholes, index)]
                results.append(cell.run(fed, *first, hidden, lengths, reverse))

        y = _stacked([result[0] for result in results], 1)
        h, c = (_stacked([result[state] for result in results], 0) for state in (1, 2))
        if layout:
            return permuted(y, 2, 0, 1, 3), permuted(h, 1, 0, 2), permuted(c, 1, 0, 2)
        return y, h, c

    return lowering


def _of_direction(x: Tensor, index: int) -> Tensor:
    return reshaped(x if x.shape[0] == 1 else slice_axis(x, 0, index, 1), *x.shape[1:])


def _stacked(parts: list[Tensor], axis: int) -> Tensor:
    parts = [reshaped(part, *part.shape[:axis], 1, *part.shape[axis:]) for part in parts]
    return parts[0] if len(parts) == 1 else concat(*parts, axis=axis)


lowers("RNN", eager=_is_unusual, ignores=("output_sequence",))(_layer("RNN"))
lowers("GRU", eager=_is_unusual, ignores=("output_sequence",))(_layer("GRU"))
lstm = lowers("LSTM", eager=_is_unusual, ignores=("output_sequence",))(_layer("LSTM"))
