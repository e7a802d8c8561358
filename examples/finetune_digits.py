"""Fine-tune a pretrained ONNX model on new data, and save it as ONNX again.

The model learnt MNIST. scikit-learn's digits (Alpaydin and Kaynak, UCI) are by other writers and
are drawn in another way, so it misreads many of them until it is tuned.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tynx

PRETRAINED = Path(__file__).parent / "pretrained" / "mnist-8x8.onnx"
BATCH = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("digits-tuned.onnx"))
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()

    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    split = train_test_split(images, digits.target, test_size=0.25, random_state=0)
    train_x, held_x, train_y, held_y = map(tynx.Tensor, split)

    tynx.manual_seed(0)
    model = tynx.load(PRETRAINED, trainable="auto")
    optimizer = tynx.optim.Adam(model.parameters(), lr=2e-3)

    @tynx.compile(fullgraph=True)
    def step(x: tynx.Tensor, y: tynx.Tensor) -> tynx.Tensor:
        optimizer.zero_grad()
        loss = tynx.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    @tynx.no_grad()
    def accuracy(classifier: tynx.Session | tynx.nn.Module) -> float:
        return float((classifier(held_x).argmax(1) == held_y).float().mean())

    print(f"held-out accuracy before: {accuracy(model):.1%} of {len(held_y)} digits")
    for epoch in range(1, arguments.epochs + 1):
        batches = tynx.randperm(len(train_y)).split(BATCH)
        loss = np.mean([step(train_x[batch], train_y[batch]).item() for batch in batches])
        print(
            f"epoch {epoch:2}/{arguments.epochs}  loss {loss:.4f}  held-out {accuracy(model):.1%}"
        )

    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    model.save(arguments.output)
    print(f"held-out accuracy after: {accuracy(tynx.load(arguments.output)):.1%}")
    print(f"wrote {arguments.output}")


if __name__ == "__main__":
    main()
