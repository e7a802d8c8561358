"""`enable_profiling`: a Chrome trace of a session's runs. `tynx.profiler` looks inside one."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Trace:
    def __init__(self, prefix: str) -> None:
        self.start_ns = time.time_ns()
        self._path = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}.json"
        self._events: list[dict[str, Any]] = []

    def timed(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        start = time.time_ns()
        result = function(*args)
        span = {"ts": (start - self.start_ns) // 1000, "dur": (time.time_ns() - start) // 1000}
        place = {"pid": os.getpid(), "tid": threading.get_native_id()}
        self._events.append({"cat": "Session", "name": name, "ph": "X", "args": {}} | span | place)
        return result

    def write(self) -> str:
        Path(self._path).write_text(json.dumps(self._events), encoding="utf-8")
        return self._path
