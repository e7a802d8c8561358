"""Finding backends and add-ons through the `tynx` entry-point group.

Each entry point loads on its own and on first need, and its failure is kept for whoever asks for
it. pluggy's own loader would stop at the first plugin that fails to import.
"""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from tynx.backend import Backend

_hookspec = pluggy.HookspecMarker("tynx")
_loading = threading.RLock()

# Our own plugins: the distribution that owns each name, and the extra that installs it.
_FIRST_PARTY = {
    "flex": ("tynx-backend-flex", None),
    "wgpu": ("tynx-backend-wgpu", "wgpu"),
    "onnx": ("tynx-onnx", "onnx"),
    "rl": ("tynx-rl", "rl"),
}

DEFAULT_BACKENDS = {"cpu": "flex", "gpu": "wgpu"}
"""The backend that each kind of device means."""


class _Hooks:
    @_hookspec
    def tynx_backend(self, index: int | None) -> Backend:  # type: ignore[empty-body]
        """Open the backend that has this entry point's name, or raise the reason it cannot be."""

    @_hookspec
    def tynx_namespace(self) -> str:  # type: ignore[empty-body]
        """Name the module that holds an add-on's public names."""

    @_hookspec
    def tynx_commands(self, commands: Any) -> None:
        """Add subcommands to an argparse subparsers action, each with a `run(args)` default."""


@dataclass
class Plugin:
    """One entry point. `failure` says why it cannot be used, once that is known."""

    name: str
    distribution: str
    version: str
    entry_point: Any
    failure: BaseException | None = None
    manager: pluggy.PluginManager | None = None

    def implements(self, hook: str) -> bool:
        """Load the plugin if need be. One that fails to load implements nothing."""
        with _loading:
            if self.manager is None and self.failure is None:
                # A manager each, so that a rejected plugin leaves no hook half registered.
                manager = pluggy.PluginManager("tynx")
                manager.add_hookspecs(_Hooks)
                try:
                    manager.register(self.entry_point.load(), self.name)
                    manager.check_pending()
                    self.manager = manager
                except (Exception, SystemExit) as error:
                    self.failure = error
        return self.manager is not None and bool(getattr(self.manager.hook, hook).get_hookimpls())

    def may_be_backend(self) -> bool:
        """Whether it is one, or failed to load. Our add-ons are not imported to find out."""
        if self.name in _FIRST_PARTY and self.name not in DEFAULT_BACKENDS.values():
            return False
        return self.implements("tynx_backend") or self.failure is not None

    def call(self, hook: str, **arguments: Any) -> Any:
        """Call a hook, or raise a RuntimeError that says why the plugin cannot answer."""
        if not self.implements(hook) or self.manager is None:
            reason = describe(self.failure) if self.failure else f"it has no {hook} hook"
            raise RuntimeError(f"{self.distribution} cannot be used: {reason}") from self.failure
        return next(iter(getattr(self.manager.hook, hook)(**arguments)), None)


def describe(error: BaseException) -> str:
    """An exception on one line."""
    text = " ".join(str(error).split())
    return text if type(error) is RuntimeError else f"{type(error).__name__}: {text}"


@cache
def all_plugins() -> tuple[Plugin, ...]:
    """Every entry point, ours first. Of two with one name, the later has a `failure`."""
    if sys.version_info >= (3, 12):
        from importlib.metadata import entry_points
    else:
        from importlib_metadata import entry_points

    found = [
        Plugin(entry.name, entry.dist.name, entry.dist.version, entry)
        for entry in entry_points(group="tynx")
        if entry.dist is not None
    ]
    ours = {distribution for distribution, _ in _FIRST_PARTY.values()}
    found.sort(key=lambda p: (p.distribution.replace("_", "-") not in ours, p.name, p.distribution))
    owners = {"cpu": "tynx-core, as an alias"}
    for plugin in found:
        if plugin.name in owners:
            taken = f"the name {plugin.name!r} is already used by {owners[plugin.name]}"
            plugin.failure = RuntimeError(taken)
        owners.setdefault(plugin.name, plugin.distribution)
    return tuple(found)


def plugins() -> Mapping[str, Plugin]:
    """The entry point that owns each name."""
    owners: dict[str, Plugin] = {}
    for plugin in all_plugins():
        owners.setdefault(plugin.name, plugin)
    return owners


def install_hint(name: str) -> str:
    """How to get one of our plugins, or "" for a name that is not ours."""
    if name not in _FIRST_PARTY:
        return ""
    distribution, extra = _FIRST_PARTY[name]
    target = f".[{extra}]" if extra else "."
    what = f"tynx[{extra}]" if extra else distribution
    return f'install {what}: pip install "{target}" in a clone of tynx'


def add_on(name: str, wanted: str) -> Any:
    """The public module of an add-on. `wanted` names what the user asked for."""
    plugin = plugins().get(name)
    if plugin is None:
        raise ImportError(f"{wanted} needs the {name} add-on; {install_hint(name)}")
    return importlib.import_module(plugin.call("tynx_namespace"))
