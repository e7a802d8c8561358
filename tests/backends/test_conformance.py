import os
import re
import subprocess
import sys
from pathlib import Path

from support.two_backends import BesideFlex
from tynx._engine.primitive import PRIMITIVES
from tynx.testing import conformance_test
from tynx.testing._checks import GROUPS
from tynx.testing._reference_optional import threefry

test_flex = conformance_test("flex")
test_numpy = conformance_test("numpy")


class TestNumpyBesideFlex(BesideFlex):
    other = "numpy"


def test_the_kit_covers_every_primitive_in_the_specification():
    pages = (Path(__file__).parents[2] / "docs").glob("primitives*.md")
    lines = [line for page in pages for line in page.read_text("utf-8").splitlines()]
    rows = [line.split("|")[1] for line in lines if re.match(r"\| `(?!cell`)\w", line)]
    specified = {name.strip(" `") for row in rows for name in row.split(",")}
    assert specified <= PRIMITIVES.keys()
    assert specified == set(GROUPS) - {"transfer", "graphs"}


def test_the_reference_generator_gives_the_known_answers_of_random123():
    assert threefry((0, 0), (0, 0)) == 0x6B200159
    assert threefry((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3)) == 0xC4923A9C


def test_one_line_of_pytest_runs_the_kit(tmp_path):
    command = [sys.executable, "-m", "pytest", "--pyargs", "tynx.testing", "-k", "arange"]
    command += ["-p", "no:cacheprovider"]
    for backend, status, summary in (("numpy", 0, "1 passed"), ("absent", 1, "1 failed")):
        environment = {**os.environ, "TYNX_BACKEND": backend}
        result = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert (result.returncode, summary in result.stdout) == (status, True), result.stdout
