"""Kernels in which order matters: running sums, sorting and scattering."""

from __future__ import annotations

import math
from typing import cast

from .. import _values as values
from .._dtypes import FORMS, packing_of
from .._planner import Planner, Step, Stores
from .._scalars import template
from .._source import Launch, Source
from .._values import Load, Slot, Term, Value
from . import ceil_div, consecutive
from .reduce import reduce_last

_THREADS = 64
_SCAN_CHUNK = 64
_SEARCH_THRESHOLD = 32
_SOFTWARE_LOOP_LIMIT = 60_000


def _each(source: Source, count: int, body: str) -> Launch:
    """One thread for each `i` below `count`."""
    main = f"""
        let i = group * {_THREADS}u + thread;
        if (i >= {source.parameter(count)}) {{ return; }}
        {body}"""
    return source.launch(_THREADS, ceil_div(count, _THREADS), main)


def running_sum(planner: Planner, value: Value) -> Value:
    """Along the last axis. Each thread sums one chunk, starting from the sum of those before it."""
    *outer, length = value.shape
    rank, chunks, dtype = len(outer), ceil_div(length, _SCAN_CHUNK), value.dtype
    before: Value = values.constant(0, dtype, (*outer, chunks))
    if chunks > 1:
        value = planner.plain(value)
        whole = values.narrow(value, rank, 0, (chunks - 1) * _SCAN_CHUNK)
        split = values.reshape(whole, (*outer, chunks - 1, _SCAN_CHUNK))
        sums = running_sum(planner, reduce_last(planner, "add", split, 1, True))
        before = values.pad(planner.plain(sums), [*[0] * rank, 1], [0] * (rank + 1), 0)
    operands = [value, before]

    def core(source: Source, stores: Stores) -> Launch:
        read, read_before = (source.reader(x, consecutive(rank, 1)) for x in operands)
        source.storer(stores, False, dtype)
        size, count = source.number(length), source.number(chunks)
        body = f"""
            let lane = i / {count};
            let first = i % {count} * {_SCAN_CHUNK}u;
            var total = {read_before}(lane, i % {count});
            for (var j = first; j < min(first + {_SCAN_CHUNK}u, {size}); j++) {{
                total = {template("add", dtype).format("total", f"{read}(lane, j)")};
                store(lane * {size} + j, total);
            }}"""
        return _each(source, math.prod(outer) * chunks, body)

    return planner.kernel(planner.primitive, value.shape, dtype, core, operands)


def _merge(
    planner: Planner, keys: Load, order: Value, run: int, fan: int, descending: bool
) -> Load:
    """Merge each `fan` sorted runs: an element's place is the number that go before it in each."""
    result, size = planner.fresh(keys.shape, "uint32"), math.prod(keys.shape)

    def core(source: Source, stores: Stores) -> Launch:
        key, at = (source.reader(x, consecutive(len(keys.shape) - 1, 1)) for x in (keys, order))
        length, width, span = map(source.parameter, (keys.shape[-1], run, min(run * fan, 2**31)))
        precedes = template("precedes", keys.dtype)
        precedes = precedes.format("{1}", "{0}") if descending else precedes
        body = f"""
            let lane = i / {length};
            let position = i % {length};
            let origin = {at}(lane, position);
            let mine = {key}(lane, origin);
            let first = position / {span} * {span};
            let own = position / {width} * {width};
            var place = first + position - own;
            for (var start = first; start < min(first + {span}, {length}); start += {width}) {{
                var low = start;
                var high = select(min(start + {width}, {length}), start, start == own);
                while (low < high) {{
                    let middle = (low + high) / 2u;
                    let other = {key}(lane, {at}(lane, middle));
                    let ahead = {precedes.format("other", "mine")} != 0u;
                    let behind = {precedes.format("mine", "other")} != 0u;
                    if (select(ahead, !behind, start < own)) {{ low = middle + 1u; }}
                    else {{ high = middle; }}
                }}
                place += low - start;
            }}
            {source.bind(result.slot, "u32", written=True)}[lane * {length} + place] = origin;"""
        return _each(source, size, body)

    planner.steps.append(Step("sort", planner.label, size, [], core, [keys, order], result.slot))
    return result


def sorting_order(planner: Planner, keys: Value, descending: bool) -> Value:
    """The stable order along the last axis, as uint32."""
    order = values.expand(values.counting(keys.shape[-1:]), keys.shape)
    run = 1
    while run < keys.shape[-1]:
        fan = 32 if run == 1 else 8
        order, run = _merge(planner, planner.plain(keys), order, run, fan, descending), run * fan
    return order


def _segment_starts(planner: Planner, indices: Value, order: Value, size: int) -> Load:
    """For each target from 0 to `size`, how many of a lane's indices are less than it."""
    *outer, count = indices.shape

    def core(source: Source, stores: Stores) -> Launch:
        index, at = (source.reader(x, consecutive(len(outer), 1)) for x in (indices, order))
        source.storer(stores, False, "uint32")
        targets = source.number(size + 1)
        body = f"""
            let lane = i / {targets};
            var low = 0u;
            var high = {source.parameter(count)};
            while (low < high) {{
                let middle = (low + high) / 2u;
                let found = {index}(lane, {at}(lane, middle));
                if (found < i % {targets}) {{ low = middle + 1u; }} else {{ high = middle; }}
            }}
            store(i, low);"""
        return _each(source, math.prod(outer) * (size + 1), body)

    return planner.kernel("sort", (*outer, size + 1), "uint32", core, [indices, order])


def overwrite(planner: Planner, x: Load, indices: Load, updates: Value, axis: int) -> Load:
    """Set one element of each line along `axis` in place, unless a check of this run has failed."""
    fitted, rank = planner.fit(x, indices, updates)[2], len(x.shape)
    starts = x._replace(shape=updates.shape, dtype="uint32", slot=None)
    operands = [starts, values.expand(indices, updates.shape), fitted]
    element = packing_of(x.dtype, cast(Slot, x.slot).packing).element

    def core(source: Source, stores: Stores) -> Launch:
        start, index, new = (source.reader(operand, consecutive(rank)) for operand in operands)
        body = f"""
            if (has_failed()) {{ return; }}
            let at = {start}(i) + {index}(i) * {source.number(x.address.strides[axis])};
            {source.bind(x.slot, element, written=True)}[at] = {element}({new}(i));"""
        return _each(source, math.prod(updates.shape), body)

    count = math.prod(updates.shape)
    step = Step("scatter in place", planner.label, count, [], core, [x, *operands], x.slot)
    step.transient = True
    planner.steps.append(step)
    planner.spent.remove(x)  # It is the result now, which may have more readers.
    planner.overwritten.add(x.slot)
    return x


def scatter(
    planner: Planner, x: Value, indices: Load, updates: Value, axis: int, operation: str | None
) -> Value:
    """Combine `updates` into `x` by `operation`, or overwrite it. The uint32 indices broadcast.

    Each element collects its own updates, in order. That needs no atomics, so it works for every
    dtype and gives the same bits every time.
    """
    rank, size, count, dtype = len(x.shape), x.shape[axis], updates.shape[axis], x.dtype
    lookup: list[Value] = [values.expand(indices, updates.shape)]
    if count > _SEARCH_THRESHOLD:
        turn = [*range(axis), *range(axis + 1, rank), axis]
        lanes = values.permute(indices, turn)
        order = sorting_order(planner, lanes, descending=False)
        starts = _segment_starts(planner, lanes, order, size)
        lookup = [
            values.expand(
                values.permute(v, values.inverse(turn)), values.replaced(x.shape, axis, n)
            )
            for v, n in ((order, count), (starts, size + 1))
        ]
    operands = planner.fit(x, updates, *lookup)
    may_be_cut = planner.adapter.kind == "software" and count > _SOFTWARE_LOOP_LIMIT
    site: Term | None = None
    if may_be_cut:
        site = planner.fault(RuntimeError, "too many updates of one element for a software adapter")

    def core(source: Source, stores: Stores) -> Launch:
        groups = consecutive(axis, 1, rank - axis - 1)
        old, new, *found = (source.reader(operand, groups) for operand in operands)
        source.storer(stores, False, dtype)
        inner, targets = source.number(math.prod(x.shape[axis + 1 :])), source.number(size)
        combined = template(operation, dtype).format("total", "update") if operation else "update"
        if len(found) == 1:
            first, end = "0u", source.parameter(count)
            source_of, matches = "t", f"{found[0]}(before, t, after) == j"
        else:
            first, end = f"{found[1]}(before, j, after)", f"{found[1]}(before, j + 1u, after)"
            first = first if operation else f"max({first}, max(end, 1u) - 1u)"
            source_of, matches = f"{found[0]}(before, t, after)", "true"
        check = f"_ = report(t < end, {source.parameter(site.words[0])}, vec2(0u));" if site else ""
        body = f"""
            let after = i % {inner};
            let j = i / {inner} % {targets};
            let before = i / {inner} / {targets};
            let end = {end};
            var total: {FORMS[dtype].wgsl} = {old}(before, j, after);
            var t = {first};
            for (; t < end; t++) {{
                if ({matches}) {{
                    let update = {new}(before, {source_of}, after);
                    total = {combined};
                }}
            }}
            {check}
            store(i, total);"""
        return _each(source, math.prod(x.shape), body)

    return cast(
        Value, planner.kernel(planner.primitive, x.shape, dtype, core, operands, 0, may_be_cut)
    )
