"""Counter-based random numbers: Threefry-2x32 with 20 rounds (Salmon et al., SC 2011)."""

from __future__ import annotations

import math

from tynx import _dtypes
from tynx._engine.primitive import Operand, Primitive, Result
from tynx._engine.tensor import Shape, Tensor
from tynx._errors import ShapeError
from tynx._primitives.checks import expect_dtype, expect_shape, valid_shape
from tynx._primitives.movement import reshape, slice_axis
from tynx._primitives.sources import positions

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA


def _rule(state: Operand, shape: Shape) -> Result:
    expect_dtype("a state", state, _dtypes.uint32)
    expect_shape("a state", state, (3,))
    if math.prod(valid_shape(shape)) > 2**32:
        raise ShapeError(f"expected at most 2^32 elements in one draw, got shape {shape}")
    return shape, _dtypes.float32


def _random_uniform(state: Tensor, shape: Shape) -> Tensor:
    first_key, second_key, draw = (slice_axis(state, 0, word, 1) for word in range(3))
    keys = (first_key, second_key, first_key ^ second_key ^ _KEY_PARITY)
    left = positions(math.prod(shape), state.device).to(_dtypes.uint32) + first_key
    right = draw + second_key
    for block in range(1, 6):
        for bits in _ROTATIONS[(block - 1) % 2]:
            left = left + right
            right = ((right << bits) | (right >> (32 - bits))) ^ left
        left = left + keys[block % 3]
        right = right + (keys[(block + 1) % 3] + block)
    return reshape((left >> 8).float() * 2.0**-24, shape=shape)


random_uniform = Primitive("random_uniform", _rule, decomposition=_random_uniform)
