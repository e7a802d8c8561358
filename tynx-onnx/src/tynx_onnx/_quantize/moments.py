"""What a weight's layers multiply it by: the mean and the second moments of those vectors."""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import NodeProto

from tynx_onnx._quantize.draft import Array, attribute
from tynx_onnx._quantize.layers import Weight

_MAX_SPAN = 2048
"""Terms further apart count as unrelated, which keeps time and memory linear in a wide layer."""
_ROWS_WANTED = 8192
_ROWS_AT_ONCE = 512


def _spans(terms: int) -> list[slice]:
    edges = np.linspace(0, terms, -(-terms // _MAX_SPAN) + 1).astype(int)
    return [slice(start, stop) for start, stop in pairwise(edges)]


def moment_bytes(weight: Weight) -> int:
    return 4 * weight.groups * weight.terms * (min(weight.terms, _MAX_SPAN) + _ROWS_AT_ONCE)


class Moments:
    """Sums over a sample of `rows` vectors, for each group. `seen` counts all of them."""

    def __init__(self, weight: Weight, feeds: int) -> None:
        self._weight, self._random = weight, np.random.default_rng(0)
        self._quota = -(-_ROWS_WANTED // feeds)
        self._pending: list[Array] = []
        self.rows = self.seen = 0
        self.spans = _spans(weight.terms)
        self.sums = np.zeros((weight.groups, weight.terms))
        sides = [span.stop - span.start for span in self.spans]
        self.products = [np.zeros((weight.groups, side, side), np.float32) for side in sides]

    def add(self, node: NodeProto, x: Array) -> None:
        weight = self._weight
        if weight.kind == "conv":
            vectors = _windows(node, x, weight.array.shape[2:])
            places = vectors.shape[: x.ndim - 1]
        else:
            vectors = x.reshape(-1, weight.terms)
            places = vectors.shape[:1]
        count = math.prod(places)
        chosen = self._random.choice(count, min(count, self._quota), replace=False)
        rows = vectors[np.unravel_index(chosen, places)].astype(np.float32)
        rows = rows.reshape(len(chosen), weight.groups, weight.terms)
        self._pending.append(rows[np.abs(rows).max((1, 2)) < 1e15])  # Squares must stay finite.
        self.seen += count
        if sum(map(len, self._pending)) >= _ROWS_AT_ONCE:
            self.settle()

    def settle(self) -> None:
        """Take in the vectors that were held back to be multiplied together."""
        if not self._pending:
            return
        rows = np.ascontiguousarray(np.concatenate(self._pending).swapaxes(0, 1))
        self._pending = []
        self.rows += rows.shape[1]
        self.sums += rows.sum(1)
        for span, products in zip(self.spans, self.products, strict=True):
            products += rows[..., span].swapaxes(1, 2) @ rows[..., span]


def _windows(node: NodeProto, x: Array, kernel: tuple[int, ...]) -> Array:
    """A view of a convolution's windows, as `[batch, *positions, channels, *kernel]`."""
    rank = len(kernel)
    dilations, strides = (attribute(node, name, [1] * rank) for name in ("dilations", "strides"))
    extents = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    pads = attribute(node, "pads", [0] * 2 * rank)
    if attribute(node, "auto_pad", b"").startswith(b"SAME"):  # Near enough for statistics.
        pads = [(extent - 1) // 2 for extent in extents] + [extent // 2 for extent in extents]
    if any(pads):
        x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    windows = sliding_window_view(x, extents, tuple(range(2, x.ndim)))
    steps = tuple(slice(None, None, step) for step in (1, 1, *strides, *dilations))
    return np.moveaxis(windows[steps], 1, rank + 1)
