"""Real architectures from transformers, and how each is exported."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from benchmarks import models

Kind = Literal["image", "text", "text pair", "waveform", "speech", "image and text", "decoding"]


@dataclass(frozen=True)
class Architecture:
    task: str
    model_class: str
    kind: Kind
    pretrained: str | None = None
    """A name on the Hugging Face hub. Without one the weights are random, from `config`."""
    config: dict[str, Any] = field(default_factory=dict)
    image_size: int = 224
    dynamo: bool = True
    """Which of PyTorch's exporters writes it."""

    def feed(self, batch: int, length: int) -> dict[str, NDArray[Any]]:
        """Random inputs, under the names that the model's `forward` gives them."""
        random = np.random.default_rng([batch, length])

        def normal(*shape: int) -> NDArray[np.float32]:
            return random.standard_normal((batch, *shape), np.float32)

        ids, mask = random.integers(5, 900, (batch, length)), np.ones((batch, length), np.int64)
        mask[1:, -2:] = 0
        text = {"input_ids": ids, "attention_mask": mask}
        image = {"pixel_values": normal(3, self.image_size, self.image_size)}
        match self.kind:
            case "image":
                return image
            case "text":
                return text
            case "image and text":
                return text | image
            case "text pair":
                return text | {"decoder_input_ids": ids[:, 3:].copy()}
            case "waveform":
                return {"input_values": 0.1 * normal(500 * length)}
            case "speech":
                return {"input_features": normal(80, 3000), "decoder_input_ids": ids}
        layers, heads, width = (self.config[key] for key in ("layers", "heads", "width"))
        past = {f"past_{index}": normal(heads, length, width) for index in range(2 * layers)}
        return {"input_ids": ids[:, : length // 4].copy(), **past}

    def _module(self) -> Any:
        import torch
        import transformers

        torch.manual_seed(0)
        model_class = getattr(transformers, self.model_class)
        if self.pretrained:
            return model_class.from_pretrained(self.pretrained, dtype=torch.float32).eval()
        model = model_class(model_class.config_class(**self.config))
        norms = [each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)]
        with torch.no_grad():
            # No trained model has equal tensors, which exporters would merge into one.
            for parameter in model.parameters():
                if parameter.min() == parameter.max():
                    parameter += 0.02 * torch.randn_like(parameter)
            model.eval()
            for norm in norms:
                norm.train().momentum = 1.0
            if norms:
                model(**{name: torch.from_numpy(x) for name, x in self.feed(4, 8).items()})
        return model.eval()

    def exported_module(self) -> Any:
        """The model as a function of `arguments`, to a tuple of tensors."""
        from benchmarks import torch_models

        if self.kind == "decoding":
            return torch_models.CachedDecoder(self._module()).eval()
        return torch_models.MainOutput(self._module(), list(self.feed(1, 8))).eval()

    def arguments(self, inputs: list[Any]) -> tuple[Any, ...]:
        return (inputs[0], inputs[1:]) if self.kind == "decoding" else (inputs,)

    def export(self, target: Path) -> None:
        import torch

        feed = self.feed(2, 12)
        axes = {name: {0: "batch"} | _length_axis(name) for name in feed}
        shapes = [dict.fromkeys(each, torch.export.Dim.AUTO) for each in axes.values()]
        dynamic: dict[str, Any] = (
            {"dynamic_shapes": self.arguments(shapes)} if self.dynamo else {"dynamic_axes": axes}
        )
        torch.onnx.export(
            self.exported_module(),
            self.arguments([torch.from_numpy(array) for array in feed.values()]),
            target,
            input_names=list(feed),
            dynamo=self.dynamo,
            verbose=False,
            **dynamic,
        )


def _length_axis(name: str) -> dict[int, str]:
    if name.startswith("past"):
        return {2: "past"}
    if name in ("pixel_values", "input_features"):
        return {}
    return {1: "target" if name.startswith("decoder") else "length"}


def _vision(
    task: str, model_class: str, pretrained: str | None = None, **more: Any
) -> Architecture:
    return Architecture(task, model_class, "image", pretrained, **more)


def _classifier(prefix: str, pretrained: str | None = None, **more: Any) -> Architecture:
    return _vision("classification", f"{prefix}ForImageClassification", pretrained, **more)


def _text(model_class: str, pretrained: str | None = None, **more: Any) -> Architecture:
    return Architecture("text", model_class, "text", pretrained, **more)


def _decoder(model_class: str, pretrained: str, **cache: int) -> Architecture:
    return Architecture("generation", model_class, "decoding", pretrained, cache)


_SMALL = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
_SMALL |= {"intermediate_size": 1024}
# With the default, a deep decoder's random output hardly depends on its input.
_LIVELY = {"initializer_range": 0.05}
_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "image_size": 224}

ARCHITECTURES = {
    "resnet50": _classifier("ResNet", "microsoft/resnet-50", dynamo=False),
    "vit": _classifier("ViT", "google/vit-base-patch16-224"),
    "dinov2": _vision("features", "Dinov2Model", "facebook/dinov2-small"),
    "convnext": _classifier("ConvNext", dynamo=False),
    "swin": _classifier("Swin", dynamo=False),
    "efficientnet": _classifier("EfficientNet", config=_B0 | {"initializer_range": 0.3}),
    # At full depth with random weights, PyTorch's float32 gradients are 3% off its float64 ones.
    "regnet": _classifier("RegNet", config={"depths": [1, 1, 2, 1]}, dynamo=False),
    "mobilenetv1": _classifier("MobileNetV1", dynamo=False),
    "mobilevit": _classifier("MobileViT", image_size=256),
    "poolformer": _classifier("PoolFormer", dynamo=False),
    "detr": _vision("detection", "DetrForObjectDetection", config={"use_timm_backbone": False}),
    "yolos": _vision("detection", "YolosForObjectDetection", config=_SMALL),
    "segformer": _vision("segmentation", "SegformerForSemanticSegmentation", dynamo=False),
    "deeplabv3": _vision("segmentation", "MobileNetV2ForSemanticSegmentation"),
    "depth-anything": _vision("depth", "DepthAnythingForDepthEstimation", config=_LIVELY),
    "glpn": _vision("depth", "GLPNForDepthEstimation", config=_LIVELY),
    "distilbert": _text(
        "DistilBertForSequenceClassification",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ),
    "bert": _text("BertForSequenceClassification", "cross-encoder/ms-marco-MiniLM-L6-v2"),
    "mpnet": _text("MPNetModel", "sentence-transformers/all-mpnet-base-v2"),
    "roberta": _text("RobertaForTokenClassification", config=_SMALL, dynamo=False),
    "albert": _text("AlbertForMaskedLM", config=_SMALL),
    "deberta": _text("DebertaV2Model", config=_SMALL | {"relative_attention": True}, dynamo=False),
    "modernbert": _text("ModernBertModel", config=_SMALL),
    "t5": Architecture(
        "translation", "T5ForConditionalGeneration", "text pair", "google-t5/t5-small", dynamo=False
    ),
    "clip": Architecture(
        "image and text",
        "CLIPModel",
        "image and text",
        config={"text_config": _SMALL, "vision_config": _SMALL},
    ),
    "whisper": Architecture(
        "speech", "WhisperForConditionalGeneration", "speech", "openai/whisper-tiny"
    ),
    "wav2vec2": Architecture("speech", "Wav2Vec2ForCTC", "waveform", "facebook/wav2vec2-base-960h"),
    "wavlm": Architecture("speech", "WavLMModel", "waveform", config=_SMALL, dynamo=False),
    "gpt2": _decoder("GPT2LMHeadModel", "openai-community/gpt2", layers=12, heads=12, width=64),
    "llama": _decoder(
        "LlamaForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", layers=30, heads=3, width=64
    ),
}


def path(name: str) -> Path:
    return models.cached(f"architecture-{name}", ARCHITECTURES[name].export)
