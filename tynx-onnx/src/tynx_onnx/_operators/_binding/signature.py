"""Reads a lowering's signature: its parameters say which inputs and attributes it takes."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from tynx import Tensor
from tynx_onnx._ir import values
from tynx_onnx._ir.graph import OnnxNode
from tynx_onnx._ir.interface import ValueInfo
from tynx_onnx._ir.values import Known, Narrow, Value

Converter: TypeAlias = Callable[[Value, str], Any]

REQUIRED: Any = inspect.Parameter.empty

_Table = TypeVar("_Table")
_TABLES: WeakKeyDictionary[OnnxNode, dict[Hashable, Any]] = WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class Context:
    """What a lowering gets in a first parameter annotated with this class."""

    node: OnnxNode
    device: str
    inputs: list[Value]
    """As they arrived, before any conversion."""

    @property
    def opset(self) -> int:
        return self.node.opset

    @property
    def output_count(self) -> int:
        return len(self.node.outputs)

    def wants(self, index: int) -> bool:
        """Whether the node names this output."""
        return index < len(self.node.outputs) and bool(self.node.outputs[index])

    def dtype(self, index: int) -> str:
        """The element type of an input."""
        value = self.inputs[index]
        if value is None or isinstance(value, list):
            raise TypeError(f"expected a tensor as input {index}, got {values.describe(value)}")
        return value.dtype

    def remembered(self, build: Callable[[], _Table], variant: Hashable = None) -> _Table:
        """What `build` makes of the node's attributes, which is made once for each variant."""
        tables = _TABLES.setdefault(self.node, {})
        if variant not in tables:
            tables[variant] = build()
        table: _Table = tables[variant]
        return table

    def tensor(self, value: Any) -> Tensor:
        """A value or a NumPy array as a tensor on the model's backend."""
        if isinstance(value, np.ndarray | np.generic):
            value = Known(np.asarray(value))
        return values.as_tensor(value, self.device)


class Subgraph(NamedTuple):
    """What an eager lowering gets for an attribute that is a graph."""

    run: Callable[[list[Value]], list[Value]]
    inputs: list[ValueInfo]


class Input(NamedTuple):
    name: str
    convert: Converter
    reads: bool
    """Whether the lowering needs the elements on the host, as a shape or an axis does."""
    default: Any
    is_tensor: bool


class Signature:
    """The inputs and attributes of a lowering."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.takes_context = False
        self.inputs: list[Input] = []
        self.variadic: Input | None = None
        self.attributes: dict[str, Any] = {}
        """Their defaults."""
        self.choices: dict[str, tuple[Any, ...]] = {}
        self.takes_any_attribute = False
        scope = getattr(inspect.unwrap(function), "__globals__", {})
        for name, parameter in inspect.signature(function).parameters.items():
            members = _members(parameter.annotation, scope)
            if parameter.kind is parameter.VAR_KEYWORD:
                self.takes_any_attribute = True
            elif parameter.kind is parameter.KEYWORD_ONLY:
                self.attributes[name] = parameter.default
                if members and all(typing.get_origin(m) is Literal for m in members):
                    self.choices[name] = tuple(c for m in members for c in typing.get_args(m))
            elif members == [Context]:
                self.takes_context = True
            else:
                convert, reads = _converter(members, name)
                is_tensor = convert in (values.as_tensor, _tensor_or_number)
                declared = Input(name, convert, reads, parameter.default, is_tensor)
                if parameter.kind is parameter.VAR_POSITIONAL:
                    self.variadic = declared
                else:
                    self.inputs.append(declared)

    def input(self, position: int) -> Input | None:
        return self.inputs[position] if position < len(self.inputs) else self.variadic


def _members(annotation: Any, scope: dict[str, Any]) -> list[Any]:
    """The alternatives of an annotation, leaving out None."""
    if isinstance(annotation, str):
        try:
            annotation = eval(annotation, scope)
        except NameError:  # Imported only for type checking, as a user's `Tensor` may be.
            return []
    if annotation is REQUIRED or annotation is Any:
        return []
    if typing.get_origin(annotation) in (UnionType, typing.Union):
        return [member for member in typing.get_args(annotation) if member is not NoneType]
    return [annotation]


def _converter(members: list[Any], name: str) -> tuple[Converter, bool]:
    if not members or members == [Tensor]:
        return values.as_tensor, False
    if members == [Known]:
        return lambda value, _: values.as_known(value), True
    if Known in members:
        return lambda value, _: value, False
    if Narrow in members:
        return values.as_stored, False
    if Tensor in members:
        return _tensor_or_number, False
    if members == [int]:
        return lambda value, _: _integer(values.as_number(value)), True
    if set(members) <= {bool, int, float}:
        return lambda value, _: values.as_number(value), True
    origin, items = typing.get_origin(members[0]) or members[0], typing.get_args(members[0])
    if origin is np.ndarray or getattr(origin, "__name__", "") == "NDArray":
        return lambda value, _: values.as_array(value), True
    if origin is list and items == (int,):
        return lambda value, _: [_integer(number) for number in values.as_numbers(value)], True
    if origin is list and items == (float,):
        return lambda value, _: values.as_numbers(value), True
    if origin is list and items == (Tensor,):
        return _tensors, False
    if origin is list:
        return lambda value, _: values.as_sequence(value), False
    raise TypeError(
        f"expected the input {name!r} to be annotated as a Tensor, an int, a float, a list of "
        f"one of those, or a NumPy array; got {members[0]}"
    )


def _integer(number: Any) -> Any:
    # A few operators of opset 1 took their sizes as floats.
    if type(number) is float and not number.is_integer():
        raise TypeError(f"expected an integer, got {number}")
    return int(number) if type(number) in (float, bool) else number


def _tensor_or_number(value: Value, device: str) -> Any:
    if type(value) is Known and not value.shape and not value.is_dynamic:
        return values.as_number(value)
    return values.as_tensor(value, device)


def _tensors(value: Value, device: str) -> list[Tensor]:
    return [values.as_tensor(item, device) for item in values.as_sequence(value)]
