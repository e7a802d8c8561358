"""Sizes and errors of tynx's quantised files beside those of ONNX Runtime's quantisers.

    python -m benchmarks.quantizers [MODEL ...] [--to FORMAT ...]

Both sides get the same float file and calibration data, and ONNX Runtime runs every file on inputs
that neither has seen. The images are crops of scikit-image's photos, and the texts are paragraphs
of Python's reference manual. Needs `pip install scikit-image`.
"""

from __future__ import annotations

import argparse
import importlib.resources
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

import tynx
from benchmarks import models
from tynx import Tensor, nn

Feeds = list[dict[str, Any]]

SAMPLES = 32
_CALIBRATION_PHOTOS = ("astronaut.png", "coffee.png", "rocket.jpg", "brick.png", "ihc.png")
_HELD_OUT_PHOTOS = ("chelsea.png", "motorcycle_left.png", "camera.png", "coins.png", "grass.png")


def crops(photos: tuple[str, ...]) -> Feeds:
    from PIL import Image

    random, feeds = np.random.default_rng(0), []
    for index in range(SAMPLES):
        file = importlib.resources.files("skimage") / "data" / photos[index % len(photos)]
        with Image.open(str(file)) as photo:
            side = int(min(photo.size) * random.uniform(0.5, 1))
            left, top = (int(random.integers(size - side + 1)) for size in photo.size)
            crop = photo.convert("RGB").resize((224, 224), box=(left, top, left + side, top + side))
        pixels = (np.asarray(crop) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        feeds.append({"input": pixels.transpose(2, 0, 1)[None].astype(np.float32, order="C")})
    return feeds


def images() -> tuple[Feeds, Feeds]:
    return crops(_CALIBRATION_PHOTOS), crops(_HELD_OUT_PHOTOS)


def texts() -> tuple[Feeds, Feeds]:
    from pydoc_data.topics import topics

    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(64)
    paragraphs = sorted({p for text in topics.values() for p in text.split("\n\n") if len(p) > 300})
    feeds = []
    for index in np.random.default_rng(0).permutation(len(paragraphs))[: 2 * SAMPLES]:
        ids = np.array([tokenizer.encode(paragraphs[index]).ids])
        feeds.append({"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})
    return feeds[:SAMPLES], feeds[SAMPLES:]


class _InvertedResidual(nn.Module):
    """MobileNetV2's block, under timm's names."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        wide, self.adds = 6 * inputs, inputs == outputs
        self.conv_pw, self.bn1 = nn.Conv2d(inputs, wide, 1, bias=False), nn.BatchNorm2d(wide)
        self.conv_dw = nn.Conv2d(wide, wide, 3, stride, 1, groups=wide, bias=False)
        self.conv_pwl = nn.Conv2d(wide, outputs, 1, bias=False)
        self.bn2, self.bn3 = nn.BatchNorm2d(wide), nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv_dw(self.bn1(self.conv_pw(x)).clamp(0, 6))).clamp(0, 6)
        y = self.bn3(self.conv_pwl(y))
        return x + y if self.adds else y


class _Separable(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv_dw, self.bn1 = (
            nn.Conv2d(32, 32, 3, 1, 1, groups=32, bias=False),
            nn.BatchNorm2d(32),
        )
        self.conv_pw, self.bn2 = nn.Conv2d(32, 16, 1, bias=False), nn.BatchNorm2d(16)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn2(self.conv_pw(self.bn1(self.conv_dw(x)).clamp(0, 6)))


class _MobileNetV2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv_stem, self.bn1 = nn.Conv2d(3, 32, 3, 2, 1, bias=False), nn.BatchNorm2d(32)
        stages, inputs = [nn.Sequential(_Separable())], 16
        for outputs, count, stride in zip(
            (24, 32, 64, 96, 160, 320), (2, 3, 4, 3, 3, 1), (2, 2, 2, 1, 2, 1), strict=True
        ):
            rest = [_InvertedResidual(outputs, outputs, 1) for _ in range(count - 1)]
            stages.append(nn.Sequential(_InvertedResidual(inputs, outputs, stride), *rest))
            inputs = outputs
        self.blocks = nn.Sequential(*stages)
        self.conv_head, self.bn2 = nn.Conv2d(320, 1280, 1, bias=False), nn.BatchNorm2d(1280)
        self.classifier = nn.Linear(1280, 1000)

    def forward(self, input: Tensor) -> Tensor:
        x = self.blocks(self.bn1(self.conv_stem(input)).clamp(0, 6))
        return self.classifier(self.bn2(self.conv_head(x)).clamp(0, 6).mean((2, 3)))


def _pretrained_mobilenet(target: Path) -> None:
    """The timed MobileNetV2 has random weights, whose errors would say little."""
    from huggingface_hub import hf_hub_download

    model, exported = _MobileNetV2(), target.with_name("exported.onnx")
    weights = hf_hub_download("timm/mobilenetv2_100.ra_in1k", "model.safetensors")
    model.load_state_dict(tynx.load(weights))
    tynx.onnx.export(model.eval(), tynx.randn(1, 3, 224, 224), exported)
    # ONNX Runtime's quantiser expects batch norm to have been folded.
    quantization.quant_pre_process(exported, target, skip_symbolic_shape=True)
    exported.unlink()


MODELS: dict[str, tuple[Callable[[], Path], Callable[[], tuple[Feeds, Feeds]], tuple[str, ...]]] = {
    "resnet18": (lambda: models.path("resnet18"), images, ("int8", "float16")),
    "mobilenetv2": (
        lambda: models.cached("mobilenetv2-pretrained", _pretrained_mobilenet),
        images,
        ("int8", "float16"),
    ),
    "minilm": (lambda: models.path("minilm"), texts, ("int8", "int8-dynamic", "int4", "float16")),
}


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Feeds) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> dict[str, Any] | None:
        return next(self._feeds, None)


def with_onnx_runtime(source: Path, output: Path, to: str, feeds: Feeds) -> None:
    model = onnx.load(source)
    if to == "int8":
        # On a transformer its default also rounds the attention mask, which ruins the result.
        has_conv = any(node.op_type == "Conv" for node in model.graph.node)
        quantization.quantize_static(
            model if has_conv else tynx.onnx.preprocess(model, 13),
            output,
            _Reader(feeds),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            op_types_to_quantize=None if has_conv else ["MatMul", "Gather"],
        )
    elif to == "int8-dynamic":
        quantization.quantize_dynamic(model, output, per_channel=True)
    elif to == "int4":
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, accuracy_level=4)
        quantizer.process()
        onnx.save(quantizer.model.model, output)
    else:
        from onnxruntime.transformers.onnx_model import OnnxModel

        halved = OnnxModel(model)
        halved.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
        halved.save_model_to_file(str(output))


def answers(path: Path, feeds: Feeds) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # Without VNNI its faster kernels saturate, which is no fault of the file.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(path, options)
    return np.concatenate([session.run(None, feed)[0].ravel() for feed in feeds])


def rows(name: str, formats: list[str], folder: Path) -> Iterator[str]:
    locate, load, usual = MODELS[name]
    source, (calibration, held_out) = locate(), load()
    exact = answers(source, held_out)
    for to in (to for to in usual if to in formats):
        makers: dict[str, Callable[..., None]] = {"ONNX Runtime": with_onnx_runtime}
        if to != "int8":
            makers["tynx, no data"] = lambda *given: tynx.onnx.quantize(*given[:3])
        if to != "float16":
            makers["tynx"] = tynx.onnx.quantize
        for maker, make in makers.items():
            output, start = folder / f"{name}-{to}-{maker}.onnx", time.perf_counter()
            make(source, output, to, calibration)
            seconds, size = time.perf_counter() - start, output.stat().st_size / 1e6
            error = np.linalg.norm(answers(output, held_out) - exact) / np.linalg.norm(exact)
            yield f"| {name} | {to} | {maker} | {size:.2f} | {error:.3g} | {seconds:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--to", nargs="+", default=MODELS["minilm"][2])
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    print("| model | format | quantiser | MB | relative error | seconds |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.models:
            for row in rows(name, arguments.to, Path(folder)):
                print(row, flush=True)


if __name__ == "__main__":
    main()
