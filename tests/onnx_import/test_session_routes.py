"""A call that replays an earlier one's graph checks, draws and reads as a first call does."""

from types import SimpleNamespace

import numpy as np
import pytest
from onnx import parser

import tynx
from support.small_models import assert_same, ort_run

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def model(text):
    return parser.parse_model('<ir_version: 9, opset_import: ["" : 18, "test.routes" : 1]>' + text)


def test_every_run_draws_new_random_numbers():
    session = tynx.Session(model("g (float[n,3] x) => (float[n,3] y) { y = RandomNormalLike(x) }"))

    def draws():
        tynx.manual_seed(0)
        arrays = [session.run(None, {"x": X})[0] for _ in range(3)]
        return [x.tobytes() for x in arrays + [session(tynx.tensor(X)).numpy() for _ in range(3)]]

    first = draws()
    assert len(set(first)) == 6 and draws() == first


def test_a_users_operator_sees_its_tensors_change():
    offset = tynx.zeros(3)
    tynx.onnx.register_operator("Offset", domain="test.routes")(lambda x: x + offset)
    text = "g (float[n,3] x) => (float[n,3] y) { y = test.routes.Offset(x) }"
    session = tynx.Session(model(text))
    for count in range(4):
        np.testing.assert_array_equal(session.run(None, {"x": X})[0], X + count)
        offset += 1


def test_a_warm_session_refuses_what_a_new_one_does():
    text = "g (float[n,3] x, int64[2] unused) => (float[n,3] y) { y = Neg(x) }"
    session, feed = tynx.Session(model(text)), {"x": X, "unused": np.zeros(2, np.int64)}
    wrong = [{"x": X.T}, {"x": X[0]}, {"x": X.astype("f8")}, {"x": X.view("i4")}, {"x": None}]
    wrong += [{"x": SimpleNamespace(shape=None)}]
    wrong += [{"unused": np.zeros(3, np.int64)}, {"x": np.zeros((2, 3), "M8[s]")}, {"z": X}]
    for change in wrong:
        for x in (X, X[::-1], X.astype(">f4"), np.asfortranarray(X), X.tolist(), X[:1], X):
            np.testing.assert_array_equal(session.run(None, feed | {"x": x})[0], -np.array(x))
        with pytest.raises((TypeError, ValueError), match=r"input|dtype"):
            session.run(None, feed | change)
    with pytest.raises(ValueError, match="no input named 'z'"):
        session.run(None, {"x": X, "z": X})


def test_a_branch_on_an_input_is_taken_anew():
    text = """g (float[n,3] x, int64 rate) => (float[n,3] y) {
      usual = Constant<value = int64 {16}>()
      is_usual = Equal(rate, usual)
      y = If(is_usual) <then_branch = a () => (float[n,3] p) { p = Neg(x) },
                        else_branch = b () => (float[n,3] q) { q = Add(x, x) }>
    }"""
    session = tynx.Session(model(text))
    for rate in (16, 16, 8, 16, 8, 8):
        (y,) = session.run(None, {"x": X, "rate": np.array(rate)})
        np.testing.assert_array_equal(y, -X if rate == 16 else 2 * X)

    step = tynx.compile(lambda x, rate: session(x, rate), fullgraph=True)
    with pytest.raises(tynx.CaptureError, match=rf"{__file__}:\d+: .*argument 2 .*'rate'"):
        step(tynx.tensor(X), tynx.tensor(16))


def test_only_what_the_outputs_need_is_computed_or_demanded():
    text = """g (float[n,3] x, int64[k] places) => (float[n,3] y, float[k,3] rows) {
      y = Neg(x)
      rows = Gather(x, places)
    }"""
    session, outside = tynx.Session(model(text)), np.array([9])
    for _ in range(3):
        for feed in ({"x": X}, {"x": X, "places": outside}):
            np.testing.assert_array_equal(session.run(["y"], feed)[0], -X)
        rows, y, again = session.run(["rows", "y", "y"], {"x": X, "places": np.array([1])})
        y += 1
        assert (rows == X[1]).all() and (again == -X).all()
        with pytest.raises(IndexError):
            session.run(None, {"x": X, "places": outside})
        with pytest.raises(ValueError, match="missing"):
            session.run(["rows"], {"x": X})


def test_a_sessions_thread_count_holds_for_its_calls_alone():
    backend, counts = tynx.get_default_backend()._backend, []

    @tynx.onnx.register_operator("Count", domain="test.routes")
    def count(x):
        counts.append(backend.set_own_threads(0))
        backend.set_own_threads(counts[-1])
        return x + 1

    graph = model("g (float[n,3] x) => (float[n,3] y) { y = test.routes.Count(x) }")
    for threads in (3, 0, 1):
        tynx.Session(graph, SimpleNamespace(intra_op_num_threads=threads)).run(None, {"x": X})
    assert counts == [3, 0, 1] and backend.set_own_threads(0) == 0


def test_codes_halves_and_shapes_come_straight_from_the_graph():
    text = """g (float[n,3] x) => (uint8[n,3] codes, float16[n,3] half, int64[2] shape) {
      scale = Constant<value = float {0.015625}>()
      codes = QuantizeLinear(x, scale)
      narrow = Cast<to = 10>(x)
      half = Sqrt(narrow)
      shape = Shape(x)
    }"""
    session = tynx.Session(model(text))
    for x in (X, X, X[:1]):
        wanted = np.minimum(x * 64, 255).astype("u1"), np.sqrt(x).astype("f2"), np.int64(x.shape)
        for got, want in zip(session.run(None, {"x": x}), wanted, strict=True):
            np.testing.assert_array_equal(got, want, strict=True)
    assert session._whole.on_arrays([X]) is not None


def test_new_sizes_are_checked_against_each_other_and_the_trace():
    graph = model("""g (float[n,3] x, float[n,3] y) => (float[m,3] z) {
      sum = Add(x, y)
      start = Constant<value = int64[1] {-4}>()
      end = Constant<value = int64[1] {99}>()
      z = Slice(sum, start, end)
    }""")
    session, rows = tynx.Session(graph), np.arange(60, dtype=np.float32).reshape(20, 3)
    for first, second in ((6, 6), (7, 7), (9, 9), (2, 2), (8, 1), (0, 0), (11, 11), (3, 3), (1, 5)):
        feed = {"x": rows[:first], "y": -2 * rows[:second]}
        assert_same(session.run(None, feed), [(feed["x"] + feed["y"])[-4:]])
    with pytest.raises(ValueError, match=r"Add.*12.*13"):
        session.run(None, {"x": rows[:12], "y": rows[:13]})


def test_sizes_that_are_fed_as_integers_are_read_anew():
    graph = model("""g (float[n,3] x, int64[2] shape, int64 limit) => (float[a,b] y, int64[c] r) {
      y = Reshape(x, shape)
      one = Constant<value = int64 {1}>()
      r = Range(one, limit, one)
    }""")
    session = tynx.Session(graph)
    shapes = [(2, 3), (2, 3), (3, 2), (6, 1), (1, 6), (-1, 2), (0, 3), (3, 2), (3, 2), (2, -1)]
    for shape, limit in zip(shapes * 2, [5, 6, 7, 8, 0, 9, -3, 4, 1, 70] * 2, strict=True):
        feed = {"x": X, "shape": np.array(shape), "limit": np.array(limit)}
        assert_same(session.run(None, feed), ort_run(graph, feed))
    with pytest.raises(TypeError, match="expected dtype int64, got int32"):
        session.run(None, feed | {"shape": np.int32([3, 2])})


def test_what_follows_a_sequence_input_is_captured():
    graph = model("""g (seq(float[]) items, int64 at) => (float[n,3] y, float[n,3] item) {
      item = SequenceAt(items, at)
      twice = Add(item, item)
      y = Tanh(twice)
    }""")
    session, items = tynx.Session(graph), [X, X[:1] + 1, -X]
    for at in (0, 1, -1, 1):
        feed = {"items": items, "at": np.array(at)}
        results = session.run(None, feed)
        assert_same(results, ort_run(graph, feed))
        assert not np.shares_memory(results[1], items[at])
    assert "add+tanh" in str(tynx.profiler.profile(session.run, None, feed))


def test_sequences_among_the_outputs_keep_their_places_at_any_size():
    proto = model("""g (float[n,3] x) => (seq(float[]) rows, float[n,3] y, seq(float[]) none,
        seq(float[]) twice) { rows = SplitToSequence(x) y = Neg(x) none = SequenceEmpty()
        twice = SequenceConstruct(y, y, x) }""")
    session = tynx.Session(proto)
    for size in (2, 2, 1, 3000, 2, 1):
        feed = {"x": np.random.default_rng(size).random((size, 3), np.float32)}
        rows, y, none, twice = session.run(None, feed)
        assert_same([*rows, y, *twice], [*feed["x"][:, None], *[-feed["x"]] * 3, feed["x"]])
        assert none == [] and len(twice) == 3
        assert not np.shares_memory(twice[0], twice[1]) and not np.shares_memory(
            twice[2], feed["x"]
        )


def test_results_that_are_made_on_the_host_belong_to_the_caller():
    proto = model("""g (seq(float[]) parts, float[n,3] x, bool[m] keep)
        => (float[] joined, float[] again, float[] kept, float[] stored) {
        joined = ConcatFromSequence<axis=0>(parts) again = Identity(joined)
        kept = Compress<axis=0>(x, keep) one = Constant<value=float[2] {1, 2}>()
        both = SequenceConstruct(one, one) stored = ConcatFromSequence<axis=0>(both) }""")
    feed = {"parts": [X.copy()], "x": X.copy(), "keep": np.array([True, True])}
    session, expected = tynx.Session(proto), ort_run(proto, feed)
    for _ in range(3):
        for result, wanted in zip(session.run(None, feed), expected, strict=True):
            np.testing.assert_array_equal(result, wanted)
            result.fill(-1)


def test_a_large_array_of_bools_may_hold_any_byte_for_true():
    session = tynx.Session(model("g (bool[n] x) => (bool[n] y) { y = Not(x) }"))
    for byte in (1, 1, 2):
        x = np.zeros(100_001, np.uint8)
        x[-1] = byte
        assert session.run(None, {"x": x.view(bool)})[0].view(np.uint8).sum() == 100_000
