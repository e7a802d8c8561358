import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_resnet18_learns_digits_in_int8_as_well_as_in_float(tmp_path):
    def run(name):
        command = [sys.executable, EXAMPLES / name, "resnet18.onnx"]
        finished = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=900
        )
        assert finished.returncode == 0, finished.stderr
        return finished.stdout

    run("pretrained/resnet18.py")
    printed = run("quantize_resnet18.py")
    rows = re.findall(r"accuracy ([\d.]+), ([\d.]+) MB", printed)
    (exact, large), (rounded, small) = (map(float, row) for row in rows)
    assert exact > 0.97 and rounded >= exact - 0.01 and small < 0.26 * large
    assert "the same label to 450 of 450" in printed
