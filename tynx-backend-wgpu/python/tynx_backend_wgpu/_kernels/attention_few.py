"""Attention for few queries, as in decoding: a whole workgroup shares the keys of each."""

from __future__ import annotations

import math

from .._adapter import Adapter
from .._planner import Stores
from .._source import Launch, Source
from . import ceil_div
from .attention import Attention, locate

_THREADS = 256
_AT_ONCE = 16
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
    run = math.gcd(across, _AT_ONCE)
    products = [
        f"product = dot_add(asked[c + {i}u], key(matrix_index, row, 4u * c + {4 * i}u), product);"
        for i in range(run)
    ]
    # Keys and values are fetched several at a time, or each would wait for memory in turn.
    batch = min(ceil_div(_THREADS, teams), _AT_ONCE)
    keys = [f"first_key + {i * teams}u" for i in range(batch)]
    fetches = [
        f"let v{i} = value(matrix_index, k + min({j}, last), column);" for i, j in enumerate(keys)
    ]
    additions = [
        f"""let share{i} = select(0.0, weight(block[min({j}, last)] - top), {j} <= last);
        total += share{i};
        sum = select(sum, fma(vec4(share{i}), v{i}, sum), {j} <= last);"""
        for i, j in enumerate(keys)
    ]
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
            let row = min(k + thread, end - 1u);
            var product = 0.0;
            for (var c = 0u; c < {across}u; c += {run}u) {{ {" ".join(products)} }}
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
            let last = min({_THREADS}u, end - k) - 1u;
            for (var first_key = team; first_key <= last; first_key += {teams * batch}u) {{
                {" ".join(fetches)}
                {" ".join(additions)}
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
