import re
import subprocess
import sys
from pathlib import Path

import onnx

from support.exporting import operators

EXAMPLE = Path(__file__).parents[2] / "examples" / "export_models.py"


def test_a_cnn_a_gpt_and_a_trained_policy_run_in_onnx_runtime(tmp_path):
    command = [sys.executable, EXAMPLE, "--folder", tmp_path]
    output = subprocess.check_output(command, text=True, timeout=600)
    errors = [float(text) for text in re.findall(r"relative error (\S+)", output)]
    assert len(errors) == 6 and max(errors) < 1e-5
    assert float(output.split()[-1]) >= 475
    assert operators(onnx.load(tmp_path / "policy.onnx")) == ["Gemm", "Tanh"] * 2 + ["Gemm"]
    gpt = operators(onnx.load(tmp_path / "gpt.onnx"))
    assert [gpt.count(name) for name in ("LayerNormalization", "Gelu", "Softmax")] == [5, 2, 2]
