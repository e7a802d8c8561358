"""Check real architectures: results against ONNX Runtime, gradients against PyTorch, and speed.

Each is exported once into $TYNX_CACHE (about 5 GB in all). Results are compared at two sizes. Every
parameter must get a gradient. Those that the exporter left as they were, and not folded with batch
norm or the like, are compared with PyTorch's, and so are the gradients of float inputs.
"""

from __future__ import annotations

import argparse
import hashlib
import sys
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.architecture_list import ARCHITECTURES, path
from benchmarks.inference import Feed, call, session_class
from benchmarks.measure import Row, measure, relative_error

_TOLERANCE = 1e-3
_GRADIENT_TOLERANCE = 0.02
_LAYOUT = "{:<16}{:<16}{:<12}{:>8}{:>10}{:>13}{:>13}{:>7}  {}"


def result_error(name: str) -> float:
    ours, theirs = (session_class(runtime)(str(path(name))) for runtime in ("tynx", "onnxruntime"))
    feeds = [ARCHITECTURES[name].feed(*size) for size in ((1, 16), (3, 9))]
    errors = [map(relative_error, ours.run(None, feed), theirs.run(None, feed)) for feed in feeds]
    return float(np.max([list(each) for each in errors]))


def _backward(library: Any, outputs: Sequence[Any]) -> None:
    weights = [np.cos(np.arange(y.numel())).reshape(y.shape).astype(np.float32) for y in outputs]
    terms = [(y * library.from_numpy(w)).sum() for y, w in zip(outputs, weights, strict=True)]
    library.stack(terms).sum().backward()


def _inputs(library: Any, feed: Feed) -> list[Any]:
    return [library.from_numpy(x).requires_grad_(x.dtype.kind == "f") for x in feed.values()]


def _gradients(tensors: Iterable[Any]) -> dict[bytes, Any]:
    """Each gradient under a digest of its tensor's values, since exporters rename them."""
    return {
        hashlib.sha1(np.ascontiguousarray(x.detach().numpy())).digest(): x.grad.numpy().reshape(-1)
        for x in tensors
        if x.grad is not None
    }


def gradient_error(name: str) -> tuple[float, int, int]:
    """The worst relative error of a gradient, and the parameter counts here and in PyTorch."""
    import torch

    import tynx

    entry = ARCHITECTURES[name]
    model, feed = tynx.load(path(name), trainable="auto"), entry.feed(1, 8)
    model.require_trainable()
    inputs = _inputs(tynx, feed)
    results = model(*inputs)
    _backward(tynx, list(results.values()) if isinstance(results, dict) else [results])
    if missing := [key for key, parameter in model.named_parameters() if parameter.grad is None]:
        raise AssertionError(f"no gradient for {missing}")
    ours = _gradients([*model.parameters(), *inputs])

    twin, inputs = entry.exported_module(), _inputs(torch, feed)
    _backward(torch, twin(*entry.arguments(inputs)))
    transposed = [
        SimpleNamespace(detach=weight.T.detach, grad=weight.grad.T)
        for weight in twin.parameters()
        if weight.ndim == 2 and weight.grad is not None
    ]
    theirs = _gradients([*twin.parameters(), *inputs, *transposed])
    pairs = [(ours[key], theirs[key]) for key in ours.keys() & theirs.keys()]
    # Some gradients, such as that of an attention key's bias, are only rounding noise.
    floor = 1e-4 * np.linalg.norm([np.linalg.norm(expected) for _, expected in pairs])
    error = np.max([np.linalg.norm(a - b) / (np.linalg.norm(b) + floor) for a, b in pairs])
    ours_count, their_count = (sum(p.numel() for p in m.parameters()) for m in (model, twin))
    return float(error), ours_count, their_count


def time_ratio(name: str, rounds: int) -> float:
    run = partial(call, path(name), ARCHITECTURES[name].feed(1, 64))
    peers = {"onnxruntime": partial(run, "onnxruntime")}
    figures = measure(Row(name, partial(run, "tynx"), peers, tolerance=_TOLERANCE), rounds)
    return figures["tynx"] / figures["onnxruntime"]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.architectures", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"globs over: {', '.join(ARCHITECTURES)}")
    parser.add_argument("--time", action="store_true", help="add our time over ONNX Runtime's")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each runtime gets")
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
            error, grad_error = result_error(name), 0.0
            cells[3] = f"{error:.0e}"
            if not options.no_gradients:
                grad_error, count, in_pytorch = gradient_error(name)
                cells[4:7] = f"{grad_error:.0e}", f"{count:,}", f"{in_pytorch:,}"
            if options.time:
                cells[7] = f"{time_ratio(name, options.rounds):.2f}"
            if not (error <= _TOLERANCE and grad_error <= _GRADIENT_TOLERANCE):
                cells[8] = "FAILED"
        except Exception as failure:  # One broken model must not hide the others.
            cells[8] = f"FAILED: {type(failure).__name__}: {' '.join(str(failure).split())[:300]}"
        passed += not cells[8]
        print(_LAYOUT.format(*cells).rstrip(), flush=True)
    print(f"{passed} of {len(names)} pass")
    return int(passed < len(names))


if __name__ == "__main__":
    sys.exit(main())
