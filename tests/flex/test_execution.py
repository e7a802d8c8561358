"""Graphs, threads, signals, donation and memory, driven through the backend contract."""

import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.flex_cases import Builder, backend, normal, put, window
from support.malformed import RefusesWhatIsMalformed
from tynx.backend import Graph, Node, Spec


@pytest.fixture(autouse=True)
def two_threads():
    before = backend.get_num_threads()
    backend.set_num_threads(2)
    yield
    backend.set_num_threads(before)


def network():
    """A compiled graph large enough for the pool, and a call that runs it."""
    add, settings = Builder(), {**window(2, before=1), "groups": 1}
    x = add.input(normal(2, 64, 24, 24))
    y = add("relu", add("conv", x, add.input(normal(64, 64, 3, 3)), **settings))
    dw = add("conv_weight_grad", y, x, kernel=(3, 3), **settings)
    z = add("matmul", add("reshape", y, shape=(128, 576)), add.input(normal(576, 200)))
    total = add("sum", add("softmax", z, axis=1), axes=(0,), keepdims=False)
    executable = backend.compile(add.graph(total, dw))
    return lambda: b"".join(
        backend.to_numpy(result).tobytes() for result in executable.run(add.arguments(), ())
    )


def test_results_are_the_same_bits_for_any_number_of_threads():
    run = network()
    expected = run()
    for count in (1, 3, 7, 2):
        backend.set_num_threads(count)
        assert backend.get_num_threads() == count
        assert run() == expected


def test_eight_python_threads_share_one_executable():
    run = network()
    with ThreadPoolExecutor(8) as pool:
        results = set(pool.map(lambda _: run(), range(64)))
    assert results == {run()}


def test_a_child_forked_while_another_thread_computes_can_compute():
    run, stop = network(), threading.Event()
    expected = run()

    def keep_busy():
        while not stop.is_set():
            run()

    with ThreadPoolExecutor(1) as pool, warnings.catch_warnings(action="ignore"):
        pool.submit(keep_busy)
        try:
            for _ in range(10):
                if (child := os.fork()) == 0:
                    signal.alarm(60)
                    try:
                        os._exit(run() != expected)
                    finally:
                        os._exit(2)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            stop.set()


def test_a_signal_stops_a_long_replay_and_leaves_it_usable():
    steps, spec = 50_000, Spec((1024, 1024), "float32")
    nodes = [Node("matmul", (i, 0), (i + 1,), {}, "") for i in range(steps)]
    executable = backend.compile(Graph([spec] * (steps + 1), [0], nodes, [steps], {}, []))
    identity = put(np.eye(1024, dtype=np.float32))
    for _ in range(2):
        # The timer's thread runs only if the replay releases the GIL.
        timer = threading.Timer(0.3, signal.raise_signal, [signal.SIGINT])
        start = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            executable.run([identity], ())
        assert time.monotonic() - start < 20


def adam_graph():
    add = Builder()
    arrays = [np.ones((40, 50), np.float32)] * 4
    arrays += [np.array(0, np.float32), np.array([0.5, 0.1, 0.001, 0, 0, 0], np.float32)]
    outputs = add("adam_update", *map(add.input, arrays))
    return backend.compile(add.graph(*outputs)), [backend.from_numpy(array) for array in arrays]


def test_donation_overwrites_only_what_is_given_up_and_unshared():
    executable, inputs = adam_graph()
    param, ones = inputs[0], np.ones((40, 50))
    expected = backend.to_numpy(executable.run(inputs, ())[0])
    np.testing.assert_array_equal(backend.to_numpy(param), ones)

    view = backend.run("permute", [param], {"axes": (1, 0)})
    np.testing.assert_array_equal(backend.to_numpy(executable.run(inputs, [0])[0]), expected)
    np.testing.assert_array_equal(backend.to_numpy(view), ones.T)

    del view
    np.testing.assert_array_equal(backend.to_numpy(executable.run(inputs, [0])[0]), expected)
    np.testing.assert_array_equal(backend.to_numpy(param), expected)


def test_an_array_shares_a_contiguous_buffer_and_keeps_it_from_being_overwritten():
    executable, inputs = adam_graph()
    array = backend.to_numpy(inputs[0])
    assert np.shares_memory(array, backend.to_numpy(inputs[0]))
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.flags.writeable = True
    executable.run(inputs, [0])
    del inputs
    np.testing.assert_array_equal(array, np.ones((40, 50)))


def test_donation_forgets_the_packed_weight():
    executable, inputs = adam_graph()
    x = normal(9, 40)
    for _ in range(3):
        backend.run("matmul", [put(x), inputs[0]], {})
    weight = executable.run(inputs, [0])[0]
    product = backend.to_numpy(backend.run("matmul", [put(x), weight], {}))
    np.testing.assert_allclose(product, x @ backend.to_numpy(weight), atol=1e-4)


def test_a_bound_graph_runs_from_arrays_to_arrays():
    add, x, w = Builder(), normal(3, 5), normal(5, 2)
    executable = backend.compile(add.graph(add("matmul", add.input(x), add.input(w))))
    run = executable.bind(add.arguments()[1:]).run
    np.testing.assert_allclose(run([2 * x])[0], 2 * x @ w, atol=1e-5)
    with pytest.raises(ValueError, match=r"expected float32\[3, 5\] as graph input 0"):
        run([w])


def test_an_error_in_a_replay_names_the_node():
    add = Builder()
    rows = add("take", add.input(normal(4, 3)), add.input(np.array([1])), axis=0, label="node 'e'")
    executable = backend.compile(add.graph(rows))
    with pytest.raises(IndexError, match=r"take at node 'e': index -2 .* size 4"):
        executable.run([add.arguments()[0], put(np.array([-2]))], ())
    with pytest.raises(ValueError, match=r"expected int64\[1\] as graph input 1, got float32\[1\]"):
        executable.run([add.arguments()[0], put(normal(1))], ())


@pytest.mark.parametrize("shape", [(2**20, 2**20), (2**62, 2**62), (0, 2**62, 2**62)])
def test_an_impossible_size_is_a_memory_error(shape):
    settings = {"shape": shape, "value": 0, "dtype": "float32"}
    with pytest.raises(MemoryError, match="full"):
        backend.run("full", [], settings)
    node = Node("full", (), (0,), settings, "node 'huge'")
    with pytest.raises(MemoryError, match="node 'huge'"):
        backend.compile(Graph([Spec(shape, "float32")], [], [node], [0], {}, []))


def run_script(body):
    start = (
        "import resource, numpy as np, tynx_backend_flex\nb = tynx_backend_flex.tynx_backend(0)\n"
    )
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "TYNX_NUM_THREADS": "2"}
    command = [sys.executable, "-c", start + body]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_running_out_of_memory_is_an_exception():
    script = """
resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
for dtype in ("float32", "float64"):
    x = b.run("full", [], {"shape": (2**8, 2**20), "value": 1, "dtype": dtype})
    try:
        b.run("exp", [x], {})
    except MemoryError:
        print("refused")
print(b.to_numpy(b.run("neg", [b.from_numpy(np.ones(5000, "f4"))], {})).sum())
"""
    assert run_script(script) == ["refused", "refused", "-5000.0"]


def test_memory_is_bounded_when_shapes_never_repeat():
    script = """
weight = b.from_numpy(np.ones((8, 512), "f4"))
for rows in range(2000, 3000, 5):
    b.run("tanh", [b.run("matmul", [b.from_numpy(np.ones((rows, 8), "f4")), weight], {})], {})
    if rows in (2010, 2995):
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    early, late = map(int, run_script(script))
    assert late < 1.4 * early


class TestMalformed(RefusesWhatIsMalformed):
    name = "flex"
