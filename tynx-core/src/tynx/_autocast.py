"""Which dtype each primitive computes in, inside an `autocast` block."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence

from tynx import _dtypes
from tynx._devices import Device, has_dtype
from tynx._dtypes import DType
from tynx._engine.primitive import Primitive
from tynx._engine.tensor import Tensor

_PRODUCTS = {"matmul", "conv", "conv_input_grad", "attention", "causal_attention"}
_NEED_RANGE = {"exp", "log", "log1p", "pow", "sum", "prod", "cumsum", "softmax", "log_softmax"}
_NEED_RANGE |= {"layer_norm", "rms_norm", "batch_norm"}
_WRITES = {"slice_assign", "scatter", "index_add"}
_MIXED = {"adam_update", "quantize", "dequantize", "lookup"}
"""These take floats of different dtypes as they are."""
_LEAST_HALF = -65504.0


def narrow_products(device: Device) -> Mapping[str, Collection[str]]:
    """For each 16-bit dtype that a backend offers, the primitives that gain by it."""
    usual = {"float16": _PRODUCTS} if has_dtype(device, _dtypes.float16) else {}
    return getattr(device._backend, "narrow_products", usual)


class Caster:
    """The hook for `apply`. Compiled functions tell modes apart by its identity."""

    def __init__(self, device_type: str, dtype: DType, products: Collection[str]) -> None:
        self.device_type, self.dtype, self._products = device_type, dtype, products

    def __call__(self, primitive: Primitive, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        name, half, single = primitive.name, self.dtype, _dtypes.float32
        floats = {x.dtype for x in operands if x.dtype.is_floating_point}
        if not floats or not floats <= {half, single} or name in _MIXED:
            return operands
        if operands[0].device.type != self.device_type:
            return operands
        if name in self._products:
            dtype = half
            if name == "attention" and len(operands) == 4 and operands[3].dtype is single:
                # A mask of float32's least value must not turn into -inf, and its row into NaN.
                operands = [*operands[:3], operands[3].clamp(min=_LEAST_HALF)]
        elif name in _WRITES:
            dtype = operands[0].dtype
        else:
            dtype = single if name in _NEED_RANGE or single in floats else half
        return [x.to(dtype) if x.dtype in floats else x for x in operands]


caster = functools.cache(Caster)
