"""WGSL for cooperative matrices, which a subgroup of 32 threads holds and multiplies together."""

from __future__ import annotations

from .._adapter import Adapter
from .._source import Source
from .tiling import declare_vectors

SUBGROUP = 32


class Matrices:
    """Square matrices of one side, and the shared arrays that they are loaded from and stored to.

    Positions and pitches count vectors of four.
    """

    builtins = ", @builtin(subgroup_id) subgroup: u32, @builtin(subgroup_invocation_id) lane: u32"
    start = ""
    barrier = "subgroupBarrier();"

    def __init__(self, source: Source, adapter: Adapter) -> None:
        self.source, self.side = source, adapter.matrix_side
        # Metal loads matrices through pointers to scalars only.
        self.scalars = adapter.api == "Metal"
        # Loops' bounds are the same in every thread, which the compiler cannot see.
        source.directives |= {"enable f16;", "diagnostic(off, derivative_uniformity);"}
        self.enable()

    def enable(self) -> None:
        self.source.directives.add("enable wgpu_cooperative_matrix;")

    def declare(self, name: str, scalar: str, vectors: int) -> None:
        declare_vectors(self.source, name, scalar, vectors, self.scalars)

    def _place(self, name: str, at: str, pitch: int) -> str:
        return f"&{name}[4u * ({at})], {4 * pitch}u" if self.scalars else f"&{name}[{at}], {pitch}u"

    def _type(self, role: str) -> str:
        return f"coop_mat{self.side}x{self.side}<{'f32' if role == 'C' else 'f16'}, {role}>"

    def zero(self) -> str:
        return f"{self._type('C')}()"

    def load(self, role: str, name: str, at: str, pitch: int, by_rows: bool) -> str:
        """A left factor "A", a right factor "B" or a sum "C"."""
        return f"coopLoad{'T' * by_rows}<{self._type(role)}>({self._place(name, at, pitch)})"

    def store(self, matrix: str, name: str, at: str, pitch: int) -> str:
        """Store a sum by rows. No thread knows which elements it holds, so this is the way out."""
        return f"coopStoreT({matrix}, {self._place(name, at, pitch)});"

    def accumulate(self, total: str, a: str, b: str) -> str:
        return f"{total} = coopMultiplyAdd({a}, {b}, {total});"

    def anywhere(self, condition: str) -> str:
        """Whether a condition holds in some thread of the subgroup."""
        return f"subgroupAny({condition})"
