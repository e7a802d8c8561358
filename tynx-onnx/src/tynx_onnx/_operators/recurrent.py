"""RNN, GRU and LSTM.

The usual cells are the `recurrent` primitive. Other activations, clipping, peepholes and coupled
gates are unrolled here.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from tynx import Tensor
from tynx.extend.arrays import keep_where, slice_axis, transposed, zeros_as
from tynx.extend.primitives import concat, recurrent, where
from tynx_onnx._operators import activations, legacy
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators.common import along, clamped, expect_rank, permuted, reshaped
from tynx_onnx._operators.indexing import checked
from tynx_onnx._operators.shapes import pieces

# The schema of GRU's first version misspells its default.
Direction = Literal["forward", "reverse", "bidirectional", "foward"]
_Activation = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "relu": activations.relu,
    "tanh": activations.tanh,
    "sigmoid": activations.sigmoid,
    "affine": legacy.affine,
    "leakyrelu": activations.leaky_relu,
    "thresholdedrelu": activations.thresholded_relu,
    "scaledtanh": legacy.scaled_tanh,
    "hardsigmoid": activations.hard_sigmoid,
    "elu": activations.elu,
    "softsign": activations.softsign,
    "softplus": activations.softplus,
}
_USUAL = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
# Where each of the primitive's gates is in ONNX's order.
_GATE_ORDER = {"RNN": (0,), "GRU": (1, 0, 2), "LSTM": (0, 2, 3, 1)}


def _functions(names: list[str], alphas: list[float], betas: list[float]) -> list[_Activation]:
    """Each activation that has an alpha or a beta takes the next one in the list."""
    given = {"alpha": list(alphas), "beta": list(betas)}
    functions: list[_Activation] = []
    for name in names:
        if name not in _ACTIVATIONS:
            raise ValueError(f"expected an activation among {list(_ACTIVATIONS)}, got {name!r}")
        takes = inspect.signature(_ACTIVATIONS[name]).parameters
        settings = {key: values.pop(0) for key, values in given.items() if values and key in takes}
        functions.append(partial(_ACTIVATIONS[name], **settings))
    return functions


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer."""

    kind: str
    input_weight: Tensor
    hidden_weight: Tensor
    input_bias: Tensor
    hidden_bias: Tensor
    peepholes: Tensor | None
    names: list[str]
    functions: list[_Activation]
    clip: float | None
    variant: bool
    """GRU's `linear_before_reset`, or LSTM's `input_forget`."""

    @property
    def primitive_name(self) -> str | None:
        if self.clip is not None or self.peepholes is not None:
            return None
        if self.kind == "RNN":
            return f"rnn_{self.names[0]}" if self.names[0] in ("tanh", "relu") else None
        if self.names != _USUAL[self.kind]:
            return None
        if self.kind == "GRU":
            return "gru" if self.variant else "gru_reset_first"
        return None if self.variant else "lstm"

    def gates(self, x: Tensor, axis: int) -> list[Tensor]:
        return pieces(x, [self.hidden_weight.shape[1]] * len(_GATE_ORDER[self.kind]), axis)

    def reordered(self, x: Tensor) -> Tensor:
        gates = self.gates(x, 0)
        return concat(*(gates[index] for index in _GATE_ORDER[self.kind]), axis=0)

    def activated(self, function: int, x: Tensor) -> Tensor:
        return self.functions[function](
            x if self.clip is None else clamped(x, -self.clip, self.clip)
        )

    def step(self, fed: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        """The next states. `fed` is the input's share of the gates."""
        recalled = h @ transposed(self.hidden_weight) + self.hidden_bias
        if self.kind == "RNN":
            return self.activated(0, fed + recalled), c
        if self.kind == "GRU":
            keep, reset = (self.activated(0, gate) for gate in self.gates(fed + recalled, 1)[:2])
            if self.variant:
                memory = reset * self.gates(recalled, 1)[2]
            else:
                weight, bias = (self.gates(x, 0)[2] for x in (self.hidden_weight, self.hidden_bias))
                memory = (reset * h) @ transposed(weight) + bias
            return (1 - keep) * self.activated(1, self.gates(fed, 1)[2] + memory) + keep * h, c
        admit, emit, keep, candidate = self.gates(fed + recalled, 1)
        peeps = None if self.peepholes is None else pieces(self.peepholes, [c.shape[1]] * 3, 0)
        if peeps:
            admit, keep = admit + peeps[0] * c, keep + peeps[2] * c
        admit = self.activated(0, admit)
        keep = 1 - admit if self.variant else self.activated(0, keep)
        c = keep * c + admit * self.activated(1, candidate)
        return self.activated(0, emit + peeps[1] * c if peeps else emit) * self.functions[2](c), c

    def run(
        self, x: Tensor, h: Tensor, c: Tensor, lengths: Tensor | None, reverse: bool
    ) -> Sequence[Tensor]:
        if (name := self.primitive_name) is not None:
            weights = self.input_weight, self.hidden_weight, self.input_bias, self.hidden_bias
            operands = (
                x,
                *map(self.reordered, weights),
                h,
                c,
                *([] if lengths is None else [lengths]),
            )
            return recurrent.many(*operands, cell=name, reverse=reverse)
        fed = pieces(x @ transposed(self.input_weight) + self.input_bias, [1] * int(x.shape[0]), 0)
        steps, outputs = range(x.shape[0]), []
        for step in steps[::-1] if reverse else steps:
            output, new_c = self.step(fed[step][0], h, c)
            if lengths is None:
                h, c = output, new_c
            else:
                live = along(lengths, 0, 2) > step
                h, c, output = (
                    where(live, output, h),
                    where(live, new_c, c),
                    keep_where(live, output),
                )
            outputs.append(reshaped(output, 1, *h.shape))
        outputs = outputs[::-1] if reverse else outputs
        return concat(zeros_as(h, (0, *h.shape)), *outputs, axis=0), h, c


def _layer(kind: str) -> Callable[..., tuple[Tensor, ...]]:
    def lowering(
        x: Tensor,
        w: Tensor,
        r: Tensor,
        b: Tensor | None = None,
        sequence_lens: Tensor | None = None,
        initial_h: Tensor | None = None,
        initial_c: Tensor | None = None,
        peepholes: Tensor | None = None,
        *,
        activation_alpha: list[float] | None = None,
        activation_beta: list[float] | None = None,
        activations: list[str] | None = None,
        clip: float | None = None,
        direction: Direction = "forward",
        hidden_size: int | None = None,
        input_forget: int = 0,
        layout: Literal[0, 1] = 0,
        linear_before_reset: int = 0,
    ) -> tuple[Tensor, ...]:
        for name, operand in (("X", x), ("W", w), ("R", r)):
            expect_rank(name, operand, 3)
        states = [initial_h, initial_c]
        if layout:
            x, states = (
                permuted(x, 1, 0, 2),
                [s if s is None else permuted(s, 1, 0, 2) for s in states],
            )
        directions, size = 1 + (direction == "bidirectional"), hidden_size or r.shape[2]
        rows, state_shape = len(_GATE_ORDER[kind]) * size, (directions, x.shape[1], size)
        h, c = (zeros_as(x, state_shape) if state is None else state for state in states)
        b = zeros_as(w, (directions, 2 * rows)) if b is None else b
        for name, operand, shape in (
            ("W", w, (directions, rows, x.shape[2])),
            ("R", r, (directions, rows, size)),
            ("B", b, (directions, 2 * rows)),
            ("initial_h", h, state_shape),
            ("initial_c", c, state_shape),
        ):
            if operand.shape != shape:
                raise ValueError(
                    f"expected {name} of shape {list(shape)}, got {list(operand.shape)}"
                )
        lengths = None if sequence_lens is None else checked(sequence_lens.long(), x.shape[0] + 1)

        each = len(_USUAL[kind])
        names = [name.lower() for name in activations or _USUAL[kind] * directions]
        if len(names) < each * directions:
            raise ValueError(f"expected {each * directions} activations, got {activations}")
        functions = _functions(names, activation_alpha or [], activation_beta or [])
        results = []
        for index in range(directions):
            own = slice(index * each, (index + 1) * each)
            biases = pieces(_of_direction(b, index), [rows, rows], 0)
            cell = _Cell(
                kind,
                _of_direction(w, index),
                _of_direction(r, index),
                biases[0],
                biases[1],
                None if peepholes is None else _of_direction(peepholes, index),
                names[own],
                functions[own],
                clip,
                bool(linear_before_reset if kind == "GRU" else input_forget),
            )
            reverse = index == 1 or direction == "reverse"
            results.append(
                cell.run(x, _of_direction(h, index), _of_direction(c, index), lengths, reverse)
            )

        y = _stacked([result[0] for result in results], 1)
        h, c = (_stacked([result[state] for result in results], 0) for state in (1, 2))
        if layout:
            return permuted(y, 2, 0, 1, 3), permuted(h, 1, 0, 2), permuted(c, 1, 0, 2)
        return y, h, c

    return lowering


def _of_direction(x: Tensor, index: int) -> Tensor:
    return reshaped(x if x.shape[0] == 1 else slice_axis(x, 0, index, 1), *x.shape[1:])


def _stacked(parts: list[Tensor], axis: int) -> Tensor:
    parts = [reshaped(part, *part.shape[:axis], 1, *part.shape[axis:]) for part in parts]
    return parts[0] if len(parts) == 1 else concat(*parts, axis=axis)


lowers("RNN", ignores=("output_sequence",))(_layer("RNN"))
lowers("GRU", ignores=("output_sequence",))(_layer("GRU"))
lstm = lowers("LSTM", ignores=("output_sequence",))(_layer("LSTM"))
