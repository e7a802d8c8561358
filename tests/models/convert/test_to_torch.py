"""The `torch` target, on small models and a sample of ONNX's node tests."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import tynx
from support.conversion_cases import CASES
from support.converted import assert_same, converted, node_cases, run, to_arrays, try_case
from support.small_models import model, node, normal, ort_run


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", CASES)
def test_matches_onnx_runtime_alone_and_under_vmap(name, tmp_path):
    proto, feeds = CASES[name]()
    ours = converted("torch", proto, tmp_path)
    for feed in feeds:
        assert_same(run("torch", ours, feed.values()), ort_run(proto, feed), atol=1e-4)
    rows = [feeds[-1], {key: np.flip(array).copy() for key, array in feeds[-1].items()}]
    stacked = [torch.from_numpy(np.stack([row[key] for row in rows])) for key in rows[0]]
    results = to_arrays(torch.vmap(ours)(*stacked))
    for index, row in enumerate(rows):
        assert_same([result[index, ...] for result in results], ort_run(proto, row), atol=1e-4)


def test_gradients_equal_those_of_the_imported_model(tmp_path):
    proto, feeds = CASES["cnn"]()
    ours, imported = converted("torch", proto, tmp_path), tynx.load(proto, trainable="auto")
    (ours(torch.from_numpy(feeds[1]["x"]))[0] ** 2).sum().backward()
    (imported(tynx.from_numpy(feeds[1]["x"]))["y"] ** 2).sum().backward()
    expected = {name: p.grad.numpy() for name, p in imported.named_parameters()}
    got = {name: p.grad.numpy() for name, p in ours.named_parameters()}
    assert got.keys() == expected.keys()
    assert_same([got[name] for name in expected], list(expected.values()), 1e-3, 1e-3)


def test_log_softmax_keeps_tiny_results_and_has_pytorchs_gradient(tmp_path):
    ours = converted("torch", model([node("LogSoftmax", "x", "y")], {"x": [3, 3]}, "y"), tmp_path)
    x = torch.tensor([[0, -20, -25], [1, 1, 0], [3, -np.inf, 2]], requires_grad=True)
    exact = torch.log_softmax(x.double(), -1).float()
    torch.testing.assert_close(ours(x), exact, rtol=1e-5, atol=0)
    direction = torch.from_numpy(normal(3, 3))
    torch.testing.assert_close(*(torch.autograd.grad(y, x, direction) for y in (ours(x), exact)))


def test_both_weight_files_hold_the_state_dict(tmp_path):
    from safetensors.torch import load_file

    state = converted("torch", CASES["cnn"]()[0], tmp_path).state_dict()
    for stored in (torch.load(tmp_path / "model.pth"), load_file(tmp_path / "model.safetensors")):
        torch.testing.assert_close(stored, dict(state), rtol=0, atol=0)


def test_a_weight_may_be_named_as_any_member_of_a_module(tmp_path):
    # transformers adds this one to the class, once another test has built a model.
    names = sorted(set(dir(torch.nn.Module())) - {"smart_apply"})
    weights = {name: normal(12, seed=index) for index, name in enumerate(names)}
    proto, feed = (
        model([node("Sum", ["x", *names], "y")], {"x": [12]}, "y", weights),
        {"x": normal(12)},
    )
    ours = converted("torch", proto, tmp_path)
    assert not set(ours.state_dict()) & set(names)
    assert_same(run("torch", ours, feed.values()), ort_run(proto, feed), atol=1e-4)


def test_without_pytorch_no_stale_pth_is_left(tmp_path):
    source = tmp_path / "m.onnx"
    source.write_bytes(CASES["cnn"]()[0].SerializeToString())
    tynx.onnx.convert(source, "torch", tmp_path / "out")
    script = (
        "import sys, tynx; sys.modules['torch'] = None; tynx.onnx.convert('m.onnx', 'torch', 'out')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"model.py", "model.safetensors"}


def test_a_sample_of_the_node_tests(tmp_path):
    sample = [case.with_constant_settings() for case in node_cases()[1::5]]
    outcomes = [try_case("torch", case, tmp_path / case.name) for case in sample]
    assert outcomes.count("passed") >= 0.85 * len(sample)
