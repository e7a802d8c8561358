"""What must hold between flex and any other backend. A subclass names that backend."""

import numpy as np
import pytest

import tynx
from tynx import nn
from tynx.nn import functional


def _train(device, compiled):
    tynx.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 3)).to(device)
    optimizer = tynx.optim.Adam(model.parameters(), lr=0.05)
    random = np.random.default_rng(0)
    x = tynx.from_numpy(random.standard_normal((24, 6), np.float32)).to(device)
    labels = tynx.from_numpy(random.integers(3, size=24)).to(device)

    def step(x, labels):
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss

    run = tynx.compile(step, fullgraph=True) if compiled else step
    tynx.manual_seed(1)
    losses = [run(x, labels).item() for _ in range(8)]
    assert {parameter.device for parameter in model.parameters()} == {device}
    return losses


class BesideFlex:
    other: str

    @pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "int64", "float16", "float32"])
    def test_a_move_keeps_values_and_dtype(self, dtype):
        array = (np.arange(12).reshape(3, 4) % 5 * 2**40 + np.arange(4)).astype("int64")
        array = (array if dtype == "int64" else array % 7).astype(dtype)
        moved = tynx.from_numpy(array).t().to(self.other)
        assert moved.device == self.other
        np.testing.assert_array_equal(moved.to("cpu").numpy(), array.T, strict=True)

    def test_gradients_flow_across_a_move(self):
        x = tynx.tensor([1.0, 2.0, 3.0], requires_grad=True, device="flex")
        weight = tynx.tensor([2.0, 0.5, -1.0], requires_grad=True, device=self.other)
        ((x * x).to(self.other) * weight).to("flex").sum().backward()
        assert (x.grad.device, x.grad.tolist()) == ("flex", [4.0, 2.0, -6.0])
        assert (weight.grad.device, weight.grad.tolist()) == (self.other, [1.0, 4.0, 9.0])

    @pytest.mark.parametrize("wrap", [lambda f: f, tynx.compile], ids=["eager", "compiled"])
    def test_mixing_backends_names_both(self, wrap):
        here, there = tynx.ones(2, device="flex"), tynx.ones(2, device=self.other)
        with pytest.raises(RuntimeError, match=f"flex and {self.other}"):
            wrap(lambda a, b: a + b)(here, there)

    def test_the_default_backend_can_be_chosen(self):
        before = tynx.get_default_backend()
        tynx.set_default_backend(self.other)
        try:
            assert tynx.zeros(1).device == nn.Linear(1, 1).weight.device == self.other
            assert tynx.available_backends()[0] == self.other
            tynx.synchronize()
        finally:
            tynx.set_default_backend(before)

    def test_a_seed_gives_the_same_dropout_mask(self):
        def masks(device):
            tynx.manual_seed(7)
            x = tynx.ones(33, 64, device=device)
            compiled = tynx.compile(functional.dropout, fullgraph=True)
            return np.stack(
                [f(x, 0.3).numpy() != 0 for f in (functional.dropout, compiled, compiled)]
            )

        expected = masks("flex")
        assert 0.67 < expected.mean() < 0.73
        assert (expected[1] != expected[2]).any()
        np.testing.assert_array_equal(masks(self.other), expected)

    @pytest.mark.parametrize("compiled", [False, True])
    def test_a_moved_module_trains_as_on_flex(self, compiled):
        expected = _train("flex", compiled=False)
        assert expected[-1] < expected[0]
        np.testing.assert_allclose(_train(self.other, compiled), expected, rtol=1e-4)
