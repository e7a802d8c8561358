"""What applying a primitive to operands of some shapes and dtypes comes to, worked out once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tynx._errors import OperandError
from tynx.backend import Spec

if TYPE_CHECKING:
    from tynx._devices import Device
    from tynx._engine.primitive import Primitive
    from tynx._engine.tensor import Tensor
    from tynx.backend import Settings

_LIMIT = 2048
_PLAIN = frozenset((int, float, bool, type(None), type(Ellipsis)))


class Plan:
    """The result's shape and dtype, whether the backend runs it, and what a gradient needs."""

    __slots__ = (
        "_accepted",
        "device",
        "dtype",
        "keeps",
        "name",
        "primitive",
        "records",
        "result",
        "run",
        "settings",
        "shape",
        "specs",
    )

    def __init__(
        self, primitive: Primitive, operands: Sequence[Tensor], settings: Settings, device: Device
    ) -> None:
        try:
            self.result = primitive.rule(*operands, **settings)
        except OperandError as error:
            raise type(error)(f"{primitive.name}: {error}") from None
        self.primitive, self.name, self.settings = primitive, primitive.name, settings
        self.device, self.run = device, device._run
        self.shape, self.dtype = self.result if primitive.results == 1 else self.result[0]
        self.specs = [(operand.shape, operand.dtype) for operand in operands]
        self.records = primitive.gradient is not None and self.dtype.is_floating_point
        self.keeps = [primitive.keeps_inputs or not x.dtype.is_floating_point for x in operands]
        """Whether each operand is saved for the gradient, whichever of them need one."""
        self._accepted = True if primitive.decomposition is None else None

    def is_accepted(self) -> bool:
        """Whether the backend runs the primitive whole."""
        if self._accepted is None:
            specs = [Spec(*spec) for spec in self.specs]
            self._accepted = self.device._backend.accepts(self.name, specs, self.settings)
        return self._accepted


def is_plain(value: Any) -> bool:
    """Whether a table may keep this in a key: it holds no tensor, graph or dynamic size."""
    if isinstance(value, tuple):
        return _PLAIN.issuperset(map(type, value)) or all(map(is_plain, value))
    return type(value) in _PLAIN or isinstance(value, str)


def remember(table: dict[Any, Any], key: Any, value: Any) -> None:
    """Add to a table of bounded size."""
    if len(table) >= _LIMIT:
        table.clear()
    table[key] = value


_plans: dict[Any, Plan] = {}


def planned(
    primitive: Primitive, operands: Sequence[Tensor], settings: Settings, device: Device
) -> Plan:
    """The plan of an eager operation."""
    # Devices of one name are equal, so the backend's method stands for the device.
    parts: list[Any] = [primitive, device._run, *settings.items()]
    for operand in operands:
        parts += operand.shape, operand.dtype
    key = tuple(parts)
    try:
        plan = _plans.get(key)
    except TypeError:  # A setting that has no hash.
        return Plan(primitive, operands, settings, device)
    if plan is None:
        plan = Plan(primitive, operands, settings, device)
        if is_plain(key[2:]):
            remember(_plans, key, plan)
    return plan
