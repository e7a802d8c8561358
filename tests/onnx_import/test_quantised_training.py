"""`quantized="train"`, on the files that ONNX Runtime's quantisers write."""

import copy
import pickle

import numpy as np
import onnx
import pytest
from onnxruntime import quantization as q
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import tynx
from support.small_models import assert_same, model, node, normal, ort_run

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

X = normal(48, 2, 6, 6)
IDS = np.arange(48 * 3).reshape(48, 3) * 7 % 20


def cnn():
    nodes = [
        node("Conv", "x conv.weight conv.bias", "a", pads=[1] * 4, name="conv"),
        node("Relu", "a", "b", name="relu"),
        node("MaxPool", "b", "c", kernel_shape=[2, 2], strides=[2, 2], name="pool"),
        node("Flatten", "c", "d", name="flatten"),
        node("MatMul", "d mid.weight", "e", name="mid"),
        node("Add", "e mid.bias", "f", name="add"),
        node("Gemm", "f fc.weight fc.bias", "y", transB=1, name="fc"),
    ]
    shapes = {"conv.weight": (4, 2, 3, 3), "conv.bias": (4,), "mid.weight": (36, 32)}
    shapes |= {"mid.bias": (32,), "fc.weight": (5, 32), "fc.bias": (5,)}
    weights = {name: 0.25 * normal(*shape) for name, shape in shapes.items()}
    return model(nodes, {"x": ["n", 2, 6, 6]}, {"y": ["n", 5]}, weights, opset=21)


def text():
    nodes = [
        node("Gather", "embed.weight x", "a", name="embed"),
        node("Flatten", "a", "b", name="flatten"),
        node("MatMul", "b fc.weight", "c", name="fc"),
        node("Add", "c fc.bias", "y", name="add"),
    ]
    shapes = {"embed.weight": (20, 32), "fc.weight": (96, 5), "fc.bias": (5,)}
    weights = {name: 0.25 * normal(*shape) for name, shape in shapes.items()}
    return model(nodes, {"x": ("int64", ["n", 3])}, {"y": ["n", 5]}, weights, opset=21)


class Once(q.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([{"x": X}])

    def get_next(self):
        return next(self.feeds, None)


def static(**options):
    return lambda proto, path: q.quantize_static(proto, path, Once(), **options)


def dynamic(**options):
    return lambda proto, path: q.quantize_dynamic(proto, path, **options)


def blocks(**options):
    def write(proto, path):
        quantiser = MatMulNBitsQuantizer(proto, block_size=16, **options)
        quantiser.process()
        onnx.save(quantiser.model.model, path)

    return write


UNSIGNED = {"activation_type": q.QuantType.QUInt8, "weight_type": q.QuantType.QUInt8}
OPERATORS = {"quant_format": q.QuantFormat.QOperator, "activation_type": q.QuantType.QUInt8}
FORMS = {
    "qdq": (cnn, static()),
    "qdq per channel": (cnn, static(per_channel=True)),
    "qdq unsigned": (cnn, static(**UNSIGNED)),
    "qoperator": (cnn, static(**OPERATORS)),
    "qoperator per channel": (cnn, static(per_channel=True, **OPERATORS)),
    "dynamic": (cnn, dynamic(weight_type=q.QuantType.QUInt8)),
    "dynamic text": (text, dynamic(per_channel=True)),
    "4 bits, ragged": (cnn, blocks()),
    "4 bits, 8-bit data": (cnn, blocks(is_symmetric=True, accuracy_level=4)),
    "4 bits, text": (text, blocks(op_types_to_quantize=("MatMul", "Gather"))),
    "4 bits, qdq": (cnn, blocks(quant_format=q.QuantFormat.QDQ)),
}


@pytest.fixture(scope="module", params=FORMS)
def quantised(request, tmp_path_factory):
    """The file, the float model that it came from, and an input."""
    build, quantise = FORMS[request.param]
    path = tmp_path_factory.mktemp("quantised") / "model.onnx"
    quantise(build(), path)
    return path, build(), X if build is cnn else IDS


def assert_within_a_step(actual, expected):
    """A sum that lies on a rounding boundary may fall either way."""
    error = np.abs(actual.detach().numpy() - expected) / np.ptp(expected)
    assert np.median(error) < 1e-4
    assert error.max() < 0.01


def fit(loaded, x, loss_of, steps=30, lr=4e-3):
    optimizer = tynx.optim.Adam(loaded.parameters(), lr=lr)

    @tynx.compile(fullgraph=True)
    def step(x):
        optimizer.zero_grad()
        loss = loss_of(loaded(x))
        loss.backward()
        optimizer.step()
        return loss

    return [step(tynx.from_numpy(x)).item() for _ in range(steps)]


def test_masters_and_their_gradients_are_the_float_models(quantised):
    path, original, x = quantised
    loaded = tynx.load(path, trainable="auto", quantized="train")
    floats = tynx.load(original, trainable="auto")
    assert loaded.require_trainable().blocked == ()
    assert sorted(dict(loaded.named_parameters())) == sorted(dict(floats.named_parameters()))
    assert_within_a_step(loaded(x), ort_run(path, {"x": x})[0])
    for each in (loaded, floats):
        (each(x) * tynx.from_numpy(normal(48, 5))).sum().backward()
    for name, expected in floats.named_parameters():
        master = loaded.get_parameter(name)
        for ours, theirs in ((master, expected), (master.grad, expected.grad)):
            ours = ours if ours.shape == theirs.shape else ours.t()
            assert (ours - theirs).norm() < 0.25 * theirs.norm(), name


def test_the_saved_file_is_no_larger_and_answers_as_training_did(quantised, tmp_path):
    path, _, x = quantised
    loaded = tynx.load(path, trainable="auto", quantized="train")
    loaded.save(tmp_path / "same.onnx")
    assert_same(ort_run(tmp_path / "same.onnx", {"x": x}), ort_run(path, {"x": x}), 0)
    losses = fit(loaded, x, lambda y: (y**2).mean())
    assert losses[-1] < losses[0] / 3
    loaded.save(tmp_path / "tuned.onnx")
    assert (tmp_path / "tuned.onnx").stat().st_size <= path.stat().st_size
    assert onnx.load(tmp_path / "tuned.onnx").graph.node == onnx.load(path).graph.node
    (expected,) = ort_run(tmp_path / "tuned.onnx", {"x": x})
    for each in (loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        with tynx.no_grad():
            error = np.abs(each(x).numpy() - expected) / np.ptp(ort_run(path, {"x": x})[0])
        assert np.median(error) < 1e-4
        assert error.max() < 0.01


def test_a_chosen_layer_trains_alone_and_never_its_scales(quantised, tmp_path):
    path, _, x = quantised
    loaded = tynx.load(path, trainable=["fc"], quantized="train")
    assert sorted(dict(loaded.named_parameters())) == ["fc.bias", "fc.weight"]
    fit(loaded.freeze("fc.bias"), x, lambda y: (y**2).mean(), steps=12, lr=0.01)
    loaded.save(tmp_path / "tuned.onnx")
    before, after = (
        {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(file).graph.initializer}
        for file in (path, tmp_path / "tuned.onnx")
    )
    changed = [name for name in before if not np.array_equal(before[name], after[name])]
    assert changed == [loaded.onnx_names["fc.weight"]]


def test_by_default_quantised_weights_and_their_scales_stay_frozen(quantised):
    with pytest.warns(UserWarning, match='quantized="train" trains them'):
        loaded = tynx.load(quantised[0], trainable="auto")
    assert all(name.endswith(("weight", "bias")) for name, _ in loaded.named_parameters())


def one_layer(codes):
    nodes = [node("DequantizeLinear", "fc.weight_quantized fc.weight_scale", "w", axis=1)]
    weights = {"fc.weight_quantized": np.int8(codes), "fc.weight_scale": np.float32([0.5, 0.25])}
    return model([*nodes, node("MatMul", "x w", "y")], {"x": [2, 2]}, "y", weights)


@pytest.mark.parametrize(("greatest", "limit"), [(127, 127), (64, 64), (5, 127)])
def test_a_weight_saturates_at_the_files_range_and_can_come_back(greatest, limit):
    loaded = tynx.load(one_layer([[greatest, 1], [2, 3]]), trainable="auto", quantized="train")
    loaded.fc.weight.data.copy_(tynx.tensor([[1e4, -1e4], [0.74, 0.4]]))
    y = loaded(tynx.eye(2))
    assert_same(y, np.float32([[limit / 2, -limit / 4], [0.5, 0.5]]))
    y.sum().backward()
    assert_same(loaded.fc.weight.grad, np.ones((2, 2), np.float32))


def test_mistaken_options_are_named():
    proto = one_layer([[1, 2], [3, 4]])
    with pytest.raises(ValueError, match=r'only floats are quantisation scales.*quantized="train"'):
        tynx.load(proto, trainable=["fc"])
    with pytest.raises(ValueError, match="they stay fixed"):
        tynx.load(proto, trainable=["fc.weight_scale"], quantized="train")
    with pytest.raises(ValueError, match='add trainable="auto"'):
        tynx.load(proto, quantized="train")
    with pytest.raises(ValueError, match='"freeze" or "train", got True'):
        tynx.load(proto, trainable="auto", quantized=True)


def test_a_new_head_learns_beyond_the_old_ranges_and_is_saved_in_int8(quantised, tmp_path):
    path, _, x = quantised
    loaded = tynx.load(path, trainable="auto", quantized="train").replace_head(3)
    assert loaded.fc.bias.shape == (3,)
    losses = fit(loaded.freeze().unfreeze("fc"), x, lambda y: ((y - 40) ** 2).mean(), lr=0.5)
    assert losses[-1] < losses[0] / 3
    loaded.save(tmp_path / "tuned.onnx")
    onnx.checker.check_model(tmp_path / "tuned.onnx")
    assert_within_a_step(loaded(x), ort_run(tmp_path / "tuned.onnx", {"x": x})[0])
    stored = {t.name: t.data_type for t in onnx.load(tmp_path / "tuned.onnx").graph.initializer}
    assert stored[loaded.onnx_names["fc.weight"]] == onnx.TensorProto.INT8


def test_the_report_says_which_floats_a_frozen_file_can_train(quantised):
    with pytest.warns(UserWarning, match="are quantised"):
        loaded = tynx.load(quantised[0], trainable="auto")
    if (y := loaded(quantised[2])).requires_grad:
        y.sum().backward()
    reached = {name for name, p in loaded.named_parameters() if p.grad is not None}
    assert set(loaded.trainability_report().outputs["y"]) == reached
