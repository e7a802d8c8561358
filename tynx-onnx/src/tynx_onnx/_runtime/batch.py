"""Lifts a batch size that the file fixes at 1.

The graph runs node by node on a few random samples, both one at a time and as a batch. Where a node
has the 1 written into it, the repair that makes the batch agree with the samples is kept. A node
for which none does, because it mixes samples or drops their axis, is named in the refusal.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tynx_onnx._ir.dtypes import FLOATS, numpy_dtype
from tynx_onnx._ir.editor import Editor
from tynx_onnx._ir.graph import OnnxGraph, OnnxNode
from tynx_onnx._ir.interface import ValueInfo
from tynx_onnx._ir.package import ModelProto, NodeProto, helper
from tynx_onnx._ir.values import Known, Value, as_array, as_numbers, as_tensor, upload
from tynx_onnx._runtime.batch_forms import BATCH, Step, forms
from tynx_onnx._runtime.interpreter import Environment, Instruction, OperatorInstruction
from tynx_onnx._runtime.runner import Planner

_SAMPLES = 3
_SIZES_INPUT = {"Reshape": 1, "Resize": 3}
_STATE_INPUTS = {"LSTM": (5, 6), "GRU": (5,), "RNN": (5,)}
_LOST = "it mixes the samples of a batch, or loses their axis"
_SHARED = -1
"""In place of a batch axis, for a value that is the same for every sample."""


class _Repair(NamedTuple):
    """Multiply entry `axis` of a list of sizes by the batch, or expand a tensor's `axis` to it."""

    position: int
    rank: int
    axis: int
    expands: bool


class _Placement(NamedTuple):
    """Where a value has the batch. A reshape may allow several, and the least is the likeliest."""

    is_stacked: bool
    shares_its_axis: bool
    is_on_the_last_axis: bool
    is_interleaved: bool
    axis: int


def make_batch_dynamic(
    model: ModelProto, graph: OnnxGraph, inputs: Sequence[ValueInfo], planner: Planner
) -> None:
    """Edit `model`, of which `graph` is the built form."""
    fixed = [info.name for info in inputs if info.shape[:1] == [1]]
    if not fixed:
        if any(info.shape and not isinstance(info.shape[0], int) for info in inputs):
            return
        shapes = {info.name: info.shape for info in inputs}
        raise ValueError(f'batch="dynamic": expected an input whose first size is 1, got {shapes}')

    editor = Editor(model)
    patchable = {id(node) for node in editor.producers.values()}
    rows, whole = _environments(inputs, fixed, planner)
    last_use = {name: node for node in graph.nodes for name in node.needs}
    # Has every value that depends on an input.
    axes = {info.name: 0 if info.name in fixed else _SHARED for info in inputs}
    repairs: list[tuple[NodeProto | None, _Repair | Step]] = []
    stacked: dict[str, OnnxNode] = {}  # Each with the node that dropped its batch axis.
    for node in graph.nodes:
        instruction = planner.instruction(node)
        for row in rows:
            instruction.run(row)
        if planner.from_shapes.issuperset(instruction.outputs):
            if dropped := [stacked[name] for name in node.inputs if name in stacked]:
                raise _refusal(dropped[0], _LOST)
            instruction.run(whole)
            if not axes.keys().isdisjoint(node.inputs):
                axes.update(dict.fromkeys(instruction.outputs, _SHARED))
            continue
        chosen = _run_batch(
            instruction, rows, whole, axes, planner, stacked, id(node.proto) in patchable
        )
        if dropped := [
            stacked[name] for name in node.outputs if name in stacked and name in graph.outputs
        ]:
            raise _refusal(dropped[0], _LOST)
        repairs += [(node.proto, repair) for repair in chosen]
        for name in instruction.needs:
            if last_use[name] is node and name not in graph.outputs:
                for environment in (*rows, whole):
                    environment.pop(name, None)

    batch = ""
    for proto, repair in repairs:
        assert proto is not None
        if not batch:
            shape = editor.insert(model.graph.node[0], "Shape", [fixed[0]])
            first = editor.constant("batch_axis", np.array([0], np.int64))
            batch = editor.insert(model.graph.node[1], "Gather", [shape, first])
        if isinstance(repair, Step):
            _write(editor, proto, repair, batch)
            continue
        marks = (np.arange(repair.rank) == repair.axis).astype(np.int64)
        scaled = editor.insert(proto, "Mul", [batch, editor.constant("is_batch", marks)])
        factors = editor.insert(proto, "Add", [scaled, editor.constant("is_fixed", 1 - marks)])
        operator = "Expand" if repair.expands else "Mul"
        repaired = editor.insert(proto, operator, [proto.input[repair.position], factors])
        proto.input[repair.position] = repaired
    for value in (*model.graph.input, *model.graph.output):
        axis, sizes = axes.get(value.name, _SHARED), value.type.tensor_type.shape.dim
        if 0 <= axis < len(sizes):
            sizes[axis].dim_param = "batch" if sizes[axis].dim_value == 1 else f"{value.name}_rows"
    editor.forget_shapes()


def _refusal(node: OnnxNode, problem: str) -> ValueError:
    return ValueError(f'batch="dynamic" is prevented by {node}: {problem}')


def _write(editor: Editor, node: NodeProto, form: Step, batch: str) -> None:
    def name(operand: Any) -> str:
        if isinstance(operand, Step):
            inputs = list(map(name, operand.operands))
            return editor.insert(node, operand.op_type, inputs, **operand.attributes)
        if isinstance(operand, np.ndarray):
            return editor.constant("for_a_batch", operand)
        return "" if operand is None else batch if operand is BATCH else str(node.input[operand])

    inputs, outputs = list(map(name, form.operands)), list(node.output)
    node.CopyFrom(helper.make_node(form.op_type, inputs, outputs, node.name, **form.attributes))


def _computed(form: Any, node: OnnxNode, planner: Planner, whole: Environment) -> Any:
    if isinstance(form, np.ndarray | str):
        return Known(np.array([_SAMPLES]) if isinstance(form, str) else form)
    if not isinstance(form, Step):
        return None if form is None else whole[node.inputs[form]]
    operands = [_computed(each, node, planner, whole) for each in form.operands]
    names = tuple("" if each is None else f"operand {at}" for at, each in enumerate(operands))
    step = replace(node, op_type=form.op_type, inputs=names, attributes=form.attributes)
    instruction = planner.instruction(step)
    if isinstance(instruction, OperatorInstruction) and instruction.call.problems:
        raise ValueError(instruction.call.problems[0])
    return instruction.compute(operands, whole)[0]


def _environments(
    inputs: Sequence[ValueInfo], fixed: Sequence[str], planner: Planner
) -> tuple[list[Environment], Environment]:
    random = np.random.default_rng(0)
    rows = [Environment(planner.weights) for _ in range(_SAMPLES)]
    whole = Environment(planner.weights)
    for info in inputs:
        if info.dtype is None or info.dtype == "string":
            raise ValueError(f'batch="dynamic": expected {info.name!r} to be a numeric tensor')
        free = 64 if len(info.shape) >= 4 else 16
        shape = [size if isinstance(size, int) else free for size in info.shape]
        is_batched = info.name in fixed
        shape[:1] = [_SAMPLES] if is_batched else shape[:1]
        drawn = (
            random.standard_normal(shape)
            if info.dtype in FLOATS
            else random.integers(2, size=shape)
        )
        array = np.asarray(drawn).astype(numpy_dtype(info.dtype))
        whole[info.name] = upload(array, whole.device)
        for index, row in enumerate(rows):
            row[info.name] = upload(array[index : index + 1] if is_batched else array, row.device)
    return rows, whole


def _run_batch(
    instruction: Instruction,
    rows: list[Environment],
    whole: Environment,
    axes: dict[str, int],
    planner: Planner,
    stacked: dict[str, OnnxNode],
    may_repair: bool,
) -> Sequence[_Repair | Step]:
    """Run one node on the batch, and return the repairs that it took."""
    node = instruction.node
    inputs = [whole[name] for name in node.inputs]
    dropped = [stacked[name] for name in node.inputs if name in stacked]
    is_batched = [axes.get(name, _SHARED) != _SHARED for name in node.inputs]

    def constant(position: int) -> NDArray[Any] | None:
        name = "".join(node.inputs[position : position + 1])
        is_fixed = name and name not in axes
        return as_array(rows[0][name]) if is_fixed and "int" in rows[0][name].dtype else None  # type: ignore[union-attr]

    options: list[list[_Repair] | Step] = [[]]
    if may_repair and any(is_batched):
        # Without axes, a Squeeze would work on any batch but one of 1.
        if node.op_type == "Squeeze" and not (any(node.inputs[1:]) or node.attributes):
            options.clear()
        options += _repairs(instruction, inputs, axes)
        shapes = [getattr(rows[0][name], "shape", ()) for name in node.inputs]
        options += () if node.domain else forms(node, shapes, constant, is_batched, bool(dropped))
    outcomes: list[tuple[_Placement, list[_Repair] | Step, dict[str, Value], dict[str, Any]]] = []
    problem = _LOST
    for repairs in options:
        if isinstance(repairs, Step) and any(
            not place.is_stacked and place.axis != _SHARED for place, *_ in outcomes
        ):
            break
        try:
            if isinstance(repairs, Step):
                results: Sequence[Value] = [_computed(repairs, node, planner, whole)]
            else:
                results = instruction.compute(_repaired(inputs, repairs, whole.device), whole)
        except (ValueError, RuntimeError, IndexError) as error:
            problem = problem if repairs else f"on a batch of {_SAMPLES}, {error}"
            continue
        named = {name: value for name, value in zip(node.outputs, results, strict=False) if name}
        found = {
            name: _placement(value, [row[name] for row in rows]) for name, value in named.items()
        }
        agreed = {name: place for name, place in found.items() if place is not None}
        if len(agreed) == len(found):
            outcomes.append((next(iter(agreed.values())), repairs, named, agreed))
    if not outcomes:
        raise _refusal(node, problem)
    _, repairs, named, agreed = min(outcomes, key=lambda outcome: outcome[0])
    whole.update(named)
    if not axes.keys().isdisjoint(node.needs):
        axes.update({name: place.axis for name, place in agreed.items()})
    stacked.update({name: [*dropped, node][0] for name, at in agreed.items() if at.is_stacked})
    return [repairs] if isinstance(repairs, Step) else repairs


def _repairs(
    instruction: Instruction, inputs: list[Value], axes: dict[str, int]
) -> Iterator[list[_Repair]]:
    node = instruction.node
    batched = [axes[name] for name in node.inputs if axes.get(name, _SHARED) != _SHARED]
    if not batched:
        return
    position = _SIZES_INPUT.get(node.op_type, len(inputs))
    if position < len(inputs) and inputs[position] is not None:
        sizes = as_numbers(inputs[position])
        for axis, size in enumerate(sizes):
            if size > 0:
                yield [_Repair(position, len(sizes), axis, False)]
    elif node.opset >= 8 and (node.op_type == "Concat" or node.op_type in _STATE_INPUTS):
        positions = _STATE_INPUTS.get(node.op_type, range(len(inputs)))
        yield [
            _Repair(position, len(value.shape), batched[0], True)
            for position, (name, value) in enumerate(zip(node.inputs, inputs, strict=True))
            if position in positions and axes.get(name, _SHARED) == _SHARED
            if value is not None and not isinstance(value, list)
        ]


def _repaired(inputs: list[Value], repairs: list[_Repair], device: str) -> list[Value]:
    changed = list(inputs)
    for position, rank, axis, expands in repairs:
        factors = np.where(np.arange(rank) == axis, _SAMPLES, 1)
        if expands:
            tensor = as_tensor(inputs[position], device)
            changed[position] = tensor.expand(np.broadcast_shapes(tensor.shape, tuple(factors)))
        else:
            changed[position] = Known(as_array(inputs[position]) * factors)
    return changed


def _placement(whole: Any, rows: list[Any]) -> _Placement | None:
    """Where `whole` holds the rows, or None if it doesn't hold them."""
    shared = _Placement(False, True, True, True, _SHARED)
    if whole is None or isinstance(whole, list):
        return shared  # Its elements are checked where they are taken out.
    joined, parts = as_array(whole), [as_array(row) for row in rows]
    shape = parts[0].shape
    if any(part.shape != shape for part in parts):
        return None
    if joined.shape == (_SAMPLES, *shape) and _close(joined, np.stack(parts)):
        return _Placement(True, False, False, False, 0)
    if joined.ndim != len(shape):
        return None
    if joined.shape == shape:
        return shared if all(_close(joined, part) for part in parts) else None
    axis = next(axis for axis, size in enumerate(shape) if size != joined.shape[axis])
    size = shape[axis]
    if joined.shape != (*shape[:axis], size * _SAMPLES, *shape[axis + 1 :]):
        return None
    # The batch may share its axis with others, as with attention heads, in any position.
    for outer in (divisor for divisor in range(1, size + 1) if size % divisor == 0):
        split = (*shape[:axis], outer, size // outer, *shape[axis + 1 :])
        stacked = np.stack([part.reshape(split) for part in parts], axis + 1)
        if _close(joined, stacked.reshape(joined.shape)):
            return _Placement(False, size != 1, axis == len(shape) - 1, outer != 1, axis)
    return None


def _close(actual: NDArray[Any], expected: NDArray[Any]) -> bool:
    if actual.dtype.name not in FLOATS:
        return bool(np.array_equal(actual, expected))
    a, b = (np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in (actual, expected))
    tolerance = 1e-3 if actual.itemsize >= 4 else 3e-2
    return bool(np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b))
