"""The standard `onnx.backend` interface, under a name that an import statement can reach."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tynx_onnx.backend import *  # noqa: F403
else:
    from tynx._plugins import add_on

    sys.modules[__name__] = add_on("onnx", "tynx.onnx.backend").backend
