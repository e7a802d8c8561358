"""ONNX Runtime's Python interface, on tynx. The `onnx` extra provides it."""

import importlib
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tynx_onnx.ort import *  # noqa: F403
else:
    from tynx._plugins import add_on

    sys.modules[__name__] = importlib.import_module(add_on("onnx", "tynx.ort").__name__ + ".ort")
