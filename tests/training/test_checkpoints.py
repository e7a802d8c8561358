from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import tynx
from tynx import nn, optim
from tynx.optim import lr_scheduler

FIXTURES = Path(__file__).parent / "fixtures"


class Run:
    """Training that uses every kind of state: moments, a schedule, a buffer and random draws."""

    def __init__(self, seed, captured=False, width=4, kind=optim.AdamW):
        tynx.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 1))
        self.model.register_buffer("seen", tynx.zeros((), dtype=tynx.int64))
        self.optimizer = kind(self.model.parameters(), lr=0.01)
        self.scheduler = lr_scheduler.OneCycleLR(self.optimizer, 0.05, total_steps=30)
        self.parts = self.model, self.optimizer, self.scheduler
        self.step = tynx.compile(self._step, fullgraph=True) if captured else self._step

    def _step(self):
        x = tynx.randn(8, 3)
        self.optimizer.zero_grad()
        loss = ((self.model(x) - x.sum(1, keepdim=True)) ** 2).mean()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        self.model.seen.add_(8)
        return loss.detach()

    def losses(self, count):
        return [self.step().item() for _ in range(count)]

    def weights(self):
        return {name: value.tolist() for name, value in self.model.state_dict().items()}


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD, optim.RMSprop])
@pytest.mark.parametrize("steps_before_loading", [0, 2])
def test_a_resumed_run_is_bit_identical(tmp_path, captured, kind, steps_before_loading):
    first = Run(0, captured, kind=kind)
    first.losses(7)
    tynx.save_checkpoint(tmp_path / "run", *first.parts, extra={"step": 7})
    expected = first.losses(10)
    second = Run(1, captured, kind=kind)
    second.losses(steps_before_loading)
    assert tynx.load_checkpoint(tmp_path / "run", *second.parts) == {"step": 7}
    assert second.losses(10) == expected
    assert second.weights() == first.weights()


def test_format_1_still_loads_and_resumes():
    run = Run(5)
    extra = tynx.load_checkpoint(FIXTURES / "checkpoint-format-1.safetensors", *run.parts)
    assert run.weights() == extra["weights"]
    assert (run.scheduler.last_epoch, run.model.seen.item()) == (7, 56)
    np.testing.assert_allclose(run.losses(10), extra["next_losses"], rtol=1e-4)
    assert extra["plain"] == {1: (b"\x00", {2}, frozenset([3]), float("inf"), tynx.int8, None)}
    assert [each.tolist() for each in extra["numeric"]] == [[1, 2], 0.5, [1.5], [1.0]]


def test_a_mismatch_lists_the_keys_and_changes_nothing(tmp_path):
    other = Run(0, width=5)
    other.model.register_buffer("surplus", tynx.zeros(1))
    other.losses(2)
    tynx.save_checkpoint(tmp_path / "run", *other.parts)
    expected = Run(1).losses(6)
    run = Run(1)
    run.model.register_buffer("absent", tynx.zeros(1))
    before = run.losses(3)
    with pytest.raises(tynx.CheckpointError) as caught:
        tynx.load_checkpoint(tmp_path / "run", *run.parts)
    for key in ("absent", "surplus", "0.weight", "0.bias", "2.weight", "state.0.exp_avg"):
        assert key in str(caught.value)
    assert before + run.losses(3) == expected


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: optim.SGD(m.parameters()), "of SGD, got that of AdamW"),
        (lambda m: optim.AdamW(m[2].parameters()), r"also trained 0\.weight, 0\.bias"),
        (lambda m: optim.AdamW([*m.parameters()][::-1]), "in the order"),
    ],
)
def test_another_optimizer_leaves_the_model_alone(tmp_path, make, message):
    tynx.save_checkpoint(tmp_path / "run", *Run(0).parts)
    run = Run(1)
    before = run.weights()
    with pytest.raises(tynx.CheckpointError, match=message):
        tynx.load_checkpoint(tmp_path / "run", run.model, make(run.model))
    assert run.weights() == before


def test_parts_may_be_left_out_but_not_made_up(tmp_path):
    source, run = Run(0), Run(1)
    tynx.save_checkpoint(tmp_path / "run", source.model, source.optimizer)
    with pytest.raises(tynx.CheckpointError, match="no scheduler state"):
        tynx.load_checkpoint(tmp_path / "run", *run.parts)
    tynx.manual_seed(9)
    tynx.load_checkpoint(tmp_path / "run", run.model, random_state=False)
    assert (run.weights(), tynx.initial_seed()) == (source.weights(), 9)


def test_weights_alone_fill_a_model_with_tied_layers(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    safetensors.numpy.save_file({"0.weight": np.eye(2, dtype="f")}, tmp_path / "weights")
    with pytest.raises(tynx.CheckpointError, match=r"missing keys: 1\.bias$"):
        tynx.load_checkpoint(tmp_path / "weights", model)
    tynx.load_checkpoint(tmp_path / "weights", model, strict=False)
    assert model[1].weight.tolist() == [[1, 0], [0, 1]]


def test_any_changed_byte_is_detected():
    original = (FIXTURES / "checkpoint-format-1.safetensors").read_bytes()
    run, random = Run(0), np.random.default_rng(0)
    before = run.weights()
    assert len(original) > 2000
    for position in range(len(original)):
        data = bytearray(original)
        data[position] ^= int(random.integers(1, 256))
        with pytest.raises(tynx.CheckpointError):
            tynx.load_checkpoint(data, *run.parts)
    assert run.weights() == before
