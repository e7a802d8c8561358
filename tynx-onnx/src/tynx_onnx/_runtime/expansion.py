"""Operators without a lowering, that ONNX defines by a function which depends on input types."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tynx_onnx._ir import schemas
from tynx_onnx._ir.dtypes import dtype_code
from tynx_onnx._ir.graph import OnnxGraph, OnnxNode
from tynx_onnx._ir.package import NodeProto, TypeProto, ValueInfoProto, helper
from tynx_onnx._ir.values import Value
from tynx_onnx._operators._binding import registry
from tynx_onnx._reading.importing import Importer
from tynx_onnx._reading.read import ModelFile
from tynx_onnx._reading.weights import read_weights
from tynx_onnx._runtime.interpreter import Environment, Instruction, Weights
from tynx_onnx._runtime.support import require_supported

if TYPE_CHECKING:
    from tynx_onnx._runtime.runner import Runner

_MAX_PROGRAMS = 64


class ExpansionInstruction(Instruction):
    """Expands the function when it first sees each combination of input types."""

    eager = True

    def __init__(self, node: OnnxNode, plan: Callable[[OnnxGraph, Weights], Runner]) -> None:
        super().__init__(node)
        self._plan = plan
        self._runners: dict[tuple[bytes, ...], Runner | None] = {}

    def compute(self, inputs: list[Value], environment: Environment) -> Sequence[Value]:
        # Most bodies need only ranks, and then one runner serves every size.
        for with_sizes in (False, True):
            types = [_type_of(value, with_sizes) for value in inputs]
            key = tuple(kind.SerializeToString() for kind in types)
            runners = self._runners
            if key not in runners:
                if len(runners) >= _MAX_PROGRAMS:
                    runners = self._runners = {}
                runners[key] = self._expand(types, environment.device)
            if (runner := runners[key]) is not None:
                results = iter(runner([value for value in inputs if value is not None]))
                return [next(results) if name else None for name in self.node.outputs]
        raise NotImplementedError("ONNX defines no function for these attributes and input types")

    def _expand(self, types: Sequence[TypeProto], device: str) -> Runner | None:
        node = self.node
        inputs = [f"input{i}" if kind.ByteSize() else "" for i, kind in enumerate(types)]
        outputs = [f"output{i}" if name else "" for i, name in enumerate(node.outputs)]
        call = helper.make_node(node.op_type, inputs, outputs, node.op_type, domain=node.domain)
        self._copy_attributes(call)
        function = schemas.typed_body(call, node.opset, types)
        if function is None:
            return None
        function.domain = call.domain = "tynx.expansion"
        function.name = call.op_type
        graph = helper.make_graph(
            [call],
            node.op_type,
            [ValueInfoProto(name=name) for name in inputs if name],
            [ValueInfoProto(name=name) for name in outputs if name],
        )
        # The body of another domain's operator is written in the default one, without saying so.
        versions = {"": schemas.NEWEST_OPSET, node.domain: node.opset}
        opsets = [helper.make_opsetid(*entry) for entry in versions.items()]
        with ModelFile(
            helper.make_model(graph, opset_imports=opsets, functions=[function])
        ) as file:
            built = Importer(file, registry.has_lowering)
            body = built.graph.pruned()
            require_supported(body, f"ONNX's definition of {node.op_type}")
            values = read_weights(file, [built.stored[name] for name in body.captures], device)
        return self._plan(body, Weights(values, device))

    def _copy_attributes(self, call: NodeProto) -> None:
        node = self.node
        written = {a.name: a for a in node.proto.attribute} if node.proto is not None else {}
        for key, value in node.attributes.items():
            if key in written and not written[key].ref_attr_name:
                call.attribute.append(written[key])
            else:
                call.attribute.append(helper.make_attribute(key, value))
        defaults = schemas.defaults(node.domain, node.op_type, node.opset)
        call.attribute.extend(
            value for key, value in defaults.items() if key not in node.attributes
        )


def _type_of(value: Value, with_sizes: bool) -> TypeProto:
    if value is None:
        return TypeProto()
    if isinstance(value, list):
        first = _type_of(value[0], False) if value else helper.make_tensor_type_proto(1, None)
        return helper.make_sequence_type_proto(first)
    shape = [int(size) if with_sizes else None for size in value.shape]
    return helper.make_tensor_type_proto(dtype_code(value.dtype), shape)
