"""Operations on all of a model's parameters or gradients at once."""

from __future__ import annotations

from collections.abc import Iterable

from tynx._engine.state import committing, no_grad
from tynx._engine.tensor import Tensor
from tynx._ops.creation import zeros
from tynx._ops.shapes import cat, stack
from tynx._ops.validation import checked
from tynx._primitives.elementwise import widened

_Tensors = Tensor | Iterable[Tensor]


def _listed(tensors: _Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _gradients(parameters: _Tensors) -> list[Tensor]:
    return [grad for parameter in _listed(parameters) if (grad := parameter.grad) is not None]


def _overwrite(targets: list[Tensor], values: list[Tensor]) -> None:
    with committing():
        for target, value in zip(targets, values, strict=True):
            target.copy_(value)


def get_total_norm(
    tensors: _Tensors,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """The norm of all the tensors' elements together."""
    parts, order = [widened(x.detach()) for x in _listed(tensors)], float(norm_type)
    if not parts:
        return zeros(())
    if order == 2:
        total = stack([(x * x).sum().to(parts[0].device) for x in parts]).sum().sqrt()
    else:
        total = stack([x.norm(order).to(parts[0].device) for x in parts]).norm(order)
    if error_if_nonfinite:
        return checked(total, total.isfinite(), "expected a finite total norm, got NaN or infinity")
    return total


def clip_grad_norm_(
    parameters: _Tensors,
    max_norm: float | Tensor,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients down to a total norm of `max_norm`, and return the norm they had."""
    gradients = _gradients(parameters)
    with no_grad():
        total = get_total_norm(gradients, norm_type, error_if_nonfinite)
        factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
        _overwrite(gradients, [widened(grad) * factor.to(grad.device) for grad in gradients])
    return total


def clip_grad_value_(parameters: _Tensors, clip_value: float, foreach: bool | None = None) -> None:
    """Clamp each element of the gradients to within `clip_value` of zero."""
    gradients = _gradients(parameters)
    with no_grad():
        _overwrite(gradients, [grad.clamp(-clip_value, clip_value) for grad in gradients])


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """The parameters' elements, joined."""
    return cat([parameter.ravel() for parameter in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Copy a vector's elements into the parameters."""
    targets = list(parameters)
    with no_grad():
        parts = vec.split([target.numel() for target in targets])
        _overwrite(targets, [x.reshape(to.shape) for x, to in zip(parts, targets, strict=True)])
