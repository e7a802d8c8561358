"""What no comparison of one result shows: distributions, dynamic sizes, and bad inputs."""

import numpy as np
import pytest

import tynx
from support.single_nodes import (
    Node,
    assert_close,
    f32,
    floats,
    i32,
    i64,
    run_in_onnx_runtime,
)
from tynx._capture.staged import Staged

X, IMAGE = floats(2, 3, 4), floats(1, 2, 8, 8)


@pytest.mark.parametrize("length", [1, 400, 1024, 1009, 2 * 521, 4800])
def test_transforms_of_any_length(length):
    x = floats(2, length, 2)
    signal, pair = x[..., 0] + 1j * x[..., 1], lambda z: f32(np.stack([z.real, z.imag], -1))
    Node("DFT", 20, x).assert_gives([pair(np.fft.fft(signal))], 3e-4)
    Node("DFT", 20, x, inverse=1).assert_gives([pair(np.fft.ifft(signal))])
    half = pair(np.fft.rfft(x[..., 0]))
    Node("DFT", 20, x[..., :1], onesided=1).assert_gives([half], 3e-4)
    Node("DFT", 20, half, i64(length), onesided=1, inverse=1).assert_gives([x[..., :1]])


@pytest.mark.parametrize("fed", [None, 1])
def test_a_zero_remainder_has_the_sign_of_the_divisor(fed):
    (rest,) = Node("Mod", 28, f32([0, -0.0, 4, -4] * 2), f32([2] * 4 + [-2] * 4)).run(fed)
    assert np.signbit(rest).tolist() == [False] * 4 + [True] * 4


MANY = np.zeros(20_000, np.float32)


@pytest.mark.parametrize(
    ("node", "mean", "deviation"),
    [
        (Node("RandomUniform", 22, shape=[20_000], low=1.0, high=3.0), 2, 3**-0.5),
        (Node("RandomUniformLike", 22, MANY), 0.5, 12**-0.5),
        (Node("RandomNormal", 22, shape=[20_000], mean=-1.0, scale=0.5), -1, 0.5),
        (Node("RandomNormalLike", 22, MANY, dtype=11), 0, 1),
        (Node("Bernoulli", 22, MANY + 0.2), 0.2, 0.4),
        (Node("Multinomial", 22, np.log(f32([[1, 1e-30, 4]])), sample_size=20_000), 1.6, 0.8),
        (Node("Dropout", 22, MANY + 1, f32(0.2), np.array(True)), 1, 0.5),
    ],
    ids=str,
)
def test_random_draws_have_their_distribution_and_differ_each_time(node, mean, deviation):
    tynx.manual_seed(0)
    model, feed = node.model(1)
    session = tynx.Session(model)
    draws = [session.run(None, feed)[0] for _ in range(4)]
    assert len({draw.tobytes() for draw in draws}) == 4
    for draw in draws:
        assert (draw.mean(), draw.std()) == pytest.approx((mean, deviation), abs=0.03)


def test_a_seeded_stream_starts_again_with_each_session():
    def draws(seed):
        session = tynx.Session(Node("RandomNormal", 22, shape=[3], seed=seed).model()[0])
        return [session.run(None, {})[0].tobytes() for _ in range(3)]

    assert draws(1.0) == draws(1.0)
    assert len({*draws(1.0), *draws(2.0)}) == 6


KERNEL = floats(2, 2, 3, 3)
OF_ANY_HEIGHT_AND_WIDTH = [
    Node("Conv", 21, IMAGE, KERNEL, auto_pad="SAME_UPPER", strides=[2, 2]),
    Node("ConvTranspose", 21, IMAGE, KERNEL, strides=[2, 2], pads=[1] * 4, output_padding=[1, 1]),
    Node("MaxPool", 21, IMAGE, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
    Node("AveragePool", 21, IMAGE, kernel_shape=[3, 3], pads=[1] * 4),
    Node("Resize", 21, IMAGE, None, f32([1, 1, 2, 2])),
    Node("Resize", 21, IMAGE, None, f32([1, 1, 2, 0.5]), mode="linear"),
    Node("Resize", 21, IMAGE, None, None, i64([1, 2, 5, 4])),
    Node("Resize", 21, IMAGE, None, None, i64([1, 2, 5, 4]), nearest_mode="round_prefer_ceil"),
    Node("Pad", 21, IMAGE, i64([0, 0, 2, 1, 0, 0, -1, 3]), mode="reflect"),
    Node("Slice", 21, IMAGE, i64([1, -1]), i64([2**63 - 1, -(2**63)]), i64([2, 3]), i64([2, -1])),
    Node("Reshape", 21, IMAGE, i64([0, 0, -1])),
    Node("Tile", 21, IMAGE, i64([1, 1, 2, 3])),
    Node("Trilu", 21, IMAGE),
    Node("CumSum", 21, IMAGE, i64(3), exclusive=1),
    Node("TopK", 21, IMAGE, i64([2]), outputs=2),
    Node("ReduceLogSumExp", 21, IMAGE, i64([2, 3])),
    Node("InstanceNormalization", 21, IMAGE, floats(2), floats(2)),
    Node("GridSample", 21, IMAGE, floats(1, 3, 3, 2), padding_mode="border"),
]


def traces_over(node, shapes, monkeypatch):
    """How often the node is traced while it gives ONNX Runtime's results for these inputs."""
    traces, trace = [], Staged._trace
    monkeypatch.setattr(Staged, "_trace", lambda *given: traces.append(1) or trace(*given))
    model, _ = node.model(1)
    session = tynx.Session(model)
    for shape in shapes:
        feed = {"x0": floats(*shape)}
        assert_close(session.run(None, feed), run_in_onnx_runtime(model, feed))
    return len(traces)


@pytest.mark.parametrize("node", OF_ANY_HEIGHT_AND_WIDTH, ids=str)
def test_one_trace_serves_every_size(node, monkeypatch):
    sizes = [(8, 10), (9, 13), (12, 11), (15, 7)] * 3
    assert traces_over(node, [(1, 2, *size) for size in sizes], monkeypatch) == 1


def resize(scales=None, sizes=None, **attributes):
    return Node("Resize", 21, IMAGE, None, scales, sizes, **attributes)


def keeping_aspect(policy):
    return resize(None, i64([9, 9]), axes=[2, 3], mode="linear", keep_aspect_ratio_policy=policy)


@pytest.mark.parametrize(
    "node",
    [
        *(resize(f32([1, 1, scale, 1])) for scale in (0.3, 0.7, 0.9, 1.1)),
        resize(None, i64([1, 2, 20, 9]), mode="linear", antialias=1),
        keeping_aspect("not_larger"),
        keeping_aspect("not_smaller"),
    ],
)
def test_a_few_traces_serve_every_size_of_a_resize(node, monkeypatch):
    assert traces_over(node, [(1, 2, n, 37) for n in range(21, 101)], monkeypatch) <= 5


@pytest.mark.parametrize(
    ("kind", "gates", "more", "attributes"),
    [
        ("LSTM", 4, [], {"clip": 0.7}),
        ("LSTM", 4, [None, None, None, None, floats(2, 6)], {}),
        ("GRU", 3, [None, i32([5, 0, 3])], {"activations": ["Sigmoid", "Softsign"] * 2}),
        ("RNN", 1, [], {"activations": ["Sigmoid"] * 2}),
    ],
)
def test_unusual_cells_are_not_traced_for_each_length(kind, gates, more, attributes, monkeypatch):
    operands = X, floats(2, 2 * gates, 4), floats(2, 2 * gates, 2), *more
    node = Node(kind, 21, *operands, hidden_size=2, direction="bidirectional", **attributes)
    assert traces_over(node, [(n, 3, 4) for n in range(5, 40)], monkeypatch) <= 4


LSTM_WEIGHTS = floats(1, 8, 4), floats(1, 8, 2)
BAD = [
    (Node("Gather", 21, X, i64([0, 2])), IndexError),
    (Node("Gather", 21, X, i64(-3)), IndexError),
    (Node("Gather", 21, X, f32([1])), TypeError),
    (Node("GatherND", 21, X, i64([[0, 3]])), IndexError),
    (Node("ScatterND", 21, X, i64([[0, -4]]), floats(1, 4)), IndexError),
    (Node("ScatterND", 21, X, i64([[0, 0]]), floats(4, 1)), ValueError),
    (Node("ReverseSequence", 21, X, i64([1, 3, 1])), IndexError),
    (Node("LSTM", 21, X, *LSTM_WEIGHTS, None, i32([3, 1, 1]), hidden_size=2), IndexError),
    (Node("LSTM", 21, X, *LSTM_WEIGHTS, hidden_size=3), ValueError),
    (Node("Reshape", 21, X, i64([5, -1])), ValueError),
    (Node("Reshape", 21, X, i64([-1, -1])), ValueError),
    (Node("Squeeze", 21, X, i64([0])), ValueError),
    (Node("Transpose", 21, X, perm=[0, 0, 1]), ValueError),
    (Node("Softmax", 21, X, axis=3), ValueError),
    (Node("Split", 21, X, i64([1, 2]), outputs=2), ValueError),
    (Node("Slice", 21, X, i64([0]), i64([1]), i64([0]), i64([0])), ValueError),
    (Node("TopK", 21, X, i64([5]), outputs=2), ValueError),
    (Node("Add", 21, X, i64(1)), TypeError),
    (Node("Div", 21, i32([1]), i32([0])), ZeroDivisionError),
    (Node("Conv", 21, IMAGE, KERNEL, kernel_shape=[2, 2]), ValueError),
    (Node("Conv", 21, IMAGE, KERNEL, strides=[0, 1]), ValueError),
    (Node("Resize", 21, IMAGE, None, f32([1, 1, 2])), ValueError),
    (Node("Resize", 21, IMAGE, None, f32([1, 1, 2, 0])), ValueError),
    (Node("QuantizeLinear", 21, X, floats(4)), ValueError),
    (Node("Range", 21, i64(0), i64(3), i64(0)), ValueError),
    (
        Node("RegexFullMatch", 21, np.array(["a"], object), pattern="[[:alpha:]]"),
        NotImplementedError,
    ),
    (Node("Pad", 21, X, i64([0] * 6), mode="mirror"), tynx.onnx.UnsupportedOperatorError),
]


@pytest.mark.parametrize(("node", "error"), BAD, ids=lambda each: getattr(each, "op_type", ""))
@pytest.mark.parametrize("fed", [None, 1])
def test_bad_input_is_an_error_that_names_the_operator(node, error, fed):
    with pytest.raises(error, match=node.op_type):
        node.run(fed)


def test_a_phase_can_be_taken_of_any_frame_but_silence():
    signal = np.repeat(np.float32([-0.103, 0]), 20).reshape(1, 40, 1)
    (y,) = Node("STFT", 17, signal, np.array(20), None, np.array(20)).run()
    exact = np.fft.rfft(signal.reshape(1, 2, 20).astype(float))
    np.testing.assert_allclose(y[..., 0] + 1j * y[..., 1], exact, atol=1e-6)
    assert np.isfinite(y[0, 0, :, 1] / y[0, 0, :, 0]).all() and y[0, 0, 0, 1] > 0
    assert not y[0, 1].any()


@pytest.mark.parametrize("seed", range(20))
def test_ngrams_of_any_length_and_spacing(seed):
    random = np.random.default_rng(seed)
    sections = [np.unique(random.integers(4, size=(3 * n, n)), axis=0).ravel() for n in (1, 2, 3)]
    count = sum(len(section) // n for n, section in enumerate(sections, 1))
    shortest, longest = sorted(random.integers(1, 4, 2).tolist())
    node = Node(
        "TfIdfVectorizer",
        9,
        random.integers(5, size=(3, random.integers(1, 12))),
        mode="TF",
        min_gram_length=shortest,
        max_gram_length=longest,
        max_skip_count=int(random.integers(4)),
        ngram_counts=[0, len(sections[0]), len(sections[0]) + len(sections[1])],
        ngram_indexes=random.permutation(count).tolist(),
        pool_int64s=np.concatenate(sections).tolist(),
    )
    node.assert_gives(run_in_onnx_runtime(*node.model()))
