"""Bounds on what a file may ask for. Each is far above what real models need."""

MAX_NESTING = 32
"""Subgraphs and function calls inside one another."""

MAX_RANK = 32

MAX_NODES = 1_000_000
"""Nodes that calls of local functions may expand to."""

MAX_TENSOR_BYTES = 1 << 38
"""One result of a node. Allocation may fail sooner, but then perhaps in a later node's name."""

MAX_SPARSE_BYTES = 1 << 32
"""The dense size of one sparse tensor, which a few bytes of file could make enormous."""

MAX_SHAPE_ELEMENTS = 64
"""An integer array of up to this many elements may be a shape, and so stays on the host."""
