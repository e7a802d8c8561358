"""Automatic mixed precision: products in 16 bits, and a loss scale that keeps small gradients.

Where that would gain nothing, both classes warn and switch themselves off, as PyTorch's do.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from tynx import _dtypes
from tynx._autocast import Caster, caster, narrow_products
from tynx._devices import Device, as_device, backend_for
from tynx._dtypes import DType
from tynx._engine.state import committing, current, no_grad
from tynx._engine.tensor import Tensor
from tynx._engine.tracing import guard_value, outside_trace
from tynx._primitives.elementwise import where
from tynx._primitives.sources import filled
from tynx.optim.optimizer import Optimizer

__all__ = ["GradScaler", "autocast"]


def _offer(name: str, device: str, dtype: Any) -> tuple[Device, DType] | None:
    """The device and its 16-bit dtype, or with a warning None if it has no such mixed precision."""
    if device.startswith("cuda"):
        reason = "tynx has no CUDA backend"
    else:
        offered = list(narrow_products(as_device(device)))
        if offered and (wanted := _dtypes.as_dtype(dtype or offered[0])) in offered:
            return as_device(device), wanted
        has = f"{' and '.join(offered)}, not {dtype}" if offered else "no 16-bit dtype"
        reason = f"on this processor the backend {str(device)!r} has fast products in {has}"
    warnings.warn(f"{name}: {reason}, so this is disabled and float32 is kept", stacklevel=3)
    return None


class autocast(contextlib.ContextDecorator):
    """A block in which products run in 16 bits: float16 on a GPU, and bfloat16 on a CPU.

    Softmax, norms, sums, `exp`, `log` and `pow` run in float32, and other operations in the wider
    of their operands' dtypes. With `enabled=False` it suspends an outer block.
    """

    def __init__(
        self,
        device_type: str,
        dtype: Any = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        name = str(device_type).partition(":")[0]
        self._type, self._hook = "cpu" if name == backend_for("cpu") else name, None
        if enabled and (offer := _offer("autocast", device_type, dtype)):
            device, dtype = offer
            self._hook = caster(device.type, dtype, frozenset(narrow_products(device)[dtype]))
        self._outer: dict[int, list[Any]] = {}
        """By thread, since a decorator is one object in all of them."""

    def __enter__(self) -> None:
        outer = current.autocast
        self._outer.setdefault(threading.get_ident(), []).append(outer)
        if self._hook is not None or (type(outer) is Caster and outer.device_type == self._type):
            current.autocast = self._hook

    def __exit__(self, *exception: object) -> None:
        current.autocast = self._outer[threading.get_ident()].pop()


class GradScaler:
    """Scales the loss up, and skips a step and scales less whenever a gradient overflows.

    All of that happens on the device, so it can be part of a compiled step. Only an optimizer that
    overrides `step` costs a read.
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        # bfloat16 has float32's range, and needs no scale.
        offer = _offer("GradScaler", device, _dtypes.float16) if enabled else None
        self._device = offer[0] if offer else None
        self._overflows: dict[int, Tensor] = {}
        """For each optimizer that was unscaled since `update`, whether a gradient overflowed."""
        self._stepped: set[int] = set()
        if self._device is not None:
            self._configure(init_scale, growth_factor, backoff_factor, growth_interval)
            with outside_trace():
                self._scale = filled((), float(init_scale), _dtypes.float32, self._device)
                self._streak = filled((), 0, _dtypes.int64, self._device)

    def _configure(self, scale: float, growth: float, backoff: float, interval: int) -> None:
        if not (0 < scale < math.inf and growth > 1 and 0 < backoff < 1 and interval > 0):
            raise ValueError(
                "GradScaler: expected a positive scale and growth_interval, a growth_factor above "
                f"1 and a backoff_factor from 0 to 1; got {scale}, {interval}, {growth}, {backoff}"
            )
        self._rules = float(growth), float(backoff), int(interval)

    def is_enabled(self) -> bool:
        """Whether it scales at all."""
        return self._device is not None

    def get_scale(self) -> float:
        """The present scale. It waits for the device."""
        return float(self._scale.item()) if self.is_enabled() else 1.0

    def scale(self, outputs: Any) -> Any:
        """A tensor, or a list or tuple of them, times the scale."""
        if not self.is_enabled():
            return outputs
        if isinstance(outputs, list | tuple):
            return type(outputs)(map(self.scale, outputs))
        # A float16 loss could not hold the product.
        wide = _dtypes.promote_types(outputs.dtype, _dtypes.float32)
        return outputs.to(wide) * self._scale.to(outputs.device)

    def unscale_(self, optimizer: Any) -> None:
        """Divide the gradients by the scale, as clipping them needs. `step` does it otherwise."""
        if not self.is_enabled():
            return
        if id(optimizer) in self._overflows:
            raise RuntimeError("GradScaler: this optimizer has been unscaled since update()")
        groups = optimizer.param_groups
        gradients = [p.grad for group in groups for p in group["params"] if p.grad is not None]
        if any(gradient.dtype is _dtypes.float16 for gradient in gradients):
            raise ValueError(
                "GradScaler: expected float32 parameters, got float16 ones, whose unscaled "
                "gradients would vanish; keep the model in float32 and use autocast"
            )
        with no_grad():
            inverse, overflows = 1 / self._scale, [self._scale < 0]
            for gradient in gradients:
                gradient.mul_(inverse.to(gradient.device))
                overflows.append((~gradient.isfinite()).any().to(self._scale.device))
            self._overflows[id(optimizer)] = _either(overflows)

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """`optimizer.step()`, unless a gradient is infinite or NaN."""
        if not self.is_enabled():
            return optimizer.step(*args, **kwargs)
        if id(optimizer) in self._stepped:
            raise RuntimeError("GradScaler: this optimizer has been stepped since update()")
        if "closure" in kwargs or any(map(callable, args)):
            raise RuntimeError(
                "GradScaler: a closure would compute gradients that are not unscaled"
            )
        if id(optimizer) not in self._overflows:
            self.unscale_(optimizer)
        overflow = self._overflows[id(optimizer)]
        self._stepped.add(id(optimizer))
        if getattr(optimizer.step, "__func__", None) is Optimizer.step and not (args or kwargs):
            return optimizer._step_unless(overflow)
        return None if overflow.item() else optimizer.step(*args, **kwargs)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """End an iteration: back off after an overflow, and grow after enough steps without."""
        if not self.is_enabled():
            return
        overflows, self._overflows, self._stepped = list(self._overflows.values()), {}, set()
        if new_scale is None and not overflows:
            raise RuntimeError("GradScaler: expected step() or unscale_() before update()")
        guard_value(lambda: self._rules)
        growth, backoff, interval = self._rules
        with no_grad():
            if new_scale is not None:
                self._scale.fill_(new_scale)
                return
            overflow, streak, grown = _either(overflows), self._streak + 1, self._scale * growth
            due = streak >= interval
            scale = where(due & grown.isfinite(), grown, self._scale)
            scale, streak = (
                where(overflow, self._scale * backoff, scale),
                streak * ~(overflow | due),
            )
            with committing():
                self._scale.copy_(scale)
                self._streak.copy_(streak)

    def state_dict(self) -> dict[str, Any]:
        """The scale and its rules under PyTorch's keys, or nothing if it is disabled."""
        if not self.is_enabled():
            return {}
        return dict(zip(_KEYS, (self.get_scale(), *self._rules, self._streak.item()), strict=True))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take up what `state_dict` gave. A disabled scaler ignores it."""
        if not self.is_enabled():
            return
        if missing := [key for key in _KEYS if key not in state_dict]:
            raise ValueError(
                f"GradScaler: the state lacks {', '.join(missing)}, as that of a disabled one does"
            )
        scale, growth, backoff, interval, streak = (state_dict[key] for key in _KEYS)
        self._configure(scale, growth, backoff, interval)
        with committing():
            self._scale.fill_(scale)
            self._streak.fill_(streak)


_KEYS = ("scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker")


def _either(flags: Iterable[Tensor]) -> Tensor:
    return functools.reduce(lambda a, b: a | b, flags)
