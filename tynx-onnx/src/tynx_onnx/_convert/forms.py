"""The forms of convolution, pooling, norms and attention that PyTorch and Burn both have."""

from __future__ import annotations

import math
from typing import Any

from tynx.extend.graph import Statement, settings_key
from tynx.extend.sizes import Shape, is_dynamic, same
from tynx_onnx._convert.network import Network, Rewriter, becomes

ALWAYS_WHOLE = frozenset(
    {"relu", "sigmoid", "gelu", "softmax", "log_softmax", "layer_norm", "attention", "take"}
    | {"index_add", "stop_gradient"}
)
"""The optional primitives that every target has as they are."""
POOLING_FLAGS = ("ceil_mode", "count_include_pad")


def pooling_options(rewriter: Rewriter, statement: Statement) -> Statement | None:
    """Gives `ceil_mode` and `count_include_pad` back, which the lowering spells out."""
    if statement.name == "max_pool" and "ceil_mode" not in statement.settings:
        node, before = (
            rewriter.network.nodes.get(statement.label),
            statement.settings["pads_before"],
        )
        if node is None or node.op_type != "MaxPool" or not node.attributes.get("ceil_mode"):
            return None
        is_explicit = not node.attributes.get("auto_pad", "").startswith(("SAME", "VALID"))
        declared = tuple(node.attributes.get("pads") or (0, 0) * len(before))
        if not is_explicit or declared != before * 2 or not pads_itself(statement, before):
            return None
        return statement._replace(
            settings={**statement.settings, "pads_after": before, "ceil_mode": True}
        )
    if statement.name != "div":
        return None
    means, shares = (rewriter.maker(value, "avg_pool") for value in statement.inputs)
    if not means or not shares or not same(rewriter.number(shares.inputs[0]), 1.0):
        return None
    window = means.settings
    is_alike = settings_key(window) == settings_key(shares.settings)
    if not is_alike or not same(means.inputs[0].shape[2:], shares.inputs[0].shape[2:]):
        return None
    before = window["pads_before"]
    if is_dynamic(before) or not same(before, window["pads_after"]):
        return None
    if not pads_itself(means, before) or not same(
        means.outputs[0].shape, statement.outputs[0].shape
    ):
        return None
    return becomes(statement, "avg_pool", means.inputs, **window, count_include_pad=False)


def pads_itself(statement: Statement, amounts: Shape) -> bool:
    """Whether a convolution or a pooling can take these amounts for both sides."""
    kernel = statement.settings.get("kernel")
    return kernel is None or all(2 * pad <= k for pad, k in zip(amounts, kernel, strict=True))


def explicit_padding(rewriter: Rewriter, statement: Statement) -> Statement | None:
    """Pad in a statement of its own where the target's convolution or pooling cannot."""
    if statement.name not in ("conv", "max_pool", "avg_pool"):
        return None
    before, after = statement.settings["pads_before"], statement.settings["pads_after"]
    if not is_dynamic(before) and same(before, after) and pads_itself(statement, before):
        return None
    x, none = statement.inputs[0], (0,) * len(before)
    before, after = (0, 0, *before), (0, 0, *after)
    shape = tuple(map(sum, zip(before, x.shape, after, strict=True)))
    value = -math.inf if statement.name == "max_pool" else 0.0
    padded = rewriter.emit("pad", [x], shape, x.dtype, before=before, after=after, value=value)
    settings = {**statement.settings, "pads_before": none, "pads_after": none}
    return becomes(statement, statement.name, [padded, *statement.inputs[1:]], **settings)


def output_padding(statement: Statement) -> Shape | None:
    """For a transposed convolution, what PyTorch's and Burn's call this, if they can express it."""
    x, weight = statement.inputs[:2]
    keys = ("size", "strides", "pads_before", "dilations")
    axes: list[Any] = list(
        zip(x.shape[2:], weight.shape[2:], *(statement.settings[k] for k in keys), strict=True)
    )
    extras = tuple(
        size - ((length - 1) * stride - 2 * pad + dilation * (kernel - 1) + 1)
        for length, kernel, size, stride, pad, dilation in axes
    )
    if is_dynamic((extras, statement.settings["pads_before"])):
        return None
    pairs = zip(extras, statement.settings["strides"], strict=True)
    return extras if all(0 <= extra < stride for extra, stride in pairs) else None


def has_fixed_statistics(network: Network, statement: Statement) -> bool:
    """Whether a batch norm's mean and variance are buffers, through which no gradient must flow."""
    return all(v in network.stored and not network.stored[v].trains for v in statement.inputs[1:3])


def has_usual_scale(statement: Statement) -> bool:
    """Whether attention divides by the root of a head's size, which is the usual default."""
    width = statement.inputs[0].shape[3]
    return not is_dynamic(width) and math.isclose(
        statement.settings["scale"] * width**0.5, 1, rel_tol=5e-7
    )
