"""The training workloads, each written once for both tynx and PyTorch.

A runtime is "torch", "torch.compile", "tynx-eager", or any other name that starts with "tynx",
which is captured. A step is zero_grad, forward, loss, backward, Adam and `loss.item()`.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from benchmarks import models
from benchmarks.inference import make_feed


def _library(runtime: str) -> Any:
    return importlib.import_module("tynx" if runtime.startswith("tynx") else "torch")


def _stepper(
    runtime: str, parameters: Iterable[Any], loss_of: Callable[..., Any], *arrays: Any
) -> Callable[[], float]:
    library = _library(runtime)
    batch = [library.from_numpy(array) for array in arrays]
    options = {"fused": True} if runtime.startswith("torch") else {}
    optimizer = library.optim.Adam(list(parameters), lr=1e-4, **options)
    if runtime == "torch.compile":
        loss_of = library.compile(loss_of)

    def step(*tensors: Any) -> Any:
        optimizer.zero_grad()
        loss = loss_of(*tensors)
        loss.backward()
        optimizer.step()
        return loss

    is_captured = runtime.startswith("tynx") and runtime != "tynx-eager"
    run = library.compile(step, fullgraph=True) if is_captured else step
    return lambda: float(run(*batch).item())


def _seeded(library: Any, module: Any, seed: int) -> Any:
    """Give a module the same weights in either library."""
    random = np.random.default_rng(seed)
    weights = {
        name: library.from_numpy(0.1 * random.standard_normal(tuple(value.shape), np.float32))
        for name, value in module.named_parameters()
    }
    module.load_state_dict(weights, strict=False)
    return module


def resnet18(runtime: str) -> Callable[[], float]:
    library = _library(runtime)
    if runtime.startswith("tynx"):
        model = library.load(models.path("resnet18"), trainable="auto")
    else:
        from benchmarks import torch_models

        model = torch_models.resnet18(folded=True)
    labels = np.random.default_rng(1).integers(1000, size=8)

    def loss_of(images: Any, labels: Any) -> Any:
        return library.nn.functional.cross_entropy(model(images), labels)

    return _stepper(runtime, model.parameters(), loss_of, make_feed("resnet18", 8)["input"], labels)


def minilm(
    runtime: str, shape: tuple[int, int] = (8, 64), autocast: bool = False
) -> Callable[[], float]:
    library = _library(runtime)
    is_ours = runtime.startswith("tynx")
    if is_ours:
        recompute = runtime == "tynx-recompute"
        model = library.load(models.path("minilm"), trainable="auto", recompute=recompute)
    else:
        from benchmarks import torch_models

        model = torch_models.minilm()
    head = _seeded(library, library.nn.Linear(384, 4), 2)
    labels = np.random.default_rng(1).integers(4, size=shape[0])

    def loss_of(ids: Any, mask: Any, types: Any, labels: Any) -> Any:
        with library.autocast("cpu", dtype=library.bfloat16, enabled=autocast):
            result = model(input_ids=ids, attention_mask=mask, token_type_ids=types)
            hidden = result if is_ours else result.last_hidden_state
            return library.nn.functional.cross_entropy(head(hidden.mean(1)), labels)

    parameters = [*model.parameters(), *head.parameters()]
    return _stepper(runtime, parameters, loss_of, *make_feed("minilm", *shape).values(), labels)


def lstm(runtime: str, layers: int = 2, shape: tuple[int, int] = (32, 100)) -> Callable[[], float]:
    library = _library(runtime)
    model = _seeded(library, library.nn.LSTM(64, 256, layers, batch_first=True), 0)
    sequences = np.random.default_rng(1).standard_normal((*shape, 64), np.float32)
    return _stepper(runtime, model.parameters(), lambda x: model(x)[0].square().mean(), sequences)


def mobile(runtime: str) -> Callable[[], float]:
    """Four inverted-residual blocks with batch norm, SiLU and squeeze-excite."""
    library = _library(runtime)
    nn = library.nn

    def convolution(
        before: int, after: int, size: int = 1, stride: int = 1, groups: int = 1
    ) -> Any:
        layer = nn.Conv2d(before, after, size, stride, size // 2, groups=groups, bias=False)
        return nn.Sequential(layer, nn.BatchNorm2d(after))

    class Block(nn.Module):  # type: ignore[name-defined,misc]
        def __init__(self, before: int, after: int, stride: int) -> None:
            super().__init__()
            wide = 4 * before
            depthwise = convolution(wide, wide, 3, stride, wide)
            self.widen = nn.Sequential(convolution(before, wide), nn.SiLU(), depthwise, nn.SiLU())
            squeeze, excite = nn.Conv2d(wide, before, 1), nn.Conv2d(before, wide, 1)
            self.gate = nn.Sequential(squeeze, nn.SiLU(), excite, nn.Sigmoid())
            self.narrow = convolution(wide, after)

        def forward(self, x: Any) -> Any:
            wide = self.widen(x)
            result = self.narrow(wide * self.gate(wide.mean((2, 3), keepdim=True)))
            return x + result if result.shape == x.shape else result

    blocks = [Block(*sizes) for sizes in ((16, 24, 1), (24, 24, 1), (24, 40, 2), (40, 40, 1))]
    ending = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(40, 10)
    model = _seeded(
        library, nn.Sequential(convolution(3, 16, 3, 2), nn.SiLU(), *blocks, *ending), 0
    )
    random = np.random.default_rng(1)
    batch = random.standard_normal((32, 3, 64, 64), np.float32), random.integers(10, size=32)

    def loss_of(images: Any, labels: Any) -> Any:
        return nn.functional.cross_entropy(model(images), labels)

    return _stepper(runtime, model.parameters(), loss_of, *batch)


def ppo(runtime: str) -> Callable[[], float]:
    library = _library(runtime)
    nn = library.nn

    def tower(outputs: int) -> Any:
        layers = [
            nn.Linear(16, 64),
            nn.Tanh(),
            nn.Linear(64, 64),
            nn.Tanh(),
            nn.Linear(64, outputs),
        ]
        return _seeded(library, nn.Sequential(*layers), outputs)

    actor, critic = tower(4), tower(1)

    def loss_of(states: Any, actions: Any, old: Any, advantages: Any, returns: Any) -> Any:
        log_policy = actor(states).log_softmax(-1)
        ratio = (log_policy.gather(1, actions).squeeze(1) - old).exp()
        objective = library.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        value_loss = ((critic(states).squeeze(1) - returns) ** 2).mean()
        entropy = -(log_policy.exp() * log_policy).sum(-1).mean()
        return -objective + 0.5 * value_loss - 0.01 * entropy

    random = np.random.default_rng(0)
    states, actions = random.standard_normal((64, 16), np.float32), random.integers(4, size=(64, 1))
    noise, advantages, returns = random.standard_normal((3, 64), np.float32)
    old = np.float32(np.log(0.25)) + 0.2 * noise
    parameters = [*actor.parameters(), *critic.parameters()]
    return _stepper(runtime, parameters, loss_of, states, actions, old, advantages, returns)
