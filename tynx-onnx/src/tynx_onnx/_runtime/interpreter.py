"""The interpreter: runs nodes one after another, eagerly or under whatever trace is open."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from tynx import Tensor
from tynx.extend.graph import (
    Composite,
    is_recording_calls,
    is_tracing,
    labelled,
    record_call,
    value_of,
)
from tynx_onnx._ir.errors import located
from tynx_onnx._ir.graph import OnnxNode
from tynx_onnx._ir.limits import MAX_SHAPE_ELEMENTS, MAX_TENSOR_BYTES
from tynx_onnx._ir.values import Known, Narrow, Value, describe
from tynx_onnx._operators import shape_arithmetic
from tynx_onnx._operators._binding.call import Call
from tynx_onnx._operators._binding.registry import Lowering
from tynx_onnx._runtime import half_precision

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


class Instruction:
    """A node that is ready to run."""

    reads: Sequence[str] = ()
    """The values whose elements it needs on the host."""
    eager = False
    """Whether it must run outside a capture."""

    def __init__(self, node: OnnxNode) -> None:
        self.node, self._label = node, str(node)
        self.needs = node.needs
        self.outputs = [name for name in node.outputs if name]

    def compute(self, inputs: list[Value], environment: Environment) -> Sequence[Value]:
        raise NotImplementedError

    def run(self, environment: Environment) -> None:
        node = self.node
        inputs: list[Value] = []
        try:
            inputs = list(map(environment.__getitem__, node.inputs))
            if is_tracing():
                with labelled(self._label):
                    results = self.compute(inputs, environment)
            else:
                results = self.compute(inputs, environment)
            if len(results) < len(node.outputs) and any(node.outputs[len(results) :]):
                raise ValueError(f"expected {len(node.outputs)} outputs, got {len(results)}")
        except Exception as error:
            given = ", ".join(map(describe, inputs[:8])) or "no inputs"
            raise located(error, f"{node}, given {given}") from error
        for name, result in zip(node.outputs, results, strict=False):
            if name:
                environment[name] = result


class OperatorInstruction(Instruction):
    """A node with a lowering."""

    def __init__(self, node: OnnxNode, lowering: Lowering, widens: bool) -> None:
        super().__init__(node)
        self._may_widen = widens and not lowering.by_user and half_precision.is_arithmetic(node)
        self.call = Call(lowering, node)
        self.reads, self._is_by_user = self.call.reads, lowering.by_user
        self.eager = lowering.eager(node) if callable(lowering.eager) else lowering.eager
        rule = None if node.domain or lowering.by_user else shape_arithmetic.RULES.get(node.op_type)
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
        if half_precision.should_widen(dtype):
            return half_precision.in_float32(self.call, inputs, dtype, environment.device)
        results = self.call(inputs, environment.device)
        if self.node.op_type in _GROWING and isinstance(results[0], Tensor):
            _check_size(results[0])
        if is_recording_calls() and not self._is_by_user:
            given, made = (tuple(map(_traced, each)) for each in (inputs, results))
            record_call(Composite("node", (self.node, given), {}, made))
        return results


def _traced(value: Value) -> object:
    """The value with a trace's own in place of each tensor."""
    if isinstance(value, Narrow):
        return Narrow(value_of(value.values), value.dtype)
    if isinstance(value, list):
        return list(map(_traced, value))
    return value_of(value) if isinstance(value, Tensor) else value


def _check_size(tensor: Tensor) -> None:
    # In a trace nothing is allocated yet, and the comparison guards each later size.
    if math.prod(tensor.shape) * tensor.dtype.itemsize > MAX_TENSOR_BYTES:
        raise MemoryError(
            f"its result, {describe(tensor)}, is over the limit of {MAX_TENSOR_BYTES >> 30} GiB"
        )


def _is_small_and_known(value: Value) -> bool:
    return value is None or (type(value) is Known and value.array.size <= MAX_SHAPE_ELEMENTS)


class Block:
    """Instructions that run in a row. A value not `kept` is dropped after its last use."""

    def __init__(self, instructions: Sequence[Instruction], kept: Collection[str]) -> None:
        seen = set(kept)
        self._instructions: list[tuple[Instruction, list[str]]] = []
        for instruction in reversed(instructions):
            dead = [name for name in {*instruction.needs, *instruction.outputs} if name not in seen]
            seen.update(dead)
            self._instructions.append((instruction, dead))
        self._instructions.reverse()

    def run(self, environment: Environment) -> None:
        for instruction, dead in self._instructions:
            instruction.run(environment)
            for name in dead:
                environment.pop(name, None)
