"""The forms of convolution, pooling, norms and attention that PyTorch and Burn both have."""

from __future__ import annotations

import math
from typing import Any

from tynx._capture.builder import settings_key
from tynx._dim import is_dynamic, same
from tynx._engine.tensor import Shape
from tynx_onnx._convert.network import Network, Rewriter, becomes
from tynx_onnx._traced import Step

ALWAYS_WHOLE = frozenset(
    {"relu", "sigmoid", "gelu", "softmax", "log_softmax", "layer_norm", "attention", "take"}
    | {"index_add", "stop_gradient"}
)
"""The optional primitives that every target has as they are."""
POOLING_FLAGS = ("ceil_mode", "count_include_pad")


def pooling_options(rewriter: Rewriter, step: Step) -> Step | None:
    """Gives `ceil_mode` and `count_include_pad` back, which the lowering spells out."""
    if step.name == "max_pool" and "ceil_mode" not in step.settings:
        node, before = rewriter.network.nodes.get(step.label), step.settings["pads_before"]
        if node is None or node.op_type != "MaxPool" or not node.attributes.get("ceil_mode"):
            return None
        is_explicit = not node.attributes.get("auto_pad", "").startswith(("SAME", "VALID"))
        declared = tuple(node.attributes.get("pads") or (0, 0) * len(before))
        if not is_explicit or declared != before * 2 or not pads_itself(step, before):
            return None
        return step._replace(settings={**step.settings, "pads_after": before, "ceil_mode": True})
    if step.name != "div":
        return None
    means, shares = (rewriter.maker(value, "avg_pool") for value in step.inputs)
    if not means or not shares or not same(rewriter.number(shares.inputs[0]), 1.0):
        return None
    window = means.settings
    is_alike = settings_key(window) == settings_key(shares.settings)
    if not is_alike or not same(means.inputs[0].shape[2:], shares.inputs[0].shape[2:]):
        return None
    before = window["pads_before"]
    if is_dynamic(before) or not same(before, window["pads_after"]):
        return None
    if not pads_itself(means, before) or not same(means.outputs[0].shape, step.outputs[0].shape):
        return None
    return becomes(step, "avg_pool", means.inputs, **window, count_include_pad=False)


def pads_itself(step: Step, amounts: Shape) -> bool:
    """Whether a convolution or a pooling can take these amounts for both sides."""
    kernel = step.settings.get("kernel")
    return kernel is None or all(2 * pad <= k for pad, k in zip(amounts, kernel, strict=True))


def explicit_padding(rewriter: Rewriter, step: Step) -> Step | None:
    """Pad in a step of its own where the target's convolution or pooling cannot."""
    if step.name not in ("conv", "max_pool", "avg_pool"):
        return None
    before, after = step.settings["pads_before"], step.settings["pads_after"]
    if not is_dynamic(before) and same(before, after) and pads_itself(step, before):
        return None
    x, none = step.inputs[0], (0,) * len(before)
    before, after = (0, 0, *before), (0, 0, *after)
    shape = tuple(map(sum, zip(before, x.shape, after, strict=True)))
    value = -math.inf if step.name == "max_pool" else 0.0
    padded = rewriter.emit("pad", [x], shape, x.dtype, before=before, after=after, value=value)
    settings = {**step.settings, "pads_before": none, "pads_after": none}
    return becomes(step, step.name, [padded, *step.inputs[1:]], **settings)


def output_padding(step: Step) -> Shape | None:
    """For a transposed convolution, what PyTorch's and Burn's call this, if they can express it."""
    x, weight = step.inputs[:2]
    keys = ("size", "strides", "pads_before", "dilations")
    axes: list[Any] = list(
        zip(x.shape[2:], weight.shape[2:], *(step.settings[k] for k in keys), strict=True)
    )
    extras = tuple(
        size - ((length - 1) * stride - 2 * pad + dilation * (kernel - 1) + 1)
        for length, kernel, size, stride, pad, dilation in axes
    )
    if is_dynamic((extras, step.settings["pads_before"])):
        return None
    pairs = zip(extras, step.settings["strides"], strict=True)
    return extras if all(0 <= extra < stride for extra, stride in pairs) else None


def has_fixed_statistics(network: Network, step: Step) -> bool:
    """Whether a batch norm's mean and variance are buffers, through which no gradient must flow."""
    return all(v in network.stored and not network.stored[v].trains for v in step.inputs[1:3])


def has_usual_scale(step: Step) -> bool:
    """Whether attention divides by the root of a head's size, which is the usual default."""
    width = step.inputs[0].shape[3]
    return not is_dynamic(width) and math.isclose(
        step.settings["scale"] * width**0.5, 1, rel_tol=5e-7
    )
