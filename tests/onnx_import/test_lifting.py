"""Fixed batches and lengths become dynamic, inner tensors train, and activations are recomputed."""

import numpy as np
import onnx
import pytest

import tynx
from support.small_models import assert_same, ints, mlp, model, node, normal, ort_run

NUMBERS = {"zero": ints(0), "one": ints(1), "first": np.int64(0), "w": normal(4, 2)}
NUMBERS |= {"starts": ints(0, 1, 0), "ends": ints(1, 3, 4), "blank": normal(1, 3, 4)}
NUMBERS |= {"row": ints([[0, 1]]), "new": normal(1, 1, 4), "two": ints(2), "order": ints([2, 0])}
PICK = node("Slice", "x one two one", "a")
ONE_SAMPLE = {
    "a slice to 1": [node("Slice", "x starts ends", "y")],
    "a scatter": [PICK, node("Tanh", "a", "b"), node("ScatterND", "x row b", "y")],
    "a scatter into a constant": [PICK, node("ScatterND", "blank row a", "y")],
    "a scatter of a constant": [node("ScatterND", "x row new", "y")],
    "a gather from sample 0": [node("GatherND", "x row", "y")],
    "a gather from flat samples": [
        node("Flatten", "x", "a", axis=2),
        node("Gather", "a order", "y"),
    ],
    "a squeeze": [
        *(PICK, node("Squeeze", "a", "b"), node("MatMul", "b w", "c")),
        *(node("Softmax", "c", "d", axis=0), node("Unsqueeze", "d zero", "y")),
    ],
    "sample 0": [
        *(node("Gather", "x first", "a"), node("Transpose", "a", "b")),
        *(node("ReduceSum", "b one", "c"), node("Unsqueeze", "c zero", "y")),
    ],
}


@pytest.mark.parametrize("name", ONE_SAMPLE)
def test_a_batch_of_one_that_is_built_into_a_node(name, tmp_path):
    proto, x = model(ONE_SAMPLE[name], {"x": [1, 3, 4]}, "y", NUMBERS), normal(5, 3, 4)
    expected = np.concatenate([ort_run(proto, {"x": sample[None]})[0] for sample in x])
    tynx.load(proto, trainable="auto", batch="dynamic").save(tmp_path / "any.onnx")
    for count in (5, 1):
        assert_same(tynx.load(proto, batch="dynamic")(x[:count]), expected[:count])
        assert_same(ort_run(tmp_path / "any.onnx", {"x": x[:count]}), [expected[:count]])


def attention(length):
    """With 8 positions, the length is also the width."""
    nodes = [node("Gather", "table ids", "a"), node("Add", "a positions", "b")]
    nodes += [node("Reshape", "b heads", "c"), node("Transpose", "c", "q", perm=[0, 2, 1, 3])]
    nodes += [node("Transpose", "c", "k", perm=[0, 2, 3, 1]), node("MatMul", "q k", "d")]
    nodes += [node("Add", "d causal", "e"), node("Softmax", "e", "f"), node("MatMul", "f q", "g")]
    nodes += [node("Transpose", "g", "h", perm=[0, 2, 1, 3]), node("Reshape", "h rows", "i")]
    nodes += [node("MatMul", "i w", "j"), node("Reshape", "j whole", "y")]
    nodes += [node("Gather", "y last", "z", axis=1)]
    weights = {"table": normal(9, 8), "positions": normal(1, 8, 8)[:, :length], "w": normal(8, 8)}
    weights |= {
        "heads": ints(1, length, 2, 4),
        "rows": ints(length, 8),
        "whole": ints(1, length, 8),
    }
    weights |= {"causal": np.triu(np.full((length, length), -1e9, np.float32), 1)}
    outputs = {"y": [1, length, 8], "z": [1, 8]}
    return model(
        nodes, {"ids": ("int64", [1, length])}, outputs, weights | {"last": np.int64(length - 1)}
    )


@pytest.mark.parametrize("batch", [None, "dynamic"])
def test_a_fixed_length_becomes_dynamic(batch, tmp_path):
    loaded = tynx.load(attention(8), trainable="auto", sequence="dynamic", batch=batch)
    assert loaded.get_outputs()[0].shape[1] == "sequence"
    loaded.save(tmp_path / "any.onnx")
    session = tynx.load(attention(8), sequence="dynamic", batch=batch)
    for length in (8, 5, 1):
        ids = np.arange(length)[None] * 5 % 9
        expected = ort_run(attention(length), {"ids": ids})
        if batch:
            ids, expected = np.vstack([ids] * 3), [np.vstack([y] * 3) for y in expected]
        assert_same(list(loaded(ids).values()), expected, 1e-4)
        assert_same(session.run(None, {"ids": ids}), expected, 1e-4)
        assert_same(ort_run(tmp_path / "any.onnx", {"ids": ids}), expected, 1e-4)


def test_a_node_that_needs_the_whole_length_is_named():
    with pytest.raises(ValueError, match="prevented by node 'first'"):
        tynx.load(mlp(), trainable="auto", sequence="dynamic")


def test_an_exposed_tensor_trains_and_the_saved_graph_is_the_original(tmp_path):
    proto = mlp()
    proto.graph.node.append(node("ArgMax", "y", "label", axis=1, keepdims=0))
    proto.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("label", 7, ["batch"]))
    proto.metadata_props.add(key="labels", value="a,b,c")
    loaded, x = tynx.load(proto, trainable="auto", expose="last"), normal(6, 4)
    labels, optimizer = np.arange(6) % 3, tynx.optim.Adam(loaded.parameters(), lr=0.1)
    for _ in range(40):
        optimizer.zero_grad()
        tynx.nn.functional.cross_entropy(loaded(x)["y"], tynx.from_numpy(labels)).backward()
        optimizer.step()
    loaded.save(tmp_path / "tuned.onnx")
    assert_same(ort_run(tmp_path / "tuned.onnx", {"x": x}), [labels])
    saved = onnx.load(tmp_path / "tuned.onnx")
    for each in (saved, proto):
        each.graph.ClearField("initializer")
    assert saved == proto


def residual(depth=4):
    nodes, weights = [], {"ratio": np.float32(0.2)}
    for n in range(depth):
        weights |= {f"{k}{n}": 0.5 + normal(4, seed=n) ** 2 for k in "gsmv"}
        weights |= {f"w{n}": normal(4, 4, seed=n)}
        nodes += [node("Transpose", f"w{n}", f"t{n}"), node("MatMul", f"x{n} t{n}", f"a{n}")]
        nodes += [node("BatchNormalization", f"a{n} g{n} s{n} m{n} v{n}", f"b{n}")]
        nodes += [node("Dropout", f"b{n} ratio", f"c{n}"), node("Tanh", f"c{n}", f"d{n}")]
        nodes += [node("Add", f"x{n} d{n}", f"x{n + 1}")]
    return model(nodes, {"x0": ["n", 4]}, f"x{depth} d0", weights)


@pytest.mark.parametrize("compiled", [False, True])
def test_recomputing_changes_no_gradient_and_no_statistic(compiled):
    def trained(recompute):
        loaded = tynx.load(residual(), trainable="auto", recompute=recompute).train()
        optimizer = tynx.optim.SGD(loaded.parameters(), lr=0.01)

        def step(x):
            optimizer.zero_grad()
            sum((y**2).mean() for y in loaded(x).values()).backward()
            optimizer.step()

        step = tynx.compile(step, fullgraph=True) if compiled else step
        tynx.manual_seed(0)
        for size in (6, 6, 5):
            step(tynx.from_numpy(normal(size, 4)))
        return [x.numpy() for x in loaded.state_dict().values()]

    assert_same(trained(True), trained(False), 1e-4)
