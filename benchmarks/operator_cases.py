"""A node for each operator of ONNX Runtime's CPU provider, at a size that real models give it.

Each case is a function of `n`, the size that varies: tokens, rows of an image, boxes or steps.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, numpy_helper, parser

Array = NDArray[Any]


@dataclass(frozen=True)
class Case:
    """`inputs(n)` gives them in order. An array is fed; a `Stored` one is in the file."""

    op_type: str
    n: int
    inputs: Callable[[int], list[Any]]
    attributes: dict[str, Any] = field(default_factory=dict)
    outputs: int = 1
    opset: int = 22
    domain: str = ""
    variant: str = ""
    is_random: bool = False

    @property
    def name(self) -> str:
        return f"{self.op_type} ({self.variant})" if self.variant else self.op_type


@dataclass(frozen=True)
class Stored:
    array: Array


@functools.cache
def _pool() -> Array:
    return np.random.default_rng(0).random(1 << 24, np.float32) * 2 - 1


def floats(*shape: int, start: int = 0) -> Array:
    """Uniform from -1 to 1."""
    return _pool()[start : start + int(np.prod(shape))].reshape(shape)


def integers(limit: int, *shape: int, dtype: Any = np.int64) -> Array:
    return (np.abs(floats(*shape, start=7)) * (limit - 0.01)).astype(dtype)


def weight(*shape: int) -> Stored:
    return Stored(floats(*shape, start=1 << 23) / np.float32(np.prod(shape[1:]) ** 0.5))


def ints(*values: int) -> Stored:
    return Stored(np.array(values, np.int64))


def scalar(value: float, dtype: Any = np.float32) -> Stored:
    return Stored(np.array(value, dtype))


def rows(n: int, start: int = 0) -> Array:
    return floats(1, n, 768, start=start)


def image(n: int, channels: int = 32) -> Array:
    return floats(1, channels, n, 56)


def other(n: int) -> Array:
    return rows(n, 1 << 22)


def codes(*shape: int) -> Array:
    return integers(128, *shape, dtype=np.uint8)


def words(*shape: int) -> Array:
    return np.array([f"Word {i}" for i in range(500)], object)[integers(500, *shape)]


def boxes(n: int, size: float) -> Array:
    corner = np.abs(floats(n, 2)) * size
    return np.hstack([corner, corner + (0.1 + np.abs(floats(n, 2, start=99))) * size / 7])


def parts(n: int) -> list[Array]:
    return list(floats(8, n, 96))


def graph(text: str) -> GraphProto:
    return parser.parse_graph(text)


CASES: list[Case] = []


def add(names: str, n: int, inputs: Callable[[int], list[Any]], **attributes: Any) -> None:
    keys = {"outputs", "opset", "domain", "variant", "is_random"} & attributes.keys()
    options = {key: attributes.pop(key) for key in keys}
    CASES.extend(Case(name, n, inputs, attributes, **options) for name in names.split())


def _elementwise() -> None:
    add(
        "Abs Acos Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid "
        "Identity IsInf IsNaN LeakyRelu Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin "
        "Sinh Softplus Softsign Tan Tanh ThresholdedRelu Dropout",
        128,
        lambda n: [rows(n) * 0.99],
    )
    add("Acosh Log Sqrt", 128, lambda n: [rows(n) + 2])
    add(
        "Affine ParametricSoftplus ScaledTanh",
        128,
        lambda n: [rows(n)],
        alpha=2.0,
        beta=0.5,
        opset=9,
    )
    add("Scale", 128, lambda n: [rows(n)], scale=2.0, opset=9)
    add(
        "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul Sub Sum",
        128,
        lambda n: [rows(n), other(n)],
    )
    add("Pow", 128, lambda n: [rows(n) + 2, scalar(1.5)])
    add("Mod", 128, lambda n: [integers(9999, n, 768), scalar(7, np.int64)])
    add("PRelu", 56, lambda n: [image(n), weight(32, 1, 1)])
    add("Clip", 128, lambda n: [rows(n), scalar(0), scalar(0.5)])
    add("And Or Xor", 128, lambda n: [rows(n) > 0, other(n) > 0])
    add("Not", 128, lambda n: [rows(n) > 0])
    add("Where", 128, lambda n: [rows(n, 5) > 0, rows(n), other(n)])
    add(
        "BitwiseAnd BitwiseOr BitwiseXor",
        128,
        lambda n: [integers(k, n, 768, dtype="i4") for k in (99, 999)],
    )
    add("BitwiseNot", 128, lambda n: [integers(99, n, 768, dtype="i4")])
    add("BitShift", 128, lambda n: [codes(n, 768), scalar(4, np.uint8)], direction="RIGHT")
    add("Cast", 128, lambda n: [integers(2, n, 768)], to=1)
    add("Cast", 128, lambda n: [rows(n)], to=10, variant="to float16")
    add("Max Mul", 128, lambda n: [rows(n).astype("f8"), other(n).astype("f8")], variant="float64")
    add("BitCast", 128, lambda n: [rows(n)], to=6, opset=26)


def _reductions() -> None:
    add(
        "ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceSum "
        "ReduceSumSquare",
        128,
        lambda n: [rows(n), ints(2)],
    )
    add("ReduceSum", 128, lambda n: [rows(n).astype("f8"), ints(2)], variant="float64")
    add("ReduceLogSum ReduceProd", 128, lambda n: [1 + rows(n) / 99, ints(2)])
    add(
        "ArgMax ArgMin Hardmax LogSoftmax LpNormalization Softmax", 128, lambda n: [rows(n)], axis=2
    )
    add("CumSum", 128, lambda n: [rows(n), scalar(2, np.int64)])
    add("CumProd", 128, lambda n: [1 + rows(n) / 99, scalar(2, np.int64)], opset=26)
    add("TopK", 8400, lambda n: [floats(1, n * 8), ints(300)], outputs=2)
    add("TopK", 128, lambda n: [floats(n, 1000), ints(5)], outputs=2, variant="rows")
    add("LayerNormalization", 128, lambda n: [rows(n), weight(768), weight(768)])
    add("RMSNormalization", 128, lambda n: [rows(n), weight(768)], opset=23)
    add("SimplifiedLayerNormalization", 128, lambda n: [rows(n), weight(768)])
    add("BatchNormalization", 56, lambda n: [image(n), *[Stored(floats(32) + 2)] * 4])
    add("InstanceNormalization", 56, lambda n: [image(n), weight(32), weight(32)])
    add("MeanVarianceNormalization GlobalAveragePool GlobalMaxPool", 56, lambda n: [image(n)])
    add("GlobalLpPool", 56, lambda n: [image(n)], opset=21)
    add("LRN", 56, lambda n: [image(n)], size=5)


def _movement() -> None:
    add("Concat", 128, lambda n: [rows(n), other(n)], axis=2)
    add("Split", 128, lambda n: [rows(n)], axis=2, num_outputs=3, outputs=3)
    add("Slice", 128, lambda n: [rows(n), ints(0), ints(384), ints(2)])
    add("DynamicSlice", 128, lambda n: [rows(n), ints(0), ints(384), ints(2)], opset=9)
    add("Reshape", 128, lambda n: [rows(n), ints(1, -1, 12, 64)])
    add("Flatten Shape Size", 128, lambda n: [rows(n)])
    add("Squeeze Unsqueeze", 128, lambda n: [rows(n), ints(0)])
    add("Transpose", 128, lambda n: [floats(1, n, 12, 64)], perm=[0, 2, 1, 3])
    add("Transpose", 56, lambda n: [image(n)], perm=[0, 2, 3, 1], variant="to channels last")
    add("Expand", 128, lambda n: [floats(1, n, 64), ints(12, 1, 1)])
    add("Tile", 128, lambda n: [floats(1, n, 64), ints(1, 1, 12)])
    add("Trilu", 128, lambda n: [rows(n)])
    add("EyeLike", 128, lambda n: [floats(n, 768)])
    add("Pad", 56, lambda n: [image(n), ints(0, 0, 1, 1, 0, 0, 1, 1)])
    add(
        "Pad",
        56,
        lambda n: [image(n), ints(0, 0, 1, 1, 0, 0, 1, 1)],
        mode="reflect",
        variant="reflect",
    )
    add("Crop", 56, lambda n: [image(n)], border=[2] * 4, opset=9)
    add("ImageScaler", 224, lambda n: [image(n, 3)], bias=[1.0] * 3, scale=2.0, opset=9)
    add("DepthToSpace", 56, lambda n: [image(n)], blocksize=2)
    add("SpaceToDepth", 28, lambda n: [image(2 * n)], blocksize=2)
    add("Gather", 128, lambda n: [weight(8000, 768), integers(8000, 1, n)])
    add("GatherElements", 128, lambda n: [rows(n), integers(768, 1, n, 768)], axis=2)
    add("GatherND", 128, lambda n: [rows(n), integers(n, n, 2) * [0, 1]])

    def scattered(n: int) -> list[Array]:
        return [rows(n), np.tile(np.arange(0, 768, 4), (1, n, 1)), floats(1, n, 192)]

    add("ScatterElements", 128, scattered, axis=2)
    add("Scatter", 128, scattered, axis=2, opset=10)
    add("ScatterND", 128, lambda n: [rows(n)[0], np.arange(0, 128, 2)[:, None], floats(64, 768)])
    add(
        "TensorScatter",
        128,
        lambda n: [floats(1, 12, n, 64), floats(1, 12, 1, 64), np.array([99])],
        opset=24,
    )
    add("ReverseSequence", 128, lambda n: [floats(n, 4, 192), np.array([n, 9, 99, 50])])
    add(
        "OneHot",
        128,
        lambda n: [integers(768, n), scalar(768, np.int64), Stored(np.float32([0, 1]))],
    )
    add("ConstantOfShape", 128, lambda n: [np.array([1, n, 768])])
    add("Range", 512, lambda n: [scalar(0, np.int64), np.array(n), scalar(1, np.int64)])
    add("NonZero", 128, lambda n: [rows(n) > 0.9])
    add("Compress", 128, lambda n: [rows(n), floats(n) > 0], axis=1)
    add("Unique", 2048, lambda n: [integers(999, n)], outputs=4)
    add("RandomNormalLike RandomUniformLike", 128, lambda n: [rows(n)], is_random=True, opset=21)
    add("RandomNormal RandomUniform", 0, lambda n: [], shape=[128, 768], is_random=True, opset=21)
    add("Multinomial", 3200, lambda n: [floats(1, 10 * n)], is_random=True, opset=21)


def _layers() -> None:
    window = {"kernel_shape": [3, 3], "pads": [1] * 4}
    add("MatMul", 128, lambda n: [rows(n), weight(768, 768)])
    add("MatMul", 128, lambda n: [floats(12, 128, 64), floats(12, 64, n)], variant="batched")
    add("Gemm", 128, lambda n: [rows(n)[0], weight(768, 768), weight(768)], transB=1)
    add("Einsum", 128, lambda n: [floats(12, n, 64), floats(12, 128, 64)], equation="hid,hjd->hij")
    add("Det", 256, lambda n: [floats(n, 3, 3)])
    add("Conv", 56, lambda n: [image(n, 64), weight(64, 64, 3, 3), weight(64)], **window)
    add(
        "Conv",
        56,
        lambda n: [image(n), weight(32, 1, 3, 3)],
        group=32,
        variant="depthwise",
        **window,
    )
    add(
        "Conv",
        500,
        lambda n: [floats(1, 128, n), weight(128, 128, 7)],
        dilations=[3],
        variant="1-d",
    )
    add(
        "ConvTranspose",
        56,
        lambda n: [image(n), weight(32, 16, 4, 4)],
        strides=[2, 2],
        pads=[1] * 4,
    )
    spectrum = weight(514, 1, 512)
    add(
        "ConvTranspose",
        128,
        lambda n: [floats(1, 514, n), spectrum],
        strides=[128],
        variant="iSTFT",
    )
    add("DeformConv", 28, lambda n: [image(n), weight(32, 32, 3, 3), image(n, 18)], **window)
    add("AveragePool LpPool MaxPool", 56, lambda n: [image(n)], strides=[2, 2], **window)
    add(
        "MaxUnpool",
        28,
        lambda n: [image(n), 4 * np.arange(32 * n * 56).reshape(1, 32, n, 56)],
        kernel_shape=[2, 2],
        strides=[2, 2],
    )
    doubled = Stored(np.float32([1, 1, 2, 2]))
    add("Resize", 56, lambda n: [image(n), None, doubled])
    add("Resize", 56, lambda n: [image(n), None, doubled], mode="linear", variant="linear")
    add("Resize", 56, lambda n: [image(n, 8), None, doubled], mode="cubic", variant="cubic")
    fixed = None, None, ints(1, 3, 224, 224)
    add("Resize", 480, lambda n: [floats(1, 3, n, 640), *fixed], variant="to a fixed size")
    add("Upsample", 56, lambda n: [image(n), doubled], opset=9)
    add("GridSample", 56, lambda n: [image(n), floats(1, n, 56, 2)])
    add("AffineGrid", 4, lambda n: [floats(n, 2, 3), np.array([n, 3, 56, 56])])
    add("Col2Im", 28, lambda n: [floats(1, 144, 28 * n), np.array([n + 2, 30]), ints(3, 3)])
    for samples, variant in ((2, ""), (0, "adaptive")):
        add(
            "RoiAlign",
            30,
            lambda n: [image(56), boxes(n, 48), np.zeros(n, int)],
            output_height=7,
            output_width=7,
            sampling_ratio=samples,
            opset=21,
            variant=variant,
        )
    add(
        "MaxRoiPool",
        30,
        lambda n: [image(56), np.pad(boxes(n, 48), ((0, 0), (1, 0)))],
        pooled_shape=[7, 7],
        opset=21,
    )
    limits = ints(100), scalar(0.5), scalar(0.05)
    add(
        "NonMaxSuppression",
        840,
        lambda n: [boxes(n, 600)[None], (floats(1, 80, n) - 0.94), *limits],
    )
    for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        weights = weight(1, gates * 128, 64), weight(1, gates * 128, 128)
        add(name, 100, lambda n, w=weights: [floats(n, 1, 64), *w], hidden_size=128)  # type: ignore[misc]
    add(
        "LSTM",
        100,
        lambda n: [floats(n, 1, 64), *weights],
        hidden_size=128,
        clip=3.0,
        variant="clip",
    )
    relu = {"activations": ["Sigmoid", "Relu", "Relu"], "variant": "relu"}
    add("LSTM", 100, lambda n: [floats(n, 1, 64), *weights], hidden_size=128, **relu)
    add("Attention", 128, lambda n: [floats(1, 12, 128, 64), *floats(2, 1, 12, n, 64)], opset=23)
    add(
        "RotaryEmbedding",
        128,
        lambda n: [floats(1, 12, n, 64), *[weight(2048, 32)] * 2, np.arange(n)[None]],
        opset=23,
    )
    add("DFT", 100, lambda n: [floats(n, 512, 1)], onesided=1)
    add("STFT", 100, lambda n: [floats(1, 160 * n, 1), scalar(160, np.int64), weight(400)])
    add("BlackmanWindow HammingWindow HannWindow", 400, lambda n: [np.array(n)])
    add(
        "MelWeightMatrix",
        0,
        lambda n: [*(scalar(v, np.int64) for v in (80, 400, 16000)), scalar(0), scalar(7000)],
    )


def _quantised() -> None:
    unsigned, signed = (scalar(0.02), scalar(64, np.uint8)), (scalar(0.002), scalar(0, np.int8))
    matrix, filters = (Stored(codes(*s).view(np.int8) - 64) for s in ((768, 768), (64, 64, 3, 3)))
    add("QuantizeLinear", 128, lambda n: [rows(n), *unsigned])
    add("DequantizeLinear", 128, lambda n: [codes(n, 768), *unsigned])
    add("DynamicQuantizeLinear", 128, lambda n: [rows(n)], outputs=3)
    add("MatMulInteger", 128, lambda n: [codes(n, 768), matrix, unsigned[1]])
    add("QLinearMatMul", 128, lambda n: [codes(n, 768), *unsigned, matrix, *signed, *unsigned])
    add(
        "ConvInteger", 28, lambda n: [codes(1, 64, n, 28), Stored(codes(64, 64, 3, 3)), unsigned[1]]
    )
    add("QLinearConv", 28, lambda n: [codes(1, 64, n, 28), *unsigned, filters, *signed, *unsigned])


def _control_and_strings() -> None:
    then, otherwise = (graph(f"g () => (float[] y) {{ y = {op}(x1) }}") for op in ("Relu", "Neg"))
    add("If", 128, lambda n: [np.array(True), rows(n)], then_branch=then, else_branch=otherwise)
    cell = graph("""g (int64 i, bool go, float[1,256] h)
        => (bool on, float[1,256] next, float[1,256] y)
        { on = Identity(go) sum = MatMul(h, w) next = Tanh(sum) y = Identity(next) }""")
    scanning = graph("""g (float[1,256] h, float[1,256] x) => (float[1,256] next, float[1,256] y)
        { fed = MatMul(h, w) sum = Add(fed, x) next = Tanh(sum) y = Identity(next) }""")
    for body in (cell, scanning):
        body.initializer.append(numpy_helper.from_array(weight(256, 256).array, "w"))
    add("Loop", 50, lambda n: [np.array(n), np.array(True), floats(1, 256)], body=cell, outputs=2)
    add(
        "Scan",
        50,
        lambda n: [floats(1, 256), floats(n, 1, 256)],
        body=scanning,
        num_scan_inputs=1,
        outputs=2,
    )
    growing = graph("""g (int64 i, bool go, seq(float[]) items) => (bool on, seq(float[]) more)
        { on = Identity(go) item = Cast<to=1>(i) more = SequenceInsert(items, item) }""")
    add(
        "Loop",
        50,
        lambda n: [np.array(n), np.array(True), parts(1)],
        body=growing,
        variant="SequenceInsert",
    )
    add("SequenceConstruct", 128, parts)
    add("SequenceEmpty", 0, lambda n: [])
    add("SequenceAt SequenceErase", 128, lambda n: [parts(n), scalar(3, np.int64)])
    add("SequenceInsert", 128, lambda n: [parts(n), floats(n, 96)])
    add("SequenceLength", 128, lambda n: [parts(n)])
    add("ConcatFromSequence", 128, lambda n: [parts(n)], axis=0)
    add("SplitToSequence", 128, lambda n: [floats(8, n, 96)])
    add("Optional OptionalGetElement OptionalHasElement", 128, lambda n: [rows(n)])
    add("StringConcat", 200, lambda n: [words(n), words(n)])
    add("StringSplit", 200, lambda n: [words(n)], outputs=2)
    add("StringNormalizer", 200, lambda n: [words(n)], case_change_action="LOWER", locale="C.UTF-8")
    add("RegexFullMatch", 200, lambda n: [words(n)], pattern="W.*[0-4]")
    grams = {"max_gram_length": 1, "min_gram_length": 1, "max_skip_count": 0, "ngram_counts": [0]}
    pool = {"ngram_indexes": list(range(500)), "pool_strings": [f"Word {i}" for i in range(500)]}
    add("TfIdfVectorizer", 8, lambda n: [words(n, 50)], mode="TF", **grams, **pool)


def _fused() -> None:
    fused = functools.partial(add, domain="com.microsoft")
    fused("BiasGelu FastGelu", 128, lambda n: [rows(n), weight(768)])
    fused("QuickGelu", 128, lambda n: [rows(n)])
    fused(
        "SkipLayerNormalization SkipSimplifiedLayerNormalization",
        128,
        lambda n: [rows(n), other(n), weight(768)],
    )
    fused(
        "FusedMatMul",
        128,
        lambda n: [floats(12, n, 64), floats(12, 128, 64)],
        transB=1,
        alpha=0.125,
    )
    fused(
        "FusedGemm", 128, lambda n: [rows(n)[0], weight(768, 768), weight(768)], activation="Relu"
    )
    fused(
        "FusedConv", 56, lambda n: [image(n), weight(64, 32, 1, 1), weight(64)], activation="Relu"
    )
    fused("MultiHeadAttention", 128, lambda n: [rows(128), rows(n), other(n)], num_heads=12)
    fused(
        "Attention",
        32,
        lambda n: [rows(n), weight(768, 2304), weight(2304)],
        num_heads=12,
        variant="fused",
    )
    tables = weight(8000, 768), weight(2048, 768), None, weight(768), weight(768)
    fused(
        "EmbedLayerNormalization",
        128,
        lambda n: [integers(8000, 1, n, dtype="i4"), None, *tables],
        outputs=2,
    )
    fused("CDist", 100, lambda n: [floats(n, 32), weight(1000, 32)], metric="sqeuclidean")
    fused("Inverse", 64, lambda n: [floats(n, 4, 4) + 3 * np.eye(4, dtype="f")])
    fused(
        "CropAndResize",
        30,
        lambda n: [image(56), boxes(n, 0.8), np.zeros(n, "i4"), Stored(np.int32([14, 14]))],
    )
    fused(
        "Tokenizer",
        8,
        lambda n: [words(n) * 25],
        mark=0,
        mincharnum=1,
        pad_value="#",
        tokenexp="[a-zA-Z0-9_]+",
    )


def _forest(votes: str, trees: int = 100, depth: int = 6) -> dict[str, Any]:
    size = 2 ** (depth + 1) - 1
    tree, number = np.divmod(np.arange(trees * size), size)
    is_leaf = number >= size // 2
    columns = {
        "nodes_treeids": tree,
        "nodes_nodeids": number,
        "nodes_featureids": integers(30, len(tree)),
        "nodes_modes": np.where(is_leaf, "LEAF", "BRANCH_LEQ"),
        "nodes_values": floats(len(tree), start=1 << 20) / 2,
        "nodes_truenodeids": ~is_leaf * (2 * number + 1),
        "nodes_falsenodeids": ~is_leaf * (2 * number + 2),
        f"{votes}_treeids": tree[is_leaf],
        f"{votes}_nodeids": number[is_leaf],
        f"{votes}_ids": tree[is_leaf] % 3 * (votes == "class"),
        f"{votes}_weights": floats(int(is_leaf.sum())),
    }
    return {name: column.tolist() for name, column in columns.items()}


def _classical() -> None:
    ml = functools.partial(add, domain="ai.onnx.ml", opset=3)

    def table(n: int) -> list[Array]:
        return [floats(n, 30)]

    def some(count: int) -> list[float]:
        return list(floats(count, start=999).tolist())

    classes = {"outputs": 2, "post_transform": "SOFTMAX"}
    ml("TreeEnsembleRegressor", 1000, table, n_targets=1, **_forest("target"))
    ml("TreeEnsembleRegressor", 1, table, n_targets=1, variant="one row", **_forest("target"))
    ml(
        "TreeEnsembleClassifier",
        1000,
        table,
        classlabels_int64s=[0, 1, 2],
        **classes,
        **_forest("class"),
    )
    ml("LinearRegressor", 1000, table, coefficients=some(30), intercepts=[0.5])
    ml(
        "LinearClassifier",
        1000,
        table,
        coefficients=some(90),
        intercepts=some(3),
        classlabels_ints=[0, 1, 2],
        **classes,
    )
    machine = {
        "kernel_type": "RBF",
        "kernel_params": [0.03, 0.0, 3.0],
        "support_vectors": some(9000),
    }
    ml("SVMRegressor", 100, table, coefficients=some(300), rho=[0.5], n_supports=300, **machine)
    ml(
        "SVMClassifier",
        100,
        table,
        coefficients=some(600),
        rho=some(3),
        vectors_per_class=[100] * 3,
        classlabels_ints=[0, 1, 2],
        outputs=2,
        **machine,
    )
    ml("Binarizer", 1000, table)
    ml("Normalizer", 1000, table, norm="L2")
    ml("Scaler", 1000, table, offset=some(30), scale=some(30))
    ml("Imputer", 1000, table, imputed_value_floats=some(30), replaced_value_float=np.nan)
    ml("FeatureVectorizer", 1000, lambda n: table(n) * 2, inputdimensions=[30, 30])
    ml("ArrayFeatureExtractor", 1000, lambda n: [*table(n), ints(*range(0, 30, 3))])
    known = [f"Word {i}" for i in range(50)]
    ml("OneHotEncoder", 1000, lambda n: [words(n)], cats_strings=known)
    ml(
        "LabelEncoder",
        1000,
        lambda n: [words(n)],
        keys_strings=known,
        values_int64s=list(range(50)),
    )
    ml(
        "CategoryMapper",
        1000,
        lambda n: [words(n)],
        cats_strings=known,
        cats_int64s=list(range(50)),
    )
    ml("ZipMap", 1000, lambda n: [floats(n, 3)], classlabels_int64s=[0, 1, 2])


for _family in (
    _elementwise,
    _reductions,
    _movement,
    _layers,
    _quantised,
    _control_and_strings,
    _fused,
    _classical,
):
    _family()
