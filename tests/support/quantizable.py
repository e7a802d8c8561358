"""Small float models in the forms that a quantiser meets, each with a source of inputs."""

import numpy as np
from onnx import helper, numpy_helper

from support.small_models import constant, graph, ints, model, node, normal, ort_session


def weight(*shape, seed=None):
    return normal(*shape, seed=seed) / np.float32(np.prod(shape[1:]) ** 0.5)


def related(seed, *shape):
    """Inputs whose neighbours along the last axis go together, as real ones do."""
    return (normal(*shape, seed=seed).cumsum(-1) / shape[-1] ** 0.5).astype(np.float32)


def cnn():
    nodes = [
        node("Conv", "x stem.weight", "a", pads=[1] * 4, name="stem"),
        node("BatchNormalization", "a gain offset mean variance", "b"),
        node("Relu", "b", "c"),
        node("MaxPool", "c", "d", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "d dw.weight dw.bias", "e", group=32, auto_pad="SAME_UPPER"),
        node("Clip", "e zero six", "f"),
        node("Conv", "f mix.weight", "g", dilations=[2, 2], pads=[2] * 4, group=2),
        node("Add", "g d", "h"),
        node("Relu", "h", "i"),
        node("Concat", "i d", "j", axis=1),
        node("GlobalAveragePool", "j", "k"),
        node("Flatten", "k", "l"),
        node("Gemm", "l fc.weight fc.bias", "y", transB=1),
    ]
    weights = {
        "stem.weight": weight(32, 3, 3, 3),
        **{name: normal(32, seed=i) / 4 for i, name in enumerate(["offset", "mean", "dw.bias"])},
        **{name: np.exp(normal(32, seed=i) / 4) for i, name in enumerate(["gain", "variance"])},
        "dw.weight": weight(32, 1, 3, 3),
        "mix.weight": weight(32, 16, 3, 3),
        "fc.weight": weight(100, 64),
        "fc.bias": normal(100) / 4,
        "zero": np.float32(0),
        "six": np.float32(6),
    }
    proto = model(nodes, {"x": ["n", 3, 12, 12]}, {"y": ["n", 100]}, weights)
    return proto, lambda seed: {"x": related(seed, 4, 3, 12, 12)}


def _rows(width, dtype=np.float32):
    return lambda seed: {"x": related(seed, 32, width).astype(dtype)}


def mlp(opset=18, dtype="float32"):
    """Its first depth is no multiple of a block."""
    nodes = [
        node("Gemm", "x first.weight first.bias", "a", transB=1, name="first"),
        node("Relu", "a", "b"),
        node("MatMul", "b second", "c"),
        node("Tanh", "c", "d"),
        node("Gemm", "d third third_bias", "y"),
    ]
    weights = {
        "first.weight": weight(96, 70),
        "first.bias": normal(96) / 4,
        "second": weight(128, 96).T,
        "third": weight(40, 128).T,
        "third_bias": normal(40) / 4,
    }
    weights = {name: array.astype(dtype) for name, array in weights.items()}
    proto = model(nodes, {"x": (dtype, ["n", 70])}, {"y": (dtype, ["n", 40])}, weights, opset)
    return proto, _rows(70, dtype)


def ancient():
    """Opset 9, with every weight also listed as an input."""
    proto, feed = mlp(opset=9)
    proto.ir_version = 3
    for tensor in proto.graph.initializer:
        proto.graph.input.append(helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    return proto, feed


def language(width=64, is_flipped=False):
    """An embedding with a tied head, a table of its own, and a mask of the lowest float."""
    nodes = [
        node("Gather", "table ids", "a"),
        node("Gather", "other ids", "b"),
        node("Add", "a b", "c"),
        node("MatMul", "c query", "q"),
        node("Transpose", "c", "k", perm=[0, 2, 1]),
        node("MatMul", "q k", "scores"),
        node("Add", "scores mask", "masked"),
        node("Softmax", "masked", "p"),
        node("MatMul", "p c", "d"),
        node("Transpose", "table", "head"),
        node("MatMul", "d head", "y"),
    ]
    weights = {
        "table": weight(300, width),
        "other": weight(300, width, seed=1),
        "query": weight(width, width),
        "mask": np.triu(np.full((16, 16), np.finfo(np.float32).min), 1),
    }
    if is_flipped:  # The file holds the head's layout, and transposes that for the lookups.
        nodes[-2:-1] = []
        nodes[:0] = [node("Transpose", "head", "table"), node("Transpose", "turned", "other")]
        weights |= {"head": weights.pop("table").T, "turned": weights.pop("other").T}
    proto = model(nodes, {"ids": ("int64", [2, 16])}, {"y": [2, 16, 300]}, weights)
    return proto, lambda seed: {"ids": np.random.default_rng(seed).integers(-300, 300, (2, 16))}


def scattered():
    """Weights in a Constant node, behind an Identity, used twice and in a function; unsorted."""
    nodes = [
        node("Layer", "c", "y", domain="local"),
        constant("w", weight(64, 64)),
        node("Identity", "w", "same"),
        node("MatMul", "x w", "a"),
        node("MatMul", "x same", "twin"),
        node("Sum", "a twin", "b"),
        node("MatMul", "b same", "c"),
    ]
    body = [constant("v", weight(64, 64, seed=1)), node("MatMul", "u v", "out")]
    layer = helper.make_function(
        "local", "Layer", ["u"], ["out"], body, [helper.make_opsetid("", 18)]
    )
    return model(
        nodes, {"x": ["n", 64]}, {"y": ["n", 64]}, domains=["local"], functions=[layer]
    ), _rows(64)


def branching():
    """Each branch has its own weight of one name, and one reads the outer graph's."""

    def branch(seed, name):
        nodes = [node("MatMul", "a w", f"{name}1"), node("MatMul", f"{name}1 outer", name)]
        return graph(nodes, {}, {name: ["n", 64]}, {"w": weight(64, 64, seed=seed)})

    nodes = [
        node("MatMul", "x outer", "a"),
        node("If", "flag", "y", then_branch=branch(1, "t"), else_branch=branch(2, "e")),
    ]
    inputs = {"x": ["n", 64], "flag": ("bool", [])}
    proto = model(nodes, inputs, {"y": ["n", 64]}, {"outer": weight(64, 64)})
    return proto, lambda seed: {"x": related(seed, 32, 64), "flag": np.array(seed % 2 == 0)}


def assorted():
    """Weights that no integer kernel takes, around one that it does."""
    nodes = [
        node("ConvTranspose", "x up", "a", group=2),
        node("MatMul", "a stacked", "mixed"),
        node("LSTM", "mixed W R", "b", hidden_size=32),
        node("Reshape", "b flat", "c"),
        node("Gemm", "c scaled", "d", alpha=0.5),
        node("Gemm", "d last d", "e"),
        node("Gemm", "e final row", "y"),
    ]
    weights = {
        "up": weight(8, 16, 3),
        "stacked": weight(4, 16, 16) * 4,
        "W": weight(1, 128, 16) * 8,
        "R": weight(1, 128, 32) * 8,
        "flat": ints(-1, 32),
        "scaled": weight(32, 128),
        "last": weight(128, 128),
        "final": weight(128, 128, seed=1),
        "row": normal(1, 128) / 4,
    }
    proto = model(nodes, {"x": [4, 8, 14]}, {"y": [128, 128]}, weights)
    return proto, lambda seed: {"x": related(seed, 4, 8, 14)}


MODELS = {
    "cnn": cnn,
    "mlp": mlp,
    "opset 11": lambda: mlp(opset=11),
    "ancient": ancient,
    "language": language,
    "flipped": lambda: language(is_flipped=True),
    "odd width": lambda: language(width=48),
    "scattered": scattered,
    "branching": branching,
    "assorted": assorted,
}


def feeds_from(feed, count=16, start=0):
    return [feed(seed) for seed in range(start, start + count)]


def answers(session, feeds):
    return np.concatenate([session.run(None, feed)[0].ravel() for feed in feeds]).astype(float)


def distance(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def error_of(path, proto, feed):
    """ONNX Runtime's relative error on inputs that calibration has not seen."""
    fresh = feeds_from(feed, 8, start=100)
    return distance(answers(ort_session(path), fresh), answers(ort_session(proto), fresh))


def change_weight(proto, name, change):
    (tensor,) = [each for each in proto.graph.initializer if each.name == name]
    array = numpy_helper.to_array(tensor).copy()
    change(array)
    tensor.raw_data = array.tobytes()
