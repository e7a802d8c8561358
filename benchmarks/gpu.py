"""The wgpu backend beside ONNX Runtime's WebGPU provider and PyTorch's CUDA, with TF32 off.

`python -m benchmarks.gpu [ROW ...]` needs `onnxruntime-ep-webgpu` and a CUDA build of PyTorch.
The models have random weights, so that it needs no network.
"""

from __future__ import annotations

import argparse
import importlib
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, cast

import numpy as np

from benchmarks.inference import make_feed
from benchmarks.measure import Row, measure, relative_error
from benchmarks.random_models import model_path, torch_model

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


def infer(name: str, batch: int, runtime: str, **options: Any) -> Callable[[], Any]:
    feed = make_feed(name, batch)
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


def train(name: str, batch: int, runtime: str, **options: Any) -> Callable[[], float]:
    """Upload a batch, then zero_grad, forward, loss, backward, Adam and `loss.item()`."""
    if runtime == "torch":
        library, model = _cuda(name)
        device, fused = "cuda", {"fused": True}
    else:
        library, device, fused = importlib.import_module("tynx"), "wgpu", {}
        library.set_default_backend(device)
        model = library.load(model_path(name), trainable="auto", backend=device)
    optimizer = library.optim.Adam(list(model.parameters()), lr=1e-5, **fused)
    arrays = [np.random.default_rng(1).integers(4, size=batch), *make_feed(name, batch).values()]

    def step(labels: Any, *inputs: Any) -> Any:
        optimizer.zero_grad()
        result = model(*inputs)
        loss = library.nn.functional.cross_entropy(
            result.mean(1) if result.ndim == 3 else result, labels
        )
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


def rows(warm_cache: str) -> list[Row]:
    def row(
        label: str, work: Any, name: str, batch: int, peers: list[str], target: float | None
    ) -> Row:
        setups = {peer: partial(work, name, batch, peer) for peer in peers}
        return Row(label, partial(work, name, batch, "tynx"), setups, target, tolerance=1e-3)

    single = [
        row("resnet18-1", infer, "resnet18", 1, ["webgpu", "torch"], 0.8),
        row("resnet18-32", infer, "resnet18", 32, ["webgpu", "torch"], 0.6),
        row("minilm-32", infer, "minilm", 32, ["torch", "webgpu"], 3),
        row("step-resnet18-32", train, "resnet18", 32, ["torch"], 4),
        row("step-minilm-32", train, "minilm", 32, ["torch"], 4),
    ]
    half = [
        Row(
            f"half-{r.name}",
            partial(cast(Any, r.ours), precision="float16"),
            {"float32": r.ours},
            None,
            tolerance=1e-2,
        )
        for r in single
    ]
    first = [
        Row(f"{state}-{name}", partial(first_result, name, cache), {}, target, "cold")
        for name in ("resnet18", "minilm")
        for state, cache, target in (("cold", None, 10), ("warm", warm_cache, 2))
    ]
    return single + half + first


def without(skipped: list[str], row: Row) -> Row:
    peers = {name: setup for name, setup in row.peers.items() if name not in skipped}
    target = None if next(iter(row.peers), None) in skipped else row.target
    return replace(row, peers=peers, target=target)


def report(row: Row, rounds: int) -> str:
    """Our time, and its ratio to each peer's. The target is for the first peer."""
    figures = measure(row, rounds)
    ours = figures.pop("tynx")
    parts = [f"{row.name:<22}{ours * 1e3:9.2f} ms"]
    parts += [
        f"{ours / time:5.2f} of {peer} ({time * 1e3:.2f} ms)" for peer, time in figures.items()
    ]
    if row.target is not None:
        met = ours / next(iter(figures.values()), 1) <= row.target
        parts.append(f"target {row.target}{'' if figures else ' s'}: {'met' if met else 'missed'}")
    elif "float32" in row.peers and not row.name.startswith("half-step"):
        half, single = (setup()()[0] for setup in (row.ours, row.peers["float32"]))
        parts.append(f"relative error {relative_error(half, single):.1e}")
    return "  ".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("rows", nargs="*", default=["*"], help="names or globs; default: all")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each runtime gets")
    parser.add_argument("--skip", action="append", default=[], metavar="PEER", help="omit a peer")
    parser.add_argument("--memory", action="store_true", help="only watch memory over 10,000 steps")
    options = parser.parse_args()
    if options.memory:
        print(memory_over_steps())
        return
    with tempfile.TemporaryDirectory() as warm_cache:
        chosen = [r for r in rows(warm_cache) if any(fnmatchcase(r.name, p) for p in options.rows)]
        if not chosen:
            parser.error(f"expected some of {', '.join(row.name for row in rows(warm_cache))}")
        for name in ("resnet18", "minilm"):
            if any(name in row.name for row in chosen):
                model_path(name)
        for row in chosen:
            if row.name.startswith("warm"):
                measure(row, 1)
            print(report(without(options.skip, row), options.rounds), flush=True)


if __name__ == "__main__":
    main()
