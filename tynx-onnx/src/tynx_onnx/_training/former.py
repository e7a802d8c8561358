"""The roles on which the first release differed, so that what it saved still opens."""

from __future__ import annotations

import re
from collections.abc import Mapping

from tynx_onnx._training import uses
from tynx_onnx._training.flow import Flow
from tynx_onnx._training.roles import Role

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
