"""Sizes that a graph scales as floats and then rounds, as in `ceil(height / 7)`.

The fraction in between is no size. So the rounding takes the fraction's own operands, and its
result stays an expression of the input sizes.
"""

from __future__ import annotations

from collections.abc import Sequence

from tynx_onnx._ir.dtypes import dtype_name
from tynx_onnx._ir.graph import OnnxNode
from tynx_onnx._ir.values import Value
from tynx_onnx._operators.shape_arithmetic import rounded_fraction
from tynx_onnx._runtime.interpreter import Environment, Instruction, OperatorInstruction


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
