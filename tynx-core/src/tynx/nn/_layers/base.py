"""What the layers share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from tynx._engine.tracing import guard
from tynx._ops.creation import zeros
from tynx.nn.module import Module
from tynx.nn.parameter import Parameter


class Layer(Module):
    """A module whose `repr` shows the attributes named in `_shown`."""

    _shown: ClassVar[tuple[str, ...]] = ()

    def extra_repr(self) -> str:
        def shown(name: str) -> object:
            return getattr(self, name) is not None if name == "bias" else getattr(self, name)

        names = [name for name in self._shown if name not in self._buffers]
        return ", ".join(f"{name}={shown(name)!r}" for name in names)

    def _add_parameter(
        self, name: str, shape: tuple[int, ...], device: str | None, dtype: Any, wanted: bool = True
    ) -> None:
        """Register a parameter of zeros, or None if it is not `wanted`."""
        made = Parameter(zeros(shape, device=device, dtype=dtype)) if wanted else None
        self.register_parameter(name, made)


class FunctionLayer(Layer):
    """Calls `_function` with its inputs, and with the attributes in `_shown` as keywords."""

    _function: Callable[..., Any]

    def forward(self, *inputs: Any, **named_inputs: Any) -> Any:
        for name in self._shown:
            if name in vars(self):
                guard(self, name)
        settings = {name: getattr(self, name) for name in self._shown}
        return self._function(*inputs, **named_inputs, **settings)
