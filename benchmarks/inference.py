"""The inference workloads. Each takes the runtime's name, and returns the call to measure."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import models

Feed = dict[str, NDArray[Any]]


def session_class(runtime: str) -> Any:
    if runtime == "tynx":
        import tynx

        return tynx.Session
    import onnxruntime

    onnxruntime.set_default_logger_severity(3)
    return onnxruntime.InferenceSession


def make_feed(model: str, batch: int = 1, length: int = 128, seed: int = 0) -> Feed:
    """Random inputs for one of the benchmark models."""
    random = np.random.default_rng(seed)

    def normal(*shape: int) -> NDArray[np.float32]:
        return random.standard_normal(shape, np.float32)

    if model.startswith("minilm"):
        return {
            "input_ids": random.integers(1000, 30000, (batch, length)),
            "attention_mask": np.ones((batch, length), np.int64),
            "token_type_ids": np.zeros((batch, length), np.int64),
        }
    if model == "distilgpt2":
        return {"input_ids": random.integers(50257, size=(batch, length))}
    if model == "silero-vad":
        audio, state = 0.1 * normal(batch, 576), 0.1 * normal(2, batch, 128)
        return {"input": audio, "state": state, "sr": np.array(16000)}
    if model == "piper":
        return {
            "input": random.integers(3, 60, (1, length)),
            "input_lengths": np.array([length]),
            # Both noise scales are 0, which makes the voice deterministic.
            "scales": np.array([0, 1, 0], np.float32),
        }
    return {"input": normal(batch, 16) if model == "policy" else normal(batch, 3, 224, 224)}


def call(path: Path, feed: Feed, runtime: str) -> Callable[[], Any]:
    if runtime == "openvino":
        import openvino

        model = openvino.Core().read_model(path)
        model.reshape({name: list(array.shape) for name, array in feed.items()})
        compiled = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        request = compiled.create_infer_request()
        return lambda: list(request.infer(feed).values())
    session = session_class(runtime)(str(path))
    return lambda: session.run(None, feed)


def run(model: str, batch: int, runtime: str) -> Callable[[], Any]:
    return call(models.path(model), make_feed(model, batch), runtime)


def load_and_run(model: str, runtime: str) -> Callable[[], Any]:
    session, feed, path = session_class(runtime), make_feed(model), str(models.path(model))
    return lambda: session(path).run(None, feed)


def many_lengths(model: str, shortest: int, count: int, runtime: str) -> Callable[[], Any]:
    """No shape comes twice, and none was seen before the clock starts."""
    session = session_class(runtime)(str(models.path(model)))
    lengths = np.random.default_rng(0).permutation(count) + shortest
    feeds = [make_feed(model, 1, int(length), seed) for seed, length in enumerate(lengths)]
    return lambda: [session.run(None, feed)[0].reshape(-1)[:20_000].copy() for feed in feeds]


def decode(tokens: int, runtime: str) -> Callable[[], Any]:
    """Greedy decoding from a short prompt, with a key-value cache that grows at each token."""
    session = session_class(runtime)(str(models.path("distilgpt2-cached")))
    names = [info.name for info in session.get_inputs()[1:]]

    def generate() -> Any:
        ids = np.array([[464, 2106, 286, 262, 995, 318]])
        cache = [np.zeros((1, 12, 0, 64), np.float32) for _ in names]
        scores = []
        for _ in range(tokens):
            logits, *cache = session.run(
                None, {"input_ids": ids, **dict(zip(names, cache, strict=True))}
            )
            ids = logits[:, -1:].argmax(-1)
            scores.append(logits[0, -1])
        return scores

    return generate


def eager_chain(runtime: str) -> Callable[[], Any]:
    library = importlib.import_module(runtime)
    start = library.from_numpy(np.random.default_rng(0).standard_normal(16, np.float32))
    factor = library.from_numpy(np.full(16, 0.9, np.float32))

    def chain() -> Any:
        x = start
        for _ in range(25):
            x = (x * factor + start).tanh() - start
        return x

    return chain


def import_tynx() -> Callable[[], Any]:
    """NumPy is already imported, so this times only what tynx adds."""

    def import_it() -> list[Any]:
        importlib.import_module("tynx")
        return []

    return import_it
