"""Probes that could crash, hang or exhaust a process. `test_endurance.py` runs each in its own."""

import os
import resource
import signal
import sys
import threading
import time
import warnings

import numpy as np
import onnx
import pytest

import tynx
from support.small_models import assert_same, constant, graph, ints, mlp, model, node, normal


def resident_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * resource.getpagesize()


def growth(call, warm_up, count):
    for index in range(warm_up):
        call(index)
    before = resident_bytes()
    for index in range(warm_up, warm_up + count):
        call(index)
    return resident_bytes() - before


def flat_memory_in_inference(folder):
    session, feed = tynx.Session(mlp()), {"x": normal(1, 4)}
    assert growth(lambda _: session.run(None, feed), 2000, 100_000) < 1 << 20


def flat_memory_when_shapes_never_repeat(folder):
    session, x = tynx.Session(mlp(width=2)), normal(4000, 4)
    assert growth(lambda index: session.run(None, {"x": x[: 4000 - index]}), 500, 3000) < 2 << 20


def flat_memory_in_training(folder):
    loaded, x = tynx.load(mlp(), trainable="auto"), tynx.Tensor(normal(8, 4))
    optimizer = tynx.optim.Adam(loaded.parameters())

    def step():
        optimizer.zero_grad()
        loss = loaded(x).mean()
        loss.backward()
        optimizer.step()
        return loss

    compiled = tynx.compile(step, fullgraph=True)
    assert growth(lambda _: compiled().item(), 500, 20_000) < 1 << 20
    assert growth(lambda _: step().item(), 300, 2000) < 1 << 20


def a_tensor_of_terabytes(folder):
    terabytes = ints(1 << 20, 1 << 21)
    fill = node("ConstantOfShape", "shape", "huge", name="greedy")
    for tail in ([node("Identity", "huge", "y")], [node("Add", "huge x", "y")]):
        stored = model([fill, *tail], {"x": [1]}, "y", {"shape": terabytes})
        fed = model([fill, *tail], {"x": [1], "shape": ("int64", [2])}, "y")
        with pytest.raises(MemoryError, match="greedy"):
            tynx.Session(stored).run(None, {"x": normal(1)})
        session = tynx.Session(fed)
        for rows in (2, 3):  # Two sizes first, so that the shape is dynamic when it explodes.
            assert (
                session.run(None, {"x": normal(1), "shape": ints(rows, rows)})[0].shape
                == (rows,) * 2
            )
        with pytest.raises(MemoryError, match="greedy"):
            session.run(None, {"x": normal(1), "shape": terabytes})


def a_graph_of_50000_nodes(folder):
    count = 50_000
    nodes = [node("Add", [f"v{i}", "w"], [f"v{i + 1}"]) for i in reversed(range(count))]
    proto = model(nodes, {"v0": [2]}, f"v{count}", {"w": np.float32([1, -2])})
    expected, zeros = np.float32([count, -2 * count]), np.zeros(2, np.float32)
    assert_same(tynx.Session(proto).run(None, {"v0": zeros}), [expected])
    assert len(list(tynx.load(proto, trainable="auto").parameters())) == 1


def ctrl_c_in_an_endless_loop(folder):
    body = graph(
        [node("Identity", "go", "again"), node("Add", "v v", "next")],
        {"i": ("int64", []), "go": ("bool", []), "v": [2]},
        {"again": ("bool", []), "next": [2]},
    )
    inputs = {"x": [2], "endless": ("bool", [])}
    session = tynx.Session(model([node("Loop", ["", "endless", "x"], "y", body=body)], inputs, "y"))
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        session.run(None, {"x": normal(2), "endless": np.array(True)})
    assert_same(session.run(None, {"x": normal(2), "endless": np.array(False)}), [normal(2)])


def a_fork_after_use(folder):
    session, feed = tynx.Session(mlp(width=2048)), {"x": normal(256, 4)}
    expected = session.run(None, feed)
    child = os.fork()
    if child == 0:
        signal.alarm(20)
        os._exit(int(not np.allclose(session.run(None, feed)[0], expected[0], atol=1e-3)))
    assert os.waitpid(child, 0)[1] == 0


def kill_during_saves(folder):
    path, feed = os.path.join(folder, "model.onnx"), {"x": normal(1, 4)}
    loaded = tynx.load(mlp(width=50_000), trainable="auto")
    loaded.save(path)
    expected = tynx.Session(path).run(None, feed)
    for attempt in range(12):
        child = os.fork()
        while child == 0:
            loaded.save(path, external_data=attempt % 2 == 0)
        time.sleep(0.01 + 0.004 * attempt)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        assert_same(tynx.Session(path).run(None, feed), expected)


def a_full_disk_during_a_save(folder):
    path = os.path.join(folder, "model.onnx")
    onnx.save(mlp(), path)
    loaded = tynx.load(mlp(width=50_000), trainable="auto")
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    for external in (False, True):
        with pytest.raises(OSError, match="too large"):
            loaded.save(path, external_data=external)
        assert (os.listdir(folder), onnx.load(path)) == (["model.onnx"], mlp())


def _mutation_targets():
    convolutional = [
        node("Conv", "x w", "a", pads=[1, 1, 1, 1], strides=[2, 2]),
        node("MaxPool", "a", "b", kernel_shape=[2, 2]),
        constant("shape", ints(1, -1)),
        node("Reshape", "b shape", "c"),
        node("Gather", "c picks", "d", axis=1),
        node("Softmax", "d", "y"),
    ]
    weights = {"w": normal(2, 1, 3, 3), "picks": ints(0, 3)}
    body = graph(
        [node("Neg", "v", "next"), node("Concat", "v e", "out", axis=0)],
        {"v": [1], "e": [4]},
        "next out",
    )
    branch = graph([node("Slice", "x one three", "part")], {}, "part")
    control = [
        node("Scan", "start x", "last y", body=body, num_scan_inputs=1),
        node("If", "flag", "z", then_branch=branch, else_branch=branch),
    ]
    settings = {"start": normal(1), "flag": np.array(True), "one": ints(1), "three": ints(3)}
    return [
        (mlp(width=2), normal(3, 4)),
        (model(convolutional, {"x": [1, 1, 6, 6]}, "y", weights), normal(1, 1, 6, 6)),
        (model(control, {"x": [3, 4]}, "y z", settings), normal(3, 4)),
    ]


def seeded_byte_mutations(folder):
    random, targets = np.random.default_rng(0), _mutation_targets()
    ordinary = (
        ValueError,
        TypeError,
        IndexError,
        ArithmeticError,
        RuntimeError,
        MemoryError,
        OSError,
    )
    warnings.simplefilter("ignore")
    survivors = 0
    for trial in range(2000):
        proto, x = targets[trial % len(targets)]
        data = bytearray(proto.SerializeToString())
        for position in random.integers(len(data), size=1 + trial % 2):
            flipped = data[position] ^ 1 << random.integers(8)
            data[position] = flipped if random.integers(2) else random.integers(256)
        try:
            tynx.load(bytes(data), trainable="auto" if trial % 5 == 0 else None)(x)
            survivors += 1
        except ordinary as error:
            assert "panic" not in str(error).lower(), trial
    assert 100 < survivors < 1900


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    globals()[sys.argv[1]](sys.argv[2])
