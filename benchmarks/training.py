"""The training workloads, each written once for both tynx and PyTorch.

A runtime is "tynx" (captured), "tynx-eager", "torch" or "torch.compile". A step is zero_grad,
forward, loss, backward, Adam and `loss.item()`.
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

    run = library.compile(step, fullgraph=True) if runtime == "tynx" else step
    return lambda: float(run(*batch).item())


def _seeded(library: Any, module: Any, seed: int) -> Any:
    """Give a module the same weights in either library."""
    random = np.random.default_rng(seed)
    weights = {
        name: library.from_numpy(0.1 * random.standard_normal(tuple(value.shape), np.float32))
        for name, value in module.state_dict().items()
    }
    module.load_state_dict(weights)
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


def minilm(runtime: str) -> Callable[[], float]:
    library = _library(runtime)
    is_ours = runtime.startswith("tynx")
    if is_ours:
        model = library.load(models.path("minilm"), trainable="auto")
    else:
        from benchmarks import torch_models

        model = torch_models.minilm()
    head = _seeded(library, library.nn.Linear(384, 4), 2)
    labels = np.random.default_rng(1).integers(4, size=8)

    def loss_of(ids: Any, mask: Any, types: Any, labels: Any) -> Any:
        result = model(input_ids=ids, attention_mask=mask, token_type_ids=types)
        hidden = result if is_ours else result.last_hidden_state
        return library.nn.functional.cross_entropy(head(hidden.mean(1)), labels)

    parameters = [*model.parameters(), *head.parameters()]
    return _stepper(runtime, parameters, loss_of, *make_feed("minilm", 8, 64).values(), labels)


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
