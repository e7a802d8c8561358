"""What a backend's wheel must do on each platform: `python wheel_job.py BACKEND`.

It needs only the wheels themselves, since emulators and release machines have little else.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from onnx.reference import ReferenceEvaluator

import tynx

MODEL = Path(__file__).parents[2] / "examples/pretrained/mnist-8x8.onnx"


def expected_of(path, feeds):
    return ReferenceEvaluator(str(path)).run(None, feeds)[0]


def error_of(path, feeds, expected):
    (result,) = tynx.Session(path).run(None, feeds)
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)


def tune(path, images):
    model = tynx.load(path, trainable="auto")
    optimizer = tynx.optim.Adam(model.parameters(), lr=1e-3)

    @tynx.compile(fullgraph=True)
    def step(x, y):
        optimizer.zero_grad()
        loss = tynx.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    losses = [step(tynx.tensor(images), tynx.arange(10)).item() for _ in range(30)]
    assert losses[-1] < losses[0] / 2, losses
    # Windows can neither replace nor delete a file that the model still has open.
    model.save(path)
    checkpoint = path.with_suffix(".safetensors")
    tynx.save_checkpoint(checkpoint, model, optimizer)
    tynx.load_checkpoint(checkpoint, model, optimizer)
    tynx.save_checkpoint(checkpoint, model, optimizer)
    return model


def main(folder):
    feeds = {"image": np.random.default_rng(0).random((10, 1, 8, 8), np.float32)}
    assert error_of(MODEL, feeds, expected_of(MODEL, feeds)) < 1e-5

    tuned = folder / "modèle 模型.onnx"
    tuned.write_bytes(MODEL.read_bytes())
    model = tune(tuned, feeds["image"])
    expected = expected_of(tuned, feeds)
    result = model.eval()(tynx.tensor(feeds["image"])).detach().cpu().numpy()
    np.testing.assert_allclose(result, expected, atol=1e-4)

    small = folder / "small.onnx"
    for to, bound in {"int8": 0.05, "int8-dynamic": 0.05, "int4": 0.2}.items():
        tynx.onnx.quantize(tuned, small, to, [feeds])
        error = error_of(small, feeds, expected)
        print(f"{to}: {small.stat().st_size} of {tuned.stat().st_size} bytes, error {error:.4f}")
        assert small.stat().st_size < tuned.stat().st_size and error < bound


if __name__ == "__main__":
    tynx.set_default_backend(sys.argv[1])
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
    print(f"{sys.argv[1]} ran, tuned and quantised a model on {sys.platform}")
