"""The options that say where a model's external data is, and where to write a copy of it."""

from __future__ import annotations

import os
from pathlib import Path

from tynx_onnx._ir.package import ModelProto, TensorProto
from tynx_onnx._ir.protos import all_tensors, clear_payload, set_payload
from tynx_onnx._reading.read import ModelFile, Source
from tynx_onnx.ort._options import SessionOptions

_FOLDER = "session.model_external_initializers_file_folder_path"
_COPY_DATA = "session.optimized_model_external_initializers_file_name"


def resolved(source: Source, options: SessionOptions) -> Source:
    """What a Session should load. For most options that is the source itself."""
    if not (options._files or _FOLDER in options._config or options.optimized_model_filepath):
        return source
    model = _whole(source, options)
    if target := os.fspath(options.optimized_model_filepath):
        if target.endswith(".ort"):
            raise ValueError(f"expected an .onnx path, got {target!r}: tynx writes no ORT format")
        location = options._config.get(_COPY_DATA)
        import onnx

        onnx.save(
            model, target, "protobuf", save_as_external_data=bool(location), location=location
        )
        return target
    return model


def _whole(source: Source, options: SessionOptions) -> ModelProto:
    with ModelFile(source) as file:
        if _FOLDER in options._config and file.path is None:
            file.path = Path(options._config[_FOLDER]).absolute() / "model.onnx"
        for tensor in all_tensors(file.proto):
            entries = {entry.key: entry.value for entry in tensor.external_data}
            is_external = tensor.data_location == TensorProto.EXTERNAL
            if tensor.name in options._initializers:
                set_payload(tensor, options._initializers[tensor.name])
            elif is_external and entries.get("location") in options._files:
                rest = options._files[entries["location"]][int(entries.get("offset", 0)) :]
                clear_payload(tensor)
                tensor.raw_data = bytes(rest[: int(entries.get("length", 0)) or None])
            else:
                file.embed(tensor)
        return file.proto
