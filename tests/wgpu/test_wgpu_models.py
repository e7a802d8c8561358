"""Whole networks, against ONNX Runtime and against flex."""

import numpy as np
import pytest

import tynx
from support import small_models
from tynx import nn
from tynx.nn import functional


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 3, 2, 1, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1),
        )
        self.block = nn.Sequential(
            nn.Conv2d(16, 16, 3, 1, 1, groups=16), nn.GELU(), nn.Conv2d(16, 16, 1)
        )
        self.head = nn.Linear(16, 5)

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.block(x)).mean((2, 3)))


class Attentive(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(50, 32), nn.LayerNorm(32)
        self.mix, self.head = nn.Linear(32, 96, bias=False), nn.Linear(32, 5)

    def forward(self, ids):
        x = self.embedding(ids)
        q, k, v = self.mix(x).reshape(4, 12, 3, 4, 8).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.head(self.norm(x + mixed.transpose(1, 2).reshape(4, 12, 32)).mean(1))


def _parameters_after_training(build, inputs, device, compiled):
    tynx.manual_seed(0)
    model = build().to(device)
    optimizer = tynx.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    labels = tynx.tensor([0, 3, 1, 4], device=device)

    def step(x):
        optimizer.zero_grad()
        functional.cross_entropy(model(x), labels).backward()
        optimizer.step()

    run = tynx.compile(step, fullgraph=True) if compiled else step
    for _ in range(4):
        run(tynx.from_numpy(inputs).to(device))
    return {name: value.numpy() for name, value in model.state_dict().items()}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("build", "inputs"),
    [
        (Convolutional, small_models.normal(4, 3, 20, 20)),
        (Attentive, np.arange(48).reshape(4, 12) % 17),
    ],
    ids=["convolutional", "attentive"],
)
def test_training_matches_flex(build, inputs, compiled):
    expected = _parameters_after_training(build, inputs, "flex", compiled=False)
    for name, value in _parameters_after_training(build, inputs, "wgpu", compiled).items():
        np.testing.assert_allclose(value, expected[name], rtol=1e-4, atol=1e-5, err_msg=name)


def test_a_session_matches_onnx_runtime_at_several_sizes():
    proto = small_models.mlp()
    session, declared = tynx.Session(proto, backend="wgpu"), proto.graph.input[0]
    for batch in (1, 40, 1, 0):
        feed = {
            declared.name: small_models.normal(
                batch, declared.type.tensor_type.shape.dim[1].dim_value
            )
        }
        small_models.assert_same(session.run(None, feed), small_models.ort_run(proto, feed))
