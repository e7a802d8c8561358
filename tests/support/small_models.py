"""Small ONNX models built with onnx.helper, and ONNX Runtime as the answer to compare with."""

import numpy as np
import onnxruntime
from onnx import ModelProto, helper, numpy_helper

import tynx


def normal(*shape, seed=None):
    """Random float32 values. The same arguments give the same values."""
    random = np.random.default_rng([*shape, 7] if seed is None else seed)
    return random.standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def node(op_type, inputs, outputs, **attributes):
    """A node whose inputs and outputs are lists, or names with spaces between."""
    inputs, outputs = (x.split() if isinstance(x, str) else x for x in (inputs, outputs))
    return helper.make_node(op_type, inputs, outputs, **attributes)


def constant(name, array):
    return node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(array)))


def _value(name, spec):
    dtype, shape = spec if isinstance(spec, tuple) else ("float32", spec)
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


def graph(nodes, inputs, outputs, weights=None):
    """Inputs and outputs map a name to a float32 shape, or to a tuple of dtype and shape."""
    outputs = dict.fromkeys(outputs.split()) if isinstance(outputs, str) else outputs
    return helper.make_graph(
        nodes,
        "graph",
        [_value(*item) for item in inputs.items()],
        [_value(*item) for item in outputs.items()],
        [numpy_helper.from_array(np.asarray(v), k) for k, v in (weights or {}).items()],
    )


def model(nodes, inputs, outputs, weights=None, opset=18, domains=(), **fields):
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(d, 1) for d in domains)]
    body = graph(nodes, inputs, outputs, weights)
    return helper.make_model(body, opset_imports=opsets, ir_version=10, **fields)


def mlp(batch="batch", width=16):
    nodes = [
        node("Gemm", "x body.weight body.bias", "pre", transB=1, name="first"),
        node("Tanh", "pre", "hidden", name="tanh"),
        node("Gemm", "hidden fc.weight fc.bias", "y", transB=1, name="last"),
    ]
    weights = {
        "body.weight": normal(width, 4),
        "body.bias": normal(width),
        "fc.weight": normal(3, width),
        "fc.bias": normal(3),
    }
    return model(nodes, {"x": [batch, 4]}, {"y": [batch, 3]}, weights)


def ort_session(source):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    source = source.SerializeToString() if isinstance(source, ModelProto) else str(source)
    return onnxruntime.InferenceSession(source, options)


def ort_run(source, feed):
    return ort_session(source).run(None, feed)


def assert_same(actual, expected, tolerance=1e-5):
    if isinstance(expected, list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, tolerance)
        return
    actual = actual.detach().numpy() if isinstance(actual, tynx.Tensor) else actual
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(actual, expected)


def assert_matches_ort(proto, *feeds, tolerance=1e-5):
    """Run every feed through one Session twice, so that both a trace and a replay are checked."""
    ours, theirs = tynx.Session(proto), ort_session(proto)
    for feed in (*feeds, *feeds):
        assert_same(ours.run(None, feed), theirs.run(None, feed), tolerance)
    return ours


def _direction(shape):
    return np.cos(np.arange(np.prod(shape, dtype=int))).reshape(shape).astype(np.float32)


def _stored_tensors(body):
    yield from ((tensor.name, tensor) for tensor in body.initializer)
    for each in body.node:
        for attribute in each.attribute:
            if attribute.HasField("g"):
                yield from _stored_tensors(attribute.g)
            elif each.op_type == "Constant":
                yield each.output[0], attribute.t


def assert_gradients_match_differences(proto, feed, names):
    """Just these are the parameters, and ONNX Runtime's differences are their gradients."""
    ours = tynx.load(proto, trainable="auto")
    parameters = dict(ours.named_parameters())
    assert sorted(parameters) == sorted(names)
    results = ours({name: tynx.from_numpy(array) for name, array in feed.items()})
    results = results.values() if isinstance(results, dict) else [results]
    sum((y * tynx.from_numpy(_direction(y.shape))).sum() for y in results).backward()

    changed = ModelProto.FromString(proto.SerializeToString())
    tensors = dict(_stored_tensors(changed.graph))

    def loss(name, values):
        tensors[name].raw_data = values.astype(np.float32).tobytes()
        return sum(float((y * _direction(y.shape)).sum()) for y in ort_run(changed, feed))

    for name, parameter in parameters.items():
        values = numpy_helper.to_array(tensors[name])
        grad = np.zeros_like(values) if parameter.grad is None else parameter.grad.numpy()
        for seed in range(2):
            step = 2e-3 * normal(*values.shape, seed=seed)
            difference = (loss(name, values + step) - loss(name, values - step)) / 2
            np.testing.assert_allclose((grad * step).sum(), difference, rtol=2e-2, atol=2e-5)
        loss(name, values)
