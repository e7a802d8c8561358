"""Tensor's methods. Most are the functions of `tynx._ops`, bound under the same name."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from tynx import _dtypes
from tynx._engine.tensor import Tensor
from tynx._ops import (
    arithmetic,
    conversion,
    history,
    inplace,
    linalg,
    pointwise,
    protocols,
    reductions,
    shapes,
    strides,
    subscripts,
)
from tynx._ops.arithmetic import equality, reflected
from tynx._ops.conversion import caster
from tynx._ops.inplace import in_place

if TYPE_CHECKING:
    import builtins


class TensorMethods:
    """Type checkers see this as Tensor's base class. At run time its members are copied over."""

    __init__ = protocols.initialise
    __repr__ = protocols.represent
    __reduce_ex__ = protocols.reduce
    __deepcopy__ = protocols.deep_copy
    __len__ = protocols.length
    __iter__ = protocols.iterate
    __bool__ = protocols.truth
    __int__ = protocols.as_int
    __float__ = protocols.as_float
    __index__ = protocols.as_index
    __format__ = protocols.formatted
    __array__ = conversion.array
    __array_priority__ = 1000
    __hash__ = object.__hash__
    __getitem__ = subscripts.getitem
    __setitem__ = subscripts.setitem

    size = protocols.size
    dim = protocols.dim
    numel = protocols.numel

    @property
    def ndim(self) -> builtins.int:
        """The number of axes."""
        return len(cast(Tensor, self).shape)

    # Autograd

    backward = protocols.backward
    detach = history.detach
    register_hook = history.register_hook
    requires_grad_ = history.requires_grad_
    retain_grad = history.retain_grad

    @property
    def requires_grad(self) -> builtins.bool:
        """Whether operations on this tensor are recorded for `backward`."""
        return history.requires_grad(cast(Tensor, self))

    @requires_grad.setter
    def requires_grad(self, value: builtins.bool) -> None:
        history.requires_grad_(cast(Tensor, self), value)

    @property
    def grad(self) -> Tensor | None:
        """The gradient that `backward` has accumulated."""
        return history.grad(cast(Tensor, self))

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        history.set_grad(cast(Tensor, self), value)

    @property
    def data(self) -> Tensor:
        """An alias through which no gradient flows. Assigning to it replaces the values."""
        return history.detach(cast(Tensor, self))

    @data.setter
    def data(self, value: Tensor) -> None:
        history.set_data(cast(Tensor, self), value)

    grad_fn = property(history.grad_fn)
    is_leaf = property(history.is_leaf)

    # Conversion

    clone = conversion.clone
    item = conversion.item
    numpy = conversion.numpy
    to = conversion.to
    tolist = conversion.tolist
    bfloat16 = caster(_dtypes.bfloat16)
    bool = caster(_dtypes.bool_)
    double = caster(_dtypes.float64)
    float = caster(_dtypes.float32)
    half = caster(_dtypes.float16)
    int = caster(_dtypes.int32)
    long = caster(_dtypes.int64)

    # Arithmetic

    add = __add__ = arithmetic.add
    sub = __sub__ = arithmetic.sub
    mul = __mul__ = arithmetic.mul
    div = __truediv__ = arithmetic.div
    floor_divide = __floordiv__ = arithmetic.floor_divide
    remainder = __mod__ = arithmetic.remainder
    pow = __pow__ = arithmetic.pow
    matmul = __matmul__ = linalg.matmul
    neg = __neg__ = arithmetic.neg
    abs = __abs__ = arithmetic.abs
    bitwise_not = __invert__ = arithmetic.bitwise_not
    bitwise_and = __and__ = arithmetic.bitwise_and
    bitwise_or = __or__ = arithmetic.bitwise_or
    bitwise_xor = __xor__ = arithmetic.bitwise_xor
    bitwise_left_shift = __lshift__ = arithmetic.bitwise_left_shift
    bitwise_right_shift = __rshift__ = arithmetic.bitwise_right_shift
    lt = __lt__ = arithmetic.lt
    le = __le__ = arithmetic.le
    gt = __gt__ = arithmetic.gt
    ge = __ge__ = arithmetic.ge
    eq = arithmetic.eq
    ne = arithmetic.ne
    __eq__ = equality(arithmetic.eq)  # type: ignore[assignment]
    __ne__ = equality(arithmetic.ne)  # type: ignore[assignment]
    fmod = arithmetic.fmod
    maximum = arithmetic.maximum
    minimum = arithmetic.minimum

    __radd__ = reflected(arithmetic.add)
    __rsub__ = reflected(arithmetic.sub)
    __rmul__ = reflected(arithmetic.mul)
    __rtruediv__ = reflected(arithmetic.div)
    __rfloordiv__ = reflected(arithmetic.floor_divide)
    __rmod__ = reflected(arithmetic.remainder)
    __rpow__ = reflected(arithmetic.pow)
    __rand__ = reflected(arithmetic.bitwise_and)
    __ror__ = reflected(arithmetic.bitwise_or)
    __rxor__ = reflected(arithmetic.bitwise_xor)

    add_ = __iadd__ = in_place(arithmetic.add)
    sub_ = __isub__ = in_place(arithmetic.sub)
    mul_ = __imul__ = in_place(arithmetic.mul)
    div_ = __itruediv__ = in_place(arithmetic.div)
    pow_ = __ipow__ = in_place(arithmetic.pow)
    floor_divide_ = __ifloordiv__ = in_place(arithmetic.floor_divide)
    remainder_ = __imod__ = in_place(arithmetic.remainder)
    bitwise_and_ = __iand__ = in_place(arithmetic.bitwise_and)
    bitwise_or_ = __ior__ = in_place(arithmetic.bitwise_or)
    bitwise_xor_ = __ixor__ = in_place(arithmetic.bitwise_xor)
    copy_ = inplace.copy_
    fill_ = inplace.fill_
    zero_ = inplace.zero_

    cos = pointwise.cos
    erf = pointwise.erf
    exp = pointwise.exp
    log = pointwise.log
    log1p = pointwise.log1p
    relu = pointwise.relu
    sigmoid = pointwise.sigmoid
    sin = pointwise.sin
    sqrt = pointwise.sqrt
    tanh = pointwise.tanh

    # Shapes

    contiguous = shapes.contiguous
    expand = shapes.expand
    flatten = shapes.flatten
    flip = shapes.flip
    is_contiguous = strides.is_contiguous
    narrow = shapes.narrow
    permute = shapes.permute
    reshape = shapes.reshape
    squeeze = shapes.squeeze
    t = shapes.t
    transpose = shapes.transpose
    unsqueeze = shapes.unsqueeze
    view = shapes.view

    @property
    def T(self) -> Tensor:
        """A view with the axes reversed."""
        return shapes.permute(cast(Tensor, self), range(self.ndim)[::-1])

    # Reductions

    mean = reductions.mean
    sum = reductions.sum
    sum_to_size = reductions.sum_to_size


for _name, _member in vars(TensorMethods).items():
    if _name not in ("__dict__", "__doc__", "__module__", "__weakref__"):
        setattr(Tensor, _name, _member)
