"""Which of a model's outputs stands for which of the data's classes."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tynx_onnx._commands.data.texts import beside, settings_in
from tynx_onnx._commands.feeds import Array
from tynx_onnx._commands.network import Network

_SHOWN = 12


class Numbering(NamedTuple):
    names: list[str]
    """Of the model's outputs."""
    positions: Array
    """Of the data's classes among them."""


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_SHOWN]) + ", ..." * (len(names) > _SHOWN)


def in_order(classes: Sequence[str]) -> Numbering:
    return Numbering(list(classes), np.arange(len(classes)))


def to_keep(network: Network, classes: Sequence[str], count: int) -> Numbering | None:
    """The numbering of a head of `count` outputs that is for these classes, if it is."""
    if (recorded := _recorded(network, count)) is not None:
        return _among(recorded, classes) if len(classes) == count else None
    configured = _among(_configured(network, count), classes)
    if configured and len(classes) == count:
        return configured
    # Some classes may have no sample, but if the last has none the head is for other data.
    numbered = _among(list(map(str, range(count))), classes)
    if numbered and count - 1 in numbered.positions:
        return numbered
    return in_order(classes) if len(classes) == count else None


def to_evaluate(network: Network, classes: Sequence[str], count: int) -> Numbering:
    """The data may lack some of the model's classes, and may give their numbers for their names."""
    recorded = _recorded(network, count)
    names = recorded or _configured(network, count)
    if found := _among(names, classes):
        return found
    found = _among(list(map(str, range(count))), classes)
    if found and not any(map(str.isdecimal, names)):
        return Numbering(names or found.names, found.positions)
    if recorded is None and len(classes) == count:
        message = (
            f"the model does not name these classes, so they are taken in order: {listed(classes)}"
        )
        warnings.warn(message, stacklevel=1)
        return in_order(classes)
    raise ValueError(
        f"the model has {count} classes{f' ({listed(names)})' * bool(names)}, but the data has "
        f"{len(classes)} ({listed(classes)}); `tynx finetune` fits it to them"
    )


def _recorded(network: Network, count: int) -> list[str] | None:
    names = network.recorded("labels")
    return names if len(names) == count else None


def _configured(network: Network, count: int) -> list[str]:
    """The names in the graph itself, or in the config.json of a model from Hugging Face."""
    if len(network.own_classes) == count:
        return network.own_classes
    names = settings_in(beside(network.path, "config.json")).get("id2label")
    keys = list(map(str, range(count)))
    is_whole = isinstance(names, dict) and names.keys() == set(keys)
    return [str(names[key]) for key in keys] if names and is_whole else []


def _loosely(name: str) -> str:
    name = {"false": "0", "true": "1"}.get(name.casefold(), name.casefold())
    return name.lstrip("0") or "0" if name.isdecimal() else name


def _among(names: Sequence[str], classes: Sequence[str]) -> Numbering | None:
    """By name, or else whatever the case and leading zeros. The data's spelling wins."""
    for key in (str, _loosely):
        places = {key(name): index for index, name in enumerate(names)}
        positions = [places.get(key(name), -1) for name in classes]
        if -1 not in positions and len(set(positions)) == len(positions):
            spelled = dict(enumerate(names)) | dict(zip(positions, classes, strict=True))
            return Numbering(list(spelled.values()), np.array(positions))
    return None
