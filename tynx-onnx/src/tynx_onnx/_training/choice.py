"""Applies `trainable=`: which tensors become parameters and buffers, and under what names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from tynx_onnx._ir.dtypes import FLOATS
from tynx_onnx._ir.values import as_array
from tynx_onnx._runtime.imported import Imported
from tynx_onnx._training import names as naming
from tynx_onnx._training import uses
from tynx_onnx._training.encodings import Encoding
from tynx_onnx._training.flow import Flow
from tynx_onnx._training.roles import Role, assign_roles


def judged(imported: Imported, flow: Flow, encodings: Mapping[str, Encoding]) -> dict[str, Role]:
    values = imported.values
    return assign_roles(flow, imported.stored, lambda name: as_array(values[name]), encodings)


def choose(
    imported: Imported,
    flow: Flow,
    trainable: str | Iterable[str],
    encodings: Mapping[str, Encoding],
    given_names: Mapping[str, str],
) -> tuple[dict[str, Role], dict[str, str]]:
    """The role and the readable name of every stored tensor. Those with an encoding can train."""
    roles = judged(imported, flow, encodings)
    masters = [key for key in encodings if roles[key].kind == "parameter"]
    names = naming.renamed(naming.readable_names(flow, roles, masters), given_names)
    if trainable != "auto":
        patterns = [trainable] if isinstance(trainable, str) else list(trainable)
        chosen = {
            key: pattern
            for pattern in patterns
            for key in _selected(pattern, imported, roles, names, encodings)
        }
        for key, role in roles.items():
            if key in chosen:
                roles[key] = Role("parameter", f"chosen by {chosen[key]!r}")
            elif role.kind == "parameter":
                roles[key] = Role("constant", "a weight that trainable= leaves out", held=True)
    return {key: role._replace(use=None) for key, role in roles.items()}, names


def _selected(
    pattern: str,
    imported: Imported,
    roles: dict[str, Role],
    names: dict[str, str],
    encodings: Mapping[str, Encoding],
) -> list[str]:
    found = naming.select([pattern], names, "tensor")
    # A glob over a layer means its weights, not its statistics and masks too.
    if weights := [key for key in found if roles[key].kind == "parameter"]:
        return weights
    floats = [key for key in found if imported.stored[key].dtype in FLOATS or key in encodings]
    scales = [key for key in floats if roles[key].reason == uses.SCALE]
    asks_for_scales = "scale" in pattern or any(pattern in (key, names[key]) for key in scales)
    if encodings or not asks_for_scales:
        floats = [key for key in floats if key not in scales]
    if floats:
        return floats
    if scales:
        advice = "they stay fixed" if encodings else 'to train its weights, add quantized="train"'
        raise ValueError(
            f"expected {pattern!r} to select weights, but its only floats are quantisation "
            f"scales, like {names[scales[0]]!r}; {advice}"
        )
    dtype = imported.stored[found[0]].dtype
    advice = '; add quantized="train"' * roles[found[0]].held
    raise TypeError(f"cannot train {names[found[0]]!r}: expected floats, got {dtype}{advice}")
