"""How each dtype is held on the GPU.

Kernels compute in words, so the small dtypes are rounded or wrapped after every operation. In
memory they take a word each too, unless they are packed. 64-bit integers are pairs of words.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ._tape import Taped

PAIR = "vec2<u32>"


class Form(NamedTuple):
    wgsl: str
    held_as: str
    """The dtype whose bytes are in the buffer."""
    kind: str
    bits: int
    narrow: str = "{}"
    """Brings a value of `held_as` into this dtype's range."""

    @property
    def itemsize(self) -> int:
        return max(self.bits // 8, 4)


FORMS = {
    "bool": Form("u32", "uint32", "b", 1),
    "int8": Form("i32", "int32", "i", 8, "((({}) << 24u) >> 24u)"),
    "int16": Form("i32", "int32", "i", 16, "((({}) << 16u) >> 16u)"),
    "int32": Form("i32", "int32", "i", 32),
    "int64": Form(PAIR, "int64", "i", 64),
    "uint8": Form("u32", "uint32", "u", 8, "(({}) & 0xffu)"),
    "uint16": Form("u32", "uint32", "u", 16, "(({}) & 0xffffu)"),
    "uint32": Form("u32", "uint32", "u", 32),
    "uint64": Form(PAIR, "uint64", "u", 64),
    "float16": Form("f32", "float32", "f", 16, "round_to_float16({})"),
    "bfloat16": Form("f32", "float32", "f", 16, "drop_bits({}, 16u)"),
    "float32": Form("f32", "float32", "f", 32),
    "float64": Form("f64", "float64", "f", 64),
}


class Packing(NamedTuple):
    """Elements that are narrower in memory than in a kernel. It is named by the dtype in memory."""

    itemsize: int
    element: str
    one: str
    """Reads element {address} of {memory}, an array of `element`."""
    vector: str
    four: str
    """Unpacks {0}, a `vector`."""


# Threads cannot write parts of a word apart, so only arrays from the host are packed as bytes.
PACKINGS = {
    "float16": Packing(2, "f16", "f32({memory}[{address}])", "vec4<f16>", "vec4<f32>({0})"),
    "uint8": Packing(
        1,
        "u32",
        "(({memory}[{address} / 4u] >> ({address} % 4u * 8u)) & 255u)",
        "u32",
        "((vec4({0}) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u))",
    ),
    "int8": Packing(
        1,
        "i32",
        "(({memory}[{address} / 4u] << (24u - {address} % 4u * 8u)) >> 24u)",
        "i32",
        "((vec4({0}) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u))",
    ),
}


def packing_of(dtype: str, name: str) -> Packing:
    """The packing of that name, or with none how a dtype is held by itself."""
    wgsl, itemsize = FORMS[dtype].wgsl, FORMS[dtype].itemsize
    return PACKINGS.get(name) or Packing(
        itemsize, wgsl, "{memory}[{address}]", f"vec4<{wgsl}>", "{0}"
    )


def words_of(number: Any, dtype: str) -> tuple[int, ...]:
    """The words that hold a number."""
    if isinstance(number, Taped) and dtype in ("int64", "uint32"):
        return (number % 2**32, number // 2**32 % 2**32)[: FORMS[dtype].itemsize // 4]
    with np.errstate(over="ignore"):
        array = np.array([number], "float32" if dtype == "bfloat16" else dtype)
    words: list[int] = array.astype(FORMS[dtype].held_as).view(np.uint32).tolist()
    if dtype == "bfloat16" and number == number:
        return ((words[0] + 0x7FFF + (words[0] >> 16 & 1)) & 0xFFFF0000,)
    return tuple(words)


def least(dtype: str) -> float:
    form = FORMS[dtype]
    return -np.inf if form.kind == "f" else -(1 << form.bits - 1) if form.kind == "i" else 0


def greatest(dtype: str) -> float:
    form = FORMS[dtype]
    return np.inf if form.kind == "f" else (1 << form.bits - (form.kind == "i")) - 1
