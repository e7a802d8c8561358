"""Loops that are long enough to be run many iterations at a time, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from onnx import parser

import tynx

HEADER = '<ir_version: 9, opset_import: ["" : 18]>\n'
LOOP = """
g (int64 n, bool go, float[b,3] h, float[3,3] w)
    => (float[b,3] last, float[n,b,3] all, float[m] row) {
  none = SequenceEmpty()
  one = Constant<value = float {7}>()
  start = SequenceInsert(none, one)
  items, last, all = Loop(n, go, start, h) <body = b (int64 i, bool c, seq(float) s, float[b,3] x)
      => (bool on, seq(float) more, float[b,3] next, float[b,3] y) {
    %s
    step = Cast<to = 1>(i)
    wave = Sin(step)
    more = SequenceInsert(s, wave)
    product = MatMul(x, w)
    sum = Add(product, wave)
    next = Tanh(sum)
    y = Neg(next)
  }>
  row = ConcatFromSequence<axis = 0, new_axis = 1>(items)
}"""
KEEPS_GOING = "on = Identity(c)"
STOPS = "most = Constant<value = int64 {90}>() on = Less(i, most)"
SCAN = """
g (float[3] h, float[3,t] x, float[3,3] w) => (float[3] last, float[3,t] all) {
  last, all = Scan(h, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [-1],
      scan_input_directions = [%d], scan_output_directions = [%d],
      body = b (float[3] s, float[3] e) => (float[3] next, float[3] y) {
    product = MatMul(s, w)
    sum = Add(product, e)
    next = Tanh(sum)
    y = Mul(next, e)
  }>
}"""
GROWING = """
g (int64 n, float[k] h) => (float[m] last) {
  go = Constant<value = bool {1}>()
  last = Loop(n, go, h) <body = b (int64 i, bool c, float[k] x) => (bool on, float[j] next) {
    on = Identity(c)
    total = ReduceMean(x)
    wave = Cos(total)
    next = Concat<axis = 0>(x, wave)
  }>
}"""


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / 3


def agree(text, feeds):
    model = parser.parse_model(HEADER + text).SerializeToString()
    ours, theirs = tynx.Session(model), onnxruntime.InferenceSession(model)
    for feed in feeds:
        for got, wanted in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
            assert got.shape == wanted.shape
            np.testing.assert_allclose(got, wanted, atol=1e-4)
    return ours


@pytest.mark.parametrize("condition", [KEEPS_GOING, STOPS])
def test_a_loop_collects_every_iteration_in_order(condition):
    feeds = [
        {"n": np.array(n), "go": np.array(True), "h": normal(rows, 3), "w": normal(3, 3)}
        for n, rows in [(3, 2), (150, 2), (43, 2), (1, 5), (107, 5)]
    ]
    session = agree(LOOP % condition, feeds)
    loop = next(stage for stage in session._whole.runner.stages if hasattr(stage, "_runs"))
    assert bool(loop._runs._segments) == (condition == KEEPS_GOING)
    _, _, row = session.run(None, {**feeds[1], "go": np.array(False)})
    assert row.tolist() == [7]


@pytest.mark.parametrize("directions", [(0, 0), (1, 0), (0, 1)])
def test_a_scan_keeps_its_axes_and_directions(directions):
    lengths = (5, 140, 43)
    agree(
        SCAN % directions, [{"h": normal(3), "x": normal(3, t), "w": normal(3, 3)} for t in lengths]
    )


def test_a_state_may_grow():
    agree(GROWING, [{"n": np.array(n), "h": normal(2)} for n in (150, 40)])


def test_gradients_pass_through_runs_as_through_single_iterations():
    session = tynx.Session(parser.parse_model(HEADER + SCAN % (0, 0)))

    def gradients():
        given = [
            tynx.tensor(x, requires_grad=True) for x in (normal(3), normal(3, 43), normal(3, 3))
        ]
        return tynx.autograd.grad(session(*given)["all"].sum(), given)

    single, _, in_runs = gradients(), gradients(), gradients()
    for got, wanted in zip(in_runs, single, strict=True):
        np.testing.assert_allclose(got.numpy(), wanted.numpy(), atol=1e-5)
