"""Makes `import onnxruntime`, and look-ups of its metadata, give `tynx.ort`."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from tynx_onnx.ort._process import VERSION

_NAME = "onnxruntime"
_HERE = Path(__file__).parent
_FOR_CHILDREN = str(_HERE / "_children")


class _Distribution(metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return {
            "METADATA": f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {VERSION}\n"
            "Summary: tynx.ort, standing in for ONNX Runtime\n",
            "top_level.txt": f"{_NAME}\n",
        }.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Any:
        return _HERE.parent / path


class _Finder:
    """Serves the metadata. Where the real package is installed, it also serves that one's tools,
    such as `onnxruntime.quantization`: they are plain Python, and then run their models here.
    """

    def __init__(self) -> None:
        real = PathFinder.find_spec(_NAME, [path for path in sys.path if path != _FOR_CHILDREN])
        self._real = list(real.submodule_search_locations or ()) if real else []

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        if package != _NAME:
            return None
        if rest == "transformers.io_binding_helper":  # The real one needs PyTorch to be imported.
            return PathFinder.find_spec(name, [str(_HERE / "transformers")])
        if rest in ("datasets", "quantization", "tools", "transformers"):
            return PathFinder.find_spec(name, self._real)
        return None

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        if (getattr(context, "name", None) or _NAME).lower() == _NAME:
            yield _Distribution()


def install() -> None:
    """From now on `import onnxruntime` gives this module, here and in `multiprocessing`'s workers.

    Call it before importing the libraries that use ONNX Runtime.
    """
    ours = importlib.import_module("tynx_onnx.ort")
    if sys.modules.get(_NAME) is ours:
        return
    if hasattr(sys.modules.get(_NAME), "InferenceSession"):
        warnings.warn(
            "ONNX Runtime was imported before tynx.ort.install(), and the modules that imported it "
            "keep using it",
            stacklevel=2,
        )
    for name in [name for name in sys.modules if name.partition(".")[0] == _NAME]:
        del sys.modules[name]
    sys.modules[_NAME] = ours
    sys.meta_path.insert(0, _Finder())
    if _FOR_CHILDREN not in sys.path:
        sys.path.insert(1, _FOR_CHILDREN)
