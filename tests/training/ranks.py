"""Jobs that test_distributed.py runs under mpiexec, and alone: `ranks.py JOB FOLDER [FAILURE]`."""

import os
import signal
import sys
import warnings
from pathlib import Path

import tynx
from tynx import distributed, nn
from tynx.distributed import _collectives
from tynx.nn import functional as F
from tynx.utils.data import DataLoader, DistributedSampler, TensorDataset


def problem(dropout=0.0):
    """The same data on every rank, but weights that differ until they are broadcast."""
    tynx.manual_seed(0)
    x = tynx.randn(44, 4)
    data = TensorDataset(x, (x.sum(1) > 0).long())
    tynx.manual_seed(1 + distributed.get_rank())
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 2))
    return data, model, tynx.optim.SGD(model.parameters(), 0.2, momentum=0.9)


def by_hand(folder):
    _collectives.BUCKET_BYTES = 100
    data, model, optimizer = problem()
    distributed.broadcast_parameters(model)
    sampler = DistributedSampler(data)

    @tynx.compile(fullgraph=True)
    def backward(x, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()

    @tynx.compile(fullgraph=True)
    def update():
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()

    for epoch in range(3):
        sampler.set_epoch(epoch)
        for x, y in DataLoader(data, 8 // distributed.get_world_size(), sampler=sampler):
            backward(x, y)
            distributed.average_gradients(model)
            update()
    assert update.replay_count == 17
    return model.state_dict()


def in_one_function(folder):
    data, model, optimizer = problem()
    model.spare = nn.Parameter(tynx.ones(2))
    distributed.broadcast_parameters(model)

    @tynx.compile(fullgraph=True, verify=True)
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        distributed.average_gradients(model)
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        distributed.all_reduce(mean := loss.detach().clone(), "avg")
        return mean

    loader = DataLoader(data, 8 // distributed.get_world_size(), sampler=DistributedSampler(data))
    losses = [step(x, y) for x, y in loader]
    assert (step.compile_count, step.replay_count) == (2, 4)
    return model.state_dict() | {"losses": tynx.stack(losses)}


def out_of_step(folder):
    """One rank traces again, breaks its graph, or drops a result, while the other replays."""
    rank, fixed = distributed.get_rank(), tynx.ones(2)

    @tynx.compile
    def step(x, breaks):
        dropped, total, constant = x.sum(), fixed.clone(), tynx.tensor(rank + 1.0)
        for tensor in (dropped, total, constant):
            distributed.all_reduce(tensor)
        if breaks:
            x.tolist()
        return total * constant

    results = []
    with warnings.catch_warnings(action="ignore"):
        for turn in range(8):
            fixed += rank
            results.append(step(tynx.ones(1 + rank * turn), bool(rank and turn == 2))[0])
    return {"results": tynx.stack(results)}


def uneven_gradients(folder):
    shared, extra = nn.Parameter(tynx.ones(2)), nn.Parameter(tynx.ones(2))

    @tynx.compile
    def step():
        (shared * (extra * 6 if distributed.get_rank() else 2)).sum().backward()
        distributed.average_gradients([shared, extra])

    with warnings.catch_warnings(action="ignore"):
        step()
    return {"shared": shared.grad, "extra": extra.grad}


def with_trainer(folder, failure=None, dropout=0.0):
    def maybe_fail(record):
        if failure and record["epoch"] == 2 and distributed.get_rank() == 1:
            if failure == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise SystemExit if failure == "exit" else ZeroDivisionError("rank 1 failed")

    data, model, optimizer = problem(dropout)
    train = DataLoader(data, 8 // distributed.get_world_size(), shuffle=True)
    trainer = tynx.Trainer(model, optimizer, F.cross_entropy, max_grad_norm=0.3, directory=folder)
    trainer.fit(train, DataLoader(data, 9), epochs=4, resume=True, on_epoch_end=maybe_fail)
    figures = tynx.tensor([[record["loss"], record["val_loss"]] for record in trainer.history])
    return model.state_dict() | {"figures": figures}


def with_dropout(folder, failure=None):
    return with_trainer(folder, failure, dropout=0.3)


def collectives(folder):
    rank = distributed.get_rank()
    results = {
        op.value: tynx.tensor([rank + 1.0, -4.0 * rank]).half() for op in distributed.ReduceOp
    }
    for op, tensor in results.items():
        distributed.all_reduce(tensor, op)
    results["sent"] = tynx.tensor(rank == 1)
    distributed.broadcast(results["sent"], src=1)
    used_by_one, unused = nn.Parameter(tynx.ones(2)), nn.Parameter(tynx.ones(2))
    if rank:
        (used_by_one * 6).sum().backward()
    distributed.average_gradients([used_by_one, unused])
    assert unused.grad is None
    try:
        distributed.all_reduce(tynx.ones(rank + 1))
    except RuntimeError as error:
        results["refused"] = tynx.tensor("other shapes" in str(error))
    return results | {"grad": used_by_one.grad}


if __name__ == "__main__":
    warnings.simplefilter("error", tynx.CaptureWarning)
    job, folder, *rest = sys.argv[1:]
    distributed.init_process_group()
    tynx.save(globals()[job](folder, *rest), Path(folder, f"rank{distributed.get_rank()}"))
