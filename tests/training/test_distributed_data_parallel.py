"""Run as a script, this is one rank of the job that it tests."""

import copy
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np

import tynx
from tynx import distributed, nn


def trained(wrap):
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    tynx.manual_seed(0)
    batches = tynx.randn(3, 2, 8, 3)[:, :, rank::ranks]
    tynx.manual_seed(rank)
    model = copy.deepcopy(wrap(nn.Linear(3, 2)))
    optimizer = tynx.optim.SGD(model.parameters(), 0.1)

    def step(first, second):
        optimizer.zero_grad()
        with getattr(model, "no_sync", tynx.enable_grad)():
            model(first).square().mean().backward()
        model(second).square().mean().backward()
        optimizer.step()

    compiled = tynx.compile(step, fullgraph=True)
    for run, batch in zip((step, compiled, compiled), batches, strict=True):
        run(*batch)
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def test_two_ranks_that_accumulate_match_one_process(tmp_path):
    mpiexec = Path(sysconfig.get_path("scripts"), "mpiexec")
    command = [mpiexec, "-launcher", "fork", "-n", "2", sys.executable, __file__, tmp_path]
    subprocess.run(command, check=True, timeout=120)
    for rank in "01":
        np.testing.assert_allclose(tynx.load(tmp_path / rank), trained(lambda x: x), atol=1e-6)


if __name__ == "__main__":
    distributed.init_process_group()
    weights = trained(nn.parallel.DistributedDataParallel)
    tynx.save(weights, Path(sys.argv[1], str(distributed.get_rank())))
