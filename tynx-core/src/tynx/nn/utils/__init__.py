"""Gradient clipping, normalised weights, target networks, and batches of sequences."""

from tynx.nn.utils import parametrizations, parametrize, rnn
from tynx.nn.utils._older_norms import (
    remove_spectral_norm,
    remove_weight_norm,
    spectral_norm,
    weight_norm,
)
from tynx.nn.utils._parameters import (
    clip_grad_norm_,
    clip_grad_value_,
    get_total_norm,
    parameters_to_vector,
    vector_to_parameters,
)
from tynx.nn.utils._targets import hard_update_, soft_update_

__all__ = [
    "clip_grad_norm_",
    "clip_grad_value_",
    "get_total_norm",
    "hard_update_",
    "parameters_to_vector",
    "parametrizations",
    "parametrize",
    "remove_spectral_norm",
    "remove_weight_norm",
    "rnn",
    "soft_update_",
    "spectral_norm",
    "vector_to_parameters",
    "weight_norm",
]
