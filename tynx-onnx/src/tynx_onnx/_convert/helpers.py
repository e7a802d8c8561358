"""The functions that a converted file defines for itself, if its `forward` calls them."""

from __future__ import annotations

import textwrap

_PYTHON_LOOP = '''\
def {name}(fed: Tensor, weight: Tensor, bias: Tensor, h: Tensor) -> Tensor:
    """Every step's state, given the input's share of the gates."""
    outputs = []
    for x in fed.unbind():
{step}
        outputs.append(h)
    return LIB.stack(outputs)
'''
_PYTHON_CELLS = {
    "rnn_tanh": "h = LIB.tanh(x + F.linear(h, weight, bias))",
    "rnn_relu": "h = F.relu(x + F.linear(h, weight, bias))",
    "gru": """\
x, y = x.chunk(3, dim=1), F.linear(h, weight, bias).chunk(3, dim=1)
new = LIB.tanh(x[2] + LIB.sigmoid(x[0] + y[0]) * y[2])
h = new + LIB.sigmoid(x[1] + y[1]) * (h - new)""",
    "gru_reset_first": """\
x, w, b = x.chunk(3, dim=1), weight.chunk(3), bias.chunk(3)
reset = LIB.sigmoid(x[0] + F.linear(h, w[0], b[0]))
new = LIB.tanh(x[2] + F.linear(reset * h, w[2], b[2]))
h = new + LIB.sigmoid(x[1] + F.linear(h, w[1], b[1])) * (h - new)""",
}

_RUST_LOOP = """\
/// Every step's state, given the input's share of the gates.
fn {name}(fed: Tensor<3>, weight: Tensor<2>, bias: Tensor<1>, mut h: Tensor<2>) -> Tensor<3> {{
    let recall = |h: Tensor<2>| linear(h, weight.clone().transpose(), Some(bias.clone()));
    let outputs = fed.iter_dim(0).map(|x| {{
        let x = x.squeeze_dim::<2>(0);
{step}
        h.clone()
    }});
    Tensor::stack(outputs.collect(), 0)
}}
"""
_RUST_CELLS = {
    "rnn_tanh": "h = (x + recall(h.clone())).tanh();",
    "rnn_relu": "h = relu(x + recall(h.clone()));",
    "gru": """\
let (x, y) = (x.chunk(3, 1), recall(h.clone()).chunk(3, 1));
let gate = |i: usize| sigmoid(x[i].clone() + y[i].clone());
let new = (x[2].clone() + gate(0) * y[2].clone()).tanh();
h = new.clone() + gate(1) * (h.clone() - new);""",
    "gru_reset_first": """\
let (x, y) = (x.chunk(3, 1), recall(h.clone()).chunk(3, 1));
let gate = |i: usize| sigmoid(x[i].clone() + y[i].clone());
let new = (x[2].clone() + recall(gate(0) * h.clone()).chunk(3, 1).remove(2)).tanh();
h = new.clone() + gate(1) * (h.clone() - new);""",
}

CELLS = ("lstm", *_PYTHON_CELLS)


def _loops(template: str, cells: dict[str, str]) -> dict[str, str]:
    return {
        name: template.format(name=name, step=textwrap.indent(step, " " * 8))
        for name, step in cells.items()
    }


PYTHON = {
    "wrap_negative": '''\
def wrap_negative(indices: Tensor, size: int) -> Tensor:
    """Count negative indices from the end, as ONNX does."""
    return LIB.where((indices < 0) & (indices >= -size), indices + size, indices)
''',
    "quantize": '''\
def quantize(x: Tensor, zero_point: Tensor | float, low: float, high: float) -> Tensor:
    """Round and saturate. Within the range, the gradient passes straight through."""
    rounded = x.detach().round() + zero_point
    limited = rounded.clamp(low, high)
    return limited - LIB.where(limited == rounded, x.detach() - x, 0.0)
''',
    "log_softmax": '''\
def log_softmax(x: Tensor, dim: int) -> Tensor:
    """As `F.log_softmax`, which rounds the results that are very close to 0 to 0."""
    wide = x.to(LIB.promote_types(x.dtype, LIB.float32))
    shifted = wide - wide.detach().amax(dim, keepdim=True)
    top = shifted == 0
    rest = LIB.where(top, shifted.expm1(), shifted.exp()).sum(dim, keepdim=True)
    return (shifted - LIB.log1p(rest + (top.sum(dim, keepdim=True) - 1))).to(x.dtype)
''',
    "replaced": '''\
def replaced(x: Tensor, update: Tensor, *region: slice) -> Tensor:
    """`x` after `x[region] = update`, without writing in place."""
    at = LIB.arange(x.numel(), device=x.device).reshape(x.shape)[region]
    return x.flatten().scatter(0, at.flatten(), update.flatten()).reshape(x.shape)
''',
    "lstm": '''\
def lstm(
    fed: Tensor, weight: Tensor, bias: Tensor, h: Tensor, c: Tensor
) -> tuple[Tensor, Tensor]:
    """Every step's `h` and the last `c`, given the input's share of the gates."""
    outputs = []
    for x in fed.unbind():
        admit, keep, new, emit = (x + F.linear(h, weight, bias)).chunk(4, dim=1)
        c = LIB.sigmoid(keep) * c + LIB.sigmoid(admit) * LIB.tanh(new)
        h = LIB.sigmoid(emit) * LIB.tanh(c)
        outputs.append(h)
    return LIB.stack(outputs), c
''',
    **_loops(_PYTHON_LOOP, _PYTHON_CELLS),
}
"""`LIB` stands for `tynx` or `torch`."""

RUST = {
    "wrap_negative": """\
/// Counts negative indices from the end, as ONNX does.
fn wrap_negative<const D: usize>(indices: Tensor<D, Int>, size: usize) -> Tensor<D, Int> {
    let negative = indices.clone().lower_elem(0);
    indices.clone().mask_where(negative, indices + size as i64)
}
""",
    "lstm": """\
/// Every step's `h` and the last `c`, given the input's share of the gates.
fn lstm(
    fed: Tensor<3>,
    weight: Tensor<2>,
    bias: Tensor<1>,
    mut h: Tensor<2>,
    mut c: Tensor<2>,
) -> (Tensor<3>, Tensor<2>) {
    let outputs = fed.iter_dim(0).map(|x| {
        let recalled = linear(h.clone(), weight.clone().transpose(), Some(bias.clone()));
        let gates = (x.squeeze_dim::<2>(0) + recalled).chunk(4, 1);
        let [admit, keep, new, emit] = core::array::from_fn(|i| gates[i].clone());
        c = sigmoid(keep) * c.clone() + sigmoid(admit) * new.tanh();
        h = sigmoid(emit) * c.clone().tanh();
        h.clone()
    });
    (Tensor::stack(outputs.collect(), 0), c)
}
""",
    **_loops(_RUST_LOOP, _RUST_CELLS),
}
