"""Quantised files run on the integer kernels, and give ONNX Runtime's codes."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnxruntime import quantization

import tynx
from support.small_models import assert_matches_ort, ints, model, node, normal, ort_run

FLOAT_WORK = {"conv", "matmul", "max_pool", "avg_pool", "sigmoid", "sum"}
TYPES = {"u": quantization.QuantType.QUInt8, "s": quantization.QuantType.QInt8}


def network():
    """A stem, a residual, a gated depthwise layer with squeeze-excite, two branches and a head."""
    same = {"pads": [1] * 4}
    nodes = [
        node("Conv", "x w0 b0", "c0", strides=[2, 2], **same),
        node("Relu", "c0", "r0"),
        node("MaxPool", "r0", "p0", kernel_shape=[3, 3], **same),
        node("Conv", "p0 w1", "c1", group=2, **same),
        node("Add", "c1 p0", "a1"),
        node("Conv", "a1 w2", "c2", group=12, **same),
        node("Sigmoid", "c2", "s2"),
        node("Mul", "c2 s2", "m2"),
        node("GlobalAveragePool", "m2", "g2"),
        node("Conv", "g2 w3", "c3"),
        node("Mul", "m2 c3", "m3"),
        node("Concat", "m3 a1", "both", axis=1),
        # An odd window: a mean of four codes is often a tie, which float error then decides.
        node("AveragePool", "both", "pooled", kernel_shape=[3, 3], strides=[3, 3]),
        node("Reshape", "pooled flat", "features"),
        node("Gemm", "features w4 b4", "y", transB=1),
    ]
    shapes = {"w0": (12, 3, 3, 3), "b0": (12,), "w1": (12, 6, 3, 3), "w2": (12, 1, 3, 3)}
    shapes |= {"w3": (12, 12, 1, 1), "w4": (70, 96), "b4": (70,)}
    weights = {name: 0.3 * normal(*shape) for name, shape in shapes.items()} | {"flat": ints(0, -1)}
    return model(nodes, {"x": ["n", 3, 12, 12]}, {"y": ["n", 70]}, weights)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([{"x": normal(8, 3, 12, 12)}])

    def get_next(self):
        return next(self.feeds, None)


def primitives_run(session, feed):
    steps = tynx.profiler.profile(session.run, None, feed).steps
    return {name for step in steps for name in step.name.split("+")}


def assert_within_rounding(proto, original, feed):
    """A tie may round the other way and spread, but far less than quantising itself errs."""
    session = tynx.Session(proto)
    (ours,), (theirs,), (exact,) = (
        session.run(None, feed),
        ort_run(proto, feed),
        ort_run(original, feed),
    )
    assert np.linalg.norm(ours - theirs) <= 0.3 * np.linalg.norm(theirs - exact)
    assert not primitives_run(session, feed) & FLOAT_WORK


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("form", "signs"), [("QDQ", "us"), ("QDQ", "ss"), ("QDQ", "uu"), ("QOperator", "uu")]
)
def test_static_files_stay_in_8_bits(form, signs, per_channel, tmp_path):
    path = tmp_path / "int8.onnx"
    types = {"activation_type": TYPES[signs[0]], "weight_type": TYPES[signs[1]]}
    layout = quantization.QuantFormat[form]
    quantization.quantize_static(
        network(), path, Calibration(), layout, per_channel=per_channel, **types
    )
    for batch in (5, 1):
        assert_within_rounding(onnx.load(path), network(), {"x": normal(batch, 3, 12, 12)})


def test_the_channels_last_file_that_onnx_runtime_saves(tmp_path):
    path, options = tmp_path / "int8.onnx", onnxruntime.SessionOptions()
    types = {"activation_type": TYPES["u"], "weight_type": TYPES["u"]}
    quantization.quantize_static(
        network(), path, Calibration(), quantization.QuantFormat.QOperator, **types
    )
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "saved.onnx"), 3
    onnxruntime.InferenceSession(path, options)
    saved = onnx.load(tmp_path / "saved.onnx")
    assert any(a.name == "channels_last" and a.i for n in saved.graph.node for a in n.attribute)
    assert_within_rounding(saved, network(), {"x": normal(5, 3, 12, 12)})


def test_a_dynamic_file_scales_inside_its_integer_layers(tmp_path):
    path, feed = tmp_path / "int8.onnx", {"x": normal(5, 3, 12, 12)}
    quantization.quantize_dynamic(network(), path, weight_type=TYPES["u"])
    session = tynx.Session(path)
    (ours,), (theirs,), (exact,) = (
        session.run(None, feed),
        ort_run(path, feed),
        ort_run(network(), feed),
    )
    assert np.linalg.norm(ours - theirs) <= 0.3 * np.linalg.norm(theirs - exact)
    used = primitives_run(session, feed)
    assert {"quantize_dynamic", "conv_quantized", "matmul_quantized"} <= used
    assert not used & {"conv", "matmul", "cast"}


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("kind", [TensorProto.INT4, TensorProto.UINT4, TensorProto.INT8])
def test_a_blocked_dequantize_before_a_product_stays_packed(kind, axis):
    shape, blocks = ((64, 24), (2, 24)) if axis == 0 else ((24, 64), (24, 2))
    nodes = [
        node("DequantizeLinear", "codes scales zeros", "w", axis=axis, block_size=32),
        node("Gemm", "x w", "y", transB=axis),
    ]
    proto = model(nodes, {"x": ["n", 64]}, "y", {"scales": normal(*blocks)}, opset=21)
    low, random = 0 if kind == TensorProto.UINT4 else -8, np.random.default_rng(0)
    for name, size in (("codes", shape), ("zeros", blocks)):
        values = random.integers(low, low + 16, size).ravel()
        proto.graph.initializer.append(helper.make_tensor(name, kind, size, values))
    feeds = [{"x": normal(rows, 64)} for rows in (1, 9)]
    assert primitives_run(assert_matches_ort(proto, *feeds, tolerance=1e-4), feeds[0]) == {
        "matmul_blocks"
    }


@pytest.mark.parametrize("kind", [0, 1])
@pytest.mark.parametrize(("depth", "rows"), [(64, 1), (64, 7), (40, 3)])
def test_bnb4_products(kind, depth, rows):
    random, count = np.random.default_rng(0), 6 * depth
    weights = {
        "w": random.integers(0, 256, count // 2, np.uint8),
        "absmax": normal(-(-count // 32)),
    }
    sizes = {"K": depth, "N": 6, "block_size": 32, "quant_type": kind}
    nodes = [node("MatMulBnb4", "x w absmax", "y", domain="com.microsoft", **sizes)]
    proto = model(nodes, {"x": [rows, depth]}, "y", weights, domains=["com.microsoft"])
    assert_matches_ort(proto, {"x": normal(rows, depth)}, tolerance=1e-4)


def test_a_quantised_embedding_with_its_norm():
    random = np.random.default_rng(0)
    tables = {"word": (9, 8), "place": (6, 8), "segment": (2, 8), "gain": (8,), "offset": (8,)}
    weights = {name: random.integers(0, 256, shape, np.uint8) for name, shape in tables.items()}
    for index, name in enumerate(tables, 1):
        weights |= {f"{name}_scale": np.float32(0.01 * index), f"{name}_zero": np.uint8(40 * index)}
    parameters = [f"{name}_{part}" for part in ("scale", "zero") for name in tables]
    inputs = ["ids", "segments", *tables, "mask", *parameters]
    nodes = [node("QEmbedLayerNormalization", inputs, "y lengths", domain="com.microsoft")]
    feed = {"ids": [[8, 0, 3]], "segments": [[0, 1, 1]], "mask": [[1, 1, 0]]}
    outputs = {"y": None, "lengths": ("int32", None)}
    proto = model(
        nodes, dict.fromkeys(feed, ("int32", [1, 3])), outputs, weights, domains=["com.microsoft"]
    )
    assert_matches_ort(proto, {name: np.array(value, np.int32) for name, value in feed.items()})


def test_a_gradient_passes_straight_through_operators_on_codes():
    weights = {"scale": np.float32(0.05), "zero": np.uint8(128), "step": np.float32(0.01)}
    weights |= {"codes": np.arange(12, dtype=np.uint8).reshape(4, 3) * 20}
    nodes = [
        node("QuantizeLinear", "x scale zero", "q"),
        node("QLinearMatMul", "q scale zero codes step zero scale zero", "product"),
        node("DequantizeLinear", "product scale zero", "y"),
    ]
    x = tynx.tensor(0.3 * normal(2, 4), requires_grad=True)
    tynx.Session(model(nodes, {"x": [2, 4]}, "y", weights))(x).sum().backward()
    slopes = 0.01 * (weights["codes"] - 128.0).sum(1)
    np.testing.assert_allclose(x.grad.numpy(), [slopes, slopes], rtol=1e-5)


@pytest.mark.parametrize("op_type", ["Add", "Mul", "Max"])
def test_integer_arithmetic_between_a_product_and_its_cast(op_type):
    nodes = [
        node("MatMulInteger", "x w", "sums"),
        node(op_type, "sums other", "changed"),
        node("Cast", "changed", "floats", to=TensorProto.FLOAT),
        node("Mul", "floats scale", "y"),
    ]
    random = np.random.default_rng(0)
    weights = {"w": random.integers(-64, 64, (8, 5), np.int8), "scale": np.float32(0.01)}
    weights["other"] = np.int32(7) if op_type == "Max" else random.integers(-9, 9, 5, np.int32)
    proto = model(nodes, {"x": ("uint8", [3, 8])}, {"y": [3, 5]}, weights)
    assert_matches_ort(proto, {"x": random.integers(0, 256, (3, 8), np.uint8)})


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("fill", [0, -0.4])
def test_padding_with_a_quantised_value_stays_in_codes(dtype, fill):
    nodes = [
        node("QuantizeLinear", "x scale zero", "codes"),
        node("QuantizeLinear", "fill scale zero", "code"),
        node("Pad", "codes pads code", "padded"),
        node("QLinearConv", "padded scale zero w scale none wide zero", "result"),
        node("DequantizeLinear", "result wide zero", "y"),
    ]
    weights = {"scale": np.float32(1 / 32), "wide": np.float32(0.2531), "fill": np.float32(fill)}
    weights |= {"zero": dtype(60), "none": np.int8(0), "pads": ints(0, 0, 1, 0, 0, 0, 0, 2)}
    weights["w"] = np.random.default_rng(0).integers(-20, 20, (5, 8, 3, 3), np.int8)
    proto = model(nodes, {"x": [1, 8, 16, 16]}, {"y": [1, 5, 15, 16]}, weights)
    feed = {"x": normal(1, 8, 16, 16)}
    assert_matches_ort(proto, feed)
    steps = tynx.profiler.profile(tynx.Session(proto).run, None, feed).steps
    assert "conv_quantized" in {step.name for step in steps}
