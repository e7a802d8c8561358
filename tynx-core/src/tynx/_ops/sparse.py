"""PyTorch's ways to build a sparse matrix. Their results are ordinary tensors, zeros and all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tynx._engine.tensor import Tensor
from tynx._errors import ShapeError
from tynx._ops.creation import as_tensor, finished
from tynx._ops.validation import checked


def sparse_coo_tensor(
    indices: Any,
    values: Any,
    size: Sequence[int] | None = None,
    *,
    dtype: Any = None,
    device: str | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Zeros, with each of `values` added at the position in its column of `indices`."""
    values = as_tensor(values, dtype, device)
    indices = as_tensor(indices, "int64", values.device)
    if indices.ndim != 2 or indices.shape[1:] != values.shape[:1]:
        raise ShapeError(
            "sparse_coo_tensor: expected indices of shape (dims, n) and n values, got "
            f"{indices.shape} and {values.shape}"
        )
    indices = checked(indices, (indices >= 0).all(), "sparse_coo_tensor: an index is negative")
    if size is None:
        size = (*(indices.amax(1) + 1).tolist(), *values.shape[1:])
    dense = values.new_zeros(size).index_put(indices.unbind(), values, accumulate=True)
    return finished(dense, requires_grad)


def to_dense(self: Tensor) -> Tensor:
    """This tensor: tynx stores every element, of what PyTorch would keep sparse too."""
    return self
