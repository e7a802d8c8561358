"""A stretch of a graph as one captured call, traced once for all the sizes that vary."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import tynx
from tynx import CaptureError, Tensor
from tynx.extend.graph import Replay, Staged, is_recording_calls, is_tracing
from tynx.extend.sizes import Dim, hint, is_dynamic, source
from tynx_onnx._ir.limits import MAX_SHAPE_ELEMENTS
from tynx_onnx._ir.values import Known, Narrow, Value, as_known, known_sizes
from tynx_onnx._runtime.interpreter import Block, Environment, Weights
from tynx_onnx._runtime.partition import Stretch

_Varying: TypeAlias = tuple[tuple[int, Hashable], ...]
"""The axes of a tensor, or the elements of a host array, that vary, each with a symbol's name."""

_FREE_TRACES = 12
"""After this many, tracing has failed to generalise: a new case runs eagerly until it recurs."""
_SIGHTINGS_PER_TRACE = 4
_MAX_CASES = 64
_MAX_SIZE = 1 << 31


class Tracing:
    """What the segments of one model know about which sizes vary.

    It starts from the file's dynamic axes, and each trace adds those of its results. A size that
    nobody expected to vary is added when it first does.
    """

    def __init__(
        self,
        weights: Weights,
        from_shapes: set[str],
        simplify: bool,
        dynamic_axes: Mapping[str, Mapping[int, str]],
        precision: str = "float32",
    ) -> None:
        self.precision = precision
        self.weights, self.from_shapes, self.simplify = weights, from_shapes, simplify
        self._varying: dict[tuple[str, bool], _Varying] = {
            (name, False): tuple(axes.items()) for name, axes in dynamic_axes.items()
        }
        self._first_seen: dict[tuple[str, bool], Sequence[int]] = {}
        self._inputs = set(dynamic_axes)

    def expect(self, name: str, on_host: bool, varying: Mapping[int, Hashable]) -> None:
        known = dict(self._varying.get((name, on_host), ()))
        if not varying.keys() <= known.keys():
            self._varying[name, on_host] = tuple(sorted({**varying, **known}.items()))

    def varying(self, name: str, on_host: bool, sizes: Sequence[int]) -> _Varying:
        """Note a tensor's shape or a host array's elements, and say which of them vary."""
        key = (name, on_host)
        plain = sizes if not is_tracing() else tuple(map(hint, sizes))
        if on_host and key not in self._first_seen and self._is_from_data(name):
            self.expect(name, on_host, {index: (name, index) for index in range(len(sizes))})
        first = self._first_seen.setdefault(key, plain)
        if first != plain or plain is not sizes:
            changed = {
                index: (name, index)
                for index, size in enumerate(sizes)
                if is_dynamic(size) or (len(first) == len(sizes) and size != first[index])
            }
            self.expect(name, on_host, changed)
        return self._varying.get(key, ())

    def _is_from_data(self, name: str) -> bool:
        return not (name in self.from_shapes or name in self._inputs or name in self.weights)


class _OnDevice(NamedTuple):
    """An input that is passed as a tensor."""

    varying: _Varying
    narrow_dtype: str | None


class _OnHost(NamedTuple):
    """An input that the trace is specialised to, apart from its varying integers."""

    dtype: str
    shape: tuple[int, ...]
    elements: tuple[int, ...] | bytes
    varying: _Varying


class _Sizes(NamedTuple):
    """A result that is a host array with dynamic sizes, in a form that a replay can evaluate."""

    sizes: list[int]
    shape: tuple[int, ...]
    dtype: str


class _Wide(NamedTuple):
    values: Tensor
    dtype: str


_Layout: TypeAlias = tuple[_OnDevice | _OnHost | None, ...]


class _NotYet(Exception):
    """This case has not recurred often enough to be worth a trace."""


class Segment:
    def __init__(self, stretch: Stretch, live: Collection[str], tracing: Tracing) -> None:
        produced = dict.fromkeys(
            name for instruction in stretch.instructions for name in instruction.outputs
        )
        needed = dict.fromkeys(
            name for instruction in stretch.instructions for name in instruction.needs
        )
        self.reads = stretch.reads
        self.outputs = [name for name in produced if name in live]
        self.needs = [
            name
            for name in needed
            if name in self.reads or not (name in produced or name in tracing.weights)
        ]
        self.block = Block(stretch.instructions, self.outputs)
        self.has_run_eagerly = False
        self._tracing = tracing
        self._cases: dict[_Layout, Staged] = {}
        self._sightings: Counter[Hashable] = Counter()
        self.trace_count = 0
        self._is_capturable = True

    def run(self, environment: Environment) -> None:
        results = None
        if is_recording_calls():  # An export's trace wants the nodes as they are written.
            inner = Environment(environment)
            self.block.run(inner)
            return environment.update({name: inner[name] for name in self.outputs})
        call = self._prepare(environment) if self._is_capturable else None
        if call is not None:
            try:
                results = list(map(_unpacked, call[0](*call[1])))
            except _NotYet:
                pass
            except CaptureError:  # An operator reads values that it didn't declare.
                self._is_capturable = False
        if results is None:
            self.has_run_eagerly = True
            inner = Environment(environment)
            self.block.run(inner)
            results = [inner[name] for name in self.outputs]
        environment.update(zip(self.outputs, results, strict=True))

    def _prepare(self, environment: Environment) -> tuple[Staged, list[Tensor]] | None:
        """The captured function for these inputs and its arguments, unless they can't be passed."""
        tracing, device = self._tracing, environment.device
        layout: list[_OnDevice | _OnHost | None] = []
        tensors: list[Tensor] = []
        for name in self.needs:
            value = environment[name]
            if value is None:
                layout.append(None)
                continue
            if isinstance(value, list) or value.dtype == "string":
                return None
            if name in self.reads:
                if tynx.is_grad_enabled() and getattr(value, "requires_grad", False):
                    return None  # It may have other uses, which a gradient must pass through.
                value = as_known(value)
            elif isinstance(value, Known) and not self._stays_on_host(name, value):
                value = value.on(device)
            if isinstance(value, Known):
                layout.append(self._on_host(name, value, tensors, device))
            else:
                tensor = value.values if isinstance(value, Narrow) else value
                varying = tracing.varying(name, False, tensor.shape)
                layout.append(_OnDevice(varying, None if tensor is value else value.dtype))
                tensors.append(tensor)
        key = tuple(layout)
        return self._cases.get(key) or self._add_case(key), tensors

    def _stays_on_host(self, name: str, value: Known) -> bool:
        is_flag = value.dtype == "bool" and value.array.size == 1
        is_shape = name in self._tracing.from_shapes and value.array.size <= MAX_SHAPE_ELEMENTS
        return is_flag or is_shape or value.is_dynamic

    def _on_host(self, name: str, value: Known, tensors: list[Tensor], device: str) -> _OnHost:
        if "int" not in value.dtype or value.array.size > MAX_SHAPE_ELEMENTS:
            array = value.array.astype(value.dtype) if value.is_dynamic else value.array
            return _OnHost(value.dtype, value.shape, array.tobytes(), ())
        elements = value.array.reshape(-1).tolist()
        varying = tuple(
            (index, symbol)
            for index, symbol in self._tracing.varying(name, True, tuple(elements))
            if index < len(elements) and 0 <= elements[index] < _MAX_SIZE
        )
        # Capture varies only tensors' sizes, so an integer travels as an axis of an empty tensor.
        for index, _ in varying:
            tensors.append(tynx.zeros((0, elements[index]), device=device))
            elements[index] = 0
        return _OnHost(value.dtype, value.shape, tuple(map(int, elements)), varying)

    def _add_case(self, layout: _Layout) -> Staged:
        dynamic: list[Mapping[int, Hashable]] = []
        for entry in layout:
            if isinstance(entry, _OnDevice):
                dynamic.append(dict(entry.varying))
            elif entry is not None:
                dynamic += [{1: symbol} for _, symbol in entry.varying]

        def function(*tensors: Tensor) -> list[Any]:
            return self._trace(layout, dynamic, tensors)

        if len(self._cases) >= _MAX_CASES:
            self._cases = {}
        staged = Staged(function, dynamic, self._tracing.simplify, self._tracing.precision)
        self._cases[layout] = staged
        return staged

    def _trace(
        self, layout: _Layout, dynamic: Sequence[Mapping[int, Hashable]], tensors: Sequence[Tensor]
    ) -> list[Any]:
        self._admit((layout, *(tuple(map(hint, tensor.shape)) for tensor in tensors)))
        environment = Environment(self._tracing.weights)
        remaining = iter(tensors)
        for name, entry in zip(self.needs, layout, strict=True):
            if isinstance(entry, _OnDevice):
                tensor, dtype = next(remaining), entry.narrow_dtype
                environment[name] = tensor if dtype is None else Narrow(tensor, dtype)
            elif entry is None:
                environment[name] = None
            elif isinstance(entry.elements, bytes):
                array = np.frombuffer(entry.elements, entry.dtype)
                environment[name] = Known(array.reshape(entry.shape), entry.dtype)
            else:
                elements = np.array(entry.elements, object)
                for index, _ in entry.varying:
                    elements[index] = next(remaining).shape[1]
                environment[name] = known_sizes(elements.reshape(entry.shape), entry.dtype)
        self.block.run(environment)

        symbols = {
            source(tensor.shape[axis]): symbol
            for tensor, axes in zip(tensors, dynamic, strict=True)
            for axis, symbol in axes.items()
            if axis < len(tensor.shape)
        }
        for name in self.outputs:
            self._announce(name, environment[name], symbols)
        return [_packed(environment[name]) for name in self.outputs]

    def _admit(self, case: Hashable) -> None:
        if self.trace_count >= _FREE_TRACES and self._sightings[case] < _SIGHTINGS_PER_TRACE:
            if len(self._sightings) >= 4 * _MAX_CASES:
                self._sightings = Counter()
            self._sightings[case] += 1
            raise _NotYet
        self._sightings.pop(case, None)
        self.trace_count += 1

    def _announce(self, name: str, value: Value, symbols: Mapping[str, Hashable]) -> None:
        """Tell later segments which sizes of a result vary, and which are equal to each other."""
        if value is not None and not isinstance(value, list):
            sizes = value.array.flat if isinstance(value, Known) else value.shape
            varying = {
                index: symbols.get(size.source, (id(self), size.source))
                for index, size in enumerate(sizes)
                if type(size) is Dim
            }
            self._tracing.expect(name, isinstance(value, Known), varying)

    def replay(self, environment: Environment) -> Replay | None:
        """The compiled graph for these inputs, if its arguments are just the tensors in `needs`."""
        if self.reads or not self._is_capturable:
            return None
        if not all(isinstance(environment[name], Tensor) for name in self.needs):
            return None
        call = self._prepare(environment)
        try:
            return None if call is None else call[0].replay(*call[1])
        except (_NotYet, CaptureError):
            return None


def _packed(value: Value) -> Any:
    if isinstance(value, list):
        return list(map(_packed, value))
    if isinstance(value, Narrow):
        return _Wide(value.values, value.dtype)
    if isinstance(value, Known) and value.is_dynamic:
        return _Sizes(value.array.reshape(-1).tolist(), value.shape, value.dtype)
    return value


def _unpacked(result: Any) -> Any:
    if isinstance(result, list):
        return list(map(_unpacked, result))
    if isinstance(result, _Wide):
        return Narrow(*result)
    if isinstance(result, _Sizes):
        return known_sizes(np.array(result.sizes, object).reshape(result.shape), result.dtype)
    return result
