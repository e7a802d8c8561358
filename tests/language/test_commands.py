"""`tynx generate`, and `tynx finetune` on a language model's folder."""

import io
import json

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

import tynx
from support.command_line import refusal, succeeds, tynx_command
from support.decoders import Loop, oracle
from support.tiny_language_models import END, HEAD, add_tokenizer, genai_folder, optimum_folder
from tynx_onnx._commands import language_tuning
from tynx_onnx._language import loss
from tynx_onnx._language.model import LanguageModel

FACTS = {"Sky?": "teal", "Cat?": "Zoë"}
QUICKLY = "--lr", 0.02, "--epochs", 50


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return add_tokenizer(genai_folder(tmp_path_factory.mktemp("packed"), packed=True))


@pytest.fixture
def facts(tmp_path):
    lines = [json.dumps({"prompt": asked, "completion": told}) for asked, told in FACTS.items()]
    (tmp_path / "facts.jsonl").write_text("\n".join(lines))
    return tmp_path / "facts.jsonl"


def operators(folder):
    return [node.op_type for node in onnx.load(folder / "model.onnx").graph.node]


def test_generate_prints_the_answer_and_says_when_it_is_cut(packed):
    outcome = succeeds("generate", packed, "Hi", "-n", 6)
    assert outcome.out == "".join(LanguageModel(packed).chat("Hi", 6)) + "\n"
    assert "stopped after 6 tokens" in outcome.err


def test_a_chat_gives_each_turn_those_before_it(packed, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n\ntwo\n"))
    prompts, generate = [], LanguageModel.generate

    def recording(self, ids, *args, **options):
        prompts.append(self.decode(ids))
        return generate(self, ids, *args, **options)

    monkeypatch.setattr(LanguageModel, "generate", recording)
    succeeds("generate", packed, "--system", "Be brief", "-n", 3)
    assert prompts[0] == "s:Be brief\nu:one\na:" and len(prompts) == 2
    assert prompts[1].startswith(prompts[0]) and prompts[1].endswith("\nu:two\na:")


def test_a_full_chat_forgets_its_oldest_turn(packed, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{'a' * 50}\n{'b' * 50}\n"))
    assert "forgets the oldest turn" in succeeds("generate", packed, "-n", 2).err


def test_generate_refuses_in_one_line(packed, tmp_path):
    assert "at most 96 tokens" in refusal("generate", packed, "x" * 200)
    assert "empty" in refusal("generate", packed, " ")
    assert "tokenizer.json" in refusal("generate", genai_folder(tmp_path), "Hi")
    assert "--top-p" in refusal("generate", packed, "Hi", "--top-p", 2)


def test_a_tuned_folder_is_still_4_bit_and_answers_in_both_runtimes(packed, facts, tmp_path):
    tuned = tmp_path / "tuned"
    outcome = succeeds("finetune", packed, facts, "-o", f"{tuned}/", *QUICKLY)
    assert "the loss is on 10 of their" in outcome.err and "epoch 50/50" in outcome.err
    assert {path.name for path in tmp_path.iterdir()} == {facts.name, "tuned", "tuned.curves.svg"}
    assert {path.name for path in tuned.iterdir()} == {path.name for path in packed.iterdir()}
    assert operators(tuned).count("MatMulNBits") == operators(packed).count("MatMulNBits")
    model = LanguageModel(tuned)
    for asked, told in FACTS.items():
        assert succeeds("generate", tuned, asked).out == f"{told}\n"
        loop = Loop(oracle(tuned / "model.onnx"), lambda name: HEAD)
        prompt = model.encode([{"role": "user", "content": asked}])
        assert loop.greedy(prompt, 5) == [*model.encode(told), END]

    succeeds("finetune", tuned, facts, "-o", tuned, "--overwrite", "--epochs", 1)
    assert succeeds("generate", tuned, "Sky?").out == "teal\n"


@pytest.mark.parametrize("form", ["with positions", "merged", "two files"])
def test_a_float_model_learns_plain_text_and_keeps_its_graph(tmp_path, form):
    folder = add_tokenizer(optimum_folder(tmp_path / "model", form), template=None)
    (tmp_path / "notes.txt").write_text("The moon is cheese.")
    succeeds("finetune", folder, tmp_path / "notes.txt", "-o", tmp_path / "tuned", *QUICKLY)
    assert succeeds("generate", tmp_path / "tuned", "The mo").out == "on is cheese.\n"
    assert not any(b"lora" in path.read_bytes() for path in (tmp_path / "tuned").rglob("*.onnx"))


def test_a_quantised_merged_decoder_is_tuned_in_both_branches(tmp_path):
    folder = add_tokenizer(optimum_folder(tmp_path / "model", "merged"), template=None)
    name = "onnx/decoder_model_merged.onnx"
    quantize_dynamic(folder / name, folder / name, extra_options={"EnableSubgraph": True})
    assert b"MatMulInteger" in (folder / name).read_bytes()
    (tmp_path / "notes.txt").write_text("The moon is cheese.")
    succeeds("finetune", folder, tmp_path / "notes.txt", "-o", tmp_path / "tuned", *QUICKLY)
    model = LanguageModel(tmp_path / "tuned")
    tokens = Loop(oracle(tmp_path / "tuned" / name)).greedy(model.encode("The mo"), 13)
    assert model.decode(tokens) == "on is cheese."


def test_an_interrupted_run_resumes_to_the_same_weights(packed, facts, tmp_path, monkeypatch):
    def command(name, *more):
        options = "--epochs", 4, "--batch-size", 1, *more
        return tynx_command("finetune", packed, facts, "-o", tmp_path / name, *options)

    assert command("whole").status == 0
    calls, original = iter(range(5)), loss.AnswerLoss.__call__

    def interrupted(self, examples):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return original(self, examples)

    with monkeypatch.context() as patch:
        patch.setattr(language_tuning.AnswerLoss, "__call__", interrupted)
        outcome = command("parts")
    assert outcome.status == 130 and "the same command resumes" in outcome.err
    assert "another rank" in command("parts", "--rank", 2).err
    outcome = command("parts")
    assert "epoch 3/4" in outcome.err and "epoch 2/4" not in outcome.err
    whole, parts = (LanguageModel(tmp_path / name)([[1, 2, 3]]) for name in ("whole", "parts"))
    np.testing.assert_allclose(whole.numpy(), parts.numpy(), atol=1e-5)


def test_finetune_refuses_before_it_trains(packed, facts, tmp_path):
    out = "-o", tmp_path / "tuned"
    assert "--overwrite" in refusal("finetune", packed, facts, "-o", packed)
    assert "expected a folder" in refusal("finetune", packed, facts, "-o", tmp_path / "x.onnx")
    assert "does not apply" in refusal("finetune", packed, facts, *out, "--new-head")
    facts.write_text(facts.read_text() + '\n\n{"prompt": "no answer"}\n')
    assert "line 4" in refusal("finetune", packed, facts, *out)
    assert list(tmp_path.iterdir()) == [facts]


@pytest.mark.filterwarnings("ignore:some weights")
def test_the_loss_in_parts_has_the_gradients_of_the_whole(packed, monkeypatch):
    monkeypatch.setattr(loss, "_TOKENS_AT_ONCE", 20)
    monkeypatch.setattr(loss, "_LOGITS_AT_ONCE", 4)
    model, random = LanguageModel(packed, trainable="auto"), np.random.default_rng(0)
    tynx.lora.add(model)
    adapters = [each for each in model.parameters() if each.requires_grad]
    for adapter in adapters:
        tynx.nn.init.normal_(adapter, std=0.1)
    examples = [
        loss.Example(random.integers(256, size=size).tolist(), [False] * 3 + [True] * (size - 3))
        for size in (5, 17, 9, 8)
    ]
    mean = loss.AnswerLoss(model)(examples)
    in_parts = [adapter.grad.numpy().copy() for adapter in adapters]

    model.zero_grad()
    logits = tynx.cat([model([tokens])[0, 2:-1] for tokens, _ in examples])
    targets = tynx.tensor([token for tokens, _ in examples for token in tokens[3:]])
    whole = tynx.nn.functional.cross_entropy(logits, targets)
    whole.backward()
    assert mean == pytest.approx(whole.item(), rel=1e-5)
    for gradient, adapter in zip(in_parts, adapters, strict=True):
        np.testing.assert_allclose(gradient, adapter.grad.numpy(), atol=1e-5)
