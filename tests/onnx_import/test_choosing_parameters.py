"""Which tensors train, what they are called, and what the report says."""

import json

import numpy as np
import pytest
from onnx import TensorProto

import tynx
from support.small_models import (
    assert_gradients_match_differences,
    assert_same,
    constant,
    ints,
    mlp,
    model,
    node,
    normal,
    ort_run,
)
from tynx_onnx import NotTrainableError


def names_of(loaded):
    return sorted(name for name, _ in loaded.named_parameters())


def test_weights_wherever_the_exporter_put_them():
    nodes = [
        constant("in_a_node", normal(4, 4)),
        node("MatMul", "x in_a_node", "a"),
        node("Transpose", "transposed", "t"),
        node("MatMul", "a t", "b"),
        node("Reshape", "flat shape", "r"),
        node("Gemm", "b r bias", "c"),
        node("Tanh", "c", "d"),
        node("MatMul", "d transposed", "e"),
        node("Mul", "e half", "f"),
        node("MatMul", "f column", "g"),
        node("Add", "g single_bias", "y"),
    ]
    weights = {
        "transposed": 0.3 * normal(4, 4, seed=1),
        "flat": 0.3 * normal(16),
        "shape": ints(4, 4),
        "bias": normal(4),
        "half": np.float32([0.5]),
        "column": normal(4, 1),
        "single_bias": normal(1),
        "unused": normal(5),
    }
    expected = ["in_a_node", "transposed", "flat", "bias", "column", "single_bias"]
    proto = model(nodes, {"x": [2, 4]}, "y", weights)
    assert_gradients_match_differences(proto, {"x": normal(2, 4)}, expected)


ANGLES = np.arange(4)[:, None] / np.float32([1, 100])
NOT_WEIGHTS = {
    "a mask": ("Add", np.triu(np.full((4, 4), -1e9, np.float32), 1)),
    "a mask ": ("Mul", np.tril(np.ones((4, 4), np.float32))),
    "a scalar": ("Div", np.float32([8])),
    "a table of sines and cosines": ("Add", np.hstack([np.sin(ANGLES), np.cos(ANGLES)])),
    "an exponent": ("Pow", np.float32([1, 2, 3, 2])),
}


@pytest.mark.parametrize("reason", NOT_WEIGHTS)
def test_what_only_looks_like_a_weight(reason):
    op_type, values = NOT_WEIGHTS[reason]
    nodes = [node("MatMul", "x w", "a"), node(op_type, "a k", "y")]
    proto = model(nodes, {"x": [4, 4]}, "y", {"w": normal(4, 4), "k": values.astype(np.float32)})
    loaded = tynx.load(proto, trainable="auto")
    assert names_of(loaded) == ["w"]
    assert [(c.name, c.reason) for c in loaded.trainability_report().constants] == [
        ("k", reason.strip())
    ]


def test_statistics_are_buffers_and_input_normalisation_and_scales_are_constants():
    nodes = [
        node("Sub", "x centre", "centred"),
        node("Conv", "centred w", "a"),
        node("BatchNormalization", "a gamma beta mean variance", "b"),
        node("Resize", ["b", "", "scales"], "c"),
        node("QuantizeLinear", "c steps zeros", "q"),
        node("DequantizeLinear", "q steps zeros", "y"),
    ]
    weights = {name: normal(3, seed=seed) for seed, name in enumerate(["gamma", "beta", "mean"])}
    weights |= {"centre": normal(2, 1, 1), "w": normal(3, 2, 1, 1), "variance": 1 + normal(3) ** 2}
    weights |= {"scales": np.float32([1, 1, 2, 2]), "steps": np.float32([0.1, 0.2, 0.3])}
    proto = model(nodes, {"x": [1, 2, 2, 2]}, "y", weights | {"zeros": np.zeros(3, np.int8)})
    loaded = tynx.load(proto, trainable="auto")
    assert names_of(loaded) == ["beta", "gamma", "w"]
    assert [name for name, _ in loaded.named_buffers()] == ["mean", "variance"]
    loaded.require_trainable()
    loaded(normal(1, 2, 2, 2)).sum().backward()
    assert_same(loaded.beta.grad, np.full(3, 16, np.float32))  # Straight through the rounding.


def test_made_up_names_become_readable():
    nodes = [
        node("MatMul", "x onnx::MatMul_7", "a", name="/blocks/blocks.0/query/MatMul"),
        node("MatMul", "a val_3", "b"),
        node("Add", "b out.bias", "c"),
        node("MatMul", "c 12", "y"),
    ]
    weights = {name: normal(2, 2) for name in ("onnx::MatMul_7", "val_3", "12")}
    loaded = tynx.load(
        model(nodes, {"x": [1, 2]}, "y", weights | {"out.bias": normal(2)}), trainable="auto"
    )
    assert loaded.onnx_names == {
        "blocks.0.query.weight": "onnx::MatMul_7",
        "out.weight": "val_3",
        "out.bias": "out.bias",
        "12": "12",
    }
    assert loaded.blocks[0].query.weight is loaded.get_parameter("onnx::MatMul_7")


def test_weights_that_the_exporter_merged_by_value_train_apart(tmp_path):
    nodes = [
        node("Identity", "bn.weight", "bn.running_var"),
        node(
            "BatchNormalization", "x bn.weight bn.bias bn.bias bn.running_var", "y", name="/bn/BN"
        ),
    ]
    weights = {"bn.weight": np.ones(3, np.float32), "bn.bias": np.zeros(3, np.float32)}
    loaded = tynx.load(model(nodes, {"x": [2, 3]}, "y", weights), trainable="auto")
    assert names_of(loaded) == ["bn.bias", "bn.weight"]
    assert sorted(dict(loaded.named_buffers())) == ["bn.running_mean", "bn.running_var"]
    loaded.bn.weight.data.mul_(2)
    loaded.save(tmp_path / "apart.onnx")
    x = normal(2, 3)
    assert_same(ort_run(tmp_path / "apart.onnx", {"x": x}), [2 * x], 1e-4)


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["fc"], ["fc.bias", "fc.weight"]),
        (["*.bias"], ["body.bias", "fc.bias"]),
        ("fc.bias", ["fc.bias"]),
    ],
)
def test_patterns_override_the_choice(patterns, expected):
    loaded = tynx.load(mlp(), trainable=patterns)
    assert names_of(loaded) == expected
    assert "leaves out" in str(loaded.trainability_report())
    assert_same(loaded(normal(2, 4)), ort_run(mlp(), {"x": normal(2, 4)})[0])


def test_patterns_may_name_a_scalar_but_not_nothing_or_integers():
    nodes = [node("Mul", "x temperature", "a"), node("Reshape", "a shape", "y")]
    proto = model(nodes, {"x": [2]}, "y", {"temperature": np.float32(1), "shape": ints(2, 1)})
    assert_same(tynx.load(proto, trainable=["temperature"]).temperature, np.array(1, np.float32))
    with pytest.raises(ValueError, match="no tensor named 'heat'"):
        tynx.load(proto, trainable=["heat"])
    with pytest.raises(TypeError, match="'shape': expected floats, got int64"):
        tynx.load(proto, trainable=["shape"])
    with pytest.raises(NotTrainableError, match="has no weights"):
        tynx.load(proto, trainable="auto").require_trainable()


def with_a_label(op_type="ArgMax", **attributes):
    nodes = [
        node("MatMul", "x w", "logits"),
        node(op_type, "logits", "hard", name="decide", **attributes),
        node("Cast", "hard", "number", to=TensorProto.FLOAT),
        node("Mul", "number v", "y"),
    ]
    return model(nodes, {"x": [2, 3]}, "logits y", {"w": normal(3, 3), "v": normal(3)})


@pytest.mark.parametrize(
    ("op_type", "attributes"), [("ArgMax", {}), ("Round", {}), ("Cast", {"to": TensorProto.INT32})]
)
def test_the_report_names_the_node_that_blocks_a_gradient(op_type, attributes):
    loaded = tynx.load(with_a_label(op_type, **attributes), trainable="auto")
    report = loaded.require_trainable()
    assert report.outputs == {"logits": ("w",), "y": ("v",)}
    assert [(b.output, b.parameters) for b in report.blocked] == [("y", ("w",))]
    loaded.require_trainable(outputs=["logits"])
    with pytest.raises(NotTrainableError, match=rf"'decide' \({op_type}\) blocks .* 'y' to 'w'"):
        loaded.require_trainable(outputs="y")
    loaded.freeze("w").require_trainable(outputs="y")


def test_nothing_stays_frozen_silently():
    with pytest.warns(UserWarning, match=r"'decide' .* blocks"):
        tynx.load(with_a_label(), trainable="auto", outputs=["y"])
    nodes = [node("DequantizeLinear", "q step", "w"), node("MatMul", "x w", "y")]
    weights = {"q": np.arange(9, dtype=np.int8).reshape(3, 3), "step": np.float32(0.1)}
    with pytest.warns(UserWarning, match="are quantised, like 'q'"):
        loaded = tynx.load(model(nodes, {"x": [2, 3]}, "y", weights), trainable="auto")
    with pytest.raises(NotTrainableError, match=r"'q' is a constant \(quantised weights, in int8"):
        loaded.require_trainable()


def test_the_report_prints_as_a_table_and_converts_to_json():
    report = tynx.load(mlp(), trainable="auto").freeze("body").trainability_report()
    lines = str(report).splitlines()
    assert lines[0].split() == ["tensor", "role", "shape", "dtype", "reaches", "reason"]
    assert " ".join(lines[2].split()) == (
        "body.weight frozen [16, 4] float32 y the weight of node 'first' (Gemm)"
    )
    assert "51 weights train, and 80 are frozen." in lines
    assert json.loads(json.dumps(report.to_dict()))["parameters"][3]["name"] == "fc.bias"


def test_the_user_can_name_the_parameters():
    given = {"fc.weight": "actor.w"}
    loaded = tynx.load(mlp(), trainable=["actor", "body"], initializer_names=given)
    assert names_of(loaded) == ["actor.w", "body.bias", "body.weight"]
    assert loaded.onnx_names["actor.w"] == "fc.weight"
    with pytest.raises(ValueError, match="no tensor named 'fc'"):
        tynx.load(mlp(), trainable="auto", initializer_names={"fc": "actor"})
    with pytest.raises(ValueError, match=r"expected one tensor named 'fc\.bias'"):
        tynx.load(mlp(), trainable="auto", initializer_names={"fc.weight": "fc.bias"})
