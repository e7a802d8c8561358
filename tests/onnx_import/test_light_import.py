"""A model runs without the `onnx` package's own imports."""

import subprocess
import sys

import onnx

from support.small_models import graph, mlp, model, node
from tynx_onnx._ir import dtypes


def test_the_messages_are_onnxs_own_though_it_is_imported_later(tmp_path):
    onnx.save(mlp(), tmp_path / "model.onnx")
    code = """if True:
        import sys
        from tynx_onnx._reading.read import ModelFile
        file = ModelFile(sys.argv[1])
        assert file.read(file.proto.graph.initializer[0], "").shape == (16, 4)
        assert not {"onnx", "ml_dtypes"} & sys.modules.keys()
        import onnx
        assert type(file.proto) is onnx.ModelProto is onnx.onnx_ml_pb2.ModelProto
        onnx.checker.check_model(file.proto)
    """
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.onnx"], check=True)


def test_control_flow_runs_without_the_package(tmp_path):
    branches = {
        f"{way}_branch": graph([node("Neg", "x", way)], {}, way) for way in ("then", "else")
    }
    proto = model([node("If", "c", "y", **branches)], {"x": [1], "c": ("bool", [])}, "y")
    onnx.save(proto, tmp_path / "model.onnx")
    code = """if True:
        import sys, numpy as np, tynx
        feed = {"x": np.ones(1, "f"), "c": np.array(True)}
        assert tynx.Session(sys.argv[1]).run(None, feed) == [-1] and "onnx" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.onnx"], check=True)


def test_every_element_type_has_the_name_that_numpy_gives_it():
    for code in set(onnx.helper.get_all_tensor_dtypes()) - {onnx.TensorProto.STRING}:
        assert dtypes.dtype_name(code) == onnx.helper.tensor_dtype_to_np_dtype(code).name
