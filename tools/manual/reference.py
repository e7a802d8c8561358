"""An MkDocs hook that writes the reference: a page for each public module, from its docstrings.

It reads the imported packages, not their source, because many names are bound only at run time.
"""

import functools
import importlib
import inspect
import pkgutil
import posixpath
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import tynx

SECTION = "Reference"
# `tynx` repeats some of `tynx.onnx`, and `tynx_rl` some of `tynx.distributions`.
DEPTHS = {"tynx.onnx": -1, "tynx_rl": 2}
PROPERTIES = (property, functools.cached_property)


class Verbatim(str):
    """Text that a signature shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


def public_modules() -> dict[str, ModuleType]:
    """The shallowest first, since a name with two paths is described under the first."""
    names = [each.name for each in pkgutil.walk_packages(tynx.__path__, "tynx.")]
    public = [name for name in ["tynx", *names, "tynx_rl"] if "._" not in name]
    public.remove("tynx.testing.test_default_backend")
    public.sort(key=lambda name: (DEPTHS.get(name, name.count(".")), name))
    modules = {name: importlib.import_module(name) for name in public}
    return {name: module for name, module in modules.items() if hasattr(module, "__all__")}


def is_ours(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("tynx")


def verbatim(annotation: Any) -> Any:
    return Verbatim(annotation) if isinstance(annotation, str) else annotation


def signature(name: str, value: Any, is_method: bool) -> str:
    try:
        found = inspect.signature(value)
    except ValueError:  # A class whose constructor is built in, as an exception's is.
        return name
    parameters = []
    for each in list(found.parameters.values())[is_method:]:
        default = Verbatim("...") if " at 0x" in repr(each.default) else each.default
        parameters.append(each.replace(annotation=verbatim(each.annotation), default=default))
    result = found.empty if inspect.isclass(value) else verbatim(found.return_annotation)
    return name + str(found.replace(parameters=parameters, return_annotation=result))


def entry(level: int, path: str, value: Any, is_method: bool = False) -> Iterator[str]:
    name = path.rpartition(".")[2]
    yield f"{'#' * level} `{name}` {{#{path}}}"
    if inspect.isclass(value) or inspect.isroutine(value):
        yield f"```python\n{signature(path, value, is_method)}\n```"
    # A constant's __doc__ is its type's.
    if value.__doc__ and value.__doc__ != type(value).__doc__:
        yield inspect.cleandoc(value.__doc__)


def members(path: str, kind: type, public: set[int]) -> Iterator[str]:
    """Its methods and properties, but for those that a public base class describes."""
    bases = [base for base in kind.__mro__[1:] if id(base) in public]
    if bases:
        yield f"A subclass of `{bases[0].__name__}`."
    for name in dir(kind):
        stored = inspect.getattr_static(kind, name, None)
        if name.startswith("_") or any(hasattr(base, name) for base in bases):
            continue
        if isinstance(stored, PROPERTIES):
            yield f"### `{name}` {{#{path}.{name}}}"
            yield inspect.cleandoc(stored.__doc__ or "A property.")
        elif inspect.isroutine(stored) and is_ours(method := getattr(kind, name)):
            yield from entry(3, f"{path}.{name}", method, inspect.isfunction(stored))


def exported(module: ModuleType) -> dict[str, Any]:
    names = sorted({*module.__all__, *vars(module).get("_LAZY", ())}, key=str.lower)
    values = {name: getattr(module, name) for name in names}
    return {name: value for name, value in values.items() if not inspect.ismodule(value)}


def home_of(value: Any, homes: dict[int, str]) -> str | None:
    return homes.get(id(value)) if callable(value) else None


@functools.cache
def pages() -> dict[str, str]:
    """Each page's Markdown by its title. A module that only repeats others' names has no page."""
    modules = public_modules()
    public = {id(value) for module in modules.values() for value in exported(module).values()}
    homes: dict[int, str] = {}
    written = {"tynx.Tensor": "\n\n".join(class_page("tynx.Tensor", tynx.Tensor))}
    homes[id(tynx.Tensor)] = "tynx.Tensor.md"
    for title, module in modules.items():
        values = exported(module)
        if all(home_of(value, homes) for value in values.values()):
            continue
        parts = [f"# `{title}`", inspect.cleandoc(module.__doc__ or "")]
        for name, value in values.items():
            path = f"{title}.{name}"
            if home := home_of(value, homes):
                target = home.partition("#")[2] or home.removesuffix(".md")
                parts += [f"## `{name}` {{#{path}}}", f"See [`{target}`]({home})."]
                continue
            homes[id(value)] = f"{title}.md#{path}"
            parts += entry(2, path, value)
            if inspect.isclass(value):
                parts += members(path, value, public)
        written[title] = "\n\n".join(parts)
    return dict(sorted(written.items()))


def class_page(path: str, kind: type) -> Iterator[str]:
    yield f"# `{path}`"
    yield inspect.cleandoc(kind.__doc__ or "")
    yield from members(path, kind, set())


def uri_of(title: str) -> str:
    return posixpath.join("reference", f"{title}.md")


def on_config(config: MkDocsConfig) -> None:
    config.nav = [*(config.nav or ()), {SECTION: [{title: uri_of(title)} for title in pages()]}]


def on_files(files: Files, config: MkDocsConfig) -> None:
    for title, text in pages().items():
        files.append(File.generated(config, uri_of(title), content=text))
