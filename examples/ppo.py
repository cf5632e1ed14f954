"""PPO on CartPole with dict observations. Needs the `examples` extra."""

import argparse

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical
from tqdm import trange

import treetensor_cy as ttorch

ENVS, STEPS, DISCOUNT, SMOOTHING = 8, 128, 0.99, 0.95


class Obs(ttorch.Schema):
    cart: torch.Tensor
    pole: torch.Tensor


class Step(ttorch.Schema):
    obs: Obs
    action: torch.Tensor
    log_prob: torch.Tensor
    value: torch.Tensor
    reward: torch.Tensor
    alive: torch.Tensor
    advantage: torch.Tensor | None = None


def make_env():
    pair = gym.spaces.Box(-np.inf, np.inf, (2,))
    return gym.wrappers.TransformObservation(
        gym.make("CartPole-v1"),
        lambda state: {"cart": state[:2], "pole": state[2:]},
        gym.spaces.Dict(cart=pair, pole=pair),
    )


def network(outputs):
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = network(2), network(1)

    def forward(self, obs):
        features = obs.cat_leaves(batch_dims=obs.cart.ndim - 1)
        return Categorical(logits=self.actor(features)), self.critic(features).squeeze(-1) * 10


@torch.no_grad()
def collect(envs, agent, obs, scores):
    """A rollout of shape (STEPS * ENVS, ...) with advantages, and the last observation."""
    steps = []
    for _ in range(STEPS):
        policy, value = agent(obs)
        action = policy.sample()
        next_obs, reward, fell, timed_out, info = envs.step(action.numpy())
        reward = reward.astype(np.float32)
        for env in np.flatnonzero(timed_out & ~fell):
            reward[env] += DISCOUNT * agent(Obs.from_dict(info["final_obs"][env]))[1]
        if "final_info" in info:
            scores += info["final_info"]["episode"]["r"][fell | timed_out].tolist()
        log_prob, alive = policy.log_prob(action), ~(fell | timed_out)
        steps.append(
            Step(obs=obs, action=action, log_prob=log_prob, value=value, reward=reward, alive=alive)
        )
        obs = Obs.from_dict(next_obs)

    rollout = ttorch.stack(steps)
    rollout.advantage = torch.zeros_like(rollout.value)
    advantage, next_value = 0, agent(obs)[1]
    for now in reversed(rollout.unbind()):
        future = now.alive * DISCOUNT * (next_value + SMOOTHING * advantage)
        advantage, next_value = now.advantage.copy_(now.reward + future - now.value), now.value
    return rollout.flatten(0, 1), obs


def improve(agent, optimizer, rollout):
    params = ttorch.from_module(agent)
    for _ in range(8):
        for batch in rollout.minibatches(256, shuffle=True):
            policy, value = agent(batch.obs)
            ratio = (policy.log_prob(batch.action) - batch.log_prob).exp()
            advantage = (batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8)
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
            error = (value - batch.value - batch.advantage).square().mean()
            optimizer.zero_grad()
            (0.01 * error - gain).backward()
            params.grad.mul_((0.5 / params.grad.norm(reduce=True)).clamp(max=1))
            optimizer.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=50)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    envs = gym.vector.SyncVectorEnv(
        [lambda: gym.wrappers.RecordEpisodeStatistics(make_env())] * ENVS,
        autoreset_mode=gym.vector.AutoresetMode.SAME_STEP,
    )
    agent, scores = Agent(), []
    optimizer = torch.optim.Adam(agent.parameters(), 1e-3)
    obs = Obs.from_dict(envs.reset(seed=0)[0])
    with trange(options.updates, unit="update") as progress:
        for _ in progress:
            rollout, obs = collect(envs, agent, obs, scores)
            improve(agent, optimizer, rollout)
            progress.set_postfix(score=f"{np.mean(scores[-20:]):.0f}")
    print(f"mean score: first {np.mean(scores[:20]):.0f} last {np.mean(scores[-20:]):.0f}")


if __name__ == "__main__":
    main()
