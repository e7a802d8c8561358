"""Joining the MPI job, and ending all of it when one rank fails."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import time
import zlib
from types import TracebackType
from typing import Any

import numpy as np

from tynx import _devices
from tynx._engine.tracing import graph_break

_LAUNCHER_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_ENDING = "the end of the program"
_CALL_BYTES = 64

_communicator: Any = None


def mpi() -> Any:
    """mpi4py's `MPI` module. Importing it joins the job."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            "tynx.distributed needs mpi4py and an MPI library; install tynx[mpi]: pip install "
            f'".[mpi]" in a clone of tynx ({error})'
        ) from error
    return MPI


def init_process_group(backend: str = "mpi") -> None:
    """Join the other ranks. From now on, an exception or an early exit on one ends them all.

    Ranks on one machine divide its cores, unless `TYNX_NUM_THREADS` is set.
    """
    global _communicator
    if backend != "mpi":
        raise ValueError(f'init_process_group: expected the backend "mpi", got {backend!r}')
    if _communicator is not None:
        return
    world = mpi().COMM_WORLD
    launched = max(int(os.environ.get(name, "1")) for name in _LAUNCHER_SIZES)
    if launched > world.size:
        raise RuntimeError(
            f"mpiexec started {launched} ranks, but MPI sees {world.size}: mpiexec and the library "
            "that mpi4py loaded come from different MPI installations"
        )
    _communicator = world.Dup()
    neighbours = world.Split_type(mpi().COMM_TYPE_SHARED)
    if neighbours.size > 1 and "TYNX_NUM_THREADS" not in os.environ:
        share = max((os.cpu_count() or 1) // neighbours.size, 1)
        _devices.set_num_threads(min(share, _devices.get_num_threads()))
    neighbours.Free()
    report = sys.excepthook

    def fail(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        report(kind, error, trace)
        _abort()

    sys.excepthook = fail
    atexit.register(_leave, os.getpid())


def _abort() -> None:
    if get_world_size() > 1:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        time.sleep(0.2)  # The launcher drops the output that it has not yet passed on.
        _communicator.Abort(1)


def _leave(process: int) -> None:
    if process == os.getpid() and _communicator is not None and not mpi().Is_finalized():
        try:
            destroy_process_group()
        except RuntimeError as error:
            print(f"tynx.distributed: {error}", file=sys.stderr)
            _abort()


def destroy_process_group() -> None:
    """Wait for the other ranks, and leave. The end of the program does this too."""
    global _communicator
    meet(_ENDING)
    if _communicator is not None:
        _communicator.Free()
    _communicator = None


def is_initialized() -> bool:
    """Whether `init_process_group` has been called."""
    return _communicator is not None


def get_rank() -> int:
    """This process's number, from 0."""
    return 0 if _communicator is None else int(_communicator.rank)


def get_world_size() -> int:
    """How many processes there are."""
    return 1 if _communicator is None else int(_communicator.size)


def meet(call: str, operands: object = None) -> Any:
    """Wait for every rank to reach this call, and give the communicator, or None for one rank.

    MPI hangs or mixes up data when ranks disagree, so they first compare what they are about to do.
    """
    if get_world_size() == 1:
        return None
    graph_break(f"tynx.distributed's {call}; call it between two compiled functions")
    mine = f"{zlib.crc32(repr(operands).encode()):08x}{call}".encode().ljust(_CALL_BYTES)
    everyone = np.empty((get_world_size(), _CALL_BYTES), np.uint8)
    _communicator.Allgather(np.frombuffer(mine[:_CALL_BYTES], np.uint8), everyone)
    for rank, row in enumerate(everyone):
        if (theirs := row.tobytes()) != mine[:_CALL_BYTES]:
            other = theirs[8:].decode().strip()
            other += " with other shapes, dtypes or arguments" if other == call else ""
            raise RuntimeError(f"rank {get_rank()} reached {call}, but rank {rank} reached {other}")
    return _communicator


def gather_objects(call: str, value: Any) -> list[Any]:
    """Each rank's small Python value, in the order of the ranks."""
    communicator = meet(call)
    return [value] if communicator is None else list(communicator.allgather(value))
