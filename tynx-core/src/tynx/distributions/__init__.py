"""Probability distributions. The `rl` extra provides them."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tynx_rl.distributions import *  # noqa: F403
else:
    from importlib import import_module as _import_module
    from importlib.util import find_spec as _find_spec

    from tynx._plugins import add_on as _add_on

    _provider = _add_on("rl", "tynx.distributions").distributions
    __all__ = _provider.__all__

    def __getattr__(name: str) -> object:
        if name.islower() and _find_spec(f"{__name__}.{name}"):
            return _import_module(f"{__name__}.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'tynx.distributions' has no attribute {name!r}")
        return getattr(_provider, name)

    def __dir__() -> list[str]:
        return list(__all__)
