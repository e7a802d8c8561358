"""Every operation has the gradient that finite differences give, and is the same when captured."""

import ast
import inspect

import numpy as np
import pytest

import tynx
from support.expressions import (
    KINKED,
    arrays_of,
    assert_same,
    evaluate,
    leaves,
    tensors_of,
    values_and_gradients,
    weighted_sum,
)
from support.layer_cases import FUNCTIONS, LAYERS, RANDOM
from support.tensor_cases import CAPTURABLE, IN_PLACE, READ_VALUES
from tynx import _functions
from tynx._capture.staged import Staged

ALL = CAPTURABLE + IN_PLACE + FUNCTIONS
# These cut the tape, are infinite, or round to a dtype too coarse for a small step.
NOT_SMOOTH = ("detach", ".data", "half(", "float(", "T.float32", "item()", ".new", "_like")
NOT_SMOOTH += ("padding_idx", "none.logsumexp")


def smooth(expression):
    arrays = arrays_of(expression, "float64")
    return (
        any(x.dtype.kind == "f" for x in arrays.values())
        and KINKED.isdisjoint(arrays)
        and not any(part in expression for part in NOT_SMOOTH)
    )


@pytest.mark.parametrize("expression", list(filter(smooth, ALL + READ_VALUES)))
def test_gradient_against_finite_differences(expression):
    arrays, rng = arrays_of(expression, "float64"), np.random.default_rng(0)
    directions = {k: rng.standard_normal(x.shape) for k, x in arrays.items() if x.dtype.kind == "f"}

    def total(step):
        moved = {k: np.asarray(arrays[k] + step * d) for k, d in directions.items()}
        results = leaves(evaluate(tynx, expression, tensors_of(tynx, arrays | moved)))
        return float(weighted_sum(tynx, results) or 0)

    _, gradients = values_and_gradients(tynx, expression, tensors_of(tynx, arrays))
    slope = sum((g.numpy() * d).sum() for g, d in zip(gradients, directions.values(), strict=True))
    assert slope == pytest.approx((total(1e-6) - total(-1e-6)) / 2e-6, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("expression", ALL + RANDOM)
def test_captured_equals_eager(expression):
    def run(inputs):
        return values_and_gradients(tynx, expression, inputs)

    compiled = tynx.compile(run, fullgraph=True)
    arrays = arrays_of(expression, "float32")
    compiled(tensors_of(tynx, arrays))
    # Other values than the traced ones, so that none can have been frozen into the graph.
    arrays = {
        k: np.asarray(x * x.dtype.type(0.9)) if x.dtype.kind == "f" else x
        for k, x in arrays.items()
    }
    outcomes = []
    for function in (compiled, run):
        tynx.manual_seed(1)
        outcomes.append(leaves(function(tensors_of(tynx, arrays))))
    assert compiled.graph_count == 1
    assert_same(*outcomes, 1e-5, "result or gradient")


@pytest.mark.parametrize(
    "expression",
    [
        "x.std(0), x.var((0, 2)), x.norm(dim=2), x.logsumexp(0), x.max(2), x.argmin(), x.cumsum(2)",
        "x.sort(2), x.topk(2, 2), x.median(2), x.tril(), x.roll(2, 2), x.flip(0), x.diff(dim=2)",
        "x.repeat(2, 1, 3, 1), x.repeat_interleave(2, 0), x.chunk(2, 1), x.unbind(1)",
        "x.unfold(2, 2, 1), x.new_ones(x.size())",
        "x.flatten(2).mT, x.unflatten(1, (2, -1)), x[:, 0, 1:], x[-1], x.diagonal(0, 2, 3)",
        "T.einsum('bchw,bdhw->bcd', x, x), x.gather(2, x.argmax(2, True)), x.masked_fill(x > 0, 1)",
        "T.eye(x.size(0)), T.linspace(0, 1, x.shape[2]), T.tensor([x.shape[0], 2])",
        "F.conv2d(x, k2, None, 2, 1), F.conv_transpose2d(x, k2[:4], None, 2), F.group_norm(x, 2)",
        "F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, True), F.adaptive_avg_pool2d(x, 1)",
        "F.pad(x, (1, 1, 2, 0)), F.pad(x, (1, 1, 2, 0), 'reflect'), F.pixel_shuffle(x, 2)",
        "F.interpolate(x, scale_factor=2), F.interpolate(x, (5, 5), mode='bilinear')",
        "F.layer_norm(x, 6), F.batch_norm(x, None, None, training=True), F.instance_norm(x)",
        "F.scaled_dot_product_attention(x, x, x, is_causal=True), F.cross_entropy(x, x.argmin(1))",
        "F.grid_sample(x, x[..., :2]), F.normalize(x), F.one_hot(x.argmax(1), 4)",
        "lstm(x[:, 0]), encoder(x[:, 0])",
    ],
)
def test_dynamic_sizes_stay_symbolic(expression):
    variables = {
        "k2": tynx.randn(6, 4, 3, 2),
        "lstm": tynx.nn.LSTM(6, 3, 2, batch_first=True, bidirectional=True),
        "encoder": tynx.nn.TransformerEncoderLayer(6, 2, 8, batch_first=True).eval(),
    }

    def run(x):
        return leaves(evaluate(tynx, expression, {**variables, "x": x}))

    staged = Staged(run, [{0: "batch", 2: "height"}])
    with tynx.no_grad():
        for batch, height in ((3, 7), (5, 10), (2, 9)):
            x = tynx.randn(batch, 4, height, 6)
            assert_same(staged(x), run(x), 1e-5, "result")
    assert staged.trace_count == 1


def test_the_tables_use_every_public_name():
    expressions = ALL + READ_VALUES + RANDOM + [make for make, _ in LAYERS]
    nodes = [node for text in expressions for node in ast.walk(ast.parse(text))]
    used = {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)}
    spaces = {"T": _functions, "F": tynx.nn.functional, "nn": tynx.nn, "nn.init": tynx.nn.init}
    spaces |= {"T.linalg": tynx.linalg, "nn.utils.rnn": tynx.nn.utils.rnn}
    public = {f"{k}.{name}": getattr(v, name) for k, v in spaces.items() for name in v.__all__}
    methods = {name: getattr(tynx.Tensor, name) for name in dir(tynx.Tensor) if name[0] != "_"}
    attributes = {path.rpartition(".")[2] for path in used}
    reached = [value for path, value in public.items() if path in used]
    reached += [value for name, value in methods.items() if name in attributes]
    reached = list(map(inspect.unwrap, reached))  # A function wraps its method, to take `out=`.
    missing = {
        path
        for path, value in (public | methods).items()
        if not any(inspect.unwrap(value) is x for x in reached)
    }
    # Not operations: the tests of modules, aliasing, interchange and autograd cover these.
    elsewhere = """
        nn.Buffer nn.Module nn.ModuleDict nn.ModuleList nn.Parameter nn.ParameterDict
        nn.ParameterList nn.functional T.set_float32_matmul_precision backward cuda device grad
        grad_fn is_leaf numpy register_hook requires_grad requires_grad_ retain_grad
        nn.init.orthogonal_ pin_memory nn.DataParallel nn.parallel cast zero_grad
    """
    assert missing == set(elsewhere.split())
