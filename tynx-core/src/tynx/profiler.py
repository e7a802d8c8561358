"""Where the time of a Session or a compiled function goes, by fused step."""

from __future__ import annotations

import json
import os
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tynx._engine.state import using
from tynx.backend import Buffer, Executable, StepTiming

__all__ = ["Profile", "profile"]


@dataclass(frozen=True)
class Profile:
    """The fused steps of one call, in the order that they ran. It prints as a table."""

    steps: Sequence[StepTiming]

    @property
    def seconds(self) -> float:
        """The time of all steps."""
        return sum(step.seconds for step in self.steps)

    def table(self, limit: int | None = 25, group: bool = True) -> str:
        """The slowest steps first. With `group`, the steps of one name share a row."""
        rows: dict[Any, list[StepTiming]] = {}
        for index, step in enumerate(self.steps):
            rows.setdefault(step.name if group else index, []).append(step)
        ordered = sorted(rows.values(), key=lambda steps: -Profile(steps).seconds)
        lines = [f"{'ms':>9} {'share':>6} {'GFLOP/s':>8} {'count':>5}  step"]
        for steps in ordered[:limit]:
            where = f"  [{steps[0].label}]" if len(steps) == 1 and steps[0].label else ""
            lines.append(self._row(steps, steps[0].name + where))
        if limit is not None and len(ordered) > limit:
            lines.append(self._row([s for steps in ordered[limit:] for s in steps], "the others"))
        return "\n".join([*lines, self._row(self.steps, "total")])

    def _row(self, steps: Sequence[StepTiming], title: str) -> str:
        seconds, flops = Profile(steps).seconds, sum(step.flops for step in steps)
        rate = f"{flops / seconds / 1e9:.1f}" if flops and seconds else ""
        share = seconds / self.seconds if self.seconds else 0
        return f"{seconds * 1e3:9.3f} {share:6.1%} {rate:>8} {len(steps):5}  {title}"

    def __str__(self) -> str:
        return self.table()

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the steps, end to end, as a trace that Perfetto and chrome://tracing open."""
        events, start = [], 0.0
        for step in self.steps:
            details = {"label": step.label, "GFLOP/s": step.flops / (step.seconds or 1) / 1e9}
            span = {"ts": start * 1e6, "dur": step.seconds * 1e6}
            events.append(
                {"name": step.name, "ph": "X", "pid": 0, "tid": 0, "args": details} | span
            )
            start += step.seconds
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")


def profile(function: Callable[..., Any], /, *args: Any, repeat: int = 5, **kwargs: Any) -> Profile:
    """Call `function` once, and time each graph that it replays: the median of `repeat` runs.

    The timed runs commit nothing, so a training step still updates its weights once.
    """
    if repeat < 1:
        raise ValueError(f"profile: expected repeat to be 1 or more, got {repeat}")
    steps: list[StepTiming] = []

    def measure(executable: Executable, inputs: Sequence[Buffer]) -> None:
        run = getattr(executable, "profile", None)
        if run is None:
            raise RuntimeError("profile: this backend's graphs have no profile method")
        run(inputs)  # Packs weights and warms caches.
        for timings in zip(*(run(inputs) for _ in range(repeat)), strict=True):
            name, label, _, flops = timings[0]
            steps.append(StepTiming(name, label, statistics.median(t[2] for t in timings), flops))

    with using(observer=measure):
        function(*args, **kwargs)
    if not steps:
        raise RuntimeError(
            "profile: expected a Session or a compiled function, but the call replayed no graph"
        )
    return Profile(steps)
