"""ONNX Runtime's own operators on arrays. Several are forerunners of standard ones."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import tynx
from tynx import Tensor
from tynx.extend import primitives
from tynx.extend.arrays import transposed
from tynx_onnx._ir.values import Value
from tynx_onnx._operators import creation, indexing, linear, padding, selection, shapes
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.common import (
    MICROSOFT,
    as_float,
    axis_of,
    expect_rank,
)

lowers("GatherND", domain=MICROSOFT, moves=True)(indexing.gather_nd)
lowers("Pad", domain=MICROSOFT, moves=True)(padding.pad)
lowers("Trilu", domain=MICROSOFT, moves=True)(indexing.trilu)


@lowers("SampleOp", domain=MICROSOFT, moves=True)
@lowers("MemcpyFromHost", moves=True)
@lowers("MemcpyToHost", moves=True)
def unchanged(x: Tensor) -> Tensor:
    return x


@lowers("Scale")
def scaled(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return x * scale


@lowers("ExpandDims", domain=MICROSOFT, moves=True)
def expand_dims(x: Tensor, axis: int) -> Tensor:
    return shapes.unsqueeze(x, [axis])


@lowers("Range", domain=MICROSOFT)
def range_(ctx: Context, start: float, limit: float, delta: float = 1) -> Tensor:
    return creation.range_(ctx, start, limit, delta)


@lowers("Unique", domain=MICROSOFT, eager=True)
def unique(ctx: Context, x: Value) -> tuple[Tensor | NDArray[Any], ...]:
    values, _, inverse, counts = selection.unique(ctx, x, sorted=0)
    return values, inverse, counts


@lowers("UnfoldTensor", domain=MICROSOFT, moves=True)
def unfold(x: Tensor, *, size: int, dim: int = -1, step: int = 1) -> Tensor:
    return x.unfold(axis_of(dim, x.ndim), size, step)


@lowers("CDist", domain=MICROSOFT)
def distances(
    a: Tensor, b: Tensor, *, metric: Literal["sqeuclidean", "euclidean"] = "sqeuclidean"
) -> Tensor:
    expect_rank("A", a, 2)
    expect_rank("B", b, 2)
    squares = ((a * a).sum(1, True) + (b * b).sum(1) - 2 * (a @ transposed(b))).relu()
    return squares.sqrt() if metric == "euclidean" else squares


@lowers("SparseToDenseMatMul", domain=MICROSOFT)
def sparse_to_dense_mat_mul(
    a: Tensor, b: Tensor, *, alpha: float = 1.0, transA: int = 0, transB: int = 0
) -> Tensor:
    """A sparse initializer is dense once it is loaded."""
    return linear.gemm(a, b, alpha=alpha, transA=transA, transB=transB)


@lowers("MatMulInteger16", domain=MICROSOFT)
def mat_mul_integer_16(a: Tensor, b: Tensor) -> Tensor:
    is_unsigned = a.dtype == b.dtype == "uint16"
    return (a.long() @ b.long()).to(tynx.uint32 if is_unsigned else tynx.int32)


@lowers("Inverse", domain=MICROSOFT)
def inverse(x: Tensor) -> Tensor:
    return primitives.inverse(as_float(x)).to(x.dtype)


@lowers("DynamicTimeWarping", domain=MICROSOFT, eager=True)
def dynamic_time_warping(x: NDArray[Any]) -> NDArray[Any]:
    if x.ndim not in (2, 3) or x.shape[:-2] not in ((), (1,)):
        raise ValueError(f"expected costs of shape [m, n] or [1, m, n], got {list(x.shape)}")
    rows, columns = x.shape[-2:]
    costs = x.reshape(rows, columns)
    totals = np.full((rows + 1, columns + 1), np.inf, np.float32)
    totals[0, 0] = 0
    # 0 is a diagonal move, 1 a move down and 2 a move right, which also takes every tie.
    moves = np.zeros(totals.shape, np.int8)
    moves[0], moves[1:, 0] = 2, 1
    for diagonal in range(2, rows + columns + 1):
        i = np.arange(max(1, diagonal - columns), min(rows, diagonal - 1) + 1)
        j = diagonal - i
        both, down, right = totals[i - 1, j - 1], totals[i - 1, j], totals[i, j - 1]
        move = np.where((down < both) & (down < right), 1, 2 * ~((both < down) & (both < right)))
        moves[i, j], totals[i, j] = move, costs[i - 1, j - 1] + np.choose(move, (both, down, right))
    path, row, column = [], rows, columns
    while row or column:
        path.append((row - 1, column - 1))
        row, column = row - int(moves[row, column] != 2), column - int(moves[row, column] != 1)
    return np.array(path[::-1], np.int32).reshape(-1, 2).T


def _murmur(keys: NDArray[np.uint8], seed: int) -> NDArray[np.uint32]:
    """Appleby's MurmurHash3_x86_32 of each row of bytes."""

    def rotated(words: Any, bits: int) -> Any:
        return words << bits | words >> 32 - bits

    length = keys.shape[1]
    words = np.pad(keys, ((0, 0), (0, -length % 4))).view("<u4")
    state: Any = np.full(len(keys), seed % 2**32, np.uint32)
    for index, word in enumerate((rotated(words * 0xCC9E2D51, 15) * 0x1B873593).T):
        state ^= word
        if index < length // 4:
            state = rotated(state, 13) * 5 + 0xE6546B64
    state ^= length
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor
    hashes: NDArray[np.uint32] = state
    return hashes


@lowers("MurmurHash3", domain=MICROSOFT, eager=True)
def murmur_hash(x: NDArray[Any], *, positive: int = 1, seed: int = 0) -> NDArray[Any]:
    if x.dtype != object:
        hashes = _murmur(np.frombuffer(x.tobytes(), np.uint8).reshape(-1, x.itemsize), seed)
    else:
        keys, hashes = [text.encode() for text in x.flat], np.empty(x.size, np.uint32)
        lengths = np.array(list(map(len, keys)), int)
        for length in np.unique(lengths).tolist():
            alike = np.flatnonzero(lengths == length)
            joined = np.frombuffer(b"".join(keys[at] for at in alike), np.uint8)
            hashes[alike] = _murmur(joined.reshape(len(alike), length), seed)
    return hashes.view(np.uint32 if positive else np.int32).reshape(x.shape)
