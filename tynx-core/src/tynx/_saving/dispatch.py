"""`tynx.load`, which opens both saved tensors and ONNX models."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

from tynx import _files, _plugins

if TYPE_CHECKING:
    from onnx import ModelProto

    from tynx._saving.objects import Source
    from tynx.onnx import Model, Session

_TENSOR_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt")


@overload
def load(
    source: Source, map_location: str | None = None, *, weights_only: bool | None = None
) -> Any: ...


@overload
def load(
    source: Source | ModelProto,
    *,
    trainable: Literal[False] | None = None,
    backend: str | None = None,
    simplify: bool = True,
    outputs: str | Iterable[str] | None = None,
    batch: Literal["dynamic"] | None = None,
) -> Session: ...


@overload
def load(
    source: Source | ModelProto,
    *,
    trainable: Literal[True] | str | Iterable[str],
    backend: str | None = None,
    simplify: bool = True,
    outputs: str | Iterable[str] | None = None,
    batch: Literal["dynamic"] | None = None,
    quantized: Literal["freeze", "train"] = "freeze",
    initializer_names: Mapping[str, str] | None = None,
    sequence: Literal["dynamic"] | None = None,
    expose: str | Iterable[str] = (),
    recompute: bool = False,
) -> Model: ...


def load(
    source: Any,
    map_location: str | None = None,
    *,
    weights_only: bool | None = None,
    **onnx_options: Any,
) -> Any:
    """Open an ONNX model, a safetensors file or a PyTorch file, told apart by their contents.

    A model gives a `Session`, or with `trainable="auto"` a module: see `tynx.onnx.load`.

    A safetensors file gives what `tynx.save` stored or, from another tool, a state dict. What
    `torch.save` wrote gives its tensors and plain values. They go to the backend `map_location`, or
    the default one. No code in a file is ever run, so `weights_only` changes nothing.
    """
    if hasattr(source, "read"):
        source = source.read()
    head = _head(source)
    for_tensors = map_location is not None or weights_only is not None
    if onnx_options:
        if for_tensors:
            raise TypeError(
                f"load: expected either options for ONNX ({', '.join(onnx_options)}) or "
                "map_location and weights_only, got both; an ONNX model takes backend="
            )
    elif for_tensors or _files.is_safetensors(head) or _is_meant_as_tensors(source, head):
        from tynx._saving.objects import read

        if map_location is not None and not isinstance(map_location, str):
            got = type(map_location).__name__
            raise TypeError(f"load: expected a backend's name for map_location, got a {got}")
        if head.startswith(b"\x08") and not _files.is_safetensors(head):
            raise TypeError(
                "load: map_location and weights_only are for saved tensors, and this looks like an "
                "ONNX model, which takes the keywords backend= and trainable="
            )
        return read(source, map_location)[0]
    return _plugins.add_on("onnx", "loading an ONNX model").load(source, **onnx_options)


def _head(source: Any) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source[: _files.HEAD_BYTES])
    if isinstance(source, str | os.PathLike) and os.path.isfile(source):
        with open(source, "rb") as stream:
            return stream.read(_files.HEAD_BYTES)
    return b""


def _is_meant_as_tensors(source: Any, head: bytes) -> bool:
    """Whether it is PyTorch's, or else which reader should say what is wrong with it."""
    if head.startswith((b"PK", b"\x80")):
        from tynx._saving.container import is_from_pytorch

        if is_from_pytorch(head):
            return True
    # A model starts with its IR version, field 1.
    if head.startswith(b"\x08") or not isinstance(source, str | os.PathLike):
        return False
    name = str(os.fspath(source)).lower()
    without_onnx = "onnx" not in _plugins.plugins() and not name.endswith(".onnx")
    return without_onnx or name.endswith(_TENSOR_SUFFIXES)
