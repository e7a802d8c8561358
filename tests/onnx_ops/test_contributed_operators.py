"""The rest of `com.microsoft`, beside ONNX Runtime, or by formula where its CPU lacks one."""

import numpy as np
import pytest
from scipy.special import erf, expit

from support.single_nodes import MICROSOFT, Node, f32, floats, i32, i64, integers


def node(op_type, *inputs, **attributes):
    return Node(op_type, 1, *inputs, domain=MICROSOFT, **attributes)


def attention_lstm(directions, layer, **attributes):
    attended = 3 if layer else 6
    shapes = [(directions, 20, 4 + attended), (directions, 20, 5), (directions, 40)]
    weights = [0.5 * floats(*shape) for shape in shapes]
    states = floats(directions, 2, 5), floats(directions, 2, 5), floats(directions, 15)
    attention = floats(directions, 5, 7), floats(directions, 6, 7), floats(directions, 7)
    memory = floats(2, 4, 6), i32([4, 2]), floats(directions, 11, 3) if layer else None
    inputs = floats(3, 2, 4), *weights, i32([3, 2]), *states, *attention, *memory
    return node("AttnLSTM", *inputs, outputs=3, hidden_size=5, **attributes)


BOXES = f32([[0, 0, 1, 1], [0.2, 0.9, 0.7, 0.1], [-0.3, 0.4, 1.2, 0.6]])
TEXTS = np.array(["a bc;;def g", "", "héllo wörld;x"], object)
HASHING = {"max_ngram_size": 3, "n_head_per_ngram": 2, "pad_id": 9, "outputs": 2}
HASH_TABLES = i64([3**35, -(5**25), 7]), i64([101, 103, 107, 109])
ENDS = np.arange(6) < np.array([6, 4, 3, 3, 2, 2])[:, None]
CASES = [
    *(
        node("FusedGemm", floats(3, 4), floats(4, 5), floats(5), activation=name, **settings)
        for name, settings in [
            ("Elu", {"activation_alpha": 0.7}),
            ("Selu", {"activation_alpha": 1.2, "activation_gamma": 0.8}),
            ("ThresholdedRelu", {"activation_alpha": 0.4}),
            ("ScaledTanh", {"activation_alpha": 2.0, "activation_beta": 0.3}),
            ("ParametricSoftplus", {"activation_alpha": 2.0, "activation_beta": 0.3}),
            ("Softplus", {}),
            ("Softsign", {}),
        ]
    ),
    node("Inverse", floats(2, 3, 4, 4) + 3 * np.eye(4, dtype="f")[::-1]),
    node("Inverse", np.array([[0.0, 2], [4, 0]])),
    *(
        node(
            "CropAndResize",
            floats(2, 3, 6, 8),
            BOXES,
            i32([1, 0, 1]),
            i32(size),
            mode=mode,
            extrapolation_value=7.0,
        )
        for mode in ("bilinear", "nearest")
        for size in ([4, 3], [1, 1])
    ),
    node("CDist", floats(4, 3), floats(5, 3), metric="euclidean"),
    node("CDist", floats(4, 3), floats(5, 3), metric="sqeuclidean"),
    node(
        "ConvTransposeWithDynamicPads",
        floats(1, 2, 4, 4),
        floats(2, 3, 3, 3),
        i64([1, 0, 1, 2]),
        strides=[2, 2],
    ),
    node("DynamicTimeWarping", floats(7, 12)),
    node("DynamicTimeWarping", integers(0, 3, 1, 9, 5, dtype="f")),
    node("ExpandDims", floats(2, 3), i32(-1)),
    node("GatherND", floats(3, 4, 2), i32([[2, 1], [0, 3]])),
    node(
        "MatMulInteger16",
        integers(-9000, 9000, 3, 4, dtype="i2"),
        integers(-9000, 9000, 4, 2, dtype="i2"),
    ),
    node(
        "MaxpoolWithMask",
        floats(2, 3, 6, 6),
        i32(ENDS[None, None]),
        kernel_shape=[2, 2],
        strides=[2, 2],
    ),
    node("MurmurHash3", TEXTS, seed=42),
    node("MurmurHash3", integers(-99, 99, 2, 3), positive=0),
    node("MurmurHash3", floats(4)),
    node("NGramRepeatBlock", integers(0, 3, 4, 9), floats(4, 5), ngram_size=3),
    node("NGramRepeatBlock", integers(0, 3, 4, 2), floats(4, 5), ngram_size=1),
    node("Pad", floats(2, 3), i64([1, 0, 0, 2]), f32([5])),
    node("Range", i32(2), i32(9)),
    node("SampleOp", floats(2)),
    node("Trilu", floats(3, 4), i64(1), upper=0),
    node("UnfoldTensor", floats(2, 9, 3), dim=1, size=3, step=2),
    node("Unique", f32([2, 1, 1, 3, 4, 3]), outputs=3),
    node(
        "WordConvEmbedding",
        i32([[1, 2, 3, 4, 0], [3, 0, 0, 0, 0]]),
        floats(4, 1, 2, 3),
        floats(4),
        floats(5, 3),
    ),
    *(
        node(
            "BifurcationDetector",
            i64([1, 5, 3, 4, 5, 3, 7]),
            i64(current),
            i64(4),
            predicted,
            outputs=2,
        )
        for current in ([2], [1, 5], [4, 5, 3])
        for predicted in (None, i64([5, 3, 8, 2]), i64([5, 3, 7, 2]))
    ),
    *(
        node("Tokenizer", TEXTS, mark=mark, pad_value="#", **settings)
        for mark in (0, 1)
        for settings in (
            {"separators": [";", " +"], "mincharnum": 2},
            {"separators": [""], "mincharnum": 1},
            {"tokenexp": r"\w+", "mincharnum": 2},
            {"tokenexp": "a|a b|d|def", "mincharnum": 1},
        )
    ),
    attention_lstm(1, False),
    attention_lstm(2, True, direction="bidirectional"),
    node("BranchwiseRMSNorm", floats(2, 3, 4), floats(12)),
    node("BranchwiseRMSNorm", floats(2, 12), floats(4), num_branches=3),
    node("HyperConnectionPreMix", floats(2, 3, 4), floats(2, 3), reduction_scale=0.5),
    node("HyperConnectionPreMix", floats(2, 12), floats(2, 12), num_branches=3),
    node("HyperConnectionPostMix", floats(2, 3, 4), floats(2, 4), floats(2, 3, 1), floats(2, 3, 3)),
    node("HyperConnectionPostMix", floats(2, 12), floats(2, 4), floats(2, 3), num_branches=3),
    *(
        node(
            "GatherPacked",
            integers(0, 60, 3, size, dtype="u1"),
            i64([[2, -1], [7, 1]]),
            packed_type=kind,
            K=256,
            output_dtype=1,
        )
        for kind, size in ((2, 144), (14, 210))
    ),
    node(
        "VarlenCausalConvWithState",
        floats(6, 4),
        floats(4, 1, 3),
        i32([0, 1, 6]),
        floats(4),
        floats(2, 4, 2),
        activation="silu",
        outputs=2,
    ),
    node(
        "VarlenNGramHashMapping",
        integers(0, 4, 6),
        *HASH_TABLES,
        i32([0, 1, 6]),
        integers(0, 4, 2, 2),
        **HASHING,
    ),
    node(
        "DecoderMaskedMultiHeadAttention",
        floats(2, 1, 8),
        *floats(2, 2, 2, 5, 4),
        i32([[1, 1, 1, 0, 0], [1] * 5]),
        num_heads=2,
    ),
    *(
        node(
            "DecoderMaskedMultiHeadAttention",
            *(*floats(3, 4, 1, 8), None, floats(1, 2, 1, 4), *floats(2, 4, 2, 6, 4), i32([3])),
            *beams,
            floats(24),
            num_heads=2,
            past_present_share_buffer=1,
            outputs=3,
        )
        for beams in ((None, None), (i32([2]), integers(0, 2, 2, 2, 6, dtype="i4")))
    ),
    node("ScaledSiLU", floats(5), alpha=0.5),
    node("ScaledSiLU", floats(5), f32(3)),
    node("EngramGate", *floats(2, 2, 3, 2, 4), floats(2, 3, 4), *floats(3, 2, 4), outputs=2),
    node("MoEGroupRouter", floats(2, 3, 12), floats(12), top_k=3, n_group=4, topk_group=2),
    node("MoEGroupRouter", floats(3, 12), floats(12), top_k=3, outputs=[False, True, True]),
    node("NGramHashMapping", integers(0, 50, 2, 5), *HASH_TABLES, **HASHING),
    node(
        "NGramHashMapping",
        *(
            integers(0, 4, 2, 9),
            *HASH_TABLES,
            integers(0, 4, 2, 2),
            i64([0, 1000, 2000, 3000]),
            i64(2),
        ),
        i32([[0, 0, 0, 1, 1, 2, 3, 3, 3]] * 2),
        reset_on_eos=1,
        **HASHING,
    ),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_gives_what_onnx_runtime_does(case):
    case.assert_gives(case.in_onnx_runtime(), 1e-4)


@pytest.mark.parametrize("op_type", ["Inverse", "CropAndResize", "CDist", "BranchwiseRMSNorm"])
def test_gradients(op_type):
    next(case for case in CASES if case.op_type == op_type).assert_gradients(0)


def group_norm(x, gamma, beta):
    groups = x.reshape(len(x), -1, 2, 3)
    normal = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(
        groups.var((1, 3), keepdims=True) + 1e-5
    )
    return normal.reshape(x.shape) * gamma + beta


def test_the_operators_of_stable_diffusion():
    x, (gamma, beta, bias) = floats(2, 4, 5, 6), floats(3, 6)
    y = group_norm(x, gamma, beta)
    node("GroupNorm", x, gamma, beta, groups=2, activation=1).assert_gives([y * expit(y)])
    first = node(
        "GroupNorm", x.transpose(0, 3, 1, 2), gamma, beta, groups=2, activation=0, channels_last=0
    )
    first.assert_gives([y.transpose(0, 3, 1, 2)])
    for skip in (floats(2, 6), floats(2, 1, 1, 6), floats(*x.shape)):
        total = x + (skip[:, None, None] if skip.ndim == 2 else skip) + bias
        skipping = node(
            "SkipGroupNorm", x, gamma, beta, skip, bias, groups=2, activation=0, outputs=2
        )
        skipping.assert_gives([group_norm(total, gamma, beta), total])
    node("BiasAdd", x[0], bias, x[1]).assert_gives([x[0] + bias + x[1]])
    values, gates = np.split(x[0] + bias, 2, 2)
    node("BiasSplitGelu", x[0], bias).assert_gives([values * gates * (1 + erf(gates / 2**0.5)) / 2])
    weight, settings = floats(7, 3, 2, 6), {"pads": [1, 0, 1, 1], "strides": [2, 1]}
    plain = Node("Conv", 21, *(each.transpose(0, 3, 1, 2) for each in (x, weight)), **settings)
    node("NhwcConv", x, weight, **settings).assert_gives(
        [plain.in_onnx_runtime()[0].transpose(0, 2, 3, 1)]
    )
