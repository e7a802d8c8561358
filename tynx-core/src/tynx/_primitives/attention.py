"""Scaled dot-product attention."""

from __future__ import annotations

from tynx._engine.primitive import Keeps, Operand, Primitive, Result
from tynx._engine.tensor import Tensor
from tynx._errors import ShapeError
from tynx._primitives.activation import softmax, softmax_backward
from tynx._primitives.checks import FLOAT, broadcasts_to, common_dtype, expect_shape
from tynx._primitives.elementwise import widened
from tynx._primitives.matmul import matmul, transposed


def _rule(q: Operand, k: Operand, v: Operand, *mask: Operand, scale: float) -> Result:
    if (
        any(len(operand.shape) != 4 for operand in (q, k, v))
        or (*q.shape[:2], q.shape[3]) != (*k.shape[:2], k.shape[3])
        or k.shape[:3] != v.shape[:3]
    ):
        raise ShapeError(
            f"expected shapes (b, h, m, d), (b, h, n, d) and (b, h, n, e), got {q.shape}, "
            f"{k.shape} and {v.shape}"
        )
    scores = (*q.shape[:3], k.shape[2])
    if mask and (len(mask[0].shape) != 4 or not broadcasts_to(mask[0].shape, scores)):
        raise ShapeError(f"expected a 4-d mask that broadcasts to {scores}, got {mask[0].shape}")
    return (*q.shape[:3], v.shape[3]), common_dtype(FLOAT, q, k, v, *mask)


def _backward_rule(g: Operand, *operands: Operand, scale: float) -> list[Result]:
    expect_shape("a gradient", g, _rule(*operands, scale=scale)[0])
    return [(operand.shape, common_dtype(FLOAT, g, operand)) for operand in operands[:3]]


def _weights(q: Tensor, k: Tensor, mask: list[Tensor], scale: float) -> Tensor:
    scores = matmul(q, transposed(k)) * scale
    return softmax(scores + mask[0] if mask else scores, axis=3)


def _attention(*operands: Tensor, scale: float) -> Tensor:
    q, k, v, *mask = map(widened, operands)
    return matmul(_weights(q, k, mask, scale), v).to(operands[0].dtype)


def _attention_backward(*operands: Tensor, scale: float) -> list[Tensor]:
    g, q, k, v, *mask = map(widened, operands)
    weights = _weights(q, k, mask, scale)
    scores = softmax_backward(matmul(g, transposed(v)), weights, axis=3) * scale
    gradients = matmul(scores, k), matmul(transposed(scores), q), matmul(transposed(weights), g)
    return [gradient.to(operands[0].dtype) for gradient in gradients]


attention = Primitive(
    "attention",
    _rule,
    lambda g, y, needs, *operands, scale: attention_backward.many(g, *operands, scale=scale),
    Keeps.INPUTS,
    decomposition=_attention,
    differentiable=3,
)
attention_backward: Primitive = Primitive(
    "attention_backward", _backward_rule, decomposition=_attention_backward, results=3
)
