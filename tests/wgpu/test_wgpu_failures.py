"""Missing adapters, limits, bad indices and the end of the process."""

import re

import numpy as np
import pytest

import tynx
from support.environments import Environment
from support.malformed import RefusesWhatIsMalformed
from tynx_backend_wgpu import _native, tynx_backend

_ASK = """
    import tynx
    print(tynx.available_backends())
    try:
        tynx.ones(1, device="wgpu")
    except RuntimeError as error:
        print(error)
"""


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path, "tynx_backend_flex", "tynx_backend_wgpu")


def test_without_a_driver_it_is_left_out_and_says_why(environment):
    nowhere = str(environment.folder / "no_driver.json")
    usable, reason = environment.run(
        _ASK, VK_DRIVER_FILES=nowhere, VK_ICD_FILENAMES=nowhere
    ).splitlines()
    assert usable == "['flex']"
    assert "no GPU was found; install a Vulkan" in reason


def test_a_software_adapter_needs_the_variable(monkeypatch):
    monkeypatch.setattr(_native, "adapters", lambda: [("llvmpipe", "software", "Vulkan", "Mesa")])
    monkeypatch.delenv("TYNX_WGPU_ALLOW_SOFTWARE")
    with pytest.raises(RuntimeError, match=r"llvmpipe is a software.*TYNX_WGPU_ALLOW_SOFTWARE=1"):
        tynx_backend(None)


def test_adapters_are_chosen_by_number():
    adapters = _native.adapters()
    assert tynx.device("wgpu:0") is tynx.device("wgpu")
    for index in range(len(adapters)):
        assert (tynx.ones(2, device=f"wgpu:{index}") * 2).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match=re.escape(f'"wgpu:0" ({adapters[0][0]})')):
        tynx.ones(1, device=f"wgpu:{len(adapters)}")


def test_opening_it_without_a_desktop_prints_nothing(environment):
    script = """
        import os, tynx
        os.environ.pop("XDG_RUNTIME_DIR", None)
        os.dup2(1, 2)
        before = dict(os.environ)
        print(tynx.available_backends(), os.environ == before)
    """
    assert environment.run(script) == "['flex', 'wgpu'] True\n"


def test_info_lists_the_adapters(environment):
    report = environment.run("import tynx._cli; tynx._cli.main(['info'])")
    assert f"wgpu:0: {_native.adapters()[0][0]}" in report


def test_a_buffer_over_the_limit_is_a_memory_error():
    limit = tynx_backend(None).adapter.max_buffer_bytes
    with pytest.raises(MemoryError, match=f"limit is {limit}"):
        tynx.ones(limit // 4 + 1, device="wgpu").cumsum(0)
    with pytest.raises(MemoryError, match=f"limit of {limit}"):
        tynx_backend(None).from_numpy(np.zeros(limit // 4 + 1, np.float32))
    assert tynx.ones(2, device="wgpu").sum().item() == 2


def test_running_out_of_memory_is_recoverable(environment):
    script = """
        import tynx
        held = []
        try:
            for _ in range(100):
                held.append(tynx.arange(2**19, device="wgpu") + 1)
        except MemoryError as error:
            print(error)
        assert 8 <= len(held) < 16 and held[-1][-1].item() == 2**19
        held.clear()
        # Another size, so the idle buffers have to go back to the driver.
        print(tynx.arange(2**22, device="wgpu")[-1].item())
    """
    reason, last = environment.run(script, TYNX_WGPU_MEMORY_LIMIT="64").splitlines()
    assert "out of GPU memory" in reason
    assert int(last) == 2**22 - 1


def test_a_bad_index_raises_at_once_and_a_failed_step_changes_nothing():
    table = tynx.nn.Embedding(5, 4).to("wgpu")
    optimizer = tynx.optim.Adam(table.parameters(), lr=0.1)

    @tynx.compile(fullgraph=True)
    def step(ids):
        optimizer.zero_grad()
        table(ids).sum().backward()
        optimizer.step()

    good, bad = (tynx.tensor(ids, device="wgpu") for ids in ([0, 4], [0, 2**33]))
    with pytest.raises(IndexError, match=f"index {2**33} is out of range for an axis of size 5"):
        table(bad)
    step(good)
    step(good)
    before = table.weight.detach().numpy()
    with pytest.raises(IndexError, match=str(2**33)):
        step(bad)
    np.testing.assert_array_equal(table.weight.detach().numpy(), before)
    step(good)
    assert (table.weight.detach().numpy()[4] < before[4]).all()


def test_the_interpreter_exits_cleanly_with_work_in_flight(environment):
    script = """
        import threading, tynx
        x = tynx.ones(256, 256, device="wgpu")
        def work():
            y = x
            while True:
                y = (y @ x).tanh()
                started.set()
        started = threading.Event()
        threading.Thread(target=work, daemon=True).start()
        started.wait()
        for _ in range(100):
            x = x + 1
        print("done")
    """
    assert environment.run(script) == "done\n"


def test_a_forked_child_gets_an_error_and_the_parent_goes_on(environment):
    script = """
        import os, sys, tynx
        x = tynx.ones(4, device="wgpu") + 1
        if os.fork() == 0:
            try:
                x.tolist()
            except RuntimeError as error:
                print(error)
            sys.exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]), x.sum().item())
    """
    reason, outcome = environment.run(script).splitlines()
    assert "after fork()" in reason
    assert outcome == "7 8.0"


class TestMalformed(RefusesWhatIsMalformed):
    name = "wgpu"
