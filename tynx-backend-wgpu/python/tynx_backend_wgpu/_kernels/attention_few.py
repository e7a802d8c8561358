"""Attention for few queries, as in decoding: a whole workgroup shares the keys of each."""

from __future__ import annotations

from .._adapter import Adapter
from .._planner import Stores
from .._source import Launch, Source
from .attention import Attention, locate

_THREADS = 256
MAX_SIDE = 4 * _THREADS
"""The greatest depth and width."""


def kernel(source: Source, stores: Stores, work: Attention, adapter: Adapter) -> Launch:
    matrices, rows, _, depth, width = work.sizes
    constants, across, along = work.define(source, stores, adapter), depth // 4, width // 4
    teams = _THREADS // along
    source.parts.append(f"""
        var<workgroup> asked: array<vec4<f32>, {across}>;
        var<workgroup> block: array<f32, {_THREADS}>;
        var<workgroup> peaks: array<f32, 16>;
        var<workgroup> sums: array<vec4<f32>, {_THREADS}>;""")
    # First a thread scores one key. Then each team takes some keys, and a member four columns.
    main = f"""
        {constants}
        {locate(source, rows, 1)}
        let team = thread / {along}u;
        let column = thread % {along}u * 4u;
        if (thread < {across}u) {{ asked[thread] = query(matrix_index, corner, 4u * thread); }}
        let seen = span(matrix_index, corner);
        var top = lowest;
        var total = 0.0;
        var sum = vec4<f32>();
        for (var k = first; k < end; k += {_THREADS}u) {{
            workgroupBarrier();
            var product = 0.0;
            for (var c = 0u; c < {across}u; c++) {{
                product = dot_add(asked[c], key(matrix_index, k + thread, 4u * c), product);
            }}
            block[thread] = score(matrix_index, corner, seen, k + thread, product);
            workgroupBarrier();
            if (thread < 16u) {{
                var peak = top;
                for (var j = thread; j < {_THREADS}u; j += 16u) {{ peak = max(peak, block[j]); }}
                peaks[thread] = peak;
            }}
            workgroupBarrier();
            var peak = top;
            for (var j = 0u; j < 16u; j++) {{ peak = max(peak, peaks[j]); }}
            let factor = weight(top - peak);
            top = peak;
            total *= factor;
            sum *= factor;
            for (var j = team; j < min({_THREADS}u, end - k); j += {teams}u) {{
                let share = weight(block[j] - top);
                total += share;
                sum = fma(vec4(share), value(matrix_index, k + j, column), sum);
            }}
        }}
        workgroupBarrier();
        block[thread] = total;
        sums[thread] = sum;
        workgroupBarrier();
        if (team == 0u) {{
            for (var other = 1u; other < {teams}u; other++) {{
                total += block[thread + other * {along}u];
                sum += sums[thread + other * {along}u];
            }}
            put(matrix_index, corner, column, sum / total);
        }}"""
    return source.launch(_THREADS, matrices * rows, main)
