import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.flex_cases import backend

INSTRUCTION_SETS = backend.describe()["instruction sets available"].split(", ")


def run_python(arguments, **environment):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **environment}
    tests = Path(__file__).parents[1]
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=tests, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("isa", "threads"), [*((isa, "3") for isa in INSTRUCTION_SETS), (INSTRUCTION_SETS[-1], "1")]
)
def test_tuned_kernels_match_naive_ones(isa, threads):
    done = run_python(["-m", "support.flex_cases"], TYNX_FLEX_ISA=isa, TYNX_NUM_THREADS=threads)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == [isa, threads]


@pytest.mark.parametrize("isa", INSTRUCTION_SETS[:-1])
def test_slower_instruction_sets_pass_the_conformance_kit(isa):
    code = "import tynx.testing as t; print(t.check_backend('flex', decompositions=False))"
    done = run_python(["-c", code], TYNX_FLEX_ISA=isa)
    assert done.stdout.strip().endswith(" passed, 0 failed"), done.stdout + done.stderr


@pytest.mark.parametrize(
    ("isa", "left_out"),
    [
        *((isa, "TYNX_FLEX_DOT") for isa in INSTRUCTION_SETS[1:]),
        (INSTRUCTION_SETS[-1], "TYNX_FLEX_AMX"),
    ],
)
def test_kernels_pass_the_kit_without_the_newest_products(isa, left_out):
    code = "import tynx.testing as t; print(t.check_backend('flex', decompositions=False))"
    done = run_python(["-c", code], TYNX_FLEX_ISA=isa, **{left_out: "0"})
    assert done.stdout.strip().endswith(" passed, 0 failed"), done.stdout + done.stderr


@pytest.mark.parametrize(
    ("name", "value"),
    [("TYNX_FLEX_ISA", "mmx"), ("TYNX_NUM_THREADS", "many"), ("TYNX_NUM_THREADS", "0")],
)
def test_a_bad_setting_is_named(name, value):
    done = run_python(["-c", "import support.flex_cases"], **{name: value})
    error = done.stderr.splitlines()[-1]
    assert error.startswith("ValueError")
    assert name in error
    assert value in error
