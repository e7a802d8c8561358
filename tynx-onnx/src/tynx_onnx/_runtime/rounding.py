"""Sizes that a graph scales as floats and then rounds, as in `ceil(height / 7)`.

The fraction in between is no size. So the rounding takes the fraction's own operands, and its
result stays an expression of the input sizes. Where that cannot be, the graph is cut, and the next
stretch takes the result as a size of its own.
"""

from __future__ import annotations

from collections.abc import Sequence

from tynx_onnx._ir.dtypes import dtype_name
from tynx_onnx._ir.graph import OnnxGraph, OnnxNode
from tynx_onnx._ir.values import Value, as_array
from tynx_onnx._operators.shape_arithmetic import RULES, rounded_fraction
from tynx_onnx._runtime.interpreter import Environment, Instruction, OperatorInstruction, Weights

_FINEST_FRACTION = 256


class _Rounding(Instruction):
    """`types` are those to which the fraction is cast on the way."""

    def __init__(self, plain: Instruction, fraction: OnnxNode, types: set[str]) -> None:
        super().__init__(plain.node)
        self._plain, self._fraction, self._types = plain, fraction, types
        self.needs = [*plain.needs, *fraction.inputs]

    def compute(self, inputs: list[Value], environment: Environment) -> Sequence[Value]:
        left, right = (environment[name] for name in self._fraction.inputs)
        if self._types <= {getattr(left, "dtype", None)}:
            how = self.node.op_type, _target(self.node)
            if result := rounded_fraction(left, self._fraction.op_type, right, *how):
                return [result]
        return self._plain.compute(inputs, environment)


def _target(node: OnnxNode) -> str:
    """The type of a Cast's result, or "" for any other node."""
    to = node.attributes.get("to")
    return dtype_name(to) if isinstance(to, int) else ""


def with_exact_rounding(
    instructions: Sequence[Instruction], from_shapes: set[str]
) -> list[Instruction]:
    fractions: dict[str, tuple[OnnxNode, set[str]]] = {}
    changed = list(instructions)
    for place, instruction in enumerate(instructions):
        node = instruction.node
        is_ours = type(instruction) is OperatorInstruction and not instruction.call.lowering.by_user
        if not is_ours or not node.inputs or from_shapes.isdisjoint(node.outputs):
            continue
        if node.op_type in ("Div", "Mul") and not node.attributes:
            fractions[node.outputs[0]] = node, set()
        elif node.op_type in ("Cast", "Ceil", "Floor") and node.inputs[0] in fractions:
            fraction, types = fractions[node.inputs[0]]
            if _target(node).startswith("float"):
                fractions[node.outputs[0]] = fraction, types | {_target(node)}
            else:
                changed[place] = _Rounding(instruction, fraction, types)
    return changed


def _scales_exactly(node: OnnxNode, floats: set[str], weights: Weights) -> bool:
    """Whether a Mul or a Div has a constant factor that `rounded_fraction` can take."""
    factors = [as_array(weights[name]) for name in node.inputs if name in weights.static]
    numbers = [n for factor in factors if factor.dtype.kind == "f" for n in factor.ravel().tolist()]
    is_short = all((n * _FINEST_FRACTION).is_integer() for n in numbers)
    return is_short and not floats.issuperset(node.inputs)


def without_expressions(graph: OnnxGraph, from_shapes: set[str], weights: Weights) -> set[str]:
    """The integers that follow from sizes, but by no expression that a trace can hold."""
    sized, floats, lost = set[str](), set[str](), set[str]()
    for node in graph.walk():
        if node.op_type in ("Shape", "Size"):
            sized.update(node.outputs)
        elif not (sized.isdisjoint(node.inputs) or from_shapes.isdisjoint(node.outputs)):
            sized.update(node.outputs)
            has_floats = not floats.isdisjoint(node.inputs)
            if "float" in _target(node) or (has_floats and node.op_type != "Cast"):
                floats.update(node.outputs)
            if has_floats and node.op_type in ("Div", "Mul"):
                is_kept = _scales_exactly(node, floats, weights)
            else:
                is_kept = node.op_type in (*RULES, "Identity") and "16" not in _target(node)
            if not is_kept or not lost.isdisjoint(node.inputs):
                lost.update(node.outputs)
    return lost - floats
