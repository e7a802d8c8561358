"""Every row of the table, with its peers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from benchmarks import eager, inference, quantized, sizes, training
from benchmarks.measure import Row


def _row(
    name: str,
    work: Callable[..., Any],
    *args: Any,
    peers: Sequence[str],
    ours: str = "tynx",
    **more: Any,
) -> Row:
    setups = {peer: partial(work, *args, peer) for peer in peers}
    return Row(name, partial(work, *args, ours), setups, **more)


def _onnx(name: str, work: Callable[..., Any], *args: Any, **more: Any) -> Row:
    more = {"models": args[:1], "peers": ["onnxruntime"]} | more
    return _row(name, work, *args, **more)


def _inference(name: str, model: str, batch: int = 1, **more: Any) -> Row:
    return _onnx(name, inference.run, model, batch, peers=["onnxruntime", "openvino"], **more)


def _step(name: str, work: Callable[..., Any], **more: Any) -> Row:
    return _row(name, work, **{"peers": ["torch"], "tolerance": 1e-2} | more)


_resnet18_step = partial(_step, work=training.resnet18, models=("resnet18",))
_minilm_step = partial(_step, work=training.minilm, models=("minilm",))
_long_step = partial(
    _minilm_step, work=partial(training.minilm, shape=(16, 256)), ours="tynx-recompute"
)

ROWS = [
    _inference("resnet18", "resnet18"),
    _inference("resnet18-batch8", "resnet18", 8),
    _inference("mobilenetv2", "mobilenetv2", tolerance=1e-3),
    _inference("minilm", "minilm"),
    _inference("policy", "policy"),
    _inference("distilgpt2", "distilgpt2"),
    _onnx("silero-vad", inference.run, "silero-vad", 1),
    *quantized.ROWS,
    *eager.ROWS,
    *sizes.ROWS,
    _row("eager-chain", inference.eager_chain, peers=["torch"]),
    _row("step-ppo", training.ppo, peers=["torch", "torch.compile"]),
    _resnet18_step("step-resnet18"),
    _minilm_step("step-minilm"),
    _minilm_step("step-minilm-bfloat16", work=partial(training.minilm, autocast=True)),
    _long_step("step-minilm-recompute", peers=["tynx-keeping"]),
    _step("step-lstm", training.lstm),
    _step("step-mobile", training.mobile),
    _resnet18_step("eager-step-resnet18", ours="tynx-eager"),
    _minilm_step("eager-step-minilm", ours="tynx-eager"),
    _onnx("memory-resnet18", inference.run, "resnet18", 1, kind="memory"),
    _onnx("memory-minilm", inference.run, "minilm", 1, kind="memory"),
    _onnx("memory-lengths-minilm", inference.many_lengths, "minilm", 8, 200, kind="memory"),
    _resnet18_step("memory-step-resnet18", kind="memory"),
    _minilm_step("memory-step-minilm", kind="memory"),
    _long_step("memory-step-recompute", kind="added memory"),
    Row("start-import", inference.import_tynx, {}, "cold"),
    _onnx("start-resnet18", inference.load_and_run, "resnet18", kind="cold"),
    _onnx("start-minilm", inference.load_and_run, "minilm", kind="cold"),
    _step("start-step-lstm", partial(training.lstm, layers=1, shape=(1, 10_000)), kind="cold"),
    _onnx("shapes-distilgpt2", inference.decode, 64, kind="cold", models=("distilgpt2-cached",)),
    _onnx("shapes-piper", inference.many_lengths, "piper", 40, 20, kind="cold", tolerance=1e-2),
    _onnx("shapes-minilm", inference.many_lengths, "minilm", 8, 200, kind="cold"),
]
