"""A captured training step does what the eager one does, whatever happens in or between steps."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import tynx
from tynx import nn
from tynx._capture import unrolling
from tynx.nn import functional as F


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.body(x))

    def temperature(self):
        return 1.0 if self.training else 4.0


def loss_of(s, x, y):
    return F.cross_entropy(s.model(x) / s.model.temperature() * s.scale, y)


def descend(s, loss, before_step=lambda: None):
    s.optimizer.zero_grad()
    loss.backward()
    before_step()
    s.optimizer.step()
    return loss


def plain(s, x, y):
    return descend(s, loss_of(s, x, y))


def clipping(s, x, y):
    return descend(s, loss_of(s, x, y), lambda: nn.utils.clip_grad_norm_(s.model.parameters(), 0.1))


def no_grad_and_detach(s, x, y):
    with tynx.no_grad():
        target = s.model(x * 2)
    output = s.model(x)
    return descend(s, (output - target).pow(2).mean() + (output * output.detach()).mean())


def scheduler_inside(s, x, y):
    loss = plain(s, x, y)
    s.scheduler.step()
    return loss


def scheduler_first(s, x, y):
    s.scheduler.step()
    return plain(s, x, y)


def rate_set_inside(s, x, y):
    s.optimizer.param_groups[0]["lr"] *= 0.5
    return plain(s, x, y)


def reads_a_value(s, x, y):
    loss = loss_of(s, x, y)
    return descend(s, loss * 2 if loss.item() > 1.1 else loss)


def reads_after_the_step(s, x, y):
    loss = plain(s, x, y)
    s.total.add_(loss.item())
    return loss


def accumulates(s, x, y):
    loss = loss_of(s, x, y)
    loss.backward()
    return loss


def zeroes_last(s, x, y):
    loss = accumulates(s, x, y)
    s.optimizer.step()
    s.optimizer.zero_grad(set_to_none=False)
    return loss


def updates_closed_over_tensors(s, x, y):
    loss = plain(s, x, y)
    s.total += loss.detach()
    s.scale[0].mul_(0.9)
    with tynx.no_grad():
        s.model.head.weight.data.clamp_(-0.3, 0.3)
    return loss


def by_hand(s, x, y):
    s.model.zero_grad()
    loss = accumulates(s, x, y)
    with tynx.no_grad():
        for parameter in s.model.parameters():
            parameter -= 0.1 * parameter.grad
    return loss


def switches_modes(s, x, y):
    s.model.eval()
    s.model.head.requires_grad_(False)
    loss = loss_of(s, x, y)
    s.model.train()
    s.model.head.requires_grad_(True)
    return descend(s, loss + loss_of(s, x, y))


def penalises_a_gradient(s, x, y):
    x = x.detach().requires_grad_()
    (slope,) = tynx.autograd.grad(loss_of(s, x, y), x, create_graph=True)
    return descend(s, slope.pow(2).sum())


def rebinds_state(s, x, y):
    loss = plain(s, x, y)
    s.total = s.total + loss.detach()
    return loss


def step_every_other(s, turn):
    if turn % 2:
        s.optimizer.step()
        s.optimizer.zero_grad()


def change_options(s, turn):
    s.optimizer.param_groups[0].update(lr=0.02 * turn, weight_decay=0.1 * (turn % 3))


def freeze_later(s, turn):
    s.model.head.weight.requires_grad = turn not in (2, 3)


def replace_head(s, turn):
    if turn == 2:
        s.model.head = nn.Linear(8, 3)
    if turn == 4:
        s.optimizer.add_param_group({"params": s.model.head.parameters()})


def replace_layer(s, turn):
    if turn == 2:
        s.model.body[2] = nn.Tanh()


def rewind(s, turn):
    if turn == 1:
        s.saved = {name: value.clone() for name, value in s.model.state_dict().items()}
    if turn == 4:
        s.model.load_state_dict(s.saved)


def assign_data(s, turn):
    if turn == 3:
        s.model.head.bias.data = tynx.ones(3)


def run(step, between, wrap):
    tynx.manual_seed(1)
    model = Net()
    # A large eps, since Adam turns the rounding noise of a bias before batch norm into whole steps.
    optimizer = tynx.optim.Adam(model.parameters(), lr=0.05, eps=1e-2)
    scheduler = tynx.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    s = SimpleNamespace(model=model, optimizer=optimizer, scheduler=scheduler, calls=0)
    s.scale, s.total = tynx.ones(3), tynx.zeros(())

    def body(x, y):
        s.calls += 1
        return step(s, x, y)

    function, rng, losses = wrap(body), np.random.default_rng(0), []
    for turn in range(7):
        x, y = tynx.Tensor(rng.normal(size=(6, 4))), tynx.Tensor(rng.integers(0, 3, 6))
        losses.append(function(x, y))
        between(s, turn)
    grads = [p.grad for p in model.parameters()]
    state = [*losses, *model.state_dict().values(), *grads, s.total, s.scale, tynx.rand(2)]
    return [None if tensor is None else tensor.numpy() for tensor in state], s.calls


def assert_as_eager(step, between, wrap):
    (expected, _), (got, calls) = run(step, between, lambda f: f), run(step, between, wrap)
    for a, b in zip(got, expected, strict=True):
        assert (a is None) == (b is None)
        if a is not None:
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=2e-5)
    return calls


def nothing(s, turn):
    pass


@pytest.mark.parametrize(
    ("step", "between", "traces"),
    [
        (plain, nothing, 1),
        (clipping, nothing, 1),
        (no_grad_and_detach, nothing, 1),
        (scheduler_inside, nothing, 1),
        (updates_closed_over_tensors, nothing, 1),
        (by_hand, nothing, 1),
        (switches_modes, nothing, 1),
        (penalises_a_gradient, nothing, 1),
        (zeroes_last, nothing, 2),
        (accumulates, step_every_other, 2),
        pytest.param(plain, lambda s, turn: s.scheduler.step(), 1, id="scheduler"),
        pytest.param(plain, lambda s, turn: tynx.manual_seed(turn // 2), 1, id="manual_seed"),
        pytest.param(plain, lambda s, turn: s.scale.add_(0.5), 1, id="closure"),
        pytest.param(plain, lambda s, turn: s.model.train(turn % 2 == 1), 2, id="eval"),
        (plain, change_options, 1),
        (plain, rewind, 1),
        (plain, freeze_later, 2),
        (plain, replace_head, 4),  # The new head has no gradient at first, and later a group.
        (plain, replace_layer, 2),
        (plain, assign_data, 2),
    ],
)
@pytest.mark.parametrize("unrolled_after", [1, 256])
def test_captured_whole(step, between, traces, unrolled_after, monkeypatch):
    monkeypatch.setattr(unrolling, "_CALLS", unrolled_after)
    assert assert_as_eager(step, between, tynx.compile(fullgraph=True)) == traces


def test_a_function_that_has_run_often_still_tells_its_calls_apart():
    weight, x = tynx.ones(3), tynx.arange(3.0)
    function = tynx.compile(lambda x, scale=1: x * weight * scale + tynx.is_grad_enabled())
    for _ in range(300):
        assert function(x).tolist() == [1, 2, 3]
    assert function._usual is not None
    assert function(x, 2).tolist() == function(x, scale=2).tolist() == [1, 3, 5]
    assert function(x[:1]).tolist() == [1, 1, 1] and function(2.0).tolist() == [3, 3, 3]
    assert function(x.double()).dtype == tynx.float64
    with tynx.no_grad():
        assert function(x).tolist() == [0, 1, 2]
    view = x[:]
    x += 1
    assert function(view).tolist() == [2, 3, 4]
    assert function(x.clone().requires_grad_()).requires_grad
    weight.requires_grad_()
    assert function(x).requires_grad


UNCAPTURABLE = [
    (reads_a_value, r"test_capture_training\.py:\d+: reading a tensor's value"),
    (reads_after_the_step, "reading a tensor's value"),
    (rate_set_inside, "setting an optimizer's 'lr'"),
    (scheduler_first, "after a scheduler step"),
    (rebinds_state, "keeps a new tensor"),
]


@pytest.mark.parametrize(("step", "reason"), UNCAPTURABLE)
def test_falls_back_with_one_warning_and_runs_its_body_once_a_call(step, reason):
    with pytest.warns(tynx.CaptureWarning, match=reason) as caught:
        warnings.simplefilter("always")
        assert assert_as_eager(step, nothing, tynx.compile) == 7
    assert len([w for w in caught if w.category is tynx.CaptureWarning]) == 1


@pytest.mark.parametrize(("step", "reason"), UNCAPTURABLE)
def test_fullgraph_refuses(step, reason):
    with pytest.raises(tynx.CaptureError, match=reason):
        run(step, nothing, tynx.compile(fullgraph=True))
