"""Module and the containers."""

import copy
from collections import OrderedDict

import pytest

import tynx
from tynx import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(tynx.ones(2))
        self.count = nn.Buffer(tynx.zeros((), dtype=tynx.long))
        self.register_buffer("cache", tynx.ones(2), persistent=False)
        self.body = nn.Sequential(OrderedDict(first=nn.Linear(2, 2), norm=nn.BatchNorm1d(2)))
        self.tied = self.body.first

    def forward(self, x):
        return self.body(x) * self.scale


def test_names_and_look_ups():
    net = Net()
    assert list(net.state_dict())[:4] == ["scale", "count", "body.first.weight", "body.first.bias"]
    assert "tied.weight" in net.state_dict() and "cache" not in net.state_dict()
    assert len(list(net.parameters())) == 5
    assert net.get_buffer("body.norm.running_var") is net.body[1].running_var
    assert net.get_parameter("tied.bias") is net.get_submodule("body.first").bias
    with pytest.raises(AttributeError, match="no buffer 'scale'"):
        net.get_buffer("scale")


def test_to_casts_floats_and_keeps_the_parameters():
    net = Net()
    before = list(net.parameters())
    net.double()
    assert all(a is b for a, b in zip(before, net.parameters(), strict=True))
    assert (net.scale.dtype, net.cache.dtype, net.count.dtype) == ("float64", "float64", "int64")


def test_a_load_that_does_not_fit_changes_nothing():
    net, state = Net(), Net().state_dict()
    before = copy.deepcopy(net.state_dict())
    del state["count"]
    state["scale"] = tynx.ones(3)
    with pytest.raises(RuntimeError, match=r"missing keys: count.*size mismatch for scale"):
        net.load_state_dict(state)
    assert all(value.equal(before[key]) for key, value in net.state_dict().items())


def test_weights_without_batch_norms_counter_load():
    state = {key: x + 1 for key, x in nn.BatchNorm1d(2).state_dict().items() if x.shape}
    layer = nn.BatchNorm1d(2)
    assert layer.load_state_dict(state) == ([], [])
    assert layer.running_var.tolist() == [2, 2]


def test_apply_and_modes_reach_every_module():
    net, seen = Net(), []
    net.eval().apply(lambda module: seen.append((type(module), module.training)))
    assert seen[:3] == [(nn.Linear, False), (nn.BatchNorm1d, False), (nn.Sequential, False)]


def test_hooks_change_values_until_removed():
    layer, x = nn.Identity(), tynx.ones(1, requires_grad=True)
    handles = [
        layer.register_forward_pre_hook(lambda module, args: args[0] + 1),
        layer.register_forward_hook(lambda module, args, output: output * 10),
        layer.register_full_backward_hook(lambda module, into, out_of: (into[0] * 3,)),
    ]
    (y := layer(x)).backward()
    assert (y.item(), x.grad.item()) == (20, 30)
    for handle in handles:
        handle.remove()
    assert layer(x) is x


def test_forgetting_to_initialise_is_explained():
    class Careless(nn.Module):
        def __init__(self):
            self.layer = nn.ReLU()

    with pytest.raises(AttributeError, match=r"must call super\(\).__init__"):
        Careless()


@pytest.mark.parametrize("make", [nn.ModuleList, lambda layers: nn.Sequential(*layers)])
def test_lists_of_modules(make):
    a, b, c, d = (nn.Linear(1, 1, bias=False) for _ in range(4))
    layers = make([a, b])
    layers.append(c).insert(0, d)
    assert list(layers) == [d, a, b, c] and layers[-1] is c
    assert type(layers[1:3]) is type(layers) and list(layers[1:3]) == [a, b]
    assert layers.pop(1) is a
    layers[0] = a
    layers += [d]
    assert list(layers.state_dict()) == [f"{index}.weight" for index in range(4)]
    assert list(layers.children()) == [a, b, c, d]
    with pytest.raises(IndexError, match="out of range"):
        layers[4]
    with pytest.raises(TypeError, match="expected a Module"):
        layers.append(tynx.relu)


def test_dicts_of_modules_and_containers_of_parameters():
    heads = nn.ModuleDict({"b": nn.ReLU(), "a": nn.PReLU()})
    heads["c"] = heads.pop("b")
    assert list(heads) == ["a", "c"] and "b" not in heads and heads.a is heads["a"]
    named = nn.ParameterDict({"b": tynx.ones(1), "a": nn.Parameter(tynx.ones(2))})
    listed = nn.ParameterList([tynx.ones(1)]).append(named["a"])
    assert list(named.state_dict()) == ["a", "b"] and list(listed.state_dict()) == ["0", "1"]
    assert named["b"].requires_grad and listed[1] is named.a


def test_a_captured_call_sees_a_changed_container():
    model = nn.Sequential(nn.Identity())
    call, x = tynx.compile(lambda x: model(x), fullgraph=True), tynx.tensor(-1.0)
    assert call(x).item() == -1
    model.append(nn.ReLU())
    assert call(x).item() == 0
    del model[1]
    assert call(x).item() == -1
