"""Swing up Pendulum-v1 with soft actor-critic, each update one captured call.

Needs `pip install gymnasium`, and tynx's `rl` extra. Random actions return about -1200.
"""

import argparse
import copy

import gymnasium as gym
import numpy as np

import tynx
from tynx import Tensor, nn
from tynx.distributions import Independent, TanhNormal
from tynx.nn import functional as F
from tynx_rl import soft_update

BATCH, WARM_UP, GAMMA, TAU, TEMPERATURE, TORQUE = 128, 600, 0.98, 0.02, 0.1, 2.0


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


class Actor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = mlp(3, 2)

    def forward(self, observations: Tensor) -> Independent:
        mean, log_scale = self.body(observations).chunk(2, dim=-1)
        return Independent(TanhNormal(mean, log_scale.clamp(-5, 2).exp(), -TORQUE, TORQUE), 1)


class Critics(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.twins = nn.ModuleList([mlp(4, 1), mlp(4, 1)])

    def forward(self, observations: Tensor, actions: Tensor) -> Tensor:
        both = tynx.cat([observations, actions], dim=-1)
        return tynx.cat([twin(both) for twin in self.twins], dim=-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    tynx.manual_seed(args.seed)
    actor, critics = Actor(), Critics()
    targets = copy.deepcopy(critics).requires_grad_(False)
    actor_optimizer = tynx.optim.Adam(actor.parameters(), lr=2e-3)
    critic_optimizer = tynx.optim.Adam(critics.parameters(), lr=3e-3)

    @tynx.compile(fullgraph=True)
    @tynx.no_grad()
    def act(observation: Tensor, explore: bool) -> Tensor:
        policy = actor(observation)
        return policy.sample() if explore else policy.mode

    def soft_value(judges: nn.Module, observations: Tensor) -> Tensor:
        policy = actor(observations)
        actions = policy.rsample()
        return judges(observations, actions).amin(-1) - TEMPERATURE * policy.log_prob(actions)

    @tynx.compile(fullgraph=True)
    def update(transitions: Tensor) -> None:
        observations, actions, rewards, following = transitions.split([3, 1, 1, 3], dim=1)
        with tynx.no_grad():  # Pendulum never terminates, so every step looks ahead.
            goal = rewards + GAMMA * soft_value(targets, following).unsqueeze(1)
        critic_optimizer.zero_grad()
        F.mse_loss(critics(observations, actions), goal.expand(-1, 2)).backward()
        critic_optimizer.step()
        actor_optimizer.zero_grad()
        (-soft_value(critics, observations).mean()).backward(inputs=list(actor.parameters()))
        actor_optimizer.step()
        soft_update(targets, critics, TAU)

    environment, random = gym.make("Pendulum-v1"), np.random.default_rng(args.seed)
    memory = np.empty((args.steps, 8), np.float32)
    observation, _ = environment.reset(seed=args.seed)
    for step in range(args.steps):
        action = act(tynx.from_numpy(observation[None]), explore=True).numpy()[0]
        following, reward, _, truncated, _ = environment.step(action)
        memory[step] = *observation, *action, reward, *following
        observation = environment.reset()[0] if truncated else following
        if step >= WARM_UP:
            update(tynx.from_numpy(memory[random.integers(step + 1, size=BATCH)]))
        if step % 1000 == 999:
            rewards = memory[step - 999 : step + 1, 4]
            print(f"{step + 1} steps: the last 5 episodes returned {rewards.sum() / 5:.0f}")

    total = 0.0
    for episode in range(20):
        observation, _ = environment.reset(seed=1000 + episode)
        truncated = False
        while not truncated:
            action = act(tynx.from_numpy(observation[None]), explore=False).numpy()[0]
            observation, reward, _, truncated, _ = environment.step(action)
            total += float(reward)
    print(f"mean return over 20 episodes: {total / 20:.1f}")


if __name__ == "__main__":
    main()
