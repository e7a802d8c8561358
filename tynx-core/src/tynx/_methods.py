"""Tensor's methods. Most are the functions of `tynx._ops`, bound under the same name."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from tynx import _dtypes
from tynx._engine.tensor import Tensor
from tynx._ops import (
    arithmetic,
    conversion,
    creation,
    diagonals,
    dlpack,
    extremes,
    history,
    indexing,
    inplace,
    legacy,
    linalg,
    logic,
    pieces,
    pointwise,
    protocols,
    reductions,
    reshaping,
    sampling,
    scans,
    shapes,
    sorting,
    sparse,
    special,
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

    def __init__(
        self,
        data: Any = (),
        *sizes: builtins.int,
        dtype: Any = None,
        device: str | None = None,
        requires_grad: builtins.bool = False,
    ) -> None:
        protocols.initialise(cast(Tensor, self), data, sizes, dtype, device, requires_grad)

    __repr__ = protocols.represent
    __reduce_ex__ = protocols.reduce
    __deepcopy__ = protocols.deep_copy
    __copy__ = protocols.shallow_copy
    __contains__ = protocols.contains
    __reversed__ = protocols.reverse
    __dlpack__ = dlpack.dlpack
    __dlpack_device__ = dlpack.dlpack_device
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
    dim = ndimension = protocols.dim
    numel = nelement = protocols.numel
    element_size = protocols.element_size
    is_floating_point = protocols.is_floating_point
    is_cuda = is_mps = is_sparse = is_xpu = False

    @property
    def is_cpu(self) -> builtins.bool:
        """Whether this is on the CPU backend."""
        return cast(Tensor, self).device.type == "cpu"

    @property
    def ndim(self) -> builtins.int:
        """The number of axes."""
        return len(cast(Tensor, self).shape)

    # Autograd

    backward = protocols.backward
    detach = history.detach
    detach_ = history.detach_
    register_hook = history.register_hook
    requires_grad_ = history.requires_grad_
    retain_grad = history.retain_grad
    zero_grad = history.zero_grad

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
    cast = conversion.cast
    to_dense = to_sparse = sparse.to_dense
    pin_memory = conversion.pin_memory
    cpu = conversion.cpu
    cuda = conversion.refuse_cuda
    type = legacy.typed
    type_as = conversion.type_as
    item = conversion.item
    numpy = conversion.numpy
    to = conversion.to
    tolist = conversion.tolist
    bfloat16 = caster(_dtypes.bfloat16)
    bool = caster(_dtypes.bool_)
    byte = caster(_dtypes.uint8)
    char = caster(_dtypes.int8)
    short = caster(_dtypes.int16)
    double = caster(_dtypes.float64)
    float = caster(_dtypes.float32)
    half = caster(_dtypes.float16)
    int = caster(_dtypes.int32)
    long = caster(_dtypes.int64)

    # Arithmetic

    add = arithmetic.add
    __add__ = arithmetic.plus
    sub = subtract = arithmetic.sub
    __sub__ = arithmetic.minus
    mul = multiply = arithmetic.mul
    __mul__ = arithmetic.mul
    div = divide = true_divide = arithmetic.div
    __truediv__ = arithmetic.over
    floor_divide = __floordiv__ = arithmetic.floor_divide
    remainder = __mod__ = arithmetic.remainder
    pow = __pow__ = arithmetic.pow
    matmul = __matmul__ = linalg.matmul
    __pos__ = conversion.clone
    neg = negative = __neg__ = arithmetic.neg
    abs = absolute = __abs__ = arithmetic.abs
    bitwise_not = __invert__ = arithmetic.bitwise_not
    bitwise_and = __and__ = arithmetic.bitwise_and
    bitwise_or = __or__ = arithmetic.bitwise_or
    bitwise_xor = __xor__ = arithmetic.bitwise_xor
    bitwise_left_shift = __lshift__ = arithmetic.bitwise_left_shift
    bitwise_right_shift = __rshift__ = arithmetic.bitwise_right_shift
    lt = less = __lt__ = arithmetic.lt
    le = less_equal = __le__ = arithmetic.le
    gt = greater = __gt__ = arithmetic.gt
    ge = greater_equal = __ge__ = arithmetic.ge
    eq = arithmetic.eq
    ne = not_equal = arithmetic.ne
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
    __rlshift__ = reflected(arithmetic.bitwise_left_shift)
    __rrshift__ = reflected(arithmetic.bitwise_right_shift)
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
    bitwise_left_shift_ = __ilshift__ = in_place(arithmetic.bitwise_left_shift)
    bitwise_right_shift_ = __irshift__ = in_place(arithmetic.bitwise_right_shift)
    copy_ = inplace.copy_
    fill_ = inplace.fill_
    zero_ = inplace.zero_
    abs_ = in_place(arithmetic.abs)
    bitwise_not_ = in_place(arithmetic.bitwise_not)
    eq_ = in_place(arithmetic.eq)
    fmod_ = in_place(arithmetic.fmod)
    ge_ = in_place(arithmetic.ge)
    gt_ = in_place(arithmetic.gt)
    le_ = in_place(arithmetic.le)
    lt_ = in_place(arithmetic.lt)
    ne_ = in_place(arithmetic.ne)
    neg_ = in_place(arithmetic.neg)

    # Functions of each element

    acos = arccos = pointwise.acos
    acos_ = in_place(pointwise.acos)
    acosh = arccosh = pointwise.acosh
    acosh_ = in_place(pointwise.acosh)
    addcdiv = pointwise.addcdiv
    addcdiv_ = in_place(pointwise.addcdiv)
    addcmul = pointwise.addcmul
    addcmul_ = in_place(pointwise.addcmul)
    asin = arcsin = pointwise.asin
    asin_ = in_place(pointwise.asin)
    asinh = arcsinh = pointwise.asinh
    asinh_ = in_place(pointwise.asinh)
    atan = arctan = pointwise.atan
    atan_ = in_place(pointwise.atan)
    atan2 = arctan2 = pointwise.atan2
    atan2_ = in_place(pointwise.atan2)
    atanh = arctanh = pointwise.atanh
    atanh_ = in_place(pointwise.atanh)
    ceil = pointwise.ceil
    ceil_ = in_place(pointwise.ceil)
    clamp = clip = pointwise.clamp
    clamp_ = clip_ = in_place(pointwise.clamp)
    clamp_max = pointwise.clamp_max
    clamp_max_ = in_place(pointwise.clamp_max)
    clamp_min = pointwise.clamp_min
    clamp_min_ = in_place(pointwise.clamp_min)
    copysign = pointwise.copysign
    copysign_ = in_place(pointwise.copysign)
    cos = pointwise.cos
    cos_ = in_place(pointwise.cos)
    cosh = pointwise.cosh
    cosh_ = in_place(pointwise.cosh)
    deg2rad = pointwise.deg2rad
    erf = pointwise.erf
    erf_ = in_place(pointwise.erf)
    exp = pointwise.exp
    exp_ = in_place(pointwise.exp)
    exp2 = pointwise.exp2
    exp2_ = in_place(pointwise.exp2)
    expm1 = pointwise.expm1
    expm1_ = in_place(pointwise.expm1)
    floor = pointwise.floor
    floor_ = in_place(pointwise.floor)
    fmax = pointwise.fmax
    fmin = pointwise.fmin
    frac = pointwise.frac
    frac_ = in_place(pointwise.frac)
    gelu = pointwise.gelu
    hypot = pointwise.hypot
    lerp = pointwise.lerp
    lerp_ = in_place(pointwise.lerp)
    log = pointwise.log
    log_ = in_place(pointwise.log)
    log10 = pointwise.log10
    log10_ = in_place(pointwise.log10)
    log1p = pointwise.log1p
    log1p_ = in_place(pointwise.log1p)
    log2 = pointwise.log2
    log2_ = in_place(pointwise.log2)
    logaddexp = pointwise.logaddexp
    logit = pointwise.logit
    logit_ = in_place(pointwise.logit)
    rad2deg = pointwise.rad2deg
    reciprocal = pointwise.reciprocal
    reciprocal_ = in_place(pointwise.reciprocal)
    relu = pointwise.relu
    relu_ = in_place(pointwise.relu)
    round = pointwise.round
    round_ = in_place(pointwise.round)
    rsqrt = pointwise.rsqrt
    rsqrt_ = in_place(pointwise.rsqrt)
    sigmoid = pointwise.sigmoid
    sigmoid_ = in_place(pointwise.sigmoid)
    sign = pointwise.sign
    sign_ = in_place(pointwise.sign)
    signbit = pointwise.signbit
    sin = pointwise.sin
    sin_ = in_place(pointwise.sin)
    sinh = pointwise.sinh
    sinh_ = in_place(pointwise.sinh)
    sqrt = pointwise.sqrt
    sqrt_ = in_place(pointwise.sqrt)
    square = pointwise.square
    square_ = in_place(pointwise.square)
    tan = pointwise.tan
    tan_ = in_place(pointwise.tan)
    tanh = pointwise.tanh
    tanh_ = in_place(pointwise.tanh)
    trunc = pointwise.trunc
    trunc_ = in_place(pointwise.trunc)
    xlogy = pointwise.xlogy
    digamma = special.digamma
    erfc = special.erfc
    erfc_ = in_place(special.erfc)
    erfinv = special.erfinv
    erfinv_ = in_place(special.erfinv)
    lgamma = special.lgamma
    allclose = logic.allclose
    equal = logic.equal
    isclose = logic.isclose
    isfinite = logic.isfinite
    isinf = logic.isinf
    isnan = logic.isnan
    isneginf = logic.isneginf
    isposinf = logic.isposinf
    logical_and = logic.logical_and
    logical_and_ = in_place(logic.logical_and)
    logical_not = logic.logical_not
    logical_not_ = in_place(logic.logical_not)
    logical_or = logic.logical_or
    logical_or_ = in_place(logic.logical_or)
    logical_xor = logic.logical_xor
    logical_xor_ = in_place(logic.logical_xor)
    nan_to_num = logic.nan_to_num
    nan_to_num_ = in_place(logic.nan_to_num)

    # Reductions, scans and sorting

    all = reductions.all
    any = reductions.any
    count_nonzero = reductions.count_nonzero
    dist = reductions.dist
    log_softmax = reductions.log_softmax
    logsumexp = reductions.logsumexp
    mean = reductions.mean
    nanmean = reductions.nanmean
    nansum = reductions.nansum
    norm = reductions.norm
    prod = reductions.prod
    softmax = reductions.softmax
    std = reductions.std
    sum = reductions.sum
    sum_to_size = reductions.sum_to_size
    var = reductions.var
    amax = extremes.amax
    amin = extremes.amin
    aminmax = extremes.aminmax
    argmax = extremes.argmax
    argmin = extremes.argmin
    max = extremes.max
    min = extremes.min
    cummax = scans.cummax
    cummin = scans.cummin
    cumprod = scans.cumprod
    cumprod_ = in_place(scans.cumprod)
    cumsum = scans.cumsum
    cumsum_ = in_place(scans.cumsum)
    logcumsumexp = scans.logcumsumexp
    argsort = sorting.argsort
    bincount = sorting.bincount
    kthvalue = sorting.kthvalue
    median = sorting.median
    mode = sorting.mode
    quantile = sorting.quantile
    sort = sorting.sort
    topk = sorting.topk
    unique = sorting.unique

    # Shapes

    broadcast_to = shapes.broadcast_to
    contiguous = shapes.contiguous
    expand = shapes.expand
    expand_as = shapes.expand_as
    flatten = shapes.flatten
    flip = shapes.flip
    movedim = moveaxis = shapes.movedim
    narrow = shapes.narrow
    permute = shapes.permute
    ravel = shapes.ravel
    reshape = shapes.reshape
    reshape_as = shapes.reshape_as
    select = shapes.select
    squeeze = shapes.squeeze
    t = shapes.t
    transpose = swapaxes = shapes.transpose
    unflatten = shapes.unflatten
    unsqueeze = shapes.unsqueeze
    view = shapes.view
    view_as = shapes.view_as
    resize_ = reshaping.resize_
    resize_as_ = reshaping.resize_as_
    squeeze_ = reshaping.reshaping(shapes.squeeze)
    t_ = reshaping.reshaping(shapes.t)
    transpose_ = swapaxes_ = reshaping.reshaping(shapes.transpose)
    unsqueeze_ = reshaping.reshaping(shapes.unsqueeze)
    chunk = pieces.chunk
    diff = pieces.diff
    repeat = pieces.repeat
    repeat_interleave = pieces.repeat_interleave
    roll = pieces.roll
    fliplr = pieces.fliplr
    flipud = pieces.flipud
    rot90 = pieces.rot90
    split = pieces.split
    tensor_split = pieces.tensor_split
    tile = pieces.tile
    unbind = pieces.unbind
    unfold = pieces.unfold
    is_contiguous = strides.is_contiguous

    @property
    def T(self) -> Tensor:
        """A view with the axes reversed."""
        return shapes.reversed_axes(cast(Tensor, self))

    @property
    def mT(self) -> Tensor:
        """A view with the last two axes swapped."""
        return shapes.transpose(cast(Tensor, self), -2, -1)

    # Indexing

    argwhere = indexing.argwhere
    gather = indexing.gather
    index_add = indexing.index_add
    index_add_ = in_place(indexing.index_add)
    index_copy = indexing.index_copy
    index_copy_ = in_place(indexing.index_copy)
    index_fill = indexing.index_fill
    index_fill_ = in_place(indexing.index_fill)
    index_put = indexing.index_put
    index_put_ = in_place(indexing.index_put)
    index_select = indexing.index_select
    masked_fill = indexing.masked_fill
    masked_fill_ = in_place(indexing.masked_fill)
    masked_scatter = indexing.masked_scatter
    masked_scatter_ = in_place(indexing.masked_scatter)
    masked_select = indexing.masked_select
    nonzero = indexing.nonzero
    scatter = indexing.scatter
    scatter_ = in_place(indexing.scatter)
    scatter_add = indexing.scatter_add
    scatter_add_ = in_place(indexing.scatter_add)
    scatter_reduce = indexing.scatter_reduce
    scatter_reduce_ = in_place(indexing.scatter_reduce)
    take = indexing.take
    take_along_dim = indexing.take_along_dim
    where = indexing.keep_or_replace
    diag = diagonals.diag
    diag_embed = diagonals.diag_embed
    diagonal = diagonals.diagonal
    fill_diagonal_ = diagonals.fill_diagonal_
    trace = diagonals.trace
    tril = diagonals.tril
    tril_ = in_place(diagonals.tril)
    triu = diagonals.triu
    triu_ = in_place(diagonals.triu)

    # Products

    addmm = linalg.addmm
    addmm_ = in_place(linalg.addmm)
    baddbmm = linalg.baddbmm
    bmm = linalg.bmm
    cross = linalg.cross
    dot = linalg.dot
    inner = linalg.inner
    kron = linalg.kron
    matmul = linalg.matmul
    mm = linalg.mm
    mv = linalg.mv
    outer = linalg.outer

    # New and random values

    bernoulli = sampling.bernoulli
    bernoulli_ = sampling.bernoulli_
    exponential_ = sampling.exponential_
    multinomial = sampling.multinomial
    normal_ = sampling.normal_
    random_ = sampling.random_
    uniform_ = sampling.uniform_
    new_full = creation.new_full
    new_ones = creation.new_ones
    new_tensor = creation.new_tensor
    new_zeros = creation.new_zeros
    new = legacy.new
    new_empty = creation.new_zeros


for _name, _member in vars(TensorMethods).items():
    if _name not in ("__dict__", "__doc__", "__module__", "__weakref__"):
        setattr(Tensor, _name, _member)
