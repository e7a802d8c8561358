"""One direction of a recurrent layer, over a whole sequence."""

from __future__ import annotations

from tynx import _dtypes
from tynx._engine.primitive import Operand, Primitive, Result
from tynx._engine.tensor import Tensor
from tynx._errors import OperandError, ShapeError
from tynx._primitives.activation import relu, sigmoid
from tynx._primitives.checks import FLOAT, common_dtype, expect_dtype, expect_shape
from tynx._primitives.elementwise import keep_where, tanh, where
from tynx._primitives.matmul import matmul, transposed
from tynx._primitives.movement import concat, reshape
from tynx._primitives.sources import zeros_as
from tynx._primitives.splitting import pieces

GATES = {"rnn_tanh": 1, "rnn_relu": 1, "gru": 3, "gru_reset_first": 3, "lstm": 4}


def _rule(
    x: Operand,
    input_weight: Operand,
    hidden_weight: Operand,
    input_bias: Operand,
    hidden_bias: Operand,
    h: Operand,
    c: Operand,
    *lengths: Operand,
    cell: str,
    reverse: bool,
) -> list[Result]:
    if cell not in GATES:
        raise OperandError(f"expected a cell among {', '.join(GATES)}; got {cell!r}")
    if len(x.shape) != 3 or len(hidden_weight.shape) != 2:
        raise ShapeError(
            f"expected an input (steps, batch, features) and a 2-d hidden weight, got {x.shape} "
            f"and {hidden_weight.shape}"
        )
    (steps, batch, features), size = x.shape, hidden_weight.shape[1]
    rows = GATES[cell] * size
    expect_shape("an input weight", input_weight, (rows, features))
    expect_shape("a hidden weight", hidden_weight, (rows, size))
    for bias in (input_bias, hidden_bias):
        expect_shape("a bias", bias, (rows,))
    for state in (h, c):
        expect_shape("an initial state", state, (batch, size))
    for each in lengths:
        expect_shape("lengths", each, (batch,))
        expect_dtype("lengths", each, _dtypes.int64)
    dtype = common_dtype(FLOAT, x, input_weight, hidden_weight, input_bias, hidden_bias, h, c)
    return [((steps, batch, size), dtype), ((batch, size), dtype), ((batch, size), dtype)]


def _step(
    cell: str, fed: Tensor, h: Tensor, c: Tensor, weights: list[Tensor], bias: Tensor
) -> tuple[Tensor, Tensor]:
    """The next states. `fed` is the input's share of the gates, and `weights` are transposed."""
    size = h.shape[1]
    recalled = matmul(h, weights[0])
    if cell == "lstm":
        admit, keep, candidate, emit = pieces(fed + recalled, 1, [size] * 4)
        c = sigmoid(keep) * c + sigmoid(admit) * tanh(candidate)
        return sigmoid(emit) * tanh(c), c
    if GATES[cell] == 1:
        return (tanh if cell == "rnn_tanh" else relu)(fed + recalled), c
    fed_gates, fed_candidate = pieces(fed, 1, [2 * size, size])
    if cell == "gru":
        recalled, recalled_candidate = pieces(recalled + bias, 1, [2 * size, size])
    reset, keep = pieces(sigmoid(fed_gates + recalled), 1, [size] * 2)
    memory = reset * recalled_candidate if cell == "gru" else matmul(reset * h, weights[1])
    candidate = tanh(fed_candidate + memory)
    return candidate + keep * (h - candidate), c


def _recurrent(
    x: Tensor,
    input_weight: Tensor,
    hidden_weight: Tensor,
    input_bias: Tensor,
    hidden_bias: Tensor,
    h: Tensor,
    c: Tensor,
    *lengths: Tensor,
    cell: str,
    reverse: bool,
) -> list[Tensor]:
    steps, (batch, size) = int(x.shape[0]), h.shape
    weights = [transposed(hidden_weight)]
    if cell == "gru_reset_first":
        weights = pieces(weights[0], 1, [2 * size, size])
    # One product feeds every step. A GRU's reset gate scales its hidden bias, so that stays apart.
    rows = reshape(x, shape=(steps * batch, x.shape[2]))
    bias = input_bias if cell == "gru" else input_bias + hidden_bias
    fed = pieces(matmul(rows, transposed(input_weight)) + bias, 0, [batch] * steps)
    outputs = {}
    for step in reversed(range(steps)) if reverse else range(steps):
        new_h, new_c = _step(cell, fed[step], h, c, weights, hidden_bias)
        if lengths:
            live = reshape(lengths[0], shape=(batch, 1)) > step
            outputs[step], h = keep_where(live, new_h), where(live, new_h, h)
            c = where(live, new_c, c) if cell == "lstm" else c
        else:
            outputs[step], h, c = new_h, new_h, new_c
    y = concat(*(outputs[step] for step in range(steps)), axis=0) if steps else zeros_as(x, (0,))
    return [reshape(y, shape=(steps, batch, size)), h.clone(), c.clone()]


recurrent = Primitive("recurrent", _rule, decomposition=_recurrent, results=3)
