"""Time each operator beside ONNX Runtime, and print the median ratio and the worst ones.

Each runs alone in a model, at a real size and at ten times that, on a repeated shape and on shapes
that its session has not seen. The list is in order of the worst of those four ratios.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper

from benchmarks.measure import relative_error
from benchmarks.operator_cases import CASES, Case, Stored

COLUMNS = ("1×", "1× new", "10×", "10× new")
_SECONDS = 0.03
_NEW_SHAPES = 5
_TURN = 20
"""The cases that one runtime times before the other does."""
_SETTLE_SECONDS = 0.25
_SAMPLE = 4096

_Results = dict[str, dict[str, list[float]] | str]
"""For each case, the four times of each runtime, or why there are none."""


def _feed(case: Case, n: int) -> dict[str, Any]:
    given = enumerate(case.inputs(n))
    return {f"x{i}": x for i, x in given if x is not None and not isinstance(x, Stored)}


def _declared(name: str, small: Any, large: Any) -> ValueInfoProto:
    if isinstance(small, list):
        return helper.make_tensor_sequence_value_info(name, 1, None)
    sizes = [
        a if a == b else f"{name}_{axis}"
        for axis, (a, b) in enumerate(zip(small.shape, large.shape, strict=True))
    ]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(small.dtype), sizes)


def model_of(case: Case) -> bytes:
    given = case.inputs(case.n)
    names = ["" if x is None else f"x{i}" for i, x in enumerate(given)]
    outputs = [f"y{i}" for i in range(case.outputs)]
    read = names[:1] if case.op_type == "If" else names
    node = helper.make_node(case.op_type, read, outputs, domain=case.domain, **case.attributes)
    larger = _feed(case, case.n + 1)
    graph = helper.make_graph(
        [node],
        case.op_type,
        [_declared(name, x, larger[name]) for name, x in _feed(case, case.n).items()],
        [ValueInfoProto(name=name) for name in outputs],
        [
            numpy_helper.from_array(x.array, f"x{i}")
            for i, x in enumerate(given)
            if isinstance(x, Stored)
        ],
    )
    opsets = {"": 22, case.domain: 1 if case.domain == "com.microsoft" else case.opset}
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    return bytes(helper.make_model(graph, opset_imports=imports, ir_version=10).SerializeToString())


def _session(runtime: str, model: bytes, threads: int) -> Any:
    if runtime == "tynx":
        import tynx

        if threads:
            tynx.set_num_threads(threads)
        return tynx.Session(model)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return onnxruntime.InferenceSession(model, options)


def _sample(result: Any) -> Any:
    """Enough of a result to check it by, as numbers."""
    if isinstance(result, list | dict):
        items = result.values() if isinstance(result, dict) else result[:50]
        return np.concatenate([[len(result)], *map(_sample, items)])
    array = np.asarray(result)
    flat = array.reshape(-1)[:: array.size // _SAMPLE + 1]
    numbers = [sum(text.encode()) for text in flat] if array.dtype == object else flat
    return np.concatenate([array.shape, np.asarray(numbers, np.float64)])


def time_case(runtime: str, index: int, threads: int) -> tuple[list[float], Any] | str:
    """The four times and a sample of the results, or why there are none."""
    case = CASES[index]
    # One thread's own clock leaves out whatever else the machine is doing.
    clock: Callable[[], float] = time.thread_time if threads == 1 else time.perf_counter

    def timed(feed: dict[str, Any]) -> float:
        start = clock()
        session.run(None, feed)
        return clock() - start

    try:
        session = _session(runtime, model_of(case), threads)
        sample, figures = _sample(session.run(None, _feed(case, case.n))), []
        for n in (case.n, 10 * case.n):
            timed(_feed(case, n + 1))
            feed = _feed(case, n)
            times = [timed(feed) for _ in range(3)][2:]
            while sum(times) < _SECONDS and len(times) < 200:
                times.append(timed(feed))
            unseen = [timed(_feed(case, n + 2 + step)) for step in range(_NEW_SHAPES)]
            figures += [statistics.median(times), statistics.median(unseen)]
    except Exception as error:
        return f"{runtime}: {type(error).__name__}: {str(error)[:200]}"
    return figures, sample


def measure(indices: list[int], threads: int) -> _Results:
    context, results = multiprocessing.get_context("spawn"), dict[str, Any]()
    with ProcessPoolExecutor(1, context) as ours, ProcessPoolExecutor(1, context) as theirs:
        for first in range(0, len(indices), _TURN):
            turn, answers = indices[first : first + _TURN], {}
            for runtime, worker in (("tynx", ours), ("onnxruntime", theirs)):
                time.sleep(_SETTLE_SECONDS)
                count = len(turn)
                answers[runtime] = list(
                    worker.map(
                        time_case, [runtime] * count, turn, [threads] * count, chunksize=count
                    )
                )
            for index, a, b in zip(turn, *answers.values(), strict=True):
                case = CASES[index]
                if isinstance(a, str) or isinstance(b, str):
                    results[case.name] = a if isinstance(a, str) else b
                elif not case.is_random and not (error := relative_error(a[1], b[1])) <= 1e-3:
                    results[case.name] = f"the results differ, by {error:.1e}"
                else:
                    results[case.name] = {"tynx": a[0], "onnxruntime": b[0]}
    return results


def medians(rounds: list[_Results]) -> _Results:
    results: _Results = {}
    for name in rounds[0]:
        failures = [each[name] for each in rounds if isinstance(each[name], str)]
        timed = [times for each in rounds if not isinstance(times := each[name], str)]
        results[name] = (
            failures[0]
            if failures
            else {side: np.median([each[side] for each in timed], 0).tolist() for side in timed[0]}
        )
    return results


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.operators", description=__doc__)
    parser.add_argument("operators", nargs="*", help="names or globs; default: all")
    parser.add_argument("--threads", type=int, default=0, help="default: all cores")
    parser.add_argument("--rounds", type=int, default=3, help="new processes for each runtime")
    parser.add_argument("--worst", type=int, default=10, help="how many to list")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every time here")
    options = parser.parse_args()
    patterns = options.operators or ["*"]
    indices = [
        i for i, case in enumerate(CASES) if any(fnmatchcase(case.op_type, p) for p in patterns)
    ]
    if not indices:
        parser.error(f"no operator matches {patterns}")
    results = medians([measure(indices, options.threads) for _ in range(options.rounds)])
    timed = {name: times for name, times in results.items() if not isinstance(times, str)}
    ratios = {name: np.divide(times["tynx"], times["onnxruntime"]) for name, times in timed.items()}

    print(
        f"{'operator':<36}"
        + "".join(f"{column:>9}" for column in COLUMNS)
        + "   µs at 1×: tynx, ONNX Runtime"
    )
    for name in sorted(ratios, key=lambda name: -ratios[name].max())[: options.worst]:
        times = ", ".join(f"{each[0] * 1e6:.0f}" for each in timed[name].values())
        print(f"{name:<36}" + "".join(f"{ratio:9.2f}" for ratio in ratios[name]) + f"   {times}")
    if ratios:
        table = np.array(list(ratios.values()))
        print(
            f"{f'median of {len(table)}':<36}" + "".join(f"{m:9.2f}" for m in np.median(table, 0))
        )
        print(f"{'how many are over 1.5':<36}" + "".join(f"{n:9}" for n in (table > 1.5).sum(0)))
    for name in results.keys() - timed.keys():
        print(f"{name} failed: {results[name]}")
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))
    return int(len(timed) < len(results))


if __name__ == "__main__":
    sys.exit(main())
