"""Simplified graphs give what their pieces do, on NaN, infinities, signed zeros and broadcasts."""

import numpy as np
import onnx
import pytest

import tynx
from support import random_quantized, random_rewrites, random_sizes
from support.small_models import assert_matches_ort, assert_same, ints, model, node, normal
from tynx._capture.staged import Staged
from tynx_onnx._operators._binding.registry import all_lowerings
from tynx_onnx._runtime.half_precision import _ARITHMETIC

RECOGNISED = {
    "norm": {"layer_norm", "rms_norm"},
    "gelu": {"gelu"},
    "attention": {"attention"},
    "log_softmax": {"log_softmax"},
}


@pytest.mark.parametrize("family", random_rewrites.FAMILIES, ids=lambda family: family.__name__)
def test_random_graphs_agree_with_eager_operations(family):
    seen = set()
    for seed in range(150):
        try:
            seen |= random_rewrites.check(family, seed)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
    assert seen >= RECOGNISED.get(family.__name__, set())


def test_random_quantised_graphs_give_the_same_codes_on_integer_kernels():
    seen = set()
    for seed in range(150):
        try:
            seen |= random_quantized.check(seed)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
    assert seen >= {f"{kind}_quantized" for kind in ("conv", "matmul", "pool", "combine")}


@pytest.mark.parametrize("seed", range(100))
def test_one_graph_serves_sizes_that_it_has_not_seen(seed):
    random_sizes.check(seed)


def guarded_attention():
    nodes = [
        node("MatMul", "q k", "scores"),
        node("Add", "scores mask", "masked"),
        node("Softmax", "masked", "p"),
        node("IsNaN", "p", "bad"),
        node("Where", "bad zero p", "guarded"),
        node("MatMul", "guarded v", "y"),
    ]
    shapes = {"q": [1, 2, 3, 4], "k": [1, 2, 4, 5], "v": [1, 2, 5, 4], "mask": [3, 5]}
    return model(nodes, shapes, "y", {"zero": np.float32(0)}), shapes


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["q", "k", "v", "mask"])
def test_a_nan_guard_zeroes_every_nan_row_and_hides_no_other_nan(name, value):
    proto, shapes = guarded_attention()
    feed = {key: normal(*shape) for key, shape in shapes.items()}
    feed[name][..., 1, :2] = value
    feed["mask"][2] = -np.inf
    (y,) = assert_matches_ort(proto, feed).run(None, feed)
    assert np.isnan(y).any() == (name == "v")


def test_attention_is_recognised_around_a_flattened_softmax():
    def attend(q, k, v):
        scores = q @ k.transpose(2, 3)
        return scores.flatten(0, 2).softmax(-1).reshape(scores.shape) @ v

    capture, _ = Staged(attend).capture(*(tynx.randn(2, 2, 3, 4) for _ in range(3)))
    assert [op.primitive.name for op in capture.program.ops] == ["attention"]


def test_a_scale_that_broadcasts_a_layer_norm_wider_stays_outside_it():
    nodes = [
        node("ReduceMean", "x last", "mean"),
        node("Sub", "x mean", "centred"),
        node("Mul", "centred centred", "squares"),
        node("ReduceMean", "squares last", "variance"),
        node("Add", "variance eps", "total"),
        node("Sqrt", "total", "deviation"),
        node("Div", "centred deviation", "unit"),
        node("Mul", "unit scale", "scaled"),
        node("Add", "scaled shift", "y"),
    ]
    weights = {
        "last": ints(-1),
        "eps": np.float32(1e-5),
        "scale": normal(4),
        "shift": normal(4) + 1,
    }
    assert_matches_ort(model(nodes, {"x": [3, 1]}, "y", weights), {"x": normal(3, 1)})


def test_adding_zero_makes_a_negative_zero_positive():
    divide = tynx.compile(lambda x: (1 / (x + 0), 1 / (x - 0), 1 / (x - -0.0)), fullgraph=True)
    assert [y.item() for y in divide(tynx.tensor(-0.0))] == [np.inf, -np.inf, np.inf]


@pytest.mark.parametrize(
    "unit",
    [
        lambda x, total: x * total.rsqrt(),
        lambda x, total: total.sqrt().reciprocal() * x,
        lambda x, total: x / total.sqrt(),
    ],
)
def test_rms_norm_is_recognised_and_keeps_its_gradients(unit):
    def function(x, weight):
        return weight * unit(x, x.pow(2).mean(-1, keepdim=True) + 1e-6)

    inputs = [tynx.tensor(normal(*shape), requires_grad=True) for shape in [(2, 3, 8), (8,)]]
    staged = Staged(function)
    assert [op.primitive.name for op in staged.capture(*inputs)[0].program.ops] == ["rms_norm"]
    got, expected = (tynx.autograd.grad(f(*inputs).sin().sum(), inputs) for f in (staged, function))
    assert_same(list(got), [each.numpy() for each in expected])


@pytest.mark.parametrize(
    ("first", "second", "exact"),
    [
        ("ReduceSumSquare", "Sqrt", lambda x: np.sqrt(np.square(x).sum())),
        ("ReduceProd", "Log", lambda x: np.log(x.prod())),
        ("Exp", "ReduceLogSum", lambda x: np.log(np.exp(x).sum())),
        ("Cosh", "Acosh", lambda x: x),
    ],
)
def test_a_float16_chain_does_not_overflow_in_the_middle(first, second, exact):
    x = np.float16([300, 400] if first.startswith("Reduce") else [20, 30])
    nodes = [node(first, "x", "middle"), node(second, "middle", "y")]
    proto = model(nodes, {"x": ("float16", [2])}, {"y": ("float16", None)})
    (y,) = tynx.Session(proto, backend="flex").run(None, {"x": x})
    np.testing.assert_allclose(y, exact(x.astype(float)), 1e-3)


def test_no_float16_arithmetic_of_the_standard_breaks_a_chain():
    apart = set()
    for lowering in all_lowerings():
        if not lowering.domain and not lowering.moves and onnx.defs.has(lowering.op_type):
            schema = onnx.defs.get_schema(lowering.op_type)
            if schema.inputs and schema.inputs[0].type_str == schema.outputs[0].type_str:
                apart |= (
                    {lowering.op_type} if "tensor(float16)" in schema.inputs[0].types else set()
                )
    apart = {name for name in apart - _ARITHMETIC if not name.endswith("Normalization")}
    # These are exact in 16 bits, work on the host, or have a state with a type of its own.
    assert apart <= {"Identity", "LinearAttention", "Mod", "Range", "Round", "Sign", "Unique"}
