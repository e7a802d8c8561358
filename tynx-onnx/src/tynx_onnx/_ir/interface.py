"""A model's declared inputs and outputs, and the checks on what a caller passes for them."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tynx
from tynx import Tensor
from tynx.extend import DTypeError, ShapeError, copy_of
from tynx_onnx._ir import dtypes
from tynx_onnx._ir.errors import InvalidModelError
from tynx_onnx._ir.package import ModelProto, TensorProto, TypeProto
from tynx_onnx._ir.values import Known, Narrow, Value, as_array, as_stored, upload


class ValueInfo:
    """An input or an output, with the `name`, `type` and `shape` that ONNX Runtime gives it.

    A size is an int, the name of a dynamic axis, or None. `dtype` is the NumPy name of the element
    type, or None if the file doesn't say.
    """

    def __init__(self, name: str, kind: TypeProto) -> None:
        self.name = name
        self.type = _spelling(kind)
        self._optional = kind.HasField("optional_type")
        kind = kind.optional_type.elem_type if self._optional else kind
        self._has_shape: bool = kind.tensor_type.HasField("shape")
        self._item: ValueInfo | None = None
        if kind.HasField("sequence_type"):
            self._item = ValueInfo(name, kind.sequence_type.elem_type)
            # Declared item shapes are often those of one example, and ONNX Runtime ignores them.
            self._item._has_shape = False
        tensor = kind.tensor_type
        self.dtype = dtypes.dtype_name(tensor.elem_type) if tensor.elem_type else None
        is_plain = self.dtype in dtypes.TENSOR_DTYPES and self.dtype != "bfloat16"
        self._plain_dtype = np.dtype(self.dtype) if is_plain else None
        self.shape: list[int | str | None] = [
            size.dim_value
            if size.HasField("dim_value") and size.dim_value >= 0
            else size.dim_param or None
            for size in tensor.shape.dim
        ]

    def __repr__(self) -> str:
        return f"ValueInfo(name={self.name!r}, type={self.type!r}, shape={self.shape})"

    def _check(self, dtype: str, shape: Sequence[int]) -> None:
        if self.dtype is not None and dtype != self.dtype:
            raise DTypeError(f"input {self.name!r}: expected dtype {self.dtype}, got {dtype}")
        if self._has_shape and not self._fits(shape):
            problem = f"expected shape {self.shape}, got {list(shape)}"
            if len(shape) != len(self.shape):
                problem = (
                    f"expected rank {len(self.shape)} (shape {self.shape}), "
                    f"got rank {len(shape)} (shape {list(shape)})"
                )
            raise ShapeError(f"input {self.name!r}: {problem}{self._hint(list(shape))}")

    def _fits(self, shape: Sequence[int]) -> bool:
        if len(shape) != len(self.shape):
            return False
        for axis, declared in enumerate(self.shape):
            if type(declared) is int and declared != shape[axis]:
                return False
        return True

    def _hint(self, shape: list[int]) -> str:
        if len(shape) == 4 and self._fits([shape[i] for i in (0, 3, 1, 2)]):
            return "; it looks like NHWC, where the model takes NCHW: use transpose(0, 3, 1, 2)"
        if len(shape) == 4 and self._fits([shape[i] for i in (0, 2, 3, 1)]):
            return "; it looks like NCHW, where the model takes NHWC: use transpose(0, 2, 3, 1)"
        if self._fits([1, *shape]):
            return "; add a batch axis, as in x[None]"
        if len(shape) == 3 and self._fits([1, shape[2], *shape[:2]]):
            return "; it looks like one HWC image, where the model takes NCHW, not NHWC"
        if shape and self._fits([1, *shape[1:]]):
            return '; the file fixes the batch at 1, which tynx.load(..., batch="dynamic") lifts'
        return ""

    def _is_plain(self, given: Any) -> bool:
        """Whether it is an array of the declared shape and dtype, and tensors have that dtype."""
        is_typed = type(given) is np.ndarray and given.dtype is self._plain_dtype
        return is_typed and (not self._has_shape or self._fits(given.shape))

    def _accept_on_host(self, given: Any, device: str) -> Value:
        """`_accept`, but an array goes to the backend only once something computes with it."""
        return Known(given, self.dtype) if self._is_plain(given) else self._accept(given, device)

    def _accept(self, given: Any, device: str) -> Value:
        """Check what a caller passed, and bring it to the backend."""
        if self._is_plain(given):
            return tynx.from_numpy(given, device=device)
        if given is None and self._optional:
            return None
        if self.type.startswith("map("):
            return self._maps(given)
        if self._item is not None:
            if not isinstance(given, list | tuple):
                raise TypeError(
                    f"input {self.name!r}: expected a list of tensors, got {type(given).__name__}"
                )
            return [self._item._accept_on_host(item, device) for item in given]
        if isinstance(given, Tensor):
            if given.device != device:
                raise RuntimeError(
                    f"input {self.name!r}: expected a tensor on the model's backend {device}, got "
                    f"one on {given.device}; move it with .to()"
                )
            tensor: Tensor = given
            self._check(tensor.dtype, tensor.shape)
            return tensor
        array = self._as_array(given)
        dtype = dtypes.array_dtype_name(array.dtype)
        self._check(dtype, array.shape)
        return self._strings(array) if dtype == "string" else upload(array, device)

    def _as_array(self, given: Any) -> NDArray[Any]:
        if hasattr(given, "__array__"):
            return np.asarray(given)
        if not isinstance(given, list | tuple | int | float | str):
            raise TypeError(
                f"input {self.name!r}: expected an array or a tensor, got {type(given).__name__}"
            )
        # Python's numbers have no width, so they take the declared one, if that loses nothing.
        array = np.asarray(given)
        if self.dtype is None or self.dtype == "string" or array.dtype.kind not in "biuf":
            return array
        converted = array.astype(dtypes.numpy_dtype(self.dtype))
        return converted if self.dtype in dtypes.FLOATS or (converted == array).all() else array

    def _maps(self, given: Any) -> Known:
        """One dict, or a list of them for a batch. Python's numbers take the declared type."""
        maps = given if isinstance(given, list | np.ndarray) else [given]
        for item in maps:
            if not isinstance(item, dict):
                raise TypeError(f"input {self.name!r}: expected a dict, got {type(item).__name__}")
        values = self.type.rpartition("(")[2].rstrip(")").upper()
        declared = dtypes.numpy_dtype(dtypes.dtype_name(TensorProto.DataType.Value(values)))
        return Known(np.array(given, np.dtype(object, metadata={"values": declared})), "map")

    def _strings(self, array: NDArray[Any]) -> Known:
        if array.dtype.kind == "U":
            return Known(array.astype(object), "string")
        items = array.ravel().tolist()
        if array.dtype == object:
            with suppress(TypeError):
                "".join(items)  # The quickest check that all are strings.
                return Known(array, "string")
        texts = [item.decode() if isinstance(item, bytes) else item for item in items]
        for item in texts:
            if not isinstance(item, str):
                raise DTypeError(
                    f"input {self.name!r}: expected strings, got {type(item).__name__}"
                )
        return Known(np.array(texts, object).reshape(array.shape), "string")


def _spelling(kind: TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({_element(kind.tensor_type.elem_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({_element(kind.sparse_tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({_spelling(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_spelling(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element(kind.map_type.key_type)},{_spelling(kind.map_type.value_type)})"
    return "undefined"


def _element(code: int) -> str:
    return dtypes.onnx_spelling(dtypes.dtype_name(code)) if code else "undefined"


class Interface:
    """The inputs that must be given, those that have a default, and the outputs."""

    def __init__(self, model: ModelProto, required: Collection[str]) -> None:
        try:
            declared = [ValueInfo(value.name, value.type) for value in model.graph.input]
            self.outputs = [ValueInfo(value.name, value.type) for value in model.graph.output]
        except InvalidModelError as error:
            raise InvalidModelError(f"the type of an input or output is wrong: {error}") from None
        self.inputs = [info for info in declared if info.name in required]
        self.overridable = {info.name: info for info in declared if info.name not in required}
        self.input_names = [info.name for info in self.inputs]
        self.output_names = [info.name for info in self.outputs]
        self.dynamic_axes = {
            info.name: {
                axis: size or f"{info.name}[{axis}]"
                for axis, size in enumerate(info.shape)
                if not isinstance(size, int)
            }
            for info in self.inputs
        }

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments of a call as a feed. One mapping may stand for keywords."""
        if len(args) == 1 and isinstance(args[0], Mapping):
            return {**args[0], **kwargs}
        if len(args) > len(self.inputs):
            raise TypeError(
                f"expected {len(self.inputs)} inputs {self.input_names}, got {len(args)}"
            )
        feed = dict(zip(self.input_names, args, strict=False))
        for name in feed.keys() & kwargs.keys():
            raise TypeError(f"input {name!r} was given both by position and by name")
        return {**feed, **kwargs}

    def accept(
        self, feed: Mapping[str, Any], device: str, extra: Sequence[str] = ()
    ) -> list[Value]:
        """Check a feed. Return the values of the required inputs, then of the `extra` ones."""
        infos = [*self.inputs, *(self.overridable[name] for name in extra)]
        names = [info.name for info in infos]
        for name in feed:
            if name not in names:
                raise ValueError(unknown_name("input", name, names))
        missing = [info.name for info in infos if info.name not in feed and not info._optional]
        if missing:
            raise ValueError(f"missing the inputs {missing}: expected {names}, got {list(feed)}")
        return [info._accept(feed.get(info.name), device) for info in infos]

    def as_tensors(self, results: Sequence[Value], device: str) -> Any:
        """What a call returns: its one output, or all of them by name."""
        converted = [_for_caller(result, device) for result in results]
        if len(converted) == 1:
            return converted[0]
        return dict(zip(self.output_names, converted, strict=True))


def unknown_name(what: str, name: object, names: Sequence[str]) -> str:
    close = difflib.get_close_matches(str(name), names, 3)
    message = f"the model has no {what} named {name!r}"
    if len(names) <= 20:
        return f"{message}; expected one of {list(names)}"
    return f"{message}; did you mean {' or '.join(map(repr, close))}?" if close else message


def _for_caller(value: Value, device: str) -> Any:
    if value is None:
        return None
    if isinstance(value, list):
        return [_for_caller(item, device) for item in value]
    if value.dtype == "map":
        return as_array(value).tolist()
    if value.dtype == "string":
        return as_array(value).copy()
    stored = as_stored(value, device)
    if isinstance(stored, Narrow):
        is_ordinary = stored.dtype in dtypes.TENSOR_DTYPES
        stored = stored.values.to(dtype=stored.dtype) if is_ordinary else stored.values
    # It may be a weight or an input, which a write by the caller must not reach.
    return copy_of(stored)


def as_owned_arrays(value: Value) -> Any:
    """A result for `run`, which the caller may keep and write to."""
    if value is None:
        return None
    if isinstance(value, list):
        return [as_owned_arrays(item) for item in value]
    array = as_array(value)
    if value.dtype == "map":
        return array.tolist()
    if isinstance(value, Known):
        is_new, value.is_new = value.is_new, False
        return array if is_new else array.copy()
    return array if array.flags.writeable else array.copy()
