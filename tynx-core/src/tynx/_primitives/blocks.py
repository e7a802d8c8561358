"""Products with a weight whose codes stay packed, in blocks that each have a scale."""

from __future__ import annotations

import math
from typing import Any

from tynx import _dtypes
from tynx._engine.primitive import Keeps, Operand, Primitive, Result, each
from tynx._engine.tensor import Tensor
from tynx._errors import ShapeError
from tynx._primitives.checks import FLOAT, common_dtype, expect_dtype, expect_rank, expect_shape
from tynx._primitives.elementwise import shift_right
from tynx._primitives.indexing import take
from tynx._primitives.matmul import matmul, transposed
from tynx._primitives.movement import reshape, slice_axis
from tynx._primitives.sources import positions


def _expect_weight(depth: int, codes: Operand, scales: Operand, *more: Operand, bits: int) -> None:
    expect_dtype("codes", codes, _dtypes.uint8)
    if bits not in (2, 4, 8) or len(codes.shape) != 3:
        raise ShapeError(
            f"expected 2, 4 or 8 bits and codes (rows, blocks, bytes), got {bits} and {codes.shape}"
        )
    block = codes.shape[2] * 8 // bits
    if block == 0 or codes.shape[1] != -(-depth // block):
        raise ShapeError(f"expected blocks that cover a depth of {depth}, got {codes.shape}")
    expect_shape("scales", scales, codes.shape[:2])
    if more and len(more[0].shape) == 1:
        expect_shape("levels", more[0], (1 << bits,))
        common_dtype(FLOAT, scales, more[0])
    elif more:
        expect_shape("zero points", more[0], scales.shape)


def _dequantize_rule(*weight: Operand, bits: int, depth: int) -> Result:
    _expect_weight(depth, *weight, bits=bits)
    return (weight[0].shape[0], depth), common_dtype(FLOAT, weight[1])


def _product_rule(x: Operand, *weight: Operand, bits: int, rounds: bool) -> Result:
    expect_rank("an input", x, 1)
    _expect_weight(x.shape[-1], *weight, bits=bits)
    return (*x.shape[:-1], weight[0].shape[0]), common_dtype(FLOAT, x, weight[1])


def _input_grad_rule(g: Operand, *weight: Operand, bits: int, depth: int) -> Result:
    expect_rank("a gradient", g, 1)
    _expect_weight(depth, *weight, bits=bits)
    expect_shape("a gradient", g, (*g.shape[:-1], weight[0].shape[0]))
    return (*g.shape[:-1], depth), common_dtype(FLOAT, g, weight[1])


def unpacked(packed: Tensor, bits: int) -> Tensor:
    """The fields of each byte along the last axis, the lowest first."""
    if bits == 8:
        return packed
    shifts = (positions(8 // bits, packed.device) * bits).int()
    fields = shift_right(reshape(packed, shape=(*packed.shape, 1)).int(), shifts) & (1 << bits) - 1
    shape = (*packed.shape[:-1], packed.shape[-1] * 8 // bits)
    return reshape(fields.to(_dtypes.uint8), shape=shape)


def _weight(codes: Tensor, scales: Tensor, *more: Tensor, bits: int, depth: int) -> Tensor:
    """`(rows, depth)`, in floats."""
    fields, column = unpacked(codes, bits), (*scales.shape, 1)
    if more and more[0].ndim == 1:
        steps = take(more[0], fields.long(), axis=0)
    else:
        zeros = reshape(more[0].to(scales.dtype), shape=column) if more else 1 << bits - 1
        steps = fields.to(scales.dtype) - zeros
    whole = steps * reshape(scales, shape=column)
    return slice_axis(
        reshape(whole, shape=(codes.shape[0], math.prod(whole.shape[1:]))), 1, 0, depth
    )


def _times(x: Tensor, matrix: Tensor) -> Tensor:
    if x.ndim > 1:
        return matmul(x, matrix)
    return reshape(matmul(reshape(x, shape=(1, *x.shape)), matrix), shape=matrix.shape[1:])


def _product(x: Tensor, *weight: Tensor, bits: int, rounds: bool) -> Tensor:
    return _times(x, transposed(_weight(*weight, bits=bits, depth=x.shape[-1])))


def _input_gradient(g: Tensor, y: Tensor, x: Tensor, *weight: Tensor, **settings: Any) -> Tensor:
    return matmul_blocks_input_grad(g, *weight, bits=settings["bits"], depth=x.shape[-1])


dequantize_blocks = Primitive("dequantize_blocks", _dequantize_rule, decomposition=_weight)
matmul_blocks: Primitive = Primitive(
    "matmul_blocks",
    _product_rule,
    each(_input_gradient),
    Keeps.INPUTS,
    decomposition=_product,
    differentiable=1,
)
matmul_blocks_input_grad: Primitive = Primitive(
    "matmul_blocks_input_grad",
    _input_grad_rule,
    each(lambda h, y, g, *weight, bits, depth: matmul_blocks(h, *weight, bits=bits, rounds=False)),
    Keeps.INPUTS,
    decomposition=lambda g, *weight, **settings: _times(g, _weight(*weight, **settings)),
    differentiable=1,
)
