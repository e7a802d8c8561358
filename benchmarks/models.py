"""The benchmark models as ONNX files, fetched or exported once into `$TYNX_CACHE`.

`path("resnet18")` returns a file; `python -m benchmarks.models [NAME ...]` prepares some ahead.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

Builder = Callable[[Path], None]


def cache_folder() -> Path:
    return Path(os.environ.get("TYNX_CACHE", "~/.cache/tynx")).expanduser() / "models"


def path(name: str) -> Path:
    """The model's file. It is built on first use, and appears only once it is whole."""
    return cached(name, BUILDERS[name])


def cached(name: str, build: Builder) -> Path:
    folder = cache_folder() / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            staged = Path(scratch, name)
            staged.mkdir()
            build(staged / "model.onnx")
            if not folder.exists():
                staged.rename(folder)
    return folder / "model.onnx"


def from_hub(repository: str, filename: str) -> Builder:
    def build(target: Path) -> None:
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(repository, filename), target)

    return build


def _export_batched(model: Any, shape: tuple[int, ...], target: Path, *, dynamo: bool) -> None:
    import torch

    dynamic: dict[str, Any] = (
        {"dynamic_shapes": ({0: torch.export.Dim("batch")},)}
        if dynamo
        else {"dynamic_axes": {"input": {0: "batch"}, "logits": {0: "batch"}}}
    )
    torch.onnx.export(
        model,
        (torch.randn(2, *shape),),
        target,
        input_names=["input"],
        output_names=["logits"],
        dynamo=dynamo,
        verbose=False,
        **dynamic,
    )


def _resnet18(*, dynamo: bool) -> Builder:
    def build(target: Path) -> None:
        from benchmarks import torch_models

        _export_batched(torch_models.resnet18(), (3, 224, 224), target, dynamo=dynamo)

    return build


def _mobilenet_v2(target: Path) -> None:
    from benchmarks import torch_models

    _export_batched(torch_models.mobilenet_v2(), (3, 224, 224), target, dynamo=True)


def _policy(target: Path) -> None:
    import torch

    from benchmarks import torch_models

    torch.manual_seed(0)
    _export_batched(torch_models.tower(4).eval(), (16,), target, dynamo=False)


def _distilgpt2(target: Path) -> None:
    import torch

    from benchmarks import torch_models

    torch.onnx.export(
        torch_models.distilgpt2(),
        (torch.randint(50257, (2, 16)),),
        target,
        input_names=["input_ids"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch", 1: "length"},),
        verbose=False,
    )


def _distilgpt2_cached(target: Path) -> None:
    import torch

    from benchmarks import torch_models

    parts = [f"{layer}.{part}" for layer in range(6) for part in ("key", "value")]
    torch.onnx.export(
        torch_models.CachedDecoder(torch_models.distilgpt2().model).eval(),
        (torch.randint(50257, (2, 3)), [torch.randn(2, 12, 5, 64) for _ in parts]),
        target,
        input_names=["input_ids", *(f"past.{part}" for part in parts)],
        output_names=["logits", *(f"present.{part}" for part in parts)],
        dynamic_shapes=({0: "batch", 1: "length"}, [{0: "batch", 2: "past"} for _ in parts]),
        verbose=False,
    )


def _silero_vad(target: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        download = ["download", "--quiet", "--no-deps", "--dest", scratch, "silero-vad"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            target.write_bytes(wheel.read("silero_vad/data/silero_vad.onnx"))


BUILDERS: dict[str, Builder] = {
    "minilm": from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-int8": from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "resnet18": _resnet18(dynamo=True),
    "resnet18-torchscript": _resnet18(dynamo=False),
    "policy": _policy,
    "mobilenetv2": _mobilenet_v2,
    "silero-vad": _silero_vad,
    "piper": from_hub(
        "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    ),
    "distilgpt2": _distilgpt2,
    "distilgpt2-cached": _distilgpt2_cached,
}

if __name__ == "__main__":
    for model_name in sys.argv[1:] or BUILDERS:
        print(path(model_name), flush=True)
