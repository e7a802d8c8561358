import io

import numpy as np
import pytest
import safetensors.torch
import torch

import tynx
from support.training_cases import Problem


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


def saved(value, zipped=True, **options):
    stream = io.BytesIO()
    torch.save(value, stream, _use_new_zipfile_serialization=zipped, **options)
    return stream.getvalue()


@pytest.mark.parametrize("zipped", [False, True])
def test_a_state_dict_loads(tmp_path, zipped):
    theirs = network(torch.nn)
    theirs(torch.randn(9, 1, 4, 4))
    torch.save(theirs.state_dict(), tmp_path / "model.bin", _use_new_zipfile_serialization=zipped)
    first, second = network(tynx.nn), network(tynx.nn)
    first.load_state_dict(tynx.load(tmp_path / "model.bin"))
    tynx.load_checkpoint(tmp_path / "model.bin", second)
    assert_same_outputs(first, theirs)
    assert_same_outputs(second, theirs)


@pytest.mark.parametrize(("zipped", "protocol"), [(False, 2), (True, 2), (True, 4)])
def test_every_dtype_and_layout_and_plain_value(zipped, protocol):
    base = torch.arange(24).reshape(2, 3, 4)
    names = ["bool", "uint8", "int8", "int16", "int32", "float16", "bfloat16", "float64"]
    tensors = [base.to(getattr(torch, name)) for name in names + ["uint16", "uint32"] * zipped]
    tensors += [base.permute(2, 0, 1), base[1, :, 1::2], base[0, 0].expand(5, 4), base[:, :0]]
    tensors += [base[1, 2, 3], torch.empty(0), torch.nn.Parameter(torch.ones(2))]
    plain = {"n": 2**70, 3: [1.5, None, True, "é", b"\xff", b"", (1, (2,))], (1, 2): {4}}
    others = [np.float64(0.25), np.arange(6, dtype=">i4").reshape(2, 3).T, torch.half, base.shape]
    data = saved([tensors, plain, others, torch.device("cpu")], zipped, pickle_protocol=protocol)
    got, got_plain, (number, array, dtype, size), device = tynx.load(data, map_location="cpu")
    for mine, theirs in zip(got, tensors, strict=True):
        assert (f"torch.{mine.dtype}", mine.shape) == (str(theirs.dtype), theirs.shape)
        assert (mine.tolist(), mine.requires_grad) == (theirs.tolist(), theirs.requires_grad)
    assert isinstance(got[-1], tynx.nn.Parameter)
    assert (got_plain, number, dtype, size, device) == (plain, 0.25, tynx.half, (2, 3, 4), "cpu")
    assert array.tolist() == others[1].tolist()


def test_training_goes_on_from_pytorchs_checkpoint():
    def run(library, problem):
        scheduler = library.optim.lr_scheduler.MultiStepLR(problem.optimizer, [3, 8], 0.5)
        problem.scheduler = scheduler
        return problem

    ours, theirs = (run(x, Problem(x, "AdamW", {"lr": 0.01}, "float64")) for x in (tynx, torch))
    theirs.run(5)
    parts = theirs.params, theirs.optimizer.state_dict(), theirs.scheduler.state_dict()
    weights, optimizer, scheduler = tynx.load(saved(parts))
    for param, value in zip(ours.params, weights, strict=True):
        param.data.copy_(value.detach())
    ours.optimizer.load_state_dict(optimizer)
    ours.scheduler.load_state_dict(scheduler)
    np.testing.assert_allclose(ours.run(10), theirs.run(10), rtol=1e-10)


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.nn.Linear(1, 1), r"torch\.nn\.modules\.linear\.Linear.*state_dict"),
        (lambda: torch.ones(1, dtype=torch.cfloat), "ComplexFloatStorage"),
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: np.array([{}]), "other than numbers"),
        (lambda: torch.ones(1).expand(2**40), "many times larger"),
    ],
)
def test_what_is_not_plain_data_is_refused(make, message, zipped):
    with pytest.raises(tynx.CheckpointError, match=message):
        tynx.load(saved(make(), zipped))
