"""ONNX's own node tests, loaded and exported again, and run by ONNX Runtime."""

import io
import re

import numpy as np
import onnx
import onnxruntime
import pytest

import tynx
from support import node_cases

# Operators that an export keeps as nodes, in forms that their opsets differ on.
FAMILIES = (
    "averagepool_[12]d.* maxpool_2d_(ceil|dilations|pads) clip(_inbounds)? gru_.* simple_rnn_.* "
    "lstm_.* mod_mixed_sign_(float32|int64) resize_upsample_.* scatter_elements_.* scatternd.* "
    "split_.*opset1[38] (edge|reflect|wrap)_pad (de)?quantizelinear(_axis|_int16)? gridsample.* "
    "top_k instancenorm_.* group_normalization_(epsilon|example) dynamicquantizelinear"
)


def with_one_input(case):
    model, ((inputs, _),) = onnx.ModelProto(), case.data_sets
    model.CopyFrom(case.model)
    (_, x), *others = node_cases.feed_of(case, inputs).items()
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in others)
    del model.graph.input[1:]
    return model, x


@pytest.mark.parametrize("family", FAMILIES.split())
def test_a_loaded_operator_means_the_same_after_export(family):
    cases = [c for name, c in node_cases.cases().items() if re.fullmatch(f"test_{family}", name)]
    assert cases
    for case in cases:
        model, x = with_one_input(case)
        stream = io.BytesIO()
        tynx.onnx.export(tynx.load(model), x, stream, input_names=["the input"])
        results = onnxruntime.InferenceSession(stream.getvalue()).run(None, {"the input": x})
        for got, expected in zip(results, case.data_sets[0][1], strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-4, err_msg=case.name)


def test_an_operator_that_depends_on_the_data_is_refused_by_name():
    model, x = with_one_input(node_cases.cases()["test_nonzero_example"])
    with pytest.raises(tynx.onnx.ExportError, match=r"\(NonZero\).*own save\(\)"):
        tynx.onnx.export(tynx.load(model), x, io.BytesIO())
