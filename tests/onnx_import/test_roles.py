"""Roles go by use and by value, merged weights train apart, and older states still open."""

from pathlib import Path

import numpy as np
import pytest

import tynx
from support.small_models import assert_same, constant, mlp, model, node, normal, ort_run

RELEASED = Path(__file__).parent.parent / "released" / "442f15a" / "roles"
ONES, ZEROS = np.ones(4, np.float32), np.zeros(4, np.float32)


def parameters(proto):
    loaded = tynx.load(proto, trainable="auto")
    return sorted(loaded.onnx_names[name] for name, _ in loaded.named_parameters())


def sinusoids(positions, width=8):
    angles = np.asarray(positions)[:, None] / 100 ** (np.arange(0, width, 2) / width)
    return np.float32(np.sin(angles)), np.float32(np.cos(angles))


GRID = np.hstack([*sinusoids(np.arange(9) // 3), *sinusoids(np.arange(9) % 3)])
TABLES = {
    "from position 7": np.hstack(sinusoids(np.arange(7, 12))),
    "interleaved": np.stack(sinusoids(np.arange(2, 6)), 2).reshape(4, 8),
    "a grid after a row of zeros": np.vstack([np.zeros((1, 16), np.float32), GRID]),
    "channels first": GRID.T.reshape(1, 16, 3, 3),
    "scaled": 0.02 * GRID,
    "cosines alone": sinusoids(np.arange(3, 12))[1],
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_of_sines_stays_fixed_and_a_learnt_one_does_not(name):
    table = TABLES[name]
    nodes = [node("MatMul", "x w", "a"), node("Tanh", "a", "b"), node("Add", "b table", "y")]
    weights, inputs = {"w": normal(2, table.shape[-1])}, {"x": [1, 2]}
    assert parameters(model(nodes, inputs, "y", weights | {"table": table})) == ["w"]
    for learnt in (0.02 * normal(*table.shape), np.tanh(normal(*table.shape)), 0 * table):
        assert parameters(model(nodes, inputs, "y", weights | {"table": learnt})) == ["table", "w"]


@pytest.mark.parametrize("op_type", ["MatMul", "Mul"])
def test_the_values_of_bins_stay_fixed(op_type):
    nodes = [node("MatMul", "x w", "a"), node("Softmax", "a", "p"), node(op_type, "p bins", "y")]
    for bins, expected in ((np.linspace(-10, 10, 5), ["w"]), (normal(5), ["bins", "w"])):
        weights = {"w": normal(2, 5), "bins": np.float32(bins)}
        assert parameters(model(nodes, {"x": [1, 2]}, "y", weights)) == expected


@pytest.mark.parametrize(
    "name", ["mask_head.bias", "a.running_mean", "inv_freq", "b.buffer", "std"]
)
def test_no_word_in_a_name_decides(name):
    nodes = [node("Gemm", ["x", "w", name], "y")]
    proto = model(nodes, {"x": [1, 2]}, "y", {"w": normal(2, 4), name: ZEROS})
    assert parameters(proto) == sorted([name, "w"])


def test_a_batch_norm_that_is_spelled_out_has_buffers():
    nodes = [node("MatMul", "x w", "a"), node("Add", "v epsilon", "b"), node("Sqrt", "b", "c")]
    nodes += [node("Sub", "a m", "d"), node("Div", "d c", "e"), node("Mul", "e g", "y")]
    weights = {"w": normal(2, 4), "v": 1 + normal(4) ** 2, "m": normal(4), "g": normal(4, seed=1)}
    proto = model(nodes, {"x": [1, 2]}, "y", weights | {"epsilon": np.float32(1e-5)})
    assert parameters(proto) == ["g", "w"]
    assert sorted(dict(tynx.load(proto, trainable="auto").named_buffers())) == ["m", "v"]


def policy(second_weight="b.weight"):
    nodes = [node("Gemm", "x a.weight zeros", "a"), node("Gemm", f"a {second_weight} zeros", "y")]
    nodes += [node("Exp", "zeros", "std"), node("Mul", "y std", "z"), node("Sub", "z zeros", "p")]
    weights = {"a.weight": normal(4, 4), "b.weight": normal(4, 4, seed=1), "zeros": ZEROS}
    return model(nodes, {"x": [2, 4]}, "y p", weights)


@pytest.mark.parametrize(("second_weight", "vectors"), [("b.weight", 3), ("a.weight", 2)])
def test_merged_zeros_train_apart_unless_one_layer_has_them(second_weight, vectors, tmp_path):
    loaded = tynx.load(policy(second_weight), trainable="auto")
    assert sum(p.ndim == 1 for p in loaded.parameters()) == vectors
    for seed, parameter in enumerate(loaded.parameters()):
        parameter.data.copy_(tynx.from_numpy(normal(*parameter.shape, seed=seed)))
    loaded.save(tmp_path / "apart.onnx")
    x = normal(2, 4)
    assert_same(list(loaded(x).values()), ort_run(tmp_path / "apart.onnx", {"x": x}))


def test_copied_layers_train_apart():
    nodes = [node("Identity", "layers.0.weight", "layers.1.weight")]
    nodes += [node("MatMul", "x layers.0.weight", "a"), node("MatMul", "a layers.1.weight", "y")]
    proto = model(
        nodes, {"x": [1, 4]}, "y", {"layers.0.weight": normal(4, 4)}, producer_name="pytorch"
    )
    assert parameters(proto) == ["layers.0.weight", "layers.1.weight"]


@pytest.mark.parametrize("fresh", [False, True])
def test_a_batch_norm_that_is_applied_twice_counts_both_uses(fresh):
    values = [ONES, ZEROS, ZEROS, ONES] if fresh else [normal(4, seed=n) ** 2 for n in range(4)]
    weights = dict(zip("gbmv", values, strict=True))
    nodes = [node("BatchNormalization", f"{x} g b m v", f"n{x}") for x in "pq"]
    proto = model([*nodes, node("Sub", "np nq", "y")], {"p": [8, 4], "q": [8, 4]}, "y", weights)
    loaded, batches = tynx.load(proto, trainable="auto").train(), (normal(8, 4), 3 + normal(8, 4))
    loaded(*batches)
    mean, variance = values[2:]
    for x in batches:
        mean, variance = 0.9 * mean + 0.1 * x.mean(0), 0.9 * variance + 0.1 * x.var(0, ddof=1)
    assert_same([loaded.m, loaded.v], [mean, variance])


def changed_roles():
    """The release merged two biases, froze one, and trained the bins and a norm's placeholders."""
    nodes = [node("Gemm", "x a.weight zeros", "a"), node("Gemm", "a b.weight zeros", "b")]
    nodes += [constant("/norm/Constant_output_0", ONES)]
    nodes += [node("LayerNormalization", "b /norm/Constant_output_0", "c", name="/norm/Norm")]
    nodes += [node("Gemm", "c mask.weight mask.bias", "d"), node("Softmax", "d", "e")]
    weights = {f"{name}.weight": normal(4, 4, seed=n) for n, name in enumerate(["a", "b", "mask"])}
    weights |= {"zeros": ZEROS, "mask.bias": ONES / 2, "bins": np.float32([[0], [1], [2], [3]])}
    return model([*nodes, node("MatMul", "e bins", "y")], {"x": [2, 4]}, "y", weights)


def test_a_released_checkpoint_opens_though_roles_have_changed(tmp_path):
    """Each sample is of this model after Adam steps, and `answer.npy` its output."""
    x, answer = normal(2, 4), np.load(RELEASED / "answer.npy")
    path = RELEASED / "checkpoint.safetensors"
    for _ in range(2):
        outer = tynx.nn.Sequential(tynx.load(changed_roles(), trainable="auto"))
        optimizer = tynx.optim.Adam(outer.parameters())
        tynx.load_checkpoint(path, outer, optimizer)
        assert_same(outer(x), answer)
        assert "0.bins" not in dict(outer.named_parameters())
        assert sum(bool(optimizer.state.get(p)) for p in outer.parameters()) == 5
        tynx.save_checkpoint(path := tmp_path / "again.safetensors", outer, optimizer)
    outer[0].save(tmp_path / "resumed.onnx")
    assert_same(ort_run(tmp_path / "resumed.onnx", {"x": x}), [answer])
    outer(x).sum().backward()
    optimizer.step()


def test_released_adapters_open_though_roles_have_changed():
    loaded = tynx.load(changed_roles(), trainable="auto")
    tynx.lora.load(loaded, RELEASED / "adapters.safetensors")
    assert_same(loaded(normal(2, 4)), np.load(RELEASED / "adapted.npy"))


def test_saving_after_half_says_that_the_file_keeps_its_type(tmp_path):
    with pytest.warns(
        UserWarning, match="holds weights as float16, but save keeps the file's float32"
    ):
        tynx.load(mlp(), trainable="auto").half().save(tmp_path / "half.onnx")


def twins():
    """The release gave each call of this layer a bias of its own."""
    nodes = [node("Gemm", "x fc.weight fc.bias", "a"), node("Gemm", "a fc.weight fc.bias", "y")]
    weights = {"fc.weight": normal(4, 4), "fc.bias": ZEROS}
    return model(nodes, {"x": [2, 4]}, "y", weights, producer_name="pytorch")


def test_a_layer_that_is_called_twice_is_one_unless_a_released_state_parted_it():
    loaded = tynx.load(twins(), trainable="auto")
    assert sorted(loaded.state_dict()) == ["fc.bias", "fc.weight"]
    tynx.load_checkpoint(
        RELEASED / "twins.safetensors", loaded, tynx.optim.Adam(loaded.parameters())
    )
    assert_same(loaded(normal(2, 4)), np.load(RELEASED / "twins.npy"))
