"""Writing one kernel: its bindings, its parameters, and functions that read and store values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from . import _library
from . import _values as values
from ._adapter import MAX_ELEMENTS
from ._dtypes import FORMS, Packing, packing_of, words_of
from ._values import Affine, Load, Slot, Term, Value, runs

Groups: TypeAlias = Sequence[Sequence[int]]
"""The axes behind each of a function's flat indices."""

INCOMING = "incoming"
"""The code of the term that stands for a kernel's own result in what it stores."""

_GRID_WIDTH = 32768


class Launch(NamedTuple):
    wgsl: str
    writes: tuple[bool, ...]
    slots: list[Slot | None]
    """What each storage binding holds. None is the buffer that faults are reported in."""
    parameters: list[int]
    """The first workgroup and the end of them, a zero, and then the kernel's own."""

    def parts(self, most: int) -> list[Launch]:
        """The same work as up to `most` launches, each of some of the workgroups."""
        _, count, *rest = self.parameters
        share = -(-count // most)
        spans = ((first, min(first + share, count)) for first in range(0, count, share))
        return [self._replace(parameters=[*span, *rest]) for span in spans]

    @property
    def grid(self) -> tuple[int, int, int]:
        count = self.parameters[1] - self.parameters[0]
        return min(count, _GRID_WIDTH), -(-count // _GRID_WIDTH), 1


def _packing(load: Load) -> Packing:
    """A load of uint32 from float16 memory takes its elements in pairs, as they lie."""
    name = load.slot.packing if load.slot else ""
    return packing_of(load.dtype, "" if (load.dtype, name) == ("uint32", "float16") else name)


def _runs_of(load: Load, affine: Affine, axes: Sequence[int]) -> list[tuple[int, int]]:
    return runs([load.shape[axis] for axis in axes], [affine.strides[axis] for axis in axes])


def _lane_stride(load: Load, affine: Affine, axes: Sequence[int]) -> int | None:
    """The step between four neighbours along `axes`, or None if it is not always the same."""
    size, stride = (_runs_of(load, affine, axes) or [(1, 0)])[-1]
    return stride if size % 4 == 0 else None


def loads_vectors(load: Load, groups: Groups, vector: int) -> bool:
    """Whether four neighbours along one group are a single aligned vector in memory."""
    if FORMS[load.dtype].itemsize != 4 or _lane_stride(load, load.address, groups[vector]) != 1:
        return False
    strides = [stride for axes in groups for _, stride in _runs_of(load, load.address, axes)]
    misaligned = [number for number in (load.address.offset, *strides) if number % 4]
    return misaligned == [1] and all(
        _lane_stride(load, guard, groups[vector]) == 0 for guard, _ in load.guards
    )


class Source:
    """A kernel being written.

    A specialised one has its sizes as literals. Otherwise they are parameters, so that one pipeline
    serves every shape of the same structure.
    """

    def __init__(self, specialised: bool) -> None:
        self.specialised = specialised
        self.parts: list[str] = []
        self.directives: set[str] = set()
        self._parameters = [0, 0, 0]
        self._divisors: dict[int, str] = {}
        self._bindings: dict[tuple[Slot, str, bool], str] = {}

    def parameter(self, word: int) -> str:
        position = len(self._parameters)
        self._parameters.append(word % 2**32)
        return f"p[{position // 4}].{'xyzw'[position % 4]}"

    def number(self, number: int) -> str:
        return f"{number % 2**32}u" if self.specialised else self.parameter(number)

    def divisor(self, number: int) -> str:
        """As `number`, but shared, so that the driver sees repeated divisions to be the same."""
        if number not in self._divisors:
            self._divisors[number] = self.number(number)
        return self._divisors[number]

    def constant(self, words: Sequence[int], dtype: str) -> str:
        """Always a parameter: a driver would fold x * 0.0 to zero, and WGSL has no NaN literal."""
        bits, wgsl = ", ".join(map(self.parameter, words)), FORMS[dtype].wgsl
        if len(words) == 1:
            return f"bitcast<{wgsl}>({bits})"
        return f"f64_from_bits(vec2({bits}))" if wgsl == "f64" else f"vec2({bits})"

    def bind(self, slot: Slot | None, element: str, written: bool = False) -> str:
        assert slot is not None
        if "f16" in element:
            self.directives.add("enable f16;")
        return self._bindings.setdefault((slot, element, written), f"b{len(self._bindings)}")

    def reader(
        self, value: Value, groups: Groups, vector: int | None = None, half: bool = False
    ) -> str:
        """Define a function from one flat index per group to an element.

        With `vector`, it returns four neighbours along that group. The group's size and the index
        must then be multiples of four. With `half`, a load of float16 memory is not widened.
        """
        body = _Body(self, groups, vector, half)
        lanes, wgsl = body.evaluate(value), "f16" if half else FORMS[value.dtype].wgsl
        result, wgsl = (lanes[0], wgsl) if vector is None else (_vector(lanes), f"vec4<{wgsl}>")
        indices = ", ".join(f"i{group}: u32" for group in range(len(groups)))
        name = f"read{len(self.parts)}"
        self.parts.append(f"fn {name}({indices}) -> {wgsl} {{\n{body}return {result};\n}}")
        return name

    def storer(self, stores: Sequence[tuple[Load, Value]], vector: bool, dtype: str | None) -> None:
        """Define `store(i)`, or `store(i, result)` for a kernel that has a result of `dtype`."""
        body = _Body(self, None, 0 if vector else None)
        for target, value in stores:
            body.store(target, body.evaluate(value))
        result = ""
        if dtype is not None:
            wgsl = FORMS[dtype].wgsl
            result = f", {INCOMING}: vec4<{wgsl}>" if vector else f", {INCOMING}: {wgsl}"
        self.parts.append(f"fn store(i0: u32{result}) {{\n{body}}}")

    def launch(self, threads: int, count: int, main: str, builtins: str = "") -> Launch:
        """Finish with `count` workgroups. `main` sees its `group`, and its `thread` in that."""
        self.parts.append(
            f"@compute @workgroup_size({threads})\n"
            "fn main(@builtin(workgroup_id) id: vec3<u32>, "
            f"@builtin(local_invocation_index) thread: u32{builtins}) {{\n"
            f"let group = p[0].x + id.x + id.y * {_GRID_WIDTH}u;\n"
            f"if (group >= p[0].y) {{ return; }}\n{main}\n}}"
        )
        self._parameters[1] = count
        code = "\n".join(self.parts)
        library = _library.needed_by(code)
        self._parameters += [0] * (-len(self._parameters) % 4)
        variables = [f"<uniform> p: array<vec4<u32>, {len(self._parameters) // 4}>"]
        slots: list[Slot | None] = []
        writes = []
        for (slot, element, written), name in self._bindings.items():
            access = "read_write" if written else "read"
            variables.append(f"<storage, {access}> {name}: array<{element}>")
            slots.append(slot)
            writes.append(written)
        if "report" in library or "has_failed" in library:
            variables.append("<storage, read_write> faults: array<atomic<u32>, 4>")
            slots.append(None)
            writes.append(True)
        header = [f"@group(0) @binding({i}) var{variable};" for i, variable in enumerate(variables)]
        wgsl = "\n".join([*sorted(self.directives, reverse=True), *header, *library.values(), code])
        return Launch(wgsl, tuple(writes), slots, self._parameters)


def _vector(lanes: Sequence[str]) -> str:
    return f"vec4({', '.join(lanes)})"


class _Body:
    """Straight-line code that computes values, in one lane or four. Nothing is computed twice.

    With no groups, there is one index, which each load takes apart by its own shape.
    """

    def __init__(
        self, source: Source, groups: Groups | None, vector: int | None, half: bool = False
    ) -> None:
        self.source, self.groups, self.vector, self.half = source, groups, vector, half
        self.width = 1 if vector is None else 4
        self.lines: list[str] = []
        self.names: dict[str, str] = {}
        self.known: dict[object, list[str]] = {}

    def __str__(self) -> str:
        return "".join(line + "\n" for line in self.lines)

    def let(self, code: str) -> str:
        if code not in self.names:
            self.names[code] = f"v{len(self.names)}"
            self.lines.append(f"let {self.names[code]} = {code};")
        return self.names[code]

    def groups_of(self, load: Load) -> Groups:
        return [range(len(load.shape))] if self.groups is None else self.groups

    def affine(self, load: Load, affine: Affine) -> list[str]:
        """Its value in each lane."""
        source, groups = self.source, self.groups_of(load)
        # An index would wrap. Values that are broadcast, padded or counted can outgrow any buffer.
        counts = [math.prod(load.shape[axis] for axis in axes) for axes in groups]
        if (reach := max(*counts, *map(abs, affine.bounds(load.shape)))) > MAX_ELEMENTS:
            raise MemoryError(f"{reach} elements are more than a GPU can index")
        step = 0 if self.vector is None else _lane_stride(load, affine, groups[self.vector])
        parts = []
        for group, axes in enumerate(groups):
            dims = _runs_of(load, affine, axes)
            for position, (size, stride) in enumerate(dims):
                if stride:
                    inner = math.prod(size for size, _ in dims[position + 1 :])
                    code = f"{{{group}}}" + (f" / {source.divisor(inner)}" if inner > 1 else "")
                    code += f" % {source.divisor(size)}" if position else ""
                    parts.append(code if stride == 1 else f"{code} * {source.number(stride)}")
        if affine.offset:
            parts.append(source.parameter(affine.offset))

        def at(lane: int) -> str:
            indices = [f"i{group}" for group in range(len(groups))]
            if lane and self.vector is not None:
                indices[self.vector] = f"(i{self.vector} + {lane}u)"
            return self.let(" + ".join(parts).format(*indices) or "0u")

        if step is None:
            return [at(lane) for lane in range(self.width)]
        lanes = [at(0)]
        gap = "1u" if step == 1 else source.number(step) if step else ""
        while len(lanes) < self.width:
            lanes.append(f"({lanes[-1]} + {gap})" if step else lanes[0])
        return lanes

    def addresses(self, load: Load) -> tuple[list[str], bool]:
        """Each lane's address, and whether together they are one vector."""
        if load.slot is not None and not load.guards:
            # Kernels run without bounds checks, so no plan may rely on one.
            low, high = load.address.bounds(load.shape)
            if low < 0 or (high + 1) * _packing(load).itemsize > load.slot.bytes:
                raise RuntimeError(f"a kernel would reach outside its buffer: {load}")
        whole = self.vector is not None and loads_vectors(load, self.groups_of(load), self.vector)
        return self.affine(load, load.address), whole

    def load(self, load: Load) -> list[str]:
        addresses, whole = self.addresses(load)
        if load.slot is None:
            return addresses
        packing = _packing(load)
        memory = self.source.bind(load.slot, packing.vector if whole else packing.element)
        addresses = [f"{addresses[0]} / 4u"] if whole else addresses

        def element(address: str) -> str:
            if self.half:
                return f"{memory}[{address}]"
            if whole:
                return packing.four.format(f"{memory}[{address}]")
            return packing.one.format(memory=memory, address=address)

        if load.guards:
            tests = [(self.affine(load, g), self.source.number(limit)) for g, limit in load.guards]
            fill = "0h" if self.half else self.source.constant(load.fill, load.dtype)
            fill, results = f"vec4({fill})" if whole else fill, []
            for lane, address in enumerate(addresses):
                inside = self.let(" & ".join(f"({at[lane]} < {limit})" for at, limit in tests))
                # A `select` would wait for the element here, and not where it is first needed.
                results.append(name := f"padded{len(self.lines)}")
                self.lines.append(f"var {name} = {fill};")
                self.lines.append(f"if ({inside}) {{ {name} = {element(address)}; }}")
        else:
            results = [self.let(element(address)) for address in addresses]
        return [f"{results[0]}.{lane}" for lane in "xyzw"] if whole else results

    def term(self, term: Term) -> list[str]:
        if term.words:
            return [self.let(self.source.constant(term.words, term.dtype))] * self.width
        if term.code == INCOMING:
            return [INCOMING] if self.width == 1 else [f"{INCOMING}.{lane}" for lane in "xyzw"]
        memory = ""
        if term.slot:
            memory = self.source.bind(term.slot, packing_of(term.dtype, term.slot.packing).element)
        lanes = zip(*map(self.evaluate, term.args), strict=True)
        return [self.let(term.code.format(*self.apart(term, x), memory=memory)) for x in lanes]

    def apart(self, term: Term, args: Sequence[str]) -> Sequence[str]:
        """A driver would fold x - x and x / x, even for a NaN. So one x hides behind a choice."""
        cancels = any(x in term.code for x in ("{0} - {1}", "{0} / {1}", "div({0}, {1})"))
        if cancels and len(args) == 2 and args[0] == args[1] and FORMS[term.dtype].kind == "f":
            other = self.source.constant(words_of(1, term.dtype), term.dtype)
            return args[0], self.let(f"select({args[0]}, {other}, {other} < 0.0)")
        return args

    def evaluate(self, value: Value) -> list[str]:
        if value not in self.known:
            self.known[value] = self.load(value) if isinstance(value, Load) else self.term(value)
        return self.known[value]

    def store(self, target: Load, lanes: Sequence[str]) -> None:
        (addresses, whole), wgsl = self.addresses(target), FORMS[target.dtype].wgsl
        if values.is_half(target):
            wgsl, lanes = "f16", [f"f16({lane})" for lane in lanes]
        memory = self.source.bind(target.slot, f"vec4<{wgsl}>" if whole else wgsl, written=True)
        if whole:
            self.lines.append(f"{memory}[{addresses[0]} / 4u] = {_vector(lanes)};")
        else:
            self.lines += [f"{memory}[{a}] = {v};" for a, v in zip(addresses, lanes, strict=True)]
