"""The operators that today's language models are exported with, against ONNX Runtime."""

from functools import partial
from itertools import product

import numpy as np
import onnxruntime
import pytest

import tynx
from support.single_nodes import MICROSOFT, Node, assert_close, floats, i32, i64, integers

ANGLES = floats(40, 8)
COS, SIN = np.cos(ANGLES), np.sin(ANGLES)


def node(op_type, *inputs, **settings):
    return Node(op_type, 1, *inputs, domain=MICROSOFT, **settings)


def unit(*shape):
    x = floats(*shape)
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def tokens(batch, count):
    return floats(batch, count, 64), floats(batch, count, 32), floats(batch, count, 32)


group = partial(node, "GroupQueryAttention", num_heads=4, kv_num_heads=2, outputs=3)


def attention():
    prompt = *tokens(2, 4), None, None, i32([3, 3]), i32(4)
    yield group(*prompt, COS, SIN, i64([[1, 1, 2, 6], [4, 0, 2, 9]]), do_rotary=1)
    nothing = floats(1, 0, 32)
    for count, total in ((3, 3), (1, 5), (2, 5)):
        cache = *floats(2, 1, 2, total, 16), i32([total - 1]), i32(total)
        yield group(floats(1, count, 64), nothing, nothing, *cache)
        yield group(floats(1, count, 64), nothing, nothing, *cache, COS, SIN, do_rotary=1)
    yield node(
        "Attention", floats(2, 3, 8), floats(8, 24), floats(24), num_heads=2, rotary_embedding_dim=0
    )
    turn = partial(node, "MRotaryEmbedding", mrope_section=[4, 2, 2])
    positions = integers(0, 40, 3, 2, 5)
    for layout in (0, 1):
        yield turn(floats(2, 5, 32), positions, COS, SIN, mrope_layout=layout, num_heads=2)
        yield turn(floats(2, 3, 5, 16), positions, COS, SIN, mrope_layout=layout, interleaved=1)
    yield turn(
        floats(2, 5, 64), positions, COS, SIN, num_heads=2, rotary_embedding_dim=16, scale=0.5
    )


def states():
    conv = partial(node, "CausalConvWithState", outputs=2)
    yield conv(floats(2, 4, 5), floats(4, 1, 3))
    yield conv(floats(2, 4, 1), floats(4, 1, 3), floats(4), floats(2, 4, 2), activation="silu")
    yield conv(
        floats(2, 5, 2, 2), floats(4, 1, 3), None, floats(2, 4, 2, 2), channels_last=1, dilation=2
    )

    def linear(length, queries=2, keys=2, heads=2, fades=1, rule="gated_delta"):
        return node(
            "LinearAttention",
            floats(2, length, queries * 4),
            unit(2, length, keys, 4).reshape(2, length, -1),
            floats(2, length, heads * 3),
            floats(2, heads, 4, 3),
            -np.abs(floats(2, length, heads * fades)) / 4 if "gated" in rule else None,
            np.abs(floats(2, length, heads)).clip(0, 1) if "delta" in rule else None,
            q_num_heads=queries,
            kv_num_heads=heads,
            update_rule=rule,
            outputs=2,
        )

    for length, rule in product((1, 5), ("linear", "gated", "delta", "gated_delta")):
        yield linear(length, rule=rule)
    yield linear(70)
    yield linear(3, fades=4)
    yield linear(3, queries=4)
    yield linear(3, heads=4)
    yield linear(3, keys=4, heads=4)

    net = partial(node, "GatedDeltaNet", outputs=2)
    q, k, v, state = floats(2, 3, 2, 4), unit(2, 3, 2, 4), floats(2, 3, 4, 5), floats(2, 4, 5, 4)
    decay, beta = -np.abs(floats(2, 3, 4)), np.abs(floats(2, 3, 4)).clip(0, 1)
    yield net(q, k, v, None, decay, beta)
    fused = {"qk_l2_norm": 1, "beta_activation": "sigmoid"}
    for kind in ("softplus", "sigmoid"):
        gates = decay, beta, state, floats(4), floats(4)
        yield net(q, k * 3, v, None, *gates, gate_activation=kind, **fused)
    flat = [x.reshape(6, *x.shape[2:]) for x in (q, k, v, decay, beta)]
    yield net(*flat[:3], None, *flat[3:], state, scale=0.3)
    yield net(*flat[:3], i32([0, 2, 6]), *flat[3:], state)
    yield net(
        *flat[:3],
        None,
        floats(6, 4, 4),
        flat[4],
        state,
        floats(4),
        floats(16),
        gate_activation="kda",
    )
    yield net(floats(6, 36), None, None, None, *flat[3:], state, **fused)

    yield node(
        "LinearAttentionGate", floats(2, 3, 4), floats(4), floats(4), floats(2, 3, 4), outputs=2
    )
    yield node("GatedRMSNorm", floats(2, 3, 8), floats(4), floats(2, 3, 8))
    yield node(
        "GatedRMSNorm", floats(3, 8), floats(8), floats(3, 8), activation="sigmoid", epsilon=0.1
    )
    yield node("GatedAdd", floats(2, 3, 8), floats(2, 3, 8), floats(2, 3, 1))


SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
LIMITED = {**SWIGLU, "activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}


def experts():
    def mixture(x, width, **settings):
        weights = floats(4, width, 8) / 3, floats(4, width), floats(4, 8, 6) / 3, floats(4, 8)
        return node("MoE", x, floats(x.size // 8, 4), *weights, **settings)

    for kind in ("relu", "gelu", "silu", "identity"):
        yield mixture(floats(5, 8), 6, activation_type=kind, k=2, normalize_routing_weights=1)
    yield mixture(floats(5, 8), 6)
    yield mixture(floats(2, 3, 8), 12, k=2, **SWIGLU)
    yield mixture(floats(1, 8), 12, k=3, normalize_routing_weights=1, **LIMITED)


def packed_experts():
    def mixture(bits, block, has_zeros=False, weights=None, **settings):
        layers, zeros = [], []
        for rows in (128, 64):
            groups = (rows, 64 // block) if block else (rows,)
            codes = integers(0, 256, 4, rows, 8 * bits, dtype=np.uint8)
            layers += [codes, floats(4, *groups) / 2**bits / 4, floats(4, rows)]
            zeros += [integers(0, 256, 4, *groups[:-1], groups[-1] * bits // 8, dtype=np.uint8)]
        rest = None, None, None, *(zeros if has_zeros else (None, None)), None, weights
        settings = {"k": 2, "normalize_routing_weights": 1, **LIMITED, **settings}
        settings |= {"expert_weight_bits": bits} | ({"block_size": block} if block else {})
        return node("QMoE", floats(5, 64), floats(5, 4), *layers, *rest, **settings)

    yield from (mixture(4, block, zeros) for block, zeros in product((0, 16, 32), (False, True)))
    yield mixture(8, 0)
    yield mixture(2, 16)
    yield mixture(4, 32, normalize_routing_weights=0)
    yield mixture(4, 32, weights=np.abs(floats(5, 4)))
    yield mixture(4, 32, weights=np.abs(floats(5, 4)), normalize_routing_weights=0)


FLOATING = [*attention(), *states(), *experts()]
PACKED = list(packed_experts())


@pytest.mark.parametrize("node", [*FLOATING, *PACKED], ids=str)
def test_matches_onnx_runtime(node):
    node.assert_gives(node.in_onnx_runtime())


@pytest.mark.parametrize("node", [*FLOATING[::2], PACKED[2]], ids=str)
def test_gradients(node):
    node.assert_gradients()


def test_experts_give_the_same_inside_a_compiled_function():
    mixture = FLOATING[-2]
    model, feed = mixture.model()
    session = tynx.Session(model)
    compiled = tynx.compile(lambda *inputs: session(*inputs), fullgraph=True)
    result = compiled(*map(tynx.tensor, feed.values()))
    assert_close([result.numpy()], mixture.in_onnx_runtime())


def test_linear_attention_is_stable_when_a_token_repeats():
    keys = np.tile(unit(1, 1, 8), (1, 64, 1))
    gates = np.zeros((1, 64, 1), np.float32), np.full((1, 64, 1), 0.99, np.float32)
    heads = {"q_num_heads": 1, "kv_num_heads": 1}
    repeated = node(
        "LinearAttention", keys, keys, floats(1, 64, 8), None, *gates, outputs=2, **heads
    )
    repeated.assert_gives(repeated.in_onnx_runtime())


@pytest.mark.parametrize("capacity", [3, 5])
def test_a_sliding_cache_holds_what_onnx_runtimes_does(capacity):
    caches, total = list(np.zeros((2, 1, 2, capacity, 16), np.float32)), 0
    for count in (2, 1, 1, 7, 1, 1, 2, 1):
        total += count
        given = *tokens(1, count), *caches, i32([total - 1]), i32(total), COS, SIN, None
        window = {"local_window_size": 3, "sliding_window_cache": 1, "do_rotary": 1}
        step = group(*given, floats(1, 1, count, total), **window)
        (y, *caches), (expected, *expected_caches) = step.run(), step.in_onnx_runtime()
        stride = capacity - 2
        held = total - stride * -(-max(total - capacity, 0) // stride)
        assert_close([y], [expected])
        assert_close([x[:, :, :held] for x in caches], [x[:, :, :held] for x in expected_caches])


def test_a_sliding_cache_smaller_than_its_window_is_refused():
    given = *tokens(1, 2), *floats(2, 1, 2, 0, 16), i32([1]), i32(2)
    with pytest.raises(ValueError, match="room for local_window_size, 3"):
        group(*given, local_window_size=3, sliding_window_cache=1).run()


@pytest.mark.parametrize("lengths", [[3], [6, 3]])
def test_a_padded_sequence_takes_its_new_token_after_its_last_one(lengths):
    batch = len(lengths)
    given = *tokens(batch, 1), *floats(2, batch, 2, 5, 16), i32(lengths) - 1, i32(6), COS, SIN
    step = group(*given, do_rotary=1)
    for fed in (None, 1):
        (y, keys, _), (expected, expected_keys, _) = step.run(fed), step.in_onnx_runtime()
        assert_close([y, keys[:, :, :3]], [expected, expected_keys[:, :, :3]])


def test_chunks_may_be_padded():
    given = *tokens(2, 3), *floats(2, 2, 2, 8, 16), i32([5, 2]), i32(8), COS, SIN, *[None] * 7
    step = group(*given, i32([3, 1]), do_rotary=1)
    (y, keys, _), (expected, expected_keys, _) = step.run(), step.in_onnx_runtime()
    assert_close(
        [y[0], y[1, :1], keys[0, :, :6]], [expected[0], expected[1, :1], expected_keys[0, :, :6]]
    )


@pytest.mark.parametrize(("count", "total"), [(40, 40), (1, 37)])
def test_sparse_attention(count, total):
    rows = i32([[0, 1, 3, 5, 8], [0, 1, 3, 6, 9]])
    columns = i32([[0, 0, 1, 1, 2, 1, 2, 3, -1], [0, 0, 1, 0, 1, 2, 0, 2, 3]])
    given = *tokens(1, count), *floats(2, 1, 2, 64, 16), rows, columns, i32(total), i32([total])
    heads = {"num_heads": 4, "kv_num_heads": 2, "sparse_block_size": 16, "do_rotary": 1}
    sparse = node("SparseAttention", *given, COS, SIN, outputs=3, **heads)
    results = sparse.run()

    model, feed = sparse.model()
    session = onnxruntime.InferenceSession(model.SerializeToString())
    binding = session.io_binding()  # Its kernel writes to the past in place.
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in feed.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    binding.bind_ortvalue_output("y1", values["x3"])
    binding.bind_ortvalue_output("y2", values["x4"])
    session.run_with_iobinding(binding)
    assert_close(results, binding.copy_outputs_to_cpu())
