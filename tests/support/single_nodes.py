"""Models of one node, run by tynx and by ONNX Runtime."""

import numpy as np
import onnxruntime
from onnx import ValueInfoProto, helper, numpy_helper

import tynx
from support.node_gradients import assert_gradients

MICROSOFT = "com.microsoft"

_random = np.random.default_rng(0)


def floats(*shape):
    """Normal values. They depend on the shape and on how many were drawn while importing."""
    return _random.standard_normal(shape).astype(np.float32)


def integers(low, high, *shape, dtype=np.int64):
    return _random.integers(low, high, shape).astype(dtype)


def f32(values):
    return np.array(values, np.float32)


def i32(values):
    return np.array(values, np.int32)


def i64(values):
    return np.array(values, np.int64)


class Node:
    """An operator with its inputs, where None leaves one out. `outputs` is a count or a mask."""

    def __init__(self, op_type, opset, /, *inputs, outputs=1, domain="", **attributes):
        self.op_type, self.opset, self.domain = op_type, opset, domain
        self.inputs, self.attributes = (
            [x if x is None else np.asarray(x) for x in inputs],
            attributes,
        )
        self.outputs = [True] * outputs if isinstance(outputs, int) else outputs

    def __str__(self):
        settings = (f"{key}={value}" for key, value in self.attributes.items())
        return "-".join([self.op_type, str(self.opset), *settings]).replace(" ", "")

    def model(self, fed=None):
        """The model and its feed. Given `fed`, only so many inputs are fed, with dynamic sizes."""
        names = ["" if x is None else f"x{index}" for index, x in enumerate(self.inputs)]
        given = [(name, x) for name, x in zip(names, self.inputs, strict=True) if name]
        outputs = [f"y{index}" if used else "" for index, used in enumerate(self.outputs)]
        node = helper.make_node(self.op_type, names, outputs, domain=self.domain, **self.attributes)
        declared = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(x.dtype),
                x.shape if fed is None else [f"{name}_{axis}" for axis in range(x.ndim)],
            )
            for name, x in given[:fed]
        ]
        constants = [numpy_helper.from_array(x, name) for name, x in given[len(declared) :]]
        results = [ValueInfoProto(name=name) for name in outputs if name]
        graph = helper.make_graph([node], self.op_type, declared, results, constants)
        opsets = [
            helper.make_opsetid(*entry) for entry in {"": 21, self.domain: self.opset}.items()
        ]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10), dict(given[:fed])

    def run(self, fed=None):
        model, feed = self.model(fed)
        return tynx.Session(model).run(None, feed)

    def in_onnx_runtime(self):
        # It cannot be fed the types that NumPy lacks.
        narrow = any(x is not None and x.dtype.kind == "V" for x in self.inputs)
        return run_in_onnx_runtime(*self.model(0 if narrow else None))

    def assert_gives(self, expected, tolerance=2e-5):
        """Both with every input fed, and with constants after a first input of dynamic sizes."""
        for fed in (None, 1):
            assert_close(self.run(fed), expected, tolerance)

    def assert_gradients(self, *positions):
        assert_gradients(*self.model(), [f"x{position}" for position in positions] or None)


def run_in_onnx_runtime(model, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def assert_close(actual, expected, tolerance=2e-5):
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected, strict=True):
        if isinstance(wanted, list):
            assert_close(got, wanted, tolerance)
            continue
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(got, wanted)
