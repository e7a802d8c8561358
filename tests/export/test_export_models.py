import io
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tynx
from support.exporting import assert_reproduced, exported, floats, integers, operators
from tynx import nn
from tynx.onnx import ExportError, export
from tynx_onnx._export import exporting
from tynx_onnx._export.writer import PRINTERS


def cnn():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 8, 3, stride=2, groups=4, bias=False),
        nn.GELU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(),
        nn.LayerNorm(8),
        nn.Linear(8, 5),
        nn.Softmax(1),
    )
    model(floats(4, 3, 8, 8))  # Moves the batch norm's statistics.
    return model


def shapes(values):
    return {
        value.name: [size.dim_param or size.dim_value for size in value.type.tensor_type.shape.dim]
        for value in values
    }


def test_a_cnn_is_one_operator_a_layer_with_its_own_names():
    module = cnn()
    model = exported(module, [floats(1, 3, 8, 8)], [floats(5, 3, 11, 14)])
    expected = "Conv BatchNormalization Relu MaxPool Conv Gelu GlobalAveragePool Flatten"
    assert operators(model) == [*expected.split(), "LayerNormalization", "Gemm", "Softmax"]
    state = {k: x for k, x in module.state_dict().items() if "num_batches" not in k}
    assert {tensor.name for tensor in model.graph.initializer} == state.keys()
    for tensor in model.graph.initializer:
        np.testing.assert_array_equal(numpy_helper.to_array(tensor), state[tensor.name].numpy())
    again = tynx.load(model, trainable="auto")
    assert dict(again.named_parameters()).keys() == dict(module.named_parameters()).keys()


def test_a_compiled_module_is_exported_as_the_module():
    stream = io.BytesIO()
    export(tynx.compile(cnn()), floats(2, 3, 8, 8), stream, do_constant_folding=True)
    assert onnx.load_from_string(stream.getvalue()).graph.initializer[0].name == "0.weight"


def test_the_module_keeps_its_modes():
    module = cnn()
    module[1].eval()
    export(module, floats(2, 3, 8, 8), io.BytesIO())
    assert module.training and module[8].training and not module[1].training


@pytest.mark.parametrize("opset", [13, 17, 20, 21, 23])
def test_a_transformer_at_each_opset(opset):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(20, 8)
            self.layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
            self.norms = nn.Sequential(nn.RMSNorm(8), nn.Flatten(0, 1), nn.GroupNorm(2, 8))

        def forward(self, ids):
            padding = (ids == 0) & (tynx.arange(ids.shape[1]) > 0)
            return self.norms(self.layer(self.embed(ids), src_key_padding_mask=padding))

    inputs = [[integers(0, 20, *size)] for size in ((2, 5), (3, 9), (1, 1))]
    model = exported(Model(), *inputs, opset_version=opset)
    assert model.opset_import[0].version == opset
    since = {"LayerNormalization": 17, "Gelu": 20, "GroupNormalization": 21, "RMSNormalization": 23}
    assert {op for op in since if op in operators(model)} == {
        op for op in since if since[op] <= opset
    }


@pytest.mark.parametrize("opset", [20, 23])
def test_causal_attention(opset):
    def attend(x):
        return nn.functional.scaled_dot_product_attention(x, x.cos(), -x, is_causal=True)

    model = exported(attend, [floats(2, 2, 5, 4)], [floats(3, 2, 7, 4)], opset_version=opset)
    assert ("Attention" if opset == 23 else "Softmax") in operators(model)


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_recurrent_layers_take_any_length(kind):
    layer = getattr(nn, kind)(3, 4, num_layers=2, batch_first=True, bidirectional=True)
    assert kind in operators(exported(layer, [floats(2, 5, 3)], [floats(3, 9, 3)]))


@pytest.mark.parametrize(
    ("make", "op_type"),
    [
        (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2), "ConvTranspose"),
        (lambda: nn.Conv2d(4, 2, (2, 3), padding="same", dilation=(1, 2)), "Conv"),
        (lambda: nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"), "Conv"),
        (lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 2, 5, stride=3)), "Conv"),
    ],
)
def test_convolutions(make, op_type):
    assert op_type in operators(exported(make(), [floats(2, 4, 6, 7)], [floats(3, 4, 9, 5)]))


def imported_model():
    node = helper.make_node
    nodes = [
        node("Conv", ["x", "conv.weight"], ["a"]),
        node("BatchNormalization", ["a", "bn.weight", "bn.bias", "bn.mean", "bn.var"], ["b"]),
        node("Clip", ["b", "low", "high"], ["c"]),
        node("Resize", ["c", "", "scales"], ["d"], mode="linear"),
        node("QuantizeLinear", ["d", "step", "zero"], ["e"]),
        node("DequantizeLinear", ["e", "step", "zero"], ["y"]),
    ]
    stored = {f"bn.{name}": floats(4).abs().numpy() for name in ("weight", "bias", "mean", "var")}
    stored |= {"conv.weight": floats(4, 3, 1, 1).numpy(), "scales": np.float32([1, 1, 2, 2])}
    stored |= {"low": np.float32(0), "high": np.float32(6), "step": np.float32(0.5)}
    graph = helper.make_graph(
        nodes,
        "backbone",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 3, 4, 4])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", 4, 8, 8])],
        [numpy_helper.from_array(v, k) for k, v in (stored | {"zero": np.uint8(3)}).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)


def test_a_composed_model_keeps_the_operators_of_its_imported_part():
    source = imported_model()
    module = nn.Sequential(tynx.load(source, trainable="auto"), nn.Flatten(), nn.Linear(256, 2))
    model = exported(module, [floats(2, 3, 4, 4)], [floats(5, 3, 4, 4)])
    assert operators(model) == [*operators(source), "Flatten", "Gemm"]
    assert {"0.conv.weight", "0.bn.bias", "2.weight"} < {t.name for t in model.graph.initializer}


def test_a_session_inside_a_function():
    session = tynx.load(imported_model())
    exported(lambda x: session(x * 2).mean(1), [floats(2, 3, 4, 4)], [floats(1, 3, 4, 4)])


def test_names_come_from_the_signature_and_the_result(tmp_path):
    class Result(NamedTuple):
        total: tynx.Tensor
        doubled: tynx.Tensor

    def function(image, scale, extras, *, mask):
        return Result((image * scale + extras["shift"]).sum(1) * mask, tynx.cat([image, image]))

    args = floats(2, 3).numpy(), 2.0, {"shift": floats(3)}
    axes = {"image": {0: "batch"}, "mask": {-1: "batch"}}
    export(function, args, tmp_path / "m.onnx", kwargs={"mask": floats(2)}, dynamic_axes=axes)
    graph = onnx.load(tmp_path / "m.onnx").graph
    assert shapes(graph.input) == {"image": ["batch", 3], "shift": [3], "mask": ["batch"]}
    assert shapes(graph.output) == {"total": ["batch"], "doubled": ["2 * batch", 3]}


def test_axes_may_be_listed_without_names(tmp_path):
    names = {"input_names": ["a", "b"], "output_names": ["c"]}
    axes = {"a": [0], "b": [0], "c": [0]}
    export(tynx.mul, (floats(2, 3), floats(2, 3)), tmp_path / "m.onnx", dynamic_axes=axes, **names)
    assert_reproduced(onnx.load(tmp_path / "m.onnx"), tynx.mul, [floats(7, 3), floats(7, 3)])


@pytest.mark.parametrize("automatic", [False, True])
def test_weights_can_go_to_a_file_of_their_own(automatic, tmp_path, monkeypatch):
    if automatic:
        monkeypatch.setattr(exporting, "MAX_EMBEDDED_BYTES", 100)
        monkeypatch.setattr("tynx_onnx._reading.write.MAX_EMBEDDED_BYTES", 100)
    layer = nn.Linear(64, 64)
    export(layer, floats(2, 64), tmp_path / "m.onnx", external_data=None if automatic else True)
    assert (tmp_path / "m.onnx").stat().st_size < 2000
    assert_reproduced(onnx.load(tmp_path / "m.onnx"), layer, [floats(2, 64)])


def test_float16(tmp_path):
    module, x = cnn().half().eval(), floats(2, 3, 8, 8).half()
    export(module, x, tmp_path / "m.onnx")
    assert_reproduced(onnx.load(tmp_path / "m.onnx"), module, [x], tolerance=2e-2)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", tynx.zeros(1))

    def forward(self, x):
        return x + self.seen.add_(1)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda x: sum(x[i] for i in range(len(x))),
            r"'batch' is not dynamic: .*test_export_models",
        ),
        (lambda x: x.view(3, 4), "'batch' is not dynamic"),
        (lambda x: x * 2 if x.shape[0] > 100 else x, "at batch=101 output 0 has a relative error"),
        (lambda x: x.squeeze(), "at batch=1 expected output 0 to be"),
        (lambda x: x if x.sum() > 0 else -x, r"cannot capture .*test_export_models.py:\d+"),
        (lambda x: x[x > 0], "indexing by a mask"),
        (Counter(), "writes to 'seen'"),
        (lambda x: None, "returns no tensor"),
        (lambda x: x.to("int8") @ x.to("int8").T, "ONNX cannot express.*MatMul"),
    ],
)
def test_what_cannot_be_exported_is_named_and_nothing_is_written(function, message, tmp_path):
    path = tmp_path / "m.onnx"
    path.write_bytes(b"before")
    with pytest.raises(ExportError, match=message):
        export(function, floats(3, 4), path, input_names=["x"], dynamic_axes={"x": {0: "batch"}})
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"before"


def test_a_limit_that_the_module_has_itself_is_no_obstacle():
    def function(x):
        assert x.shape[0] <= 4
        return x * 2

    exported(function, [floats(4, 2)], [floats(2, 2)])


def test_an_old_opset_is_refused_by_name():
    with pytest.raises(ExportError, match=r"bitwise_and.*opset_version 18 or later, got 13"):
        export(lambda x: x & 3, integers(0, 9, 4), io.BytesIO(), opset_version=13)


def test_the_check_catches_a_graph_that_is_wrong_only_at_other_sizes(monkeypatch):
    def fixed_count(write, y, x, axes, keepdims):
        return write("Div", PRINTERS["sum"](write, y, x, axes, keepdims), write.number(3, y.dtype))

    monkeypatch.setitem(PRINTERS, "mean", fixed_count)
    with pytest.raises(ExportError, match="differs from the module at n=4"):
        export(lambda x: x.mean(0), floats(3, 4), io.BytesIO(), dynamic_axes={"x": {0: "n"}})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamic_axes": {"nope": [0]}}, "expected one of .* got 'nope'"),
        ({"dynamic_axes": {"x": [2]}}, "an axis of 'x', of rank 2"),
        ({"input_names": ["a", "b"]}, "at most 1 input_names"),
        ({"input_names": ["a"], "output_names": ["a"]}, "distinct names"),
        ({"opset_version": 9}, "opset_version of 13 to 23"),
    ],
)
def test_mistaken_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        export(lambda x: x + 1, floats(3, 4), io.BytesIO(), **options)
