"""VGG (Simonyan and Zisserman, 2014), whose features perceptual losses use."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from tynx import Tensor, nn
from tynx.vision.models._weights import Weights, built


class VGG(nn.Module):
    """Five stages of so many 3×3 convolutions, each stage ending in a pooling."""

    def __init__(
        self, depths: Sequence[int], num_classes: int = 1000, dropout: float = 0.5
    ) -> None:
        super().__init__()
        self.features, inputs = nn.Sequential(), 3
        for depth, width in zip(depths, (64, 128, 256, 512, 512), strict=True):
            for _ in range(depth):
                layer, inputs = nn.Conv2d(inputs, width, 3, padding=1), width
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
                layer.bias.data.zero_()
                self.features.extend([layer, nn.ReLU()])
            self.features.append(nn.MaxPool2d(2))
        self.avgpool, self.classifier = nn.AdaptiveAvgPool2d(7), nn.Sequential()
        for inputs, outputs in ((512 * 7 * 7, 4096), (4096, 4096), (4096, num_classes)):
            if len(self.classifier):
                self.classifier.extend([nn.ReLU(), nn.Dropout(dropout)])
            self.classifier.append(dense := nn.Linear(inputs, outputs))
            nn.init.normal_(dense.weight, std=0.01)
            dense.bias.data.zero_()

    def forward(self, x: Tensor) -> Any:
        return self.classifier(self.avgpool(self.features(x)).flatten(1))


class VGG16_Weights(Weights):
    """VGG-16, trained on ImageNet."""

    IMAGENET1K_V1 = DEFAULT = "vgg16-397923af.pth"


def vgg16(**options: Any) -> VGG:
    """VGG-16. Takes `weights`, `num_classes` and `dropout`."""
    return built(partial(VGG, (2, 2, 3, 3, 3)), VGG16_Weights, options)
