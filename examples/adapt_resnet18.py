"""Give a pretrained ResNet-18 a new head, and teach it scikit-learn's digits.

The digits are Alpaydin and Kaynak's (UCI). `pretrained/resnet18.py` writes a model to start from.
Needs `pip install onnxruntime scikit-learn`.
"""

import argparse

import numpy as np
import onnxruntime
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tynx
from tynx.nn import functional as F
from tynx.utils.data import DataLoader, TensorDataset

SIDE = 32
"""For a file that leaves the image size open."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="ResNet-18 as ONNX")
    parser.add_argument("--output", default="resnet18-digits.onnx")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()

    tynx.manual_seed(0)
    model = tynx.load(args.model, trainable="auto").replace_head(10).freeze("conv1", "layer1")
    (image,) = model.get_inputs()
    size = [side if isinstance(side, int) else SIDE for side in image.shape[2:]]

    def enlarged(x: tynx.Tensor) -> tynx.Tensor:
        return F.interpolate(x[:, None] / 8 - 1, size, mode="bilinear").expand(-1, 3, -1, -1)

    digits = load_digits()
    split = train_test_split(digits.images, digits.target, test_size=0.25, random_state=0)
    train_x, held_x, train_y, held_y = map(tynx.Tensor, split)
    batches = DataLoader(TensorDataset(train_x, train_y), 32, shuffle=True, drop_last=True)
    optimizer = tynx.optim.Adam([p for p in model.parameters() if p.requires_grad])
    schedule = tynx.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, args.epochs * len(batches))

    @tynx.compile(fullgraph=True)
    def step(x: tynx.Tensor, y: tynx.Tensor) -> tynx.Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(enlarged(x)), y)
        loss.backward()
        optimizer.step()
        schedule.step()
        return loss

    model.train()
    for epoch in range(1, args.epochs + 1):
        print(f"epoch {epoch}: loss {np.mean([step(x, y).item() for x, y in batches]):.4f}")
    model.eval().save(args.output)

    session, parts = onnxruntime.InferenceSession(args.output), map(enlarged, held_x.split(64))
    with tynx.no_grad():
        pairs = [(model(x).numpy(), session.run(None, {image.name: x.numpy()})[0]) for x in parts]
    ours, theirs = map(np.concatenate, zip(*pairs, strict=True))
    print(
        f"ONNX Runtime's relative error: {np.linalg.norm(theirs - ours) / np.linalg.norm(ours):.1e}"
    )
    print(f"its held-out accuracy: {np.mean(theirs.argmax(1) == held_y.numpy()):.3f}")


if __name__ == "__main__":
    main()
