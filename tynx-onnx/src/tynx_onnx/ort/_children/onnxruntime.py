"""A spawned worker inherits `sys.path` and little else. `install` puts this folder on it."""

from tynx_onnx.ort import install

install()
