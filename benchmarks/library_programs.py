"""Programs that reach ONNX Runtime through a library, which is not changed in any way.

Each function imports its library and fetches its files. It returns `load`, which makes the model
and returns `run`; `run(index)` handles one input, whose size depends on the index.
"""

from __future__ import annotations

import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.models import cached

Run = Callable[[int], Any]
Load = Callable[[], Run]

_PASSAGE = (
    "The ferry left the harbour before dawn, and by the time the sun had cleared the hills most of "
    "the passengers were asleep on the benches. A boy stood at the rail counting gulls. His "
    "grandmother, who had made the crossing every spring for sixty years, told him which islands "
    "had wells and which had only sheep, and why nobody landed on the last of them after October."
)
_MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def sentence(index: int, longest: int = 60) -> str:
    return " ".join(_PASSAGE.split()[: 4 + index * 37 % (longest - 3)]).rstrip(",.") + "."


def _batch(index: int) -> list[str]:
    return [sentence(index + 3 * row) for row in range(1 + index % 4)]


def sound(index: int) -> NDArray[np.float32]:
    """A few seconds at 16 kHz of something like vowels, with pauses."""
    time = np.arange(512 * (60 + index * 37 % 200)) / 16000
    pitch = 2 * np.pi * np.cumsum(120 + 30 * np.sin(5 * time)) / 16000
    formant = 700 + 400 * np.sin(9 * time)
    voice = sum(np.sin(k * pitch) / (1 + ((130 * k - formant) / 200) ** 2) for k in range(1, 25))
    noise = np.random.default_rng(index).normal(0, 0.003, len(time))
    return np.asarray(0.1 * voice * (np.sin(3 * time) > -0.3) + noise, np.float32)


def _download(repository: str, file: str) -> str:
    from huggingface_hub import hf_hub_download

    return str(hf_hub_download(repository, file))


def silero_vad() -> Load:
    import silero_vad
    import torch

    sounds = [torch.from_numpy(sound(index)) for index in range(16)]

    def load() -> Run:
        model = silero_vad.load_silero_vad(onnx=True)
        return lambda index: model.audio_forward(sounds[index % 16], 16000).numpy()

    return load


def faster_whisper_vad() -> Load:
    from faster_whisper import vad

    long = np.concatenate([sound(index) for index in range(16)])

    def load() -> Run:
        model = vad.get_vad_model()
        return lambda index: model(long[: 512 * (200 + index * 377 % 1800)].copy())

    return load


def piper() -> Load:
    import piper

    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path, config = (_download("rhasspy/piper-voices", name) for name in (file, f"{file}.json"))
    without_noise = piper.SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)

    def load() -> Run:
        voice = piper.PiperVoice.load(path, config)
        return lambda index: np.concatenate(
            [
                chunk.audio_float_array
                for chunk in voice.synthesize(sentence(index, 24), without_noise)
            ]
        )

    return load


def fastembed() -> Load:
    import fastembed
    from huggingface_hub import snapshot_download

    folder = snapshot_download(
        "Xenova/all-MiniLM-L6-v2", allow_patterns=["*.json", "onnx/model.onnx"]
    )
    description = fastembed.common.model_description
    fastembed.TextEmbedding.add_custom_model(
        "minilm",
        description.PoolingType.MEAN,
        normalization=True,
        sources=description.ModelSource(hf="Xenova/all-MiniLM-L6-v2"),
        dim=384,
    )

    def load() -> Run:
        model = fastembed.TextEmbedding("minilm", specific_model_path=folder)
        return lambda index: np.stack(list(model.embed(_batch(index))))

    return load


def kokoro(file: str = "model.onnx") -> Load:
    """The voices are random, since the model's own are not beside its files everywhere."""
    import kokoro_onnx

    path = _download("onnx-community/Kokoro-82M-v1.0-ONNX", f"onnx/{file}")
    styles = np.random.default_rng(0).normal(0, 0.1, (16, 510, 1, 256)).astype(np.float32)

    def load() -> Run:
        with tempfile.TemporaryDirectory() as folder:
            np.savez(Path(folder, "voices.npz"), voice=styles[0])
            model = kokoro_onnx.Kokoro(path, str(Path(folder, "voices.npz")))
        return lambda index: model.create(sentence(index, 10), styles[index % 16], trim=False)[0]

    return load


def _exported(name: str, repository: str, kind: str) -> Path:
    """The folder that Optimum writes, in a process that has the real ONNX Runtime."""

    def build(file: Path) -> None:
        code = (
            f"import sys; from optimum.onnxruntime import {kind} as M; "
            "M.from_pretrained(sys.argv[1], export=True).save_pretrained(sys.argv[2])"
        )
        subprocess.run([sys.executable, "-c", code, repository, file.parent], check=True)

    return cached(f"optimum-{name}", build).parent


def optimum_embeddings() -> Load:
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    folder = _exported("minilm", _MINILM, "ORTModelForFeatureExtraction")
    tokenize = functools.partial(
        AutoTokenizer.from_pretrained(_MINILM), padding=True, return_tensors="pt"
    )

    def load() -> Run:
        model = ORTModelForFeatureExtraction.from_pretrained(folder)
        return lambda index: model(**tokenize(_batch(index))).last_hidden_state.numpy()

    return load


def optimum_gpt2(use_io_binding: bool = False) -> Load:
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    folder = _exported("distilgpt2", "distilbert/distilgpt2", "ORTModelForCausalLM")
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")

    def load() -> Run:
        model = ORTModelForCausalLM.from_pretrained(folder, use_io_binding=use_io_binding)
        settings = {
            "min_new_tokens": 12,
            "max_new_tokens": 12,
            "do_sample": False,
            "pad_token_id": 0,
        }
        return lambda index: model.generate(
            **tokenizer(sentence(index), return_tensors="pt"), **settings
        ).numpy()

    return load


def optimum_whisper() -> Load:
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoFeatureExtractor

    folder = _exported("whisper", "openai/whisper-tiny", "ORTModelForSpeechSeq2Seq")
    extract = AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")
    features = extract(
        [sound(index) for index in range(4)], sampling_rate=16000, return_tensors="pt"
    )

    def load() -> Run:
        model = ORTModelForSpeechSeq2Seq.from_pretrained(folder)

        def run(index: int) -> Any:
            count = 8 + index * 5 % 16
            heard = features.input_features[index % 4][None]
            return model.generate(
                heard, min_new_tokens=count, max_new_tokens=count, language="en"
            ).numpy()

        return run

    return load


def sentence_transformers() -> Load:
    import optimum.onnxruntime.modeling  # noqa: F401  (it would be imported while loading)
    from huggingface_hub import snapshot_download
    from sentence_transformers import SentenceTransformer

    folder = snapshot_download(
        "Xenova/all-MiniLM-L6-v2", allow_patterns=["*.json", "onnx/model.onnx"]
    )

    def load() -> Run:
        settings = {"provider": "CPUExecutionProvider", "file_name": "onnx/model.onnx"}
        model = SentenceTransformer(folder, backend="onnx", device="cpu", model_kwargs=settings)
        return lambda index: model.encode(_batch(index))

    return load


PROGRAMS: dict[str, Callable[[], Load]] = {
    "faster-whisper-vad": faster_whisper_vad,
    "piper": piper,
    "fastembed": fastembed,
    "kokoro": kokoro,
    "kokoro-int8": functools.partial(kokoro, "model_quantized.onnx"),
    "silero-vad": silero_vad,
    "optimum-embeddings": optimum_embeddings,
    "optimum-gpt2": optimum_gpt2,
    "optimum-gpt2-bound": functools.partial(optimum_gpt2, use_io_binding=True),
    "optimum-whisper": optimum_whisper,
    "sentence-transformers": sentence_transformers,
}
