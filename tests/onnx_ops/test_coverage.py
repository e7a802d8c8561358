"""Every operator, in every version and with every element type that its schema allows."""

import keyword
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx import TensorProto, defs, helper

import tynx
from support import node_cases, operator_table
from tynx_onnx import _operators  # noqa: F401
from tynx_onnx._ir.dtypes import FLOATS, TENSOR_DTYPES, dtype_code, numpy_dtype, onnx_spelling
from tynx_onnx._operators._binding import registry
from tynx_onnx._runtime import control_flow

SCHEMAS = [schema for schema in defs.get_all_schemas_with_history() if not schema.domain]
NOT_LOWERED = {"Constant", *control_flow.OPERATORS}


@pytest.mark.parametrize(
    "schema",
    [schema for schema in SCHEMAS if schema.name not in NOT_LOWERED],
    ids=lambda schema: f"{schema.name}-{schema.since_version}",
)
def test_every_version_takes_all_of_its_inputs_and_attributes(schema):
    lowering = registry.find("", schema.name, schema.since_version)
    if lowering is None:
        assert schema.has_function or schema.has_context_dependent_function
        return
    signature = lowering.signature
    assert all(signature.input(position) for position in range(len(schema.inputs)))
    defaults = {each.name: each.default for each in signature.inputs} | signature.attributes
    for name, attribute in schema.attributes.items():
        if name in lowering.ignores or name == "consumed_inputs":
            continue
        ours = defaults[f"{name}_" if keyword.iskeyword(name) else name]
        if attribute.default_value.type and ours is not None:
            default = helper.get_attribute_value(attribute.default_value)
            if isinstance(default, bytes):
                aliases = {"bilinear": "linear", "foward": "forward"}
                assert ours == aliases.get(default.decode(), default.decode())
            else:
                assert ours == pytest.approx(default, rel=1e-6)


def test_the_operator_table_is_current():
    assert operator_table.PAGE.read_text() == operator_table.page(), (
        "run `PYTHONPATH=tests python -m support.operator_table`"
    )


def retypable_cases():
    """For each operator, its smallest node test whose first input is float32."""
    found = defaultdict(list)
    for name, status in node_cases.committed().items():
        case = node_cases.cases()[name]
        graph = case.model.graph
        if status != "pass" or "expanded" in name or len(graph.node) != 1 or not graph.input:
            continue
        node, inputs = graph.node[0], node_cases.as_arrays(case.data_sets[0][0])
        plain = all(isinstance(x, np.ndarray) and x.size for x in inputs)
        plain &= "_to_" not in name or name.endswith("DOUBLE")  # Not a cast to a narrow type.
        plain &= not node.domain and node.op_type not in {*NOT_LOWERED, "BitCast", "Range"}
        if plain and inputs[0].dtype == np.float32:
            found[node.op_type].append((inputs[0].size < 4, sum(x.size for x in inputs), name))
    return [min(names)[2] for names in found.values()]


def retyped(case, dtype, values):
    """The case with `dtype` in each float32 input that may have it, and what it gives then."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    node = model.graph.node[0]
    schema = defs.get_schema(node.op_type, model.opset_import[0].version)
    feed = node_cases.feed_of(case, case.data_sets[0][0])
    kinds = [parameter.type_str for parameter in schema.inputs]
    kinds += kinds[-1:] * len(node.input)
    changed = {name for name, kind in zip(node.input, kinds, strict=False) if kind == kinds[0]}
    for value in model.graph.input:
        if value.name in changed:
            value.type.tensor_type.elem_type = dtype_code(dtype)
            feed[value.name] = values(feed[value.name]).astype(numpy_dtype(dtype))
    for value in model.graph.output:
        value.type.tensor_type.elem_type = TensorProto.UNDEFINED
    outputs = [parameter.type_str for parameter in schema.outputs]
    outputs += outputs[-1:] * len(node.output)
    follows = [kind == kinds[0] for name, kind in zip(node.output, outputs, strict=False) if name]
    return tynx.Session(model).run(None, feed), follows


@pytest.mark.parametrize("name", retypable_cases())
def test_every_allowed_dtype_gives_what_float32_does(name):
    case = node_cases.cases()[name]
    schema = defs.get_schema(case.model.graph.node[0].op_type, case.model.opset_import[0].version)
    for dtype in sorted(TENSOR_DTYPES):
        if f"tensor({onnx_spelling(dtype)})" not in schema.inputs[0].types:
            continue

        def values(x, dtype=dtype):
            if dtype in FLOATS:
                return x.astype(numpy_dtype(dtype))
            return (
                x > x.mean()
                if dtype == "bool"
                else np.nan_to_num(np.abs(x)).clip(0, 99) % 3 // 1 + 1
            )

        (actual, follows), (expected, _) = (retyped(case, d, values) for d in (dtype, "float32"))
        for got, wanted, same_type in zip(actual, expected, follows, strict=True):
            for a, e in zip(got, wanted, strict=True) if isinstance(got, list) else [(got, wanted)]:
                assert a.shape == e.shape
                assert not same_type or a.dtype == numpy_dtype(dtype), dtype
                with np.errstate(over="ignore"):
                    e = e.astype(a.dtype) if dtype in FLOATS else e
                a, e = a.astype(np.float64), e.astype(np.float64)
                if dtype in FLOATS:
                    eps = {"float16": 2e-3, "bfloat16": 2e-2}.get(dtype, 1e-5)
                    scale = np.abs(e[np.isfinite(e)]).max(initial=0)
                    np.testing.assert_allclose(a, e, rtol=eps, atol=eps * scale, err_msg=dtype)
                else:
                    # Integers round a fraction, and wrap what is out of their range.
                    fits = (e >= 0) & (e <= (1 if dtype == "bool" else 127))
                    assert (np.abs(a - e)[fits] < 1).all(), dtype
