"""One direction of a recurrent layer, over a whole sequence.

`recurrent` is the layer. Where its gradient is wanted it runs as `recurrent_forward`, which also
gives what `recurrent_backward` reads.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tynx import _dtypes
from tynx._engine.backward import propagate
from tynx._engine.dispatch import buffer_of, settled
from tynx._engine.primitive import Operand, Primitive, Result
from tynx._engine.state import current, using
from tynx._engine.tape import JointNode
from tynx._engine.tensor import Tensor, wrap
from tynx._errors import OperandError, ShapeError
from tynx._primitives.activation import relu, sigmoid
from tynx._primitives.checks import FLOAT, common_dtype, expect_dtype, expect_shape
from tynx._primitives.elementwise import keep_where, tanh, where
from tynx._primitives.matmul import matmul, transposed
from tynx._primitives.movement import concat, reshape, slice_axis
from tynx._primitives.sources import zeros_as
from tynx._primitives.splitting import pieces

GATES = {"rnn_tanh": 1, "rnn_relu": 1, "gru": 3, "gru_reset_first": 3, "lstm": 4}
GATES |= {f"{kind}+{how}": n for kind, n in GATES.items() if n > 1 for how in ("relu", "hard")}


class _Cell:
    """A kind of cell with its two functions, and their slopes in terms of their results."""

    def __init__(self, name: str) -> None:
        self.kind, self._is_hard = name.partition("+")[0], name.endswith("hard")
        self.squash = relu if name.endswith("relu") else tanh

    def gate(self, x: Tensor) -> Tensor:
        return 1 - relu(1 - relu(x * 0.2 + 0.5)) if self._is_hard else sigmoid(x)

    def through_gate(self, g: Tensor, y: Tensor) -> Tensor:
        return keep_where((y > 0) & (y < 1), g * 0.2) if self._is_hard else g * y * (1 - y)

    def through_squash(self, g: Tensor, y: Tensor) -> Tensor:
        return keep_where(y > 0, g) if self.squash is relu else g * (1 - y * y)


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


def _forward_rule(*operands: Operand, cell: str, reverse: bool) -> list[Result]:
    y, h, c = _rule(*operands, cell=cell, reverse=reverse)
    return [y, h, c, ((*y[0][:2], GATES[cell] * y[0][2]), y[1]), y, y]


def _backward_rule(gy: Operand, *operands: Operand, cell: str, reverse: bool) -> list[Result]:
    if cell not in GATES or len(gy.shape) != 3:
        raise ShapeError(f"expected a known cell and a 3-d gradient, got {cell!r} and {gy.shape}")
    steps, batch, size = gy.shape
    state, gates = (batch, size), (steps, batch, GATES[cell] * size)
    shapes = state, state, gates, gy.shape, gy.shape, (gates[2], size), (batch,)
    for operand, shape in zip(operands, shapes, strict=False):
        expect_shape("an operand", operand, shape)
    dtype = common_dtype(FLOAT, gy, *operands[:6])
    return [(gates, dtype), (gates, dtype), (state, dtype), (state, dtype)]


def _step(
    cell: _Cell, fed: Tensor, h: Tensor, c: Tensor, weights: list[Tensor], bias: Tensor
) -> tuple[Tensor, Tensor, list[Tensor], Tensor]:
    """The next states, the activated gates and the `extra` value that the gradient needs.

    `fed` is the input's share of the gates, and `weights` are transposed.
    """
    size, kind, gate, squash = h.shape[1], cell.kind, cell.gate, cell.squash
    recalled = matmul(h, weights[0])
    if kind == "lstm":
        admit, keep, candidate, emit = pieces(fed + recalled, 1, [size] * 4)
        admit, keep, candidate, emit = gate(admit), gate(keep), squash(candidate), gate(emit)
        new_c = keep * c + admit * candidate
        return emit * squash(new_c), new_c, [admit, keep, candidate, emit], c
    if GATES[kind] == 1:
        h = squash(fed + recalled)
        return h, c, [h], zeros_as(h)
    fed_gates, fed_candidate = pieces(fed, 1, [2 * size, size])
    if kind == "gru":
        recalled, extra = pieces(recalled + bias, 1, [2 * size, size])
    reset, keep = pieces(gate(fed_gates + recalled), 1, [size] * 2)
    if kind != "gru":
        extra = reset * h
    candidate = squash(
        fed_candidate + (reset * extra if kind == "gru" else matmul(extra, weights[1]))
    )
    return candidate + keep * (h - candidate), c, [reset, keep, candidate], extra


def _rows(x: Tensor) -> Tensor:
    return reshape(x, shape=(x.shape[0] * x.shape[1], x.shape[2]))


def _by_step(x: Tensor) -> list[Tensor]:
    return pieces(_rows(x), 0, [x.shape[1]] * int(x.shape[0]))


def _sequence(parts: list[Tensor], like: Tensor, width: int) -> Tensor:
    joined = concat(*parts, axis=0) if parts else zeros_as(like, (0,))
    return reshape(joined, shape=(len(parts), like.shape[1], width))


def _live(lengths: Tensor, step: int) -> Tensor:
    return reshape(lengths, shape=(lengths.shape[0], 1)) > step


def _unrolled(*operands: Tensor, cell: str, reverse: bool, keeps: bool = True) -> list[Tensor]:
    x, input_weight, hidden_weight, input_bias, hidden_bias, h, c, *lengths = operands
    steps, (batch, size) = int(x.shape[0]), h.shape
    weights, own = [transposed(hidden_weight)], _Cell(cell)
    if own.kind == "gru_reset_first":
        weights = pieces(weights[0], 1, [2 * size, size])
    # One product feeds every step. A GRU's reset gate scales its hidden bias, so that stays apart.
    bias = input_bias if own.kind == "gru" else input_bias + hidden_bias
    fed = pieces(matmul(_rows(x), transposed(input_weight)) + bias, 0, [batch] * steps)
    made = {}
    for step in reversed(range(steps)) if reverse else range(steps):
        y, new_c, gates, extra = _step(own, fed[step], h, c, weights, hidden_bias)
        kept = (concat(*gates, axis=1), h, extra) if keeps else ()
        if lengths:
            live = _live(lengths[0], step)
            y, h = keep_where(live, y), where(live, y, h)
            c = where(live, new_c, c) if own.kind == "lstm" else c
        else:
            h, c = y, new_c
        made[step] = (y, *kept)
    y, *saved = (
        _sequence([made[step][index] for step in range(steps)], x, width)
        for index, width in enumerate((size, GATES[cell] * size, size, size) if keeps else (size,))
    )
    return [y, h.clone(), c.clone(), *saved]


def _step_back(
    cell: _Cell, g: Tensor, gc: Tensor, gates: Tensor, before: Tensor, extra: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the input's and the state's shares of the gates, and of the old states."""
    size, through_gate, through_squash = g.shape[1], cell.through_gate, cell.through_squash
    if GATES[cell.kind] == 1:
        fed = through_squash(g, gates)
        return fed, fed, matmul(fed, weight), gc
    if cell.kind == "lstm":
        admit, keep, candidate, emit = pieces(gates, 1, [size] * 4)
        shown = cell.squash(keep * extra + admit * candidate)
        gc = gc + through_squash(g * emit, shown)
        fed = concat(
            through_gate(gc * candidate, admit),
            through_gate(gc * extra, keep),
            through_squash(gc * admit, candidate),
            through_gate(g * shown, emit),
            axis=1,
        )
        return fed, fed, matmul(fed, weight), gc * keep
    reset, keep, candidate = pieces(gates, 1, [size] * 3)
    of_candidate = through_squash(g * (1 - keep), candidate)
    of_keep = through_gate(g * (before - candidate), keep)
    if cell.kind == "gru":
        of_reset = through_gate(of_candidate * extra, reset)
        recalled = concat(of_reset, of_keep, of_candidate * reset, axis=1)
        fed = concat(of_reset, of_keep, of_candidate, axis=1)
        return fed, recalled, g * keep + matmul(recalled, weight), gc
    early, late = pieces(weight, 0, [2 * size, size])
    of_scaled = matmul(of_candidate, late)
    of_gates = concat(through_gate(of_scaled * before, reset), of_keep, axis=1)
    fed = concat(of_gates, of_candidate, axis=1)
    return fed, fed, g * keep + of_scaled * reset + matmul(of_gates, early), gc


def _unrolled_back(*operands: Tensor, cell: str, reverse: bool) -> list[Tensor]:
    gy, gh, gc, gates, before, extra, weight, *lengths = operands
    steps = list(zip(*map(_by_step, (gy, gates, before, extra)), strict=True))
    own, made = _Cell(cell), {}
    for step in range(len(steps)) if reverse else reversed(range(len(steps))):
        g, step_gates, step_before, step_extra = steps[step]
        *shares, new_h, new_c = _step_back(
            own, gh + g, gc, step_gates, step_before, step_extra, weight
        )
        if lengths:
            live = _live(lengths[0], step)
            shares = [keep_where(live, share) for share in shares]
            new_h, new_c = where(live, new_h, gh), where(live, new_c, gc)
        made[step], gh, gc = shares, new_h, new_c
    fed, recalled = (
        _sequence([made[step][index] for step in range(len(steps))], gy, gates.shape[2])
        for index in range(2)
    )
    return [fed, recalled, gh.clone(), gc.clone()]


class _RecurrentNode(JointNode):
    __slots__ = ("kind", "settings", "specs")

    name = "recurrent"

    def __init__(self, operands: list[Tensor], kept: Sequence[Tensor], **settings: Any) -> None:
        saved = [*operands, *kept]
        super().__init__([x._node for x in operands], list(map(buffer_of, saved)))
        self.kind = _Cell(settings["cell"]).kind
        self.settings, self.specs = settings, [(x.shape, x.dtype, x.device) for x in saved]

    def backward(self, gradient: dict[int, Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
        saved = zip(
            self.saved_buffers(), self.specs, (*self.parents, None, None, None), strict=True
        )
        *operands, gates, before, extra = [wrap(x, *spec, node) for x, spec, node in saved]
        if current.grad_enabled:
            return self._differentiable(operands, gradient)
        x, input_weight, hidden_weight, _, _, h, c, *lengths = operands
        seeds = [
            gradient[i] if i in gradient else zeros_as(y) for i, y in enumerate((before, h, c))
        ]
        fed, recalled, gh, gc = recurrent_backward.many(
            *seeds, gates, before, extra, hidden_weight, *lengths, **self.settings
        )
        fed = _rows(fed)
        recalled = _rows(recalled) if self.kind == "gru" else fed
        shares: list[Tensor | None] = [None, None, None, None, None, gh, gc]
        if needs[0]:
            shares[0] = reshape(matmul(fed, input_weight), shape=x.shape)
        if needs[1]:
            shares[1] = matmul(transposed(fed), _rows(x))
        if needs[2]:
            shares[2] = self._of_hidden_weight(transposed(recalled), _rows(before), _rows(extra))
        if needs[3] or needs[4]:
            shares[3] = of_bias = fed.sum(0)
            shares[4] = of_bias.clone() if recalled is fed else recalled.sum(0)
        return shares

    def _of_hidden_weight(self, recalled: Tensor, before: Tensor, extra: Tensor) -> Tensor:
        if self.kind != "gru_reset_first":
            return matmul(recalled, before)
        size = before.shape[1]
        early, late = slice_axis(recalled, 0, 0, 2 * size), slice_axis(recalled, 0, 2 * size, size)
        return concat(matmul(early, before), matmul(late, extra), axis=0)

    def _differentiable(
        self, operands: list[Tensor], gradient: dict[int, Tensor]
    ) -> list[Tensor | None]:
        """For a second derivative: run the steps again on the tape, and walk that."""
        fresh = [x if x._node is None else x * 1 for x in operands]
        results = _unrolled(*fresh, **self.settings, keeps=False)
        seeds = [(node, g) for i, g in gradient.items() if (node := results[i]._node) is not None]
        targets = [x._node for x in fresh if x._node is not None]
        arrived = propagate(seeds, targets, retain_graph=True, create_graph=True, boundary=True)
        return [None if x._node is None else arrived.get(x._node) for x in fresh]


def _recurrent(*given: Tensor, cell: str, reverse: bool) -> list[Tensor]:
    operands = list(map(settled, given))
    if not current.grad_enabled or all(x._node is None for x in operands):
        return _unrolled(*operands, cell=cell, reverse=reverse, keeps=False)
    with using(grad_enabled=False):
        results = list(recurrent_forward.many(*operands, cell=cell, reverse=reverse))
    joint = _RecurrentNode(operands, results[3:], cell=cell, reverse=reverse)
    return [
        wrap(buffer_of(y), y.shape, y.dtype, y.device, joint.result(index))
        for index, y in enumerate(results[:3])
    ]


recurrent = Primitive("recurrent", _rule, decomposition=_recurrent, results=3)
recurrent_forward = Primitive(
    "recurrent_forward", _forward_rule, decomposition=_unrolled, results=6
)
recurrent_backward = Primitive(
    "recurrent_backward", _backward_rule, decomposition=_unrolled_back, results=4
)
