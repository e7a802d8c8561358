"""A captured step that would keep much memory computes its cheap values again in backward."""

import numpy as np

import tynx
from tynx._capture import recomputation


def test_a_gated_network_keeps_only_its_gates_and_has_eagers_gradients(monkeypatch):
    for name, value in {"_WORTHWHILE": 1, "_SMALLEST": 1024, "_LONG_WAIT": 32}.items():
        monkeypatch.setattr(recomputation, name, value)
    dropped, twin = [], recomputation._Planner.twin

    def noting(self, value, until):
        dropped[:] = [each.op.primitive.name for each in self.dropped]
        return twin(self, value, until)

    monkeypatch.setattr(recomputation._Planner, "twin", noting)
    tynx.manual_seed(0)
    weights = [(tynx.randn(16, 16) / 4).requires_grad_() for _ in range(3 * 8)]

    def gradients(x):
        for gate, up, down in zip(*[iter(weights)] * 3, strict=True):
            opening = x @ gate
            x = x + (opening * opening.sigmoid() * (x @ up)) @ down / 4
        return tynx.autograd.grad(x.sin().sum(), weights)

    compiled = tynx.compile(gradients, fullgraph=True)
    for rows in (32, 32, 40, 50):
        x = tynx.randn(rows, 16)
        for got, expected in zip(compiled(x), gradients(x), strict=True):
            np.testing.assert_allclose(got.numpy(), expected.numpy(), rtol=1e-4, atol=1e-4)
    assert dropped.count("sigmoid") >= 5 and dropped.count("mul") >= 10
