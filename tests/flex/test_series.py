"""Convolutions over large images that follow one another are one step, and run in bands."""

import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper, parser

import tynx

BLOCKS = """
<ir_version: 10, opset_import: ["" : 21]>
blocks (float[n, 3, h, w] x) => (float[n, 8, a, b] y, float[n, 8, a, b] narrow) {
    stem = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, stem_w, bias)
    active = Relu(stem)
    spread = Conv<pads = [2, 2, 2, 2], dilations = [2, 2], group = 40>(active, depth_w)
    narrow = Conv(spread, narrow_w)
    wide = Conv(narrow, wide_w, bias)
    mixed = Conv<pads = [1, 1, 1, 1], group = 40>(wide, depth_w, bias)
    back = Conv(mixed, narrow_w)
    y = Add(back, narrow)
}
"""
WEIGHTS = {
    "stem_w": (40, 3, 3, 3),
    "depth_w": (40, 1, 3, 3),
    "narrow_w": (8, 40, 1, 1),
    "wide_w": (40, 8, 1, 1),
    "bias": (40,),
}


@pytest.fixture(scope="module")
def model():
    model, random = parser.parse_model(BLOCKS), np.random.default_rng(0)
    for name, shape in WEIGHTS.items():
        weight = 0.2 * random.standard_normal(shape, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    return model.SerializeToString()


def feed(*shape):
    return {"x": np.random.default_rng(1).standard_normal(shape, np.float32)}


def test_a_value_with_another_reader_ends_a_series(model):
    steps = tynx.profiler.profile(tynx.Session(model).run, None, feed(1, 3, 160, 160)).steps
    assert [step.name.count("conv") for step in steps] == [3, 3]


def test_one_session_takes_images_of_any_size(model):
    ours, theirs = tynx.Session(model), onnxruntime.InferenceSession(model)
    for shape in (
        (1, 3, 9, 9),
        (1, 3, 161, 150),
        (5, 3, 130, 128),
        (1, 3, 4, 4000),
    ):
        for got, wanted in zip(
            ours.run(None, feed(*shape)), theirs.run(None, feed(*shape)), strict=True
        ):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, strict=True)
    assert ours.run(None, feed(0, 3, 160, 160))[0].shape == (0, 8, 80, 80)


def test_the_bits_do_not_depend_on_the_threads(model):
    # Two threads would get too few of these rows, so only one runs in bands.
    image, threads, results = feed(1, 3, 32, 700), tynx.get_num_threads(), []
    try:
        for count in (1, 2):
            tynx.set_num_threads(count)
            results.append(tynx.Session(model).run(None, image)[0])
    finally:
        tynx.set_num_threads(threads)
    np.testing.assert_array_equal(*results)
