"""Tracing a function, reading its graph, and running it staged.

`trace` lists a forward as statements to print. `Staged` runs a function that is traced once for
all sizes. The rest is for code that may run inside a trace.
"""

from tynx._capture import trees
from tynx._capture.builder import settings_key
from tynx._capture.function import uncompiled
from tynx._capture.program import Value
from tynx._capture.staged import Staged
from tynx._engine.composites import Composite, is_recording_calls, record_call
from tynx._engine.dispatch import buffer_of as value_of
from tynx._engine.tracing import is_tracing, labelled, outside_trace
from tynx._readout.statements import Decomposition, Statement, decompose, statements_between
from tynx._readout.traced import Axis, DynamicAxisError, Sizes, Traced, Weight, difference
from tynx._readout.tracing import trace

__all__ = [
    "Axis",
    "Composite",
    "Decomposition",
    "DynamicAxisError",
    "Sizes",
    "Staged",
    "Statement",
    "Traced",
    "Value",
    "Weight",
    "decompose",
    "difference",
    "is_recording_calls",
    "is_tracing",
    "labelled",
    "outside_trace",
    "record_call",
    "settings_key",
    "statements_between",
    "trace",
    "trees",
    "uncompiled",
    "value_of",
]
