"""The support table in the manual lists exactly what exists."""

import inspect
import operator
import re
from pathlib import Path

import tynx
from tynx import _functions

PAGE = (Path(__file__).parents[2] / "docs" / "pytorch.md").read_text(encoding="utf-8")


def rows(heading):
    section = PAGE.split(f"### {heading}\n")[1].split("\n#")[0]
    return [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("|")][2:]


def names(cells, suffix=""):
    return {name for cell in cells for name in re.findall(rf"`([\w.]+)`{suffix}", cell)}


def public(space):
    return set(getattr(space, "__all__", None) or (n for n in dir(space) if n[0] != "_"))


def test_tensor_functions_and_methods():
    _, both, functions, methods = zip(*rows("Tensors"), strict=True)
    assert names(both + functions) == public(_functions)
    assert names(both + methods) | {f"{n}_" for n in names(both, "†")} == public(tynx.Tensor)


def test_layers():
    _, layers, functions = zip(*rows("Layers"), strict=True)
    assert names(layers) == {n for n in public(tynx.nn) if inspect.isclass(getattr(tynx.nn, n))}
    assert names(functions) == public(tynx.nn.functional)


def test_other_namespaces():
    for space, listed in rows("Other namespaces"):
        path = space.strip(" `").removeprefix("tynx.")
        assert names([listed]) == public(operator.attrgetter(path)(tynx)), path
