"""`convert`, which writes a model's files all together or not at all."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import tynx
from tynx.extend.graph import outside_trace
from tynx_onnx._convert.burn import write_crate
from tynx_onnx._convert.network import Network
from tynx_onnx._convert.python import write_module
from tynx_onnx._convert.source import read_network
from tynx_onnx._reading.read import Source

_WRITERS: dict[str, Callable[[Network, Path, str], None]] = {
    "tynx": partial(write_module, "tynx"),
    "torch": partial(write_module, "torch"),
    "burn": write_crate,
}


def convert(
    model: Source,
    to: Literal["tynx", "torch", "burn"],
    directory: str | os.PathLike[str],
    *,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
) -> list[Path]:
    """Write an ONNX file, its bytes or a ModelProto as source code and weights. Return their paths.

    `shapes` narrows inputs that the file leaves open: an int fixes a size, and a name keeps it
    dynamic. What the target cannot express exactly is a `ConversionError`, and nothing is written.
    Files of an earlier conversion are replaced; others in `directory` are left alone.
    """
    if to not in _WRITERS:
        raise ValueError(f"expected a target among {list(_WRITERS)}, got {to!r}")
    directory = Path(directory)
    existing = next(p for p in (directory.absolute(), *directory.absolute().parents) if p.exists())
    if not existing.is_dir():
        raise NotADirectoryError(f"expected a folder to write to, but {str(existing)!r} is a file")
    with outside_trace(), tynx.no_grad():
        network = read_network(model, shapes or {})
        with tempfile.TemporaryDirectory(dir=existing, prefix=".tynx-") as scratch:
            _WRITERS[to](network, Path(scratch), directory.resolve().name)
            written = _move_in(Path(scratch), directory)
    if to == "torch" and directory / "model.pth" not in written:
        (directory / "model.pth").unlink(missing_ok=True)  # It would hold an earlier model.
    return written


def _move_in(staged: Path, directory: Path) -> list[Path]:
    names = sorted(path.relative_to(staged) for path in staged.rglob("*") if path.is_file())
    for name in names:
        if (directory / name).is_dir():
            raise IsADirectoryError(f"cannot write {str(directory / name)!r}, which is a folder")
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
    for name in names:
        os.replace(staged / name, directory / name)
    return [directory / name for name in names]
