"""The operators of ONNX Runtime's own domain, against ONNX Runtime."""

from functools import partial
from itertools import product

import numpy as np
import pytest

from support.single_nodes import MICROSOFT, Node, f32, floats, i32, i64, integers
from tynx_onnx._ir.dtypes import numpy_dtype

X = floats(2, 3, 16)
ANGLES = floats(12, 8)
COS, SIN = np.cos(ANGLES), np.sin(ANGLES)


def node(op_type, *inputs, **settings):
    return Node(op_type, 1, *inputs, domain=MICROSOFT, **settings)


def layers():
    row = partial(floats, 16)
    yield node("Gelu", X)
    yield node("BiasGelu", X, row())
    yield node("FastGelu", X)
    yield node("FastGelu", X, row())
    yield node("QuickGelu", X)
    yield node("QuickGelu", X, alpha=1.0)
    yield Node("SimplifiedLayerNormalization", 17, X, row(), epsilon=1e-3)
    with_sum = [True, False, False, True]
    yield node("SkipLayerNormalization", X, X[::-1], row())
    yield node("SkipLayerNormalization", X, X[:1], row(), row(), row(), outputs=with_sum)
    yield node("SkipSimplifiedLayerNormalization", X, X[::-1], row(), epsilon=0.1)
    yield node("SkipSimplifiedLayerNormalization", X, X[::-1], row(), row(), outputs=with_sum)
    ids, segments, mask = (
        i32([[1, 7, 3], [0, 2, 2]]),
        i32([[0, 0, 1]] * 2),
        i32([[1, 1, 1], [1, 1, 0]]),
    )
    words, places, kinds = floats(8, 16), floats(5, 16), floats(2, 16)
    yield node(
        "EmbedLayerNormalization",
        ids,
        segments,
        words,
        places,
        kinds,
        row(),
        row(),
        mask,
        outputs=3,
    )
    yield node(
        "EmbedLayerNormalization",
        ids,
        None,
        words,
        places,
        None,
        row(),
        row(),
        None,
        i32([[4, 0, 2]]),
        outputs=2,
    )
    for a, b in product((0, 1), repeat=2):
        yield node("FusedMatMul", floats(2, 3, 3), floats(2, 3, 3), transA=a, transB=b, alpha=0.5)
        yield node("FusedMatMul", *floats(2, 3, 3, 3, 3), transBatchA=a, transBatchB=b, transB=1)
    yield node(
        "FusedGemm", X[0], X[1], floats(3), transB=1, activation="LeakyRelu", activation_alpha=0.3
    )
    image, weight = floats(1, 2, 4, 4), floats(2, 2, 3, 3)
    yield node("FusedConv", image, weight, floats(2), image, pads=[1] * 4, activation="Relu")
    yield node("FusedConv", image, weight, activation="Clip", activation_params=[0.0, 2.0])
    for interleaved in (0, 1):
        rotary = partial(node, "RotaryEmbedding", interleaved=interleaved)
        yield rotary(floats(2, 3, 32), i64([4]), COS, SIN)
        yield rotary(floats(2, 2, 3, 16), integers(0, 12, 2, 3), COS, SIN)
        yield rotary(floats(2, 3, 40), i64([0]), COS, SIN, num_heads=2, rotary_embedding_dim=16)


def attention():
    weights, bias = floats(16, 24) / 4, floats(24)
    packed = partial(node, "Attention", X, weights, bias, num_heads=2)
    masks = i32([3, 2]), i32([[1, 1, 1], [1, 0, 1]]), np.tril(np.ones((2, 3, 3), np.int32))
    for mask in (None, i32([3, 2, 1, 0]), *masks):
        yield packed(mask)
    yield packed(masks[1], unidirectional=1, scale=0.3, mask_filter_value=-2.0)
    yield packed(None, None, floats(1, 2, 3, 3), qkv_hidden_sizes=[6, 6, 12])
    yield packed(None, floats(2, 2, 2, 4, 4), unidirectional=1, outputs=2)

    multi = partial(node, "MultiHeadAttention", X, num_heads=2)
    key, value = floats(2, 2, 3, 16)
    for mask in (None, *masks):
        yield multi(key, value, floats(48), mask)
    yield multi(floats(2, 5, 16), floats(2, 5, 8), None, None, floats(2, 1, 3, 5), scale=0.2)
    yield multi(*floats(2, 2, 2, 5, 8), floats(48))
    yield multi(key, value, None, None, None, *floats(2, 2, 2, 4, 8), unidirectional=1, outputs=3)


def grouped():
    group = partial(node, "GroupQueryAttention", num_heads=4, kv_num_heads=2, outputs=3)

    def tokens(batch, count):
        return floats(batch, count, 64), floats(batch, count, 32), floats(batch, count, 32)

    def past(batch, count):
        return floats(2, batch, 2, count, 16)

    prompt = *tokens(2, 5), None, None, i32([4, 4]), i32(5)
    step = *tokens(2, 1), *past(2, 4), i32([4, 4]), i32(5)
    chunk = *tokens(1, 3), *past(1, 4), i32([6]), i32(7)
    for given in (prompt, step, chunk):
        batch, count, total = *given[0].shape[:2], int(given[6])
        yield group(*given)
        yield group(*given, COS, SIN, do_rotary=1, scale=0.1)
        yield group(*given, COS, SIN, do_rotary=1, rotary_interleaved=1, local_window_size=2)
        yield group(*given, softcap=2.0)
        yield group(*given, smooth_softmax=1)
        yield group(*given, None, None, None, floats(batch, 1, count, total), floats(4))
    yield group(*step, COS, SIN, i64([[7], [2]]), do_rotary=1)
    yield group(floats(2, 5, 128), None, None, *prompt[3:], COS, SIN, do_rotary=1)


def few_bits():
    for bits, size in [(4, 64), (4, 40), (8, 48), (2, 64)]:
        blocks = -(-size // 16)
        codes, scales = (
            integers(0, 256, 5, blocks, 2 * bits, dtype=np.uint8),
            floats(5, blocks) / 2**bits,
        )
        zeros = integers(0, 256, 5, -(-blocks * bits // 8), dtype=np.uint8)
        product = partial(
            node, "MatMulNBits", floats(2, 3, size), codes, K=size, N=5, bits=bits, block_size=16
        )
        yield product(scales)
        yield product(scales.ravel(), zeros.ravel(), None, floats(5))
        if bits == 4:
            yield product(scales, floats(5, blocks))
            yield product(scales, None, integers(0, blocks, size, dtype=np.int32))


def quantised():
    a, b = integers(0, 256, 2, 2, 4, 6, 6, dtype=np.uint8)
    matrix, zero, columns = (
        integers(0, 256, 6, 5, dtype=np.uint8),
        np.uint8(120),
        np.abs(floats(5)) / 99,
    )
    first, second, result = (a, f32(0.0213), zero), (b, f32(0.0371), zero), (f32(0.0517), zero)
    yield node("QLinearAdd", *first, *second, *result)
    # Results are in 65ths of a step, so none is near a tie, which float error would decide.
    yield node("QLinearMul", *first, *second, f32(0.0213 * 0.0371 * 65), zero)
    yield node("QLinearSigmoid", *first, f32(1 / 256), np.uint8(0))
    yield node("QLinearLeakyRelu", *first, *result, alpha=0.2)
    yield node("QLinearSoftmax", *first, f32(1 / 256), np.uint8(0), opset=13, axis=-1)
    yield node("QLinearConcat", *result, *first, *second, axis=1)
    for last in (0, 1):
        yield node("QLinearGlobalAveragePool", *first, *result, channels_last=last)
        yield node("QLinearAveragePool", *first, *result, kernel_shape=[2, 2], channels_last=last)
    gemm = (
        a[0, 0],
        f32(0.02),
        zero,
        matrix,
        columns,
        np.full(5, zero),
        integers(-99, 99, 5, dtype=np.int32),
    )
    yield node("QGemm", *gemm, alpha=0.5)
    yield node("QGemm", *gemm, *result)
    yield node(
        "MatMulIntegerToFloat", a, matrix, f32(0.02), columns, zero, np.full(5, zero), floats(5)
    )
    yield node("DynamicQuantizeMatMul", floats(3, 6), matrix, f32(0.01), zero, floats(5))
    yield node("QLinearWhere", a > b, *first, *second, *result)
    projection = integers(0, 128, 6, 12, dtype=np.uint8), floats(12), f32(0.01), f32(0.003)
    yield node("QAttention", a[0], *projection, i32([6, 4, 1, 6]), zero, np.uint8(64), num_heads=2)
    table, rows = integers(0, 256, 5, 24, dtype=np.uint8), i64([[4, -1], [0, 9]])
    for bits, blocks in ((4, 3), (8, 2)):
        lookup = partial(
            node, "GatherBlockQuantized", table, rows, floats(5, blocks), bits=bits, block_size=16
        )
        yield lookup()
        yield lookup(table[:, :2])
    nibbles = (table % 16).astype(numpy_dtype("int4"))
    yield node("GatherBlockQuantized", nibbles, rows, floats(5, 2), nibbles[:, :2], block_size=16)
    yield node("QuantizeLinear", X, f32(0.001), np.int16(3))
    yield node("DequantizeLinear", *first)


FLOATING = [*layers(), *attention(), *grouped(), *few_bits()]


@pytest.mark.parametrize("node", [*FLOATING, *quantised()], ids=str)
def test_matches_onnx_runtime(node):
    node.assert_gives(node.in_onnx_runtime())


@pytest.mark.parametrize("node", FLOATING, ids=str)
def test_gradients(node):
    node.assert_gradients()


def test_quantised_lstm_is_as_close_as_onnx_runtimes_rounding_of_activations_allows():
    w, r = (integers(-60, 60, 2, size, 12, dtype=np.int8) for size in (16, 3))
    scales = f32([0.004, 0.007]), np.zeros(2, np.int8)
    inputs = X, w, r, floats(2, 24), None, None, None, None, *scales, *scales
    lstm = node("DynamicQuantizeLSTM", *inputs, hidden_size=3, direction="bidirectional", outputs=3)
    lstm.assert_gives(lstm.in_onnx_runtime(), tolerance=0.01)


def test_sequences_of_different_lengths_share_one_cache():
    inputs = floats(2, 1, 64), *floats(2, 2, 1, 32), *floats(2, 2, 2, 8, 16), i32([5, 2]), i32(6)
    step = node(
        "GroupQueryAttention",
        *inputs,
        COS,
        SIN,
        num_heads=4,
        kv_num_heads=2,
        do_rotary=1,
        outputs=3,
    )
    (y, *caches), (expected, *expected_caches) = step.run(), step.in_onnx_runtime()
    np.testing.assert_allclose(y, expected, atol=2e-5)
    for (cache, wanted), (row, length) in product(
        zip(caches, expected_caches, strict=True), enumerate((6, 3))
    ):
        assert cache.shape == wanted.shape
        np.testing.assert_allclose(cache[row, :, :length], wanted[row, :, :length], atol=2e-5)
