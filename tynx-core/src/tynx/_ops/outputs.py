"""The `out=` argument of the functions that `tynx` exports."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tynx._dtypes import category
from tynx._engine.tensor import Tensor
from tynx._errors import DTypeError, ShapeError
from tynx._ops.inplace import copy_
from tynx._ops.reshaping import resize_


def _check(name: str, result: Tensor, out: object) -> None:
    if not isinstance(out, Tensor):
        raise TypeError(f"{name}: expected a Tensor as out, got {type(out).__name__}")
    if category(result.dtype) > category(out.dtype):
        raise DTypeError(f"{name}: a {out.dtype} out cannot hold a {result.dtype} result")
    if out.shape != result.shape and out.numel():
        raise ShapeError(
            f"{name}: expected an out of shape {result.shape}, or an empty one; got {out.shape}"
        )


def _stored(name: str, result: Any, out: Any) -> Any:
    several = isinstance(result, tuple)
    if several and (not isinstance(out, tuple | list) or len(out) != len(result)):
        raise TypeError(f"{name}: expected a tuple of {len(result)} tensors as out")
    pairs = list(zip(result, out, strict=True)) if several else [(result, out)]
    for value, target in pairs:
        _check(name, value, target)
    for value, target in pairs:
        copy_(resize_(target, value.shape), value)
    return getattr(result, "_make", tuple)(out) if several else out


def taking_out(function: Callable[..., Any], name: str, creates: bool) -> Callable[..., Any]:
    """`function`, also taking `out=`. One that `creates` a tensor makes it in out's dtype."""

    @functools.wraps(function)
    def call(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        if out is None:
            return function(*args, **kwargs)
        if creates and isinstance(out, Tensor):
            kwargs = {"dtype": out.dtype, "device": out.device} | kwargs
        return _stored(name, function(*args, **kwargs), out)

    # Pickle finds a function by these.
    call.__module__, call.__qualname__ = "tynx", name
    return call
