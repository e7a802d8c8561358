"""Python's `multiprocessing`, under the name by which scripts import it.

A tensor reaches another process as a copy. To train in several, use `tynx.distributed`.
"""

from multiprocessing import (
    Event,
    Pipe,
    Pool,
    Process,
    Queue,
    cpu_count,
    get_context,
    get_start_method,
    set_start_method,
)

__all__ = [
    "Event",
    "Pipe",
    "Pool",
    "Process",
    "Queue",
    "cpu_count",
    "get_context",
    "get_start_method",
    "set_start_method",
]
