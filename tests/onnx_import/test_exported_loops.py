"""Loops as exporters write them: conditions on counters, weights among the states, and bags."""

import numpy as np
import onnxruntime
import pytest
from onnx import parser

import tynx

# Each gives `on`, from the counters `t` and `u` and their next values.
COUNTED = {
    "below a limit": "on = Less(next_t, n)",
    "compared as floats": "a = Cast<to = 1>(next_t) b = Cast<to = 1>(n) on = Less(a, b)",
    "two counters": "a = Less(next_t, n) b = Less(next_u, many) on = And(a, b)",
}
UNCOUNTED = {
    "the counter before its step": "on = Less(t, n)",
    "a limit that moves": "m = Sub(n, u) on = Less(next_t, m)",
    "a condition on data": """a = Less(next_t, n) s = ReduceSum<keepdims = 0>(new)
        c = Constant<value_float = 1.5>() b = Less(s, c) on = And(a, b)""",
}


def model(condition):
    return parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21]>
        loop (float[length, 4] x, float[4, 4] w, int64 most, int32 first, int32 limit)
            => (int32 last, float[4, 4] same, float[4] state, float[steps, 4] all)
        <bool yes = {{1}}, int32 one = {{1}}, int32 three = {{3}}, int32 zero = {{0}},
         int32 many = {{400}}, float[4] start = {{0, 0, 0, 0}}> {{
            last, same, other, kept, state, all = Loop(most, yes, first, w, zero, limit, start) <
                body = body (int64 i, bool go, int32 t, float[4, 4] weight, int32 u, int32 n,
                             float[4] h)
                    => (bool on, int32 next_t, float[4, 4] passed, int32 next_u, int32 n_again,
                        float[4] new, float[4] out) {{
                next_t = Add(t, one)
                next_u = Add(three, u)
                passed = Identity(weight)
                n_again = Identity(n)
                row = Gather(x, t)
                recalled = MatMul(h, weight)
                sum = Add(row, recalled)
                new = Tanh(sum)
                out = Identity(new)
                {condition}
            }}>
        }}""").SerializeToString()


def feed(most, first, limit):
    random = np.random.default_rng(limit)
    x, w = (0.3 * random.standard_normal((n, 4), np.float32) for n in (limit + 9, 4))
    counts = {"first": np.array(first, np.int32), "limit": np.array(limit, np.int32)}
    return {"x": x, "w": w, "most": np.array(most), **counts}


@pytest.mark.parametrize("name", COUNTED | UNCOUNTED)
def test_a_while_loop(name):
    file = model((COUNTED | UNCOUNTED)[name])
    ours, theirs = tynx.Session(file), onnxruntime.InferenceSession(file)
    for counts in (999, 0, 120), (999, 5, 171), (70, 0, 120), (999, 7, 3), (999, 0, 1), (1, 0, 9):
        given = feed(*counts)
        for got, wanted in zip(ours.run(None, given), theirs.run(None, given), strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-5, strict=True)
    loop = ours._whole.runner.stages[0]
    assert bool(loop._runs._segments) == (name in COUNTED)


def test_a_gradient_reaches_a_weight_that_is_passed_as_a_state():
    session, given = tynx.Session(model(COUNTED["below a limit"])), feed(999, 0, 110)
    tensors = {name: tynx.from_numpy(x) for name, x in given.items()}
    w, h = tensors["w"].requires_grad_(), tynx.zeros(4)
    for row in tensors["x"][:110]:
        h = (row + h @ w).tanh()
    got, wanted = (tynx.autograd.grad(y.sum(), w)[0] for y in (session(**tensors)["state"], h))
    np.testing.assert_allclose(got, wanted, atol=1e-5)


def assert_agrees(ours, file, given):
    wanted = onnxruntime.InferenceSession(file).run(None, given)
    np.testing.assert_allclose(ours.run(None, given)[0], wanted[0], atol=1e-5, strict=True)


@pytest.mark.parametrize(("constant", "has_runs"), [(1, True), (0, False)])
def test_a_for_loop_with_a_constant_condition_that_slices_by_its_number(constant, has_runs):
    file = parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21]>
        windows (float[length] x, int64 count) => (float[steps] y)
        <bool yes = {{1}}, bool fixed = {{{constant}}}, int64[1] first = {{0}},
         int64 three = {{3}}> {{
            y = Loop(count, yes) <body = body (int64 i, bool go) => (bool on, float peak) {{
                on = Identity(fixed)
                start = Unsqueeze(i, first)
                end = Add(start, three)
                part = Slice(x, start, end)
                peak = ReduceMax<keepdims = 0>(part)
            }}>
        }}""").SerializeToString()
    ours = tynx.Session(file)
    for length in (150, 171, 9):
        x = np.random.default_rng(length).standard_normal(length, np.float32)
        assert_agrees(ours, file, {"x": x, "count": np.array(length)})
    assert bool(ours._whole.runner.stages[0]._runs._segments) == has_runs


def bags(reduction, axis=0):
    return parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21]>
        bags (float[9, 4] table, int64[n] ids, int64[m] starts, int64[m] ends) => (float[m, k] y)
        <bool yes = {{1}}, int64[1] first = {{0}}, int64[1] reduced = {{{axis}}}> {{
            count = Size(starts)
            y = Loop(count, yes) <body = body (int64 i, bool go) => (bool on, float[k] bag) {{
                on = Cast<to = 9>(yes)
                start = Gather(starts, i)
                end = Gather(ends, i)
                start_list = Unsqueeze(start, first)
                end_list = Unsqueeze(end, first)
                own = Slice(ids, start_list, end_list, first)
                rows = Gather(table, own)
                bag = {reduction}<keepdims = 0>(rows, reduced)
            }}>
        }}""").SerializeToString()


def bag_feed(starts, ends):
    table = np.random.default_rng(0).standard_normal((9, 4), np.float32)
    ids = np.array([3, 1, -1, 4, 1, 5, 8, 2])
    return {"table": table, "ids": ids, "starts": np.array(starts), "ends": np.array(ends)}


@pytest.mark.parametrize(
    ("reduction", "axis", "starts", "ends", "is_at_once"),
    [
        ("ReduceMean", 0, [0, 3, 4], [3, 4, 8], True),
        ("ReduceSum", 0, [5, 2, 2, 0], [99, 2, 7, 1], True),
        ("ReduceSum", 0, [-3, 0], [8, -1], False),
        ("ReduceSum", 0, [4, 0], [2, 3], False),
        ("ReduceSum", 1, [0, 4], [4, 8], False),
        ("ReduceMax", 0, [0, 3], [3, 8], False),
    ],
)
def test_bags_of_embeddings(reduction, axis, starts, ends, is_at_once):
    ours = tynx.Session(file := bags(reduction, axis))
    assert_agrees(ours, file, bag_feed(starts, ends))
    assert (ours._whole.runner.stages[1].body.stages[0].trace_count == 0) == is_at_once


def test_bags_give_their_table_a_gradient_and_refuse_a_row_outside_it():
    session = tynx.Session(bags("ReduceMean"))
    tensors = {name: tynx.from_numpy(x) for name, x in bag_feed([0, 4], [4, 6]).items()}
    table = tensors["table"].requires_grad_()
    session(**tensors).sum().backward()
    np.testing.assert_array_equal(table.grad[:, 0], [0, 0.75, 0, 0.25, 0.25, 0.5, 0, 0, 0.25])
    with pytest.raises(IndexError, match="Loop"):
        session(**tensors | {"ids": tensors["ids"] + 5})
