"""Python's protocols for a tensor, and the methods that only describe it."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard, overload

import numpy as np
from numpy.typing import NDArray

from tynx import _dtypes, autograd
from tynx._engine.state import current
from tynx._engine.tensor import Tensor, become
from tynx._engine.transfer import download
from tynx._ops import creation
from tynx._ops.arguments import as_axis


class Size(tuple[int, ...]):
    """What `size()` gives: a tuple of sizes. It equals the plain tuple that `shape` is."""

    __slots__ = ()

    def numel(self) -> int:
        """The product of the sizes."""
        return math.prod(self)


def are_sizes(arguments: Sequence[Any]) -> bool:
    """Whether a constructor got sizes, as in `Tensor(2, 3)`, and not data."""
    return all(isinstance(x, int | Size) and not isinstance(x, bool) for x in arguments)


def initialise(
    self: Tensor,
    data: Any,
    sizes: Sequence[int],
    dtype: Any,
    device: str | None,
    requires_grad: bool,
) -> None:
    if sizes or (dtype is None and not requires_grad and are_sizes([data])):
        made = creation.empty(data, *sizes, dtype=dtype, device=device)
    else:
        made = creation.tensor(data, dtype or _default_dtype(data), device)
    become(self, made)
    if requires_grad:
        self.requires_grad_()


def _default_dtype(data: Any) -> _dtypes.DType | None:
    """float32 for Python numbers, as in PyTorch, and for float64 arrays. None keeps the dtype."""
    while isinstance(data, list | tuple) and data:
        data = data[0]
    if isinstance(data, Tensor | bool):
        return None
    return None if getattr(data, "dtype", np.float64) != np.float64 else _dtypes.float32


def _digits(values: NDArray[Any]) -> str:
    finite = values[np.isfinite(values)]
    whole = values.dtype.kind != "f" or bool((finite == np.round(finite)).all())
    mode: Any = "maxprec" if whole else "fixed"
    sizes = np.abs(finite[finite != 0], dtype=np.float64)
    plain = not sizes.size or (sizes.min() >= 1e-4 and sizes.max() < 1e8)
    return np.array2string(
        values, 80, 4, plain, separator=", ", prefix="tensor(", floatmode=mode, threshold=1000
    )


def represent(self: Tensor) -> str:
    if current.trace is not None:
        return f"tensor(<traced>, shape={self.shape}, dtype={self.dtype!r})"
    notes = [
        f"size={self.shape}" if len(self.shape) > 1 and not numel(self) else "",
        "" if self.dtype in ("float32", "int64", "bool") else f"dtype={self.dtype!r}",
        "" if self.device.type == "cpu" else f"device={str(self.device)!r}",
        "requires_grad=True" if self.requires_grad and self.is_leaf else "",
        "" if self.is_leaf else f"grad_fn={self.grad_fn!r}",
    ]
    return f"tensor({', '.join([_digits(download(self)), *filter(None, notes)])})"


def restore(kind: type[Tensor], array: Any, dtype: str, device: str, requires_grad: bool) -> Tensor:
    """Unpickle a tensor. Pickles name this function, so it keeps its place and its arguments."""
    tensor = object.__new__(kind)
    become(tensor, creation.from_numpy(array, device=device).to(dtype))
    return tensor.requires_grad_(requires_grad)


def reduce(self: Tensor, protocol: Any) -> tuple[Any, ...]:
    fields = type(self), download(self), str(self.dtype), str(self.device), self.requires_grad
    return restore, fields, getattr(self, "__dict__", None) or None


def deep_copy(self: Tensor, memo: dict[int, Any]) -> Tensor:
    if not self.is_leaf:
        raise RuntimeError("deepcopy: expected a leaf tensor, got one with history; detach() it")
    twin = memo[id(self)] = object.__new__(type(self))
    become(twin, self.detach().clone())
    twin.requires_grad_(self.requires_grad)
    if self.grad is not None:
        twin.grad = self.grad.detach().clone()
    if hasattr(self, "__dict__"):
        vars(twin).update(copy.deepcopy(vars(self), memo))
    return twin


def length(self: Tensor) -> int:
    if not self.shape:
        raise TypeError("len: expected a tensor of 1 dim or more, got a 0-d one")
    return self.shape[0]


def iterate(self: Tensor) -> Iterator[Tensor]:
    return (self[index] for index in range(length(self)))


def reverse(self: Tensor) -> Tensor:
    return self.flip(0)


def contains(self: Tensor, element: Any) -> bool:
    return bool((self == element).any())


def shallow_copy(self: Tensor) -> Tensor:
    twin = object.__new__(type(self))
    become(twin, self.detach())
    if hasattr(self, "__dict__"):
        vars(twin).update(vars(self))
    return twin.requires_grad_(self.requires_grad)


def truth(self: Tensor) -> bool:
    return bool(self.item())


def as_int(self: Tensor) -> int:
    return int(self.item())


def as_float(self: Tensor) -> float:
    return float(self.item())


def as_index(self: Tensor) -> int:
    if self.dtype.is_floating_point or numel(self) != 1:
        raise TypeError(f"expected one integer as an index, got {self.dtype} {self.shape}")
    return int(self.item())


def formatted(self: Tensor, spec: str) -> str:
    return format(repr(self) if self.shape else self.item(), spec)


@overload
def size(self: Tensor, dim: None = None) -> Size: ...
@overload
def size(self: Tensor, dim: int) -> int: ...
def size(self: Tensor, dim: int | None = None) -> Size | int:
    """The shape, or the size of one axis."""
    if dim is None:
        return Size(self.shape)
    if not self.shape:
        raise IndexError(f"size: expected no dim for a 0-d tensor, got {dim}")
    return self.shape[as_axis(dim, len(self.shape), "size")]


def dim(self: Tensor) -> int:
    """The number of axes."""
    return len(self.shape)


def numel(input: Tensor) -> int:
    """The number of elements."""
    return math.prod(input.shape)


def is_tensor(obj: object) -> TypeGuard[Tensor]:
    """Whether this is a Tensor."""
    return isinstance(obj, Tensor)


def is_floating_point(input: Tensor) -> bool:
    """Whether the dtype is a floating-point one."""
    return input.dtype.is_floating_point


def element_size(self: Tensor) -> int:
    """The bytes that one element takes."""
    return self.dtype.itemsize


def backward(
    self: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Sequence[Tensor] | Tensor | None = None,
) -> None:
    """Add this tensor's gradient to the `.grad` of every leaf that it depends on."""
    autograd.backward(self, gradient, retain_graph, create_graph, inputs)
