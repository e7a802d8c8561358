"""Modules, layers and losses."""

from tynx.nn import functional
from tynx.nn.module import Module
from tynx.nn.parameter import Parameter

__all__ = ["Module", "Parameter", "functional"]
