"""Seeded random quantised graphs, for the pass that moves them to integer kernels.

Every scale is a power of two, so float32 holds each sum exactly, and any order of work must give
the same codes. `python -m support.random_quantized FIRST LAST` runs these seeds.
"""

import random
import sys
from collections import Counter

import numpy as np

import tynx
from support.random_rewrites import SPECIALS
from support.small_models import ints, model, node, ort_session


class RandomQuantized:
    """`values` names rounded floats `[batch, channels, side, side]`, with those sizes."""

    def __init__(self, seed):
        self.random, self.arrays = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.weights, self.outputs = [], {}, []
        self.channels, self.side = self.pick(1, 3, 8, 20), self.pick(4, 8)
        self.values = [(self.rounded("x"), self.channels, self.side)]
        steps = [self.conv] * 3 + [self.join] * 2 + [self.pool, self.pointwise, self.move]
        for _ in range(self.pick(2, 4, 7)):
            y, *sizes = self.pick(*steps)(*self.pick(*self.values[-2:]))
            if self.random.random() < 0.1:
                self.outputs.append(y)
            self.values.append((self.rounded(self.clamped(y)), *sizes))
        self.outputs += [self.values[-1][0], self.head(*self.values[-1])]
        inputs, outputs = (
            {"x": ["n", self.channels, self.side, self.side]},
            dict.fromkeys(self.outputs),
        )
        self.proto = model(self.nodes, inputs, outputs, self.weights, opset=21)

    def pick(self, *options):
        return self.random.choice(options)

    def add(self, op_type, *inputs, outputs=1, **attributes):
        names = [
            x if isinstance(x, str) else f"w{len(self.nodes)}_{i}" for i, x in enumerate(inputs)
        ]
        self.weights |= {n: x for n, x in zip(names, inputs, strict=True) if not isinstance(x, str)}
        results = [f"v{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(node(op_type, names, results, **attributes))
        return results[0] if outputs == 1 else results

    def powers(self, low, high, *shape):
        return np.asarray(2.0 ** self.arrays.integers(low, high + 1, shape), np.float32)

    def codes(self, dtype, *shape, share=1):
        info = np.iinfo(dtype)
        middle, reach = (info.min + info.max + 1) // 2, 128 // share
        return np.asarray(self.arrays.integers(middle - reach, middle + reach, shape), dtype)

    def grid(self):
        dtype = self.pick(np.uint8, np.uint8, np.int8)
        ends = [dtype(np.iinfo(dtype).min), dtype(np.iinfo(dtype).max)]
        zero = self.pick(self.codes(dtype, share=4), self.codes(dtype, share=4), self.pick(*ends))
        return self.powers(-5, -3), zero

    def rounded(self, x):
        grid = self.grid()
        after = self.pick(*[grid] * 9, (grid[0] * self.pick(2, -1), self.codes(grid[1].dtype)))
        return self.add("DequantizeLinear", self.add("QuantizeLinear", x, *grid), *after)

    def weight(self, axis, *shape):
        """A weight's codes, scales and zero points, and its DequantizeLinear."""
        dtype = self.pick(np.int8, np.int8, np.uint8)
        axis = self.pick(*[axis] * 5, 1 - axis)
        along = self.pick((), (shape[axis],), (shape[axis],))
        zero = self.codes(dtype, *along, share=self.pick(128, 8))
        zero = self.pick(zero, zero * 0) if dtype is np.int8 else zero
        parts = self.codes(dtype, *shape), self.powers(-9, -8, *along) * self.pick(1, 1, -1), zero
        return self.add("DequantizeLinear", *parts, axis=axis)

    def eighths(self, *shape):
        return np.asarray(self.arrays.integers(-16, 17, shape) / 8, np.float32)

    def bias(self, size):
        codes = self.arrays.integers(-4000, 4000, size).astype(np.int32)
        return self.pick(
            list,
            lambda: [self.eighths(size)],
            lambda: [self.add("DequantizeLinear", codes, self.powers(-13, -12, size), axis=0)],
        )()

    def clamped(self, x):
        bounds = self.pick((0, 6), (-1, 0.3), (0.7, 2), (-np.inf, 1), (2, 1), (100, 200))
        return self.pick(
            lambda: x,
            lambda: x,
            lambda: self.add("Relu", x),
            lambda: self.add("Clip", x, *map(np.float32, bounds)),
        )()

    def conv(self, x, channels, side):
        groups = self.pick(1, 1, channels, 2 - channels % 2)
        made, kernel = self.pick(channels, channels, groups, 5 * groups), self.pick(1, 2, 3)
        stride, dilation = self.pick(1, 1, 2 - side % 2), self.pick(1, 1, 2)
        reach = (kernel - 1) * dilation
        pads = [before := self.pick(0, reach // 2, reach)] * 2 + [reach - before] * 2
        weight = self.weight(0, made, channels // groups, kernel, kernel)
        window = {"pads": pads, "strides": [stride] * 2, "dilations": [dilation] * 2}
        y = self.add("Conv", x, weight, *self.bias(made), group=groups, **window)
        if self.random.random() < 0.2:
            factors = self.powers(-1, 1, *self.pick((made, 1, 1), (), (side // stride,)))
            y = self.add(self.pick("Add", "Mul"), self.clamped(y), factors * self.pick(1, -1, 0))
        partners = [v for v, *sizes in self.values if sizes == [made, side // stride]]
        if partners and self.pick(True, False):
            pair = [
                self.pick(lambda: y, lambda: self.rounded(self.clamped(y)))(),
                self.pick(*partners),
            ]
            y = self.add(self.pick("Add", "Add", "Sub"), *self.pick(pair, pair[::-1]))
        return y, made, side // stride

    def join(self, x, channels, side):
        fitting = [v for v in self.values if v[1] in (1, channels) and v[2] in (1, side)]
        other, width, other_side = self.pick(*fitting)
        if other_side == side and channels < 30 and self.random.random() < 0.3:
            return self.add("Concat", x, other, axis=1), channels + width, side
        if self.random.random() < 0.2:
            shape = self.pick((), (channels, 1, 1), (side,))
            other = self.add("DequantizeLinear", self.codes(np.uint8, *shape), self.powers(-6, -5))
        pair = self.pick((x, other), (other, x))
        return self.add(self.pick("Add", "Sub", "Mul", "Max"), *pair), channels, side

    def pool(self, x, channels, side):
        halving = {"kernel_shape": [2, 2], "strides": [2, 2]}
        padded = {"kernel_shape": [2, 2], "pads": self.pick([1, 1, 0, 0], [0, 0, 1, 1])}
        options = [
            lambda: (self.add("GlobalAveragePool", x), 1),
            lambda: (self.add("GlobalMaxPool", x), 1),
            lambda: (self.add(self.pick("ReduceMean", "ReduceSum"), x, ints(2, 3)), 1),
            lambda: (self.add("MaxPool", x, **padded), side),
            lambda: (self.add("AveragePool", x, count_include_pad=self.pick(0, 1), **padded), side),
            *[lambda: (self.add(self.pick("MaxPool", "AveragePool"), x, **halving), side // 2)]
            * (2 * (side > 1)),
        ]
        y, side = self.pick(*options)()
        return y, channels, side

    def pointwise(self, x, channels, side):
        y = self.pick(
            lambda: x,
            lambda: self.add(self.pick("Abs", "Neg", "Floor", "Sign"), x),
            lambda: self.add("LeakyRelu", x, alpha=0.25),
            lambda: self.add("Mul", x, self.add("HardSigmoid", x, alpha=0.25)),
            lambda: self.add("Div", np.float32(self.pick(1, 0)), self.add("Sign", x)),
            lambda: self.add("Mul", x, np.float32(self.pick(0.5, -2, np.inf, np.nan))),
        )()
        return y, channels, side

    def move(self, x, channels, side):
        value = np.float32(self.pick(0, 0, 0.25, 0.3, 1000))
        y = self.pick(
            lambda: self.add("Transpose", x, perm=[0, 1, 3, 2]),
            lambda: self.add("Gather", x, self.arrays.permutation(channels), axis=1),
            lambda: self.add("Slice", x, ints(-1), ints(-99), ints(2), ints(-1)),
            lambda: self.add("Pad", x, ints(0, 0, 1, 0, 0, 0, -1, 0), value) if side > 1 else x,
        )()
        return y, channels, side

    def head(self, x, channels, side):
        width = self.pick(1, 7, 33)
        if self.pick(True, False) and channels * side * side <= 64:
            rows, bias = self.add("Flatten", x), self.bias(width)
            weight = self.weight(0, width, channels * side * side)
            return self.clamped(self.add("Gemm", rows, weight, *bias, transB=1))
        rows = self.add("Transpose", x, perm=[0, 2, 3, 1])
        if self.random.random() < 0.2:
            return self.add("MatMul", rows, self.add("Transpose", x, perm=[0, 2, 1, 3]))
        y = self.add("MatMul", rows, self.weight(1, channels, width))
        return self.add("Add", y, self.eighths(*self.pick((width,), (), (side, 1))))


def check(seed):
    """Compare with the graph as it is written, and return the names of the steps that ran."""
    graph, generator = RandomQuantized(seed), np.random.default_rng(seed)
    simplified, written = (tynx.Session(graph.proto, simplify=x) for x in (True, False))
    for batch, share in ((1, 0), (3, 0.1)):
        x = generator.integers(-300, 300, (batch, graph.channels, graph.side, graph.side)) / 64
        x = np.where(generator.random(x.shape) < share, generator.choice(SPECIALS, x.shape), x)
        feed = {"x": x.astype(np.float32)}
        answers = [written.run(None, feed)]
        # ONNX leaves the code of a NaN open.
        if not share and not any(each.op_type in ("Div", "Mul") for each in graph.nodes):
            answers.append(ort_session(graph.proto).run(None, feed))
        for expected in answers:
            for pair in zip(simplified.run(None, feed), expected, strict=True):
                np.testing.assert_allclose(*pair, rtol=1e-6, atol=1e-6, strict=True)
    return {step.name for step in tynx.profiler.profile(simplified.run, None, feed).steps}


if __name__ == "__main__":
    counts, wrong = Counter(), {}
    for number in range(*map(int, sys.argv[1:3])):
        try:
            counts.update(["graphs", *check(number)])
        except (AssertionError, RuntimeError, ValueError, TypeError) as error:
            wrong[number] = " ".join(str(error).split())[:200]
    print(counts.most_common(16), f"{len(wrong)} wrong", *list(wrong.items())[:12], sep="\n")
