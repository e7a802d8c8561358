"""`autocast` and `GradScaler` on a backend that has float16."""

import numpy as np
import pytest

import tynx
from support import small_models
from tynx import nn
from tynx.nn import functional


class MixedPrecision:
    """A subclass names the backend."""

    name: str

    def put(self, array, **options):
        return tynx.tensor(array, device=self.name, **options)

    def test_products_are_float16_and_what_needs_range_is_not(self):
        a, b = small_models.normal(8, 16), small_models.normal(16, 4)
        x, weight = self.put(a), self.put(b, requires_grad=True)
        with tynx.autocast(self.name):
            y = x @ weight
            wide = [y.softmax(1), y.sum(), y + x[:, :4], y.exp()]
            with tynx.autocast(self.name, enabled=False):
                wide.append(x @ weight)
            wide.append(tynx.from_numpy(a) @ tynx.from_numpy(b))
            assert y.relu().dtype == (x @ weight).dtype == tynx.float16
        assert {result.dtype for result in (*wide, x @ weight)} == {tynx.float32}
        rounded = a.astype(np.float16).astype(float) @ b.astype(np.float16)
        np.testing.assert_allclose(y.detach().numpy(), rounded, rtol=1e-3, atol=1e-5)
        wide[1].backward()
        assert weight.grad.dtype == tynx.float32
        np.testing.assert_allclose(weight.grad.numpy().T, [a.sum(0)] * 4, atol=5e-3)

    def test_layers_and_their_gradients_stay_near_float32(self):
        tynx.manual_seed(0)
        conv = nn.Sequential(nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.AvgPool2d(2))
        block = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
        model, x = nn.ModuleList([conv, block]).to(self.name), small_models.normal(2, 2, 6, 6)
        hidden = self.put([[False] * 4, [False, False, True, True]])

        def gradient(enabled):
            model.zero_grad()
            with tynx.autocast(self.name, enabled=enabled):
                tokens = conv(self.put(x)).flatten(2).transpose(1, 2)
                logits = block(tokens, src_key_padding_mask=hidden)[:, 0]
                loss = functional.cross_entropy(logits, self.put([1, 5]))
            loss.backward()
            return conv[0].weight.grad.numpy()

        mixed, single = gradient(True), gradient(False)
        assert 1e-5 < np.linalg.norm(mixed - single) / np.linalg.norm(single) < 1e-2

    def _training(self, compiled, optimizer=tynx.optim.SGD, **options):
        weight = nn.Parameter(self.put(np.ones((4, 4), np.float32)))
        optimizer, scaler = optimizer([weight], lr=1e6), tynx.amp.GradScaler(self.name, **options)

        def step(x):
            optimizer.zero_grad()
            with tynx.autocast(self.name):
                loss = (x @ weight).sum() * 2.0**-27
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

        run = tynx.compile(step, fullgraph=True) if compiled else step
        return (lambda x: run(self.put(np.full((4, 4), x, np.float32)))), weight, optimizer, scaler

    @pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
    def test_scaling_keeps_gradients_that_float16_would_lose(self, compiled):
        for enabled, change in ((False, 0), (True, 1e6 * 4 * 2.0**-27)):
            step, weight, _, _ = self._training(compiled, enabled=enabled)
            step(1)
            np.testing.assert_allclose(weight.detach().numpy(), 1 - change, rtol=1e-6)

    @pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
    def test_an_overflow_skips_the_step_and_the_scale_follows(self, compiled):
        options = {"init_scale": 2.0**30, "growth_interval": 2}
        step, weight, optimizer, scaler = self._training(compiled, tynx.optim.Adam, **options)
        optimizer.param_groups[0]["lr"], history = 0.01, []
        for x in (8000, 1, 8000, 1, 1, 1):
            before = weight.detach().numpy()
            step(x)
            history.append((np.log2(scaler.get_scale()), (weight.detach().numpy() != before).any()))
        assert history == [(29, 0), (29, 1), (28, 0), (28, 1), (29, 1), (29, 1)]
        assert optimizer.state[weight]["step"].item() == 4
        twin = tynx.amp.GradScaler(self.name)
        twin.load_state_dict(scaler.state_dict())
        assert list(twin.state_dict().values()) == [2.0**29, 2, 0.5, 2, 1]

    def test_an_optimizer_with_a_step_of_its_own_is_skipped_too(self):
        calls = []

        class Own(tynx.optim.SGD):
            def step(self):
                calls.append(self.param_groups[0]["params"][0].grad[0, 0].item())

        step, *_ = self._training(False, Own, init_scale=2.0**30)
        step(8000)
        step(1)
        assert calls == [4 * 2.0**-27]

    def test_calls_out_of_order_are_refused(self):
        _, weight, optimizer, scaler = self._training(False)
        with pytest.raises(RuntimeError, match="before update"):
            scaler.update()
        scaler.scale(weight.sum()).backward()
        scaler.unscale_(optimizer)
        assert weight.grad[0, 0].item() == 1
        with pytest.raises(RuntimeError, match="has been unscaled"):
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        assert weight[0, 0].item() == 1 - 1e6
        with pytest.raises(RuntimeError, match="has been stepped"):
            scaler.step(optimizer)
