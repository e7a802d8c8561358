"""`tynx.ort`. A test that takes `ort` runs on the real ONNX Runtime too, and so must hold there."""

import json
import queue
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper, parser

import tynx
import tynx.ort

X = np.float32([[1, 2, 3], [4, 5, 6]])
FEED = {"x": X, "at": np.array([1])}


def model(inputs="", **initializers):
    proto = parser.parse_model(f"""<ir_version: 9, opset_import: ["" : 18]>
        net (float[n, 3] x, int64[k] at {inputs}) => (float[] y, float[] picked) {{
            y = Mul(x, w)  picked = Gather(x, at)
        }}""")
    arrays = {"w": np.float32([1, 10, 100])} | initializers
    proto.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in arrays.items())
    return proto


FILE = model().SerializeToString()


@pytest.fixture(params=[tynx.ort, onnxruntime], ids=["tynx", "onnxruntime"])
def ort(request):
    return request.param


def errors(ort):
    return ort.capi.onnxruntime_pybind11_state


def test_a_session_describes_and_runs_a_model(ort, tmp_path):
    (path := tmp_path / "net.onnx").write_bytes(FILE)
    session = ort.InferenceSession(path, providers=[("CPUExecutionProvider", {})])
    described = [(a.name, a.type, a.shape) for a in (*session.get_inputs(), *session.get_outputs())]
    assert described == [
        ("x", "tensor(float)", ["n", 3]),
        ("at", "tensor(int64)", ["k"]),
        ("y", "tensor(float)", ["n", 3]),
        ("picked", "tensor(float)", ["k", 3]),
    ]
    assert (session._model_path, session.get_modelmeta().graph_name) == (str(path), "net")
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}
    picked, y = session.run(
        ["picked", "y"], {"x": X.tolist(), "at": ort.OrtValue.ortvalue_from_numpy(FEED["at"])}
    )
    np.testing.assert_array_equal(y, X * [1, 10, 100])
    np.testing.assert_array_equal(picked, X[1:])


def test_options_have_onnx_runtimes_fields_and_defaults():
    for kind in ("SessionOptions", "RunOptions"):
        ours, theirs = getattr(tynx.ort, kind)(), getattr(onnxruntime, kind)()
        for name in dir(theirs):
            if not name.startswith("_") and not callable(default := getattr(theirs, name)):
                assert getattr(ours, name) == getattr(default, "value", default), name
        with pytest.raises(AttributeError):
            ours.intra_op_threads = 1
    for name in tynx.ort.__all__:
        if members := getattr(getattr(tynx.ort, name), "__members__", None):
            real = getattr(onnxruntime, name).__members__
            assert members == {key: int(member) for key, member in real.items()}


def test_an_unavailable_provider_warns_and_the_next_is_used(ort):
    with pytest.warns(UserWarning, match="'QNNExecutionProvider' is not in available"):
        session = ort.InferenceSession(
            FILE, providers=["QNNExecutionProvider", "CPUExecutionProvider"]
        )
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_a_scalar_input_takes_a_vector_but_not_in_a_session(ort):
    file = parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 18]> g (float x) => (float y) { y = Neg(x) }'
    )
    session = ort.InferenceSession(file.SerializeToString())
    for x in (np.ones(1, "f"), np.ones((), "f"), np.ones(1, "f")):
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], -x, strict=True)
    with pytest.raises(ValueError, match="rank 0"):
        tynx.Session(file).run(None, {"x": np.ones(1, "f")})


def test_run_skips_what_the_outputs_do_not_need():
    session, feed = tynx.ort.InferenceSession(FILE), FEED | {"at": np.array([9])}
    assert session.run(["y"], feed)[0].shape == (2, 3)
    with pytest.raises(errors(tynx.ort).InvalidArgument):
        session.run(None, feed)


@pytest.mark.parametrize(
    ("names", "changes"),
    [
        (["z"], {}),
        (None, {"z": X}),
        (None, {"x": X.astype("f8")}),
        (None, {"x": X.T}),
        (None, {"at": np.array([9])}),
    ],
)
def test_a_bad_call_is_an_invalid_argument(ort, names, changes):
    with pytest.raises(errors(ort).InvalidArgument, match=r"\[ONNXRuntimeError\] : 2 : "):
        ort.InferenceSession(FILE).run(names, FEED | changes)


def test_other_failures(ort, tmp_path):
    with pytest.raises(ValueError, match=r"Required inputs \(\['at'\]\)"):
        ort.InferenceSession(FILE).run(None, {"x": X})
    with pytest.raises(errors(ort).NoSuchFile):
        ort.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(errors(ort).InvalidProtobuf):
        ort.InferenceSession(b"not a model")
    with pytest.raises(errors(ort).Fail):
        ort.SessionOptions().register_custom_ops_library(str(tmp_path / "ops.so"))
    options = ort.RunOptions()
    options.terminate = True
    with pytest.raises(errors(ort).Fail, match="terminate"):
        ort.InferenceSession(FILE).run(None, FEED, options)


def test_an_added_initializer_replaces_the_files(ort):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.float32([7, 8, 9]))
    options.add_initializer("w", value)
    for kind in (ort.InferenceSession, *[tynx.Session] * (ort is tynx.ort)):
        np.testing.assert_array_equal(kind(FILE, options).run(["y"], FEED)[0], X * [7, 8, 9])


def test_onnx_runtimes_own_options_cannot_be_read_and_so_warn():
    with pytest.warns(UserWarning, match="initializers"):
        tynx.Session(FILE, onnxruntime.SessionOptions())
    with pytest.warns(UserWarning, match="adapters"):
        tynx.Session(model(", float[3] w")).run(None, FEED, onnxruntime.RunOptions())


@pytest.mark.parametrize("how", ["values", "buffers", "folder"])
def test_external_data_for_a_model_in_memory(ort, how, tmp_path):
    w = np.arange(600, dtype="f").reshape(100, 2, 3)
    onnx.save(model(w=w), tmp_path / "net.onnx", save_as_external_data=True, location="w.bin")
    options, value, data = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(w), w.tobytes()
    if how == "values":
        options.add_external_initializers(["w"], [value])
    elif how == "buffers":
        options.add_external_initializers_from_files_in_memory(["w.bin"], [data], [len(data)])
    else:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(tmp_path))
    session = ort.InferenceSession((tmp_path / "net.onnx").read_bytes(), options)
    np.testing.assert_array_equal(session.run(["y"], FEED)[0], X * w)


@pytest.mark.parametrize("writer", [tynx.ort, onnxruntime], ids=["ours", "theirs"])
def test_an_active_adapter_feeds_its_weights(ort, writer, tmp_path):
    path, stored = str(tmp_path / "tuned.onnx_adapter"), writer.AdapterFormat()
    values = {"w": writer.OrtValue.ortvalue_from_numpy(np.float32([7, 8, 9]))}
    stored.set_adapter_version(3)
    stored.set_parameters(values)
    stored.export_adapter(path)
    assert ort.AdapterFormat.read_adapter(path).get_adapter_version() == 3
    adapter, options, file = (
        ort.LoraAdapter(),
        ort.RunOptions(),
        model(", float[3] w").SerializeToString(),
    )
    adapter.Load(path)
    options.add_active_adapter(adapter)
    for kind in (ort.InferenceSession, *[tynx.Session] * (ort is tynx.ort)):
        session = kind(file)
        np.testing.assert_array_equal(session.run(["y"], FEED, options)[0], X * [7, 8, 9])
        np.testing.assert_array_equal(session.run(["y"], FEED)[0], X * [1, 10, 100])


def test_a_cut_adapter_file_is_refused(tmp_path):
    path, stored = tmp_path / "tuned.onnx_adapter", tynx.ort.AdapterFormat()
    stored.set_parameters({"w": tynx.ort.OrtValue.ortvalue_from_numpy(X)})
    stored.export_adapter(path)
    whole = path.read_bytes()
    for length in range(len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(errors(tynx.ort).Fail, match="expected an adapter file"):
            tynx.ort.LoraAdapter().Load(path)


def test_a_free_dimension_can_be_fixed(ort):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("n", 2)
    session = ort.InferenceSession(FILE, options)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [2, 3]
    assert session.run(["y"], FEED)[0].shape == (2, 3)
    with pytest.raises(errors(ort).InvalidArgument):
        session.run(None, FEED | {"x": X.repeat(2, 0)})


def test_the_files_that_options_ask_for_are_written(ort, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "copy.onnx")
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = ort.InferenceSession(FILE, options)
    y = session.run(None, FEED)[0]
    assert "model_run" in {
        event["name"] for event in json.loads(Path(session.end_profiling()).read_text())
    }
    np.testing.assert_array_equal(tynx.Session(tmp_path / "copy.onnx").run(None, FEED)[0], y)


def test_run_async_calls_back_with_results_or_the_error(ort):
    options, answers = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(FILE, options)
    session.run_async(["picked"], FEED, lambda *given: answers.put(given), "mine")
    (picked,), data, error = answers.get(timeout=60)
    assert (picked.tolist(), data, error) == (X[1:].tolist(), "mine", "")
    wrong = FEED | {"at": np.array([9])}
    session.run_async(["picked"], wrong, lambda *given: answers.put(given), None)
    assert "9" in answers.get(timeout=60)[2]


def test_a_value_on_the_host_shares_its_array(ort):
    array = X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(array)
    assert (value.shape(), value.data_type(), value.element_type()) == ([2, 3], "tensor(float)", 1)
    assert (value.device_name(), value.data_ptr(), value.tensor_size_in_bytes()) == (
        "cpu",
        array.ctypes.data,
        24,
    )
    value.update_inplace(2 * X)
    np.testing.assert_array_equal(array, 2 * X)
    values = {"x": value, "at": ort.OrtValue.ortvalue_from_numpy(FEED["at"])}
    (picked,) = ort.InferenceSession(FILE).run_with_ort_values(["picked"], values)
    np.testing.assert_array_equal(picked.numpy(), 2 * X[1:])


def test_binding_reads_and_writes_the_callers_memory(ort):
    session, x, y = ort.InferenceSession(FILE), X.copy(), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_cpu_input("at", FEED["at"])
    binding.bind_output("picked")
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    for _ in range(2):
        x += 1
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(y, x * [1, 10, 100])
        np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], x[1:])
    binding.bind_output("y", "cpu", 0, np.float32, (1, 3), y.ctypes.data)
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)


def test_bound_values_stay_on_another_backend(monkeypatch):
    """The example backend stands in for a GPU."""
    session = tynx.ort.InferenceSession(FILE, providers=["numpy"])
    state = tynx.ort.OrtValue.ortvalue_from_numpy(X, "numpy")
    binding = session.io_binding()
    binding.bind_cpu_input("at", FEED["at"])
    binding.bind_output("y", "numpy")
    with monkeypatch.context() as patched:
        patched.setattr(type(tynx.device("numpy")._backend), "to_numpy", None)
        for _ in range(2):
            binding.bind_input("x", "numpy", 0, np.float32, state.shape(), state.data_ptr())
            session.run_with_iobinding(binding)
            (state,) = binding.get_outputs()
    assert state.device_name() == "numpy"
    np.testing.assert_array_equal(state.numpy(), X * [1, 100, 10000])
    with pytest.raises(RuntimeError, match="another library's device memory"):
        binding.bind_input("x", "numpy", 0, np.float32, X.shape, X.ctypes.data)
