"""A module's forward as a list of steps over named weights. Export and conversion print it."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import tynx
from tynx._capture import trees
from tynx._capture.builder import Builder, number_in, settings_key
from tynx._capture.capture import Capture
from tynx._capture.evaluation import evaluate
from tynx._capture.patterns import fuse_patterns
from tynx._capture.program import Op, Program, Value, used_values
from tynx._capture.staged import Staged
from tynx._devices import Device
from tynx._dim import evaluate as evaluate_size
from tynx._dim import same, substitute
from tynx._engine.composites import Composite, recorder
from tynx._engine.state import current, state_lock
from tynx._engine.tensor import Tensor, root_cell, wrap
from tynx.nn import Module
from tynx_onnx._model import Model

Sizes = dict[str, int]
"""A value for each symbol."""

_OWN_CODE = tuple(os.path.dirname(path) + os.sep for path in (tynx.__file__, __file__))
_MAX_PROBE_ELEMENTS = 1 << 22
_TOLERANCES = {"float16": 3e-2, "bfloat16": 1e-1, "float32": 2e-3, "float64": 1e-5}


class DynamicAxisError(ValueError):
    """An axis was declared dynamic, but one graph cannot serve all of its sizes."""


class Axis(NamedTuple):
    """Where a symbol is read: `inputs[input].shape[axis]`. `name` is the caller's."""

    input: int
    axis: int
    name: str


class Step(NamedTuple):
    """A primitive, by its name and with its settings, or one of these two.

    - `linear`: `x`, a 2-d weight and perhaps a 1-d bias. With `transposed` the weight is
      `[out, in]`, as `nn.Linear` has it, and otherwise `[in, out]`.
    - `mean`: as `sum`.

    `stop_gradient` remains, and `random_uniform` has lost its operand.
    """

    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    settings: Mapping[str, Any]
    label: str


class Weight(NamedTuple):
    """A tensor from outside. `tensor` is a snapshot, and `trains` says if it is a Parameter."""

    name: str
    tensor: Tensor
    trains: bool


@dataclass
class Traced:
    """A value is an input, a weight, a constant (its `array` is set) or a step's output."""

    inputs: list[Value]
    outputs: list[Value]
    result_tree: trees.Tree
    weights: dict[Value, Weight]
    steps: list[Step]
    symbols: dict[str, Axis]
    examples: list[Tensor]
    function: Callable[..., Any]
    """The traced code, as a function of the flat inputs."""
    device: Device
    guards: Mapping[str, Any]
    """What the trace assumed of the symbols."""
    composites: Sequence[Composite]

    @property
    def is_random(self) -> bool:
        return any(step.name == "random_uniform" for step in self.steps)

    @property
    def example_sizes(self) -> Sizes:
        return {s: self.examples[at.input].shape[at.axis] for s, at in self.symbols.items()}

    def inputs_at(self, sizes: Sizes) -> list[Tensor]:
        """Inputs of other sizes. They repeat the examples, so that token ids stay valid."""
        if sizes == self.example_sizes:
            return self.examples
        random, resized = np.random.default_rng(0), []
        for example, value in zip(self.examples, self.inputs, strict=True):
            array, shape = example.numpy(), substitute(tuple(value.shape), sizes)
            if array.size == 0:
                array = np.zeros(shape, array.dtype)
            for axis, size in enumerate(shape):
                if size != array.shape[axis]:
                    array = array.take(np.arange(size) % array.shape[axis], axis)
            if example.dtype.is_floating_point:  # Equal rows would hide a mix-up of rows.
                array = (array * random.uniform(0.5, 1, shape)).astype(array.dtype)
            resized.append(tynx.from_numpy(np.asarray(array)).to(example.device, example.dtype))
        return resized

    def other_sizes(self, symbol: str) -> list[Sizes]:
        """Sizes to try, in which this symbol is not as in the examples."""
        return _other_sizes(self.example_sizes, symbol)

    def expected(self, inputs: Sequence[Tensor], must_work: bool = False) -> list[Tensor] | None:
        """What the code itself returns, or None if it does not accept these inputs."""
        results: list[Tensor] = []
        try:
            with tynx.no_grad():
                trees.flatten(self.function(*inputs), results)
        except Exception:
            if must_work:
                raise
            return None
        return results

    def describe(self, sizes: Sizes) -> str:
        return ", ".join(f"{self.symbols[symbol].name}={size}" for symbol, size in sizes.items())


def difference(got: Sequence[Tensor], expected: Sequence[Tensor], values: bool) -> str | None:
    """How two lists of results differ, beyond rounding. Without `values`, only in shape."""
    if len(got) != len(expected):
        return f"expected {len(expected)} outputs, got {len(got)}"
    for index, (x, y) in enumerate(zip(got, expected, strict=True)):
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            return f"expected output {index} to be {y.dtype} {y.shape}, got {x.dtype} {x.shape}"
        a, b = x.numpy(), y.numpy()
        if not values or np.array_equal(a, b, equal_nan=True):
            continue
        finite = np.isfinite(b)
        if not y.dtype.is_floating_point or not np.array_equal(a[~finite], b[~finite], True):
            return f"output {index} has other values"
        a, b = a[finite].astype(np.float64), b[finite].astype(np.float64)
        error = np.linalg.norm(a - b) / max(float(np.linalg.norm(b)), 1e-3 * math.sqrt(b.size))
        if not error <= _TOLERANCES[y.dtype]:
            return f"output {index} has a relative error of {error:.2g}"
    return None


def trace(
    module: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    dynamic: Sequence[Mapping[int, str]] = (),
    composites: bool = False,
    conditions: list[str] | None = None,
) -> Traced:
    """Trace `module(*args, **kwargs)` in the mode that it is in.

    `dynamic` names the axes that vary, for each tensor among the arguments in turn. The steps hold
    at every size that the module accepts, or this raises a DynamicAxisError. Given a list of
    `conditions`, it adds to that instead the guards outside which the steps don't hold.

    `composites` also lists the calls of such functions, and the nodes of imported models. Those
    models are then traced as they are written, with batch norm apart from its convolution.
    """
    given: list[Tensor] = []
    call = trees.flatten((tuple(args), dict(kwargs or {})), given)
    examples = [tensor.detach() for tensor in given]
    symbols = _symbols(examples, dynamic)

    def function(*tensors: Tensor) -> Any:
        # Copies, so that a write to an argument, or returning one, is nothing special.
        positional, named = trees.unflatten(call, (tensor.clone() for tensor in tensors))
        results: list[Tensor] = []
        tree = trees.flatten(module(*positional, **named), results)
        as_tensor: Any = tynx.tensor  # A dynamic size that is returned becomes an output.
        return trees.unflatten(tree, (result.clone() for result in results), as_tensor)

    tracer = _Tracer(function, examples, dynamic, symbols, composites)
    capture = tracer.general_capture()
    names = _tensor_names(module)
    _refuse_writes(capture, names)
    # With no inputs given as fixed, batch norm stays a layer of its own.
    fuse_patterns(Builder(), capture.device, capture.results, ())
    program = Program(capture.program.inputs, capture.results)
    steps = steps_of(program, {shadow.value for shadow in capture.slots})
    read = {*capture.results, *(value for step in steps for value in step.inputs)}
    weights: dict[Value, Weight] = {}
    with state_lock:
        for shadow in capture.slots:
            if shadow.value in read:
                name, trains = names.get(shadow.root, (f"tensor_{len(weights)}", False))
                weights[shadow.value] = Weight(name, shadow.origin.detach().clone(), trains)
    inputs = program.inputs[: len(examples)]
    parts = inputs, list(capture.results), capture.tree, weights, steps, symbols, examples
    traced = Traced(*parts, function, capture.device, capture.scope.guards, tracer.composites)
    tracer.check_branches(capture, program, traced, conditions)
    return traced


def _symbols(examples: Sequence[Tensor], dynamic: Sequence[Mapping[int, str]]) -> dict[str, Axis]:
    """The symbols in the order that `Staged` makes them."""
    first: dict[str, Axis] = {}
    for position, axes in enumerate(dynamic):
        for axis, name in sorted(axes.items()):
            known = first.setdefault(name, Axis(position, axis, name))
            sizes = examples[known.input].shape[known.axis], examples[position].shape[axis]
            if sizes[0] != sizes[1]:
                raise DynamicAxisError(
                    f"expected the axes named {name!r} to have one size, got {sizes[0]} and "
                    f"{sizes[1]}"
                )
    return {f"s{index}": axis for index, axis in enumerate(first.values())}


def _tensor_names(module: object) -> dict[Any, tuple[str, bool]]:
    """Each tensor's name by its storage, and whether it is a parameter."""
    owner = getattr(module, "__self__", module)
    if not isinstance(owner, Module):
        return {}
    named: list[tuple[str, Any]] = [*owner.named_parameters(), *owner.named_buffers()]
    for path, child in owner.named_modules():
        constants = child._imported.values if isinstance(child, Model) else {}
        named += [(f"{path}.{key}".lstrip("."), value) for key, value in constants.items()]
        named += [(f"{path}.{key}".lstrip("."), value) for key, value in vars(child).items()]
    return {
        root_cell(tensor): (name, isinstance(tensor, tynx.nn.Parameter))
        for name, tensor in reversed(named)
        if isinstance(tensor, Tensor)
    }


def _refuse_writes(capture: Capture, names: Mapping[Any, tuple[str, bool]]) -> None:
    for shadow, _ in capture.writes:
        is_random_state = shadow.value.dtype == "uint32" and shadow.value.shape == (3,)
        if shadow.root in names or not is_random_state:
            what = repr(names[shadow.root][0]) if shadow.root in names else "a tensor from outside"
            raise tynx.CaptureError(
                f"expected a forward that changes no state, but it writes to {what}; pass state in "
                "as an argument and return the new one"
            )
    if capture.host_inputs or capture.grad_writes:
        raise tynx.CaptureError("expected a forward pass, got a function that also trains")


class _LocatedGuards(dict[str, Any]):
    """A trace's guards, each with the line or the ONNX node that first assumed it."""

    def __setitem__(self, guard: str, _: Any) -> None:
        frame = sys._getframe(1)
        while frame.f_back is not None and frame.f_code.co_filename.startswith(_OWN_CODE):
            frame = frame.f_back
        self.setdefault(guard, current.label or f"{frame.f_code.co_filename}:{frame.f_lineno}")


class _Tracer:
    """Traces one function at any sizes. That needs shapes alone, so it costs no memory."""

    def __init__(
        self,
        function: Callable[..., Any],
        examples: Sequence[Tensor],
        dynamic: Sequence[Mapping[int, str]],
        symbols: Mapping[str, Axis],
        composites: bool,
    ) -> None:
        self.records = composites
        self.composites: list[Composite] = []
        """Those of the latest trace."""
        self.function, self.examples, self.symbols = function, examples, symbols
        self.dynamic = [*dynamic, *[{}] * (len(examples) - len(dynamic))]
        self.given = {s: examples[at.input].shape[at.axis] for s, at in symbols.items()}

    def shapes(self, sizes: Sizes) -> list[tuple[int, ...]]:
        by_name = {self.symbols[symbol].name: size for symbol, size in sizes.items()}
        return [
            tuple(by_name[axes[a]] if a in axes else size for a, size in enumerate(x.shape))
            for x, axes in zip(self.examples, self.dynamic, strict=True)
        ]

    def capture(self, sizes: Sizes) -> Capture:
        def located(*tensors: Tensor) -> Any:
            assert current.trace is not None
            current.trace.scope.guards = _LocatedGuards()
            self.composites = []
            recorder.calls = self.composites if self.records else None
            try:
                return self.function(*tensors)
            finally:
                recorder.calls = None

        pairs = zip(self.shapes(sizes), self.examples, strict=True)
        blanks = [wrap(None, shape, x.dtype, x.device) for shape, x in pairs]
        return Staged(located, self.dynamic, simplify=False).capture(*blanks)[0]

    def general_capture(self) -> Capture:
        """A trace that pins no symbol. A size of 1, or a coincidence, may pin what others don't."""
        attempts = [{s: max(n, 2) for s, n in self.given.items()}, self.given]
        attempts.append({s: 2 * n + 3 for s, n in self.given.items()})
        problem: Exception | None = None
        for sizes in (s for index, s in enumerate(attempts) if s not in attempts[:index]):
            try:
                capture = self.capture(sizes)
            except Exception:
                if sizes == self.given:
                    raise
                continue
            pinned = self._pinned(capture)
            if pinned is None:
                return capture
            problem = problem if problem and sizes != self.given else pinned
        assert problem is not None
        raise problem

    def _pinned(self, capture: Capture) -> DynamicAxisError | None:
        hints = capture.scope.hints
        for symbol, size in hints.items():
            trials = _other_sizes(hints, symbol)
            if not any(not _broken(capture, trial) for trial in trials):
                guard = _broken(capture, trials[1])[0]
                return DynamicAxisError(
                    f"the axis {self.symbols[symbol].name!r} is not dynamic: "
                    f"{capture.scope.guards[guard]} needs it to be {size}"
                )
        return None

    def check_branches(
        self, capture: Capture, program: Program, traced: Traced, conditions: list[str] | None
    ) -> None:
        """Go to the other side of each guard. There the code must fail, or agree with `program`."""
        crossings = _crossings(capture, self.given)
        fingerprint = _fingerprint(capture)
        for sizes in crossings:
            try:
                other = self.capture(sizes)
            except Exception:
                continue
            fuse_patterns(Builder(), other.device, other.results, ())
            if _fingerprint(other) == fingerprint:
                continue
            problem: str | None = "it takes another path"
            if sizes == self.given or max(map(math.prod, self.shapes(sizes))) < _MAX_PROBE_ELEMENTS:
                problem = _disagreement(capture, program, traced, sizes)
            if problem is not None and conditions is not None:
                broken = _broken(capture, sizes)
                conditions += [] if set(broken) & set(conditions) else broken[:1]
            elif problem is not None:
                raise DynamicAxisError(
                    f"one graph cannot serve every size: {self._culprit(capture, sizes)}, and at "
                    f"{traced.describe(sizes)} {problem}"
                )

    def _culprit(self, capture: Capture, sizes: Sizes) -> str:
        guard = _broken(capture, sizes)[0]
        condition = re.sub(r"\bs\d+\b", lambda match: self.symbols[match[0]].name, guard)
        return f"{capture.scope.guards[guard]} assumes that {condition.replace('+ -', '- ')}"


def _disagreement(capture: Capture, program: Program, traced: Traced, sizes: Sizes) -> str | None:
    inputs = traced.inputs_at(sizes)
    expected = traced.expected(inputs)
    if expected is None:
        return None
    try:
        with tynx.no_grad():
            slots = [shadow.origin for shadow in capture.slots]
            got = evaluate(program, [*inputs, *slots], sizes, capture.device)
    except Exception as error:
        return f"the graph fails ({error})"
    return difference(got, expected, values=not traced.is_random)


def _varied(sizes: Sizes, symbol: str, size: int) -> Iterator[Sizes]:
    """One symbol changed: alone, with those of equal size, and with all in proportion."""
    yield sizes | {symbol: size}
    yield {s: size if n == sizes[symbol] else n for s, n in sizes.items()}
    yield {s: n * size // sizes[symbol] for s, n in sizes.items()} if sizes[symbol] else sizes
    yield {s: max(n + size - sizes[symbol], 1) for s, n in sizes.items()}


def _other_sizes(sizes: Sizes, symbol: str) -> list[Sizes]:
    size = sizes[symbol]
    others = (size + 1, size + 2, 2 * size, 3 * size, size - 1, size // 2)
    trials = [t for n in others if n > 0 for t in _varied(sizes, symbol, n) if t[symbol] != size]
    return [trial for index, trial in enumerate(trials) if trial not in trials[:index]]


def _broken(capture: Capture, sizes: Sizes) -> list[str]:
    def holds(guard: str) -> bool:
        try:
            return bool(evaluate_size(guard, sizes))
        except ZeroDivisionError:
            return False

    return [guard for guard in capture.scope.guards if not holds(guard)]


def _crossings(capture: Capture, given: Sizes) -> list[Sizes]:
    """For each guard, sizes that break it and as few others as possible."""
    hints = capture.scope.hints
    named = {int(n) for guard in capture.scope.guards for n in re.findall(r"\b\d+\b", guard)}
    near = {n + step for n in {*named, *hints.values()} for step in (-1, 0, 1)}
    values = sorted(n for n in near | {1 << bit for bit in range(17)} if 0 < n <= 1 << 24)
    trials = [t for n in values for symbol in hints for t in _varied(hints, symbol, n)]
    best: dict[str, tuple[int, Sizes]] = {}
    for sizes in (trial for trial in trials if all(trial.values())):
        broken = _broken(capture, sizes)
        for guard in broken:
            if guard not in best or len(broken) < best[guard][0]:
                best[guard] = len(broken), sizes
    found = [given] * bool(_broken(capture, given)) + [sizes for _, sizes in best.values()]
    return [sizes for index, sizes in enumerate(found) if sizes not in found[:index]]


def _fingerprint(capture: Capture) -> list[Any]:
    """Equal for two traces only if they are the same function of the same tensors."""
    program = Program(capture.program.inputs, capture.results)
    ids: dict[Value, Any] = {value: ("input", i) for i, value in enumerate(program.inputs)}
    ids |= {shadow.value: ("slot", id(shadow.root)) for shadow in capture.slots}
    ids |= {v: (i, k) for i, op in enumerate(program.ops) for k, v in enumerate(op.outputs)}

    def keys(values: Sequence[Value]) -> list[Any]:
        return [ids[v] if v.array is None else (v.shape, v.array.tobytes()) for v in values]

    ops = [(op.primitive, settings_key(op.settings), keys(op.inputs)) for op in program.ops]
    return [*ops, keys(program.outputs)]


def steps_of(program: Program, weights: set[Value]) -> list[Step]:
    uses = used_values(program.ops, program.outputs)
    steps, needed = [], set(program.outputs)
    for op in reversed(program.ops):
        if not needed.isdisjoint(op.outputs):
            name = op.primitive.name
            plain = name, () if name == "random_uniform" else op.inputs, op.settings
            name, inputs, settings = _linear(op, weights, uses) or _mean(op) or plain
            steps.append(Step(name, inputs, op.outputs, settings, op.label))
            needed.update(inputs)
    return steps[::-1]


_Recognised = tuple[str, tuple[Value, ...], Mapping[str, Any]] | None


def _made_by(value: Value, name: str) -> Op | None:
    return value.op if value.op is not None and value.op.primitive.name == name else None


def _linear(op: Op, weights: set[Value], uses: Mapping[Value, int]) -> _Recognised:
    if op.primitive.name == "add":
        for product, bias in (op.inputs, op.inputs[::-1]):
            inner = _made_by(product, "matmul")
            is_stored = bias in weights or bias.array is not None
            if inner and is_stored and uses[product] == 1 and same(bias.shape, product.shape[-1:]):
                found = _linear(inner, weights, uses)
                return found and ("linear", (*found[1], bias), found[2])
    if op.primitive.name != "matmul" or not op.outputs[0].dtype.is_floating_point:
        return None
    x, weight = op.inputs
    turned = _made_by(weight, "permute")
    weight = turned.inputs[0] if turned else weight
    if len(weight.shape) != 2 or not (weight in weights or weight.array is not None):
        return None
    return "linear", (x, weight), {"transposed": turned is not None}


def _mean(op: Op) -> _Recognised:
    total = _made_by(op.inputs[0], "sum") if op.primitive.name == "div" else None
    if total is None or not op.outputs[0].dtype.is_floating_point or op.inputs[1].shape:
        return None
    filled = _made_by(op.inputs[1], "full")
    divisor = filled.settings["value"] if filled else number_in(op.inputs[1])
    divisor = int(divisor) if type(divisor) is float and divisor.is_integer() else divisor
    count = math.prod(total.inputs[0].shape[axis] for axis in total.settings["axes"])
    return ("mean", total.inputs, total.settings) if same(divisor, count) else None
