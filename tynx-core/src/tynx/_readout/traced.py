"""A traced forward, and the means to check a printed form of it against the code."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import tynx
from tynx._capture import trees
from tynx._capture.program import Value
from tynx._devices import Device
from tynx._dim import substitute
from tynx._engine.composites import Composite
from tynx._engine.tensor import Tensor
from tynx._readout.statements import Statement

Sizes = dict[str, int]
"""A value for each symbol."""

_TOLERANCES = {"float16": 3e-2, "bfloat16": 1e-1, "float32": 2e-3, "float64": 1e-5}


class DynamicAxisError(ValueError):
    """An axis was declared dynamic, but one graph cannot serve all of its sizes."""


class Axis(NamedTuple):
    """Where a symbol is read: `inputs[input].shape[axis]`. `name` is the caller's."""

    input: int
    axis: int
    name: str


class Weight(NamedTuple):
    """A tensor from outside. `tensor` is a snapshot, and `trains` says if it is a Parameter."""

    name: str
    tensor: Tensor
    trains: bool


@dataclass
class Traced:
    """A value is an input, a weight, a constant (its `array` is set) or a statement's output."""

    inputs: list[Value]
    outputs: list[Value]
    result_tree: trees.Tree
    weights: dict[Value, Weight]
    statements: list[Statement]
    symbols: dict[str, Axis]
    examples: list[Tensor]
    function: Callable[..., Any]
    """The traced code, as a function of the flat inputs."""
    device: Device
    guards: Mapping[str, Any]
    """What the trace assumed of the symbols."""
    composites: Sequence[Composite]

    @property
    def is_random(self) -> bool:
        return any(statement.name == "random_uniform" for statement in self.statements)

    @property
    def example_sizes(self) -> Sizes:
        return {s: self.examples[at.input].shape[at.axis] for s, at in self.symbols.items()}

    def inputs_at(self, sizes: Sizes) -> list[Tensor]:
        """Inputs of other sizes. They repeat the examples, so that token ids stay valid."""
        if sizes == self.example_sizes:
            return self.examples
        random, resized = np.random.default_rng(0), []
        for example, value in zip(self.examples, self.inputs, strict=True):
            array, shape = example.numpy(), substitute(tuple(value.shape), sizes)
            if array.size == 0:
                array = np.zeros(shape, array.dtype)
            for axis, size in enumerate(shape):
                if size != array.shape[axis]:
                    array = array.take(np.arange(size) % array.shape[axis], axis)
            if example.dtype.is_floating_point:  # Equal rows would hide a mix-up of rows.
                array = (array * random.uniform(0.5, 1, shape)).astype(array.dtype)
            resized.append(tynx.from_numpy(np.asarray(array)).to(example.device, example.dtype))
        return resized

    def other_sizes(self, symbol: str) -> list[Sizes]:
        """Sizes to try, in which this symbol is not as in the examples."""
        return other_sizes(self.example_sizes, symbol)

    def expected(self, inputs: Sequence[Tensor], must_work: bool = False) -> list[Tensor] | None:
        """What the code itself returns, or None if it does not accept these inputs."""
        results: list[Tensor] = []
        try:
            with tynx.no_grad():
                trees.flatten(self.function(*inputs), results)
        except Exception:
            if must_work:
                raise
            return None
        return results

    def describe(self, sizes: Sizes) -> str:
        return ", ".join(f"{self.symbols[symbol].name}={size}" for symbol, size in sizes.items())


def difference(got: Sequence[Tensor], expected: Sequence[Tensor], values: bool) -> str | None:
    """How two lists of results differ, beyond rounding. Without `values`, only in shape."""
    if len(got) != len(expected):
        return f"expected {len(expected)} outputs, got {len(got)}"
    for index, (x, y) in enumerate(zip(got, expected, strict=True)):
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            return f"expected output {index} to be {y.dtype} {y.shape}, got {x.dtype} {x.shape}"
        a, b = x.numpy(), y.numpy()
        if not values or np.array_equal(a, b, equal_nan=True):
            continue
        finite = np.isfinite(b)
        if not y.dtype.is_floating_point or not np.array_equal(a[~finite], b[~finite], True):
            return f"output {index} has other values"
        a, b = a[finite].astype(np.float64), b[finite].astype(np.float64)
        error = np.linalg.norm(a - b) / max(float(np.linalg.norm(b)), 1e-3 * math.sqrt(b.size))
        if not error <= _TOLERANCES[y.dtype]:
            return f"output {index} has a relative error of {error:.2g}"
    return None


def varied(sizes: Sizes, symbol: str, size: int) -> Iterator[Sizes]:
    """One symbol changed: alone, with those of equal size, and with all in proportion."""
    yield sizes | {symbol: size}
    yield {s: size if n == sizes[symbol] else n for s, n in sizes.items()}
    yield {s: n * size // sizes[symbol] for s, n in sizes.items()} if sizes[symbol] else sizes
    yield {s: max(n + size - sizes[symbol], 1) for s, n in sizes.items()}


def other_sizes(sizes: Sizes, symbol: str) -> list[Sizes]:
    size = sizes[symbol]
    others = (size + 1, size + 2, 2 * size, 3 * size, size - 1, size // 2)
    trials = [t for n in others if n > 0 for t in varied(sizes, symbol, n) if t[symbol] != size]
    return [trial for index, trial in enumerate(trials) if trial not in trials[:index]]
