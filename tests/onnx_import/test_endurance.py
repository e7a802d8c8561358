"""Runs each probe of `endurance_probes.py` in a process of its own, capped in time and memory."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROBES = Path(__file__).with_name("endurance_probes.py")


@pytest.mark.parametrize(
    "probe",
    [
        "flat_memory_in_inference",
        "flat_memory_when_shapes_never_repeat",
        "flat_memory_in_training",
        "a_tensor_of_terabytes",
        "a_graph_of_50000_nodes",
        "ctrl_c_in_an_endless_loop",
        "a_fork_after_use",
        "kill_during_saves",
        "a_full_disk_during_a_save",
        "seeded_byte_mutations",
    ],
)
def test_probe(probe, tmp_path):
    # Each thread of a pool reserves address space, which the cap on memory counts.
    threads = dict.fromkeys(["TYNX_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "2")
    environment = {**os.environ, **threads, "PYTHONPATH": str(PROBES.parents[1])}
    command = [sys.executable, PROBES, probe, tmp_path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stderr
    assert "panicked" not in result.stderr
