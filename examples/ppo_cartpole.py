"""Train an ONNX policy on CartPole-v1 with captured PPO, and save it as ONNX again.

Needs `pip install gymnasium`, and tynx's `onnx` and `rl` extras.
"""

import argparse
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx

import tynx
from tynx import Tensor, nn
from tynx.distributions import Categorical
from tynx_rl import Rollout, RolloutBuffer, ppo_loss

ENVIRONMENTS, STEPS, EPOCHS, BATCH, ROUNDS = 8, 64, 10, 128, 200
SOLVED = 475


def untrained_policy() -> onnx.ModelProto:
    """Stands in for a file that another framework exported."""
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        policy (float[batch, 4] observation) => (float[batch, 2] logits) {
            a = Gemm(observation, w0, b0)
            b = Tanh(a)
            c = Gemm(b, w1, b1)
            d = Tanh(c)
            logits = Gemm(d, w2, b2)
        }""")
    for layer, (shape, gain) in enumerate([((4, 64), 1.4), ((64, 64), 1.4), ((64, 2), 0.01)]):
        weight = nn.init.orthogonal_(tynx.empty(shape), gain).numpy()
        for name, array in [("w", weight), ("b", np.zeros(shape[1], np.float32))]:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, f"{name}{layer}"))
    return model


def evaluate(path: Path, episodes: int) -> float:
    """The mean return of a saved policy's likeliest actions, from starts that it has not seen."""
    session, environment, total = tynx.Session(path), gym.make("CartPole-v1"), 0.0
    for episode in range(episodes):
        observation, _ = environment.reset(seed=1000 + episode)
        terminated = truncated = False
        while not (terminated or truncated):
            (logits,) = session.run(None, {session.inputs[0]: observation[None]})
            observation, reward, terminated, truncated, _ = environment.step(int(logits.argmax()))
            total += float(reward)
    return total / episodes


def train(
    policy: nn.Module,
    seed: int,
    critic: nn.Module | None = None,
    gamma: float = 0.98,
    reward_unit: float = 10,
) -> None:
    if critic is None:
        layers = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)
        critic = nn.Sequential(*layers, nn.Flatten(0))
    parameters = list(nn.ModuleList([policy, critic]).parameters())
    optimizer = tynx.optim.Adam(parameters, lr=1e-3, eps=1e-5)

    @tynx.compile(fullgraph=True)
    @tynx.no_grad()
    def act(observations: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        distribution = Categorical(logits=policy(observations))
        actions = distribution.sample()
        return actions, distribution.log_prob(actions), critic(observations)

    @tynx.compile(fullgraph=True)
    def update(batch: Rollout) -> None:
        log_probs = Categorical(logits=policy(batch.observations)).log_prob(batch.actions)
        values = critic(batch.observations)
        loss = ppo_loss(log_probs, batch.log_probs, batch.advantages, values, batch.returns)
        optimizer.zero_grad()
        loss.total.backward()
        nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()

    # Without automatic resets, a step shows an episode's last observation, which truncation needs.
    manual = {"autoreset_mode": gym.vector.AutoresetMode.DISABLED}
    environments = gym.make_vec("CartPole-v1", ENVIRONMENTS, "sync", vector_kwargs=manual)
    observations, _ = environments.reset(seed=seed)
    buffer = RolloutBuffer(gamma=gamma, lam=0.8)
    running, returns = np.zeros(ENVIRONMENTS), []
    for number in range(1, ROUNDS + 1):
        for _ in range(STEPS):
            actions, log_probs, values = act(tynx.from_numpy(observations))
            following, rewards, terminated, truncated, _ = environments.step(actions.numpy())
            final = act(tynx.from_numpy(following))[2] if truncated.any() else None
            outcome = rewards / reward_unit, terminated, truncated
            buffer.add(
                observations, actions, *outcome, value=values, log_prob=log_probs, final_value=final
            )
            observations, running = following, running + rewards
            if (ended := terminated | truncated).any():
                returns += running[ended].tolist()
                running[ended] = 0
                observations, _ = environments.reset(options={"reset_mask": ended})
        buffer.finish(act(tynx.from_numpy(observations))[2])
        for _ in range(EPOCHS):
            for batch in buffer.batches(BATCH):
                update(batch)
        recent = np.mean(returns[-20:])
        if number % 10 == 0 or recent >= SOLVED:
            print(f"{number * STEPS * ENVIRONMENTS} steps: the last episodes returned {recent:.0f}")
        if recent >= SOLVED:
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", help="an ONNX file from [batch, 4] observations to 2 logits")
    parser.add_argument("--output", type=Path, help="where to keep the trained policy")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    tynx.manual_seed(args.seed)
    policy = tynx.load(args.policy or untrained_policy(), trainable="auto")
    train(policy, args.seed)
    with tempfile.TemporaryDirectory() as folder:
        path = args.output or Path(folder, "policy.onnx")
        policy.save(path)
        print(f"mean return over 100 episodes: {evaluate(path, 100):.1f}")


if __name__ == "__main__":
    main()
