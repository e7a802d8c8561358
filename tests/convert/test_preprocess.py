import numpy as np
import onnx
import pytest

import tynx
from support.conversion_cases import CASES
from support.small_models import assert_same, graph, mlp, model, node, normal, ort_run


def assert_keeps_its_meaning(proto, feed, target):
    before = proto.SerializeToString()
    clean = tynx.onnx.preprocess(proto, target_opset=target)
    assert proto.SerializeToString() == before
    assert [entry.version for entry in clean.opset_import if not entry.domain] == [target]
    onnx.checker.check_model(clean, full_check=True)
    assert_same(ort_run(clean, feed), ort_run(proto, feed))
    return clean


def test_an_old_file_comes_out_current_and_with_shapes():
    proto, (feed,) = CASES["acas_with_batch"]()
    clean = assert_keeps_its_meaning(proto, feed, 20)
    assert [value.name for value in clean.graph.input] == ["x"]
    shapes = {
        v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in clean.graph.value_info
    }
    assert shapes["relu1"] == [1, 50]


def test_it_goes_down_too_and_keeps_metadata_and_dynamic_axes():
    proto = mlp()
    onnx.helper.set_model_props(proto, {"labels": "a,b,c"})
    clean = assert_keeps_its_meaning(proto, {"x": normal(3, 4)}, 13)
    assert [(entry.key, entry.value) for entry in clean.metadata_props] == [("labels", "a,b,c")]
    assert clean.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "batch"


@pytest.mark.parametrize(
    ("op_type", "opset", "mode", "scales"),
    [
        ("Upsample", 9, "linear", (2, 3)),
        ("Upsample", 9, "nearest", (1.5, 2.5)),
        ("Resize", 10, "linear", (0.6, 2)),
        ("Resize", 10, "nearest", (0.6, 0.7)),
    ],
)
def test_resampling_keeps_its_old_meaning(op_type, opset, mode, scales):
    weights = {"scales": np.float32([1, 1, *scales])}
    proto = model(
        [node(op_type, "x scales", "y", mode=mode)], {"x": [1, 1, 5, 6]}, "y", weights, opset
    )
    assert_keeps_its_meaning(proto, {"x": normal(1, 1, 5, 6)}, 18)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize(("source", "target"), [(11, 13), (13, 12)])
@pytest.mark.parametrize("attributes", [{}, {"axis": 1}, {"axis": 2}])
def test_the_softmax_family_keeps_its_meaning_or_is_refused(op_type, source, target, attributes):
    proto = model(
        [node(op_type, "x", "y", name="it", **attributes)], {"x": [2, 3, 4]}, "y", opset=source
    )
    is_last_axis = attributes.get("axis", 1 if source < 13 else 2) == 2
    if op_type == "Hardmax" and source == 13:
        with pytest.raises(tynx.onnx.ConversionError, match="Hardmax"):
            tynx.onnx.preprocess(proto, target)
    elif is_last_axis or (source < 13 and op_type != "Hardmax"):
        assert_keeps_its_meaning(proto, {"x": normal(2, 3, 4)}, target)
    else:
        with pytest.raises(tynx.onnx.ConversionError, match="node 'it'"):
            tynx.onnx.preprocess(proto, target)


def test_an_old_scan_is_refused_since_it_would_lose_its_batch_axis():
    steps = [node("Add", "total item", "next")]
    body = graph(steps, {"total": [2], "item": [2]}, {"next": [2]})
    scan = node("Scan", ["", "start", "x"], "y", name="it", body=body, num_scan_inputs=1)
    proto = model([scan], {"start": [1, 2], "x": [1, 3, 2]}, {"y": [1, 2]}, opset=8)
    with pytest.raises(tynx.onnx.ConversionError, match="node 'it'"):
        tynx.onnx.preprocess(proto, 9)


def test_nodes_are_sorted_and_what_nothing_needs_is_dropped():
    nodes = [node("Neg", "a", "y"), node("Add", "x spare", "dead"), node("Abs", "x", "a")]
    clean = tynx.onnx.preprocess(model(nodes, {"x": [2]}, "y", {"spare": normal(2)}))
    assert [each.op_type for each in clean.graph.node] == ["Abs", "Neg"]
    assert not clean.graph.initializer


def test_large_and_external_weights_come_inside(tmp_path):
    proto, feed = mlp(width=20000), {"x": normal(2, 4)}
    expected = ort_run(proto, feed)
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    clean = tynx.onnx.preprocess(tmp_path / "m.onnx", 19)
    assert [value.name for value in clean.graph.input] == ["x"]
    assert_same(ort_run(clean, feed), expected)


def test_local_functions_survive_a_conversion():
    opsets = [onnx.helper.make_opsetid("", 14)]
    twice = onnx.helper.make_function(
        "my", "Twice", ["a"], ["b"], [node("Add", "a a", "b")], opsets
    )
    nodes = [node("Twice", "x", "y", domain="my")]
    proto = model(nodes, {"x": [2]}, "y", opset=14, domains=["my"], functions=[twice])
    assert_keeps_its_meaning(proto, {"x": normal(2)}, 18)


@pytest.mark.parametrize(
    ("nodes", "problem"),
    [
        ([node("Relu", "nowhere", "y")], "nowhere"),
        ([node("Frobnicate", "x", "y")], "Frobnicate"),
        ([node("MatMul", "x x", "y")], "MatMul"),
        ([node("Relu", "x", "y", colour=1)], "colour"),
    ],
)
def test_an_invalid_model_is_refused(nodes, problem):
    with pytest.raises(tynx.onnx.InvalidModelError, match=problem):
        tynx.onnx.preprocess(model(nodes, {"x": [2, 3]}, "y"))


def test_an_opset_that_cannot_be_reached_is_refused():
    proto = model([node("Gelu", "x", "y")], {"x": [2]}, "y", opset=20)
    with pytest.raises(tynx.onnx.ConversionError, match=r"from opset 20 to 13.*Gelu"):
        tynx.onnx.preprocess(proto, target_opset=13)
    with pytest.raises(ValueError, match="target_opset from 1 to"):
        tynx.onnx.preprocess(proto, target_opset=999)
