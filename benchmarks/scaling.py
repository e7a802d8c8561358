"""How the CPU backend gains from more threads, beside ONNX Runtime with as many.

The models have random weights, so that it needs no network.
"""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.inference import make_feed
from benchmarks.measure import Row, measure
from benchmarks.random_models import model_path

_WORKLOADS = (("resnet18", 1), ("resnet18", 8), ("minilm", 1), ("minilm", 8))


def infer(name: str, batch: int, threads: int, runtime: str) -> Callable[[], Any]:
    library, feed = importlib.import_module(runtime), make_feed(name, batch)
    if runtime == "tynx":
        library.set_num_threads(threads)
        session = library.Session(model_path(name), backend="flex")
    else:
        options = library.SessionOptions()
        options.intra_op_num_threads = threads
        session = library.InferenceSession(model_path(name), options)
    return lambda: session.run(None, feed)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("threads", nargs="+", type=int, help="the numbers of threads to try")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each runtime gets")
    options = parser.parse_args()
    for name, batch in _WORKLOADS:
        model_path(name)
        for threads in options.threads:
            work = partial(infer, name, batch, threads)
            row = Row(name, partial(work, "tynx"), {"peer": partial(work, "onnxruntime")})
            ours, peer = measure(row, options.rounds).values()
            print(
                f"{name:<9} batch {batch}  {threads:>3} threads {ours * 1e3:8.2f} ms  "
                f"{ours / peer:5.2f} of onnxruntime ({peer * 1e3:.2f} ms)",
                flush=True,
            )


if __name__ == "__main__":
    main()
