"""Nested containers as JSON, with their tensors set aside by name."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tynx import _dtypes
from tynx._devices import Device
from tynx._engine.tensor import Tensor
from tynx._saving.container import Stored
from tynx.nn.parameter import Parameter

MAX_DEPTH = 100

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"ordered_dict": OrderedDict, "dict": dict}


class Encoder:
    """Lists, strings, finite numbers, bools and None stay themselves; all else is `{tag: …}`."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor | NDArray[Any]] = {}

    def _set_aside(self, value: Tensor | NDArray[Any], path: tuple[str, ...]) -> str:
        name = wanted = ".".join(path) or "tensor"
        while name in self.tensors or name == "__metadata__":
            wanted += "'"
            name = f"{wanted}{len(self.tensors)}"
        self.tensors[name] = value
        return name

    def encode(self, value: Any, path: tuple[str, ...] = ()) -> Any:
        if len(path) > MAX_DEPTH:
            raise ValueError(f"cannot save a container that holds itself or nests over {MAX_DEPTH}")
        if isinstance(value, Tensor):
            # A clone shares the buffer, and keeps these values whatever is written later.
            name = self._set_aside(value.detach().clone(), path)
            tag = "parameter" if isinstance(value, Parameter) else "tensor"
            return {tag: [name, value.requires_grad]}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.name in _dtypes.ALL_DTYPES:
            if value.dtype.kind != "V":
                tag = "array" if isinstance(value, np.ndarray) else "scalar"
                return {tag: self._set_aside(np.asarray(value), path)}
        elif isinstance(value, _dtypes.DType):
            return {"dtype": str(value)}
        elif isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        elif value is None or isinstance(value, bool | int | float | str):
            return value
        elif isinstance(value, bytes):
            return {"bytes": value.hex()}
        elif isinstance(value, Mapping):
            pairs = [
                [self.encode(key, path), self.encode(item, (*path, str(key)))]
                for key, item in value.items()
            ]
            return {"ordered_dict" if isinstance(value, OrderedDict) else "dict": pairs}
        elif isinstance(value, list | tuple | set | frozenset):
            items = [self.encode(item, (*path, str(index))) for index, item in enumerate(value)]
            tags = [tag for tag, kind in _COLLECTIONS.items() if isinstance(value, kind)]
            return {tags[0]: items} if tags else items
        raise TypeError(_refusal(value, path))


def _refusal(value: Any, path: tuple[str, ...]) -> str:
    where = f" at {'.'.join(path)!r}" if path else ""
    advice = "; save its state_dict()" if hasattr(value, "state_dict") else ""
    return (
        "tynx never pickles: expected tensors, numeric arrays, numbers, strings and containers of "
        f"them, got a {type(value).__name__}{where}{advice}"
    )


def decode(tree: Any, tensors: Mapping[str, Stored], device: Callable[[], Device]) -> Any:
    """The value that `Encoder.encode` described. A backend is opened only if there is a tensor."""

    def value_of(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(value_of, node))
        if not isinstance(node, dict):
            return node
        ((tag, body),) = node.items()
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](map(value_of, body))
        if tag in _MAPPINGS:
            return _MAPPINGS[tag]((value_of(key), value_of(item)) for key, item in body)
        if tag in ("tensor", "parameter"):
            tensor = tensors[body[0]].tensor(device())
            if body[1] and not tensor.dtype.is_floating_point:
                raise TypeError(f"a tensor of {tensor.dtype} requires grad")
            return (Parameter if tag == "parameter" else Tensor.requires_grad_)(tensor, body[1])
        if tag in ("array", "scalar"):
            array = tensors[body].array.copy()
            return array if tag == "array" else array[()]
        readers: dict[str, Any] = {
            "dtype": {str(dtype): dtype for dtype in _dtypes.ALL_DTYPES}.__getitem__,
            "float": float,
            "bytes": bytes.fromhex,
        }
        return readers[tag](body)

    return value_of(tree)
