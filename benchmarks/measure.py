"""Runs each runtime in a process of its own, and has them take turns."""

from __future__ import annotations

import compileall
import importlib.util
import multiprocessing
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Literal, Self

import numpy as np

Setup = Callable[[], Callable[[], Any]]
"""Prepares a runtime, untimed, and returns the call to measure. It must be picklable."""

_ROUND_SECONDS = 0.4
_SETTLE_SECONDS = 0.25
_CHECKED_CALLS = 3


@dataclass(frozen=True)
class Row:
    name: str
    ours: Setup
    peers: Mapping[str, Setup]
    kind: Literal["warm", "cold", "memory", "added memory"] = "warm"
    """The time of a repeated call or of the first in a new process; peak memory, or its rise."""
    tolerance: float = 1e-4
    """Of the relative error between our results and each peer's."""
    models: tuple[str, ...] = ()


class MismatchError(AssertionError):
    """Two runtimes disagree, so timing them would mean nothing."""


def relative_error(actual: Any, expected: Any) -> float:
    a, b = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    if a.shape != b.shape:
        return float("inf")
    return float(np.linalg.norm(a - b) / max(float(np.linalg.norm(b)), 1e-30))


def measure(row: Row, rounds: int) -> dict[str, float]:
    """The median figure of each runtime, in seconds or bytes. Ours is under "tynx"."""
    setups = {"tynx": row.ours, **row.peers}
    figures: dict[str, list[float]] = {name: [] for name in setups}
    results: dict[str, list[Any]] = {}
    if row.kind == "warm":
        with ExitStack() as stack:
            workers = {}
            for name, setup in setups.items():
                workers[name] = stack.enter_context(_Worker(setup))
                results[name] = workers[name].ask("results")
            _check(results, row.tolerance)
            for _ in range(rounds):
                for name, worker in workers.items():
                    time.sleep(_SETTLE_SECONDS)
                    figures[name].append(worker.ask("round"))
    else:
        for _ in range(1 if "memory" in row.kind else min(rounds, 3)):
            for name, setup in setups.items():
                with _Worker(setup) as worker:
                    figure, results[name] = worker.ask(row.kind)
                    figures[name].append(figure)
            _check(results, row.tolerance)
    return {name: statistics.median(values) for name, values in figures.items()}


def _check(results: Mapping[str, list[Any]], tolerance: float) -> None:
    for peer, expected in results.items():
        for actual, wanted in zip(results["tynx"], expected, strict=True):
            error = relative_error(actual, wanted)
            if not error <= tolerance:
                raise MismatchError(f"relative error {error:.1e} to {peer}, over {tolerance:.0e}")


class _Worker:
    def __init__(self, setup: Setup) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(setup, theirs))
        self._process.start()
        theirs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pipe.close()
        self._process.join(5)
        self._process.kill()

    def ask(self, command: str) -> Any:
        self._pipe.send(command)
        failure, answer = self._pipe.recv()
        if failure:
            raise RuntimeError(failure)
        return answer


def _serve(setup: Setup, pipe: Connection) -> None:
    call = None
    while True:
        try:
            command = pipe.recv()
        except EOFError:
            return
        try:
            call = call or setup()
            pipe.send((None, _COMMANDS[command](call)))
        except Exception:
            pipe.send((traceback.format_exc(), None))


def _arrays(result: Any) -> list[Any]:
    parts = result if isinstance(result, list) else [result]
    return [np.asarray(part.numpy() if hasattr(part, "numpy") else part) for part in parts]


def _results(call: Callable[[], Any]) -> list[Any]:
    """Those of several calls, so that a training run is checked by its losses."""
    return [array for _ in range(_CHECKED_CALLS) for array in _arrays(call())]


def _round(call: Callable[[], Any]) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + _ROUND_SECONDS
    while (start := time.perf_counter()) < deadline or len(times) < 2:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _cold(call: Callable[[], Any]) -> tuple[float, list[Any]]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, _arrays(result)


def _memory(call: Callable[[], Any]) -> tuple[float, list[Any]]:
    results = _results(call)
    return peak_memory(), results


def _added_memory(call: Callable[[], Any]) -> tuple[float, list[Any]]:
    before = _status_bytes("VmRSS")
    peak, results = _memory(call)
    return peak - before, results


def _status_bytes(field: str) -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field)) * 1024


def compile_packages() -> None:
    """Installing compiles a package to bytecode, but an editable install may have none."""
    packages = "tynx", "tynx_onnx", "tynx_rl", "tynx_backend_numpy"
    for spec in filter(None, map(importlib.util.find_spec, packages)):
        for folder in spec.submodule_search_locations or ():
            compileall.compile_dir(folder, quiet=1)


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    if sys.platform == "linux":  # getrusage would count the parent's peak too.
        return _status_bytes("VmHWM")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


_COMMANDS: dict[str, Callable[[Callable[[], Any]], Any]] = {
    "results": _results,
    "round": _round,
    "cold": _cold,
    "memory": _memory,
    "added memory": _added_memory,
}
