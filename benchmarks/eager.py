"""Everyday eager operations on small tensors, where dispatch is most of the cost."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.measure import Row


def mix(runtime: str) -> Callable[[], Any]:
    """Ten operations, ten times each, on 16 floats or 4×4."""
    library = importlib.import_module(runtime)
    values = np.random.default_rng(0).standard_normal((4, 4), np.float32)
    matrix, vector = library.tensor(values), library.tensor(values.ravel())
    weight = library.tensor(values.ravel(), requires_grad=True)

    def run() -> Any:
        for _ in range(10):
            results = [
                vector * 2.0,
                vector.relu(),
                matrix @ matrix,
                vector.sum(),
                vector[2:10],
                matrix.t(),
                vector.view(4, 4),
                vector > 0,
                matrix.softmax(-1),
            ]
            product = weight * vector
        return [*results, product.detach()]

    return run


def training_step(runtime: str) -> Callable[[], Any]:
    """Forward, backward and an update by hand, for a network of 4, 16 and 2 units."""
    library, random = importlib.import_module(runtime), np.random.default_rng(0)
    x, *weights = (
        library.tensor(random.standard_normal(shape, np.float32))
        for shape in [(8, 4), (16, 4), (16,), (2, 16), (2,)]
    )
    weights = [weight.requires_grad_() for weight in weights]
    linear = library.nn.functional.linear

    def step() -> Any:
        output = linear(linear(x, *weights[:2]).tanh(), *weights[2:])
        loss = ((output - x[:, :2]) ** 2).mean()
        loss.backward()
        with library.no_grad():
            for weight in weights:
                weight -= 0.01 * weight.grad
                weight.grad = None
        return loss.detach()

    return step


ROWS = [
    Row(name, partial(work, "tynx"), {"torch": partial(work, "torch")})
    for name, work in [("eager-mix", mix), ("eager-step-tiny", training_step)]
]
