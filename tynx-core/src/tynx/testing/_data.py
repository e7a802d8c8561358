"""Operands and cases, and the values that fill them."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tynx.backend import Spec

Array: TypeAlias = NDArray[Any]
Ints: TypeAlias = tuple[int, ...]

FLOATS = ("float32", "float64", "float16", "bfloat16")
SIGNED = ("int64", "int32", "int16", "int8")
INTS = (*SIGNED, "uint64", "uint32", "uint16", "uint8")
NUMBERS = FLOATS + INTS
ALL = (*NUMBERS, "bool")

NAN = float("nan")
INF = float("inf")


@dataclass(frozen=True)
class Value:
    """An array and its dtype's name. A bfloat16 value is held as float32."""

    array: Array
    dtype: str

    @property
    def spec(self) -> Spec:
        return Spec(self.array.shape, self.dtype)


@dataclass(frozen=True)
class Case:
    """One call of a primitive. `layout` names the view through which the operands arrive."""

    primitive: str
    operands: tuple[Value, ...]
    settings: Mapping[str, Any] = field(default_factory=dict)
    raises: type[Exception] | None = None
    layout: str = "dense"
    slack: float = 0.0
    """A further error that the specification allows, relative to the largest element."""

    @property
    def dtypes(self) -> set[str]:
        return {value.dtype for value in self.operands} | {self.settings.get("dtype", "bool")}

    def __str__(self) -> str:
        parts = [f"{value.dtype}{list(value.array.shape)}" for value in self.operands]
        parts += [f"{name}={setting!r}" for name, setting in self.settings.items()]
        suffix = "" if self.layout == "dense" else f" on {self.layout} operands"
        return f"{self.primitive}({', '.join(parts)}){suffix}"


def case(primitive: str, *operands: Value, **settings: Any) -> Case:
    return Case(primitive, operands, settings)


def failing(error: type[Exception], primitive: str, *operands: Value, **settings: Any) -> Case:
    return Case(primitive, operands, settings, error)


def value(data: Any, dtype: str) -> Value:
    """Round floats to `dtype`, or wrap integers of any size into it."""
    if dtype in INTS:
        exact = np.asarray(data, dtype=object)
        words = [int(item) % 2**64 for item in exact.ravel()]
        return Value(np.array(words, np.uint64).astype(dtype).reshape(exact.shape), dtype)
    with np.errstate(over="ignore"):
        array = np.array(data, "float32" if dtype == "bfloat16" else dtype)
    if dtype == "bfloat16":
        bits = array.reshape(-1).view(np.uint32)
        rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
        array = np.where(np.isnan(array), array, rounded.reshape(array.shape))
    return Value(array, dtype)


def extremes(dtype: str) -> Value:
    """The values of a dtype at which kernels tend to go wrong."""
    if dtype == "bool":
        return value([False, True], dtype)
    if dtype in FLOATS:
        finite = [0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 2, -3, 1e-3, -1e-3, 20, -20, 100]
        return value([*finite, -100, INF, -INF, NAN], dtype)
    limits = np.iinfo(dtype)
    half = 1 << limits.bits // 2
    return value(
        [0, 1, -1, 2, -7, half - 1, half, -half, limits.max, limits.max - 1, limits.min], dtype
    )


class Source:
    """Random operands, the same in every run."""

    def __init__(self, seed: str) -> None:
        self.random = np.random.default_rng(zlib.crc32(seed.encode()))

    def __call__(self, shape: Ints, dtype: str = "float32", scale: float = 1.0) -> Value:
        """Normal floats, or integers from the dtype's whole range."""
        if dtype in FLOATS:
            return value(self.random.standard_normal(shape) * scale, dtype)
        if dtype == "bool":
            return Value(np.asarray(self.random.random(shape) < 0.5), dtype)
        limits = np.iinfo(dtype)
        words = self.random.integers(limits.min, limits.max, shape, np.dtype(dtype), True)
        return Value(np.asarray(words), dtype)

    def between(self, low: float, high: float, shape: Ints, dtype: str = "float32") -> Value:
        return value(self.random.uniform(low, high, shape), dtype)

    def ties(self, shape: Ints, dtype: str = "float32") -> Value:
        """Few distinct values, so that many are equal."""
        return value(self.random.integers(-2, 3, shape), dtype)

    def indices(self, shape: Ints, size: int) -> Value:
        return Value(np.asarray(self.random.integers(0, max(size, 1), shape, np.int64)), "int64")

    def spiked(self, shape: Ints, dtype: str, *spikes: float) -> Value:
        """Normal floats, about one in ten replaced by one of `spikes`."""
        array = self(shape, dtype).array
        positions = self.random.permutation(array.size)[: max(array.size // 10, len(spikes))]
        np.put(array, positions, spikes)
        return Value(array, dtype)
