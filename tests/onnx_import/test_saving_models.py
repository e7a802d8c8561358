"""`Model.save`: the original graph with the new weights, and never half a file."""

import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tynx
from support.small_models import (
    assert_same,
    constant,
    graph,
    ints,
    mlp,
    model,
    node,
    normal,
    ort_run,
)

FEED = {"x": normal(2, 4)}


def tuned(source):
    loaded = tynx.load(source, trainable="auto")
    for parameter in loaded.parameters():
        parameter.data.mul_(0.5)
    return loaded


def test_everything_but_the_weights_is_kept(tmp_path):
    proto = mlp(width=2048)
    proto.doc_string, proto.producer_name = "about", "maker"
    helper.set_model_props(proto, {"licence": "MIT"})
    proto.graph.initializer.append(numpy_helper.from_array(normal(3000), "unused"))
    proto.graph.node.append(node("Neg", "hidden", "unread"))
    tynx.load(proto, trainable="auto").save(tmp_path / "same.onnx")
    assert onnx.load(tmp_path / "same.onnx") == proto

    tuned(proto).save(tmp_path / "tuned.onnx")
    for tensor in proto.graph.initializer[:4]:
        tensor.raw_data = (0.5 * numpy_helper.to_array(tensor)).tobytes()
    assert onnx.load(tmp_path / "tuned.onnx") == proto


def test_weights_in_constant_nodes_subgraphs_functions_and_sparse_form(tmp_path):
    opsets = [helper.make_opsetid("", 18)]
    inside = [constant("k", normal(4, 4)), node("MatMul", "p k", "q")]
    layer = helper.make_function("local", "Layer", ["p"], ["q"], inside, opsets)
    branches = {
        name: graph([node("Mul", "d k", "out")], {}, "out", {"k": normal(4, seed=seed)})
        for seed, name in enumerate(["then_branch", "else_branch"])
    }
    nodes = [
        node("Layer", "x", "a", domain="local"),
        node("Layer", "a", "b", domain="local"),
        node("Constant", "", "listed", value_floats=normal(4).tolist()),
        node("Add", "b listed", "c"),
        node("MatMul", "c sparse", "d"),
        node("If", "flag", "y", **branches),
    ]
    proto = model(
        nodes, {"x": [2, 4], "flag": ("bool", [])}, "y", domains=["local"], functions=[layer]
    )
    values, indices = numpy_helper.from_array(normal(3), "sparse"), ints(0, 5, 14)
    proto.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, numpy_helper.from_array(indices), [4, 4])
    )
    loaded = tuned(proto)
    assert len(list(loaded.parameters())) == 5
    loaded.save(tmp_path / "tuned.onnx")
    for flag in (True, False):
        feed = {**FEED, "flag": np.array(flag)}
        assert_same([loaded(feed)], ort_run(tmp_path / "tuned.onnx", feed))


@pytest.mark.parametrize("external", [False, True])
def test_packed_constants_survive(tmp_path, external):
    codes = np.arange(4 * 4097) % 16 - 8
    nodes = [node("DequantizeLinear", "q step", "w"), node("Gemm", "x w b", "y")]
    proto = model(nodes, {"x": [2, 4]}, "y", {"step": np.float32(0.1), "b": normal(4097)}, opset=21)
    packed = codes.astype(helper.tensor_dtype_to_np_dtype(TensorProto.INT4)).reshape(4, 4097)
    proto.graph.initializer.append(numpy_helper.from_array(packed, "q"))
    with pytest.warns(UserWarning, match="quantised"):
        loaded = tuned(proto)
    loaded.save(tmp_path / "tuned.onnx", external_data=external)
    assert_same([loaded(FEED)], ort_run(tmp_path / "tuned.onnx", FEED))


@pytest.mark.parametrize("external", [None, True])
def test_saving_onto_the_file_that_it_came_from(tmp_path, external):
    path = tmp_path / "model.onnx"
    onnx.save(mlp(width=2048), path, save_as_external_data=True, location="model.onnx.data")
    for _ in range(3):
        loaded = tuned(path)
        loaded.save(path, external_data=external)
        assert_same([loaded(FEED)], ort_run(path, FEED), 1e-4)
    # Data that tynx wrote is replaced. Data that it didn't write may serve another model.
    assert len(list(tmp_path.iterdir())) == (3 if external else 2)
    assert (tmp_path / "model.onnx.data").exists()


def test_a_copy_of_the_model_keeps_its_data(tmp_path):
    path, loaded = tmp_path / "model.onnx", tuned(mlp(width=2048))
    loaded.save(path, external_data=True)
    (tmp_path / "backup.onnx").write_bytes(path.read_bytes())
    tuned(path).save(path, external_data=True)
    assert_same([loaded(FEED)], ort_run(tmp_path / "backup.onnx", FEED), 1e-4)


def test_large_weights_go_to_external_data(tmp_path, monkeypatch):
    from tynx_onnx._reading import write

    monkeypatch.setattr(write, "MAX_EMBEDDED_BYTES", 10_000)
    loaded, path = tuned(mlp(width=2048)), tmp_path / "model.onnx"
    loaded.save(path)
    assert path.stat().st_size < 1000
    assert_same([loaded(FEED)], ort_run(path, FEED), 1e-4)
    with pytest.raises(ValueError, match="do not fit one file"):
        loaded.save(path, external_data=False)


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("failing", ["fsync", "replace"])
def test_a_failed_save_leaves_the_folder_as_it_was(tmp_path, monkeypatch, external, failing):
    path = tmp_path / "model.onnx"
    tuned(mlp(width=2048)).save(path, external_data=external)
    before = {each: each.read_bytes() for each in tmp_path.iterdir()}

    def fail(*args):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, failing, fail)
    with pytest.raises(OSError, match="No space"):
        tuned(path).save(path, external_data=external)
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == before


def test_bad_destinations(tmp_path):
    with pytest.raises(IsADirectoryError, match="got the folder"):
        tuned(mlp()).save(tmp_path)
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        tuned(mlp()).save(tmp_path / "absent" / "model.onnx")
