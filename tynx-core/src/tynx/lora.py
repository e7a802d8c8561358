"""Low-rank adapters on the linear weights of any module, authored or imported.

An adapted weight `W` acts as `W + alpha / rank * B @ A`. `A` and `B` are ordinary parameters.
"""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import tynx
from tynx._engine.state import committing, no_grad
from tynx._engine.tensor import Tensor
from tynx._engine.tracing import graph_break
from tynx._lora.hosts import (
    SETTINGS,
    Adapter,
    Host,
    Settings,
    Target,
    adapter_names,
    adapter_of,
    hosts,
    settings_of,
)
from tynx._saving import objects
from tynx._saving.container import CheckpointError
from tynx.nn import Module, Parameter

__all__ = ["adapted", "add", "linear_weights", "load", "merge", "remove", "save"]

_FORMAT_VERSION = 1


class _Site(NamedTuple):
    module: Module
    host: Host
    name: str
    """The weight's name within `module`."""
    target: Target


def _hosts(model: Module) -> list[tuple[str, Module, Host]]:
    if not isinstance(model, Module):
        advice = '; open it with tynx.load(path, trainable="auto")' * hasattr(model, "get_inputs")
        raise TypeError(f"lora: expected an nn.Module, got a {type(model).__name__}{advice}")
    graph_break("changing or listing LoRA adapters")
    return list(hosts(model))


def _sites(model: Module) -> dict[str, _Site]:
    return {
        prefix + name: _Site(module, host, name, target)
        for prefix, module, host in _hosts(model)
        for name, target in host.targets().items()
    }


def _present(model: Module) -> dict[str, Settings]:
    return {
        prefix + name: settings
        for prefix, module, _ in _hosts(model)
        for name, settings in settings_of(module).items()
    }


def _selected(patterns: Iterable[str | Iterable[str]], sites: Mapping[str, _Site]) -> list[str]:
    chosen: set[str] = set()
    for pattern in (
        one for each in patterns for one in ([each] if isinstance(each, str) else each)
    ):
        # A layer's name selects what is inside it, and needs no path in front.
        globs = (pattern, f"{pattern}.*", f"*.{pattern}", f"*.{pattern}.*")
        found = [name for name, site in sites.items() if pattern in (name, site.target.alias)]
        found = found or [name for name in sites if any(fnmatchcase(name, g) for g in globs)]
        if not found:
            close = difflib.get_close_matches(pattern, sites, 3, 0)
            raise ValueError(
                f"lora: no linear weight matches {pattern!r}; the model has {len(sites)}, such as "
                f"{', '.join(map(repr, close))}"
            )
        chosen.update(found)
    return [name for name in sites if name in chosen]


def linear_weights(model: Module) -> list[str]:
    """The names of the weights that can take an adapter."""
    return list(_sites(model))


def adapted(model: Module) -> list[str]:
    """The names of the weights that have one."""
    return list(_present(model))


def add(
    model: Module,
    *patterns: str | Iterable[str],
    rank: int = 8,
    alpha: float | None = None,
    freeze: bool = True,
) -> list[str]:
    """Adapt the linear weights that these names, globs or layers select; by default, all of them.

    `alpha` defaults to `rank`. `B` starts at zero, so the model starts as it was. With `freeze`
    only adapters train afterwards. Returns the weights' names. Make the optimizer after this.
    """
    if not isinstance(rank, int) or rank < 1:
        raise ValueError(f"lora: expected a rank of 1 or more, got {rank!r}")
    if alpha is not None and not (math.isfinite(alpha) and alpha > 0):
        raise ValueError(f"lora: expected a positive alpha, got {alpha!r}")
    sites, present = _sites(model), _present(model)
    if not sites:
        raise ValueError(f"lora: this {type(model).__name__} has no linear weight")
    names = _selected(patterns, sites) if patterns else list(sites)
    if repeated := [name for name in names if name in present]:
        raise ValueError(f"lora: {repeated[0]!r} has an adapter already; merge or remove it first")
    settings = Settings(rank, float(rank if alpha is None else alpha))
    _attach(model, sites, dict.fromkeys(names, settings), freeze)
    return names


def _attach(
    model: Module, sites: Mapping[str, _Site], new: Mapping[str, Settings], freeze: bool
) -> None:
    by_module: dict[int, dict[str, Settings]] = {}
    for name, settings in new.items():
        by_module.setdefault(id(sites[name].module), {})[name] = settings
    for group in by_module.values():
        module, host, _, _ = sites[next(iter(group))]
        adapters = {sites[n].name: _new_adapter(sites[n].target, s) for n, s in group.items()}
        host.attach(adapters)
        added = {sites[name].name: tuple(settings) for name, settings in group.items()}
        vars(module)[SETTINGS] = vars(module).get(SETTINGS, {}) | added
    if freeze:
        factors = {factor for name in _present(model) for factor in adapter_names(name)}
        for name, parameter in model.named_parameters():
            if name not in factors:
                parameter.requires_grad_(False)
                parameter.grad = None


def _new_adapter(target: Target, settings: Settings) -> Adapter:
    # 16-bit weights get float32 adapters, whose small updates would otherwise round away.
    dtype = "float64" if target.dtype == "float64" else "float32"
    draws = tynx.rand((settings.rank, target.in_features), dtype=dtype, device=target.device)
    a = (2 * draws - 1) / math.sqrt(max(target.in_features, 1))
    b = tynx.zeros((target.out_features, settings.rank), dtype=dtype, device=target.device)
    return Adapter(Parameter(a), Parameter(b), settings.scale)


def _detach(model: Module, merge: bool) -> list[str]:
    names = adapted(model)
    if not names:
        raise ValueError(f"lora: this {type(model).__name__} has no adapter")
    with committing():
        for _, module, host in _hosts(model):
            if own := settings_of(module):
                host.detach({name: adapter_of(module, name) for name in own}, merge)
                del vars(module)[SETTINGS]
    return names


def merge(model: Module) -> list[str]:
    """Add each adapter to its weight and drop it. Returns the weights' names.

    A quantised weight becomes a float one: quantising it again would round the change away.
    """
    return _detach(model, merge=True)


def remove(model: Module) -> list[str]:
    """Drop the adapters, and with them what they have learned. Returns the weights' names."""
    return _detach(model, merge=False)


def save(model: Module, path: objects.Target) -> None:
    """Save the adapters, and any other parameter that is not frozen, such as a new head.

    The file is safetensors, and a path is replaced atomically.
    """
    present = _present(model)
    if not present:
        raise ValueError(f"lora: this {type(model).__name__} has no adapter to save")
    factors = {factor for name in present for factor in adapter_names(name)}

    def contents() -> dict[str, Any]:
        named = model.named_parameters()
        return {
            "version": _FORMAT_VERSION,
            "parted": True,
            "adapters": {name: settings._asdict() for name, settings in present.items()},
            "parameters": {n: p.detach() for n, p in named if n in factors or p.requires_grad},
        }

    objects.write(contents, path, "lora")


def load(model: Module, path: objects.Source, *, freeze: bool = True) -> list[str]:
    """Give a model the adapters that `save` wrote. Returns the weights' names.

    Adapters that it has on those weights take the saved values. If anything does not fit, the error
    lists it all and nothing changes. With `freeze`, only what the file holds trains afterwards.
    """
    sites, present = _sites(model), _present(model)
    wanted, values, predates_parting = _read(path)
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    # What was a parameter when the file was saved may be a constant now, or several parameters.
    upgraded, given = model._upgraded(values), set(map(id, values.values()))
    if predates_parting:
        values = {name: value for name, value in upgraded.items() if id(value) in given}
    shapes = {name: tuple(x.shape) for name, x in model.state_dict().items()} | shapes
    problems = [f"the model has no linear weight {name!r}" for name in wanted if name not in sites]
    absent = {factor for name in wanted if name not in sites for factor in adapter_names(name)}
    for name in (name for name in wanted if name in sites):
        (a, b), rank, target = adapter_names(name), wanted[name].rank, sites[name].target
        shapes |= {a: (rank, target.in_features), b: (target.out_features, rank)}
        problems += [f"the file lacks {factor!r}" for factor in (a, b) if factor not in values]
        if present.get(name, wanted[name]) != wanted[name]:
            problems.append(f"{name!r} has an adapter of {present[name]}, not {wanted[name]}")
    for name, value in values.items():
        if name not in absent and shapes.get(name) != value.shape:
            problems.append(
                f"{name!r}: expected shape {shapes[name]}, got {value.shape}"
                if name in shapes
                else f"the model has no parameter {name!r}"
            )
    if problems:
        listed = "".join(f"\n- {problem}" for problem in problems)
        raise CheckpointError(f"{objects.describe(path)} does not fit:{listed}")

    _attach(model, sites, {n: s for n, s in wanted.items() if n not in present}, freeze)
    with no_grad():
        model.load_state_dict(model.state_dict() | values)
    for name, parameter in model.named_parameters():
        if name in values:
            parameter.requires_grad_(True)
    return list(wanted)


def _read(path: objects.Source) -> tuple[dict[str, Settings], dict[str, Tensor], bool]:
    saved, kind = objects.read(path, None)
    problem = f"cannot load {objects.describe(path)}: "
    if kind != "lora":
        raise CheckpointError(f"{problem}expected adapters from tynx.lora.save, got saved {kind}")
    if saved["version"] > _FORMAT_VERSION:
        raise CheckpointError(
            f"{problem}expected adapters of version {_FORMAT_VERSION} at most, got version "
            f"{saved['version']}; upgrade tynx"
        )
    wanted = {name: Settings(**each) for name, each in saved["adapters"].items()}
    return wanted, saved["parameters"], "parted" not in saved
