"""Activation layers. Each calls its namesake in `tynx.nn.functional`."""

from __future__ import annotations

from typing import Any

from tynx._engine.tensor import Tensor
from tynx._ops.reductions import log_softmax, softmax
from tynx.nn import init as initialisers
from tynx.nn._functional import activation as functions
from tynx.nn._layers.base import Layer


class _MayWorkInPlace(Layer):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace


class ReLU(_MayWorkInPlace):
    """`max(input, 0)`."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.relu(input, self.inplace)


class ReLU6(_MayWorkInPlace):
    """`input` clamped to [0, 6]."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.relu6(input, self.inplace)


class SELU(_MayWorkInPlace):
    """The self-normalising multiple of ELU."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.selu(input, self.inplace)


class SiLU(_MayWorkInPlace):
    """`input * sigmoid(input)`."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.silu(input, self.inplace)


class Mish(_MayWorkInPlace):
    """`input * tanh(softplus(input))`."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.mish(input, self.inplace)


class Hardsigmoid(_MayWorkInPlace):
    """`input / 6 + 1 / 2`, clamped to [0, 1]."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.hardsigmoid(input, self.inplace)


class Hardswish(_MayWorkInPlace):
    """`input * hardsigmoid(input)`."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.hardswish(input, self.inplace)


class Hardtanh(_MayWorkInPlace):
    """`input` clamped to a range."""

    _shown = ("min_val", "max_val")

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.min_val, self.max_val = min_val, max_val

    def forward(self, input: Tensor) -> Tensor:
        return functions.hardtanh(input, self.min_val, self.max_val, self.inplace)


class LeakyReLU(_MayWorkInPlace):
    """`input`, times `negative_slope` where it is not positive."""

    _shown = ("negative_slope",)

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = negative_slope

    def forward(self, input: Tensor) -> Tensor:
        return functions.leaky_relu(input, self.negative_slope, self.inplace)


class Threshold(_MayWorkInPlace):
    """`value` where `input <= threshold`, and `input` elsewhere."""

    _shown = ("threshold", "value")

    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.threshold, self.value = threshold, value

    def forward(self, input: Tensor) -> Tensor:
        return functions.threshold(input, self.threshold, self.value, self.inplace)


class _ExponentialUnit(_MayWorkInPlace):
    _shown = ("alpha",)

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = alpha


class ELU(_ExponentialUnit):
    """`input` where it is positive, and `alpha * (exp(input) - 1)` elsewhere."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.elu(input, self.alpha, self.inplace)


class CELU(_ExponentialUnit):
    """`input` where it is positive, and `alpha * (exp(input / alpha) - 1)` elsewhere."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.celu(input, self.alpha, self.inplace)


class PReLU(Layer):
    """LeakyReLU with learned slopes."""

    _shown = ("num_parameters",)

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.num_parameters, self.init = num_parameters, init
        self._add_parameter("weight", (num_parameters,), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set every slope to `init`."""
        initialisers.constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        return functions.prelu(input, self.weight)


class GELU(Layer):
    """`input` times the normal distribution function."""

    _shown = ("approximate",)

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = approximate

    def forward(self, input: Tensor) -> Tensor:
        return functions.gelu(input, self.approximate)


class Softplus(Layer):
    """`log(1 + exp(beta * input)) / beta`."""

    _shown = ("beta", "threshold")

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__()
        self.beta, self.threshold = beta, threshold

    def forward(self, input: Tensor) -> Tensor:
        return functions.softplus(input, self.beta, self.threshold)


class Sigmoid(Layer):
    """`1 / (1 + exp(-input))`."""

    def forward(self, input: Tensor) -> Tensor:
        return input.sigmoid()


class Tanh(Layer):
    """The hyperbolic tangent."""

    def forward(self, input: Tensor) -> Tensor:
        return input.tanh()


class LogSigmoid(Layer):
    """`log(sigmoid(input))`."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.logsigmoid(input)


class Softsign(Layer):
    """`input / (1 + |input|)`."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.softsign(input)


class Tanhshrink(Layer):
    """`input - tanh(input)`."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.tanhshrink(input)


class _Shrink(Layer):
    _shown = ("lambd",)

    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__()
        self.lambd = lambd


class Hardshrink(_Shrink):
    """Zero within `lambd` of zero, and `input` elsewhere."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.hardshrink(input, self.lambd)


class Softshrink(_Shrink):
    """`input` moved `lambd` toward zero, and no further than zero."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.softshrink(input, self.lambd)


class GLU(Layer):
    """The first half of an axis, times the sigmoid of the second."""

    _shown = ("dim",)

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        return functions.glu(input, self.dim)


class _AlongAxis(Layer):
    _shown = ("dim",)

    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        self.dim = dim


class Softmax(_AlongAxis):
    """Exponentials that sum to 1 along `dim`."""

    def forward(self, input: Tensor) -> Tensor:
        return softmax(input, self.dim)


class LogSoftmax(_AlongAxis):
    """The logarithm of Softmax."""

    def forward(self, input: Tensor) -> Tensor:
        return log_softmax(input, self.dim)


class Softmin(_AlongAxis):
    """Softmax of `-input`."""

    def forward(self, input: Tensor) -> Tensor:
        return functions.softmin(input, self.dim)
