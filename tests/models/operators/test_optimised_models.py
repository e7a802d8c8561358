"""MiniLM as ONNX Runtime's own tools rewrite it."""

import numpy as np
import onnx
import pytest
from onnxruntime.transformers import optimizer

import tynx
from benchmarks import models
from support.single_nodes import run_in_onnx_runtime

IDS = np.random.default_rng(0).integers(1000, 9000, (2, 12))
MASK = (np.arange(12) < np.array([[12], [7]])).astype(np.int64)
FEED = {"input_ids": IDS, "attention_mask": MASK, "token_type_ids": 0 * IDS}


@pytest.fixture(scope="module")
def fused():
    path = str(models.path("minilm"))
    model = optimizer.optimize_model(path, "bert", 12, 384, opt_level=0).model
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    wanted = {"Attention", "BiasGelu", "EmbedLayerNormalization", "SkipLayerNormalization"}
    assert wanted <= {node.op_type for node in model.graph.node}
    return model


def test_fused_layers_match(fused):
    (actual,) = tynx.Session(fused).run(None, FEED)
    np.testing.assert_allclose(actual, run_in_onnx_runtime(fused, FEED)[0], atol=1e-4)


def test_fused_layers_have_the_gradients_of_the_plain_ones(fused):
    def squared_gradient(source):
        model = tynx.load(source, trainable="auto")
        model.require_trainable()
        model(FEED).sin().sum().backward()
        sizes = [(p.numel(), float(p.grad.square().sum())) for p in model.parameters()]
        return np.sum(sizes, 0)

    np.testing.assert_allclose(
        squared_gradient(fused), squared_gradient(models.path("minilm")), rtol=1e-4
    )


def test_half_precision_matches(fused):
    copy = onnx.ModelProto()
    copy.CopyFrom(fused)
    half = optimizer.BertOnnxModel(copy, 12, 384)
    half.convert_float_to_float16(use_symbolic_shape_infer=False)
    (actual,) = tynx.Session(half.model).run(None, FEED)
    np.testing.assert_allclose(actual, run_in_onnx_runtime(fused, FEED)[0], atol=0.03)


def test_four_bit_weights_match():
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(onnx.load(models.path("minilm")), block_size=32)
    quantiser.process()
    model = quantiser.model.model
    assert "MatMulNBits" in {node.op_type for node in model.graph.node}
    (actual,) = tynx.Session(model).run(None, FEED)
    np.testing.assert_allclose(actual, run_in_onnx_runtime(model, FEED)[0], atol=1e-4)
