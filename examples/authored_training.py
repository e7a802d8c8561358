"""Train a small classifier on three spirals, with a captured step and a checkpoint."""

import math
import tempfile
from pathlib import Path

import tynx
from tynx import Tensor, nn
from tynx.nn import functional as F
from tynx.utils.data import DataLoader, TensorDataset, random_split

EPOCHS = 30


def spirals(count: int) -> TensorDataset:
    labels, radius = tynx.arange(count) % 3, 0.1 + tynx.rand(count)
    angle = labels * (math.tau / 3) + 4 * radius + 0.2 * tynx.randn(count)
    return TensorDataset(tynx.stack([radius * angle.cos(), radius * angle.sin()], dim=1), labels)


def classifier() -> nn.Module:
    return nn.Sequential(
        nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
    )


def main() -> None:
    tynx.manual_seed(0)
    train, test = random_split(spirals(1500), [0.8, 0.2])
    loader = DataLoader(train, batch_size=60, shuffle=True)
    model = classifier()
    optimizer = tynx.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = tynx.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(loader))

    @tynx.compile(fullgraph=True)
    def step(points: Tensor, labels: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(points), labels)
        loss.backward()
        optimizer.step()
        scheduler.step()
        return loss.detach()

    for epoch in range(1, EPOCHS + 1):
        losses = [step(points, labels).item() for points, labels in loader]
        if epoch % 10 == 0:
            print(f"epoch {epoch}: loss {sum(losses) / len(losses):.4f}")

    restored = classifier()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "spirals.safetensors")
        tynx.save_checkpoint(path, model, optimizer, scheduler)
        tynx.load_checkpoint(path, restored)

    points, labels = next(iter(DataLoader(test, batch_size=len(test))))
    with tynx.no_grad():
        accuracy = (restored(points).argmax(1) == labels).float().mean().item()
    print(f"held-out accuracy: {accuracy:.3f}")


if __name__ == "__main__":
    main()
