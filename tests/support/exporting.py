"""Exports a module, and holds ONNX Runtime's results against the module's own."""

import io

import numpy as np
import onnx
import onnxruntime

import tynx
from tynx._capture import trees


def floats(*shape, dtype="float32"):
    return tynx.from_numpy(np.random.default_rng(sum(shape)).normal(size=shape).astype(dtype))


def integers(low, high, *shape, dtype="int64"):
    values = np.random.default_rng(sum(shape) + high).integers(low, high, shape)
    return tynx.from_numpy(values.astype(dtype))


def operators(model):
    return [node.op_type for node in model.graph.node]


def assert_reproduced(model, function, inputs, tolerance=1e-4):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [value.name for value in model.graph.input]
    got = session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})
    expected = []
    with tynx.no_grad():
        trees.flatten(function(*(x.clone() for x in inputs)), expected)
    for a, b in zip(got, (x.detach().numpy() for x in expected), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if b.dtype.kind == "f":
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance / 10)
        else:
            np.testing.assert_array_equal(a, b)


def exported(function, inputs, *other_inputs, **options):
    """Axes whose size differs among the inputs are dynamic, and equal sizes share a name."""
    names = [f"x{index}" for index in range(len(inputs))]
    dynamic = {}
    for name, *versions in zip(names, inputs, *other_inputs, strict=True):
        sizes = enumerate(zip(*(x.shape for x in versions), strict=True))
        dynamic[name] = {a: "n" + "_".join(map(str, s)) for a, s in sizes if len(set(s)) > 1}
    stream = io.BytesIO()
    tynx.onnx.export(
        function, tuple(inputs), stream, input_names=names, dynamic_axes=dynamic, **options
    )
    model = onnx.load_from_string(stream.getvalue())
    onnx.checker.check_model(model, full_check=True)
    if isinstance(function, tynx.nn.Module):
        function.eval()
    for each in (inputs, *other_inputs):
        assert_reproduced(model, function, each)
    return model
