"""The models and data of `examples/finetune_tasks.py`, and ONNX Runtime's view of a tuned one."""

import csv
import json
import runpy
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from support.command_line import succeeds

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/finetune_tasks.py"))
write, write_rows, export = (EXAMPLE[name] for name in ("write", "write_rows", "export"))


def tune(data, *options, model="model.onnx"):
    outcome = succeeds("finetune", model, data, "-o", "tuned.onnx", *options)
    assert "eagerly" not in outcome.err
    return outcome


def measured(data, *options, model="tuned.onnx"):
    return json.loads(succeeds("evaluate", model, data, "--json", *options).out)["metrics"]


def read_rows(path):
    with open(path, newline="", encoding="utf-8") as stream:
        return list(csv.reader(stream))[1:]


def answers(*inputs, model="tuned.onnx"):
    session = onnxruntime.InferenceSession(model)
    return session.run(
        None, {x.name: y for x, y in zip(session.get_inputs(), inputs, strict=True)}
    )[0]


def recorded(key):
    metadata = onnxruntime.InferenceSession("tuned.onnx").get_modelmeta().custom_metadata_map
    return json.loads(metadata[key])


def tokens(texts):
    """Padded to the longest, where the command pads further."""
    tokenizer = Tokenizer.from_file("tokenizer.json")
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(list(texts))
    return np.array([x.ids for x in encoded]), np.array([x.attention_mask for x in encoded])
