"""`tynx run` and `tynx bench`."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import time
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import tynx
from tynx import profiler
from tynx.extend import files
from tynx_onnx._commands.feeds import Array, gather_feeds
from tynx_onnx._commands.text import shape_text, table
from tynx_onnx._runtime.session import Session

_BENCH_SECONDS = 2.0
_MIN_RUNS = 5
_VALUES_SHOWN = 6


def prepare(arguments: argparse.Namespace) -> None:
    """Apply the options that every computing command has."""
    if arguments.threads:
        tynx.set_num_threads(arguments.threads)
    tynx.manual_seed(arguments.seed)


def is_same_file(first: files.PathLike, second: files.PathLike) -> bool:
    try:
        return os.path.samefile(first, second)
    except OSError:
        return os.path.abspath(first) == os.path.abspath(second)


def _check_destinations(arguments: argparse.Namespace, paths: Iterable[str | None]) -> None:
    texts = [*arguments.inputs, *arguments.input]
    sources = [arguments.model, *texts, *(text.partition("=")[2] for text in texts if "=" in text)]
    for path in filter(None, paths):
        files.destination(path)
        if any(is_same_file(path, source) for source in sources):
            raise ValueError(f"{path!r} is an input of this command; write to another file")


def run(arguments: argparse.Namespace) -> None:
    _check_destinations(arguments, [arguments.output, arguments.trace])
    prepare(arguments)
    session = Session(arguments.model, backend=arguments.backend)
    if str(arguments.output).endswith(".npy") and len(session.outputs) != 1:
        raise ValueError(f"the model has {len(session.outputs)} outputs; save them to an .npz")
    feeds, drawn = gather_feeds(arguments, session.get_inputs())
    outputs = _flattened(dict(zip(session.outputs, session.run(None, feeds), strict=True)))
    print(_input_table(feeds, drawn))
    print(
        table("Outputs", [(n, x.dtype, shape_text(x.shape), _gist(x)) for n, x in outputs.items()])
    )
    if arguments.output:
        _save(Path(arguments.output), outputs)
    if (profile := _profile(arguments, session, feeds)) and arguments.profile:
        print(f"\n{profile}")


def _input_table(feeds: Mapping[str, Array], drawn: set[str]) -> str:
    rows = [(n, x.dtype, shape_text(x.shape), "random" * (n in drawn)) for n, x in feeds.items()]
    return table("Inputs", rows)


def _flattened(results: Mapping[str, Any]) -> dict[str, Array]:
    """Each item of a sequence or a map under its own name. An empty optional has none."""
    flat: dict[str, Array] = {}
    for name, value in results.items():
        if isinstance(value, list | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            flat |= _flattened({f"{name}.{key}": item for key, item in items})
        elif value is not None:
            array = np.asarray(value)
            flat[name] = array.astype(str) if array.dtype.hasobject else array
    return flat


def _gist(array: Array) -> str:
    first = array.reshape(-1)[:_VALUES_SHOWN].tolist()
    text = ", ".join(f"{value:.5g}" if isinstance(value, float) else repr(value) for value in first)
    if array.size <= _VALUES_SHOWN:
        return text
    extent = f" (from {array.min():.5g} to {array.max():.5g})" if array.dtype.kind in "iuf" else ""
    return f"{text}, ...{extent}"


def _save(path: Path, outputs: Mapping[str, Array]) -> None:
    # NumPy's format has no bfloat16 or narrower types, all of which float32 holds exactly.
    arrays = {n: x if x.dtype.isbuiltin < 2 else x.astype(np.float32) for n, x in outputs.items()}
    if path.suffix == ".npy" and len(arrays) != 1:
        raise ValueError(f"the output holds {len(arrays)} arrays; save them to an .npz")
    with files.replacing(path) as stream:
        if path.suffix == ".npy":
            np.save(stream, next(iter(arrays.values())), allow_pickle=False)
            return
        # Not np.savez, which takes the names as keywords and so refuses an output called "file".
        with zipfile.ZipFile(stream, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)


def _profile(
    arguments: argparse.Namespace, session: Session, feeds: Mapping[str, Array]
) -> profiler.Profile | None:
    if not arguments.profile and not arguments.trace:
        return None
    profile = profiler.profile(session.run, None, feeds)
    if arguments.trace:
        profile.export_chrome_trace(arguments.trace)
    return profile


def bench(arguments: argparse.Namespace) -> None:
    _check_destinations(arguments, [arguments.trace])
    prepare(arguments)
    start = time.perf_counter()
    session = Session(arguments.model, backend=arguments.backend)
    loading = time.perf_counter() - start
    feeds, drawn = gather_feeds(arguments, session.get_inputs())

    def timed() -> float:
        start = time.perf_counter()
        session.run(None, feeds)
        return time.perf_counter() - start

    first = timed()
    for _ in range(arguments.warmup):
        timed()
    end = time.perf_counter() + (0 if arguments.runs else _BENCH_SECONDS)
    times = [timed() for _ in range(arguments.runs or _MIN_RUNS)]
    while time.perf_counter() < end:
        times.append(timed())
    times.sort()
    seconds = {
        "load": loading,
        "first_run": first,
        "median": statistics.median(times),
        "mean": statistics.fmean(times),
        "min": times[0],
        "p90": times[len(times) * 9 // 10],
        "max": times[-1],
    }
    setting = {
        "backend": str(session.backend),
        "threads": tynx.get_num_threads(),
        "runs": len(times),
    }
    profile = _profile(arguments, session, feeds)
    if arguments.json:
        facts: dict[str, Any] = {"format": 1, **setting}
        facts["inputs"] = {name: array.shape for name, array in feeds.items()}
        facts |= {f"{name}_ms": value * 1e3 for name, value in seconds.items()}
        facts |= {"profile": [step._asdict() for step in profile.steps]} if profile else {}
        print(json.dumps(facts, indent=2))
        return
    rows = [(name.replace("_", " "), f"{value * 1e3:10.3f} ms") for name, value in seconds.items()]
    print(_input_table(feeds, drawn))
    print(table("Times ({runs} runs on {backend}, {threads} threads)".format(**setting), rows))
    if profile and arguments.profile:
        print(f"\n{profile}")
