"""Changing a tensor's dtype or device, and reading its values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from tynx import _dtypes
from tynx._devices import Device, as_device
from tynx._dtypes import DType, as_dtype
from tynx._engine.aliasing import copy_of
from tynx._engine.dispatch import settled
from tynx._engine.state import current
from tynx._engine.tape import TapeNode
from tynx._engine.tensor import Tensor
from tynx._engine.transfer import download, upload
from tynx._errors import ShapeError
from tynx._ops.promotion import as_type
from tynx._primitives.movement import reshape


class _MoveNode(TapeNode):
    __slots__ = ("source",)

    name = "to"

    def __init__(self, parent: TapeNode, source: Device) -> None:
        super().__init__((parent,), [])
        self.source = source

    def backward(self, gradient: Tensor, needs: Sequence[bool]) -> Sequence[Tensor]:
        return (_moved(gradient, self.source),)


def _moved(x: Tensor, device: Device) -> Tensor:
    if x.device is device:
        return x
    result = as_type(upload(download(x, "a move to another backend"), device), x.dtype)
    parent = settled(x)._node
    if parent is not None and current.grad_enabled:
        result._node = _MoveNode(parent, x.device)
    return result


def destination(
    arguments: Sequence[Any], device: str | None, dtype: Any
) -> tuple[Device | None, DType | None]:
    """Read the arguments of a `to` method: devices, dtypes and tensors, in any order."""
    for argument in arguments:
        if isinstance(argument, Tensor):
            device, dtype = argument.device, argument.dtype
        elif isinstance(argument, str) and argument not in _dtypes.ALL_DTYPES:
            device = argument
        elif argument is not None and not isinstance(argument, bool):  # A bool is non_blocking.
            dtype = argument
    return None if device is None else as_device(device), None if dtype is None else as_dtype(dtype)


def to(
    self: Tensor,
    *arguments: Any,
    device: str | None = None,
    dtype: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
) -> Tensor:
    """This tensor on a device, in a dtype, or like another tensor. Gradients flow back."""
    is_plain = len(arguments) == 1 and not (device or dtype or copy)
    if is_plain and (arguments[0] is self.dtype or arguments[0] is self.device):
        return self
    place, kind = destination(arguments, device, dtype)
    place, kind = place or self.device, kind or self.dtype
    # Cast on the side that can: a backend may lack one of the two dtypes.
    if self.dtype in place._dtypes:
        result = as_type(_moved(self, place), kind)
    else:
        result = _moved(as_type(self, kind), place)
    return clone(result) if copy and result is self else result


def cast(self: Tensor, dtype: Any) -> Tensor:
    """This tensor in a dtype."""
    return as_type(self, as_dtype(dtype))


def caster(dtype: DType) -> Callable[[Tensor], Tensor]:
    """The method that casts to one dtype, such as `float`."""

    def cast(self: Tensor) -> Tensor:
        return as_type(self, dtype)

    cast.__doc__ = f"This tensor as {dtype}."
    return cast


def clone(input: Tensor) -> Tensor:
    """A tensor with the same value that shares no storage. Gradients flow back."""
    result = copy_of(input)
    return result if result._node is None else reshape(input, shape=input.shape)


def numpy(self: Tensor, *, force: bool = False) -> NDArray[Any]:
    """The values. The array is read-only while it shares memory, and later writes don't show."""
    array = download(self)
    if self.dtype is _dtypes.bfloat16:
        try:
            import ml_dtypes
        except ImportError:
            raise TypeError("numpy(): bfloat16 needs ml_dtypes; or call .float() first") from None
        return array.astype(ml_dtypes.bfloat16)
    return array


def array(self: Tensor, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
    """NumPy's `__array__`."""
    return np.array(numpy(self), dtype) if copy else np.asarray(numpy(self), dtype)


def item(self: Tensor) -> Any:
    """The one element, as a Python number."""
    if self.shape and any(size != 1 for size in self.shape):
        raise ShapeError(f"item: expected a tensor of one element, got shape {self.shape}")
    return download(self, "reading a tensor's value, as item() and `if tensor` do").item()


def tolist(self: Tensor) -> Any:
    """The values as nested lists."""
    return download(self, "tolist()").tolist()


def cpu(self: Tensor) -> Tensor:
    """This tensor on the CPU backend."""
    return _moved(self, as_device("cpu"))


def pin_memory(self: Tensor) -> Tensor:
    """This tensor. No backend has a use for pinned memory."""
    return self


def refuse_cuda(self: object, *args: Any, **kwargs: Any) -> NoReturn:
    """Raise: there is no CUDA backend."""
    raise RuntimeError('cuda(): tynx has no CUDA backend; for a GPU use .to("wgpu")')


def type_as(self: Tensor, other: Tensor) -> Tensor:
    """This tensor in `other`'s dtype and on its device."""
    return to(self, other)
