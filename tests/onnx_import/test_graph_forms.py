"""Files as they really come: odd names, any order, functions, shape arithmetic, own operators."""

import numpy as np
import pytest
from onnx import AttributeProto, TensorProto, helper, numpy_helper

import tynx
from support.small_models import (
    assert_gradients_match_differences,
    assert_matches_ort,
    assert_same,
    constant,
    ints,
    mlp,
    model,
    node,
    normal,
    ort_run,
)
from tynx_onnx import UnsupportedOperatorError


def test_nodes_in_any_order_and_stale_value_info():
    proto = mlp()
    nodes = list(proto.graph.node)[::-1]
    del proto.graph.node[:]
    proto.graph.node.extend(nodes)
    proto.graph.value_info.append(helper.make_tensor_value_info("hidden", TensorProto.INT8, [7]))
    feed = {"x": normal(2, 4)}
    assert_same(tynx.Session(proto).run(None, feed), ort_run(mlp(), feed))


def test_any_characters_in_names():
    names = [
        "a/w:0",
        "a.w_0",
        "a",
        "17",
        "training",
        "save",
        ".x..y.",
        'q"\n',
        "a.w_0.more",
        "_modules",
    ]
    values = ["self", *(f"class {index}" for index in range(len(names)))]
    nodes = [
        node("MatMul", [x, w], [y]) for x, w, y in zip(values, names, values[1:], strict=False)
    ]
    weights = {name: 0.7 * normal(2, 2, seed=seed) for seed, name in enumerate(names)}
    proto = model(nodes, {"self": [3, 2]}, {values[-1]: None}, weights)
    assert_gradients_match_differences(proto, {"self": normal(3, 2)}, names)
    loaded = tynx.load(proto, trainable="auto")
    loaded.load_state_dict({name: tynx.eye(2) for name in names})
    assert_same(loaded({"self": normal(3, 2)}), normal(3, 2))


def test_constants_of_every_form():
    sparse = helper.make_sparse_tensor(
        numpy_helper.from_array(normal(2), "sparse"), numpy_helper.from_array(ints(0, 2)), [3]
    )
    nodes = [
        node("Constant", "", "a", value_floats=[1.0, 2.0, 3.5]),
        node("Constant", "", "b", value_float=0.5),
        node("Constant", "", "shape", value_ints=[3, 1]),
        node("Sum", "x a b sparse", "total"),
        node("Reshape", "total shape", "y"),
    ]
    proto = model(nodes, {"x": [3]}, "y")
    proto.graph.sparse_initializer.append(sparse)
    assert_matches_ort(proto, {"x": normal(3)})


def test_local_functions():
    leaky = node("LeakyRelu", "p", "out")
    leaky.attribute.add(name="alpha", ref_attr_name="slope", type=AttributeProto.FLOAT)
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
    block = helper.make_function(
        "local", "Block", ["x", "w"], ["out"], [node("MatMul", "x w", "p"), leaky], opsets,
        attribute_protos=[helper.make_attribute("slope", 0.3)],
    )  # fmt: skip
    calls = [
        node("Block", "x w", "p", domain="local"),
        node("Block", "p w", "out", domain="local", slope=0.7),
    ]
    pair = helper.make_function("local", "Pair", ["x", "w"], ["out"], calls, opsets)
    nodes = [node("Pair", "x w", "p", domain="local"), node("Block", "p v", "y", domain="local")]
    weights = {"w": normal(4, 4), "v": normal(4, 2)}
    proto = model(nodes, {"x": [3, 4]}, "y", weights, domains=["local"], functions=[block, pair])
    assert_matches_ort(proto, {"x": normal(3, 4)})
    assert_gradients_match_differences(proto, {"x": normal(3, 4)}, ["w", "v"])


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [("HardSwish", {}), ("Selu", {"alpha": 2.0}), ("LogSoftmax", {"axis": 0})],
)
def test_an_operator_without_a_lowering_runs_as_its_schema_function(
    monkeypatch, op_type, attributes
):
    from tynx_onnx._operators._binding import registry

    monkeypatch.delitem(registry._LOWERINGS, ("", op_type), raising=False)
    nodes = [node("Mul", "x w", "a"), node(op_type, "a", "y", **attributes)]
    proto = model(nodes, {"x": ["n", 3]}, "y", {"w": normal(3)})
    assert_matches_ort(proto, {"x": normal(2, 3)}, {"x": normal(5, 3)})
    assert_gradients_match_differences(proto, {"x": normal(2, 3)}, ["w"])


def test_one_error_lists_everything_unsupported():
    nodes = [
        node("Mystery", "x", "a", domain="com.example", name="first"),
        node("Relu", "a", "b", name="second", leak=0.1),
        node("Enigma", "b", "y", name="third"),
    ]
    with pytest.raises(UnsupportedOperatorError) as caught:
        tynx.Session(model(nodes, {"x": [2]}, "y", domains=["com.example"]))
    assert str(caught.value).splitlines()[1:4] == [
        "  - Mystery (domain com.example, opset 1) is unknown: node 'first'",
        "  - Relu (domain ai.onnx, opset 18) has the unknown attribute 'leak': node 'second'",
        "  - Enigma (domain ai.onnx, opset 18) is unknown: node 'third'",
    ]


def test_an_opset_from_the_future_is_refused():
    with pytest.raises(UnsupportedOperatorError, match=r"opset 999\) is newer than"):
        tynx.Session(model([node("Relu", "x", "y")], {"x": [2]}, "y", opset=999))


def test_a_users_own_operator_runs_and_trains():
    @tynx.onnx.register_operator("Repeated", domain="test.own")
    def repeated(x, w, times: int, *, gain=1.0):
        for _ in range(times):
            x = gain * x * w
        return x

    nodes = [node("Repeated", "x w n", "y", domain="test.own", gain=2.0)]
    x, w = normal(3), normal(3, seed=1)
    proto = model(nodes, {"x": [3], "n": ("int64", [])}, "y", {"w": w}, domains=["test.own"])
    loaded = tynx.load(proto, trainable="auto")
    assert_same(loaded(x, np.array(1)), 2 * x * w)
    loaded(x, np.array(2)).sum().backward()
    assert_same(loaded.w.grad, 8 * x * w)


def test_a_users_operator_may_read_values():
    @tynx.onnx.register_operator("OverPeak", domain="test.own")
    def over_peak(x):
        return x / x.max().item()

    nodes = [node("OverPeak", "x", "y", domain="test.own")]
    session = tynx.Session(model(nodes, {"x": [3]}, "y", domains=["test.own"]))
    for x in (np.float32([1, 2, 4]), np.float32([8, 2, 4]), np.float32([1, 5, 4])):
        assert_same(session.run(None, {"x": x}), [x / x.max()])


def traces_of(body, inputs, outputs, feeds):
    """Compare with ONNX Runtime, and count how often the graph's Python ran."""
    runs = []

    @tynx.onnx.register_operator("Count", domain="test.count")
    def count(x):
        runs.append(None)
        return x

    plain = model([node("Identity", "x", "in"), *body], inputs, outputs)
    counted = [node("Count", "x", "in", domain="test.count"), *body]
    session = tynx.Session(model(counted, inputs, outputs, domains=["test.count"]))
    for feed in feeds:
        assert_same(session.run(None, feed), ort_run(plain, feed))
    return len(runs)


def test_one_trace_serves_every_size():
    body = [
        *(constant(name, ints(value)) for name, value in {"zero": 0, "two": 2, "last": -1}.items()),
        constant("first", np.int64(0)),
        constant("second", np.int64(1)),
        node("Shape", "in", "shape"),
        node("Gather", "shape last", "width"),
        node("Div", "width two", "half"),
        node("Slice", "shape zero two", "leading"),
        node("Concat", "leading two half", "target", axis=0),
        node("Reshape", "in target", "split"),
        # How exporters spell expand(-1, ...), and positions counted up to a length.
        node("Concat", "leading last last", "wanted", axis=0),
        node("Shape", "wanted", "rank"),
        node("ConstantOfShape", "rank", "ones", value=numpy_helper.from_array(ints(1))),
        node("Equal", "wanted last", "is_free"),
        node("Where", "is_free ones wanted", "sizes"),
        node("Gather", "shape second", "length"),
        node("Range", "first length second", "positions"),
        node("Cast", "positions", "counted", to=TensorProto.FLOAT),
        node("Cast", "length", "count", to=TensorProto.FLOAT),
        constant("unit", np.float32(1)),
        node("Range", "unit count unit", "later"),
        node("ReduceSum", "later", "offset"),
        node("Add", "counted offset", "floats"),
        constant("column", ints(-1, 1, 1)),
        node("Reshape", "floats column", "tall"),
        node("Expand", "tall sizes", "expanded"),
        node("Div", "expanded count", "fraction"),
        node("Add", "split fraction", "y"),
    ]
    feeds = [{"x": normal(*shape, 6)} for shape in [(2, 7), (3, 11), (5, 5), (4, 2)]]
    assert traces_of(body, {"x": ["batch", "length", 6]}, "y", feeds) == 1


def test_shapes_that_depend_on_data():
    body = [
        constant("zero", np.float32(0)),
        constant("start", ints(0)),
        node("Shape", "in", "shape"),
        node("Greater", "in zero", "positive"),
        node("NonZero", "positive", "where"),
        node("Transpose", "where", "indices"),
        node("GatherND", "in indices", "picked"),
        node("ArgMax", "picked", "peak"),
        node("Slice", "picked start peak", "y"),
        node("Mul", "shape peak", "sizes"),
        node("ConstantOfShape", "sizes", "z"),
    ]
    feeds = [{"x": normal(5 + seed, 3, seed=seed)} for seed in range(30)]
    assert traces_of(body, {"x": ["n", 3]}, "y z", feeds) == 1


def test_sizes_that_each_need_their_own_trace_still_give_right_answers():
    nodes = [node("Resize", ["x", "", "scales"], "y")]
    proto = model(nodes, {"x": [1, 1, 4, 4], "scales": [4]}, "y")
    scales = [np.float32([1, 1, 1 + step / 4, 2]) for step in range(30)]
    assert_matches_ort(proto, *({"x": normal(1, 1, 4, 4), "scales": s} for s in scales))


def test_simplifying_changes_no_parameter_or_gradient():
    nodes = [
        node("Conv", "x w", "a"),
        node("BatchNormalization", "a scale shift mean variance", "b"),
        node("Mul", "b ones", "c"),
        node("Add", "c zeros", "d"),
        node("Mul", "d twin", "y"),
    ]
    weights = {"w": normal(3, 2, 1, 1), "scale": normal(3), "shift": normal(3, seed=1)}
    weights |= {"mean": normal(3, seed=2), "variance": 1 + normal(3, seed=3) ** 2}
    ones = np.ones((3, 1, 1), np.float32)
    weights |= {"ones": ones, "zeros": 0 * ones, "twin": ones}
    proto, x = model(nodes, {"x": [2, 2, 3, 3]}, "y", weights), normal(2, 2, 3, 3)
    assert_gradients_match_differences(proto, {"x": x}, weights.keys() - {"mean", "variance"})
    gradients = []
    for simplify in (True, False):
        loaded = tynx.load(proto, trainable="auto", simplify=simplify)
        loaded(x).square().sum().backward()
        gradients.append([parameter.grad.numpy() for parameter in loaded.parameters()])
        assert_same(
            tynx.Session(proto, simplify=simplify).run(None, {"x": x}), ort_run(proto, {"x": x})
        )
    assert_same(*gradients, 1e-4)


def test_float16_arithmetic_is_rounded_once_unless_asked_otherwise():
    half = ("float16", [2])
    nodes = [node("Add", "x big", "a"), node("Reshape", "a shape", "b"), node("Sub", "b big", "y")]
    weights = {"big": np.float16([2048, 2048]), "shape": ints(2)}
    proto, x = model(nodes, {"x": half}, {"y": half}, weights), np.float16([0.5, 4])
    for simplify, expected in [(True, x), (False, np.float16([0, 4]))]:
        assert_same(
            tynx.Session(proto, backend="flex", simplify=simplify).run(None, {"x": x}), [expected]
        )
        assert_same(tynx.load(proto, trainable="auto", simplify=simplify)(x), expected)
