import re
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch
from stable_baselines3 import PPO

EXAMPLE = Path(__file__).parents[3] / "examples" / "sb3_policy.py"


class Deterministic(torch.nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, observation):
        return self.policy(observation, deterministic=True)


@pytest.mark.filterwarnings("ignore")
def test_an_exported_policy_goes_on_learning(tmp_path):
    agent = PPO("MlpPolicy", "CartPole-v1", n_steps=256, seed=0, device="cpu").learn(256)
    paths = [tmp_path / "before.onnx", tmp_path / "after.onnx"]
    torch.onnx.export(Deterministic(agent.policy), (torch.zeros(1, 4),), paths[0], dynamo=False)
    done = subprocess.run([sys.executable, EXAMPLE, *paths], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.findall(r"mean return \w+: (\S+)", done.stdout))
    assert before < 250 and after > 400, done.stdout
    old, new = ([value.name for value in onnx.load(path).graph.output] for path in paths)
    assert old == new
