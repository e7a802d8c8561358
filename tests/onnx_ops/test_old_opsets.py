"""Old attribute forms and old semantics, which the node tests leave out."""

import numpy as np
import pytest
from onnx import TensorProto

from support.single_nodes import Node, f32, floats, i64, integers

X, IMAGE = floats(2, 3, 4), floats(2, 3, 5, 6)
STATISTICS = floats(3), floats(3), floats(3), np.abs(floats(3)) + 0.5
REDUCTIONS = ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"]

IN_ONNX_RUNTIME = [
    *(Node(f"Reduce{kind}", 11, X, axes=[-1, 0], keepdims=0) for kind in REDUCTIONS),
    *(Node(f"Reduce{kind}", 7, X) for kind in REDUCTIONS),
    *(Node(name, 11, X, axis=a) for name in ("Softmax", "LogSoftmax", "Hardmax") for a in (0, -2)),
    Node("Softmax", 7, X),
    Node("Clip", 7, X, min=-0.5),
    Node("Clip", 7, f32([-np.inf, 0, np.inf])),
    Node("Clip", 11, X, None, f32(0.3)),
    Node("Slice", 9, X, starts=[1, -3], ends=[1000, -1], axes=[0, 2]),
    Node("Slice", 9, X, starts=[0, 1], ends=[1, 3]),
    Node("Squeeze", 11, floats(1, 3, 1), axes=[-1]),
    Node("Squeeze", 7, floats(1, 3, 1)),
    Node("Unsqueeze", 11, X, axes=[-1, 0]),
    Node("Split", 11, X, axis=-1, split=[1, 3], outputs=2),
    Node("Split", 7, X, axis=2, outputs=2),
    Node("Pad", 7, X, pads=[0, 1, 2, 0, -1, 1], value=1.5),
    Node("Pad", 7, IMAGE, pads=[0, 0, 2, 1, 0, 0, 1, 3], mode="reflect"),
    Node("TopK", 9, X, k=2, outputs=2),
    Node("TopK", 10, X, i64([2]), axis=1, outputs=2),
    Node("Upsample", 7, IMAGE, scales=[1.0, 1.0, 2.0, 1.5]),
    Node("Upsample", 9, IMAGE, f32([1, 1, 2, 1.7]), mode="linear"),
    Node("Resize", 10, IMAGE, f32([1, 1, 0.6, 1.7])),
    Node("Resize", 10, IMAGE, f32([1, 1, 0.6, 1.7]), mode="linear"),
    Node("Resize", 11, IMAGE, f32([]), f32([]), i64([2, 3, 7, 4])),
    Node(
        "Resize",
        11,
        IMAGE,
        f32([]),
        f32([1, 1, 2, 0.5]),
        coordinate_transformation_mode="tf_half_pixel_for_nn",
        nearest_mode="floor",
    ),
    Node("Scatter", 9, X, integers(0, 3, 2, 1, 4), floats(2, 1, 4), axis=1),
    Node("Dropout", 7, X, ratio=0.3),
    Node("Dropout", 10, X, ratio=0.3),
    Node("BatchNormalization", 7, IMAGE, *STATISTICS, epsilon=0.1),
    Node("BatchNormalization", 7, X, *np.abs(floats(4, 3, 4)), spatial=0),
    Node("AveragePool", 7, IMAGE, kernel_shape=[3, 2], pads=[1, 0, 1, 1]),
    Node("LpPool", 7, IMAGE, kernel_shape=[2, 2], p=3),
    Node("DepthToSpace", 7, floats(1, 8, 2, 3), blocksize=2),
    Node("OneHot", 9, i64([0, 2, 5]), i64(4), f32([-1, 3])),
    Node("RoiAlign", 10, IMAGE, f32([[0, 0, 4, 3], [1, 1, 1.2, 9]]), i64([1, 0]), output_height=2),
    Node("GridSample", 16, IMAGE, floats(2, 3, 4, 2), mode="bicubic", padding_mode="border"),
    Node("GroupNormalization", 18, floats(2, 4, 3), floats(2), floats(2), num_groups=2),
    Node("DFT", 17, floats(2, 6, 3, 1), onesided=1),
    Node("LayerNormalization", 11, X, floats(4), floats(4), outputs=3),
    Node("ImageScaler", 7, IMAGE, scale=0.5, bias=[1.0, 2.0, 3.0]),
    Node("Affine", 7, X, alpha=2.0, beta=1.0),
    Node("ScaledTanh", 7, X, alpha=2.0, beta=0.5),
    Node("ParametricSoftplus", 7, X, alpha=2.0, beta=0.5),
    Node("Crop", 7, IMAGE, border=[1, 2, 0, 1]),
    Node("Crop", 7, IMAGE, border=[1, 2, 0, 1], scale=[2, 3]),
    Node("DynamicSlice", 9, X, i64([1]), i64([3]), i64([2])),
]


@pytest.mark.parametrize("node", IN_ONNX_RUNTIME, ids=str)
def test_matches_onnx_runtime(node):
    if node.op_type == "GroupNormalization":
        # ONNX Runtime no longer loads this version. The next one has a scale for each channel.
        x, *by_group = node.inputs
        later = Node(node.op_type, 21, x, *(v.repeat(2) for v in by_group), **node.attributes)
        node.assert_gives(later.in_onnx_runtime())
    else:
        node.assert_gives(node.in_onnx_runtime())


ROW, POSITIVE, MATRIX = floats(3), np.abs(X) + 0.1, floats(3, 4)
COLUMN, LEGACY = ROW[:, None], {"broadcast": 1, "axis": 1}
MEAN, VARIANCE = X.mean((0, 2)), X.var((0, 2))
SCALE, BIAS, OLD_MEAN, OLD_VARIANCE = STATISTICS

# ONNX Runtime starts at opset 7, and has no training mode before opset 14.
BY_DEFINITION = [
    (Node("Add", 1, X, ROW, consumed_inputs=[0, 0], **LEGACY), X + COLUMN),
    (Node("Sub", 6, X, MATRIX, broadcast=1), X - MATRIX),
    (Node("Mul", 6, X, X[:, :, 0], broadcast=1, axis=0), X * X[:, :, :1]),
    (Node("Div", 6, X, f32(2), **LEGACY), X / 2),
    (Node("Pow", 1, POSITIVE, ROW, **LEGACY), POSITIVE**COLUMN),
    (Node("Greater", 1, X, ROW, **LEGACY), X > COLUMN),
    (Node("Xor", 1, X > 0, ROW > 0, **LEGACY), (X > 0) ^ (COLUMN > 0)),
    (Node("PRelu", 6, X, ROW), np.where(X > 0, X, X * COLUMN)),
    (Node("Selu", 1, X), np.where(X > 0, X, 1.6732 * np.expm1(X)) * 1.0507),
    (Node("Clip", 1, X, max=0.5), X.clip(max=0.5)),
    (Node("Cast", 1, X * 5, to="INT32"), (X * 5).astype(np.int32)),
    (Node("Cast", 6, X, to=TensorProto.DOUBLE), X.astype(np.float64)),
    (Node("Reshape", 1, X, shape=[0, -1]), X.reshape(2, 12)),
    (Node("Concat", 1, X, X), np.concatenate([X, X], 1)),
    (Node("Tile", 1, X, f32(2), f32(1)), np.tile(X, (1, 2, 1))),
    (Node("Split", 1, X, f32([1, 2]), axis=1, outputs=2), X[:, :1], X[:, 1:]),
    (Node("Pad", 1, ROW, paddings=[1, 2], value=7.0), f32([7, *ROW, 7, 7])),
    (Node("Gemm", 1, MATRIX, MATRIX, ROW, transB=1, broadcast=1), MATRIX @ MATRIX.T + ROW),
    (Node("Dropout", 6, X, is_test=1, outputs=2), X, np.ones_like(X)),
    (Node("GlobalLpPool", 1, X, p=1.5), (np.abs(X) ** 1.5).sum(2, keepdims=True) ** (2 / 3)),
    (
        Node("Upsample", 1, IMAGE, height_scale=2.0, width_scale=3.0),
        IMAGE.repeat(2, 2).repeat(3, 3),
    ),
    (
        Node("BatchNormalization", 9, X, *STATISTICS, momentum=0.75, outputs=5),
        (X - MEAN[:, None]) / np.sqrt(VARIANCE[:, None] + 1e-5) * SCALE[:, None] + BIAS[:, None],
        0.75 * OLD_MEAN + 0.25 * MEAN,
        0.75 * OLD_VARIANCE + 0.25 * VARIANCE,
        MEAN,
        VARIANCE,
    ),
]


@pytest.mark.parametrize("case", BY_DEFINITION, ids=lambda case: str(case[0]))
def test_matches_its_definition(case):
    case[0].assert_gives(case[1:])
