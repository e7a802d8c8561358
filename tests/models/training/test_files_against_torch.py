import numpy as np
import pytest
import safetensors.torch
import torch

import tynx


def network(nn):
    model = nn.Sequential(
        nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 12),
        nn.Linear(12, 12),
    )  # fmt: skip
    model[5].weight = model[4].weight
    return model


def assert_same_outputs(ours, theirs):
    x = torch.randn(5, 1, 4, 4)
    got = ours.eval()(tynx.from_numpy(x.numpy())).detach().numpy()
    np.testing.assert_allclose(got, theirs.eval()(x).detach(), atol=1e-5)


@pytest.mark.parametrize("whole_checkpoint", [False, True])
def test_pytorchs_weights_load(tmp_path, whole_checkpoint):
    ours, theirs = network(tynx.nn), network(torch.nn)
    theirs(torch.randn(9, 1, 4, 4))
    safetensors.torch.save_model(theirs, tmp_path / "weights")
    if whole_checkpoint:
        tynx.load_checkpoint(tmp_path / "weights", ours)
    else:
        ours.load_state_dict(tynx.load(tmp_path / "weights"))
    assert_same_outputs(ours, theirs)


def test_our_weights_load_into_pytorch(tmp_path):
    ours, theirs = network(tynx.nn), network(torch.nn)
    ours(tynx.randn(9, 1, 4, 4))
    tynx.save(ours.state_dict(), tmp_path / "weights")
    theirs.load_state_dict(safetensors.torch.load_file(tmp_path / "weights"))
    assert_same_outputs(ours, theirs)


def test_bfloat16_both_ways(tmp_path):
    values = torch.randn(4, 3).bfloat16()
    tynx.save(tynx.load(safetensors.torch.save({"x": values})), tmp_path / "x")
    assert torch.equal(safetensors.torch.load_file(tmp_path / "x")["x"], values)


@pytest.mark.parametrize("zipped", [False, True])
def test_pickles_are_refused_with_advice(tmp_path, zipped):
    torch.save({"x": torch.ones(1)}, tmp_path / "x.pth", _use_new_zipfile_serialization=zipped)
    with pytest.raises(tynx.CheckpointError, match=r"PyTorch.*save_file"):
        tynx.load(tmp_path / "x.pth")
