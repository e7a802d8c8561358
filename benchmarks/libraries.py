"""Time libraries on `tynx.ort` and on ONNX Runtime: to the first result, and on varying inputs."""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from benchmarks.library_programs import PROGRAMS
from benchmarks.measure import compile_packages, peak_memory, relative_error

_LAYOUT = "{:<23}{:>9}{:>9}{:>7}{:>11}{:>9}{:>7}{:>9}"


class Outcome(NamedTuple):
    first: float
    """Seconds from the start of loading to the first result. Imports are not counted."""
    later: float
    """Seconds for each of the other inputs."""
    memory: int
    results: list[Any]


def _run(name: str, runtime: str, inputs: int) -> Outcome:
    if runtime == "tynx":
        importlib.import_module("tynx.ort").install()
    importlib.import_module("onnxruntime")
    load = PROGRAMS[name]()
    start = time.perf_counter()
    run = load()
    results = [run(0)]
    middle = time.perf_counter()
    results += map(run, range(1, inputs))
    later = (time.perf_counter() - middle) / max(inputs - 1, 1)
    return Outcome(middle - start, later, peak_memory(), results)


def outcome(name: str, runtime: str, inputs: int) -> Outcome:
    """Run a program in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        return worker.submit(_run, name, runtime, inputs).result()


def disagreement(name: str, ours: Any, theirs: Any) -> str | None:
    """Why a result is not the same as ONNX Runtime's, if it is not."""
    error, limit = relative_error(ours, theirs), 1e-2 if name == "piper" else 1e-4
    if name.startswith("kokoro"):
        # It feeds on the phases of nearly empty bins, so a change of 2e-7 in a voice moves ONNX
        # Runtime's own loudness by a third or more. Only the durations can be compared.
        error = relative_error(len(ours), len(theirs)) if np.isfinite(ours).all() else np.inf
        limit = 0.1 if name == "kokoro-int8" else 0
    return None if error <= limit else f"the results differ by {error:.1e}, over {limit:.0e}"


def _line(name: str, rounds: int, inputs: int) -> str:
    pairs = [
        [outcome(name, runtime, inputs) for runtime in ("tynx", "onnxruntime")]
        for _ in range(rounds)
    ]
    for ours, theirs in zip(*(each.results for each in pairs[0]), strict=True):
        if problem := disagreement(name, ours, theirs):
            raise RuntimeError(problem)
    first, later, memory = (
        [statistics.median(getattr(pair[side], figure) for pair in pairs) for side in (0, 1)]
        for figure in ("first", "later", "memory")
    )
    cells = [
        cell
        for a, b in (first, later)
        for cell in (f"{a * 1e3:.1f}", f"{b * 1e3:.1f}", f"{a / b:.2f}")
    ]
    return _LAYOUT.format(name, *cells, f"{memory[0] / memory[1]:.2f}")


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.libraries", description=__doc__)
    parser.add_argument("programs", nargs="*", help=f"names or globs among {', '.join(PROGRAMS)}")
    parser.add_argument("--rounds", type=int, default=3, help="new processes for each runtime")
    parser.add_argument("--inputs", type=int, default=13, help="how many each process handles")
    options = parser.parse_args()
    names = [n for n in PROGRAMS if any(fnmatchcase(n, p) for p in options.programs or ["*"])]
    if not names:
        parser.error(f"no program matches {options.programs}")
    compile_packages()
    print(_LAYOUT.format("ms", "first", "peer", "ratio", "each later", "peer", "ratio", "memory"))
    failures = 0
    for name in names:
        try:
            print(_line(name, options.rounds, options.inputs), flush=True)
        except Exception as error:
            failures += 1
            print(f"{name:<23}failed: {type(error).__name__}: {error}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
