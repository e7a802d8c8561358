"""Other people's GPUs, played by the one that is here."""

import numpy as np

from tynx.backend import Graph, Node, Spec
from tynx.testing import check_backend
from tynx_backend_wgpu import _native, tynx_backend
from tynx_backend_wgpu._backend import WgpuBackend
from tynx_backend_wgpu._kernels.matrices import Matrices


def variant(**changes):
    """The real device, planned for as if it were another."""
    real = tynx_backend(None)
    return WgpuBackend(real.device, real.adapter._replace(**changes), real.kernels)


def assert_conforms(backend, *groups):
    report = check_backend(backend, groups, decompositions=False)
    assert report.passed
    assert not report.failures, report


def translations(wgsl):
    """A kernel in the language of each API that has the features it uses."""
    languages = ["SPIR-V", "MSL", "HLSL for DXC", "HLSL for FXC"]
    if "f64" in wgsl:
        languages = languages[:1]
    elif "cooperative_matrix" in wgsl:
        languages = languages[: 2 if "coop_mat8x8" in wgsl else 1]
    elif "enable f16" in wgsl:
        languages = languages[:3]
    return dict(zip(languages, _native.translations(wgsl, languages), strict=True))


def one_node(backend, primitive, arrays, results, precision="float32", **settings):
    """The executable of one primitive, and its inputs. `results` are shapes."""
    specs = [Spec(x.shape, x.dtype.name) for x in arrays]
    specs += [Spec(shape, arrays[0].dtype.name) for shape in results]
    inputs, outputs = tuple(range(len(arrays))), tuple(range(len(arrays), len(specs)))
    assert primitive == "matmul" or backend.accepts(primitive, specs[: len(arrays)], settings)
    node = Node(primitive, inputs, outputs, settings, "")
    executable = backend.compile(Graph(specs, inputs, [node], outputs, {}, (), precision))
    return executable, [backend.from_numpy(np.ascontiguousarray(x)) for x in arrays]


def run_node(backend, *node, **settings):
    executable, inputs = one_node(backend, *node, **settings)
    return [backend.to_numpy(result) for result in executable.run(inputs, ())]


class EmulatedMatrices(Matrices):
    """8×8 matrices in plain WGSL, so that any adapter can check the kernels' indexing.

    A thread holds one row of a left factor, two columns of a right one and two elements of a sum.
    """

    builtins = ""
    start = "let subgroup = thread / 32u; let lane = thread % 32u;"
    barrier = "workgroupBarrier();"

    def enable(self):
        self.source.parts.append("""
            alias Row = mat2x4<f32>;
            fn times(a: Row, b: Row) -> f32 { return dot(a[0], b[0]) + dot(a[1], b[1]); }
            var<workgroup> votes: atomic<u32>;
            fn anywhere(condition: bool) -> bool {
                atomicStore(&votes, 0u);
                workgroupBarrier();
                if (condition) { atomicStore(&votes, 1u); }
                workgroupBarrier();
                return atomicLoad(&votes) != 0u;
            }""")

    def declare(self, name, scalar, vectors):
        assert (self.side, self.scalars) == (8, True)
        super().declare(name, scalar, vectors)
        elements = ", ".join(f"f32({name}[at + {i}u * step])" for i in range(8))
        self.source.parts.append(
            f"fn {name}_line(at: u32, step: u32) -> Row {{ return Row({elements}); }}"
        )

    def zero(self):
        return "vec2<f32>()"

    def _sum_at(self, at, pitch):
        return f"4u * ({at}) + lane / 4u * {4 * pitch}u + lane % 4u * 2u"

    def load(self, role, name, at, pitch, by_rows):
        down, across = (4 * pitch, 1) if by_rows else (1, 4 * pitch)
        if role == "A":
            return f"{name}_line(4u * ({at}) + lane / 4u * {down}u, {across}u)"
        if role == "B":
            starts = (f"4u * ({at}) + (lane % 4u * 2u + {i}u) * {across}u" for i in (0, 1))
            return f"array({', '.join(f'{name}_line({start}, {down}u)' for start in starts)})"
        assert by_rows
        return f"vec2({name}[{self._sum_at(at, pitch)}], {name}[{self._sum_at(at, pitch)} + 1u])"

    def store(self, matrix, name, at, pitch):
        return " ".join(
            f"{name}[{self._sum_at(at, pitch)} + {i}u] = {matrix}[{i}];" for i in (0, 1)
        )

    def accumulate(self, total, a, b):
        return f"{total} += vec2(times({a}, {b}[0]), times({a}, {b}[1]));"

    def anywhere(self, condition):
        return f"anywhere({condition})"


def apple():
    """An Apple GPU, whose matrix units need `EmulatedMatrices` to run here."""
    features = frozenset({"float16", "matrix units"})
    return variant(
        kind="integrated", api="Metal", features=features, matrix_side=8, shared_bytes=32000
    )
