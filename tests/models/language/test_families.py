"""Every family that ONNX Runtime GenAI's builder exports for a CPU, against ONNX Runtime."""

from itertools import product

import numpy as np
import pytest
import torch
import transformers

import tynx
from support.decoders import Loop, head_sizes, oracle
from support.language_families import FAMILIES, build
from tynx_onnx._language.model import LanguageModel

PROMPT = [5, 17, 200, 9, 9, 31, 77, 120, 8]
LATER = [[44], [3], [250], [18], [61]]
WHISPER = "WhisperForConditionalGeneration"
GEMMA_EXPERTS = "Gemma4ForConditionalGeneration"
DECODERS = [family for family in FAMILIES if family not in (WHISPER, GEMMA_EXPERTS)]
# The file lets 4-bit products round their activations to 8 bits, which the runtimes do unalike.
TOLERANCES = {"fp32": 1e-4, "int4": 5e-2}

# The others' 4-bit files have no operator that these lack.
PACKED = ["LlamaForCausalLM", "GptOssForCausalLM", "Qwen3_5MoeForConditionalGeneration"]
CASES = [*product(DECODERS, ["fp32"]), *product(PACKED, ["int4"])]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("families")


def error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_same_logits(ours, theirs, precision):
    for tokens in (PROMPT, *LATER):
        assert error(ours(tokens)["logits"], theirs(tokens)["logits"]) < TOLERANCES[precision]


@pytest.mark.parametrize(("family", "precision"), CASES)
def test_a_prompt_and_later_tokens(root, family, precision):
    folder = build(family, precision, root)
    path, sizes = folder / "model.onnx", head_sizes(folder)
    assert_same_logits(Loop(tynx.Session(path), sizes), Loop(oracle(path), sizes), precision)

    model = LanguageModel(folder)
    expected = Loop(oracle(path), sizes)(PROMPT)["logits"]
    assert error(model([PROMPT]).numpy(), expected) < TOLERANCES[precision]
    if precision == "fp32":
        generated = list(model.generate(PROMPT, 8, stop_tokens=()))
        text = PROMPT + generated
        whole = [Loop(oracle(path), sizes)(text[:n])["logits"] for n in range(9, 17)]
        assert generated == [logits[0, -1].argmax() for logits in whole]


def test_experts_that_onnx_runtime_cannot_run_on_a_cpu_match_transformers(root):
    folder = build(GEMMA_EXPERTS, "fp32", root)
    original = transformers.Gemma4ForConditionalGeneration.from_pretrained(
        root / f"{GEMMA_EXPERTS}-source"
    )
    text = [*PROMPT, *(token for (token,) in LATER)]
    expected = original(torch.tensor([text])).logits.detach().numpy()
    loop = Loop(tynx.Session(folder / "model.onnx"), head_sizes(folder))
    logits = np.concatenate([loop(tokens)["logits"] for tokens in (PROMPT, *LATER)], 1)
    assert error(logits, expected) < TOLERANCES["fp32"]


@pytest.mark.parametrize("precision", TOLERANCES)
def test_whisper(root, precision):
    folder = build(WHISPER, precision, root)
    audio = {"audio_features": np.random.default_rng(0).normal(size=(1, 80, 3000)).astype("f4")}
    encoder = tynx.Session(folder / "encoder.onnx")
    expected = oracle(folder / "encoder.onnx").run(None, audio)
    for ours, theirs in zip(encoder.run(None, audio), expected, strict=True):
        assert error(ours, theirs) < TOLERANCES[precision]
    heard = {
        n.replace("present", "past"): x for n, x in zip(encoder.outputs, expected, strict=True)
    }
    path = folder / "decoder.onnx"
    assert_same_logits(
        Loop(tynx.Session(path), fixed=heard), Loop(oracle(path), fixed=heard), precision
    )
