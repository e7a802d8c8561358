"""Aliasing, in-place operators, interchange, printing, randomness and error messages."""

import copy
import pickle
import re

import numpy as np
import pytest

import tynx
from support.expressions import arrays_of, evaluate, lines, tensors_of

VIEWS = """
x[0]; x[1:]; x[:, 1::2]; x.T; x.view(-1); x.reshape(4, 3); x.unflatten(1, (2, 2)); x.narrow(1, 1, 2)
x.split(3, 1)[1]; x.chunk(2)[0]; x.unbind(1)[2]; x.tensor_split(2)[1]; x.diagonal(1)
x.select(1, -1); x.movedim(0, 1)[2]; x.detach(); x.data[1]; x.squeeze(); x.ravel()[5:]
x.contiguous(); x.float()
x.pin_memory()
"""
COPIES = """
x.clone(); x[[0]]; x[x > 3]; x.T.reshape(-1); x.T.contiguous(); x.repeat(1, 1); x.flip(0)
x.roll(0, 0); x.diag(); x.floor(); x.sum(()); x.cumprod(0); x[:1].cummax(0).values; T.cat([x])
F.pad(x, (0, 0)); F.pad(x, (0, 0), "reflect"); F.interpolate(x[None], 4); x.to(copy=True)
T.tensor(x); x.clamp(min=-9); x + 0; x ** 1; x.diff(0); T.einsum("ij->ij", x); x.rot90(0)
"""


@pytest.mark.parametrize("expression", lines(VIEWS) + lines(COPIES))
def test_writes_reach_the_source_through_views_only(expression):
    x = tynx.arange(12.0).reshape(3, 4).clone()
    result = evaluate(tynx, expression, {"x": x})
    result.fill_(-1)
    assert (x == -1).sum() == (result.numel() if expression in lines(VIEWS) else 0)
    x.fill_(7)
    assert (result == (7 if expression in lines(VIEWS) else -1)).all()


def test_gradients_follow_writes_to_pieces():
    x = tynx.ones(4, requires_grad=True)
    y = x * 2
    first, second = y.chunk(2)
    first.mul_(3)
    (y.sum() + second.sum()).backward()
    assert x.grad.tolist() == [6, 6, 4, 4]


def test_second_derivatives_pass_through_pieces():
    x = tynx.tensor([1.0, 2.0, 3.0], requires_grad=True)
    a, b, _ = x.unbind()
    (slope,) = tynx.autograd.grad(a * a * b, x, create_graph=True)
    assert slope.tolist() == [4, 1, 0]
    assert tynx.autograd.grad(slope[0], x)[0].tolist() == [4, 2, 0]


@pytest.mark.parametrize(
    "operator", ["+", "-", "*", "/", "//", "%", "**", "&", "|", "^", "<<", ">>"]
)
def test_augmented_assignment_writes_in_place(operator):
    array = np.array([5, 6, 7], float if operator == "/" else int)
    x = tynx.from_numpy(array)
    exec(f"x {operator}= 2; array {operator}= 2", {"x": x[:], "array": array})
    assert x.tolist() == array.tolist()


def test_arrays_are_operands_on_either_side():
    x, array = tynx.ones(2), np.array([2, 3], np.float32)
    assert (x * array).tolist() == (array * x).tolist() == [2, 3]
    assert isinstance(array - x, tynx.Tensor)


def test_only_scalars_on_the_cpu_mix_with_another_backend():
    x, scale = tynx.ones(2, device="numpy"), tynx.tensor(3.0, device="cpu", requires_grad=True)
    (product := scale * x).sum().backward()
    assert (product.device, product.tolist(), scale.grad.item()) == ("numpy", [3, 3], 2)
    with pytest.raises(RuntimeError, match="one backend"):
        x * tynx.ones(2, device="cpu")


def test_the_constructor_keeps_an_arrays_integers_and_narrows_its_doubles():
    kinds = [
        tynx.Tensor(np.ones(2, kind)).dtype for kind in ("int16", "bool", "float64", "float16")
    ]
    assert kinds == ["int16", "bool", "float32", "float16"]
    assert tynx.Tensor([1, 2]).dtype == "float32"
    assert tynx.Tensor(3, dtype="int64").tolist() == 3
    assert tynx.Tensor(2, 3).shape == (2, 3)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("dtype", [tynx.float64, tynx.bfloat16])
def test_duplicates_are_equal_and_independent(duplicate, dtype):
    x = tynx.nn.Parameter(tynx.tensor([1.5, -2], dtype=dtype))
    twin = duplicate(x)
    assert (type(twin), twin.dtype, twin.requires_grad) == (type(x), dtype, True)
    x.data.zero_()
    assert twin.tolist() == [1.5, -2]


def test_a_shallow_copy_shares_storage():
    x = tynx.ones(2)
    copy.copy(x).zero_()
    assert x.tolist() == [0, 0]


def test_dlpack_and_the_array_protocol():
    array = np.arange(6, dtype=np.int32).reshape(2, 3).T
    x = tynx.from_dlpack(array)
    np.testing.assert_array_equal(np.from_dlpack(x), array, strict=True)
    np.testing.assert_array_equal(np.asarray(x), array, strict=True)
    assert not np.shares_memory(np.from_dlpack(x), x.numpy())
    with pytest.raises(BufferError, match="bfloat16"):
        np.from_dlpack(x.bfloat16())


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        ("T.tensor([1.0, 2.5])", "tensor([1.0000, 2.5000])"),
        ("T.ones(2, 2)", "tensor([[1., 1.],\n        [1., 1.]])"),
        ("T.tensor(3, dtype=T.int8)", "tensor(3, dtype=tynx.int8)"),
        ("T.tensor(0.25)", "tensor(0.2500)"),
        ("T.tensor([1e-7, 1])", "tensor([1.0000e-07, 1.0000e+00])"),
        ("T.tensor([True])", "tensor([ True])"),
        ("T.zeros(0, 2)", "tensor([], size=(0, 2))"),
        ("T.ones(1, requires_grad=True)", "tensor([1.], requires_grad=True)"),
        ("T.ones(1, requires_grad=True) * 2", "tensor([2.], grad_fn=<mul backward>)"),
        ("T.arange(2000)", "tensor([   0,    1,    2, ..., 1997, 1998, 1999])"),
    ],
)
def test_repr_shows_values(expression, text):
    assert re.sub(", device='.*'", "", repr(evaluate(tynx, expression, {}))) == text


def test_the_usual_set_up_lines_choose_the_cpu():
    tynx.backends.cudnn.deterministic = True
    tynx.cuda.manual_seed_all(0)
    tynx.set_float32_matmul_precision("high")
    name = (
        "cuda" if tynx.cuda.is_available() else "mps" if tynx.backends.mps.is_available() else "cpu"
    )
    assert tynx.zeros(1).to(tynx.device(name), non_blocking=True).device == tynx.device("cpu")
    assert tynx.zeros(1).device.type == tynx.device("cpu").type == "cpu"
    assert tynx.accelerator.is_available() == (tynx.accelerator.current_accelerator() is not None)


def test_mixed_precision_switches_itself_off_as_it_does_without_cuda():
    weight = tynx.ones(1, requires_grad=True)
    optimizer = tynx.optim.SGD([weight], lr=0.5)
    with pytest.warns(UserWarning, match="no CUDA"):
        scaler, autocast = tynx.cuda.amp.GradScaler(), tynx.autocast("cuda", tynx.float16)
    with autocast, tynx.amp.autocast("cpu", enabled=False):
        loss = (weight * 3).sum()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    assert weight.item() == -0.5


def test_draws_follow_their_generator():
    first, second = (tynx.Generator().manual_seed(5) for _ in range(2))
    order = tynx.randperm(50, generator=first)
    tynx.rand(3)
    assert order.tolist() == tynx.randperm(50, generator=second).tolist()
    assert sorted(order.tolist()) == list(range(50)) != order.tolist()


@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial_follows_its_weights(replacement):
    tynx.manual_seed(0)
    draws = tynx.tensor([0.0, 1, 0, 3, 0]).expand(4000, 5).multinomial(2, replacement)
    assert draws.unique().tolist() == [1, 3]
    assert (draws[:, 0] == 3).float().mean().item() == pytest.approx(0.75, abs=0.03)
    assert bool((draws[:, 0] == draws[:, 1]).any()) == replacement


def test_a_check_of_values_is_repeated_by_each_replay():
    draw = tynx.compile(lambda weights: weights.multinomial(1), fullgraph=True)
    assert draw(tynx.tensor([0.0, 1.0])).item() == 1
    with pytest.raises(IndexError, match="multinomial: expected finite weights"):
        draw(tynx.tensor([float("nan"), 1.0]))


@pytest.mark.parametrize(
    ("expression", "error", "message"),
    [
        ("a @ b", RuntimeError, "matmul: expected shapes (…, m, k) and (…, k, n), got (3, 4)"),
        ("a.sum(2)", IndexError, "sum: expected a dim from -2 to 1, got 2"),
        ("a[3]", IndexError, "index 3 is out of range for axis 0"),
        ("T.stack([a, m])", RuntimeError, "stack: expected one shape, got (3, 4) and (4, 5)"),
        ("T.cat([a, [1]])", TypeError, "cat: expected Tensors, got a list"),
        ("a.gather(0, b)", TypeError, "gather: expected a tensor of integer indices, got float32"),
        ("a.split([1, 1])", RuntimeError, "split: expected sizes that add up to 3, got [1, 1]"),
        ("ints.std()", TypeError, "expected a floating-point tensor, got int64"),
        ("ints.div_(2)", TypeError, "div_: a int64 tensor cannot hold a float32 result"),
        ("a.masked_fill(ints, 0)", TypeError, "masked_fill: expected a bool mask, got int64"),
        ("T.einsum('ij,jk', a, b)", RuntimeError, "einsum: expected one size for 'j', got 4 and 3"),
        ("T.exp(1.0)", TypeError, "exp: expected a Tensor, got float"),
        ("a[mask.byte()]", IndexError, "a uint8 index is ambiguous"),
        ("a.cuda()", RuntimeError, 'no CUDA backend; for a GPU use .to("wgpu")'),
        ("a.view(T.int32)", TypeError, "view: expected sizes"),
        ("F.linear(a, m)", RuntimeError, "linear: expected an input of 5 features"),
        ("F.conv2d(a, k2)", RuntimeError, "conv2d: expected an input of 4 dims"),
        ("F.cross_entropy(a, v3)", TypeError, "expected integer class indices, got float32"),
        ("F.embedding(a, m)", TypeError, "embedding: expected integer indices"),
        ("F.binary_cross_entropy(a, prob)", RuntimeError, "expected probabilities in [0, 1]"),
        ("nn.BatchNorm1d(3)(a)", RuntimeError, "expected an input of 3 channels, got shape (3, 4)"),
        ("nn.LSTM(4, 6)(seq, h)", TypeError, "LSTM: expected a pair (h, c)"),
    ],
)
def test_errors_say_what_was_expected(expression, error, message):
    with pytest.raises(error, match=re.escape(message)):
        evaluate(tynx, expression, tensors_of(tynx, arrays_of(expression, "float32")))
