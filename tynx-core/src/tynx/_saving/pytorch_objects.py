"""What the names in PyTorch's pickles stand for: tensors, arrays, and a few containers."""

from __future__ import annotations

import math
import operator
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tynx import _dtypes
from tynx._devices import Device
from tynx._dtypes import DType
from tynx._engine.tensor import Tensor
from tynx._ops.protocols import Size
from tynx._saving.container import CheckpointError, Stored, elements
from tynx._saving.pickles import Name, Reader, plain_key
from tynx.nn.parameter import Parameter

_STORAGES = {
    "BoolStorage": _dtypes.bool_,
    "ByteStorage": _dtypes.uint8,
    "CharStorage": _dtypes.int8,
    "ShortStorage": _dtypes.int16,
    "IntStorage": _dtypes.int32,
    "LongStorage": _dtypes.int64,
    "HalfStorage": _dtypes.float16,
    "BFloat16Storage": _dtypes.bfloat16,
    "FloatStorage": _dtypes.float32,
    "DoubleStorage": _dtypes.float64,
    "UntypedStorage": _dtypes.uint8,
}
_MODULES = {
    "__builtin__": "builtins",
    "numpy._core.multiarray": "numpy",
    "numpy.core.multiarray": "numpy",
    "torch.cuda": "torch",
    "torch.storage": "torch",
}


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: DType


@dataclass
class _ArrayType:
    dtype: np.dtype[Any]


class _Allowed:
    """One of our own functions, in the place of one that the file names."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function


def _array_type(code: str, *flags: Any) -> _ArrayType:
    if not isinstance(code, str) or code[:1] not in "biuf" or not code[1:].isdecimal():
        raise CheckpointError("it holds a NumPy array of something other than numbers")
    return _ArrayType(np.dtype(code))


def _parameter(data: Tensor, requires_grad: bool, *hooks_and_attributes: Any) -> Parameter:
    return Parameter(data, bool(requires_grad))


class ObjectReader(Reader):
    """`storage` gives the bytes of a key. All the tensors together may take `budget` bytes."""

    def __init__(
        self, storage: Callable[[str], Any], device: Callable[[], Device], budget: int
    ) -> None:
        self._storage, self._device, self._budget = storage, device, budget
        self._tensors: dict[Any, Tensor] = {}
        self._functions: dict[str, Callable[..., Any]] = {
            "_codecs.encode": lambda text, encoding: self._sized(text).encode("latin-1"),
            "builtins.bytes": lambda: b"",
            "builtins.set": lambda items=(): set(map(plain_key, self._sized(items))),
            "collections.Counter": lambda counts: Counter(dict.copy(self._sized(counts))),
            "collections.OrderedDict": self._ordered_dict,
            "numpy._reconstruct": lambda *placeholders: np.empty(0, np.uint8),
            "numpy.dtype": _array_type,
            "numpy.ndarray": lambda: None,
            "numpy.scalar": lambda kind, data: np.frombuffer(data, kind.dtype)[0],
            "torch.Size": lambda sizes: Size(map(operator.index, self._sized(sizes))),
            "torch.device": lambda kind, index=None: (
                kind + ("" if index is None else f":{index:d}")
            ),
            "torch._utils._rebuild_parameter": _parameter,
            "torch._utils._rebuild_parameter_with_state": _parameter,
            "torch._utils._rebuild_tensor": self._tensor,
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch._utils._rebuild_tensor_v3": self._tensor_of_dtype,
        }

    def _spend(self, size: int) -> None:
        self._budget -= size
        if self._budget < 0:
            raise CheckpointError("its contents are many times larger than the file")

    def _sized(self, items: Any) -> Any:
        self._spend(len(items) * (1 if isinstance(items, str | bytes) else 64))
        return items

    def named(self, name: Name) -> Any:
        name = Name(_MODULES.get(name.module, name.module), name.name)
        if str(name) in self._functions:
            return _Allowed(self._functions[str(name)])
        if name.module == "torch" and name.name in _STORAGES:
            return _STORAGES[name.name]
        if name.module == "torch" and name.name in _dtypes.ALL_DTYPES:
            return _dtypes.as_dtype(name.name)
        raise CheckpointError(
            f"it holds a {str(name)[:200]}, and tynx runs none of a file's code: it reads dense "
            "real tensors, arrays, numbers, strings and containers. For a model, save its "
            "state_dict() in PyTorch"
        )

    def called(self, function: Any, arguments: tuple[Any, ...]) -> Any:
        if not isinstance(function, _Allowed) or not isinstance(arguments, tuple):
            raise ValueError("expected a call of a known function")
        return function.function(*self._sized(arguments))

    def given_state(self, target: Any, state: Any) -> None:
        if isinstance(target, _ArrayType):
            target.dtype = target.dtype.newbyteorder(">" if state[1] == ">" else "<")
        elif isinstance(target, np.ndarray):
            _, shape, kind, is_fortran, data = state
            if not isinstance(kind, _ArrayType):
                raise ValueError("expected an array's dtype")
            data = data.encode("latin-1") if isinstance(data, str) else data  # Python 2's bytes.
            values = np.frombuffer(self._sized(data), kind.dtype)
            values = values.reshape(shape, order="F" if is_fortran else "C")
            checked: Any = 1, values.shape, values.dtype, False, values.tobytes()
            target.__setstate__(checked)
        elif not isinstance(target, OrderedDict):  # A state dict's attributes only give versions.
            raise ValueError(f"expected no state for a {type(target).__name__}")

    def persistent(self, identity: Any) -> _Storage:
        kind, dtype, key, _, _, *view = identity
        if not (kind == "storage" and isinstance(dtype, DType) and isinstance(key, str)):
            raise ValueError("expected a reference to a storage")
        if any(part is not None for part in view):
            raise CheckpointError("it is from before PyTorch 0.4; save it again with a later one")
        return _Storage(key, dtype)

    def _ordered_dict(self, pairs: Any = ()) -> OrderedDict[Any, Any]:
        return OrderedDict((plain_key(key), value) for key, value in self._sized(pairs))

    def _tensor_of_dtype(self, storage: _Storage, *arguments: Any) -> Tensor:
        *layout, dtype = arguments[:6]
        return self._tensor(_Storage(storage.key, _dtypes.as_dtype(plain_key(dtype))), *layout)

    def _tensor(
        self,
        storage: _Storage,
        offset: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        requires_grad: bool = False,
        hooks: Any = None,
        flags: Any = None,
    ) -> Tensor:
        if flags:
            raise CheckpointError("it holds a lazily negated tensor; save a clone of that")
        # Tied weights are one tensor.
        key = storage, operator.index(offset), plain_key(shape), plain_key(strides)
        if key not in self._tensors:
            values = self._values(storage, offset, shape, strides)
            self._tensors[key] = Stored(values, storage.dtype).tensor(self._device())
        return self._tensors[key].detach().requires_grad_(bool(requires_grad))

    def _values(
        self, storage: _Storage, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> NDArray[Any]:
        if not all(0 <= operator.index(n) < 2**60 for n in (offset, *shape, *strides)):
            raise ValueError("expected sizes and strides that are not negative")
        width = storage.dtype.itemsize
        self._spend(math.prod(shape) * width)
        reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        span = reach + 1 if all(shape) else 0
        data = self._storage(storage.key)[offset * width : (offset + span) * width]
        if len(data) != span * width:
            raise ValueError(f"a tensor of shape {shape} reaches past the end of its storage")
        flat = elements(data, storage.dtype)
        steps = [stride * flat.itemsize for stride in strides]
        return np.ndarray(shape, flat.dtype, flat, 0, steps) if span else flat.reshape(shape)
