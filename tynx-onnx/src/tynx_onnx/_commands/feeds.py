"""Inputs from NumPy files, or random ones."""

from __future__ import annotations

import argparse
import os
import zipfile
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tynx.extend import files
from tynx_onnx._ir.dtypes import FLOATS, INTEGERS, numpy_dtype
from tynx_onnx._ir.interface import ValueInfo, unknown_name

Array: TypeAlias = NDArray[Any]

_IMAGE_SIDE = 224
_LENGTH = 16


def read_arrays(path: str) -> Array | dict[str, Array]:
    """The array of an .npy, or those of an .npz. Nothing is unpickled."""
    if not os.path.isfile(path):
        problem = "is a folder" if os.path.isdir(path) else "does not exist"
        raise FileNotFoundError(f"expected an .npy or .npz file, but {path!r} {problem}")
    with open(path, "rb") as stream:
        head = stream.read(files.HEAD_BYTES)
    if not head.startswith((b"\x93NUMPY", b"PK")):
        kind = files.looks_like(head) or "something else"
        raise ValueError(f"expected an .npy or .npz file, but {path!r} is {kind}")
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            arrays = dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"cannot read {path!r}: {error}") from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ValueError(f"expected an .npz file, but {path!r} is another kind of zip archive")
    return arrays


def as_declared(array: Array, info: ValueInfo) -> Array:
    """Numbers in the input's dtype, where that only rounds floats. The model refuses the rest."""
    if array.dtype.kind not in "biuf" or info.dtype not in (*FLOATS, *INTEGERS, "bool"):
        return array
    with np.errstate(invalid="ignore"):
        converted = array.astype(numpy_dtype(info.dtype), copy=False)
    return converted if info.dtype in FLOATS or np.array_equal(converted, array) else array


def gather_feeds(
    arguments: argparse.Namespace, inputs: Sequence[ValueInfo]
) -> tuple[dict[str, Array], set[str]]:
    """A value for each input, and the names of those that are random."""
    infos = {info.name: info for info in inputs}
    feeds = _from_files([*arguments.inputs, *arguments.input], list(infos))
    for name in feeds.keys() - infos.keys():
        raise ValueError(unknown_name("input", name, list(infos)))
    missing = [info for info in inputs if info.name not in feeds]
    if feeds and missing and not arguments.random:
        names = [info.name for info in missing]
        raise ValueError(f"no file gives the inputs {names}; add one, or --random")
    feeds = {n: as_declared(x, infos[n]) for n, x in feeds.items()}

    shapes, sizes = dict(arguments.shape), dict(arguments.dim)
    symbols = [size for info in inputs for size in info.shape if isinstance(size, str)]
    for name in sizes.keys() - set(symbols):
        raise ValueError(unknown_name("dynamic size", name, list(dict.fromkeys(symbols))))
    for name in shapes.keys() - infos.keys():
        raise ValueError(unknown_name("input", name, list(infos)))
    for name, shape in (shapes | {name: array.shape for name, array in feeds.items()}).items():
        declared = infos[name].shape
        sizes = {s: n for s, n in zip(declared, shape, strict=False) if isinstance(s, str)} | sizes
    random = np.random.default_rng(arguments.seed)
    for info in missing:
        shape = shapes[info.name] if info.name in shapes else _shape(info, sizes)
        feeds[info.name] = _drawn(info, shape, random)
    return feeds, {info.name for info in missing}


def _file_contents(text: str, names: Sequence[str]) -> dict[str, Array] | list[Array]:
    """The arrays that one argument gives: by name, or by position."""
    name, _, path = (
        text.partition("=") if "=" in text and not os.path.exists(text) else ("", "", text)
    )
    found = read_arrays(path)
    arrays = list(found.values()) if isinstance(found, dict) else [found]
    if name:
        if len(arrays) != 1:
            raise ValueError(f"expected one array for {name!r}, but {path!r} has {len(arrays)}")
        return {name: arrays[0]}
    # np.savez calls arrays that have no name arr_0, arr_1 and so on.
    is_unnamed = not isinstance(found, dict) or ("arr_0" in found and "arr_0" not in names)
    return arrays if is_unnamed or len(arrays) == len(names) == 1 else dict(found)


def _from_files(texts: Sequence[str], names: Sequence[str]) -> dict[str, Array]:
    feeds: dict[str, Array] = {}
    by_position: list[Array] = []
    for contents in (_file_contents(text, names) for text in texts):
        if isinstance(contents, list):
            by_position += contents
            continue
        for repeated in feeds.keys() & contents.keys():
            raise ValueError(f"the input {repeated!r} is given twice")
        feeds |= contents
    free = [name for name in names if name not in feeds]
    if len(by_position) > len(free):
        count = len(feeds) + len(by_position)
        raise ValueError(f"expected {len(names)} inputs {list(names)}, got {count}")
    return feeds | dict(zip(free, by_position, strict=False))


def _shape(info: ValueInfo, sizes: dict[str, int]) -> list[int]:
    if not info._has_shape:
        raise ValueError(f"the input {info.name!r} has no shape; give a file, or --shape")
    shape = []
    for axis, size in enumerate(info.shape):
        is_side = len(info.shape) == 4 and axis > 1 and info.shape[1] in (1, 3)
        usual = 1 if axis == 0 else _IMAGE_SIDE if is_side else _LENGTH
        known = sizes.setdefault(size, usual) if isinstance(size, str) else size
        shape.append(usual if known is None else known)
    return shape


def _drawn(info: ValueInfo, shape: Sequence[int], random: np.random.Generator) -> Array:
    if not info.type.startswith("tensor") or info.dtype in (None, "string"):
        raise ValueError(f"cannot draw the input {info.name!r}, a {info.type}; give it in a file")
    dtype = numpy_dtype(str(info.dtype))
    if "mask" in info.name.lower():
        return np.ones(shape, dtype)
    if info.dtype in FLOATS:
        return np.asarray(random.standard_normal(shape)).astype(dtype)
    # 0 and 1 are valid as ids of any table, as token types and as flags.
    return np.asarray(random.integers(0, 256 if info.dtype == "uint8" else 2, shape)).astype(dtype)
