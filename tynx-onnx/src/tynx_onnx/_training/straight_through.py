"""The graph that `quantized="train"` runs, in which a gradient passes through all rounding.

DequantizeLinear and the QLinear operators pass one anyway. Here the integer products add their
sums in floats, and the operators on packed blocks read their master weights.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import tynx
from tynx import Tensor
from tynx_onnx._ir.dtypes import dtype_code
from tynx_onnx._ir.graph import OnnxGraph, OnnxNode
from tynx_onnx._ir.values import Narrow
from tynx_onnx._operators import convolution, quantization
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators.common import tensor_dtype
from tynx_onnx._operators.narrow import stored
from tynx_onnx._training.encodings import MOVES, PACKED_INPUT
from tynx_onnx._training.modes import DOMAIN

_FLOAT = dtype_code("float32")
_ALWAYS = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "MatMulIntegerToFloat")


def as_floats(name: str) -> str:
    """The name under which a node reads a weight's rounded floats in place of its codes."""
    # No name in a file can collide with this: protobuf text has no lone surrogates.
    return f"{name}\ud800floats"


def straight_through(graph: OnnxGraph, masters: Collection[str], renames: bool) -> OnnxGraph:
    """Without `renames` the graph cannot run, but shows which stored tensor each node reads."""
    needs_integers = set(graph.outputs)
    for node in graph.nodes:
        if node.op_type != "Cast" or node.attributes.get("to") != _FLOAT:
            needs_integers.update(node.needs)
    nodes, codes = [], set(masters)
    for node in graph.nodes:
        packed = PACKED_INPUT.get(node.op_type)
        if node.op_type in MOVES and node.inputs[0] in codes:
            codes.update(node.outputs)
        elif node.subgraphs:
            attributes = {
                key: straight_through(value, masters, renames)
                if type(value) is OnnxGraph
                else value
                for key, value in node.attributes.items()
            }
            node = replace(node, attributes=attributes)
        elif packed is not None and node.inputs[packed] in masters:
            inputs = list(node.inputs)
            inputs[packed] = as_floats(inputs[packed]) if renames else inputs[packed]
            node = replace(node, domain=DOMAIN, inputs=tuple(inputs))
        elif _is_replaced(node, codes, needs_integers):
            node = replace(node, domain=DOMAIN)
        nodes.append(node)
    return OnnxGraph(nodes, graph.inputs, graph.outputs)


def _is_replaced(node: OnnxNode, masters: Collection[str], needs_integers: set[str]) -> bool:
    if node.op_type in ("MatMulInteger", "ConvInteger"):
        return node.outputs[0] not in needs_integers
    return node.op_type in _ALWAYS or (node.op_type == "Cast" and node.inputs[0] in masters)


def _steps(codes: Tensor | Narrow, zero: Tensor | None, *along: int) -> Tensor:
    values = stored(codes).float()
    if zero is None:
        return values
    return values - (zero.reshape(along) if zero.ndim == 1 and along else zero).float()


@lowers("Cast", domain=DOMAIN, ignores=("saturate", "round_mode"))
def _cast(x: Tensor | Narrow, *, to: int) -> Tensor:
    return stored(x).to(tensor_dtype(to))


@lowers("DynamicQuantizeLinear", domain=DOMAIN)
def _dynamic_quantize(x: Tensor) -> tuple[Narrow, Tensor, Tensor]:
    codes, scale, zero = (stored(each).detach() for each in quantization.dynamic_quantize(x))
    steps = x / scale
    return Narrow(codes.float() - (steps.detach() - steps), "uint8"), scale, zero.to(tynx.uint8)


@lowers("MatMulInteger", domain=DOMAIN, gradient=(0, 1))
def _integer_product(
    a: Tensor | Narrow,
    b: Tensor | Narrow,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
) -> Tensor:
    return _steps(a, a_zero, *(-1, 1)[: len(a.shape)]) @ _steps(b, b_zero)


@lowers("ConvInteger", domain=DOMAIN, gradient=(0, 1))
def _integer_conv(
    x: Tensor | Narrow,
    w: Tensor | Narrow,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    **window: Any,
) -> Tensor:
    weight = _steps(w, w_zero, -1, *[1] * (len(w.shape) - 1))
    return convolution.conv(_steps(x, x_zero), weight, **window)


@lowers("MatMulIntegerToFloat", domain=DOMAIN, gradient=(0, 1, 6))
def _integer_product_to_float(
    a: Tensor | Narrow,
    b: Tensor | Narrow,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    rows = a_scale.reshape(-1, 1) if a_scale.ndim == 1 and len(a.shape) > 1 else a_scale
    y = (_integer_product(a, b, a_zero, b_zero) * (rows * b_scale).float()).to(a_scale.dtype)
    return y if bias is None else y + bias


@lowers("DynamicQuantizeMatMul", domain=DOMAIN, gradient=(0, 1, 4))
def _dynamic_product(
    a: Tensor,
    b: Tensor | Narrow,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    codes, scale, zero = _dynamic_quantize(a)
    return _integer_product_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@lowers("MatMulNBits", domain=DOMAIN, gradient=(0, 1, 5))
def _block_product(
    a: Tensor,
    weight: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    block_size: int,
    accuracy_level: int = 0,
    **layout: Any,
) -> Tensor:
    x = a.float()
    if accuracy_level == 4 and g_idx is None:
        x = x - (x - _rounded_in_blocks(x, block_size)).detach()
    y = tynx.nn.functional.linear(x, weight).to(a.dtype)
    return y if bias is None else y + bias


def _rounded_in_blocks(x: Tensor, block_size: int) -> Tensor:
    """To 8 bits, as a runtime does where the file allows it."""
    *lead, length = x.shape
    count = -(-length // block_size)
    padded = tynx.nn.functional.pad(x, (0, count * block_size - length))
    blocks = padded.reshape(*lead, count, block_size)
    scale = (blocks.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    return ((blocks / scale).round() * scale).reshape(padded.shape)[..., :length]


@lowers("GatherBlockQuantized", domain=DOMAIN, gradient=(0,))
def _block_gather(
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | Narrow | None = None,
    *,
    gather_axis: int = 0,
    **layout: Any,
) -> Tensor:
    return table[(*[slice(None)] * (gather_axis % table.ndim), indices.long())].to(scales.dtype)
