"""One compiled graph serves every size, with the results that eager code gives."""

import gc
import json
import warnings

import numpy as np
import pytest

import tynx
from tynx import nn
from tynx._capture import executables
from tynx.extend.graph import Staged


@pytest.fixture
def lowerings(monkeypatch):
    """The sizes at which any program has been lowered."""
    seen, lower = [], executables.lower
    monkeypatch.setattr(executables, "lower", lambda p, s, *a: seen.append(s) or lower(p, s, *a))
    return seen


def close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual.detach().numpy(), expected.detach().numpy(), 1e-4, 1e-5)


def test_new_sizes_are_bound_without_lowering_again(lowerings):
    tynx.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)

    def function(x):
        return layer(x)[:, 1:].mean(1) + tynx.arange(x.shape[1]).sum()

    staged = Staged(function, [{0: "batch", 1: "length"}])
    with tynx.no_grad():
        for shape in [(2, 5), (3, 9), (7, 2), (2, 40), (3, 9)]:
            x = tynx.randn(*shape, 16)
            close(staged(x), function(x))
    assert len(lowerings) == 1


@pytest.mark.parametrize("first", [(1, 1), (0, 3), (3, 0), (4, 4)])
def test_fusions_chosen_at_one_size_hold_at_all(first):
    """At one row a residual looks like a bias, and with no depth a product has nothing to read."""
    bias = tynx.randn(4)

    def function(x, w, other):
        return ((x @ w + other).relu(), (x @ w + bias).tanh() * other.sum(0).exp() + 1)

    staged = Staged(function, [{0: "rows", 1: "depth"}, {0: "depth"}, {0: "rows"}])
    for rows, depth in [first, (5, 3), (1, 2), (0, 2), (3, 0), (300, 7), (4, 4)]:
        operands = tynx.randn(rows, depth), tynx.randn(depth, 4), tynx.randn(rows, 4) / 9
        for actual, expected in zip(staged(*operands), function(*operands), strict=True):
            close(actual, expected)


def test_a_decomposition_is_not_kept_for_sizes_that_the_backend_takes_whole():
    staged = Staged(lambda x: x.softmax(-1), [{0: "rows"}])
    assert staged(tynx.zeros(0, 8)).shape == (0, 8)
    steps = tynx.profiler.profile(staged, tynx.randn(3, 8)).steps
    assert [step.name for step in steps] == ["softmax"]


def test_a_profile_counts_the_arithmetic_of_its_own_sizes():
    weight = tynx.randn(8, 4)
    staged = Staged(lambda x: x @ weight, [{0: "rows"}])
    for rows in (2, 50):
        (step,) = tynx.profiler.profile(staged, tynx.randn(rows, 8)).steps
        assert step.flops == 2 * rows * 8 * 4


def test_a_size_that_the_backend_refuses_raises_as_a_first_call_would():
    staged = Staged(lambda x: (x[:, None] * x).expand(1 << 20, -1, -1) + 1, [{0: "n"}])
    staged(tynx.ones(2))
    with pytest.raises(MemoryError):
        staged(tynx.ones(1 << 14))
    assert staged(tynx.ones(3)).shape == (1 << 20, 3, 3)


def test_a_compiled_step_on_many_lengths_trains_as_the_eager_one_does():
    def trainer():
        tynx.manual_seed(0)
        model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)
        optimizer = tynx.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

        def step(x, y):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten())
            loss.backward()
            optimizer.step()
            return loss, x.shape[1] * 2

        return step

    def losses(step):
        random = np.random.default_rng(0)
        for length in range(3, 90):
            x = tynx.tensor(random.standard_normal((2, length, 8), np.float32))
            loss, doubled = step(x, tynx.tensor(random.integers(8, size=(2, length))))
            assert type(doubled) is int and doubled == 2 * length
            yield loss.item()

    expected = list(losses(trainer()))
    compiled = tynx.compile(trainer(), fullgraph=True)
    np.testing.assert_allclose(list(losses(compiled)), expected, 1e-3)
    assert compiled.compile_count <= 5 and compiled.fallback_count == 0


def test_a_compiled_forward_on_many_lengths_gives_gradients():
    weight = tynx.randn(3, 3, requires_grad=True)

    def function(x):
        return (x @ weight).tanh().mean(0)

    compiled = tynx.compile(function, fullgraph=True)
    for rows in range(2, 12):
        x = tynx.randn(rows, 3, requires_grad=True)
        got, want = (tynx.autograd.grad(f(x).sum(), [x, weight]) for f in (compiled, function))
        close(got[0], want[0])
        close(got[1], want[1])
    assert compiled.compile_count == 4


@pytest.mark.parametrize(
    "use",
    [
        lambda n: len(json.dumps(n)),
        lambda n: n.bit_length(),
        lambda n: int(f"{n}"[-1]),
        lambda n: float(np.sqrt(n)),
        lambda n: sum(range(n)),
        lambda n: 1 if n > 9 else 2,
    ],
)
def test_a_size_may_be_used_as_any_int(use):
    compiled = tynx.compile(lambda x: x * use(x.shape[0]), fullgraph=True)
    for n in range(4, 14):
        close(compiled(tynx.ones(n)), tynx.ones(n) * use(n))


def test_a_size_inside_a_returned_object_is_that_of_the_call():
    compiled = tynx.compile(lambda x: (x + 1, slice(x.shape[0])))
    assert [compiled(tynx.ones(n))[1].stop for n in range(2, 9)] == list(range(2, 9))


def test_dict_keys_that_are_equal_but_not_alike_select_different_graphs():
    compiled = tynx.compile(lambda terms: sum(x * factor for factor, x in terms.items()))
    dtypes = [compiled({factor: tynx.arange(4)}).dtype for factor in (2, 2.0, 2)]
    assert dtypes == [tynx.int64, tynx.float32, tynx.int64]


def test_a_module_that_is_built_in_the_function_replays():
    compiled = tynx.compile(lambda x, y: nn.CrossEntropyLoss().eval()(nn.ReLU()(x), y))
    x, y = tynx.randn(4, 3), tynx.tensor([0, 1, 2, 0])
    for _ in range(5):
        close(compiled(x, y), nn.functional.cross_entropy(x.relu(), y))
    assert (compiled.compile_count, compiled.replay_count) == (1, 4)


def test_a_module_that_the_function_builds_and_keeps_stays_guarded():
    kept = {}

    @tynx.compile
    def function(x):
        if not kept:
            kept["model"] = nn.Sequential(nn.ReLU())
        return kept["model"](x)

    x = tynx.tensor([-1.0, 1.0])
    function(x), function(x)
    kept["model"].append(nn.Tanh())
    close(function(x), x.relu().tanh())


def warning_of(calls):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for index in range(30):
            calls(index)
    (warning,) = seen
    assert warning.category is tynx.CaptureWarning and warning.filename == __file__
    return str(warning.message)


def test_a_function_that_keeps_tracing_says_why_once():
    x, scaled = tynx.ones(2), tynx.compile(lambda x, by: x * by)
    assert "from 15 to 16; pass what varies as a tensor" in warning_of(lambda i: scaled(x, i))

    looped = tynx.compile(lambda x: sum(x[i] for i in range(len(x))))
    assert "shapes change, now to [(17,)]" in warning_of(lambda i: looped(tynx.ones(i + 1)))

    weight, product = x, tynx.compile(lambda x: x * weight)

    def rebinding(index):
        nonlocal weight
        weight = weight + 1
        product(x)

    assert "the variable 'weight' names a new object" in warning_of(rebinding)


def test_calls_that_run_eagerly_are_counted():
    compiled = tynx.compile(lambda x, y: x * y.sum().item())
    with pytest.warns(tynx.CaptureWarning, match=r"tensor argument 2 \(float32\[3\]\)"):
        for _ in range(3):
            compiled(tynx.ones(2), tynx.ones(3))
    assert (compiled.compile_count, compiled.fallback_count) == (0, 3)


def test_an_update_writes_the_last_results_to_the_state():
    step, total = Staged(lambda x, total: [total * 2, total + x]), tynx.zeros(3)
    with tynx.no_grad():
        doubled = [step.update([tynx.arange(3.0)], [total])[0] for _ in range(3)]
        assert [x.tolist() for x in (*doubled, total)] == [[0, n, 2 * n] for n in (0, 2, 4, 3)]
        with pytest.raises(RuntimeError, match="update: expected the last results"):
            step.update([tynx.ones(2, 3)], [total])
    assert total.tolist() == [0, 3, 6]


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_collector_waits_for_a_trace_and_is_left_as_it_was(was_enabled):
    def failing(x):
        raise KeyError(gc.isenabled())

    (gc.enable if was_enabled else gc.disable)()
    try:
        with pytest.raises(KeyError, match="False"):
            Staged(failing)(tynx.ones(2))
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()
