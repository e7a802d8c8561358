import copy
import math

import numpy as np
import pytest

import tynx
from tynx import nn
from tynx_rl import RolloutBuffer, gae, ppo_loss, soft_update


def plain_gae(rewards, values, next_values, terminated, truncated, gamma, lam):
    advantages, later = np.zeros_like(values), 0
    for t in reversed(range(len(rewards))):
        delta = rewards[t] + gamma * next_values[t] * ~terminated[t] - values[t]
        later = advantages[t] = delta + gamma * lam * ~(terminated[t] | truncated[t]) * later
    return advantages


def episodes(steps):
    random = np.random.default_rng(steps)
    return *random.normal(size=(3, steps, 4)).astype("f"), *(random.random((2, steps, 4)) < 0.1)


@pytest.mark.parametrize("steps", [1, 2, 7, 64, 100])
@pytest.mark.parametrize("function", [gae, tynx.compile(gae, fullgraph=True)])
def test_gae_equals_the_recurrence(steps, function):
    arrays = episodes(steps)
    advantages, returns = function(*map(tynx.from_numpy, arrays), gamma=0.97, lam=0.9)
    expected = plain_gae(*arrays, 0.97, 0.9)
    np.testing.assert_allclose(advantages, expected, atol=1e-5)
    np.testing.assert_allclose(returns, expected + arrays[1], atol=1e-5)


def test_the_buffer_bootstraps_truncated_episodes_and_serves_each_sample_once():
    rewards, values, finals, terminated, truncated = episodes(30)
    buffer, reused = RolloutBuffer(gamma=0.97, lam=0.9), np.zeros((4, 1))
    for t in range(30):
        reused[:, 0] = np.arange(4) + 4 * t
        outcome = rewards[t].astype(float), terminated[t], truncated[t]
        known = {"value": tynx.tensor(values[t]), "log_prob": -values[t], "final_value": finals[t]}
        buffer.add(reused, np.arange(4), *outcome, **known, mask=reused > 9)
    buffer.finish(np.ones(4))
    following = np.where(truncated, finals, np.vstack([values[1:], np.ones((1, 4))]))
    expected = plain_gae(rewards, values, following, terminated, truncated, 0.97, 0.9).ravel()
    seen = []
    for batch in buffer.batches(50):
        rows = batch.observations[:, 0].long().numpy()
        np.testing.assert_allclose(batch.advantages, expected[rows], atol=1e-5)
        np.testing.assert_array_equal(batch.log_probs, -values.ravel()[rows])
        assert (batch.actions.numpy() == rows % 4).all()
        assert (batch.masks.numpy()[:, 0] == (rows > 9)).all()
        seen += rows.tolist()
    assert sorted(seen) == list(range(len(buffer))) != seen


def test_the_buffer_refuses_what_would_bias_it():
    one, buffer = np.ones(2), RolloutBuffer()
    with pytest.raises(ValueError, match="pass final_value"):
        buffer.add(one, one, one, [False] * 2, [True, False], value=one, log_prob=one)
    with pytest.raises(ValueError, match=r"'value': \(2, 1\)"):
        buffer.add(one, one, one, one, one, value=one[:, None], log_prob=one)
    with pytest.raises(RuntimeError, match="finish first"):
        buffer.batches(2)


@pytest.mark.parametrize("function", [ppo_loss, tynx.compile(ppo_loss, fullgraph=True)])
def test_ppo_loss_worked_out_by_hand(function):
    log_probs = tynx.tensor([1.5, 1.5, 0.5, 1.0]).log().requires_grad_()
    values = tynx.tensor([1.0, 0.0, 0.0, 0.0], requires_grad=True)
    advantages, zeros, ones = tynx.tensor([1.0, -1.0, -1.0, 2.0]), tynx.zeros(4), tynx.ones(4)
    options = {"entropy_weight": 0.1, "normalize_advantages": False, "old_values": zeros}
    loss = function(log_probs, zeros, advantages, values, ones, ones * 2, **options)
    policy, value = -(1.2 - 1.5 - 0.8 + 2) / 4, (0.64 + 3) / 4
    kl = (0.5 - math.log(1.5 * 1.5 * 0.5)) / 4
    expected = [policy + 0.5 * value - 0.2, policy, value, 2, kl, 0.75]
    np.testing.assert_allclose([each.item() for each in loss], expected, atol=1e-6)
    loss.total.backward()
    np.testing.assert_allclose(log_probs.grad, [0, 1.5 / 4, 0, -2 / 4], atol=1e-6)
    np.testing.assert_allclose(values.grad, [0, -0.25, -0.25, -0.25], atol=1e-6)


def test_ppo_loss_normalises_advantages_and_refuses_to_broadcast():
    x, advantages = tynx.tensor([0.1, 0.0, -0.1]), tynx.tensor([30.0, 20.0, 10.0])
    loss = ppo_loss(x, x * 0, advantages, x, x)
    assert loss.policy.item() == pytest.approx(-2 * math.sinh(0.1) / 3, rel=1e-4)
    with pytest.raises(ValueError, match=r"'values': \(3, 1\)"):
        ppo_loss(x, x, x, x[:, None], x)


@pytest.mark.parametrize("function", [soft_update, tynx.compile(soft_update, fullgraph=True)])
def test_soft_update(function):
    source = nn.Linear(1, 1)
    source.register_buffer("count", tynx.tensor(0))
    target = copy.deepcopy(source)
    source.weight.data.fill_(8), target.weight.data.zero_(), source.count.fill_(5)
    function(target, source, 0.5), function(target, source, 0.5)
    assert (target.weight.item(), target.count.item(), source.weight.item()) == (6, 5, 8)
    with pytest.raises(ValueError, match="count"):
        function(target, nn.Linear(1, 1), 0.5)
