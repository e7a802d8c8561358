"""Signatures, arguments, results, gradients and failures of compiled functions."""

import copy
import dataclasses
import json
import os
import pickle
import signal
import threading
import weakref
from collections import namedtuple

import numpy as np
import pytest

import tynx
from tynx import nn
from tynx._engine.state import committing

whole = tynx.compile(fullgraph=True)


def leaf(*values):
    return tynx.tensor(list(values), requires_grad=True)


def test_a_graph_for_each_signature():
    @tynx.compile(fullgraph=True, static_argnames=("how",))
    def f(x, gain, how="relu"):
        return getattr(x * gain, how)()

    x = tynx.tensor([-1, 2])
    results = [f(x, 2), f(x + 1, 2), f(x, 2.0), f(x, 2, "neg"), f(x[:1], 2), f(x, 2, "neg")]
    assert [r.tolist() for r in results] == [[0, 4], [0, 6], [0, 4], [2, -4], [0], [2, -4]]
    assert (results[0].dtype, results[2].dtype) == ("int64", "float32")
    assert (f.graph_count, f.replay_count) == (4, 2)
    f.clear_cache()
    assert f.graph_count == 0
    with pytest.raises(TypeError, match="hashable static argument 'how'"):
        f(x, 2, ["neg"])
    with pytest.raises(ValueError, match="static_argnames"):
        tynx.compile(lambda x: x, static_argnames=("y",))


def test_the_cache_is_bounded_and_keeps_no_argument():
    f = whole(lambda x: x + 1)
    x = tynx.ones(500)
    f(x)
    gone = weakref.ref(x)
    del x
    assert gone() is None
    for size in range(100):
        f(tynx.ones(size))
    assert f.graph_count == 1
    scaled = whole(lambda x, factor: x * factor)
    with pytest.warns(tynx.CaptureWarning, match="has been traced"):
        for factor in range(100):
            scaled(tynx.ones(2), factor)
    assert scaled.graph_count == 64


Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass
class Batch:
    x: tynx.Tensor
    name: str


def test_containers_methods_and_nested_calls():
    double = whole(lambda x: x * 2)

    class Model(nn.Module):
        def __init__(self, bias):
            super().__init__()
            self.register_buffer("bias", tynx.tensor(bias))

        @whole
        def forward(self, data, *, extra):
            y = double(data["pair"].first) + data["pair"].second[0] + self.bias
            return {"batch": Batch(y * extra.x, extra.name), "rest": [None, 3, y, y]}

    for turn in range(3):
        for bias in (10.0, 20.0):
            x = tynx.tensor(float(turn))
            result = Model(bias)({"pair": Pair(x, [x])}, extra=Batch(x, "n"))
            assert (result["batch"].x.item(), result["batch"].name) == (
                (3 * turn + bias) * turn,
                "n",
            )
            assert result["rest"][:2] == [None, 3] and result["rest"][2] is result["rest"][3]


def test_results_kept_across_calls_stay_as_they_were():
    w = nn.Parameter(tynx.zeros(5000))
    optimizer = tynx.optim.Adam([w], lr=1)

    @whole
    def step():
        optimizer.zero_grad()
        w.sum().backward()
        optimizer.step()
        return w.clone(), w.reshape(50, 100)

    kept = [(*step(), w.numpy(), w.detach().clone()) for _ in range(4)]
    for turn, values in enumerate(kept):
        for value in values:
            np.testing.assert_allclose(np.asarray(value), -1 - turn, rtol=1e-5)


def test_writes_to_an_argument_reach_the_caller():
    f = whole(lambda x: x.mul_(2))
    base = tynx.ones(2, 2)
    for x in (base[0], base[1], base[1]):
        assert f(x) is x
    assert base.tolist() == [[2, 2], [4, 4]] and f.graph_count == 1


def test_an_argument_that_is_also_a_closure_is_one_tensor():
    state = tynx.ones(1)

    @whole
    def f(x):
        state.add_(1)
        return x * 10

    assert [f(x).item() for x in (tynx.zeros(1), state, tynx.zeros(1), state)] == [0, 30, 0, 50]


def test_aliased_arguments_that_are_written_run_eagerly():
    f = tynx.compile(lambda a, b: a.add_(1) * b)
    assert f(tynx.ones(1), tynx.ones(1)).item() == 2
    x = tynx.ones(1)
    with pytest.warns(tynx.CaptureWarning, match="another alias"):
        assert f(x, x).item() == 4
    assert x.item() == 2


def test_a_closed_over_view_follows_its_base():
    base = tynx.ones(2, 2)
    row = base[1]
    f = whole(lambda: row.mul_(2).sum() + base.sum())
    assert f().item() == 10
    base.add_(1)
    assert f().item() == 28
    assert row.tolist() == [6, 6]


def test_backward_inside_fills_the_grad_of_each_argument():
    f = whole(lambda x: (x * x).sum().backward())
    a, b = leaf(1.0), leaf(5.0)
    for x in (a, b, a, b, b):
        f(x)
    assert (a.grad.item(), b.grad.item(), f.graph_count) == (4, 30, 2)


def test_two_forwards_before_one_backward():
    w = leaf(2.0)
    f = whole(lambda x: (x * w).tanh() * w)
    gradients = []
    for function in (f, f.__wrapped__):
        x = leaf(0.3)
        gradients.append(tynx.autograd.grad(function(x * 1) * function(x * -2), [x, w]))
    np.testing.assert_allclose(*[[g.item() for g in pair] for pair in gradients], rtol=1e-5)
    assert f.graph_count == 1


def test_an_unused_result_gives_no_gradient_and_no_nan():
    a, b = leaf(0.0), leaf(1.0)
    f = whole(lambda: (a * 2, a.sqrt() * b))
    f()[0].backward()
    assert a.grad.item() == 2 and b.grad is None


def test_no_grad_selects_a_graph_without_history():
    w = leaf(2.0)
    f = whole(lambda: w * 2)
    with tynx.no_grad():
        assert not f().requires_grad
    assert f().requires_grad
    with pytest.raises(RuntimeError, match="create_graph=True cannot pass"):
        tynx.autograd.grad(f(), w, create_graph=True)


class StraightThrough(tynx.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mask = x > 0
        return x * 0

    @staticmethod
    def backward(ctx, g):
        return g * ctx.mask


def test_a_custom_function_keeps_its_own_backward():
    f = whole(StraightThrough.apply)
    for values, expected in [((1.0, -1.0), [1, 0]), ((-1.0, 1.0), [0, 1]), ((1.0, 1.0), [1, 1])]:
        x = leaf(*values)
        f(x).sum().backward()
        assert x.grad.tolist() == expected
    assert f.graph_count == 1


def test_backward_through_older_operations_runs_eagerly():
    x = leaf(3.0)
    with pytest.warns(tynx.CaptureWarning, match="ran before"):
        tynx.compile(lambda y: (y * 2).backward())(x * x)
    assert x.grad.item() == 12


def test_aliases_and_history_survive_a_graph_break():
    base, w = tynx.ones(2, 2), leaf(3.0)

    @tynx.compile
    def f(x):
        row, quiet, y = x[0], base.detach(), x * w
        row.add_(1)
        y.sum().item()
        row.mul_(5)
        quiet[1].add_(row)
        return y.sum()

    x = tynx.ones(2, 2)
    with pytest.warns(tynx.CaptureWarning):
        f(x).backward()
    assert (x.tolist(), base.tolist(), w.grad.item()) == ([[10, 10], [1, 1]], [[1, 1], [11, 11]], 4)


def test_lazy_initialisation_is_captured_on_the_second_call():
    cache = {}

    @whole
    def f(x):
        if "first" not in cache:
            cache["first"] = x * 2
        return x + cache["first"]

    assert [f(tynx.tensor(float(n))).item() for n in (1, 2, 3)] == [3, 4, 5]
    assert f.replay_count == 1


def test_a_list_argument_that_grows_is_the_callers():
    history = []
    f = tynx.compile(lambda x, log: log.append(x * 2))
    with pytest.warns(tynx.CaptureWarning, match="changing a list"):
        f(tynx.ones(1), history)
    assert history[0].item() == 2


def test_constants_can_be_read_while_tracing():
    assert (
        whole(lambda x: x * (tynx.arange(5000).float().sum() > 0).item())(tynx.ones(1)).item() == 1
    )


def test_a_swallowed_break_still_fails_fullgraph():
    @whole
    def f(x):
        try:
            return x * x.item()
        except RuntimeError:
            return x

    with pytest.raises(tynx.CaptureError):
        f(tynx.ones(1))


@pytest.mark.parametrize("fails_first", [True, False])
def test_a_call_that_fails_changes_nothing(fails_first):
    table, calls = nn.Parameter(tynx.ones(3)), tynx.zeros(())
    optimizer = tynx.optim.Adam([table])

    @whole
    def step(index):
        calls.add_(1)
        optimizer.zero_grad()
        table[index].sum().backward()
        optimizer.step()

    if not fails_first:
        step(tynx.tensor([0]))
    before = table.tolist(), calls.item(), table.grad
    with pytest.raises(IndexError):
        step(tynx.tensor([7]))
        tynx.synchronize()
    assert (table.tolist(), calls.item()) == before[:2] and table.grad is before[2]
    step(tynx.tensor([1]))
    assert table[1].item() < 1


def test_verify_notices_a_frozen_python_value():
    settings = {"gain": 2.0}
    frozen, checked = (
        tynx.compile(lambda x: x * settings["gain"], verify=v) for v in (False, True)
    )
    x = tynx.ones(1)
    assert [f(x).item() for f in (frozen, checked, checked)] == [2, 2, 2]
    settings["gain"] = 3.0
    assert frozen(x).item() == 2
    with pytest.raises(tynx.CaptureError, match=r"mul\(…, 2.0\) became mul\(…, 3.0\)"):
        checked(x)


def test_readers_never_see_half_a_step():
    a, b = (nn.Parameter(tynx.zeros(40_000)) for _ in range(2))
    optimizer = tynx.optim.Adam([a, b], lr=1)
    gap, gaps, done = whole(lambda x: (a * x - b * x).abs().sum()), [], threading.Event()

    @whole
    def step():
        optimizer.zero_grad()
        (a + b).sum().backward()
        optimizer.step()

    def serve():
        with tynx.no_grad():
            while not done.is_set() or not gaps:
                gaps.append(gap(tynx.ones(1)).item())

    reader = threading.Thread(target=serve)
    reader.start()
    try:
        for _ in range(100):
            step()
    finally:
        done.set()
        reader.join()
    assert set(gaps) == {0}


def test_ctrl_c_waits_for_a_commit():
    finished = []
    with pytest.raises(KeyboardInterrupt), committing():
        os.kill(os.getpid(), signal.SIGINT)
        finished.append(sum(range(1000)))
    assert finished


def test_the_profiler_lists_steps_and_commits_once(tmp_path):
    count, weight = tynx.zeros(()), tynx.ones(64, 64)
    f = whole(lambda x: (x @ weight, count.add_(1)))
    profile = tynx.profiler.profile(f, tynx.ones(64, 64))
    profile.export_chrome_trace(tmp_path / "trace.json")
    assert count.item() == 1 and "matmul" in str(profile)
    assert len(json.loads((tmp_path / "trace.json").read_text())["traceEvents"]) == len(
        profile.steps
    )
    with pytest.raises(RuntimeError, match="replayed no graph"):
        tynx.profiler.profile(lambda: None)


def test_rebinding_a_closure_variable_is_seen():
    w = tynx.ones(1)
    f = whole(lambda x: x * w)
    assert f(tynx.ones(1)).item() == 1
    w = w + 1
    assert [f(tynx.ones(1)).item() for _ in range(2)] == [2, 2]
    assert f.replay_count == 1


def test_a_compiled_module_is_the_module_under_another_call():
    layer = nn.Linear(2, 2)
    outer = nn.Sequential(whole(layer))
    assert list(outer.state_dict()) == ["0.weight", "0.bias"]
    outer.eval()
    assert not layer.training

    x = tynx.ones(2)
    copies = [copy.deepcopy(outer), pickle.loads(pickle.dumps(outer))]
    before = outer(x).tolist()
    outer[0].bias = nn.Parameter(tynx.full((2,), 100.0))
    assert outer(x).tolist() == pytest.approx(layer(x).tolist()) != before
    for twin in copies:
        assert twin(x).tolist() == before and twin[0].graph_count == 1
