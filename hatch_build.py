"""The meta-package's requirements.

The sibling packages are on no index, so an install from a clone or a git URL points at their
folders. A release (`TYNX_RELEASE=1`, or a source distribution) pins their exact version instead.
"""

import os
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class Siblings(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        def sibling(name: str) -> str:
            folder = Path(self.root, name).resolve()
            if os.environ.get("TYNX_RELEASE") == "1" or not folder.is_dir():
                return f"{name}=={metadata['version']}"
            return f"{name} @ {folder.as_uri()}"

        extras = {
            "wgpu": [sibling("tynx-backend-wgpu")],
            # Pillow reads the folders of images that `tynx finetune` takes.
            "onnx": [sibling("tynx-onnx"), "pillow>=10.1"],
            "rl": [sibling("tynx-rl")],
            "text": ["tokenizers>=0.21,<1", "jinja2>=3.1.6"],
            "plot": ["matplotlib>=3.8"],
            "mpi": ["mpi4py>=4.1"],
        }
        metadata["dependencies"] = [sibling("tynx-core"), sibling("tynx-backend-flex")]
        everything = [requirement for extra in extras.values() for requirement in extra]
        metadata["optional-dependencies"] = extras | {"all": everything}
