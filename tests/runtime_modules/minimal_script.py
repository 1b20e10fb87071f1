"""The smallest script that uses the runtime. It imports runtime/, whereas the real scripts carry a copy."""

import dataclasses
from pathlib import Path

import numpy as np
import torch
import tyro
from torch import nn

from runtime.arguments import resolve_args, run_cli, validate_common_args
from runtime.devices import allocate_buffer, configure_torch, select_device
from runtime.env_builder import build_env
from runtime.envs import Adapter
from runtime.run import Run
from runtime.seeding import derive_seed, rng, seed_rngs

ALGORITHM = "minimal_script"
SCRIPT = {"name": ALGORITHM, "fixed_args": ["hidden_sizes", "buffer_size"], "format_1_args": {"gamma": 0.25}}
PRESETS = {"quick": {"batch_size": 128, "hidden_sizes": (4,), "gamma": 0.5}}


@dataclasses.dataclass(frozen=True, init=False)
class Args:
    gamma: float = 0.99  # discount factor γ
    learning_rate: float = 1e-2
    batch_size: int = 256
    hidden_sizes: tuple[int, ...] = (8,)
    buffer_size: int = 1000
    env_id: str = "Pendulum-v1"
    env_kwargs: str = "{}"
    max_episode_steps: int | None = None
    total_timesteps: int = 1000
    seed: int = 1
    device: str = "cpu"
    threads: int | None = None
    compile: tyro.conf.DisallowNone[bool | None] = None
    eval_every: int = 0
    eval_episodes: int = 1
    stop_at_return: float | None = None
    checkpoint_every: int = 0
    keep_snapshots: bool = False
    run_dir: str | Path | None = None
    resume: str | Path | None = None
    auto_resume: bool = False
    preset: str | None = None

    def __init__(self, **overrides):
        vars(self).update(resolve_args(Args, overrides, PRESETS, SCRIPT))


class Buffer:
    def __init__(self, capacity, width):
        self.storage = allocate_buffer(capacity, width)
        self.insert_count = 0

    def __len__(self):
        return min(self.insert_count, len(self.storage))

    def add(self, row):
        self.storage[self.insert_count % len(self.storage)] = row
        self.insert_count += 1


class Agent(nn.Module):
    """Its loss is arbitrary, but depends on the observations and on torch's RNG."""

    def __init__(self, args, obs_dim=3, action_dim=1):
        super().__init__()
        self.args = args
        self.obs_dim = obs_dim
        self.action_dim = action_dim
        self.actor = nn.Linear(obs_dim, action_dim)
        self.optimizer = torch.optim.Adam(self.actor.parameters(), args.learning_rate, fused=True)
        self.update_count = 0

    @torch.no_grad()
    def act(self, obs, explore=False):
        action = self.actor(torch.as_tensor(obs)).tanh().numpy()
        return np.clip(action + rng.normal(size=action.shape), -1, 1) if explore else action

    def update(self, obs):
        loss = (self.actor(obs) - torch.randn(())).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.update_count += 1
        return {"losses/actor": loss.detach()}


def make_env(args):
    return Adapter(build_env(args))


def train(args):
    validate_common_args(args)
    seed_rngs(args.seed)
    with configure_torch(args, select_device(args)), make_env(args) as env:
        agent = Agent(args, env.obs_dim, env.action_dim)
        buffer = Buffer(args.buffer_size, env.obs_dim)
        with Run(SCRIPT, args, agent=agent, buffers=[buffer], env=env, make_env=make_env) as run:
            obs = run.resume_episode()
            while run.should_continue():
                if obs is None:
                    obs, _ = env.reset(seed=derive_seed(args.seed, run.step))
                next_obs, _, terminated, truncated, info = env.step(agent.act(obs, explore=True))
                buffer.add(obs)
                obs = None if terminated or truncated else next_obs
                run.record_steps(1, info.get("episode_statistics"))
                if run.step % 4 == 0:
                    batch = buffer.storage[rng.randint(len(buffer), size=args.batch_size)]
                    run.record_metrics(agent.update(torch.from_numpy(batch)))
                if run.is_due(args.eval_every):
                    run.evaluate()
                if run.is_due(args.checkpoint_every):
                    run.save_checkpoint()
    return agent


if __name__ == "__main__":
    run_cli(Args, train)
