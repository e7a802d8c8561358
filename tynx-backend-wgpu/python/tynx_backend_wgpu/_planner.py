"""The planner: it decides when a lazy value is stored, and collects the steps that do so."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, cast

from . import _scalars
from . import _values as values
from ._adapter import MAX_ELEMENTS, Adapter
from ._dtypes import FORMS
from ._source import INCOMING, Launch, Source
from ._values import Load, Shape, Slot, Term, Value

MAX_COST = 64
"""The most operations in one term."""
VECTOR_THRESHOLD = 1024
"""Below this many elements, vectors only make kernels slower to compile."""


class Fault(NamedTuple):
    """What to raise when a kernel's check fails. The message may hold {value} and {limit}."""

    error: type[Exception]
    message: str
    limit: int


Stores: TypeAlias = list[tuple[Load, Value]]
Core: TypeAlias = Callable[[Source, Stores], Launch]
"""Writes a kernel, which ends by passing its result to the given stores."""


@dataclass(eq=False)
class Step:
    """One dispatch: a core, then pointwise stores over one flat index. Either may be absent."""

    name: str
    label: str
    size: int
    stores: Stores
    core: Core | None = None
    operands: Sequence[Value] = ()
    scattered: Slot | None = None
    """A slot that the core writes by itself."""
    flops: float = 0
    checks: bool = False
    """Whether it can report a fault, and so must run even if nothing reads its result."""
    transient: bool = False
    """Whether it is done in every run, even if its operands never change."""

    def reads(self) -> set[Slot]:
        return set(values.slots_of([*self.operands, *(value for _, value in self.stores)]))

    def writes(self) -> set[Slot]:
        slots = (self.scattered, *(target.slot for target, _ in self.stores))
        return {slot for slot in slots if slot is not None}


class Planner:
    def __init__(self, adapter: Adapter, half_precision: bool = False) -> None:
        self.adapter, self.half_precision = adapter, half_precision
        self.steps: list[Step] = []
        self.faults: list[Fault] = []
        self.primitive = self.label = ""
        self.max_reads = adapter.max_bindings - 2
        """Leaves a binding for the result and one for faults."""
        self.checked_indices: dict[tuple[Value, int], Load] = {}
        """By the size of their axis. A decoder's layers all write their caches at one place."""
        self.spent: set[Load] = set()
        """Inputs that their one reader may overwrite."""
        self.overwritten: set[Slot | None] = set()
        self.norms: dict[Slot | None, tuple[Value, Value, float]] = {}
        """The input, weight and epsilon of each RMS norm, which a product may apply itself."""
        self._bounds: dict[Slot | None, int] = {}
        self._stored: dict[tuple[Value, Shape], Load] = {}
        self._aligned: dict[tuple[Value, bool], Load] = {}
        self._halves: dict[Slot, Slot | None] = {}

    @property
    def where(self) -> str:
        return f"{self.primitive} at {self.label}" if self.label else self.primitive

    def fresh(self, shape: Shape, dtype: str, half: bool = False) -> Load:
        """New memory. With `half` it holds float16, whatever the dtype, if the adapter can."""
        half = (half or dtype == "float16") and "float16" in self.adapter.features
        result = values.fresh(shape, dtype, "float16" if half else "")
        size, limit = cast(Slot, result.slot).bytes, self.adapter.max_buffer_bytes
        if size > limit:
            raise MemoryError(
                f"{self.where}: {dtype}{list(shape)} needs a buffer of {size} bytes, and this "
                f"adapter's limit is {limit}"
            )
        self.check_count(math.prod(shape))
        return result

    def check_count(self, *counts: int) -> None:
        """Kernels count in 32 bits, and a broadcast value can outgrow any buffer."""
        if max(counts) > MAX_ELEMENTS:
            raise MemoryError(f"{self.where}: {max(counts)} elements are more than a GPU can index")

    def fault(self, error: type[Exception], message: str, limit: int = 0) -> Term:
        """The site number under which a kernel reports this error."""
        self.faults.append(Fault(error, f"{self.where}: {message}", limit))
        return values.constant(len(self.faults) - 1, "uint32")

    def checks_after_overwriting(self) -> bool:
        """Whether a run could fail when it has already changed an input."""
        later = itertools.dropwhile(lambda step: step.scattered not in self.overwritten, self.steps)
        return any(step.checks for step in later)

    def below(self, positions: Value, limit: int) -> Value:
        """Note that all of a kernel's result is less than `limit`, and so needs no check."""
        if isinstance(positions, Load) and positions.slot:
            self._bounds[positions.slot] = limit
        return positions

    def limit_of(self, value: Value) -> float:
        """A number that integers are known to lie below, while none is negative."""
        if isinstance(value, Term):
            is_widened = value.code == _scalars.cast_template("uint32", "int64")
            return self.limit_of(value.args[0]) if is_widened else math.inf
        if value.guards:
            return math.inf
        if value.slot is None:
            return value.address.bounds(value.shape)[1] + 1
        return self._bounds.get(value.slot, math.inf)

    def store(self, *stores: tuple[Value, Value], checks: bool = False, name: str = "") -> None:
        """Write values of one shape to their targets, walking the first target in memory order."""
        if size := math.prod(stores[0][0].shape):
            order = values.memory_order(stores[0][0])
            turned = [
                (cast(Load, values.permute(target, order)), values.permute(value, order))
                for target, value in stores
            ]
            self.steps.append(Step(name or self.primitive, self.label, size, turned, checks=checks))

    def target(self, value: Value, order: Sequence[int], half: bool = False) -> Load:
        """New memory for a value, with its axes in `order`."""
        laid = self.fresh(tuple(value.shape[axis] for axis in order), value.dtype, half)
        return cast(Load, values.permute(laid, values.inverse(order)))

    def _copy(self, value: Value, order: Shape) -> Load:
        if (value, order) not in self._stored:
            self._stored[value, order] = self.target(value, order, values.is_half(value))
            name = "pointwise" if isinstance(value, Term) else "copy"
            self.store((self._stored[value, order], value), name=name)
            if value.dtype == "int64" and (limit := self.limit_of(value)) < math.inf:
                self.below(self._stored[value, order], int(limit))
        return self._stored[value, order]

    def plain(self, value: Value) -> Load:
        """The value as a strided view of memory."""
        if isinstance(value, Load) and values.is_plain(value):
            return value
        return self._copy(value, values.memory_order(value))

    def stored(self, load: Load, half: bool) -> Load:
        """A dense copy, for products that may round it to `half`. Other views of it share that."""
        order = values.memory_order(load)
        laid = values.permute(load, order)
        try:
            lines = values.reshape(laid, (math.prod(laid.shape[:-1]), laid.shape[-1]))
        except values.NotAViewError:
            lines = laid
        if (lines, half) not in self._aligned:
            self._aligned[lines, half] = target = self.fresh(lines.shape, load.dtype, half)
            self.store((target, lines), name="align")
        copy = values.reshape(self._aligned[lines, half], laid.shape)
        return cast(Load, values.permute(copy, values.inverse(order)))

    def shared(self, value: Value) -> Value:
        """Store a value that is read often, but not its repetitions."""
        if values.is_plain(value):
            return value
        return values.expand(self.plain(values.unbroadcast(value)), value.shape)

    def multiplies_in_half(self, *factors: Value) -> bool:
        """Whether matrix units take a product: the graph lets it round, or nothing is lost."""
        allowed = self.half_precision or all(map(values.is_half, factors))
        return allowed and factors[0].dtype == "float32" and "matrix units" in self.adapter.features

    def halved(self, load: Load) -> Load:
        """The load from a float16 copy of its slot, unless it reads only a small part of that.

        The copy becomes an epilogue of the kernel that fills the slot, and the float32 elements
        are not stored at all if nothing else reads them.
        """
        slot = load.slot
        if slot is None or slot.packing or slot.count > 4 * math.prod(load.shape):
            return load
        if slot not in self._halves:
            target = self.fresh((slot.count,), load.dtype, half=True)
            self.store((target, values.dense(target.shape, load.dtype, slot)), name="float16")
            self._halves[slot] = target.slot
        return load._replace(slot=self._halves[slot])

    def row_major(self, value: Value) -> Load:
        if isinstance(value, Load) and values.is_row_major(value):
            return value
        return self._copy(value, tuple(range(len(value.shape))))

    def checked(self, value: Value) -> Load:
        """Store a term that can report a fault."""
        target = self.target(value, values.memory_order(value))
        self.store((target, value), checks=True)
        return target

    def together(self, lazy: Sequence[Value], order: Shape) -> list[Load]:
        """Store values of one shape, in as few kernels as the adapter's bindings allow."""
        stores = [(self.target(value, order), value) for value in lazy]
        batch: Stores = []
        for store in stores:
            joined = [value for _, value in (*batch, store)]
            too_many = values.bindings_of(joined) + len(joined) > self.adapter.max_bindings
            if batch and (too_many or sum(map(values.cost_of, joined)) > 2 * MAX_COST):
                self.store(*batch)
                batch = []
            batch.append(store)
        self.store(*batch)
        return [target for target, _ in stores]

    def kernel(
        self,
        name: str,
        shape: Shape,
        dtype: str,
        core: Core,
        operands: Sequence[Value],
        flops: float = 0,
        checks: bool = False,
    ) -> Load:
        """Add a kernel that computes a row-major result, to which later steps may be fused."""
        result, size = self.fresh(shape, dtype), math.prod(shape)
        stores: Stores = [(result, Term(shape, dtype, INCOMING))]
        if size:
            step = Step(name, self.label, size, stores, core, operands, None, flops, checks)
            self.steps.append(step)
        return result

    def fit(self, *operands: Value) -> list[Value]:
        """Store the largest of these until one kernel can read them all."""
        fitted = list(operands)
        while values.bindings_of(fitted) > self.max_reads or (
            sum(map(values.cost_of, fitted)) >= MAX_COST
        ):
            lazy = [i for i, value in enumerate(fitted) if isinstance(value, Term)]
            if not lazy:
                break
            largest = max(lazy, key=lambda i: values.cost_of(fitted[i]))
            fitted[largest] = self.plain(fitted[largest])
        return fitted

    def expand(self, value: Value, shape: Shape) -> Value:
        if values.cost_of(value) > 6 and math.prod(shape) > math.prod(value.shape):
            value = self.plain(value)
        return values.expand(value, shape)

    def reshape(self, value: Value, shape: Shape) -> Value:
        try:
            return values.reshape(value, shape)
        except values.NotAViewError:
            return values.reshape(self.row_major(value), shape)

    def term(self, code: str, dtype: str, *operands: Value) -> Term:
        """A template over operands that broadcast."""
        rank = max(len(operand.shape) for operand in operands)
        columns = zip(*((1,) * (rank - len(x.shape)) + x.shape for x in operands), strict=True)
        shape = tuple(max(sizes) if min(sizes) else 0 for sizes in columns)
        return Term(shape, dtype, code, [self.expand(x, shape) for x in self.fit(*operands)])

    def apply(self, name: str, *operands: Value) -> Term:
        """A pointwise operation."""
        dtype = operands[-1].dtype
        if name in ("div", "sqrt") and FORMS[dtype].wgsl == "f32":
            # A CPU rounds these correctly as it is.
            name = name if self.adapter.kind == "software" else f"refined_{name}"
        result = "bool" if name in _scalars.PREDICATES else dtype
        return self.term(_scalars.template(name, dtype), result, *operands)

    def cast(self, value: Value, dtype: str) -> Value:
        if value.dtype == dtype:
            return value
        code = _scalars.cast_template(value.dtype, dtype)
        if code == "{0}" and isinstance(value, Load):
            return value._replace(dtype=dtype)
        return self.term(code, dtype, value)

    def widen(self, value: Value) -> Value:
        """The value in the dtype that sums of it accumulate in."""
        return self.cast(value, FORMS[value.dtype].held_as)
