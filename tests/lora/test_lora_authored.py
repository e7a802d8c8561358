import copy
import pickle

import numpy as np
import pytest
from safetensors.numpy import load_file

import tynx
from tynx import lora, nn
from tynx._saving import objects
from tynx.nn import functional as F


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 8))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.body(x).tanh())


def net():
    tynx.manual_seed(0)
    return Net()


def data():
    random = np.random.default_rng(0)
    return tynx.Tensor(random.normal(size=(32, 6))), tynx.Tensor(random.integers(0, 3, 32))


def disturb(model):
    with tynx.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.copy_(tynx.randn(parameter.shape))


def values(model):
    return {name: value.numpy().copy() for name, value in model.state_dict().items()}


def assert_close(a, b):
    np.testing.assert_allclose(a.detach().numpy(), b.detach().numpy(), rtol=1e-4, atol=1e-5)


def test_a_new_adapter_changes_nothing_and_is_all_that_trains():
    model, (x, _) = net(), data()
    before = model(x)
    assert lora.add(model, "body", rank=2) == ["body.0.weight", "body.2.weight"]
    assert_close(model(x), before)
    training = {name: p.shape for name, p in model.named_parameters() if p.requires_grad}
    assert training == {
        "body.0.lora_A": (2, 6),
        "body.0.lora_B": (10, 2),
        "body.2.lora_A": (2, 10),
        "body.2.lora_B": (8, 2),
    }


def test_values_and_gradients_follow_the_formula():
    layer, (x, _) = nn.Linear(6, 4), data()
    lora.add(layer, rank=3, alpha=12)
    disturb(layer)
    w, bias, a, b = (values(layer)[name] for name in ("weight", "bias", "lora_A", "lora_B"))
    y = layer(x)
    np.testing.assert_allclose(y.detach().numpy(), x.numpy() @ (w + 4 * b @ a).T + bias, atol=1e-4)
    y.sum().backward()
    whole = np.ones((4, 32)) @ x.numpy()
    np.testing.assert_allclose(layer.lora_A.grad.numpy(), 4 * b.T @ whole, atol=1e-3)
    np.testing.assert_allclose(layer.lora_B.grad.numpy(), 4 * whole @ a.T, atol=1e-3)


def test_captured_training_moves_only_the_adapters_and_merging_keeps_the_result():
    model, (x, y) = net(), data()
    original = values(model)
    lora.add(model, rank=4)
    optimizer = tynx.optim.Adam(model.parameters(), lr=0.03)

    @tynx.compile(fullgraph=True)
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    losses = [step(x, y).item() for _ in range(60)]
    assert losses[-1] < 0.3 * losses[0]
    assert all(np.array_equal(values(model)[name], old) for name, old in original.items())
    tuned = model(x)
    lora.merge(model)
    assert values(model).keys() == original.keys() and type(model.head) is nn.Linear
    assert_close(model(x), tuned)


def test_a_compiled_forward_sees_adapters_come_and_go():
    model, (x, _) = net(), data()
    forward = tynx.compile(tynx.no_grad()(lambda x: model(x)), fullgraph=True)
    before = forward(x)
    lora.add(model, "head")
    disturb(model)
    assert_close(forward(x), model(x))
    assert not np.allclose(forward(x).numpy(), before.numpy())
    lora.remove(model)
    assert_close(forward(x), before)


def test_attention_is_adapted_though_it_reads_its_weights_directly():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    x = tynx.randn(2, 5, 8)
    names = lora.add(layer, "self_attn", rank=2)
    assert names == ["self_attn.in_proj_weight", "self_attn.out_proj.weight"]
    disturb(layer)
    y = layer(x)
    (y * tynx.randn(y.shape)).sum().backward()
    gradients = [p.grad for name, p in layer.named_parameters() if "lora" in name]
    assert len(gradients) == 4 and all(np.abs(g.numpy()).max() > 0 for g in gradients)
    lora.merge(layer)
    assert_close(layer(x), y)


def test_merging_a_tied_weight_leaves_the_embedding_alone():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7, bias=False))
    model[1].weight = model[0].weight
    assert lora.add(model) == ["1.weight"]
    disturb(model)
    ids = tynx.arange(7)
    tuned = model(ids)
    lora.merge(model)
    assert_close(model(ids), tuned)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_an_adapted_model_is_copied_whole(clone):
    model, (x, _) = net(), data()
    lora.add(model, rank=2)
    disturb(model)
    twin, expected = clone(model), model(x)
    lora.remove(model)
    assert_close(twin(x), expected)
    lora.merge(twin)
    assert_close(twin(x), expected)


def test_half_precision_weights_get_float32_adapters():
    layer = nn.Linear(6, 4).half()
    lora.add(layer)
    assert layer.lora_A.dtype == "float32" and layer(data()[0].half()).dtype == "float16"


def test_adapters_save_alone_with_whatever_else_trains(tmp_path):
    model, (x, _) = net(), data()
    lora.add(model, "body.0", rank=2, alpha=5)
    lora.add(model, "body.2", rank=3)
    disturb(model)
    model.head.bias.requires_grad_(True).data.add_(1)
    lora.save(model, tmp_path / "adapters.safetensors")
    assert {
        name.removeprefix("parameters.") for name in load_file(tmp_path / "adapters.safetensors")
    } == {
        *(f"body.{layer}.lora_{factor}" for layer in (0, 2) for factor in "AB"),
        "head.bias",
    }
    fresh = net()
    assert lora.load(fresh, tmp_path / "adapters.safetensors") == lora.adapted(model)
    assert_close(fresh(x), model(x))
    disturb(fresh)
    lora.load(fresh, tmp_path / "adapters.safetensors")
    assert_close(fresh(x), model(x))


def test_a_file_of_version_1_opens(request):
    layer = nn.Linear(2, 1, bias=False)
    layer.weight.data.fill_(1)
    lora.load(layer, request.path.with_name("adapters-v1.safetensors"))
    # A is [[1, 2]], B is [[3]], and alpha / rank is 2.
    assert layer(tynx.ones(1, 2)).item() == 2 + 2 * 3 * (1 + 2)


def test_adapters_that_do_not_fit_change_nothing(tmp_path):
    model = net()
    lora.add(model, rank=2)
    lora.save(model, tmp_path / "a")
    other = net()
    other.head = nn.Linear(8, 5)
    other.body[0] = nn.Identity()
    with pytest.raises(tynx.CheckpointError) as caught:
        lora.load(other, tmp_path / "a")
    assert "no linear weight 'body.0.weight'" in str(caught.value)
    assert "'head.lora_B': expected shape (5, 2), got (3, 2)" in str(caught.value)
    assert lora.adapted(other) == [] and all(p.requires_grad for p in other.parameters())


def test_other_files_are_refused(tmp_path):
    tynx.save(net().state_dict(), tmp_path / "weights")
    with pytest.raises(tynx.CheckpointError, match="expected adapters"):
        lora.load(net(), tmp_path / "weights")
    objects.write(lambda: {"version": 2}, tmp_path / "newer", "lora")
    with pytest.raises(tynx.CheckpointError, match="got version 2"):
        lora.load(net(), tmp_path / "newer")


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda m: lora.add(m, "haed"), "no linear weight matches 'haed'.*'head.weight'"),
        (lambda m: lora.add(m, rank=0), "rank of 1 or more"),
        (lambda m: lora.add(m, alpha=0), "positive alpha"),
        (lambda m: (lora.add(m), lora.add(m, "head")), "has an adapter already"),
        (lambda m: lora.add(nn.Embedding(3, 3)), "has no linear weight"),
        (lora.merge, "has no adapter"),
    ],
)
def test_mistakes_are_named(action, message):
    with pytest.raises(ValueError, match=message):
        action(net())
