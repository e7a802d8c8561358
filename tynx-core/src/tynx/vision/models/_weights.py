"""Finding torchvision's published weights where PyTorch keeps them."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import tynx
from tynx import nn

_Module = TypeVar("_Module", bound=nn.Module)


class Weights(enum.Enum):
    """Each member's value is the name of a published file."""

    @property
    def url(self) -> str:
        """Where the file is published."""
        return f"https://download.pytorch.org/models/{self.value}"


def _cached(weights: Weights) -> Path:
    caches = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    home = Path(os.environ.get("TORCH_HOME") or Path(caches, "torch")).expanduser()
    path = home.joinpath("hub", "checkpoints", weights.value)
    if not path.is_file():
        raise FileNotFoundError(f"tynx downloads nothing: save {weights.url} as {path}")
    return path


def built(make: Callable[..., _Module], choices: type[Weights], options: dict[str, Any]) -> _Module:
    """A model, with the `weights` among `choices` that its options ask for."""
    older = "IMAGENET1K_V1" if options.pop("pretrained", False) else None
    wanted = options.pop("weights", None) or older
    if wanted is None:
        return make(**options)
    weights = choices.__members__.get(wanted, wanted)
    if not isinstance(weights, choices):
        raise ValueError(f"expected weights among {', '.join(choices.__members__)}, got {wanted!r}")
    state, model = tynx.load(_cached(weights), weights_only=True), make(**options)
    model.load_state_dict(state)
    return model
