"""Linear layers, convolution, pooling, normalisation and attention."""

from __future__ import annotations

import math
from typing import Any

from tynx.extend.graph import Value
from tynx.extend.sizes import is_dynamic, same
from tynx_onnx._export.movement import Shape, pad
from tynx_onnx._export.writer import Operand, Writer, prints


@prints("linear")
def _linear(
    write: Writer, y: Value, x: Value, weight: Value, *bias: Value, transposed: bool
) -> str:
    if len(x.shape) == 2:
        return write("Gemm", x, weight, *bias, transB=1 if transposed else None)
    product = write("MatMul", x, write("Transpose", weight, perm=(1, 0)) if transposed else weight)
    return write("Add", product, *bias) if bias else product


@prints("matmul_integer")
def _matmul_integer(write: Writer, y: Value, *operands: Value) -> str:
    return write("MatMulInteger", *operands)


@prints("layer_norm")
def _layer_norm(write: Writer, y: Value, *operands: Value, eps: float) -> str | None:
    return write("LayerNormalization", *operands, epsilon=eps) if write.opset >= 17 else None


@prints("batch_norm")
def _batch_norm(write: Writer, y: Value, x: Value, *channelwise: Value, eps: float) -> str:
    mean, variance, weight, bias = channelwise
    return write("BatchNormalization", x, weight, bias, mean, variance, epsilon=eps)


@prints("attention")
def _attention(
    write: Writer, y: Value, q: Value, k: Value, v: Value, *mask: Value, scale: float
) -> str | None:
    if write.opset < 23 or scale <= 0:
        return None
    # Attention pads a short mask where the primitive broadcasts it.
    grid = (q.shape[2], k.shape[2])
    masks = [m if same(m.shape[2:], grid) else write("Expand", m, write.sizes(grid)) for m in mask]
    return write("Attention", q, k, v, *masks, scale=scale)


def _padded(
    write: Writer, x: Value, before: Shape, after: Shape, fill: float, separately: bool
) -> tuple[Operand, list[int]]:
    """The input and the `pads` attribute. What the attribute cannot hold becomes a Pad node."""
    if not separately and not is_dynamic((*before, *after)):
        return x, [*before, *after]
    return pad(write, x, x, (0, 0, *before), (0, 0, *after), fill), [0] * (2 * len(before))


@prints("conv")
def _conv(write: Writer, y: Value, x: Value, weight: Value, *bias: Value, **how: Any) -> str | None:
    if is_dynamic((how["groups"], *how["strides"], *how["dilations"])):
        return None
    padded, pads = _padded(write, x, how["pads_before"], how["pads_after"], 0, separately=False)
    return write("Conv", padded, weight, *bias, pads=pads, **_convolving(weight, how))


def _convolving(weight: Value, how: dict[str, Any]) -> dict[str, Any]:
    return {
        "kernel_shape": None if is_dynamic(weight.shape[2:]) else weight.shape[2:],
        "strides": how["strides"],
        "dilations": how["dilations"],
        "group": how["groups"],
    }


@prints("conv_input_grad")
def _conv_transpose(write: Writer, y: Value, x: Value, weight: Value, **how: Any) -> str | None:
    names = ("size", "strides", "dilations", "pads_before", "pads_after")
    extra = [
        size + before + after - (length - 1) * stride - dilation * (kernel - 1) - 1
        for length, kernel, size, stride, dilation, before, after in zip(
            x.shape[2:], weight.shape[2:], *(how[name] for name in names), strict=True
        )
    ]
    pads = [*how["pads_before"], *how["pads_after"]]
    if is_dynamic((extra, pads, how["groups"], how["strides"], how["dilations"])):
        return None
    attributes = _convolving(weight, how)
    return write("ConvTranspose", x, weight, pads=pads, output_padding=extra, **attributes)


def _pool(kind: str, write: Writer, x: Value, how: dict[str, Shape], **more: int) -> str | None:
    kernel, before, after = how["kernel"], how["pads_before"], how["pads_after"]
    dilations = None if same(how["dilations"], (1,) * len(kernel)) else how["dilations"]
    if not x.dtype.is_floating_point or (dilations and kind == "Average" and write.opset < 19):
        return None
    if same((kernel, before, after), (x.shape[2:], *[(0,) * len(kernel)] * 2)) and not dilations:
        return write(f"Global{kind}Pool", x)
    if is_dynamic((kernel, how["strides"], dilations)):
        return None
    # ONNX Runtime wants every window to hold some of the input.
    pairs = zip(before + after, kernel + kernel, strict=True)
    is_wide = is_dynamic(before + after) or any(amount >= size for amount, size in pairs)
    padded, pads = _padded(write, x, before, after, -math.inf if kind == "Max" else 0, is_wide)
    window = {"kernel_shape": kernel, "strides": how["strides"], "dilations": dilations}
    return write(f"{kind}Pool", padded, pads=pads, **window, **more)


@prints("max_pool")
def _max_pool(write: Writer, y: Value, x: Value, **window: Shape) -> str | None:
    return _pool("Max", write, x, window)


@prints("avg_pool")
def _avg_pool(write: Writer, y: Value, x: Value, **window: Shape) -> str | None:
    return _pool("Average", write, x, window, count_include_pad=1)
