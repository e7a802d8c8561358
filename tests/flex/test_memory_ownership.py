"""Appending in place, borrowed arrays and weights held only packed never change what one sees."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper, numpy_helper

import tynx


def session(nodes, inputs, outputs, weights=()):
    graph = helper.make_graph(
        nodes,
        "graph",
        [helper.make_tensor_value_info(name, 1, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info(name, 1, None) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in dict(weights).items()],
    )
    return tynx.Session(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]))


def address(tensor):
    backend = tensor.device._backend
    return backend.to_numpy(tensor._cell.buffer).ctypes.data


def test_a_growing_tensor_is_seldom_moved():
    cache, moves = tynx.zeros(1, 64), 0
    for _ in range(1000):
        longer = tynx.cat([cache, tynx.ones(1, 64)])
        cache, moves = longer, moves + (address(longer) != address(cache))
    assert moves < 25 and cache.sum().item() == 64000


@pytest.mark.parametrize("seed", range(6))
def test_every_value_of_a_cache_stays_what_it_was(seed):
    """Values are extended, branched from, cut back, viewed and written, in any order."""
    random = np.random.default_rng(seed)
    axis, shape = seed % 3, [2, 3, 2, 4]

    def part(size):
        array = random.standard_normal([*shape[:axis], size, *shape[axis + 1 :]], np.float32)
        return tynx.tensor(array), array

    values = [part(0)]
    for _ in range(250):
        tensor, array = values[-1 if random.random() < 0.8 else random.integers(len(values))]
        action, size = random.random(), array.shape[axis]
        if action < 0.8 or size < 2:
            more = [part(size) for size in random.integers(3, size=random.integers(1, 3))]
            tensors, arrays = zip((tensor, array), *more, strict=True)
            values.append((tynx.cat(tensors, axis), np.concatenate(arrays, axis)))
        elif action < 0.9:
            start = random.integers(2)
            kept = np.arange(start, start + size - 1)
            values.append((tensor.narrow(axis, start, size - 1).clone(), array.take(kept, axis)))
        elif action < 0.95:
            values.append((tensor.flip(3), array[..., ::-1]))
        else:
            values.append((tensor.clone().add_(1), array + 1))
    for tensor, array in values:
        np.testing.assert_array_equal(tensor.numpy(), array)


def test_threads_that_extend_one_cache_each_get_their_own():
    start = tynx.zeros(2, 0, 4096)
    for _ in range(12):
        start = tynx.cat([start, tynx.zeros(2, 1, 4096)], 1)

    def extended(mark):
        cache = start
        for _ in range(20):
            cache = tynx.cat([cache, tynx.full((2, 1, 4096), float(mark))], 1)
        return cache

    with ThreadPoolExecutor(4) as pool:
        for mark, cache in enumerate(list(pool.map(extended, range(8)))):
            assert (cache[:, :12] == 0).all() and (cache[:, 12:] == mark).all()


def test_a_scatter_that_changes_little_or_nothing_leaves_its_operand_alone():
    x, rows = tynx.tensor(np.zeros((8, 4), np.float32)), tynx.full((1, 4), 5, dtype=tynx.int64)
    assert address(x) == address(x.scatter(0, rows, tynx.zeros(1, 4)))
    changed = x.scatter(0, rows, tynx.tensor([[0.0, 0.0, -0.0, 0.0]])).numpy()
    assert np.signbit(changed).sum() == 1 and not np.signbit(x.numpy()).any()


def test_arrays_that_are_fed_back_belong_to_the_caller():
    nodes = [
        helper.make_node("Concat", ["past", "new"], ["present"], axis=1),
        helper.make_node("Identity", ["present"], ["again"]),
        helper.make_node("Flatten", ["past"], ["flat"]),
        helper.make_node("Neg", ["past"], ["negated"]),
    ]
    inputs = {"past": [2, "t", 1024], "new": [2, 1, 1024]}
    model = session(nodes, inputs, ["present", "again", "flat", "negated"])
    past, seen = np.zeros((2, 3, 1024), np.float32), []
    for step in range(30):
        new = np.full((2, 1, 1024), step, np.float32)
        expected = np.concatenate([past, new], 1)
        wanted = [expected, expected, past.reshape(2, -1).copy(), -past]
        results = model.run(None, {"past": past, "new": new})
        for index, (result, want) in enumerate(zip(results, wanted, strict=True)):
            assert result.flags.c_contiguous
            np.testing.assert_array_equal(result, want)
            result += index + 1
        seen += [(result, result.copy()) for result in results]
        past = results[0]
    for result, copy in seen:
        np.testing.assert_array_equal(result, copy)


@pytest.mark.parametrize("shape", [(300, 70), (129, 257), (24, 40, 5, 5), (70, 300, 1, 1)])
def test_a_weight_that_is_held_packed_reads_back_bit_for_bit(shape):
    array = np.random.default_rng(0).standard_normal(shape, np.float32)
    weight = tynx.tensor(array)
    if len(shape) == 2:
        x, layer = tynx.randn(20, shape[0]), lambda x: x @ weight
    else:
        x, layer = tynx.randn(1, shape[1], 9, 9), lambda x: tynx.nn.functional.conv2d(x, weight)
    compiled = tynx.compile(layer)
    first = compiled(x).numpy()
    with ThreadPoolExecutor(4) as pool:
        for read in pool.map(lambda _: weight.numpy(), range(4)):
            np.testing.assert_array_equal(read, array)
    np.testing.assert_array_equal(compiled(x).numpy(), first)


@pytest.mark.parametrize("kind", ["session", "model", "compiled"])
def test_a_dropped_model_frees_its_weights_without_the_collector(kind):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["y"]),
        helper.make_node("NonZero", ["x"], ["places"]),
        helper.make_node("Gather", ["y", "places"], ["z"], axis=1),
    ]
    graph = helper.make_graph(
        nodes[: 1 if kind == "compiled" else 3],
        "graph",
        [helper.make_tensor_value_info("x", 1, ["n", 64])],
        [helper.make_tensor_value_info("y" if kind == "compiled" else "z", 1, None)],
        [numpy_helper.from_array(np.random.default_rng(0).random((64, 64), np.float32), "w")],
    )
    file = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])
    gc.collect()
    gc.disable()
    try:
        model = tynx.Session(file) if kind == "session" else tynx.load(file, trainable=True)
        weight = weakref.ref(model._values["w"] if kind == "session" else next(model.parameters()))
        model = tynx.compile(model) if kind == "compiled" else model
        for rows in (2, 2, 3):
            model(tynx.ones(rows, 64))
        del model
        assert weight() is None
    finally:
        gc.enable()
