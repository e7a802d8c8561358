"""How a file encodes its quantised weights, and the way between their codes and real numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

import tynx
from tynx import Tensor
from tynx_onnx._ir.dtypes import FLOATS, bits
from tynx_onnx._ir.graph import OnnxNode, Stored
from tynx_onnx._ir.values import Known, Narrow, Value, as_tensor
from tynx_onnx._training.flow import Flow

_Array: TypeAlias = NDArray[Any]
Reader: TypeAlias = Callable[[str], _Array | None]
"""Gives the value of a tensor that depends on no input."""

PACKED_INPUT = {"MatMulNBits": 1, "GatherBlockQuantized": 0}
_GREATEST_INT32 = 2**31 - 128  # That float32 can hold.

# For an input that takes codes: where its scale and zero point are, and the axis that they run on.
_OPERANDS: dict[tuple[str, int], tuple[int, int, int]] = {
    ("DynamicQuantizeMatMul", 1): (2, 3, -1),
    ("MatMulIntegerToFloat", 1): (3, 5, -1),
    ("QGemm", 3): (4, 5, -1),
    ("QLinearAdd", 0): (1, 2, 0),
    ("QLinearAdd", 3): (4, 5, 0),
    ("QLinearConv", 3): (4, 5, 0),
    ("QLinearMatMul", 0): (1, 2, 0),
    ("QLinearMatMul", 3): (4, 5, -1),
    ("QLinearMul", 0): (1, 2, 0),
    ("QLinearMul", 3): (4, 5, 0),
    **{("QLinearConcat", at): (at + 1, at + 2, 0) for at in range(2, 50, 3)},
    **{("QEmbedLayerNormalization", at): (at + 6, at + 11, 0) for at in range(2, 7)},
}
_BIASES = {("QLinearConv", 8), ("QGemm", 6)}
MOVES = ("Gather", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


class Encoding(NamedTuple):
    """A weight is `(code - zero) * scale`, for a whole `code` from `low` to `high`."""

    shape: tuple[int, ...]
    """Of the weight, which is the stored tensor's unless its codes are packed."""
    grid: tuple[int, ...]
    """The same elements, with blocks on an axis of their own: `scale` broadcasts to this."""
    scale: Known
    zero: Known
    low: int
    high: int
    packed_bits: int = 0
    scale_name: str = ""
    """For a new layer, whose range nobody knows yet: the stored scale that follows its weights."""

    def decoded(self, stored: _Array) -> _Array:
        if self.packed_bits:
            rows = stored.reshape(math.prod(self.shape[:-1]), -1)
            stored = _unpacked(rows, self.packed_bits)[:, : self.shape[-1]]
        steps = stored.astype(np.float32).reshape(self.grid) - self.zero.array
        return np.asarray(steps * self.scale.array).reshape(self.shape)

    def scale_for(self, master: Tensor) -> Tensor:
        if self.scale_name:
            return (master.detach().float().abs().max() / self.high).clamp(min=1e-30)
        return as_tensor(self.scale, master.device)

    def codes(self, master: Tensor) -> Tensor:
        """The nearest codes, as floats whose gradient passes straight through.

        It does so beyond the range too, or a weight that once left it could never come back.
        """
        scale, zero = self.scale_for(master), as_tensor(self.zero, master.device)
        steps = master.float().reshape(self.grid) / tynx.where(scale == 0, 1, scale)
        fixed = steps.detach()
        nearest = (fixed.round() + zero).clamp(self.low, self.high)
        return (nearest - (fixed - steps)).reshape(self.shape)

    def rounded(self, master: Tensor) -> Tensor:
        """The weight as the file would hold it."""
        steps = self.codes(master).reshape(self.grid) - as_tensor(self.zero, master.device)
        return (steps * self.scale_for(master)).reshape(self.shape)

    def in_file(self, master: Tensor, entry: Stored) -> Value:
        """What the stored tensor would hold. Packed bytes have their first code lowest."""
        if not self.packed_bits:
            return Narrow(self.codes(master), entry.dtype)
        shape = entry.shape
        rows, count = math.prod(self.shape[:-1]), 8 // self.packed_bits
        codes = self.codes(master.detach()).reshape(rows, -1)
        codes = tynx.nn.functional.pad(
            codes, (0, math.prod(shape) // rows * count - codes.shape[1])
        )
        places = [float(1 << shift) for shift in range(0, 8, self.packed_bits)]
        fields = codes.reshape(-1, count) * tynx.tensor(places, device=master.device)
        return fields.sum(1).to(tynx.uint8).reshape(shape)


def following(shape: tuple[int, ...], scale_name: str) -> Encoding:
    """Symmetric int8, with one scale that always covers the greatest weight."""
    unused, zero = Known(np.ones((), np.float32)), Known(np.zeros((), np.float32))
    return Encoding(shape, shape, unused, zero, -127, 127, scale_name=scale_name)


class _Site(NamedTuple):
    """A node that reads the codes, and the nodes that moved them on their way to it."""

    node: OnnxNode
    position: int
    moves: tuple[OnnxNode, ...]


class _Unknown(Exception):
    """The scale or zero point is computed from the data, or is of a form that isn't understood."""


def find_encodings(flow: Flow, stored: Mapping[str, Stored], read: Reader) -> dict[str, Encoding]:
    found = {}
    for name, entry in stored.items():
        if "int" not in entry.dtype or entry.dtype.endswith("64") or 0 in entry.shape:
            continue
        # A packed reader decides, since only it says how the bytes are laid out.
        for site in sorted(
            _sites(flow, name, ()), key=lambda s: s.node.op_type not in PACKED_INPUT
        ):
            try:
                found[name] = _Finder(flow, entry, read).encoding(site)
                break
            except _Unknown:
                continue
    return found


def _sites(flow: Flow, name: str, moves: tuple[OnnxNode, ...]) -> Iterator[_Site]:
    for edge in flow.leaving[name]:
        if edge.node.op_type in MOVES and edge.position == 0 and len(moves) < 4:
            yield from _sites(flow, edge.target, (*moves, edge.node))
        elif edge.position is not None:
            yield _Site(edge.node, edge.position, moves)


class _Finder:
    def __init__(self, flow: Flow, entry: Stored, read: Reader) -> None:
        self._flow, self._entry, self._read = flow, entry, read

    def encoding(self, site: _Site) -> Encoding:
        node, place = site.node, (site.node.op_type, site.position)
        attributes = node.attributes
        if place == ("DequantizeLinear", 0):
            scale, zero = self._input(node, 1), self._input(node, 2, 0)
            block = attributes.get("block_size", 0)
            return self._plain(site, scale, zero, attributes.get("axis", 1), block)
        if place in _OPERANDS:
            at_scale, at_zero, axis = _OPERANDS[place]
            axis = 0 if attributes.get("transB") else axis
            return self._plain(
                site, self._input(node, at_scale), self._input(node, at_zero, 0), axis
            )
        if place in _BIASES:
            return self._plain(site, self._input(node, 1) * self._input(node, 4), np.zeros(()), -1)
        if place in (("MatMulInteger", 1), ("ConvInteger", 1)):
            axis = 0 if node.op_type == "ConvInteger" else -1
            return self._plain(site, self._later_scale(node), self._input(node, 3, 0), axis)
        if place == ("Cast", 0):
            return self._spelled_out(site)
        if place == ("MatMulNBits", 1) and not site.moves:
            return self._product_blocks(node)
        if place == ("GatherBlockQuantized", 0) and not site.moves:
            return self._table_blocks(site)
        raise _Unknown

    def _value(self, name: str) -> _Array:
        value = self._read(name)
        if value is None:
            raise _Unknown
        return value

    def _input(self, node: OnnxNode, position: int, default: float | None = None) -> _Array:
        name = "".join(node.inputs[position : position + 1])
        if not name and default is not None:
            return np.full((), default, np.float32)
        return self._value(name).astype(np.float32)

    def _next(self, name: str, op_type: str) -> tuple[OnnxNode, str]:
        """A node of this type that reads the value, and its other operand."""
        for edge in self._flow.leaving[name]:
            if edge.node.op_type == op_type:
                return edge.node, edge.node.inputs[-1 if edge.position == 0 else 0]
        raise _Unknown

    def _later_scale(self, product: OnnxNode) -> _Array:
        """Integer sums are cast, then multiplied by the weight's scale times the data's."""
        _, scales = self._next(self._next(product.outputs[0], "Cast")[0].outputs[0], "Mul")
        for name in (scales, *(edge.source for edge in self._flow.entering[scales])):
            if (value := self._read(name)) is not None and value.dtype.name in FLOATS:
                return value.astype(np.float32)
        raise _Unknown

    def _spelled_out(self, site: _Site) -> Encoding:
        """`(Cast(codes) - zero) * scale`, as opsets without a scale for each column have it."""
        name, zero = site.node.outputs[0], np.zeros((), np.float32)
        if any(edge.node.op_type == "Sub" for edge in self._flow.leaving[name]):
            shift, offset = self._next(name, "Sub")
            name, zero = shift.outputs[0], self._value(offset).astype(np.float32)
        scale = self._value(self._next(name, "Mul")[1]).astype(np.float32)
        if bits(self._entry.dtype) > 8 or len(self._entry.shape) < 2:
            raise _Unknown
        return self._plain(site, scale, zero, int(np.argmax(scale.shape or (1,))) - scale.ndim)

    def _plain(
        self, site: _Site, scale: _Array, zero: _Array, axis: int, block: int = 0
    ) -> Encoding:
        shape, dtype = self._entry.shape, self._entry.dtype
        count = 1 << bits(dtype)
        low, high = (0, count - 1) if dtype.startswith("u") else (-count // 2, count // 2 - 1)
        high = min(high, _GREATEST_INT32)
        if bits(dtype) == 8:
            # A file may keep to 7 bits, or leave out -128, for the sake of some CPUs' arithmetic.
            codes = self._value(self._entry.name)
            least, greatest = int(codes.min()), int(codes.max())
            if dtype == "int8" and max(-least, greatest) in (63, 64) and len(shape) > 1:
                low, high = -64, 64
            elif dtype == "int8" and least > low:
                low += 1
        if scale.size == zero.size == 1:
            return _encoding(shape, shape, scale.reshape(()), zero.reshape(()), low, high)
        for move in reversed(site.moves):
            if move.op_type == "Transpose" and not block and -len(shape) <= axis < len(shape):
                axis = move.attributes.get("perm", range(len(shape))[::-1])[axis]
            elif move.op_type == "Gather" and move.attributes.get("axis", 0) == 0:
                if block or not -len(shape) < axis < 0:
                    raise _Unknown
            elif move.op_type != "Identity":
                raise _Unknown
        if not -len(shape) <= axis < len(shape):
            raise _Unknown
        if block:
            return _in_blocks(shape, scale, zero, axis % len(shape), block, low, high)
        if not {scale.size, zero.size} <= {1, shape[axis]}:
            raise _Unknown
        along = [-1 if index == axis % len(shape) else 1 for index in range(len(shape))]
        return _encoding(shape, shape, scale.reshape(along), zero.reshape(along), low, high)

    def _packed_zeros(self, node: OnnxNode, scale: _Array, width: int) -> _Array:
        if not "".join(node.inputs[3:4]):
            return np.full((), 1 << (width - 1), np.float32)
        zero = self._value(node.inputs[3])
        if zero.dtype == np.uint8:
            zero = _unpacked(zero.reshape(scale.size // scale.shape[-1], -1), width)
            zero = zero[:, : scale.shape[-1]]
        if zero.size != scale.size:
            raise _Unknown
        return zero.reshape(scale.shape)

    def _product_blocks(self, node: OnnxNode) -> Encoding:
        rows, length, block = (node.attributes[key] for key in ("N", "K", "block_size"))
        width, scale, blocks = (
            node.attributes.get("bits", 4),
            self._input(node, 2),
            -(-length // block),
        )
        if (scale.size, 8 * math.prod(self._entry.shape)) != (
            rows * blocks,
            scale.size * block * width,
        ):
            raise _Unknown
        scale = scale.reshape(rows, blocks)
        groups = self._value(node.inputs[4])[:length] if "".join(node.inputs[4:5]) else None
        zero, high = self._packed_zeros(node, scale, width), (1 << width) - 1
        encoding = _in_blocks((rows, length), scale, zero, 1, block, 0, high, groups)
        return encoding._replace(packed_bits=width)

    def _table_blocks(self, site: _Site) -> Encoding:
        node, shape = site.node, self._entry.shape
        scale, width = self._input(node, 2), node.attributes.get("bits", 4)
        axis, block = (
            node.attributes.get("quantize_axis", 1),
            node.attributes.get("block_size", 128),
        )
        if self._entry.dtype != "uint8":
            return self._plain(site, scale, self._input(node, 3, 0), axis, block)
        shape = (*shape[:-1], shape[-1] * 8 // width)
        zero, high = self._packed_zeros(node, scale, width), (1 << width) - 1
        encoding = _in_blocks(shape, scale, zero, axis % len(shape), block, 0, high)
        return encoding._replace(packed_bits=width)


def _encoding(
    shape: tuple[int, ...], grid: tuple[int, ...], scale: _Array, zero: _Array, low: int, high: int
) -> Encoding:
    scales, zeros = (Known(np.array(x, np.float32)) for x in (scale, zero))
    return Encoding(shape, grid, scales, zeros, low, high)


def _in_blocks(
    shape: tuple[int, ...],
    scale: _Array,
    zero: _Array,
    axis: int,
    block: int,
    low: int,
    high: int,
    groups: _Array | None = None,
) -> Encoding:
    """`groups` gives the block of each position along the axis, if they aren't in order."""
    length, grid = shape[axis], shape
    if block < 1 or scale.shape != (*shape[:axis], -(-length // block), *shape[axis + 1 :]):
        raise _Unknown
    if groups is None and length % block == 0:
        grid = (*shape[:axis], length // block, block, *shape[axis + 1 :])
        scale, zero = (np.expand_dims(x, axis + 1) if x.ndim else x for x in (scale, zero))
    else:
        groups = np.arange(length) // block if groups is None else groups
        scale, zero = (np.take(x, groups, axis) if x.ndim else x for x in (scale, zero))
    return _encoding(shape, grid, scale, zero, low, high)


def _unpacked(rows: _Array, width: int) -> _Array:
    fields = rows[..., None] >> np.arange(0, 8, width, dtype=np.uint8) & (1 << width) - 1
    return np.asarray(fields).reshape(len(rows), -1)
