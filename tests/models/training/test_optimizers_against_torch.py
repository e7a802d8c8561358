import numpy as np
import pytest
import torch

import tynx
from support.training_cases import OPTIMIZERS, SCHEDULERS, Problem


def converted(value, library):
    if isinstance(value, dict):
        return {key: converted(item, library) for key, item in value.items()}
    if isinstance(value, list):
        return [converted(item, library) for item in value]
    return library.from_numpy(value.numpy().copy()) if hasattr(value, "numpy") else value


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-10)])
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_100_steps(name, options, dtype, tolerance, captured):
    ours, theirs = (Problem(library, name, options, dtype) for library in (tynx, torch))
    step = tynx.compile(ours.step, fullgraph=True) if captured else None
    np.testing.assert_allclose(ours.run(100, step), theirs.run(100), rtol=tolerance)
    np.testing.assert_allclose(ours.weights(), theirs.weights(), atol=tolerance)
    assert not captured or step.replay_count == 99


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
@pytest.mark.parametrize(("source", "target"), [(torch, tynx), (tynx, torch)])
def test_optimizer_state_crosses_over(name, options, source, target):
    first, second = (Problem(library, name, options, "float64") for library in (source, target))
    first.run(10)
    second.optimizer.load_state_dict(converted(first.optimizer.state_dict(), target))
    for old, new in zip(first.params, second.params, strict=True):
        new.data.copy_(converted(old.detach(), target))
    np.testing.assert_allclose(second.run(10), first.run(10), rtol=1e-10)


def scheduled(library, schedule, name):
    options = {"lr": 0.01} | ({"momentum": 0.9} if name == "SGD" else {})
    problem = Problem(library, name, options, "float64")
    problem.scheduler = SCHEDULERS[schedule](library.optim.lr_scheduler, problem.optimizer)
    return problem


@pytest.mark.parametrize(("name", "captured"), [("SGD", False), ("SGD", True), ("Adam", True)])
@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_100_scheduled_steps(schedule, name, captured):
    ours, theirs = (scheduled(library, schedule, name) for library in (tynx, torch))
    step = tynx.compile(ours.step, fullgraph=True) if captured else None
    for _ in range(100):
        rates = [problem.scheduler.get_last_lr() for problem in (ours, theirs)]
        np.testing.assert_allclose(*rates, rtol=1e-9, atol=1e-15)
        np.testing.assert_allclose(ours.run(1, step), theirs.run(1), rtol=1e-8)
    assert not captured or step.graph_count == 1


@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_pytorchs_scheduler_state_loads(schedule):
    ours, theirs = (scheduled(library, schedule, "SGD") for library in (tynx, torch))
    theirs.run(23)
    ours.optimizer.load_state_dict(converted(theirs.optimizer.state_dict(), tynx))
    ours.scheduler.load_state_dict(theirs.scheduler.state_dict())
    for problem in (ours, theirs):
        problem.run(40)
    np.testing.assert_allclose(ours.scheduler.get_last_lr(), theirs.scheduler.get_last_lr(), 1e-9)


@pytest.mark.parametrize(
    "options",
    [
        {"patience": 2, "factor": 0.5},
        {"mode": "max", "patience": 1, "cooldown": 3, "min_lr": [1e-4, 1e-3], "factor": 0.7},
        {"threshold_mode": "abs", "threshold": 0.3, "patience": 0, "eps": 1e-5},
    ],
)
def test_plateau(options):
    metrics = np.random.default_rng(1).normal(size=100).cumsum()

    def rates(library):
        optimizer = Problem(library, "SGD", {"lr": 0.1}).optimizer
        scheduler = library.optim.lr_scheduler.ReduceLROnPlateau(optimizer, **options)
        return [scheduler.step(metric) or scheduler.get_last_lr() for metric in metrics]

    assert rates(tynx) == rates(torch)


@pytest.mark.parametrize("growth", [1, 2])
def test_restarts_at_fractional_epochs(growth):
    def rates(library):
        problem = Problem(library, "SGD", {"lr": 0.1})
        scheduler = library.optim.lr_scheduler.CosineAnnealingWarmRestarts(
            problem.optimizer, 3, growth
        )
        problem.run(1)
        return [scheduler.step(n / 4) or scheduler.get_last_lr() for n in range(100)]

    np.testing.assert_allclose(rates(tynx), rates(torch), rtol=1e-9)


@pytest.mark.parametrize("source", [torch, tynx])
@pytest.mark.parametrize(
    "options",
    [
        {"lr": 0.1, "max_iter": 4, "history_size": 3},
        {"max_iter": 6, "line_search_fn": "strong_wolfe"},
        {"lr": 30, "max_iter": 4, "max_eval": 30, "line_search_fn": "strong_wolfe"},
        {"lr": 0.001, "max_iter": 4, "max_eval": 30, "line_search_fn": "strong_wolfe"},
    ],
)
def test_lbfgs(options, source):
    def rosenbrock(library):
        x = library.tensor([-1.2, 1, 0.3, -0.5], dtype=library.float64, requires_grad=True)
        optimizer, losses = library.optim.LBFGS([x], **options), []

        def closure():
            optimizer.zero_grad()
            loss = (10 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()
            loss.backward()
            losses.append(loss.item())
            return loss

        return x, optimizer, closure, losses

    target = tynx if source is torch else torch
    (x, first, closure, losses), (y, second, other_closure, others) = map(
        rosenbrock, (source, target)
    )
    for _ in range(2):
        assert first.step(closure).item() == pytest.approx(second.step(other_closure).item())
    second.load_state_dict(converted(first.state_dict(), target))
    first.step(closure), second.step(other_closure)
    np.testing.assert_allclose(losses, others, rtol=1e-6)
    np.testing.assert_allclose(x.tolist(), y.tolist(), rtol=1e-6)


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("kind", ["swa", "ema", "ema with buffers", "own"])
def test_averaged_weights(kind, captured):
    batches = np.random.default_rng(0).normal(size=(6, 5, 3)).astype(np.float32)

    def run(library):
        swa, nn = library.optim.swa_utils, library.nn
        model = nn.Sequential(nn.Linear(3, 2, bias=False), nn.BatchNorm1d(2))
        model[0].weight.data.copy_(library.tensor(batches[0, :2]))
        options = {"multi_avg_fn": swa.get_ema_multi_avg_fn(0.7)} if "ema" in kind else {}
        options |= {"avg_fn": lambda old, new, n: old + new / n} if kind == "own" else {}
        average = swa.AveragedModel(model, use_buffers="buffers" in kind, **options)
        optimizer = library.optim.SGD(model.parameters(), 0.1)
        scheduler = swa.SWALR(optimizer, 0.02, 3, "cos" if kind == "swa" else "linear")

        def step(x):
            optimizer.zero_grad()
            (model(x) - x[:, :2]).square().mean().backward()
            optimizer.step()
            average.update_parameters(model)
            scheduler.step()

        step = tynx.compile(step, fullgraph=True) if captured and library is tynx else step
        for batch in batches:
            step(library.tensor(batch))
        before = {name: x.tolist() for name, x in average.state_dict().items()}
        swa.update_bn([(library.tensor(batch), 0) for batch in batches], average.eval())
        return before, average(library.tensor(batches[0])).tolist()

    (ours, got), (theirs, expected) = run(tynx), run(torch)
    assert list(ours) == list(theirs)
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-5, atol=1e-6, err_msg=name)
    np.testing.assert_allclose(got, expected, atol=1e-4)
