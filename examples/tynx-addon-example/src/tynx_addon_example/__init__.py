"""The Snake activation for tynx. Importing this package also teaches tynx its ONNX operator."""

import tynx
from tynx import Tensor
from tynx_addon_example.primitive import snake

__all__ = ["snake"]


@tynx.onnx.register_operator("Snake", domain="com.example")
def _lower_snake(x: Tensor, alpha: Tensor, *, eps: float = 1e-9) -> Tensor:
    return snake(x, alpha, eps=eps)
