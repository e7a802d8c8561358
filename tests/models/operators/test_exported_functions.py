"""PyTorch functions that export to unusual graphs: values and gradients against PyTorch."""

import io
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tynx


def assigned(x):
    y = x.clone()
    y[:, 1:3, ::2] = x[:, :2, ::2] * 2
    y[y > 1] = 0.5
    return y


def looped(x):
    rows = []
    for index in range(x.size(2)):
        rows.append(x[:, :, index] * index)
    return torch.stack(rows, 1)


def flow(x):
    grid = x[:, :2].permute(0, 2, 3, 1)
    return F.grid_sample(x, grid, align_corners=False, padding_mode="reflection")


def spectrum(x):
    window = torch.hann_window(16)
    return torch.stft(x.flatten(1), 16, 4, window=window, return_complex=False)


def smoothed_loss(x):
    return F.cross_entropy(x, x.argmin(1), ignore_index=1, weight=torch.arange(1.0, 5))


# The oldest opset that PyTorch writes each in.
FUNCTIONS = {
    "assignment": (11, assigned),
    "masked select": (11, lambda x: x[x > 0.3]),
    "advanced indexing": (9, lambda x: x[:, [0, 2], :, [1, 7]]),
    "bilinear": (11, lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear")),
    "bicubic": (11, lambda x: F.interpolate(x, (5, 13), mode="bicubic", align_corners=True)),
    "nearest": (9, lambda x: F.interpolate(x, scale_factor=2.0)),
    "nearest by size": (11, lambda x: F.interpolate(x, (x.size(2) + 3, 5))),
    "circular pad": (11, lambda x: F.pad(x, (2, 1, 0, 3), mode="circular")),
    "reflect pad": (9, lambda x: F.pad(x, (2, 1, 0, 3), mode="reflect")),
    "ceil pool": (10, lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)),
    "pool indices": (9, lambda x: F.max_pool2d(x, 2, return_indices=True)[1] * x.mean()),
    "unfold": (11, lambda x: F.unfold(x, (2, 3), padding=1, stride=2)),
    "pixel shuffle": (11, lambda x: F.pixel_shuffle(x, 2)),
    "group norm": (11, lambda x: F.group_norm(x, 2)),
    "normalize": (9, lambda x: F.normalize(x, dim=1)),
    "variance": (9, lambda x: x.std((1, 3))),
    "roll": (10, lambda x: x.roll((1, -2), (2, 3)).flip(1)),
    "sort": (11, lambda x: x.sort(2).values.cumsum(3)),
    "scatter add": (16, lambda x: x.scatter_add(1, x.argsort(1) // 2, x.cos())),
    "repeat interleave": (13, lambda x: x.repeat_interleave(2, 2)),
    "diagonal": (14, lambda x: x.tril(1).diagonal(0, 2, 3)),
    "chunks": (11, lambda x: torch.cat(x.chunk(3, 3)[::-1], 3)),
    "einsum": (12, lambda x: torch.einsum("bchw,bdhw->bcd", x, x)),
    "remainder": (10, lambda x: x % 0.7 + torch.atan2(x, x.flip(3))),
    "one hot": (11, lambda x: F.one_hot(x.argmax(1), 4) * x.mean()),
    "scripted loop": (13, torch.jit.script(looped)),
    "flow": (16, flow),
    "spectrum": (17, spectrum),
    "loss": (12, smoothed_loss),
    "attention": (14, lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True)),
}


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("newest", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name, newest):
    opset, function = FUNCTIONS[name]
    torch.manual_seed(0)
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Wrapped(function),
            (torch.randn(2, 4, 6, 8),),
            file,
            input_names=["x"],
            dynamic_axes={"x": {0: "batch", 2: "height"}},
            opset_version=20 if newest else opset,
            dynamo=False,
        )
    session = tynx.Session(file.getvalue())
    for shape in ((2, 4, 6, 8), (3, 4, 10, 8)):
        x = torch.randn(shape, requires_grad=True)
        ours = tynx.tensor(x.detach().numpy(), requires_grad=True)
        expected, actual = function(x), session(ours)
        for y in (expected, actual):
            y.sin().sum().backward()
        (plain,) = session.run(None, {"x": x.detach().numpy()})
        for result in (plain, actual.detach().numpy()):
            np.testing.assert_allclose(result, expected.detach().numpy(), rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(ours.grad.numpy(), x.grad.numpy(), rtol=1e-3, atol=1e-3)
