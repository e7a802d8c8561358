"""The layers again, at the paths where PyTorch defines them, such as `modules.linear.Linear`."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from tynx import nn
from tynx.nn._layers.convolution import _ConvNd
from tynx.nn._layers.loss import _Loss
from tynx.nn._layers.normalization import _BatchNorm, _InstanceNorm

# The first pattern that a layer's name matches gives its place.
_PLACES = {
    "module": "^Module$",
    "loss": "Loss$",
    "container": "(List|Dict|Sequential)$",
    "linear": "(inear|Identity)$",
    "conv": "Conv",
    "batchnorm": "BatchNorm",
    "instancenorm": "InstanceNorm",
    "normalization": "Norm$",
    "dropout": "Dropout",
    "pooling": "Pool",
    "padding": "Pad",
    "sparse": "Embedding",
    "rnn": "RNN|LSTM|GRU",
    "transformer": "Transformer",
    "upsampling": "Upsampl",
    "pixelshuffle": "Pixel",
    "flatten": "[Ff]latten",
    "fold": "[Ff]old",
    "distance": "Similarity|Distance",
    "activation": "",
    "utils": "",
}


def _tuples_of(count: int) -> Callable[[Any], tuple[Any, ...]]:
    return lambda value: tuple(value) if isinstance(value, Iterable) else (value,) * count


def _publish() -> None:
    members = {
        name: layer
        for name in nn.__all__
        if isinstance(layer := getattr(nn, name), type) and issubclass(layer, nn.Module)
    }
    members |= {kind.__name__: kind for kind in (_BatchNorm, _ConvNd, _InstanceNorm, _Loss)}
    members["NonDynamicallyQuantizableLinear"] = nn.Linear
    homes = {place: ModuleType(f"{__name__}.{place}") for place in _PLACES}
    for name, layer in members.items():
        place = next(place for place, pattern in _PLACES.items() if re.search(pattern, name))
        setattr(homes[place], name, layer)
    for count, name in enumerate(("_single", "_pair", "_triple"), 1):
        setattr(homes["utils"], name, _tuples_of(count))
    sys.modules.update({home.__name__: home for home in homes.values()})
    globals().update(homes | members)


_publish()
