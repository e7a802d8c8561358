"""Residual networks (He and others, 2015), with torchvision's `state_dict` keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tynx import Tensor, nn

__all__ = ["ResNet", "resnet18", "resnet34", "resnet50"]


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


def _untrained(depths: Sequence[int], bottleneck: bool, options: dict[str, Any]) -> ResNet:
    if any([options.pop("weights", None), options.pop("pretrained", False)]):
        raise NotImplementedError(
            "tynx downloads nothing: build the model without weights, and then call "
            "model.load_state_dict(tynx.load(path)) with torchvision's .pth file"
        )
    return ResNet(depths, bottleneck, **options)


def resnet18(**options: Any) -> ResNet:
    """An untrained ResNet-18. Takes `num_classes`."""
    return _untrained((2, 2, 2, 2), False, options)


def resnet34(**options: Any) -> ResNet:
    """An untrained ResNet-34. Takes `num_classes`."""
    return _untrained((3, 4, 6, 3), False, options)


def resnet50(**options: Any) -> ResNet:
    """An untrained ResNet-50. Takes `num_classes`."""
    return _untrained((3, 4, 6, 3), True, options)
