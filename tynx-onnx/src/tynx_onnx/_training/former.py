"""The roles on which the first release differed, so that what it saved still opens."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tynx_onnx._ir.dtypes import FLOATS, numpy_dtype
from tynx_onnx._ir.editor import Editor
from tynx_onnx._ir.values import as_array
from tynx_onnx._runtime.imported import Imported
from tynx_onnx._training import uses
from tynx_onnx._training.flow import Flow
from tynx_onnx._training.merged import Site
from tynx_onnx._training.roles import Role

if TYPE_CHECKING:
    from tynx_onnx._training.model import Model

# It went by these words in a name.
_WORDS = re.compile(r"mask|(mean|std)$", re.IGNORECASE)


def may_be_new(key: str, role: Role, flow: Flow) -> bool:
    """Whether a parameter or a buffer may have been a constant, and so be missing from a state."""
    by_quantised = any(uses.is_quantised(edge.node) for edge in flow.leaving[key])
    is_unfused_statistic = role.kind == "buffer" and "spelled out" in role.reason
    return by_quantised or is_unfused_statistic or _WORDS.search(key) is not None


def newcomers(
    roles: Mapping[str, Role], copies: Mapping[str, str], flow: Flow
) -> dict[str, str | None]:
    """Those that a state may lack, each with the tensor that it was then a part of, if any."""
    return {
        key: copies.get(key)
        for key, role in roles.items()
        if role.kind != "constant" and (key in copies or may_be_new(key, role, flow))
    }


def changed_roles(model: Model) -> dict[str, str | None]:
    """The names that an older state may have or lack, and whose value each then had."""
    names, stored = model._names, model._imported.stored
    return dict.fromkeys(model._rejoined) | {
        names[key]: names.get(model._newcomers.get(key) or "")
        for key, role in model._roles.items()
        if key in model._newcomers
        or role.kind == "buffer"
        or (role.kind == "constant" and not role.held and stored[key].dtype in FLOATS)
    }


def upgrade_state(model: Model, state: dict[str, Any], prefix: str) -> None:
    """Complete a state that was saved when some tensors had other roles."""
    model._bound()
    for name in [name for name in model._rejoined if prefix + name in state]:
        _part_again(model, name, model._rejoined.pop(name))
    imported, roles = model._imported, dict(model._roles)
    for key, role in model._roles.items():
        name, entry = prefix + model._names[key], imported.stored[key]
        if role.kind == "constant" and not role.held and entry.dtype in FLOATS and name in state:
            roles[key] = Role("buffer", f"{role.reason}, though a loaded state had trained it")
            model._newcomers[key] = None
    if roles != model._roles:
        model._adopt(imported, roles, model._names)
    if any(prefix + name in state for name in model._state()):
        for key, source in model._newcomers.items():
            if key in roles:
                name = prefix + model._names.get(source or key, "")
                state.setdefault(prefix + model._names[key], state.get(name, imported.values[key]))


def _part_again(model: Model, name: str, site: Site) -> None:
    """The state had trained one call of a layer apart from another."""

    def change(draft: Imported) -> None:
        editor = Editor(draft.proto)
        node = editor.producers[site.result]
        shared = node.input[site.position]
        values = as_array(draft.values[shared]).astype(numpy_dtype(draft.stored[shared].dtype))
        node.input[site.position] = editor.constant(name, values)

    model._edit(change)
