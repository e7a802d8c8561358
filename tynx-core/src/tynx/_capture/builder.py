"""Building a program, with constant folding, CSE and algebraic identities applied on the way."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tynx import _dtypes
from tynx._capture.program import Op, Value
from tynx._devices import Device
from tynx._dim import is_dynamic, same, structure
from tynx._dtypes import DType
from tynx._engine.dispatch import apply_many
from tynx._engine.primitive import Primitive, Result
from tynx._engine.state import current, using
from tynx._engine.tensor import Shape, Tensor, wrap
from tynx._primitives import activation, elementwise, movement
from tynx.backend import Buffer, Settings

SMALL = 1024
"""Elements that a constant may have without anyone asking whether it is worth storing."""


def constant_buffer(value: Value, device: Device) -> Buffer:
    """A constant's buffer, which is uploaded once."""
    assert value.array is not None and value.buffers is not None
    if device not in value.buffers:
        value.buffers[device] = device._backend.from_numpy(value.array)
    return value.buffers[device]


def number_in(value: Value) -> Any:
    """The element of a one-element constant, or None."""
    return value.array.item() if value.array is not None and value.array.size == 1 else None


def settings_key(settings: Settings) -> tuple[Any, ...]:
    return tuple([(name, structure(settings[name])) for name in sorted(settings)])


class Builder:
    """Makes the values of one program."""

    def __init__(self) -> None:
        self.owner = object()
        self._known: dict[Any, Any] = {}

    def input(self, shape: Shape, dtype: DType) -> Value:
        return Value(shape, dtype, self.owner)

    def constant(self, array: NDArray[Any]) -> Value:
        small = array.size <= SMALL
        key = (array.dtype, array.shape, array.tobytes()) if small else None
        value: Value | None = self._known.get(key)
        if value is None:
            value = Value(array.shape, _dtypes.as_dtype(array.dtype), self.owner)
            value.array, value.buffers = np.array(array, order="C"), {}
            value.array.flags.writeable = False
            if small:
                self._known[key] = value
        return value

    def emit(
        self,
        primitive: Primitive,
        inputs: Sequence[Value],
        settings: Settings,
        results: Sequence[Result],
        device: Device,
    ) -> Sequence[Value]:
        """The values of an operation, recorded only if no simpler ones equal them."""
        simplify = _IDENTITIES.get(primitive)
        simpler = simplify(inputs, settings, results[0]) if simplify else None
        if isinstance(simpler, Value):
            return (simpler,)
        if simpler is not None:
            return self.emit(primitive, *simpler, results, device)
        key = (primitive, tuple(inputs), settings_key(settings))
        outputs: Sequence[Value] | None = self._known.get(key)
        if outputs is None:
            if _is_foldable(inputs, settings, results):
                outputs = self._fold(primitive, inputs, settings, device)
            else:
                outputs = Op(
                    primitive, inputs, settings, results, current.label, self.owner
                ).outputs
            self._known[key] = outputs
        return outputs

    def call(self, primitive: Primitive, device: Device, *inputs: Value, **settings: Any) -> Value:
        """`emit` for a pass: the shape rule is run here."""
        result = primitive.rule(*inputs, **settings)
        return self.emit(primitive, inputs, settings, [result], device)[0]

    def _fold(
        self, primitive: Primitive, inputs: Sequence[Value], settings: Settings, device: Device
    ) -> list[Value]:
        with using(trace=None):
            operands = [constant_tensor(value, device) for value in inputs]
            return [
                self.constant(device._backend.to_numpy(result._cell.buffer))
                for result in apply_many(primitive, operands, settings, device)
            ]


def constant_tensor(value: Value, device: Device) -> Tensor:
    """A constant as a tensor, in the open trace if there is one."""
    assert value.array is not None
    trace = current.trace
    buffer = constant_buffer(value, device) if trace is None else trace.constant(value.array)
    return wrap(buffer, value.shape, value.dtype, device)


def _is_foldable(inputs: Sequence[Value], settings: Settings, results: Sequence[Result]) -> bool:
    # Larger ones are computed once as well, but later, and only if they turn out to be needed.
    return (
        all(value.array is not None for value in inputs)
        and not any(map(is_dynamic, settings.values()))
        and all(
            dtype is not _dtypes.bfloat16 and math.prod(shape) <= SMALL for shape, dtype in results
        )
    )


# An identity gives the value that an operation equals, simpler inputs and settings for it, or None.
# Each holds bit for bit, for NaN, infinities and both zeros, under the precondition that it states.
_Simpler = Value | tuple[Sequence[Value], Settings] | None
_Identity = Callable[[Sequence[Value], Settings, Result], _Simpler]


def _made_by(value: Value, primitive: Primitive) -> Op | None:
    return value.op if value.op is not None and value.op.primitive is primitive else None


def _unchanged(inputs: Sequence[Value], settings: Settings, result: Result) -> _Simpler:
    """Precondition: shape and dtype stay, for all sizes. No slice reverses, and no pad crops."""
    (x, *others), (shape, dtype) = inputs, result
    return x if not others and x.dtype is dtype and same(x.shape, shape) else None


def _reshape(inputs: Sequence[Value], settings: Settings, result: Result) -> _Simpler:
    """Only the last of several reshapes counts. There is no precondition."""
    inner = _made_by(inputs[0], movement.reshape)
    return _unchanged(inputs, settings, result) or ((inner.inputs, settings) if inner else None)


def _permute(inputs: Sequence[Value], settings: Settings, result: Result) -> _Simpler:
    """Two permutations are one, and the trivial one is none. There is no precondition."""
    axes = settings["axes"]
    if axes == tuple(range(len(axes))):
        return inputs[0]
    inner = _made_by(inputs[0], movement.permute)
    if inner is None:
        return None
    return inner.inputs, {"axes": tuple(inner.settings["axes"][axis] for axis in axes)}


def _concat(inputs: Sequence[Value], settings: Settings, result: Result) -> _Simpler:
    """Drops parts. Precondition: they are empty for all sizes."""
    filled = [part for part in inputs if not same(part.shape[settings["axis"]], 0)]
    if 0 < len(filled) < len(inputs):
        return filled, settings
    return inputs[0] if len(inputs) == 1 else None


def _neutral(element: float, commutes: bool) -> _Identity:
    """Precondition: the constant doesn't broadcast the other operand, and a float has the sign of
    `element` even if it is zero, since -0.0 + 0.0 is 0.0.
    """

    def identity(inputs: Sequence[Value], settings: Settings, result: Result) -> _Simpler:
        for kept, other in (inputs, inputs[::-1]) if commutes else (inputs,):
            number = number_in(other)
            if number == element and same(kept.shape, result[0]):
                is_float = isinstance(number, float)
                if not is_float or math.copysign(1, number) == math.copysign(1, element):
                    return kept
        return None

    return identity


def _relu(inputs: Sequence[Value], settings: Settings, result: Result) -> _Simpler:
    """Adding 0.0 changes only the sign of a zero, which `relu` leaves to the backend anyway."""
    total = _made_by(inputs[0], elementwise.add)
    kept = _neutral(0.0, commutes=True)(total.inputs, {}, result) if total else None
    if isinstance(kept, Value):
        return (kept,), settings
    return _idempotent(activation.relu)(inputs, settings, result)


def _idempotent(primitive: Primitive) -> _Identity:
    """Precondition: the primitive changes none of its own results."""
    return lambda inputs, settings, result: inputs[0] if _made_by(inputs[0], primitive) else None


def _involution(primitive: Primitive) -> _Identity:
    """Precondition: the primitive undoes itself, also on the least integer, which wraps."""

    def identity(inputs: Sequence[Value], settings: Settings, result: Result) -> _Simpler:
        inner = _made_by(inputs[0], primitive)
        return inner.inputs[0] if inner else None

    return identity


_IDENTITIES: dict[Primitive, _Identity] = {
    movement.reshape: _reshape,
    movement.permute: _permute,
    movement.concat: _concat,
    movement.expand: _unchanged,
    movement.slice_: _unchanged,
    movement.pad: _unchanged,
    elementwise.cast: _unchanged,
    activation.relu: _relu,
    elementwise.add: _neutral(-0.0, commutes=True),
    elementwise.sub: _neutral(0.0, commutes=False),
    elementwise.mul: _neutral(1, commutes=True),
    elementwise.div: _neutral(1, commutes=False),
    **{p: _involution(p) for p in (elementwise.neg, elementwise.bitwise_not)},
    **{p: _idempotent(p) for p in (elementwise.abs_, elementwise.floor, elementwise.round_)},
}
