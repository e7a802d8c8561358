"""Time SmolLM2-135M beside ONNX Runtime, its GenAI, llama.cpp and PEFT. Below 1, tynx is ahead."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import statistics
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import language_runs as runs
from benchmarks.language_runs import Figures
from benchmarks.measure import MismatchError, relative_error

_PROMPT, _LONG_PROMPT = 256, 2048
_GROUPS = ("int4", "fp32", "long", "billion", "lora")
_LAYOUT = "{:<33}{:>9}{:>7}  {}"
_RUN = "tynx run"

Work = Mapping[str, Callable[[], Figures]]


def _in_new_process(work: Callable[[], Figures]) -> Figures:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work).result()


def _measure(work: Work, rounds: int) -> dict[str, Figures]:
    """The runtimes take turns. A figure is the median of the rounds, and a result the first's."""
    turns = [{name: _in_new_process(each) for name, each in work.items()} for _ in range(rounds)]
    return {
        name: {
            key: statistics.median(turn[name][key] for turn in turns)
            if isinstance(value, int | float)
            else value
            for key, value in figures.items()
        }
        for name, figures in turns[0].items()
    }


def _shown(value: float, key: str) -> str:
    return f"{value / 1e6:.0f} MB" if key == "memory" else f"{value * 1e3:.4g} ms"


class _Benchmark:
    def __init__(self, llama_bench: Path | None, rounds: int) -> None:
        from benchmarks import language_models  # It imports onnx, which no worker should pay for.

        self._models, self._llama_bench, self._rounds = language_models, llama_bench, rounds
        self.rows: dict[str, dict[str, float]] = {}

    def _print(self, title: str, figures: dict[str, Figures], key: str, ours: str = "tynx") -> None:
        peers = {name: each[key] for name, each in figures.items() if not name.startswith("tynx")}
        value, order = figures[ours][key], sorted(peers, key=peers.__getitem__)
        self.rows[title] = {"tynx": value, **peers}
        listed = ", ".join(f"{name} {_shown(peers[name], key)}" for name in order)
        ratio = f"{value / peers[order[0]]:.2f}"
        print(_LAYOUT.format(title, _shown(value, key), ratio, listed), flush=True)

    def _generators(self, model: str, length: int) -> dict[str, Callable[[], Figures]]:
        given = self._models.folder(model), length
        work: dict[str, Callable[[], Figures]] = {
            "tynx": partial(runs.tynx_generate, *given),
            "GenAI": partial(runs.genai, *given),
        }
        if length == _PROMPT and model != "billion":
            work["ONNX Runtime"] = partial(runs.onnxruntime_run, *given)
        if self._llama_bench:
            files = self._llama_bench, self._models.gguf_file(model)
            work["llama.cpp"] = partial(runs.llama_bench, *files, length, length == _PROMPT)
        return work

    def _print_bandwidth(self, title: str, model: str, figures: dict[str, Figures]) -> None:
        size = (self._models.folder(model) / "model.onnx.data").stat().st_size
        read, token = (
            _in_new_process(partial(runs.plain_read, size))["token"],
            figures["tynx"]["token"],
        )
        speeds = f"{size / token / 1e9:.1f} GB/s of a plain loop's {size / read / 1e9:.1f}"
        print(_LAYOUT.format(f"{title}, share of bandwidth", f"{read / token:.0%}", "", speeds))

    def int4(self) -> None:
        work = self._generators("int4", _PROMPT)
        work[_RUN] = partial(runs.tynx_run, self._models.folder("int4"), _PROMPT)
        figures = _measure(work, self._rounds)
        exact = _in_new_process(self._generators("fp32", _PROMPT)["ONNX Runtime"])["logits"]
        ours, theirs = (relative_error(figures[n]["logits"], exact) for n in (_RUN, "ONNX Runtime"))
        if not ours <= 1.5 * theirs:
            raise MismatchError(
                f"4-bit logits are off by {ours:.3f}, ONNX Runtime's by {theirs:.3f}"
            )
        self._print("4-bit, a token", figures, "token")
        self._print("4-bit, the prompt", figures, "prompt")
        self._print("4-bit, peak memory", figures, "memory")
        same_call = {name: figures[name] for name in (_RUN, "ONNX Runtime")}
        self._print("4-bit, a token of Session.run", same_call, "token", _RUN)
        self._print_bandwidth("4-bit", "int4", figures)

    def fp32(self) -> None:
        figures = _measure(self._generators("fp32", _PROMPT), self._rounds)
        if figures["tynx"]["tokens"] != figures["ONNX Runtime"]["tokens"]:
            raise MismatchError("the greedy tokens in float32 are not ONNX Runtime's")
        self._print("float32, a token", figures, "token")
        self._print("float32, the prompt", figures, "prompt")
        self._print("float32, peak memory", figures, "memory")
        self._print_bandwidth("float32", "fp32", figures)

    def long(self) -> None:
        figures = _measure(self._generators("int4", _LONG_PROMPT), self._rounds // 2 or 1)
        self._print("4-bit, a token after 2,048", figures, "token")

    def billion(self) -> None:
        figures = _measure(self._generators("billion", _PROMPT), self._rounds // 2 or 1)
        for name, key in (
            ("a token", "token"),
            ("the prompt", "prompt"),
            ("peak memory", "memory"),
        ):
            self._print(f"a billion, {name}", figures, key)
        self._print_bandwidth("a billion", "billion", figures)

    def lora(self) -> None:
        folder = self._models.folder("int4")
        ours = {"tynx": runs.tynx_step, "tynx finetune": runs.finetune_step}
        work: Work = {name: partial(step, folder) for name, step in ours.items()}
        figures = _measure({**work, "PEFT": runs.peft_step}, self._rounds // 2 or 1)
        for name, title in zip(ours, ("LoRA step", "finetune's step"), strict=True):
            # PEFT has the float32 weights and other random adapters.
            if not relative_error(figures[name]["losses"], figures["PEFT"]["losses"]) < 0.1:
                raise MismatchError(
                    f"losses of {figures[name]['losses']}, not {figures['PEFT']['losses']}"
                )
            self._print(f"{title}, time", figures, "step", name)
            self._print(f"{title}, peak memory", figures, "memory", name)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.language", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"of {', '.join(_GROUPS)}; default: all")
    parser.add_argument("--llama-bench", type=Path, metavar="PROGRAM", help="adds llama.cpp")
    turns = "turns that each runtime gets; half as many in the last three groups"
    parser.add_argument("--rounds", type=int, default=3, help=turns)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(_GROUPS):
        parser.error(f"expected groups among {_GROUPS}, got {unknown}")
    benchmark = _Benchmark(options.llama_bench, options.rounds)
    print(_LAYOUT.format("row", "tynx", "ratio", "peers"))
    for group in options.groups or _GROUPS:
        getattr(benchmark, group)()
    if options.json:
        options.json.write_text(json.dumps(benchmark.rows, indent=2))
    return 0


if __name__ == "__main__":
    sys.exit(main())
