"""`tynx.compile`, for functions and for modules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar, overload

from tynx._capture.function import CompiledFunction
from tynx.nn.module import Module

_Result = TypeVar("_Result")
_Module = TypeVar("_Module", bound=Module)


@cache
def _compiled_class(kind: Any) -> Any:
    def forwarded(name: str) -> property:
        return property(lambda self: getattr(self._compiled, name))

    counts = ("graph_count", "replay_count", "compile_count", "fallback_count")
    members = {name: forwarded(name) for name in (*counts, "clear_cache")}
    return type(kind)(
        kind.__name__,
        (kind,),
        {
            "__slots__": ("_compiled",),
            "__call__": lambda self, /, *args, **kwargs: self._compiled(*args, **kwargs),
            "__reduce_ex__": lambda self, protocol: (compiled_module, (self._compiled,)),
            "__deepcopy__": None,
            **members,
        },
    )


def compiled_module(compiled: CompiledFunction[Any]) -> Any:
    """A module that has the very attributes of the one compiled, and differs only when called.

    So it keeps its class and its `state_dict` keys, and trains inside another module.
    """
    original: Any = compiled._function
    twin = object.__new__(_compiled_class(original.__class__))
    object.__setattr__(twin, "__dict__", vars(original))
    object.__setattr__(twin, "_compiled", compiled)
    return twin


@overload
def compile(  # type: ignore[overload-overlap]
    function: _Module,
    /,
    *,
    fullgraph: bool = False,
    static_argnames: Sequence[str] = (),
    verify: bool = False,
    precision: str = "float32",
) -> _Module: ...


@overload
def compile(
    function: Callable[..., _Result],
    /,
    *,
    fullgraph: bool = False,
    static_argnames: Sequence[str] = (),
    verify: bool = False,
    precision: str = "float32",
) -> CompiledFunction[_Result]: ...


@overload
def compile(
    *,
    fullgraph: bool = False,
    static_argnames: Sequence[str] = (),
    verify: bool = False,
    precision: str = "float32",
) -> Callable[[Callable[..., _Result]], CompiledFunction[_Result]]: ...


def compile(
    function: Callable[..., Any] | None = None,
    /,
    *,
    fullgraph: bool = False,
    static_argnames: Sequence[str] = (),
    verify: bool = False,
    precision: str = "float32",
) -> Any:
    """Capture a function, forward, backward and optimizer alike, and replay it natively.

    What cannot be captured makes the function run eagerly, with one warning, or raises a
    `CaptureError` under `fullgraph`. Arguments that are not tensors select a graph by their value;
    those in `static_argnames` are not searched for tensors. Python values in closures, globals and
    attributes are frozen when the function is traced: `verify` traces every call again, and raises
    where the graph would differ. `precision="float16"` multiplies on a GPU's matrix units, with
    sums and weights still in float32.
    """

    def decorate(target: Callable[..., Any]) -> Any:
        if not callable(target):
            raise TypeError(
                f"compile: expected a function or a module, got {type(target).__name__}"
            )
        compiled = CompiledFunction(target, fullgraph, static_argnames, verify, precision)
        return compiled_module(compiled) if isinstance(target, Module) else compiled

    return decorate if function is None else decorate(function)
