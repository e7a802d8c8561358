"""Image classifiers with torchvision's `state_dict` keys, and its weights from PyTorch's cache."""

from tynx.vision.models._resnet import (
    ResNet,
    ResNet18_Weights,
    ResNet34_Weights,
    ResNet50_Weights,
    resnet18,
    resnet34,
    resnet50,
)
from tynx.vision.models._vgg import VGG, VGG16_Weights, vgg16

__all__ = [
    "VGG",
    "ResNet",
    "ResNet18_Weights",
    "ResNet34_Weights",
    "ResNet50_Weights",
    "VGG16_Weights",
    "resnet18",
    "resnet34",
    "resnet50",
    "vgg16",
]
