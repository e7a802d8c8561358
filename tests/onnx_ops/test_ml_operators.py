"""The forms of `ai.onnx.ml` that converters seldom write, beside ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import tynx
from support.single_nodes import Node, assert_close, f32, floats, i64, run_in_onnx_runtime

ML = "ai.onnx.ml"
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]
MODES = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
SPLITS = [-np.inf, -1.0, 0.0, 0.5, np.inf]
ROWS = np.random.default_rng(0).choice(f32([*SPLITS, np.nan, 0.25, 2]), (299, 3))
WORDS = np.array(["b", "zz", "a"], object)


def node(op_type, *inputs, opset=3, **attributes):
    return Node(op_type, opset, *inputs, domain=ML, **attributes)


def trees(votes, targets, seed=0, least=-1):
    """Five trees of seven branches, with every kind of test."""
    random, number = np.random.default_rng(seed), np.tile(np.arange(15), 5)
    tree, is_leaf = np.arange(5).repeat(15), number >= 7
    columns = {
        "nodes_treeids": tree,
        "nodes_nodeids": number,
        "nodes_featureids": random.integers(0, 3, 75),
        "nodes_modes": np.where(is_leaf, "LEAF", random.choice(MODES, 75)),
        "nodes_values": random.choice(SPLITS, 75),
        "nodes_truenodeids": ~is_leaf * (2 * number + 1),
        "nodes_falsenodeids": ~is_leaf * (2 * number + 2),
        "nodes_missing_value_tracks_true": random.integers(0, 2, 75),
        f"{votes}_treeids": tree[is_leaf].repeat(len(targets)),
        f"{votes}_nodeids": number[is_leaf].repeat(len(targets)),
        f"{votes}_ids": np.tile(targets, 40),
        f"{votes}_weights": random.uniform(least, 1, 40 * len(targets)) / 5,
    }
    return {name: column.tolist() for name, column in columns.items()}


def regressor(x=ROWS, **attributes):
    return node("TreeEnsembleRegressor", x, **{"n_targets": 1} | trees("target", [0]) | attributes)


CASES = [
    *(
        regressor(
            n_targets=3,
            aggregate_function=how,
            base_values=[1.0, 2.0, 3.0],
            **trees("target", [0, 1, 2], seed),
        )
        for seed, how in enumerate(["SUM", "AVERAGE", "MIN", "MAX"])
    ),
    regressor(ROWS.astype(np.float64)),
    regressor(
        post_transform="PROBIT", aggregate_function="AVERAGE", **trees("target", [0], least=0)
    ),
    *(
        node(
            "TreeEnsembleClassifier",
            ROWS,
            outputs=2,
            post_transform=transform,
            classlabels_int64s=labels,
            **tables,
        )
        for transform in TRANSFORMS
        for labels, tables in [
            ([5, 3, 9], trees("class", [0, 1, 2]) | {"base_values": [0.1, 0.0, -0.1]}),
            ([0, 1], trees("class", [0]) | {"base_values": [0.1]}),
            ([0, 1], trees("class", [0], least=-1 if transform == "LOGISTIC" else 0)),
        ]
    ),
    *(
        node("LinearClassifier", floats(5, 2), outputs=2, post_transform=transform, **settings)
        for transform in TRANSFORMS
        for settings in (
            {"coefficients": [1.0, -2.0], "intercepts": [0.5], "classlabels_strings": ["a", "b"]},
            {
                "coefficients": [1.0, -2.0, 0.0, 0.0],
                "intercepts": [0.5, 0.0],
                "classlabels_ints": [4, 2],
            },
        )
    ),
    node(
        "LinearRegressor",
        floats(2),
        coefficients=[1.0, 2.0, 3.0, 4.0],
        targets=2,
        post_transform="SOFTMAX",
    ),
    node(
        "SVMClassifier",
        floats(4, 2),
        outputs=2,
        coefficients=floats(6).tolist(),
        rho=[0.5],
        classlabels_ints=[1, 2, 3],
        kernel_params=[0.0] * 3,
    ),
    node(
        "SVMRegressor",
        floats(4, 2),
        coefficients=[1.0, 2.0],
        rho=[0.5],
        one_class=1,
        n_supports=0,
        kernel_params=[0.0] * 3,
    ),
    node("ArrayFeatureExtractor", WORDS, i64([[2, 0]])),
    node("CategoryMapper", WORDS, cats_strings=["a", "b"], cats_int64s=[7, 8], default_int64=3),
    node("CategoryMapper", i64([[8, 1]]), cats_strings=["a", "b"], cats_int64s=[7, 8]),
    node("LabelEncoder", WORDS, opset=1, classes_strings=["a", "b"]),
    node("LabelEncoder", ROWS, opset=4, keys_floats=[np.nan, 0.5, 0.5], values_int64s=[1, 2, 3]),
    node("LabelEncoder", i64([1, 5]), opset=2, keys_int64s=[1, 1], values_floats=[0.5, 2.0]),
    node("OneHotEncoder", f32([[1.5, 7]]), cats_int64s=[1, 2]),
    node("FeatureVectorizer", floats(2, 3), floats(2, 1), inputdimensions=[2, 3]),
    node("Imputer", ROWS, imputed_value_floats=[9.0], replaced_value_float=0.5),
    node("Imputer", i64([[1, 0]]), imputed_value_int64s=[8, 9]),
    *(
        node("Normalizer", f32([[0, 0], [-3, 2], [-1, -2]]), norm=norm)
        for norm in ("MAX", "L1", "L2")
    ),
    node("Scaler", i64([[1, 2]]), offset=[0.5], scale=[2.0]),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op_type)
def test_it_gives_what_onnx_runtime_does(case):
    case.assert_gives(case.in_onnx_runtime())


@pytest.mark.parametrize("tables", [trees("class", [0, 1]), trees("class", [0], least=0)])
def test_a_binary_label_is_that_of_the_greater_score(tables):
    """ONNX Runtime gives these scores too, but labels that contradict them."""
    settings = {"outputs": 2, "post_transform": "LOGISTIC", "classlabels_int64s": [0, 1]}
    case = node("TreeEnsembleClassifier", ROWS, **settings, **tables)
    scores = case.in_onnx_runtime()[1]
    case.assert_gives([scores.argmax(1), scores])


@pytest.mark.parametrize(
    "labels", [{"classlabels_int64s": [4, 2, 9]}, {"classlabels_strings": list("cab")}]
)
def test_labels_and_dicts_from_every_kind_of_call(labels):
    model, feed = node(
        "TreeEnsembleClassifier", ROWS, outputs=2, **labels, **trees("class", [0, 1, 2])
    ).model(1)
    model.graph.node.append(helper.make_node("Identity", ["y0"], ["label"]))
    model.graph.node.append(helper.make_node("ZipMap", ["y1"], ["dicts"], domain=ML, **labels))
    model.graph.output[0].name, model.graph.output[1].name = "label", "dicts"
    session, (label, dicts) = tynx.Session(model), run_in_onnx_runtime(model, feed)
    for rows in (slice(None), slice(1), slice(1), slice(0)):
        called = session(tynx.tensor(ROWS[rows]))
        for got in (session.run(None, {"x0": ROWS[rows]}), [called["label"], called["dicts"]]):
            assert got[0].tolist() == label[rows].tolist()
            assert got[1] == [pytest.approx(row, abs=1e-6) for row in dicts[rows]]


def test_trees_run_on_a_backend_without_their_kernel():
    model, feed = CASES[0].model()
    assert_close(tynx.Session(model, backend="numpy").run(None, feed), CASES[0].in_onnx_runtime())


def test_a_float64_split_is_not_rounded():
    splits = numpy_helper.from_array(np.array(trees("target", [0])["nodes_values"]) + 1e-12)
    case = regressor(ROWS.astype(np.float64), nodes_values=None, nodes_values_as_tensor=splits)
    case.assert_gives(case.in_onnx_runtime())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes_truenodeids": [0] * 75}, "cycle"),
        ({"nodes_truenodeids": [99] * 75}, "tree 0 to have a node 99"),
        ({"nodes_featureids": [3] * 75}, "4 features or more, got 3"),
        ({"target_ids": [1] * 40}, "targets from 0 to 0"),
        ({"nodes_values": [1.0]}, "75 values in nodes_values"),
    ],
)
def test_broken_trees_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        regressor(**changes).run()


@pytest.mark.parametrize(
    ("op_type", "values", "given", "attributes", "expected"),
    [
        ("DictVectorizer", TensorProto.DOUBLE, {3: 0.1, 9: 2.0}, {}, np.array([[0, 0.1]])),
        ("DictVectorizer", TensorProto.STRING, {3: "x"}, {}, np.array([["", "x"]], object)),
        ("CastMap", TensorProto.FLOAT, {3: 1.5, 1: 2.0}, {"cast_to": "TO_INT64"}, i64([[2, 1]])),
        (
            "CastMap",
            TensorProto.STRING,
            {1: "2.5"},
            {"map_form": "SPARSE", "max_map": 2},
            f32([[0, 2.5]]),
        ),
    ],
)
def test_dicts_as_inputs(op_type, values, given, attributes, expected):
    model, _ = node(op_type, f32(0), **attributes or {"int64_vocabulary": [1, 3]}).model()
    kind = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(values, []))
    model.graph.input[0].type.CopyFrom(kind)
    assert_close(tynx.Session(model).run(None, {"x0": given}), [expected], 0)
    with pytest.raises(TypeError, match="expected a dict"):
        tynx.Session(model).run(None, {"x0": 3})
