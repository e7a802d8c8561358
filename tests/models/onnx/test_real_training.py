"""Fine-tuning real models from their unedited files, against PyTorch."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import tynx
from benchmarks import models, torch_models
from benchmarks.inference import make_feed
from benchmarks.measure import relative_error


def load(name, **options):
    model = tynx.load(models.path(name), trainable="auto", **options)
    model.require_trainable()
    return model


def first_output(results):
    return next(iter(results.values())) if isinstance(results, dict) else results


def loss_of(library, output):
    """Cross-entropy over the last axis, whatever that holds."""
    scores = output.reshape(-1, output.shape[-1])
    labels = library.from_numpy(np.arange(scores.shape[0]) * 7 % scores.shape[1])
    return library.nn.functional.cross_entropy(scores, labels)


def assert_same_gradients(model, twin, transposed=lambda name: False, tolerance=1e-3):
    ours = {name: parameter.grad.numpy() for name, parameter in model.named_parameters()}
    theirs = {name: parameter.grad.numpy() for name, parameter in twin.named_parameters()}
    assert ours.keys() == theirs.keys()
    # An attention key's bias has only rounding noise for a gradient, hence the floor.
    floor = 1e-6 * np.linalg.norm([np.linalg.norm(gradient) for gradient in theirs.values()])
    for name, expected in theirs.items():
        actual = ours[name].T if transposed(name) else ours[name]
        allowed = tolerance * np.linalg.norm(expected) + floor
        assert np.linalg.norm(actual - expected) <= allowed, name


class OnOurSideOfKinks(torch.overrides.TorchFunctionMode):
    """Checks each ReLU against ours, and goes on from ours.

    One unit in millions rounds to the other side of a kink, and moves gradients by 0.2%.
    """

    def __init__(self, activations):
        self.activations = iter(activations)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function not in (torch.relu, torch.Tensor.relu):
            return result
        ours = torch.tensor(next(self.activations).detach().numpy())
        assert relative_error(ours, result.detach()) < 1e-5
        return ours + (args[0] - args[0].detach()) * (ours > 0)


@pytest.mark.parametrize("name", ["resnet18", "resnet18-torchscript"])
def test_resnet18_gradients(name):
    nodes = onnx.load(models.path(name), load_external_data=False).graph.node
    relus = [node.output[0] for node in nodes if node.op_type == "Relu"]
    model, twin = load(name, outputs=["logits", *relus]), torch_models.resnet18(folded=True)
    images = make_feed(name, 2)["input"]
    logits, *activations = model(tynx.from_numpy(images)).values()
    loss_of(tynx, logits).backward()
    with OnOurSideOfKinks(activations):
        expected = twin(torch.from_numpy(images))
    loss_of(torch, expected).backward()
    assert_same_gradients(model, twin, tolerance=1e-5)


def test_minilm_parameters_and_gradients():
    model, twin = load("minilm"), torch_models.minilm()
    assert sum(parameter.numel() for parameter in model.parameters()) == 22_565_376
    feed = make_feed("minilm", 3, 17)
    feed["attention_mask"][1, 9:] = 0
    loss_of(tynx, model(feed)).backward()
    hidden = twin(**{name: torch.from_numpy(x) for name, x in feed.items()}).last_hidden_state
    loss_of(torch, hidden).backward()
    in_file = model.onnx_names
    assert_same_gradients(model, twin, lambda name: "MatMul" in in_file[name])


def test_distilgpt2_has_the_parameters_and_gradients_of_pytorch():
    model, twin = load("distilgpt2"), torch_models.distilgpt2()
    counts = [sum(parameter.numel() for parameter in each.parameters()) for each in (model, twin)]
    assert counts[0] == counts[1]
    ids = make_feed("distilgpt2", 2, 9)["input_ids"]
    loss_of(tynx, model(ids)).backward()
    loss_of(torch, twin(torch.from_numpy(ids))).backward()
    # The file knows the tied embedding by its other name.
    twin.model.transformer.wte.weight = None
    assert_same_gradients(model, twin)


def training_losses(model, feed, steps, compiled, lr=1e-4):
    optimizer = tynx.optim.Adam(model.parameters(), lr=lr)
    calls = []

    def step(*inputs):
        calls.append(None)
        optimizer.zero_grad()
        loss = loss_of(tynx, first_output(model(*inputs)))
        loss.backward()
        optimizer.step()
        return loss

    run = tynx.compile(step, fullgraph=True) if compiled else step
    losses = [run(*map(tynx.from_numpy, feed.values())).item() for _ in range(steps)]
    assert len(calls) == (1 if compiled else steps)
    return losses


def assert_onnx_runtime_reproduces(model, feed, tmp_path, tolerance=1e-5):
    model.save(tmp_path / "tuned.onnx")
    expected = onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(None, feed)[0]
    with tynx.no_grad():
        assert relative_error(first_output(model(feed)).numpy(), expected) < tolerance


@pytest.mark.parametrize("name", ["resnet18", "minilm"])
def test_ten_captured_steps_give_the_losses_of_ten_eager_ones(name, tmp_path):
    feed, model = make_feed(name, 2, 16), load(name)
    captured = training_losses(model, feed, 10, compiled=True, lr=1e-5)
    eager = training_losses(load(name), feed, 10, compiled=False, lr=1e-5)
    assert captured == pytest.approx(eager, rel=1e-3)
    assert captured[-1] < captured[0]
    assert_onnx_runtime_reproduces(model, make_feed(name, 1, 9), tmp_path)


@pytest.mark.parametrize(
    ("name", "lr"), [("policy", 1e-3), ("mobilenetv2", 1e-6), ("distilgpt2", 1e-5)]
)
def test_fine_tunes(name, lr, tmp_path):
    feed, model = make_feed(name, 2, 8), load(name)
    losses = training_losses(model, feed, 3, compiled=True, lr=lr)
    assert losses[-1] < losses[0]
    assert_onnx_runtime_reproduces(model, feed, tmp_path, 1e-3 if name == "mobilenetv2" else 1e-5)


def test_silero_fine_tunes_through_its_branches(tmp_path):
    feed, model = make_feed("silero-vad", 4), load("silero-vad")
    optimizer = tynx.optim.Adam(model.parameters(), lr=1e-3)
    losses = []
    for _ in range(10):
        optimizer.zero_grad()
        loss = -model(feed)["output"].log().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    assert_onnx_runtime_reproduces(model, feed, tmp_path, 1e-4)


def test_int8_minilm_says_why_it_does_not_train():
    with pytest.warns(UserWarning, match="are quantised"):
        model = tynx.load(models.path("minilm-int8"), trainable="auto")
    assert sum(entry.frozen for entry in model.trainability_report().constants) == 39
    assert not any("scale" in name for name in model.onnx_names.values())
    with pytest.raises(tynx.onnx.NotTrainableError, match=r"\(MatMulInteger\) blocks the gradient"):
        model.require_trainable()


@pytest.mark.parametrize("dynamo", [False, True])
def test_an_export_with_a_fixed_batch_gets_a_new_head_and_trains_in_batches(dynamo, tmp_path):
    from transformers import ViTConfig, ViTForImageClassification

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = ViTConfig(image_size=16, patch_size=4, num_hidden_layers=2, num_labels=5, **sizes)
    twin = torch_models.Logits(ViTForImageClassification(config)).eval()
    path, images = tmp_path / "vit.onnx", torch.randn(6, 3, 16, 16)
    torch.onnx.export(twin, (images[:1],), path, input_names=["x"], dynamo=dynamo, verbose=False)

    model, feed = tynx.load(path, trainable="auto", batch="dynamic"), {"x": images.numpy()}
    assert relative_error(model(feed).detach().numpy(), twin(images).detach().numpy()) < 1e-5
    losses = training_losses(model.replace_head(11), feed, 5, compiled=True, lr=1e-3)
    assert losses[-1] < losses[0]
    assert model(feed).shape == (6, 11)
    assert_onnx_runtime_reproduces(model, feed, tmp_path)
    onnx.checker.check_model(tmp_path / "tuned.onnx", full_check=True)


class TiedLanguageModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(20, 8)
        self.layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.output = torch.nn.Linear(8, 20, bias=False)
        self.output.weight = self.embedding.weight
        self.register_buffer("mask", torch.full((7, 7), -torch.inf).triu(1))

    def forward(self, ids):
        return self.output(self.layer(self.embedding(ids), self.mask))


def test_an_untrained_export_has_the_ties_and_gradients_of_pytorch(tmp_path):
    torch.manual_seed(0)
    twin, ids = TiedLanguageModel().eval(), torch.randint(20, (4, 7))
    torch.onnx.export(twin, (ids[:1],), tmp_path / "tied.onnx", input_names=["ids"], dynamo=False)
    model = tynx.load(tmp_path / "tied.onnx", trainable="auto", batch="dynamic")
    loss_of(tynx, model(ids.numpy())).backward()
    loss_of(torch, twin(ids)).backward()
    in_file = model.onnx_names
    assert_same_gradients(model, twin, lambda name: "MatMul" in in_file[name])
    assert_onnx_runtime_reproduces(model, {"ids": ids.numpy()}, tmp_path)
