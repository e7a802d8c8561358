"""Real models against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest

import tynx
from benchmarks import inference, models
from benchmarks.inference import make_feed
from benchmarks.measure import relative_error


def sessions(name):
    path = str(models.path(name))
    return tynx.Session(path), onnxruntime.InferenceSession(path)


def trace_count(session):
    return session._whole.runner.only_segment.trace_count


@pytest.mark.parametrize("name", ["resnet18", "resnet18-torchscript"])
def test_resnet18_from_either_exporter(name):
    ours, theirs = sessions(name)
    for batch in (1, 3):
        feed = make_feed(name, batch)
        (actual,), (expected,) = ours.run(None, feed), theirs.run(None, feed)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)
        np.testing.assert_array_equal(actual.argmax(1), expected.argmax(1))


def test_minilm_at_many_sizes_from_one_trace():
    ours, theirs = sessions("minilm")
    for count, (batch, length) in enumerate([(2, 7), (3, 11), (1, 128), (4, 33), (1, 1), (5, 5)]):
        feed = make_feed("minilm", batch, length)
        feed["attention_mask"][1:, length // 2 + 1 :] = 0
        assert relative_error(ours.run(None, feed)[0], theirs.run(None, feed)[0]) < 1e-5
        if count == 1:
            assert trace_count(ours) == 1


@pytest.mark.parametrize(
    ("name", "sizes", "tolerance"),
    [
        ("policy", [(1, 0), (9, 0)], 1e-5),
        ("mobilenetv2", [(1, 0), (2, 0)], 1e-3),
        ("distilgpt2", [(2, 9), (1, 20)], 1e-5),
        ("piper", [(1, 21), (1, 30), (1, 3)], 1e-3),
    ],
)
def test_matches_onnx_runtime(name, sizes, tolerance):
    ours, theirs = sessions(name)
    for batch, length in sizes:
        feed = make_feed(name, batch, length)
        assert relative_error(ours.run(None, feed)[0], theirs.run(None, feed)[0]) < tolerance


@pytest.mark.parametrize(("rate", "samples"), [(16000, 576), (8000, 288)])
def test_silero_carries_its_state(rate, samples):
    streams = []
    for session in sessions("silero-vad"):
        state, stream = np.zeros((2, 2, 128), np.float32), []
        for seed in range(5):
            audio = make_feed("silero-vad", 2, seed=seed)["input"][:, :samples]
            speech, state = session.run(
                None, {"input": audio, "state": state, "sr": np.array(rate)}
            )
            stream += [speech, state]
        streams.append(stream)
    assert max(map(relative_error, *streams)) < 1e-4


def test_decoding_with_a_cache():
    ours, theirs = (inference.decode(6, runtime)() for runtime in ("tynx", "onnxruntime"))
    assert max(map(relative_error, ours, theirs)) < 1e-5


def test_int8_minilm_is_as_close_to_float32_as_in_onnx_runtime():
    feed = make_feed("minilm", 2, 64)
    (exact,) = onnxruntime.InferenceSession(models.path("minilm")).run(None, feed)
    ours, theirs = (relative_error(s.run(None, feed)[0], exact) for s in sessions("minilm-int8"))
    assert ours <= 1.5 * theirs
