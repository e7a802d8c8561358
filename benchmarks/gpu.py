"""The wgpu backend beside ONNX Runtime's WebGPU provider and PyTorch's CUDA.

The peer "torch" is float32 with TF32 off. "torch-half" is float16, channels last, as a CUDA graph;
in training it is autocast. "float32" is tynx on the original of a quantised file.

`python -m benchmarks.gpu [ROW ...]` needs `onnxruntime-ep-webgpu` and a CUDA build of PyTorch.
The models have random weights, so that it needs no network.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu_models import int8_path, make_feed, model_path, torch_model
from benchmarks.measure import Row, measure

# Where NVIDIA's and Mesa's drivers keep the kernels that they have compiled.
_DRIVER_CACHES = ("__GL_SHADER_DISK_CACHE_PATH", "MESA_SHADER_CACHE_DIR")


def _cuda(name: str) -> tuple[Any, Any]:
    import torch

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    return torch, torch_model(name).cuda()


def _webgpu_session(path: str) -> Any:
    # ONNX Runtime finds no card in a virtual machine without DRM nodes. This offers the provider
    # anyway, which then picks the fastest Vulkan adapter itself.
    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    runtime, provider = map(importlib.import_module, ("onnxruntime", "onnxruntime_ep_webgpu"))
    runtime.set_default_logger_severity(3)
    runtime.register_execution_provider_library("webgpu", provider.get_library_path())
    devices = [d for d in runtime.get_ep_devices() if d.ep_name == provider.get_ep_name()]
    if not devices:
        raise RuntimeError("ONNX Runtime's WebGPU provider found no GPU")
    options = runtime.SessionOptions()
    options.add_provider_for_devices(devices[:1], {})
    return runtime.InferenceSession(path, options)


def _half_graph(name: str, feed: dict[str, Any]) -> Callable[[], Any]:
    torch, model = _cuda(name)
    model.requires_grad_(False).half().to(memory_format=torch.channels_last)
    arrays = list(map(torch.from_numpy, feed.values()))
    inputs = [x.cuda() for x in arrays]

    def forward() -> Any:
        images = (
            x.to(torch.half, memory_format=torch.channels_last) if x.ndim == 4 else x
            for x in inputs
        )
        return model(*images).float()

    # Transformers reads a mask on the host, which a graph cannot. In a graph it makes a mask of its
    # own instead, which would rule the fused kernels out. None of these masks hides anything.
    attend = torch.nn.functional.scaled_dot_product_attention
    torch.nn.functional.scaled_dot_product_attention = lambda *heads, **how: attend(
        *heads, **how | {"attn_mask": None}
    )
    if name == "minilm":
        forward = lambda: model(inputs[0], None, inputs[2]).float()  # noqa: E731
    for _ in range(3):
        forward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = forward()

    def run() -> Any:
        for target, array in zip(inputs, arrays, strict=True):
            target.copy_(array)
        graph.replay()
        return result.cpu()

    return run


def infer(name: str, batch: int, runtime: str, **options: Any) -> Callable[[], Any]:
    feed = make_feed(name, batch)
    if runtime == "torch-half":
        return _half_graph(name, feed)
    if runtime == "torch":
        torch, model = _cuda(name)
        model.requires_grad_(False)
        return lambda: model(*(torch.from_numpy(x).cuda() for x in feed.values())).cpu()
    if runtime == "tynx":
        import tynx

        session = tynx.Session(model_path(name), backend="wgpu", **options)
    else:
        session = _webgpu_session(model_path(name))
    return lambda: session.run(None, feed)


def infer_int8(name: str, batch: int) -> Callable[[], Any]:
    import tynx

    session, feed = tynx.Session(int8_path(name), backend="wgpu"), make_feed(name, batch)
    return lambda: session.run(None, feed)


def train(name: str, batch: int, runtime: str, **options: Any) -> Callable[[], float]:
    """Upload a batch, then zero_grad, forward, loss, backward, Adam and `loss.item()`."""
    if runtime.startswith("torch"):
        library, model = _cuda(name)
        device, fused = "cuda", {"fused": True}
    else:
        library, device, fused = importlib.import_module("tynx"), "wgpu", {}
        library.set_default_backend(device)
        model = library.load(model_path(name), trainable="auto", backend=device)
    optimizer = library.optim.Adam(list(model.parameters()), lr=1e-5, **fused)
    feed, random = make_feed(name, batch), np.random.default_rng(1)
    targets = (
        np.roll(feed["input_ids"], -1).ravel() if name == "gpt2" else random.integers(4, size=batch)
    )
    arrays, mixed = [targets, *feed.values()], runtime == "torch-half"

    def step(labels: Any, *inputs: Any) -> Any:
        optimizer.zero_grad()
        with library.autocast("cuda", library.float16) if mixed else contextlib.nullcontext():
            result = model(*inputs)
            if result.ndim == 3:
                result = result.flatten(0, 1) if name == "gpt2" else result.mean(1)
            loss = library.nn.functional.cross_entropy(result, labels)
        loss.backward()
        optimizer.step()
        return loss

    run = library.compile(step, fullgraph=True, **options) if runtime == "tynx" else step
    return lambda: float(run(*(library.from_numpy(x).to(device) for x in arrays)).item())


def first_result(name: str, cache: str | None) -> Callable[[], Any]:
    """From before `import tynx`. With no `cache`, the driver starts with an empty one."""
    scratch = tempfile.TemporaryDirectory()
    os.environ.update(dict.fromkeys(_DRIVER_CACHES, cache or scratch.name))

    def load_and_run(keep_alive: object = scratch) -> Any:
        return infer(name, 1, "tynx")()

    return load_and_run


def memory_over_steps(steps: int = 10_000) -> str:
    """The whole card's memory by the driver's count, so nothing else may use the card."""
    import torch

    step, readings = train("resnet18", 2, "tynx"), []
    for done in range(1, steps + 1):
        step()
        if done in (100, steps // 2, steps):
            free, total = torch.cuda.mem_get_info()
            readings.append(f"{(total - free) / 2**20:.0f} MiB after {done} steps")
    return ", ".join(readings)


def token_times(folder: str, prompt: int = 256, count: int = 64) -> str:
    """The median token of a folder from GenAI's builder, at lengths that are new to the process."""
    import tynx

    tokens = tynx.onnx.LanguageModel(folder, backend="wgpu").generate(
        range(prompt), count, stop_tokens=()
    )
    generating = np.median(np.diff([time.perf_counter() for _ in tokens]))

    session = tynx.Session(f"{folder}/model.onnx", backend="wgpu")
    sizes = json.loads(Path(folder, "genai_config.json").read_text("utf-8"))["model"]["decoder"]
    names = [x.name for x in session.get_inputs() if x.name.startswith("past")]
    empty = np.zeros((1, sizes["num_key_value_heads"], 0, sizes["head_size"]), np.float32)
    ids, cache, clock = np.arange(prompt)[None], [empty] * len(names), []
    wanted = ["logits", *(name.replace("past_key_values", "present") for name in names)]
    for length in range(prompt, prompt + count):
        feed = {"input_ids": ids, "attention_mask": np.ones((1, length), np.int64)}
        logits, *cache = session.run(wanted, feed | dict(zip(names, cache, strict=True)))
        ids = logits[:, -1:].argmax(-1)
        clock.append(time.perf_counter())
    running = np.median(np.diff(clock))
    return f"a token: {generating * 1e3:.2f} ms generated, {running * 1e3:.2f} ms by Session.run"


def rows(warm_cache: str) -> list[Row]:
    def row(label: str, work: Any, name: str, batch: int, *others: str) -> Row:
        setups = {peer: partial(work, name, batch, peer) for peer in ("torch", *others)}
        return Row(label, partial(work, name, batch, "tynx"), setups, tolerance=1e-3)

    def half(label: str, work: Any, name: str, batch: int) -> Row:
        peers = {"torch-half": partial(work, name, batch, "torch-half")}
        ours = partial(work, name, batch, "tynx", precision="float16")
        return Row(f"half-{label}", ours, peers, tolerance=1e-2)

    def int8(name: str, batch: int) -> Row:
        original = {"float32": partial(infer, name, batch, "tynx")}
        return Row(
            f"int8-{name}-{batch}", partial(infer_int8, name, batch), original, tolerance=0.1
        )

    warm = [
        row("resnet18-1", infer, "resnet18", 1, "webgpu"),
        row("resnet18-32", infer, "resnet18", 32, "webgpu"),
        row("minilm-32", infer, "minilm", 32, "webgpu"),
        row("encoder-4096", infer, "encoder", 2),
        row("encoder-32768", infer, "long-encoder", 1),
        row("vit-32", infer, "vit", 32),
        row("step-resnet18-32", train, "resnet18", 32),
        row("step-minilm-32", train, "minilm", 32),
        row("step-gpt2-8", train, "gpt2", 8),
        half("resnet18-1", infer, "resnet18", 1),
        half("resnet18-32", infer, "resnet18", 32),
        half("minilm-32", infer, "minilm", 32),
        half("vit-32", infer, "vit", 32),
        half("step-gpt2-8", train, "gpt2", 8),
        int8("resnet18", 32),
        int8("minilm", 32),
    ]
    first = [
        Row(f"{state}-{name}", partial(first_result, name, cache), {}, "cold")
        for name in ("resnet18", "minilm")
        for state, cache in (("cold", None), ("warm", warm_cache))
    ]
    return warm + first


def without(skipped: list[str], row: Row) -> Row:
    return replace(row, peers={k: setup for k, setup in row.peers.items() if k not in skipped})


def report(row: Row, rounds: int) -> str:
    """Our time, and its ratio to each peer's."""
    figures = measure(row, rounds)
    ours = figures.pop("tynx")
    parts = [f"{row.name:<22}{ours * 1e3:9.2f} ms"]
    parts += [
        f"{ours / theirs:5.2f} of {peer} ({theirs * 1e3:.2f} ms)"
        for peer, theirs in figures.items()
    ]
    return "  ".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("rows", nargs="*", default=["*"], help="names or globs; default: all")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each runtime gets")
    parser.add_argument("--skip", action="append", default=[], metavar="PEER", help="omit a peer")
    parser.add_argument("--memory", action="store_true", help="only watch memory over 10,000 steps")
    parser.add_argument("--tokens", metavar="FOLDER", help="only time this language model")
    options = parser.parse_args()
    if options.tokens:
        print(token_times(options.tokens))
        return
    if options.memory:
        print(memory_over_steps())
        return
    with tempfile.TemporaryDirectory() as warm_cache:
        chosen = [r for r in rows(warm_cache) if any(fnmatchcase(r.name, p) for p in options.rows)]
        if not chosen:
            parser.error(f"expected some of {', '.join(row.name for row in rows(warm_cache))}")
        for row in chosen:
            if row.kind == "cold":
                model_path(row.name.partition("-")[2])
            if row.name.startswith("warm"):
                measure(row, 1)
            print(report(without(options.skip, row), options.rounds), flush=True)


if __name__ == "__main__":
    main()
