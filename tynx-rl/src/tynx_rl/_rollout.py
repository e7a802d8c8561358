"""Storage for the steps between two on-policy updates."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tynx
from tynx import Tensor
from tynx_rl._updates import gae

_PER_ENVIRONMENT = ("reward", "terminated", "truncated", "value", "log_prob", "final_value")


class Rollout(NamedTuple):
    """Samples on axis 0 of each tensor. `masks` is None unless masks were added."""

    observations: Tensor
    actions: Tensor
    log_probs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor
    masks: Tensor | None


def _on_host(value: Any) -> NDArray[Any]:
    """A copy, because environments reuse their arrays."""
    array = np.array(value.detach().numpy() if isinstance(value, Tensor) else value)
    return array.astype(np.float32) if array.dtype == np.float64 else array


class RolloutBuffer:
    """Collects steps of parallel environments on the host, and serves them as shuffled batches.

    `add` each step, `finish` with the values of the next observations, and iterate over `batches`.
    The next `add` starts a new rollout.
    """

    def __init__(
        self, *, gamma: float = 0.99, lam: float = 0.95, device: str | None = None
    ) -> None:
        self.gamma, self.lam, self.device = gamma, lam, device
        self._steps: list[dict[str, NDArray[Any]]] = []
        self._finished: Rollout | None = None

    def __len__(self) -> int:
        """The number of samples: steps times environments."""
        if self._finished is not None:
            return len(self._finished.values)
        return sum(len(step["reward"]) for step in self._steps)

    def add(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        *,
        value: Any,
        log_prob: Any,
        final_value: Any = None,
        mask: Any = None,
    ) -> None:
        """Add one step: arrays or tensors with the environments on axis 0.

        `final_value` is the value of the last observation of each episode that was truncated, from
        which its return is estimated. Its other entries are ignored.
        """
        given = {"observation": observation, "action": action, "reward": reward, "value": value}
        given |= {"terminated": terminated, "truncated": truncated, "log_prob": log_prob}
        given |= {"final_value": value if final_value is None else final_value, "mask": mask}
        step = {name: _on_host(each) for name, each in given.items() if each is not None}
        shapes = {name: each.shape for name, each in step.items()}
        count = shapes["observation"][:1]
        if not count or any(
            (shape if name in _PER_ENVIRONMENT else shape[:1]) != count
            for name, shape in shapes.items()
        ):
            raise ValueError(
                "RolloutBuffer.add: expected the environments on axis 0, and one number each in "
                f"{', '.join(_PER_ENVIRONMENT)}; got {shapes}"
            )
        if self._steps and shapes != (first := {k: x.shape for k, x in self._steps[0].items()}):
            raise ValueError(f"RolloutBuffer.add: expected the shapes {first}, got {shapes}")
        cut_short = step["truncated"].astype(bool) & ~step["terminated"].astype(bool)
        if final_value is None and cut_short.any():
            raise ValueError(
                "RolloutBuffer.add: an episode was truncated, so pass final_value, the value of "
                "its last observation; or count it as terminated"
            )
        self._steps.append(step)
        self._finished = None

    def finish(self, last_value: Any) -> Rollout:
        """Compute advantages and returns, given the values of the next observations."""
        if not self._steps:
            raise RuntimeError("RolloutBuffer.finish: no step has been added")
        last, expected = _on_host(last_value), self._steps[0]["value"].shape
        if last.shape != expected:
            raise ValueError(
                f"RolloutBuffer.finish: expected the shape {expected}, got {last.shape}"
            )
        steps = {
            name: tynx.from_numpy(
                np.stack([step[name] for step in self._steps]), device=self.device
            )
            for name in self._steps[0]
        }
        values, truncated = steps["value"], steps["truncated"].bool()
        following = tynx.cat([values[1:], tynx.from_numpy(last[None]).to(values)])
        following = tynx.where(truncated, steps["final_value"], following)
        estimates = gae(
            steps["reward"],
            values,
            following,
            steps["terminated"],
            truncated,
            gamma=self.gamma,
            lam=self.lam,
        )
        fields = steps["observation"], steps["action"], steps["log_prob"], values, *estimates
        flat: list[Any] = [
            x if x is None else x.flatten(0, 1) for x in (*fields, steps.get("mask"))
        ]
        self._steps, self._finished = [], Rollout(*flat)
        return self._finished

    def batches(
        self, batch_size: int, generator: tynx.Generator | None = None
    ) -> Iterator[Rollout]:
        """Every sample once, in a new random order. The last batch may be smaller."""
        rollout = self._finished
        if rollout is None:
            raise RuntimeError("RolloutBuffer.batches: call finish first")
        if batch_size < 1:
            raise ValueError(f"RolloutBuffer.batches: expected a positive size, got {batch_size}")
        order = tynx.randperm(len(self), generator=generator, device=self.device)
        return (
            Rollout._make(x if x is None else x.index_select(0, rows) for x in rollout)
            for rows in order.split(batch_size)
        )
