"""Readable names for parameters, and patterns that select by name."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase

from tynx_onnx._ir.graph import OnnxNode
from tynx_onnx._ir.interface import unknown_name
from tynx_onnx._training import uses
from tynx_onnx._training.flow import Flow
from tynx_onnx._training.roles import Role, is_generated

_QUANTISED_SUFFIX = re.compile(r"(_[Tt]ransposed|_quantized|_Q\d|_DQ)+$")
_SCOPES_KEY = "pkg.torch.onnx.name_scopes"


def unquantised(name: str) -> str:
    """The name that a weight had before a quantiser added to it."""
    return _QUANTISED_SUFFIX.sub("", name)


def readable_names(
    flow: Flow, roles: Mapping[str, Role], masters: Collection[str] = ()
) -> dict[str, str]:
    """A name for each tensor: the file's, unless that is made up and the graph offers a better."""
    offers = {name: _offer(name, role, flow) for name, role in roles.items()}
    for name in masters:
        plain = unquantised(name)
        offers[name] = _offer(plain, roles[name], flow) or (plain if plain != name else None)
    # The layers of one recurrent module, for one, all offer the same names. Number them.
    counts, numbers = Counter(offers.values()), Counter[str]()
    for name, offer in offers.items():
        if offer and counts[offer] > 1:
            offers[name] = f"{offer}_l{numbers[offer]}"
            numbers[offer] += 1
    counts = Counter(offers.values())
    return {
        name: offer if offer and counts[offer] == 1 and offer not in roles else name
        for name, offer in offers.items()
    }


def renamed(names: Mapping[str, str], wanted: Mapping[str, str]) -> dict[str, str]:
    """`names`, with those that the user gives for tensors of the file."""
    for key, name in wanted.items():
        if key not in names:
            raise ValueError(f"initializer_names: {unknown_name('tensor', key, list(names))}")
        if not isinstance(name, str) or not name:
            raise ValueError(f"initializer_names: expected a name for {key!r}, got {name!r}")
    result = {**names, **wanted}
    counts = Counter(result.values())
    for name in wanted.values():
        if counts[name] > 1:
            sharing = [key for key in result if result[key] == name]
            raise ValueError(
                f"initializer_names: expected one tensor named {name!r}, got {sharing}"
            )
    return result


def _offer(name: str, role: Role, flow: Flow) -> str | None:
    # The bias that appears when an exporter folds batch norm into a convolution.
    if name.endswith(".weight_bias"):
        return name.removesuffix("weight_bias") + "bias"
    if role.use is None or role.use.position is None or not is_generated(name):
        return None
    node, position = role.use.node, role.use.position
    leaf = uses.weight_name(node, position) or uses.statistic_name(node, position)
    leaf = leaf or {"Add": "bias", "Mul": "weight"}.get(node.op_type)
    layer, beside = scope_of(node), _stem_of_sibling(node, flow)
    # A sibling also knows the "in_proj_" of "attention.in_proj_bias", but may be another layer's.
    if beside and leaf and (layer is None or beside.rpartition(".")[0] == layer):
        return beside + leaf
    return f"{layer}.{leaf}" if layer and leaf else None


def scope_of(node: OnnxNode) -> str | None:
    """The module that the node came from, as either of PyTorch's exporters records it."""
    for entry in node.proto.metadata_props if node.proto is not None else ():
        if entry.key == _SCOPES_KEY:
            scopes = re.findall(r"'([^']*)'", str(entry.value))
            return str(scopes[-2]) if len(scopes) > 1 else None
    if not node.name.startswith("/"):
        return None
    # "/layer1/layer1.0/conv1/Conv": an item of a container repeats the container's name.
    parts = node.name.split("/")[1:-1]
    kept = [a for a, b in zip(parts, [*parts[1:], ""], strict=False) if not b.startswith(f"{a}.")]
    return ".".join(kept) or None


def _stem_of_sibling(node: OnnxNode, flow: Flow) -> str | None:
    """The name of a bias or weight of the same layer, up to that last word."""
    siblings = list(node.inputs)
    for edge in flow.leaving[node.outputs[0]]:
        if edge.node.op_type == "Add":
            siblings += edge.node.inputs
    for sibling in siblings:
        match = re.fullmatch(r"(.+[._])(weight|bias)", sibling.replace("weight_bias", "bias"))
        if match and not flow.entering[sibling]:
            return match[1]
    return None


def matching(pattern: str, names: Mapping[str, str]) -> list[str]:
    """The keys of `names` that the pattern selects, by the key or by the name that it maps to.

    A pattern is a name, a glob, or the name of a layer, which stands for everything inside it.
    """
    if not isinstance(pattern, str):
        raise TypeError(f"expected a name or a pattern, got {type(pattern).__name__}")
    exact = [key for key, name in names.items() if pattern in (key, name)]
    return exact or [
        key
        for key, name in names.items()
        if any(fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*") for n in (key, name))
    ]


def select(patterns: Iterable[str], names: Mapping[str, str], what: str) -> list[str]:
    """What any of the patterns selects. One that selects nothing is an error."""
    selected: dict[str, None] = {}
    for pattern in patterns:
        found = matching(pattern, names)
        if not found:
            raise ValueError(unknown_name(what, pattern, list(names.values())))
        selected.update(dict.fromkeys(found))
    return list(selected)
