"""Weight norm and spectral norm train as PyTorch's do, from the same `state_dict`."""

import copy
import operator
import pickle

import numpy as np
import pytest
import torch

import tynx

LAYERS = {
    "linear": (lambda nn: nn.Linear(4, 3), "weight"),
    "transposed": (lambda nn: nn.ConvTranspose1d(3, 2, 3), "weight"),
    "recurrent": (lambda nn: nn.GRUCell(4, 2), "weight_ih"),
}
NORMS = ["weight_norm", "spectral_norm"]
NORMS += [f"parametrizations.{name}" for name in NORMS]
X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def normalised(library, norm, layer, **options):
    make, name = LAYERS[layer]
    return operator.attrgetter(norm)(library.nn.utils)(make(library.nn), name, **options)


def state_of(model):
    return {name: tynx.tensor(x.numpy()) for name, x in model.state_dict().items()}


def trained(library, model, wrap=lambda step: step):
    optimizer = library.optim.SGD(model.parameters(), 0.1)

    @wrap
    def step(x):
        optimizer.zero_grad()
        (model(x) - model(x * 2).sin()).square().mean().backward()
        optimizer.step()

    for _ in range(4):
        step(library.tensor(X))
    assert getattr(step, "graph_count", 1) == 1
    return model.eval()(library.tensor(X)).tolist()


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("norm", NORMS)
def test_training_copying_and_removal(norm, layer, captured):
    options = {"dim": None} if layer == "recurrent" else {}
    ours, theirs = (normalised(library, norm, layer, **options) for library in (tynx, torch))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(state_of(theirs))
    ours = pickle.loads(pickle.dumps(copy.deepcopy(ours)))
    wrap = tynx.compile(fullgraph=True) if captured else lambda step: step
    expected = trained(torch, theirs)
    np.testing.assert_allclose(trained(tynx, ours, wrap), expected, atol=1e-5)

    utils, name = tynx.nn.utils, LAYERS[layer][1]
    getattr(utils, f"remove_{norm}", utils.parametrize.remove_parametrizations)(ours, name)
    assert set(ours.state_dict()) == set(LAYERS[layer][0](tynx.nn).state_dict())
    np.testing.assert_allclose(ours(tynx.tensor(X)).tolist(), expected, atol=1e-5)


def test_the_older_keys_load_into_the_parametrization():
    theirs = torch.nn.Sequential(normalised(torch, "weight_norm", "linear"))
    ours = tynx.nn.Sequential(normalised(tynx, "parametrizations.weight_norm", "linear"))
    ours.load_state_dict(state_of(theirs))
    np.testing.assert_allclose(trained(tynx, ours), trained(torch, theirs), atol=1e-5)


@pytest.mark.parametrize("library", [tynx, torch])
def test_initialising_after_the_older_spectral_norm_sets_the_original(library):
    layer = normalised(library, "spectral_norm", "linear")
    library.nn.init.constant_(layer.weight, 2)
    assert (layer.weight_orig == 2).all()


def test_layers_are_where_pytorch_defines_them():
    for name, layer in vars(tynx.nn).copy().items():
        if isinstance(layer, type) and issubclass(layer, tynx.nn.Module) and "Parallel" not in name:
            path = getattr(torch.nn, name).__module__.removeprefix("torch.")
            assert operator.attrgetter(f"{path}.{name}")(tynx) is layer
