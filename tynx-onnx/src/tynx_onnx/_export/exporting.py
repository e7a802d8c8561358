"""`export`: from a module to a checked file."""

from __future__ import annotations

import contextlib
import inspect
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Literal, TypeAlias

import numpy as np
import onnx
from onnx import ModelProto, ValueInfoProto, helper

import tynx
from tynx import CaptureError, Tensor
from tynx.extend.graph import (
    DynamicAxisError,
    Sizes,
    Traced,
    Value,
    difference,
    trace,
    trees,
    uncompiled,
)
from tynx.extend.sizes import is_dynamic, source
from tynx.nn import Module
from tynx_onnx._export.printing import print_statements
from tynx_onnx._export.writer import Writer
from tynx_onnx._ir.dtypes import dtype_code
from tynx_onnx._ir.errors import ExportError
from tynx_onnx._ir.protos import copy_of, set_payload
from tynx_onnx._reading.write import MAX_EMBEDDED_BYTES, write_model
from tynx_onnx._runtime.session import Session
from tynx_onnx._training.model import Model

_OPSETS = range(13, 24)
_DEFAULT_OPSET = 20
_READ_BY_A_NODE = r"cannot capture .*, for node .*"
_ADVICE_ON_READS = "it depends on the data, which only the loaded model's own save() can keep"

DynamicAxes: TypeAlias = Mapping[str, Mapping[int, str] | Sequence[int]]


def export(
    module: Callable[..., Any],
    args: Any,
    path: str | os.PathLike[str] | IO[bytes],
    *,
    kwargs: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    opset_version: int | None = None,
    external_data: bool | None = None,
    check: bool = True,
    export_params: Literal[True] = True,
    do_constant_folding: bool = True,
    verbose: bool | None = None,
) -> None:
    """Write `module(*args, **kwargs)`, in eval mode, as an ONNX model.

    - The tensors among the arguments become the inputs, and anything else is fixed in the graph.
    - `dynamic_axes` maps an input's or output's name to `{axis: name}`, or to a list of axes.
    - `opset_version` is 13 to 23, and 20 by default.
    - `external_data` puts the weights in a file of their own, as happens anyway above 2 GB.
    - `check` runs the result beside the module, at the given sizes and at others.
    - The last three are `torch.onnx.export`'s, and have no effect here.

    What ONNX cannot express, or an axis that is not really dynamic, is an `ExportError`, and then
    `path` is left as it was.
    """
    opset = _DEFAULT_OPSET if opset_version is None else opset_version
    if opset not in _OPSETS:
        raise ValueError(f"expected an opset_version of {_OPSETS[0]} to {_OPSETS[-1]}, got {opset}")
    if external_data and not isinstance(path, str | os.PathLike):
        raise ValueError("external data needs a path to be written beside, got a stream")
    if not export_params:
        raise ValueError("expected export_params=True: the weights are always written")
    module = uncompiled(module)
    args = _as_tensors(args if isinstance(args, tuple) else (args,), module)
    kwargs = _as_tensors(dict(kwargs or {}), module)
    examples: list[Tensor] = []
    call = trees.flatten((args, kwargs), examples)
    inputs = _names("input", input_names, _default_input_names(module, *call[2]))
    declared = _declared_axes(dynamic_axes or {})
    dynamic = [_axes(declared, n, len(x.shape)) for n, x in zip(inputs, examples, strict=True)]

    doubts: list[tuple[Sizes, Exception]] = []
    with _in_eval_mode(module):
        try:
            traced = trace(module, args, kwargs, dynamic, composites=True, doubts=doubts)
        except (CaptureError, DynamicAxisError) as error:
            problem = re.sub(_READ_BY_A_NODE, _ADVICE_ON_READS, str(error))
            raise ExportError(f"cannot export {_title(module)}: {problem}") from error
        if not traced.outputs:
            raise ExportError(f"cannot export {_title(module)}: it returns no tensor")
        outputs = _names("output", output_names, _default_output_names(module, traced, inputs))
        _check_names(inputs, outputs, declared)
        write = Writer(traced, inputs, outputs, opset)
        print_statements(write, traced.statements, traced.composites)
        write.finish(traced.outputs, outputs)
        values = zip([*inputs, *outputs], [*traced.inputs, *traced.outputs], strict=True)
        infos = [_value_info(name, value, traced, declared) for name, value in values]
        model = _model(_title(module), write, infos[: len(inputs)], infos[len(inputs) :])
        with _draft(model, write) as draft:
            _validate(draft)
            if check or doubts:
                _compare(Session(draft, backend=traced.device), traced, doubts)
    if isinstance(path, str | os.PathLike):
        write_model(model, _payloads(model, write), path, external_data)
    elif isinstance(draft, ModelProto):
        path.write(draft.SerializeToString())
    else:
        raise ValueError("weights over 2 GB need a path to be written beside, got a stream")


def _title(module: object) -> str:
    return str(getattr(module, "__name__", type(module).__name__))


@contextlib.contextmanager
def _in_eval_mode(module: object) -> Iterator[None]:
    owner = getattr(module, "__self__", module)
    modes = {each: each.training for each in owner.modules()} if isinstance(owner, Module) else {}
    try:
        if isinstance(owner, Module):
            owner.eval()
        yield
    finally:
        for each, mode in modes.items():
            each.training = mode


def _as_tensors(value: Any, module: object) -> Any:
    """Arrays become tensors beside the module's own."""
    if isinstance(value, np.ndarray):
        parameter = next(module.parameters(), None) if isinstance(module, Module) else None
        device = getattr(module, "backend", None) if parameter is None else parameter.device
        return tynx.from_numpy(value, device=device)
    if type(value) in (tuple, list):
        return type(value)(_as_tensors(item, module) for item in value)
    if type(value) is dict:
        return {key: _as_tensors(item, module) for key, item in value.items()}
    return value


# Names


def _leaves(tree: trees.Tree, name: str) -> list[str]:
    """A name for each tensor of a structure: its key, or else `name` and its position."""
    if tree is None or isinstance(tree, trees.Static):
        return [name] if tree is None else []
    kind, keys, branches = tree
    keys = keys or getattr(kind, "_fields", None) or [f"{name}_{i}" for i in range(len(branches))]
    return [n for key, each in zip(keys, branches, strict=True) for n in _leaves(each, str(key))]


def _default_input_names(module: Any, args: trees.Tree, kwargs: trees.Tree) -> list[str]:
    known: list[str] = []
    if isinstance(module, Model | Session):
        known = module.inputs
    else:
        with contextlib.suppress(TypeError, ValueError):
            parameters = inspect.signature(getattr(module, "forward", module)).parameters
            known = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names = [known[i] if i < len(known) else f"input_{i}" for i in range(len(args[2]))]
    return _distinct([*_leaves((dict, names, args[2]), ""), *_leaves(kwargs, "")], ())


def _default_output_names(module: Any, traced: Traced, inputs: Sequence[str]) -> list[str]:
    name = module.outputs[0] if isinstance(module, Model | Session) else "output"
    return _distinct(_leaves(traced.result_tree, name), inputs)


def _distinct(names: Sequence[str], taken: Sequence[str]) -> list[str]:
    result: list[str] = []
    for name in names:
        while name in taken or name in result:
            name += "_"
        result.append(name)
    return result


def _names(what: str, given: Sequence[str] | None, defaults: list[str]) -> list[str]:
    names = [given] if isinstance(given, str) else list(given or ())
    if len(names) > len(defaults):
        raise ValueError(f"expected at most {len(defaults)} {what}_names, got {names}")
    if not all(isinstance(name, str) and name for name in names):
        raise ValueError(f"expected {what}_names to be strings that are not empty, got {names}")
    return names + _distinct(defaults[len(names) :], names)


def _check_names(inputs: list[str], outputs: list[str], declared: Mapping[str, Any]) -> None:
    names = inputs + outputs
    if len(set(names)) < len(names):
        raise ValueError(f"expected distinct names for inputs and outputs, got {names}")
    for name in declared.keys() - set(names):
        raise ValueError(f"dynamic_axes: expected one of {names}, got {name!r}")


def _declared_axes(dynamic_axes: DynamicAxes) -> dict[str, dict[int, str]]:
    if not isinstance(dynamic_axes, Mapping):
        raise TypeError(f"expected dynamic_axes to be a dict by name, got {dynamic_axes!r}")
    return {
        name: {axis: str(size) for axis, size in axes.items()}
        if isinstance(axes, Mapping)
        else {axis: f"{name}_axis{axis}" for axis in axes}
        for name, axes in dynamic_axes.items()
    }


def _axes(declared: Mapping[str, Mapping[int, str]], name: str, rank: int) -> dict[int, str]:
    for axis in declared.get(name, ()):
        if not isinstance(axis, int) or not -rank <= axis < rank:
            raise ValueError(
                f"dynamic_axes: expected an axis of {name!r}, of rank {rank}; got {axis}"
            )
    return {axis % rank: size for axis, size in declared.get(name, {}).items()}


def _value_info(
    name: str, value: Value, traced: Traced, declared: Mapping[str, Mapping[int, str]]
) -> ValueInfoProto:
    named = _axes(declared, name, len(value.shape))

    def spelled(axis: int, size: int) -> int | str:
        if not is_dynamic(size):
            return size
        expression = re.sub(r"\bs\d+\b", lambda match: traced.symbols[match[0]].name, source(size))
        # ONNX Runtime takes sizes of one name to be equal, so a name must not claim more.
        is_claimed = any(named.get(axis) == symbol.name for symbol in traced.symbols.values())
        return expression if is_claimed else named.get(axis, expression)

    shape = [spelled(axis, size) for axis, size in enumerate(value.shape)]
    return helper.make_tensor_value_info(name, dtype_code(value.dtype), shape)


# The model and its check


def _model(
    name: str, write: Writer, inputs: list[ValueInfoProto], outputs: list[ValueInfoProto]
) -> ModelProto:
    tensors = [tensor for tensor, _ in write.payloads]
    opsets = [helper.make_opsetid("", write.opset)]
    return helper.make_model(
        helper.make_graph(write.nodes, name, inputs, outputs, tensors),
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name="tynx",
        producer_version=tynx.__version__,
    )


def _payloads(model: ModelProto, write: Writer) -> list[Any]:
    return list(zip(model.graph.initializer, [read for _, read in write.payloads], strict=True))


@contextlib.contextmanager
def _draft(model: ModelProto, write: Writer) -> Iterator[ModelProto | Path]:
    """The model with its weights, in memory if protobuf can hold it."""
    draft = copy_of(model)
    if write.weight_bytes <= MAX_EMBEDDED_BYTES:
        for tensor, read in _payloads(draft, write):
            set_payload(tensor, read())
        yield draft
        return
    with tempfile.TemporaryDirectory() as folder:
        write_model(draft, _payloads(draft, write), Path(folder, "model.onnx"))
        yield Path(folder, "model.onnx")


def _validate(draft: ModelProto | Path) -> None:
    try:
        onnx.checker.check_model(draft, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ExportError(f"ONNX cannot express this model: {str(error).strip()}") from None


def _compare(session: Session, traced: Traced, doubts: Sequence[tuple[Sizes, Exception]]) -> None:
    """Run the exported graph beside the module, with each dynamic axis at another size."""
    given = traced.example_sizes
    untried = set(given)

    def agrees(sizes: Sizes) -> bool:
        """False if the module does not take these sizes."""
        inputs = traced.inputs_at(sizes)
        expected = traced.expected(inputs, must_work=sizes == given)
        if expected is None:
            return False
        try:
            with tynx.no_grad():
                results = session(*inputs)
        except Exception as error:
            problem: str | None = f"it fails: {error}"
        else:
            got = list(results.values()) if isinstance(results, dict) else [results]
            problem = difference(got, expected, values=not traced.is_random)
        if problem is not None:
            where = f" at {traced.describe(sizes)}" if sizes else ""
            raise ExportError(f"the exported graph differs from the module{where}: {problem}")
        untried.difference_update(s for s in given if sizes[s] != given[s])
        return True

    agrees(given)
    for sizes, doubt in doubts:
        try:
            agrees(sizes)
        except ExportError as error:
            raise ExportError(f"cannot export: {doubt}") from error
    if not given:
        return
    agrees({s: n + 1 + index for index, (s, n) in enumerate(given.items())})
    agrees({s: max(n // 2, 1) for s, n in given.items()})
    for symbol in given:
        for sizes in traced.other_sizes(symbol):
            if symbol not in untried or agrees(sizes):
                break
    for symbol in untried:
        raise ExportError(
            f"cannot check the axis {traced.symbols[symbol].name!r}: the module refused inputs "
            "that repeat the examples at every other size tried; check=False exports it unchecked"
        )
