"""Losses. Each takes a `reduction` of "mean", "sum" or "none"."""

from __future__ import annotations

import math
import warnings

from tynx import _dtypes
from tynx._engine.tensor import Tensor
from tynx._errors import DTypeError, ShapeError
from tynx._ops.arithmetic import where
from tynx._ops.validation import checked
from tynx._primitives import activation
from tynx._primitives.elementwise import keep_where, widened
from tynx._primitives.indexing import gather, take
from tynx._primitives.movement import reshape
from tynx._primitives.sources import positions
from tynx.nn._functional.activation import logsigmoid
from tynx.nn._functional.linear import pairwise_distance


def reduced(losses: Tensor, reduction: str) -> Tensor:
    """The mean or the sum of the losses, or the losses themselves."""
    if reduction == "mean":
        return losses.mean()
    if reduction == "sum":
        return losses.sum()
    if reduction != "none":
        raise ValueError(f'expected a reduction of "mean", "sum" or "none", got {reduction!r}')
    return losses


def _expect_one_shape(name: str, input: Tensor, target: Tensor) -> None:
    if input.shape != target.shape:
        raise ShapeError(
            f"{name}: expected a target of the input's shape {input.shape}, got {target.shape}"
        )


def _difference(name: str, input: Tensor, target: Tensor) -> Tensor:
    if input.shape != target.shape:
        warnings.warn(
            f"{name}: the target's shape {target.shape} is not the input's {input.shape}, so they "
            "are broadcast, which is rarely meant",
            stacklevel=3,
        )
    return input - target


def _class_axis(name: str, input: Tensor, weight: Tensor | None) -> int:
    if not input.shape:
        raise ShapeError(f"{name}: expected an input of shape (classes,) or (batch, classes, …)")
    axis = min(len(input.shape) - 1, 1)
    if weight is not None and weight.shape != (input.shape[axis],):
        raise ShapeError(
            f"{name}: expected a weight for each of {input.shape[axis]} classes, got shape "
            f"{weight.shape}"
        )
    return axis


def _by_class(values: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return values
    return values * reshape(weight, shape=(*weight.shape, *(1 for _ in values.shape[2:])))


def _index_loss(
    name: str,
    log_probabilities: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float = 0.0,
) -> Tensor:
    shape, axis = log_probabilities.shape, _class_axis(name, log_probabilities, weight)
    if not target.dtype.is_integer:
        raise DTypeError(f"{name}: expected integer class indices, got {target.dtype}; use .long()")
    if target.shape != shape[:axis] + shape[axis + 1 :]:
        raise ShapeError(
            f"{name}: expected a target of shape {shape[:axis] + shape[axis + 1 :]} for an input "
            f"of shape {shape}, got {target.shape}"
        )
    target = target.to(_dtypes.int64)
    counted = target != ignore_index
    classes = keep_where(counted, target)
    column = reshape(classes, shape=(*shape[:axis], 1, *shape[axis + 1 :]))
    picked = widened(reshape(gather(log_probabilities, column, axis=axis), shape=target.shape))
    if weight is None:
        shares = counted.to(picked.dtype)
    else:
        shares = keep_where(counted, take(weight.to(picked.dtype), classes, axis=0))
        picked = picked * shares
    if smoothing:
        spread = _by_class(widened(log_probabilities), weight).sum(axis) / shape[axis]
        picked = picked * (1 - smoothing) + spread * smoothing
    losses = keep_where(counted, -picked)
    total = losses.sum() / shares.sum() if reduction == "mean" else reduced(losses, reduction)
    return total.to(log_probabilities.dtype)


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-probability of each target class. The mean is over the targets' weights."""
    return _index_loss("nll_loss", input, target, weight, ignore_index, reduction)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of logits against class indices, or against class probabilities."""
    name = "cross_entropy"
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"{name}: expected a label_smoothing in [0, 1], got {label_smoothing}")
    axis = _class_axis(name, input, weight)
    logs = activation.log_softmax(input, axis=axis)
    if not target.dtype.is_floating_point or len(target.shape) != len(input.shape):
        return _index_loss(name, logs, target, weight, ignore_index, reduction, label_smoothing)
    _expect_one_shape(name, input, target)
    if ignore_index >= 0:
        raise ValueError(f"{name}: ignore_index needs class indices, but got probabilities")
    if label_smoothing:
        target = target * (1 - label_smoothing) + label_smoothing / input.shape[axis]
    return reduced(-_by_class(logs * target, weight).sum(axis), reduction)


def _weighted(losses: Tensor, weight: Tensor | None, reduction: str) -> Tensor:
    return reduced(losses if weight is None else losses * weight.expand(losses.shape), reduction)


def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """The cross-entropy of probabilities. Logarithms stop at -100."""
    _expect_one_shape("binary_cross_entropy", input, target)
    p, fixed = widened(input), widened(input.detach())
    message = "binary_cross_entropy: expected probabilities in [0, 1]; for logits use _with_logits"
    fixed = checked(fixed, ((fixed >= 0) & (fixed <= 1)).all(), message)
    # PyTorch's gradient divides by max(p (1 - p), 1e-12), so a saturated output still learns.
    saturated = fixed * (1 - fixed) < 1e-12
    safe = keep_where(~saturated, p, 0.5)
    log_yes = where(saturated, fixed.log().clamp(min=-100), safe.log())
    log_no = where(saturated, (-fixed).log1p().clamp(min=-100), (-safe).log1p())
    push = keep_where(saturated, p - fixed) * ((fixed - target.detach()) * 1e12)
    losses = push - target * log_yes - (1 - target) * log_no
    return _weighted(losses, weight, reduction).to(input.dtype)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy(sigmoid(input), …)`, accurate in both tails."""
    _expect_one_shape("binary_cross_entropy_with_logits", input, target)
    if pos_weight is None:
        negative = input < 0
        excess = where(negative, input, -input).exp().log1p()
        losses = excess + input * where(negative, -target, 1 - target)
    else:
        losses = (target - 1) * logsigmoid(-input) - target * pos_weight * logsigmoid(input)
    return _weighted(losses, weight, reduction)


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The squared error."""
    error = _difference("mse_loss", input, target)
    return reduced(error * error, reduction)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The absolute error."""
    return reduced(_difference("l1_loss", input, target).abs(), reduction)


def _huber(error: Tensor, delta: float) -> Tensor:
    size = error.abs()
    return where(size < delta, error * error * 0.5, (size - 0.5 * delta) * delta)


def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0
) -> Tensor:
    """Half the squared error within `delta`, and linear beyond."""
    if delta <= 0:
        raise ValueError(f"huber_loss: expected a positive delta, got {delta}")
    return reduced(_huber(_difference("huber_loss", input, target), delta), reduction)


def smooth_l1_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """`huber_loss` divided by `beta`. With a `beta` of 0, the absolute error."""
    if beta < 0:
        raise ValueError(f"smooth_l1_loss: expected a beta of 0 or more, got {beta}")
    error = _difference("smooth_l1_loss", input, target)
    return reduced(_huber(error, beta) / beta if beta else error.abs(), reduction)


def kl_div(
    input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """`target * (log(target) - input)`. "batchmean" divides the sum by the batch size."""
    losses = (
        target.exp() * (target - input) if log_target else target.xlogy(target) - target * input
    )
    if reduction == "batchmean":
        return losses.sum() / (input.shape[0] if input.shape else 1)
    return reduced(losses, reduction)


def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    *,
    eps: float = 1e-8,
    reduction: str = "mean",
) -> Tensor:
    """Minus the Poisson log-likelihood. `full` adds Stirling's term for the factorial."""
    losses = input.exp() - target * input if log_input else input - target * (input + eps).log()
    if full:
        count = keep_where(target > 1, target, 1)
        stirling = count * count.log() - count + (count * (2 * math.pi)).log() * 0.5
        losses = losses + keep_where(target > 1, stirling)
    return reduced(losses, reduction)


def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """Minus the normal log-likelihood. The variance is at least `eps`."""
    variance = var if isinstance(var, Tensor) else input.new_full((), var)
    if variance.shape != input.shape and variance.shape == input.shape[:-1]:
        variance = variance.unsqueeze(-1)
    message = "gaussian_nll_loss: expected a variance of 0 or more"
    floor = checked(variance.detach().clamp(min=eps), ~(variance < 0).any(), message)
    variance = floor + (variance - variance.detach())
    losses = (variance.log() + (input - target) ** 2 / variance) * 0.5
    return reduced(losses + 0.5 * math.log(2 * math.pi) if full else losses, reduction)


def soft_margin_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """`log(1 + exp(-target * input))`."""
    return reduced(-logsigmoid(input * target), reduction)


def multilabel_soft_margin_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """`binary_cross_entropy_with_logits`, averaged over the classes on the last axis."""
    losses = binary_cross_entropy_with_logits(input, target, weight, reduction="none")
    return reduced(losses.mean(-1), reduction)


def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """The hinge loss of each other class against the target class, averaged over the classes."""
    column = target.reshape(*input.shape[:-1], 1)
    others = positions(input.shape[-1], input.device) != column
    losses = keep_where(others, (input - input.gather(-1, column) + margin).relu() ** p).mean(-1)
    return _weighted(losses, None if weight is None else weight[column.squeeze(-1)], reduction)


def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0, *, reduction: str = "mean"
) -> Tensor:
    """`max(0, margin - target * (input1 - input2))`."""
    return reduced((margin - target * (input1 - input2)).clamp(min=0), reduction)


def hinge_embedding_loss(
    input: Tensor, target: Tensor, margin: float = 1.0, *, reduction: str = "mean"
) -> Tensor:
    """`input` where the target is 1, and `max(0, margin - input)` where it is -1."""
    apart = keep_where(target != 1, (margin - input).clamp(min=0))
    return reduced(apart + keep_where(target != -1, input), reduction)


def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0, *, reduction: str = "mean"
) -> Tensor:
    """`1 - cosine` where the target is 1, and `max(0, cosine - margin)` where it is -1."""
    first, second = ((x * x).sum(-1) + 1e-12 for x in (input1, input2))
    cosine = (input1 * input2).sum(-1) / (first * second).sqrt()
    apart = keep_where(target == -1, (cosine - margin).clamp(min=0))
    return reduced(apart + keep_where(target == 1, 1 - cosine), reduction)


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Tensor:
    """`max(0, margin + d(anchor, positive) - d(anchor, negative))`."""
    near, far = (pairwise_distance(anchor, other, p, eps) for other in (positive, negative))
    if swap:
        far = far.minimum(pairwise_distance(positive, negative, p, eps))
    return reduced((near - far + margin).clamp(min=0), reduction)
