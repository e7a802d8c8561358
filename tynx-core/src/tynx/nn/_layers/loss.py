"""Losses as modules. Each calls its function in `tynx.nn.functional`."""

from __future__ import annotations

from typing import ClassVar

from tynx._engine.tensor import Tensor
from tynx.nn._functional import loss as functions
from tynx.nn._functional.ctc import ctc_loss
from tynx.nn._layers.base import FunctionLayer


class _Loss(FunctionLayer):
    _shown: ClassVar[tuple[str, ...]] = ("reduction",)

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = reduction


class MSELoss(_Loss):
    """The squared error."""

    _function = staticmethod(functions.mse_loss)


class L1Loss(_Loss):
    """The absolute error."""

    _function = staticmethod(functions.l1_loss)


class SoftMarginLoss(_Loss):
    """`log(1 + exp(-target * input))`."""

    _function = staticmethod(functions.soft_margin_loss)


class SmoothL1Loss(_Loss):
    """`HuberLoss` divided by `beta`."""

    _function = staticmethod(functions.smooth_l1_loss)
    _shown = ("reduction", "beta")

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.beta = beta


class HuberLoss(_Loss):
    """Half the squared error within `delta`, and linear beyond."""

    _function = staticmethod(functions.huber_loss)
    _shown = ("reduction", "delta")

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = delta


class NLLLoss(_Loss):
    """Minus the log-probability of each target class."""

    _function = staticmethod(functions.nll_loss)
    _shown = ("weight", "ignore_index", "reduction")

    def __init__(
        self, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("weight", weight)
        self.ignore_index = ignore_index


class CrossEntropyLoss(_Loss):
    """The cross-entropy of logits against class indices or probabilities."""

    _function = staticmethod(functions.cross_entropy)
    _shown = ("weight", "ignore_index", "reduction", "label_smoothing")

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("weight", weight)
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing


class BCELoss(_Loss):
    """The binary cross-entropy of probabilities."""

    _function = staticmethod(functions.binary_cross_entropy)
    _shown = ("weight", "reduction")

    def __init__(self, weight: Tensor | None = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("weight", weight)


class BCEWithLogitsLoss(_Loss):
    """The binary cross-entropy of logits."""

    _function = staticmethod(functions.binary_cross_entropy_with_logits)
    _shown = ("weight", "reduction", "pos_weight")

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        reduction: str = "mean",
        pos_weight: Tensor | None = None,
    ) -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("weight", weight)
        self.register_buffer("pos_weight", pos_weight)


class KLDivLoss(_Loss):
    """The Kullback-Leibler divergence of a target from log-probabilities."""

    _function = staticmethod(functions.kl_div)
    _shown = ("reduction", "log_target")

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        super().__init__(reduction=reduction)
        self.log_target = log_target


class PoissonNLLLoss(_Loss):
    """Minus the Poisson log-likelihood."""

    _function = staticmethod(functions.poisson_nll_loss)
    _shown = ("log_input", "full", "eps", "reduction")

    def __init__(
        self,
        log_input: bool = True,
        full: bool = False,
        *,
        eps: float = 1e-8,
        reduction: str = "mean",
    ) -> None:
        super().__init__(reduction=reduction)
        self.log_input, self.full, self.eps = log_input, full, eps


class GaussianNLLLoss(_Loss):
    """Minus the normal log-likelihood. Takes an input, a target and a variance."""

    _function = staticmethod(functions.gaussian_nll_loss)
    _shown = ("full", "eps", "reduction")

    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.full, self.eps = full, eps


class MultiLabelSoftMarginLoss(_Loss):
    """The binary cross-entropy of logits, averaged over the classes."""

    _function = staticmethod(functions.multilabel_soft_margin_loss)
    _shown = ("weight", "reduction")

    def __init__(self, weight: Tensor | None = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("weight", weight)


class MultiMarginLoss(_Loss):
    """The hinge loss of each other class against the target class."""

    _function = staticmethod(functions.multi_margin_loss)
    _shown = ("p", "margin", "weight", "reduction")

    def __init__(
        self,
        p: int = 1,
        margin: float = 1.0,
        weight: Tensor | None = None,
        *,
        reduction: str = "mean",
    ) -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("weight", weight)
        self.p, self.margin = p, margin


class MarginRankingLoss(_Loss):
    """`max(0, margin - target * (input1 - input2))`."""

    _function = staticmethod(functions.margin_ranking_loss)
    _shown = ("margin", "reduction")

    def __init__(self, margin: float = 0.0, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.margin = margin


class HingeEmbeddingLoss(_Loss):
    """Pulls distances to 0 where the target is 1, and past `margin` where it is -1."""

    _function = staticmethod(functions.hinge_embedding_loss)
    _shown = ("margin", "reduction")

    def __init__(self, margin: float = 1.0, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.margin = margin


class CosineEmbeddingLoss(_Loss):
    """Pulls cosines to 1 where the target is 1, and below `margin` where it is -1."""

    _function = staticmethod(functions.cosine_embedding_loss)
    _shown = ("margin", "reduction")

    def __init__(self, margin: float = 0.0, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.margin = margin


class TripletMarginLoss(_Loss):
    """`max(0, margin + d(anchor, positive) - d(anchor, negative))`."""

    _function = staticmethod(functions.triplet_margin_loss)
    _shown = ("margin", "p", "eps", "swap", "reduction")

    def __init__(
        self,
        margin: float = 1.0,
        p: float = 2.0,
        eps: float = 1e-6,
        swap: bool = False,
        *,
        reduction: str = "mean",
    ) -> None:
        super().__init__(reduction=reduction)
        self.margin, self.p, self.eps, self.swap = margin, p, eps, swap


class CTCLoss(_Loss):
    """Minus the log-probability of a target, summed over its alignments with the input."""

    _function = staticmethod(ctc_loss)
    _shown = ("blank", "reduction", "zero_infinity")

    def __init__(
        self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False
    ) -> None:
        super().__init__(reduction=reduction)
        self.blank, self.zero_infinity = blank, zero_infinity
