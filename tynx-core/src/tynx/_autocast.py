"""Which dtype each primitive computes in, inside an `autocast` block."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tynx import _dtypes
from tynx._engine.primitive import Primitive
from tynx._engine.tensor import Tensor

_PRODUCTS = {"matmul", "conv", "conv_input_grad", "attention", "causal_attention"}
_NEED_RANGE = {"exp", "log", "log1p", "pow", "sum", "prod", "cumsum", "softmax", "log_softmax"}
_NEED_RANGE |= {"layer_norm", "rms_norm", "batch_norm"}
_WRITES = {"slice_assign", "scatter", "index_add"}
_MIXED = {"adam_update", "quantize", "dequantize", "lookup"}
"""These take floats of different dtypes as they are."""
_LEAST_HALF = -65504.0


def _cast(primitive: Primitive, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    name, half, single = primitive.name, _dtypes.float16, _dtypes.float32
    floats = {x.dtype for x in operands if x.dtype.is_floating_point}
    if not floats or not floats <= {half, single} or name in _MIXED:
        return operands
    if name in _PRODUCTS or name in _NEED_RANGE:
        dtype = half if name in _PRODUCTS else single
    else:
        dtype = operands[0].dtype if name in _WRITES else single if single in floats else half
    if name == "attention" and len(operands) == 4 and operands[3].dtype is single:
        # A mask of float32's least value must not turn into -inf, and a hidden row into NaN.
        operands = [*operands[:3], operands[3].clamp(min=_LEAST_HALF)]
    return [x.to(dtype) if x.dtype in floats else x for x in operands]


@functools.cache
def caster(device_type: str) -> Callable[[Primitive, Sequence[Tensor]], Sequence[Tensor]]:
    """The hook for `apply`. Compiled functions tell modes apart by its identity."""

    def cast(primitive: Primitive, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        ours = operands and operands[0].device.type == device_type
        return _cast(primitive, operands) if ours else operands

    return cast
