"""Ordinary PyTorch scripts train alike in both libraries, eagerly and captured."""

import math

import numpy as np
import pytest
import torch as real_torch

import tynx


def convolutional_network(torch, rng):
    nn, F = torch.nn, torch.nn.functional

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1, self.conv2 = nn.Conv2d(1, 8, 3, 1), nn.Conv2d(8, 8, 3, 1, bias=False)
            self.norm, self.fc = nn.BatchNorm2d(8), nn.Linear(128, 10)

        def forward(self, x):
            x = F.relu(self.norm(self.conv2(F.relu(self.conv1(x)))), inplace=True)
            return F.log_softmax(self.fc(torch.flatten(F.max_pool2d(x, 2), 1)), dim=1)

    def loss(model, data, target):
        return F.nll_loss(model(data), target)

    data = torch.FloatTensor(rng.standard_normal((16, 1, 12, 12)))
    return Net(), loss, (data, torch.LongTensor(rng.integers(10, size=16)))


def small_gpt(torch, rng):
    nn, F = torch.nn, torch.nn.functional

    class Block(nn.Module):
        def __init__(self, width, fused):
            super().__init__()
            self.ln_1, self.ln_2, self.fused = nn.LayerNorm(width), nn.LayerNorm(width), fused
            self.c_attn, self.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
            self.mlp = nn.Sequential(nn.Linear(width, 32), nn.GELU(), nn.Linear(32, width))
            self.register_buffer("bias", torch.tril(torch.ones(16, 16)).view(1, 1, 16, 16))

        def forward(self, x):
            B, T, C = x.size()
            q, k, v = (
                part.view(B, T, 2, C // 2).transpose(1, 2)
                for part in self.c_attn(self.ln_1(x)).split(C, dim=2)
            )
            if self.fused:
                y = F.scaled_dot_product_attention(q, k, v, attn_mask=None, is_causal=True)
            else:
                att = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
                att = att.masked_fill(self.bias[:, :, :T, :T] == 0, float("-inf"))
                y = F.softmax(att, dim=-1) @ v
            x = x + self.c_proj(y.transpose(1, 2).contiguous().view(B, T, C))
            return x + self.mlp(self.ln_2(x))

    blocks = nn.ModuleList([Block(16, True), Block(16, False)])
    model = nn.ModuleDict({"wte": nn.Embedding(20, 16), "wpe": nn.Embedding(16, 16), "h": blocks})
    model["head"] = nn.Linear(16, 20, bias=False)
    model.wte.weight = model.head.weight

    def loss(model, idx, targets):
        positions = torch.arange(0, idx.size(1), dtype=torch.long, device=idx.device)
        x = model.wte(idx) + model.wpe(positions)
        for block in model.h:
            x = block(x)
        logits = model.head(x)
        return F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)

    text = rng.integers(20, size=(4, 11))
    return model, loss, (torch.from_numpy(text[:, :-1]), torch.from_numpy(text[:, 1:] - 1))


def lstm_tagger(torch, rng):
    nn = torch.nn
    layers = nn.Embedding(12, 6), nn.LSTM(6, 5, bidirectional=True), nn.Linear(10, 3)

    def loss(model, sentence, tags):
        states, _ = model[1](model[0](sentence).view(len(sentence), 1, -1))
        return nn.CrossEntropyLoss()(model[2](states.view(len(sentence), -1)), tags)

    words = rng.integers(12, size=7).tolist()
    batch = torch.tensor(words, dtype=torch.long), torch.tensor([word % 3 for word in words])
    return nn.ModuleList(layers), loss, batch


def ppo_update(torch, rng):
    nn = torch.nn

    def layer_init(layer, std=2**0.5):
        torch.nn.init.orthogonal_(layer.weight, std)
        torch.nn.init.constant_(layer.bias, 0.0)
        return layer

    def loss(model, obs, actions, advantages):
        logits, value = model(obs).split([2, 1], dim=-1)
        policy = torch.distributions.Categorical(logits=logits)
        ratio = (policy.log_prob(actions.long()) - np.log(0.5)).exp()
        scaled = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        gain = torch.max(-scaled * ratio, -scaled * torch.clamp(ratio, 0.8, 1.2)).mean()
        return gain + ((value.view(-1) - advantages) ** 2).mean() - 0.01 * policy.entropy().mean()

    obs, actions, advantages = torch.zeros((8, 4, 3)), torch.zeros((8, 4)), torch.zeros(8, 4)
    for step in range(8):
        obs[step] = torch.Tensor(rng.standard_normal((4, 3)))
        actions[step] = torch.tensor(rng.integers(2, size=4))
        done = torch.Tensor(rng.random(4) < 0.3)
        advantages[step] = obs[step].sum(axis=1) + 0.9 * (1.0 - done) * advantages[step - 1]
    chosen = rng.permutation(32)[:24]
    batch = obs.reshape((-1, 3))[chosen], actions.reshape(-1)[chosen], advantages.view(-1)[chosen]
    first, last = (
        layer_init(nn.Linear(np.array((3,)).prod(), 16)),
        layer_init(nn.Linear(16, 3), 0.01),
    )
    return nn.Sequential(first, nn.Tanh(), last), loss, batch


def losses_of(torch, script, state=None, wrap=lambda step: step):
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model, loss_of, batch = script(torch, np.random.default_rng(0))
    if state is not None:
        model.load_state_dict({key: torch.from_numpy(value) for key, value in state.items()})
    start = {key: value.cpu().numpy().copy() for key, value in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.1, momentum=0.9)

    @wrap
    def step(*batch):
        optimizer.zero_grad(set_to_none=True)
        loss = loss_of(model, *batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss.detach()

    return [step(*(x.to(device) for x in batch)).item() for _ in range(15)], start


@pytest.mark.parametrize("script", [convolutional_network, small_gpt, lstm_tagger, ppo_update])
def test_training_follows_torch(script):
    expected, state = losses_of(real_torch, script)
    assert expected[-1] < 0.9 * expected[0]
    assert losses_of(tynx, script, state)[0] == pytest.approx(expected, rel=1e-3, abs=1e-5)
    captured, _ = losses_of(tynx, script, state, tynx.compile(fullgraph=True))
    assert captured == pytest.approx(expected, rel=1e-3, abs=1e-5)
