"""The public names and their signatures. Run this file to add new ones to `public_api.txt`."""

import argparse
import enum
import importlib
import inspect
import typing
from pathlib import Path

import tynx
from tynx import _cli

RECORD = Path(__file__).with_suffix(".txt")
EXTEND = ["", ".arrays", ".data", ".files", ".graph", ".lora", ".primitives", ".sizes"]
ROOTS = ["tynx", "tynx.backend", "tynx.testing", "tynx_rl", *(f"tynx.extend{m}" for m in EXTEND)]


def _parameters(function):
    # These signatures are Python's own, and change with its version.
    is_borrowed = str(getattr(function, "__module__", "")).startswith("multiprocessing")
    if is_borrowed or typing.get_origin(function) or isinstance(function, enum.EnumType):
        return []
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    words = []
    for each in parameters:
        if each.kind is each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        plain = isinstance(each.default, int | float | str | tuple | None)
        shown = repr(each.default).replace(" ", "") if plain else "..."
        words.append(stars + each.name + ("" if each.default is each.empty else f"={shown}"))
    return words


def _is_ours(kind):
    return kind.__module__.startswith("tynx")


def _walk(path, value, found, classes):
    if inspect.ismodule(value):
        names = {*value.__all__, *getattr(value, "_LAZY", ())}
        for name in sorted(names):
            _walk(f"{path}.{name}", getattr(value, name), found, classes)
        return
    found[path] = _parameters(value) if callable(value) else []
    if inspect.isclass(value) and _is_ours(value):
        classes.setdefault(value, []).append(path)


def _commands(found):
    (action,) = (a for a in _cli._parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, parser in action.choices.items():
        for option in parser._actions:
            found.update({f"$tynx/{name}/{flag}": [] for flag in option.option_strings})


def current():
    """Each public name, and the words of its signature."""
    found, classes = {}, {}
    for root in ROOTS:
        _walk(root, importlib.import_module(root), found, classes)
    for kind, paths in classes.items():
        # A member is listed once, under the most general public class that has it.
        listed_bases = [base for base in kind.__mro__[1:] if base in classes]
        for base in filter(_is_ours, kind.__mro__):
            for name in vars(base):
                if not name.startswith("_") and not any(hasattr(b, name) for b in listed_bases):
                    member = getattr(kind, name)
                    words = _parameters(member) if callable(member) else []
                    found.update({f"{path}.{name}": words for path in paths})
    _commands(found)
    return found


def recorded():
    lines = RECORD.read_text(encoding="utf-8").splitlines()
    return {name: words for name, *words in map(str.split, lines)}


def accepts_every_call(old, new):
    """Whether `new` only adds optional parameters, after those that go by position."""

    def split(words):
        cut = next((i for i, word in enumerate(words) if word.startswith("*")), len(words))
        return words[:cut], words[cut:]

    def kept(before, after):
        return after == before or after.startswith(before + "=")

    (old_front, _), (new_front, _) = split(old), split(new)
    return (
        len(new_front) >= len(old_front)
        and all(map(kept, old_front, new_front))
        and all(word == "*" or any(kept(word, other) for other in new) for word in old)
        and all("=" in word or word.startswith("*") or word in old for word in new)
    )


def broken(before, now):
    return [k for k, old in before.items() if k not in now or not accepts_every_call(old, now[k])]


if __name__ == "__main__":
    names = current()
    if RECORD.exists() and (lost := broken(recorded(), names)):
        raise SystemExit(f"tynx {tynx.__version__} would break: {', '.join(lost)}")
    lines = (" ".join([name, *words]) + "\n" for name, words in sorted(names.items()))
    RECORD.write_text("".join(lines), encoding="utf-8")
