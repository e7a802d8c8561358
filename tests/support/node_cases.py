"""ONNX's node tests, and how each of them fares.

    PYTHONPATH=tests python -m support.node_cases [--write] [PATTERN]

This runs them on the default backend (`TYNX_BACKEND`), and prints each one whose status is not the
committed one, then the counts. `--write` commits the statuses found.
"""

import argparse
import functools
import re
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import tynx
from tynx_onnx import UnsupportedOperatorError

STATUS_FILE = Path(__file__).parents[1] / "onnx_ops" / "node_status.txt"

# Their expected outputs are draws of NumPy's generator, which the standard doesn't prescribe.
_RANDOM = re.compile(r"test_(bernoulli.*|training_dropout(_default)?(_mask)?)")

# Their expected outputs hold rounding errors of NumPy's that exceed the cases' own tolerances.
# `tests/onnx_ops/test_node_cases.py` compares these with exact answers instead.
INEXACT = ("test_attention_4d_causal_fp16_expanded", "test_dft_inverse", "test_dft_inverse_opset19")


@functools.cache
def cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases(None)}


def committed():
    return dict(line.split() for line in STATUS_FILE.read_text().splitlines())


def as_arrays(value):
    if isinstance(value, list | tuple):
        return [as_arrays(item) for item in value]
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    if value is None:
        return None
    array = np.asarray(value)
    return array.astype(object) if array.dtype.kind == "U" else array


def feed_of(case, inputs):
    names = [value.name for value in case.model.graph.input]
    return dict(zip(names, as_arrays(inputs), strict=False))


def _assert_same(actual, expected, case):
    if isinstance(expected, list):
        assert len(actual) == len(expected), f"{len(actual)} values for {len(expected)}"
        for got, wanted in zip(actual, expected, strict=True):
            _assert_same(got, wanted, case)
    elif expected is None:
        assert actual is None
    else:
        Runner.assert_similar_outputs([expected], [actual], case.rtol, case.atol)


def _assert_a_possible_draw(actual, expected, feed):
    assert [(a.shape, a.dtype) for a in actual] == [(e.shape, e.dtype) for e in expected]
    y = actual[0]
    if len(feed) == 1:
        assert np.isin(y, (0, 1)).all()
        return
    x, ratio, _ = feed.values()
    kept = actual[1] if len(actual) > 1 else y != 0
    np.testing.assert_allclose(y, kept * x / (1 - ratio), rtol=1e-6)
    assert 0 < kept.sum() < kept.size


def status_of(name):
    """One of pass, random, inexact and refused. A wrong answer, or any other error, raises."""
    case = cases()[name]
    try:
        session = tynx.Session(case.model)
    except UnsupportedOperatorError:
        return "refused"
    for inputs, outputs in case.data_sets:
        feed = feed_of(case, inputs)
        # A second run may take a faster path.
        for _ in range(2):
            if _RANDOM.fullmatch(name):
                _assert_a_possible_draw(session.run(None, feed), as_arrays(outputs), feed)
                continue
            try:
                _assert_same(session.run(None, feed), as_arrays(outputs), case)
            except AssertionError:
                if name not in INEXACT:
                    raise
                return "inexact"
    return "random" if _RANDOM.fullmatch(name) else "pass"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    known, found = committed(), {}
    for name in sorted(filter(re.compile(options.pattern).search, cases())):
        try:
            found[name], detail = status_of(name), ""
        except Exception as error:
            found[name] = "wrong" if isinstance(error, AssertionError) else "error"
            detail = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        if found[name] != known.get(name, "pass"):
            print(name, found[name], detail, flush=True)
    print(dict(Counter(found.values())), "of", len(found))
    if options.write:
        statuses = {name: (known | found)[name] for name in sorted(cases())}
        STATUS_FILE.write_text("".join(f"{name} {status}\n" for name, status in statuses.items()))


if __name__ == "__main__":
    main()
