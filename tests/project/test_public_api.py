import subprocess
import sys

import pytest

from project import public_api


def test_no_released_name_or_argument_is_lost():
    assert public_api.broken(public_api.recorded(), public_api.current()) == []


def test_new_names_are_recorded_on_purpose():
    assert public_api.current() == public_api.recorded(), "run tests/project/public_api.py"


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("x dim=0 * out=None", True),
        ("x=None dim=0 keep=False * out=None mode='a'", True),
        ("x keep=False dim=0 * out=None", False),
        ("x dim=1 * out=None", False),
        ("x dim=0", False),
        ("x dim=0 * out=None mode", False),
        ("x * dim=0 out=None", False),
    ],
)
def test_what_counts_as_a_break(new, compatible):
    old = ["x", "dim=0", "*", "out=None"]
    assert public_api.accepts_every_call(old, new.split()) is compatible


def test_importing_tynx_loads_no_backend_and_no_onnx():
    heavy = "('onnx', 'ml_dtypes', 'google', 'tynx_', 'safetensors')"
    script = f"import sys, tynx; print([m for m in sys.modules if m.startswith({heavy})])"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.strip() == "[]", result.stderr
