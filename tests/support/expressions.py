"""Runs one line of PyTorch-shaped code in either library, on named inputs."""

import ast
import functools
import math
import zlib

import numpy as np

_SHAPES = {
    "s": (),
    "v": (4,),
    "w": (4,),
    "v3": (3,),
    "v6": (6,),
    "a": (3, 4),
    "b": (3, 4),
    "c": (3, 4),
    "column": (3, 1),
    "m": (4, 5),
    "square": (4, 4),
    "none": (0, 4),
    "cube": (2, 3, 4),
    "cube2": (2, 4, 5),
    "line": (2, 4, 9),
    "image": (2, 4, 7, 6),
    "volume": (2, 4, 4, 5, 3),
    "k1": (6, 4, 3),
    "k2": (6, 4, 3, 2),
    "k3": (6, 4, 2, 3, 2),
    "q": (2, 4, 3, 6),
    "k": (2, 4, 5, 6),
    "u": (2, 4, 5, 6),
    "grid": (2, 3, 5, 2),
    "grid3": (2, 2, 3, 2, 3),
    "theta": (2, 2, 3),
    "seq": (5, 3, 4),
    "memory": (6, 3, 4),
    "h": (4, 3, 6),
    "cell": (4, 3, 6),
}
_RANGES = {"pos": (0.3, 3), "unit": (-0.9, 0.9), "prob": (0.05, 0.95), "prob2": (0.05, 0.95)}
_FIXED = {
    "ints": [[3, -7, 0, 5], [-2, 9, 4, -1], [6, 1, -8, 2]],
    "counts": [[2, 1, 3, 2], [1, 4, 2, 3], [3, 3, 1, 2]],
    "index": [[0, 2, 1, 1], [2, 0, 0, 2], [1, 1, 2, 0]],
    "order": [[0, 2, 1, 1], [2, 0, 0, 2], [1, 1, 2, 0]][:2],
    "labels": [2, 0, 3],
    "mask": [[True, False, True, False], [False, False, True, True], [True, True, False, True]],
    "signs": [1.0, -1.0, 1.0],
    "ties": [[1.0, 3.0, 3.0, 0.0], [2.0, 2.0, -1.0, -1.0], [0.0, 0.0, 0.0, 0.0]],
    "halves": [-2.5, -1.5, -1.0, -0.5, 0.0, 0.5, 1.0, 1.5, 2.5],
    "holes": [[1.0, math.nan, -2.0], [math.inf, 0.5, -math.inf], [3.0, -0.0, 2.0]],
}
KINKED = {"ties", "halves", "holes", "signs"}
"""Inputs at which functions are not smooth, so that finite differences don't apply."""


@functools.cache
def _array(name):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    if name in _FIXED:
        return np.array(_FIXED[name])
    if name in _RANGES:
        return rng.uniform(*_RANGES[name], (3, 4))
    return np.array(rng.standard_normal(_SHAPES[name]))


def arrays_of(expression, dtype):
    """The inputs that an expression names, with floats in `dtype`."""
    names = {node.id for node in ast.walk(ast.parse(expression)) if isinstance(node, ast.Name)}
    arrays = {name: _array(name) for name in sorted(names & {*_SHAPES, *_RANGES, *_FIXED})}
    return {name: x.astype(dtype if x.dtype.kind == "f" else x.dtype) for name, x in arrays.items()}


def tensors_of(library, arrays):
    return {
        name: library.tensor(x, requires_grad=x.dtype.kind == "f") for name, x in arrays.items()
    }


def _put(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def evaluate(library, expression, variables):
    scope = {"T": library, "nn": library.nn, "F": library.nn.functional, "np": np, "put": _put}
    return eval(expression, {**scope, "inf": math.inf, "at": np.s_, **variables})


def leaves(result):
    if isinstance(result, tuple | list):
        return [leaf for part in result for leaf in leaves(part)]
    return [result]


def weighted_sum(library, results):
    """A scalar in which every differentiable element has a weight of its own, or None."""
    terms = []
    for position, x in enumerate(results):
        if getattr(x, "requires_grad", False):
            weights = np.random.default_rng(position).uniform(0.5, 1.5, tuple(x.shape))
            terms.append((x * library.tensor(weights, dtype=x.dtype, device=x.device)).sum())
    return sum(terms) if terms else None


def values_and_gradients(library, expression, variables, parameters=()):
    """The results, and the gradients of their weighted sum. Unused inputs get zeros."""
    results = leaves(evaluate(library, expression, variables))
    sources = [x for x in (*variables.values(), *parameters) if getattr(x, "requires_grad", False)]
    total = weighted_sum(library, results)
    found = [None] * len(sources)
    if total is not None and sources:
        found = library.autograd.grad(total, sources, allow_unused=True)
    pairs = zip(sources, found, strict=True)
    gradients = [library.zeros_like(x) if g is None else g for x, g in pairs]
    return [x.detach() if hasattr(x, "detach") else x for x in results], gradients


def assert_same(got, expected, tolerance, what):
    """Equal dtypes, shapes and NaNs, and values within `tolerance` of each tensor's scale."""
    assert len(got) == len(expected), what
    for position, (mine, theirs) in enumerate(zip(got, expected, strict=True)):
        label = f"{what} {position}"
        if not hasattr(theirs, "numpy"):
            assert mine == theirs, label
            continue
        mine, theirs = mine.detach().numpy(), theirs.detach().numpy()
        assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape), label
        if theirs.dtype.kind == "f":
            scale = float(np.abs(theirs[np.isfinite(theirs)]).max(initial=1))
            np.testing.assert_allclose(mine, theirs, 0, tolerance * scale, err_msg=label)
        else:
            np.testing.assert_array_equal(mine, theirs, err_msg=label)


def lines(table):
    """A table's expressions: they are parted by line ends and semicolons."""
    return [part.strip() for part in table.replace("\n", ";").split(";") if part.strip()]
