"""PyTorch's files, built by hand here. `tests/models` reads ones that PyTorch wrote."""

import contextlib
import io
import os
import pickle
import zipfile

import numpy as np
import pytest

import tynx


def archive(program):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as file:
        file.writestr("model/data.pkl", program)
        file.writestr("model/data/0", np.arange(6, dtype="<f4").tobytes())
    return stream.getvalue()


def a_tensor(offset, shape, strides):
    """`{"w": _rebuild_tensor_v2(storage, offset, shape, strides)}`, as opcodes."""
    storage = b"(Vstorage\nctorch\nFloatStorage\nV0\nVcuda:0\nK\x06tQ"
    layout = b"".join(pickle.dumps(x, 2)[2:-1] for x in (offset, shape, strides))
    return b"}Vw\nctorch._utils\n_rebuild_tensor_v2\n(" + storage + layout + b"tRs."


def test_a_view_that_was_on_a_gpu():
    assert tynx.load(archive(a_tensor(1, (2, 2), (1, 3))))["w"].tolist() == [[1, 4], [2, 5]]


@pytest.mark.parametrize(
    "layout", [(2, (2, 2), (1, 3)), (-1, (2,), (1,)), (3, (2,), (-1,)), (0, (2, 2), (1,))]
)
def test_a_view_outside_its_storage_is_refused(layout):
    with pytest.raises(tynx.CheckpointError, match="damaged"):
        tynx.load(archive(a_tensor(*layout)))


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_no_code_runs(tmp_path, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(tynx.CheckpointError, match=r"mkdir.*runs none"):
        tynx.load(archive(pickle.dumps(MakesFolder(), protocol)))
    assert not (tmp_path / "made").exists()


def test_a_file_cannot_change_a_dtype_or_hang_on_a_key():
    deep = b"})" + b"q\x00h\x00\x86" * 200 + b"Ns."
    for program in (b"ctorch\nfloat32\n}Vitemsize\nK\x01sb.", deep):
        with pytest.raises(tynx.CheckpointError):
            tynx.load(archive(program))
    assert tynx.float32.itemsize == 4


def test_damage_gives_a_value_or_a_checkpoint_error():
    random, program = np.random.default_rng(0), a_tensor(1, (2, 2), (1, 3))
    for _ in range(1000):
        damaged = np.frombuffer(program, np.uint8).copy()
        damaged[random.integers(len(program), size=2)] = random.choice(damaged, 2)
        with contextlib.suppress(tynx.CheckpointError):
            tynx.load(archive(damaged.tobytes()))
    whole = archive(program)
    for size in range(60, len(whole), 7):
        with pytest.raises(tynx.CheckpointError, match="truncated"):
            tynx.load(whole[:size])
