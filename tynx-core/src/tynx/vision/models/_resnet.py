"""Residual networks (He and others, 2015), with torchvision's `state_dict` keys."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from tynx import Tensor, nn
from tynx.vision.models._weights import Weights, built


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


class _Block(nn.Module):
    """Convolutions, each given as (outputs, kernel size, stride), beside a shortcut."""

    def __init__(self, inputs: int, plan: Sequence[tuple[int, int, int]]) -> None:
        super().__init__()
        self.depth, width = len(plan), inputs
        for number, (outputs, size, stride) in enumerate(plan, 1):
            self.add_module(f"conv{number}", _convolution(width, outputs, size, stride))
            self.add_module(f"bn{number}", nn.BatchNorm2d(outputs))
            width = outputs
        stride = max(stride for _, _, stride in plan)
        self.downsample = None
        if stride > 1 or width != inputs:
            shortcut = _convolution(inputs, width, 1, stride), nn.BatchNorm2d(width)
            self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for number in range(1, self.depth + 1):
            y = getattr(self, f"conv{number}")(y.relu() if number > 1 else y)
            y = getattr(self, f"bn{number}")(y)
        y = y + (x if self.downsample is None else self.downsample(x))
        return y.relu()


class ResNet(nn.Module):
    """Four stages of so many blocks, each of two convolutions or a bottleneck of three."""

    def __init__(self, depths: Sequence[int], bottleneck: bool, num_classes: int = 1000) -> None:
        super().__init__()
        self.conv1, self.bn1 = _convolution(3, 64, 7, 2), nn.BatchNorm2d(64)
        self.relu, self.maxpool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        inputs = 64
        for stage, depth in enumerate(depths):
            width, blocks = 64 << stage, []
            for position in range(depth):
                strided = (width, 3, 2 if stage and not position else 1)
                plan = [strided, (width, 3, 1)]
                plan = [(width, 1, 1), strided, (4 * width, 1, 1)] if bottleneck else plan
                blocks.append(_Block(inputs, plan))
                inputs = plan[-1][0]
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
        self.avgpool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(inputs, num_classes)

    def forward(self, x: Tensor) -> Any:
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(self.avgpool(x).flatten(1))


class ResNet18_Weights(Weights):
    """ResNet-18, trained on ImageNet."""

    IMAGENET1K_V1 = DEFAULT = "resnet18-f37072fd.pth"


class ResNet34_Weights(Weights):
    """ResNet-34, trained on ImageNet."""

    IMAGENET1K_V1 = DEFAULT = "resnet34-b627a593.pth"


class ResNet50_Weights(Weights):
    """ResNet-50, trained on ImageNet."""

    IMAGENET1K_V1 = "resnet50-0676ba61.pth"
    IMAGENET1K_V2 = DEFAULT = "resnet50-11ad3fa6.pth"


def resnet18(**options: Any) -> ResNet:
    """ResNet-18. Takes `weights` and `num_classes`."""
    return built(partial(ResNet, (2, 2, 2, 2), False), ResNet18_Weights, options)


def resnet34(**options: Any) -> ResNet:
    """ResNet-34. Takes `weights` and `num_classes`."""
    return built(partial(ResNet, (3, 4, 6, 3), False), ResNet34_Weights, options)


def resnet50(**options: Any) -> ResNet:
    """ResNet-50. Takes `weights` and `num_classes`."""
    return built(partial(ResNet, (3, 4, 6, 3), True), ResNet50_Weights, options)
