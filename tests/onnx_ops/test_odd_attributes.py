"""Combinations of attributes, types and shapes that the node tests lack, against ONNX Runtime."""

from itertools import product

import numpy as np
import pytest
from onnx import TensorProto

from support.single_nodes import Node, f32, floats, i32, i64, integers

X, IMAGE, EMPTY = floats(2, 3, 4), floats(2, 4, 7, 6), floats(0, 3, 4)
WHOLE = integers(-9, 9, 2, 3, 4, dtype=np.int32)
SAME = ("SAME_UPPER", "SAME_LOWER")
FAR = 2**63 - 1


def windows():
    weight, back = floats(6, 2, 3, 2), floats(4, 3, 3, 2)
    for pad, stride in product((*SAME, "VALID"), ([1, 1], [2, 3], [4, 4])):
        yield Node("Conv", 11, IMAGE, weight, floats(6), group=2, auto_pad=pad, strides=stride)
        yield Node(
            "ConvTranspose",
            11,
            IMAGE,
            back,
            floats(3),
            auto_pad=pad,
            strides=[min(s, 2) for s in stride],
        )
    for name, pad in product(("MaxPool", "AveragePool", "LpPool"), SAME):
        yield Node(name, 19, IMAGE, kernel_shape=[3, 2], auto_pad=pad, strides=[2, 1])
    yield Node("Conv", 11, X, floats(3, 1, 2), group=3, dilations=[3], pads=[4, 1])
    yield Node("Conv", 11, floats(1, 2, 4, 5, 3), floats(3, 2, 2, 3, 1), pads=[1, 0, 0, 0, 2, 1])
    yield Node("ConvTranspose", 11, IMAGE, back, group=2, dilations=[2, 1], pads=[1, 0, 2, 1])
    yield Node("ConvTranspose", 11, IMAGE, back, strides=[2, 3], output_padding=[1, 2])
    yield Node("ConvTranspose", 11, IMAGE, back, strides=[2, 2], output_shape=[14, 9])
    yield Node("ConvTranspose", 11, X, floats(3, 2, 16), strides=[8], pads=[4, 4])
    for kernel, stride, pad in product((2, 3), (2, 3), (0, 1)):
        window = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
        yield Node("MaxPool", 12, IMAGE, ceil_mode=1, outputs=2, **window)
        for counts in (0, 1):
            yield Node("AveragePool", 19, IMAGE, ceil_mode=1, count_include_pad=counts, **window)
    yield Node(
        "MaxPool", 12, floats(2, 2, 4, 5, 3), kernel_shape=[2] * 3, storage_order=1, outputs=2
    )
    yield Node("MaxPool", 12, WHOLE.astype(np.int8), kernel_shape=[2], dilations=[2], pads=[1, 1])
    yield Node("LRN", 13, IMAGE, size=3, alpha=0.5)
    regions = f32([[0, 0, 0, 11, 9], [1, 3, 5, 4, 6], [1, 8, 8, 30, 30]])
    yield Node("MaxRoiPool", 13, IMAGE, regions, pooled_shape=[2, 3], spatial_scale=0.5)
    offsets, mask = floats(2, 24, 5, 3), np.abs(floats(2, 12, 5, 3))
    yield Node(
        "DeformConv",
        19,
        IMAGE,
        weight,
        offsets,
        floats(6),
        mask,
        group=2,
        offset_group=2,
        strides=[1, 2],
        pads=[0, 1, 0, 0],
    )


def resampling():
    targets = (f32([1, 1, 2, 3]), None), (f32([1, 1, 0.7, 1.3]), None), (None, i64([2, 4, 11, 1]))
    ways = (
        "half_pixel",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "half_pixel_symmetric",
    )
    for target, way in product(targets, ways):
        given = "Resize", 19, IMAGE, None, *target
        for mode in ("linear", "cubic"):
            yield Node(*given, mode=mode, coordinate_transformation_mode=way)
        for mode in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"):
            yield Node(*given, nearest_mode=mode, coordinate_transformation_mode=way)
    for mode, outside in product(("linear", "cubic"), (0, 1)):
        yield Node(
            "Resize",
            19,
            IMAGE,
            None,
            None,
            i64([2, 4, 3, 8]),
            mode=mode,
            antialias=1,
            exclude_outside=outside,
        )
    yield Node("Resize", 19, floats(1, 2, 3, 4, 5), None, f32([1, 1, 2, 0.5, 1.5]), mode="linear")
    yield Node("Resize", 19, WHOLE, None, f32([1, 2, 2]))
    grid = floats(2, 3, 5, 2)
    for mode, padding, corners in product(
        ("linear", "nearest", "cubic"), ("zeros", "border", "reflection"), (0, 1)
    ):
        yield Node(
            "GridSample", 20, IMAGE, grid, mode=mode, padding_mode=padding, align_corners=corners
        )
    regions = f32([[0, 0, 5, 6], [1.2, 0.4, 2, 1], [-3, 2, 9, 12], [2, 2, 2, 2]])
    for mode, ratio in product(("avg", "max"), (0, 2)):
        yield Node(
            "RoiAlign",
            16,
            IMAGE,
            regions,
            i64([0, 1, 1, 0]),
            mode=mode,
            sampling_ratio=ratio,
            output_height=2,
            output_width=3,
        )


def recurrent():
    steps = floats(5, 3, 4)
    for (name, gates), direction in product(
        {"RNN": 1, "GRU": 3, "LSTM": 4}.items(), ("reverse", "bidirectional")
    ):
        ways, lstm = 1 + (direction == "bidirectional"), name == "LSTM"
        weights = floats(ways, 2 * gates, 4), floats(ways, 2 * gates, 2), floats(ways, 4 * gates)
        given = name, 14, steps, *weights, i32([5, 2, 3]), *floats(1 + lstm, ways, 3, 2)
        common = {"hidden_size": 2, "direction": direction, "outputs": 2 + lstm}
        others = ["HardSigmoid", "LeakyRelu", "Softsign"][: gates - 1 or 1] * ways
        alphas = [0.3, 0.1, 0.4, 0.2][: (1 + (gates > 1)) * ways]
        yield Node(*given, **common)
        yield Node(*given, **common, clip=0.7)
        yield Node(
            *given,
            **common,
            activations=others,
            activation_alpha=alphas,
            activation_beta=[0.4, 0.6][:ways],
        )
        if name == "RNN":
            yield Node(*given, **common, activations=["Relu", "Tanh"][:ways])
        if name != "RNN":
            relu, hard = ["Sigmoid", "Relu", "Relu"], ["HardSigmoid", "Tanh", "Tanh"]
            yield Node(*given, **common, activations=relu[: gates - 1] * ways)
            for alpha in (0.2, 0.25):
                settings = {"activation_alpha": [alpha] * ways, "activation_beta": [0.5] * ways}
                yield Node(*given, **common, **settings, activations=hard[: gates - 1] * ways)
        if name == "GRU":
            yield Node(*given, **common, linear_before_reset=1)
            yield Node(*given, **common, linear_before_reset=1, clip=0.7)
        if lstm:
            yield Node(*given, floats(ways, 6), **common)
            yield Node(*given, **common, input_forget=1)


def movement():
    for start, end, step in [(-1, -FAR, -1), (FAR, 0, -2), (3, 1, 1), (-9, 9, 3), (1, FAR, FAR)]:
        yield Node("Slice", 13, X, i64([start]), i64([end]), i64([-1]), i64([step]))
    for mode in ("constant", "edge", "reflect", "wrap"):
        yield Node("Pad", 19, IMAGE, i64([0, 0, -1, 2, 0, 0, 3, -2]), mode=mode)
    yield Node("Pad", 19, WHOLE, i64([2, 1]), i32(7), i64([-2]))
    yield Node("Pad", 19, X, i64([9, 6]), None, i64([2]), mode="wrap")
    yield Node("Gather", 13, X, i64(-2), axis=1)
    yield Node("Gather", 13, X > 0, i32([[0, -1], [2, 2]]), axis=-1)
    yield Node("GatherElements", 13, X, integers(-3, 3, 1, 5, 2), axis=1)
    yield Node("GatherND", 13, IMAGE, integers(-4, 4, 2, 3, 2), batch_dims=1)
    yield Node(
        "ScatterElements", 18, X, integers(-3, 3, 1, 5, 2), floats(1, 5, 2), axis=1, reduction="add"
    )
    yield Node("ScatterND", 18, X, i64([[-1, 0], [0, -2]]), floats(2, 4))
    yield Node("Reshape", 14, EMPTY, i64([4, 0, 2]), allowzero=1)
    yield Node("Expand", 13, floats(3, 1), i64([2, 1, 4]))
    yield Node("Tile", 13, X, i64([1, 0, 2]))
    yield Node("Concat", 13, X, floats(2, 0, 4), X, axis=1)
    yield Node("Split", 18, floats(7), num_outputs=3, outputs=3)
    yield Node("Trilu", 14, X > 0, i64(-1), upper=0)
    yield Node("TopK", 11, WHOLE, i64([3]), largest=0, outputs=2)
    yield Node("TopK", 11, floats(2, 1001, 3), i64([7]), axis=1, outputs=2)
    yield Node("TopK", 11, integers(0, 200, 3, 999), i64([12]), outputs=2)
    yield Node("TopK", 11, np.full(501, -np.inf, np.float32), i64([3]), outputs=2)
    yield Node("NonZero", 13, WHOLE % 2)
    yield Node("Unique", 11, i64([[2, 1], [0, 5], [2, 1], [0, 4]]), axis=0, sorted=0, outputs=4)
    yield Node("Compress", 11, X, np.array([False, True]), axis=1)
    yield Node("SplitToSequence", 11, X, i64(3), axis=-1)
    yield Node("CumSum", 14, WHOLE, i32(-2), exclusive=1, reverse=1)
    for name in ("ReduceSum", "ReduceProd", "ReduceMax", "ReduceLogSumExp"):
        yield Node(name, 18, EMPTY, i64([0]))


def numbers():
    for name in ("ReduceMean", "ReduceL2", "ReduceProd", "ReduceSumSquare"):
        yield Node(name, 18, WHOLE, i64([1]))
    yield Node("Div", 14, WHOLE, i32([2, -3, 5, -1]))
    yield Node("Mod", 13, WHOLE, i32([2, -3, 5, -1]))
    yield Node("Pow", 15, WHOLE, f32(2))
    yield Node("Pow", 15, X, i64([0, 1, -2, 3]))
    yield Node("Pow", 15, X, f32(-1))
    yield Node("Clip", 13, X, f32(1), f32(0))
    yield Node("Clip", 13, WHOLE, i32(0), i32(5))
    yield Node("Relu", 14, WHOLE)
    yield Node("Sign", 13, WHOLE)
    yield Node("MatMul", 13, floats(4), floats(2, 4, 3))
    yield Node("MatMul", 13, WHOLE, WHOLE[0].T)
    yield Node("Einsum", 12, X, floats(4, 4), equation="...j, jj")
    yield Node("Det", 11, floats(3, 5, 5))
    yield Node("Det", 11, f32([[0, 1, 2], [0, 3, 4], [0, 5, 7]]))
    yield Node("LayerNormalization", 17, X, floats(4), floats(3, 1), axis=1)
    yield Node("Range", 11, f32(0.1), f32(1), f32(0.3))
    yield Node("Range", 11, i32(9), i32(-2), i32(-4))
    yield Node("Cast", 19, np.array(["12", "-9007199254740993"], object), to=TensorProto.INT64)
    yield Node("Cast", 19, np.array(["1e-3", "-INF", "NaN"], object), to=TensorProto.FLOAT)
    yield Node("Cast", 19, f32([0.25, -3, np.inf, np.nan]), to=TensorProto.STRING)
    yield Node("STFT", 17, floats(2, 40, 1), i64(6), floats(16))
    yield Node("MelWeightMatrix", 17, i32(20), i32(256), i32(16000), f32(80), f32(7600))
    corners = np.abs(floats(2, 30, 4))
    yield Node("NonMaxSuppression", 11, corners, floats(2, 3, 30), i64([5]), f32([0.3]), f32([0]))


def quantised():
    image, weight = (
        integers(0, 256, 2, 4, 5, 5, dtype=np.uint8),
        integers(0, 256, 6, 2, 3, 3, dtype=np.uint8),
    )
    zero, scale, by_filter = np.uint8(121), f32(0.02), np.abs(floats(6)) / 100
    yield Node("ConvInteger", 10, image, weight, zero, zero, group=2, pads=[1, 0, 2, 1])
    yield Node("ConvInteger", 10, image[:, :2], weight, zero, zero, pads=[1] * 4, strides=[2, 1])
    deep = np.full((1, 600, 2, 2), 255, np.uint8)
    yield Node("ConvInteger", 10, deep, deep.reshape(2, 300, 2, 2) - 2, group=2)
    bias, zeros = integers(-999, 999, 6, dtype=np.int32), np.full(6, zero)
    yield Node(
        "QLinearConv",
        10,
        image,
        scale,
        zero,
        weight,
        by_filter,
        zeros,
        f32(0.1),
        zero,
        bias,
        group=2,
        pads=[1] * 4,
    )
    matrix = weight.reshape(-1, 6)[:5]
    yield Node("MatMulInteger", 10, image, matrix, zero, weight[:, 0, 0, 0])
    yield Node("QLinearMatMul", 10, image, scale, zero, matrix, by_filter, zeros, f32(0.1), zero)
    yield Node(
        "QuantizeLinear",
        21,
        X,
        np.abs(floats(2, 3, 2)) / 50,
        axis=2,
        block_size=3,
        output_dtype=TensorProto.INT8,
    )
    yield Node("DequantizeLinear", 13, WHOLE, np.abs(floats(3)))
    yield Node("DynamicQuantizeLinear", 11, IMAGE, outputs=3)


RECURRENT, WINDOWS = list(recurrent()), list(windows())
NODES = [*WINDOWS, *resampling(), *RECURRENT, *movement(), *numbers(), *quantised()]


@pytest.mark.parametrize("node", NODES, ids=str)
def test_matches_onnx_runtime(node):
    node.assert_gives(node.in_onnx_runtime())


@pytest.mark.parametrize(
    "node", [n for n in RECURRENT + WINDOWS if n.inputs[0].dtype.kind == "f"], ids=str
)
def test_gradients(node):
    if node.op_type == "MaxRoiPool":
        node.assert_gradients(0)
    else:
        node.assert_gradients()
