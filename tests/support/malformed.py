"""Seeded malformed graphs and calls, handed straight to a backend."""

import numpy as np

import tynx
from support import flex_cases
from support.flex_cases import Builder, normal, window


def mutate(item, random):
    """`item` with one part, at any depth, replaced by something plausible or absurd."""
    if isinstance(item, dict) and item:
        key = list(item)[random.integers(len(item))]
        return {**item, key: mutate(item[key], random)}
    if isinstance(item, list | tuple) and item and random.random() < 0.95:
        parts, index = list(item), random.integers(len(item))
        parts[index] = mutate(parts[index], random)
        return type(item)(*parts) if hasattr(item, "_fields") else tuple(parts)
    choices = {
        int: [-1, 0, 1, 2, 3, 5, 9, 2**31 - 1, 2**40, 2**63, 2**70, None],
        str: ["", "float64", "bool", "int64", "add", "matmul", "take", "conv", "concat", "sum", 3],
    }.get(type(item), [(), (0,), (1, 1), (2,) * 40, None, 1.5, "x"])
    return choices[random.integers(len(choices))]


def varied_graph(backend):
    add, sliding = Builder(), window(2, 2, 1)
    x, w = add.input(normal(2, 4, 6, 6)), add.input(normal(6, 2, 3, 3))
    y = add("conv", x, w, groups=2, **sliding)
    dx = add("conv_input_grad", y, w, groups=2, size=(6, 6), **sliding)
    dw = add("conv_weight_grad", y, x, groups=2, kernel=(3, 3), **sliding)
    pooled = add("max_pool", dx, kernel=(2, 2), **sliding)
    back = add("avg_pool_backward", pooled, kernel=(2, 2), size=(6, 6), **sliding)
    fused = backend.accepts("attention", [add.values[x]] * 3, {"scale": 0.5})
    z = add("attention", back, x, x, scale=0.5) if fused else back
    z = add("slice", z, starts=(0, 1, 0, 1), sizes=(2, 2, 3, 2), steps=(1, 2, 2, 3))
    z = add("pad", add("flip", z, axes=(1,)), before=(0, 1, 0, 0), after=(0, 0, 1, 2), value=1.0)
    z = add("reshape", add("permute", z, axes=(0, 2, 1, 3)), shape=(24, 4))
    z = add("take", add("concat", z, z, axis=0), add("arange", size=5), axis=0)
    z = add("mul", add("matmul", z, add.constant(normal(4, 3))), add.constant(2))
    z = add(
        "sum", add("expand", add("softmax", z, axis=1), shape=(2, 5, 3)), axes=(0,), keepdims=False
    )
    return add, add.graph(z, dw)


ORDINARY = ValueError, TypeError, IndexError, MemoryError, NotImplementedError, OverflowError


class RefusesWhatIsMalformed:
    """A subclass names the backend."""

    name: str

    def prepared(self):
        backend = tynx.device(self.name)._backend
        add, graph = varied_graph(backend)
        buffers = [backend.from_numpy(flex_cases.backend.to_numpy(x)) for x in add.buffers]
        return backend, graph._replace(constants={i: buffers[i] for i in graph.constants}), buffers

    def test_malformed_graphs_are_refused_without_a_panic(self, capfd):
        (backend, graph, buffers), refused = self.prepared(), 0
        arguments = [buffers[value] for value in graph.inputs]
        for seed in range(3000):
            random = np.random.default_rng(seed)
            broken = (
                mutate(graph, random)
                if seed % 2
                else graph._replace(nodes=mutate(graph.nodes, random))
            )
            try:
                for result in backend.compile(broken).run(arguments, ()):
                    backend.to_numpy(result)
            except (*ORDINARY, AttributeError):
                refused += 1
        assert 2000 < refused < 3000, refused
        assert capfd.readouterr().err == ""

    def test_malformed_calls_are_refused_without_a_panic(self, capfd):
        (backend, graph, buffers), refused = self.prepared(), 0
        for seed in range(6000):
            random = np.random.default_rng(seed)
            node = graph.nodes[seed % len(graph.nodes)]
            inputs, settings = [buffers[value] for value in node.inputs], node.settings
            if settings and seed % 5:
                settings = mutate(settings, random)
                if "2147483647" in repr(settings):
                    continue  # Valid sizes of gigabytes would only be slow.
            elif inputs:
                inputs[random.integers(len(inputs))] = buffers[random.integers(len(buffers))]
            try:
                backend.to_numpy(backend.run(node.primitive, inputs, settings))
            except ORDINARY:
                refused += 1
        assert 2000 < refused < 5500
        assert capfd.readouterr().err == ""
