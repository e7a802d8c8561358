"""Every node test with a differentiable float input, against finite differences."""

import re

import pytest
from onnx import defs

from support import node_cases
from support.node_gradients import assert_gradients, is_float
from tynx_onnx import _operators  # noqa: F401
from tynx_onnx._operators._binding import registry

EXCEPTED = {
    "test_acosh_example$": "it starts at 1, where the domain ends",
    "test_attention_(2._.*mode3.*|local_window_gqa_rank4_mask)_expanded": (
        "the graph takes the softmax of a wholly masked row, which is NaN, and also returns it"
    ),
    "test_range_": "a range's length jumps with its limits, and so they are read as numbers",
    "test_dynamicquantizelinear(?!.*expanded)": "a measured quantisation scale is held constant",
}


def differentiable_inputs(name):
    """The float inputs, less those that both the schema and tynx call non-differentiable."""
    cases = node_cases.cases()
    case, whole = cases[name], cases[name.partition("_expanded")[0]].model
    feed = node_cases.feed_of(case, case.data_sets[0][0])
    if not any(map(is_float, node_cases.as_arrays(case.data_sets[0][1]))):
        return []
    opsets = {entry.domain: entry.version for entry in whole.opset_import}
    fixed = set()
    for node in whole.graph.node:
        formal = defs.get_schema(node.op_type, opsets[node.domain], node.domain).inputs
        lowering = registry.find(node.domain, node.op_type, opsets[node.domain])
        for position, (given, parameter) in enumerate(zip(node.input, formal, strict=False)):
            passes = lowering is None or lowering.passes_gradient(position)
            if not passes and parameter.differentiation_category.name == "NonDifferentiable":
                fixed.add(given)
    return [key for key, value in feed.items() if is_float(value) and key not in fixed]


RUNNING = [name for name, status in node_cases.committed().items() if status != "refused"]
CHECKED = [
    name
    for name in RUNNING
    if differentiable_inputs(name) and not any(re.match(pattern, name) for pattern in EXCEPTED)
]


@pytest.mark.parametrize("name", CHECKED)
def test_gradient(name):
    case = node_cases.cases()[name]
    feed = node_cases.feed_of(case, case.data_sets[0][0])
    assert_gradients(case.model, feed, differentiable_inputs(name), name)


@pytest.mark.parametrize("pattern", EXCEPTED)
def test_each_exception_names_a_case(pattern):
    assert any(re.match(pattern, name) and differentiable_inputs(name) for name in RUNNING)
