"""Says what a file that is not an ONNX model looks like instead."""

from __future__ import annotations

_PYTORCH = "export the model with torch.onnx.export"
_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"/annex/objects": "a git-annex pointer; fetch the real file with `git annex get`",
    b"\x80\x02": f"a Python pickle, such as an old PyTorch checkpoint; {_PYTORCH}",
    b"\x80\x03": "a Python pickle",
    b"\x80\x04": "a Python pickle",
    b"\x80\x05": "a Python pickle",
    b"\x1f\x8b": "a gzip archive; unpack it first",
    b"\x89HDF": "an HDF5 file, such as a Keras model; convert it to ONNX first",
    b"\x93NUMPY": "a NumPy array",
    b"GGUF": "a GGUF model",
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
}
_FLATBUFFERS = {
    b"TFL3": "a TensorFlow Lite model; convert it to ONNX first",
    b"ORTM": "a model in ONNX Runtime's own .ort format; use the .onnx file it was made from",
}


def looks_like(head: bytes) -> str | None:
    """Describe the file that starts with these bytes, if it is of a kind that we know."""
    for signature, description in _SIGNATURES.items():
        if head.startswith(signature):
            return description
    if head.startswith(b"PK\x03\x04"):
        if b".pkl" in head or b"/data/" in head:
            return f"a PyTorch archive (a zip file); {_PYTORCH}"
        return f"a zip archive; unpack it or, if it is a PyTorch checkpoint, {_PYTORCH}"
    if head[4:8] in _FLATBUFFERS:
        return _FLATBUFFERS[head[4:8]]
    if head[8:10] == b'{"' and head[5:8] == bytes(3):
        return "a safetensors file, which has weights but no graph"
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith((b"<!doctype html", b"<html", b"<head", b"<body")):
        return "an HTML page; the download probably fetched a web page, not the raw file"
    if text.startswith(b"{"):
        return "JSON text"
    if all(32 <= byte < 127 or byte in b"\t\n\r" for byte in head):
        return f"text, starting {head[:40].decode(errors='replace')!r}"
    return None
