"""A graph, lowered for particular layouts of its inputs. An eager primitive is a graph of one."""

from __future__ import annotations

import copy
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tynx.backend import Graph, Node, Spec
from tynx.extend import as_dtype
from tynx.extend.primitives import PRIMITIVES

from . import _native, _passes
from . import _values as values
from ._lowering import LOWERINGS
from ._planner import Planner
from ._schedule import Kernels, Schedule, generate
from ._tape import replayed
from ._values import Affine, Load, Shape, Slot, Value

_CHECKS_OPERANDS = {"gather", "take", "scatter", "index_add"}
_WITH_OTHER_RESULTS = {"adam_update", "layer_norm_backward"}
_RULED_BY_CORE = {"suppress_boxes", "rotary", "rms_norm", "rms_norm_backward", "conv_integer"}
_RULED_BY_CORE |= {"recurrent", "recurrent_forward", "recurrent_backward", "top_k"}
_RULED_BY_CORE |= {"causal_attention", "causal_attention_backward"}
_RULED_BY_CORE |= {
    "matmul_blocks",
    "matmul_blocks_input_grad",
    "conv_quantized",
    "matmul_quantized",
}
"""tynx-burn has the shape rules of the others, and they are faster there."""
_MAX_EXPANDED = 1 << 24


class Layout(NamedTuple):
    """Where an array's elements are in its storage."""

    shape: Shape
    dtype: str
    offset: int
    strides: Shape
    packing: str

    @classmethod
    def of(cls, load: Load) -> Layout:
        offset, strides = load.address
        strides = values.dense_strides(load.shape) if values.is_row_major(load) else strides
        return cls(load.shape, load.dtype, offset, strides, load.slot.packing if load.slot else "")

    def load(self) -> Load:
        """These elements, of a slot that is large enough for them."""
        address = Affine(self.offset, self.strides)
        count = address.bounds(self.shape)[1] + 1 if math.prod(self.shape) else 0
        return Load(self.shape, self.dtype, Slot(count, self.dtype, self.packing), address)


class Buffer:
    """An immutable array on the GPU. Views share their storage."""

    __slots__ = ("layout", "storage", "words")

    def __init__(self, storage: _native.Storage, layout: Layout, words: Shape = ()) -> None:
        self.storage, self.layout = storage, layout
        self.words = words
        """The bits of a lone element that came from the host, which a graph can inline."""


def result_specs(
    node: Node, operands: Sequence[Value | Spec]
) -> Sequence[tuple[Sequence[int], str]]:
    if node.primitive not in _RULED_BY_CORE:
        return _native.infer(node.primitive, [(x.shape, x.dtype) for x in operands], node.settings)
    primitive = PRIMITIVES[node.primitive]
    specs = primitive.rule(*(Spec(x.shape, as_dtype(x.dtype)) for x in operands), **node.settings)
    return specs if primitive.results > 1 else [specs]


def lower(
    planner: Planner, node: Node, operands: Sequence[Value], declared: Sequence[Spec] = ()
) -> list[Value]:
    """A node's results, once its operands and settings have been checked, or `declared` are."""
    planner.primitive, planner.label = node.primitive, node.label
    specs = declared or result_specs(node, operands)
    if node.primitive not in LOWERINGS:
        raise NotImplementedError(f"{planner.where}: the wgpu backend does not accept it")
    for _, dtype in specs:
        if dtype == "float64" and dtype not in planner.adapter.features:
            raise TypeError(f"{planner.where}: this adapter has no float64")
    if 0 in specs[0][0] and node.primitive not in _CHECKS_OPERANDS | _WITH_OTHER_RESULTS:
        return [values.constant(0, dtype, tuple(shape)) for shape, dtype in specs]
    results = LOWERINGS[node.primitive](planner, *operands, **node.settings)
    return results if isinstance(results, list) else [results]


def _reused(planner: Planner, value: Value) -> Value:
    """Work that several nodes need is done once, unless a dispatch or memory would cost more."""
    cost, size = values.cost_of(value), math.prod(value.shape)
    if not cost or (cost <= 6 and size <= 1024):
        return value
    sources = sum(slot.count for slot in values.slots_of([value]))
    if cost == 1 and not sources:
        return value
    # A long input's attention mask is far larger than all that it is made from.
    huge = size > min(_MAX_EXPANDED, planner.adapter.max_buffer_bytes // 8) and size > 64 * sources
    if huge and values.unbroadcast(value) is value:
        return value
    return planner.shared(value) if size > 64 * sources else planner.plain(value)


def lower_graph(
    planner: Planner, known: dict[int, Value], graph: Graph, checked: bool
) -> list[Value]:
    uses = Counter(index for node in graph.nodes for index in set(node.inputs))
    uses.update(set(graph.outputs))
    for node in graph.nodes:
        declared = [graph.values[index] for index in node.outputs if checked]
        results = lower(planner, node, [known[index] for index in node.inputs], declared)
        for index, value in zip(node.outputs, results, strict=True):
            known[index] = _reused(planner, value) if uses[index] > 1 else value
    return [known[index] for index in graph.outputs]


def _stored(planner: Planner, results: Sequence[Value]) -> list[Load]:
    """The results in memory. Lazy ones of a shape share kernels, as optimizers' step counts do."""
    alike: defaultdict[tuple[Shape, Shape], list[Value]] = defaultdict(list)
    for value in dict.fromkeys(results):
        if not values.is_plain(value):
            alike[value.shape, values.memory_order(value)].append(value)
    stored: dict[Value, Value] = {}
    for (_, order), lazy in alike.items():
        stored.update(zip(lazy, planner.together(lazy, order), strict=True))
    return [planner.plain(stored.get(value, value)) for value in results]


class Plan:
    """The schedules that compute some results from the storages of `given`."""

    def __init__(
        self,
        kernels: Kernels,
        planner: Planner,
        given: Sequence[Load],
        results: Sequence[Value],
        stable: Iterable[int] = (),
        specialise: bool = False,
        flush: bool = False,
    ) -> None:
        loads = _stored(planner, results)
        slots = [load.slot for load in given if load.slot]
        wanted = [load.slot for load in loads if load.slot]
        limit, rate = planner.adapter.max_bindings, planner.adapter.rate
        steps = _passes.without_dead(planner.steps, wanted)
        ahead, steps = _passes.split_stable(steps, [slots[position] for position in stable])
        steps = _passes.without_dead(_passes.fuse(steps, limit), wanted)
        needed = {*wanted, *(slot for step in steps for slot in step.reads())}
        ahead = _passes.without_dead(_passes.fuse(ahead, limit), needed)
        prepared = [slot for step in ahead for slot in step.writes() if slot in needed]
        computed = list(dict.fromkeys(slot for slot in wanted if slot not in {*slots, *prepared}))

        early = [generate(step, False) for step in ahead]
        late = [generate(step, specialise) for step in steps]
        kernels.get(early + late)  # One batch compiles in parallel.
        self._prepare = self._main = None
        if ahead:
            self._prepare = Schedule(kernels, ahead, early, slots, prepared, planner.faults, rate)
        if steps or computed:
            self._main = Schedule(
                kernels, steps, late, slots + prepared, computed, planner.faults, rate
            )
        self._prepared: tuple[list[_native.Storage], list[_native.Storage]] = ([], [])
        self._flush = flush
        positions: Mapping[Slot | None, int] = {
            slot: position for position, slot in enumerate([*slots, *prepared, *computed])
        }
        self._results = [(positions[load.slot], Layout.of(load)) for load in loads]

    def replayed(self, numbers: Sequence[float]) -> Plan:
        """A plan that was made with taped numbers, at these values of them."""
        plan = copy.copy(self)
        plan._prepare, plan._main = (x and x.replayed(numbers) for x in (self._prepare, self._main))
        plan._results = [(at, Layout(*replayed(tuple(x), numbers))) for at, x in self._results]
        return plan

    def _with_prepared(self, storages: list[_native.Storage]) -> list[_native.Storage]:
        if self._prepare is None:
            return storages
        # Storage is immutable, and holding it keeps its identity from being reused.
        sources, (earlier, prepared) = [storages[i] for i in self._prepare.inputs], self._prepared
        if not earlier or not all(map(operator.is_, sources, earlier)):
            prepared = self._prepare.run(storages, False)
            self._prepared = (sources, prepared)
        return storages + prepared

    def run(
        self, storages: list[_native.Storage], report: _native.Storage | None = None
    ) -> list[Buffer]:
        """With a `report`, a failed check does not raise: it sets the first word of that."""
        storages = self._with_prepared(storages)
        if self._main is not None:
            storages = storages + self._main.run(storages, self._flush, report)
        return [Buffer(storages[position], layout) for position, layout in self._results]

    def profile(self, storages: list[_native.Storage]) -> list[tuple[str, str, float, float]]:
        return self._main.profile(self._with_prepared(storages)) if self._main else []
