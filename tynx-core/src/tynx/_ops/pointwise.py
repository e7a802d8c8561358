"""Mathematical functions of each element. Integer tensors give float32."""

from __future__ import annotations

from collections.abc import Callable

from tynx._engine.dispatch import apply
from tynx._engine.primitive import Primitive
from tynx._engine.tensor import Tensor
from tynx._ops.arithmetic import maximum
from tynx._ops.promotion import as_floating
from tynx._primitives import activation, elementwise


def _of_floats(primitive: Primitive, doc: str) -> Callable[[Tensor], Tensor]:
    def function(input: Tensor) -> Tensor:
        result: Tensor = apply(primitive, (as_floating(input),))
        return result

    function.__name__ = function.__qualname__ = primitive.name
    function.__doc__ = doc
    return function


exp = _of_floats(elementwise.exp, "e to the power of each element.")
log = _of_floats(elementwise.log, "The natural logarithm.")
log1p = _of_floats(elementwise.log1p, "`log(1 + input)`, accurate near 0.")
sqrt = _of_floats(elementwise.sqrt, "The square root.")
sin = _of_floats(elementwise.sin, "The sine.")
cos = _of_floats(elementwise.cos, "The cosine.")
tanh = _of_floats(elementwise.tanh, "The hyperbolic tangent.")
erf = _of_floats(elementwise.erf, "The error function.")
sigmoid = _of_floats(activation.sigmoid, "`1 / (1 + exp(-input))`.")


def relu(input: Tensor) -> Tensor:
    """`max(input, 0)`."""
    return activation.relu(input) if input.dtype.is_floating_point else maximum(input, 0)
