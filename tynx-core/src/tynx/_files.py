"""Writing a file so that a crash leaves the previous one whole, and recognising a wrong file."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]

HEAD_BYTES = 256
"""How much of a file's start `looks_like` wants."""


def destination(path: PathLike) -> Path:
    """The file that saving to `path` replaces, which is not a folder and lies in one."""
    target = Path(path)
    if target.is_dir():
        raise IsADirectoryError(f"expected a file name to save to, got the folder {str(target)!r}")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save {str(target)!r}: its folder does not exist")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot save {str(target)!r}: it is not a regular file")
    return target


@contextlib.contextmanager
def durably(path: Path) -> Iterator[IO[bytes]]:
    """Create a file whose contents are on the disk when the block ends."""
    with path.open("xb") as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """A stream whose contents take the place of `path`, in one step, if the block succeeds.

    A link is replaced, not followed: its target may be a cache's, which others share.
    """
    target = destination(path)
    staged = target.with_name(f".{target.name[:48]}.{os.urandom(4).hex()}.tmp")
    try:
        with durably(staged) as stream:
            yield stream
        with contextlib.suppress(OSError):
            staged.chmod(stat.S_IMODE(target.stat().st_mode) | stat.S_IWUSR)
        os.replace(staged, target)
    finally:
        with contextlib.suppress(OSError):
            staged.unlink()
    with contextlib.suppress(OSError):  # Windows cannot open a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"/annex/objects": "a git-annex pointer; fetch the real file with `git annex get`",
    b"\x80\x03": "a Python pickle",
    b"\x80\x04": "a Python pickle",
    b"\x80\x05": "a Python pickle",
    b"\x1f\x8b": "a gzip archive; unpack it first",
    b"\x89HDF": "an HDF5 file, such as a Keras model",
    b"\x93NUMPY": "a NumPy array",
    b"GGUF": "a GGUF model",
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
    b"\xd0\xcf\x11\xe0": "an old Microsoft Office file",
}
_FLATBUFFERS = {
    b"TFL3": "a TensorFlow Lite model",
    b"ORTM": "a model in ONNX Runtime's own .ort format; use the .onnx file it was made from",
}


def is_safetensors(head: bytes) -> bool:
    """Whether a file starts as safetensors do. There are two signs, in case one is damaged."""
    return (head[4:8] == bytes(4) and head[8:9] == b"{") or head[9:23] == b'"__metadata__"'


def looks_like(head: bytes, pytorch_advice: str = "") -> str | None:
    """Describe the file that starts with these bytes, if it is of a kind that we know."""
    advice = pytorch_advice and f"; {pytorch_advice}"
    if not head:
        return "an empty file"
    if is_safetensors(head):
        return "a safetensors file, which has weights but no graph"
    for signature, description in _SIGNATURES.items():
        if head.startswith(signature):
            return description
    if head.startswith(b"\x80\x02"):
        return f"a Python pickle, such as an old PyTorch checkpoint{advice}"
    if head.startswith(b"PK\x03\x04"):
        if b".pkl" in head or b"/data/" in head:
            return f"a PyTorch archive (a zip file){advice}"
        return "a zip archive"
    if head[4:8] in _FLATBUFFERS:
        return _FLATBUFFERS[head[4:8]]
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith((b"<!doctype html", b"<html", b"<head", b"<body")):
        return "an HTML page; the download probably fetched a web page, not the raw file"
    if text.startswith(b"{"):
        return "JSON text"
    if all(byte >= 32 or byte in b"\t\n\r" for byte in head):
        return f"text, starting {head[:40].decode(errors='replace')!r}"
    return None
