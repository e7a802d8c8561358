"""Brings weights that were trained in converted source back to the ONNX model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tynx
from tynx import Tensor
from tynx.extend.graph import outside_trace
from tynx_onnx._convert.python import lay_out
from tynx_onnx._convert.source import Shapes, read_network
from tynx_onnx._reading.read import Source
from tynx_onnx._training.model import Model

_FIRST = 1 << 40
"""The first element's number: far from any constant that may be joined to a weight."""


def load_converted(
    model: Source,
    weights: str | os.PathLike[str] | Mapping[str, Any],
    *,
    shapes: Shapes | None = None,
) -> Model:
    """The ONNX file `model`, with the weights of the Python source that `convert` made from it.

    `weights` is the converted module's `state_dict()`, or a file that holds it. `shapes` is what
    `convert` was given. Call `save` on the result to write the tuned ONNX file.
    """
    given = weights if isinstance(weights, Mapping) else tynx.load(weights)
    if not isinstance(given, Mapping):
        raise TypeError(f"expected a state_dict or a file of one, got {type(given).__name__}")
    trained = {key: _as_array(value) for key, value in given.items()}
    loaded = Model(model, "auto")
    state = {key: _as_array(value) for key, value in loaded.state_dict().items()}

    # Conversion only moves elements. Done on their numbers, it shows where each one went.
    ends = np.cumsum([0, *(array.size for array in state.values())])
    starts = dict(zip(state, ends.tolist(), strict=False))
    with outside_trace(), tynx.no_grad():
        network = read_network(model, shapes or {})
        for value, entry in network.stored.items():
            if entry.name in state:
                numbers = _FIRST + starts[entry.name] + np.arange(entry.array.size)
                network.stored[value] = entry._replace(array=numbers.reshape(entry.array.shape))
        layout = lay_out("tynx", network).state
    _expect_keys(layout, trained)

    dtype = np.result_type(np.float32, *(x for x in state.values() if x.dtype.kind == "f"))
    flat, is_set = np.zeros(ends[-1], dtype), np.zeros(ends[-1], bool)
    for key, numbers in layout.items():
        is_weight = (numbers >= _FIRST) & (numbers < _FIRST + ends[-1]) & (numbers.itemsize == 8)
        places, values = numbers[is_weight].astype(np.int64) - _FIRST, trained[key][is_weight]
        shared = is_set[places]
        is_constant = np.array_equal(numbers[~is_weight], trained[key][~is_weight], equal_nan=True)
        if not np.array_equal(flat[places[shared]], values[shared], equal_nan=True):
            raise ValueError(f"{key!r} has moved apart from a weight that the file ties it to")
        if not is_constant and not key.endswith(".num_batches_tracked"):
            raise ValueError(f"{key!r} has changed, but the file holds it as a constant")
        flat[places], is_set[places] = values, True

    def updated(key: str, old: NDArray[Any]) -> Tensor:
        span = slice(starts[key], starts[key] + old.size)
        new = np.where(is_set[span], flat[span], old.reshape(-1))
        return tynx.from_numpy(new.astype(old.dtype).reshape(old.shape))

    loaded.load_state_dict({key: updated(key, old) for key, old in state.items()})
    return loaded


def _as_array(value: Any) -> NDArray[Any]:
    """A tensor of tynx or of PyTorch, or an array."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if str(value.dtype).endswith("bfloat16") else value
        value = value.numpy()
    return np.asarray(value)


def _expect_keys(layout: Mapping[str, NDArray[Any]], trained: Mapping[str, NDArray[Any]]) -> None:
    expected = "expected the state_dict of this model's converted source"
    missing, extra = sorted(layout.keys() - trained), sorted(trained.keys() - layout)
    if missing or extra:
        raise ValueError(f"{expected}, but it lacks {missing[:5]} and also has {extra[:5]}")
    for key, array in layout.items():
        if trained[key].shape != array.shape:
            raise ValueError(
                f"{expected}, where {key!r} has shape {list(array.shape)}, got "
                f"{list(trained[key].shape)}"
            )
