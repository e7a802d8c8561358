"""Linear maps, embeddings and distances."""

from __future__ import annotations

from tynx import _dtypes
from tynx._engine.dispatch import apply
from tynx._engine.state import current, is_grad_enabled
from tynx._engine.tensor import Tensor
from tynx._errors import DTypeError, ShapeError
from tynx._ops.arguments import Axes
from tynx._ops.arithmetic import where
from tynx._ops.linalg import matmul
from tynx._ops.shapes import broadcast_tensors
from tynx._ops.sorting import searchsorted
from tynx._primitives.indexing import take
from tynx._primitives.movement import permute
from tynx._primitives.sources import positions

_TRANSPOSE = {"axes": (1, 0)}


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`."""
    if not isinstance(input, Tensor):
        raise TypeError(f"linear: expected a Tensor as the input, got {type(input).__name__}")
    if input.shape[-1:] != weight.shape[-1:]:
        raise ShapeError(
            f"linear: expected an input of {weight.shape[-1]} features for a weight of shape "
            f"{weight.shape}, got shape {input.shape}"
        )
    columns = weight if len(weight.shape) == 1 else apply(permute, (weight,), _TRANSPOSE)
    product = matmul(input, columns)
    if bias is not None and product.dtype is getattr(current.autocast, "dtype", None):
        bias = bias.to(product.dtype)
    return product if bias is None else product + bias


def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input1ᵀ weight[k] input2 + bias[k]` for each output `k`."""
    pairs = (input1.unsqueeze(-1) * input2.unsqueeze(-2)).flatten(-2)
    if (input1.shape[-1], input2.shape[-1]) != weight.shape[1:]:
        raise ShapeError(
            f"bilinear: expected inputs of {weight.shape[1:]} features, got shapes "
            f"{input1.shape} and {input2.shape}"
        )
    return linear(pairs, weight.flatten(1), bias)


def as_indices(input: Tensor, operation: str) -> Tensor:
    """An integer tensor as int64."""
    if not input.dtype.is_integer:
        raise DTypeError(f"{operation}: expected integer indices, got {input.dtype}; use .long()")
    return input.to(_dtypes.int64)


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` that `input` names. The row `padding_idx` gets no gradient."""
    if len(weight.shape) != 2:
        raise ShapeError(f"embedding: expected a 2-d weight, got shape {weight.shape}")
    rows, count = take(weight, as_indices(input, "embedding"), axis=0), weight.shape[0]
    if padding_idx is None:
        return rows
    if not -count <= padding_idx < count:
        raise IndexError(f"embedding: expected a padding_idx below {count}, got {padding_idx}")
    if not is_grad_enabled():
        return rows
    return where((input == padding_idx % count).unsqueeze(-1), rows.detach(), rows)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
) -> Tensor:
    """The "sum", "mean" or "max" of the embeddings in each row, or from each offset to the next."""
    if mode not in ("sum", "mean", "max") or (per_sample_weights is not None and mode != "sum"):
        raise ValueError(
            f"embedding_bag: expected the mode sum, or without weights mean or max; got {mode!r}"
        )
    if input.ndim != (2 if offsets is None else 1):
        raise ShapeError(
            f"embedding_bag: expected a matrix, or a vector with offsets; got shape {input.shape}"
        )
    rows = embedding(input, weight)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(*input.shape, 1)
    if offsets is None:
        return rows.sum(1) if mode == "sum" else rows.mean(1) if mode == "mean" else rows.max(1)[0]
    starts = as_indices(offsets, "embedding_bag")[: -1 if include_last_offset else None]
    bags = searchsorted(starts, positions(input.shape[0], input.device), right=True) - 1
    empty, targets = rows.new_zeros(starts.shape[0], rows.shape[1]), bags[:, None].expand_as(rows)
    return empty.scatter_reduce(0, targets, rows, mode.replace("max", "amax"), include_self=False)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """int64 rows that are 1 at each index. Without `num_classes` this reads the greatest index."""
    indices = as_indices(tensor, "one_hot")
    count = int(indices.max()) + 1 if num_classes == -1 else num_classes
    classes = positions(count, tensor.device)
    # The look-up refuses an index that is out of range.
    return (take(classes, indices, axis=0).unsqueeze(-1) == classes).long()


def normalize(input: Tensor, p: float = 2.0, dim: Axes = 1, eps: float = 1e-12) -> Tensor:
    """`input` over its norm along `dim`, or over `eps` if that is greater."""
    return input / input.norm(p, dim, keepdim=True).clamp(min=eps)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`."""
    first, second = (normalize(x, 2, dim, eps) for x in broadcast_tensors(x1, x2))
    return (first * second).sum(dim)


def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """The norm of `x1 - x2 + eps` along the last axis."""
    return (x1 - x2 + eps).norm(p, -1, keepdim)
