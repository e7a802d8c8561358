"""Normalisation layers."""

from __future__ import annotations

from typing import Any, ClassVar

from tynx import _dtypes
from tynx._engine.tensor import Shape, Tensor
from tynx._engine.tracing import guard
from tynx._errors import ShapeError
from tynx._ops.arguments import Sizes, as_shape
from tynx._ops.creation import ones, zeros
from tynx.nn import init
from tynx.nn._functional import normalization as functions
from tynx.nn._functional.convolution import batched, unbatched
from tynx.nn._layers.base import FunctionLayer, Layer


class _Affine(Layer):
    def _add_affine(
        self, shape: Shape, weight: bool, bias: bool, device: str | None, dtype: Any
    ) -> None:
        self._add_parameter("weight", shape, device, dtype, weight)
        self._add_parameter("bias", shape, device, dtype, weight and bias)
        _Affine.reset_parameters(self)

    def reset_parameters(self) -> None:
        """Set the weight to 1 and the bias to 0."""
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                init.constant_(parameter, value)


class _TrackingNorm(_Affine):
    _shown = ("num_features", "eps", "momentum", "affine", "track_running_stats")
    _rank: ClassVar[int]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: str | None = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self._add_affine((num_features,), affine, bias, device, dtype)
        statistics = {
            "running_mean": zeros(num_features, device=device, dtype=dtype),
            "running_var": ones(num_features, device=device, dtype=dtype),
            "num_batches_tracked": zeros((), device=device, dtype=_dtypes.int64),
        }
        for name, start in statistics.items():
            self.register_buffer(name, start if track_running_stats else None)

    def reset_running_stats(self) -> None:
        """Forget the batches seen so far."""
        if self.track_running_stats:
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        """Forget the batches seen so far, and set the weight to 1 and the bias to 0."""
        self.reset_running_stats()
        super().reset_parameters()


class _BatchNorm(_TrackingNorm):
    def forward(self, input: Tensor) -> Tensor:
        ranks = (2, 3) if self._rank == 1 else (self._rank + 2,)
        if input.ndim not in ranks:
            raise ShapeError(
                f"{type(self).__name__}: expected an input of {' or '.join(map(str, ranks))} dims, "
                f"got shape {input.shape}"
            )
        guard(self, "momentum")
        guard(self, "track_running_stats")
        training, running = self.training, (self.running_mean, self.running_var)
        counts = training and self.track_running_stats and running[0] is not None
        momentum: float | Tensor = self.momentum or 0.0
        if counts and self.momentum is None:  # A plain average of all batches.
            momentum = 1 / (self.num_batches_tracked + 1).to(running[0].dtype)
        if training and not counts:
            running = None, None
        own = training or running[0] is None
        result = functions.batch_norm(
            input, *running, self.weight, self.bias, own, momentum, self.eps
        )
        if counts:
            self.num_batches_tracked.add_(1)
        return result


class _InstanceNorm(_TrackingNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: str | None = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias
        )

    def forward(self, input: Tensor) -> Tensor:
        x = batched(type(self).__name__, input, self._rank)
        state = self.running_mean, self.running_var, self.weight, self.bias
        own = self.training or not self.track_running_stats
        result = functions.instance_norm(x, *state, own, self.momentum or 0.0, self.eps)
        return unbatched(result, input, self._rank)


class BatchNorm1d(_BatchNorm):
    """Normalises each channel of a sequence over the batch, and tracks its statistics."""

    _rank = 1


class BatchNorm2d(_BatchNorm):
    """Normalises each channel of an image over the batch, and tracks its statistics."""

    _rank = 2


class BatchNorm3d(_BatchNorm):
    """Normalises each channel of a volume over the batch, and tracks its statistics."""

    _rank = 3


class InstanceNorm1d(_InstanceNorm):
    """Normalises each channel of a sequence on its own."""

    _rank = 1


class InstanceNorm2d(_InstanceNorm):
    """Normalises each channel of an image on its own."""

    _rank = 2


class InstanceNorm3d(_InstanceNorm):
    """Normalises each channel of a volume on its own."""

    _rank = 3


class LayerNorm(_Affine):
    """Normalises over the last axes."""

    _shown = ("normalized_shape", "eps", "elementwise_affine")

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.normalized_shape, self.eps = as_shape((normalized_shape,)), eps
        self.elementwise_affine = elementwise_affine
        self._add_affine(self.normalized_shape, elementwise_affine, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return functions.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Affine):
    """Divides by the root mean square over the last axes."""

    _shown = ("normalized_shape", "eps", "elementwise_affine")

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.normalized_shape, self.eps = as_shape((normalized_shape,)), eps
        self.elementwise_affine = elementwise_affine
        self._add_affine(self.normalized_shape, elementwise_affine, False, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return functions.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Affine):
    """Normalises each sample's channels in groups."""

    _shown = ("num_groups", "num_channels", "eps", "affine")

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: str | None = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if num_channels % num_groups:
            raise ValueError(
                f"GroupNorm: expected groups that divide {num_channels} channels, got {num_groups}"
            )
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        self._add_affine((num_channels,), affine, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return functions.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class LocalResponseNorm(FunctionLayer):
    """Damps each channel by the mean square of its neighbours."""

    _shown = ("size", "alpha", "beta", "k")
    _function = staticmethod(functions.local_response_norm)

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        super().__init__()
        self.size, self.alpha, self.beta, self.k = size, alpha, beta, k
