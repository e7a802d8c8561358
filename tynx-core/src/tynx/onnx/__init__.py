"""Running, fine-tuning and saving ONNX models. The `onnx` extra provides them."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tynx_onnx import *  # noqa: F403
else:
    from tynx._plugins import add_on as _add_on

    _provider = _add_on("onnx", "tynx.onnx")
    __all__ = _provider.__all__

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'tynx.onnx' has no attribute {name!r}")
        return getattr(_provider, name)

    def __dir__() -> list[str]:
        return list(__all__)
