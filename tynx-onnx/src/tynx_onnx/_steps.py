"""The interpreter: runs nodes one after another, eagerly or under whatever trace is open."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from tynx import Tensor
from tynx._engine.composites import Composite, recorder
from tynx._engine.dispatch import buffer_of
from tynx._engine.state import current
from tynx_onnx import _half_precision, _shape_arithmetic
from tynx_onnx._call import Call
from tynx_onnx._errors import located
from tynx_onnx._graph import Node
from tynx_onnx._limits import MAX_TENSOR_BYTES
from tynx_onnx._registry import Lowering
from tynx_onnx._values import Known, Narrow, Value, describe

# Operators whose result can be any amount larger than their inputs.
_GROWING = frozenset({"ConstantOfShape", "Expand", "OneHot", "Range", "Resize", "Tile", "Upsample"})


class Weights:
    """A model's stored tensors. The small constants are `static`: a trace may depend on them.

    A trainable model's parameters and buffers are `computed`, each time that they are needed.
    """

    def __init__(
        self,
        values: Mapping[str, Value],
        device: str,
        computed: Mapping[str, Callable[[], Value]] | None = None,
    ) -> None:
        self.values, self.device, self.computed = values, device, computed or {}
        self.static = {name for name, value in values.items() if type(value) is Known}

    def __contains__(self, name: str) -> bool:
        return name in self.values or name in self.computed

    def __getitem__(self, name: str) -> Value:
        return self.computed[name]() if name in self.computed else self.values[name]


class Environment(dict[str, Value]):
    """Values by name. What it lacks comes from the enclosing graph, and at last the weights."""

    __slots__ = ("device", "outer")

    def __init__(self, outer: Environment | Weights, values: Iterable[tuple[str, Value]] = ()):
        super().__init__(values)
        self[""] = None
        self.outer = outer
        self.device: str = outer.device

    def __missing__(self, name: str) -> Value:
        self[name] = value = self.outer[name]
        return value


class Step:
    """A node that is ready to run."""

    reads: Sequence[str] = ()
    """The values whose elements it needs on the host."""
    eager = False
    """Whether it must run outside a capture."""

    def __init__(self, node: Node) -> None:
        self.node, self._label = node, str(node)
        self.needs = node.needs
        self.outputs = [name for name in node.outputs if name]

    def compute(self, inputs: list[Value], environment: Environment) -> Sequence[Value]:
        raise NotImplementedError

    def run(self, environment: Environment) -> None:
        node = self.node
        outer_label, current.label = current.label, self._label
        inputs: list[Value] = []
        try:
            inputs = [environment[name] for name in node.inputs]
            results = self.compute(inputs, environment)
            if len(results) < len(node.outputs) and any(node.outputs[len(results) :]):
                raise ValueError(f"expected {len(node.outputs)} outputs, got {len(results)}")
        except Exception as error:
            given = ", ".join(map(describe, inputs[:8])) or "no inputs"
            raise located(error, f"{node}, given {given}") from error
        finally:
            current.label = outer_label
        for name, result in zip(node.outputs, results, strict=False):
            if name:
                environment[name] = result


class OperatorStep(Step):
    """A node with a lowering."""

    def __init__(self, node: Node, lowering: Lowering, widens: bool) -> None:
        super().__init__(node)
        self._may_widen = widens and not lowering.by_user and _half_precision.is_arithmetic(node)
        self.call = Call(lowering, node)
        self.reads, self.eager, self._is_by_user = self.call.reads, lowering.eager, lowering.by_user
        rule = (
            None if node.domain or lowering.by_user else _shape_arithmetic.RULES.get(node.op_type)
        )
        on_host = Call(rule, node) if rule else None
        self._on_host = None if on_host is None or on_host.problems else on_host

    def compute(self, inputs: list[Value], environment: Environment) -> Sequence[Value]:
        if self._on_host is not None and all(map(_is_small_and_known, inputs)):
            try:
                results = self._on_host(inputs, environment.device)
                if results[0] is not NotImplemented:
                    return results
            except (ArithmeticError, LookupError, TypeError, ValueError):
                pass  # The lowering has the last word on what is an error, and the better message.
        dtype = getattr(inputs[0], "dtype", "") if self._may_widen and inputs else ""
        if _half_precision.should_widen(dtype):
            return _half_precision.in_float32(self.call, inputs, dtype, environment.device)
        results = self.call(inputs, environment.device)
        if self.node.op_type in _GROWING and isinstance(results[0], Tensor):
            _check_size(results[0])
        if recorder.calls is not None and not self._is_by_user:
            given, made = (tuple(map(_traced, each)) for each in (inputs, results))
            recorder.calls.append(Composite("node", (self.node, given), {}, made))
        return results


def _traced(value: Value) -> object:
    """The value with a trace's own in place of each tensor."""
    if isinstance(value, Narrow):
        return Narrow(buffer_of(value.values), value.dtype)
    if isinstance(value, list):
        return list(map(_traced, value))
    return buffer_of(value) if isinstance(value, Tensor) else value


def _check_size(tensor: Tensor) -> None:
    # In a trace nothing is allocated yet, and the comparison guards each later size.
    if math.prod(tensor.shape) * tensor.dtype.itemsize > MAX_TENSOR_BYTES:
        raise MemoryError(
            f"its result, {describe(tensor)}, is over the limit of {MAX_TENSOR_BYTES >> 30} GiB"
        )


def _is_small_and_known(value: Value) -> bool:
    return type(value) is Known and value.array.size <= _shape_arithmetic.MAX_ELEMENTS


class Block:
    """Steps that run in a row. Each value is dropped after its last use, unless it is `kept`."""

    def __init__(self, steps: Sequence[Step], kept: Collection[str]) -> None:
        seen = set(kept)
        self._steps: list[tuple[Step, list[str]]] = []
        for step in reversed(steps):
            dead = [name for name in {*step.needs, *step.outputs} if name not in seen]
            seen.update(dead)
            self._steps.append((step, dead))
        self._steps.reverse()

    def run(self, environment: Environment) -> None:
        for step, dead in self._steps:
            step.run(environment)
            for name in dead:
                environment.pop(name, None)
