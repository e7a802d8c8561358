"""The tensor functions that `tynx` exports."""

# The lists are filled to the margin, which the formatter would undo.
# fmt: off
# isort: skip_file

from tynx._ops.arithmetic import (
    abs, add, bitwise_and, bitwise_left_shift, bitwise_not, bitwise_or, bitwise_right_shift,
    bitwise_xor, div, eq, floor_divide, fmod, ge, gt, le, lt, maximum, minimum, mul, ne, neg, pow,
    remainder, sub,
)
from tynx._ops.conversion import clone
from tynx._ops.creation import (
    arange, as_tensor, empty, empty_like, eye, from_numpy, full, full_like, linspace, logspace,
    ones, ones_like, tensor, zeros, zeros_like,
)
from tynx._ops.diagonals import diag, diag_embed, diagonal, trace, tril, triu
from tynx._ops.dlpack import from_dlpack
from tynx._ops.dtype_limits import finfo, iinfo
from tynx._ops.einsum import einsum
from tynx._ops.extremes import amax, amin, aminmax, argmax, argmin, max, min
from tynx._ops.history import detach
from tynx._ops.indexing import (
    argwhere, gather, index_add, index_copy, index_fill, index_put, index_select, masked_fill,
    masked_scatter, masked_select, nonzero, scatter, scatter_add, scatter_reduce, take,
    take_along_dim, where,
)
from tynx._ops.legacy import (
    BoolTensor, ByteTensor, DoubleTensor, FloatTensor, HalfTensor, IntTensor, LongTensor,
    get_default_dtype, set_float32_matmul_precision,
)
from tynx._ops.linalg import (
    addmm, baddbmm, bmm, cdist, cross, dot, inner, kron, matmul, mm, mv, outer, tensordot,
)
from tynx._ops.logic import (
    allclose, equal, isclose, isfinite, isin, isinf, isnan, isneginf, isposinf, logical_and,
    logical_not, logical_or, logical_xor, nan_to_num,
)
from tynx._ops.outputs import taking_out
from tynx._ops.pieces import (
    chunk, diff, fliplr, flipud, meshgrid, repeat_interleave, roll, rot90, split, tensor_split,
    tile, unbind,
)
from tynx._ops.pointwise import (
    acos, acosh, addcdiv, addcmul, asin, asinh, atan, atan2, atanh, ceil, clamp, clamp_max,
    clamp_min, copysign, cos, cosh, deg2rad, erf, exp, exp2, expm1, floor, fmax, fmin, frac, hypot,
    lerp, log, log1p, log2, log10, logaddexp, logit, rad2deg, reciprocal, relu, round, rsqrt,
    sigmoid, sign, signbit, sin, sinh, sqrt, square, tan, tanh, trunc, xlogy,
)
from tynx._ops.promotion import result_type
from tynx._ops.protocols import Size, is_floating_point, is_tensor, numel
from tynx._ops.reductions import (
    all, any, count_nonzero, dist, log_softmax, logsumexp, mean, nanmean, nansum, norm, prod,
    softmax, std, std_mean, sum, var, var_mean,
)
from tynx._ops.sampling import (
    bernoulli, multinomial, normal, rand, rand_like, randint, randint_like, randn, randn_like,
    randperm,
)
from tynx._ops.scans import cummax, cummin, cumprod, cumsum, logcumsumexp
from tynx._ops.shapes import (
    atleast_1d, atleast_2d, broadcast_shapes, broadcast_tensors, broadcast_to, cat, column_stack,
    flatten, flip, hstack, movedim, narrow, permute, ravel, reshape, select, squeeze, stack, t,
    transpose, unflatten, unsqueeze, vstack,
)
from tynx._ops.sorting import (
    argsort, bincount, bucketize, kthvalue, median, mode, quantile, searchsorted, sort, topk,
    unique,
)
from tynx._ops.sparse import sparse_coo_tensor
from tynx._ops.special import digamma, erfc, erfinv, lgamma

_CREATING = """
    arange empty eye full linspace logspace ones rand randint randn randperm zeros
"""
_COMPUTING = """
    abs acos acosh add addcdiv addcmul addmm all amax amin aminmax any argmax argmin asin asinh atan
    atan2 atanh baddbmm bernoulli bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor bmm bucketize cat ceil clamp clamp_max clamp_min column_stack
    copysign cos cosh cross cummax cummin cumprod cumsum deg2rad diag diff digamma div dot eq erf
    erfc erfinv exp exp2 expm1 floor floor_divide fmax fmin fmod frac gather ge gt hstack hypot
    index_add index_copy index_select inner isin isneginf isposinf kron kthvalue le lerp lgamma log
    log10 log1p log2 log_softmax logaddexp logcumsumexp logical_and logical_not logical_or
    logical_xor logit logsumexp lt masked_select matmul max maximum mean median min minimum mm mode
    mul multinomial mv nan_to_num nanmean nansum ne neg nonzero norm normal outer pow prod quantile
    rad2deg reciprocal remainder round rsqrt scatter scatter_add scatter_reduce searchsorted sigmoid
    sign signbit sin sinh softmax sort sqrt square stack std sub sum take take_along_dim tan tanh
    tensordot topk tril triu trunc var vstack where xlogy
"""
for _names in (_CREATING, _COMPUTING):
    for _name in _names.split():
        globals()[_name] = taking_out(globals()[_name], _name, creates=_names is _CREATING)

spmm = mm

# PyTorch has NumPy's names too.
absolute = abs
arccos = acos
arccosh = acosh
arcsin = asin
arcsinh = asinh
arctan = atan
arctan2 = atan2
arctanh = atanh
clip = clamp
concat = cat
concatenate = cat
divide = div
greater = gt
greater_equal = ge
less = lt
less_equal = le
moveaxis = movedim
multiply = mul
negative = neg
not_equal = ne
subtract = sub
swapaxes = transpose
true_divide = div

__all__ = [
    "BoolTensor",
    "ByteTensor",
    "DoubleTensor",
    "FloatTensor",
    "HalfTensor",
    "IntTensor",
    "LongTensor",
    "Size",
    "abs",
    "absolute",
    "acos",
    "acosh",
    "add",
    "addcdiv",
    "addcmul",
    "addmm",
    "all",
    "allclose",
    "amax",
    "amin",
    "aminmax",
    "any",
    "arange",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "argmax",
    "argmin",
    "argsort",
    "argwhere",
    "as_tensor",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "atleast_1d",
    "atleast_2d",
    "baddbmm",
    "bernoulli",
    "bincount",
    "bitwise_and",
    "bitwise_left_shift",
    "bitwise_not",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "bmm",
    "broadcast_shapes",
    "broadcast_tensors",
    "broadcast_to",
    "bucketize",
    "cat",
    "cdist",
    "ceil",
    "chunk",
    "clamp",
    "clamp_max",
    "clamp_min",
    "clip",
    "clone",
    "column_stack",
    "concat",
    "concatenate",
    "copysign",
    "cos",
    "cosh",
    "count_nonzero",
    "cross",
    "cummax",
    "cummin",
    "cumprod",
    "cumsum",
    "deg2rad",
    "detach",
    "diag",
    "diag_embed",
    "diagonal",
    "diff",
    "digamma",
    "dist",
    "div",
    "divide",
    "dot",
    "einsum",
    "empty",
    "empty_like",
    "eq",
    "equal",
    "erf",
    "erfc",
    "erfinv",
    "exp",
    "exp2",
    "expm1",
    "eye",
    "finfo",
    "flatten",
    "flip",
    "fliplr",
    "flipud",
    "floor",
    "floor_divide",
    "fmax",
    "fmin",
    "fmod",
    "frac",
    "from_dlpack",
    "from_numpy",
    "full",
    "full_like",
    "gather",
    "ge",
    "get_default_dtype",
    "greater",
    "greater_equal",
    "gt",
    "hstack",
    "hypot",
    "iinfo",
    "index_add",
    "index_copy",
    "index_fill",
    "index_put",
    "index_select",
    "inner",
    "is_floating_point",
    "is_tensor",
    "isclose",
    "isfinite",
    "isin",
    "isinf",
    "isnan",
    "isneginf",
    "isposinf",
    "kron",
    "kthvalue",
    "le",
    "lerp",
    "less",
    "less_equal",
    "lgamma",
    "linspace",
    "log",
    "log1p",
    "log2",
    "log10",
    "log_softmax",
    "logaddexp",
    "logcumsumexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logit",
    "logspace",
    "logsumexp",
    "lt",
    "masked_fill",
    "masked_scatter",
    "masked_select",
    "matmul",
    "max",
    "maximum",
    "mean",
    "median",
    "meshgrid",
    "min",
    "minimum",
    "mm",
    "mode",
    "moveaxis",
    "movedim",
    "mul",
    "multinomial",
    "multiply",
    "mv",
    "nan_to_num",
    "nanmean",
    "nansum",
    "narrow",
    "ne",
    "neg",
    "negative",
    "nonzero",
    "norm",
    "normal",
    "not_equal",
    "numel",
    "ones",
    "ones_like",
    "outer",
    "permute",
    "pow",
    "prod",
    "quantile",
    "rad2deg",
    "rand",
    "rand_like",
    "randint",
    "randint_like",
    "randn",
    "randn_like",
    "randperm",
    "ravel",
    "reciprocal",
    "relu",
    "remainder",
    "repeat_interleave",
    "reshape",
    "result_type",
    "roll",
    "rot90",
    "round",
    "rsqrt",
    "scatter",
    "scatter_add",
    "scatter_reduce",
    "searchsorted",
    "select",
    "set_float32_matmul_precision",
    "sigmoid",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "softmax",
    "sort",
    "sparse_coo_tensor",
    "split",
    "spmm",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "std_mean",
    "sub",
    "subtract",
    "sum",
    "swapaxes",
    "t",
    "take",
    "take_along_dim",
    "tan",
    "tanh",
    "tensor",
    "tensor_split",
    "tensordot",
    "tile",
    "topk",
    "trace",
    "transpose",
    "tril",
    "triu",
    "true_divide",
    "trunc",
    "unbind",
    "unflatten",
    "unique",
    "unsqueeze",
    "var",
    "var_mean",
    "vstack",
    "where",
    "xlogy",
    "zeros",
    "zeros_like",
]
