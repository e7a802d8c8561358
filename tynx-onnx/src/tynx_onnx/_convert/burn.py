"""The `burn` target: a `no_std` crate, and its weights as burnpack."""

from __future__ import annotations

import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tynx import int32
from tynx.extend.graph import Statement, Value
from tynx.extend.sizes import is_dynamic
from tynx_onnx._convert import forms, helpers, idioms
from tynx_onnx._convert.body import float_text, identifiers
from tynx_onnx._convert.burn_statements import BurnBody, array, creation_options, tensor_type
from tynx_onnx._convert.burnpack import dtype_variant, write_burnpack
from tynx_onnx._convert.layers import Layer, Layers, orient_linear_weights
from tynx_onnx._convert.names import Names
from tynx_onnx._convert.network import Network, Stored, rewrite
from tynx_onnx._convert.sizes import PRODUCT, UNARY, Code, comparison, spelled

_KEYWORDS = """
    abstract as async await become box break const continue crate do dyn else enum extern false
    final fn for gen if impl in let loop macro match mod move mut override priv pub ref return self
    static struct super trait true try type typeof unsafe unsized use virtual where while yield
""".split()  # noqa: SIM905
# Locals of the code that `#[derive(Module)]` writes, in which each field is a local too.
_IN_DERIVED_CODE = ("device", "devices", "mapper", "visitor", "module", "record", "content", "f")
_WINDOWED = [f"{name}{n}d" for name in ("conv", "conv_transpose") for n in (1, 2, 3)]
_WINDOWED += [f"{name}_pool{n}d" for name in ("avg", "max") for n in (1, 2)]
_LAYERS = ["BatchNorm", "Embedding", "LayerNorm", "Linear"]
_LAYERS_OF_CONV = [f"{name}{n}d" for name in ("Conv", "ConvTranspose") for n in (1, 2, 3)]
_IMPORTS = {
    "burn::module": ["Param", "ParamId"],
    "burn::nn": [
        *(name + suffix for name in _LAYERS for suffix in ("", "Config")),
        *(f"PaddingConfig{n}d" for n in (1, 2, 3)),
    ],
    "burn::nn::conv": [name + suffix for name in _LAYERS_OF_CONV for suffix in ("", "Config")],
    "burn::prelude": ["*"],
    "burn::store": ["ModuleRecord", "RecordError"],
    "burn::tensor::activation": [
        *("gelu", "gelu_approximate", "leaky_relu", "log_softmax", "relu", "relu6", "sigmoid"),
        *("silu", "softmax"),
    ],
    "burn::tensor::module": ["attention", "batch_norm", "layer_norm", "linear", *_WINDOWED],
    "burn::tensor::ops": [
        *("AttentionModuleOptions", "AvgPoolOptions", "ConvOptions", "ConvTransposeOptions"),
        *("MaxPoolOptions", "PadMode"),
    ],
    "burn::tensor": [
        "Bytes",
        "DType",
        "Distribution",
        "FloatDType",
        "IndexingUpdateOp",
        "IntDType",
    ],
}

_MANIFEST = """\
[package]
name = "{name}"
version = "0.1.0"
edition = "2024"
rust-version = "1.95"

[dependencies]
burn = {{ version = "=0.22.1", default-features = false }}

[features]
default = ["flex"]
flex = ["burn/flex"]
"""
_LIBRARY = """\
//! A model converted from ONNX. [`load`] returns it with its weights.

#![no_std]

mod model;

pub use burn;
pub use model::{Model, load};
"""
_FROM_BYTES = """\
    /// The model with the weights of a burnpack file.
    pub fn from_bytes(weights: &[u8], device: &Device) -> Result<Self, RecordError> {
        let record = ModuleRecord::from_bytes(Bytes::from_bytes_vec(weights.into()))?;
        Self::new(device).try_load_record(record)
    }
"""
_LOAD = """\
/// The model with the weights that were converted with it, which are part of the binary.
pub fn load(device: &Device) -> Model {
    static WEIGHTS: &[u8] = include_bytes!("../model.bpk");
    Model::from_bytes(WEIGHTS, device).expect("model.bpk should fit the model")
}
"""


def write_crate(network: Network, folder: Path, name: str) -> None:
    idioms.simplify(network, _is_whole)
    rewrite(network, forms.pooling_options)
    rewrite(network, forms.explicit_padding)
    orient_linear_weights(network, transposed=False)
    _store_bools_as_integers(network)
    layers = Layers(network, Names([*_KEYWORDS, *_IN_DERIVED_CODE], snake_case=True), _parts)
    imported = [item for items in _IMPORTS.values() for item in items]
    locals_ = Names([*_KEYWORDS, *imported, *helpers.RUST, "device", "load"], snake_case=True)
    source = _source(BurnBody(network, layers, locals_))

    (folder / "src").mkdir()
    for path, text in {
        "Cargo.toml": _MANIFEST.format(name=_crate_name(name)),
        "src/lib.rs": _LIBRARY,
        "src/model.rs": source,
    }.items():
        (folder / path).write_text(text, "ascii", newline="\n")
    tensors = {path: (network.stored[v].array, v.dtype) for v, path in layers.paths.items()}
    write_burnpack(folder / "model.bpk", tensors)
    if rustfmt := shutil.which("rustfmt"):
        # Without a working rustfmt the code is only laid out less well.
        command = [rustfmt, "--edition", "2024", str(folder / "src/model.rs")]
        subprocess.run(command, check=False, capture_output=True)


def _crate_name(folder: str) -> str:
    name = Names((), snake_case=True).claim(folder, "model")
    is_taken = name in (*_KEYWORDS, "alloc", "core", "std", "test") or name.startswith("burn")
    return f"{name}_model" if is_taken else name


def _is_whole(network: Network, statement: Statement) -> bool:
    settings, dtype = statement.settings, statement.outputs[0].dtype
    if statement.name in ("conv", "conv_input_grad"):
        kernel = statement.inputs[1].shape[2:]
        fits = len(kernel) <= 3 and not is_dynamic(kernel)
        return fits and (statement.name == "conv" or forms.output_padding(statement) is not None)
    if statement.name in ("max_pool", "avg_pool"):
        fits = len(settings["kernel"]) <= 2 and not is_dynamic(settings["kernel"])
        is_dense = statement.name == "max_pool" or set(settings["dilations"]) == {1}
        return fits and is_dense and dtype.is_floating_point
    if statement.name == "batch_norm":
        return forms.has_fixed_statistics(network, statement)
    if statement.name == "pad":  # Burn takes the value as a float32.
        value = settings["value"]
        return dtype != "bool" and not is_dynamic(value) and (dtype == "float32" or value == 0)
    return statement.name in forms.ALWAYS_WHOLE


def _store_bools_as_integers(network: Network) -> None:
    """Each backend has its own way to hold bools, and a burnpack file would name one."""
    for value, entry in list(network.stored.items()):
        if value.dtype == "bool":
            twin = Value(value.shape, int32, None)
            network.stored[twin] = Stored(entry.name, entry.array.astype(np.int32), False)
            del network.stored[value]
            network.statements.insert(
                0, Statement("cast", (twin,), (value,), {"dtype": value.dtype}, "")
            )


def _parts(statement: Statement) -> Sequence[str] | None:
    if statement.name == "take":
        return ("weight",) if len(statement.inputs[1].shape) == 2 else None
    if statement.name == "batch_norm":
        return "running_mean", "running_var", "gamma", "beta"
    return ("gamma", "beta") if statement.name == "layer_norm" else ("weight", "bias")


def _declaration(layer: Layer) -> tuple[str, str]:
    """A layer's type, and its config."""
    statement, shape = layer.statement, next(iter(layer.parts.values())).shape
    bias = "" if "bias" in layer.parts else ".with_bias(false)"
    if statement.name == "linear":
        return "Linear", f"LinearConfig::new({shape[0]}, {shape[1]}){bias}"
    if statement.name == "take":
        return "Embedding", f"EmbeddingConfig::new({shape[0]}, {shape[1]})"
    if statement.name in ("layer_norm", "batch_norm"):
        kind, eps = (
            statement.name.title().replace("_", ""),
            float_text(statement.settings["eps"], "float32"),
        )
        return kind, f"{kind}Config::new({shape[0]})" + f".with_epsilon({eps})" * (eps != "1e-05")
    kind, config = _convolution(statement, shape)
    return kind, config + bias


def _convolution(statement: Statement, shape: Sequence[int]) -> tuple[str, str]:
    rank, groups, pads = (
        len(shape) - 2,
        statement.settings["groups"],
        statement.settings["pads_before"],
    )

    def per_axis(values: Sequence[int]) -> str:
        return array(values) if rank > 1 else str(values[0])

    def option(name: str, values: Sequence[int], default: int, text: str = "") -> str:
        return "" if set(values) == {default} else f".with_{name}({text or per_axis(values)})"

    if statement.name == "conv":
        kind, channels = f"Conv{rank}d", array([shape[1] * groups, shape[0]])
        channels = channels.strip("[]") if rank == 1 else channels
        sides = ", ".join(map(str, pads if rank == 3 else pads * 2))
        padding = option("padding", pads, 0, f"PaddingConfig{rank}d::Explicit({sides})")
    else:
        kind, channels = f"ConvTranspose{rank}d", array([shape[0], shape[1] * groups])
        extra = forms.output_padding(statement) or ()
        padding = option("padding", pads, 0) + option("padding_out", extra, 0)
    return kind, "".join(
        [
            f"{kind}Config::new({channels}, {per_axis(shape[2:])})",
            option("stride", statement.settings["strides"], 1),
            padding,
            option("dilation", statement.settings["dilations"], 1),
            option("groups", [groups], 1, str(groups)),
        ]
    )


def _members(body: BurnBody) -> list[tuple[str, str, str]]:
    """Each field's name, type and first value."""
    members = []
    for layer in body.layers.all:
        kind, config = _declaration(layer)
        members.append((layer.name, kind, f"{config}.init(device)"))
    for value, name in body.layers.loose.items():
        blank = (
            f"Tensor::zeros({array(value.shape or [1])}, {creation_options(value.dtype, 'device')})"
        )
        trains = body.network.stored[value].trains
        first = (
            f"Param::from_tensor({blank})"
            if trains
            else f"Param::initialized(ParamId::new(), {blank})"
        )
        members.append((name, f"Param<{tensor_type(value)}>", first))
    return members


def _conditions(body: BurnBody) -> list[str]:
    lines, names = [], {key: Code(f"{name} as i64", PRODUCT) for key, name in body.symbols.items()}
    for size, operator, number in map(comparison, body.network.conditions):
        text = spelled(size, names, rust=True).at(UNARY)
        text = f"({text} as f64)" if "." in number else text
        lines.append(f"assert!({text} {operator} {number});")
    return lines


def _forward(body: BurnBody) -> list[str]:
    network = body.network
    result = ", ".join(map(body.operand, network.outputs))
    assignments, result = body.lay_out(result if len(network.outputs) == 1 else f"({result})")
    lines = [*_conditions(body), *(f"let {name} = {text};" for name, text in assignments), result]
    code, preamble, inputs = "\n".join(lines), [], list(network.inputs)
    for at in network.fixed:
        name, size = body.parameters[inputs[at.input]], inputs[at.input].shape[at.axis]
        preamble.append(
            f'assert_eq!({name}.dims()[{at.axis}], {size}, "axis {at.axis} of {name}");'
        )
    for value, axes in body.used_symbols(code).items():
        pattern = [axes.get(axis, "_") for axis in range(max(axes) + 1)]
        pattern += [".."] * (len(pattern) < len(value.shape))
        preamble.append(f"let {array(pattern)} = {body.parameters[value]}.dims();")
    if "&device" in code:
        first = next(iter(body.parameters.values()), None)
        preamble.append(f"let device = {f'{first}.device()' if first else 'Device::default()'};")
    for value, name in body.parameters.items():
        # A backend's default integer may be narrower than the model's.
        if value.dtype.is_integer and body.is_read(value):
            preamble.append(f"let {name} = {name}.cast(IntDType::{dtype_variant(value.dtype)});")

    looked_at = identifiers("\n".join(line.partition("= ")[2] or line for line in preamble))
    parameters = [
        f"{'' if body.is_read(value) or name in looked_at else '_'}{name}: {tensor_type(value)}"
        for value, name in body.parameters.items()
    ]
    returned = ", ".join(map(tensor_type, network.outputs))
    returned = returned if len(network.outputs) == 1 else f"({returned})"
    docs = ["Runs the model."]
    for title, entries in zip(("Takes:", "Returns:"), body.documentation(), strict=True):
        docs += ["", title, *(f"- `{entry}`" for entry in entries)] if entries else []
    return [
        *(f"    /// {line}".rstrip() for line in docs),
        f"    pub fn forward({', '.join(['&self', *parameters])}) -> {returned} {{",
        *(f"        {line}" for line in (*preamble, *lines)),
        "    }",
    ]


def _mentions(code: str) -> set[str]:
    # Fields may share a name with a function, and comments with anything.
    return identifiers(re.sub(r"///.*|\b\w+: ", "", code))


def _source(body: BurnBody) -> str:
    forward, members = _forward(body), _members(body)
    model = "\n".join(
        [
            "/// The model's layers and weights.",
            "#[derive(Module, Debug)]",
            "pub struct Model {",
            *(f"    pub {name}: {kind}," for name, kind, _ in members),
            "}\n",
            "impl Model {",
            "    /// The model with fresh weights.",
            f"    pub fn new({'' if members else '_'}device: &Device) -> Self {{",
            "        Self {",
            *(f"            {name}: {first}," for name, _, first in members),
            "        }",
            "    }\n",
            _FROM_BYTES,
            *forward,
            "}\n",
        ]
    )
    called = [text for name, text in helpers.RUST.items() if name in _mentions(model)]
    words = _mentions("".join([model, *called])) | {"*"}
    imports = []
    for module, items in _IMPORTS.items():
        if used := [item for item in items if item in words]:
            imports.append(
                f"use {module}::{used[0] if len(used) == 1 else '{' + ', '.join(used) + '}'};"
            )
    return "\n".join(["\n".join(imports) + "\n", model, _LOAD, *called])
