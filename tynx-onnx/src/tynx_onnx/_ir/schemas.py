"""What the ONNX specification says about an operator."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from tynx_onnx._ir.package import AttributeProto, FunctionProto, NodeProto, TypeProto, defs

NEWEST_OPSET: int
_SURELY_KNOWN_OPSET = 24


def __getattr__(name: str) -> int:
    if name != "NEWEST_OPSET":
        raise AttributeError(name)
    return defs.onnx_opset_version()


def is_too_new(opset: int) -> bool:
    return opset > _SURELY_KNOWN_OPSET and opset > defs.onnx_opset_version()


@lru_cache(maxsize=4096)
def find(domain: str, op_type: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, opset, domain)
    except (defs.SchemaError, TypeError):
        return None


def defaults(domain: str, op_type: str, opset: int) -> dict[str, AttributeProto]:
    schema = find(domain, op_type, opset)
    attributes = schema.attributes if schema else {}
    return {key: a.default_value for key, a in attributes.items() if a.default_value.type}


def _closest(versions: Sequence[int], opset: int) -> int:
    # A body may be written in a later opset than the one that introduced its operator.
    return max((version for version in versions if version <= opset), default=min(versions))


def fixed_body(domain: str, op_type: str, opset: int) -> FunctionProto | None:
    """The function that defines the operator, if it is the same for all input types."""
    schema = find(domain, op_type, opset)
    if schema is None or not schema.has_function:  # type: ignore[attr-defined]
        return None
    version = _closest(schema.function_opset_versions, opset)  # type: ignore[attr-defined]
    return FunctionProto.FromString(schema.get_function_with_opset_version(version))  # type: ignore[attr-defined]


def has_typed_body(domain: str, op_type: str, opset: int) -> bool:
    schema = find(domain, op_type, opset)
    return schema is not None and bool(schema.has_context_dependent_function)  # type: ignore[attr-defined]


def typed_body(node: NodeProto, opset: int, types: Sequence[TypeProto]) -> FunctionProto | None:
    """The function that defines the operator for these attributes and input types."""
    schema = defs.get_schema(node.op_type, opset, node.domain)
    body = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
        _closest(schema.context_dependent_function_opset_versions, opset),  # type: ignore[attr-defined]
        node.SerializeToString(),
        [kind.SerializeToString() for kind in types],
    )
    function = FunctionProto.FromString(body)
    return function if function.node else None
