"""Export a CNN, a small GPT and a trained PPO policy, and run them in ONNX Runtime at other sizes.

Needs `pip install onnxruntime gymnasium`, and tynx's `onnx` and `rl` extras.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from gpt import GPT
from ppo_cartpole import evaluate, train

import tynx
from tynx import Tensor, nn


def ship(module: nn.Module, path: Path, axes: dict[int, str], *inputs: Tensor) -> None:
    """Export on the first input, and compare on the others."""
    tynx.onnx.export(
        module, inputs[0], path, input_names=["x"], output_names=["y"], dynamic_axes={"x": axes}
    )
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    for x in inputs[1:]:
        (theirs,) = session.run(None, {"x": x.numpy()})
        ours = module.eval()(x).detach().numpy()
        error = np.linalg.norm(theirs - ours) / np.linalg.norm(ours)
        print(f"{path.name} on {list(x.shape)}: relative error {error:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("."))
    folder = parser.parse_args().folder
    tynx.manual_seed(0)

    cnn = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        *(nn.Dropout(), nn.Linear(32, 10)),
    )
    images = [tynx.randn(n, 3, h, w) for n, h, w in [(2, 32, 32), (1, 28, 28), (7, 40, 64)]]
    ship(cnn, folder / "cnn.onnx", {0: "batch", 2: "height", 3: "width"}, *images)

    texts = [tynx.randint(65, size) for size in [(2, 8), (1, 1), (5, 32)]]
    ship(GPT(65), folder / "gpt.onnx", {0: "batch", 1: "length"}, *texts)

    policy = nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2)
    )
    train(policy, seed=0)
    ship(policy, folder / "policy.onnx", {0: "batch"}, *(tynx.randn(n, 4) for n in (8, 1, 100)))
    print(f"the exported policy's mean return: {evaluate(folder / 'policy.onnx', 10):.0f}")


if __name__ == "__main__":
    main()
