"""What each runtime does in the language benchmark. Each function runs in a new process."""

from __future__ import annotations

import json
import os
import resource
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import peak_memory

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS, STEP_TOKENS = 64, 256
CORES = len(os.sched_getaffinity(0))

Figures = dict[str, Any]


def _tokens(count: int) -> list[int]:
    return list(np.random.default_rng(count).integers(100, 40_000, count).tolist())


def _timed(generate: Callable[[list[int]], Iterator[int]], length: int) -> Figures:
    """A short text warms the runtime up, so the timed one has lengths that it has not seen."""
    list(islice(generate(_tokens(9)), 4))
    stream, start = generate(_tokens(length)), time.perf_counter()
    tokens, first = [next(stream)], time.perf_counter()
    tokens += islice(stream, NEW_TOKENS)
    token = (time.perf_counter() - first) / NEW_TOKENS
    return {"prompt": first - start, "token": token, "memory": peak_memory(), "tokens": tokens}


def tynx_generate(folder: Path, length: int) -> Figures:
    import tynx

    model = tynx.onnx.LanguageModel(folder)
    return _timed(lambda prompt: model.generate(prompt, NEW_TOKENS + 1, stop_tokens=()), length)


def genai(folder: Path, length: int) -> Figures:
    import onnxruntime_genai as og

    config = og.Config(str(folder))
    threads = {"session_options": {"intra_op_num_threads": CORES}}
    config.overlay(json.dumps({"model": {"decoder": threads}}))
    model = og.Model(config)

    def generate(prompt: list[int]) -> Iterator[int]:
        settings, longest = og.GeneratorParams(model), len(prompt) + NEW_TOKENS + 2
        settings.set_search_options(max_length=longest, min_length=longest)
        generator = og.Generator(model, settings)
        generator.append_tokens(prompt)
        while True:
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    return _timed(generate, length)


def _fed_back(session: Any, folder: Path, length: int) -> Figures:
    decoder = json.loads((folder / "genai_config.json").read_bytes())["model"]["decoder"]
    empty = np.zeros((1, decoder["num_key_value_heads"], 0, decoder["head_size"]), np.float32)
    presents = [each.name for each in session.get_outputs()[1:]]
    pasts, firsts = [name.replace("present", "past_key_values") for name in presents], []

    def generate(new: list[int]) -> Iterator[int]:
        cache, total = [empty] * len(pasts), 0
        while True:
            total += len(new)
            feed = {"input_ids": np.array([new]), "attention_mask": np.ones((1, total), np.int64)}
            logits, *cache = session.run(None, feed | dict(zip(pasts, cache, strict=True)))
            if total == len(new):
                firsts.append(logits[0, -16:].copy())
            new = [int(logits[0, -1].argmax())]
            yield new[0]

    return _timed(generate, length) | {"logits": firsts[-1]}


def tynx_run(folder: Path, length: int) -> Figures:
    import tynx

    return _fed_back(tynx.Session(folder / "model.onnx"), folder, length)


def onnxruntime_run(folder: Path, length: int) -> Figures:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    return _fed_back(onnxruntime.InferenceSession(folder / "model.onnx", options), folder, length)


def llama_bench(program: Path, model: Path, length: int, times_prompt: bool) -> Figures:
    def seconds(*test: object) -> float:
        command = [program, "-m", model, "-t", CORES, "-r", 1, "-o", "json", *test]
        output = subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout
        return float(json.loads(output)[0]["avg_ns"]) / 1e9

    figures = {"token": seconds("-p", 0, "-n", NEW_TOKENS, "-d", length) / NEW_TOKENS}
    figures |= {"prompt": seconds("-p", length, "-n", 0)} if times_prompt else {}
    return figures | {"memory": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024}


def plain_read(size: int) -> Figures:
    """How long all cores take to read this many bytes."""
    random, passes = np.random.default_rng(0), max(2_000_000_000 // size, 2)
    parts = [random.integers(2**31, size=size // CORES // 4, dtype="i4") for _ in range(CORES)]
    with ThreadPoolExecutor(CORES) as pool:
        start = time.perf_counter()
        list(pool.map(lambda part: [part.max() for _ in range(passes)], parts))
        return {"token": (time.perf_counter() - start) / passes}


def _steps(step: Callable[[], float]) -> Figures:
    losses, times = [step()], []
    for _ in range(3):
        start = time.perf_counter()
        losses.append(step())
        times.append(time.perf_counter() - start)
    return {"step": statistics.median(times), "memory": peak_memory(), "losses": losses}


def _adapted(folder: Path) -> tuple[Any, Any]:
    import warnings

    import tynx

    with warnings.catch_warnings(action="ignore"):
        model = tynx.onnx.LanguageModel(folder, trainable="auto")
    tynx.lora.add(model, "attn", "mlp", rank=8)
    return model, tynx.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-3)


def tynx_step(folder: Path) -> Figures:
    import tynx

    (model, optimizer), ids = _adapted(folder), tynx.tensor([_tokens(STEP_TOKENS + 1)])

    @tynx.compile(fullgraph=True)
    def step(ids: tynx.Tensor) -> tynx.Tensor:
        optimizer.zero_grad()
        loss = tynx.nn.functional.cross_entropy(model(ids[:, :-1])[0], ids[0, 1:])
        loss.backward()
        optimizer.step()
        return loss

    return _steps(lambda: float(step(ids).item()))


def finetune_step(folder: Path) -> Figures:
    """The step of `tynx finetune`, which never holds all the logits."""
    from tynx_onnx._language.examples import Example
    from tynx_onnx._language.loss import AnswerLoss

    model, optimizer = _adapted(folder)
    loss, batch = (
        AnswerLoss(model),
        [Example(_tokens(STEP_TOKENS + 1), [False] + [True] * STEP_TOKENS)],
    )

    def step() -> float:
        optimizer.zero_grad()
        mean = loss(batch)
        optimizer.step()
        return mean

    return _steps(step)


def peft_step() -> Figures:
    import torch  # isort: skip
    import peft
    import transformers

    transformers.utils.logging.disable_progress_bar()
    base = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear"))
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.Adam(trained, 1e-3, fused=True)
    ids = torch.tensor([_tokens(STEP_TOKENS + 1)])

    def step() -> float:
        optimizer.zero_grad()
        logits = model(ids[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits[0], ids[0, 1:])
        loss.backward()
        optimizer.step()
        return float(loss.item())

    return _steps(step)
