"""An imported model as a module: nesting, freezing, new outputs and heads, modes, batches."""

import copy
import pickle
import sys
import threading

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import tynx
from support.small_models import assert_same, graph, ints, mlp, model, node, normal, ort_run
from tynx import nn


def assert_saves_as_it_runs(loaded, feed, tmp_path, tolerance=1e-5):
    path = tmp_path / "saved.onnx"
    loaded.save(path)
    onnx.checker.check_model(path, full_check=True)
    results = loaded(feed)
    results = list(results.values()) if isinstance(results, dict) else [results]
    assert_same(results, ort_run(path, feed), tolerance)
    return results[0]


def training_step(module, lr=0.05):
    optimizer = tynx.optim.Adam(module.parameters(), lr=lr)

    def step(x, y):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(module(x).float(), y)
        loss.backward()
        optimizer.step()
        return loss

    return step


def batch_of(*shape, classes=3):
    return tynx.Tensor(normal(*shape)), tynx.Tensor(np.arange(shape[0]) % classes)


def test_captured_steps_give_the_losses_of_eager_ones(tmp_path):
    eager, captured = (tynx.load(mlp(), trainable="auto") for _ in range(2))
    steps = training_step(eager), tynx.compile(training_step(captured), fullgraph=True)
    losses = [[step(*batch_of(6, 4)).item() for _ in range(10)] for step in steps]
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    assert losses[0][-1] < losses[0][0] / 2
    assert steps[1].graph_count == 1
    assert_saves_as_it_runs(captured, {"x": normal(5, 4)}, tmp_path)


def test_inside_another_module():
    outer = nn.Sequential(tynx.load(mlp(), trainable="auto", outputs=["hidden"]), nn.Linear(16, 3))
    assert list(outer.state_dict()) == ["0.body.weight", "0.body.bias", "1.weight", "1.bias"]
    before = outer[0].body.weight.detach().numpy().copy()
    training_step(outer)(*batch_of(6, 4))
    assert (outer[0].body.weight.detach().numpy() != before).all()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_whole_and_independent(duplicate, tmp_path):
    path, feed = tmp_path / "model.onnx", {"x": normal(2, 4)}
    onnx.save(mlp(width=2048), path)
    original = tynx.load(path, trainable=["fc"]).freeze("fc.bias")
    expected = original(feed).detach().numpy()
    path.unlink()
    twin = duplicate(original)
    assert_same(twin(feed), expected)
    assert [p.requires_grad for p in twin.parameters()] == [True, False]
    training_step(twin)(*batch_of(6, 4))
    assert_same(original(feed), expected)
    assert not np.allclose(
        assert_saves_as_it_runs(twin, feed, tmp_path, 1e-3).detach().numpy(), expected
    )


def test_moves_between_backends():
    loaded, x = tynx.load(mlp(), trainable=["fc"]), normal(2, 4)
    expected = loaded(x).detach().numpy()
    nn.Sequential(loaded).to("numpy")
    result = loaded(tynx.Tensor(x, device="numpy"))
    assert (result.device, loaded.backend) == ("numpy", "numpy")
    assert_same(result, expected)
    with pytest.raises(RuntimeError, match="model's backend numpy, got one on flex"):
        loaded(tynx.Tensor(x))
    assert_same(loaded.to("flex")(x), expected)


def test_assigned_parameters_are_used_or_refused():
    loaded, x = tynx.load(mlp(), trainable="auto"), tynx.Tensor(normal(2, 4))
    compiled = tynx.compile(loaded, fullgraph=True)
    hidden = tynx.Session(mlp(), outputs="hidden")(x)
    compiled(x)
    loaded.fc = nn.Linear(16, 3)
    for run in (loaded, compiled):
        assert_same(run(x), loaded.fc(hidden).detach().numpy())
    loaded.fc = nn.Linear(16, 5)
    with pytest.raises(ValueError, match=r"'fc.weight' of shape \[3, 16\].*use replace_head"):
        loaded(x)


def test_frozen_parts_cost_no_backward_work():
    loaded = tynx.load(mlp(), trainable="auto", outputs=["y", "hidden"]).freeze("body.*")
    results = loaded(normal(2, 4))
    assert not results["hidden"].requires_grad
    results["y"].sum().backward()
    assert [p.grad is None for p in loaded.parameters()] == [True, True, False, False]
    assert loaded.freeze().unfreeze("body.bias")(normal(2, 4))["hidden"].requires_grad
    with pytest.raises(ValueError, match="no parameter named 'head'"):
        loaded.freeze("head")


def test_an_inner_output_prunes_the_rest(tmp_path):
    proto = mlp()
    proto.graph.node.append(node("Mystery", "y extra", "z"))
    proto.graph.input.append(onnx.helper.make_tensor_value_info("extra", TensorProto.FLOAT, [1]))
    proto.graph.output[0].name = "z"
    loaded = tynx.load(proto, trainable="auto", outputs=["hidden"])
    assert (loaded.inputs, len(list(loaded.parameters()))) == (["x"], 2)
    x = normal(2, 4)
    hidden = assert_saves_as_it_runs(loaded, {"x": x}, tmp_path)
    assert_same(hidden, np.tanh(x @ normal(16, 4).T + normal(16)))
    assert len(onnx.load(tmp_path / "saved.onnx").graph.node) == 2
    with pytest.raises(ValueError, match="no tensor named 'hiden'"):
        tynx.load(mlp(), outputs=["hiden"])


HEADS = {
    "gemm": ([node("Flatten", "f", "p"), node("Gemm", "p w b", "y")], {"w": (4, 3), "b": (3,)}),
    "matmul": (
        [
            node("Flatten", "f", "p"),
            node("MatMul", "p w", "q"),
            node("Add", "b q", "r"),
            node("Softmax", "r", "y"),
        ],
        {"w": (4, 3), "b": (1, 3)},
    ),
    "conv": (
        [
            node("Conv", "f w b", "q"),
            node("GlobalAveragePool", "q", "r"),
            node("Reshape", "r s", "y"),
        ],
        {"w": (3, 4, 1, 1), "b": (3,)},
    ),
    "tied": (
        [node("Flatten", "f", "p"), node("Reshape", "stem t", "w"), node("MatMul", "p w", "y")],
        {},
    ),
}


@pytest.mark.parametrize("kind", HEADS)
def test_replacing_the_head(kind, tmp_path):
    nodes, shapes = HEADS[kind]
    weights = {name: normal(*shape) for name, shape in {"stem": (4, 3, 1, 1), **shapes}.items()}
    weights |= {"s": ints(-1, 3), "t": ints(4, 3)}
    proto = model(
        [node("Conv", "x stem", "f"), *nodes], {"x": ["n", 3, 1, 1]}, {"y": ["n", 3]}, weights
    )
    loaded = tynx.load(proto, trainable="auto")
    stem = loaded.stem
    loaded.replace_head(7).require_trainable()
    assert loaded.stem is stem
    assert loaded.get_outputs()[0].shape == ["n", 7]
    assert sum(p.numel() for p in loaded.parameters()) == 12 + 28 + 7 * ("b" in shapes)
    step = training_step(loaded)
    losses = [step(*batch_of(7, 3, 1, 1, classes=7)).item() for _ in range(5)]
    assert losses[-1] < losses[0]
    assert assert_saves_as_it_runs(loaded, {"x": normal(2, 3, 1, 1)}, tmp_path).shape == (2, 7)


def test_a_head_that_cannot_be_found_leaves_the_model_as_it_was():
    nodes = [node("MatMul", "x w", "a"), node("Mul", "a a", "y", name="square")]
    loaded = tynx.load(model(nodes, {"x": [1, 2]}, "y", {"w": normal(2, 2)}), trainable="auto")
    with pytest.raises(ValueError, match=r"found node 'square' \(Mul\)"):
        loaded.replace_head(5)
    assert_same(loaded(normal(1, 2)), (normal(1, 2) @ normal(2, 2)) ** 2)


@pytest.mark.parametrize("exported_training", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_batch_norm_learns_in_train_mode_only(exported_training, compiled, tmp_path):
    outputs = "y new_mean new_variance" if exported_training else "y"
    norm = node("BatchNormalization", "x g b mean variance", outputs, momentum=0.8)
    norm.attribute.append(onnx.helper.make_attribute("training_mode", int(exported_training)))
    g, b, mean, variance = normal(3), normal(3, seed=1), normal(3, seed=2), 1 + normal(3) ** 2
    weights = {"g": g, "b": b, "mean": mean, "variance": variance}
    loaded = tynx.load(model([norm], {"x": ["n", 3]}, {"y": ["n", 3]}, weights), trainable="auto")
    run = tynx.compile(loaded, fullgraph=True) if compiled else loaded
    for seed in range(3):
        x = normal(5, 3, seed=seed)
        assert not loaded.training
        assert_same(run(tynx.Tensor(x)), (x - mean) / np.sqrt(variance + 1e-5) * g + b)
        loaded.train()
        assert_same(run(tynx.Tensor(x)), (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) * g + b, 1e-4)
        mean, variance = 0.8 * mean + 0.2 * x.mean(0), 0.8 * variance + 0.2 * x.var(0, ddof=1)
        assert_same([loaded.mean, loaded.variance], [mean, variance])
        loaded.eval()
    if not exported_training:
        assert_saves_as_it_runs(loaded, {"x": x}, tmp_path)


@pytest.mark.parametrize("opset", [9, 13])
def test_dropout_drops_in_train_mode_only(opset):
    dropout = (
        node("Dropout", "x ratio", "y") if opset > 11 else node("Dropout", "x", "y", ratio=0.25)
    )
    proto = model([dropout], {"x": [4000]}, "y", {"ratio": np.float32(0.25)}, opset=opset)
    loaded, x = tynx.load(proto, trainable="auto"), np.full(4000, 3, np.float32)
    assert_same(loaded(x), x)
    first, second = (loaded.train()(x).numpy() for _ in range(2))
    assert np.unique(first).tolist() == pytest.approx([0, 4])
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.04)
    assert (first != second).any()
    assert_same(loaded.eval()(x), x)


def test_a_fixed_batch_becomes_dynamic(tmp_path):
    nodes = [
        node("Conv", "x w", "a"),
        node("Resize", ["a", "", "", "sizes"], "b"),
        node("Reshape", "b tokens", "c"),
        node("Concat", "class_token c", "d", axis=1),
        node("Transpose", "d", "e", perm=[1, 0, 2]),
        node("Reshape", "e heads", "f"),
        node("Softmax", "f", "g"),
        node("Reshape", "g merged", "h"),
        node("Transpose", "h", "i", perm=[1, 0, 2]),
        node("Reshape", "i flat", "j"),
        node("MatMul", "j fc", "y"),
    ]
    weights = {"w": normal(2, 3, 1, 1), "class_token": normal(1, 1, 16), "fc": normal(48, 5)}
    weights |= {"sizes": ints(1, 2, 4, 4), "tokens": ints(1, 2, 16), "heads": ints(3, 4, 4)}
    weights |= {"merged": ints(3, 1, 16), "flat": ints(1, -1)}
    proto, x = model(nodes, {"x": [1, 3, 2, 2]}, {"y": [1, 5]}, weights), normal(5, 3, 2, 2)
    with pytest.raises(ValueError, match='batch="dynamic"'):
        tynx.load(proto, trainable="auto")(x)
    expected = np.concatenate([ort_run(proto, {"x": row[None]})[0] for row in x])
    loaded = tynx.load(proto, trainable="auto", batch="dynamic")
    assert_same(assert_saves_as_it_runs(loaded, {"x": x}, tmp_path), expected)
    assert_same(tynx.load(proto, batch="dynamic")(x), expected)
    step = tynx.compile(training_step(loaded), fullgraph=True)
    losses = [step(*batch_of(4, 3, 2, 2)).item() for _ in range(5)]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    "culprit",
    [
        node("Softmax", "a", "y", axis=0, name="culprit"),
        node("ReduceMean", "a", "y", name="culprit"),
        node("Squeeze", "a zero", "y", name="culprit"),
    ],
    ids=lambda culprit: culprit.op_type,
)
def test_a_node_that_prevents_batching_is_named(culprit):
    weights = {"w": normal(3, 3), "zero": ints(0)}
    proto = model([node("MatMul", "x w", "a"), culprit], {"x": [1, 3]}, "y", weights)
    with pytest.raises(ValueError, match="prevented by node 'culprit'"):
        tynx.load(proto, trainable="auto", batch="dynamic")


def test_float16_files_train_with_float32_master_weights(tmp_path):
    half = ("float16", ["n", 3])
    proto = model(
        [node("Mul", "x w", "y")], {"x": half}, {"y": half}, {"w": np.ones(3, np.float16)}
    )
    loaded, x = tynx.load(proto, trainable="auto"), np.ones((1, 3), np.float16)
    assert loaded.w.dtype == "float32"
    optimizer = tynx.optim.SGD(loaded.parameters(), lr=1e-4)
    # Each step is under half of float16's spacing at 1, so float16 weights would never move.
    for _ in range(100):
        optimizer.zero_grad()
        loaded(x).float().sum().backward()
        optimizer.step()
    assert_same(assert_saves_as_it_runs(loaded, {"x": x}, tmp_path), 0.99 * x, 1e-3)
    loaded.w.data.fill_(1e6)
    with pytest.raises(OverflowError, match="'w': it holds 1000000"):
        loaded.save(tmp_path / "saved.onnx")


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("segments", [1, 2])
def test_serving_while_training_never_sees_half_a_step(compiled, segments):
    # The two weights start equal and get equal gradients, so only a mix can tell them apart.
    second = node("Mul", "x v", "b")
    if segments == 2:
        body = graph(
            [node("Identity", "go", "again"), node("Mul", "h v", "out")],
            {"i": ("int64", []), "go": ("bool", []), "h": [3]},
            {"again": ("bool", []), "out": [3]},
        )
        second = node("Loop", ["once", "", "x"], "b", body=body)
    weights = {"u": normal(3), "v": normal(3), "once": np.int64(1)}
    loaded = tynx.load(
        model([node("Mul", "x u", "a"), second], {"x": [3]}, "a b", weights), trainable="auto"
    )
    x, optimizer = tynx.ones(3), tynx.optim.Adam(loaded.parameters(), lr=0.1)

    def step():
        optimizer.zero_grad()
        sum(y.sum() for y in loaded(x).values()).backward()
        optimizer.step()

    seen = []

    def serve(with_grad):
        with tynx.set_grad_enabled(with_grad):
            seen.extend([y.tolist() for y in loaded(x).values()] for _ in range(300))

    run = tynx.compile(step, fullgraph=True) if compiled else step
    servers = [threading.Thread(target=serve, args=[flag]) for flag in (False, True)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        run()
        for server in servers:
            server.start()
        while any(server.is_alive() for server in servers):
            run()
    finally:
        sys.setswitchinterval(interval)
    assert len(seen) == 600
    assert all(a == b for a, b in seen)
    assert len({a[0] for a, _ in seen}) > 1


def test_small_gradients_of_a_float16_file_do_not_underflow():
    half, tiny = ("float16", [2]), np.float16([2**-14, 2**-14])
    nodes = [node("Mul", "x w", "a"), node("Mul", "a v", "y")]
    proto = model(nodes, {"x": half}, {"y": half}, {"w": np.float16([1, 2]), "v": tiny})
    loaded = tynx.load(proto, trainable="auto")
    loaded(tiny).float().sum().backward()
    assert loaded.w.grad.tolist() == [2**-28] * 2
