"""ONNX Runtime's AttnLSTM: TensorFlow's LSTM cell inside Bahdanau's attention."""

from __future__ import annotations

import math

import tynx
from tynx import Tensor
from tynx.extend.arrays import keep_where, zeros_as
from tynx.extend.primitives import concat, where
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators.common import MICROSOFT, along, counting
from tynx_onnx._operators.recurrent import Direction, lstm


@lowers("AttnLSTM", domain=MICROSOFT)
def attention_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    query_weight: Tensor | None = None,
    memory_weight: Tensor | None = None,
    score_weight: Tensor | None = None,
    memory: Tensor | None = None,
    memory_lengths: Tensor | None = None,
    attention_weight: Tensor | None = None,
    *,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> tuple[Tensor, ...]:
    if query_weight is None or memory_weight is None or score_weight is None or memory is None:
        raise ValueError("expected the inputs QW, MW, V and M")
    (steps, batch, _), size = x.shape, hidden_size or r.shape[2]
    results = []
    for index in range(1 + (direction == "bidirectional")):
        own = [t if t is None else t[index : index + 1] for t in (w, r, b, peepholes)]
        h, c = (
            zeros_as(x, (1, batch, size)) if state is None else state[index : index + 1]
            for state in (initial_h, initial_c)
        )
        keys, attended = (
            memory @ memory_weight[index],
            zeros_as(x, (batch, w.shape[2] - x.shape[2])),
        )
        order, outputs = range(steps), {}
        for step in order[::-1] if index or direction == "reverse" else order:
            live = along(counting(batch, x) >= 0 if lengths is None else lengths > step, 0, 2)
            _, new_h, new_c = lstm(
                concat(x[step], attended, axis=1).unsqueeze(0),
                *(*own[:3], None, h, c, own[3]),
                activation_alpha=activation_alpha,
                activation_beta=activation_beta,
                activations=activations and activations[3 * index : 3 * index + 3],
                clip=clip,
                input_forget=input_forget,
            )
            h, c, outputs[step] = (
                where(live, new_h, h),
                where(live, new_c, c),
                keep_where(live, new_h[0]),
            )
            scores = (keys + (h[0] @ query_weight[index]).unsqueeze(1)).tanh() @ score_weight[index]
            if memory_lengths is not None:
                known = counting(memory.shape[1], x) < along(memory_lengths, 0, 2)
                scores = keep_where(known, scores, -math.inf)
            context = (scores.softmax(1).unsqueeze(2) * memory).sum(1)
            if attention_weight is not None:
                context = concat(h[0], context, axis=1) @ attention_weight[index]
            attended = where(live, context, attended)
        results.append((tynx.stack([outputs[step] for step in order]), h[0], c[0]))
    y, last_h, last_c = zip(*results, strict=True)
    return tynx.stack(y, 1), tynx.stack(last_h), tynx.stack(last_c)
