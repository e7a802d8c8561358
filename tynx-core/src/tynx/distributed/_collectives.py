"""Sharing tensors between ranks. They travel through the host, in flat buckets."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tynx import _dtypes
from tynx._engine.aliasing import assign
from tynx._engine.state import committing, current, no_grad
from tynx._engine.tensor import Tensor
from tynx._engine.tracing import graph_break, guard_value, on_host
from tynx._engine.transfer import download, upload
from tynx._ops.creation import zeros_like
from tynx.distributed._group import get_world_size, meet, mpi
from tynx.nn.module import Module

BUCKET_BYTES = 32 * 2**20


class ReduceOp(enum.StrEnum):
    """How `all_reduce` combines the ranks' values."""

    SUM = "sum"
    AVG = "avg"
    MIN = "min"
    MAX = "max"


def _wire_dtype(tensor: Tensor) -> str:
    """MPI has no 16-bit floats."""
    narrow = tensor.dtype.is_floating_point and tensor.dtype.itemsize == 2
    return "float32" if narrow else "int32" if tensor.dtype is _dtypes.bool_ else str(tensor.dtype)


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    for dtype in sorted(set(map(_wire_dtype, tensors))):
        bucket: list[Tensor] = []
        size = 0
        for tensor in tensors:
            if _wire_dtype(tensor) == dtype:
                bucket.append(tensor)
                size += tensor.numel() * np.dtype(dtype).itemsize
                if size >= BUCKET_BYTES:
                    yield bucket
                    bucket, size = [], 0
        if bucket:
            yield bucket


def _exchanged(tensors: Sequence[Tensor], share: Callable[[NDArray[Any]], object]) -> list[Tensor]:
    """New tensors, of what `share` makes of each flat bucket."""
    results = {}
    for bucket in _buckets(tensors):
        parts = [download(tensor).reshape(-1) for tensor in bucket]
        flat = np.concatenate(parts, dtype=_wire_dtype(bucket[0]))
        share(flat)
        pieces = np.split(flat, np.cumsum([part.size for part in parts[:-1]], dtype=np.int64))
        for tensor, piece in zip(bucket, pieces, strict=True):
            results[id(tensor)] = upload(piece.reshape(tensor.shape), tensor.device).to(
                tensor.dtype
            )
    return [results[id(tensor)] for tensor in tensors]


def _write(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    with no_grad(), committing():
        for tensor, value in zip(tensors, values, strict=True):
            assign(tensor, value)


def _layout(tensors: Iterable[Tensor]) -> list[Any]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


def _reduced(communicator: Any, tensors: Sequence[Tensor], op: ReduceOp) -> list[Tensor]:
    def share(flat: NDArray[Any]) -> None:
        combine = getattr(mpi(), "SUM" if op is ReduceOp.AVG else op.name)
        communicator.Allreduce(mpi().IN_PLACE, flat, combine)
        if op is ReduceOp.AVG:
            flat /= communicator.size

    return _exchanged(tensors, share)


@dataclass(frozen=True)
class _Reduction:
    op: ReduceOp

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        communicator = meet("all_reduce", (_layout(tensors), self.op))
        return tensors if communicator is None else _reduced(communicator, tensors, self.op)


@dataclass(frozen=True)
class _Broadcast:
    call: str
    src: int

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if (communicator := meet(self.call, (_layout(tensors), self.src))) is None:
            return tensors
        return _exchanged(tensors, lambda flat: communicator.Bcast(flat, self.src))


@dataclass(frozen=True)
class _Averaging:
    layout: tuple[Any, ...]
    present: tuple[bool, ...]

    def agree(self) -> tuple[Any, tuple[bool, ...]]:
        """The communicator, and the parameters for which any rank has a gradient."""
        communicator, wanted = meet("average_gradients", self.layout), np.array(self.present, "i4")
        if communicator is not None:
            communicator.Allreduce(mpi().IN_PLACE, wanted, mpi().MAX)
        return communicator, tuple(map(bool, wanted))

    def __call__(self, grads: Sequence[Tensor]) -> Sequence[Tensor]:
        communicator, wanted = self.agree()
        if wanted != self.present:
            raise RuntimeError(
                "average_gradients: expected all ranks to have gradients for the same parameters "
                "in a function compiled with fullgraph=True, but another rank has more"
            )
        return grads if communicator is None else _reduced(communicator, grads, ReduceOp.AVG)


def _share(
    action: Callable[[Sequence[Tensor]], Sequence[Tensor]], tensors: Sequence[Tensor]
) -> None:
    guard_value(get_world_size)
    if get_world_size() > 1:
        _write(tensors, on_host(action, tensors))


def _broadcast(call: str, tensors: Sequence[Tensor], src: int) -> None:
    if not 0 <= src < get_world_size():
        raise ValueError(f"{call}: expected a rank in [0, {get_world_size()}), got {src}")
    _share(_Broadcast(call, src), tensors)


def barrier() -> None:
    """Wait for every rank."""
    meet("barrier")


def all_reduce(tensor: Tensor, op: ReduceOp | str = ReduceOp.SUM) -> None:
    """Combine the ranks' tensors, in place. No gradient flows through it."""
    op = ReduceOp(op)
    if op is ReduceOp.AVG and not tensor.dtype.is_floating_point:
        raise TypeError(f"all_reduce: expected floats to average, got {tensor.dtype}")
    _share(_Reduction(op), [tensor])


def broadcast(tensor: Tensor, src: int = 0) -> None:
    """Overwrite a tensor with that of the rank `src`."""
    _broadcast("broadcast", [tensor], src)


def broadcast_parameters(model: Module, src: int = 0) -> None:
    """Give every rank the parameters and buffers of the rank `src`."""
    _broadcast("broadcast_parameters", [*model.parameters(), *model.buffers()], src)


def broadcast_buffers(model: Module) -> None:
    """Give every rank the first one's batch-norm statistics, which each has kept for itself."""
    _broadcast("broadcast_buffers", list(model.buffers()), 0)


def average_gradients(parameters: Module | Iterable[Tensor]) -> None:
    """Replace each gradient by its mean over the ranks. Call it after `backward`, before clipping.

    A gradient that only some ranks have counts as zero on the others.
    """
    params = list(parameters.parameters() if hasattr(parameters, "parameters") else parameters)
    present = tuple(param.grad is not None for param in params)
    averaging, trace = _Averaging(tuple(_layout(params)), present), current.trace
    # A graph cannot make a gradient that only another rank turns out to have.
    is_whole = all(has or not p.requires_grad for p, has in zip(params, present, strict=True))
    if get_world_size() == 1 or (trace is not None and (trace.strict or is_whole)):
        _share(averaging, [param.grad for param in params if param.grad is not None])
        return
    graph_break("averaging gradients that some parameters lack, unless fullgraph=True")
    communicator, wanted = averaging.agree()
    grads = []
    for param in itertools.compress(params, wanted):
        if param.grad is None:
            param.grad = zeros_like(param)
        grads.append(param.grad)
    _write(grads, _reduced(communicator, grads, ReduceOp.AVG))
