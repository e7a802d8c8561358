"""The steps of a recurrent layer in one kernel: a workgroup takes one sample through time.

Each step fills some lines of `size` elements for each sample, and the two states follow the last.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .. import _values as values
from .._planner import Planner, Stores
from .._source import Launch, Source
from .._values import Value
from . import ceil_div, consecutive

_THREADS = 256


class Phase(NamedTuple):
    """WGSL that runs for each `unit`, after the products of the gates in `recalls` with `state`.

    It sees an operand x as x(i), its line i at this step, and the product for gate i as r(i).
    It writes line i with put(i, value).
    """

    code: str
    state: str = ""
    """Element `k` of the vector that multiplies the weights of `gate`."""
    recalls: range = range(0)


def shared_bytes(gates: int, size: int) -> int:
    return 4 * (2 * gates + 2) * (size + 3)


def turns(gates: int, size: int) -> int:
    """About how often a thread's loops turn in one step."""
    return (ceil_div(gates * ceil_div(size, 4), _THREADS) + 1) * (size + 8)


def recur(
    planner: Planner,
    phases: Sequence[Phase],
    lines: int,
    operands: Mapping[str, Value],
    weight: Value,
    states: Sequence[Value],
    live: Value,
) -> tuple[Value, list[Value]]:
    """The lines [steps, batch, lines, size], and the last states [batch, size].

    The operands are [steps, batch, any, size], and `live` is [steps, batch]. `weight` is [size,
    gates, padded], with the size padded to a multiple of four. Phases keep the states in the arrays
    `hidden` and `memory`, and may use `shares`, which holds a vector for each gate.
    """
    (steps, batch), (size, gates, padded) = live.shape, weight.shape

    def core(source: Source, stores: Stores) -> Launch:
        readers = {name: source.reader(x, consecutive(1, 1, 1, 1)) for name, x in operands.items()}
        read_weight = source.reader(weight, consecutive(1, 2), 1)
        read_h, read_c, read_live = (source.reader(x, consecutive(1, 1)) for x in (*states, live))
        source.storer(stores, False, "float32")
        source.parts.append(f"""
            var<workgroup> hidden: array<f32, {size}>;
            var<workgroup> memory: array<f32, {size}>;
            var<workgroup> shares: array<f32, {gates * size}>;
            var<workgroup> recalled: array<vec4<f32>, {gates * padded // 4}>;
            fn recalled_at(i: u32) -> f32 {{ return recalled[i / 4u][i % 4u]; }}""")
        count, samples = source.parameter(steps), source.number(batch)

        def each_unit(body: str) -> str:
            return f"""
                for (var unit = thread; unit < {size}u; unit += {_THREADS}u) {{ {body} }}
                workgroupBarrier();"""

        def run(phase: Phase) -> str:
            code = phase.code
            for name, read in readers.items():
                code = re.sub(rf"\b{name}\((\d)\)", rf"{read}(t, group, \1u, unit)", code)
            code = re.sub(r"\br\((\d)\)", rf"recalled_at(\1u * {padded}u + unit)", code)
            code = re.sub(r"\bput\((\d+),", rf"store((line + \1u) * {size}u + unit,", code)
            first, end = (gate * padded // 4 for gate in (phase.recalls.start, phase.recalls.stop))
            product = f"""
                for (var j = {first}u + thread; j < {end}u; j += {_THREADS}u) {{
                    let gate = j / {padded // 4}u;
                    var sum = vec4<f32>();
                    for (var k = 0u; k < {size}u; k++) {{
                        sum = fma(vec4({phase.state}), {read_weight}(k, 4u * j), sum);
                    }}
                    recalled[j] = sum;
                }}
                workgroupBarrier();"""
            return (product if phase.recalls else "") + each_unit(code)

        begin = f"hidden[unit] = {read_h}(group, unit); memory[unit] = {read_c}(group, unit);"
        finish = f"""
            let at = ({count} * {samples} * {lines}u + group) * {size}u + unit;
            store(at, hidden[unit]);
            store(at + {samples} * {size}u, memory[unit]);"""
        main = f"""
            {each_unit(begin)}
            for (var t = 0u; t < {count}; t++) {{
                let live = {read_live}(t, group) != 0u;
                let line = (t * {samples} + group) * {lines}u;
                {"".join(map(run, phases))}
            }}
            {each_unit(finish)}"""
        return source.launch(_THREADS, batch, main)

    filled, flops = steps * batch * lines, 2 * steps * batch * gates * size * size
    read = [*operands.values(), weight, *states, live]
    result = planner.kernel(
        planner.primitive, (filled + 2 * batch, size), "float32", core, read, flops
    )
    every_step = values.reshape(values.narrow(result, 0, 0, filled), (steps, batch, lines, size))
    return every_step, [values.narrow(result, 0, filled + i * batch, batch) for i in (0, 1)]
