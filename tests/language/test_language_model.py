"""`LanguageModel`, against ONNX Runtime driven by hand."""

import copy
import json
from collections import Counter

import numpy as np
import pytest

import tynx
from support.decoders import Loop, oracle
from support.single_nodes import Node, floats
from support.tiny_language_models import (
    CONTEXT,
    END,
    HEAD,
    OPTIMUM_FORMS,
    START,
    VOCABULARY,
    add_tokenizer,
    genai_folder,
    optimum_folder,
)
from tynx_onnx._language import decoding
from tynx_onnx._language.model import LanguageModel
from tynx_onnx._language.sampling import Sampler

PROMPT = [5, 17, 200, 9, 9, 31, 77]
FORMS = ("genai", "4-bit", *OPTIMUM_FORMS)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {form: optimum_folder(tmp_path_factory.mktemp("lm"), form) for form in OPTIMUM_FORMS}
    made["genai"] = add_tokenizer(genai_folder(tmp_path_factory.mktemp("lm")))
    made["4-bit"] = add_tokenizer(genai_folder(tmp_path_factory.mktemp("lm"), packed=True))
    return made


def by_hand(folder):
    return Loop(oracle(folder / "model.onnx"), lambda name: HEAD)


def reference(folders, form):
    return by_hand(folders["with positions" if form in OPTIMUM_FORMS else form])


def greedy(model, prompt, count=8):
    return list(model.generate(prompt, count, stop_tokens=()))


@pytest.fixture
def tokens_read(monkeypatch):
    counts, run = [], decoding._Stepper.__call__

    def counting(self, tokens, cache):
        counts.append(len(tokens))
        return run(self, tokens, cache)

    monkeypatch.setattr(decoding._Stepper, "__call__", counting)
    return counts


@pytest.mark.parametrize("form", FORMS)
def test_greedy_tokens_are_onnx_runtimes_also_when_the_cache_is_reused(folders, form):
    model = LanguageModel(folders[form])
    first = greedy(model, PROMPT, 12)
    assert first == reference(folders, form).greedy(PROMPT, 12)
    assert len(set(first)) > 2
    for prompt in ([*PROMPT, *first, 3], [*PROMPT, *first[:5], 8, 1], PROMPT, [4]):
        assert greedy(model, prompt) == reference(folders, form).greedy(prompt, 8)


@pytest.mark.parametrize("form", ["genai", "4-bit"])
def test_a_cache_with_spare_room_grows_and_is_cut_back(folders, form, monkeypatch):
    monkeypatch.setattr(decoding, "_LEAST_ROOM", 8)
    model = LanguageModel(folders[form], backend="numpy")
    first = greedy(model, PROMPT, 12)
    assert first == reference(folders, form).greedy(PROMPT, 12)
    assert model._prepared.memory[3].room == 32
    for prompt in ([*PROMPT, *first, 3], [*PROMPT, *first[:5], 8], [4]):
        assert greedy(model, prompt) == reference(folders, form).greedy(prompt, 8)


@pytest.mark.parametrize("form", FORMS)
def test_a_batch_may_be_padded_on_either_side(folders, form):
    ids = np.array([PROMPT, [-1, -1, *PROMPT[2:]], [*PROMPT[:4], 0, 0, 0]])
    mask = ids > 0
    logits = LanguageModel(folders[form])(ids, attention_mask=mask).numpy()
    assert logits.shape == (3, len(PROMPT), VOCABULARY)
    for row, real, got in zip(ids, mask, logits, strict=True):
        expected = reference(folders, form)(row[real].tolist())["logits"][0]
        np.testing.assert_allclose(got[real], expected, atol=1e-4)


def test_a_later_turn_reads_only_its_new_tokens(folders, tokens_read):
    model = LanguageModel(folders["genai"])
    answer = greedy(model, PROMPT, 3)
    greedy(model, [*PROMPT, *answer, 1, 2], 2)
    greedy(model, [*PROMPT[:4], 6], 1)
    assert tokens_read == [7, 1, 1, 3, 1, 1]


def test_a_long_prompt_is_read_in_parts(folders, tokens_read, monkeypatch):
    monkeypatch.setattr(decoding, "_PROMPT_CHUNK", 3)
    tokens = greedy(LanguageModel(folders["genai"]), PROMPT, 2)
    assert (tokens, tokens_read) == (by_hand(folders["genai"]).greedy(PROMPT, 2), [3, 3, 1, 1])


def test_generations_may_interleave(folders):
    model, prompts = LanguageModel(folders["genai"]), ([*PROMPT, 1], [*PROMPT, 2])
    streams = [model.generate(prompt, 6, stop_tokens=()) for prompt in prompts]
    for prompt, tokens in zip(prompts, zip(*zip(*streams, strict=True), strict=True), strict=True):
        assert list(tokens) == by_hand(folders["genai"]).greedy(prompt, 6)


@pytest.mark.parametrize("trainable", [None, "auto"])
def test_it_takes_a_session_or_a_model(folders, trainable):
    model = LanguageModel(tynx.load(folders["genai"] / "model.onnx", trainable=trainable))
    assert model.context_length == CONTEXT
    assert greedy(model, tynx.tensor([PROMPT])) == by_hand(folders["genai"]).greedy(PROMPT, 8)
    with pytest.raises(ValueError, match="has no tokenizer"):
        model.encode("hello")


def test_generation_ends_before_a_stop_token_or_with_the_context(folders):
    model = LanguageModel(folders["genai"])
    tokens = greedy(model, PROMPT)
    assert model.stop_tokens == (END,)
    stopped = list(model.generate(PROMPT, stop_tokens=[tokens[3]]))
    assert stopped == tokens[: tokens.index(tokens[3])]
    assert len(greedy(model, [1] * (CONTEXT - 2), None)) == 3
    assert greedy(model, PROMPT, 0) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"input_ids": [1] * (CONTEXT + 1)},
            f"at most {CONTEXT} tokens, the model's context; got 97",
        ),
        ({"input_ids": []}, "one sequence"),
        ({"input_ids": [[1], [2]]}, "one sequence"),
        ({"input_ids": [VOCABULARY]}, "from 0 to 258, got 259"),
        ({"input_ids": [-1]}, "got -1"),
        ({"input_ids": "hello"}, "encode it first"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"top_k": -2}, "top_k"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(folders, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        LanguageModel(folders["genai"]).generate(**{"input_ids": PROMPT, **arguments})


def test_wrong_folders_are_named(folders, tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        LanguageModel(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="expected an ONNX file"):
        LanguageModel(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"no tokenizer\.json"):
        LanguageModel(folders["merged"]).chat("hello")
    with pytest.raises(ValueError, match="causal language model"):
        LanguageModel(tynx.Session(Node("Relu", 21, floats(2)).model()[0]))
    (tmp_path / "genai_config.json").write_text('{"model": {"decoder": {"filename": "../x.onnx"}}}')
    with pytest.raises(ValueError, match="a file in its folder"):
        LanguageModel(tmp_path)


def test_a_seed_fixes_the_draws(folders):
    model = LanguageModel(folders["genai"])
    draws = [list(model.generate(PROMPT, 10, temperature=1.0, seed=seed)) for seed in (1, 2, 1)]
    assert draws[0] == draws[2] != draws[1]
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}):
        assert list(model.generate(PROMPT, 8, temperature=5.0, stop_tokens=(), **narrow)) == greedy(
            model, PROMPT
        )


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1.0, None, 1.0, [1, 4, 2, 3]),
        (0.5, None, 1.0, [1, 16, 4, 9]),
        (1.0, 2, 1.0, [0, 4, 0, 3]),
        (1.0, None, 0.75, [0, 4, 2, 3]),
        (1.0, 3, 0.75, [0, 4, 0, 3]),
    ],
)
def test_draws_have_the_right_frequencies(temperature, top_k, top_p, weights):
    sampler, logits = Sampler([], temperature, top_k, top_p, 1.0, 0), np.log([1.0, 4, 2, 3])
    counts = Counter(sampler(logits) for _ in range(3000))
    assert set(counts) == set(np.flatnonzero(weights))
    np.testing.assert_allclose(
        [counts[i] / 3000 for i in range(4)], np.divide(weights, sum(weights)), atol=0.03
    )


def test_the_penalty_lowers_the_prompts_tokens_and_the_new_ones():
    sampler, logits = Sampler([0], 0.0, None, 1.0, 2.0, None), np.array([3.0, 2.0, 1.6, 0.0])
    assert [sampler(logits) for _ in range(3)] == [1, 2, 0]
    assert Sampler([0], 0.0, None, 1.0, 2.0, None)(np.array([-1.0, -1.5])) == 1


def test_gradients_match_finite_differences_in_onnx_runtime(folders, tmp_path):
    model = LanguageModel(folders["genai"], trainable="auto")
    weight = model.model.get_parameter("lm_head.weight")  # The embedding is tied to it.
    mixture = np.cos(np.arange(len(PROMPT) * VOCABULARY)).reshape(1, len(PROMPT), -1).astype("f4")
    (model([[0, *PROMPT]], [[0] + [1] * 7])[:, 1:] * tynx.tensor(mixture)).sum().backward()
    direction, sums = weight.grad / weight.grad.norm(), []
    for step in (1e-3, -2e-3):
        with tynx.no_grad():
            weight += step * direction
        model.save(tmp_path)
        sums.append((by_hand(tmp_path)(PROMPT)["logits"] * mixture).sum(dtype=np.float64))
    assert (sums[0] - sums[1]) / 2e-3 == pytest.approx(weight.grad.norm().item(), rel=1e-2)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("form", ["genai", "without positions"])
def test_recomputed_activations_give_the_same_gradients(folders, form, compiles, monkeypatch):
    def gradients():
        model = LanguageModel(folders[form], trainable="auto")
        (tynx.compile(model) if compiles else model)(
            tynx.tensor([PROMPT] * 2)
        ).sin().sum().backward()
        return model, [parameter.grad.numpy() for parameter in model.parameters()]

    _, kept = gradients()
    monkeypatch.setattr("tynx_onnx._language.model._TOKENS_KEPT", 4)
    model, recomputed = gradients()
    assert len(vars(model._network(False))["_parts"]) > 1
    for got, expected in zip(recomputed, kept, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.filterwarnings("ignore:some weights")
def test_adapters_train_and_are_saved_with_the_4_bit_weights(folders, tmp_path):
    tynx.manual_seed(0)
    model, answer = LanguageModel(folders["4-bit"], trainable="auto"), [11, 22, 33]
    assert greedy(model, PROMPT, 3) != answer
    tynx.lora.add(model)
    optimizer = tynx.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2)
    greedy(model, PROMPT, 1)  # This cache must not outlive the weights that made it.

    @tynx.compile(fullgraph=True)
    def step(ids):
        optimizer.zero_grad()
        logits = model(ids[:, :-1], tynx.ones_like(ids[:, :-1]))
        tynx.nn.functional.cross_entropy(logits[0, -3:], ids[0, -3:]).backward()
        optimizer.step()

    for _ in range(20):
        step(tynx.tensor([PROMPT + answer]))
    model.save(tmp_path / "tuned")
    expected = by_hand(tmp_path / "tuned").greedy(PROMPT, 12)
    assert expected[:3] == answer
    for tuned in (model, copy.deepcopy(model), LanguageModel(tmp_path / "tuned")):
        assert greedy(tuned, PROMPT, 12) == expected
    assert b"MatMulNBits" in (tmp_path / "tuned" / "model.onnx").read_bytes()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", ["genai", "4-bit", "merged", "two files"])
def test_a_saved_folder_has_the_same_files(folders, form, tmp_path):
    LanguageModel(folders[form]).save(tmp_path)
    written, given = (
        {p.relative_to(root) for p in root.rglob("*")} for root in (tmp_path, folders[form])
    )
    assert written == given
    assert greedy(LanguageModel(tmp_path), PROMPT) == reference(folders, form).greedy(PROMPT, 8)


def test_text_and_chats(folders):
    model, chat = LanguageModel(folders["genai"]), [{"role": "user", "content": "é?"}]
    assert model.decode(model.encode("naïve 日本")) == "naïve 日本"
    tokens = model.encode(chat)
    assert tokens == [
        START,
        *model.encode("u:é?"),
        END,
        *model.encode("\n"),
        START,
        *model.encode("a:"),
    ]
    whole = model.decode(model.generate(tokens, 20))
    assert "".join(model.chat("é?", 20)).rstrip("\ufffd") == whole.rstrip("\ufffd")
    assert list(model._tokenizer.pieces(model.encode("a日"))) == ["a", "日"]


@pytest.mark.parametrize(
    ("template", "outcome"),
    [
        ("{{ messages[0].__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('no system role') }}", "no system role"),
        ("{% for %}", "chat template fails"),
        (None, "expected a chat template"),
    ],
)
def test_a_template_is_sandboxed_and_its_errors_are_named(tmp_path, template, outcome):
    model = LanguageModel(add_tokenizer(genai_folder(tmp_path), template))
    with pytest.raises(ValueError, match=outcome):
        model.chat("hello")


def test_a_template_has_what_transformers_gives_it(tmp_path):
    folder = add_tokenizer(genai_folder(tmp_path))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}\n  {%- generation %}{{ m | tojson }}{% endgeneration %}"
        "{% break %}{% endfor %}"
    )
    model, message = LanguageModel(folder), {"role": "user", "content": "<é>"}
    assert model.decode(model.encode([message] * 2)) == json.dumps(message, ensure_ascii=False)
