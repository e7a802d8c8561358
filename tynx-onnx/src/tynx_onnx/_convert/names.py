"""Turns a model's names into identifiers. Nothing else of its text ever reaches the code."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable

_MAX_LENGTH = 60


class Names:
    """One scope, in which no identifier is given out twice."""

    def __init__(self, reserved: Iterable[str], snake_case: bool = False) -> None:
        self.reserved, self._snake_case = frozenset(reserved), snake_case
        self._taken: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._taken or name in self.reserved

    def claim(self, wanted: str, kind: str) -> str:
        """An identifier like `wanted`. `kind` completes or replaces one that would be invalid."""
        text = unicodedata.normalize("NFKD", wanted).encode("ascii", "ignore").decode()
        if self._snake_case:
            text = re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])", "_", text).lower()
        text = "_".join(re.findall(r"[A-Za-z0-9]+", text))[-_MAX_LENGTH:].lstrip("_") or kind
        if text[0].isdigit():
            text = f"{kind}_{text}"
        if text in self.reserved:
            text += "_"
        name, count = text, 1
        while name in self:
            count += 1
            name = f"{text.rstrip('_')}_{count}"
        self._taken.add(name)
        return name
