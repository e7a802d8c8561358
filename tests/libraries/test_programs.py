"""Libraries, unmodified, give on `tynx.ort` what they give on ONNX Runtime.

`-k light` needs only small downloads. `-k torch` needs the environment that has PyTorch.
"""

import numpy as np
import pytest

from benchmarks import libraries

KINDS = dict.fromkeys(("faster-whisper-vad", "piper", "fastembed"), "light")
KINDS |= dict.fromkeys(("kokoro", "kokoro-int8"), "heavy")


@pytest.mark.parametrize(
    "name", libraries.PROGRAMS, ids=lambda name: f"{KINDS.get(name, 'torch')}-{name}"
)
def test_a_library_gives_the_same_results(name):
    ours, theirs = (libraries.outcome(name, each, 3).results for each in ("tynx", "onnxruntime"))
    assert [libraries.disagreement(name, *pair) for pair in zip(ours, theirs, strict=True)] == [
        None
    ] * 3
    assert all(np.ptp(result) > 0 for result in ours)


def test_heavy_kokoro_speaks_in_voices_whose_source_has_constant_frames():
    from huggingface_hub import hf_hub_download

    import tynx

    repository = "onnx-community/Kokoro-82M-v1.0-ONNX"
    session = tynx.Session(hf_hub_download(repository, "onnx/model_quantized.onnx"))
    for seed, spread in ((0, 0.1), (4, 0.5)):
        random = np.random.default_rng(seed)
        feed = {"input_ids": np.array([[0, *random.integers(43, 150, 10), 0]]), "speed": [1.0]}
        (audio,) = session.run(
            None, feed | {"style": random.normal(0, spread, (1, 256)).astype("f")}
        )
        assert np.isfinite(audio).all() and audio.std() > 1e-3
