"""Quantised models, made by ONNX Runtime's quantisers, beside ONNX Runtime and OpenVINO.

Run as a module, it quantises the tested architectures to QOperator form and times each.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import inference, models
from benchmarks.inference import Feed
from benchmarks.measure import MismatchError, Row, measure, relative_error

_CALIBRATION_FEEDS = 4
_ERROR_OVER_THE_PEERS = 1.5


def _static(source: Path, feeds: Sequence[Feed], form: str, target: Path) -> None:
    from onnxruntime import quantization as q

    class Reader(q.CalibrationDataReader):
        remaining = iter(feeds)

        def get_next(self) -> Feed | None:
            return next(self.remaining, None)

    types = {"activation_type": q.QuantType.QUInt8, "weight_type": q.QuantType.QInt8}
    q.quantize_static(source, target, Reader(), q.QuantFormat[form], per_channel=True, **types)


def _qdq(model: str, target: Path) -> None:
    feeds = [inference.make_feed(model, seed=seed) for seed in range(_CALIBRATION_FEEDS)]
    _static(models.path(model), feeds, "QDQ", target)


def _four_bit(model: str, target: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    source = str(models.path(model))
    quantizer = MatMulNBitsQuantizer(source, block_size=32, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


_BUILDERS: dict[str, models.Builder] = {
    "resnet18-qdq": partial(_qdq, "resnet18"),
    "mobilenetv2-qdq": partial(_qdq, "mobilenetv2"),
    "minilm-int8": models.BUILDERS["minilm-int8"],
    "minilm-int4": partial(_four_bit, "minilm"),
}
models.BUILDERS.update(_BUILDERS)


def _check(ours: Callable[[], Any], path: Path, original: Path, feed: Feed) -> None:
    """Rounding makes runtimes differ, so each is held to the float model."""
    exact = inference.call(original, feed, "onnxruntime")()[0]
    theirs = relative_error(inference.call(path, feed, "onnxruntime")()[0], exact)
    error = relative_error(ours()[0], exact)
    if not error <= _ERROR_OVER_THE_PEERS * theirs:
        raise MismatchError(f"error {error:.3g} to float32, where ONNX Runtime has {theirs:.3g}")


def _run(path: Path, original: Path | None, feed: Feed, runtime: str) -> Callable[[], Any]:
    call = inference.call(path, feed, runtime)
    if runtime == "tynx" and original is not None:
        _check(call, path, original, feed)
    return lambda: call()[:0]


def _named(name: str, checked: bool, runtime: str) -> Callable[[], Any]:
    original = models.path(name.rpartition("-")[0]) if checked else None
    return _run(models.path(name), original, inference.make_feed(name), runtime)


def _rows(name: str) -> list[Row]:
    timed, held = partial(_named, name, True), partial(_named, name, False)
    peers = {peer: partial(timed, peer) for peer in ("onnxruntime", "openvino")}
    lighter = {"onnxruntime": partial(held, "onnxruntime")}
    needs = (name.rpartition("-")[0], name)
    return [
        Row(name, partial(timed, "tynx"), peers, models=needs),
        Row(f"memory-{name}", partial(held, "tynx"), lighter, "memory", models=needs),
    ]


ROWS = [row for name in _BUILDERS for row in _rows(name)]


def _architecture_ratio(name: str, rounds: int) -> float:
    from benchmarks import architecture_list

    original, feed = architecture_list.path(name), architecture_list.ARCHITECTURES[name].feed(1, 64)
    path = models.cached(
        f"architecture-{name}-int8", partial(_static, original, [feed], "QOperator")
    )
    run = partial(_run, path, original, feed)
    row = Row(name, partial(run, "tynx"), {"onnxruntime": partial(run, "onnxruntime")})
    figures = measure(row, rounds)
    return figures["tynx"] / figures["onnxruntime"]


def main() -> None:
    from benchmarks.architecture_list import ARCHITECTURES

    parser = argparse.ArgumentParser("python -m benchmarks.quantized", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"globs over: {', '.join(ARCHITECTURES)}")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each runtime gets")
    options = parser.parse_args()
    ratios = {}
    for name in ARCHITECTURES:
        if any(fnmatchcase(name, pattern) for pattern in options.names or ["*"]):
            try:
                ratios[name] = _architecture_ratio(name, options.rounds)
                print(f"{name:<20}{ratios[name]:.2f}", flush=True)
            except Exception as failure:  # One broken model must not hide the others.
                print(
                    f"{name:<20}failed: {str(failure).strip().splitlines()[-1][:200]}", flush=True
                )
    if ratios:
        median, worst = statistics.median(ratios.values()), max(ratios.values())
        print(f"over ONNX Runtime's time: median {median:.2f}, worst {worst:.2f}, of {len(ratios)}")


if __name__ == "__main__":
    main()
