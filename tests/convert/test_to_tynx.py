"""The `tynx` target, which stands for the printer that it shares with `torch`."""

import ast
import subprocess
import sys

import numpy as np
import pytest

import tynx
from support.conversion_cases import AWKWARD_NAMES, CASES
from support.converted import assert_same, converted, node_cases, run, try_case
from support.small_models import mlp, model, node, normal, ort_run


def source_of(name, folder):
    tynx.onnx.convert(CASES[name]()[0], "tynx", folder)
    return (folder / "model.py").read_text()


@pytest.mark.parametrize("name", CASES)
def test_matches_onnx_runtime_at_every_size(name, tmp_path):
    proto, feeds = CASES[name]()
    ours = converted("tynx", proto, tmp_path)
    for feed in feeds:
        assert_same(run("tynx", ours, feed.values()), ort_run(proto, feed), atol=1e-4)


def test_layers_are_declared_under_their_own_names_without_default_arguments(tmp_path):
    source = source_of("cnn", tmp_path)
    for line in (
        "self.stem = nn.Conv2d(3, 4, 3, stride=2, padding=1)",
        "self.bn = nn.BatchNorm2d(4)",
        "self.depthwise = nn.Conv2d(4, 4, 2, dilation=(1, 2), groups=4, bias=False)",
        "self.up = nn.ConvTranspose2d(4, 6, 2, stride=2, output_padding=(1, 0))",
        "self.fc = nn.Linear(6, 5)",
        "F.relu6(self.bn(",
        "F.max_pool2d(x, 2, ceil_mode=True)",
        "F.avg_pool2d(x, 3, stride=1, padding=1, count_include_pad=False)",
    ):
        assert line in source


@pytest.mark.parametrize(
    "name", ["acas_with_batch", "acas_without_batch", "acas_with_weights_first"]
)
def test_a_verification_network_is_three_linear_layers(name, tmp_path):
    source = source_of(name, tmp_path)
    assert "self.Operation_2 = nn.Linear(50, 50)" in source
    assert "return self.Operation_3(x)" in source
    assert "squeeze" not in source and "reshape" not in source


def test_a_transformer_has_its_idioms_and_no_shape_arithmetic(tmp_path):
    source = source_of("transformer", tmp_path)
    assert "F.scaled_dot_product_attention(query, key, value, mask, scale=0.3)" in source
    assert "self.positions[:length]" in source
    assert "F.linear(x, self.tokens.weight)" in source
    assert "min(" not in source and "max(" not in source


@pytest.mark.parametrize("name", CASES)
def test_forward_is_flat_and_reads_every_value_that_it_assigns(name, tmp_path):
    tree = ast.parse(source_of(name, tmp_path))
    (forward,) = (n for n in ast.walk(tree) if getattr(n, "name", "") == "forward")
    unread = set()
    for statement in forward.body[1:]:
        assert isinstance(statement, ast.Assign | ast.Return)
        unread -= {n.id for n in ast.walk(statement.value) if isinstance(n, ast.Name)}
        for target in getattr(statement, "targets", ()):
            assigned = {n.id for n in ast.walk(target) if isinstance(n, ast.Name)}
            assert not assigned & unread
            unread |= assigned - {"_"}
    assert not unread


def test_names_from_the_model_stay_out_of_the_code(tmp_path):
    source = source_of("awkward_weights", tmp_path)
    assert 'SystemExit("' not in source and "exit(3)" not in source and source.isascii()
    state = tynx.load(tmp_path / "model.safetensors")
    assert len(state) == 2 * len(AWKWARD_NAMES)


def test_gradients_equal_those_of_the_imported_model(tmp_path):
    proto, feeds = CASES["cnn"]()
    ours, imported = converted("tynx", proto, tmp_path), tynx.load(proto, trainable="auto")
    x = tynx.from_numpy(feeds[1]["x"])
    (ours(x)[0] ** 2).sum().backward()
    (imported(x)["y"] ** 2).sum().backward()
    expected = {name: p.grad.numpy() for name, p in imported.named_parameters()}
    got = {name: p.grad.numpy() for name, p in ours.named_parameters()}
    assert got.keys() == expected.keys()
    assert_same([got[name] for name in expected], list(expected.values()), 1e-3, 1e-3)


def test_quantisation_stays_integer_in_the_file_and_passes_gradients(tmp_path):
    proto, feeds = CASES["quantised"]()
    ours = converted("tynx", proto, tmp_path)
    assert "quantize(x / 0.015625, 120, 0, 255)" in (tmp_path / "model.py").read_text()
    assert ours.state_dict()["w"].dtype == "int8"
    gradients = []
    for output in (lambda x: ours(x)[2], lambda x: tynx.Session(proto)(x)["b"]):
        x = tynx.from_numpy(feeds[1]["x"]).requires_grad_()
        output(x).sum().backward()
        gradients.append(x.grad.numpy())
    assert gradients[0].any()
    assert_same(gradients[:1], gradients[1:])


def test_trains_and_compiles_where_onnx_cannot_be_imported(tmp_path):
    tynx.onnx.convert(mlp(), "tynx", tmp_path)
    script = """
import sys
sys.modules.update(dict.fromkeys(["onnx", "google.protobuf", "tynx_onnx", "ml_dtypes", "torch"]))
import model, tynx
net, x = model.load(), tynx.randn(8, 4)
optimizer = tynx.optim.Adam(net.parameters(), lr=0.05)
@tynx.compile(fullgraph=True)
def step(x):
    optimizer.zero_grad()
    loss = (net(x) ** 2).mean()
    loss.backward()
    optimizer.step()
    return loss
losses = [step(x).item() for _ in range(40)]
assert losses[-1] < losses[0] / 10, losses
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_result_that_is_a_weight_is_a_copy(tmp_path):
    proto, feeds = CASES["odd_ends"]()
    ours = converted("tynx", proto, tmp_path)
    with tynx.no_grad():
        ours(*map(tynx.from_numpy, feeds[0].values()))[2].zero_()
    assert_same(run("tynx", ours, feeds[0].values()), ort_run(proto, feeds[0]), atol=1e-4)


def test_a_bias_may_be_a_scalar(tmp_path):
    weights = {"w": normal(3, 4), "b": np.float32(0.25)}
    proto, feed = (
        model([node("Gemm", "x w b", "y")], {"x": [2, 3]}, "y", weights),
        {"x": normal(2, 3)},
    )
    assert_same(
        run("tynx", converted("tynx", proto, tmp_path), feed.values()), ort_run(proto, feed)
    )


def test_an_empty_cache_is_a_valid_size(tmp_path):
    nodes = [node("Concat", "past x", "all", axis=1), node("Softmax", "all", "y")]
    proto = model(nodes, {"past": ["batch", "past"], "x": ["batch", "new"]}, "y")
    feed = {"past": np.zeros((2, 0), np.float32), "x": normal(2, 3)}
    assert_same(
        run("tynx", converted("tynx", proto, tmp_path), feed.values()), ort_run(proto, feed)
    )


def test_a_sample_of_the_node_tests(tmp_path):
    sample = [case.with_constant_settings() for case in node_cases()[::5]]
    outcomes = [try_case("tynx", case, tmp_path / case.name) for case in sample]
    assert outcomes.count("passed") >= 0.85 * len(sample)
