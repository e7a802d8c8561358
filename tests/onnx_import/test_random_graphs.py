"""Seeded random graphs that mix shape arithmetic, data-dependent sizes and control flow.

One Session runs each at many sizes, 0 and 1 among them, so a trace that is reused where it doesn't
hold gives an answer other than ONNX Runtime's.
"""

import numpy as np
import pytest
from onnx import TensorProto

import tynx
from support.small_models import (
    assert_same,
    constant,
    graph,
    ints,
    model,
    node,
    normal,
    ort_session,
)


class RandomGraph:
    """Keeps pools of float vectors, and of integer vectors of one element that are not negative."""

    def __init__(self, random, vectors, sizes, prefix="v", depth=0):
        self.random, self.prefix, self.depth = random, prefix, depth
        self.vectors, self.sizes, self.nodes = list(vectors), list(sizes), []

    def add(self, op_type, *inputs, **attributes):
        name = f"{self.prefix}{len(self.nodes)}"
        self.nodes.append(node(op_type, list(inputs), [name], **attributes))
        return name

    def fixed(self, array):
        self.nodes.append(constant(f"{self.prefix}{len(self.nodes)}", array))
        return self.nodes[-1].output[0]

    def pick(self, pool):
        return pool[-1 - min(self.random.geometric(0.4) - 1, len(pool) - 1)]

    def number(self, low, high):
        return self.fixed(ints(self.random.integers(low, high)))

    def inner(self, vectors, steps=3):
        prefix = f"{self.prefix}{len(self.nodes)}_{self.random.integers(1 << 30)}_"
        return RandomGraph(self.random, vectors, self.sizes, prefix, self.depth + 1).grow(steps)

    def new_size(self):
        add, a, b = self.add, self.pick(self.sizes), self.pick(self.sizes)
        vector = self.pick(self.vectors)
        match self.random.integers(8):
            case 0:
                return add("Shape", vector)
            case 1:
                return add(self.random.choice(["Add", "Min", "Max"]), a, b)
            case 2:
                return add(self.random.choice(["Div", "Mod"]), a, self.number(1, 4))
            case 3:
                return add("Abs", add("Div", add("Sub", a, b), self.number(1, 4)))
            case 4:
                return add(
                    "Where", add(self.random.choice(["Less", "Equal"]), a, b), a, self.number(0, 5)
                )
            case 5:
                scaled = add(
                    "Mul", add("Cast", a, to=TensorProto.FLOAT), self.fixed(np.float32(0.75))
                )
                return add("Cast", scaled, to=TensorProto.INT64)
            case 6:
                return add("Cast", add("Cast", a, to=TensorProto.FLOAT), to=TensorProto.INT64)
        large = add("Greater", vector, self.fixed(np.float32(0.123)))
        return add("ReduceSum", add("Cast", large, to=TensorProto.INT64))

    def new_vector(self):
        add, x, y = self.add, self.pick(self.vectors), self.pick(self.vectors)
        a, b = self.pick(self.sizes), self.pick(self.sizes)
        match self.random.integers(7 if self.depth > 1 else 9):
            case 0:
                return add("Concat", x, add("Neg", y), axis=0)
            case 1:
                return add("Slice", x, add("Sub", a, self.number(0, 4)), add("Add", a, b))
            case 2:
                return add("Pad", x, add("Concat", a, self.number(0, 2), axis=0))
            case 3:
                counted = add(
                    "Range", self.fixed(np.int64(0)), add("Squeeze", a), self.fixed(np.int64(1))
                )
                return add("Concat", add("Cast", counted, to=TensorProto.FLOAT), x, axis=0)
            case 4:
                return add("Add", x, add("Cast", a, to=TensorProto.FLOAT))
            case 5:
                found = add("NonZero", add("Less", x, self.fixed(np.float32(0.321))))
                return add("Gather", x, add("Squeeze", found, self.fixed(ints(0))))
            case 6:
                return add("Mul", x, add("ReduceMean", self.fixed(normal(30))))
            case 7:
                branches = {
                    name: graph(body.nodes, {}, body.vectors[-1])
                    for name in ("then_branch", "else_branch")
                    for body in [self.inner(self.vectors)]
                }
                return add("If", add("Less", a, b), **branches)
        carried = f"{self.prefix}{len(self.nodes)}_carried"
        body = self.inner([*self.vectors, carried])
        result = body.add("Slice", body.vectors[-1], body.fixed(ints(0)), body.fixed(ints(9)))
        inputs = {f"{carried}_i": ("int64", []), f"{carried}_go": ("bool", []), carried: [None]}
        outputs = {body.add("Identity", f"{carried}_go"): ("bool", []), result: [None]}
        trips = add("Squeeze", add("Min", a, self.number(0, 4)))
        return add("Loop", trips, "", x, body=graph(body.nodes, inputs, outputs))

    def grow(self, steps):
        for _ in range(steps):
            self.sizes.append(self.new_size())
            self.vectors.append(self.new_vector())
        return self


@pytest.mark.parametrize("seed", [*range(40), 88, 387])
def test_random_graph(seed):
    random = np.random.default_rng(seed)
    made = RandomGraph(random, ["x", "y"], ["k"])
    made.sizes += [made.add("Shape", "x"), made.add("Shape", "y")]
    made.grow(6)
    inputs = {"x": ["n"], "y": ["m"], "k": ("int64", [1])}
    outputs = dict.fromkeys(made.vectors[-3:]) | {made.sizes[-1]: ("int64", [1])}
    theirs = ort_session(model(made.nodes, inputs, outputs))
    # Files often give one name to sizes that differ, which must cost at most a trace.
    ours = tynx.Session(model(made.nodes, inputs | {"y": ["nm"[seed % 2]]}, outputs))
    for call in range(12):
        n, m, k = random.integers(0, 7, 3)
        feed = {"x": normal(n, seed=call), "y": normal(m, seed=call + 99), "k": ints(k)}
        assert_same(ours.run(None, feed), theirs.run(None, feed), 1e-4)
