"""Graphs that tempt a compiler: things to fuse, views to fold, memory to reuse."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tynx.backend import Backend, Graph, Node, Spec

from ._cases_optional import OPTIONAL
from ._compare import upload
from ._data import Ints, Source, Value, value
from ._reference import answer


class Draft:
    """Builds a graph, and its expected values beside it."""

    def __init__(self, seed: str) -> None:
        self.draw = Source(seed)
        self.values: list[Value] = []
        self.inputs: list[int] = []
        self.stable: list[int] = []
        self.constants: list[int] = []
        self.nodes: list[Node] = []

    def _add(self, item: Value) -> int:
        self.values.append(item)
        return len(self.values) - 1

    def given(self, item: Value) -> int:
        self.inputs.append(self._add(item))
        return self.inputs[-1]

    def input(self, *shape: int) -> int:
        return self.given(self.draw(shape))

    def weight(self, *shape: int) -> int:
        self.stable.append(self.given(self.draw(shape, scale=0.2)))
        return self.stable[-1]

    def constant(self, data: Any, dtype: str = "float32") -> int:
        self.constants.append(self._add(value(data, dtype)))
        return self.constants[-1]

    def shape(self, index: int) -> Ints:
        return self.values[index].array.shape

    def several(self, primitive: str, *inputs: int, **settings: Any) -> tuple[int, ...]:
        results = answer(primitive, [self.values[index] for index in inputs], settings)
        outputs = tuple(map(self._add, results))
        self.nodes.append(Node(primitive, inputs, outputs, settings, ""))
        return outputs

    def __call__(self, primitive: str, *inputs: int, **settings: Any) -> int:
        return self.several(primitive, *inputs, **settings)[0]

    def suits(self, backend: Backend) -> bool:
        """Whether core could hand this graph to the backend as it is."""
        specs = [item.spec for item in self.values]
        return all(spec.dtype in backend.dtypes for spec in specs) and all(
            backend.accepts(node.primitive, [specs[index] for index in node.inputs], node.settings)
            for node in self.nodes
            if node.primitive in OPTIONAL
        )

    def finish(self, backend: Backend, outputs: Sequence[int]) -> Graph:
        specs: list[Spec] = [item.spec for item in self.values]
        constants = {index: upload(backend, self.values[index]) for index in self.constants}
        return Graph(specs, self.inputs, self.nodes, outputs, constants, self.stable)


def _passthrough(b: Draft) -> list[int]:
    x, y, _unused = b.input(3, 4), b.input(3, 4), b.input(2)
    z = b("neg", y)
    return [x, z, z, b.constant([1, 2], "int64"), b("reshape", z, shape=(12,)), b("exp", y)]


def _elementwise(b: Draft) -> list[int]:
    x, row, column = b.input(6, 20), b.input(20), b.input(6, 1)
    shared = b("tanh", b("add", b("mul", x, b.constant(0.5)), row))
    mask = b("lt", shared, b("sin", column))
    count = b("sum", b("cast", mask, dtype="int64"), axes=(1,), keepdims=False)
    return [b("where", mask, b("mul", shared, shared), x), shared, count]


def _many_operands(b: Draft) -> list[int]:
    total = b.input(5, 4)
    for _ in range(40):
        total = b("add", total, b.input(5, 4))
    return [total]


def _views(b: Draft) -> list[int]:
    x = b("exp", b.input(4, 6, 8))
    turned = b("permute", x, axes=(2, 0, 1))
    part = b("slice", turned, starts=(1, 0, 2), sizes=(3, 4, 2), steps=(2, 1, 3))
    flat = b("reshape", b("flip", part, axes=(0, 2)), shape=(6, 4))
    wide = b("expand", b("max", x, axes=(1, 2), keepdims=False), shape=(6, 4))
    joined = b("concat", flat, wide, b("sub", flat, wide), axis=1)
    patched = b("slice_assign", joined, flat, starts=(0, 1), steps=(1, 3))
    return [patched, joined, turned, b("cumsum", part, axis=1)]


def _swap(b: Draft) -> list[int]:
    """Every result could reuse the memory of an input that another result still needs."""
    x, y = b.input(16, 16), b.input(16, 16)
    turned = b("add", x, b("permute", x, axes=(1, 0)))
    return [b("add", x, y), b("sub", x, y), turned, b("matmul", y, x)]


def _dense_layers(b: Draft) -> list[int]:
    x, first, second = b.input(2, 33, 24), b.weight(40, 24), b.weight(40, 24)
    hidden = b("add", b("matmul", x, b("permute", first, axes=(1, 0))), b.weight(40))
    y = b("add", b("matmul", b("tanh", hidden), second), x)
    rows = b("reshape", y, shape=(66, 24))
    gram = b("matmul", b("permute", rows, axes=(1, 0)), b("reshape", hidden, shape=(66, 40)))
    return [y, gram, b("sum", hidden, axes=(0, 1), keepdims=False)]


def _transformer(b: Draft) -> list[int]:
    x = b.input(2, 12, 32)

    def heads() -> int:
        projected = b("add", b("matmul", x, b.weight(32, 32)), b.weight(32))
        return b("permute", b("reshape", projected, shape=(2, 12, 4, 8)), axes=(0, 2, 1, 3))

    mixed = b("attention", heads(), heads(), heads(), b.input(2, 1, 1, 12), scale=0.35)
    merged = b("reshape", b("permute", mixed, axes=(0, 2, 1, 3)), shape=(2, 12, 32))
    normed = b("layer_norm", b("add", merged, x), b.weight(32), b.weight(32), eps=1e-5)
    hidden = b("add", b("matmul", normed, b.weight(32, 48)), b.weight(48))
    return [b("softmax", b("gelu", hidden, approximate="none"), axis=2), normed]


def _window(stride: int) -> dict[str, Ints]:
    ones = (1, 1)
    return {"strides": (stride,) * 2, "pads_before": ones, "pads_after": ones, "dilations": ones}


def _residual_block(b: Draft) -> list[int]:
    stem = b("conv", b.input(2, 3, 18, 18), b.weight(16, 3, 3, 3), **_window(1), groups=1)
    pooled = b("max_pool", b("relu", stem), kernel=(3, 3), **_window(2))
    inner = b("conv", pooled, b.weight(16, 16, 3, 3), b.weight(16), **_window(1), groups=1)
    outer = b("conv", b("relu", inner), b.weight(16, 1, 3, 3), **_window(1), groups=16)
    y = b("relu", b("add", outer, pooled))
    return [y, b("sum", y, axes=(2, 3), keepdims=True), b("reshape", inner, shape=(2, 1296))]


def _convolution_gradients(b: Draft, gated: bool = True) -> list[int]:
    x, weight, g = b.input(2, 8, 9, 9), b.input(12, 8, 3, 3), b.input(2, 12, 5, 5)
    y = b("relu", b("conv", x, weight, **_window(2), groups=1))
    g = b("relu_backward" if gated else "mul", g, y)
    dx = b("conv_input_grad", g, weight, **_window(2), groups=1, size=(9, 9))
    dw = b("conv_weight_grad", g, x, **_window(2), groups=1, kernel=(3, 3))
    return [b("add", dx, x), b("sub", weight, dw), b("sum", g, axes=(0, 2, 3), keepdims=False)]


def _optimizer(b: Draft) -> list[int]:
    param, m, x = b.input(12, 8), b.input(12, 8), b.input(12, 12)
    v, step = b.given(b.draw.between(0.5, 2, (12, 8))), b.given(value(3, "float32"))
    rates = b.constant([0.1, 0.1, 0.001, 1e-8, 0, 0.01])
    updated = b.several("adam_update", param, b("matmul", x, param), m, v, step, rates)
    return [*updated, b("sum", param, axes=(0, 1), keepdims=False)]


def _random(seed: int) -> Callable[[Draft], list[int]]:
    def build(b: Draft) -> list[int]:
        choose = Source(str(seed)).random
        pool = [b.input(8, 8), b.input(8, 8), b.weight(8, 8)]
        for _ in range(14):
            x, y = (pool[-1 - int(i) % len(pool)] for i in choose.geometric(0.4, 2) - 1)
            kind, axis = int(choose.integers(7)), int(choose.integers(2))
            if kind == 0:
                pool.append(b("permute", x, axes=(1, 0)))
            elif kind == 1:
                pool.append(b("flip", x, axes=(axis,)))
            elif kind == 2:
                pool.append(b("mul", b("matmul", x, y), b.constant(0.25)))
            elif kind == 3:
                pool.append(b("sub", x, b("max", y, axes=(axis,), keepdims=bool(seed % 2))))
            elif kind == 4:
                pool.append(b("tanh", x))
            else:
                pool.append(b(("add", "maximum")[axis], x, y))
        return [pool[-1], *(int(index) for index in choose.choice(pool, 3))]

    return build


GRAPHS: dict[str, Callable[[Draft], list[int]]] = {
    "passthrough": _passthrough,
    "elementwise": _elementwise,
    "many operands": _many_operands,
    "views": _views,
    "swap": _swap,
    "dense layers": _dense_layers,
    "transformer": _transformer,
    "residual block": _residual_block,
    "convolution gradients": _convolution_gradients,
    "smooth convolution gradients": lambda b: _convolution_gradients(b, gated=False),
    "optimizer": _optimizer,
    **{f"random {seed}": _random(seed) for seed in range(12)},
}
