"""Keep a Stable-Baselines3 PPO policy for CartPole-v1 learning, from its exported file alone.

The file is `model.policy` exported with `deterministic=True`, as Stable-Baselines3's guide does it.
It gives actions, values and log-probabilities, and the saved file gives the same three.
Needs `pip install gymnasium`, and tynx's `onnx` and `rl` extras; neither PyTorch nor SB3.
"""

import argparse

import gymnasium as gym
import onnx
from ppo_cartpole import train

import tynx
from tynx import Tensor, nn


class Output(nn.Module):
    def __init__(self, model: nn.Module, name: str) -> None:
        super().__init__()
        self.model, self.name = model, name

    def forward(self, observations: Tensor) -> Tensor:
        return self.model(observations)[self.name]


def logits_of(path: str) -> str:
    """The actions come from an ArgMax, which has no gradient. This is the layer before it."""
    for node in onnx.load(path).graph.node:
        if any(name.endswith("action_net.weight") for name in node.input):
            return node.output[0]
    raise SystemExit(f"expected a Stable-Baselines3 policy, but {path} has no action_net")


def evaluate(path: str, episodes: int = 20) -> float:
    session, environment, total = tynx.Session(path), gym.make("CartPole-v1"), 0.0
    for episode in range(episodes):
        observation, _ = environment.reset(seed=1000 + episode)
        ended = [False]
        while not any(ended):
            action = session.run(None, {session.inputs[0]: observation[None]})[0].item()
            observation, reward, *ended, _ = environment.step(action)
            total += float(reward)
    return total / episodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy")
    parser.add_argument("output")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    print(f"mean return before: {evaluate(args.policy):.1f}")
    tynx.manual_seed(args.seed)
    logits = logits_of(args.policy)
    model = tynx.load(args.policy, trainable="auto", batch="dynamic", expose=[logits])
    critic = nn.Sequential(Output(model, model.outputs[1]), nn.Flatten(0))
    # The file's critic learnt with Stable-Baselines3's discount, on unscaled rewards.
    train(Output(model, logits), args.seed, critic, gamma=0.99, reward_unit=1)
    model.save(args.output)
    print(f"mean return after: {evaluate(args.output):.1f}")


if __name__ == "__main__":
    main()
