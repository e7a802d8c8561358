import copy
import pickle

import numpy as np
import pytest

import tynx
from support.training_cases import OPTIMIZERS, SCHEDULERS, Problem
from tynx import nn, optim
from tynx.optim import lr_scheduler


def pair(name="Adam", **options):
    """The same problem twice, with the step of the second compiled."""
    eager, captured = (Problem(tynx, name, options) for _ in range(2))
    return eager, captured, tynx.compile(captured.step, fullgraph=True)


def assert_same_steps(eager, captured, step, count=6):
    np.testing.assert_allclose(captured.run(count, step), eager.run(count), rtol=1e-5)
    np.testing.assert_allclose(captured.weights(), eager.weights(), atol=1e-5)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda p: optim.SGD(p, 0.1), [0.8, 0.6]),
        (lambda p: optim.SGD(p, 0.1, momentum=0.5, dampening=0.5), [0.8, 0.6]),
        (lambda p: optim.SGD(p, 0.1, momentum=0.5, nesterov=True), [0.7, 0.35]),
        (lambda p: optim.SGD(p, 0.1, weight_decay=1, maximize=True), [1.1, 1.19]),
        (lambda p: optim.Adam(p, 0.1), [0.9, 0.8]),
        (lambda p: optim.AdamW(p, 0.1, weight_decay=1), [0.8, 0.62]),
        (lambda p: optim.RMSprop(p, 0.1, alpha=0.75), [0.8, 0.8 - 0.2 / 1.75**0.5]),
    ],
)
def test_two_steps_worked_out_from_the_formulas(make, expected):
    weight = nn.Parameter(tynx.ones(1))
    optimizer = make([weight])
    for value in expected:
        weight.grad = tynx.full((1,), 2.0)
        optimizer.step()
        assert weight.item() == pytest.approx(value, rel=1e-5)


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_captured_equals_eager(name, options):
    eager, captured, step = pair(name, **options)
    assert_same_steps(eager, captured, step, 20)
    assert step.graph_count == 1


@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_a_scheduler_steps_inside_one_graph(schedule):
    eager, captured, step = pair("SGD", lr=0.02, momentum=0.9)
    for problem in (eager, captured):
        problem.scheduler = SCHEDULERS[schedule](lr_scheduler, problem.optimizer)
    assert_same_steps(eager, captured, step, 25)
    assert captured.scheduler.state_dict() == eager.scheduler.state_dict()
    assert step.graph_count == 1


@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSprop"])
@pytest.mark.parametrize("change", [{"lr": 0.02}, {"weight_decay": 0.5}, {"maximize": True}])
def test_options_changed_after_capture(name, change):
    eager, captured, step = pair(name, lr=0.005)
    assert_same_steps(eager, captured, step)
    for problem in (eager, captured):
        problem.optimizer.param_groups[0].update(change)
    assert_same_steps(eager, captured, step)


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_loading_state_after_capture_keeps_the_graph(name, options):
    _, problem, step = pair(name, **options)
    problem.run(5, step)
    state, params = copy.deepcopy((problem.optimizer.state_dict(), problem.params))
    expected = problem.run(5, step)
    problem.optimizer.load_state_dict(state)
    for param, saved in zip(problem.params, params, strict=True):
        param.data.copy_(saved.detach())
    assert problem.run(5, step) == expected
    assert step.graph_count == 1


@pytest.mark.parametrize(
    "reset",
    [
        lambda p: p.optimizer.state.clear(),
        lambda p: p.optimizer.state[p.params[0]].update(exp_avg=tynx.ones(4, 6)),
        lambda p: p.optimizer.load_state_dict(Problem(tynx, "Adam", {}).optimizer.state_dict()),
    ],
)
def test_state_replaced_after_capture(reset):
    eager, captured, step = pair(lr=0.05)
    assert_same_steps(eager, captured, step)
    reset(eager), reset(captured)
    assert_same_steps(eager, captured, step)


def test_a_rate_read_inside_a_compiled_function_is_never_stale():
    problem = Problem(tynx, "SGD", {"lr": 1.0})
    scheduler = lr_scheduler.ExponentialLR(problem.optimizer, 0.5)
    before = tynx.compile(lambda x: x * problem.optimizer.param_groups[0]["lr"], fullgraph=True)

    @tynx.compile
    def after(x):
        scheduler.step()
        return x * scheduler.get_last_lr()[0]

    with pytest.warns(tynx.CaptureWarning, match="after a scheduler step"):
        seen = [f(tynx.ones(())).item() for f in (before, after, after, before)]
    assert seen == [1, 0.5, 0.25, 0.25]


def test_an_optimizer_that_counts_in_python_runs_eagerly():
    class Harmonic(optim.Optimizer):
        @tynx.no_grad()
        def step(self):
            for param in self.param_groups[0]["params"]:
                state = self.state[param]
                state["count"] = state.get("count", 0) + 1
                param -= 1 / state["count"]

    weight = nn.Parameter(tynx.zeros(()))
    step = tynx.compile(Harmonic([weight], {}).step)
    with pytest.warns(tynx.CaptureWarning, match="outside a tensor"):
        step(), step(), step()
    assert weight.item() == pytest.approx(-(1 + 1 / 2 + 1 / 3))


@pytest.mark.parametrize("place", ["numpy", tynx.float64])
def test_state_follows_a_moved_parameter(place):
    still, moved, step = pair(lr=0.01)
    assert_same_steps(still, moved, step)
    for param in moved.params:
        param.data, param.grad = param.data.to(place), None
    moved.batches = [(x.to(place), y.to(place)) for x, y in moved.batches]
    assert_same_steps(still, moved, step)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alike(duplicate):
    problem = Problem(tynx, "AdamW", {"lr": 0.01})
    problem.scheduler = lr_scheduler.StepLR(problem.optimizer, 2)
    problem.run(3)
    twin = duplicate(problem)
    assert twin.run(5) == problem.run(5)


def test_state_that_does_not_fit_changes_nothing():
    problem, twin = (Problem(tynx, "Adam", {}) for _ in range(2))
    problem.run(2), twin.run(2)
    state = copy.deepcopy(problem.optimizer.state_dict())
    state["param_groups"][0]["lr"] = 5.0
    state["state"][1]["exp_avg"] = state["state"][2]["exp_avg_sq"] = tynx.zeros(9)
    with pytest.raises(ValueError, match=r"state\.1\.exp_avg: .*state\.2\.exp_avg_sq"):
        problem.optimizer.load_state_dict(state)
    with pytest.raises(ValueError, match="lacks betas, eps"):
        problem.optimizer.load_state_dict(Problem(tynx, "SGD", {}).optimizer.state_dict())
    with pytest.raises(ValueError, match=r"groups of \[2, 2\] parameters, got \[4\]"):
        problem.optimizer.load_state_dict(optim.Adam(problem.params).state_dict())
    assert problem.run(3) == twin.run(3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: optim.Adam(m), r"model\.parameters\(\)"),
        (lambda m: optim.Adam([]), "empty list"),
        (lambda m: optim.Adam(set(m.parameters())), "fixed order"),
        (lambda m: optim.Adam([m.weight * 2]), "leaf"),
        (lambda m: optim.Adam([m.weight, m.weight]), "more than once"),
        (lambda m: optim.Adam(m.parameters(), lr=-1), r"lr in \[0"),
        (lambda m: optim.Adam(m.parameters(), lr="1e-3"), "a number for lr"),
        (lambda m: optim.Adam([{"params": m.weight, "eps": float("nan")}]), "eps"),
        (lambda m: optim.AdamW(m.parameters(), betas=(0.9, 1.0)), r"betas\[1\]"),
        (lambda m: optim.SGD(m.parameters(), nesterov=True), "needs a momentum"),
        (lambda m: optim.SGD(m.parameters(), learning_rate=1), "learning_rate"),
        (lambda m: lr_scheduler.StepLR(m, 3), "expected an Optimizer"),
        (lambda m: lr_scheduler.OneCycleLR(optim.Adam(m.parameters()), 0.1), "total_steps"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(nn.Linear(2, 2))


def test_names_and_repr():
    optimizer = optim.SGD(nn.Linear(2, 2).named_parameters(), lr=0.25)
    assert optimizer.state_dict()["param_groups"][0]["param_names"] == ["weight", "bias"]
    assert repr(optimizer).startswith("SGD (\nParameter Group 0\n    dampening: 0.0\n    lr: 0.25")
