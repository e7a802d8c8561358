import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

import tynx
from tynx import nn, optim
from tynx.nn import functional as F
from tynx.optim import lr_scheduler
from tynx.utils.data import DataLoader, TensorDataset

pytestmark = pytest.mark.filterwarnings("error::tynx.CaptureWarning")

FIXTURES = Path(__file__).parent / "fixtures"
X = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
Y = (X[:, 0] + X[:, 1] > 0).astype(np.int64)


def loader(labels=Y, **options):
    return DataLoader(TensorDataset(tynx.from_numpy(X), tynx.from_numpy(labels)), 16, **options)


def trainer(seed=0, schedule=lambda o: lr_scheduler.ExponentialLR(o, 0.9), **options):
    tynx.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))
    optimizer = optim.Adam(model.parameters(), lr=0.03)
    options = {"metrics": ["accuracy"], "progress": False} | options
    return tynx.Trainer(model, optimizer, F.cross_entropy, scheduler=schedule(optimizer), **options)


def weights(model):
    return {name: value.tolist() for name, value in model.state_dict().items()}


@pytest.mark.parametrize("interval", ["epoch", "step"])
@pytest.mark.parametrize("compiled", [False, True])
def test_it_equals_a_loop_written_by_hand(interval, compiled):
    fitted = trainer(max_grad_norm=0.5, scheduler_interval=interval, compile=compiled)
    history = fitted.fit(loader(shuffle=True), loader(), epochs=3)
    parts = trainer()
    model, optimizer, scheduler = parts.model, parts.optimizer, parts.scheduler
    for record in history:
        total = 0
        for x, y in loader(shuffle=True):
            optimizer.zero_grad()
            loss = F.cross_entropy(model.train()(x), y)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            if interval == "step":
                scheduler.step()
            total += loss.item() * len(y)
        if interval == "epoch":
            scheduler.step()
        assert record["loss"] == pytest.approx(total / 50, rel=1e-4)
    logits = fitted.model.eval()(tynx.from_numpy(X))
    assert record["val_loss"] == pytest.approx(F.cross_entropy(logits, tynx.tensor(Y)).item(), 1e-5)
    assert record["val_accuracy"] == pytest.approx((logits.argmax(1).numpy() == Y).mean())
    assert (record["epoch"], record["step"]) == (3, 12)


@pytest.mark.parametrize("own_generator", [False, True])
def test_an_interrupted_run_resumes_bit_identically(tmp_path, own_generator):
    def train():
        return loader(
            shuffle=True, generator=tynx.Generator().manual_seed(3) if own_generator else None
        )

    def interrupt_in_epoch_3(model, batch):
        if len(broken.history) == 2 and len(batch[1]) < 16:
            raise KeyboardInterrupt
        return model(batch[0]), batch[1]

    def forget_graphs(record):
        broken._compiled["_whole_step"].clear_cache()

    whole = trainer()
    whole.fit(train(), loader(), epochs=5)
    broken = trainer(directory=tmp_path, forward=interrupt_in_epoch_3)
    with pytest.raises(KeyboardInterrupt):
        broken.fit(train(), loader(), epochs=5, resume=True, on_epoch_end=forget_graphs)
    with pytest.raises(FileExistsError, match="resume=True"):
        trainer(directory=tmp_path).fit(train())
    resumed = trainer(seed=9, directory=tmp_path)
    assert resumed.fit(train(), loader(), epochs=5, resume=True) == whole.history
    assert weights(resumed.model) == weights(whole.model)
    with open(tmp_path / "log.csv", newline="") as log:
        assert [{k: float(v) for k, v in r.items()} for r in csv.DictReader(log)] == whole.history


@pytest.mark.parametrize("saves", [False, True])
def test_early_stopping_keeps_the_best_epoch(tmp_path, saves):
    worsening = loader(1 - Y)
    fitted = trainer(patience=2, directory=tmp_path if saves else None)
    history = fitted.fit(loader(), worsening, epochs=20, restore_best=True)
    assert (len(history), fitted.best["epoch"]) == (3, 1)
    assert fitted.evaluate(worsening)["loss"] == history[0]["val_loss"] < history[2]["val_loss"]
    assert fitted.model.training
    if saves:
        again = trainer(seed=1, patience=2, directory=tmp_path)
        assert again.fit(loader(), worsening, epochs=20, resume=True, restore_best=True) == history
        assert weights(again.model) == weights(fitted.model)


def test_a_plateau_scheduler_is_given_the_monitored_figure():
    fitted = trainer(schedule=lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0, factor=0.5))
    rates = [record["lr"] for record in fitted.fit(loader(), loader(1 - Y), epochs=4)]
    assert rates == [0.03, 0.03, 0.015, 0.0075]


def test_named_inputs_arrays_and_a_metric_of_ones_own(capsys):
    model = nn.Linear(4, 1)
    metrics = {"error": F.l1_loss}
    optimizer = optim.SGD(model.parameters(), 0.3)
    fitted = tynx.Trainer(
        model, optimizer, F.mse_loss, metrics=metrics, monitor="error", mode="min"
    )
    fitted.fit([({"input": X}, X[:, :1])], epochs=30)
    assert fitted.best["error"] < 1e-3
    assert "epoch 30/30  lr 0.3  loss " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("output", "target"),
    [
        ([[0.0, 1.0], [1.0, 0.0], [1.0, 0.0]], [1, 1, -100]),
        ([[0.0, 1.0], [1.0, 0.0]], [[0.2, 0.8], [0.1, 0.9]]),
        ([[2.0], [-2.0]], [1.0, 1.0]),
    ],
)
def test_accuracy_with_ignored_soft_and_binary_targets(output, target):
    fitted = trainer()
    measuring = tynx.Trainer(
        fitted.model,
        fitted.optimizer,
        lambda x, y: x.sum(),
        metrics=["accuracy"],
        forward=lambda model, batch: batch,
    )
    assert measuring.evaluate([(tynx.tensor(output), tynx.tensor(target))])["accuracy"] == 0.5


def test_a_loss_that_is_not_finite_stops_before_it_is_saved(tmp_path):
    fitted = trainer(directory=tmp_path)
    fitted.fit(loader())
    before = (tmp_path / "last.safetensors").read_bytes()
    with pytest.raises(FloatingPointError, match="nan at batch 1 of epoch 2"):
        fitted.fit([(X * np.nan, Y)], epochs=2)
    fitted = trainer(directory=tmp_path)
    fitted.model[0].bias.register_hook(lambda grad: grad * np.nan)
    with pytest.raises(FloatingPointError, match="parameter is NaN after epoch 2"):
        fitted.fit([(X, Y)], epochs=2, resume=True)
    assert (tmp_path / "last.safetensors").read_bytes() == before


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: trainer().fit(loader().dataset), "use a DataLoader"),
        (lambda: trainer().fit(iter(loader()), epochs=2), "used up"),
        (lambda: trainer().fit([{"x": X}]), "forward="),
        (lambda: trainer().fit(loader(), resume=True), "needs a directory"),
        (lambda: trainer(monitor="val_loss").fit(loader()), "monitor one of"),
        (lambda: trainer(monitor="f1"), "mode"),
        (lambda: trainer(metrics=["f1"]), "metrics among"),
        (lambda: trainer(metrics={"raw": lambda x, y: x}).fit(loader()), "one value"),
    ],
)
def test_mistakes(run, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run()


def test_a_run_saved_in_format_1_resumes(tmp_path):
    shutil.copy(FIXTURES / "trainer-format-1.safetensors", tmp_path / "last.safetensors")
    resumed = trainer(seed=9, directory=tmp_path).fit(loader(shuffle=True), epochs=3, resume=True)
    whole = tynx.load(FIXTURES / "trainer-format-1-history.safetensors")
    assert resumed[:2] == whole[:2]
    assert resumed[2] == pytest.approx(whole[2], rel=1e-4)
