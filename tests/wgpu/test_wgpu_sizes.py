"""Sizes that change from run to run are bound to plans that were made at others."""

import numpy as np
import pytest

import tynx
from support import random_sizes, small_models
from support.decoders import oracle
from support.tiny_language_models import HEAD, genai_folder
from tynx import _devices
from tynx_backend_wgpu import _resizable
from tynx_backend_wgpu._executable import Executable
from tynx_backend_wgpu._tape import Tape, replayed


@pytest.fixture
def planned(monkeypatch):
    """The primitives of each graph that has been planned."""
    seen, plan = [], Executable.plan

    def noting(executable, *arguments, **options):
        seen.append([node.primitive for node in executable._graph.nodes])
        return plan(executable, *arguments, **options)

    monkeypatch.setattr(Executable, "plan", noting)
    return seen


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: [-(-a // 4) * b, divmod(100, a), a % 3 / 2],
        lambda a, b: [max(a, b) - min(a, 5), abs(a - b)],
        lambda a, b: [sum(range(a)), b << 2],
        lambda a, b: [f"{a}u", b.bit_length()],
        lambda a, b: [a // (b - 3) if b - 3 else 0, float(np.array([a], "float32")[0])],
        lambda a, b: sorted([a, b, 4]),
    ],
)
def test_a_tape_replays_rightly_or_not_at_all(function):
    tape = Tape([6, 2])
    result = function(*tape.inputs)
    assert tape.replay([6, 2])
    for pair in [(a, b) for a in range(1, 9) for b in range(6)]:
        if numbers := tape.replay(pair):
            assert replayed(result, numbers) == function(*pair)


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_at_neighbouring_sizes(seed, monkeypatch):
    monkeypatch.setattr(_resizable, "_MAX_TAPED_NODES", 1000)
    monkeypatch.setattr(random_sizes, "SIZES", (9, 10, 11, 13, 14, 15))
    monkeypatch.setattr(_devices, "_default", tynx.device("wgpu"))
    random_sizes.check(seed)


def test_a_growing_cache_plans_only_the_nodes_that_it_reaches_and_those_once(planned):
    nodes, weights = [], {f"w{i}": small_models.normal(4, 4, seed=i) for i in range(3)}
    for i in range(3):
        nodes += [
            small_models.node("MatMul", f"x{i} w{i}", f"new{i}"),
            small_models.node("Concat", f"past new{i}", f"all{i}", axis=0),
            small_models.node("ReduceMax", f"all{i} axes", f"top{i}"),
            small_models.node("Tanh", f"top{i}", f"x{i + 1}"),
        ]
    weights["axes"] = np.array([0])
    proto = small_models.model(nodes, {"x0": ["m", 4], "past": ["n", 4]}, {"x3": [1, 4]}, weights)
    session = tynx.Session(proto, backend="wgpu")

    def run(*sizes):
        planned.clear()
        for rows, length in sizes:
            feed = {"x0": small_models.normal(rows, 4), "past": small_models.normal(length, 4)}
            small_models.assert_same(session.run(None, feed), small_models.ort_run(proto, feed))
        return planned

    run((3, 2), (2, 5), (1, 6), (1, 7), (1, 8))
    assert run(*((1, length) for length in range(9, 30))) == []
    assert set(map(tuple, run((1, 200)))) == {("concat", "max")}


def test_a_decoder_whose_cache_is_fed_back_stops_planning(tmp_path, planned):
    path = genai_folder(tmp_path, packed=True) / "model.onnx"
    session, expected = tynx.Session(path, backend="wgpu"), oracle(path)
    pasts = [x for x in expected.get_inputs() if x.name.startswith("past")]
    wanted = ["logits", *(x.name.replace("past_key_values", "present") for x in pasts)]
    ids = np.arange(40)[None]
    cache = [np.zeros((1, x.shape[1], 0, HEAD), np.float32) for x in pasts]
    for length in range(40, 60):
        if length == 50:
            planned.clear()
        feed = {"input_ids": ids, "attention_mask": np.ones((1, length), np.int64)}
        feed |= {x.name: array for x, array in zip(pasts, cache, strict=True)}
        logits, *cache = results = session.run(wanted, feed)
        small_models.assert_same(results, expected.run(wanted, feed), 1e-4)
        ids = logits[:, -1:].argmax(-1)
    assert planned == []


def test_a_bad_index_is_reported_with_the_size_that_was_bound():
    function = tynx.compile(lambda x, ids: x.cos().gather(0, ids), fullgraph=True)
    for size in range(10, 16):
        x, ids = tynx.ones(size, device="wgpu"), tynx.arange(size, device="wgpu")
        function(x, ids)
        with pytest.raises(IndexError, match=f"index {size} is .* of size {size}"):
            function(x, ids + 1)
