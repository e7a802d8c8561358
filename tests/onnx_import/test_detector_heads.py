"""`replace_head` on detectors, against the same detector built with the new number of classes."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tynx
from support.small_models import assert_same, ints, model, node, normal, ort_run

X = normal(1, 3, 4, 4)
SCALES = {"a": 4, "b": 2}


def layer(name, width, scale, weights):
    weights |= {f"{name}.weight": normal(width, 3, 1, 1), f"{name}.bias": normal(width)}
    stride = [4 // SCALES[scale]] * 2
    return node("Conv", f"x {name}.weight {name}.bias", name, strides=stride)


def decoupled(classes):
    """Boxes as distributions over bins, and a layer of its own for the classes."""
    weights = {"flat": ints(1, 16 + classes, -1), "parts": ints(16, classes)}
    weights |= {"sides": ints(1, 4, 4, 20), "four": ints(1, 4, 20)}
    weights |= {"bins": np.arange(4, dtype=np.float32).reshape(1, 4, 1, 1)}
    nodes = []
    for s in SCALES:
        nodes += [layer(f"box{s}", 16, s, weights), layer(f"class{s}", classes, s, weights)]
        nodes += [node("Concat", f"box{s} class{s}", f"both{s}", axis=1)]
        nodes += [node("Reshape", f"both{s} flat", s)]
    nodes += [node("Concat", "a b", "c", axis=2), node("Split", "c parts", "d e", axis=1)]
    nodes += [node("Reshape", "d sides", "f"), node("Softmax", "f", "g", axis=1)]
    nodes += [node("Conv", "g bins", "h"), node("Reshape", "h four", "i")]
    nodes += [node("Sigmoid", "e", "j"), node("Concat", "i j", "y", axis=1)]
    return model(nodes, {"x": [*X.shape]}, {"y": [1, 4 + classes, 20]}, weights)


def anchored(classes):
    """One layer gives each of 3 anchors a box, an objectness and the classes."""
    width = 5 + classes
    weights = {"rows": ints(1, -1, width), "two": np.float32(2), "last": ints(4)}
    weights |= {"zero": ints(0), "end": ints(width)}
    nodes = []
    for s, size in SCALES.items():
        weights[f"grid{s}"] = ints(1, 3, width, size, size)
        nodes += [layer(f"class{s}", 3 * width, s, weights)]
        nodes += [node("Reshape", f"class{s} grid{s}", f"{s}1")]
        nodes += [node("Transpose", f"{s}1", f"{s}2", perm=[0, 1, 3, 4, 2])]
        nodes += [node("Sigmoid", f"{s}2", f"{s}3"), node("Slice", f"{s}3 zero last last", f"{s}4")]
        nodes += [node("Slice", f"{s}3 last end last", f"{s}5"), node("Mul", f"{s}4 two", f"{s}6")]
        nodes += [node("Concat", f"{s}6 {s}5", f"{s}7", axis=4), node("Reshape", f"{s}7 rows", s)]
    nodes += [node("Concat", "a b", "y", axis=1)]
    return model(nodes, {"x": [*X.shape]}, {"y": [1, 60, width]}, weights)


@pytest.mark.parametrize(
    ("old", "new", "batch"), [(4, 7, None), (16, 1, None), (1, 3, None), (6, 2, "dynamic")]
)
@pytest.mark.parametrize(
    ("build", "boxes"), [(decoupled, np.s_[:, :4]), (anchored, np.s_[..., :5])]
)
def test_a_detector_gets_a_class_layer_for_each_scale(build, boxes, old, new, batch, tmp_path):
    loaded = tynx.load(build(old), trainable="auto", batch=batch).replace_head(new)
    loaded.save(tmp_path / "new.onnx")
    onnx.checker.check_model(tmp_path / "new.onnx", full_check=True)
    (y,) = ort_run(tmp_path / "new.onnx", {"x": X})
    assert_same(y[boxes], ort_run(build(old), {"x": X})[0][boxes])
    built, state = build(new), loaded.state_dict()
    for tensor in built.graph.initializer:
        if tensor.name in state:
            tensor.CopyFrom(numpy_helper.from_array(state[tensor.name].numpy(), tensor.name))
    assert_same([loaded(X), y], ort_run(built, {"x": X}) * 2)
    loaded(X).sum().backward()
    assert all(p.grad.abs().sum() > 0 for p in loaded.parameters())


def test_a_detector_that_selects_its_detections_is_refused_and_unchanged():
    proto = decoupled(4)
    proto.graph.node.append(node("ArgMax", "j", "label", axis=1, name="select"))
    proto.graph.output.add(name="label")
    loaded = tynx.load(proto, trainable="auto")
    with pytest.raises(ValueError, match=r"'select' \(ArgMax\) depends on it"):
        loaded.replace_head(3)
    assert loaded(X)["y"].shape == (1, 8, 20)


def test_a_transposed_convolution_is_a_head():
    nodes = [node("ConvTranspose", "x w b", "a", strides=[2, 2]), node("Softplus", "a", "y")]
    proto = model(
        nodes, {"x": [*X.shape]}, {"y": [1, 2, 8, 8]}, {"w": normal(3, 2, 2, 2), "b": normal(2)}
    )
    loaded = tynx.load(proto, trainable="auto").replace_head(5)
    assert list(loaded(X).shape) == loaded.get_outputs()[0].shape == [1, 5, 8, 8]
