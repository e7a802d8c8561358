"""The operators of `ai.onnx.ml` that look strings and categories up, or make or read dicts.

These run on the host.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tynx.extend import uncollected
from tynx_onnx._ir.values import Known
from tynx_onnx._operators._binding.registry import lowers
from tynx_onnx._operators._binding.signature import Context
from tynx_onnx._operators.common import ML


def _positions(ctx: Context, x: NDArray[Any], keys: Sequence[Any], first: bool) -> NDArray[Any]:
    """Where each element is among the keys, or -1. Of equal keys the last or `first` counts."""

    def build() -> dict[Any, int]:
        numbered = [(None if key != key else key, at) for at, key in enumerate(keys)]
        if numbered and isinstance(numbered[0][0], str) != (x.dtype == object):
            raise TypeError(f"expected keys such as {numbered[0][0]!r}, got {ctx.dtype(0)}")
        return dict(numbered[::-1] if first else numbered)

    table = ctx.remembered(build, ("positions", x.dtype == object))
    items = x.ravel().tolist()
    if len(keys) <= 128:  # Python fills bytes sooner than NumPy fills an array.
        found = np.frombuffer(bytearray(map(table.get, items, itertools.repeat(255))), np.int8)
    else:
        found = np.fromiter(map(table.get, items, itertools.repeat(-1)), np.int64, x.size)
    positions = found.reshape(x.shape)
    if None in table:  # NaN equals nothing, so it has a key of its own.
        positions[x != x] = table[None]
    return positions


def _mapped(
    ctx: Context, x: NDArray[Any], keys: Sequence[Any], values: Any, default: Any, dtype: Any
) -> NDArray[Any]:
    if len(keys) != len(values):
        raise ValueError(f"expected a value for each of {len(keys)} keys, got {len(values)}")
    table = ctx.remembered(lambda: np.array([*values, default], dtype), ("values", dtype))
    is_first = ctx.node.op_type == "LabelEncoder" and ctx.opset > 1
    found: NDArray[Any] = table.take(_positions(ctx, x.ravel(), keys, is_first))
    return found.reshape(x.shape)


@lowers("CategoryMapper", domain=ML, eager=True)
def category_mapper(
    ctx: Context,
    x: NDArray[Any],
    *,
    cats_int64s: Sequence[int],
    cats_strings: list[str],
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> NDArray[Any]:
    if x.dtype == object:
        return _mapped(ctx, x, cats_strings, cats_int64s, default_int64, np.int64)
    return _mapped(ctx, x, cats_int64s, cats_strings, default_string, object)


@lowers("LabelEncoder", domain=ML, until=2, eager=True)
def label_encoder_1(
    ctx: Context,
    x: NDArray[Any],
    *,
    classes_strings: list[str],
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> NDArray[Any]:
    return category_mapper(
        ctx,
        x,
        cats_int64s=range(len(classes_strings)),
        cats_strings=classes_strings,
        default_int64=default_int64,
        default_string=default_string,
    )


@lowers("LabelEncoder", domain=ML, since=2, eager=True)
def label_encoder(
    ctx: Context,
    x: NDArray[Any],
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: NDArray[Any] | None = None,
    keys_floats: list[float] | None = None,
    keys_int64s: list[int] | None = None,
    keys_strings: list[str] | None = None,
    keys_tensor: NDArray[Any] | None = None,
    values_floats: list[float] | None = None,
    values_int64s: list[int] | None = None,
    values_strings: list[str] | None = None,
    values_tensor: NDArray[Any] | None = None,
) -> NDArray[Any]:
    keys: Any = keys_floats or keys_int64s or keys_strings or []
    keys = keys if keys_tensor is None else keys_tensor
    values: Any = values_floats or values_int64s or values_strings or []
    dtype = np.dtype(np.float32 if values_floats else np.int64 if values_int64s else object)
    if values_tensor is not None:
        values, dtype = values_tensor, values_tensor.dtype
    default = {"f": default_float, "O": default_string}.get(dtype.kind, default_int64)
    default = default if default_tensor is None else default_tensor.item()
    return _mapped(ctx, x, keys, values, default, dtype)


@lowers("OneHotEncoder", domain=ML, eager=True)
def one_hot_encoder(
    ctx: Context,
    x: NDArray[Any],
    *,
    cats_int64s: list[int] | None = None,
    cats_strings: list[str] | None = None,
    zeros: int = 1,
) -> Known:
    categories: list[Any] = cats_strings or cats_int64s or []
    given = x
    if x.dtype != object:
        with np.errstate(invalid="ignore"):  # NaN becomes an integer that is no category.
            given = x.astype(np.int64)
    positions = _positions(ctx, given, categories, False)
    if not zeros and (positions < 0).any():
        raise ValueError(f"expected one of the categories, got {x[positions < 0].tolist()[0]!r}")
    encoded, known = np.zeros((x.size, len(categories)), np.float32), np.flatnonzero(positions >= 0)
    encoded[known, positions.reshape(-1)[known]] = 1
    return Known(encoded.reshape(*x.shape, len(categories)), "float32", is_new=True)


@lowers("ZipMap", domain=ML, eager=True)
def zip_map(
    x: NDArray[Any],
    *,
    classlabels_int64s: list[int] | None = None,
    classlabels_strings: list[str] | None = None,
) -> Known:
    labels: list[Any] = classlabels_strings or classlabels_int64s or []
    if x.ndim not in (1, 2) or x.shape[-1] != len(labels):
        raise ValueError(f"expected rows of {len(labels)} scores, got shape {list(x.shape)}")
    table = x.reshape(-1, len(labels))
    maps = map(dict, map(zip, itertools.repeat(labels), zip(*table.T.tolist(), strict=True)))
    with uncollected():
        return Known(np.fromiter(maps, object, len(table)), "map")


def _maps(x: Known) -> list[dict[Any, Any]]:
    if x.dtype != "map":
        raise TypeError(f"expected a dict, got {x.dtype}")
    return list(x.array.flat)


@lowers("DictVectorizer", domain=ML, eager=True)
def dict_vectorizer(
    x: Known,
    *,
    int64_vocabulary: list[int] | None = None,
    string_vocabulary: list[str] | None = None,
) -> NDArray[Any]:
    vocabulary: list[Any] = string_vocabulary or int64_vocabulary or []
    maps = _maps(x)
    dtype = x.array.dtype.metadata["values"] if x.array.dtype.metadata else np.float32
    absent = "" if dtype == np.dtype(object) else 0
    rows = [[entries.get(key, absent) for key in vocabulary] for entries in maps]
    return np.array(rows, dtype).reshape(len(maps), len(vocabulary))


@lowers("CastMap", domain=ML, eager=True)
def cast_map(
    x: Known,
    *,
    cast_to: Literal["TO_FLOAT", "TO_STRING", "TO_INT64"] = "TO_FLOAT",
    map_form: Literal["DENSE", "SPARSE"] = "DENSE",
    max_map: int = 1,
) -> NDArray[Any]:
    def converted(value: Any) -> Any:
        if cast_to == "TO_STRING":
            return value if isinstance(value, str) else f"{value:f}"
        return float(value) if cast_to == "TO_FLOAT" else int(float(value))

    absent = "0.f" if cast_to == "TO_STRING" else 0
    rows = [
        [
            converted(entries[key]) if key in entries else absent
            for key in (sorted(entries) if map_form == "DENSE" else range(max_map))
        ]
        for entries in _maps(x)
    ]
    return np.array(rows, {"TO_FLOAT": np.float32, "TO_INT64": np.int64}.get(cast_to, object))
