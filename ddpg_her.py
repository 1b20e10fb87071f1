# /// script
# requires-python = ">=3.14,<3.15"
# dependencies = [
#     "gymnasium[mujoco]>=1.4,<2", "mujoco==3.11.0", "numpy>=2.6", "tensorboard>=2.22", "torch>=2.16",
#     "tqdm>=4.70", "tyro>=1.0.17,<2", "gymnasium-robotics>=1.4.2,<2",
# ]
# ///
"""DDPG with Hindsight Experience Replay (HER): replay a failure as if what it did reach had been the goal.

Andrychowicz et al. 2017, "Hindsight Experience Replay", https://arxiv.org/abs/1707.01495
Plappert et al. 2018, for the settings and the Fetch tasks, https://arxiv.org/abs/1802.09464

    [1] y = clip(r + γ (1 - terminated) Q'(s', π'(s')),  min(r_min, 0) / (1 - γ),  max(r_max, 0) / (1 - γ))
    [2] critic loss = mean (Q(s, a) - y)²
    [3] actor loss = -mean Q(s, π(s)) + c · mean π(s)²
    [4] Q' ← (1 - τ) Q' + τ Q,  and likewise π',  once per cycle
    [5] in k of k + 1 rows, g ← a goal that was achieved;  then r and terminated are judged anew

    python ddpg_her.py --env-id FetchReach-v4 --total-timesteps 1e4
    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 ddpg_her.py --env-id FetchPush-v4

Shapes: T steps in an episode, B rows in a batch, G numbers in a goal, A in an action. The networks' s, of O numbers,
is the env's observation followed by the goal g. Actions lie in [-1, 1].

Names that the algorithm uses but does not define, such as `make_env`, `Run` and the NumPy generator `rng`, are
housekeeping at the end of the file. Leaving `with Run(...)` saves, and after the last step it also evaluates.
"""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

Array = np.ndarray
Metrics = dict[str, Tensor | float]


@dataclasses.dataclass(frozen=True, init=False)
class Args:
    """Train DDPG with hindsight on a gymnasium goal env with bounded continuous actions."""

    gamma: float = 0.98  # discount γ
    tau: float = 0.05  # share τ of the online weights that a target takes after each cycle
    learning_rate: float = 1e-3  # Adam's step size
    batch_size: int = 256  # rows per gradient step, on each rank
    hidden_sizes: tuple[int, ...] = (256, 256, 256)  # layer widths of every network
    buffer_size: int = 1_000_000  # transitions kept for replay, over all ranks
    strategy: Literal["future", "final", "episode", "random", "none"] = "future"  # where new goals come from
    replay_k: int = 4  # relabelled rows k for each row that keeps its goal
    episodes_per_cycle: int = 2  # episodes that each rank collects per cycle
    gradient_steps: int = 40  # updates per cycle
    exploration_noise: float = 0.2  # std of the noise added to actions while training
    random_action_share: float = 0.3  # share of training actions that are drawn uniformly instead
    action_l2: float = 1.0  # weight c of the penalty on large actions
    policy_frequency: int = 1  # critic updates per actor update
    normalize: bool = True  # learn alike in any units; off is the papers' scaling, made for metres and rewards of -1

    env_id: str = "FetchReach-v4"  # a gymnasium id, or module:Env-v0 for a file in the current folder
    env_kwargs: str = "{}"  # arguments of the env's constructor, as one JSON object
    max_episode_steps: int | None = None  # time limit of an episode; None is the env's own
    total_timesteps: int = 1_000_000  # env steps over all ranks; the last cycle is finished
    seed: int = 1  # seed of the weights, the noise and the episodes
    device: str = "auto"  # cpu, cuda, cuda:1 or mps; auto is cuda if that works, else cpu
    threads: int | None = None  # CPU threads; None is two, or one on a single core
    compile: tyro.conf.DisallowNone[bool | None] = None  # run each update as one graph; None does in long CPU runs
    eval_every: int = 10_000  # steps between evaluations; 0 evaluates only at the end
    eval_episodes: int = 30  # episodes per evaluation
    stop_at_return: float | None = None  # stop once an evaluation reaches this return
    checkpoint_every: int = 50_000  # steps between checkpoints; there is also one every five minutes
    keep_snapshots: bool = False  # keep the agent of each evaluation, as policy_STEP.pt
    run_dir: str | Path | None = None  # folder for this run; None is a new one under runs/
    resume: str | Path | None = None  # run folder to continue; its settings replace the defaults
    preset: str | None = None  # settings that replace the defaults: push

    def __init__(self, **given: Any) -> None:
        vars(self).update(choose_settings(Args, given, PRESETS, SCRIPT))  # what is given wins over a preset or a resume


PRESETS: dict[str, dict[str, Any]] = {
    "push": {"env_id": "FetchPush-v4", "episodes_per_cycle": 4},  # what FetchPush needs on a single rank
}


def mlp(inputs: int, hidden_sizes: tuple[int, ...], outputs: int, linear: Callable = nn.Linear) -> nn.Sequential:
    layers: list[nn.Module] = []
    for size in hidden_sizes:
        layers += [linear(inputs, size), nn.ReLU(inplace=True)]
        inputs = size
    return nn.Sequential(*layers, linear(inputs, outputs))


class Actor(nn.Module):
    """π(s): one action for each observation."""

    def __init__(self, obs_dim: int, action_dim: int, hidden_sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.net = mlp(obs_dim, hidden_sizes, action_dim)

    def forward(self, obs: Tensor) -> Tensor:
        return self.net(obs).tanh()  # (B, A)


class Critic(nn.Module):
    """Q(s, a): the discounted return of taking a in s, and following the actor from then on."""

    def __init__(self, obs_dim: int, action_dim: int, hidden_sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.net = mlp(obs_dim + action_dim, hidden_sizes, 1)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        inputs = torch.cat([obs, action], dim=-1)
        return self.net(inputs).squeeze(-1)  # (B,)


class Normalizer(nn.Module):
    """A running mean and std. They are buffers, so they are saved, evaluated and exported with the agent."""

    def __init__(self, shape: tuple[int, ...], min_std: float = 0.0, limit: float = 10.0) -> None:
        super().__init__()
        self.min_std, self.limit = min_std, limit
        self.mean, self.var = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.ones(shape))
        self.count = nn.Buffer(torch.tensor(0))

    @property
    def std(self) -> Tensor:
        return self.var.sqrt().clamp(min=self.min_std)

    def forward(self, values: Tensor) -> Tensor:
        std = self.std
        std = torch.where(std > 0, std, math.inf)  # a feature that has never moved becomes 0
        return ((values - self.mean) / std).clamp(-self.limit, self.limit)

    @torch.no_grad()
    def observe(self, rows: Tensor, min_share: float = 0.0) -> None:
        """Blend rows in. With no `min_share`, the statistics are those of all rows so far."""
        share = torch.div(len(rows), self.count.add_(len(rows))).clamp(min=min_share)
        offsets = rows - rows[0]  # exactly 0 for a constant feature, where a plain mean would be rounded
        shift, spread = rows[0] + offsets.mean(0) - self.mean, (offsets - offsets.mean(0)).square().mean(0)
        self.mean.add_(share * shift)
        self.var.copy_((1 - share) * self.var + share * spread + share * (1 - share) * shift**2)


class Batch(NamedTuple):
    obs: Tensor  # (B, O)
    action: Tensor  # (B, A)
    reward: Tensor  # (B,)
    next_obs: Tensor  # (B, O)
    terminated: Tensor  # (B,), 1 where the task itself ended; a time limit leaves it 0


class Episode(NamedTuple):
    observation: Array  # (T + 1, O - G)
    achieved_goal: Array  # (T + 1, G)
    desired_goal: Array  # (T + 1, G)
    action: Array  # (T, A)
    reward: Array  # (T,)
    failed: Array  # (T,), 1 where the task ended for a reason other than its goal, such as a fall


class HindsightBuffer:
    """Whole episodes, end to end in a ring. Each row knows how far its episode runs in both directions."""

    def __init__(self, capacity: int, args: Args, env: GoalAdapter, device: torch.device) -> None:
        size = env.obs_dim - env.goal_dim
        # observation, goal, action, next observation, next achieved goal, failed, steps before, steps after
        self.widths = [size, env.goal_dim, env.action_dim, size, env.goal_dim, 1, 1, 1]
        self.rows = allocate(capacity, sum(self.widths))
        self.added = 0
        self.args, self.env, self.device = args, env, device

    def __len__(self) -> int:
        return min(self.added, len(self.rows))

    def add(self, episode: Episode) -> None:
        observation, achieved, desired, action, _, failed = episode
        t = np.arange(len(action))
        columns = [observation[:-1], desired[:-1], action, observation[1:], achieved[1:], failed, t, t[::-1]]
        self.rows[(self.added + t) % len(self.rows)] = np.column_stack(columns)
        self.added += len(t)

    def read(self, indices: Array) -> list[Array]:
        """Indices count from the first row ever added, so that they keep their order when the ring wraps."""
        return np.split(self.rows[indices % len(self.rows)], np.cumsum(self.widths[:-1]), axis=1)

    def hindsight_goal(self, indices: Array) -> Array:
        """[5] For each row, the goal achieved by one of the transitions that the strategy allows."""
        oldest, newest = self.added - len(self), self.added - 1
        before, after = self.rows[indices % len(self.rows), -2:].T.astype(np.int64)
        start, end = np.maximum(indices - before, oldest), indices + after  # the ring may have eaten the start
        spans: dict = {
            "future": (indices, end),
            "final": (end, end),
            "episode": (start, end),
            "random": (oldest, newest),
        }
        first, last = spans[self.args.strategy]
        _, _, _, _, next_achieved, *_ = self.read(rng.randint(first, last + 1, len(indices)))
        return next_achieved  # (B, G)

    def sample(self, batch_size: int) -> Batch:
        indices = rng.randint(self.added - len(self), self.added, batch_size)
        observation, goal, action, next_observation, next_achieved, failed, _, _ = self.read(indices)
        if self.args.strategy != "none":
            relabel = rng.random((batch_size, 1)) < self.args.replay_k / (self.args.replay_k + 1)
            goal = np.where(relabel, self.hindsight_goal(indices), goal)
        reward = self.env.reward_for(next_achieved, goal)
        terminated = np.maximum(failed[:, 0], self.env.terminated_for(next_achieved, goal))
        columns = np.hstack([observation, goal]), action, reward, np.hstack([next_observation, goal]), terminated
        return Batch(*(torch.tensor(column, dtype=torch.float32, device=self.device) for column in columns))


@torch.no_grad()
def td_target(actor_target: Actor, critic_target: Critic, batch: Batch, gamma: float, reward_range: Tensor) -> Tensor:
    """[1] The reward now, plus the discounted value of what comes next, kept to what the rewards can add up to."""
    next_action = actor_target(batch.next_obs)
    next_value = critic_target(batch.next_obs, next_action)
    lowest, highest = reward_range / (1 - gamma)
    return (batch.reward + gamma * (1 - batch.terminated) * next_value).clamp(lowest, highest)  # (B,)


def critic_loss(critic: Critic, batch: Batch, target: Tensor) -> tuple[Tensor, Tensor]:
    """[2] The critic's squared distance from the target. Also gives the values, for the log."""
    value = critic(batch.obs, batch.action)  # (B,)
    return (value - target).square().mean(), value.detach()


def actor_loss(actor: Actor, critic: Critic, obs: Tensor, action_l2: float) -> Tensor:
    """[3] Seek actions that the critic rates highly. The penalty keeps tanh from saturating."""
    action = actor(obs)
    return -critic(obs, action).mean() + action_l2 * action.square().mean()


@torch.no_grad()
def polyak(target: nn.Module, online: nn.Module, tau: float) -> None:
    """[4] Move each weight of the target a share τ of the way to the online network's."""
    for old, new in zip(target.parameters(), online.parameters(), strict=True):
        old.lerp_(new, tau)  # old += τ (new - old)


def average_gradients(weights: list[Tensor]) -> None:
    """Give every rank the mean gradient, so that equal weights stay equal."""
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    total = torch.cat([gradient.flatten() for gradient in gradients])  # one message is faster than many
    dist.all_reduce(total)
    for gradient, part in zip(gradients, total.split([gradient.numel() for gradient in gradients]), strict=True):
        gradient.copy_(part.view_as(gradient) / rank_count())


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """One gradient step, for this optimiser's weights alone: other networks in the loss get no gradients."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights, materialize_grads=True), strict=True):
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        weight.grad.copy_(gradient)  # as zero_grad() and backward() would, in a form that torch.compile can follow
    if rank_count() > 1:
        average_gradients(weights)
    optimizer.step()


class Agent(nn.Module):
    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.args, self.obs_dim, self.action_dim = args, obs_dim, action_dim
        self.obs_norm = Normalizer((obs_dim,), min_std=0 if args.normalize else 0.01, limit=5)
        self.actor = Actor(obs_dim, action_dim, args.hidden_sizes)
        self.critic = Critic(obs_dim, action_dim, args.hidden_sizes)
        self.actor_target = copy.deepcopy(self.actor).requires_grad_(False)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), args.learning_rate, fused=True)
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), args.learning_rate, fused=True)
        self.reward_range = nn.Buffer(torch.zeros(2))  # min(r_min, 0) and max(r_max, 0) so far
        self.critic_updates = 0

    @property
    def reward_unit(self) -> Tensor | float:
        """The size of the largest reward so far. The critic counts in this unit, which is 1 for Fetch."""
        largest = self.reward_range.abs().max()
        return torch.where(largest > 0, largest, 1) if self.args.normalize else 1.0

    def clip(self, obs: Tensor) -> Tensor:
        return obs if self.args.normalize else obs.clamp(-200, 200)  # the papers' limit, in metres

    def forward(self, obs: Tensor) -> Tensor:
        """The action to take when not exploring."""
        self.actor.eval()  # matters once it has dropout or batch norm
        return self.actor(self.obs_norm(self.clip(obs)))

    @torch.no_grad()
    def act(self, obs: dict[str, Array], explore: bool = False) -> Array:
        inputs = np.concatenate([obs["observation"], obs["desired_goal"]], -1)
        rows = torch.as_tensor(np.atleast_2d(inputs), dtype=torch.float32, device=self.obs_norm.mean.device)
        action = self(rows).cpu().numpy().reshape(*np.shape(inputs)[:-1], -1)
        if explore and rng.random() < self.args.random_action_share:
            action[:] = rng.uniform(-1, 1, action.shape)
        elif explore:
            action += rng.normal(0, self.args.exploration_noise, action.shape)
        return action.clip(-1, 1)

    def observe(self, episode: Episode, env: GoalAdapter) -> None:
        """Take in the sizes of an episode's inputs and rewards, under its own goal and under those it achieved."""
        for goal in (episode.desired_goal, episode.achieved_goal):
            self.obs_norm.observe(self.clip(self.reward_range.new_tensor(np.hstack([episode.observation, goal]))))
            rewards = [*self.reward_range.tolist(), *env.reward_for(episode.achieved_goal, goal).tolist()]
            self.reward_range.copy_(torch.tensor([min(rewards), max(rewards)]))
        if self.args.normalize:  # a goal's coordinate that only trembles, as a block's height does, is not magnified
            goal_var = self.obs_norm.var[-env.goal_dim :]
            goal_var.clamp_(min=goal_var.median() / 100)

    def update(self, batch: Batch) -> Metrics:
        self.actor.train()
        obs, next_obs = self.obs_norm(self.clip(batch.obs)), self.obs_norm(self.clip(batch.next_obs))
        batch = batch._replace(obs=obs, reward=batch.reward / self.reward_unit, next_obs=next_obs)
        metrics = self.update_critic(batch)
        self.critic_updates += 1
        if self.critic_updates % self.args.policy_frequency == 0:
            metrics |= self.update_actor(batch)
        return metrics

    def update_critic(self, batch: Batch) -> Metrics:
        reward_range = self.reward_range / self.reward_unit
        target = td_target(self.actor_target, self.critic_target, batch, self.args.gamma, reward_range)
        loss, value = critic_loss(self.critic, batch, target)
        descend(self.critic_optimizer, loss)
        return {"losses/critic": loss.detach(), "values/estimate": value.mean() * self.reward_unit}

    def update_actor(self, batch: Batch) -> Metrics:
        loss = actor_loss(self.actor, self.critic, batch.obs, self.args.action_l2)
        descend(self.actor_optimizer, loss)
        return {"losses/actor": loss.detach()}

    def move_targets(self) -> None:
        polyak(self.actor_target, self.actor, self.args.tau)
        polyak(self.critic_target, self.critic, self.args.tau)


def collect_episode(env: GoalAdapter, agent: Agent, seed: int) -> Episode:
    obs, _ = env.reset(seed=seed)
    visited, actions, rewards, terminated, truncated = [obs], [], [], False, False
    while not (terminated or truncated):
        actions.append(agent.act(obs, explore=True))
        obs, reward, terminated, truncated, info = env.step(actions[-1])
        visited.append(obs)
        rewards.append(reward)
    observation, achieved, desired = (np.array([obs[key] for obs in visited]) for key in GOAL_KEYS)
    env.check_batches(achieved, desired)
    arrived = env.terminated_for(achieved[-1:], desired[-1:])[0] or info.get("is_success", info.get("success"))
    failed = np.zeros(len(actions))
    failed[-1] = terminated and not arrived
    return Episode(observation, achieved, desired, np.array(actions), np.array(rewards), failed)


def train(args: Args) -> Agent:
    device = prepare(args)
    check_settings(args)
    with make_env(args) as env, join_ranks(args, device):
        agent = Agent(args, env.obs_dim, env.action_dim).to(device)
        broadcast_weights(agent)
        buffer = HindsightBuffer(math.ceil(args.buffer_size / rank_count()), args, env, device)

        with run_on_all_ranks(args, agent, buffer, env) as run:
            run.compile(agent.forward, agent.update, after=10_000)
            while all(from_all_ranks(run.goes_on())):  # a turn is one cycle
                for index in range(args.episodes_per_cycle):
                    seed = derive_seed(args.seed, run.step, index * rank_count() + rank())
                    episode = collect_episode(env, agent, seed)
                    buffer.add(episode)
                    for each in from_all_ranks(episode):  # so that every rank has the same statistics
                        agent.observe(each, env)
                        run.count(len(each.reward), finished=(each.reward.sum(), len(each.reward)))

                for _ in range(args.gradient_steps):
                    run.record(agent.update(buffer.sample(args.batch_size)))
                agent.move_targets()

                if run.due(1000):
                    run.log()
                if run.due(args.eval_every):
                    run.evaluate()
                if run.due(args.checkpoint_every) or max(from_all_ranks(run.minutes_unsaved())) > 5:
                    run.save()
    return agent


# ---------------------------- The algorithm ends here. The rest is housekeeping. ----------------------------
# ruff: noqa: E402
import contextlib
import datetime
import importlib.util
import io
import itertools
from collections.abc import Iterator

import gymnasium as gym

ALGORITHM = "ddpg_her"
SCRIPT = {  # what the common block needs to know of this script
    "name": ALGORITHM,
    "fixed": ["hidden_sizes", "buffer_size", "normalize"],  # a resumed run must keep these
    "format_1": {"normalize": False},  # how the runs saved in format 1 were trained
}
GOAL_KEYS = ("observation", "achieved_goal", "desired_goal")


def check_settings(args: Args) -> None:
    require(args, "at least 1", lambda x: x >= 1, "buffer_size episodes_per_cycle gradient_steps policy_frequency")
    require(args, "0 or more", lambda x: x >= 0, "replay_k exploration_noise action_l2")
    require(args, "above 0 and at most 1", lambda x: 0 < x <= 1, "tau")
    require(args, "from 0 to 1", lambda x: 0 <= x <= 1, "random_action_share")
    require(args, "under 1", lambda x: x < 1, "gamma")


class GoalAdapter(gym.Wrapper):
    """A goal env, whose observations stay dicts, and which can judge any pair of goals."""

    def __init__(self, env: Any) -> None:
        spaces = env.observation_space
        self.raw: dict = {}  # the latest observation, before it is rounded to float32

        def keep(obs: Any) -> Any:
            self.raw = obs
            return tuple(map(obs.get, GOAL_KEYS)) if isinstance(obs, dict) else obs  # the Adapter refuses the rest

        in_order = gym.spaces.Tuple(spaces[key] for key in GOAL_KEYS)
        super().__init__(Adapter(gym.wrappers.TransformObservation(env, keep, in_order)))
        sizes = {key: gym.spaces.flatdim(spaces[key]) for key in GOAL_KEYS}
        self.observation_space = gym.spaces.Dict({key: gym.spaces.Box(-np.inf, np.inf, (sizes[key],)) for key in sizes})
        self.goal_shape, self.goal_dim = spaces["desired_goal"].shape, sizes["desired_goal"]
        self.obs_dim, self.action_dim = sizes["observation"] + self.goal_dim, self.get_wrapper_attr("action_dim")
        self.judge, self.task = env.unwrapped, self.get_wrapper_attr("as_task")
        self.takes_batches, self.largest_reward = True, 0.0

    def split(self, flat: Array) -> dict[str, Array]:
        size = self.goal_dim
        return dict(zip(GOAL_KEYS, (flat[: -2 * size], flat[-2 * size : -size], flat[-size:]), strict=True))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        return self.split(obs), info

    def step(self, action: Array) -> tuple[Any, float, bool, bool, dict]:
        old_goal = np.array(self.raw["desired_goal"])
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.check_reward(float(reward), np.asarray(self.raw["achieved_goal"]), self.raw["desired_goal"], old_goal)
        return self.split(obs), float(reward), terminated, truncated, info

    def check_reward(self, paid: float, achieved: Array, *goals: Array) -> None:
        """Replay learns from compute_reward, so it must give what was paid, to within a rounding of the goal."""
        self.largest_reward = max(self.largest_reward, abs(paid))
        for goal, nudge in itertools.product(goals, (0, 1e-4, -1e-4)):
            computed = self.reward_for_pair(achieved, goal + nudge * (goal - achieved))
            if math.isclose(computed, paid, rel_tol=1e-3, abs_tol=1e-4 * self.largest_reward):
                return
        raise RunError(
            f"At step {self.task.length} of an episode the env paid {paid:g}, but its compute_reward says "
            f"{self.reward_for_pair(achieved, goals[0]):g}.\nMake them agree, from the two goals alone: info is empty."
        )

    def reward_for_pair(self, achieved: Array, goal: Array) -> float:
        try:
            reward = self.judge.compute_reward(achieved, goal, {})
        except KeyError as key:
            raise RunError(f"The env's compute_reward reads info[{key}]. It should use the two goals alone.") from None
        if np.size(reward) != 1 or not np.isfinite(np.asarray(reward, float)).all():
            raise misfit("compute_reward", reward, "one finite reward for one pair of goals")
        return np.asarray(reward, float).item()

    def reward_for(self, achieved: Array, goal: Array) -> Array:
        achieved, goal = achieved.reshape(-1, *self.goal_shape), goal.reshape(-1, *self.goal_shape)
        if self.takes_batches:
            return np.asarray(self.judge.compute_reward(achieved, goal, {}), np.float32).reshape(len(goal))
        return np.array(list(map(self.reward_for_pair, achieved, goal, strict=True)), np.float32)

    def check_batches(self, achieved: Array, desired: Array) -> None:
        """Judge one pair at a time from now on, unless a batch of hits and misses gives the same rewards."""
        if self.takes_batches:
            rows = np.vstack([achieved] * 3), np.vstack([desired, achieved, achieved[::-1]])
            self.takes_batches = False
            singly = self.reward_for(*rows)
            self.takes_batches = True
            try:
                self.takes_batches = np.allclose(self.reward_for(*rows), singly, 1e-3, 1e-4 * np.abs(singly).max())
            except Exception:  # code that was written for one pair can fail in any way
                self.takes_batches = False

    def terminated_for(self, achieved: Array, goal: Array) -> Array:
        """One row at a time: given a batch, gymnasium-robotics answers with a single bool."""
        if not hasattr(self.judge, "compute_terminated"):
            return np.zeros(len(goal), np.float32)
        pairs = zip(achieved.reshape(-1, *self.goal_shape), goal.reshape(-1, *self.goal_shape), strict=True)
        return np.array([self.judge.compute_terminated(*pair, {}) for pair in pairs], np.float32).reshape(len(goal))


def make_env(args: Args, **extra: Any) -> GoalAdapter:
    if isinstance(args.env_id, str) and ":" not in args.env_id and args.env_id not in gym.registry:
        if not importlib.util.find_spec("gymnasium_robotics"):
            raise RunError(f"{args.env_id} is unknown. For Fetch and PointMaze: pip install gymnasium-robotics")
        with contextlib.redirect_stderr(io.StringIO()):  # it announces changes to tasks that are not in use
            importlib.import_module("gymnasium_robotics")
    env = build_env(args, **extra)  # wrappers of your own go around this
    spaces = getattr(env.observation_space, "spaces", {})
    if not all(key in spaces for key in GOAL_KEYS) or not hasattr(env.unwrapped, "compute_reward"):
        discrete = isinstance(env.action_space, gym.spaces.Discrete)
        raise RunError(
            f"The env has no goals: they take compute_reward and observations with {', '.join(GOAL_KEYS)}.\n"
            f"Train it with {'ppo_clip' if discrete else 'ddpg_continuous'}.py."
        )
    if not isinstance(spaces["desired_goal"], gym.spaces.Box):
        raise RunError("The env's goals are nested or discrete. Choose an env whose goal is one Box.")
    return GoalAdapter(env)


def load_agent(run_dir: str | Path, name: str = "policy.pt") -> Agent:
    """A run's agent, on the CPU. It acts in `make_env(agent.args)`."""
    saved = load_file(run_dir, name, SCRIPT)
    agent = Agent(Args(**saved["args"] | {"preset": None}), *saved["sizes"])  # the preset's values are saved
    load_weights(agent, saved)
    return agent.eval()


class RankFailed(Exception):
    """Another rank has failed, and is waiting to save with this one."""


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def rank_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


@contextlib.contextmanager
def join_ranks(args: Args, device: torch.device) -> Iterator[None]:
    """Meet the other processes that torchrun started, if there are any."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    if device.type == "cuda":
        if int(os.environ["LOCAL_RANK"]) >= torch.cuda.device_count() or device.index is not None:
            raise RunError("Each rank needs a GPU of its own. Lower --nproc-per-node, or use --device auto.")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=datetime.timedelta(minutes=10))  # the longest wait for a silent rank
    try:
        prepare(dataclasses.replace(args, seed=derive_seed(args.seed, rank(), 0, 2), device=device.type))  # own noise
        yield
        dist.barrier()  # a rank that exits while gloo's threads still hold its last tensors can abort
    finally:
        dist.destroy_process_group()


def broadcast_weights(agent: Agent) -> None:
    if rank_count() > 1:
        for value in agent.state_dict().values():
            dist.broadcast(value, src=0)


def from_all_ranks(value: Any) -> list[Any]:
    """Every rank's value. A rank that has failed sends None instead, which stops the others too."""
    values = [value] * rank_count()
    if rank_count() > 1:
        dist.all_gather_object(values, value)
    if value is not None and any(each is None for each in values):
        raise RankFailed
    return values


def to_first_rank(state: Any) -> list[Any]:
    """Every rank's buffer goes into the one checkpoint, so that they are saved all or none."""
    states = [state] * len(from_all_ranks(True))
    if rank_count() > 1:
        dist.gather_object(state, states if rank() == 0 else None, dst=0)
    return states


@contextlib.contextmanager
def run_on_all_ranks(args: Args, agent: Agent, buffer: HindsightBuffer, env: GoalAdapter) -> Iterator[Run]:
    """A Run whose ranks save together, also when one of them fails. Rank 0 alone logs, evaluates and writes."""
    cycle = rank_count() * args.episodes_per_cycle * (env.task.time_limit or 1)
    require(args, f"at least {cycle}, or the run ends before the first update", lambda x: x >= cycle, "total_timesteps")
    if args.resume and (saved := len(load_file(args.resume, "checkpoint.pt", SCRIPT)["process"])) != rank_count():
        raise RunError(f"This run has the buffers of {saved} ranks. Resume it on as many, not {rank_count()}.")
    here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    machines = "--standalone --local-addr 127.0.0.1" if here == rank_count() else "YOUR_MULTI_NODE_FLAGS"
    launcher = f"torchrun {machines} --nproc-per-node {here}" if rank_count() > 1 else "python"
    with Run(SCRIPT, args, agent, [buffer], env, make_env, 1, rank(), to_first_rank, launcher) as run:
        try:
            yield run
        except RankFailed:
            raise RunError("Another rank has failed.") from None
        except BaseException:
            from_all_ranks(None)
            raise


# The common block starts here. It is the same text in every script.
# ruff: noqa: E402, F811
import argparse
import contextlib
import dataclasses
import functools
import importlib
import inspect
import json
import linecache
import logging
import math
import os
import random
import re
import shlex
import shutil
import signal
import sys
import time
import warnings
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

FORMAT = 2  # of the .pt files in a run folder
rng = np.random.RandomState()  # the agent's own generator, since an env may reseed NumPy's global one


# ---- Settings
class RunError(ValueError):
    """A mistake that the user can fix. The command line shows it without a traceback."""


def whole_number(text: str | float) -> int:
    if not float(text).is_integer():  # 1e6 and 1_000_000 pass
        raise RunError(f"{text} is not a whole number")
    return int(float(text))


def plain(value: Any) -> Any:
    """For JSON: an env's class or factory becomes its name, NumPy's numbers Python's, and a path text."""
    if callable(value):
        return f"{value.__module__}:{getattr(value, '__name__', 'factory')}"
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def choose_settings(kind: Any, given: dict, presets: dict, script: dict) -> dict[str, Any]:
    """The defaults of the dataclass `kind`, under a resumed run's settings, under a preset, under what is given."""
    fields = {field.name: field for field in dataclasses.fields(kind)}
    saved = load_file(given["resume"], "checkpoint.pt", script)["args"] if given.get("resume") else {}
    if saved and not device_works(saved["device"]):
        saved["device"] = "auto"
    preset = given.get("preset") if given.get("preset") != saved.get("preset") else None
    if preset and preset not in presets:
        raise RunError(f"There is no --preset {preset}. Choose from: {', '.join(presets)}.")
    settings = {name: f.default_factory() if callable(f.default_factory) else f.default for name, f in fields.items()}
    converters: dict[str, Callable] = {"int": whole_number, "float": float, "tuple": tuple, "Path": Path}
    for name, value in (saved | presets.get(preset, {}) | given).items():
        if name not in fields:
            raise RunError(f"There is no setting {name}. Open a run that has it with the script in its folder.")
        convert = converters.get(re.split(r"\W", str(fields[name].type))[0])
        settings[name] = convert(value) if convert and value is not None else value
        if saved and name in script["fixed"] and not np.array_equal(value, saved[name]):
            flag = name.replace("_", "-") if name in given else f"preset {preset}"
            raise RunError(f"This run's {name}, {saved[name]}, shapes what was saved. Resume without --{flag}.")
    return settings


def read_flags(kind: Any, argv: list[str] | None = None) -> Any:
    first_pass = argparse.ArgumentParser(add_help=False, allow_abbrev=False)  # for the flags that change the defaults
    first_pass.add_argument("--resume", nargs="?")
    first_pass.add_argument("--preset", nargs="?")
    defaults = kind(**{name: value for name, value in vars(first_pass.parse_known_args(argv)[0]).items() if value})
    registry, spec = tyro.constructors.ConstructorRegistry(), tyro.constructors.PrimitiveConstructorSpec
    as_int = spec(1, "INT", lambda words: whole_number(words[0]), lambda x: isinstance(x, int), lambda x: [str(x)])
    registry.primitive_rule(lambda info: as_int if info.type is int else None)
    return tyro.cli(kind, args=argv, default=defaults, registry=registry)


def require(args: Any, rule: str, holds: Callable[[Any], bool], names: str) -> None:
    for name in names.split():
        for number in np.ravel(getattr(args, name)).tolist():
            if number is not None and not holds(number):
                raise RunError(f"--{name.replace('_', '-')} must be {rule}, not {number}.")


def command_line(parse: Callable, train: Callable) -> None:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # Windows' code pages have no γ
    try:
        train(parse())
    except RunError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


# ---- Hardware and random numbers
def prepare(args: Any) -> torch.device:
    """Check the settings that every script has, set torch up, seed everything, and choose the device."""
    require(args, "a finite number", math.isfinite, " ".join(k for k, v in vars(args).items() if isinstance(v, float)))
    require(args, "above 0", lambda x: x > 0, "learning_rate max_episode_steps eval_episodes")
    require(args, "from 0 to 1", lambda x: 0 <= x <= 1, "gamma")
    require(args, "from 1 to 4096", lambda x: 1 <= x <= 4096, "hidden_sizes threads")
    require(args, "from 1 to 262144", lambda x: 1 <= x <= 2**18, "batch_size")
    require(args, "from 0 to 4294967295", lambda x: 0 <= x < 2**32, "seed eval_every checkpoint_every")
    torch.set_num_threads(args.threads or min(2, torch.get_num_threads()))
    torch.set_flush_denormal(True)  # Adam's averages for dead units sink below 1e-38, where arithmetic is slow
    # On AMD, oneDNN multiplies wide layers faster than MKL, and allowing bf16 is the only way to ask for it.
    wide, probe = min((args.batch_size, *args.hidden_sizes)) >= 256, torch.full((256, 256), 1 + 2**-20)
    matmul: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    matmul.fp32_precision = "bf16" if wide and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "") else "ieee"
    if not torch.equal(probe @ torch.eye(256), probe):  # keep it only where products stay in full float32
        matmul.fp32_precision = "ieee"
    for set_seed in (random.seed, np.random.seed, rng.seed, torch.manual_seed):
        set_seed(args.seed)

    if (name := args.device) == "auto":
        usable = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)) and device_works("cuda")
        if torch.cuda.is_available() and not usable:
            print("Using the CPU: this PyTorch has no kernels for the GPU, or there are more ranks than GPUs.")
        name = "cuda" if usable else "cpu"
    elif not device_works(name):
        raise RunError(f"PyTorch finds no {name} device that works here. Use --device cpu.")
    if name.startswith("cuda:"):
        torch.cuda.set_device(name)
    if name.startswith("cuda"):  # CUDA may add numbers in any order, and the same seed would then give another curve
        torch.use_deterministic_algorithms(True, warn_only=True)
    return torch.device(name)


def device_works(name: str) -> bool:
    with contextlib.suppress(Exception):  # each kind of device fails in its own way
        return torch.ones(1, device=name).exp().item() > 0
    return False


def allocate(capacity: int, width: int, setting: str = "--buffer-size") -> np.ndarray:
    """Rows for a buffer. The system lends memory as they fill, so a size that cannot fit is refused now."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if sys.platform != "win32" else sys.maxsize
    with contextlib.suppress(MemoryError):
        if 4 * capacity * width < memory:
            return np.zeros((capacity, width), np.float32)
    raise RunError(f"The buffer needs {4e-9 * capacity * width:,.1f} GB, more than fits. Lower {setting}.")


def derive_seed(*numbers: int) -> int:
    """A seed that shares no stream with its neighbours, as seed + 1 would in a vector env."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0] >> 1)


def random_states() -> dict[str, Any]:
    states = json.loads(json.dumps({"numpy": np.random.get_state(), "agent": rng.get_state()}, default=plain))
    gpu = {"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {}
    return states | gpu | {"python": random.getstate(), "torch": torch.get_rng_state()}


def set_random_states(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    rng.set_state(states.get("agent", states["numpy"]))  # in format 1 they were one
    torch.set_rng_state(states["torch"])
    if "cuda" in states and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(states["cuda"])


def call_env(method: Callable, *inputs: Any, **named: Any) -> Any:
    """Build or reset an env. It may draw from torch's generator, or reseed it, and the agent will not notice."""
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        torch.default_generator.manual_seed(np.random.randint(2**31))
        return method(*inputs, **named)


def one_graph_each(methods: tuple, agent: Any, undo: contextlib.ExitStack) -> list[Callable]:
    """Compile losses, gradients and optimiser steps together. torch's guards notice any value that then changes."""
    for optimizer in attributes(agent, torch.optim.Optimizer).values():
        step = optimizer.profile_hook_step(torch.no_grad()(inspect.unwrap(type(optimizer).step)))
        optimizer.step = functools.partial(step, optimizer)  # the same step, less a decorator that would end the graph
        for group in optimizer.param_groups:
            undo.callback(group.update, fused=group.get("fused"), foreach=group.get("foreach"))
            group.update(fused=False, foreach=False)  # the compiler does the fusing
            for weight in group["params"]:
                weight.grad = torch.zeros_like(weight)
    compiler: Any = torch.compiler
    compiler.reset()
    torch._logging.set_logs(dynamo=logging.ERROR)
    logging.getLogger("torch._inductor.scheduler").disabled = True  # it prints pages when there is no C++ compiler
    counters = ",".join(rf".*\.{name}$" for name in attributes(agent, int, float) if not name.endswith("_dim"))
    undo.enter_context(compiler.config.patch(dynamic_sources=counters))  # or each count would need a graph of its own
    undo.enter_context(torch._dynamo.config.patch(trace_autograd_ops=True, allow_unspec_int_on_nn_module=True))
    options: dict = {"cpp_wrapper": True, "fallback_random": True, "cpp.vec_isa_ok": True, "size_asserts": False}
    options["realize_opcount_threshold"] = 5  # or Adam's bias corrections are worked out anew for every few weights
    return [torch.compile(method, fullgraph=True, options=options) for method in methods]


def why_uncompiled(error: Any) -> str:
    if isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit):
        return "a value that is part of the graph keeps changing. Hold it in a tensor."
    if isinstance(error, torch._dynamo.exc.BackendCompilerFailed):
        tools = "g++ and python3-dev on Linux, xcode-select --install on macOS, Visual Studio's C++ on Windows"
        return f"install a C++ compiler ({tools}). PyTorch says: {str(error.inner_exception).splitlines()[0]}"
    ours = [frame for frame in getattr(error, "real_stack", None) or [] if "site-packages" not in frame.filename]
    return f"line {ours[-1].lineno} cannot be in one graph: {ours[-1].line}" if ours else str(error).splitlines()[0]


# ---- The env
def misfit(method: str, gave: Any, should: str) -> RunError:
    what = f"{len(gave)} values" if isinstance(gave, tuple) else f"shape {gave.shape}" if hasattr(gave, "shape") else ""
    gave = " ".join(f"{what} {gave}".split())[:120]
    return RunError(f"The env's {method} gave {gave}.\nIt should give {should}.")


class Task(gym.Wrapper):
    """The env under any wrappers of yours. It checks the API, keeps the time limit, and adds up the true return."""

    def __init__(self, env: gym.Env, time_limit: int | None) -> None:
        super().__init__(env)
        self.as_task, self.time_limit, self.total, self.length = self, time_limit, 0.0, 0
        takes = inspect.getfullargspec(env.unwrapped.reset)
        if not (takes.varkw or {"seed", "options"} <= {*takes.args, *takes.kwonlyargs}):
            raise RunError(f"The env's reset takes {takes.args + takes.kwonlyargs}. It should take seed and options.")

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        self.total, self.length = 0.0, 0
        match result := call_env(self.env.reset, seed=seed, options=options):
            case (obs, dict() | None as info):
                return obs, info or {}
        raise misfit("reset", result, "2 values: (observation, info)")

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        result = self.env.step(action)
        try:
            obs, reward, terminated, truncated, info = result
            reward, terminated, info = np.asarray(reward, float).item(), bool(terminated), {**(info or {})}
        except TypeError, ValueError:
            raise misfit("step", result, "5 values: (observation, one reward, terminated, truncated, info)") from None
        self.total, self.length = self.total + reward, self.length + 1
        if self.time_limit is None and self.length > 100_000:
            raise RunError("An episode has lasted 100,000 steps, and may never end. Set --max-episode-steps.")
        return obs, reward, terminated, truncated or self.length == self.time_limit, info


def parts_of(space: Any, obs: Any) -> list[Any]:
    """The arrays in an observation, in the order of gymnasium's `flatten`, which would cut an int Box's fractions."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        keys: Any = space.keys() if isinstance(space, gym.spaces.Dict) else range(len(space))
        return [part for key in keys for part in parts_of(space[key], obs[key])]
    return [obs if isinstance(space, gym.spaces.Box) else gym.spaces.flatten(space, obs)]


class Adapter(gym.Wrapper):
    """An env as the networks see it: flat float32 observations, actions in [-1, 1], all of them finite."""

    def __init__(self, env: Any, allow_discrete: bool = False) -> None:
        super().__init__(env if env.has_wrapper_attr("as_task") else Task(env, None))
        self.task, self.box, self.space = self.get_wrapper_attr("as_task"), env.action_space, env.observation_space
        self.discrete = isinstance(self.box, gym.spaces.Discrete)
        if self.discrete and allow_discrete:  # the networks number the choices from 0
            self.action_dim, self.action_space = int(self.box.n), gym.spaces.Discrete(self.box.n)
        elif isinstance(self.box, gym.spaces.Box) and np.issubdtype(self.box.dtype, np.floating):
            low, high = self.box.low.astype(float), self.box.high.astype(float)
            if np.abs([low, high]).max() >= np.finfo(np.float32).max:
                raise RunError("The env has unbounded actions. Give its action Box a finite low and high.")
            self.middle, self.radius = (high + low) / 2, (high - low) / 2
            self.action_dim, self.action_space = low.size, gym.spaces.Box(-1, 1, (low.size,))
        else:
            advice = "Train it with ppo_clip.py" if self.discrete else "Make them one float Box, or one Discrete"
            raise RunError(f"The env has discrete or nested actions. {advice}.")
        parts = parts_of(self.space, self.space.sample()) if self.space.is_np_flattenable else []
        if not parts or any(part.ndim >= (2 if part.dtype == np.uint8 else 3) for part in parts):
            raise RunError("The env observes images, or inputs of no fixed size. Choose an env that observes vectors.")
        self.obs_dim = gym.spaces.flatdim(self.space)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (self.obs_dim,))

    def observation(self, obs: Any, method: str) -> np.ndarray:
        with contextlib.suppress(TypeError, ValueError, LookupError):
            flat = np.concatenate(parts_of(self.space, obs), axis=None, dtype=np.float32)
            if len(flat) == self.obs_dim and np.isfinite(flat).all():
                return flat
        raise misfit(method, obs, f"a finite observation that fits its observation_space, {self.space}")

    def action(self, action: np.ndarray) -> Any:
        if self.discrete:
            return int(self.box.start + action)
        if not np.isfinite(action).all():
            raise RunError("The agent chose a non-finite action.")
        scaled = self.middle + self.radius * np.reshape(action, self.box.shape)
        return np.asarray(np.clip(scaled, self.box.low, self.box.high), self.box.dtype)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        return self.observation(obs, "reset"), info

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self.env.step(self.action(action))
        if not math.isfinite(reward):
            raise misfit("step", f"the reward {reward}", "a finite one")
        if terminated or truncated:
            info["task_episode"] = self.task.total, self.task.length
        return self.observation(obs, "step"), float(reward), bool(terminated), bool(truncated), info


def build_env(args: Any, **extra: Any) -> Task:
    """The env of `env_id`: a gymnasium id, module:Name-v0, module:Class, or from Python a class or a factory."""
    try:
        kwargs = {**(json.loads(args.env_kwargs) if isinstance(args.env_kwargs, str) else args.env_kwargs), **extra}
    except ValueError, TypeError:
        raise RunError(f"""--env-kwargs needs a JSON object like '{{"g": 9.8}}', not {args.env_kwargs}""") from None
    time_limit, maker = kwargs.pop("max_episode_steps", args.max_episode_steps), args.env_id
    warnings.filterwarnings("ignore", ".*is out of date")  # the published scores are for the v4 envs
    try:
        if isinstance(maker, str) and ":" in maker:
            sys.path[:0] = {os.getcwd()} - set(sys.path)
            found = getattr(importlib.import_module(maker.split(":")[0]), maker.split(":")[1], None)
            maker = found if inspect.isclass(found) and issubclass(found, gym.Env) else maker
        if callable(maker):
            return Task(call_env(maker, **kwargs), time_limit)
        env = call_env(gym.make, maker, max_episode_steps=-1, disable_env_checker=True, **kwargs)
        return Task(env, time_limit or gym.spec(env.unwrapped.spec.id).max_episode_steps)
    except (gym.error.Error, ImportError, TypeError) as error:
        origin = inspect.getinnerframes((error.__cause__ or error).__traceback__)[-1].frame  # type: ignore[arg-type]
        if origin.f_globals is not globals() and not re.match("gymnasium|importlib", origin.f_globals["__name__"]):
            raise  # a bug in the env's own code keeps its traceback
        hint = "Check --env-id and --env-kwargs. For Name-v0 in my_env.py, use --env-id my_env:Name-v0."
        raise RunError(f"Cannot make {plain(args.env_id)}: {' '.join(str(error).split())}\n{hint}") from None


# ---- The run folder
def save_file(path: Path, contents: str | dict[str, Any]) -> None:
    """Write beside the old file and swap, so that a crash or a full disk leaves the old one whole."""
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            file.write(contents.encode()) if isinstance(contents, str) else torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        for _ in range(100):  # Windows refuses the swap while a reader has the old file open
            with contextlib.suppress(PermissionError):
                return os.replace(partial, path)
            time.sleep(0.1)
        os.replace(partial, path)
    except (OSError, RuntimeError) as error:
        partial.unlink(missing_ok=True)
        cause = error if isinstance(error, OSError) else error.__context__ or error  # torch hides the system's words
        raise RunError(f"Cannot write {path}: {cause}\n--resume goes on from the last checkpoint.") from None


def claim_folder(folder: Path, resuming: bool, cleanup: contextlib.ExitStack) -> None:
    """Make the folder, and keep a second process out of it. The lock dies with the process."""
    if not resuming and folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise RunError(f"{folder} is in use. Continue it with --resume, or choose another --run-dir.")
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(ImportError, OSError):  # Windows and some network drives have no such locks
        import fcntl

        cleanup.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RunError(f"Another process is training in {folder}. Stop it first.") from None


def load_file(where: str | Path, name: str, script: dict, verify: bool = True) -> dict[str, Any]:
    """The file `where`, or `name` in that folder. It is mapped, so a tensor takes no memory until it is read."""
    path = Path(where).expanduser()
    if not (path := path if path.is_file() else path / name).is_file():
        raise RunError(f"There is no {path}. Name the folder of a run.")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
            saved = {} if verify and archive.testzip() else torch.load(path, "cpu", weights_only=True, mmap=True)
        version, algorithm = int(saved["format"]), saved["algorithm"]
    except Exception:
        raise RunError(f"{path} is damaged, or is not a saved run. Restore a copy, or start anew.") from None
    if version > FORMAT or algorithm != script["name"]:
        raise RunError(f"{path} was saved by {algorithm}.py in format {version}. Open it with the script beside it.")
    if name == "checkpoint.pt" and "process" not in saved:
        raise RunError(f"{path} holds a policy alone. Name a run's folder: only its checkpoint.pt can be resumed.")
    return saved | {"args": script["format_1"] | saved["args"]} if version == 1 else saved


def load_weights(agent: Any, saved: dict[str, Any]) -> None:
    idle = dict(agent.named_buffers()) if saved["format"] == 1 else {}  # a normaliser that it lacked stays as built
    try:
        agent.load_state_dict(idle | saved["agent"])
    except RuntimeError:
        raise RunError("The saved networks have other shapes. Keep the run's env, settings and script.") from None


def copied(tensors: dict) -> dict:
    """A copy in main memory, which needs neither a GPU nor a mapped file."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to("cpu", copy=True), tensors)


def text_of(file: str | Path) -> str:
    """The code in a file, or in a notebook's cell."""
    linecache.checkcache(str(file))
    return "".join(linecache.getlines(str(file)))


def attributes(owner: Any, *kinds: type) -> dict[str, Any]:
    """An agent's or a buffer's attributes of these kinds. So an optimiser or a counter that you add is saved too."""
    return {name: value for name, value in vars(owner).items() if isinstance(value, kinds) and name != "training"}


# ---- Run
class Run:
    """The folder, curves, evaluations and checkpoints of a run. Leaving its `with` block saves, come what may.

    The total is rounded to whole `block`s of steps. With several ranks, `gather` brings their states to rank 0.
    """

    def __init__(
        self, script: dict, args: Any, agent: Any, buffers: list, env: Any, make_env: Callable,
        block: int = 1, rank: int = 0, gather: Callable = lambda state: state, launcher: str = "python",
    ) -> None:  # fmt: skip
        self.script, self.args, self.agent, self.buffers = script, args, agent, buffers
        self.env, self.make_env, self.rank, self.gather, self.launcher = env, make_env, rank, gather, launcher
        self.total, self.device = round(args.total_timesteps / block) * block, next(agent.parameters()).device
        self.step = self.evaluated_at = self.updates = self.stop_signal = 0
        self.seconds, self.score, self.best_score, self.reached = 0.0, math.nan, -math.inf, False
        self.optimizers, self.unlogged = attributes(agent, torch.optim.Optimizer), dict[str, list]()
        self.launches: list[dict] = []  # the code and settings of each start and resume that led here
        kwargs = args.env_kwargs if isinstance(args.env_kwargs, str) else json.dumps(args.env_kwargs, default=plain)
        self.settings = json.loads(json.dumps(vars(args) | {"env_kwargs": kwargs}, default=plain))
        self.task = self.settings["env_id"], json.loads(kwargs), args.max_episode_steps
        run_dir, resume = (name and Path(name).expanduser() for name in map(self.settings.pop, ("run_dir", "resume")))
        self.source: Any = resume.parent if resume and resume.is_file() else resume
        self.file = Path(type(agent).__init__.__code__.co_filename)  # the script, or a notebook's cell
        self.name = self.file.name if self.file.is_file() else f"{script['name']}.py"
        label = f"{self.task[0][-60:]}_{self.name[:-3]}_{args.seed}_{time.strftime('%Y%m%d-%H%M%S')}"
        self.folder = run_dir or self.source or Path("runs", re.sub(r"[^\w-]", "_", f"{label}_{os.urandom(2).hex()}"))
        self.in_place = bool(resume) and self.source.resolve() == self.folder.resolve()

    def __enter__(self) -> Any:
        same_task = self.source and self.restore()
        self.first_step = self.turn_began = self.logged_at = self.step
        self.started = self.saved_at = time.monotonic()
        with contextlib.ExitStack() as self.cleanup:
            for number in (getattr(signal, name) for name in {"SIGINT", "SIGTERM", "SIGHUP"} & set(dir(signal))):
                with contextlib.suppress(ValueError):  # only the main thread gets signals
                    if signal.getsignal(number) != signal.SIG_IGN:  # nohup's choice stands
                        self.cleanup.callback(signal.signal, number, signal.signal(number, self.on_signal))
            if self.rank == 0:
                self.open(history=self.source if same_task and not self.in_place else None)
            if not self.in_place:
                self.save()
            self.cleanup = self.cleanup.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            process = self.save()
            self.log()
            if error is None and self.evaluated_at < self.total <= self.step:
                self.evaluate()
                self.save(process)
        finally:
            with contextlib.suppress(OSError):  # on a full disk, closing the curves fails too
                self.cleanup.close()
        self.sign_off(early=bool(error or self.stop_signal) or self.goes_on())
        if self.stop_signal and error is None:
            raise KeyboardInterrupt if self.stop_signal == signal.SIGINT else SystemExit(128 + self.stop_signal)

    def on_signal(self, number: int, frame: object) -> None:
        """The first signal ends the loop after this turn. A second Ctrl-C does not wait for that."""
        if self.stop_signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.stop_signal = number

    def say(self, text: str) -> None:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        try:
            if self.rank == 0:
                tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding))
            sys.stdout.flush()
        except OSError:  # the terminal or the pipe has closed: stop, as SIGPIPE would, but save first
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            self.stop_signal = self.stop_signal or 13

    def open(self, history: Path | None) -> None:
        args, states, folder, kept = self.args, random_states(), self.folder, self.folder / self.name
        try:  # with --eval-every 0, the training env serves the one evaluation, at the end
            self.env = self.env if self.env and not args.eval_every else self.cleanup.enter_context(self.make_env(args))
        except Exception as error:
            raise RunError(f"A second env, to evaluate in, failed: {error!r}\nAdd --eval-every 0.") from error
        set_random_states(states)
        code, module = text_of(self.file), type(self.env.unwrapped).__module__
        env_code = text_of(getattr(sys.modules.get(module), "__file__", ""))
        crcs = {"script_crc": zlib.crc32(code.encode()), "env_crc": zlib.crc32(env_code.encode())}
        self.launches += [{"step": self.step, "script": self.name, "env_module": module, **crcs, "args": self.settings}]
        try:
            claim_folder(folder, self.in_place, self.cleanup)
            for path in filter(Path.is_file, history.iterdir() if history else []):
                shutil.copy(path, folder)
            if kept.exists() and kept.read_text("utf-8-sig") != code:
                old = kept.with_stem(f"{kept.stem}_until_{self.step}")
                shutil.copy(kept, old.with_stem(f"{old.stem}_{time.time_ns()}") if old.exists() else old)
            save_file(kept, code)
            for name, contents in {"launches.json": self.launches, "args.json": self.settings}.items():
                save_file(folder / name, json.dumps(contents, indent=2) + "\n")
            self.writer = SummaryWriter(folder.resolve(), purge_step=self.step and self.step + 1, flush_secs=10)
        except OSError as error:
            raise RunError(f"Cannot write the run's folder: {error}") from None
        self.cleanup.callback(self.writer.close)
        if (folder / "best.pt").exists():  # after a crash it can be newer than the checkpoint
            self.best_score = load_file(folder, "best.pt", self.script)["score"]
        self.say(f"Training on {self.task[0]} ({self.device}), steps {self.step:,} to {self.total:,}, in {folder}")
        self.bar = tqdm(total=self.total, initial=self.step, file=sys.stdout, disable=None, leave=False, miniters=1)
        self.cleanup.callback(self.bar.close)

    def goes_on(self) -> bool:
        """Begin a turn of the loop, unless the run is over or has been told to stop."""
        self.turn_began = self.step
        self.reached = self.args.stop_at_return is not None and self.score >= self.args.stop_at_return
        return self.step < self.total and not self.reached and not self.stop_signal

    def due(self, every: int) -> bool:
        """Whether this turn passed a multiple of `every` steps. The last turn's work is done on leaving."""
        return every > 0 and self.turn_began // every < self.step // every and self.step < self.total

    def minutes_unsaved(self) -> float:
        return (time.monotonic() - self.saved_at) / 60

    def count(self, steps: int, finished: tuple[float, int] | None) -> None:
        """Count env steps, and log the return and the length of an episode that they finished."""
        self.step += steps
        if self.rank == 0:
            self.bar.update(steps)
            if finished:
                self.writer.add_scalar("charts/episodic_return", finished[0], self.step)
                self.writer.add_scalar("charts/episodic_length", finished[1], self.step)
                self.bar.set_postfix_str(f"return {finished[0]:.5g}", refresh=False)

    def record(self, metrics: dict[str, Any]) -> None:
        for tag, value in metrics.items():
            if math.isfinite(value := float(value)):
                self.unlogged.setdefault(tag, []).append(value)
            else:
                self.policy()  # which stops the run if the weights are not finite either

    def compile(self, *methods: Any, after: float) -> None:
        """While the run lasts, compile these methods of the agent once the last of them has run `after` times.

        A count, unlike a clock, leaves a seed with one curve. A short run never gets there, and so never waits.
        """
        after = {True: 0, False: math.inf, None: after if self.device.type == "cpu" else math.inf}[self.args.compile]
        graphs, undo = dict[Any, Callable](), self.cleanup.enter_context(contextlib.ExitStack())

        def call(method: Any, *inputs: Any, **named: Any) -> Any:
            self.updates += method is methods[-1]
            if self.updates > after and not graphs:
                self.say("Compiling, which takes about a minute the first time.")
                graphs.update(zip(methods, one_graph_each(methods, self.agent, undo), strict=True))
            try:
                return graphs.get(method, method)(*inputs, **named)
            except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
                undo.close()
                graphs.update(zip(methods, methods, strict=True))
                if not self.stop_signal:  # Ctrl-C stops the C++ compiler too
                    self.say(f"Training uncompiled, which is slower: {why_uncompiled(error)}")
                return method(*inputs, **named)

        for method in methods:
            setattr(self.agent, method.__name__, functools.partial(call, method))
            self.cleanup.callback(delattr, self.agent, method.__name__)

    def log(self) -> None:
        """Write the mean of each metric since the last call."""
        seconds = time.monotonic() - self.started + 1e-6
        speed = {"charts/SPS": (self.step - self.first_step) / seconds, "charts/seconds": self.seconds + seconds}
        for tag, values in (speed | self.unlogged).items() if self.rank == 0 and self.step > self.logged_at else ():
            self.writer.add_scalar(tag, np.mean(values), self.step)
        self.unlogged, self.logged_at = {}, self.step

    def evaluate(self) -> None:
        """Score the greedy policy, always from the same start states, and keep it."""
        ends, states = [], random_states()  # an env may draw from the global generators, which training must not notice
        for episode in range(self.args.eval_episodes if self.rank == 0 else 0):
            obs, info = self.env.reset(seed=derive_seed(self.args.seed, episode, 0, 1))
            while "task_episode" not in info and not self.stop_signal:
                obs, _, _, _, info = self.env.step(self.agent.act(obs, explore=False))
            ends.append(info)
        set_random_states(states)
        if self.stop_signal or not ends:
            return
        self.score, self.evaluated_at = float(np.mean([info["task_episode"][0] for info in ends])), self.step
        self.writer.add_scalar("eval/return", self.score, self.step)
        seconds = tqdm.format_interval(self.seconds + time.monotonic() - self.started)
        line = f"step {self.step:>9,}  {seconds:>7}  return {self.score:9.5g}"
        if any("is_success" in info or "success" in info for info in ends):
            rate = np.mean([bool(info.get("is_success", info.get("success"))) for info in ends])
            self.writer.add_scalar("eval/success_rate", rate, self.step)
            line += f"  success {rate:.0%}"
        files = {"policy": True, f"policy_{self.step}": self.args.keep_snapshots, "best": self.score > self.best_score}
        for name in filter(files.get, files):
            save_file(self.folder / f"{name}.pt", self.policy())
        self.best_score = max(self.best_score, self.score)
        self.say(line)

    def policy(self) -> dict[str, Any]:
        """What every .pt file holds."""
        weights = copied(dict(self.agent.state_dict()))
        if not all(value.isfinite().all() for value in weights.values()):
            raise RunError(f"Non-finite loss at step {self.step:,}. Resume with a lower --learning-rate.")
        header = {"format": FORMAT, "algorithm": self.script["name"], "args": self.settings, "step": self.step}
        header |= {"launches": self.launches, "sizes": (self.agent.obs_dim, self.agent.action_dim)}
        return header | {"agent": weights, "score": self.score}

    def save(self, process: Any = None) -> Any:
        """Write a checkpoint. Gives the ranks' states, which a second save at the same step can reuse."""
        saved, self.saved_at = self.policy(), time.monotonic()
        rows = [(torch.from_numpy(each.rows[: len(each)]), attributes(each, int, float)) for each in self.buffers]
        saved["process"] = process or self.gather({"buffers": rows, "random": random_states()})
        saved["optimizers"] = {name: copied(each.state_dict()["state"]) for name, each in self.optimizers.items()}
        saved |= {"counters": attributes(self.agent, int, float), "updates": self.updates}
        saved |= {"evaluated_at": self.evaluated_at, "seconds": self.seconds + self.saved_at - self.started}
        if self.rank == 0:
            save_file(self.folder / "checkpoint.pt", saved)
            save_file(self.folder / "policy.pt", self.policy())
            with contextlib.suppress(OSError):
                self.writer.flush()
        return saved["process"]

    def restore(self) -> bool:
        """Take up the checkpoint. Gives whether the task is still the same."""
        saved = load_file(self.source, "checkpoint.pt", self.script)
        old = saved["args"]
        same_task = self.task == (old["env_id"], json.loads(old["env_kwargs"]), old["max_episode_steps"])
        if self.in_place and not same_task:
            raise RunError("This run was trained on another env, or with other env settings. Add --run-dir to fork it.")
        if self.args.total_timesteps < min(saved["step"], old["total_timesteps"]):
            raise RunError(f"This run is already at step {saved['step']:,}. Raise --total-timesteps.")
        load_weights(self.agent, saved)
        for name, optimizer in self.optimizers.items():  # the moments only: the learning rate comes from the flags
            optimizer.load_state_dict(optimizer.state_dict() | {"state": copied(saved["optimizers"].get(name, {}))})
        vars(self.agent).update(saved["counters"])
        self.launches = saved.get("launches", [{"step": 0, "args": old}])  # format 1 has only the latest settings
        self.step, self.updates, self.seconds = saved["step"], saved.get("updates", 0), saved["seconds"]
        self.score, self.evaluated_at = (saved["score"], saved["evaluated_at"]) if same_task else (math.nan, 0)

        def own_state() -> Any:  # the file is mapped anew for each piece, so that memory never holds the rows twice
            process = load_file(self.source, "checkpoint.pt", self.script, verify=False)["process"]
            return process[self.rank] if isinstance(process, list) else process

        for index, (rows, counters) in enumerate(own_state()["buffers"]):
            vars(self.buffers[index]).update(counters)
            for piece in (slice(start, start + 20_000) for start in range(0, len(rows), 20_000)):
                self.buffers[index].rows[: len(rows)][piece] = own_state()["buffers"][index][0][piece].numpy()
        set_random_states(own_state()["random"])
        return same_task

    def sign_off(self, early: bool) -> None:
        quote: Callable = '"{}"'.format if sys.platform == "win32" else shlex.quote
        file = (self.file if self.file.is_file() else self.folder / self.name).as_posix()
        folder = quote(self.folder.as_posix())
        resume = f"{self.launcher} {quote(file.removeprefix(Path.cwd().as_posix() + '/'))} --resume {folder}"
        if early:
            return self.say(f"\nSaved at step {self.step:,}. To continue:\n  {resume}")
        goal = ", which meets --stop-at-return" if self.reached else ""
        self.say(f"Return {self.score:.5g} at step {self.step:,}{goal}. The best was {self.best_score:.5g}.")
        self.say(f"  curves:    tensorboard --logdir {folder}\n  watch:     python -m labkit play {folder}")
        resume += " --stop-at-return None" if self.reached else ""
        self.say(f"  train on:  {resume} --total-timesteps {max(self.total, 2 * self.step)}")


# The common block ends here.
parse_args = functools.partial(read_flags, Args)
if __name__ == "__main__" and "__file__" in globals():  # a notebook's cell is __main__ too, but has no file
    command_line(parse_args, train)
