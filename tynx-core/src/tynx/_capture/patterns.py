"""Recognising norms, GELU, log-softmax and attention in their pieces, and folding batch norm.

Under its stated precondition each rewrite gives what the pieces do, NaN and infinities included,
but for three things: rounding, the sign of a zero that a sum gives, and that an intermediate which
overflowed or vanished in the pieces may no longer.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from tynx._capture.builder import Builder, number_in
from tynx._capture.matching import (
    MAX_SCALE,
    Fused,
    Match,
    Matcher,
    NoMatchError,
    Rewriter,
    near,
    require,
)
from tynx._capture.program import Value
from tynx._devices import Device
from tynx._dim import same
from tynx._engine.primitive import Primitive
from tynx._primitives import (
    activation,
    attention,
    convolution,
    decoder,
    matmul,
    movement,
    normalization,
)
from tynx._primitives import elementwise as each
from tynx._primitives.reduction import max_, sum_


def _per_feature(match: Match, value: Value, primitive: Primitive) -> tuple[Value, Value | None]:
    """`value` as another of its shape, and a vector along its last axis, if it is so made."""
    if value.op is None or value.op.primitive is not primitive:
        return value, None
    for whole, vector in (value.op.inputs, value.op.inputs[::-1]):
        if same(whole.shape, value.shape) and same(vector.shape, value.shape[-1:]) and vector.shape:
            match.inside(value, primitive)
            return whole, vector
    return value, None


def _over_root(match: Match, value: Value) -> tuple[Value, Value]:
    """The `x` and `s` of `x / sqrt(s)`, `x * (1 / sqrt(s))` or `x * s ** -0.5`."""
    if value.op is not None and value.op.primitive is each.mul:
        factors = match.inside(value, each.mul).inputs
        for x, inverse in (factors, factors[::-1]):
            op = inverse.op
            if op is not None and op.primitive is each.pow_ and number_in(op.inputs[1]) == -0.5:
                return x, match.inside(inverse, each.pow_).inputs[0]
            if op is not None and op.primitive is each.div and number_in(op.inputs[0]) == 1:
                return x, match.inside(match.inside(inverse, each.div).inputs[1], each.sqrt).inputs[
                    0
                ]
    x, root = match.inside(value, each.div).inputs
    return x, match.inside(root, each.sqrt).inputs[0]


def _normalised(match: Match, value: Value) -> tuple[Value, float]:
    """The `x` and `eps` of `x / sqrt(mean(x * x) + eps)`, where `x` has the shape of `value`."""
    x, total = _over_root(match, value)
    mean, eps = match.plus_number(total)
    require(match.product(match.row_mean(mean), of=x) == (1, [x, x]))
    require(same(x.shape, value.shape) and 0 <= eps < math.inf)
    return x, float(eps)


def _layer_norm(match: Match, last: Value) -> Fused:
    """Precondition: both means are over the whole last axis, `eps` is finite and not negative, and
    nothing broadcasts the result beyond the shape of `x`.
    """
    scaled, bias = _per_feature(match, last, each.add)
    unit, weight = _per_feature(match, scaled, each.mul)
    centred, eps = _normalised(match, unit)
    x, mean = match.inside(centred, each.sub).inputs
    require(match.row_mean(mean) is x and same(x.shape, last.shape))
    weight = weight or match.filled(x, x.shape[-1:], 1)
    bias = bias or match.filled(x, x.shape[-1:], -0.0)  # Adding this keeps the sign of a zero.
    return Fused(normalization.layer_norm, (x, weight, bias), {"eps": eps})


def _rms_norm(match: Match, last: Value) -> Fused:
    """Precondition: that of layer norm."""
    unit, weight = _per_feature(match, last, each.mul)
    x, eps = _normalised(match, unit)
    return Fused(decoder.rms_norm, (x, weight or match.filled(x, x.shape[-1:], 1)), {"eps": eps})


def _gelu(match: Match, last: Value) -> Fused:
    """Precondition: its constants are GELU's to float32's precision, and none adds an axis."""
    # x is not known yet, so look for the gate first, and then take the product apart up to x.
    _, factors = Match(match.rewriter).product(last)
    for gate in factors:
        try:
            inner = Match(match.rewriter)
            x, approximate = _gelu_gate(inner, gate)
            scale, outer = inner.product(last, of=x)
            require(near(scale, 0.5) and Counter(outer) == Counter((x, gate)))
            require(same(x.shape, last.shape))
        except NoMatchError:
            continue
        match.ops.update(inner.ops)
        return Fused(activation.gelu, (x,), {"approximate": approximate})
    raise NoMatchError


def _gelu_gate(match: Match, gate: Value) -> tuple[Value, str]:
    curve, one = match.plus_number(gate)
    require(one == 1)
    if curve.op is not None and curve.op.primitive is each.erf:
        scale, x = match.scaled(match.inside(curve, each.erf).inputs[0])
        require(near(scale, math.sqrt(0.5)))
        return x, "none"
    scale, total = match.scaled(match.inside(curve, each.tanh).inputs[0])
    x, cubic = match.inside(total, each.add).inputs
    weight, factors = match.product(cubic, of=x)
    require(near(scale, activation.GELU_SLOPE) and near(weight, activation.GELU_CUBIC))
    require(factors == [x, x, x])
    return x, "tanh"


def _before_softmax(match: Match, weights: Value) -> Value:
    """The `x` of a softmax over its last axis. ONNX's opset converter flattens the others."""
    is_flat = weights.op is not None and weights.op.primitive is movement.reshape
    rows = match.inside(weights, movement.reshape).inputs[0] if is_flat else weights
    softmax = match.inside(rows, activation.softmax)
    require(softmax.settings["axis"] == len(rows.shape) - 1)
    (x,) = match.inside(softmax.inputs[0], movement.reshape).inputs if is_flat else softmax.inputs
    require(same(x.shape, weights.shape) and same(rows.shape[-1], x.shape[-1]))
    return x


def _attention(match: Match, last: Value) -> Fused:
    """Precondition: all is of rank 4, only the mask broadcasts, and the scale is ordinary."""
    weights, v = match.inside(last, matmul.matmul).inputs
    guard = None
    if weights.op is not None and weights.op.primitive is each.where:
        guarded = weights
        guard, zero, weights = match.inside(guarded, each.where).inputs
        require(number_in(zero) == 0 and same(guarded.shape, weights.shape))
    require(len(weights.shape) == 4)
    scores, masks = _before_softmax(match, weights), []
    if scores.op is not None and scores.op.primitive is each.add:
        scores, mask = match.inside(scores, each.add).inputs
        source = Match(match.rewriter).scaled(scores)[1].op
        if source is None or source.primitive is not matmul.matmul:
            scores, mask = mask, scores
        masks.append(mask)
    scale, scores = match.scaled(scores)
    (q_scale, q), (k_scale, k) = map(match.scaled, match.inside(scores, matmul.matmul).inputs)
    require(same(scores.shape, weights.shape))
    require(all(len(x.shape) == 4 and x.shape[:2] == weights.shape[:2] for x in (q, k, v)))
    k = match.emit(movement.permute, k, axes=(0, 1, 3, 2))
    masks = [match.emit(movement.reshape, m, shape=(1, 1, 1, 1, *m.shape)[-4:]) for m in masks]
    settings = {"scale": scale * q_scale * k_scale}
    require(1 / MAX_SCALE < abs(settings["scale"]) < MAX_SCALE)
    if guard is None:
        return Fused(attention.attention, (q, k, v, *masks), settings)
    require(masks)
    return _guarded_attention(match, guard, weights, (q, k, v, masks[0]), settings)


def _guarded_attention(
    match: Match, guard: Value, weights: Value, operands: Sequence[Value], settings: dict[str, Any]
) -> Fused:
    """Attention whose weights are zeroed where `guard` holds, as exporters do to a blind query's.

    Precondition: `guard` is one flag a row, or `weights != weights`. Softmax makes a row NaN whole.
    """
    q, k, v, mask = operands
    zero, is_flag = match.filled(v, (), 0), same(guard.shape[-1:], (1,))
    blind = guard
    if not is_flag:
        (ordinary,) = match.inside(guard, each.bitwise_not).inputs
        require(all(x is weights for x in match.inside(ordinary, each.eq).inputs))
        require(mask.shape[3] != 0)
        peaks = match.emit(each.abs_, match.emit(max_, mask, axes=(3,), keepdims=True))
        sighted = match.emit(each.lt, peaks, match.filled(mask, (), math.inf))
        blind = match.emit(each.bitwise_not, sighted)
    # A blind query is unmasked, so that its NaNs reach no gradient.
    mask = match.emit(each.where, blind, zero, mask)
    y = match.emit(attention.attention, q, k, v, mask, **settings)
    # Zero weights give zero, or NaN in a column of v that is not finite.
    vanished = match.emit(each.mul, match.emit(each.stop_gradient, v), zero)
    nothing = match.emit(sum_, vanished, axes=(2,), keepdims=True)
    if is_flag:
        return Fused(each.where, (blind, nothing, y), {})
    # Any other NaN in y comes from its row's weights or from such a column.
    kept = match.emit(each.bitwise_and, sighted, match.emit(each.eq, y, y))
    return Fused(each.where, (kept, y, nothing), {})


def _log_softmax(match: Match, last: Value) -> Fused:
    """Precondition: the sum is over one axis, and keeps it.

    An infinite element overflows the sum. Its row is then NaN, where the pieces give NaN and -inf.
    """
    x, logarithm = match.inside(last, each.sub).inputs
    total = match.inside(match.inside(logarithm, each.log).inputs[0], sum_)
    require(match.inside(total.inputs[0], each.exp).inputs[0] is x)
    require(total.settings["keepdims"] and len(total.settings["axes"]) == 1)
    return Fused(activation.log_softmax, (x,), {"axis": total.settings["axes"][0]})


def _conv_batch_norm(match: Match, last: Value) -> Fused:
    """Precondition: weights and statistics are fixed and of 32 bits or more, and `eps` is positive.

    Their values are unknown here. If one is not finite, an infinite result may be NaN instead.
    """
    norm = match.inside(last, normalization.batch_norm)
    convolved, mean, variance, gain, offset = norm.inputs
    conv = match.inside(convolved, convolution.conv)
    x, weight, *bias = conv.inputs
    require(x.dtype.itemsize > 2 and norm.settings["eps"] > 0)
    require(all(map(match.rewriter.is_fixed, (*conv.inputs[1:], *norm.inputs[1:]))))
    eps = match.filled(x, (), norm.settings["eps"])
    scale = match.emit(each.div, gain, match.emit(each.sqrt, match.emit(each.add, variance, eps)))
    column = match.emit(movement.reshape, scale, shape=(*scale.shape, *(1 for _ in x.shape[1:])))
    shift = match.emit(each.mul, match.emit(each.sub, mean, bias[0]) if bias else mean, scale)
    inputs = x, match.emit(each.mul, weight, column), match.emit(each.sub, offset, shift)
    return Fused(convolution.conv, inputs, dict(conv.settings))


_MATCHERS: dict[Primitive, Sequence[Matcher]] = {
    each.add: (_layer_norm,),
    each.sub: (_log_softmax,),
    each.mul: (_layer_norm, _rms_norm, _gelu),
    each.div: (_layer_norm, _rms_norm, _gelu),
    matmul.matmul: (_attention,),
    normalization.batch_norm: (_conv_batch_norm,),
}


def fuse_patterns(
    builder: Builder, device: Device, outputs: Sequence[Value], fixed: Collection[Value]
) -> None:
    """Rewrite, in place, what `outputs` depend on. `fixed` are the inputs that are weights."""
    Rewriter(builder, device, outputs, fixed).run(_MATCHERS)
