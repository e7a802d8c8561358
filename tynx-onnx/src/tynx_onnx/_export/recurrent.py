"""Recurrent layers."""

from __future__ import annotations

from typing import Any

import numpy as np

from tynx.extend.graph import Value
from tynx_onnx._export.writer import Writer, prints

# The operator, its gates as positions among PyTorch's, and its attributes.
_CELLS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "gru_reset_first": ("GRU", [1, 0, 2], {}),
    "rnn_tanh": ("RNN", [0], {}),
    "rnn_relu": ("RNN", [0], {"activations": ["Relu"]}),
}
_VARIANTS: dict[str, tuple[list[str], dict[str, Any]]] = {
    "relu": (["Sigmoid", "Relu", "Relu"], {}),
    "hard": (
        ["HardSigmoid", "Tanh", "Tanh"],
        {"activation_alpha": [0.2], "activation_beta": [0.5]},
    ),
}


@prints("recurrent")
def _recurrent(
    write: Writer, y: Value, x: Value, *operands: Value, cell: str, reverse: bool
) -> list[str]:
    kind, _, variant = cell.partition("+")
    op_type, gates, attributes = _CELLS[kind]
    if variant:
        names, settings = _VARIANTS[variant]
        attributes = attributes | settings | {"activations": names[: len(gates) - 1]}
    *weights, h, c = operands[:6]
    size = h.shape[1]
    rows = np.arange(len(gates) * size).reshape(len(gates), size)[gates].reshape(-1)
    w, r, *biases = (
        write("Gather", each, write.constant(rows)) if len(gates) > 1 else write.name(each)
        for each in weights
    )
    states = (h, c) if kind == "lstm" else (h,)
    first = write.sizes([0])
    w, r, bias, *initial = (
        write("Unsqueeze", each, first)
        for each in (w, r, write("Concat", *biases, axis=0), *states)
    )
    lengths = write.cast(operands[6], "int32") if operands[6:] else ""
    attributes = attributes | {"hidden_size": size, "direction": "reverse" if reverse else None}
    steps, *last = write.many(
        1 + len(states), op_type, x, w, r, bias, lengths, *initial, **attributes
    )
    final = [write("Squeeze", each, first) for each in last]
    return [write("Squeeze", steps, write.sizes([1])), *final, write.name(c)][:3]
