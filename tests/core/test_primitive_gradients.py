"""Every gradient rule against central differences, to first and second order."""

import numpy as np
import pytest

import tynx
from tynx._primitives import PRIMITIVES

WINDOW = {"strides": (2, 1), "pads_before": (1, 0), "pads_after": (2, 1), "dilations": (1, 2)}
CONV = WINDOW | {"groups": 2}
POOL = WINDOW | {"kernel": (3, 2)}
PICKS = np.array([[2, 0, 2, 1], [1, 1, 0, 2]])
CODES = (np.arange(12, dtype=np.uint8) * 37).reshape(3, 2, 2)
STARTS = np.array([2, 0])
REGION = {"starts": (1, 0), "steps": (1, 2)}


class Positive(tuple):
    """The shape of an operand that must be above zero."""


class Frozen(tuple):
    """The shape of an operand that the primitive's own gradient rule does not cover."""


def case(name, *operands, **settings):
    return pytest.param(name, operands, settings, id=name)


CASES = [
    *(
        case(n, (2, 3))
        for n in ["neg", "abs", "exp", "sin", "cos", "tanh", "erf", "floor", "round"]
    ),
    *(case(n, (2, 3)) for n in ["relu", "sigmoid"]),
    *(case(n, Positive((2, 3))) for n in ["log", "log1p", "sqrt"]),
    *(case(n, (2, 1, 3), (4, 1)) for n in ["add", "sub", "mul", "atan2", "maximum", "minimum"]),
    *(case(n, (2, 1, 3), Positive((4, 1))) for n in ["div", "rem"]),
    case("dequantize", (2, 3), Positive((3,)), np.array([1, -2, 0], np.int8)),
    case("matmul_blocks", (2, 7), CODES, Frozen((3, 2)), bits=4, rounds=False),
    case("matmul_blocks_input_grad", (2, 3), CODES, Frozen((3, 2)), bits=4, depth=7),
    case("rms_norm", (2, 3, 5), (5,), eps=1e-3),
    *(case("rotary", (2, 2, 3, 5), *[Frozen((1, 3, 2))] * 2, interleaved=i) for i in (True, False)),
    *(
        case(
            "causal_attention",
            (2, 4, 3, 2),
            (2, 2, 5, 2),
            (2, 2, 5, 3),
            STARTS,
            scale=0.7,
            window=w,
        )
        for w in (0, 2)
    ),
    case("pow", Positive((2, 3)), (3,)),
    case("where", np.array([True, False, True]), (2, 3), ()),
    case("cast", (3,), dtype=tynx.float64),
    case("reshape", (2, 3), shape=(3, 1, 2)),
    case("permute", (2, 3, 4), axes=(1, 2, 0)),
    case("expand", (3, 1), shape=(2, 3, 4)),
    case("flip", (2, 3), axes=(1,)),
    case("slice", (3, 5), sizes=(2, 3), **REGION),
    case("slice_assign", (3, 5), (2, 3), **REGION),
    case("concat", (2, 1), (2, 0), (2, 3), axis=1),
    case("pad", (2, 3), before=(1, 0), after=(0, 2), value=1.5),
    *(case(n, (2, 3, 2), axes=(0, 2), keepdims=False) for n in ["sum", "prod", "max", "min"]),
    case("prod", np.array([[0.0, 2, 3], [0, 0, 5], [1, 2, 3]]), axes=(1,), keepdims=True),
    case("cumsum", (2, 3), axis=1),
    case("gather", (2, 3), PICKS, axis=1),
    *(
        case("scatter", (2, 4), PICKS, (2, 4), axis=1, reduce=how)
        for how in ["set", "add", "mul", "max", "min"]
    ),
    case("take", (2, 3, 2), PICKS, axis=1),
    case("index_add", (2, 3), PICKS[0], (2, 4), axis=1),
    case("matmul", (2, 1, 3, 4), (3, 4, 2)),
    case("matmul", (2, 3, 4), (4, 2)),
    *(case("gelu", (2, 3), approximate=how) for how in ["none", "tanh"]),
    *(case(n, (2, 3, 2), axis=1) for n in ["softmax", "log_softmax"]),
    case("layer_norm", (2, 3, 4), (4,), (4,), eps=1e-5),
    case("swish", (2, 3)),
    case("channel_products", (2, 3, 4), (2, 3, 4), (3,), (3,)),
    case("batch_norm", (2, 3, 4), (3,), Positive((3,)), (3,), (3,), eps=1e-5),
    case("attention", (2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 3), scale=0.5),
    case("attention", (2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 3), (2, 1, 1, 5), scale=0.5),
    case("conv", (2, 4, 5, 4), (6, 2, 3, 2), (6,), **CONV),
    case("conv_input_grad", (2, 6, 3, 3), (6, 2, 3, 2), size=(5, 4), **CONV),
    case("conv_weight_grad", (2, 6, 3, 3), (2, 4, 5, 4), kernel=(3, 2), **CONV),
    case("max_pool", (2, 2, 5, 4), **POOL),
    case("avg_pool", (2, 2, 5, 4), **POOL),
    case("avg_pool_backward", (2, 2, 3, 3), size=(5, 4), **POOL),
    case("fold", (2, 2, 6, 9), size=(5, 4), **POOL),
    case("inverse", np.array([[[1.0, 3, 0], [4, 1, 1], [0, 1, 2]]])),
]


def test_every_gradient_rule_has_a_case():
    with_rules = {name for name, primitive in PRIMITIVES.items() if primitive.gradient}
    assert with_rules == {"quantize", *(each.values[0] for each in CASES)}


def test_quantize_passes_the_gradient_straight_through_within_its_range():
    x = tynx.tensor([-9.0, -1.3, 0.2, 3.1, 9.0], requires_grad=True)
    scale, zero = tynx.tensor(0.5), tynx.tensor(1, dtype=tynx.int8)
    codes = PRIMITIVES["quantize"](x, scale, zero, low=-8, high=7, dtype=tynx.float32)
    codes.sum().backward()
    assert codes.tolist() == [-8, -2, 1, 7, 7]
    assert x.grad.tolist() == [0, 2, 2, 2, 0]


@pytest.mark.parametrize(("name", "operands", "settings"), CASES)
@pytest.mark.parametrize("order", [1, 2])
def test_gradient_matches_central_differences(name, operands, settings, order):
    rng = np.random.default_rng(0)
    arrays = [
        x if isinstance(x, np.ndarray) else rng.uniform(0.5 if type(x) is Positive else -2, 2, x)
        for x in operands
    ]
    floats = [
        i for i, x in enumerate(arrays) if x.dtype.kind == "f" and type(operands[i]) is not Frozen
    ]

    def objective(values):
        tensors = [tynx.from_numpy(np.asarray(value)) for value in values]
        inputs = [tensors[index].requires_grad_() for index in floats]
        total = (PRIMITIVES[name](*tensors, **settings) + 0.3).sin().sum()
        if order == 2:
            slopes = tynx.autograd.grad(total, inputs, create_graph=True)
            total = total + sum((slope + 0.7).cos().sum() for slope in slopes)
        return total, inputs

    gradients = tynx.autograd.grad(*objective(arrays))
    for index, gradient in zip(floats, gradients, strict=True):
        direction = rng.normal(size=arrays[index].shape)
        moved = [
            [*arrays[:index], arrays[index] + h * direction, *arrays[index + 1 :]]
            for h in (1e-6, -1e-6)
        ]
        above, below = (objective(values)[0].item() for values in moved)
        assert gradient.shape == arrays[index].shape
        assert (gradient.numpy() * direction).sum() == pytest.approx(
            (above - below) / 2e-6, rel=1e-5, abs=1e-7
        )
