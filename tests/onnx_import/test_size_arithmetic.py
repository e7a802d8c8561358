"""The ways in which exporters compute sizes. One trace must serve every input size."""

import random

import numpy as np
import onnxruntime
import pytest
from onnx import parser

import tynx

# Each computes `n` from the length, as an integer `i` or as a float `f`.
SIZES = {
    "a remainder": "r = Mod<fmod = 0>(i, seven) n = Sub(seven, r)",
    "a remainder toward zero": "m = Neg(i) r = Mod<fmod = 1>(m, seven) n = Add(seven, r)",
    "counted in floats": "c = Constant<value_float = 3.0>() g = Add(f, c) n = Cast<to = 7>(g)",
    "a ceiling": "c = Cast<to = 1>(seven) q = Div(f, c) g = Ceil(q) n = Cast<to = 7>(g)",
    "a truncated half": "c = Constant<value_float = 2.0>() q = Div(f, c) n = Cast<to = 7>(q)",
    "a scale": """c = Constant<value_float = 1.5>() p = Mul(f, c) q = Cast<to = 1>(p) g = Floor(q)
        n = Cast<to = 7>(g)""",
    "padding to strides": """c = Constant<value_float = 4.0>() z = Constant<value_float = 0.0>()
        q = Div(f, c) g = Ceil(q) p = Mul(g, c) d = Sub(p, f) e = Clip(d, z) n = Cast<to = 7>(e)""",
    "an upper bound alone": "n = Clip(i, , seven)",
    "signs compared": """a = Less(i, zero) b = Less(seven, zero) differ = Xor(a, b)
        n = Where(differ, zero, i)""",
    "the least of a list": """a = Reshape(i, flat) b = Reshape(seven, flat)
        both = Concat<axis = 0>(a, b) n = ReduceMin(both)""",
    "the greatest, as floats": """a = Reshape(f, flat) m = ReduceMax(a) c = Cast<to = 1>(flat)
        k = ReduceMax(c) one = Cast<to = 7>(k) whole = Cast<to = 7>(m) n = Sub(whole, one)""",
    "pixel centres": """a = Constant<value_float = 0.5>() b = Constant<value_float = 2.0>()
        r = Range(a, f, b) n = Size(r)""",
}
# These depend on how floats round, or have no expression in whole numbers.
INEXACT = {
    "a scale that rounds": "c = Constant<value_float = 0.7>() p = Mul(f, c) n = Cast<to = 7>(p)",
    "a root": "r = Sqrt(f) n = Cast<to = 7>(r)",
    "a narrower float": """c = Constant<value_float = 1.00390625>() p = Mul(f, c)
        q = Cast<to = 16>(p) n = Cast<to = 7>(q)""",
}


def traces_of(size):
    """How often each stretch of a model is traced, if it pads by this size."""
    model = parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21]>
        sizes (float[1, length] x) => (float[1, longer] y)
        <int64 zero = {{0}}, int64 seven = {{7}}, int64[1] flat = {{1}}> {{
            i = Size(x)
            f = Cast<to = 1>(i)
            {size}
            after = Reshape(n, flat)
            pads = Concat<axis = 0>(flat, after)
            y = Pad(x, pads, , flat)
        }}""").SerializeToString()
    ours, theirs = tynx.Session(model), onnxruntime.InferenceSession(model)
    for length in (9, 10, 11, 14, 20, 30, 90, 301, 303):
        feed = {"x": np.arange(length, dtype=np.float32)[None]}
        np.testing.assert_array_equal(ours.run(None, feed)[0], theirs.run(None, feed)[0])
    return [stage.trace_count for stage in ours._whole.runner.stages]


@pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)
def test_a_computed_size_stays_an_expression(size):
    assert traces_of(size) == [1]


@pytest.mark.parametrize("size", INEXACT.values(), ids=INEXACT)
def test_a_size_without_an_expression_is_read_between_two_stretches(size):
    assert traces_of(size) == [1, 1]


def test_a_size_that_floats_cannot_hold_is_rounded_as_they_round_it():
    size = (
        "c = Constant<value_float = 16777216.0>() g = Add(f, c) h = Sub(g, c) n = Cast<to = 7>(h)"
    )
    assert traces_of(size) == [9]


def test_a_loop_that_counts_in_floats_is_not_traced_for_each_iteration():
    model = parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        prefixes (float[40] x) => (float[40] y) <int64 count = {40}, bool yes = {1}> {
            y = Loop(count, yes) <body = body (int64 i, bool go) => (bool on, float sum) {
                on = Identity(go)
                one = Constant<value_float = 1.0>()
                first = Constant<value_ints = [0]>()
                f = Cast<to = 1>(i)
                next = Add(f, one)
                whole = Cast<to = 7>(next)
                end = Unsqueeze(whole, first)
                part = Slice(x, first, end)
                sum = ReduceSum<keepdims = 0>(part)
            }>
        }""").SerializeToString()
    session, x = tynx.Session(model), np.arange(40, dtype=np.float32)
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], x.cumsum())
    body = session._whole.runner.stages[0].body.only_segment
    assert body.trace_count <= 2 and not body.has_run_eagerly


def test_a_size_as_a_float_stays_free_past_a_shape_that_depends_on_data():
    model = parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        places (float[length] x) => (float[1, found] y, float[length] ramp) <float one = {1}> {
            i = Size(x)
            f = Cast<to = 1>(i)
            where = NonZero(x)
            places = Cast<to = 1>(where)
            y = Div(places, f)
            end = Add(f, one)
            ramp = Range(one, end, one)
        }""").SerializeToString()
    ours, theirs = tynx.Session(model), onnxruntime.InferenceSession(model)
    for length in range(5, 12):
        feed = {"x": np.arange(length, dtype=np.float32) % 3}
        for got, wanted in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-6, strict=True)
    assert ours._whole.runner.stages[-1].trace_count == 1


@pytest.mark.parametrize("seed", range(60))
def test_random_arithmetic_on_sizes_gives_onnx_runtimes_numbers(seed):
    rng, lines = random.Random(seed), ["f0 = Cast<to = 1>(i)", "f1 = Cast<to = 1>(three)"]
    for k in range(2, 9):
        a, b = (f"f{rng.randrange(k)}" for _ in range(2))
        constant = rng.choice([1.0, 2.0, 7.0, -3.0, 0.5, 1.5, 0.7, 4097.0])
        lines.append(f"c{k} = Constant<value_float = {constant}>()")
        scaled = f"q{k} = {rng.choice(['Mul', 'Div'])}({a}, c{k})"
        steps = [
            f"f{k} = {rng.choice(['Add', 'Sub', 'Min', 'Max'])}({a}, {rng.choice([b, f'c{k}'])})",
            f"{scaled} f{k} = {rng.choice(['Floor', 'Ceil', 'Abs'])}(q{k})",
            f"{scaled} n{k} = Cast<to = 7>(q{k}) f{k} = Cast<to = 1>(n{k})",
        ]
        lines.append(rng.choice(steps))
    model = parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21]>
        sizes (float[1, length] x) => ({", ".join(f"float f{k}" for k in range(2, 9))})
        <int64 three = {{3}}> {{ i = Size(x) {" ".join(lines)} }}""").SerializeToString()
    ours, theirs = tynx.Session(model), onnxruntime.InferenceSession(model)
    for length in (20, 21, 0, 1, 30, 4099, 70_001):
        feed = {"x": np.zeros((1, length), np.float32)}
        np.testing.assert_array_equal(ours.run(None, feed), theirs.run(None, feed))
