"""Non-maximum suppression in one kernel, after a sort: a workgroup takes one class of one image."""

from __future__ import annotations

import math

from .. import _values as values
from .._dtypes import words_of
from .._planner import Planner, Step, Stores
from .._source import Launch, Source
from .._values import Value
from . import ceil_div, consecutive
from .order import sorting_order

_THREADS = 256


def turns(count: int, limit: int) -> int:
    """The most that a thread's loops turn."""
    return (ceil_div(count, _THREADS) + 1) * (min(limit, count) + 2) + limit // _THREADS


def suppress_boxes(
    planner: Planner, boxes: Value, scores: Value, limit: int, overlap: float, floor: float
) -> Value:
    (batch, classes, count), shape = scores.shape, (*scores.shape[:2], limit)
    if count == 0:
        return values.constant(-1, "int64", shape)
    boxes, scores = (planner.plain(planner.widen(x)) for x in (boxes, scores))
    order, result = sorting_order(planner, scores, descending=True), planner.fresh(shape, "int32")

    def core(source: Source, stores: Stores) -> Launch:
        corners = source.reader(boxes, consecutive(1, 1, 1), 2)
        score, at = (source.reader(x, consecutive(2, 1)) for x in (scores, order))
        chosen, total, most = (
            source.bind(result.slot, "i32", True),
            source.number(count),
            source.number(limit),
        )
        too_much, too_low = (
            source.constant(words_of(x, "float32"), "float32") for x in (overlap, floor)
        )
        source.parts.append(f"""
            var<workgroup> earliest: atomic<u32>;
            var<workgroup> winner: u32;
            fn box_of(group: u32, index: u32) -> vec4<f32> {{
                let c = {corners}(group / {source.number(classes)}, index, 0u);
                return vec4(min(c.xy, c.zw), max(c.xy, c.zw));
            }}
            fn overlaps(a: vec4<f32>, b: vec4<f32>) -> bool {{
                let sides = max(min(a.zw, b.zw) - max(a.xy, b.xy), vec2(0.0));
                let both = sides.x * sides.y;
                let either = (a.z - a.x) * (a.w - a.y) + (b.z - b.x) * (b.w - b.y) - both;
                let ratio = refined_div(both, either);
                return !is_nan_f32(ratio) & (ratio > {too_much});
            }}""")
        # Each thread takes the next best box, and holds it against those that are kept so far. Then
        # the earliest thread whose box is left keeps it, until none is.
        main = f"""
            let start = group * {most};
            var kept = 0u;
            for (var first = 0u; (first < {total}) & (kept < {most}); first += {_THREADS}u) {{
                let index = {at}(group, min(first + thread, {total} - 1u));
                let own = {score}(group, index);
                let mine = box_of(group, index);
                var left = (first + thread < {total}) & !is_nan_f32(own) & (own > {too_low});
                for (var i = 0u; left & (i < kept); i++) {{
                    left = !overlaps(mine, box_of(group, u32({chosen}[start + i])));
                }}
                while (kept < {most}) {{
                    if (thread == 0u) {{ atomicStore(&earliest, {_THREADS}u); }}
                    workgroupBarrier();
                    if (left) {{ atomicMin(&earliest, thread); }}
                    workgroupBarrier();
                    if (thread == 0u) {{ winner = atomicLoad(&earliest); }}
                    let next = workgroupUniformLoad(&winner);
                    if (next == {_THREADS}u) {{ break; }}
                    if (thread == next) {{ {chosen}[start + kept] = i32(index); }}
                    let theirs = box_of(group, {at}(group, first + next));
                    left = left & (thread != next) & !overlaps(mine, theirs);
                    kept++;
                }}
                storageBarrier();
            }}
            for (var i = kept + thread; i < {most}; i += {_THREADS}u) {{
                {chosen}[start + i] = -1;
            }}"""
        return source.launch(_THREADS, batch * classes, main)

    flops, read = 20 * math.prod(shape) * count, [boxes, scores, order]
    planner.steps.append(
        Step(planner.primitive, planner.label, math.prod(shape), [], core, read, result.slot, flops)
    )
    return planner.cast(result, "int64")
