"""`tynx.save`, and the reader of what it writes."""

from __future__ import annotations

import io
import json
import os
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeAlias

from tynx import _files
from tynx._devices import Device, as_device
from tynx._engine.state import state_lock
from tynx._engine.tracing import graph_break
from tynx._errors import DTypeError
from tynx._saving import container, structure
from tynx._saving.container import CheckpointError

Target: TypeAlias = _files.PathLike | IO[bytes]
Source: TypeAlias = Target | bytes | bytearray | memoryview


def write(make: Callable[[], Any], target: Target, kind: str) -> None:
    """Save what `make` gives, as it was between two steps of any other thread."""
    if not isinstance(target, str | os.PathLike) and not hasattr(target, "write"):
        got = type(target).__name__
        raise TypeError(f"expected a path or a binary file to save to, got a {got}")
    graph_break("saving to a file")
    encoder = structure.Encoder()
    with state_lock:
        tree = encoder.encode(make())
    metadata = {"tynx.kind": kind, "tynx.structure": json.dumps(tree, separators=(",", ":"))}
    if isinstance(target, str | os.PathLike):
        with _files.replacing(target) as stream:
            container.write(stream, encoder.tensors, metadata)
    else:
        whole = io.BytesIO()
        container.write(whole, encoder.tensors, metadata)
        target.write(whole.getbuffer())


def save(obj: Any, f: Target) -> None:
    """Save a state dict, or any nest of tensors, arrays, numbers, strings and containers.

    The file is safetensors, never pickle. A path is replaced atomically. `tynx.load` reads it.
    """
    write(lambda: obj, f, "object")


def describe(source: Source) -> str:
    """How an error names a source."""
    return repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "the data"


def _contents(source: Source) -> bytes:
    if isinstance(source, str | os.PathLike):
        if os.path.isdir(source):
            raise IsADirectoryError(f"expected a file to load, got the folder {describe(source)}")
        return Path(source).read_bytes()
    data = source.read() if hasattr(source, "read") else source
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"expected a path, bytes or a binary file, got a {type(source).__name__}")
    return bytes(data)


def read(source: Source, device: str | None) -> tuple[Any, str]:
    """What a file holds, and its kind: "object", "checkpoint", or "weights" if not ours."""
    graph_break("loading a file")

    def place() -> Device:
        return as_device(device)

    try:
        data = _contents(source)
        if container.is_from_pytorch(data[: _files.HEAD_BYTES]):
            from tynx._saving import pytorch_files

            return pytorch_files.read(data, place), "weights"
        tensors, metadata = container.read(data)
        del data
        if "tynx.format" not in metadata:
            weights = OrderedDict((name, tensors.pop(name).tensor(place())) for name in [*tensors])
            # safetensors.torch.save_model stores tied weights once, and names the others here.
            tied = {k: weights[v] for k, v in metadata.items() if v in weights and k not in weights}
            return weights | tied, "weights"
        try:
            tree = json.loads(metadata["tynx.structure"])
            return structure.decode(tree, tensors, place), metadata["tynx.kind"]
        except DTypeError:
            raise
        except (LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
            raise CheckpointError(f"its structure is malformed: {error!r}") from None
    except CheckpointError as error:
        raise CheckpointError(f"cannot load {describe(source)}: {error}") from None
