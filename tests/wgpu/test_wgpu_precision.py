"""precision="float16" is real where there are matrix units, and refused everywhere else."""

import numpy as np
import pytest

import tynx
from support import small_models
from tynx_backend_wgpu import tynx_backend

X, WEIGHT = small_models.normal(200, 300), small_models.normal(300, 133)


def _by_session(backend):
    nodes = [small_models.node("MatMul", "x w", "y")]
    proto = small_models.model(nodes, {"x": [200, 300]}, {"y": [200, 133]}, {"w": WEIGHT})
    return tynx.Session(proto, backend=backend, precision="float16").run(None, {"x": X})[0]


def _by_compile(backend):
    operands = (tynx.from_numpy(x).to(backend) for x in (X, WEIGHT))
    return tynx.compile(tynx.matmul, precision="float16")(*operands).numpy()


def _by_backward(backend):
    x = tynx.zeros(200, 133, device=backend, requires_grad=True)
    weight, gradient = (tynx.from_numpy(a).to(backend) for a in (WEIGHT, X))
    tynx.compile(lambda x: x @ weight.T, precision="float16")(x).backward(gradient)
    return x.grad.numpy()


@pytest.mark.parametrize("backend", ["flex", "wgpu"])
@pytest.mark.parametrize("multiply", [_by_session, _by_compile, _by_backward])
def test_only_the_operands_are_rounded_or_else_it_is_refused(multiply, backend):
    if backend == "wgpu" and "matrix units" in tynx_backend(None).adapter.features:
        expected = X.astype(np.float16).astype(float) @ WEIGHT.astype(np.float16)
        assert np.abs(expected - X @ WEIGHT).max() > 3e-3
        np.testing.assert_allclose(multiply(backend), expected, atol=3e-4)
    else:
        with pytest.raises(ValueError, match=f"'{backend}' offers float32, got 'float16'"):
            multiply(backend)
