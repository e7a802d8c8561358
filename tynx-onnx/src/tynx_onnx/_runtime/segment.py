"""A stretch of a graph as one captured call, traced once for all the sizes that vary."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import tynx
from tynx import CaptureError, Tensor
from tynx.extend import copy_of
from tynx.extend.graph import Staged, is_recording_calls, is_tracing, labelled
from tynx.extend.sizes import Dim, hint, is_dynamic, source
from tynx_onnx._ir.dtypes import TENSOR_DTYPES, array_dtype_name
from tynx_onnx._ir.graph import OnnxGraph
from tynx_onnx._ir.limits import MAX_SHAPE_ELEMENTS
from tynx_onnx._ir.values import Known, Narrow, Value, as_array, as_known, as_tensor, known_sizes
from tynx_onnx._operators.shape_arithmetic import are_whole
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
        self.is_frozen = not weights.computed
        """Whether nothing that a segment reads can change between runs."""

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
    """`whole` is the graph, if this is all of it. Its inputs and outputs are then the segment's.

    The outputs in `final` go only to the model's caller, who gets tensors of their own dtypes.
    """

    def __init__(
        self,
        stretch: Stretch,
        live: Collection[str],
        tracing: Tracing,
        whole: OnnxGraph | None,
        final: Collection[str] = (),
    ) -> None:
        produced = dict.fromkeys(
            name for instruction in stretch.instructions for name in instruction.outputs
        )
        needed = dict.fromkeys(
            name for instruction in stretch.instructions for name in instruction.needs
        )
        self.reads, self._final = stretch.reads, final
        self.outputs = [name for name in produced if name in live]
        self.needs = [
            name
            for name in needed
            if name in self.reads or not (name in produced or name in tracing.weights)
        ]
        self._unused: set[str] = set()
        if whole is not None:
            # What it doesn't read is passed too, so that a replay checks all that a caller gives.
            self._unused = set(whole.inputs).difference(self.needs, whole.outputs)
            self.needs = list(dict.fromkeys([*whole.inputs, *self.needs]))
            if all(name in produced or name in self.needs for name in whole.outputs):
                self.outputs = list(whole.outputs)
        self._read_positions = [i for i, name in enumerate(self.needs) if name in self.reads]
        self._tensor_positions = [i for i, name in enumerate(self.needs) if name not in self.reads]
        self._direct: dict[Hashable, Staged] = {}
        """The functions that take `needs` as they come, by the elements of those in `reads`."""
        self._sized: tuple[_Layout, Staged] | None = None
        """The latest function that takes `needs` as they come, but for integers that vary."""
        self.block = Block(stretch.instructions, self.outputs)
        self.has_run_eagerly = False
        self.tracing = tracing
        self._cases: dict[_Layout, Staged] = {}
        self._sightings: Counter[Hashable] = Counter()
        self.trace_count = 0
        self._is_capturable = True

    def run(self, environment: Environment) -> None:
        results: Sequence[Value] | None = None
        if is_recording_calls():  # An export's trace wants the nodes as they are written.
            inner = Environment(environment)
            self.block.run(inner)
            return environment.update({name: inner[name] for name in self.outputs})
        if self._direct and not is_tracing():
            results = self.replay_tensors([environment[name] for name in self.needs])
            if results is not None:
                return environment.update(zip(self.outputs, results, strict=True))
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

    def replay_tensors(self, values: Sequence[Any]) -> list[Tensor] | None:
        """The outputs, if earlier runs left a graph that takes these as `needs`; or else None."""
        if not self.reads:
            staged = self._direct.get(())
            return staged.replay_tensors(values) if staged else None
        read = [values[position] for position in self._read_positions]
        if is_tracing() or not all(map(_is_readable, read)):
            return None
        staged = self._direct.get(_elements(map(as_array, read)))
        return (
            staged.replay_tensors([values[i] for i in self._tensor_positions]) if staged else None
        )

    def array_function(self) -> Callable[[list[Any]], list[Any] | None] | None:
        """`replay_tensors` for NumPy arrays, as far as runs have come."""
        if self.reads:
            return self._replay_arrays
        staged = self._direct.get(())
        return staged.replay_arrays if staged else None

    def _replay_arrays(self, arrays: list[Any]) -> list[Any] | None:
        read = [arrays[position] for position in self._read_positions]
        if not all(isinstance(array, np.ndarray | np.generic) for array in read):
            return None
        if staged := self._direct.get(_elements(read)):
            return staged.replay_arrays([arrays[i] for i in self._tensor_positions])
        if self._sized is None:
            return None
        layout, staged = self._sized
        arguments = _arguments(layout, arrays)
        return None if arguments is None else staged.replay_arrays(arguments)

    def _prepare(self, environment: Environment) -> tuple[Staged, list[Tensor]] | None:
        """The captured function for these inputs and its arguments, unless they can't be passed."""
        tracing, device = self.tracing, environment.device
        layout: list[_OnDevice | _OnHost | None] = []
        tensors: list[Tensor] = []
        read: dict[str, Known] = {}
        for name in self.needs:
            value = environment[name]
            if value is None or (name in self._unused and not isinstance(value, Tensor)):
                layout.append(None)
                continue
            if isinstance(value, list) or value.dtype in ("string", "map"):
                return None
            if name in self.reads:
                if tynx.is_grad_enabled() and getattr(value, "requires_grad", False):
                    return None  # It may have other uses, which a gradient must pass through.
                with labelled(f"the model's {name!r}, which an operator needs as a number"):
                    value = read[name] = as_known(value)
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
        staged = self._cases.get(key) or self._add_case(key)
        if not is_tracing() and all(map(self._is_as_it_came, self.needs, layout)):
            if any(type(entry) is _OnHost and entry.varying for entry in layout):
                self._sized = key, staged
            else:
                direct = self._direct if len(self._direct) < _MAX_CASES else {}
                self._direct = direct | {_elements(map(as_array, read.values())): staged}
        return staged, tensors

    def _is_as_it_came(self, name: str, entry: _OnDevice | _OnHost | None) -> bool:
        if name in self.reads:
            return isinstance(entry, _OnHost)
        return isinstance(entry, _OnDevice) and entry.narrow_dtype is None

    def _stays_on_host(self, name: str, value: Known) -> bool:
        is_flag = value.dtype == "bool" and value.array.size == 1
        return is_flag or value.is_dynamic or self._is_shape(name, value)

    def _is_shape(self, name: str, value: Known) -> bool:
        if name not in self.tracing.from_shapes or value.array.size > MAX_SHAPE_ELEMENTS:
            return False
        return "float" not in value.dtype or are_whole(value.array.flat, value.dtype)

    def _on_host(self, name: str, value: Known, tensors: list[Tensor], device: str) -> _OnHost:
        are_sizes = "int" in value.dtype or ("float" in value.dtype and self._is_shape(name, value))
        if not are_sizes or value.array.size > MAX_SHAPE_ELEMENTS:
            array = value.array.astype(value.dtype) if value.is_dynamic else value.array
            return _OnHost(value.dtype, value.shape, array.tobytes(), ())
        elements = [n if is_dynamic(n) else int(n) for n in value.array.reshape(-1).tolist()]
        varying = tuple(
            (index, symbol)
            for index, symbol in self.tracing.varying(name, True, tuple(elements))
            if index < len(elements) and 0 <= elements[index] < _MAX_SIZE
        )
        for index, _ in varying:
            carrier = _carrier.__wrapped__ if is_tracing() else _carrier
            tensors.append(carrier(elements[index], device))
            elements[index] = 0
        return _OnHost(value.dtype, value.shape, tuple(map(int, elements)), varying)

    def _add_case(self, layout: _Layout) -> Staged:
        dynamic: list[Mapping[int, Hashable]] = []
        for entry in layout:
            if isinstance(entry, _OnDevice):
                dynamic.append(dict(entry.varying))
            elif entry is not None:
                dynamic += [{1: symbol} for _, symbol in entry.varying]

        # A cycle would keep the weights until the collector runs.
        segment = weakref.proxy(self)

        def function(*tensors: Tensor) -> Any:
            return segment._trace(layout, dynamic, tensors)

        if len(self._cases) >= _MAX_CASES:
            self._cases = {}
        tracing = self.tracing
        staged = Staged(
            function, dynamic, tracing.simplify, tracing.precision, frozen=tracing.is_frozen
        )
        self._cases[layout] = staged
        return staged

    def _trace(
        self, layout: _Layout, dynamic: Sequence[Mapping[int, Hashable]], tensors: Sequence[Tensor]
    ) -> list[Any]:
        self._admit((layout, *(tuple(map(hint, tensor.shape)) for tensor in tensors)))
        environment = Environment(self.tracing.weights)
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
            value = environment[name]
            if name in self._final and getattr(value, "dtype", None) in TENSOR_DTYPES:
                environment[name] = as_tensor(value, environment.device)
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
            self.tracing.expect(name, isinstance(value, Known), varying)


@functools.lru_cache(maxsize=1024)
def _carrier(number: int, device: str) -> Tensor:
    """Capture varies only tensors' sizes, so an integer travels as an axis of an empty tensor."""
    return tynx.zeros((0, number), dtype=tynx.float32, device=device)


def _arguments(layout: _Layout, arrays: list[Any]) -> list[Any] | None:
    """What the function of a layout takes for these arrays, if those on the host fit it."""
    arguments = []
    for entry, array in zip(layout, arrays, strict=True):
        if not isinstance(entry, _OnHost):
            arguments.append(array)
            continue
        if array_dtype_name(array.dtype) != entry.dtype or array.shape != entry.shape:
            return None
        if isinstance(entry.elements, bytes):
            if not array.dtype.isnative or array.tobytes() != entry.elements:
                return None
            continue
        elements = array.reshape(-1).tolist()
        for index, _ in entry.varying:
            if not 0 <= elements[index] < _MAX_SIZE:
                return None
            arguments.append(np.empty((0, elements[index]), np.float32))
            elements[index] = 0
        if tuple(elements) != entry.elements:
            return None
    return arguments


def _is_readable(value: Any) -> bool:
    return (isinstance(value, Tensor) and not value.requires_grad) or (
        type(value) is Known and not value.array.dtype.hasobject
    )


def _elements(arrays: Iterable[Any]) -> Hashable:
    return tuple([(array.dtype, array.shape, array.tobytes()) for array in arrays])


def _packed(value: Value) -> Any:
    if isinstance(value, Tensor):
        return copy_of(value)  # What is only passed on is then a result like any other.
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
