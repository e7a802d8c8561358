"""The floor that add-ons stand on. `docs/add-ons.md` walks through one.

This module declares operations and handles tensors as core does. The others are `primitives`,
`arrays`, `sizes`, `graph`, `files`, `data` and `lora`.
"""

from tynx._devices import (
    Device,
    as_device,
    backend_for,
    has_dtype,
    require_precision,
    using_threads,
)
from tynx._dtypes import DType, as_dtype
from tynx._engine.aliasing import copy_of, watch_writes
from tynx._engine.collector import uncollected
from tynx._engine.dispatch import apply
from tynx._engine.primitive import Keeps, Operand, Primitive, each
from tynx._engine.state import state_lock
from tynx._errors import DTypeError, ShapeError
from tynx._ops.conversion import destination
from tynx._ops.validation import checked

__all__ = [
    "DType",
    "DTypeError",
    "Device",
    "Keeps",
    "Operand",
    "Primitive",
    "ShapeError",
    "apply",
    "as_device",
    "as_dtype",
    "backend_for",
    "checked",
    "copy_of",
    "destination",
    "each",
    "has_dtype",
    "require_precision",
    "state_lock",
    "uncollected",
    "using_threads",
    "watch_writes",
]
