"""The PyTorch side of the benchmark models: what is exported, and what tynx is compared with."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


class BasicBlock(nn.Module):
    """Two 3×3 convolutions around a shortcut, with the attribute names of timm's checkpoint."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1: nn.Module = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2: nn.Module = nn.BatchNorm2d(outputs)
        self.downsample: nn.Module = nn.Identity()
        if stride != 1:
            projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return torch.relu(y + self.downsample(x))


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1: nn.Module = nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        self.layer1 = nn.Sequential(BasicBlock(64, 64, 1), BasicBlock(64, 64, 1))
        self.layer2 = nn.Sequential(BasicBlock(64, 128, 2), BasicBlock(128, 128, 1))
        self.layer3 = nn.Sequential(BasicBlock(128, 256, 2), BasicBlock(256, 256, 1))
        self.layer4 = nn.Sequential(BasicBlock(256, 512, 2), BasicBlock(512, 512, 1))
        self.global_pool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.bn1(self.conv1(x)).relu())
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        logits: Tensor = self.fc(self.global_pool(x).flatten(1))
        return logits


def resnet18(*, folded: bool = False) -> ResNet18:
    """Pretrained, in eval mode. `folded` merges batch norm into convolutions, as exporters do."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = ResNet18().eval()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    if folded:
        pairs = [("conv1", "bn1"), ("conv2", "bn2"), ("0", "1")]
        for module in list(model.modules()):
            for conv, norm in pairs:
                if isinstance(getattr(module, norm, None), nn.BatchNorm2d):
                    merged = fuse_conv_bn_eval(getattr(module, conv), getattr(module, norm))
                    setattr(module, conv, merged.requires_grad_())
                    setattr(module, norm, nn.Identity())
    return model


class Logits(nn.Module):
    """A transformers model as a function from one tensor to its logits."""

    def __init__(self, model: Any, **options: Any) -> None:
        super().__init__()
        self.model = model
        self.options = options

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.model(x, **self.options).logits
        return logits


def mobilenet_v2() -> nn.Module:
    """Random weights, with batch-norm statistics from a random batch so that nothing vanishes."""
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    torch.manual_seed(0)
    config = MobileNetV2Config()
    config.num_labels = 1000
    model = Logits(MobileNetV2ForImageClassification(config))
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(8, 3, 224, 224))
    return model.eval()


def minilm() -> Any:
    from transformers import AutoModel, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return AutoModel.from_pretrained(name, add_pooling_layer=False).eval()


def distilgpt2() -> Logits:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return Logits(model, use_cache=False).eval()


class CachedDecoder(nn.Module):
    """A causal language model whose key-value cache is a flat list of inputs and outputs."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, past: list[Tensor]) -> tuple[Tensor, ...]:
        from transformers import DynamicCache

        cache = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(input_ids, past_key_values=cache, use_cache=True).logits
        layers: list[Any] = list(cache.layers)
        return (logits, *(part for layer in layers for part in (layer.keys, layer.values)))


def tower(outputs: int) -> nn.Sequential:
    """The policy network: 16-64-64-`outputs`, with tanh."""
    return nn.Sequential(
        nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class MainOutput(nn.Module):
    """A transformers model as a function from a list of tensors to its logits, or the like."""

    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.names = names
        if hasattr(model.config, "use_cache"):
            model.config.use_cache = False

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        results = self.model(**dict(zip(self.names, inputs, strict=True)))
        return (results[0], results.pred_boxes) if "pred_boxes" in results else (results[0],)
