"""Applies `trainable=`: which tensors become parameters and buffers, and under what names."""

from __future__ import annotations

from collections.abc import Iterable

from tynx_onnx._ir.dtypes import FLOATS
from tynx_onnx._ir.values import as_array
from tynx_onnx._runtime.imported import Imported
from tynx_onnx._training import names as naming
from tynx_onnx._training.flow import Flow
from tynx_onnx._training.roles import Role, assign_roles


def choose(
    imported: Imported, flow: Flow, trainable: str | Iterable[str]
) -> tuple[dict[str, Role], dict[str, str]]:
    """The role and the readable name of every stored tensor."""
    roles = assign_roles(flow, imported.stored, lambda name: as_array(imported.values[name]))
    names = naming.readable_names(flow, roles)
    if trainable != "auto":
        patterns = [trainable] if isinstance(trainable, str) else list(trainable)
        chosen = {key: p for p in patterns for key in _selected(p, imported, roles, names)}
        for key, role in roles.items():
            if key in chosen:
                roles[key] = Role("parameter", f"chosen by {chosen[key]!r}")
            elif role.kind == "parameter":
                roles[key] = Role("constant", "a weight that trainable= leaves out", held=True)
    return {key: role._replace(use=None) for key, role in roles.items()}, names


def _selected(
    pattern: str, imported: Imported, roles: dict[str, Role], names: dict[str, str]
) -> list[str]:
    found = naming.select([pattern], names, "tensor")
    # A glob over a layer means its weights, not its statistics and masks too.
    weights = [key for key in found if roles[key].kind == "parameter"]
    floats = weights or [key for key in found if imported.stored[key].dtype in FLOATS]
    if not floats:
        dtype = imported.stored[found[0]].dtype
        raise TypeError(f"cannot train {names[found[0]]!r}: expected floats, got {dtype}")
    return floats
