"""The kit must fail on a backend that is subtly wrong."""

from types import SimpleNamespace

import numpy as np
import pytest

from tynx._interpreter import Interpreter, check_wiring
from tynx.backend import Graph, Node, Spec
from tynx.testing import check_backend, conformance_test
from tynx_backend_numpy import NumpyBackend


class Planted(NumpyBackend):
    def __init__(self, primitive, kernel):
        self.primitive, self.kernel = primitive, kernel

    def accepts(self, primitive, inputs, settings):
        return primitive == self.primitive

    def run(self, primitive, inputs, settings):
        if primitive != self.primitive:
            return super().run(primitive, inputs, settings)
        with np.errstate(all="ignore"):
            return np.asarray(self.kernel(*inputs, **settings))


def _naive_softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def _ignoring_strides(x):
    return -x.ravel("K").reshape(x.shape)


def _through_float64(a, b):
    return (a.astype(np.float64) + b).astype(a.dtype) if a.dtype == np.int64 else a + b


def _in_its_own_dtype(x, axis):
    return np.add.accumulate(x, axis, dtype=x.dtype)


def _overwriting(x):
    return np.abs(x, out=x) if x.flags.writeable else np.abs(x)


PLANTED = {
    "drops NaN": ("maximum", np.fmax, "expected nan"),
    "is off in the fourth digit": ("exp", lambda x: np.exp(x) * x.dtype.type(1.0002), "float32"),
    "rounds halves up": (
        "round",
        lambda x: np.floor(x + x.dtype.type(0.5)),
        "expected 0.0, got 1.0",
    ),
    "takes the divisor's sign": ("rem", np.mod, "int32"),
    "wraps a negative index": ("gather", np.take_along_axis, "expected IndexError"),
    "narrows int64": ("add", _through_float64, "int64"),
    "ignores strides": ("neg", _ignoring_strides, "permuted operands"),
    "overwrites its operand": ("abs", _overwriting, "copy 0"),
    "promotes": ("sqrt", lambda x: np.sqrt(x.astype(np.float64)), "got float64"),
    "turns 0-d into 1-d": ("floor", lambda x: np.atleast_1d(np.floor(x)), "expected float32[]"),
    "accumulates in 16 bits": ("cumsum", _in_its_own_dtype, "float16[4096]"),
    "overflows in an optional primitive": ("softmax", _naive_softmax, "got nan"),
}


@pytest.mark.parametrize(("primitive", "kernel", "evidence"), PLANTED.values(), ids=PLANTED)
def test_a_planted_error_is_found(primitive, kernel, evidence):
    assert not check_backend(NumpyBackend(), [primitive]).failures
    report = check_backend(Planted(primitive, kernel), [primitive])
    assert any(evidence in failure for failure in report.failures), report


def test_a_wrong_required_primitive_shows_in_decompositions():
    report = check_backend(Planted("exp", np.exp2), ["softmax"])
    assert report.failures
    assert all("decomposed" in failure for failure in report.failures)


class Compiling(NumpyBackend):
    """Replays graphs. With `stale`, it assumes that stable inputs never change."""

    def __init__(self, stale):
        self.stale = stale

    def compile(self, graph):
        backend, remembered = self, {}

        class Executable:
            def run(self, inputs, donated):
                live = {**graph.constants, **dict(zip(graph.inputs, inputs, strict=True))}
                for index in graph.stable if backend.stale else ():
                    live[index] = remembered.setdefault(index, live[index])
                for node in graph.nodes:
                    operands = [live[index] for index in node.inputs]
                    live[node.outputs[0]] = backend.run(node.primitive, operands, node.settings)
                return [live[index] for index in graph.outputs]

        return Executable()


def test_a_compiler_that_keeps_stale_weights_is_found():
    assert not check_backend(Compiling(stale=False), ["graphs"]).failures
    assert "dense layers" in str(check_backend(Compiling(stale=True), ["graphs"]))


class Complete(NumpyBackend):
    """Has `bind`, `profile` and float16, with one `flaw` or none."""

    precisions = ("float32", "float16")

    def __init__(self, flaw=None):
        self.flaw = flaw

    def compile(self, graph):
        flaw, rounding = self.flaw, Planted("matmul", self._rounded)
        if flaw == "rounds everything":
            rounding = Planted("tanh", lambda x: np.tanh(x).astype("float16").astype(x.dtype))
        executable = Interpreter(graph, rounding if graph.precision == "float16" else self)
        latest, profile = [], executable.profile

        def bind(rest):
            latest[:] = rest

            def run(arrays):
                specs = [Spec(x.shape, x.dtype.name) for x in (*arrays, *rest)]
                if flaw != "checks nothing" and specs != [graph.values[i] for i in graph.inputs]:
                    raise ValueError("expected other arrays")
                inputs = [*arrays, *(latest if flaw == "shares bindings" else rest)]
                results = executable.run(inputs, ())
                return results if flaw == "returns its input" else [x.copy() for x in results]

            return SimpleNamespace(run=run)

        executable.bind = bind
        if flaw == "drops labels":
            executable.profile = lambda x: [(name, "", *rest) for name, _, *rest in profile(x)]
        if flaw == "swaps fields":
            executable.profile = lambda x: [step[::-1] for step in profile(x)]
        return executable

    def _rounded(self, a, b):
        wide = "float16" if self.flaw == "sums in float16" else "float32"
        return (a.astype("float16").astype(wide) @ b.astype("float16").astype(wide)).astype(a.dtype)


def test_a_backend_with_every_option_passes():
    report = check_backend(Complete(), ["graphs"])
    assert not report.failures, report
    assert report.passed > 2 * check_backend(NumpyBackend(), ["graphs"]).passed


@pytest.mark.parametrize(
    ("flaw", "check"),
    [
        ("checks nothing", "bind"),
        ("shares bindings", "bind"),
        ("returns its input", "bind"),
        ("drops labels", "profile"),
        ("swaps fields", "profile"),
        ("sums in float16", "float16 products sum in float32"),
        ("rounds everything", "'elementwise' in float16"),
    ],
)
def test_a_flaw_in_an_option_is_found(flaw, check):
    failures = check_backend(Complete(flaw), ["graphs"]).failures
    assert any(failure.startswith(check) for failure in failures), failures


@pytest.mark.parametrize(
    ("reads", "writes", "message"),
    [(1, 1, "before they are defined"), (0, 0, "defined twice"), (0, 2, "not among")],
)
def test_bad_wiring_is_refused(reads, writes, message):
    graph = Graph([Spec((), "float32")] * 2, [0], [Node("neg", (0,), (1,), {}, "")], [1], {}, ())
    check_wiring(graph)
    with pytest.raises(ValueError, match=message):
        check_wiring(graph._replace(nodes=[Node("neg", (reads,), (writes,), {}, "")]))


def test_the_pytest_test_fails_with_the_report():
    with pytest.raises(pytest.fail.Exception, match=r"maximum\(float32"):
        conformance_test(Planted("maximum", np.fmax))("maximum")
