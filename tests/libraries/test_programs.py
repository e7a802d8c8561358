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


def test_heavy_kokoro_matches_onnx_runtime_up_to_where_it_takes_phases():
    import onnx
    import onnxruntime
    from huggingface_hub import hf_hub_download

    import tynx
    from benchmarks.measure import relative_error

    model = onnx.load(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    limits = {"STFT": 1e-2, "ups.0/ConvTranspose": 1e-4}
    names = [f"/decoder/decoder/generator/{name}_output_0" for name in limits]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    random = np.random.default_rng(0)
    feed = {"input_ids": np.array([[0, *random.integers(43, 150, 8), 0]]), "speed": np.ones(1, "f")}
    feed["style"] = random.normal(0, 0.1, (1, 256)).astype("f")
    ours, theirs = (
        runtime(model.SerializeToString()).run(names, feed)
        for runtime in (tynx.Session, onnxruntime.InferenceSession)
    )
    for got, expected, limit in zip(ours, theirs, limits.values(), strict=True):
        assert relative_error(got, expected) < limit
