"""The language benchmark's folders and GGUF files, made once into `$TYNX_CACHE`."""

from __future__ import annotations

import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks import models
from benchmarks.language_runs import REPOSITORY

# SmolLM2's graph with these widths and heads has 0.97 billion weights.
_WIDER = {576: 1536, 960: 2560, 1536: 5120}
_MORE_HEADS = {"num_heads": 24, "kv_num_heads": 8}
_BLOCK = 32
_GGUF_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "o_proj": "attn_output",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
}


def folder(name: str) -> Path:
    """That of "int4", "fp32" or "billion"."""
    return models.cached(
        f"smollm2-{name}", _widen if name == "billion" else partial(_build, name)
    ).parent


def gguf_file(name: str) -> Path:
    def build(target: Path) -> None:
        _write_gguf(folder(name), target.with_suffix(".gguf"))

    return models.cached(f"smollm2-{name}-gguf", build).with_suffix(".gguf")


def _build(precision: str, target: Path) -> None:
    # Conda's PyTorch needs its own libstdc++ to be loaded first.
    module = "onnxruntime_genai.models.builder"
    start = f"import runpy, torch; runpy.run_module('{module}', run_name='__main__')"
    places = ["-o", str(target.parent), "-c", str(target.parent.with_name("downloads"))]
    options = ["-m", REPOSITORY, "-p", precision, "-e", "cpu", "--extra_options", "hf_token=false"]
    subprocess.run([sys.executable, "-c", start, *places, *options], check=True, stdout=sys.stderr)


def _widen(target: Path) -> None:
    """The 4-bit graph with wider layers, and random weights."""
    source, random = folder("int4"), np.random.default_rng(0)
    model = onnx.load(source / "model.onnx")
    graph = model.graph
    del graph.value_info[:]
    for tensor in graph.initializer:
        sizes = list(tensor.dims)
        if tensor.name.endswith(("_Q4", "_scales")):
            sizes[:2] = _WIDER.get(sizes[0], sizes[0]), _WIDER[sizes[1] * _BLOCK] // _BLOCK
            codes = tensor.name.endswith("_Q4")
            values = (
                random.integers(256, size=sizes, dtype="u1")
                if codes
                else random.normal(0, 0.004, sizes).astype("f4")
            )
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
        elif tensor.name.endswith("layernorm.weight"):
            tensor.CopyFrom(numpy_helper.from_array(np.ones(_WIDER[576], "f4"), tensor.name))
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.name in ("K", "N", *_MORE_HEADS):
                attribute.i = _MORE_HEADS.get(attribute.name) or _WIDER.get(
                    attribute.i, attribute.i
                )
            elif attribute.t.dims == [2]:  # The embedding's shape, in bytes.
                rows = numpy_helper.to_array(attribute.t)[0]
                attribute.t.CopyFrom(numpy_helper.from_array(np.array([rows, _WIDER[576] // 2])))
    for value in (*graph.input[2:], *graph.output[1:]):
        value.type.tensor_type.shape.dim[1].dim_value = _MORE_HEADS["kv_num_heads"]
    onnx.save(model, target, save_as_external_data=True, location="model.onnx.data")
    config = json.loads((source / "genai_config.json").read_bytes())
    names = "hidden_size", "num_attention_heads", "num_key_value_heads"
    config["model"]["decoder"] |= zip(names, (_WIDER[576], *_MORE_HEADS.values()), strict=True)
    target.with_name("genai_config.json").write_text(json.dumps(config))


def _write_gguf(source: Path, target: Path) -> None:
    """The same weights as F32 or pure Q4_0, for timing: heads keep ONNX's order of features."""
    import gguf

    config = json.loads((source / "genai_config.json").read_bytes())["model"]
    decoder = config["decoder"]
    stored = {t.name: t for t in onnx.load(source / "model.onnx").graph.initializer}
    writer = gguf.GGUFWriter(target, "llama")

    def add(name: str, weight: Any) -> None:
        kind = gguf.GGMLQuantizationType.Q4_0 if weight.dtype == np.uint8 else None
        writer.add_tensor(f"{name}.weight", np.ascontiguousarray(weight), raw_dtype=kind)

    for name, tensor in stored.items():
        if not name.endswith((".weight", "_Q4")):
            continue
        weight, parts = numpy_helper.to_array(tensor).T, name.split(".")
        if name.endswith("_Q4"):
            weight = _as_q4_0(
                weight.T, numpy_helper.to_array(stored[name.replace("_Q4", "_scales")])
            )
        if "qkv_proj" in parts:
            ends = np.cumsum([decoder["num_attention_heads"], decoder["num_key_value_heads"]])
            for part, rows in zip(
                "qkv", np.split(weight, ends * decoder["head_size"]), strict=True
            ):
                add(f"blk.{parts[2]}.attn_{part}", rows)
        elif known := _GGUF_NAMES.keys() & parts:
            add(f"blk.{parts[2]}.{_GGUF_NAMES[known.pop()]}", weight)
            width = len(weight) if "up_proj" in parts else None
            if width and parts[2] == "0":
                writer.add_feed_forward_length(width)
        else:
            add("token_embd" if "lm_head" in parts else "output_norm", weight)
    writer.add_context_length(config["context_length"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    writer.add_embedding_length(decoder["hidden_size"])
    writer.add_block_count(decoder["num_hidden_layers"])
    writer.add_head_count(decoder["num_attention_heads"])
    writer.add_head_count_kv(decoder["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(1e-5)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _as_q4_0(codes: Any, scales: Any) -> Any:
    """A block is a float16 scale, then bytes that pair each of 16 codes with the one 16 later."""
    fields = np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:2], _BLOCK)
    halves = scales.astype("f2").reshape(*codes.shape[:2], 1).view("u1")
    blocks = np.concatenate([halves, fields[..., :16] | fields[..., 16:] << 4], -1)
    return blocks.reshape(len(codes), -1)
