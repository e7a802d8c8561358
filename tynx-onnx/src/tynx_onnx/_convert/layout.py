"""Breaks long lines of Python as Black and Ruff do, so that neither has to be installed."""

from __future__ import annotations

import ast
import re

WIDTH = 88
_INDENT = "    "
_LOOSEST_FIRST = ("== != < <= > >=", "|", "^", "&", "<< >>", "+ -", "* / // @")


def wrapped(line: str, depth: int) -> list[str]:
    """A statement, at this depth of indentation."""
    indent = _INDENT * depth
    if len(indent + line) <= WIDTH:
        return [indent + line]
    lines = _statement(line, depth)
    # Layout must never change the meaning, as a comma in the wrong brackets would.
    trees = {_tree(text) for text in (line, "\n".join(lines).lstrip())}
    return lines if len(trees) == 1 else [indent + line]


def _tree(statement: str) -> str:
    return ast.dump(ast.parse(statement + " pass" * statement.endswith(":")))


def _statement(line: str, depth: int) -> list[str]:
    indent = _INDENT * depth
    match = re.match(r"(return |[\w., ]+ = )(.*)", line)
    if match is None:
        return _split_at_bracket(line, depth)
    head, value = match.groups()
    is_call = len(_at_operators(value)) == 1 and len(_items(value)) == 1 and value[-1] in ")]"
    parts = _at_operators(value)
    # After a single operator, a last call or parenthesis opens in place too.
    is_tail = len(parts) == 2 and len(_items(value)) == 1 and len(_at_operators(parts[1][2:])) == 1
    if (is_call or (is_tail and value[-1] in ")]")) and not value.endswith("()"):
        lines = _split_at_bracket(line, depth)
        if len(lines[0]) <= WIDTH:
            return lines
    if len(_items(value)) > 1:
        inner = [part for item in _items(value) for part in _expression(f"{item},", depth + 1)]
    else:
        inner = _expression(value, depth + 1)
    return [f"{indent}{head}(", *inner, f"{indent})"]


def _expression(text: str, depth: int) -> list[str]:
    indent = _INDENT * depth
    if len(indent + text) <= WIDTH:
        return [indent + text]
    parts = _at_operators(text)
    if len(parts) > 1:
        return [line for part in parts for line in _expression(part, depth)]
    return _split_at_bracket(text, depth)


def _split_at_bracket(text: str, depth: int) -> list[str]:
    """Put the contents of the last brackets on a line of their own, or on one for each item."""
    indent, depths = _INDENT * depth, _depths(text)
    tops = [i for i, c in enumerate(text) if c in "([" and not depths[i] and text[i + 1] != ")"]
    if text.startswith("def "):
        tops = tops[:1]
    if not tops:
        return [indent + text]
    start = tops[-1] + 1
    end = next(i for i in range(start, len(text)) if not depths[i])
    items = _items(text[start:end])
    is_display = not re.match(r"[\w)\]]", text[start - 2 : start - 1])
    inner = [indent + _INDENT + text[start:end]]
    if len(items) == 1:
        inner = _expression(items[0], depth + 1)
    elif len(inner[0]) > WIDTH or is_display:
        inner = [line for item in items for line in _expression(f"{item},", depth + 1)]
    return [indent + text[:start], *inner, indent + text[end:]]


def _depths(text: str) -> list[int]:
    """How many brackets or quotes enclose each character. A bracket is outside its own pair."""
    depths, depth, quoted = [], 0, False
    for character in text:
        quoted ^= character == '"'
        depth -= character in ")]" and not quoted
        depths.append(depth + quoted)
        depth += character in "([" and not quoted
    return depths


def _cuts(text: str, pattern: str) -> list[int]:
    depths = _depths(text)
    return [match.start() for match in re.finditer(pattern, text) if not depths[match.start()]]


def _pieces(text: str, cuts: list[int]) -> list[str]:
    return [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]


def _items(text: str) -> list[str]:
    return [piece.lstrip(", ") for piece in _pieces(text, _cuts(text, ", "))]


def _at_operators(text: str) -> list[str]:
    """The text cut before each of its loosest operators."""
    for group in _LOOSEST_FIRST:
        if cuts := _cuts(text, " (" + "|".join(map(re.escape, group.split())) + ") "):
            return [piece.strip() for piece in _pieces(text, cuts)]
    return [text]
