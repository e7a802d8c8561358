"""Session, as a stand-in for ONNX Runtime's, and the checks on what it is called with."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto, helper

import tynx
from support.small_models import (
    assert_matches_ort,
    assert_same,
    ints,
    mlp,
    model,
    node,
    normal,
    ort_run,
    ort_session,
)


def two_outputs():
    nodes = [node("Add", "a b", "sum"), node("Sub", "a b", "difference")]
    return model(nodes, {"a": ["n", 2], "b": [None, 2]}, {"sum": ["n", 2], "difference": ["n", 2]})


def test_describes_itself_as_onnx_runtime_does():
    proto = two_outputs()
    proto.producer_name, proto.doc_string, proto.model_version = "maker", "about", 3
    helper.set_model_props(proto, {"licence": "MIT"})
    ours, theirs = tynx.Session(proto.SerializeToString()), ort_session(proto)
    for method in ("get_inputs", "get_outputs"):
        described = [
            [(v.name, v.type, v.shape) for v in getattr(s, method)()] for s in (ours, theirs)
        ]
        assert described[0] == described[1]
    for field in ("producer_name", "graph_name", "description", "version", "custom_metadata_map"):
        assert getattr(ours.get_modelmeta(), field) == getattr(theirs.get_modelmeta(), field)
    assert (ours.inputs, ours.outputs) == (["a", "b"], ["sum", "difference"])


def test_every_way_to_call():
    a, b = normal(3, 2), normal(1, 2)
    session = tynx.load(two_outputs())
    for _ in range(2):
        assert_same(session.run(["difference", "sum"], {"b": b, "a": a}), [a - b, a + b])
    first, second = tynx.Tensor(a), tynx.Tensor(b)
    for results in (session(first, second), session(first, b=second), session({"a": a, "b": b})):
        assert_same([results["sum"], results["difference"]], [a + b, a - b])
    assert_same(tynx.load_onnx(two_outputs())([a, b]), [a + b, a - b])
    assert_same(session.run(["sum"], {"a": a.tolist(), "b": [[1, 2]]}), [a + np.float32([1, 2])])


def test_onnx_backend_interface():
    from tynx_onnx import backend

    a, b = normal(3, 2), normal(1, 2)
    results = backend.prepare(two_outputs()).run([a, b])
    assert_same([results[0], results["difference"]], [a + b, a - b])
    assert_same(list(backend.run_node(node("Mul", "p q", "r"), [a, b])), [a * b])
    assert backend.supports_device("CPU")
    assert not backend.is_compatible(model([node("Mystery", "x", "y")], {"x": [1]}, "y"))


def test_providers_choose_the_first_usable_backend():
    session = tynx.Session(mlp(), providers=["NoSuchExecutionProvider", "CPUExecutionProvider"])
    assert (session.backend, session.get_providers()) == ("flex", ["CPUExecutionProvider"])
    with pytest.raises(RuntimeError, match="NoSuchExecutionProvider"):
        tynx.Session(mlp(), providers=["NoSuchExecutionProvider"])


@pytest.mark.parametrize(
    ("feed", "error", "message"),
    [
        ({"z": normal(1, 4)}, ValueError, r"no input named 'z'; expected one of \['x'\]"),
        ({"x": normal(1, 4), "z": normal(1)}, ValueError, "no input named 'z'"),
        ({}, ValueError, r"missing the inputs \['x'\]"),
        ({"x": normal(4)}, ValueError, "'x': expected rank 2 .* got rank 1 .* add a batch axis"),
        ({"x": normal(1, 5)}, ValueError, r"'x': expected shape \['batch', 4\], got \[1, 5\]"),
        ({"x": np.zeros((1, 4))}, TypeError, "'x': expected dtype float32, got float64"),
        ({"x": object()}, TypeError, "'x': expected an array or a tensor, got object"),
        ([normal(1, 4)], TypeError, "expected a dict"),
    ],
)
def test_bad_calls(feed, error, message):
    session = tynx.Session(mlp())
    session.run(None, {"x": normal(1, 4)})
    with pytest.raises(error, match=message):
        session.run(None, feed)


def test_wrong_output_name_and_nhwc():
    session = tynx.Session(model([node("Relu", "x", "y")], {"x": ["n", 3, 8, 8]}, "y"))
    with pytest.raises(ValueError, match=r"no output named 'z'; expected one of \['y'\]"):
        session.run(["z"], {"x": normal(1, 3, 8, 8)})
    with pytest.raises(ValueError, match="looks like NHWC"):
        session.run(None, {"x": normal(1, 8, 8, 3)})


def test_index_out_of_range_names_the_node_and_leaves_the_session_usable():
    table = normal(20, 4)
    proto = model(
        [node("Gather", "t i", "y", name="lookup")], {"i": ("int64", [2])}, "y", {"t": table}
    )
    session = tynx.Session(proto)
    for bad in (20, -21, 20):
        with pytest.raises(IndexError, match="lookup"):
            session.run(None, {"i": ints(0, bad)})
        assert_same(session.run(None, {"i": ints(3, -1)}), [table[[3, -1]]])


@pytest.mark.parametrize(
    ("a", "b", "error"), [(1, 0, ZeroDivisionError), (-(2**63), -1, OverflowError)]
)
@pytest.mark.parametrize("stored", [False, True])
def test_integer_division_that_has_no_answer(a, b, error, stored):
    feed, spec = {"a": ints(a), "b": ints(b)}, ("int64", [1])
    inputs = {} if stored else dict.fromkeys(feed, spec)
    proto = model(
        [node("Div", "a b", "y", name="ratio")], inputs, {"y": spec}, feed if stored else {}
    )
    with pytest.raises(error, match="ratio"):
        tynx.Session(proto).run(None, {} if stored else feed)


def test_arrays_of_any_layout():
    session, x = tynx.Session(mlp()), normal(6, 4)
    read_only = x.copy()
    read_only.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(6, 4)
    strided = np.repeat(x, 2, 1)[:, ::2]
    for array in (x, np.asfortranarray(x), strided, x[::-1].copy()[::-1], read_only, unaligned):
        assert_same(session.run(None, {"x": array}), ort_run(mlp(), {"x": x}))
    for _ in range(2):
        assert_same(session.run(None, {"x": x.astype(">f4")}), ort_run(mlp(), {"x": x}))


def test_the_caller_owns_the_results():
    weights = {"w": normal(100), "small": normal(2)}
    nodes = [node("Identity", "x", "y"), node("Identity", "w", "v"), node("Identity", "small", "s")]
    session, x = tynx.Session(model(nodes, {"x": [3]}, "y v s w", weights)), normal(3)
    expected = [normal(3), weights["w"], weights["small"], weights["w"]]
    for _ in range(2):
        results = session.run(None, {"x": x})
        assert_same(results, expected)
        for result in results:
            result[:] = 0
        tensors = session(tynx.Tensor(x))
        assert_same(list(tensors.values()), expected)
        for tensor in tensors.values():
            tensor.zero_()


def test_nan_passes_through_relu_max_and_pooling():
    nodes = [
        node("Relu", "x", "r"),
        node("MaxPool", "r", "p", kernel_shape=[2, 2], strides=[2, 2]),
        node("Max", "zero p", "m"),
        node("ReduceMax", "m", "y", keepdims=0),
    ]
    session = tynx.Session(model(nodes, {"x": [1, 1, 4, 4]}, "y", {"zero": np.float32(0)}))
    for position in range(16):
        x = normal(1, 1, 4, 4)
        x.flat[position] = np.nan
        assert np.isnan(session.run(None, {"x": x})[0])


def test_an_initializer_listed_as_an_input_is_a_default():
    proto = model([node("Mul", "x w", "y")], {"x": [3], "w": [3]}, "y", {"w": normal(3, seed=1)})
    x = normal(3)
    session = assert_matches_ort(proto, {"x": x}, {"x": x, "w": x})
    assert session.inputs == ["x"]
    assert [info.name for info in session.get_overridable_initializers()] == ["w"]


def test_sequences_optionals_and_strings():
    item = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
    sequence = helper.make_sequence_type_proto(item)
    nodes = [
        node("SequenceInsert", "s x", "longer"),
        node("OptionalHasElement", "maybe", "has"),
        node("Concat", "text text", "twice", axis=0),
    ]
    outputs = {"has": ("bool", []), "twice": ("object", [4])}
    proto = model(nodes, {"x": [2], "text": ("object", [2])}, outputs)
    proto.graph.input.add(name="s", type=sequence)
    proto.graph.input.add(name="maybe", type=helper.make_optional_type_proto(item))
    proto.graph.output.add(name="longer", type=sequence)
    feed = {"x": normal(2), "text": np.array(["a", "ü"], object), "s": [normal(3), normal(1)]}
    assert_matches_ort(
        proto, {**feed, "maybe": None}, {**feed, "s": [normal(4)], "maybe": normal(1)}
    )


def test_gradients_reach_the_inputs():
    x = tynx.Tensor(normal(2, 4), requires_grad=True)
    tynx.Session(mlp())(x).sum().backward()
    step = 1e-2 * normal(2, 4, seed=1)
    above, below = (ort_run(mlp(), {"x": normal(2, 4) + s})[0].sum() for s in (step, -step))
    assert (x.grad.numpy() * step).sum() == pytest.approx((above - below) / 2, rel=1e-2)


def test_eight_threads_on_one_session():
    session, theirs = tynx.Session(mlp(width=256)), ort_session(mlp(width=256))

    def work(thread):
        for call in range(60):
            feed = {"x": normal(1 + (thread + call) % 23, 4, seed=100 * thread + call)}
            assert_same(session.run(None, feed), theirs.run(None, feed), 1e-4)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
