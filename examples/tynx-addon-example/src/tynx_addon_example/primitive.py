"""`x + sin(alpha * x) ** 2 / (alpha + eps)`, with `alpha` broadcast to `x`."""

from tynx import Tensor
from tynx.extend import DType, DTypeError, Keeps, Operand, Primitive, ShapeError, each
from tynx.extend.sizes import Shape, broadcasts_to


def _rule(x: Operand, alpha: Operand, eps: float) -> tuple[Shape, DType]:
    if not x.dtype.is_floating_point or alpha.dtype != x.dtype:
        raise DTypeError(f"expected floats of one dtype, got {x.dtype} and {alpha.dtype}")
    if not broadcasts_to(alpha.shape, x.shape):
        raise ShapeError(f"expected alpha to broadcast to {x.shape}, got {alpha.shape}")
    return x.shape, x.dtype


def _decomposition(x: Tensor, alpha: Tensor, eps: float) -> Tensor:
    return x + (alpha * x).sin().square() / (alpha + eps)


def _x_gradient(g: Tensor, y: Tensor, x: Tensor, alpha: Tensor, eps: float) -> Tensor:
    return g * (1 + (2 * alpha * x).sin() * alpha / (alpha + eps))


def _alpha_gradient(g: Tensor, y: Tensor, x: Tensor, alpha: Tensor, eps: float) -> Tensor:
    # This has the shape of x. Autograd sums it back to that of alpha.
    return g * (x * (2 * alpha * x).sin() - (y - x)) / (alpha + eps)


_SNAKE = Primitive(
    "example.snake",
    _rule,
    each(_x_gradient, _alpha_gradient),
    Keeps.INPUTS | Keeps.OUTPUT,
    decomposition=_decomposition,
)


def snake(x: Tensor, alpha: Tensor, eps: float = 1e-9) -> Tensor:
    """The periodic activation of neural vocoders. `alpha` is its frequency, and may be trained."""
    return _SNAKE(x, alpha, eps=eps)
