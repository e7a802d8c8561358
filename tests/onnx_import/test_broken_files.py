"""A bad file gets an ordinary exception that names the cause."""

import io
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tynx
from support.small_models import assert_same, graph, mlp, model, node, normal, ort_run
from tynx_onnx import InvalidModelError


def pytorch_archive():
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02}q\x00.")
    return stream.getvalue()


@pytest.mark.parametrize(
    ("contents", "diagnosis"),
    [
        (b"", "is empty"),
        (mlp().SerializeToString()[:300], "truncated"),
        (mlp(width=4096).SerializeToString()[:-5000], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html><body>404</body></html>", "HTML page"),
        (pytorch_archive(), "PyTorch archive"),
        (b'\x10\0\0\0\0\0\0\0{"__metadata__"}', "safetensors"),
        (b"\xff\x00" * 32, "corrupt"),
        (b"\x08\x08", "has no graph"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_says_what_the_file_looks_like(tmp_path, contents, diagnosis):
    path = tmp_path / "model.onnx"
    path.write_bytes(contents)
    with pytest.raises(InvalidModelError, match=rf"model\.onnx.*{diagnosis}"):
        tynx.Session(path)


def test_missing_file_folder_and_wrong_type(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.onnx.* does not exist"):
        tynx.Session(tmp_path / "absent.onnx")
    onnx.save(mlp(), tmp_path / "inside.onnx")
    with pytest.raises(IsADirectoryError, match=r"is a folder; it holds inside\.onnx"):
        tynx.load(tmp_path, trainable="auto")
    with pytest.raises(TypeError, match="expected a path, bytes or an onnx"):
        tynx.Session(3)


@pytest.mark.parametrize("width", [16, 4096])
@pytest.mark.parametrize("size", [5, 1 << 40, -4])
def test_dims_that_disagree_with_the_payload(width, size):
    proto = mlp(width=width)
    proto.graph.initializer[0].dims[1] = size
    with pytest.raises(InvalidModelError, match=rf"'body\.weight'.*dims \[{width}, {size}\]"):
        tynx.Session(proto)


def test_too_few_listed_values():
    proto = model([node("Add", "x w", "y")], {"x": [3]}, "y")
    proto.graph.initializer.add(name="w", dims=[3], data_type=1, float_data=[1, 2])
    with pytest.raises(InvalidModelError, match="need 3 values, but its data has 2"):
        tynx.Session(proto)


def test_large_listed_floats_are_read_by_offset():
    values = normal(5000)
    proto = model([node("Add", "x w", "y")], {"x": [5000]}, "y")
    proto.graph.initializer.append(helper.make_tensor("w", TensorProto.FLOAT, [5000], values))
    assert_same(tynx.Session(proto).run(None, {"x": values}), [2 * values])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (
            [node("Add", "x b", "a", name="one"), node("Neg", "a", "b"), node("Neg", "b", "y")],
            "cycle.*'one'",
        ),
        ([node("Add", "x y", "y")], "cycle"),
        ([node("Add", "x ghost", "y")], "'ghost', which nothing defines"),
        ([node("Neg", "x", "y"), node("Abs", "x", "y")], "'y' is defined twice"),
        ([node("Neg", "x", "z")], "output reads 'y'"),
    ],
)
def test_graphs_that_make_no_sense(nodes, message):
    with pytest.raises(InvalidModelError, match=message):
        tynx.Session(model(nodes, {"x": [2]}, "y"))


def test_limit_on_rank():
    proto = model([node("Add", "x w", "y")], {"x": [1]}, "y", {"w": np.ones([1] * 33, np.float32)})
    with pytest.raises(InvalidModelError, match="rank is 33, over the limit of 32"):
        tynx.Session(proto)


def nested_ifs(depth):
    proto = model([], {"x": [2], "c": ("bool", [])}, f"y{depth}")
    body = proto.graph
    for level in range(depth, 0, -1):
        other = graph([node("Abs", "x", f"e{level}")], {}, f"e{level}")
        body.node.append(node("If", "c", f"y{level}", else_branch=other))
        branch = body.node[-1].attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH)
        body = branch.g
        body.output.add(name=f"y{level - 1}")
    body.node.append(node("Neg", "x", "y0"))
    return proto


def test_limit_on_nesting():
    x = normal(2)
    assert_same(tynx.Session(nested_ifs(25)).run(None, {"x": x, "c": np.array(True)}), [-x])
    with pytest.raises(InvalidModelError, match=r"nested (over|more than) 32 deep"):
        tynx.Session(nested_ifs(40))


def calls(name, *callees):
    values = ["x", *(f"t{i}" for i in range(len(callees) - 1)), "y"]
    nodes = [
        node(f, [a], [b], domain="f") for f, a, b in zip(callees, values, values[1:], strict=False)
    ]
    return helper.make_function("f", name, ["x"], ["y"], nodes, [helper.make_opsetid("f", 1)])


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ([calls("F0", "F0")], "calls itself"),
        ([calls(f"F{i}", *[f"F{i + 1}"] * 4) for i in range(25)], "expand to over 1000000 nodes"),
    ],
    ids=["recursive", "exponential"],
)
def test_limit_on_functions(functions, message):
    proto = model(
        [node("F0", "x", "y", domain="f")], {"x": [2]}, "y", domains="f", functions=functions
    )
    with pytest.raises(InvalidModelError, match=message):
        tynx.Session(proto)


def save_external(folder, location="weights.bin"):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(mlp(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    proto = onnx.load(path, load_external_data=False)
    for tensor in proto.graph.initializer:
        tensor.external_data[0].value = location
    path.write_bytes(proto.SerializeToString())
    return path


def assert_is_the_mlp(path):
    feed = {"x": normal(2, 4)}
    assert_same(tynx.Session(path).run(None, feed), ort_run(mlp(), feed))


def test_external_data_loads(tmp_path):
    assert_is_the_mlp(save_external(tmp_path))


def test_external_data_missing_or_short(tmp_path):
    path = save_external(tmp_path)
    data = tmp_path / "weights.bin"
    data.write_bytes(data.read_bytes()[:-4])
    with pytest.raises(InvalidModelError, match=r"weights\.bin.* is too short"):
        tynx.Session(path)
    data.unlink()
    with pytest.raises(FileNotFoundError, match=r"weights\.bin.* is missing"):
        tynx.Session(path)
    with pytest.raises(InvalidModelError, match="load the model by its path"):
        tynx.Session(path.read_bytes())


@pytest.mark.parametrize("way", ["dots", "absolute", "link", "linked folder"])
def test_external_data_outside_the_folder(tmp_path, way):
    outside = tmp_path / "weights.bin"
    locations = {
        "dots": "../weights.bin",
        "absolute": str(outside),
        "linked folder": "up/weights.bin",
    }
    path = save_external(tmp_path / "model", locations.get(way, "weights.bin"))
    (path.parent / "weights.bin").rename(outside)
    (path.parent / "weights.bin").symlink_to(outside)
    (path.parent / "up").symlink_to(tmp_path)
    with pytest.raises(InvalidModelError, match="outside the model's folder"):
        tynx.Session(path)


def test_hugging_face_cache_loads(tmp_path):
    path = save_external(tmp_path / "snapshots" / "0123" / "onnx")
    (tmp_path / "blobs").mkdir()
    for blob, name in enumerate(["model.onnx", "weights.bin"]):
        (path.parent / name).rename(tmp_path / "blobs" / str(blob))
        (path.parent / name).symlink_to(f"../../../blobs/{blob}")
    assert_is_the_mlp(path)


def test_a_cache_with_shared_blobs_loads_but_no_link_out_of_it(tmp_path):
    repository, shared = tmp_path / "hub" / "models--a--b", tmp_path / "hub" / "blobs" / "ab"
    path = save_external(repository / "snapshots" / "0123")
    for folder in (repository / "blobs", shared):
        folder.mkdir(parents=True)
    for name in ("model.onnx", "weights.bin"):
        (path.parent / name).rename(shared / name)
        (repository / "blobs" / name).symlink_to(shared / name)
        (path.parent / name).symlink_to(repository / "blobs" / name)
    assert_is_the_mlp(path)
    (shared / "weights.bin").rename(tmp_path / "outside.bin")
    (shared / "weights.bin").symlink_to(tmp_path / "outside.bin")
    with pytest.raises(InvalidModelError, match="outside the model's folder"):
        tynx.load(path)
