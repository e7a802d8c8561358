"""Sharing tensors between ranks. They travel through the host, in flat buckets."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tynx import _dtypes
from tynx._engine.aliasing import assign
from tynx._engine.state import committing, no_grad
from tynx._engine.tensor import Tensor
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


def _exchange(tensors: Sequence[Tensor], share: Callable[[NDArray[Any]], object]) -> None:
    """Let `share` rewrite each flat bucket, and then write all the tensors at once."""
    writes = []
    for bucket in _buckets(tensors):
        parts = [download(tensor).reshape(-1) for tensor in bucket]
        flat = np.concatenate(parts, dtype=_wire_dtype(bucket[0]))
        share(flat)
        pieces = np.split(flat, np.cumsum([part.size for part in parts[:-1]], dtype=np.int64))
        for tensor, piece in zip(bucket, pieces, strict=True):
            value = upload(piece.reshape(tensor.shape), tensor.device)
            writes.append((tensor, value.to(tensor.dtype)))
    with no_grad(), committing():
        for tensor, value in writes:
            assign(tensor, value)


def _layout(tensors: Iterable[Tensor]) -> list[Any]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


def _reduce(communicator: Any, tensors: Sequence[Tensor], op: ReduceOp) -> None:
    def share(flat: NDArray[Any]) -> None:
        combine = getattr(mpi(), "SUM" if op is ReduceOp.AVG else op.name)
        communicator.Allreduce(mpi().IN_PLACE, flat, combine)
        if op is ReduceOp.AVG:
            flat /= communicator.size

    _exchange(tensors, share)


def _broadcast(call: str, tensors: Sequence[Tensor], src: int) -> None:
    if not 0 <= src < get_world_size():
        raise ValueError(f"{call}: expected a rank in [0, {get_world_size()}), got {src}")
    if (communicator := meet(call, (_layout(tensors), src))) is not None:
        _exchange(tensors, lambda flat: communicator.Bcast(flat, src))


def barrier() -> None:
    """Wait for every rank."""
    meet("barrier")


def all_reduce(tensor: Tensor, op: ReduceOp | str = ReduceOp.SUM) -> None:
    """Combine the ranks' tensors, in place. No gradient flows through it."""
    op = ReduceOp(op)
    if op is ReduceOp.AVG and not tensor.dtype.is_floating_point:
        raise TypeError(f"all_reduce: expected floats to average, got {tensor.dtype}")
    if (communicator := meet("all_reduce", (_layout([tensor]), op))) is not None:
        _reduce(communicator, [tensor], op)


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
    if (communicator := meet("average_gradients", _layout(params))) is None:
        return
    present = np.array([param.grad is not None for param in params], np.int32)
    communicator.Allreduce(mpi().IN_PLACE, present, mpi().MAX)
    grads = []
    for param, wanted in zip(params, present, strict=True):
        if wanted:
            if param.grad is None:
                param.grad = zeros_like(param)
            grads.append(param.grad)
    _reduce(communicator, grads, ReduceOp.AVG)
