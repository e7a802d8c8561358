"""Check real architectures against ONNX Runtime: results, gradients and, if asked, speed.

Each is exported once into $TYNX_CACHE (about 5 GB in all). Results are compared at two sizes. The
gradient is checked by saving the model a small step either way along it, and taking the difference
of the losses that ONNX Runtime computes from those two files.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.architecture_list import ARCHITECTURES, path
from benchmarks.inference import Feed, session_class
from benchmarks.measure import Row, measure, relative_error

_TOLERANCE = 1e-3
_GRADIENT_TOLERANCE = 0.02
_LAYOUT = "{:<16}{:<16}{:<12}{:>8}{:>10}{:>13}{:>13}{:>7}  {}"


def result_error(name: str) -> float:
    ours, theirs = (session_class(runtime)(str(path(name))) for runtime in ("tynx", "onnxruntime"))
    feeds = [ARCHITECTURES[name].feed(*size) for size in ((1, 16), (3, 9))]
    errors = [map(relative_error, ours.run(None, feed), theirs.run(None, feed)) for feed in feeds]
    return float(np.max([list(each) for each in errors]))


def _weights_for(output: Any) -> Any:
    return np.cos(np.arange(np.prod(output.shape))).reshape(output.shape).astype(np.float32)


def gradient_error(name: str) -> tuple[float, int]:
    """The relative error of the slope along the gradient, and the number of parameters."""
    import tynx

    model, feed = tynx.load(path(name), trainable="auto"), ARCHITECTURES[name].feed(1, 8)
    model.require_trainable()
    results = model(feed)
    outputs = list(results.values()) if isinstance(results, dict) else [results]
    tynx.stack([(y * tynx.from_numpy(_weights_for(y))).sum() for y in outputs]).sum().backward()
    pairs = []
    for parameter_name, parameter in model.named_parameters():
        if parameter.grad is None:
            raise AssertionError(f"{parameter_name} has no gradient")
        pairs.append((parameter, parameter.grad))

    scale = np.linalg.norm([np.linalg.norm(y.detach().numpy()) for y in outputs])
    slope = sum(np.square(grad.numpy(), dtype=np.float64).sum() for _, grad in pairs)
    starts = [parameter.detach().clone() for parameter, _ in pairs]
    # A long step crosses the kinks of ReLUs and a short one drowns in rounding, so try in turn.
    for change in scale * np.array([1e-2, 1e-3, 1e-4, 1e-5]):
        losses = []
        for step in (change / slope, -change / slope):
            for (parameter, grad), start in zip(pairs, starts, strict=True):
                parameter.data.copy_(start + grad * float(step))
            losses.append(_loss_in_onnx_runtime(model, feed))
        error = abs((losses[0] - losses[1]) / (2 * change) - 1)
        if error <= _GRADIENT_TOLERANCE:
            break
    return float(error), sum(parameter.numel() for parameter, _ in pairs)


def _loss_in_onnx_runtime(model: Any, feed: Feed) -> float:
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "model.onnx"), external_data=True)
        outputs = session_class("onnxruntime")(Path(folder, "model.onnx")).run(None, feed)
    return sum(float((y.astype(np.float64) * _weights_for(y)).sum()) for y in outputs)


def _run(name: str, runtime: str) -> Callable[[], Any]:
    session, feed = session_class(runtime)(str(path(name))), ARCHITECTURES[name].feed(1, 64)
    return lambda: session.run(None, feed)


def time_ratio(name: str) -> float:
    peers = {"onnxruntime": partial(_run, name, "onnxruntime")}
    figures = measure(Row(name, partial(_run, name, "tynx"), peers, None, tolerance=_TOLERANCE), 3)
    return figures["tynx"] / figures["onnxruntime"]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.architectures", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"globs over: {', '.join(ARCHITECTURES)}")
    parser.add_argument("--time", action="store_true", help="add our time over ONNX Runtime's")
    parser.add_argument("--no-gradients", action="store_true", help="check inference only")
    options = parser.parse_args(arguments)
    names = [n for n in ARCHITECTURES if any(fnmatchcase(n, p) for p in options.names or ["*"])]
    if not names:
        parser.error(f"no architecture matches {options.names}")
    columns = ("", "task", "weights", "results", "gradient", "parameters", "in PyTorch", "time", "")
    print(_LAYOUT.format(*columns).rstrip())
    passed = 0
    for name in names:
        entry = ARCHITECTURES[name]
        cells = [name, entry.task, "pretrained" if entry.pretrained else "random", *[""] * 6]
        try:
            error, slope_error = result_error(name), 0.0
            cells[3] = f"{error:.0e}"
            if not options.no_gradients:
                slope_error, count = gradient_error(name)
                in_pytorch = int(path(name).with_name("parameters.txt").read_text())
                cells[4:7] = f"{slope_error:.0e}", f"{count:,}", f"{in_pytorch:,}"
            if options.time:
                cells[7] = f"{time_ratio(name):.2f}"
            if not (error <= _TOLERANCE and slope_error <= _GRADIENT_TOLERANCE):
                cells[8] = "FAILED"
        except Exception as failure:  # One broken model must not hide the others.
            cells[8] = f"FAILED: {type(failure).__name__}: {' '.join(str(failure).split())[:300]}"
        passed += not cells[8]
        print(_LAYOUT.format(*cells).rstrip(), flush=True)
    print(f"{passed} of {len(names)} pass")
    return int(passed < len(names))


if __name__ == "__main__":
    sys.exit(main())
