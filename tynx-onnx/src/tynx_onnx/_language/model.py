"""A causal language model that generates, and that trains."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

import tynx
from tynx import Tensor
from tynx.extend import DTypeError, ShapeError, watch_writes
from tynx.nn import Module
from tynx_onnx._language.decoding import EMPTY, Cache, Decoder
from tynx_onnx._language.folder import Folder
from tynx_onnx._language.network import Network
from tynx_onnx._language.sampling import Sampler
from tynx_onnx._language.text import Messages, Tokenizer
from tynx_onnx._runtime.session import Session
from tynx_onnx._training import modes
from tynx_onnx._training.loading import load
from tynx_onnx._training.model import Model

_TOKENS_KEPT = 1024
"""For more tokens than this, backward computes the layers' activations again."""


class _Prepared:
    """What was built for the model as it is now, and the cache of the last generation."""

    def __init__(self) -> None:
        self.networks: dict[bool, tuple[object, Network]] = {}
        self.decoder: tuple[Network, Decoder] | None = None
        self.memory: tuple[Decoder, Callable[[], bool], list[int], Cache] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class LanguageModel(Module):
    """A causal language model, from a folder that GenAI's builder or Optimum wrote.

    `source` may also be one ONNX file of such a folder, or a `Session` or `Model`, which has no
    tokenizer and no stop tokens. `trainable` and `backend` are those of `tynx.load`.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | Session | Model,
        *,
        trainable: bool | str | Iterable[str] | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        self.training = False
        self._prepared = _Prepared()
        self._folder: Folder | None = None
        self._continuation: Session | None = None
        self.model: Session | Model
        """The ONNX model itself."""
        if isinstance(source, Session | Model):
            if trainable is not None or backend is not None:
                raise TypeError(
                    f"LanguageModel: a {type(source).__name__} is loaded already; pass trainable= "
                    "and backend= to tynx.load, or give the folder here"
                )
            self.model = source
        else:
            self._folder = folder = Folder(source)
            options: dict[str, Any] = {"trainable": trainable, "backend": backend}
            self.model = load(folder.model_file, **options)
            if isinstance(self.model, Session) and folder.continuation_file is not None:
                self._continuation = Session(folder.continuation_file, backend=backend)
        declared = self._folder.context_length if self._folder else None
        limits = filter(None, [declared, self._network(False).position_count])
        self.context_length: int | None = min(limits, default=None)
        """The most tokens that it can read, if the folder or the graph says."""
        self.stop_tokens: tuple[int, ...] = self._folder.stop_tokens if self._folder else ()
        """The tokens that end generation by default."""

    def _network(self, training: bool) -> Network:
        model, networks = self.model, self._prepared.networks
        binding: Any = model._bound() if isinstance(model, Model) else model
        if training not in networks or networks[training][0] is not binding:
            if isinstance(model, Model):
                imported = model._imported
                buffers = {key for key, role in model._roles.items() if role.kind == "buffer"}
                graph = modes.in_mode(imported.graph, training, buffers, imported.stored)
                network = Network(graph, binding.weights, imported.interface, model._simplify)
            else:
                network = _network_of(model)
            networks[training] = binding, network
        return networks[training][1]

    def _expect_to_fit(self, count: int) -> None:
        if self.context_length is not None and count > self.context_length:
            raise ValueError(
                f"expected at most {self.context_length} tokens, the model's context; got {count}"
            )

    # Logits

    def forward(self, input_ids: Any, attention_mask: Any = None) -> Tensor:
        """The logits `[batch, length, vocabulary]`, which gradients pass through.

        The mask is 0 at padding, on either side. The logits there mean nothing.
        """
        return self._logits(self._hidden_states(input_ids, attention_mask))

    def _logits(self, hidden_states: Tensor) -> Tensor:
        return self._network(self._is_training).logits(hidden_states)

    @property
    def _is_training(self) -> bool:
        return isinstance(self.model, Model) and self.model.training

    def _hidden_states(self, input_ids: Any, attention_mask: Any = None) -> Tensor:
        network = self._network(self._is_training)
        ids = tynx.as_tensor(input_ids, device=network.device)
        if ids.ndim != 2 or 0 in ids.shape:
            raise ShapeError(f"expected input_ids of shape [batch, length], got {list(ids.shape)}")
        if ids.dtype.is_floating_point:
            raise DTypeError(f"expected input_ids of integers, got {ids.dtype}")
        self._expect_to_fit(ids.shape[1])
        recomputes = tynx.is_grad_enabled() and ids.shape[0] * ids.shape[1] > _TOKENS_KEPT
        if attention_mask is None:
            return network.hidden_states(ids, recomputes)
        real = tynx.as_tensor(attention_mask, device=network.device) != 0
        if real.shape != ids.shape:
            raise ShapeError(
                f"expected an attention_mask of shape {list(ids.shape)}, got {list(real.shape)}"
            )
        # With the padding moved to the end, no token sees it, whatever the model does with a mask.
        counts, gaps = real.long().cumsum(1), (~real).long().cumsum(1)
        places = tynx.where(real, counts, counts[:, -1:] + gaps) - 1
        packed = tynx.zeros_like(places).scatter(1, places, tynx.where(real, ids.long(), 0))
        states = network.hidden_states(packed, recomputes)
        return states.gather(1, places.unsqueeze(2).expand(states.shape))

    # Generating

    def generate(
        self,
        input_ids: Any,
        max_new_tokens: int | None = 64,
        *,
        stop_tokens: Iterable[int] | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
    ) -> Iterator[int]:
        """The tokens that follow one sequence, as they come. Without a temperature, the likeliest.

        It ends before a stop token, after `max_new_tokens`, or when the context is full. What the
        prompt shares with the last call's tokens is not computed again.
        """
        tokens = self._prompt(input_ids)
        if max_new_tokens is not None and not (
            isinstance(max_new_tokens, Integral) and max_new_tokens >= 0
        ):
            raise ValueError(
                f"generate: expected max_new_tokens of 0 or more, got {max_new_tokens!r}"
            )
        sampler = Sampler(tokens, temperature, top_k, top_p, repetition_penalty, seed)
        stops = _integers("stop_tokens", self.stop_tokens if stop_tokens is None else stop_tokens)
        room = self.context_length + 1 - len(tokens) if self.context_length else 2**62
        count = room if max_new_tokens is None else min(room, max_new_tokens)
        return self._generated(tokens, count, set(stops.ravel().tolist()), sampler)

    def _prompt(self, input_ids: Any) -> list[int]:
        ids = _integers("input_ids", input_ids)
        if not ids.size or ids.shape not in ((ids.size,), (1, ids.size)):
            raise ShapeError(
                f"generate: expected one sequence of tokens, got shape {list(ids.shape)}"
            )
        self._expect_to_fit(ids.size)
        size = self._network(False).wiring.vocabulary
        if (outside := ids[(ids < 0) | (ids >= (size or np.inf))]).size:
            last = "" if size is None else f" to {size - 1}"
            raise ValueError(f"generate: expected token ids from 0{last}, got {outside[0]}")
        return list(ids.ravel().tolist())

    def _decoder(self) -> Decoder:
        network, known = self._network(False), self._prepared.decoder
        if known is None or known[0] is not network:
            later = self._continuation and _network_of(self._continuation)
            known = network, Decoder(network, later or network.merged_continuation())
            self._prepared.decoder = known
        return known[1]

    def _generated(
        self, tokens: list[int], count: int, stops: Collection[int], sampler: Sampler
    ) -> Iterator[int]:
        decoder, prepared, cache = self._decoder(), self._prepared, EMPTY
        has_changed = watch_writes([*self.parameters(), *self.buffers()])
        memory, prepared.memory = prepared.memory, None
        if memory is not None and memory[0] is decoder and not memory[1]():
            cache = decoder.reused(memory[3], memory[2], tokens)
        del memory
        for _ in range(count):
            token, cache = decoder.next_token(tokens, cache, sampler)
            prepared.memory = decoder, has_changed, tokens, cache
            if token in stops:
                return
            tokens.append(token)
            yield token

    # Text

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        if self._folder is None:
            raise ValueError(
                f"this LanguageModel was made from a {type(self.model).__name__}, so it has no "
                "tokenizer; give it the model's folder"
            )
        return Tokenizer(self._folder)

    def encode(self, text: str | Messages) -> list[int]:
        """The tokens of a text, or of a chat up to where the assistant starts its next answer."""
        if isinstance(text, str):
            return self._tokenizer.encode(text)
        return self._tokenizer.encode(self._tokenizer.render(text, asking=True), framed=False)

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of these tokens, without the special ones."""
        return self._tokenizer.decode(map(int, tokens))

    def chat(
        self, messages: str | Messages, max_new_tokens: int | None = 512, **options: Any
    ) -> Iterator[str]:
        """The pieces of the assistant's next answer, as they come. `options` go to `generate`.

        `messages` is what the user says, or a list of dicts with a "role" and a "content".
        """
        chat = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        options.setdefault("stop_tokens", {*self.stop_tokens, *self._tokenizer.stop_tokens})
        return self._tokenizer.pieces(self.generate(self.encode(chat), max_new_tokens, **options))

    # Storing

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder like the one that it came from, with the present weights and adapters."""
        source, model, target = self._folder, self.model, Path(folder)
        if source is None and isinstance(model, Session):
            raise TypeError("a Session cannot be saved; give LanguageModel the folder or a Model")
        if target.exists() and not target.is_dir():
            raise NotADirectoryError(f"expected a folder to save to, got the file {str(target)!r}")
        name = source.model_file.relative_to(source.path) if source else Path("model.onnx")
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(model, Model):
            model.save(target / name)
        elif source is not None:  # A Session's weights are still those of its files.
            for path in filter(None, [source.model_file, source.continuation_file]):
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "some weights of .* cannot be trained")
                    copy = Model(path, ())
                copy.save(target / path.relative_to(source.path))
        if source is not None:
            source.copy_companions(target)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tokenizer"}

    def extra_repr(self) -> str:
        return f"context_length={self.context_length}"


def _network_of(session: Session) -> Network:
    runner = session._whole.runner
    options = session._simplify, session._precision
    return Network(runner.graph, runner.weights, session._interface, *options)


def _integers(what: str, values: Any) -> Any:
    if isinstance(values, Tensor):
        values = values.detach().numpy()
    is_plain = isinstance(values, str | Integral | np.ndarray)
    array = np.asarray(values if is_plain else list(values))
    if array.size and array.dtype.kind not in "iu":
        got = "text; encode it first" if array.dtype.kind == "U" else array.dtype
        raise TypeError(f"generate: expected {what} to be integers, got {got}")
    return array
