"""Every row of the table, with its peers and its target."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks import eager, inference, quantized, sizes, training
from benchmarks.measure import Row


def _onnx(
    name: str, target: float | None, work: Callable[..., Any], *args: Any, **more: Any
) -> Row:
    more.setdefault("models", args[:1])
    peers = {"onnxruntime": partial(work, *args, "onnxruntime")}
    return Row(name, partial(work, *args, "tynx"), peers, target, **more)


def _step(name: str, target: float, model: str, ours: str = "tynx", **more: Any) -> Row:
    work = getattr(training, model)
    peers = {"torch": partial(work, "torch")}
    return Row(name, partial(work, ours), peers, target, tolerance=1e-2, models=(model,), **more)


ROWS = [
    _onnx("resnet18", 0.9, inference.run, "resnet18", 1),
    _onnx("resnet18-batch8", 0.8, inference.run, "resnet18", 8),
    _onnx("mobilenetv2", 1.0, inference.run, "mobilenetv2", 1, tolerance=1e-3),
    _onnx("minilm", 1.0, inference.run, "minilm", 1),
    _onnx("policy", 0.5, inference.run, "policy", 1),
    _onnx("distilgpt2", 1.2, inference.run, "distilgpt2", 1),
    _onnx("silero-vad", None, inference.run, "silero-vad", 1),
    *quantized.ROWS,
    *eager.ROWS,
    *sizes.ROWS,
    Row(
        "eager-chain",
        partial(inference.eager_chain, "tynx"),
        {"torch": partial(inference.eager_chain, "torch")},
        1.2,
    ),
    Row(
        "step-ppo",
        partial(training.ppo, "tynx"),
        {peer: partial(training.ppo, peer) for peer in ("torch", "torch.compile")},
        0.15,
    ),
    _step("step-resnet18", 0.8, "resnet18"),
    _step("step-minilm", 0.9, "minilm"),
    _step("eager-step-resnet18", 1.3, "resnet18", "tynx-eager"),
    _step("eager-step-minilm", 1.3, "minilm", "tynx-eager"),
    _onnx("memory-resnet18", 1.5, inference.run, "resnet18", 1, kind="memory"),
    _onnx("memory-minilm", 1.5, inference.run, "minilm", 1, kind="memory"),
    _onnx("memory-lengths-minilm", 1.5, inference.many_lengths, "minilm", 8, 200, kind="memory"),
    _step("memory-step-resnet18", 1.0, "resnet18", kind="memory"),
    _step("memory-step-minilm", 1.0, "minilm", kind="memory"),
    Row("start-import", inference.import_tynx, {}, 0.06, kind="cold"),
    _onnx("start-resnet18", 3, inference.load_and_run, "resnet18", kind="cold"),
    _onnx("start-minilm", 3, inference.load_and_run, "minilm", kind="cold"),
    _onnx(
        "shapes-distilgpt2", 1.5, inference.decode, 64, kind="cold", models=("distilgpt2-cached",)
    ),
    _onnx(
        "shapes-piper", 1.5, inference.many_lengths, "piper", 40, 20, kind="cold", tolerance=1e-2
    ),
    _onnx("shapes-minilm", 1.5, inference.many_lengths, "minilm", 8, 200, kind="cold"),
]
