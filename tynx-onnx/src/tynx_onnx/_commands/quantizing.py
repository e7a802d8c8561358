"""`tynx quantize`."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import shutil
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tynx_onnx._commands.data import read_feeds, repeat_preprocessing
from tynx_onnx._commands.feeds import Array, gather_feeds
from tynx_onnx._commands.language_feeds import language_feeds
from tynx_onnx._commands.running import is_same_file, prepare
from tynx_onnx._commands.text import shown, table
from tynx_onnx._ir.protos import all_tensors
from tynx_onnx._language.folder import Folder, is_language_folder
from tynx_onnx._quantize.quantizing import Outcome, check_output, write_quantized
from tynx_onnx._reading import external
from tynx_onnx._reading.read import ModelFile
from tynx_onnx._runtime.session import Session

Feeds: TypeAlias = list[dict[str, Array]]

_HELD_OUT_EVERY = 5
_MIN_TO_HOLD_OUT = 20
_MAX_COMPARED = 32
_MAX_COMPARED_BYTES = 1 << 26
_TIMED_SECONDS = 0.3
_LAYERS_SHOWN = 8


class _Trial(NamedTuple):
    feeds: Feeds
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
    if arguments.to == "int8" and not arguments.data:
        raise ValueError(
            "int8 needs calibration data: give --data some typical inputs, or choose "
            "--to int8-dynamic"
        )
    if arguments.data and is_same_file(arguments.data, arguments.output):
        raise ValueError(f"{arguments.output!r} is an input of this command; write to another file")
    prepare(arguments)
    folder = Folder(arguments.model) if is_language_folder(arguments.model) else None
    if folder is None or not os.path.isdir(arguments.model):
        return _quantize_file(arguments, folder, arguments.model, arguments.output)

    target = Path(arguments.output)
    if target.suffix == ".onnx" or target.is_file():
        raise NotADirectoryError(f"expected a folder to write to, got the file {str(target)!r}")
    output = target / folder.model_file.relative_to(folder.path)
    with _making(list(dict.fromkeys([target, output.parent]))):
        _quantize_file(arguments, folder, str(folder.model_file), str(output))
    if later := folder.continuation_file:  # Its inputs hold a cache, which the data doesn't give.
        to = "int8-dynamic" if arguments.to == "int8" else arguments.to
        _write(arguments, str(later), str(output.with_name(later.name)), to, None)
    folder.copy_companions(target)


@contextlib.contextmanager
def _making(folders: list[Path]) -> Iterator[None]:
    """Create those that are missing, and remove them again after a failure."""
    with contextlib.ExitStack() as undo:
        for folder in folders:
            if not folder.is_dir():
                folder.mkdir()
                undo.callback(shutil.rmtree, folder, ignore_errors=True)
        yield
        undo.pop_all()


def _write(
    arguments: argparse.Namespace, model: str, output: str, to: str, feeds: Feeds | None
) -> Outcome:
    with contextlib.closing(_Progress(arguments.quiet)) as progress:
        options = arguments.keep_float, arguments.backend, progress
        return write_quantized(model, output, to, feeds, *options)


def _quantize_file(
    arguments: argparse.Namespace, folder: Folder | None, model: str, output: str
) -> None:
    check_output(model, output)
    calibration, before, note = _float_trial(arguments, folder, model)
    outcome = _write(arguments, model, output, arguments.to, calibration)
    sizes = _size_on_disk(model), _size_on_disk(output)
    rows = [("", "before", "after"), ("size", *sizes)]
    if before:
        session = Session(output, backend=arguments.backend)
        after = _trial(session, before.feeds, list(before.outputs), math.inf)
        rows.append(("time", f"{before.seconds * 1e3:.3f} ms", f"{after.seconds * 1e3:.3f} ms"))
        for name, exact in before.outputs.items():
            rows += _comparison(name, exact, after.outputs[name])
    print(table(f"Wrote {shown(output)}, with {outcome.quantized} weights in {arguments.to}", rows))
    print(note)
    if outcome.spared:
        more = len(outcome.spared) - _LAYERS_SHOWN
        names = ", ".join(map(shown, outcome.spared[:_LAYERS_SHOWN]))
        print(f"Computed in float: {names}" + f", and {more} more" * (more > 0))


def _float_trial(
    arguments: argparse.Namespace, folder: Folder | None, model: str
) -> tuple[Feeds | None, _Trial | None, str]:
    """The feeds to calibrate on, the float model's trial, and a sentence on that trial."""
    session = Session(model, backend=arguments.backend)
    outputs = ["logits"] if folder else session.outputs
    if not arguments.data:
        drawing = argparse.Namespace(inputs=[], input=[], shape=[], dim=[], seed=arguments.seed)
        try:
            if folder:
                feeds = language_feeds(arguments, folder, session)
            else:
                feeds = [gather_feeds(drawing, session.get_inputs())[0]]
            trial = _trial(session, feeds, outputs)
        except (ValueError, TypeError, IndexError, RuntimeError) as error:
            reason = " ".join(str(error).split())
            return None, None, f"Give --data for time and error. Random inputs failed: {reason}"
        return None, trial, "Measured on a random input. Give --data for the real error."

    if folder:
        feeds = language_feeds(arguments, folder, session)
    else:
        repeat_preprocessing(arguments, session.get_modelmeta().custom_metadata_map)
        feeds = list(read_feeds(arguments, session.get_inputs(), limit=arguments.samples))
    holds_out = len(feeds) >= _MIN_TO_HOLD_OUT
    trial = _trial(session, feeds[:: _HELD_OUT_EVERY if holds_out else 1][:_MAX_COMPARED], outputs)
    held = set(map(id, trial.feeds if holds_out else ()))
    which = "did not see" if holds_out else "also used"
    note = f"Measured on {len(trial.feeds)} inputs that calibration {which}."
    return [feed for feed in feeds if id(feed) not in held], trial, note


def _trial(
    session: Session, feeds: Feeds, names: list[str], room: float = _MAX_COMPARED_BYTES
) -> _Trial:
    """Run the feeds until their results fill `room` bytes, and time the first."""
    results: list[list[Any]] = []
    while len(results) < len(feeds) and room > 0:
        results.append(session.run(names, feeds[len(results)]))
        room -= sum(getattr(result, "nbytes", 0) for result in results[-1])
    times: list[float] = []
    while len(times) < 3 or (sum(times) < _TIMED_SECONDS and len(times) < 200):
        start = time.perf_counter()
        session.run(names, feeds[0])
        times.append(time.perf_counter() - start)
    outputs = {name: [each[at] for each in results] for at, name in enumerate(names)}
    return _Trial(feeds[: len(results)], statistics.median(times), outputs)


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


def _size_on_disk(path: str) -> str:
    with ModelFile(path) as file:
        entries = [entry for tensor in all_tensors(file.proto) for entry in tensor.external_data]
        locations = {entry.value for entry in entries if entry.key == "location"}
        data = [external.locate(file.path, location) for location in locations]
    size = os.path.getsize(path) + sum(map(os.path.getsize, data))
    return f"{size / 1e6:.2f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"
