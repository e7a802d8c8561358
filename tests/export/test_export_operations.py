import math

import numpy as np
import pytest

import tynx
from support.exporting import exported, floats, integers, operators
from tynx import _primitives as primitives
from tynx._primitives.recurrent import recurrent
from tynx.nn import functional as F
from tynx_onnx._export.writer import PRINTERS

SIZES = [(3, 6), (5, 9), (1, 4)]


def assigned(key, value=lambda x: 7.0):
    def function(x):
        y = x * 2
        y[key] = value(x)
        return y

    return function


def order(x):
    return x.argsort(1)


# Each takes floats of shape (batch, length, 8), with the first two dynamic.
OF_FLOATS = {
    "arithmetic": lambda x: (-x + 2) * x / (x.abs() + 1) - x.abs() ** 1.5,
    "curves": lambda x: (x.exp(), x.abs().log(), x.abs().sqrt(), x.sin(), x.cos(), x.erf()),
    "activations": lambda x: (x.tanh(), x.relu(), x.sigmoid(), F.gelu(x), F.gelu(x, "tanh")),
    "rounding": lambda x: ((x * 3).floor(), (x * 3).round(), x.trunc(), x.fmod(0.7), x % 0.7),
    "log1p": lambda x: (x.abs().log1p(), (x * 1e-9).log1p() * 1e9, (x * math.inf).abs().log1p()),
    "atan2": lambda x: (x.atan2(x.flip(2)), (x * 0).atan2(x.flip(2).round()), x.atan2(x * 0)),
    "extremes": lambda x: (x.maximum(x.flip(1)), x.minimum(x.flip(0, 2))),
    "comparisons": lambda x: (x < 0, x >= 0.5, x.round() == 0, x.round() != 1, (x > 0) < (x > -1)),
    "logic": lambda x: ((x > 0) & (x < 1) | (x < -1) ^ ~(x > 2), tynx.where(x > 0, x > 1, x < -1)),
    "casts": lambda x: ((x * 5).long(), x.double(), x.round().bool(), x.half().float()),
    "reductions": lambda x: (x.sum(1), x.prod(2), x.amax((0, 2), True), x.amin(), x.mean(1)),
    "statistics": lambda x: (x.var(1), x.std(-1), x.sum() / x.numel(), (x > 0).any(1)),
    "positions": lambda x: (x.argmax(1), x.argmin(), x.max(1), x.cumsum(1)),
    "sorting": lambda x: (x.round().sort(1), x.round().sort(2, descending=True)),
    "softmax": lambda x: (x.softmax(1), x.log_softmax(-1)),
    "products": lambda x: (x @ x.transpose(1, 2), x @ x[0, 0]),
    "reshapes": lambda x: (x.flatten(1), x.view(-1, 4), x[:, None], x.view(-1, x.shape[0], 2)),
    "split heads": lambda x: x.view(*x.shape[:2], 2, 4).permute(0, 2, 1, 3),
    "expand": lambda x: (x[:, :1].expand(2, *x.shape), x[0, 0].expand(x.shape[1], -1)),
    "slices": lambda x: (x[:, -1], x[:, 1:-1], x[:, ::2, 1::3], x[:, -3:], x[:, : x.shape[1] // 2]),
    "empty slice": lambda x: tynx.cat([x[:, 20:], x[:, x.shape[1] :], x], 1),
    "concat": lambda x: (tynx.cat([x, x * 2], 1), tynx.stack([x, -x], -1), x.roll(2, 1)),
    "assign a run": assigned((slice(None), slice(1, 3))),
    "assign the end": assigned((slice(None), -1), lambda x: x[:, 0]),
    "assign a grid": assigned((0, slice(None, None, 2), slice(1, None, 3))),
    "take": lambda x: (x[:, [0, -1, 2]], x[..., order(x[0, :2])]),
    "gather": lambda x: x.gather(1, order(x)),
    "scatter": lambda x: (x.scatter(1, order(x), x), x.scatter_add(1, order(x) // 2, x)),
    "index_add": lambda x: x.index_add(2, tynx.tensor([1, 1, 4]), x[..., :3]),
    "constant pad": lambda x: (F.pad(x, (1, 2, 0, 3)), F.pad(x, (0, 0, 2, -1), value=4.0)),
    "sizes as values": lambda x: x.new_full(x.shape[:2], x.shape[1]) + tynx.arange(x.shape[1]),
    "size arithmetic": lambda x: tynx.ones((x.shape[1] - 7) // 2 + 3, x.shape[1] % 4 + 1),
    "a power of a size": lambda x: x / tynx.tensor(x.shape[1]) ** 0.5,
    "causal mask": lambda x: x.new_ones(x.shape[1], x.shape[1]).tril(),
    "detach": lambda x: x.detach() * x,
    "a write to the input": lambda x: x.mul_(2).relu_(),
    "an input, a constant and a repeat": lambda x: (x, tynx.ones(2), x.sin(), x.sin()),
}


@pytest.mark.parametrize("name", OF_FLOATS)
def test_float_operations_hold_at_other_sizes(name):
    exported(OF_FLOATS[name], *([floats(*size, 8)] for size in SIZES))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integer_operations(dtype):
    def function(a, b):
        odd = b * 2 - 7
        arithmetic = a.div(odd, rounding_mode="trunc"), a // odd, a % odd, a.fmod(odd), -a
        return *arithmetic, a & b, a | b, a ^ b, ~a, a << b * 9, a >> b * 9, a.maximum(b), a @ b.T

    inputs = [[integers(-99, 99, *s, dtype=dtype), integers(0, 9, *s, dtype=dtype)] for s in SIZES]
    exported(function, *inputs)


def test_a_quantised_product():
    def function(a, b):
        return primitives.matmul.matmul_integer(a, b, a[0, 0], b[0])

    b = integers(0, 256, 6, 4, dtype="uint8")
    model = exported(function, *([integers(0, 256, n, 6, dtype="uint8"), b] for n in (3, 5)))
    assert "MatMulInteger" in operators(model)


SLOPES = tynx.tensor([0.1, 0.2, 0.3, 0.4])

# Each takes floats of shape (batch, 4, height, width), and is the one operator of its name.
ONE_OPERATOR = [
    *((name, getattr(tynx, name.lower())) for name in ("Tan", "Atan", "Sinh", "Cosh", "Asinh")),
    *((name, getattr(tynx, name.lower())) for name in ("Asin", "Acos", "Acosh", "Atanh")),
    *((name, getattr(tynx, name.lower())) for name in ("Ceil", "Sign", "Reciprocal")),
    *((name, getattr(F, name.lower())) for name in ("Selu", "Mish", "Softplus", "Softsign")),
    ("HardSwish", F.hardswish),
    ("HardSigmoid", F.hardsigmoid),
    ("LeakyRelu", lambda x: F.leaky_relu(x, 0.2, inplace=True)),
    ("Elu", lambda x: F.elu(x, alpha=0.7)),
    ("Celu", lambda x: F.celu(x, 1.5)),
    ("PRelu", lambda x: F.prelu(x, SLOPES)),
    ("Clip", F.relu6),
    ("Clip", lambda x: x.clamp(-0.5, 0.7)),
    ("Clip", lambda x: x.clamp(min=0.1)),
    ("Trilu", lambda x: x.tril(-1)),
    ("Trilu", lambda x: x.triu()),
    ("Tile", lambda x: x.repeat(2, 1, 2, 1, 3)),
    ("TopK", lambda x: x.topk(2, 1)),
    ("ReduceL2", lambda x: x.norm(dim=1, keepdim=True)),
    ("ReduceL1", lambda x: x.norm(1, (2, 3))),
    ("ReduceLogSumExp", lambda x: x.logsumexp(-1)),
    ("ReduceMean", lambda x: x.mean((2, 3))),
    ("Einsum", lambda x: tynx.einsum("bchw, bdhw -> bcd", x, x)),
    ("Pad", lambda x: F.pad(x, (1, 2, 3, 0), mode="reflect")),
    ("Pad", lambda x: F.pad(x, (1, 2, 3, 0), mode="replicate")),
    ("Pad", lambda x: F.pad(x, (1, 2, 3, 0), mode="circular")),
    ("DepthToSpace", lambda x: F.pixel_shuffle(x, 2)),
    ("Resize", lambda x: F.interpolate(x, scale_factor=2)),
    ("Resize", lambda x: F.interpolate(x, (5, 11), mode="nearest-exact")),
    ("Resize", lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")),
    ("Resize", lambda x: F.interpolate(x, (9, 1), mode="bilinear")),
    ("Resize", lambda x: F.interpolate(x, (9, 5), mode="bilinear", align_corners=True)),
    ("Resize", lambda x: F.interpolate(x, (9, 13), mode="bicubic")),
    ("InstanceNormalization", lambda x: F.instance_norm(x, weight=SLOPES)),
    ("MaxPool", lambda x: F.max_pool2d(x, 3, 2, 1)),
    ("MaxPool", lambda x: F.max_pool2d(x, 2, 1, dilation=2)),
    ("AveragePool", lambda x: F.avg_pool2d(x, 3, 2, 1)),
    ("GlobalAveragePool", lambda x: F.adaptive_avg_pool2d(x, 1)),
]
IMAGES = [[floats(2, 4, 7, 8)], [floats(3, 4, 10, 6)], [floats(1, 4, 12, 12)]]


@pytest.mark.parametrize(("op_type", "function"), ONE_OPERATOR)
def test_what_onnx_has_an_operator_for_is_that_operator(op_type, function):
    shaping = {"Unsqueeze", "Shape", "Concat"}
    assert [op for op in operators(exported(function, *IMAGES)) if op not in shaping] == [op_type]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True),
        lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        lambda x: F.max_pool2d(x, x.shape[2:]),
        lambda x: F.group_norm(x, 2, SLOPES, SLOPES.flip(0)),
        lambda x: F.interpolate(x, (x.shape[2] * 2, 4), mode="bilinear"),
        lambda x: F.softplus(x, beta=2.0),
        lambda x: x.clamp(x.flip(1), None),
    ],
)
def test_forms_that_take_several_operators(function):
    exported(function, *IMAGES)


@pytest.mark.parametrize("cell", primitives.recurrent.GATES)
@pytest.mark.parametrize("reverse", [False, True])
def test_recurrent_cells_with_lengths(cell, reverse):
    rows = 4 * primitives.recurrent.GATES[cell]
    weights = floats(rows, 3) / 2, floats(rows, 4) / 2, floats(rows), floats(rows + 1)[1:]

    def function(x, h):
        lengths = tynx.arange(x.shape[1]) % x.shape[0] + 1
        return recurrent.many(x, *weights, h, -h, lengths, cell=cell, reverse=reverse)

    model = exported(function, [floats(5, 3, 3), floats(3, 4)], [floats(2, 6, 3), floats(6, 4)])
    assert cell.replace("+", "_").partition("_")[0].upper() in operators(model)


def test_random_draws_stay_random():
    model = exported(
        lambda x: (x + tynx.rand_like(x)).floor() == x, [tynx.zeros(3)], [tynx.zeros(9)]
    )
    assert "RandomUniformLike" in operators(model)


def test_every_primitive_can_be_printed():
    exported(tynx.sin, [floats(1)])
    missing = [p for p in primitives.PRIMITIVES.values() if p.name not in PRINTERS]
    assert [p for p in missing if p.decomposition is None] == []


def test_infinities_survive_a_one_sided_clamp():
    x = tynx.tensor([-np.inf, 0.0, np.inf])
    exported(lambda x: (x.clamp(min=-1), x.clamp(max=1)), [x])
