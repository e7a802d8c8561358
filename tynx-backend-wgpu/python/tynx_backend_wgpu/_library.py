"""The WGSL functions in `wgsl/`, and which of them a kernel needs."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from pathlib import Path

_DEFINITION = re.compile(r"^fn (\w+).*?^}|^const (\w+).*?;", re.DOTALL | re.MULTILINE)
_NAME = re.compile(r"\w+(?=[(\[])")


@functools.cache
def _definitions() -> dict[str, str]:
    def read(name: str) -> str:
        return (Path(__file__).parent / "wgsl" / f"{name}.wgsl").read_text("utf-8")

    texts = [read("integer"), read("float32"), read("float64")]
    for name, terms in (("f32", "9"), ("f64", "21")):
        texts.append(read("float").replace("FLOAT", name).replace("TERMS", terms))
    return {found[1] or found[2]: found[0] for found in _DEFINITION.finditer("\n".join(texts))}


@functools.lru_cache(256)
def needed_by(code: str) -> Mapping[str, str]:
    """The definitions that `code` uses, directly or not, by name."""
    definitions, needed, unread = _definitions(), {}, [code]
    while unread:
        for name in _NAME.findall(unread.pop()):
            if name in definitions and name not in needed:
                needed[name] = definitions[name]
                unread.append(definitions[name])
    return needed
