"""Every layer has PyTorch's state, initialisation, results and gradients."""

import inspect

import numpy as np
import pytest
import torch

import tynx
from support.expressions import arrays_of, assert_same, evaluate, tensors_of, values_and_gradients
from support.layer_cases import LAYERS, RANDOM

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def assert_same_distribution(mine, theirs, name):
    mine, theirs = (np.sort(x.detach().numpy().ravel()) for x in (mine, theirs))
    if theirs.size > 1 and theirs[0] == theirs[-1]:
        np.testing.assert_array_equal(mine, theirs, err_msg=name)
    elif theirs.size >= 200:
        # Kolmogorov and Smirnov's test, at a significance of about 1e-6.
        points = np.concatenate([mine, theirs])
        gap = np.abs(np.searchsorted(mine, points) - np.searchsorted(theirs, points)).max()
        assert gap / theirs.size < 2.7 * np.sqrt(2 / theirs.size), name
        assert 0.8 < mine.std() / theirs.std() < 1.25, name


@pytest.mark.parametrize(("make", "call"), LAYERS)
def test_layer(make, call):
    torch.manual_seed(0), tynx.manual_seed(0)
    mine, theirs = evaluate(tynx, make, {}), evaluate(torch, make, {})
    assert list(mine.state_dict()) == list(theirs.state_dict())
    assert list(dict(mine.named_parameters())) == list(dict(theirs.named_parameters()))
    for name, value in theirs.state_dict().items():
        assert_same_distribution(mine.state_dict()[name], value, name)
    for parameter in theirs.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1
    mine.load_state_dict({k: tynx.from_numpy(x.numpy()) for k, x in theirs.state_dict().items()})
    arrays = arrays_of(call, "float32")
    for training in (True, True, False):
        got, expected = (
            values_and_gradients(
                library,
                call,
                {**tensors_of(library, arrays), "layer": layer.train(training)},
                layer.parameters(),
            )
            for library, layer in ((tynx, mine), (torch, theirs))
        )
        assert_same(got[0], expected[0], 1e-5, "result")
        assert_same(got[1], expected[1], 5e-5, "gradient")
        assert_same(list(mine.buffers()), list(theirs.buffers()), 1e-5, "buffer")


def parameters_of(function):
    kinds = inspect.Parameter
    listed = inspect.signature(function).parameters.values()
    named = [p for p in listed if p.kind not in (kinds.VAR_POSITIONAL, kinds.VAR_KEYWORD)]
    return [p for p in named if not p.name.startswith("_")]


def written_in_python():
    for mine, theirs in ((tynx.nn, torch.nn), (tynx.nn.functional, torch.nn.functional)):
        for name in mine.__all__:
            twin = getattr(theirs, name)
            source = twin.__init__ if inspect.isclass(twin) else twin
            if inspect.isfunction(source) and len(parameters_of(source)) > 1:
                yield pytest.param(getattr(mine, name), twin, id=name)
    for name in tynx.nn.init.__all__:
        yield pytest.param(getattr(tynx.nn.init, name), getattr(torch.nn.init, name), id=name)


@pytest.mark.parametrize(("mine", "theirs"), list(written_in_python()))
def test_positional_arguments_and_defaults_are_torchs(mine, theirs):
    ours, reference = parameters_of(mine), parameters_of(theirs)
    positional = [p.name for p in ours if p.kind is not p.KEYWORD_ONLY]
    shared = min(len(positional), len(reference))
    assert positional[:shared] == [p.name for p in reference[:shared]]
    defaults = {p.name: p.default for p in reference}
    for p in ours:
        if p.name in defaults and not callable(p.default):
            assert p.default == defaults[p.name], p.name


@pytest.mark.parametrize(
    "expression",
    [*RANDOM, "nn.init.orthogonal_(T.zeros(100, 30, 3), 2)"],
)
def test_random_values_have_torchs_distribution(expression):
    results = []
    for library in (tynx, torch):
        library.manual_seed(0)
        results.append(evaluate(library, expression, {}))
    assert results[0].shape == results[1].shape
    assert results[0].numpy().dtype == results[1].numpy().dtype
    assert_same_distribution(*results, expression)


@pytest.mark.parametrize(
    "expression",
    [
        "nn.utils.clip_grad_norm_([a, v], 0.5)",
        "nn.utils.clip_grad_norm_([a, v], 100)",
        "nn.utils.clip_grad_norm_([a, v], 0.5, inf)",
        "nn.utils.clip_grad_norm_(a, 0.5, 1), v",
        "nn.utils.clip_grad_value_([a, v], 0.5)",
        "nn.utils.vector_to_parameters(T.arange(16.0), [a, v])",
    ],
)
def test_updates_of_parameters_and_gradients(expression):
    outcomes = []
    for library in (tynx, torch):
        inputs = tensors_of(library, arrays_of("a, v", "float32"))
        (inputs["a"] * inputs["v"]).sum().backward()
        result = evaluate(library, expression, inputs)
        result = result[0] if isinstance(result, tuple) else result
        outcomes.append([result, *inputs.values(), *(x.grad for x in inputs.values())])
    assert_same(*outcomes, 1e-6, "value")


@pytest.mark.parametrize("needs_input_grad", [True, False])
def test_backward_hooks(needs_input_grad):
    outcomes = []
    for library in (tynx, torch):
        layer, seen = library.nn.PReLU(), []

        def hook(module, grad_input, grad_output, seen=seen):
            seen += [*grad_input, *grad_output]
            return (grad_input[0] * 2,) if needs_input_grad else None

        layer.register_full_backward_hook(hook)
        x = library.tensor([1.0, -2.0], requires_grad=needs_input_grad)
        layer(x).square().sum().backward()
        outcomes.append([*seen, x.grad, layer.weight.grad])
    assert_same(*outcomes, 1e-6, "gradient")
