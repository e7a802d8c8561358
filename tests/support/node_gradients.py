"""Checks the gradients of an ONNX model by finite differences, in float64."""

import zlib
from functools import partial

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, numpy_helper

import tynx

_FLOAT_CODES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_FLOAT_NAMES = ("float16", "bfloat16", "float32", "float64")
_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype", "softmax_precision", "stash_type")
_STEP = 1e-7


def is_float(value):
    if isinstance(value, list):
        return bool(value) and all(map(is_float, value))
    return isinstance(value, np.ndarray) and value.dtype.name in _FLOAT_NAMES


def _widen_type(kind):
    match kind.WhichOneof("value"):
        case "tensor_type" if kind.tensor_type.elem_type in _FLOAT_CODES:
            kind.tensor_type.elem_type = TensorProto.DOUBLE
        case "sequence_type" | "optional_type" as container:
            _widen_type(getattr(kind, container).elem_type)


def _widen_tensor(tensor):
    if tensor.data_type in _FLOAT_CODES:
        wide = numpy_helper.to_array(tensor).astype(np.float64)
        tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))


def _widen_graph(graph):
    for value in (*graph.input, *graph.output, *graph.value_info):
        _widen_type(value.type)
    for tensor in graph.initializer:
        _widen_tensor(tensor)
    for node in graph.node:
        names = {attribute.name for attribute in node.attribute}
        if node.op_type == "LayerNormalization" and "stash_type" not in names:
            node.attribute.append(onnx.helper.make_attribute("stash_type", TensorProto.DOUBLE))
        if node.op_type == "ConstantOfShape" and not node.attribute:
            node.attribute.add(name="value_floats", floats=[0])
        for attribute in node.attribute:
            if attribute.name in ("value_float", "value_floats"):
                value = np.array(attribute.floats if attribute.floats else attribute.f, np.float64)
                attribute.CopyFrom(
                    onnx.helper.make_attribute("value", numpy_helper.from_array(value))
                )
            elif attribute.type == AttributeProto.GRAPH:
                _widen_graph(attribute.g)
            elif attribute.type == AttributeProto.TENSOR:
                _widen_tensor(attribute.t)
            elif attribute.name in _TYPE_ATTRIBUTES and attribute.i in _FLOAT_CODES:
                attribute.i = TensorProto.DOUBLE


def in_float64(model):
    wide = onnx.ModelProto()
    wide.CopyFrom(model)
    _widen_graph(wide.graph)
    return wide


def _leaves(value):
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in _leaves(item)]
    return [value]


def _mapped(function, value):
    return (
        [_mapped(function, item) for item in value] if isinstance(value, list) else function(value)
    )


def _generic(array, random, is_mask):
    """Near the case's values, but off its kinks and ties, and with no extreme to swamp the rest."""
    array = array.astype(np.float64)
    ordinary = (np.abs(array) < 1e3) | ((array == -np.inf) & is_mask)
    array = np.where(ordinary, array, random.uniform(0.1, 0.9, array.shape))
    return np.asarray(
        array * random.uniform(0.97, 0.99, array.shape) + random.uniform(0.002, 0.008, array.shape)
    )


def slopes(model, feed, varied, seed=""):
    """A random sum of the outputs' derivative in a random direction of the `varied` inputs.

    Returns it by backpropagation and by central differences, and the size of its terms.
    """
    random = np.random.default_rng(zlib.crc32(seed.encode()))
    wide = in_float64(model)
    session = tynx.Session(wide)
    seeded = any(field.name == "seed" for node in wide.graph.node for field in node.attribute)
    feed = {
        name: _mapped(lambda x: x.astype(np.float64), value) if is_float(value) else value
        for name, value in feed.items()
    }
    point = {
        name: _mapped(partial(_generic, random=random, is_mask="mask" in name), feed[name])
        for name in varied
    }
    direction = [random.standard_normal(x.shape) for x in _leaves(point)]

    def outputs(step, requires_grad=False):
        shifts = iter(direction)

        def moved(x):
            return tynx.tensor(np.asarray(x + step * next(shifts)), requires_grad=requires_grad)

        inputs = {name: _mapped(moved, value) for name, value in point.items()}
        tynx.manual_seed(0)
        results = _leaves((tynx.Session(wide) if seeded else session)(feed | inputs))
        floats = [y for y in results if isinstance(y, tynx.Tensor) and y.dtype.is_floating_point]
        return _leaves(inputs), floats

    inputs, results = outputs(0, requires_grad=True)
    finite = [np.isfinite(y.detach().numpy()) for y in results]
    weights = [random.standard_normal(mask.shape) for mask in finite]
    terms = [
        (tynx.where(tynx.tensor(mask), y, 0.0) * tynx.tensor(np.asarray(weight))).sum()
        for y, mask, weight in zip(results, finite, weights, strict=True)
        if y.requires_grad
    ]
    if terms:
        sum(terms).backward()
    products = [
        x.grad.numpy() * shift
        for x, shift in zip(inputs, direction, strict=True)
        if x.grad is not None
    ]
    ahead, behind = ([y.double().numpy() for y in outputs(step)[1]] for step in (_STEP, -_STEP))
    difference = sum(
        ((after[mask] - before[mask]) * weight[mask]).sum()
        for after, before, mask, weight in zip(ahead, behind, finite, weights, strict=True)
    )
    size = np.sqrt(sum((product**2).sum() for product in products))
    return sum(product.sum() for product in products), difference / (2 * _STEP), size


def assert_gradients(model, feed, varied=None, seed=""):
    varied = [name for name, value in feed.items() if is_float(value)] if varied is None else varied
    exact, estimate, size = slopes(model, feed, varied, seed)
    assert abs(exact - estimate) <= 1e-5 * size + 1e-7, f"backward {exact}, differences {estimate}"
