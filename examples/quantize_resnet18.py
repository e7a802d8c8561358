"""Quantise a pretrained ResNet-18, and teach it scikit-learn's digits in int8.

The digits are Alpaydin and Kaynak's (UCI). `pretrained/resnet18.py` writes a model to start from.
Needs `pip install onnxruntime scikit-learn`.
"""

import argparse
import os
import tempfile
import timeit
from pathlib import Path

import numpy as np
import onnxruntime
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tynx
from tynx import Tensor
from tynx.nn import functional as F
from tynx.utils.data import DataLoader, TensorDataset

SIDE = 32
"""For a file that leaves the image size open."""


def tune(model: tynx.onnx.Model, data: TensorDataset, epochs: int, rate: float, path: Path) -> None:
    tynx.manual_seed(0)
    model.replace_head(10).freeze("conv1", "layer1")
    batches = DataLoader(data, 32, shuffle=True, drop_last=True)
    optimizer = tynx.optim.Adam([p for p in model.parameters() if p.requires_grad])
    schedule = tynx.optim.lr_scheduler.OneCycleLR(optimizer, rate, epochs * len(batches))

    @tynx.compile(fullgraph=True)
    def step(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        schedule.step()
        return loss

    model.train()
    for epoch in range(1, epochs + 1):
        print(f"  epoch {epoch}: loss {np.mean([step(x, y).item() for x, y in batches]):.4f}")
    model.eval().save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="ResNet-18 as ONNX")
    parser.add_argument("--output", type=Path, default="resnet18-digits-int8.onnx")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()

    pretrained = tynx.load(args.model, trainable="auto")
    (image,) = pretrained.get_inputs()
    size = [side if isinstance(side, int) else SIDE for side in image.shape[2:]]
    digits = load_digits()
    images = F.interpolate(Tensor(digits.images)[:, None] / 8 - 1, size, mode="bilinear")
    train_x, held_x, train_y, held_y = train_test_split(
        images.expand(-1, 3, -1, -1).numpy(), digits.target, test_size=0.25, random_state=0
    )
    data = TensorDataset(Tensor(train_x), Tensor(train_y))

    def labels(session: tynx.Session | onnxruntime.InferenceSession) -> np.ndarray:
        parts = [session.run(None, {image.name: x})[0] for x in np.array_split(held_x, 9)]
        return np.concatenate(parts).argmax(1)

    def report(name: str, path: Path) -> None:
        session, feed = tynx.Session(path), {image.name: held_x[:1]}
        seconds = min(timeit.repeat(lambda: session.run(None, feed), number=1, repeat=20))
        print(
            f"{name}: accuracy {np.mean(labels(session) == held_y):.3f}, "
            f"{os.path.getsize(path) / 1e6:.1f} MB, {seconds * 1e3:.2f} ms an image"
        )

    with tempfile.TemporaryDirectory() as folder:
        small, baseline = Path(folder, "int8.onnx"), Path(folder, "float.onnx")
        calibration = [{image.name: x} for x in np.split(train_x[:128], 8)]
        tynx.onnx.quantize(args.model, small, to="int8", calibration=calibration)
        tune(pretrained, data, args.epochs, 3e-3, baseline)
        report("float", baseline)
        # Batch norm is now folded into the weights and the ranges are fixed, so steps are smaller.
        quantized = tynx.load(small, trainable="auto", quantized="train")
        tune(quantized, data, args.epochs, 3e-4, args.output)
        report("int8", args.output)

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # Exact sums without VNNI.
    theirs = labels(onnxruntime.InferenceSession(args.output, options))
    same = np.sum(theirs == labels(tynx.Session(args.output)))
    print(f"ONNX Runtime gives the same label to {same} of {len(theirs)} held-out images")


if __name__ == "__main__":
    main()
