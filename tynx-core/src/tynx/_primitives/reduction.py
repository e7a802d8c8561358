"""Reductions, scans and sorting."""

from __future__ import annotations

from collections.abc import Callable

from tynx import _dtypes
from tynx._engine.primitive import Keeps, Operand, Primitive, Result, each
from tynx._engine.tensor import Shape, Tensor
from tynx._errors import ShapeError
from tynx._primitives.checks import NUMBER, common_dtype, expect_axis, replaced
from tynx._primitives.elementwise import keep_where, mul, where, widened
from tynx._primitives.movement import concat, expand, flip, reshape, slice_axis


def _kept(shape: Shape, axes: Shape) -> Shape:
    return tuple([1 if axis in axes else size for axis, size in enumerate(shape)])


def _reduction_rule(needs_elements: bool) -> Callable[..., Result]:
    def rule(x: Operand, axes: Shape, keepdims: bool) -> Result:
        if not axes or list(axes) != sorted(set(axes)):
            raise ShapeError(f"expected distinct axes in rising order, got {axes}")
        for axis in axes:
            expect_axis(axis, x)
            if needs_elements and x.shape[axis] == 0:
                raise ShapeError(f"expected elements along axis {axis}, got shape {x.shape}")
        dropped = tuple([size for axis, size in enumerate(x.shape) if axis not in axes])
        return _kept(x.shape, axes) if keepdims else dropped, common_dtype(NUMBER, x)

    return rule


def _position_rule(x: Operand, axis: int) -> Result:
    _reduction_rule(True)(x, (axis,), False)
    return replaced(x.shape, axis), _dtypes.int64


def _scan_rule(x: Operand, axis: int) -> Result:
    expect_axis(axis, x)
    return x.shape, common_dtype(NUMBER, x)


def scan(x: Tensor, axis: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Fold an associative `combine(earlier, later)` along an axis, in log2(size) steps."""
    size, reach = x.shape[axis], 1
    while reach < size:
        earlier, later = (slice_axis(x, axis, start, size - reach) for start in (0, reach))
        x = concat(slice_axis(x, axis, 0, reach), combine(earlier, later), axis=axis)
        reach *= 2
    return x


def _cumprod(x: Tensor, axis: int) -> Tensor:
    return scan(widened(x), axis, mul).to(x.dtype)


def _restored(reduced: Tensor, x: Tensor, axes: Shape) -> Tensor:
    return reshape(reduced, shape=_kept(x.shape, axes))


def _extreme_gradient(g: Tensor, y: Tensor, x: Tensor, axes: Shape, keepdims: bool) -> Tensor:
    chosen = (x == _restored(y, x, axes)) | (x != x)
    ties = sum_(chosen.to(x.dtype), axes=axes, keepdims=True)
    return keep_where(chosen, _restored(g, x, axes) / ties)


def _prod_gradient(g: Tensor, y: Tensor, x: Tensor, axes: Shape, keepdims: bool) -> Tensor:
    # The product of the other elements, without dividing by a zero. Zeros enter as a factor that
    # is linear in them, which keeps the second derivative right too.
    is_zero = x == 0
    nonzero, zero = keep_where(~is_zero, x, 1), keep_where(is_zero, x)
    counts = is_zero.to(x.dtype)
    other_zeros = sum_(counts, axes=axes, keepdims=True) - counts
    lone_zero = keep_where(other_zeros == 1, sum_(zero, axes=axes, keepdims=True) - zero)
    others = prod(nonzero, axes=axes, keepdims=True) / nonzero
    return _restored(g, x, axes) * where(other_zeros == 0, others, others * lone_zero)


sum_ = Primitive(
    "sum",
    _reduction_rule(False),
    each(lambda g, y, x, axes, keepdims: expand(_restored(g, x, axes), shape=x.shape)),
)
prod = Primitive("prod", _reduction_rule(False), each(_prod_gradient), Keeps.INPUTS)
max_ = Primitive("max", _reduction_rule(True), each(_extreme_gradient), Keeps.INPUTS | Keeps.OUTPUT)
min_ = Primitive("min", _reduction_rule(True), each(_extreme_gradient), Keeps.INPUTS | Keeps.OUTPUT)
argmax = Primitive("argmax", _position_rule)
argmin = Primitive("argmin", _position_rule)
cumsum: Primitive = Primitive(
    "cumsum",
    _scan_rule,
    each(lambda g, y, x, axis: flip(cumsum(flip(g, axes=(axis,)), axis=axis), axes=(axis,))),
)
cumprod = Primitive("cumprod", _scan_rule, decomposition=_cumprod)
argsort = Primitive("argsort", lambda x, axis, descending: (_scan_rule(x, axis)[0], _dtypes.int64))
