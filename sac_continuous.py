# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "gymnasium[mujoco]>=1.4,<2", "mujoco==3.11.0", "numpy>=2", "tensorboard>=2.18", "torch>=2.11",
#     "tqdm>=4.66", "tyro>=1.0.17,<2",
# ]
# ///
"""Soft Actor-Critic (SAC): TD3's twin critics, with a random actor that is paid for staying random.

Haarnoja et al. 2018, "Soft Actor-Critic Algorithms and Applications", https://arxiv.org/abs/1812.05905

    [1] y = r + γ (1 - terminated) (min_i Q'_i(s', a') - α log π(a'|s')),  a' ~ π(s')
    [2] critic loss = Σ_i mean (Q_i(s, a) - y)²
    [3] actor loss = mean(α log π(a|s) - min_i Q_i(s, a)),  a ~ π(s)
    [4] Q' ← (1 - τ) Q' + τ Q
    [5] a = tanh u,  u = μ + σ ε,  log π = Σ [ log N(u; μ, σ) - log(1 - tanh² u) ]
    [6] α loss = -log α · mean(log π + H)

    python sac_continuous.py --env-id HalfCheetah-v4

Shapes: B rows in a batch, O numbers in an observation, A in an action. Actions lie in [-1, 1].

Names that the algorithm uses but does not define, such as `make_env` and `Run`, are housekeeping at the end of the
file. `run.steps()` counts env steps, and between turns of the loop it logs, evaluates and saves.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import dataclasses
import errno
import functools
import importlib.util
import io
import itertools
import json
import logging
import math
import os
import random
import re
import shlex
import shutil
import signal
import sys
import threading
import time
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, cast

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclasses.dataclass(frozen=True, kw_only=True)
class Args:
    """Train SAC on a gymnasium env with bounded continuous actions."""

    gamma: float = 0.99  # discount γ
    tau: float = 0.005  # share τ of the online weights that a target takes at each update
    learning_rate: float = 1e-3  # Adam's step size
    batch_size: int = 256  # rows per gradient step
    hidden_sizes: tuple[int, ...] = (256, 256)  # layer widths of every network
    buffer_size: int = 1_000_000  # transitions kept for replay
    learning_starts: int = 5_000  # steps of random actions before the first update
    train_every: int = 1  # env steps between rounds of updates
    gradient_steps: int = 1  # updates per round
    exploration_noise: float = 0.0  # std of the noise added to actions while training
    policy_frequency: int = 1  # critic updates per actor update
    alpha: float = 0.2  # price α of entropy: its start value, or the fixed one
    autotune: bool = True  # learn α
    target_entropy: float | None = None  # entropy H that α steers towards; None is -A

    env_id: str = "HalfCheetah-v4"  # a gymnasium id, or module:Env-v0 for a file in the current folder
    env_kwargs: str = "{}"  # arguments of the env's constructor, as one JSON object
    max_episode_steps: int | None = None  # time limit of an episode; None is the env's own
    total_timesteps: int = 1_000_000  # env steps in all
    seed: int = 1  # seed of the weights, the noise and the episodes
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"  # auto is cuda if there is one, else cpu
    threads: int | None = None  # CPU threads; None is two, or one on a single core
    compile: bool = False  # compile the update, with CUDA graphs on a GPU
    eval_every: int = 10_000  # steps between evaluations; 0 evaluates only at the end
    eval_episodes: int = 10  # episodes per evaluation
    stop_at_return: float | None = None  # stop once an evaluation reaches this return
    checkpoint_every: int = 50_000  # steps between checkpoints; 0 saves only at the start and the end
    keep_snapshots: bool = False  # keep the agent of each evaluation, as policy_STEP.pt
    run_dir: str | Path | None = None  # folder for this run; None is a new one under runs/
    resume: str | Path | None = None  # run folder to continue; its settings replace the defaults
    preset: str | None = None  # settings that replace the defaults: quick


PRESETS: dict[str, dict[str, Any]] = {
    "quick": {  # a good score soon: larger steps, smaller networks and a delayed actor
        "tau": 0.02,
        "learning_rate": 3e-3,
        "batch_size": 128,
        "hidden_sizes": (128, 128),
        "policy_frequency": 2,
        "alpha": 0.1,
        "eval_every": 5_000,
    },
}


def mlp(inputs: int, hidden_sizes: tuple[int, ...], outputs: int, linear: Callable = nn.Linear) -> nn.Sequential:
    layers: list[nn.Module] = []
    for size in hidden_sizes:
        layers += [linear(inputs, size), nn.ReLU(inplace=True)]
        inputs = size
    return nn.Sequential(*layers, linear(inputs, outputs))


class StackedLinear(nn.Module):
    """`count` separate linear layers. One batched product runs them all, which is faster than a loop."""

    def __init__(self, inputs: int, outputs: int, count: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as in nn.Linear
        self.weight = nn.Parameter(torch.empty(count, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(count, 1, outputs).uniform_(-bound, bound))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, inputs, self.weight)  # (count, B, outputs)


def squashed_log_prob(u: Tensor, noise: Tensor, log_std: Tensor) -> Tensor:
    """[5] The log density of a = tanh u, where u = μ + σ · noise."""
    gaussian = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
    squash = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 - tanh² u), finite even where tanh u is 1
    return (gaussian - squash).sum(-1)  # (B,)


class Actor(nn.Module):
    """π(a|s): a Gaussian, squashed into [-1, 1]."""

    def __init__(self, obs_dim: int, action_dim: int, hidden_sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.net = mlp(obs_dim, hidden_sizes, 2 * action_dim)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.net(obs).chunk(2, dim=-1)
        log_std = log_std.clamp(-20, 2)
        noise = torch.randn_like(mean)
        u = mean + log_std.exp() * noise  # drawn this way, u passes gradients on to μ and σ
        return u.tanh(), squashed_log_prob(u, noise, log_std)  # (B, A), (B,)

    def greedy(self, obs: Tensor) -> Tensor:
        mean, _ = self.net(obs).chunk(2, dim=-1)
        return mean.tanh()  # (B, A)


class Critic(nn.Module):
    """Q_i(s, a): separate networks, so that their errors differ."""

    def __init__(self, obs_dim: int, action_dim: int, hidden_sizes: tuple[int, ...], count: int = 2) -> None:
        super().__init__()
        self.count = count
        self.nets = mlp(obs_dim + action_dim, hidden_sizes, 1, functools.partial(StackedLinear, count=count))

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        inputs = torch.cat([obs, action], dim=-1).expand(self.count, -1, -1)
        return self.nets(inputs).squeeze(-1)  # (count, B)


class Batch(NamedTuple):
    obs: Tensor  # (B, O)
    action: Tensor  # (B, A)
    reward: Tensor  # (B,)
    next_obs: Tensor  # (B, O)
    terminated: Tensor  # (B,), 1 where the task itself ended; a time limit leaves it 0


class ReplayBuffer:
    """The latest transitions, one to a row, so that a batch is a single gather."""

    def __init__(self, capacity: int, obs_dim: int, action_dim: int, device: torch.device) -> None:
        self.widths = [obs_dim, action_dim, 1, obs_dim, 1]
        self.rows = allocate(capacity, sum(self.widths))
        self.added = 0
        self.device = device

    def __len__(self) -> int:
        return min(self.added, len(self.rows))

    def add(self, obs: Array, action: Array, reward: float, next_obs: Array, terminated: bool) -> None:
        self.rows[self.added % len(self.rows)] = np.concatenate([obs, action, [reward], next_obs, [terminated]])
        self.added += 1

    def sample(self, batch_size: int) -> Batch:
        return self.gather(np.random.randint(len(self), size=batch_size))

    def gather(self, indices: Array) -> Batch:
        rows = torch.from_numpy(self.rows[indices]).to(self.device)
        obs, action, reward, next_obs, terminated = rows.split(self.widths, dim=1)
        return Batch(obs, action, reward.squeeze(1), next_obs, terminated.squeeze(1))


@torch.no_grad()
def td_target(actor: Actor, critic_target: Critic, batch: Batch, alpha: Tensor | float, gamma: float) -> Tensor:
    """[1] The reward now, plus the discounted value and entropy of what comes next."""
    next_action, log_prob = actor(batch.next_obs)
    next_value = critic_target(batch.next_obs, next_action).amin(0) - alpha * log_prob
    return batch.reward + gamma * (1 - batch.terminated) * next_value  # (B,)


def critic_loss(critic: Critic, batch: Batch, target: Tensor) -> tuple[Tensor, Tensor]:
    """[2] Each critic's squared distance from the target. Also gives the values, for the log."""
    value = critic(batch.obs, batch.action)  # (2, B)
    return (value - target).square().mean(-1).sum(), value.detach()


def actor_loss(actor: Actor, critic: Critic, obs: Tensor, alpha: Tensor | float) -> tuple[Tensor, Tensor]:
    """[3] Seek actions that both critics rate highly, and stay random. Also gives log π, for [6]."""
    action, log_prob = actor(obs)
    return (alpha * log_prob - critic(obs, action).amin(0)).mean(), log_prob


def alpha_loss(log_alpha: Tensor, log_prob: Tensor, target_entropy: float) -> Tensor:
    """[6] Raise α while the entropy, -log π, is under its target, and lower it while over."""
    return -log_alpha * (log_prob.detach() + target_entropy).mean()


@torch.no_grad()
def polyak(target: nn.Module, online: nn.Module, tau: float) -> None:
    """[4] Move each weight of the target a share τ of the way to the online network's."""
    # target += τ (online - target), for all the weights in one call
    torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), tau)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """One gradient step. Naming the inputs spares the gradients of every other network in the loss."""
    optimizer.zero_grad()
    loss.backward(inputs=[weight for group in optimizer.param_groups for weight in group["params"]])
    optimizer.step()


class Agent(nn.Module):
    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.args, self.obs_dim, self.action_dim = args, obs_dim, action_dim
        self.actor = Actor(obs_dim, action_dim, args.hidden_sizes)
        self.critic = Critic(obs_dim, action_dim, args.hidden_sizes)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.alpha or 1)))  # a fixed α may be 0
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), args.learning_rate, fused=True)
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), args.learning_rate, fused=True)
        self.alpha_optimizer = torch.optim.Adam([self.log_alpha], args.learning_rate, fused=True)
        self.critic_updates = 0

    @property
    def alpha(self) -> Tensor | float:
        return self.log_alpha.detach().exp() if self.args.autotune else self.args.alpha

    def forward(self, obs: Tensor) -> Tensor:
        """The action to take when not exploring."""
        return self.actor.greedy(obs)

    @torch.no_grad()
    def act(self, obs: Array, explore: bool = False) -> Array:
        inputs = as_input(obs, self)
        action = to_array(self.actor(inputs)[0] if explore else self(inputs))
        if explore:
            action += np.random.normal(0, self.args.exploration_noise, action.shape)
        return action.clip(-1, 1)

    def update(self, batch: Batch) -> Metrics:
        metrics = self.update_critic(batch)
        self.critic_updates += 1
        if self.critic_updates % self.args.policy_frequency == 0:
            metrics |= self.update_actor(batch)
        polyak(self.critic_target, self.critic, self.args.tau)
        return metrics

    def update_critic(self, batch: Batch) -> Metrics:
        target = td_target(self.actor, self.critic_target, batch, self.alpha, self.args.gamma)
        loss, value = critic_loss(self.critic, batch, target)
        descend(self.critic_optimizer, loss)
        return {"losses/critic": loss.detach(), "values/estimate": value.mean()}

    def update_actor(self, batch: Batch) -> Metrics:
        loss, log_prob = actor_loss(self.actor, self.critic, batch.obs, self.alpha)
        descend(self.actor_optimizer, loss)
        if self.args.autotune:
            target_entropy = -self.action_dim if self.args.target_entropy is None else self.args.target_entropy
            descend(self.alpha_optimizer, alpha_loss(self.log_alpha, log_prob, target_entropy))
        entropy = -log_prob.detach().mean()
        return {"losses/actor": loss.detach(), "policy/alpha": self.alpha, "policy/entropy": entropy}


def train(args: Args) -> Agent:
    device = prepare(args)
    env = make_env(args)
    agent = Agent(args, env.obs_dim, env.action_dim).to(device)
    buffer = ReplayBuffer(args.buffer_size, env.obs_dim, env.action_dim, device)

    with env, Run(args, agent, buffer) as run:
        episode_over = True
        for step in run.steps():
            if episode_over:
                obs, _ = env.reset(seed=run.env_seed())
            if step <= args.learning_starts:
                action = np.random.uniform(-1, 1, env.action_dim)
            else:
                action = agent.act(obs, explore=True)

            next_obs, reward, terminated, truncated, _ = env.step(action)
            buffer.add(obs, action, reward, next_obs, terminated)
            obs, episode_over = next_obs, terminated or truncated
            run.record_step(reward, episode_over)

            if step > args.learning_starts and step % args.train_every == 0:
                for _ in range(args.gradient_steps):
                    run.record(agent.update(buffer.sample(args.batch_size)))
    return agent


# ---------------------------- The algorithm ends here. The rest is housekeeping. ----------------------------

ALGORITHM = "sac_continuous"
FORMAT = 1  # of the .pt files in a run folder
Array = np.ndarray
Metrics = dict[str, Tensor | float]


class RunError(Exception):
    """A fault that the user can mend. The command line shows it without a traceback."""


def check_settings(args: Args) -> None:
    require(args, "at least 1", lambda x: x >= 1, "buffer_size train_every gradient_steps policy_frequency")
    require(args, "0 or more", lambda x: x >= 0, "learning_starts exploration_noise alpha")
    require(args, "above 0 and at most 1", lambda x: 0 < x <= 1, "tau")
    if args.autotune:
        require(args, "above 0 unless --no-autotune fixes it", lambda x: x > 0, "alpha")
    require_one_update(args, (args.learning_starts // args.train_every + 1) * args.train_every)


def require(args: Args, rule: str, holds: Callable[[Any], bool], names: str) -> None:
    for name in names.split():
        value = getattr(args, name)
        for number in value if isinstance(value, tuple) else [value]:
            if number is not None and not holds(number):
                raise RunError(f"{flag(name)} must be {rule}, not {number}.")


def require_one_update(args: Args, first_update: int) -> None:
    if args.total_timesteps < first_update:
        other_fix = ", or lower --learning-starts" if getattr(args, "learning_starts", 0) else ""
        raise RunError(
            f"--total-timesteps {args.total_timesteps} ends before the first update.\n"
            f"Raise it to at least {first_update}{other_fix}."
        )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def whole_number(text: str | float) -> int:
    """An int, also from 1e6 or 1_000_000."""
    if not float(text).is_integer():
        raise ValueError(f"{text} is not a whole number")
    return int(text) if str(text).isdigit() else int(float(text))


def init_args(args: Args, fill_in: Callable[..., None] = Args.__init__, **given: Any) -> None:
    """Args(...), where a resumed run and a preset replace the defaults, and what is given wins."""
    settings = {}
    if given.get("resume"):
        settings = load_file(run_folder(given["resume"]) / "checkpoint.pt")["args"]
        if not has_device(settings["device"]):
            settings["device"] = "auto"
    if preset := given.get("preset"):
        if preset not in PRESETS:
            raise RunError(f"There is no --preset {preset}. Choose from: {', '.join(PRESETS)}.")
        settings |= PRESETS[preset]
    settings |= given
    whole = {field.name for field in dataclasses.fields(args) if str(field.type).startswith("int")}
    for name, value in settings.items():
        value = np.asarray(value).tolist()  # NumPy numbers would save, and then fail to load
        if name in whole and value is not None:
            value = whole_number(value)
        settings[name] = tuple(value) if isinstance(value, list) else value
    fill_in(args, **settings)


Args.__init__ = init_args  # type: ignore[method-assign, assignment]


def parse_args(argv: list[str] | None = None) -> Args:
    first_pass = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    first_pass.add_argument("--resume", nargs="?")
    first_pass.add_argument("--preset", nargs="?")
    defaults = Args(**{name: value for name, value in vars(first_pass.parse_known_args(argv)[0]).items() if value})
    registry = tyro.constructors.ConstructorRegistry()
    as_int = tyro.constructors.PrimitiveConstructorSpec(
        1, "INT", lambda words: whole_number(words[0]), lambda x: isinstance(x, int), lambda x: [str(x)]
    )
    registry.primitive_rule(lambda info: as_int if info.type is int else None)
    try:
        with contextlib.redirect_stderr(io.StringIO()) as complaint:
            return tyro.cli(Args, args=argv, default=defaults, registry=registry)
    except SystemExit as stop:
        if not stop.code:
            raise
        cause = re.split("Argument helptext|For full helptext", complaint.getvalue())[0]
        words = re.sub(r"\x1b\[[0-9;]*m|╭.*|[─-╿]", " ", cause).split()  # tyro colours it and draws a box around it
        raise RunError(f"{' '.join(words)}\nRun with --help to see every flag.") from None


def has_device(name: str) -> bool:
    return {"cuda": torch.cuda.is_available, "mps": torch.mps.is_available}.get(name, lambda: True)()


def prepare(args: Args) -> torch.device:
    """Check the settings, set torch up, seed everything, and choose the device."""
    floats = " ".join(name for name, value in vars(args).items() if isinstance(value, float))
    require(args, "a finite number", math.isfinite, floats)
    require(args, "at least 1", lambda x: x >= 1, "batch_size hidden_sizes max_episode_steps threads eval_episodes")
    require(args, "0 or more", lambda x: x >= 0, "eval_every checkpoint_every")
    require(args, "from 0 to 4294967295", lambda x: 0 <= x < 2**32, "seed")
    require(args, "from 0 to 1", lambda x: 0 <= x <= 1, "gamma")
    require(args, "above 0", lambda x: x > 0, "learning_rate")
    check_settings(args)
    if not has_device(args.device):
        raise RunError(f"PyTorch finds no {args.device} device here. Use --device cpu.")
    tune_cpu(args)
    seed_everything(args.seed)
    return torch.device(("cuda" if has_device("cuda") else "cpu") if args.device == "auto" else args.device)


def tune_cpu(args: Args) -> None:
    torch.set_flush_denormal(True)  # Adam's averages for dead units sink below 1e-38, where arithmetic is slow
    warnings.filterwarnings("ignore", "The value of the smallest subnormal")  # older NumPy remarks on the line above
    torch.set_num_threads(args.threads or min(2, torch.get_num_threads()))
    torch.empty(30_000_000, dtype=torch.uint8)  # once it has freed a block this big, glibc keeps smaller ones
    # On AMD, oneDNN multiplies wide layers twice as fast as MKL, and allowing bf16 is the only way to ask for it.
    # It is kept only where the product still comes out in full float32.
    wide = min((args.batch_size, *args.hidden_sizes)) >= 256
    matmul: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    matmul.fp32_precision = "bf16" if wide and "AMD" in torch.cpu.get_capabilities()["cpu_name"] else "ieee"
    probe = torch.full((256, 256), 1 + 2**-20)
    if not torch.equal(probe @ torch.eye(256), probe):
        matmul.fp32_precision = "ieee"


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def derive_seed(*numbers: int) -> int:
    """A seed that shares no stream with its neighbours, as seed + 1 would in a vector env."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0] >> 1)


def random_states() -> dict[str, Any]:
    _, keys, *position = np.random.get_state()
    states = {"python": random.getstate(), "numpy": ("MT19937", np.asarray(keys).tolist(), *position)}
    gpu = {"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {}
    return states | gpu | {"torch": torch.get_rng_state()}


def set_random_states(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if "cuda" in states and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(states["cuda"])


def as_input(values: Array, agent: nn.Module) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float32, device=next(agent.parameters()).device)


def to_array(values: Tensor) -> Array:
    return values.numpy(force=True)


def allocate(capacity: int, width: int, setting: str = "--buffer-size") -> Array:
    """Rows for a buffer. The system lends memory as they fill, so a size that cannot fit is refused now."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if sys.platform != "win32" else sys.maxsize
    with contextlib.suppress(MemoryError):
        if 4 * capacity * width < memory:
            return np.zeros((capacity, width), np.float32)
    raise RunError(f"The buffer needs {4e-9 * capacity * width:,.1f} GB, more than fits. Lower {setting}.")


def compile_updates(agent: Agent) -> None:
    """Compile the update_* methods, so that the branches in `update` stay outside; or `update` if it is all."""
    on_gpu = next(agent.parameters()).is_cuda
    logging.getLogger("torch._dynamo.variables").setLevel(logging.ERROR)  # it remarks on every optimiser

    def compiled(method: Callable[..., Any]) -> Callable[..., Any]:
        fast = torch.compile(method, mode="reduce-overhead" if on_gpu else None)

        def call(*inputs: Any) -> Any:
            torch.compiler.cudagraph_mark_step_begin()  # a CUDA graph reuses its outputs' memory: copy them out
            return torch.utils._pytree.tree_map_only(Tensor, Tensor.clone, fast(*inputs))

        return call

    for name in [name for name in vars(Agent) if name.startswith("update_")] or ["update"]:
        setattr(agent, name, compiled(getattr(agent, name)))


def finite(name: str, values: Any) -> Any:
    if not (math.isfinite(values) if isinstance(values, float) else np.isfinite(values).all()):
        raise FloatingPointError(f"Non-finite {name}")
    return values


class Adapter(gym.Wrapper):
    """An env as the networks see it: flat float32 observations, actions in [-1, 1], all of them finite."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.box = cast(gym.spaces.Box, env.action_space)
        low, high = self.box.low.astype(float), self.box.high.astype(float)
        self.middle, self.radius = (high + low) / 2, (high - low) / 2
        self.obs_dim, self.action_dim = gym.spaces.flatdim(env.observation_space), low.size
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (self.obs_dim,))
        self.action_space = gym.spaces.Box(-1, 1, (self.action_dim,))

    def observation(self, obs: Any) -> Any:
        return finite("observation", np.array(gym.spaces.flatten(self.env.observation_space, obs), np.float32))

    def action(self, action: Array) -> Array:
        scaled = self.middle + self.radius * finite("action", np.asarray(action)).reshape(self.box.shape)
        return np.asarray(scaled.clip(self.box.low, self.box.high), self.box.dtype)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        return self.observation(obs), info

    def step(self, action: Array) -> tuple[Any, float, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self.env.step(self.action(action))
        reward = float(np.asarray(reward).item())
        return self.observation(obs), finite("reward", reward), bool(terminated), bool(truncated), info


def has_image(space: gym.Space) -> bool:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return any(map(has_image, space.values() if isinstance(space, gym.spaces.Dict) else space))
    shape = space.shape or ()
    return len(shape) >= 3 or (len(shape) == 2 and space.dtype == np.uint8)


def build_env(env_id: str, args: Args, **extra: Any) -> gym.Env:
    """gym.make, with a short message for each mistake that is not in the env's own code."""
    try:
        kwargs = {**json.loads(args.env_kwargs), **extra}
    except (ValueError, TypeError):
        raise RunError(f"""--env-kwargs needs a JSON object like '{{"g": 9.8}}', not {args.env_kwargs}""") from None
    module = env_id.rpartition(":")[0]
    if module and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    if ":" in env_id and not has_module(module):
        raise RunError(f"No module {module} here. For my_env.py in this folder, use --env-id my_env:Name-v0.")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is out of date")  # the published scores are for the v4 envs
            return gym.make(env_id, **{"max_episode_steps": args.max_episode_steps, **kwargs}, disable_env_checker=True)
    except (gym.error.Error, ImportError) as error:
        if module and not isinstance(error, gym.error.UnregisteredEnv | gym.error.DeprecatedEnv):
            raise
        cause = " ".join(str(error).split())
        raise RunError(f"{cause}\nCheck --env-id {args.env_id}; an env of your own is module:Name-v0.") from None
    except TypeError as error:
        if unknown := [name for name in kwargs if f"unexpected keyword argument '{name}'" in str(error)]:
            raise RunError(f"{args.env_id} takes no argument {unknown[0]!r}. Check --env-kwargs.") from None
        raise


def has_module(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except (ImportError, ValueError):  # from my_env.py:Name-v0 or ./my_env:Name-v0
        return False


def check_env(env: gym.Env, name: str) -> None:
    box = env.action_space
    if not isinstance(box, gym.spaces.Box) or not np.issubdtype(box.dtype, np.floating):
        raise RunError(f"{name} has discrete or nested actions. Choose an env whose actions are one float Box.")
    if np.abs([box.low, box.high]).max() >= np.finfo(np.float32).max:
        raise RunError(f"{name} has unbounded actions. Give its action Box a finite low and high.")
    if has_image(env.observation_space) or not env.observation_space.is_np_flattenable:
        raise RunError(f"{name} observes images, or inputs of no fixed size. Choose an env that observes vectors.")
    if env.spec is None or env.spec.max_episode_steps is None:
        raise RunError(f"{name} has no time limit, so an episode might never end. Set --max-episode-steps.")


def make_env(args: Args, **extra: Any) -> Adapter:
    env = build_env(args.env_id, args, **extra)
    check_env(env, args.env_id)
    return Adapter(env)


def evaluate(agent: Agent, env: Adapter, episodes: int, seed: int, give_up: threading.Event) -> dict[str, float]:
    """The mean scores of the greedy policy, or nothing if told to give up."""
    returns, successes = [], []
    for episode in range(episodes):
        obs, info = env.reset(seed=derive_seed(seed, episode, 0, 1))
        total, terminated, truncated = 0.0, False, False
        while not (terminated or truncated):
            if give_up.is_set():
                return {}
            obs, reward, terminated, truncated, info = env.step(agent.act(obs, explore=False))
            total += reward
        returns.append(total)
        successes.append(info.get("is_success", info.get("success")))
    scores = {"return": float(np.mean(returns))}
    if any(success is not None for success in successes):
        scores["success_rate"] = float(np.mean([bool(success) for success in successes]))
    return scores


def run_folder(path: str | Path) -> Path:
    path = Path(path).expanduser()
    if path.is_file() and path.name != "checkpoint.pt":
        raise RunError(f"{path} is a file. Name a run's folder: only its checkpoint.pt can be resumed.")
    return path.parent if path.is_file() else path


def new_folder(args: Args) -> Path:
    """Make the run's folder. One that holds anything is never reused."""
    if args.run_dir:
        folder = Path(args.run_dir).expanduser()
        if folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise RunError(f"{folder} is in use. Continue it with --resume, or choose another --run-dir.")
        folder.mkdir(parents=True, exist_ok=True)
        return folder
    name = f"{args.env_id[-60:]}_{Path(__file__).stem}_{args.seed}_{time.strftime('%Y%m%d-%H%M%S')}"
    folder = first_choice = Path("runs", re.sub(r"[^\w-]", "_", name))
    folder.parent.mkdir(exist_ok=True)
    for number in itertools.count(2):
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
        folder = Path(f"{first_choice}_{number}")
    return folder


def lock(folder: Path, cleanup: contextlib.ExitStack) -> None:
    """Keep a second process out, which would mix its checkpoints with ours. The lock dies with the process."""
    if sys.platform != "win32":
        import fcntl

        cleanup.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # some network drives have no locks
            if isinstance(error, BlockingIOError):
                raise RunError(f"Another process is training in {folder}. Stop it first.") from None


def open_folder(args: Args, step: int, cleanup: contextlib.ExitStack) -> Path:
    """The run's folder, with its settings and script. Resuming into another --run-dir forks the run."""
    source = run_folder(args.resume).resolve() if args.resume else None
    if args.resume and run_folder(args.run_dir or args.resume).resolve() == source:
        folder = run_folder(args.resume)
    else:
        folder = new_folder(args)
        for path in filter(Path.is_file, source.iterdir() if source else []):
            shutil.copy(path, folder)
    lock(folder, cleanup)
    (folder / "args.json").write_text(json.dumps(settings_of(args), indent=2) + "\n")
    script, kept = Path(__file__).read_bytes(), folder / Path(__file__).name
    if kept.exists() and kept.read_bytes() != script:
        kept.replace(kept.with_name(f"{kept.stem}_until_{step}.py"))
    if not kept.exists():
        kept.write_bytes(script)
    return folder


def settings_of(args: Args) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name not in ("run_dir", "resume")}


def save_file(path: Path, contents: dict[str, Any]) -> None:
    """Write beside the old file and swap, so that a crash or a full disk leaves the old one whole."""
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            torch.save({"format": FORMAT, "algorithm": ALGORITHM, **contents}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        partial.unlink(missing_ok=True)
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise RunError(
            f"Cannot write {path}: {cause}\nFree some space; --resume goes on from the last checkpoint."
        ) from None


def load_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise RunError(f"There is no {path}. Name the folder of a run.")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not look at the checksums
                raise ValueError
        contents = torch.load(path, map_location="cpu", weights_only=True)
        version, algorithm, settings = int(contents["format"]), contents["algorithm"], set(contents["args"])
    except Exception:
        raise RunError(f"{path} is damaged, or is not a saved run. Restore a copy, or start anew.") from None
    if version > FORMAT:
        raise RunError(f"{path} is in format {version}, and this script reads up to {FORMAT}. Upgrade it.")
    if algorithm != ALGORITHM:
        raise RunError(f"{path} was saved by {algorithm}.py. Open it with that script.")
    if unknown := settings - {field.name for field in dataclasses.fields(Args)}:
        raise RunError(f"{path} has a setting {flag(min(unknown))}. Open it with the script in its folder.")
    return contents


def load_weights(agent: Agent, saved: dict[str, Any]) -> None:
    shapes = [{name: value.shape for name, value in state.items()} for state in (agent.state_dict(), saved["agent"])]
    if shapes[0] != shapes[1] or (agent.obs_dim, agent.action_dim) != saved["sizes"]:
        raise RunError("The saved networks have other shapes than these. Keep the run's env, settings and script.")
    agent.load_state_dict(saved["agent"])


def load_agent(run_dir: str | Path, name: str = "policy.pt") -> Agent:
    """A run's agent, on the CPU. It acts in `make_env(agent.args)`."""
    path = Path(run_dir).expanduser()
    saved = load_file(path if path.is_file() else path / name)
    agent = Agent(Args(**saved["args"] | {"preset": None}), *saved["sizes"])  # the preset's values are saved
    load_weights(agent, saved)
    return agent


class Run:
    """All that surrounds the loop: the folder, curves, evaluations, checkpoints, signals and the terminal."""

    def __init__(self, args: Args, agent: Agent, *buffers: Any, stride: int = 1, block: int = 1) -> None:
        """A turn of the loop takes `stride` env steps, and the total is a whole number of `block` steps."""
        self.args, self.agent, self.stride = args, agent, stride
        self.buffers = [buffer for buffer in buffers if buffer is not None]
        self.total = round(args.total_timesteps / block) * block
        self.optimizers = {name: part for name, part in vars(agent).items() if isinstance(part, torch.optim.Optimizer)}
        self.step, self.evaluated_at, self.seconds = 0, 0, 0.0
        self.score, self.best_score, self.reached_return = math.nan, -math.inf, False
        self.returns, self.lengths = np.zeros(stride), np.zeros(stride)  # of the episodes under way
        self.unread: list[Metrics] = []
        self.unlogged: dict[str, list[float]] = defaultdict(list)
        self.interrupted, self.signal_number = threading.Event(), 0
        self.cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if self.args.resume:
            self.restore(load_file(run_folder(self.args.resume) / "checkpoint.pt"))
        if self.args.compile:
            compile_updates(self.agent)
        self.first_step, self.logged_at, self.started = self.step, self.step, time.perf_counter()
        with contextlib.ExitStack() as self.cleanup:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    self.cleanup.callback(signal.signal, number, signal.signal(number, self.on_signal))
            self.open()
            if not self.args.resume:
                self.save()
            self.cleanup = self.cleanup.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with contextlib.suppress(OSError):  # on a full disk, closing the curves fails too
            self.cleanup.close()
        if isinstance(error, FloatingPointError) and str(error).startswith("Non-finite"):
            fix = "Check the env" if re.search("observation|reward", str(error)) else "Try a lower --learning-rate"
            raise RunError(f"{error} at step {self.step:,}. {fix}.\nThe last checkpoint is untouched.") from None
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise RunError("The disk is full. Free some space; --resume goes on from the last checkpoint.") from None
        if error is None:
            self.sign_off()
            if self.signal_number:
                raise KeyboardInterrupt if self.signal_number == signal.SIGINT else SystemExit(128 + self.signal_number)

    def on_signal(self, number: int, frame: object) -> None:
        """The first signal ends the loop after this turn. A second Ctrl-C ends the process at once."""
        self.signal_number = number
        self.interrupted.set()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def open(self) -> None:
        args, states = self.args, random_states()
        self.eval_env = self.cleanup.enter_context(make_env(args))
        set_random_states(states)
        try:
            self.folder = open_folder(args, self.step, self.cleanup)
        except OSError as error:
            raise RunError(f"Cannot write the run's folder: {error}. Free some space or change --run-dir.") from None
        if (self.folder / "best.pt").exists():  # after a crash it can be newer than the checkpoint
            self.best_score = load_file(self.folder / "best.pt")["score"]
        self.writer = SummaryWriter(self.folder.resolve(), purge_step=self.step + 1 if self.step else 0, flush_secs=10)
        self.cleanup.callback(self.writer.close)
        device = next(self.agent.parameters()).device
        print(f"Training on {args.env_id} ({device}) from step {self.step:,}, in {self.folder}", flush=True)
        if self.total != args.total_timesteps:
            print(f"{args.total_timesteps:,} steps become {self.total:,}, the nearest whole rollout.", flush=True)
        style: dict[str, Any] = {"unit": "step", "miniters": 1, "smoothing": 0.05, "leave": False}
        self.bar = tqdm(total=self.total, initial=self.step, file=sys.stdout, disable=None, **style)  # terminals only
        self.cleanup.callback(self.bar.close)

    def env_seed(self, index: int = 0) -> int:
        """A seed that depends only on the step, so that a resumed run meets the same episodes."""
        return derive_seed(self.args.seed, self.step, index)

    def steps(self) -> Iterator[int]:
        """Count env steps from 1, and between turns log, evaluate and save whatever is due."""
        self.evaluate_if_due()
        while self.goes_on():
            before = self.step
            self.step += self.stride
            yield self.step
            self.read_metrics()
            if crossed(before, self.step, 1000) or self.step >= self.total:
                self.log_metrics()
            self.evaluate_if_due()
            if crossed(before, self.step, self.args.checkpoint_every) and self.step < self.total:
                self.save()
            self.bar.update(self.step - self.bar.n)
        self.log_metrics()
        self.save()

    def goes_on(self) -> bool:
        return self.step < self.total and not self.reached_return and not self.interrupted.is_set()

    def record(self, metrics: Metrics) -> None:
        self.unread.append(metrics)

    def record_step(self, reward: float | Array, episode_over: bool | Array) -> None:
        self.returns += reward
        self.lengths += 1
        for env in np.flatnonzero(episode_over):
            self.record_episode(self.returns[env], self.lengths[env], self.step - self.stride + env + 1)
            self.returns[env] = self.lengths[env] = 0

    def record_episode(self, total: float, length: float, step: Any) -> None:
        self.writer.add_scalar("charts/episodic_return", total, step)
        self.writer.add_scalar("charts/episodic_length", length, step)
        self.bar.set_postfix_str(f"return {total:.1f}", refresh=False)

    def read_metrics(self) -> None:
        """Read the turn's losses only now, when the next action must wait for the device anyway."""
        for metrics in self.unread:
            for tag, value in metrics.items():
                self.unlogged[tag].append(finite(f"loss ({tag})" if "loss" in tag else tag, float(value)))
        self.unread.clear()

    def log_metrics(self) -> None:
        if self.step > self.logged_at:
            seconds = time.perf_counter() - self.started
            self.writer.add_scalar("charts/SPS", (self.step - self.first_step) / seconds, self.step)
            self.writer.add_scalar("charts/seconds", self.seconds + seconds, self.step)
            for tag, values in self.unlogged.items():
                self.writer.add_scalar(tag, sum(values) / len(values), self.step)
            self.unlogged.clear()
            self.logged_at = self.step

    def evaluate_if_due(self) -> None:
        args = self.args
        if not (crossed(self.evaluated_at, self.step, args.eval_every) or self.evaluated_at < self.total <= self.step):
            return
        states = random_states()  # an env may draw from the global generators, which training must not notice
        scores = evaluate(self.agent, self.eval_env, args.eval_episodes, args.seed, self.interrupted)
        set_random_states(states)
        if not scores:
            return
        self.score, self.evaluated_at = scores["return"], self.step
        self.reached_return = args.stop_at_return is not None and self.score >= args.stop_at_return
        for name, score in scores.items():
            self.writer.add_scalar(f"eval/{name}", score, self.step)
        save_file(self.folder / "policy.pt", self.policy())
        if args.keep_snapshots:
            save_file(self.folder / f"policy_{self.step}.pt", self.policy())
        if self.score > self.best_score:
            self.best_score = self.score
            save_file(self.folder / "best.pt", self.policy())
        success = f"  success {scores['success_rate']:.0%}" if "success_rate" in scores else ""
        seconds = tqdm.format_interval(self.seconds + time.perf_counter() - self.started)
        tqdm.write(f"step {self.step:>9,}  {seconds:>7}  return {self.score:9.1f}{success}")
        sys.stdout.flush()

    def policy(self) -> dict[str, Any]:
        weights = {name: value.cpu() for name, value in self.agent.state_dict().items()}
        for name, value in weights.items():
            finite(f"weights ({name})", value.numpy())
        settings, sizes = settings_of(self.args), (self.agent.obs_dim, self.agent.action_dim)
        return {"args": settings, "sizes": sizes, "agent": weights, "step": self.step, "score": self.score}

    def own_state(self) -> Any:
        """What this process alone holds. from_numpy lets torch save the filled rows, uncopied, without the rest."""
        buffers = [(torch.from_numpy(buffer.rows[: len(buffer)]), numbers_of(buffer)) for buffer in self.buffers]
        return {"buffers": buffers, "random": random_states()}

    def restore_own_state(self, state: Any) -> None:
        for buffer, (rows, counters) in zip(self.buffers, state["buffers"], strict=True):
            buffer.rows[: len(rows)] = rows.numpy()
            vars(buffer).update(counters)
        set_random_states(state["random"])

    def save(self) -> None:
        self.writer.flush()
        checkpoint = self.policy() | {
            "optimizers": {name: optimizer.state_dict()["state"] for name, optimizer in self.optimizers.items()},
            "counters": numbers_of(self.agent),
            "process": self.own_state(),
            "evaluated_at": self.evaluated_at,
            "seconds": self.seconds + time.perf_counter() - self.started,
        }
        save_file(self.folder / "checkpoint.pt", checkpoint)
        save_file(self.folder / "policy.pt", self.policy())

    def restore(self, saved: dict[str, Any]) -> None:
        for name in ("hidden_sizes", "buffer_size", "num_envs", "num_steps", "per"):
            if (value := saved["args"].get(name)) != getattr(self.args, name, None):
                raise RunError(f"{flag(name)} sets a shape, and this run has {value}. Resume without that flag.")
        if self.args.total_timesteps < min(saved["step"], saved["args"]["total_timesteps"]):
            raise RunError(f"This run is already at step {saved['step']:,}. Raise --total-timesteps.")
        load_weights(self.agent, saved)
        for name, optimizer in self.optimizers.items():  # the moments only: the learning rate comes from the flags
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["optimizers"].get(name, {})})
        vars(self.agent).update(saved["counters"])
        self.restore_own_state(saved["process"])
        self.step, self.evaluated_at = saved["step"], saved["evaluated_at"]
        self.score, self.seconds = saved["score"], saved["seconds"]

    def launcher(self) -> list[str]:
        return ["python"]

    def sign_off(self) -> None:
        path = sys.argv[0] if __name__ == "__main__" else __file__
        script = ["-m", __spec__.name] if __name__ == "__main__" and __spec__ else [Path(path).as_posix()]
        resume = shlex.join([*self.launcher(), *script, "--resume", self.folder.as_posix()])
        if self.signal_number:
            print(f"\nSaved at step {self.step:,}. To continue:\n  {resume}", flush=True)
            return
        folder = shlex.quote(self.folder.as_posix())
        print(f"Return {self.score:.1f} at step {self.step:,} (best {self.best_score:.1f}). Run folder: {self.folder}")
        print(f"  curves:    tensorboard --logdir {folder}")
        print(f"  watch:     python -m labkit play {folder}")
        resume += " --stop-at-return None" if self.reached_return else ""
        print(f"  train on:  {resume} --total-timesteps {max(self.total, 2 * self.step)}", flush=True)


def crossed(before: int, after: int, every: int) -> bool:
    return every > 0 and before // every < after // every


def numbers_of(owner: object) -> dict[str, float]:
    """The counters of an agent or a buffer: each attribute that is a plain int or float."""
    return {name: value for name, value in vars(owner).items() if type(value) in (int, float)}


def main() -> None:
    try:
        train(parse_args())
    except RunError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
