"""GreedySearch, Sampling and BeamSearch around small decoders, beside ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper, numpy_helper, parser

import tynx
from support.single_nodes import MICROSOFT, Node, assert_close, f32, i32, run_in_onnx_runtime

WORDS = 11
RANDOM = np.random.default_rng(3)
WEIGHTS = {
    name: RANDOM.normal(0, 1, shape).astype(np.float32)
    for name, shape in {"embed": (WORDS, 4), "places": (20, 4), "head": (4, WORDS)}.items()
} | {"zero": np.array([0]), "one": np.array([1]), "two": np.array([2])}
PROMPTS = i32([[0, 3, 4], [7, 1, 2]])


def graph(text):
    result = parser.parse_graph(text)
    used = {name for node in result.node for name in node.input}
    result.initializer.extend(numpy_helper.from_array(WEIGHTS[n], n) for n in used & WEIGHTS.keys())
    return result


GPT = graph("""
decoder (int32[b,s] input_ids, int32[b,s] position_ids, int32[b,t] attention_mask,
         float[2,b,1,p,4] past_0) => (float[b,s,11] logits, float[2,b,1,t,4] present_0) {
    words = Gather(embed, input_ids)  spots = Gather(places, position_ids)  x = Add(words, spots)
    heads = Unsqueeze(x, one)  half = Unsqueeze(heads, zero)  pair = Concat<axis=0>(half, half)
    present_0 = Concat<axis=3>(past_0, pair)
    keys = ReduceMean<axes=[0,2], keepdims=0>(present_0)
    seen = Cast<to=1>(attention_mask)  column = Unsqueeze(seen, two)  masked = Mul(keys, column)
    context = ReduceMean<axes=[1]>(masked)  y = Add(x, context)  logits = MatMul(y, head)
}""")
CACHES = "float[b,1,{1},4] {0}_key_{2}_0, float[b,1,{1},4] {0}_value_{2}_0"
STEP = """
    x = Gather(embed, {ids})  heads = Unsqueeze(x, one)
    present_key_self_0 = Concat<axis=2>({past}heads)  present_value_self_0 = Neg(present_key_self_0)
    own = ReduceMean<axes=[2], keepdims=0>(present_key_self_0)
    other = ReduceMean<axes=[2], keepdims=0>({cross}_value_cross_0)
    y = Sum(x, own, other)  logits = MatMul(y, head)
"""


def encoder_and_decoder(kind, first_step=True):
    own, cross = CACHES.format("present", "t", "self"), CACHES.format("present", "e", "cross")
    source = "int32[b,e] encoder_input_ids, int32[b,e] encoder_attention_mask"
    encode, mask = "encoder_hidden_states = Gather(embed, encoder_input_ids)", ""
    if kind == "whisper":
        source, encode = (
            "float[b,e,4] encoder_input_ids",
            "encoder_hidden_states = Tanh(encoder_input_ids)",
        )
    else:
        mask = "int32[b,e] encoder_attention_mask,"
    encode += """ present_key_cross_0 = Unsqueeze(encoder_hidden_states, one)
        present_value_cross_0 = Neg(present_key_cross_0)"""
    encoder = f"encoder ({source}) => ({cross}) {{ {encode} }}"
    if first_step:
        encoder = f"""encoder ({source}, int32[b,s] decoder_input_ids)
            => (float[b,s,11] logits, float[b,e,4] encoder_hidden_states, {own}, {cross})
            {{ {encode} {STEP.format(ids="decoder_input_ids", past="", cross="present")} }}"""
    decoder = f"""decoder (int32[b,1] input_ids, {mask} {CACHES.format("past", "p", "self")},
        {CACHES.format("past", "e", "cross")}) => (float[b,1,11] logits, {own})
        {{ {STEP.format(ids="input_ids", past="past_key_self_0, ", cross="past")} }}"""
    return {"encoder": graph(encoder), "decoder": graph(decoder), "decoder_start_token_id": 2}


def search(op_type, *inputs, **attributes):
    attributes = {"decoder": GPT, "eos_token_id": 5, "pad_token_id": 0} | attributes
    node = Node(op_type, 1, *inputs, domain=MICROSOFT, **attributes)
    model, feed = node.model()
    model.opset_import[0].version = 17
    return model, feed


def assert_as_in_onnx_runtime(model, feed):
    assert_close(tynx.Session(model).run(None, feed), run_in_onnx_runtime(model, feed), 1e-4)


ALLOWED = i32(np.arange(WORDS) != 8)
FIRST = i32([np.arange(WORDS) % 2, np.arange(WORDS) < 4])


@pytest.mark.parametrize("eos", [1, 5, 9])
@pytest.mark.parametrize(("least", "penalty", "repeats"), [(0, 1, 0), (6, 1.7, 0), (0, 1, 2)])
def test_greedy_search(eos, least, penalty, repeats):
    inputs = PROMPTS, i32([12]), i32([least]), f32([penalty])
    for masks in ((), (ALLOWED, FIRST)):
        settings = {"eos_token_id": eos, "no_repeat_ngram_size": repeats}
        model, feed = search("GreedySearch", *inputs, *masks, **settings)
        (ours,), (theirs,) = tynx.Session(model).run(None, feed), run_in_onnx_runtime(model, feed)
        # Once every sequence has ended, ONNX Runtime leaves the rest of its output unwritten.
        written = np.flatnonzero(ours.any(0))[-1] + 2
        assert_close([ours[:, :written]], [theirs[:, :written]])


@pytest.mark.parametrize("eos", [1, 5, 9])
@pytest.mark.parametrize(
    ("early", "length_penalty", "penalty"), [(0, 1, 1), (1, 2, 1.5), (0, 0.5, 2)]
)
@pytest.mark.parametrize("kind", ["gpt", "t5", "t5 without a first step", "whisper"])
def test_beam_search(kind, early, length_penalty, penalty, eos):
    op_type, attributes = "BeamSearch", {"early_stopping": early, "eos_token_id": eos, "outputs": 2}
    inputs = [
        PROMPTS,
        i32([10]),
        i32([4]),
        i32([3]),
        i32([2]),
        f32([length_penalty]),
        f32([penalty]),
    ]
    if kind == "whisper":
        op_type, inputs[0] = "WhisperBeamSearch", WEIGHTS["embed"][PROMPTS]
        inputs += [ALLOWED, None, None, i32([[2, 6], [2, 7]])]
    if kind != "gpt":
        attributes |= encoder_and_decoder(kind, "without" not in kind)
        attributes["model_type"] = 1 + (kind == "whisper")
    assert_as_in_onnx_runtime(*search(op_type, *inputs, no_repeat_ngram_size=3, **attributes))


def test_beam_search_gives_each_steps_scores():
    inputs = PROMPTS, i32([6]), i32([6]), i32([2]), i32([1]), f32([1]), f32([1])
    assert_as_in_onnx_runtime(*search("BeamSearch", *inputs, outputs=3))


def test_sampling_draws_from_the_nucleus_as_onnx_runtime_does():
    inputs = PROMPTS[1:].repeat(4000, 0), i32([4]), i32([0]), f32([1]), *[None] * 4, i32([7])
    model, feed = search("Sampling", *inputs, top_p=0.8, temperature=9.0, min_tokens_to_keep=1)
    (ours,), (theirs,) = tynx.Session(model).run(None, feed), run_in_onnx_runtime(model, feed)
    shares = [np.bincount(each[:, 3], minlength=WORDS) / len(each) for each in (ours, theirs)]
    assert 1 < (shares[0] > 0).sum() == (shares[1] > 0).sum() < WORDS
    np.testing.assert_allclose(*shares, atol=0.035)
    np.testing.assert_array_equal(tynx.Session(model).run(None, feed)[0], ours)


def test_a_shared_cache_is_refused():
    decoder = type(GPT)()
    decoder.CopyFrom(GPT)
    decoder.input.append(helper.make_tensor_value_info("past_sequence_length", 6, [1]))
    model, feed = search("GreedySearch", PROMPTS, i32([5]), decoder=decoder)
    with pytest.raises(NotImplementedError, match="past_present_share_buffer"):
        tynx.Session(model).run(None, feed)
