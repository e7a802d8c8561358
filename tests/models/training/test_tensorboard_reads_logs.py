import math

import pytest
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
