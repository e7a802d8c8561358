"""Checks on a tensor's values that a captured graph repeats on every replay."""

from __future__ import annotations

from tynx import _dtypes
from tynx._engine.state import current, using
from tynx._engine.tensor import Tensor
from tynx._errors import OperandError
from tynx._primitives.indexing import take
from tynx._primitives.sources import zeros_as


def checked(result: Tensor, holds: Tensor, message: str) -> Tensor:
    """`result`, provided that the 0-d `holds` is true. A replay fails with an IndexError."""
    if current.trace is None:
        if not holds.item():
            raise OperandError(message)
        return result
    with using(label=message):
        return result + take(zeros_as(result, (1,)), (~holds).to(_dtypes.int64), axis=0)
