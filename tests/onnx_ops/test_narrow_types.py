"""The narrow types, packed formats and quantised models."""

import typing

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization

import tynx
from support.single_nodes import Node, f32, floats, run_in_onnx_runtime
from tynx_onnx._ir.dtypes import NARROW_STORAGE, dtype_code, numpy_dtype
from tynx_onnx._operators import gguf

SMALL_FLOATS = [name for name in NARROW_STORAGE if name.startswith("float") and "e8m0" not in name]
EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16)


@pytest.mark.parametrize("dtype", SMALL_FLOATS)
def test_cast_rounds_every_float16_and_its_neighbours_as_ml_dtypes_does(dtype):
    x = EVERY_HALF[np.isfinite(EVERY_HALF)].astype(np.float32)
    x = np.concatenate([x, np.nextafter(x, f32(np.inf)), np.nextafter(x, f32(-np.inf))])
    (actual,) = Node("Cast", 28, x, to=dtype_code(dtype), saturate=0).run()
    got, expected = actual.astype(np.float32), x.astype(numpy_dtype(dtype)).astype(np.float32)
    assert actual.dtype == numpy_dtype(dtype)
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
def test_cast_to_powers_of_two(mode):
    x = np.outer(np.exp2(np.arange(-126, 127)), [1, 1.0000001, 1.4999999, 1.5, 1.9999999])
    x = x.astype(np.float32)
    (actual,) = Node("Cast", 24, x, to=TensorProto.FLOAT8E8M0, round_mode=mode).run()
    rises = {"up": [0, 1, 1, 1, 1], "down": [0] * 5, "nearest": [0, 0, 0, 1, 1]}[mode]
    np.testing.assert_array_equal(actual.astype(np.float32), x[:, :1] * np.exp2(rises))


@pytest.mark.parametrize("name", typing.get_args(gguf.Format))
def test_packed_format_matches_the_reference(name):
    layout = gguf._LAYOUTS[name]
    data = np.random.default_rng(0).integers(0, 256, 24 * layout.size, np.uint8)
    node = Node("DequantizePacked", 29, data, format=name, shape=[8, 3 * layout.elements])
    model, feed = node.model()
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, feed)
    np.testing.assert_allclose(node.run()[0], expected, rtol=1e-6)


def graph_model(nodes, shape, **constants):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    x.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, shape))
    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "model", [x], [y], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


@pytest.mark.parametrize(
    ("dtype", "passes"),
    [
        ("int8", [0, 1, 1, 1, 1, 0]),
        ("uint8", [0, 0, 1, 1, 1, 0]),
        ("int4", [0, 0, 1, 1, 0, 0]),
        ("float8_e4m3fn", [0, 1, 1, 1, 1, 0]),
    ],
)
def test_gradient_passes_straight_through_until_the_value_saturates(dtype, passes):
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"]),
        helper.make_node("Transpose", ["q"], ["moved"]),
        helper.make_node("DequantizeLinear", ["moved", "scale", "zero"], ["y"]),
    ]
    model = graph_model(nodes, [6], scale=f32(0.5), zero=np.zeros((), numpy_dtype(dtype)))
    x = tynx.tensor([-500, -64, 0, 1.3, 63.5, np.inf], requires_grad=True)
    y = tynx.Session(model)(x)
    (y * 3).sum().backward()
    assert np.isfinite(y.detach().numpy()).all()
    np.testing.assert_allclose(x.grad.numpy(), 3 * f32(passes))


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, batch):
        self.feeds = iter([{"x": batch}])

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_model_from_onnx_runtimes_quantiser(form, tmp_path):
    make = helper.make_node
    nodes = [
        make("Conv", ["x", "w", "b"], ["c"], pads=[1] * 4),
        make("Relu", ["c"], ["r"]),
        make("Conv", ["r", "depthwise"], ["d"], group=8, pads=[1] * 4),
        make("Add", ["r", "d"], ["sum"]),
        make("MaxPool", ["sum"], ["p"], kernel_shape=[2, 2]),
        make("GlobalAveragePool", ["p"], ["g"]),
        make("Flatten", ["g"], ["f"]),
        make("Gemm", ["f", "head", "b"], ["y"], transB=1),
    ]
    weights = {"w": floats(8, 3, 3, 3), "b": floats(8), "head": floats(8, 8)}
    source, target, x = tmp_path / "float.onnx", tmp_path / "small.onnx", floats(4, 3, 8, 8)
    onnx.save(graph_model(nodes, x.shape, depthwise=floats(8, 1, 3, 3), **weights), source)
    # With 7-bit weights, ONNX Runtime's sums cannot saturate on any processor.
    if form == "dynamic":
        quantization.quantize_dynamic(source, target, weight_type=quantization.QuantType.QUInt8)
    else:
        quantization.quantize_static(
            source,
            target,
            Calibration(x),
            quantization.QuantFormat[form],
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
        )
    (actual,), (expected,) = (
        tynx.Session(target).run(None, {"x": x}),
        run_in_onnx_runtime(onnx.load(target), {"x": x}),
    )
    one_step = (expected.max() - expected.min()) / 255
    np.testing.assert_allclose(actual, expected, atol=1.1 * one_step)
    assert np.isclose(actual, expected, rtol=1e-4).mean() > 0.8
