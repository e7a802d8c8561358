"""`tynx.onnx.quantize`, with ONNX Runtime as the judge of every file and as the rival."""

import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

import tynx
from support.quantizable import (
    MODELS,
    answers,
    change_weight,
    cnn,
    distance,
    error_of,
    feeds_from,
    language,
    mlp,
    related,
    weight,
)
from support.small_models import model, node, normal, ort_session
from tynx.onnx import quantize

# Rounding 4-bit weights costs about 8% a layer, 8 bits about 1%, and 16 bits 0.02%.
ERRORS = {"int8": 0.04, "int8-dynamic": 0.03, "int4": 0.2, "float16": 1e-3}
SIZES = {"int8": 0.42, "int8-dynamic": 0.38, "int4": 0.3, "float16": 0.54}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "small.onnx"


def op_counts(path):
    return Counter(each.op_type for each in onnx.load(path).graph.node)


def optimised(path, saved=""):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(saved)
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(path, options)


@pytest.mark.parametrize("to", ERRORS)
@pytest.mark.parametrize("name", MODELS)
def test_a_file_is_valid_small_and_close_in_both_runtimes(name, to, out):
    proto, feed = MODELS[name]()
    before = proto.SerializeToString()
    quantize(proto, out, to, feeds_from(feed, 8))
    assert proto.SerializeToString() == before
    onnx.checker.check_model(out, full_check=True)
    assert list(onnx.load(out).graph.output) == list(proto.graph.output)
    if to != "int4" or name not in ("cnn", "assorted"):  # There it leaves most weights alone.
        assert out.stat().st_size < SIZES[to] * len(before)
    fresh = feeds_from(feed, 4, start=100)
    exact = answers(ort_session(proto), fresh)
    sessions = [ort_session(out), tynx.Session(out)]
    if name != "scattered":  # ONNX Runtime's exact kernels refuse a weight that is used twice.
        sessions.append(optimised(out))
    for session in sessions:
        assert 0 < distance(answers(session, fresh), exact) < ERRORS[to]


@pytest.mark.parametrize("to", ["int8-dynamic", "int4"])
def test_a_float16_model_keeps_its_types(to, out):
    proto, feed = mlp(dtype="float16")
    quantize(proto, out, to, feeds_from(feed))
    onnx.checker.check_model(out, full_check=True)
    assert error_of(out, proto, feed) < ERRORS[to]


class Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize(
    ("name", "to"), [("cnn", "int8"), ("mlp", "int8"), ("mlp", "int8-dynamic")]
)
def test_a_file_is_as_small_and_as_close_as_onnx_runtimes(name, to, out, tmp_path):
    (proto, feed), theirs = MODELS[name](), tmp_path / "theirs.onnx"
    onnx.save(proto, theirs)
    if to == "int8":
        quantization.quantize_static(theirs, theirs, Reader(feeds_from(feed)), per_channel=True)
    else:
        quantization.quantize_dynamic(theirs, theirs, per_channel=True)
    quantize(proto, out, to, feeds_from(feed))
    assert out.stat().st_size <= theirs.stat().st_size
    assert error_of(out, proto, feed) < error_of(theirs, proto, feed)


def test_a_convolutional_network_stays_in_integers_from_end_to_end(out, tmp_path):
    proto, feed = cnn()
    quantize(proto, out, "int8", feeds_from(feed))
    optimised(out, tmp_path / "fused.onnx")
    counts = op_counts(tmp_path / "fused.onnx")
    assert (counts["QLinearConv"], counts["QLinearAdd"], counts["QGemm"]) == (3, 1, 1)
    assert (counts["QuantizeLinear"], counts["DequantizeLinear"]) == (1, 0)


def test_data_corrects_the_rounding_and_a_single_row_does_no_harm(out):
    proto, feed = mlp()

    def error(calibration):
        quantize(proto, out, "int4", calibration)
        return error_of(out, proto, feed)

    plain = error(None)
    assert error(feeds_from(feed)) < 0.6 * plain
    assert error([{"x": feed(0)["x"][:1]}]) < 1.05 * plain


def chain(layers=6):
    nodes = [node("MatMul", f"x{i} w{i}", f"x{i + 1}", name=f"layer{i}") for i in range(layers)]
    weights = {f"w{i}": np.linalg.qr(normal(64, 64, seed=i))[0] for i in range(layers)}
    proto = model(nodes, {"x0": ["n", 64]}, {f"x{layers}": ["n", 64]}, weights)
    return proto, lambda seed: {"x0": normal(32, 64, seed=seed)}


@pytest.mark.parametrize("to", ["int8", "int8-dynamic"])
def test_only_the_layer_after_an_outlying_channel_is_left_in_float(to, out):
    proto, feed = chain()
    quantize(proto, out, to, feeds_from(feed))
    rounder = "QuantizeLinear" if to == "int8" else "DynamicQuantizeLinear"
    assert op_counts(out)[rounder] == 6

    change_weight(proto, "w2", lambda w: np.multiply(w[:, 0], 300, out=w[:, 0]))
    change_weight(proto, "w3", lambda w: w[0].fill(0))
    quantize(proto, out, to, feeds_from(feed))
    rounded = [each.input[0] for each in onnx.load(out).graph.node if each.op_type == rounder]
    assert rounded == ["x0", "x1", "x2", "x4", "x5"]
    assert error_of(out, proto, feed) < 0.04
    assert out.stat().st_size < 0.35 * proto.ByteSize()


def test_a_small_weight_that_rounds_badly_is_left_in_float(out):
    # The inputs' scales differ by a thousand, and the first layer's weights make up for it.
    units = np.geomspace(1, 1000, 8).astype(np.float32)
    nodes = [node("MatMul", "x first", "a"), node("MatMul", "a second", "b")]
    weights = {"first": weight(8, 8) / units[:, None], "second": weight(8, 4096)}
    proto = model(nodes, {"x": ["n", 8]}, {"b": ["n", 4096]}, weights)

    def feed(seed):
        return {"x": normal(16, 8, seed=seed) * units}

    quantize(proto, out, "int8", feeds_from(feed))
    stored = {tensor.name for tensor in onnx.load(out).graph.initializer}
    assert {"first", "second_quantized"} <= stored
    assert error_of(out, proto, feed) < 0.02


@pytest.mark.parametrize("to", ERRORS)
def test_named_layers_are_kept_in_float(to, out):
    proto, feed = chain()
    quantize(proto, out, to, feeds_from(feed, 4), keep_float=["w1", "layer[45]"])
    stored = {tensor.name for tensor in onnx.load(out).graph.initializer}
    assert stored & {f"w{i}" for i in range(6)} == {"w1", "w4", "w5"}
    assert error_of(out, proto, feed) < ERRORS[to]


def test_dead_channels_keep_their_biases(out):
    proto, feed = mlp()
    change_weight(proto, "third", lambda w: np.multiply(w[:, :20], 1e-12, out=w[:, :20]))
    change_weight(proto, "third", lambda w: w[:, 20:30].fill(0))
    quantize(proto, out, "int8", feeds_from(feed))
    (got,), (expected,) = (x.run(None, feed(50)) for x in (optimised(out), ort_session(proto)))
    np.testing.assert_allclose(got[:, :30], expected[:, :30], atol=1e-4)


def test_an_input_that_calibration_left_at_zero_is_not_rounded(out):
    nodes = [node("MatMul", "x w", "a"), node("MatMul", "state v", "b"), node("Add", "a b", "y")]
    weights = {"w": weight(64, 64), "v": weight(64, 64, seed=1)}
    proto = model(nodes, {"x": [8, 64], "state": [8, 64]}, {"y": [8, 64]}, weights)

    def feed(seed):
        return {"x": related(seed, 8, 64), "state": normal(8, 64) * np.float32(seed >= 100)}

    quantize(proto, out, "int8", feeds_from(feed))
    assert error_of(out, proto, feed) < 0.02


def test_float16_leaves_what_it_cannot_hold(out):
    weights = {
        "ordinary": normal(200),
        "huge": normal(200) * 1e6,
        "tiny": normal(200) * 1e-8,
        "indices": np.arange(2000, 2200, dtype=np.float32),
    }
    proto = model([node("Sum", ["x", *weights], "y")], {"x": [200]}, {"y": [200]}, weights)
    quantize(proto, out, "float16")
    kinds = {tensor.name: tensor.data_type for tensor in onnx.load(out).graph.initializer}
    assert kinds == {"ordinary_half": 10, "huge": 1, "tiny": 1, "indices": 1}


@pytest.mark.parametrize("is_flipped", [False, True])
def test_a_tied_head_is_stored_once(is_flipped, out):
    proto, _ = language(is_flipped=is_flipped)
    for to in ("int8-dynamic", "int4"):
        quantize(proto, out, to)
        sizes = [len(tensor.raw_data) for tensor in onnx.load(out).graph.initializer]
        assert [size for size in sizes if size > 5000] == [300 * 64] * 2


def test_every_kind_of_source_and_of_feed_gives_the_same_file(out, tmp_path):
    (proto, feed), path = mlp(), tmp_path / "float.onnx"
    onnx.helper.set_model_props(proto, {"labels": '["a", "é"]'})
    quantize(proto, out, "int8", feeds_from(feed, 4))
    expected = out.read_bytes()
    assert list(onnx.load(out).metadata_props) == list(proto.metadata_props)

    def reusing():
        buffer = np.empty((32, 70), np.float32)
        for each in feeds_from(feed, 4):
            buffer[:] = each["x"]
            yield {"x": buffer}

    tensors = [{"x": tynx.tensor(each["x"])} for each in feeds_from(feed, 4)]
    data = proto.SerializeToString()
    loaded = tynx.load(data, trainable="auto")
    onnx.save(proto, path, save_as_external_data=True)
    for source, feeds in [(data, reusing()), (path, tensors), (loaded, reusing())]:
        quantize(source, out, "int8", feeds)
        assert out.read_bytes() == expected


def test_a_model_is_quantised_with_the_weights_it_has_now(out):
    proto, feed = mlp()
    tuned = tynx.load(proto, trainable="auto")
    with tynx.no_grad():
        tuned.get_parameter("second").neg_()
        expected = tuned(tynx.tensor(feed(50)["x"])).numpy().ravel()
    quantize(tuned, out, "int8", feeds_from(feed))
    assert distance(answers(ort_session(out), [feed(50)]), expected) < ERRORS["int8"]


GOOD = {"x": normal(2, 70)}
REFUSALS = {
    "int8 needs calibration data": {"calibration": None},
    "got no feeds": {"calibration": iter(())},
    "item 0 is a ndarray": {"calibration": [GOOD["x"]]},
    "dicts of arrays by input name, got str": {"calibration": "photos/"},
    "feed 1: input 'x': expected shape": {"calibration": [GOOD, {"x": normal(2, 71)}]},
    "feed 0: input 'x': expected dtype": {"calibration": [{"x": np.ones((2, 70))}]},
    "feed 0: the model has no input named 'y'": {"to": "float16", "calibration": [{"y": 1}]},
    "feed 0: missing the inputs": {"to": "int4", "calibration": [{}]},
    "feed 1: input 'x' holds NaN": {"calibration": [GOOD, {"x": GOOD["x"] * np.nan}]},
    "zeros or nothing": {"calibration": [{"x": GOOD["x"][:0]}]},
    "only zeros": {"calibration": [{"x": GOOD["x"] * 0}]},
    "expected a format among": {"to": "int3"},
    "no layer named 'fourth'": {"keep_float": "fourth"},
    "keeps every layer": {"keep_float": "*"},
    "needs a float32 model": {"source": mlp(dtype="float16")[0]},
    "no weights that int8 would": {"source": model([node("Relu", "x", "y")], {"x": [2, 70]}, "y")},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_names_its_cause_and_leaves_the_output_alone(message, out):
    out.write_bytes(b"precious")
    arguments = {"source": mlp()[0], "output": out, "calibration": [GOOD], **REFUSALS[message]}
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        quantize(**arguments)
    assert out.read_bytes() == b"precious" and list(out.parent.iterdir()) == [out]


def test_the_float_file_is_not_overwritten_nor_a_quantised_one_quantised_again(out, tmp_path):
    quantize(mlp()[0], out, "int8", [GOOD])
    with pytest.raises(ValueError, match="is the model itself"):
        quantize(out, out, "int4")
    with pytest.raises(ValueError, match="quantised already"):
        quantize(out, tmp_path / "again.onnx", "int4")


def test_it_needs_no_onnx_runtime(out, tmp_path):
    onnx.save(mlp()[0], tmp_path / "float.onnx")
    script = (
        "import sys; sys.modules['onnxruntime'] = None; import numpy, tynx\n"
        "from tynx.onnx import quantize\n"
        "quantize('float.onnx', 'small.onnx', calibration=[{'x': numpy.eye(70, dtype='f')}])"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert op_counts(out)["DequantizeLinear"] >= 6
