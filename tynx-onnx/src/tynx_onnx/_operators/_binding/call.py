"""Binds a node to its lowering: checks it once, at load, then converts values at each call."""

from __future__ import annotations

import keyword
from typing import Any

import numpy as np

from tynx import Tensor
from tynx_onnx._ir.dtypes import TENSOR_DTYPES
from tynx_onnx._ir.graph import OnnxNode
from tynx_onnx._ir.values import Known, Narrow, Value, as_array, as_stored
from tynx_onnx._operators._binding.registry import Lowering
from tynx_onnx._operators._binding.signature import REQUIRED, Context

# An in-place hint of opset 1, which many of its operators have.
_ALWAYS_IGNORED = "consumed_inputs"


class Call:
    """A lowering with one node's attributes. `problems` says why it cannot run, if it can't."""

    __slots__ = ("_attributes", "_defaults", "_inputs", "lowering", "node", "problems", "reads")

    def __init__(self, lowering: Lowering, node: OnnxNode) -> None:
        signature = lowering.signature
        self.lowering, self.node = lowering, node
        self.problems: list[str] = []
        self._attributes: dict[str, Any] = {}
        self._defaults = [declared.default for declared in signature.inputs]
        for key, value in node.attributes.items():
            self._bind_attribute(key, value)
        for key, default in signature.attributes.items():
            if default is REQUIRED and key not in self._attributes:
                self.problems.append(f"lacks the attribute {key!r}")

        self._inputs = list(signature.inputs)
        given = max((index + 1 for index, name in enumerate(node.inputs) if name), default=0)
        if given > len(self._inputs):
            if signature.variadic is None:
                self.problems.append(f"has {given} inputs, expected {len(self._inputs)} at most")
            else:
                self._defaults += [None] * (given - len(self._inputs))
                self._inputs += [signature.variadic] * (given - len(self._inputs))
        for index, default in enumerate(self._defaults):
            if default is REQUIRED and not (index < given and node.inputs[index]):
                self.problems.append(f"lacks the input {self._inputs[index].name!r}")
        self.reads = [
            name
            for name, declared in zip(node.inputs, self._inputs, strict=False)
            if name and declared.reads
        ]

    def _bind_attribute(self, key: str, value: Any) -> None:
        signature = self.lowering.signature
        name = f"{key}_" if keyword.iskeyword(key) else key
        if name in signature.attributes or signature.takes_any_attribute:
            self._attributes[name] = value
            if name in signature.choices and value not in signature.choices[name]:
                self.problems.append(
                    f"has {key}={value!r}, expected one of {list(signature.choices[name])}"
                )
            return
        # Older opsets had as attributes much that is now an input.
        for index, declared in enumerate(signature.inputs):
            if declared.name == name:
                self._defaults[index] = value
                return
        if key != _ALWAYS_IGNORED and key not in self.lowering.ignores:
            self.problems.append(f"has the unknown attribute {key!r}")

    def __call__(self, values: list[Value], device: str) -> tuple[Value, ...]:
        if self.lowering.moves:
            for value in values:
                if type(value) is Narrow or (
                    type(value) is Known and value.dtype not in TENSOR_DTYPES
                ):
                    move = self._move_strings if value.dtype == "string" else self._move_narrow
                    return move(values, value.dtype, device)
        return self._run(values, device)

    def _run(self, values: list[Value], device: str) -> tuple[Value, ...]:
        arguments = self._defaults.copy()
        for index, (value, declared) in enumerate(zip(values, self._inputs, strict=False)):
            if value is not None:
                arguments[index] = declared.convert(value, device)
            elif arguments[index] is REQUIRED:
                arguments[index] = declared.convert(None, device)
        if self.lowering.signature.takes_context:
            arguments.insert(0, Context(self.node, device, values))
        results = self.lowering.function(*arguments, **self._attributes)
        if type(results) is Tensor:
            return (results,)
        return tuple(map(_as_value, results if isinstance(results, tuple) else (results,)))

    def _is_moved(self, index: int, value: Value, dtype: str) -> bool:
        declared = self.lowering.signature.input(index)
        return declared is not None and declared.is_tensor and getattr(value, "dtype", "") == dtype

    def _move_narrow(self, values: list[Value], dtype: str, device: str) -> tuple[Value, ...]:
        """Run on the wide tensors, and mark the results as narrow again."""
        moved = {
            index: as_stored(value, device)
            for index, value in enumerate(values)
            if self._is_moved(index, value, dtype)
        }
        wide = next((v.values.dtype for v in moved.values() if isinstance(v, Narrow)), None)
        if wide is None:
            return self._run(values, device)
        widened = list(values)
        for index, value in moved.items():
            widened[index] = (value.values if isinstance(value, Narrow) else value).to(wide)
        return tuple(
            Narrow(result, dtype) if isinstance(result, Tensor) and result.dtype == wide else result
            for result in self._run(widened, device)
        )

    def _move_strings(self, values: list[Value], dtype: str, device: str) -> tuple[Value, ...]:
        """Run on the strings' numbers in a table, and look the results up again."""
        table: dict[str, int] = {}
        numbered, texts = list(values), np.array([""], object)
        for index, value in enumerate(values):
            if self._is_moved(index, value, dtype):
                strings = as_array(value)
                numbers = np.arange(len(texts), len(texts) + strings.size, dtype=np.int64)
                if self.node.op_type == "Equal":
                    firsts = map(table.setdefault, strings.ravel().tolist(), numbers.tolist())
                    numbers = np.fromiter(firsts, np.int64, strings.size)
                numbered[index] = Known(numbers.reshape(strings.shape), "int64")
                texts = np.concatenate([texts, strings.ravel()])
        return tuple(
            Known(texts[result.numpy().reshape(-1)].reshape(result.shape), dtype)
            if isinstance(result, Tensor) and result.dtype == "int64"
            else result
            for result in self._run(numbered, device)
        )


def _as_value(result: Any) -> Any:
    if isinstance(result, np.ndarray | np.generic):
        array = np.asarray(result)
        return Known(array.astype(object) if array.dtype.kind in "UT" else array)
    if result is None or result is NotImplemented or isinstance(result, Tensor | Known | Narrow):
        return result
    if isinstance(result, list):
        return [_as_value(item) for item in result]
    raise TypeError(f"expected the operator to return tensors, got {type(result).__name__}")
