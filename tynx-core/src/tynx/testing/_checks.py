"""The checks, in named groups. Each is a function that raises when the backend is wrong."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

import tynx._primitives  # noqa: F401 (declares them)
from tynx import _devices, _dtypes
from tynx._engine.dispatch import buffer_of
from tynx._engine.primitive import PRIMITIVES
from tynx._engine.tensor import wrap
from tynx.backend import Backend, Buffer, Graph, Node, Spec

from ._cases import REQUIRED
from ._cases_optional import OPTIONAL
from ._cases_quantized import QUANTIZED
from ._compare import LAYOUTS, Check, arrange, compare_all, expect_error, upload
from ._data import ALL, Case, Source, Value, extremes, value
from ._graph_checks import graph_checks
from ._reference import answer
from ._size_checks import size_checks

Runner: TypeAlias = Callable[[Backend, Case, list[Buffer]], Sequence[Buffer]]

GROUPS = ("transfer", *REQUIRED, *OPTIONAL, "graphs")


def _listed(result: Any, primitive: str) -> Sequence[Buffer]:
    return list(result) if PRIMITIVES[primitive].results > 1 else [result]


def _eagerly(backend: Backend, case: Case, buffers: list[Buffer]) -> Sequence[Buffer]:
    return _listed(backend.run(case.primitive, buffers, case.settings), case.primitive)


def _decomposed(backend: Backend, case: Case, buffers: list[Buffer]) -> Sequence[Buffer]:
    device = _devices.wrap_backend("tested", backend)
    # Core keys its plans by this, and must not take them for those of the backend's real device.
    device._run = functools.partial(backend.run)
    tensors = [
        wrap(buffer, operand.array.shape, _dtypes.as_dtype(operand.dtype), device)
        for buffer, operand in zip(buffers, case.operands, strict=True)
    ]
    settings = {k: _dtypes.as_dtype(v) if k == "dtype" else v for k, v in case.settings.items()}
    decompose: Any = PRIMITIVES[case.primitive].decomposition
    results = _listed(decompose(*tensors, **settings), case.primitive)
    return [buffer_of(result) for result in results]


def _compiled(backend: Any, case: Case, buffers: list[Buffer]) -> Sequence[Buffer]:
    operands = case.operands
    if case.raises:
        # The shapes do not depend on the values, and these values are valid everywhere.
        stand_in = 0 if case.raises is IndexError else 1
        operands = tuple(Value(np.full_like(x.array, stand_in), x.dtype) for x in operands)
    specs = [x.spec for x in (*operands, *answer(case.primitive, operands, case.settings))]
    inputs, outputs = tuple(range(len(buffers))), tuple(range(len(buffers), len(specs)))
    node = Node(case.primitive, inputs, outputs, case.settings, "")
    return list(backend.compile(Graph(specs, inputs, [node], outputs, {}, ())).run(buffers, ()))


def _check_case(backend: Backend, case: Case, runner: Runner) -> None:
    arranged = [arrange(backend, operand, case.layout) for operand in case.operands]
    buffers, operands = [buffer for buffer, _ in arranged], [operand for _, operand in arranged]
    if case.raises:
        expect_error(case.raises, backend, lambda: runner(backend, case, buffers))
        return
    expected = answer(case.primitive, operands, case.settings)
    compare_all(backend, case.primitive, runner(backend, case, buffers), expected, case.slack)
    compare_all(backend, "copy", buffers, operands)


def _long_axes(operand: Value) -> int:
    return sum(size > 1 for size in operand.array.shape)


def _primitive_checks(backend: Backend, primitive: str, decompose: bool) -> Iterator[Check]:
    family = REQUIRED.get(primitive) or OPTIONAL[primitive]
    cases = [c for c in family(primitive, Source(primitive)) if c.dtypes <= set(backend.dtypes)]

    def whole(case: Case) -> bool:
        specs = [operand.spec for operand in case.operands]
        return primitive in REQUIRED or backend.accepts(primitive, specs, case.settings)

    def check(case: Case, runner: Runner, manner: str = "") -> Check:
        return f"{case}{manner}", functools.partial(_check_case, backend, case, runner)

    usual = {
        "float32",
        "int64",
        "uint32",
        "bool",
        *(("uint8", "int8") if primitive in QUANTIZED else ()),
    }
    common = [case for case in cases if case.dtypes <= usual]
    filled = [c for c in common if not c.raises and any(x.array.size > 4 for x in c.operands)]
    # The case with the most axes to confuse meets every layout, and each of the others meets one.
    filled.sort(key=lambda c: -sum(min(_long_axes(x), 3) for x in c.operands))
    views = [
        dataclasses.replace(case, layout=layout)
        for case, layout in zip(filled[:1] * 3 + filled, itertools.cycle(LAYOUTS))
    ]
    yield from (check(case, _eagerly) for case in (*cases, *views) if whole(case))
    if primitive in OPTIONAL and decompose:
        yield from (check(case, _decomposed, ", decomposed") for case in cases)
    if hasattr(backend, "compile"):
        # An error case with an empty operand has no valid twin to take its shapes from.
        fit = [c for c in common if not c.raises or all(x.array.size for x in c.operands)]
        yield from (check(c, _compiled, ", compiled") for c in (*fit, *views[:4]) if whole(c))


def _transfer_checks(backend: Backend) -> Iterator[Check]:
    def round_trip(operand: Value) -> None:
        compare_all(backend, "copy", [upload(backend, operand)], [operand])

    def contract() -> None:
        _devices.wrap_backend("tested", backend)
        if missing := {"bool", "int64", "uint32", "float32"} - set(backend.dtypes):
            raise AssertionError(f"the required dtypes {sorted(missing)} are missing")
        if backend.accepts("from_a_later_release", [Spec((2,), "float32")], {}):
            raise AssertionError("accepts() said yes to a primitive that it cannot know")

    def isolation() -> None:
        array = np.arange(6, dtype=np.float32)
        buffer = backend.from_numpy(array)
        array[0] = -1
        if (read := backend.to_numpy(buffer)).flags.writeable:
            read[1] = -1
        compare_all(backend, "copy", [buffer], [value(range(6), "float32")])

    def unaligned() -> None:
        for dtype in ("float32", "int64", "uint32"):
            wanted = value(range(333), dtype)
            array = np.frombuffer(b"." + wanted.array.tobytes(), dtype, offset=1)
            compare_all(backend, "copy", [backend.from_numpy(array)], [wanted])

    yield "the members of the contract", contract
    yield "a buffer shares no writable memory", isolation
    if getattr(backend, "takes_unaligned", False):
        yield "an unaligned array is copied in", unaligned
    draw = Source("transfer")
    for dtype in (dtype for dtype in ALL if dtype in backend.dtypes):
        for x in (extremes(dtype), *(draw(shape, dtype) for shape in ((), (2, 0), (3, 333)))):
            yield f"{dtype}{list(x.array.shape)} there and back", functools.partial(round_trip, x)


def checks(backend: Backend, group: str, decompose: bool) -> Iterator[Check]:
    """The checks of one group that apply to a backend, given its dtypes and what it accepts."""
    if group not in GROUPS:
        raise ValueError(f"expected a primitive's name, 'transfer' or 'graphs', got {group!r}")
    if group == "transfer":
        return _transfer_checks(backend)
    if group == "graphs":
        return itertools.chain(graph_checks(backend), size_checks(backend))
    return _primitive_checks(backend, group, decompose)
