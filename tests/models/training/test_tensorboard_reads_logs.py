import io
import math

import numpy as np
import PIL.Image
import pytest
import torch.utils.tensorboard
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tynx
from tynx.utils.tensorboard import SummaryWriter


def test_scalars_and_text(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("é/loss", tynx.tensor(0.5), 300)
        writer.add_scalars("é", {"loss": 1e99}, 2**40)
        writer.add_text("notes", "long " * 100, 7)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [(e.step, e.value) for e in events.Scalars("é/loss")] == [(300, 0.5), (2**40, math.inf)]
    assert events.Tensors("notes/text_summary")[0].tensor_proto.string_val == [b"long " * 100]


def test_the_trainers_log(tmp_path):
    model = tynx.nn.Linear(2, 1)
    optimizer = tynx.optim.SGD(model.parameters(), 0.1)
    trainer = tynx.Trainer(
        model, optimizer, tynx.nn.MSELoss(), directory=tmp_path, tensorboard=True
    )
    batches = [(tynx.randn(4, 2), tynx.randn(4, 1))] * 2
    history = trainer.fit(batches, batches, epochs=3)
    logged = EventAccumulator(str(tmp_path)).Reload().Scalars("val_loss")
    assert [event.step for event in logged] == [2, 4, 6]
    assert [event.value for event in logged] == pytest.approx([r["val_loss"] for r in history])


def test_images_and_histograms_are_pytorchs(tmp_path):
    random = np.random.default_rng(0)
    batch, values = random.uniform(-0.1, 1.1, (11, 3, 4, 5)), random.normal(size=200)

    def logged(library, make):
        with make(str(tmp_path / library.__name__)) as writer:
            writer.add_image("image", library.tensor(batch[0]), 1)
            writer.add_image("image", batch[0, 0], 2, dataformats="HW")
            writer.add_image("image", (batch[1].T * 99).astype(np.uint8), 3, dataformats="HWC")
            writer.add_images("image", batch, 4)
            writer.add_histogram("spread", library.tensor(values), 1)
            writer.add_histogram("spread", values, 2, bins=7)
            writer.add_scalar("one", np.array([1.5]))
        events = EventAccumulator(writer.get_logdir(), {"images": 0, "histograms": 0}).Reload()
        pictures = [
            PIL.Image.open(io.BytesIO(e.encoded_image_string)) for e in events.Images("image")
        ]
        histograms = [e.histogram_value for e in events.Histograms("spread")]
        return (
            [np.asarray(x.convert("RGB")) for x in pictures]
            + [np.hstack(list(vars(x).values())) for x in histograms]
            + [events.Scalars("one")[0].value]
        )

    ours, theirs = logged(tynx, SummaryWriter), logged(torch, torch.utils.tensorboard.SummaryWriter)
    assert len(ours) == 7
    for got, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-9)
