"""Python's protocols for a tensor, and the methods that only describe it."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np

from tynx import _dtypes, autograd
from tynx._engine.state import current
from tynx._engine.tensor import Shape, Tensor, become
from tynx._engine.transfer import download
from tynx._ops import creation
from tynx._ops.arguments import as_axis


def initialise(
    self: Tensor,
    data: Any = (),
    *,
    dtype: Any = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> None:
    made = creation.tensor(data, dtype, device) if dtype else _narrowed(data, device)
    become(self, made)
    if requires_grad:
        self.requires_grad_()


def _narrowed(data: Any, device: str | None) -> Tensor:
    if isinstance(data, Tensor):
        return creation.tensor(data, None, device)
    array = np.asarray(data)
    return creation.tensor(array, _dtypes.float32 if array.dtype == np.float64 else None, device)


def represent(self: Tensor) -> str:
    if current.trace is not None:
        return f"tensor(<traced>, shape={self.shape}, dtype={self.dtype!r})"
    values = np.array2string(download(self), separator=", ", prefix="tensor(", precision=4)
    notes = [
        f"size={self.shape}" if len(self.shape) > 1 and not numel(self) else "",
        "" if self.dtype in ("float32", "int64", "bool") else f"dtype={self.dtype!r}",
        "" if self.device == "flex" else f"device={str(self.device)!r}",
        "requires_grad=True" if self.requires_grad else "",
    ]
    return f"tensor({', '.join([values, *filter(None, notes)])})"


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
def size(self: Tensor, dim: None = None) -> Shape: ...
@overload
def size(self: Tensor, dim: int) -> int: ...
def size(self: Tensor, dim: int | None = None) -> Shape | int:
    """The shape, or the size of one axis."""
    return self.shape if dim is None else self.shape[as_axis(dim, len(self.shape), "size")]


def dim(self: Tensor) -> int:
    """The number of axes."""
    return len(self.shape)


def numel(input: Tensor) -> int:
    """The number of elements."""
    return math.prod(input.shape)


def backward(
    self: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Sequence[Tensor] | Tensor | None = None,
) -> None:
    """Add this tensor's gradient to the `.grad` of every leaf that it depends on."""
    autograd.backward(self, gradient, retain_graph, create_graph, inputs)
