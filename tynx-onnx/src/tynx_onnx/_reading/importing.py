"""Turns a protobuf into a `OnnxGraph`.

Every value gets a name that is unique across all scopes, every stored tensor moves to one table,
and each call of a function, the model's own or a schema's, is replaced by its body.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tynx_onnx._ir import dtypes, schemas
from tynx_onnx._ir.errors import InvalidModelError, located
from tynx_onnx._ir.graph import OnnxGraph, OnnxNode, Stored, in_dependency_order
from tynx_onnx._ir.limits import MAX_NESTING, MAX_NODES
from tynx_onnx._ir.package import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    OperatorSetIdProto,
    SparseTensorProto,
    TensorProto,
    helper,
)
from tynx_onnx._reading.read import ModelFile, checked_shape

_LISTED_CONSTANTS: dict[int, int] = {
    AttributeProto.FLOAT: TensorProto.FLOAT,
    AttributeProto.FLOATS: TensorProto.FLOAT,
    AttributeProto.INT: TensorProto.INT64,
    AttributeProto.INTS: TensorProto.INT64,
    AttributeProto.STRING: TensorProto.STRING,
    AttributeProto.STRINGS: TensorProto.STRING,
}


@dataclass(frozen=True)
class _Scope:
    names: ChainMap[str, str]
    """From a name in the file to its unique one."""
    opsets: Mapping[str, int]
    depth: int = 0
    prefix: str = ""
    """Inside a function, the name of the node that called it."""
    arguments: Mapping[str, tuple[AttributeProto, _Scope]] = field(default_factory=dict)
    """Inside a function, the call's attributes, each with the scope that it was written in."""

    def deeper(self, **changes: Any) -> _Scope:
        if self.depth >= MAX_NESTING:
            raise InvalidModelError(
                f"subgraphs and function calls are nested more than {MAX_NESTING} deep, "
                "or a function calls itself"
            )
        return replace(self, depth=self.depth + 1, **changes)


class Importer:
    """Builds `graph`, and collects the model's tensors in `stored`.

    An operator that has no lowering is replaced by its definition, where ONNX gives a fixed one.
    """

    def __init__(self, file: ModelFile, has_lowering: Callable[[str, str, int], bool]) -> None:
        model, self._has_lowering = file.proto, has_lowering
        self.stored: dict[str, Stored] = {}
        self._file = file
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in model.functions}
        self._taken: dict[str, int] = {"": 0}
        self._shared: dict[int, Stored] = {}
        self._expanded_sizes: dict[int, int] = {}
        # Files from before IR version 3 import nothing, and mean opset 1.
        opsets = _opsets(model.opset_import) or {"": 1}
        try:
            if self._functions and self._expanded_size(model.graph.node, 0) > MAX_NODES:
                raise InvalidModelError(f"its functions expand to over {MAX_NODES} nodes")
            self.graph = self._graph(model.graph, _Scope(ChainMap(), opsets))
        except InvalidModelError as error:
            raise located(error, f"cannot load {file.label}") from None

    def _expanded_size(self, nodes: Iterable[NodeProto], depth: int) -> int:
        """Count before expanding, since a few nested calls can stand for billions of nodes."""
        total = 0
        for node in nodes if depth <= MAX_NESTING else ():
            total += 1 + sum(self._expanded_size(a.g.node, depth + 1) for a in node.attribute)
            function = self._functions.get((_domain(node.domain), node.op_type, node.overload))
            if function is not None:
                if id(function) not in self._expanded_sizes:
                    size = self._expanded_size(function.node, depth + 1)
                    self._expanded_sizes[id(function)] = size
                total += self._expanded_sizes[id(function)]
        return total

    def _unique(self, name: str) -> str:
        unique = name
        while unique in self._taken:
            self._taken[name] += 1
            unique = f"{name}#{self._taken[name]}"
        self._taken[unique] = 1
        return unique

    def _define(self, name: str, scope: _Scope) -> str:
        if name in scope.names.maps[0]:
            raise InvalidModelError(f"the value {name!r} is defined twice")
        scope.names[name] = unique = self._unique(scope.prefix + _text(name))
        return unique

    def _graph(self, proto: GraphProto, scope: _Scope) -> OnnxGraph:
        # Of initializers with one name, the last counts, as in ONNX Runtime.
        initializers: dict[str, TensorProto | SparseTensorProto] = {
            **{tensor.name: tensor for tensor in proto.initializer},
            **{tensor.values.name: tensor for tensor in proto.sparse_initializer},
        }
        inputs = [self._define(v.name, scope) for v in proto.input if v.name not in initializers]
        for name, tensor in initializers.items():
            scope.names[name] = self._store(self._define(name, scope), tensor, None)
        nodes = self._nodes(proto.node, scope)
        outputs = [self._resolve(value.name, scope, "a graph output") for value in proto.output]
        if "" in outputs:
            raise InvalidModelError("a graph output has no name")
        return OnnxGraph(in_dependency_order(nodes, self._taken), inputs, outputs)

    def _nodes(self, protos: Sequence[NodeProto], scope: _Scope) -> list[OnnxNode]:
        # Names come first, because a file's nodes may be in any order.
        computing = []
        for proto in protos:
            outputs = tuple(self._define(name, scope) if name else "" for name in proto.output)
            if proto.op_type == "Constant" and not _domain(proto.domain):
                name = self._constant(proto, outputs, scope)
                scope.names[proto.output[0]] = name
            else:
                computing.append((proto, outputs))
        return [node for proto, outputs in computing for node in self._node(proto, outputs, scope)]

    def _resolve(self, name: str, scope: _Scope, reader: str) -> str:
        if not name:
            return ""
        try:
            return scope.names[name]
        except KeyError:
            raise InvalidModelError(f"{reader} reads {name!r}, which nothing defines") from None

    def _node(self, proto: NodeProto, outputs: tuple[str, ...], scope: _Scope) -> list[OnnxNode]:
        op_type, domain = _text(proto.op_type), _domain(proto.domain)
        name = scope.prefix + _text(proto.name) if proto.name else ""
        node = OnnxNode(op_type, domain, scope.opsets.get(domain, 1), name, (), outputs, {}, proto)
        reader = str(node)
        node.inputs = tuple(self._resolve(name, scope, reader) for name in proto.input)
        arguments = _arguments(proto, scope)

        function = self._functions.get((domain, op_type, proto.overload))
        if function is not None:
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            return self._inline(node, function, defaults, arguments, scope)
        if not domain and domain not in scope.opsets:
            raise InvalidModelError(f"{node} is in the default domain, which is not imported")
        # Control flow is no function, and asking would import the whole onnx package.
        has_subgraph = any(each.type == each.GRAPH for each, _ in arguments.values())
        if not has_subgraph and not self._has_lowering(domain, op_type, node.opset):
            body = schemas.fixed_body(domain, op_type, node.opset)
            if body is not None and arguments.keys() <= set(body.attribute):
                defaults = schemas.defaults(domain, op_type, node.opset)
                return self._inline(node, body, defaults, arguments, scope)
        for key, (attribute, origin) in arguments.items():
            node.attributes[key] = self._attribute(attribute, origin, node)
        return [node]

    def _inline(
        self,
        call: OnnxNode,
        function: FunctionProto,
        defaults: Mapping[str, AttributeProto],
        arguments: Mapping[str, tuple[AttributeProto, _Scope]],
        scope: _Scope,
    ) -> list[OnnxNode]:
        if len(call.inputs) > len(function.input) or len(call.outputs) > len(function.output):
            raise InvalidModelError(
                f"{call} has {len(call.inputs)} inputs and {len(call.outputs)} outputs, but its "
                f"function takes {len(function.input)} and gives {len(function.output)}"
            )
        names = dict.fromkeys(function.input, "")
        names.update(zip(function.input, call.inputs, strict=False))
        inner = scope.deeper(
            names=ChainMap(names),
            opsets={**scope.opsets, **_opsets(function.opset_import)},
            prefix=f"{call.label}/",
            arguments={**{key: (value, scope) for key, value in defaults.items()}, **arguments},
        )
        nodes = self._nodes(function.node, inner)
        for formal, actual in zip(function.output, call.outputs, strict=False):
            if actual:
                result = self._resolve(formal, inner, f"the function of {call}")
                nodes.append(OnnxNode("Identity", "", 1, call.name, (result,), (actual,), {}))
        return nodes

    def _attribute(self, attribute: AttributeProto, scope: _Scope, node: OnnxNode) -> Any:
        kind = _kind(attribute)
        label = f"{node.label}.{attribute.name}"
        match kind:
            case AttributeProto.GRAPH:
                return self._graph(attribute.g, scope.deeper(names=scope.names.new_child()))
            case AttributeProto.TENSOR:
                return self._file.read(attribute.t, label)
            case AttributeProto.SPARSE_TENSOR:
                return self._file.read(attribute.sparse_tensor, label)
            case AttributeProto.TENSORS:
                return [self._file.read(tensor, label) for tensor in attribute.tensors]
            case AttributeProto.STRING:
                return attribute.s.decode(errors="surrogateescape")
            case AttributeProto.STRINGS:
                return [text.decode(errors="surrogateescape") for text in attribute.strings]
            case AttributeProto.FLOAT:
                return attribute.f
            case AttributeProto.FLOATS:
                return list(attribute.floats)
            case AttributeProto.INT:
                return attribute.i
            case AttributeProto.INTS:
                return list(attribute.ints)
            case AttributeProto.TYPE_PROTO:
                return attribute.tp
        raise InvalidModelError(f"{node} has the attribute {attribute.name!r} of no usable type")

    def _constant(self, proto: NodeProto, outputs: tuple[str, ...], scope: _Scope) -> str:
        attributes = [attribute for attribute, _ in _arguments(proto, scope).values()]
        if len(attributes) != 1 or len(outputs) != 1 or not outputs[0]:
            raise InvalidModelError(
                f"the Constant node {proto.name!r} needs one value and one output, "
                f"but has {len(attributes)} and {sum(map(bool, outputs))}"
            )
        (attribute,) = attributes
        kind = _kind(attribute)
        tensor: TensorProto | SparseTensorProto
        if kind == AttributeProto.TENSOR:
            tensor = attribute.t
        elif kind == AttributeProto.SPARSE_TENSOR:
            tensor = attribute.sparse_tensor
        elif kind in _LISTED_CONSTANTS and kind == attribute.type:
            value = helper.get_attribute_value(attribute)
            dims, values = ([len(value)], value) if isinstance(value, list) else ([], [value])
            tensor = helper.make_tensor("", _LISTED_CONSTANTS[kind], dims, values)
        else:
            raise InvalidModelError(f"the Constant node {outputs[0]!r} holds no tensor")
        return self._store(outputs[0], tensor, attribute)

    def _store(
        self, name: str, tensor: TensorProto | SparseTensorProto, attribute: AttributeProto | None
    ) -> str:
        # A function's own tensors are one set of weights, however often it is called.
        site = id(tensor if attribute is None else attribute)
        if site not in self._shared:
            elements = tensor.values if isinstance(tensor, SparseTensorProto) else tensor
            try:
                shape, dtype = checked_shape(tensor.dims), dtypes.dtype_name(elements.data_type)
            except InvalidModelError as error:
                raise located(error, f"tensor {name!r}") from None
            self._shared[site] = self.stored[name] = Stored(name, shape, dtype, tensor, attribute)
        return self._shared[site].name


def _arguments(proto: NodeProto, scope: _Scope) -> dict[str, tuple[AttributeProto, _Scope]]:
    """The node's attributes, with references to those of the enclosing function filled in."""
    arguments = {}
    for attribute in proto.attribute:
        if not attribute.ref_attr_name:
            arguments[_text(attribute.name)] = (attribute, scope)
        elif attribute.ref_attr_name in scope.arguments:
            arguments[_text(attribute.name)] = scope.arguments[attribute.ref_attr_name]
    return arguments


def _kind(attribute: AttributeProto) -> int:
    """The attribute's type. The oldest files leave it to be seen from the field that is set."""
    if attribute.type:
        return attribute.type
    kinds = {"f": "FLOAT", "i": "INT", "s": "STRING", "t": "TENSOR", "g": "GRAPH"}
    for descriptor, _ in attribute.ListFields():
        if descriptor.name in (*kinds, "floats", "ints", "strings"):
            return int(getattr(AttributeProto, kinds.get(descriptor.name, descriptor.name.upper())))
    return AttributeProto.UNDEFINED


def _text(name: str | bytes) -> str:
    # protobuf hands over bytes where a string field is not UTF-8.
    if isinstance(name, bytes):
        raise InvalidModelError(f"the name {name!r} is not valid UTF-8")
    return name


def _domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else _text(domain)


def _opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}
