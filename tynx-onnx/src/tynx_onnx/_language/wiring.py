"""What a decoder's inputs and outputs mean, as their names and shapes tell."""

from __future__ import annotations

import re
from typing import NamedTuple

from tynx_onnx._ir.interface import Interface, ValueInfo

IDS, MASK, BRANCH = "input_ids", "attention_mask", "use_cache_branch"
POSITIONS = ("position_ids", "cache_position")
LOGITS_TO_KEEP = ("num_logits_to_keep", "logits_to_keep")

_CACHE_PREFIX = re.compile(r"^(past|present)(_key_values)?[._]?")
_LENGTH_NAME = re.compile(r"seq|past|len")


class Slot(NamedTuple):
    """One tensor of the cache: keys or values, or a recurrent layer's state."""

    past: ValueInfo
    present: str
    axis: int | None
    """The one that grows with each token."""

    @property
    def has_known_shape(self) -> bool:
        """Whether the file gives every size but the batch and the length."""
        sizes = enumerate(self.past.shape)
        return all(isinstance(size, int) for axis, size in sizes if axis not in (0, self.axis))


class Wiring:
    def __init__(self, interface: Interface) -> None:
        self.inputs = {info.name: info for info in interface.inputs}
        presents = {
            _CACHE_PREFIX.sub("", name): name
            for name in interface.output_names
            if _CACHE_PREFIX.match(name)
        }
        self.presents = presents
        """The outputs that hold the cache, by what their names share with its inputs'."""
        self.slots = {
            key: Slot(info, presents[key], _growing_axis(info))
            for info in interface.inputs
            if _CACHE_PREFIX.match(info.name)
            if (key := _CACHE_PREFIX.sub("", info.name)) in presents
        }
        known = {IDS, MASK, BRANCH, *POSITIONS, *LOGITS_TO_KEEP}
        known.update(slot.past.name for slot in self.slots.values())
        others = [name for name in self.inputs if name not in known]
        if IDS not in self.inputs or others:
            raise ValueError(
                f"expected a causal language model, which takes {IDS}, and perhaps {MASK}, "
                f"position_ids and a cache; got one that takes {(others or list(self.inputs))[:4]}"
            )
        scores = [info for info in interface.outputs if info.name == "logits"]
        if not scores or len(scores[0].shape) not in (0, 3):
            raise ValueError(
                "expected a causal language model, which gives logits for each position; got one "
                f"that gives {interface.outputs[:3]}"
            )
        size = scores[0].shape[-1] if scores[0].shape else None
        self.vocabulary = size if isinstance(size, int) else None
        length = self.inputs[IDS].shape[-1] if self.inputs[IDS].shape else None
        self.takes_one_token = length == 1
        if isinstance(length, int) and not (self.takes_one_token and self.slots):
            raise ValueError(
                f"expected a language model that takes any number of tokens, got one that takes "
                f"{length}; export it with a dynamic sequence axis"
            )


def _growing_axis(info: ValueInfo) -> int | None:
    free = [axis for axis, size in enumerate(info.shape) if axis and not isinstance(size, int)]
    named = [axis for axis in free if _LENGTH_NAME.search(str(info.shape[axis]))]
    return next(iter(named or free), None)
