"""Data-parallel training over MPI. Start a script with `mpiexec -n N`; the `mpi` extra provides it.

Until `init_process_group` is called there is one rank, and every collective does nothing.
"""

from tynx.distributed._collectives import (
    ReduceOp,
    all_reduce,
    average_gradients,
    barrier,
    broadcast,
    broadcast_parameters,
)
from tynx.distributed._group import (
    destroy_process_group,
    get_rank,
    get_world_size,
    init_process_group,
    is_initialized,
)

__all__ = [
    "ReduceOp",
    "all_reduce",
    "average_gradients",
    "barrier",
    "broadcast",
    "broadcast_parameters",
    "destroy_process_group",
    "get_rank",
    "get_world_size",
    "init_process_group",
    "is_initialized",
]
