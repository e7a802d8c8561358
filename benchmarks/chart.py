"""Draw the headline ratios from the files that the benchmarks' `--json` wrote."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_TITLES = {
    "resnet18": "ResNet-18",
    "mobilenetv2": "MobileNetV2",
    "minilm": "MiniLM",
    "silero-vad": "Silero VAD",
    "resnet18-qdq": "ResNet-18, int8",
    "mobilenetv2-qdq": "MobileNetV2, int8",
    "minilm-int8": "MiniLM, int8",
    "minilm-int4": "MiniLM, 4-bit",
    "4-bit, the prompt": "SmolLM2, 4-bit: the prompt",
    "4-bit, a token": "SmolLM2, 4-bit: a token",
    "float32, a token": "SmolLM2: a token",
    "LoRA step, time": "SmolLM2, 4-bit: a LoRA step",
    "step-resnet18": "ResNet-18: a training step",
    "step-minilm": "MiniLM: a training step",
    "step-lstm": "LSTM: a training step",
    "step-ppo": "PPO: a training step",
}
_PEERS = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "torch": "PyTorch"}


def draw(rows: dict[str, dict[str, float]], machine: str) -> Figure:
    titles, ratios, labels = [], [], []
    for name in filter(rows.get, _TITLES):
        peer = min(rows[name].keys() - {"tynx"}, key=rows[name].__getitem__)
        titles.append(_TITLES[name])
        ratios.append(rows[name]["tynx"] / rows[name][peer])
        labels.append(f"{ratios[-1]:.2f} of {_PEERS.get(peer, peer)}")
    figure = Figure((7.5, 0.9 + 0.27 * len(titles)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(titles, ratios, color=["#2a7f62" if r < 1 else "#c4553b" for r in ratios])
    axes.axvline(1, color="grey", linewidth=1, zorder=0)
    axes.bar_label(bars, labels, padding=4, backgroundcolor="white", fontsize=8, zorder=0.5)
    axes.set(xlim=(0, max(1, *ratios) + 0.35), ylim=(len(titles) - 0.4, -0.6))
    axes.set_xlabel(f"tynx's time over the fastest peer's, on {machine}")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--machine", required=True, help='such as "2 cores of an AMD Zen 4"')
    parser.add_argument("--output", type=Path, default=Path("docs/speed.svg"))
    options = parser.parse_args()
    rows = {k: v for file in options.files for k, v in json.loads(file.read_bytes()).items()}
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        draw(rows, options.machine).savefig(options.output)


if __name__ == "__main__":
    main()
