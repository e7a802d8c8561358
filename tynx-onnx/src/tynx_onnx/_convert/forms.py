"""The forms of convolution, pooling, norms and attention that PyTorch and Burn both have."""

from __future__ import annotations

import math
from collections.abc import Callable

from tynx._dim import is_dynamic, same
from tynx._engine.tensor import Shape
from tynx_onnx._convert.network import Network, Rewriter, Rule, becomes
from tynx_onnx._traced import Step

ALWAYS_WHOLE = frozenset(
    {"relu", "sigmoid", "gelu", "softmax", "log_softmax", "layer_norm", "attention", "take"}
    | {"index_add", "stop_gradient"}
)
"""The optional primitives that every target has as they are."""


def explicit_padding(fits: Callable[[Step], bool]) -> Rule:
    """Pad in a step of its own where the target's convolution or pooling cannot."""

    def rule(rewriter: Rewriter, step: Step) -> Step | None:
        if step.name not in ("conv", "max_pool", "avg_pool"):
            return None
        before, after = step.settings["pads_before"], step.settings["pads_after"]
        none = (0,) * len(before)
        if same((before, after), (none, none)) or (not is_dynamic((before, after)) and fits(step)):
            return None
        x, before, after = step.inputs[0], (0, 0, *before), (0, 0, *after)
        shape = tuple(map(sum, zip(before, x.shape, after, strict=True)))
        value = -math.inf if step.name == "max_pool" else 0.0
        padded = rewriter.emit("pad", [x], shape, x.dtype, before=before, after=after, value=value)
        settings = {**step.settings, "pads_before": none, "pads_after": none}
        return becomes(step, step.name, [padded, *step.inputs[1:]], **settings)

    return rule


def output_padding(step: Step) -> Shape | None:
    """For a transposed convolution, what PyTorch's and Burn's call this, if they can express it."""
    x, weight = step.inputs[:2]
    keys = ("size", "strides", "pads_before", "dilations")
    axes = list(zip(x.shape[2:], weight.shape[2:], *map(step.settings.get, keys), strict=True))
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
