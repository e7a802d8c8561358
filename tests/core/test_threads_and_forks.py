"""Readers, training, saving and forking at once: each sees whole weights, and nothing hangs."""

import copy
import io
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper

import tynx
from tynx import nn

SIDE = 384
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def in_child(check):
    if not (child := os.fork()):
        signal.alarm(20)
        try:
            check()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def is_whole(array):
    """Every element of the weight takes the same steps, so a torn one holds two values."""
    array = np.asarray(array)
    assert np.ptp(array) <= 1e-5 * np.abs(array).max(), (array.min(), array.max())


@pytest.mark.parametrize("seed", range(int(os.environ.get("TYNX_TEST_SEEDS", "2"))))
def test_no_reader_sees_a_weight_that_a_step_is_writing(seed):
    model = nn.Linear(SIDE, SIDE, bias=False)
    nn.init.ones_(model.weight)
    optimizer, x = tynx.optim.Adam(model.parameters(), lr=0.01), tynx.ones(16, SIDE)

    @tynx.compile(fullgraph=True)
    def step():
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    def saved():
        file = io.BytesIO()
        tynx.save(model.state_dict(), file)
        return tynx.load(io.BytesIO(file.getvalue()))["weight"].numpy()

    forward = tynx.compile(lambda x: model(x))
    readers = [
        lambda: model(x).numpy(),
        lambda: forward(x).numpy(),
        lambda: model.weight.clone().numpy(),
        lambda: model.weight.detach().numpy(),
        lambda: model.weight.t()[1:].numpy(),
        lambda: copy.deepcopy(model).weight.detach().numpy(),
        saved,
    ]
    step(), step()
    done = threading.Event()

    @tynx.no_grad()
    def read(index):
        random = np.random.default_rng([seed, index])
        while not done.is_set():
            reader = readers[random.integers(len(readers))]
            if index == 0 and random.random() < 0.03 and hasattr(os, "fork"):
                in_child(lambda reader=reader: is_whole(reader()))
            is_whole(reader())
            time.sleep(random.random() * 1e-3)

    with ThreadPoolExecutor(3) as pool:
        running = [pool.submit(read, index) for index in range(3)]
        try:
            for _ in range(250):
                step()
        finally:
            done.set()
        for each in running:
            each.result()
    weight = model.weight.detach().numpy()
    np.testing.assert_allclose(weight, 1 - 252 * 0.01, 1e-3)
    for _ in range(3):
        np.testing.assert_allclose(model(x).detach().numpy(), x.numpy() @ weight.T, 1e-4)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_can_use_a_session_that_another_thread_was_tracing():
    inside, leave, parent = threading.Event(), threading.Event(), os.getpid()

    @tynx.onnx.register_operator("Slow", domain="test.forks")
    def slow(x: tynx.Tensor) -> tynx.Tensor:
        if os.getpid() == parent:
            inside.set()
            leave.wait()
        return x + 1

    ends = ([helper.make_tensor_value_info(name, 1, ["n"])] for name in "xy")
    graph = helper.make_graph([helper.make_node("Slow", "x", "y", domain="test.forks")], "g", *ends)
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("test.forks", 1)]
    session = tynx.Session(helper.make_model(graph, opset_imports=opsets))

    def check():
        assert session.run(None, {"x": np.ones(2, np.float32)})[0].tolist() == [2, 2]

    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(check)
        inside.wait()
        try:
            in_child(check)
        finally:
            leave.set()
        serving.result()
