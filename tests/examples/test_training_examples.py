import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime

EXAMPLES = Path(__file__).parents[2] / "examples"


def final_figure(name, *arguments):
    """Run an example as a user would. Its last line ends in its result."""
    command = [sys.executable, EXAMPLES / name, *arguments]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert finished.returncode == 0, finished.stderr
    assert "CaptureWarning" not in finished.stderr
    return float(finished.stdout.split()[-1])


def test_authored_training():
    assert final_figure("authored_training.py") >= 0.97


def test_mnist():
    assert final_figure("mnist.py") >= 0.95


def test_gpt():
    # Knowing only the previous character, the best possible loss on this text is about 2.3.
    assert final_figure("gpt.py") < 2.0


def test_ppo_solves_cartpole_and_saves_onnx(tmp_path):
    assert final_figure("ppo_cartpole.py", "--output", tmp_path / "policy.onnx") >= 475
    falling = np.float32([[0, 0, -0.1, -1], [0, 0, 0.1, 1]])
    (logits,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(
        None, {"observation": falling}
    )
    assert logits.argmax(1).tolist() == [0, 1]


def test_sac_swings_the_pendulum_up():
    assert final_figure("sac_pendulum.py") > -250
