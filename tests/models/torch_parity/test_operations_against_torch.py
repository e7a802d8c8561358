"""Every operation gives PyTorch's dtypes, shapes, values and gradients."""

import numpy as np
import pytest
import torch

import tynx
from support.expressions import arrays_of, assert_same, evaluate, tensors_of, values_and_gradients
from support.layer_cases import FUNCTIONS
from support.tensor_cases import CAPTURABLE, IN_PLACE, READ_VALUES

TOLERANCES = {"float32": 1e-5, "float64": 1e-11}
# PyTorch has no gradient for these, or has one only in name.
NO_GRADIENT = ("floor_divide", "asinh_", "acosh_", "atanh_", "logical_not_", "logical_and_")
# These pass through float32, or use a constant that PyTorch rounds to float32.
NARROWED = ("ints", "float(", "T.linspace", "hardsigmoid", "binary_cross_entropy(ties")


def tolerance_of(expression, dtype):
    if "half" in expression.replace("halves", ""):
        return 1e-3
    narrowed = any(part in expression for part in NARROWED)
    return TOLERANCES["float32" if narrowed else dtype]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("expression", CAPTURABLE + READ_VALUES + IN_PLACE + FUNCTIONS)
def test_values_and_gradients(expression):
    for dtype in TOLERANCES:
        arrays = arrays_of(expression, dtype)
        mine, theirs = tensors_of(tynx, arrays), tensors_of(torch, arrays)
        if any(name in expression for name in NO_GRADIENT):
            mine, theirs = ({k: x.detach() for k, x in each.items()} for each in (mine, theirs))
        expected = values_and_gradients(torch, expression, theirs)
        got = values_and_gradients(tynx, expression, mine)
        assert_same(got[0], expected[0], tolerance_of(expression, dtype), f"{dtype} result")
        assert_same(got[1], expected[1], tolerance_of(expression, dtype), f"{dtype} gradient")


SIZES = [1e-30, 1e-10, 1e-5, 1e-3, 0.1, 0.49, 0.51, 0.9, 0.9999, 1, 1.001, 1.3, 2.5, 5, 9, 25, 80]
SIZES += [89, 1e4, 1e10, 1e30, np.inf]
TAILS = np.array([0, np.nan, *SIZES, *(-size for size in SIZES)])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "function",
    [
        *(f"T.{name}" for name in ("expm1", "exp2", "log2", "log10", "rsqrt", "asin", "acos")),
        *(f"T.{name}" for name in ("atan", "sinh", "cosh", "asinh", "acosh", "atanh", "erfc")),
        *(f"T.{name}" for name in ("erfinv", "sigmoid", "tanh", "erf", "tan")),
        *(f"F.{name}" for name in ("logsigmoid", "softplus", "elu", "selu", "silu", "mish")),
        "(lambda x: T.hypot(x, x * 2))",
        "(lambda x: T.logaddexp(x, x * 2))",
    ],
)
def test_relative_accuracy_in_the_tails(function, dtype):
    x = TAILS.astype(dtype)
    got = evaluate(tynx, f"{function}(x)", {"x": tynx.tensor(x)}).numpy()
    exact = evaluate(torch, f"{function}(x)", {"x": torch.tensor(x).double()})
    limits = np.finfo(dtype)
    expected = exact.to(getattr(torch, dtype)).numpy()
    np.testing.assert_allclose(got, expected, 64 * limits.eps, 128 * limits.tiny)


@pytest.mark.parametrize("name", ["lgamma", "digamma"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_gamma_functions_are_accurate_in_absolute_terms_near_their_zeros(name, dtype):
    x = TAILS[TAILS != -0.9999].astype(dtype)  # PyTorch's digamma loses four digits there.
    expected = getattr(torch, name)(torch.tensor(x).double()).to(getattr(torch, dtype)).numpy()
    bound = 64 * np.finfo(dtype).eps
    np.testing.assert_allclose(getattr(tynx, name)(tynx.tensor(x)).numpy(), expected, bound, bound)


def test_powers_of_the_base_have_exact_logarithms():
    assert tynx.log2(2.0 ** tynx.arange(-100, 100)).tolist() == list(range(-100, 100))
    assert tynx.tensor([1.0, 10, 1000, 1e6, 1e9]).log10().tolist() == [0, 1, 3, 6, 9]


@pytest.mark.parametrize(
    "expression",
    [
        "T.cat([a, m])",
        "T.stack([a, m])",
        "a.view(5, -1)",
        "a.sum(2)",
        "a[3]",
        "a[[3]]",
        "a[:, [0, -5]]",
        "a[0, 0, 0]",
        "a.gather(0, index + 1)",
        "a.gather(0, index - 1)",
        "a.gather(0, b)",
        "a.split([1, 1])",
        "a.topk(5)",
        "a.expand(4)",
        "a.repeat(2)",
        "a.masked_fill(ints, 0)",
        "a.clamp()",
        "ints.mean()",
        "ints.std()",
        "ints.clone().div_(2)",
        "v.clone().add_(a)",
        "a.add_(1)",
        "a @ b",
        "a @ m.double()",
        "none.max()",
        "T.mm(cube, m)",
        "T.einsum('ij,jk', a, b)",
        "T.multinomial(a.detach(), 1)",
        "T.bernoulli(pos)",
        "T.randint(3, 3, (2,))",
        "T.tensor([v, w])",
        "F.one_hot(labels, 3)",
        "F.embedding(labels, a)",
        "F.cross_entropy(a, labels + 1)",
        "F.cross_entropy(a, labels - 1)",
        "F.cross_entropy(a, labels[:2])",
        "F.binary_cross_entropy(a, prob)",
        "F.binary_cross_entropy_with_logits(a, v)",
        "F.mse_loss(a, b, reduction='average')",
        "F.conv2d(line[0], k2)",
        "F.conv2d(image, k2[:, :3])",
        "F.max_pool2d(image, 2, padding=2)",
        "F.pad(line, (9, 0), 'reflect')",
        "F.interpolate(image, 3, mode='linear')",
        "F.batch_norm(a[:1], None, None, training=True)",
        "F.layer_norm(a, (3,))",
        "F.dropout(a, 1.5)",
        "nn.LSTM(4, 6)(seq, h[:1])",
        "nn.GRU(4, 6)(seq, h)",
        "nn.BatchNorm2d(4)(line)",
    ],
)
def test_what_torch_refuses_is_refused(expression):
    for library in (torch, tynx):
        inputs = tensors_of(library, arrays_of(expression, "float32"))
        with pytest.raises((RuntimeError, ValueError, IndexError, TypeError)):
            evaluate(library, expression, inputs)


def test_dlpack_both_ways():
    theirs = torch.arange(6.0).reshape(2, 3).T
    mine = tynx.from_dlpack(theirs)
    assert mine.tolist() == theirs.tolist()
    back = torch.from_dlpack(mine)
    assert torch.equal(back, theirs)
    back.zero_()
    assert mine.tolist() == theirs.tolist()
