"""The `tynx` and `torch` targets: `model.py` and its weights."""

from __future__ import annotations

import importlib
import importlib.util
import keyword
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

import tynx
from tynx import int64
from tynx.extend.graph import Statement, Value
from tynx.extend.sizes import is_dynamic
from tynx_onnx._convert import forms, helpers, idioms
from tynx_onnx._convert.body import call, identifiers
from tynx_onnx._convert.layers import Layer, Layers, operands, orient_linear_weights
from tynx_onnx._convert.names import Names
from tynx_onnx._convert.network import Network, Rewriter, rewrite
from tynx_onnx._convert.python_statements import PythonBody, eps_of, per_axis, window_options
from tynx_onnx._convert.sizes import OPPOSITES, Code, comparison, spelled

_KEYWORDS = (*keyword.kwlist, "self")
_GLOBALS = (
    *("F", "Model", "Tensor", "ValueError", "device", "float", "max", "min", "nn", "slice"),
    *("torch", "tynx", *helpers.PYTHON),
)
_ONLY_IN_TORCH_MODULES = (
    *("T_destination", "bfloat16", "call_super_init", "compile", "cpu", "cuda", "dump_patches"),
    *("get_extra_state", "ipu", "mtia", "set_extra_state", "set_submodule", "share_memory"),
    *("to_empty", "type", "xpu", "double", "half", "register_module", "register_backward_hook"),
    *("register_full_backward_hook", "register_full_backward_pre_hook"),
    *("register_load_state_dict_post_hook", "register_load_state_dict_pre_hook"),
    *("register_state_dict_post_hook", "register_state_dict_pre_hook"),
)
_MOVES_UNSIGNED = frozenset(
    {"cast", "full", "reshape", "permute", "expand", "slice", "select", "concat", "eq", "ne"}
)

_LOADERS = {
    "tynx": '''\
def load() -> Model:
    """The model with the weights that lie beside this file, in eval mode."""
    model = Model()
    model.load_state_dict(tynx.load(Path(__file__).with_name("model.safetensors")))
    return model.eval()
''',
    "torch": '''\
def load() -> Model:
    """The model with the weights that lie beside this file, in eval mode."""
    data = bytearray(Path(__file__).with_name("model.safetensors").read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    entries = json.loads(data[8:start])
    model = Model()
    state = model.state_dict()
    for name in state:
        first, last = entries[name]["data_offsets"]
        if first < last:
            span = memoryview(data)[start + first : start + last]
            flat = torch.frombuffer(span, dtype=DTYPES[entries[name]["dtype"]])
            state[name] = flat.reshape(entries[name]["shape"])
    model.load_state_dict(state)
    return model.eval()
''',
}


class Layout(NamedTuple):
    source: str
    state: dict[str, NDArray[Any]]
    dtypes: dict[str, str]


def lay_out(lib: str, network: Network) -> Layout:
    """The module's source, and its `state_dict` with the dtypes that its arrays stand for."""
    idioms.simplify(network, _is_whole)
    rewrite(network, forms.pooling_options)
    rewrite(network, forms.explicit_padding)
    if lib == "torch":
        rewrite(network, _unsigned_as_int64)
    orient_linear_weights(network, transposed=True)
    members = Names([*_KEYWORDS, "forward", *dir(tynx.nn.Module()), *_ONLY_IN_TORCH_MODULES])
    layers = Layers(network, members, _parts)
    body = PythonBody(lib, network, layers, Names([*_KEYWORDS, *_GLOBALS]))
    forward = _forward(body)

    state = {path: network.stored[value].array for value, path in layers.paths.items()}
    dtypes = {path: str(value.dtype) for value, path in layers.paths.items()}
    for layer in layers.all:
        if layer.statement.name == "batch_norm":
            state[f"{layer.name}.num_batches_tracked"] = np.zeros((), np.int64)
    state = {key: np.asarray(array, order="C") for key, array in state.items()}
    return Layout(_source(body, forward, state), state, dtypes)


def write_module(lib: str, network: Network, folder: Path, name: str) -> None:
    source, state, dtypes = lay_out(lib, network)
    (folder / "model.py").write_text(source, "ascii", newline="\n")
    _format(folder / "model.py")
    (folder / "model.safetensors").write_bytes(save(state))
    if lib == "torch" and importlib.util.find_spec("torch"):
        torch = importlib.import_module("torch")
        tensors = {key: torch.from_numpy(array.copy()) for key, array in state.items()}
        for key in (key for key, dtype in dtypes.items() if dtype == "bfloat16"):
            tensors[key] = tensors[key].bfloat16()
        torch.save(tensors, folder / "model.pth")


def _format(path: Path) -> None:
    """Without a working Ruff the code only keeps its long lines."""
    # Beside this Python first: an environment that isn't activated is not on the PATH.
    if ruff := shutil.which("ruff", path=Path(sys.executable).parent) or shutil.which("ruff"):
        command = [ruff, "format", "--isolated", "--no-cache", str(path)]
        subprocess.run(command, check=False, capture_output=True)


def _is_whole(network: Network, statement: Statement) -> bool:
    settings = statement.settings
    if statement.name in ("conv", "conv_input_grad", "max_pool", "avg_pool"):
        kernel = settings.get("kernel") or statement.inputs[1].shape[2:]
        if len(kernel) > 3 or is_dynamic(kernel) or not statement.inputs[0].dtype.is_floating_point:
            return False
        if statement.name == "avg_pool":
            return set(settings["dilations"]) == {1}
        return statement.name != "conv_input_grad" or forms.output_padding(statement) is not None
    if statement.name == "batch_norm":
        return forms.has_fixed_statistics(network, statement)
    if statement.name == "pad":  # PyTorch takes the value as a double.
        return isinstance(settings["value"], float) or abs(settings["value"]) < 1 << 53
    return statement.name in forms.ALWAYS_WHOLE


def _unsigned_as_int64(rewriter: Rewriter, statement: Statement) -> Statement | None:
    """PyTorch stores uint16, uint32 and uint64, but computes little with them."""
    wide = {value.dtype for value in statement.inputs} & {"uint16", "uint32", "uint64"}
    if not wide or statement.name in _MOVES_UNSIGNED:
        return None
    # These give the same bits, whether the highest one is a sign or not.
    ignores_sign = statement.name in (
        "add",
        "sub",
        "mul",
        "matmul",
        "sum",
        "prod",
        "cumsum",
        "where",
    )
    ignores_sign |= statement.name in (
        "take",
        "gather",
        "flip",
        "pad",
        "slice_assign",
        "shift_left",
    )
    if "uint64" in wide and not (ignores_sign or statement.name.startswith("bitwise")):
        raise rewriter.network.refusal(statement, f"PyTorch has no {statement.name} for uint64")
    inputs = [
        rewriter.emit("cast", [x], x.shape, int64, dtype=int64) if x.dtype in wide else x
        for x in statement.inputs
    ]
    (result,) = statement.outputs
    if result.dtype not in wide:
        return statement._replace(inputs=tuple(inputs))
    computed = rewriter.emit(statement.name, inputs, result.shape, int64, **statement.settings)
    return Statement(
        "cast", (computed,), statement.outputs, {"dtype": result.dtype}, statement.label
    )


def _parts(statement: Statement) -> Sequence[str] | None:
    if statement.name == "batch_norm":
        is_layer = len(statement.inputs[0].shape) <= 5
        return ("running_mean", "running_var", "weight", "bias") if is_layer else None
    return ("weight", "bias")


def _declaration(lib: str, layer: Layer) -> str:
    statement, weight = layer.statement, layer.parts["weight"]
    shape = [str(size) for size in weight.shape]
    dtype = None if weight.dtype == "float32" else f"{lib}.{weight.dtype}"
    bias = None if "bias" in layer.parts else "False"
    if statement.name == "linear":
        return call("nn.Linear", shape[1], shape[0], bias=bias, dtype=dtype).text
    if statement.name == "take":
        return call("nn.Embedding", *shape, dtype=dtype).text
    if statement.name == "layer_norm":
        return call("nn.LayerNorm", *shape, eps=eps_of(statement), dtype=dtype).text
    if statement.name == "batch_norm":
        rank = max(len(operands(statement)[0].shape) - 2, 1)
        return call(f"nn.BatchNorm{rank}d", *shape, eps=eps_of(statement), dtype=dtype).text
    channels = [str(weight.shape[1] * statement.settings["groups"]), shape[0]]
    kind, channels = (
        ("Conv", channels) if statement.name == "conv" else ("ConvTranspose", channels[::-1])
    )
    kernel, options = per_axis(weight.shape[2:]) or "", window_options(statement)
    name = f"nn.{kind}{len(shape) - 2}d"
    return call(name, *channels, kernel, **options, bias=bias, dtype=dtype).text


def _constructor(body: PythonBody) -> list[str]:
    lib, lines = body.lib, ["super().__init__()"]
    lines += [f"self.{layer.name} = {_declaration(lib, layer)}" for layer in body.layers.all]
    for value, name in body.layers.loose.items():
        dtype = None if value.dtype == "float32" else f"{lib}.{value.dtype}"
        blank = call(
            f"{lib}.zeros", *(map(str, value.shape) if value.shape else ["()"]), dtype=dtype
        )
        if body.network.stored[value].trains:
            lines.append(f"self.{name} = nn.Parameter({blank.text})")
        else:
            lines.append(f'self.register_buffer("{name}", {blank.text})')
    if len(lines) == 1:
        return []
    return ["    def __init__(self) -> None:", *_in_method(lines), ""]


def _in_method(lines: Sequence[str]) -> list[str]:
    return [f"        {line}".rstrip() for line in lines]


def _result(body: PythonBody, value: Value) -> str:
    # A caller who writes to a result must not change the model.
    origin = value
    while (statement := body.makers.get(origin)) and statement.name in idioms.MOVES:
        origin = statement.inputs[0]
    return (
        f"{body.receiver(value)}.clone()" if origin in body.network.stored else body.operand(value)
    )


def _forward(body: PythonBody) -> list[str]:
    network = body.network
    assignments, result = body.lay_out(", ".join(_result(body, v) for v in network.outputs))
    lines = [*(f"{name} = {text}" for name, text in assignments), f"return {result or '()'}"]
    conditions = _conditions(body)
    code, preamble = "\n".join([*lines, *conditions]), []
    for value, axes in body.used_symbols(code).items():
        name = body.parameters[value]
        if len(axes) > 1:
            pattern = [axes.get(axis, "_") for axis in range(len(value.shape))]
            preamble.append(f"{', '.join(pattern)} = {name}.shape")
        else:
            preamble += [f"{size} = {name}.shape[{axis}]" for axis, size in axes.items()]
    if "device=device" in code:
        first = next(iter(body.parameters.values()), None)
        preamble.append(f"device = {first}.device" if first else "device = None")

    parameters = ", ".join(["self", *(f"{name}: Tensor" for name in body.parameters.values())])
    count = len(network.outputs)
    returned = "Tensor" if count == 1 else f"tuple[{', '.join(['Tensor'] * count)}]"
    returned = returned if 0 < count < 4 else "tuple[Tensor, ...]"
    return [
        f"    def forward({parameters}) -> {returned}:",
        *_docstring(body),
        *_checks(body),
        *_in_method(preamble),
        *conditions,
        *_in_method(lines),
    ]


def _docstring(body: PythonBody) -> list[str]:
    taken, given = body.documentation()
    lines = ['"""Run the model.']
    for title, entries in (("Args:", taken), ("Returns:", given)):
        lines += ["", title, *(f"    {entry}" for entry in entries)] if entries else []
    return _in_method([*lines, '"""'])


def _checks(body: PythonBody) -> list[str]:
    """Refuse other sizes on the axes that were fixed here, since the file would have taken them."""
    lines, inputs = [], list(body.network.inputs)
    for at in body.network.fixed:
        name, size = body.parameters[inputs[at.input]], inputs[at.input].shape[at.axis]
        message = f"expected {name} to have size {size} on axis {at.axis}"
        lines.append(f"        if {name}.shape[{at.axis}] != {size}:")
        lines.append(f'            raise ValueError("{message}")')
    return lines


def _conditions(body: PythonBody) -> list[str]:
    lines, names = [], {symbol: Code(name) for symbol, name in body.symbols.items()}
    for size, operator, number in map(comparison, body.network.conditions):
        text = spelled(size, names, rust=False).text
        lines.append(f"        if {text} {OPPOSITES[operator]} {number}:")
        lines.append(f'            raise ValueError("expected {text} {operator} {number}")')
    return lines


def _mentions(code: str) -> set[str]:
    return identifiers(re.sub('""".*?"""|".*?"', "", code, flags=re.DOTALL))


def _source(body: PythonBody, forward: list[str], state: dict[str, NDArray[Any]]) -> str:
    lib = body.lib
    model = "\n".join(["class Model(nn.Module):", *_constructor(body), *forward, ""])
    words = _mentions(model)
    called = [text.replace("LIB", lib) for name, text in helpers.PYTHON.items() if name in words]
    words |= _mentions("".join(called))
    imports = ["import json"] * (lib == "torch") + ["from pathlib import Path", "", f"import {lib}"]
    imports += [f"import {lib}.nn.functional as F"] * ("F" in words)
    imports.append(f"from {lib} import Tensor, nn")
    if lib == "torch":
        stored = sorted({array.dtype for array in state.values()}, key=str)
        entries = [f'    "{_safetensors_name(dtype)}": torch.{dtype},' for dtype in stored]
        imports += ["", "\n".join(["DTYPES = {", *entries, "}"]) if entries else "DTYPES = {}"]
    head = '"""A model converted from ONNX. `load()` returns it with its weights."""\n\n'
    return "\n\n".join([head + "\n".join(imports) + "\n", model, *called, _LOADERS[lib]])


def _safetensors_name(dtype: np.dtype[Any]) -> str:
    return "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}"
