"""Recurrent layers and their gradients: one product for the inputs, one kernel for many steps."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tynx.backend import Spec

from .. import _values as values
from .._adapter import Adapter
from .._kernels import recurrent as kernels
from .._kernels.recurrent import Phase
from .._planner import Planner
from .._values import Value
from .arrays import concat, flip
from .layers import matmul

_MAX_WEIGHTS = 1 << 20
_MAX_STEP_WORK = 1 << 26
"""Each sample reads all the weights at each step. Beyond these, a product per step is faster."""

# Each gives the activated gates g0 …, the `next` h and the `extra` that its gradient needs.
_CELLS = {
    "rnn": "let g0 = SQUASH[a(0) + b(0) + r(0)]; let next = g0; let extra = 0.0;",
    "gru": """
        let g0 = GATE[a(0) + b(0) + r(0)];
        let g1 = GATE[a(1) + b(1) + r(1)];
        let extra = b(2) + r(2);
        let g2 = SQUASH[a(2) + g0 * extra];
        let next = g2 + g1 * (hidden[unit] - g2);""",
    "gru_reset_first": """
        let g0 = GATE[a(0) + b(0) + r(0)];
        let g1 = GATE[a(1) + b(1) + r(1)];
        let extra = shares[unit];
        let g2 = SQUASH[a(2) + b(2) + r(2)];
        let next = g2 + g1 * (hidden[unit] - g2);""",
    "lstm": """
        let g0 = GATE[a(0) + b(0) + r(0)];
        let g1 = GATE[a(1) + b(1) + r(1)];
        let g2 = SQUASH[a(2) + b(2) + r(2)];
        let g3 = GATE[a(3) + b(3) + r(3)];
        let extra = memory[unit];
        let remembered = g1 * extra + g0 * g2;
        let next = g3 * SQUASH[remembered];
        memory[unit] = select(extra, remembered, live);""",
}
_GRU_SLOPES = """
    let d2 = THROUGH_SQUASH[g * (1.0 - gates(1)), gates(2)];
    let d1 = THROUGH_GATE[g * (before(0) - gates(2)), gates(1)];
    let direct = g * gates(1);"""
# From g, the gradient of the step's h, each gives those of the gates d0 … before their activation,
# and what reaches the old h other than through the weights.
_SLOPES = {
    "rnn": "let d0 = THROUGH_SQUASH[g, gates(0)]; let direct = 0.0;",
    "gru": f"{_GRU_SLOPES} let d0 = THROUGH_GATE[d2 * extra(0), gates(0)];",
    "gru_reset_first": f"{_GRU_SLOPES} let d0 = THROUGH_GATE[r(2) * before(0), gates(0)];",
    "lstm": """
        let shown = SQUASH[gates(1) * extra(0) + gates(0) * gates(2)];
        let gc = memory[unit] + THROUGH_SQUASH[g * gates(3), shown];
        let d0 = THROUGH_GATE[gc * gates(2), gates(0)];
        let d1 = THROUGH_GATE[gc * extra(0), gates(1)];
        let d2 = THROUGH_SQUASH[gc * gates(0), gates(2)];
        let d3 = THROUGH_GATE[g * shown, gates(3)];
        let direct = 0.0;
        memory[unit] = select(memory[unit], gc * gates(1), live);""",
}
# A cell's functions, and a gradient's way back through each from its result, by how its name ends.
_USUAL = {
    "GATE": "sigmoid_f32({0})",
    "THROUGH_GATE": "{0} * {1} * (1.0 - {1})",
    "SQUASH": "tanh_f32({0})",
    "THROUGH_SQUASH": "{0} * (1.0 - {1} * {1})",
}
_VARIANTS = {
    "relu": {"SQUASH": "maximum_f32({0}, 0.0)", "THROUGH_SQUASH": "select(0.0, {0}, {1} > 0.0)"},
    "hard": {
        "GATE": "minimum_f32(maximum_f32(0.2 * ({0}) + 0.5, 0.0), 1.0)",
        "THROUGH_GATE": "select(0.0, 0.2 * {0}, ({1} > 0.0) & ({1} < 1.0))",
    },
}


def _kind(cell: str) -> str:
    return "rnn" if cell.startswith("rnn") else cell.partition("+")[0]


def _spelt(cell: str, code: str) -> str:
    """The code with this cell's functions."""
    forms = _USUAL | _VARIANTS.get(cell[-4:], {})
    return re.sub(r"([A-Z_]+)\[(.*?)]", lambda use: forms[use[1]].format(*use[2].split(", ")), code)


def accepts(adapter: Adapter, primitive: str, inputs: Sequence[Spec]) -> bool:
    weight = inputs[6 if primitive == "recurrent_backward" else 2]
    (steps, batch, _), (rows, size) = inputs[0].shape, weight.shape
    return (
        weight.dtype != "float64"
        and 0 not in (steps, batch, size)
        and rows * size <= min(_MAX_WEIGHTS, _MAX_STEP_WORK // batch)
        and kernels.shared_bytes(rows // size, size) <= adapter.shared_bytes
    )


def _through_time(
    planner: Planner,
    phases: Sequence[Phase],
    lines: int,
    operands: Mapping[str, Value],
    weight: Value,
    states: Sequence[Value],
    lengths: Value | None,
    backwards: bool,
) -> tuple[Value, list[Value]]:
    """`kernels.recur` in either direction, on operands [steps, batch, any × size]."""
    (steps, batch, _), (size, gates, _) = next(iter(operands.values())).shape, weight.shape

    def ordered(x: Value) -> Value:
        return flip(planner, x, (0,)) if backwards else x

    live: Value = values.constant(1, "bool", (steps, batch))
    if lengths is not None:
        times = planner.cast(values.counting((steps, 1)), "int64")
        live = ordered(planner.plain(planner.apply("lt", times, lengths)))
    lined = {
        name: ordered(
            values.reshape(
                planner.plain(planner.widen(x)), (steps, batch, x.shape[2] // size, size)
            )
        )
        for name, x in operands.items()
    }
    weight = planner.row_major(
        values.pad(planner.plain(planner.widen(weight)), (0, 0, 0), (0, 0, -size % 4), 0)
    )
    stretch = max(planner.adapter.max_turns // kernels.turns(gates, size), 1)
    last: list[Value] = [planner.plain(planner.widen(state)) for state in states]
    parts = []
    for first in range(0, steps, stretch):
        cut = functools.partial(
            values.narrow, axis=0, start=first, size=min(stretch, steps - first)
        )
        now = {name: cut(x) for name, x in lined.items()}
        part, last = kernels.recur(planner, phases, lines, now, weight, last, cut(live))
        parts.append(part)
    return ordered(concat(planner, *parts, axis=0)), last


def _lines(planner: Planner, lined: Value, first: int, count: int) -> Value:
    return planner.reshape(
        values.narrow(lined, 2, first, count), (*lined.shape[:2], count * lined.shape[3])
    )


def _forward(
    keeps: bool, planner: Planner, *operands: Value, cell: str, reverse: bool
) -> list[Value]:
    x, input_weight, hidden_weight, input_bias, hidden_bias, h, c, *lengths = operands
    size, widen = h.shape[1], planner.widen
    gates = hidden_weight.shape[0] // size
    fed = matmul(planner, widen(x), values.permute(widen(input_weight), (1, 0)))
    fed = planner.apply("add", fed, widen(input_bias))
    bias = values.expand(planner.plain(widen(hidden_bias)), fed.shape)
    weight = planner.reshape(values.permute(hidden_weight, (1, 0)), (size, gates, size))

    kept = ["hidden[unit]", "extra", *(f"g{gate}" for gate in range(gates))] * keeps
    written = ["select(0.0, next, live)", *kept]
    code = _spelt(cell, _CELLS[_kind(cell)])
    code += "".join(f"put({line}, {value});" for line, value in enumerate(written))
    code += "hidden[unit] = select(hidden[unit], next, live);"
    phases = [Phase(code, "hidden[k]", range(gates))]
    if _kind(cell) == "gru_reset_first":
        reset = _spelt(cell, "shares[unit] = GATE[a(0) + b(0) + r(0)] * hidden[unit];")
        phases = [Phase(reset, "hidden[k]", range(2)), Phase(code, "shares[k]", range(2, 3))]
    lined, states = _through_time(
        planner,
        phases,
        len(written),
        {"a": fed, "b": bias},
        weight,
        (h, c),
        next(iter(lengths), None),
        reverse,
    )
    spans = [(3, gates), (1, 1), (2, 1)] * keeps
    results = [_lines(planner, lined, 0, 1), *states, *(_lines(planner, lined, *s) for s in spans)]
    return [planner.cast(result, x.dtype) for result in results]


def _backward(planner: Planner, *operands: Value, cell: str, reverse: bool) -> list[Value]:
    gy, gh, gc, activated, before, extra, hidden_weight, *lengths = operands
    size = gy.shape[2]
    gates = hidden_weight.shape[0] // size
    weight = values.permute(planner.reshape(hidden_weight, (gates, size, size)), (1, 0, 2))

    # Only a GRU's state has another share in a gate than its input has.
    fed = [f"select(0.0, d{gate}, live)" for gate in range(gates)]
    recalled = [*fed[:2], "select(0.0, d2 * gates(0), live)"] if _kind(cell) == "gru" else fed
    written = fed if recalled is fed else fed + recalled
    start, state = "let g = hidden[unit] + gy(0);", f"shares[gate * {size}u + k]"
    code = start + _spelt(cell, _SLOPES[_kind(cell)])
    code += "".join(f"put({i}, {value});" for i, value in enumerate(written))
    code += "".join(f"shares[{i * size}u + unit] = {value};" for i, value in enumerate(recalled))
    code += "hidden[unit] = select(hidden[unit], direct, live);"
    terms = [f"r({gate})" for gate in range(gates)]
    phases, recalls = [Phase(code)], range(gates)
    if _kind(cell) == "gru_reset_first":
        candidate = Phase(f"{start} {_spelt(cell, _GRU_SLOPES)} shares[{2 * size}u + unit] = d2;")
        phases, recalls = [candidate, Phase(code, state, range(2, 3))], range(2)
        terms[2] = "r(2) * gates(0)"
    phases.append(Phase(f"hidden[unit] += select(0.0, {' + '.join(terms)}, live);", state, recalls))

    given = {"gy": gy, "gates": activated, "before": before, "extra": extra}
    given = {name: x for name, x in given.items() if f"{name}(" in code}
    lined, states = _through_time(
        planner,
        phases,
        len(written),
        given,
        weight,
        (gh, gc),
        next(iter(lengths), None),
        not reverse,
    )
    shares = [_lines(planner, lined, first, gates) for first in (0, len(written) - gates)]
    return [planner.cast(result, gy.dtype) for result in (*shares, *states)]


LOWERINGS: dict[str, Callable[..., Any]] = {
    "recurrent": functools.partial(_forward, False),
    "recurrent_forward": functools.partial(_forward, True),
    "recurrent_backward": _backward,
}
