"""What PyTorch's public scripts do beside arithmetic, and the names that programs expect."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import tynx
from tynx import nn


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        ([300], "uint8"),
        ([[1], [-1]], "uint32"),
        ((1, 2.0**31), "int32"),
        (300.0, "uint8"),
        (range(300), "uint8"),
        ([np.int64(128)], "int8"),
        ([0.5, 2**63], "int64"),
        ([float("inf")], "int64"),
    ],
)
def test_a_number_that_does_not_fit_is_refused(data, dtype):
    with pytest.raises(OverflowError):
        tynx.tensor(data, dtype=dtype)
    with pytest.raises(OverflowError):
        tynx.zeros(np.shape(data), dtype=dtype)[...] = data


def test_what_fits_is_exact_and_an_array_is_cast():
    assert tynx.tensor([255.9, -0.9], dtype="uint8").tolist() == [255, 0]
    assert tynx.tensor([0.5, 2**63 - 1], dtype="int64").tolist() == [0, 2**63 - 1]
    assert tynx.tensor(np.array([300]), dtype="uint8").tolist() == [44]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_tensor_reshaped_in_place_still_shares_storage(compiled):
    def run(given):
        x = given.clone()
        row, same = x[0], x.detach()
        assert x.t_().unsqueeze_(0) is x
        x[0, 1, 0] = 9
        row[0] = 7
        return x, row, same

    run = tynx.compile(run, fullgraph=True) if compiled else run
    for _ in range(2):
        x, row, same = (part.tolist() for part in run(tynx.tensor([[0, 1], [2, 3]])))
        assert (x, row, same) == ([[[7, 2], [9, 3]]], [7, 9], [[7, 9], [2, 3]])


def test_reshaping_an_argument_in_place_ends_the_graph():
    run, x = tynx.compile(lambda x: x.unsqueeze_(0) + 1), tynx.ones(2)
    with pytest.warns(tynx.CaptureWarning, match="changing in place the shape"):
        assert run(x).shape == x.shape == (1, 2)
    assert run(x).tolist() == [[[2, 2]]]


def test_a_parameter_reshaped_in_place_stays_a_leaf():
    weight = tynx.Parameter(tynx.ones(2))
    with pytest.raises(RuntimeError, match="no_grad"):
        weight.unsqueeze_(0)
    with tynx.no_grad():
        weight.unsqueeze_(0)
    (weight * 3).sum().backward()
    tynx.optim.SGD([weight], 1).step()
    assert (weight.is_leaf, weight.tolist()) == (True, [[-2, -2]])
    weight.zero_grad()
    assert weight.grad is None


def test_growing_keeps_the_elements():
    assert tynx.arange(3).resize_(2, 2).tolist() == [[0, 1], [2, 0]]


def test_out_is_written_through_or_refused_untouched():
    table = tynx.zeros(2, 2)
    row = table[1]
    assert tynx.exp(tynx.zeros(2), out=row) is row
    with pytest.raises(ValueError, match=r"exp: expected an out of shape \(3,\)"):
        tynx.exp(tynx.zeros(3), out=row)
    with pytest.raises(TypeError, match="int64 out cannot hold"):
        tynx.exp(row, out=row.long())
    assert table.tolist() == [[0, 0], [1, 1]]
    assert pickle.loads(pickle.dumps(tynx.clip)) is tynx.clamp


def test_other_names():
    assert (tynx.Parameter, tynx.Buffer, tynx.Device) == (nn.Parameter, nn.Buffer, tynx.device)
    assert isinstance(tynx.compile(lambda: None), tynx.CompiledFunction)
    assert tynx.ones(1).cast("int32").dtype is tynx.int32
    assert nn.DataParallel(nn.ReLU())(tynx.tensor([-1.0, 2])).tolist() == [0, 2]


def test_target_networks():
    target, source = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
    source(tynx.tensor([[10.0], [30.0]]))
    source.weight.data.fill_(5)
    nn.utils.soft_update_(target, source, 0.25)
    assert (target.weight.item(), target.running_mean.item()) == (2, 0.5)
    nn.utils.hard_update_(target, source)
    source.weight.data.zero_()
    assert (target.weight.item(), target.running_mean.item()) == (5, 2)


def test_autocast_that_the_cpu_lacks_warns_and_stays_float32():
    layer, x = nn.Linear(4, 4), tynx.randn(2, 4)
    with pytest.warns(UserWarning, match="float32"), tynx.autocast("cpu", dtype=tynx.float16):
        result = layer(x)
    assert result.dtype is tynx.float32
    assert tynx.equal(result, layer(x))


def test_a_spectrum_is_numpys_and_inverts():
    signal, window = tynx.randn(40, dtype="float64"), tynx.hann_window(8, dtype="float64")
    spectrum = tynx.stft(signal, 8, 2, window=window, return_complex=True)
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(signal.numpy(), 4, "reflect"), 8)
    expected = np.fft.rfft(frames[::2] * window.numpy()).T
    np.testing.assert_allclose(spectrum.numpy(), expected, atol=1e-12)
    np.testing.assert_allclose(tynx.istft(spectrum, 8, 2, window=window), signal, atol=1e-12)


def test_import_loads_only_what_tensors_need():
    code = "import sys, tynx; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"tynx.nn", "tynx.vision", "tynx._spectra", "PIL", "zipfile"} & set(loaded)
