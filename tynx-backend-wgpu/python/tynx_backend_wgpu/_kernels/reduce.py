"""Reductions over any axes of a lazy value, and kernels that reduce a row and then map it."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from .. import _values as values
from .._dtypes import FORMS, greatest, least, words_of
from .._planner import VECTOR_THRESHOLD, Planner, Stores
from .._scalars import template
from .._source import Launch, Source
from .._values import Load, Value
from . import ceil_div, consecutive, power_of_two

_THREADS = 256
# A longer serial sum loses digits, and software drivers cut loops off at 65,535 turns.
_MAX_TURNS = 1024
_HELD_TURNS = 4
MAX_ROW = 2**20


def identity(operation: str, dtype: str) -> float:
    return {"add": 0, "mul": 1, "maximum": least(dtype), "minimum": greatest(dtype)}[operation]


def _team_size(items: int) -> int:
    """How many threads share `items`. Few sizes, so that few pipelines are compiled."""
    return next((size for size in (1, 8, 32, 64) if items <= 4 * size), _THREADS)


def across_team(total: str, combine: str, team: int, spacing: int) -> str:
    """Leave in each thread's `total` the combination over its team."""
    if team == 1:
        return ""
    fan = min(team, 8)
    # Two levels take fewer barriers than a tree, and a barrier costs more than a few reads.
    return f"""
        partials[thread] = {total};
        workgroupBarrier();
        if (member < {fan}u) {{
            for (var other = {fan}u; other < {team}u; other += {fan}u) {{
                {total} = {combine}({total}, partials[thread + other * {spacing}u]);
            }}
            partials[thread] = {total};
        }}
        workgroupBarrier();
        {total} = partials[thread - member * {spacing}u];
        for (var other = 1u; other < {fan}u; other++) {{
            {total} = {combine}({total}, partials[thread + (other - member) * {spacing}u]);
        }}"""


def reduce(planner: Planner, operation: str, value: Value, axes: Sequence[int]) -> Value:
    """Combine the elements along `axes`, reading them in the order in which they lie."""
    order = values.memory_order(value)
    kept = [axis for axis in order if axis not in axes]
    innermost = next((axis for axis in reversed(order) if value.shape[axis] > 1), None)
    laid = values.permute(value, [*kept, *(axis for axis in order if axis in axes)])
    result = reduce_last(planner, operation, laid, len(axes), innermost in axes)
    return values.permute(result, values.inverse(kept))


def reduce_last(planner: Planner, operation: str, value: Value, rank: int, by_rows: bool) -> Value:
    """Combine along the last `rank` axes. `by_rows` says that they are innermost in memory too."""
    dtype, shape = value.dtype, value.shape[: len(value.shape) - rank]
    results, length = math.prod(shape), math.prod(value.shape[len(shape) :])
    if results == 0 or length == 0:
        return values.constant(identity(operation, dtype), dtype, shape)
    if length == 1:
        return values.reshape(value, shape)
    planner.check_count(results, length)
    value = planner.widen(value)
    form, groups = FORMS[value.dtype], consecutive(len(shape), rank)
    vector = form.itemsize == 4 and results * length >= VECTOR_THRESHOLD
    vector = vector and (length if by_rows else results) % 4 == 0
    step, width = (4 if vector and by_rows else 1), (4 if vector and not by_rows else 1)
    columns, items = results // width, length // step
    if operation == "mul" and length <= _MAX_TURNS:
        team = 1  # Members with equal factors would round alike, and their errors would add up.
    elif by_rows:
        team = _team_size(items)
    elif length <= 32 or columns >= _THREADS * 2 * planner.adapter.units:
        team = 1
    else:
        team = 8 if columns > 16 else 64
    per_group = _THREADS // team
    tiles, turns = ceil_div(columns, per_group), ceil_div(items, team)
    # Too few workgroups would idle most of the GPU, so they then share the length between them.
    splits = min(4 * planner.adapter.units // tiles, turns // 8) if turns > 32 else 1
    splits = 1 if operation == "mul" and team == 1 else splits
    chunk = ceil_div(turns, max(splits, ceil_div(turns, _MAX_TURNS))) * team * step
    splits = ceil_div(length, chunk)
    operand = value

    def core(source: Source, stores: Stores) -> Launch:
        read = source.reader(operand, groups, int(by_rows) if vector else None)
        source.storer(stores, width == 4, operand.dtype)
        one, code = form.wgsl, template(operation, operand.dtype).format("a", "b")
        source.parts.append(f"fn combine(a: {one}, b: {one}) -> {one} {{ return {code}; }}")
        start = source.constant(words_of(identity(operation, dtype), operand.dtype), operand.dtype)
        total, join, item = one, "combine", "x"
        if width == 4:
            total, join, start = f"vec4<{one}>", "combine4", f"vec4({start})"
            lanes = ", ".join(f"combine(a.{lane}, b.{lane})" for lane in "xyzw")
            source.parts.append(
                f"fn combine4(a: {total}, b: {total}) -> {total} {{ return vec4({lanes}); }}"
            )
        elif step == 4:
            item = "combine(combine(x.x, x.y), combine(x.z, x.w))"
        source.parts.append(f"var<workgroup> partials: array<{total}, {_THREADS}>;")
        spacing = 1 if by_rows else per_group
        place = f"thread / {team}u" if by_rows else f"thread % {per_group}u"
        count, across, span = source.number(results), source.number(tiles), source.number(chunk)
        main = f"""
            let member = thread / {spacing}u % {team}u;
            let split = {f"group / {across}" if splits > 1 else "0u"};
            let column = ((group - split * {across}) * {per_group}u + {place}) * {width}u;
            let end = min((split + 1u) * {span}, {source.number(length)});
            var total = {start};
            if (column < {count}) {{
                for (var r = split * {span} + member * {step}u; r < end; r += {team * step}u) {{
                    let x = {read}(column, r);
                    total = {join}(total, {item});
                }}
            }}
            {across_team("total", join, team, spacing)}
            if ((member == 0u) & (column < {count})) {{
                store(split * {count} + column, total);
            }}"""
        return source.launch(_THREADS, tiles * splits, main)

    name = f"{planner.primitive}: reduce {results!r}×{length!r}"
    result: Value = planner.kernel(
        name, (splits, *shape), value.dtype, core, [value], results * length
    )
    parts_last = values.permute(result, [*range(1, len(shape) + 1), 0])
    return planner.cast(reduce_last(planner, operation, parts_last, 1, results == 1), dtype)


def first_extreme(
    planner: Planner, operation: str, value: Value, rank: int, by_rows: bool
) -> Value:
    """The flat position, as uint32, of the first maximum or minimum along the last axes."""
    extreme = reduce_last(planner, operation, value, rank, by_rows)
    extreme = values.reshape(extreme, (*extreme.shape, *[1] * rank))
    positions = values.counting(value.shape[len(value.shape) - rank :])
    nowhere = values.constant(greatest("uint32"), "uint32")
    candidates = planner.apply(
        "where", planner.apply("attains", value, extreme), positions, nowhere
    )
    return reduce_last(planner, "minimum", candidates, rank, by_rows)


def _passes(stages: Sequence[tuple[str, str]]) -> list[list[int]]:
    """The stages by position. Neighbours that do not need each other share a pass over the row."""
    passes: list[list[int]] = []
    for position, (_, expression) in enumerate(stages):
        if not passes or any(f"s{earlier}" in expression for earlier in passes[-1]):
            passes.append([])
        passes[-1].append(position)
    return passes


def map_rows(
    planner: Planner,
    operands: Sequence[Value],
    stages: Sequence[tuple[str, str]],
    result: str,
    number: float = 0.0,
) -> Load:
    """Reduce each row of float32 operands a few times over, then map it, all in one kernel.

    A stage is an operation and what it reduces. Expressions see the operands as x0, x1 …, the
    earlier stages as s0, s1 …, the row's length as n, and `number`.
    """
    operands = planner.fit(*operands)
    shape = operands[0].shape
    rows, length = math.prod(shape[:-1]), shape[-1]
    width = 4 if length % 4 == 0 and rows * length >= VECTOR_THRESHOLD else 1
    team = _team_size(length // width)
    team = min(power_of_two(length // width), 8) if team == 1 and length > width else team
    lanes = [f".{lane}" for lane in "xyzw"] if width == 4 else [""]

    def core(source: Source, stores: Stores) -> Launch:
        groups = consecutive(len(shape) - 1, 1)
        readers = [source.reader(x, groups, 1 if width == 4 else None) for x in operands]
        source.storer(stores, width == 4, "float32")
        source.parts.append(f"var<workgroup> partials: array<f32, {_THREADS}>;")
        source.parts.append("fn add(a: f32, b: f32) -> f32 { return a + b; }")
        count, size = source.number(rows), source.number(length)
        # A thread keeps its share of a short row, which is then read once and all together.
        turns = ceil_div(length, team * width) if source.specialised else 0
        held = range(turns if turns <= _HELD_TURNS else 0)

        def over_row(statements: dict[str, str]) -> str:
            """One pass, which runs each statement on the `y` of its expression."""
            used = [
                (i, read)
                for i, read in enumerate(readers)
                if f"x{i}" in "".join(statements.values())
            ]
            blocks = []
            for statement, expression in statements.items():
                each = [re.sub(r"\bx\d", rf"\g<0>{lane}", expression) for lane in lanes]
                y = f"vec4({', '.join(each)})" if width == 4 else each[0]
                blocks.append(f"{{ let y = {y}; {statement} }}")
            if held:
                return " ".join(
                    f"""if (r{turn} < {size}) {{
                        let r = r{turn};
                        {" ".join(f"let x{i} = held{i}_{turn};" for i, _ in used)}
                        {" ".join(blocks)}
                    }}"""
                    for turn in held
                )
            return f"""
                for (var r = member * {width}u; r < {size}; r += {team * width}u) {{
                    {" ".join(f"let x{i} = {read}(row, r);" for i, read in used)}
                    {" ".join(blocks)}
                }}"""

        main = f"""
            let member = thread % {team}u;
            let wanted = group * {_THREADS // team}u + thread / {team}u;
            let row = min(wanted, {count} - 1u);
            let n = f32({size});
            let number = {source.constant(words_of(number, "float32"), "float32")};"""
        for turn in held:
            main += f"\nlet r{turn} = member * {width}u + {turn * team * width}u;"
            for i, read in enumerate(readers):
                main += f"let held{i}_{turn} = {read}(row, min(r{turn}, {size} - {width}u));"
        for together in _passes(stages):
            statements, joins = {}, ""
            for position in together:
                total, (operation, expression) = f"s{position}", stages[position]
                # A NaN that `max` drops comes back in the sum that always follows.
                combine, start = (
                    ("add", "0.0f") if operation == "add" else ("max", "-infinity_f32()")
                )
                steps = " ".join(f"{total} = {combine}({total}, y{lane});" for lane in lanes)
                statements[steps] = expression
                main += f"\nvar {total} = {start};"
                joins += "\nworkgroupBarrier();" if position and team > 1 else ""
                joins += across_team(total, combine, team, 1)
            main += over_row(statements) + joins
        main += f"\nif (wanted < {count}) {{{over_row({f'store(row * {size} + r, y);': result})}}}"
        return source.launch(_THREADS, ceil_div(rows, _THREADS // team), main)

    return planner.kernel(planner.primitive, shape, "float32", core, operands, 4 * rows * length)
