"""`autocast` on the CPU. Where it has no bfloat16 products, the policy runs on widened kernels."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import tynx
from support.small_models import mlp, normal
from tynx import amp, nn


@pytest.fixture(autouse=True)
def offered(monkeypatch):
    monkeypatch.setattr(amp, "narrow_products", lambda device: {"bfloat16": ["matmul"]})


def rounded(array):
    return np.asarray(array).astype(ml_dtypes.bfloat16).astype(float)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (5, 33, 7), (64, 48, 80), (301, 801, 130)])
def test_a_product_and_its_gradients_round_their_operands(sizes, compiled):
    rows, depth, columns = sizes
    a, b, bias, g = normal(2, rows, depth), normal(depth, columns), normal(columns), normal(columns)
    x, weight = (tynx.tensor(each, requires_grad=True) for each in (a, b))

    def step(x):
        with tynx.autocast("cpu"):
            y = x @ weight + tynx.tensor(bias)
        (y * tynx.tensor(g)).sum().backward()
        return y.detach()

    y = (tynx.compile(step, fullgraph=True) if compiled else step)(x)
    a, b, g = rounded(a), rounded(b), np.broadcast_to(rounded(g), y.shape)
    of_weight = a.reshape(-1, depth).T @ g.reshape(-1, columns)
    for got, expected in (y.numpy() - bias, a @ b), (x.grad, g @ b.T), (weight.grad, of_weight):
        np.testing.assert_allclose(got, expected, rtol=2**-8, atol=1e-4)


def test_linear_layers_are_bfloat16_and_what_needs_range_is_not():
    layer, x = nn.Linear(16, 4), tynx.randn(8, 16)
    with tynx.autocast("cpu", dtype=tynx.bfloat16):
        y = layer(x)
        wide = [y.softmax(1), y.sum(), y + x[:, :4], nn.Conv1d(8, 2, 1)(x)]
        with tynx.autocast("flex", enabled=False):
            wide.append(layer(x))
        fused = tynx.compile(lambda x: layer(x).relu(), fullgraph=True)(x)
    assert y.dtype == fused.dtype == tynx.bfloat16
    assert {result.dtype for result in wide} == {tynx.float32}
    for got in (y.relu(), fused):
        np.testing.assert_allclose(got.detach().float(), wide[-1].detach().relu(), atol=0.03)


def test_an_imported_model_follows_its_new_weights():
    model = tynx.onnx.Model(mlp(width=64))
    x = tynx.tensor(normal(9, model.get_inputs()[0].shape[1]))
    run = tynx.compile(tynx.autocast("cpu")(model.forward), fullgraph=True)
    with tynx.no_grad():
        for _ in range(2):
            exact = model(x)
            for _ in range(3):
                assert 1e-4 < (run(x) - exact).norm() / exact.norm() < 2e-2
            for parameter in model.parameters():
                parameter *= -2


def test_a_cpu_without_the_instructions_warns_and_stays_float32():
    code = """
import pytest, tynx
with pytest.warns(UserWarning, match="float32 is kept"), tynx.autocast("cpu", tynx.bfloat16):
    assert (tynx.ones(2, 2) @ tynx.ones(2, 2)).dtype == tynx.float32"""
    settings = os.environ | {"TYNX_FLEX_ISA": "portable"}
    subprocess.run([sys.executable, "-c", code], env=settings, check=True)
