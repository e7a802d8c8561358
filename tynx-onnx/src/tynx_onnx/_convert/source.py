"""Traces an ONNX model's lowering into a network."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tynx
from tynx import CaptureError, Tensor
from tynx.extend import as_device
from tynx.extend.graph import Axis, DynamicAxisError, Traced, trace
from tynx.extend.graph import Value as TracedValue
from tynx_onnx._convert.network import Network, Stored
from tynx_onnx._ir.dtypes import FLOATS, TENSOR_DTYPES
from tynx_onnx._ir.errors import ConversionError
from tynx_onnx._ir.interface import ValueInfo, unknown_name
from tynx_onnx._ir.values import Known, Narrow, as_tensor, describe
from tynx_onnx._reading.read import Source
from tynx_onnx._runtime.imported import Imported, import_model
from tynx_onnx._runtime.interpreter import Block, Environment, Weights
from tynx_onnx._runtime.runner import Planner
from tynx_onnx._training.choice import choose
from tynx_onnx._training.flow import Flow

Shapes = Mapping[str, Sequence[int | str]]
_Shape = list[int | str]

_TRIAL_SIZES = (32, 224, 8, 512, 3)
"""Tracing needs one size for each dynamic axis that the model accepts. These are tried in turn."""
_MAX_TRIAL_ELEMENTS = 1 << 25


class _Forward(tynx.nn.Module):
    """The graph run node by node, with its weights as buffers so that a trace keeps them apart."""

    def __init__(self, imported: Imported) -> None:
        super().__init__()
        self.graph, self.backend = imported.graph, imported.device
        roles, names = choose(imported, Flow(self.graph), "auto", {}, {})
        self.described: dict[str, tuple[str, bool]] = {}
        self.constant_names: dict[Any, str] = {}
        values = {key: imported.values[key] for key in self.graph.captures}
        for index, (key, value) in enumerate(values.items()):
            if roles[key].kind != "constant":
                values[key] = value = as_tensor(value, self.backend)
            if isinstance(value, Known):
                self.constant_names.setdefault(_identity(value.array), names[key])
            elif isinstance(value, Tensor | Narrow):
                tensor = value.values if isinstance(value, Narrow) else value
                self.register_buffer(f"tensor{index}", tensor)
                self.described[f"tensor{index}"] = names[key], roles[key].kind == "parameter"
        self.weights = Weights(values, self.backend)
        # Simplifying here would fold batch norm into the convolutions. The trace does the rest.
        planner = Planner(self.graph, self.weights, simplify=False)
        self.block = Block(
            [planner.instruction(node) for node in self.graph.nodes], self.graph.outputs
        )

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        environment = Environment(self.weights, zip(self.graph.inputs, inputs, strict=True))
        self.block.run(environment)
        results = []
        for name in self.graph.outputs:
            value = environment[name]
            if value is None or isinstance(value, list) or value.dtype not in TENSOR_DTYPES:
                maker = next((f" of {n}" for n in self.graph.nodes if name in n.outputs), "")
                raise ConversionError(
                    f"cannot convert the output {name!r}{maker}: expected a tensor of bools, "
                    f"integers or floats of 16 bits or more, got {describe(value)}"
                )
            results.append(as_tensor(value, self.backend))
        return results


def _identity(array: NDArray[Any]) -> Any:
    return array.dtype, array.shape, array.tobytes()


def read_network(source: Source, shapes: Shapes) -> Network:
    imported = import_model(source, as_device(None), whole=True, outputs=None, batch=None)
    infos = imported.interface.inputs
    for name in shapes.keys() - set(imported.interface.input_names):
        raise ValueError(unknown_name("input", name, imported.interface.input_names))
    declared = [_shape_of(info, shapes.get(info.name), imported) for info in infos]
    forward = _Forward(imported)
    traced, conditions = _trace_at_some_size(forward, infos, declared)

    stored = {}
    for value, weight in traced.weights.items():
        name, trains = forward.described.get(weight.name, ("", False))
        stored[value] = Stored(name, weight.tensor.numpy(), trains)
    read: list[TracedValue] = [
        *(v for statement in traced.statements for v in statement.inputs),
        *traced.outputs,
    ]
    for value in read:
        if value.array is not None:
            name = forward.constant_names.get(_identity(value.array), "")
            stored[value] = Stored(name, value.array, False)
    for guard in conditions:
        condition = re.sub(r"\bs\d+\b", lambda m: traced.symbols[m[0]].name, guard)
        warnings.warn(
            f"the converted model refuses some sizes, since {traced.guards[guard]} takes another "
            f"path unless {condition.replace('+ -', '- ')}",
            stacklevel=3,
        )
    fixed = [
        Axis(position, axis, "")
        for position, (info, value) in enumerate(zip(infos, traced.inputs, strict=True))
        for axis, size in enumerate(value.shape)
        if type(size) is int and not (info._has_shape and isinstance(info.shape[axis], int))
    ]
    return Network(
        dict(zip(traced.inputs, imported.interface.input_names, strict=True)),
        traced.outputs,
        imported.interface.output_names,
        traced.statements,
        stored,
        traced.symbols,
        fixed,
        conditions,
        {str(node): node for node in imported.graph.walk()},
    )


def _shape_of(info: ValueInfo, given: Sequence[int | str] | None, imported: Imported) -> _Shape:
    """An input's sizes, with a name for each that is dynamic."""
    if not info.type.startswith("tensor(") or info.dtype not in TENSOR_DTYPES:
        reader = next((f" of {n}" for n in imported.graph.nodes if info.name in n.needs), "")
        raise ConversionError(
            f"cannot convert the input {info.name!r}{reader}: expected a tensor of bools, integers "
            f"or floats of 16 bits or more, got {info.type}"
        )
    if given is None:
        if not info._has_shape:
            raise ConversionError(
                f"cannot convert the input {info.name!r}: the file gives it no rank; state its "
                "shape with shapes= or --shape"
            )
        # Some exporters write "?" for every size that they don't know.
        return [
            f"{info.name}[{axis}]" if size in (None, "?") else size
            for axis, size in enumerate(info.shape)
        ]
    valid = not isinstance(given, str) and all(
        (type(size) is int and size >= 0) or (isinstance(size, str) and size) for size in given
    )
    if not valid or (info._has_shape and not info._fits(given)):  # type: ignore[arg-type]
        raise ValueError(
            f"input {info.name!r}: expected sizes and names that fit {info.shape}, got {given!r}"
        )
    return list(given)


def _trials(declared: Sequence[_Shape]) -> Iterator[dict[str, int]]:
    leading = {shape[0] for shape in declared if shape}
    names = [size for shape in declared for size in shape if isinstance(size, str)]
    seen = []
    for first, rest in [*((2, n) for n in _TRIAL_SIZES), *((n, n) for n in _TRIAL_SIZES)]:
        sizes = {name: first if name in leading else rest for name in names}
        if sizes not in seen:
            seen.append(sizes)
            yield sizes


def _trace_at_some_size(
    forward: _Forward, infos: Sequence[ValueInfo], declared: Sequence[_Shape]
) -> tuple[Traced, list[str]]:
    """The trace, and the conditions on sizes outside which the model takes another path."""
    problems: list[Exception] = []
    for fixes_batch in (False, True):
        # Many files call their batch dynamic, and then reshape it to 1.
        if fixes_batch and any(isinstance(error, DynamicAxisError) for error in problems):
            break
        batches = {shape[0] for shape in declared if shape and isinstance(shape[0], str)}
        shapes = [[1 if fixes_batch and n in batches else n for n in shape] for shape in declared]
        for sizes in _trials(shapes) if batches or not fixes_batch else ():
            try:
                return _trace(forward, infos, shapes, sizes)
            except ConversionError:
                raise
            except CaptureError as error:
                node = str(error).partition(", given ")[0]
                raise ConversionError(
                    f"cannot convert {node}: a shape, a branch or a setting here depends on the "
                    "values of a tensor, which flat code cannot express"
                ) from error
            except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
                problems.append(error)
    problem = next((e for e in problems if isinstance(e, DynamicAxisError)), problems[0])
    is_dynamic = any(isinstance(size, str) for shape in declared for size in shape)
    advice = "; sizes can be fixed with shapes= or --shape" if is_dynamic else ""
    raise ConversionError(f"cannot convert the model: {problem}{advice}") from problem


def _trace(
    forward: _Forward, infos: Sequence[ValueInfo], shapes: Sequence[_Shape], sizes: dict[str, int]
) -> tuple[Traced, list[str]]:
    random, examples = np.random.default_rng(0), []
    for info, declared in zip(infos, shapes, strict=True):
        shape = [sizes[size] if isinstance(size, str) else size for size in declared]
        if shape != declared and np.prod(shape, dtype=float) > _MAX_TRIAL_ELEMENTS:
            raise ValueError(f"input {info.name!r}: the trial shape {shape} is too large")
        # Ones are valid as token ids and as masks.
        array = random.random(shape, np.float32) if info.dtype in FLOATS else np.ones(shape, bool)
        examples.append(tynx.from_numpy(np.asarray(array)).to(forward.backend, info.dtype))
    dynamic = [{a: n for a, n in enumerate(shape) if isinstance(n, str)} for shape in shapes]
    conditions: list[str] = []
    return trace(forward, examples, dynamic=dynamic, conditions=conditions), conditions
