"""Recognising layer norm, GELU and attention in their exported pieces, and folding batch norm.

A matcher starts at a pattern's last operation and collects the values inside it. The rewrite
happens only if nothing outside reads those, so no work is ever done twice.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from tynx._capture.builder import Builder, number_in
from tynx._capture.program import Op, Value, schedule, used_values
from tynx._devices import Device
from tynx._dim import is_dynamic, same
from tynx._engine.primitive import Primitive
from tynx._engine.state import using
from tynx._primitives import activation, attention, convolution, matmul, movement, normalization
from tynx._primitives import elementwise as each
from tynx._primitives.reduction import max_, sum_

_MAX_FACTORS = 6


class _NoMatch(Exception):
    """The operations are not this pattern."""


class _Fused(NamedTuple):
    primitive: Primitive
    inputs: Sequence[Value]
    settings: dict[str, Any]


def _require(condition: object) -> None:
    if not condition:
        raise _NoMatch


def _near(value: float, expected: float) -> bool:
    return math.isclose(value, expected, rel_tol=2e-6)


class _Match:
    """One attempt at one pattern."""

    def __init__(self, rewriter: _Rewriter) -> None:
        self.rewriter = rewriter
        self.ops: dict[Op, None] = {}

    def inside(self, value: Value, primitive: Primitive) -> Op:
        """Take the operation that made `value` into the pattern."""
        op = value.op
        if op is None or op.primitive is not primitive:
            raise _NoMatch
        self.ops[op] = None
        return op

    def emit(self, primitive: Primitive, *inputs: Value, **settings: Any) -> Value:
        return self.rewriter.builder.call(primitive, self.rewriter.device, *inputs, **settings)

    def filled(self, like: Value, shape: tuple[int, ...], element: float) -> Value:
        wide = self.rewriter.builder.constant(np.full(shape, element, _host_dtype(like)))
        return self.emit(each.cast, wide, dtype=like.dtype)

    def product(self, value: Value, of: Value | None = None) -> tuple[float, list[Value]]:
        """`value` as a number times other values. Past `of`, nothing is taken apart."""
        factors: list[Value] = []
        scale, pending = 1.0, [value]
        while pending:
            part = pending.pop()
            op, number = part.op, number_in(part)
            if number is not None:
                scale *= number
            elif op is None or part is of or len(factors) + len(pending) > _MAX_FACTORS:
                factors.append(part)
            elif op.primitive is each.mul:
                pending += self.inside(part, each.mul).inputs
            elif op.primitive is each.div and number_in(op.inputs[1]):
                scale /= number_in(op.inputs[1])
                pending.append(self.inside(part, each.div).inputs[0])
            elif op.primitive is each.pow_ and number_in(op.inputs[1]) in (2, 3):
                pending += [self.inside(part, each.pow_).inputs[0]] * int(number_in(op.inputs[1]))
            else:
                factors.append(part)
        return scale, factors

    def scaled(self, value: Value) -> tuple[float, Value]:
        """`value` as a number times one other value of the same shape."""
        scale = 1.0
        while (op := value.op) is not None and op.primitive in (each.mul, each.div):
            first, second = op.inputs
            if op.primitive is each.mul and number_in(first) is not None:
                first, second = second, first
            number = number_in(second)
            if not number or not same(first.shape, value.shape) or self.rewriter.uses[value] > 1:
                break
            self.ops[op] = None
            scale, value = scale * number if op.primitive is each.mul else scale / number, first
        return scale, value

    def plus_number(self, value: Value) -> tuple[Value, float]:
        first, second = self.inside(value, each.add).inputs
        if number_in(first) is not None:
            first, second = second, first
        _require(number_in(second) is not None)
        return first, number_in(second)

    def row_mean(self, value: Value) -> Value:
        """The `x` of `x.mean(-1, keepdim=True)`."""
        scale, factors = self.product(value)
        _require(len(factors) == 1)
        op = self.inside(factors[0], sum_)
        shape = op.inputs[0].shape
        _require(op.settings["keepdims"] and op.settings["axes"] == (len(shape) - 1,))
        _require(not is_dynamic(shape[-1]) and _near(scale * shape[-1], 1))
        return op.inputs[0]


def _host_dtype(value: Value) -> str:
    return "float64" if value.dtype == "float64" else "float32"


def _layer_norm(match: _Match, last: Value) -> _Fused:
    affine: dict[Primitive, Value] = {}
    value = last
    for primitive in (each.add, each.mul):
        if value.op is not None and value.op.primitive is primitive:
            value, other = match.inside(value, primitive).inputs
            if len(value.shape) < len(other.shape):
                value, other = other, value
            _require(same(other.shape, last.shape[-1:]))
            affine[primitive] = other
    centred, deviation = match.inside(value, each.div).inputs
    x, mean = match.inside(centred, each.sub).inputs
    _require(match.row_mean(mean) is x)
    variance, eps = match.plus_number(match.inside(deviation, each.sqrt).inputs[0])
    _require(match.product(match.row_mean(variance)) == (1, [centred, centred]))
    weight = affine.get(each.mul) or match.filled(x, x.shape[-1:], 1)
    bias = affine.get(each.add) or match.filled(x, x.shape[-1:], 0)
    return _Fused(normalization.layer_norm, (x, weight, bias), {"eps": float(eps)})


def _gelu(match: _Match, last: Value) -> _Fused:
    # x is not known yet, so look for the gate first, and then take the product apart up to x.
    _, factors = _Match(match.rewriter).product(last)
    for gate in factors:
        try:
            inner = _Match(match.rewriter)
            x, approximate = _gelu_gate(inner, gate)
            scale, outer = inner.product(last, of=x)
            _require(_near(scale, 0.5) and Counter(outer) == Counter((x, gate)))
        except _NoMatch:
            continue
        match.ops.update(inner.ops)
        return _Fused(activation.gelu, (x,), {"approximate": approximate})
    raise _NoMatch


def _gelu_gate(match: _Match, gate: Value) -> tuple[Value, str]:
    curve, one = match.plus_number(gate)
    _require(one == 1)
    if curve.op is not None and curve.op.primitive is each.erf:
        scale, x = match.scaled(match.inside(curve, each.erf).inputs[0])
        _require(_near(scale, math.sqrt(0.5)))
        return x, "none"
    scale, total = match.scaled(match.inside(curve, each.tanh).inputs[0])
    x, cubic = match.inside(total, each.add).inputs
    weight, factors = match.product(cubic, of=x)
    _require(_near(scale, activation.GELU_SLOPE) and _near(weight, activation.GELU_CUBIC))
    _require(factors == [x, x, x])
    return x, "tanh"


def _attention(match: _Match, last: Value) -> _Fused:
    weights, v = match.inside(last, matmul.matmul).inputs
    guard = None
    if weights.op is not None and weights.op.primitive is each.where:
        guarded = weights
        guard, zero, weights = match.inside(guarded, each.where).inputs
        _require(number_in(zero) == 0 and same(guarded.shape, weights.shape))
    softmax = match.inside(weights, activation.softmax)
    _require(len(weights.shape) == 4 and softmax.settings["axis"] == 3)
    scores, masks = softmax.inputs[0], []
    if scores.op is not None and scores.op.primitive is each.add:
        scores, mask = match.inside(scores, each.add).inputs
        source = _Match(match.rewriter).scaled(scores)[1].op
        if source is None or source.primitive is not matmul.matmul:
            scores, mask = mask, scores
        masks.append(mask)
    scale, scores = match.scaled(scores)
    (q_scale, q), (k_scale, k) = map(match.scaled, match.inside(scores, matmul.matmul).inputs)
    _require(same(scores.shape, weights.shape))
    _require(all(len(x.shape) == 4 and x.shape[:2] == weights.shape[:2] for x in (q, k, v)))
    k = match.emit(movement.permute, k, axes=(0, 1, 3, 2))
    masks = [match.emit(movement.reshape, m, shape=(1, 1, 1, 1, *m.shape)[-4:]) for m in masks]
    settings = {"scale": scale * q_scale * k_scale}
    if guard is None:
        return _Fused(attention.attention, (q, k, v, *masks), settings)
    # Exporters zero the NaNs of a query that sees no key. Unmask it, and zero its result instead.
    _require(masks)
    blind = _blind_queries(match, guard, weights, masks[0])
    y = match.emit(
        attention.attention, q, k, v, match.emit(each.where, blind, zero, masks[0]), **settings
    )
    return _Fused(each.where, (blind, zero, y), {})


def _blind_queries(match: _Match, guard: Value, weights: Value, mask: Value) -> Value:
    """The rows that `guard` picks, if it is one flag a row or `weights != weights`."""
    if same(guard.shape[-1:], (1,)):
        return guard
    (ordinary,) = match.inside(guard, each.bitwise_not).inputs
    _require(all(x is weights for x in match.inside(ordinary, each.eq).inputs))
    _require(mask.shape[3] != 0)
    peaks = match.emit(max_, mask, axes=(3,), keepdims=True)
    return match.emit(each.eq, peaks, match.filled(mask, (), -math.inf))


def _log_softmax(match: _Match, last: Value) -> _Fused:
    x, logarithm = match.inside(last, each.sub).inputs
    total = match.inside(match.inside(logarithm, each.log).inputs[0], sum_)
    _require(match.inside(total.inputs[0], each.exp).inputs[0] is x)
    _require(total.settings["keepdims"] and len(total.settings["axes"]) == 1)
    return _Fused(activation.log_softmax, (x,), {"axis": total.settings["axes"][0]})


def _conv_batch_norm(match: _Match, last: Value) -> _Fused:
    norm = match.inside(last, normalization.batch_norm)
    convolved, mean, variance, gain, offset = norm.inputs
    conv = match.inside(convolved, convolution.conv)
    x, weight, *bias = conv.inputs
    _require(x.dtype.itemsize > 2)
    _require(all(map(match.rewriter.is_fixed, (*conv.inputs[1:], *norm.inputs[1:]))))
    eps = match.filled(x, (), norm.settings["eps"])
    scale = match.emit(each.div, gain, match.emit(each.sqrt, match.emit(each.add, variance, eps)))
    column = match.emit(movement.reshape, scale, shape=(*scale.shape, *(1 for _ in x.shape[1:])))
    shift = match.emit(each.mul, match.emit(each.sub, mean, bias[0]) if bias else mean, scale)
    inputs = x, match.emit(each.mul, weight, column), match.emit(each.sub, offset, shift)
    return _Fused(convolution.conv, inputs, dict(conv.settings))


_MATCHERS = {
    each.add: (_layer_norm,),
    each.sub: (_log_softmax,),
    each.mul: (_layer_norm, _gelu),
    each.div: (_layer_norm, _gelu),
    matmul.matmul: (_attention,),
    normalization.batch_norm: (_conv_batch_norm,),
}


class _Rewriter:
    def __init__(
        self, builder: Builder, device: Device, outputs: Sequence[Value], fixed: Collection[Value]
    ) -> None:
        self.builder, self.device, self.fixed = builder, device, set(fixed)
        self.ops = schedule(outputs)
        self.uses = Counter(used_values(self.ops, outputs))
        for op in self.ops:
            if all(map(self.is_fixed, op.inputs)):
                self.fixed.update(op.outputs)

    def is_fixed(self, value: Value) -> bool:
        return value.array is not None or value in self.fixed

    def run(self) -> None:
        # Last first, so that the longest match wins.
        absorbed: set[Op] = set()
        for op in reversed(self.ops):
            if op not in absorbed and op.outputs[0].dtype.is_floating_point:
                for matcher in _MATCHERS.get(op.primitive, ()):
                    match = _Match(self)
                    try:
                        with using(label=op.label):
                            self._replace(op, matcher(match, op.outputs[0]), match.ops)
                    except _NoMatch:
                        continue
                    absorbed.update(match.ops)
                    break

    def _replace(self, last: Op, fused: _Fused, inside: Collection[Op]) -> None:
        inner_uses = used_values(inside, ())
        for op in inside:
            _require(op is last or self.uses[op.outputs[0]] == inner_uses.get(op.outputs[0]))
        shape, _ = fused.primitive.rule(*fused.inputs, **fused.settings)
        _require(len(shape) == len(last.outputs[0].shape) and shape == last.outputs[0].shape)
        self.uses.subtract(inner_uses)
        self.uses.update(fused.inputs)
        last.primitive, last.inputs, last.settings = fused[0], tuple(fused[1]), fused[2]


def fuse_patterns(
    builder: Builder, device: Device, outputs: Sequence[Value], fixed: Collection[Value]
) -> None:
    """Rewrite, in place, what `outputs` depend on. `fixed` are the inputs that are weights."""
    _Rewriter(builder, device, outputs, fixed).run()
