import hashlib
import io
import math
import subprocess
import sys
import time
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.numpy
from onnx import TensorProto, helper

import tynx
from tynx import _dtypes, _plugins, nn


def saved(value):
    stream = io.BytesIO()
    tynx.save(value, stream)
    return stream.getvalue()


def test_plain_values_come_back_with_their_types():
    value = {
        "numbers": [1, -(2**70), 0.1, -0.0, math.inf, True, None, "é\n", b"\x00\xff"],
        3: (1, (2, [3])),
        (1, "a"): OrderedDict(z={"tuple": 1}, a={4, 5}),
        "kinds": [tynx.float16, np.float32(0.1), np.int64(7), frozenset([1])],
    }
    assert repr(tynx.load(saved(value))) == repr(value)


@pytest.mark.parametrize("dtype", _dtypes.ALL_DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_every_dtype(dtype, shape):
    tensor = (tynx.rand(shape) * 100).to(dtype)
    loaded = tynx.load(io.BytesIO(saved(tensor)))
    assert (loaded.dtype, loaded.shape) == (dtype, shape)
    assert loaded.double().tolist() == tensor.double().tolist()


def test_arrays_parameters_views_and_clashing_names():
    base = tynx.arange(6.0).reshape(2, 3)
    array = np.arange(6, dtype=">i4").reshape(2, 3).T
    value = {"a.b": base[:, 1], "a": {"b": nn.Parameter(base)}, "__metadata__": array}
    loaded = tynx.load(saved(value), map_location="numpy", weights_only=True)
    assert (loaded["a.b"].tolist(), loaded["a.b"].device) == ([1, 4], "numpy")
    assert isinstance(loaded["a"]["b"], nn.Parameter) and loaded["a"]["b"].requires_grad
    np.testing.assert_array_equal(loaded["__metadata__"], array)


def test_a_state_dict_is_ordinary_safetensors_both_ways(tmp_path):
    model, path = nn.Linear(3, 2), tmp_path / "weights.pt"
    tynx.save(model.state_dict(), path)
    arrays = safetensors.numpy.load_file(path)
    np.testing.assert_array_equal(arrays["weight"], model.weight.detach().numpy())
    safetensors.numpy.save_file({name: array + 1 for name, array in arrays.items()}, path)
    model.load_state_dict(tynx.load(path))
    np.testing.assert_array_equal(model.bias.detach().numpy(), arrays["bias"] + 1)


def test_what_would_need_pickle_is_refused(tmp_path):
    cycle = []
    cycle.append(cycle)
    with pytest.raises(TypeError, match=r"Linear at 'run.model'; save its state_dict"):
        tynx.save({"run": {"model": nn.Linear(1, 1)}}, tmp_path / "x")
    with pytest.raises(TypeError, match="ndarray"):
        tynx.save(np.array(["text"]), tmp_path / "x")
    with pytest.raises(ValueError, match="holds itself"):
        tynx.save(cycle, tmp_path / "x")
    assert not list(tmp_path.iterdir())


def test_load_goes_by_content(tmp_path):
    info = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [2]) for name in "xy"]
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "g", info[:1], info[1:])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    (tmp_path / "model.pt").write_bytes(model.SerializeToString())
    tynx.save({"a": 1}, tmp_path / "state.onnx")
    assert tynx.load(tmp_path / "state.onnx") == {"a": 1}
    for source in (tmp_path / "model.pt", model, model.SerializeToString()):
        assert tynx.load(source).inputs == ["x"]
    with pytest.raises(TypeError, match="trainable="):
        tynx.load(tmp_path / "model.pt", "auto")
    with pytest.raises(ValueError, match="safetensors"):
        tynx.load(tmp_path / "state.onnx", trainable="auto")


def test_load_without_the_onnx_add_on(tmp_path, monkeypatch):
    others = {name: plugin for name, plugin in _plugins.plugins().items() if name != "onnx"}
    monkeypatch.setattr(_plugins, "plugins", lambda: others)
    assert tynx.load(saved([tynx.ones(1)]))[0].item() == 1
    with pytest.raises(ImportError, match=r"tynx\[onnx\]"):
        tynx.load(b"\x08\x0a")


def pytorch_archive():
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("model/data.pkl", b"")
    return stream.getvalue()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"<!DOCTYPE html><html>", "HTML"),
        (pytorch_archive(), "truncated or damaged"),
        (saved(np.ones(9))[:-5], "truncated"),
        (saved(np.ones(9))[:40], "truncated"),
        (safetensors.numpy.save({"a": np.ones(9)})[:-5], "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_named(tmp_path, contents, message):
    (tmp_path / "model.pt").write_bytes(contents)
    with pytest.raises(tynx.CheckpointError, match=rf"model\.pt.*{message}"):
        tynx.load(tmp_path / "model.pt")


def test_folders(tmp_path):
    with pytest.raises(IsADirectoryError, match="folder"):
        tynx.load(tmp_path, "cpu")
    with pytest.raises(IsADirectoryError, match="folder"):
        tynx.save(1, tmp_path)
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        tynx.save(1, tmp_path / "absent" / "x")


def test_a_later_format_asks_for_an_upgrade():
    data = saved(1).replace(b'"tynx.format":"1"', b'"tynx.format":"2"')
    blank = data[:40] + b"0" * 64 + data[104:]
    with pytest.raises(tynx.CheckpointError, match=r"format 2.*upgrade"):
        tynx.load(data[:40] + hashlib.sha256(blank).hexdigest().encode() + data[104:])


def test_mutated_foreign_files_load_or_raise():
    original = safetensors.numpy.save({"a": np.ones((2, 3), "f"), "b": np.ones((0, 2), bool)})
    random, refused = np.random.default_rng(0), 0
    for _ in range(1000):
        data = bytearray(original)
        data[random.integers(len(data))] = random.choice([*b'0129,"[]{}F', random.integers(256)])
        try:
            assert len(tynx.load(data, "cpu")) == 2
        except tynx.CheckpointError:
            refused += 1
    assert 500 < refused < 1000


@pytest.mark.parametrize("delay", [0.0, 0.013, 0.04])
def test_kill_during_a_save_leaves_a_whole_file(tmp_path, delay):
    script = """
import itertools, sys, tynx
for n in itertools.count():
    tynx.save({"n": n, "values": tynx.full((2_000_000,), n % 100)}, sys.argv[1])
    print(flush=True)
"""
    path = tmp_path / "state"
    with subprocess.Popen([sys.executable, "-c", script, path], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        time.sleep(delay)
        child.kill()
    state = tynx.load(path)
    assert (state["values"].numpy() == state["n"] % 100).all()


def test_a_full_disk_leaves_the_previous_file(tmp_path):
    script = """
import resource, sys, tynx
model = tynx.nn.Linear(100, 100)
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
tynx.save_checkpoint(sys.argv[1], model)
"""
    path = tmp_path / "state"
    tynx.save("before", path)
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, timeout=120)
    assert b"OSError" in result.stderr
    assert tynx.load(path) == "before"
    assert list(tmp_path.iterdir()) == [path]
