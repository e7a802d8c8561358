"""How a captured step keeps its speed on more MPI ranks, each with a batch and threads of its own.

Efficiency is one rank's time for a step over that of several. The model has random weights.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import time

_BATCH, _STEPS = 16, 7


def _step_seconds() -> float:
    import tynx
    from tynx.vision.models import resnet18

    model = resnet18()
    tynx.distributed.broadcast_parameters(model)
    optimizer = tynx.optim.Adam(model.parameters(), lr=1e-4)

    @tynx.compile(fullgraph=True)
    def step(images: tynx.Tensor, labels: tynx.Tensor) -> tynx.Tensor:
        optimizer.zero_grad()
        loss = tynx.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        tynx.distributed.average_gradients(model)
        optimizer.step()
        return loss

    batch, times = (tynx.randn(_BATCH, 3, 224, 224), tynx.randint(0, 1000, (_BATCH,))), []
    for _ in range(_STEPS):
        start = time.perf_counter()
        step(*batch).item()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.ranks", description=__doc__)
    parser.add_argument("ranks", nargs="*", type=int, help="the numbers of ranks to try, beside 1")
    parser.add_argument("--threads", type=int, default=1, help="for each rank")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        from tynx import distributed

        distributed.init_process_group()
        seconds = _step_seconds()
        if distributed.get_rank() == 0:
            print(seconds)
        return
    environment, times = os.environ | {"TYNX_NUM_THREADS": str(options.threads)}, {}
    for ranks in (1, *options.ranks):
        command = [
            "mpiexec",
            "-n",
            str(ranks),
            sys.executable,
            "-m",
            "benchmarks.ranks",
            "--as-rank",
        ]
        times[ranks] = float(subprocess.check_output(command, env=environment))
        efficiency = times[1] / times[ranks]
        print(
            f"{ranks:>3} ranks {times[ranks] * 1e3:7.0f} ms  efficiency {efficiency:.0%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
