"""`tynx quantize`."""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tynx_onnx._commands.data import read_feeds, repeat_preprocessing
from tynx_onnx._commands.feeds import Array, gather_feeds
from tynx_onnx._commands.running import is_same_file, prepare
from tynx_onnx._commands.text import shown, table
from tynx_onnx._ir.protos import all_tensors
from tynx_onnx._quantize.quantizing import check_output, write_quantized
from tynx_onnx._reading import external
from tynx_onnx._reading.read import ModelFile
from tynx_onnx._runtime.session import Session

_HELD_OUT_EVERY = 5
_MIN_TO_HOLD_OUT = 20
_MAX_COMPARED = 32
_TIMED_SECONDS = 0.3
_LAYERS_SHOWN = 8


class _Trial(NamedTuple):
    seconds: float
    outputs: dict[str, list[Any]]
    """Each output's value for every feed."""


class _Progress:
    """One line for each stage, which a terminal sees counting up."""

    def __init__(self, quiet: bool) -> None:
        self._quiet, self._stage, self._is_open = quiet, "", False

    def __call__(self, stage: str, done: int, total: int) -> None:
        if not self._quiet and sys.stderr.isatty():
            if stage != self._stage:
                self.close()
            print(f"\r{stage}: {done}/{total}", end="", file=sys.stderr, flush=True)
            self._is_open = True
        elif not self._quiet and (done == total or done % max(total // 4, 32) == 0):
            print(f"{stage}: {done}/{total}", file=sys.stderr, flush=True)
        self._stage = stage

    def close(self) -> None:
        if self._is_open:
            print(file=sys.stderr)
        self._is_open = False


def quantize(arguments: argparse.Namespace) -> None:
    model, output, to = arguments.model, arguments.output, arguments.to
    if to == "int8" and not arguments.data:
        raise ValueError(
            "int8 needs calibration data: give --data some typical inputs, or choose "
            "--to int8-dynamic"
        )
    check_output(model, output)
    if arguments.data and is_same_file(arguments.data, output):
        raise ValueError(f"{output!r} is an input of this command; write to another file")
    prepare(arguments)
    calibration, trial_feeds, before, note = _float_trial(arguments)
    progress, size = _Progress(arguments.quiet), _bytes_on_disk(model)
    try:
        outcome = write_quantized(
            model, output, to, calibration, arguments.keep_float, arguments.backend, progress
        )
    finally:
        progress.close()

    rows = [("", "before", "after"), ("size", _megabytes(size), _megabytes(_bytes_on_disk(output)))]
    if before:
        after = _trial(Session(output, backend=arguments.backend), trial_feeds)
        rows.append(("time", f"{before.seconds * 1e3:.3f} ms", f"{after.seconds * 1e3:.3f} ms"))
        for name, exact in before.outputs.items():
            rows += _comparison(name, exact, after.outputs[name])
    print(table(f"Wrote {shown(output)}, with {outcome.quantized} weights in {to}", rows))
    print(note)
    if outcome.spared:
        more = len(outcome.spared) - _LAYERS_SHOWN
        names = ", ".join(map(shown, outcome.spared[:_LAYERS_SHOWN]))
        print(f"Computed in float: {names}" + f", and {more} more" * (more > 0))


def _float_trial(
    arguments: argparse.Namespace,
) -> tuple[list[dict[str, Array]] | None, list[dict[str, Array]], _Trial | None, str]:
    """The feeds to calibrate on, those to compare on, the float model's trial, and its account."""
    session = Session(arguments.model, backend=arguments.backend)
    if arguments.data:
        repeat_preprocessing(arguments, session.get_modelmeta().custom_metadata_map)
        feeds = list(read_feeds(arguments, session.get_inputs(), limit=arguments.samples))
        compared, which = feeds[:_MAX_COMPARED], "also used"
        if len(feeds) >= _MIN_TO_HOLD_OUT:
            compared, which = feeds[::_HELD_OUT_EVERY][:_MAX_COMPARED], "did not see"
            held = set(map(id, compared))
            feeds = [feed for feed in feeds if id(feed) not in held]
        note = f"Measured on {len(compared)} inputs that calibration {which}."
        return feeds, compared, _trial(session, compared), note

    drawing = argparse.Namespace(inputs=[], input=[], shape=[], dim=[], seed=arguments.seed)
    try:
        compared = [gather_feeds(drawing, session.get_inputs())[0]]
        trial = _trial(session, compared)
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        reason = " ".join(str(error).split())
        return None, [], None, f"Give --data for time and error. Random inputs failed: {reason}"
    return None, compared, trial, "Measured on a random input. Give --data for the real error."


def _trial(session: Session, feeds: Sequence[dict[str, Array]]) -> _Trial:
    results = [session.run(None, feed) for feed in feeds]
    times: list[float] = []
    while len(times) < 3 or (sum(times) < _TIMED_SECONDS and len(times) < 200):
        start = time.perf_counter()
        session.run(None, feeds[0])
        times.append(time.perf_counter() - start)
    outputs = {name: [each[at] for each in results] for at, name in enumerate(session.outputs)}
    return _Trial(statistics.median(times), outputs)


def _comparison(name: str, exact: list[Any], near: list[Any]) -> list[tuple[str, str, str]]:
    if not exact or not all(isinstance(each, np.ndarray) for each in exact):
        return []
    pairs = [(a, b) for a, b in zip(exact, near, strict=True) if a.shape == b.shape]
    rows = []
    if len(pairs) < len(exact):
        rows.append((f"same shape of {name}", "100%", f"{len(pairs) / len(exact):.1%}"))
    if not any(a.size for a, _ in pairs):
        return rows
    first, second = (np.concatenate([x.ravel() for x in side]) for side in zip(*pairs, strict=True))
    if first.dtype.kind != "f":
        return [*rows, (f"same values of {name}", "100%", f"{np.mean(first == second):.1%}")]
    differs = (first != second) & ~(np.isnan(first) & np.isnan(second))
    miss = np.linalg.norm(first[differs].astype(np.float64) - second[differs])
    size = np.linalg.norm(first[np.isfinite(first)].astype(np.float64))
    return [*rows, (f"relative error of {name}", "0%", f"{100 * miss / (size or 1):.3g}%")]


def _bytes_on_disk(path: str) -> int:
    with ModelFile(path) as file:
        entries = [entry for tensor in all_tensors(file.proto) for entry in tensor.external_data]
        locations = {entry.value for entry in entries if entry.key == "location"}
        data = [external.locate(file.path, location) for location in locations]
    return os.path.getsize(path) + sum(map(os.path.getsize, data))


def _megabytes(size: int) -> str:
    return f"{size / 1e6:.2f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"
