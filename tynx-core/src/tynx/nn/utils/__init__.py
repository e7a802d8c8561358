"""Gradient clipping, parameters as one vector, and batches of sequences."""

from tynx.nn.utils import rnn
from tynx.nn.utils._parameters import (
    clip_grad_norm_,
    clip_grad_value_,
    get_total_norm,
    parameters_to_vector,
    vector_to_parameters,
)

__all__ = [
    "clip_grad_norm_",
    "clip_grad_value_",
    "get_total_norm",
    "parameters_to_vector",
    "rnn",
    "vector_to_parameters",
]
