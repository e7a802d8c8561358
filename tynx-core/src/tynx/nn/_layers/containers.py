"""Modules that hold other modules or parameters."""

from __future__ import annotations

import operator
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from tynx._engine.tensor import Tensor
from tynx.nn.module import Module
from tynx.nn.parameter import Parameter


class _Container(Module):
    _registry = "_modules"

    @property
    def _entries(self) -> dict[str, Any]:
        self._observe()
        entries: dict[str, Any] = vars(self)[self._registry]
        return entries

    def _put(self, key: str, value: Any) -> None:
        if self._registry == "_modules":
            self.add_module(key, value)
        else:
            plain = isinstance(value, Tensor) and not isinstance(value, Parameter)
            self.register_parameter(key, Parameter(value) if plain else value)

    def __len__(self) -> int:
        return len(self._entries)

    def extra_repr(self) -> str:
        shown = [(key, each) for key, each in self._parameters.items() if each is not None]
        return "\n".join(f"({key}): Parameter of shape {each.shape}" for key, each in shown)


class _List(_Container):
    def _key(self, index: int) -> str:
        keys = list(self._entries)
        if not -len(keys) <= operator.index(index) < len(keys):
            raise IndexError(f"index {index} is out of range for {len(keys)} entries")
        return keys[index]

    def _renumber(self, values: list[Any]) -> None:
        self._entries.clear()
        self._revise()
        self.extend(values)

    def _part(self, entries: dict[str, Any]) -> Self:
        return type(self)().extend(entries.values())

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries.values())

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._part(dict(list(self._entries.items())[index]))
        return self._entries[self._key(index)]

    def __setitem__(self, index: int, value: Any) -> None:
        self._put(self._key(index), value)

    def __delitem__(self, index: int | slice) -> None:
        values = list(self)
        del values[index]
        self._renumber(values)

    def __iadd__(self, values: Iterable[Any]) -> Self:
        return self.extend(values)

    def __add__(self, values: Iterable[Any]) -> Self:
        return type(self)().extend(self).extend(values)

    def append(self, value: Any) -> Self:
        """Add an entry at the end."""
        number = len(self)
        while str(number) in self._entries:
            number += 1
        self._put(str(number), value)
        return self

    def extend(self, values: Iterable[Any]) -> Self:
        """Add entries at the end."""
        for value in list(values):
            self.append(value)
        return self

    def insert(self, index: int, module: Any) -> Self:
        """Add an entry before position `index`, and number them all again."""
        values = list(self)
        self.append(module)
        values.insert(index, self[-1])
        self._renumber(values)
        return self

    def pop(self, key: int | slice) -> Any:
        """Remove an entry and return it."""
        value = self[key]
        del self[key]
        return value


class Sequential(_List):
    """Calls its modules in turn. Takes them one by one, or as an ordered dict."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        super().__init__()
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            self.extend(modules)

    def _part(self, entries: dict[str, Any]) -> Self:
        return type(self)(entries)

    def forward(self, input: Any) -> Any:
        for module in self._entries.values():
            input = module(input)
        return input


class ModuleList(_List):
    """A list of modules."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(modules or ())


class ParameterList(_List):
    """A list of parameters. Plain tensors become parameters."""

    _registry = "_parameters"

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)


class _Dict(_Container):
    def __getitem__(self, key: str) -> Any:
        return self._entries[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._put(key, value)

    def __delitem__(self, key: str) -> None:
        del self._entries[key]
        self._revise()

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def keys(self) -> KeysView[str]:
        """The names."""
        return self._entries.keys()

    def values(self) -> ValuesView[Any]:
        """The entries."""
        return self._entries.values()

    def items(self) -> ItemsView[str, Any]:
        """The names and their entries."""
        return self._entries.items()

    def pop(self, key: str) -> Any:
        """Remove an entry and return it."""
        value = self[key]
        del self[key]
        return value

    def clear(self) -> None:
        """Remove every entry."""
        self._entries.clear()
        self._revise()

    def update(self, entries: Any) -> None:
        """Add or replace entries, from a mapping or from pairs."""
        for key, value in dict(entries).items():
            self[key] = value


class ModuleDict(_Dict):
    """A dict of modules."""

    def __init__(self, modules: Any = None) -> None:
        super().__init__()
        self.update(modules or {})


class ParameterDict(_Dict):
    """A dict of parameters. Plain tensors become parameters."""

    _registry = "_parameters"

    def __init__(self, parameters: Any = None) -> None:
        super().__init__()
        # PyTorch sorts a plain dict's keys, which fixes the order of `parameters()`.
        self.update(sorted(parameters.items()) if type(parameters) is dict else parameters or {})
