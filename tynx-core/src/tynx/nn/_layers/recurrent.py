"""Recurrent layers and their single-step cells."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tynx._engine.tensor import Shape, Tensor
from tynx._errors import ShapeError
from tynx._ops.shapes import cat, stack
from tynx._primitives.recurrent import GATES, recurrent
from tynx._primitives.sources import zeros_as
from tynx.nn._functional.dropout import dropout, expect_probability
from tynx.nn._layers.base import Layer
from tynx.nn._layers.linear import initialise_uniformly
from tynx.nn.utils.rnn import PackedSequence, _repacked, pad_packed_sequence


def _plain_cell(nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f'expected the nonlinearity "tanh" or "relu", got {nonlinearity!r}')
    return f"rnn_{nonlinearity}"


class _Recurrent(Layer):
    _cell: str

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        super().__init__()
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias

    def _add_weights(self, suffix: str, features: int, device: str | None, dtype: Any) -> None:
        rows = GATES[self._cell] * self.hidden_size
        self._add_parameter(f"weight_ih{suffix}", (rows, features), device, dtype)
        self._add_parameter(f"weight_hh{suffix}", (rows, self.hidden_size), device, dtype)
        for name in ("bias_ih", "bias_hh"):
            self._add_parameter(name + suffix, (rows,), device, dtype, self.bias)

    def reset_parameters(self) -> None:
        """Draw the parameters again."""
        initialise_uniformly(self.hidden_size, *self.parameters())

    def extra_repr(self) -> str:
        settings = [self.input_size, self.hidden_size, super().extra_repr()]
        return ", ".join(map(str, filter(None, settings))) + ("" if self.bias else ", bias=False")

    def _expect_input(self, input: Tensor, rank: int) -> None:
        if input.ndim not in (rank, rank - 1) or input.shape[-1] != self.input_size:
            raise ShapeError(
                f"{type(self).__name__}: expected an input of {rank - 1} or {rank} dims with "
                f"{self.input_size} features, got shape {input.shape}"
            )

    def _states(self, hx: Any, shape: Shape, like: Tensor) -> list[Tensor]:
        """The hidden and the cell state. A layer without a cell state gets a stand-in."""
        name, paired = type(self).__name__, self._cell == "lstm"
        if hx is None:
            return [zeros_as(like, shape)] * 2
        if isinstance(hx, Tensor) == paired:
            wanted = "a pair (h, c)" if paired else "one Tensor"
            raise TypeError(f"{name}: expected {wanted} as the state, got {type(hx).__name__}")
        states = list(hx) if paired else [hx, zeros_as(like, shape)]
        for state in states:
            if state.shape != shape:
                raise ShapeError(f"{name}: expected a state of shape {shape}, got {state.shape}")
        return states

    def _run(self, suffix: str, x: Tensor, *state: Tensor) -> Sequence[Tensor]:
        weights = [getattr(self, name + suffix) for name in ("weight_ih", "weight_hh")]
        for name in ("bias_ih", "bias_hh"):
            bias = getattr(self, name + suffix)
            weights.append(zeros_as(x, weights[0].shape[:1]) if bias is None else bias)
        return recurrent.many(x, *weights, *state, cell=self._cell, reverse="reverse" in suffix)


class _Sequence(_Recurrent):
    _shown = ("num_layers", "batch_first", "dropout", "bidirectional")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        if num_layers < 1 or hidden_size < 1:
            raise ValueError(
                f"{type(self).__name__}: expected a positive hidden_size and num_layers, got "
                f"{hidden_size} and {num_layers}"
            )
        self.num_layers, self.batch_first = num_layers, batch_first
        self.dropout, self.bidirectional = expect_probability(dropout), bidirectional
        for layer in range(num_layers):
            features = hidden_size * (1 + bidirectional) if layer else input_size
            for suffix in self._suffixes(layer):
                self._add_weights(suffix, features, device, dtype)
        self.reset_parameters()

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def flatten_parameters(self) -> None:
        """Do nothing. PyTorch needs this only for cuDNN."""

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        """The last layer's output at every step, and each layer's and direction's last state."""
        packed = isinstance(input, PackedSequence)
        x, *lengths = pad_packed_sequence(input) if isinstance(input, PackedSequence) else (input,)
        self._expect_input(x, 3)
        single, swap = x.ndim == 2, x.ndim == 3 and self.batch_first and not packed
        x = x.unsqueeze(1) if single else x.transpose(0, 1) if swap else x
        count = self.num_layers * (1 + self.bidirectional)
        shape = (count, *(() if single else x.shape[1:2]), self.hidden_size)
        full_shape = (count, x.shape[1], self.hidden_size)
        starts = [state.reshape(full_shape).unbind() for state in self._states(hx, shape, x)]
        pending, ends = zip(*starts, strict=True), []
        for layer in range(self.num_layers):
            x = dropout(x, self.dropout, self.training) if layer else x
            runs = [self._run(end, x, *next(pending), *lengths) for end in self._suffixes(layer)]
            x = cat([run[0] for run in runs], 2) if self.bidirectional else runs[0][0]
            ends += runs
        kept = (1, 2) if self._cell == "lstm" else (1,)
        states = [stack([run[index] for run in ends]).reshape(shape) for index in kept]
        state = tuple(states) if self._cell == "lstm" else states[0]
        if isinstance(input, PackedSequence):
            return _repacked(x, input), state
        return x.squeeze(1) if single else x.transpose(0, 1) if swap else x, state


class RNN(_Sequence):
    """A stack of Elman networks: `h = f(W x + U h + b)`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._cell, self.nonlinearity = _plain_cell(nonlinearity), nonlinearity
        super().__init__(input_size, hidden_size, num_layers, *args, **kwargs)


class GRU(_Sequence):
    """A stack of gated recurrent units."""

    _cell = "gru"


class LSTM(_Sequence):
    """A stack of long short-term memories. Its state is the pair (h, c)."""

    _cell = "lstm"


class _Cell(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_weights("", input_size, device, dtype)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        self._expect_input(input, 2)
        shape = (*input.shape[:-1], self.hidden_size)
        batch = input.shape[0] if input.ndim == 2 else 1
        states = (x.reshape(batch, self.hidden_size) for x in self._states(hx, shape, input))
        _, h, c = self._run("", input.reshape(1, batch, self.input_size), *states)
        if input.ndim == 1:
            h, c = h.squeeze(0), c.squeeze(0)
        return (h, c) if self._cell == "lstm" else h


class RNNCell(_Cell):
    """One step of `RNN`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        self._cell, self.nonlinearity = _plain_cell(nonlinearity), nonlinearity
        super().__init__(input_size, hidden_size, bias, device, dtype)


class GRUCell(_Cell):
    """One step of `GRU`."""

    _cell = "gru"


class LSTMCell(_Cell):
    """One step of `LSTM`."""

    _cell = "lstm"
