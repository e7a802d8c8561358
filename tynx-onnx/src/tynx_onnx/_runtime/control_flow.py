"""If, Loop, Scan and SequenceMap. A body is a runner of its own, so gradients flow through it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

import tynx
from tynx import Tensor
from tynx_onnx._ir.dtypes import dtype_name, numpy_dtype
from tynx_onnx._ir.graph import OnnxGraph, OnnxNode
from tynx_onnx._ir.values import (
    Known,
    Narrow,
    Value,
    as_array,
    as_number,
    as_numbers,
    as_sequence,
    as_stored,
    as_tensor,
    describe,
    known_sizes,
)
from tynx_onnx._runtime.interpreter import Environment, Instruction
from tynx_onnx._runtime.loop_bags import Bags
from tynx_onnx._runtime.loop_bodies import Runs, without_appends, without_invariants
from tynx_onnx._runtime.loop_counts import Counters

if TYPE_CHECKING:
    from tynx_onnx._runtime.runner import Runner

_Plan: TypeAlias = "Callable[[OnnxGraph], Runner]"


class IfInstruction(Instruction):
    """Part of the enclosing capture, specialised to the condition, if neither branch has a cut."""

    def __init__(self, node: OnnxNode, plan: _Plan) -> None:
        super().__init__(node)
        self._branches = [plan(node.attributes[key]) for key in ("else_branch", "then_branch")]
        segments = [branch.only_segment for branch in self._branches if branch.stages]
        self.eager = None in segments
        self.reads = [node.inputs[0], *(name for s in segments if s for name in s.reads)]

    def compute(self, inputs: list[Value], environment: Environment) -> Sequence[Value]:
        branch = self._branches[bool(as_number(inputs[0]))]
        segment = branch.only_segment
        if self.eager or segment is None:
            return branch([], environment)
        inner = Environment(environment)
        segment.block.run(inner)
        return [inner[name] for name in branch.graph.outputs]


class _BodyInstruction(Instruction):
    eager = True

    def __init__(self, node: OnnxNode, plan: _Plan, body: OnnxGraph | None = None) -> None:
        super().__init__(node)
        self.body = plan(body or node.attributes["body"])

    def stack(self, items: list[Value], output: int, axis: int, device: str) -> Value:
        """Join the values that the body gave as this output, one from each iteration."""
        if not items:
            return self._empty(output, axis)
        first = items[0]
        if isinstance(first, Known) and first.dtype == "string":
            return Known(np.stack([as_array(item) for item in items], axis), "string")
        stored = [as_stored(item, device) for item in items]
        if isinstance(stored[0], Narrow) and all(isinstance(item, Narrow) for item in stored):
            wide = [item.values for item in stored if isinstance(item, Narrow)]
            return Narrow(tynx.stack(wide, axis), stored[0].dtype)
        return tynx.stack([as_tensor(item, device) for item in stored], axis)

    def _add_run(self, runs: list[Tensor], items: list[Value], run: Tensor) -> None:
        """Append a run, after the single iterations that came before it."""
        if items:
            runs.append(as_tensor(self.stack(items, 0, 0, run.device), run.device))
            items.clear()
        runs.append(run)

    def joined(self, runs: list[Tensor], items: list[Value], output: int, device: str) -> Value:
        """`stack` along the first axis, for iterations that may follow some runs."""
        if not runs:
            return self.stack(items, output, 0, device)
        rest = [as_tensor(self.stack(items, output, 0, device), device)] if items else []
        return tynx.cat(runs + rest)

    def _empty(self, output: int, axis: int) -> Known:
        """With no iteration to go by, the type is the one that the body declares."""
        attributes = self.node.proto.attribute if self.node.proto is not None else ()
        body = next((attribute.g for attribute in attributes if attribute.name == "body"), None)
        shape, dtype = [], "float32"
        if body is not None and output < len(body.output):
            declared = body.output[output].type.tensor_type
            shape = [max(size.dim_value, 0) for size in declared.shape.dim]
            dtype = dtype_name(declared.elem_type) if declared.elem_type else dtype
        shape.insert(axis if axis >= 0 else len(shape) + 1 + axis, 0)
        return Known(np.empty(shape, numpy_dtype(dtype)), dtype)


_TRUE = Known(np.array(True))


def _loop_step(index: int, states: list[Any], feeds: list[Any]) -> list[Value]:
    (first,) = feeds
    number = known_sizes(as_number(first) + index) if type(first) is Known else first + index
    return [number, _TRUE, *states]


class LoopInstruction(_BodyInstruction):
    def __init__(self, node: OnnxNode, plan: _Plan) -> None:
        body, self._appended = without_appends(node.attributes["body"])
        given = [name for place, name in enumerate(node.inputs[2:]) if place not in self._appended]
        body, self._invariants = without_invariants(body, given)
        super().__init__(node, plan, body)
        states = len(body.inputs) - 2
        self._stacked = len(body.outputs) - 1 - states - len(self._appended)
        listed = range(self._stacked, self._stacked + len(self._appended))
        self._runs = Runs(node, self.body, _loop_step, states, 1, listed, body.inputs[0])
        self._counters, self._bags = Counters(body), None if node.inputs[2:] else Bags.find(body)

    def compute(self, inputs: list[Value], environment: Environment) -> Sequence[Value]:
        limit, condition, *given = [*inputs, None, None][: max(len(inputs), 2)]
        trips = None if limit is None else as_number(limit)
        going = condition is None or bool(as_number(condition))
        is_known = going and self._counters.keeps_going(environment)
        bags = self._bags if is_known else None
        if bags and trips is not None and (sums := bags.compute(trips, environment)) is not None:
            return [sums]
        flag: Value = _TRUE if condition is None or is_known else condition
        states = [value for place, value in enumerate(given) if place not in self._appended]
        invariants = [states[place] for place in self._invariants]
        states = [value for place, value in enumerate(states) if place not in self._invariants]
        if going and condition is not None and (n := self._counters.trips(states, environment)):
            trips, is_known = n if trips is None else min(n, trips), True
        # Without a condition of its own, this is a counted loop that ignores the body's.
        is_counted = trips is not None and (condition is None or is_known)
        count, stacked = len(states), self._stacked
        runs: list[list[Tensor]] = [[] for _ in range(stacked)]
        items: list[list[Value]] = [[] for _ in range(stacked + len(self._appended))]
        iteration = 0
        while going and (trips is None or iteration < trips):
            number = Known(np.array(iteration, np.int64))
            if is_known and trips is not None and (n := self._runs.length(trips - iteration)):
                results = self._runs(n, [*states, number], environment)
                for place, result in enumerate(results[count:]):
                    if place >= stacked:
                        items[place] += result
                    else:
                        self._add_run(runs[place], items[place], result)
            else:
                n, (flag, *results) = 1, self.body([number, flag, *states], environment)
                self._runs.note(states, results)
                for collected, result in zip(items, results[count:], strict=True):
                    collected.append(result)
                going = is_counted or bool(as_number(flag))
            states, iteration = results[:count], iteration + n
        for place, invariant in zip(self._invariants, invariants, strict=True):
            states.insert(place, invariant)
        for place, appended in zip(self._appended, items[stacked:], strict=True):
            states.insert(place, [*as_sequence(given[place]), *appended])
        first, device = 1 + len(given), environment.device
        return states + [self.joined(runs[i], items[i], first + i, device) for i in range(stacked)]


def _scan_step(index: int, states: list[Any], feeds: list[Any]) -> list[Value]:
    return [*states, *(feed[index] for feed in feeds)]


class ScanInstruction(_BodyInstruction):
    def __init__(self, node: OnnxNode, plan: _Plan) -> None:
        super().__init__(node, plan)
        states = len(self.body.graph.inputs) - node.attributes["num_scan_inputs"]
        self._runs = Runs(node, self.body, _scan_step, states)

    def compute(self, inputs: list[Value], environment: Environment) -> Sequence[Value]:
        if self.node.opset < 9:
            return self._scan_batches(inputs[0], inputs[1:], environment)
        return self._scan(inputs, environment)

    def _scan(self, inputs: Sequence[Value], environment: Environment) -> list[Value]:
        attributes, device = self.node.attributes, environment.device
        count = attributes["num_scan_inputs"]
        states = list(inputs[:-count])
        produced = len(self.body.graph.outputs) - len(states)
        directions = attributes.get("scan_input_directions", attributes.get("directions"))
        sources = []
        for value, axis, backward in zip(
            inputs[-count:],
            attributes.get("scan_input_axes") or [0] * count,
            directions or [0] * count,
            strict=True,
        ):
            source = as_tensor(value, device)
            source = source.movedim(axis, 0) if axis else source
            sources.append(source.flip(0) if backward else source)
        if len({len(source) for source in sources}) > 1:
            raise ValueError(f"expected scan inputs of one length, got {list(map(len, sources))}")

        runs: list[list[Tensor]] = [[] for _ in range(produced)]
        items: list[list[Value]] = [[] for _ in range(produced)]
        done, kept, length = 0, len(states), len(sources[0])
        while done < length:
            if n := self._runs.length(length - done):
                parts = [source[done : done + n] for source in sources]
                results = self._runs(n, [*states, *parts], environment)
                for place, result in enumerate(results[kept:]):
                    self._add_run(runs[place], items[place], result)
            else:
                n, results = 1, self.body([*states, *(s[done] for s in sources)], environment)
                self._runs.note(states, results)
                for collected, result in zip(items, results[kept:], strict=True):
                    collected.append(result)
            states, done = results[:kept], done + n
        axes = attributes.get("scan_output_axes") or [0] * produced
        backward = attributes.get("scan_output_directions") or [0] * produced
        for place, (axis, is_reversed) in enumerate(zip(axes, backward, strict=True)):
            if runs[place]:
                whole = as_tensor(self.joined(runs[place], items[place], 0, device), device)
                whole = whole.flip(0) if is_reversed else whole
                states.append(whole.movedim(0, axis) if axis else whole)
            else:
                ordered = items[place][:: -1 if is_reversed else 1]
                states.append(self.stack(ordered, kept + place, axis, device))
        return states

    def _scan_batches(
        self, lengths: Value, inputs: Sequence[Value], environment: Environment
    ) -> list[Value]:
        """Opset 8: every value has a batch axis, and each row may have a length of its own."""
        device = environment.device
        tensors = [as_tensor(value, device) for value in inputs]
        states = len(tensors) - self.node.attributes["num_scan_inputs"]
        batch, longest = tensors[-1].shape[:2]
        sizes = [longest] * batch if lengths is None else as_numbers(lengths)
        if len(sizes) != batch or not all(0 <= size <= longest for size in sizes):
            raise ValueError(f"expected {batch} lengths of at most {longest}, got {sizes}")
        rows = []
        for row, size in enumerate(sizes):
            sliced = [t[row] if i < states else t[row, :size] for i, t in enumerate(tensors)]
            results = [as_tensor(value, device) for value in self._scan(sliced, environment)]
            rows.append(results[:states] + [_padded(t, longest) for t in results[states:]])
        return [tynx.stack(list(column)) for column in zip(*rows, strict=True)]


def _padded(tensor: Tensor, length: int) -> Tensor:
    shape = (length - tensor.shape[0], *tensor.shape[1:])
    return tynx.cat([tensor, tynx.zeros(shape, dtype=tensor.dtype, device=tensor.device)])


class SequenceMapInstruction(_BodyInstruction):
    def compute(self, inputs: list[Value], environment: Environment) -> Sequence[Value]:
        length = len(as_sequence(inputs[0]))
        for value in inputs:
            if isinstance(value, list) and len(value) != length:
                raise ValueError(f"expected sequences of {length} tensors, got {describe(value)}")
        rows = [
            self.body([v[index] if isinstance(v, list) else v for v in inputs], environment)
            for index in range(length)
        ]
        return [[row[column] for row in rows] for column in range(len(self.body.graph.outputs))]


OPERATORS: dict[str, Callable[[OnnxNode, _Plan], Instruction]] = {
    "If": IfInstruction,
    "Loop": LoopInstruction,
    "Scan": ScanInstruction,
    "SequenceMap": SequenceMapInstruction,
}
_SCAN_LAYOUTS = [
    f"scan_{end}_{key}" for end in ("input", "output") for key in ("axes", "directions")
]


def handles(node: OnnxNode) -> bool:
    return not node.domain and node.op_type in OPERATORS


def problems(node: OnnxNode) -> list[str]:
    """Why a control-flow node cannot run, if it can't."""
    graphs = ["then_branch", "else_branch"] if node.op_type == "If" else ["body"]
    known = list(graphs)
    if node.op_type == "Scan":
        known += ["num_scan_inputs", *(_SCAN_LAYOUTS if node.opset >= 9 else ["directions"])]
    found = [f"has the unknown attribute {key!r}" for key in node.attributes if key not in known]
    inputs, outputs = len(node.inputs), len(node.outputs)
    match node.op_type:
        case "If":
            if inputs != 1 or not node.inputs[0]:
                found.append("lacks its one input, the condition")
            inputs = 0
        case "Loop":
            inputs, outputs = max(inputs, 2), max(outputs + 1, inputs - 1)
        case "Scan":
            inputs -= node.opset < 9
            count = node.attributes.get("num_scan_inputs")
            if not isinstance(count, int) or not 0 < count <= inputs:
                found.append(f"has num_scan_inputs={count}, expected 1 to {inputs}")
    for key in graphs:
        body = node.attributes.get(key)
        if not isinstance(body, OnnxGraph):
            found.append(f"lacks the subgraph {key!r}")
        elif len(body.inputs) != inputs or len(body.outputs) < outputs:
            found.append(
                f"has a {key} of {len(body.inputs)} inputs and {len(body.outputs)} outputs, "
                f"expected {inputs} and {outputs}"
            )
    return found
