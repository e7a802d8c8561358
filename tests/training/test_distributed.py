import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import tynx

MPIEXEC = Path(sysconfig.get_path("scripts"), "mpiexec")
SCRIPT = Path(__file__).with_name("ranks.py")


def launch(ranks, job, folder, *rest):
    folder.mkdir(exist_ok=True)
    command = [MPIEXEC, "-launcher", "fork", "-n", str(ranks), sys.executable, SCRIPT, job, folder]
    return subprocess.run([*command, *rest], capture_output=True, text=True, timeout=120)


def results(ranks, job, folder):
    """What the job returned, which must be the same on every rank."""
    finished = launch(ranks, job, folder)
    assert finished.returncode == 0, finished.stderr
    states = [tynx.load(folder / f"rank{rank}") for rank in range(ranks)]
    first, *others = [{name: x.tolist() for name, x in state.items()} for state in states]
    assert all(other == first for other in others)
    return first


@pytest.mark.parametrize("job", ["by_hand", "in_one_function", "with_trainer"])
def test_two_ranks_match_one_process_on_the_joined_batch(tmp_path, job):
    one, two = (results(ranks, job, tmp_path / str(ranks)) for ranks in (1, 2))
    for name, expected in one.items():
        np.testing.assert_allclose(two[name], expected, atol=1e-5, err_msg=name)


def test_captured_exchanges_happen_once_in_each_call(tmp_path):
    assert results(2, "out_of_step", tmp_path) == {"results": [3 * n for n in range(3, 11)]}


def test_a_compiled_step_averages_a_gradient_that_one_rank_lacks(tmp_path):
    assert results(2, "uneven_gradients", tmp_path) == {"shared": [4, 4], "extra": [3, 3]}


def test_collectives(tmp_path):
    assert results(2, "collectives", tmp_path) == {
        "sum": [3, -4],
        "avg": [1.5, -2],
        "min": [1, -4],
        "max": [2, 0],
        "sent": True,
        "refused": True,
        "grad": [3, 3],
    }


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return results(2, "with_dropout", tmp_path_factory.mktemp("whole"))


@pytest.mark.parametrize(
    ("failure", "message"),
    [("kill", "Killed"), ("raise", "rank 1 failed"), ("exit", "the end of the program")],
)
def test_a_dead_rank_ends_the_job_and_the_checkpoint_resumes(
    tmp_path, uninterrupted, failure, message
):
    failed = launch(2, "with_dropout", tmp_path, failure)
    assert failed.returncode != 0
    assert message in failed.stdout + failed.stderr
    assert len(tynx.load(tmp_path / "last.safetensors")["extra"]["history"]) == 2
    assert results(2, "with_dropout", tmp_path) == uninterrupted


def test_without_mpi4py_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ImportError, match=r"tynx\[mpi\]"):
        tynx.distributed.init_process_group()
