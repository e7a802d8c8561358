"""Devices: a backend's name, resolved to the open backend."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from tynx import _plugins
from tynx._errors import DTypeError
from tynx.backend import CONTRACT_VERSION, Backend

if TYPE_CHECKING:
    from tynx._dtypes import DType

_CONTRACT = ("dtypes", "from_numpy", "to_numpy", "accepts", "run", "synchronize")


class Device(str):
    """Where a tensor lives. It is its own name, so `x.device == "flex"` holds."""

    __slots__ = ("_backend", "_dtypes", "_run", "_scalars", "type")

    type: str
    """The backend's name, without an adapter's number; for the CPU backend, PyTorch's "cpu"."""
    _backend: Backend
    _dtypes: frozenset[str]
    _run: Callable[..., Any]
    _scalars: dict[Any, Any]

    def __new__(cls, name: str, index: int | None = None) -> Device:
        full = name if index is None else f"{name}:{index}"
        kind = full.partition(":")[0] if isinstance(full, str) else None
        if kind in ("cuda", "mps", "xpu") and kind not in _plugins.plugins():
            absent = str.__new__(_AbsentDevice, full)
            absent.type = kind
            return absent
        return as_device(full)

    def __repr__(self) -> str:
        return f"device({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (str(self),)


class _AbsentDevice(Device):
    """One of PyTorch's devices, which scripts name and compare. Putting a tensor there raises."""

    __slots__ = ()


_open: dict[str, Device] = {}
_opening = threading.RLock()
_default: Device | None = None


def backend_for(kind: Literal["cpu", "gpu"]) -> str:
    """The name of the backend that a request for a CPU or a GPU means."""
    return _plugins.DEFAULT_BACKENDS[kind]


def wrap_backend(name: str, backend: Backend) -> Device:
    """Check a backend against the contract, and make the device that stands for it."""
    version = getattr(backend, "contract_version", None)
    if version != CONTRACT_VERSION:
        raise RuntimeError(
            f"it speaks contract version {version}, and this tynx speaks {CONTRACT_VERSION}"
        )
    if missing := [member for member in _CONTRACT if not hasattr(backend, member)]:
        raise RuntimeError(f"it lacks {', '.join(missing)}, which the contract requires")
    device = str.__new__(Device, name)
    device.type = "cpu" if name == backend_for("cpu") else name.partition(":")[0]
    device._backend, device._run = backend, backend.run
    device._dtypes = frozenset(backend.dtypes)
    device._scalars = {}
    return device


def _open_device(name: str) -> Device:
    if name == "cpu":
        usual = backend_for("cpu")
        return as_device(usual if usual in _plugins.plugins() else _first_usable())
    kind, colon, number = name.partition(":")
    if colon and not number.isdecimal():
        raise ValueError(f'expected a backend such as "flex" or "wgpu:1", got {name!r}')
    if colon and int(number) == 0:
        return as_device(kind)
    plugin = _plugins.plugins().get(kind)
    if plugin is None:
        usable = ", ".join(_usable()) or "none"
        remedy = _plugins.install_hint(kind) or f"the usable ones are: {usable}"
        raise RuntimeError(f"no backend named {kind!r} is installed; {remedy}")
    try:
        return wrap_backend(name, plugin.call("tynx_backend", index=int(number) if colon else None))
    except Exception as error:
        reason = _plugins.describe(error)
        raise RuntimeError(f"the backend {name!r} is not usable: {reason}") from error


def as_device(name: str | None) -> Device:
    """Resolve a backend's name. None is the default backend."""
    if type(name) is Device:
        return name
    if name is None:
        return _default or _choose_default()
    if not isinstance(name, str):
        raise TypeError(f'expected a backend\'s name such as "flex", got {name!r}')
    if name not in _open:
        with _opening:
            if name not in _open:
                _open[name] = _open_device(name)
    return _open[name]


def backend_problems() -> dict[str, str | None]:
    """Every installed backend, with the reason it cannot be used, or None if it can."""
    problems: dict[str, str | None] = {}
    for name, plugin in _plugins.plugins().items():
        if name != "cpu" and plugin.may_be_backend():
            try:
                as_device(name)
                problems[name] = None
            except RuntimeError as error:
                problems[name] = str(error)
    return problems


def _usable() -> list[str]:
    return [name for name, problem in backend_problems().items() if problem is None]


def _first_usable() -> str:
    usable = _usable()
    if len(usable) == 1:
        return usable[0]
    if usable:
        raise RuntimeError(
            f"{backend_for('cpu')} is not installed, so choose one of {', '.join(usable)} with "
            "TYNX_BACKEND or tynx.set_default_backend"
        )
    reasons = "".join(f"; {problem}" for problem in backend_problems().values())
    remedy = _plugins.install_hint(backend_for("cpu"))
    raise RuntimeError(f"no backend is usable; {remedy}{reasons}")


def _choose_default() -> Device:
    global _default
    _default = as_device(os.environ.get("TYNX_BACKEND") or "cpu")
    return _default


def has_dtype(device: Device, dtype: DType) -> bool:
    """Whether the backend holds this dtype."""
    return dtype in device._dtypes


def require_dtype(device: Device, dtype: DType) -> None:
    """Refuse a dtype that the backend does not hold."""
    if dtype not in device._dtypes:
        held = ", ".join(sorted(device._dtypes))
        raise DTypeError(f"the backend {str(device)!r} has no {dtype}; it has {held}")


def require_precision(device: Device, precision: str) -> None:
    """Refuse a precision that the backend does not offer."""
    offered = getattr(device._backend, "precisions", ("float32",))
    if precision not in offered:
        raise ValueError(
            f"precision: the backend {str(device)!r} offers {' and '.join(offered)}, got "
            f"{precision!r}; float16 needs a GPU with matrix units"
        )


def open_devices() -> list[Device]:
    """The devices that have been used."""
    return list(dict.fromkeys(_open.values()))


def available_backends() -> list[str]:
    """The names of the backends that can be used here, the default first."""
    default = (_default or os.environ.get("TYNX_BACKEND") or backend_for("cpu")).partition(":")[0]
    return sorted(_usable(), key=lambda name: name != default)


def set_default_backend(name: str) -> None:
    """Choose where new tensors and models go when no device is given."""
    global _default
    _default = as_device(name)


def get_default_backend() -> Device:
    """Where new tensors and models go when no device is given."""
    return as_device(None)


def synchronize(device: str | None = None) -> None:
    """Wait for queued work on one device, or on all in use, and raise any error that it met."""
    for each in open_devices() if device is None else [as_device(device)]:
        each._backend.synchronize()


def get_num_threads() -> int:
    """How many threads the CPU backend uses."""
    return int(getattr(as_device("cpu")._backend, "get_num_threads", lambda: 1)())


class using_threads:
    """A block in which this thread's calls to a backend use `count` threads, if it has any."""

    __slots__ = ("_before", "_count", "_set")

    def __init__(self, device: Device, count: int) -> None:
        self._set, self._count = getattr(device._backend, "set_own_threads", int), count

    def __enter__(self) -> None:
        self._before = self._set(self._count)

    def __exit__(self, *exception: object) -> None:
        self._set(self._before)


def set_num_threads(count: int) -> None:
    """Set how many threads the CPU backend uses."""
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"set_num_threads: expected a positive integer, got {count!r}")
    device = as_device("cpu")
    if hasattr(device._backend, "set_num_threads"):
        device._backend.set_num_threads(count)
    elif count != 1:
        raise RuntimeError(f"set_num_threads: the backend {str(device)!r} has one thread")
