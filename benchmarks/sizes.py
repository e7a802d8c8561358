"""Rows for sizes that change with every call."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.measure import Row


def varying_step(runtime: str) -> Callable[[], float]:
    """A training step of one small transformer layer, on 200 lengths in turn."""
    import tynx

    tynx.manual_seed(0)
    model = tynx.nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
    optimizer = tynx.optim.Adam(model.parameters(), lr=1e-4)

    def step(x: Any) -> Any:
        optimizer.zero_grad()
        loss = (model(x) - x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    run = tynx.compile(step, fullgraph=True) if runtime == "tynx" else step
    lengths = np.random.default_rng(0).permutation(200) + 4
    batches = itertools.cycle([tynx.randn(4, int(length), 64) for length in lengths])
    return lambda: float(run(next(batches)).item())


ROWS = [
    Row(
        "step-lengths",
        partial(varying_step, "tynx"),
        {"tynx-eager": partial(varying_step, "tynx-eager")},
        tolerance=1e-3,
    )
]
