# /// script
# requires-python = ">=3.14,<3.15"
# dependencies = [
#     "gymnasium[mujoco]>=1.4,<2", "mujoco==3.11.0", "numpy>=2.6", "tensorboard>=2.22", "torch>=2.16",
#     "tqdm>=4.70", "tyro>=1.0.17,<2",
# ]
# ///
"""SAC as ElegantRL builds it, with a two-time-scale update rule (TTUR): the actor waits for a reliable critic.

Liu et al., ElegantRL (AgentSAC and AgentModSAC), https://github.com/AI4Finance-Foundation/ElegantRL
Schaul et al. 2015, "Prioritized Experience Replay", https://arxiv.org/abs/1511.05952

    [1] y = r + γ (1 - terminated) (min_i Q'_i(s', a') - α log π(a'|s')),  a' ~ π(s')
    [2] critic loss = Σ_i mean w · huber(Q_i(s, a) - y)
    [3] actor loss = mean(α log π(a|s) - mean_i Q'_i(s, a)),  a ~ π(s)
    [4] Q' ← (1 - τ) Q' + τ Q
    [5] a = tanh u,  u = μ + σ ε,  log π = Σ [ log N(u; μ, σ) - log(1 - tanh² u) ]
    [6] α loss = -log α · mean(log π + H)
    [7] L ← 0.995 L + 0.005 · critic loss,  with the errors in units of a typical reward
    [8] λ = exp(-L²),  and the actor gets 1 / (2 - λ) updates for each of the critic's
    [9] Q = std · output + mean;  when those move, W ← W std / std_new,  b ← (std b + mean - mean_new) / std_new
    [10] with --per, P(row) ∝ (|Q - y| + tiny)^0.6,  w = P^-β / max w;  otherwise w = 1

    python sac_elegant_ttur.py --env-id HalfCheetah-v4

Shapes: T steps of N envs in a block, B rows in a batch, O numbers in an observation, A in an action.
Actions lie in [-1, 1].

Names that the algorithm uses but does not define, such as `make_env`, `Run` and the NumPy generator `rng`, are
housekeeping at the end of the file. Leaving `with Run(...)` saves, and after the last step it also evaluates.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

Array = np.ndarray
Metrics = dict[str, Tensor | float]


@dataclasses.dataclass(frozen=True, init=False)
class Args:
    """Train ElegantRL's SAC on a gymnasium env with bounded continuous actions."""

    gamma: float = 0.99  # discount γ
    tau: float = 0.005  # share τ of the online weights that a target takes at each update
    learning_rate: float = 1e-3  # AdamW's step size; α learns at four times this
    batch_size: int = 256  # rows per gradient step
    hidden_sizes: tuple[int, ...] = (256, 256)  # layer widths of every network
    buffer_size: int = 1_000_000  # transitions kept for replay
    learning_starts: int = 5_000  # steps of random actions before the first update
    num_envs: int = 4  # envs N that are stepped together
    num_steps: int = 125  # steps T of each env per block
    repeat_times: float = 1.0  # critic updates per new transition
    ttur: bool = True  # slow the actor down while the critic is unreliable
    per: bool = False  # replay surprising transitions more often
    normalize: bool = True  # learn alike in any units; off, as in ElegantRL, rewards stay raw and a std is 1e-4 or more
    reward_scale: float = 1.0  # factor on every reward, once it is normalised
    max_grad_norm: float = 3.0  # limit of each gradient's norm
    norm_rate: float = 0.1  # share of each new block in the statistics of the values
    async_envs: bool = False  # one process per env, for slow simulators
    alpha: float = math.exp(-1)  # price α of entropy: its start value, or the fixed one
    autotune: bool = True  # learn α
    target_entropy: float | None = None  # entropy H that α steers towards; None is -A

    env_id: str = "HalfCheetah-v4"  # a gymnasium id, or module:Env-v0 for a file in the current folder
    env_kwargs: str = "{}"  # arguments of the env's constructor, as one JSON object
    max_episode_steps: int | None = None  # time limit of an episode; None is the env's own
    total_timesteps: int = 1_000_000  # env steps in all
    seed: int = 1  # seed of the weights, the noise and the episodes
    device: str = "auto"  # cpu, cuda, cuda:1 or mps; auto is cuda if that works, else cpu
    threads: int | None = None  # CPU threads; None is two, or one on a single core
    compile: tyro.conf.DisallowNone[bool | None] = None  # run each update as one graph; None does in long CPU runs
    eval_every: int = 10_000  # steps between evaluations; 0 evaluates only at the end
    eval_episodes: int = 10  # episodes per evaluation
    stop_at_return: float | None = None  # stop once an evaluation reaches this return
    checkpoint_every: int = 50_000  # steps between checkpoints; there is also one every five minutes
    keep_snapshots: bool = False  # keep the agent of each evaluation, as policy_STEP.pt
    run_dir: str | Path | None = None  # folder for this run; None is a new one under runs/
    resume: str | Path | None = None  # run folder to continue; its settings replace the defaults
    preset: str | None = None  # settings that replace the defaults: quick

    def __init__(self, **given: Any) -> None:
        vars(self).update(choose_settings(Args, given, PRESETS, SCRIPT))  # what is given wins over a preset or a resume


PRESETS: dict[str, dict[str, Any]] = {
    "quick": {  # a good score soon: larger steps, smaller networks and a more random actor
        "tau": 0.02,
        "learning_rate": 2e-3,
        "batch_size": 128,
        "hidden_sizes": (128, 128),
        "target_entropy": 0.0,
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


class RewardUnit(nn.Module):
    """The root mean square of the rewards that were not 0. In this unit a typical reward is 1, also a sparse one."""

    def __init__(self) -> None:
        super().__init__()
        self.size, self.count = nn.Buffer(torch.tensor(1.0)), nn.Buffer(torch.tensor(0))

    @torch.no_grad()
    def observe(self, reward: Tensor) -> None:
        paid = (reward != 0).sum()
        count = self.count.add_(paid).clamp(min=1)
        self.size.copy_(((1 - paid / count) * self.size**2 + reward.square().sum() / count).sqrt())


class Critic(nn.Module):
    """Q_i(s, a): two separate networks, whose outputs are in units of the returns seen lately."""

    def __init__(self, obs_dim: int, action_dim: int, hidden_sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.nets = mlp(obs_dim + action_dim, hidden_sizes, 1, functools.partial(StackedLinear, count=2))
        self.value_norm = Normalizer((), min_std=1e-4)  # [9] divides by the std

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        inputs = torch.cat([obs, action], dim=-1).expand(2, -1, -1)
        return self.nets(inputs).squeeze(-1) * self.value_norm.std + self.value_norm.mean  # (2, B)

    @torch.no_grad()
    def rescale(self, returns: Tensor, rate: float) -> None:
        """[9] Move the units towards these returns, and the last layer the other way, so that Q stays put."""
        norm, (weight, bias) = self.value_norm, self.nets[-1].parameters()
        old_mean, old_std = norm.mean.clone(), norm.std
        norm.observe(returns, rate)
        weight.mul_(old_std / norm.std)
        bias.copy_((old_std * bias + old_mean - norm.mean) / norm.std)


class Steps(NamedTuple):
    obs: Tensor  # (T, N, O)
    action: Tensor  # (T, N, A)
    reward: Tensor  # (T, N)
    next_obs: Tensor  # (T, N, O); where an episode ended, its last observation, not the next one's first
    terminated: Tensor  # (T, N), 1 where the task itself ended
    episode_over: Tensor  # (T, N), 1 where it ended or was cut short


class Rollout:
    """The last T steps of N envs, in order."""

    def __init__(self, num_steps: int, num_envs: int, obs_dim: int, action_dim: int, device: torch.device) -> None:
        self.widths = [obs_dim, action_dim, 1, obs_dim, 1, 1]
        self.rows = allocate(num_steps * num_envs, sum(self.widths), "--num-steps").reshape(num_steps, num_envs, -1)
        self.filled = 0
        self.device = device

    def __len__(self) -> int:
        return self.filled

    def add(
        self, obs: Array, action: Array, reward: Array, next_obs: Array, terminated: Array, episode_over: Array
    ) -> None:
        self.rows[self.filled] = np.column_stack([obs, action, reward, next_obs, terminated, episode_over])
        self.filled += 1

    def cut(self) -> None:
        """Mark every episode as over at the latest step, as a time limit would."""
        self.rows[self.filled - 1, :, -1] = 1

    def take(self) -> Steps:
        rows = torch.tensor(self.rows[: self.filled], device=self.device)
        self.filled = 0
        obs, action, reward, next_obs, terminated, episode_over = rows.split(self.widths, dim=-1)
        return Steps(obs, action, reward.squeeze(-1), next_obs, terminated.squeeze(-1), episode_over.squeeze(-1))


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
        return self.gather(rng.randint(len(self), size=batch_size))

    def gather(self, indices: Array) -> Batch:
        rows = torch.from_numpy(self.rows[indices]).to(self.device)
        obs, action, reward, next_obs, terminated = rows.split(self.widths, dim=1)
        return Batch(obs, action, reward.squeeze(1), next_obs, terminated.squeeze(1))


class Priorities:
    """[10] A priority for each row of the buffer, at the leaves of a tree: node i sums nodes 2i and 2i + 1."""

    def __init__(self, capacity: int) -> None:
        self.depth = (capacity - 1).bit_length()
        self.tree = np.zeros(2 * 2**self.depth)  # the root is node 1
        self.rows = self.tree[2**self.depth :][:capacity]  # a view of the leaves
        self.added, self.highest = 0, 1.0

    def __len__(self) -> int:
        return min(self.added, len(self.rows))

    def add(self, count: int) -> None:
        """New rows get the highest priority so far, so that they are soon replayed."""
        self.write(np.arange(self.added, self.added + count) % len(self.rows), self.highest)
        self.added += count

    def update(self, indices: Array, td_error: Array) -> None:
        priority = (np.abs(td_error) + 1e-6) ** 0.6
        self.highest = max(self.highest, float(priority.max()))
        self.write(indices, priority)

    def write(self, indices: Array, priority: Array | float) -> None:
        nodes = indices + 2**self.depth
        self.tree[nodes] = priority
        for _ in range(self.depth):
            nodes //= 2
            self.tree[nodes] = self.tree[2 * nodes] + self.tree[2 * nodes + 1]

    def rebuild_sums(self) -> None:
        """A checkpoint holds only the leaves."""
        self.write(np.arange(len(self)), self.rows[: len(self)])

    def sample(self, batch_size: int, beta: float) -> tuple[Array, Array]:
        """One row from each equal slice of the total priority, and the weights that undo the bias."""
        mass = (np.arange(batch_size) + rng.random(batch_size)) * self.tree[1] / batch_size
        nodes = np.ones(batch_size, np.int64)
        for _ in range(self.depth):
            left = self.tree[2 * nodes]
            go_right = mass >= left
            nodes, mass = 2 * nodes + go_right, mass - left * go_right
        indices = np.minimum(nodes - 2**self.depth, len(self) - 1)  # rounding can overshoot the last filled row
        weight = self.rows[indices] ** -beta
        return indices, weight / weight.max()  # (B,), (B,)


@torch.no_grad()
def td_target(actor: Actor, critic_target: Critic, batch: Batch, alpha: Tensor | float, gamma: float) -> Tensor:
    """[1] The reward now, plus the discounted value and entropy of what comes next."""
    next_action, log_prob = actor(batch.next_obs)
    next_value = critic_target(batch.next_obs, next_action).amin(0) - alpha * log_prob
    return batch.reward + gamma * (1 - batch.terminated) * next_value  # (B,)


def huber(error: Tensor) -> Tensor:
    """Half the square up to ±1, and a straight line beyond, so that no single row dominates."""
    return F.huber_loss(error, torch.zeros_like(error), reduction="none")


def critic_loss(critic: Critic, batch: Batch, target: Tensor, weight: Tensor | float) -> tuple[Tensor, Tensor]:
    """[2] Each critic's Huber distance from the target. Also gives the values, for [7], [10] and the log."""
    value = critic(batch.obs, batch.action)  # (2, B)
    return (weight * huber(value - target)).mean(-1).sum(), value.detach()


def actor_loss(actor: Actor, critic_target: Critic, obs: Tensor, alpha: Tensor | float) -> tuple[Tensor, Tensor]:
    """[3] Seek actions that the slow target critics rate highly, and stay random. Also gives log π, for [6]."""
    action, log_prob = actor(obs)
    return (alpha * log_prob - critic_target(obs, action).mean(0)).mean(), log_prob


def alpha_loss(log_alpha: Tensor, log_prob: Tensor, target_entropy: float) -> Tensor:
    """[6] Raise α while the entropy, -log π, is under its target, and lower it while over."""
    return -log_alpha * (log_prob.detach() + target_entropy).mean()


@torch.no_grad()
def polyak(target: nn.Module, online: nn.Module, tau: float) -> None:
    """[4] Move each weight of the target a share τ of the way to the online network's."""
    for old, new in zip(target.parameters(), online.parameters(), strict=True):
        old.lerp_(new, tau)  # old += τ (new - old)


def track_loss(running_loss: Tensor, td_error: Tensor, reward: Tensor, weight: Tensor | float) -> Tensor:
    """[7] The critic's recent loss. Its unit is the root mean square reward, so rescaling the task changes nothing."""
    unit = reward.square().mean().sqrt() + 1e-12
    loss = (weight * huber(td_error / unit)).mean(-1).sum()
    return 0.995 * running_loss + 0.005 * loss.clamp(max=10)  # λ is 0 long before 10; more would only linger


def reliability(running_loss: float) -> float:
    """[8] λ: 1 for a critic that fits its targets, 0 for one that is far off."""
    return math.exp(-(running_loss**2))


def discounted_returns(steps: Steps, next_value: Tensor, gamma: float) -> Tensor:
    """The block's returns, for [9]. The critic stands in for whatever follows a time limit or the block's end."""
    returns = steps.reward + gamma * (1 - steps.terminated) * next_value
    for t in reversed(range(len(returns) - 1)):
        returns[t] = torch.where(steps.episode_over[t] > 0, returns[t], steps.reward[t] + gamma * returns[t + 1])
    return returns  # (T, N)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, max_norm: float) -> None:
    """One clipped gradient step, for this optimiser's weights alone: other networks in the loss get no gradients."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights, materialize_grads=True), strict=True):
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        weight.grad.copy_(gradient)  # as zero_grad() and backward() would, in a form that torch.compile can follow
    nn.utils.clip_grad_norm_(weights, max_norm, foreach=False)
    optimizer.step()


class Agent(nn.Module):
    def __init__(self, args: Args, obs_dim: int, action_dim: int) -> None:
        super().__init__()
        self.args, self.obs_dim, self.action_dim = args, obs_dim, action_dim
        self.obs_norm = Normalizer((obs_dim,), min_std=0 if args.normalize else 1e-4)
        self.reward_unit = RewardUnit()
        self.actor = Actor(obs_dim, action_dim, args.hidden_sizes)
        self.critic = Critic(obs_dim, action_dim, args.hidden_sizes)
        self.critic_target = copy.deepcopy(self.critic).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.alpha or 1)))  # a fixed α may be 0
        self.actor_optimizer = torch.optim.AdamW(self.actor.parameters(), args.learning_rate, fused=True)
        self.critic_optimizer = torch.optim.AdamW(self.critic.parameters(), args.learning_rate, fused=True)
        self.alpha_optimizer = torch.optim.Adam([self.log_alpha], 4 * args.learning_rate, fused=True)
        self.running_loss = nn.Buffer(torch.tensor(1.0))  # L
        self.reliability = reliability(1.0)
        self.actor_updates, self.actor_allowance = 0, 0.0

    @property
    def alpha(self) -> Tensor | float:
        return self.log_alpha.detach().exp() if self.args.autotune else self.args.alpha

    @property
    def reward_factor(self) -> Tensor:
        """From the env's rewards to the critic's."""
        return self.args.reward_scale / self.reward_unit.size

    def forward(self, obs: Tensor, explore: bool = False) -> Tensor:
        """A draw from the policy, or its greedy action."""
        self.actor.eval()  # matters once it has dropout or batch norm
        obs = self.obs_norm(obs)
        return self.actor(obs)[0] if explore else self.actor.greedy(obs)

    @torch.no_grad()
    def act(self, obs: Array, explore: bool = False) -> Array:
        rows = torch.as_tensor(np.atleast_2d(obs), dtype=torch.float32, device=self.obs_norm.mean.device)
        return self(rows, explore).cpu().numpy().reshape(*np.shape(obs)[:-1], -1)

    @torch.no_grad()
    def observe(self, steps: Steps) -> None:
        """Once per block: refresh the units, and λ, which sets the actor's share of the next updates."""
        args = self.args
        if args.normalize:
            self.reward_unit.observe(steps.reward)
        next_obs = self.obs_norm(steps.next_obs.flatten(0, 1))
        next_value = self.critic_target(next_obs, self.actor.greedy(next_obs)).amin(0).view_as(steps.reward)
        returns = discounted_returns(steps._replace(reward=self.reward_factor * steps.reward), next_value, args.gamma)
        self.critic.rescale(returns.flatten(), args.norm_rate)
        self.critic_target.rescale(returns.flatten(), args.norm_rate)
        self.obs_norm.observe(steps.obs.flatten(0, 1))  # over all blocks: no layer makes up for a jump in these units
        self.reliability = reliability(float(self.running_loss))

    def update(self, batch: Batch, weight: Tensor | float = 1.0) -> tuple[Metrics, Tensor]:
        """[8] Update the critics, and the actor if its share allows. Also gives each row's TD error, for [10]."""
        self.actor_allowance += 1 / (2 - self.reliability) if self.args.ttur else 1
        actor_is_due = self.actor_updates < self.actor_allowance
        self.actor_updates += actor_is_due
        metrics, td_error = self.update_networks(batch, weight, actor_is_due)
        return metrics | {"ttur/reliability": self.reliability, "ttur/ratio": float(actor_is_due)}, td_error

    def update_networks(self, batch: Batch, weight: Tensor | float, actor_is_due: bool) -> tuple[Metrics, Tensor]:
        self.actor.train()
        obs, next_obs = self.obs_norm(batch.obs), self.obs_norm(batch.next_obs)
        batch = batch._replace(obs=obs, reward=self.reward_factor * batch.reward, next_obs=next_obs)
        metrics, td_error = self.update_critic(batch, weight)
        if actor_is_due:
            metrics |= self.update_actor(batch)
        polyak(self.critic_target, self.critic, self.args.tau)
        return metrics, td_error

    def update_critic(self, batch: Batch, weight: Tensor | float) -> tuple[Metrics, Tensor]:
        target = td_target(self.actor, self.critic_target, batch, self.alpha, self.args.gamma)
        loss, value = critic_loss(self.critic, batch, target, weight)
        descend(self.critic_optimizer, loss, self.args.max_grad_norm)
        td_error = (value - target).abs()  # (2, B)
        self.running_loss.copy_(track_loss(self.running_loss, td_error, batch.reward, weight))
        metrics: Metrics = {f"losses/critic_{i}": (weight * huber(own)).mean() for i, own in enumerate(td_error, 1)}
        metrics |= {"losses/critic": loss.detach(), "values/estimate": value.mean() / self.reward_factor}
        return metrics, td_error.mean(0)

    def update_actor(self, batch: Batch) -> Metrics:
        loss, log_prob = actor_loss(self.actor, self.critic_target, batch.obs, self.alpha)
        descend(self.actor_optimizer, loss, self.args.max_grad_norm)
        if self.args.autotune:
            target_entropy = -self.action_dim if self.args.target_entropy is None else self.args.target_entropy
            descend(self.alpha_optimizer, alpha_loss(self.log_alpha, log_prob, target_entropy), self.args.max_grad_norm)
            self.log_alpha.detach().clamp_(-16, 2)
        entropy = -log_prob.detach().mean()
        return {"losses/actor": loss.detach(), "policy/alpha": self.alpha, "policy/entropy": entropy}


def replay(agent: Agent, buffer: ReplayBuffer, priorities: Priorities | None, progress: float) -> Metrics:
    """One update, on rows drawn evenly or by priority. β grows from 0.4 to 1 as the run progresses."""
    if priorities is None:
        return agent.update(buffer.sample(agent.args.batch_size))[0]
    indices, weight = priorities.sample(agent.args.batch_size, beta=0.4 + 0.6 * progress)
    batch = buffer.gather(indices)
    metrics, td_error = agent.update(batch, batch.reward.new_tensor(weight))
    priorities.update(indices, td_error.cpu().numpy())
    return metrics


def train(args: Args) -> Agent:
    device = prepare(args)
    check_settings(args)
    with Envs(args) as envs:
        agent = Agent(args, envs.obs_dim, envs.action_dim).to(device)
        block = Rollout(args.num_steps, args.num_envs, envs.obs_dim, envs.action_dim, device)
        block_size = args.num_steps * args.num_envs
        buffer = ReplayBuffer(args.buffer_size, envs.obs_dim, envs.action_dim, device)
        priorities = Priorities(args.buffer_size) if args.per else None
        buffers = [block, buffer] if priorities is None else [block, buffer, priorities]

        with Run(SCRIPT, args, agent, buffers, envs.first, make_env, block=block_size) as run:
            run.compile(agent.forward, agent.update_networks, after=10_000)
            block.cut()  # a resumed run starts new episodes
            if priorities is not None:
                priorities.rebuild_sums()
            obs = envs.reset(seed=derive_seed(args.seed, run.step))
            while run.goes_on():
                step = run.step + args.num_envs
                if step <= args.learning_starts:
                    action = rng.uniform(-1, 1, (args.num_envs, envs.action_dim))
                else:
                    action = agent.act(obs, explore=True)

                next_obs, reward, terminated, truncated, finished = envs.step(action)
                episode_over = terminated | truncated
                block.add(obs, action, reward, next_obs, terminated, episode_over)
                for index, transition in enumerate(zip(obs, action, reward, next_obs, terminated, strict=True)):
                    buffer.add(*transition)
                    run.count(1, finished[index])

                if len(block) == args.num_steps:
                    agent.observe(block.take())
                    if priorities is not None:
                        priorities.add(block_size)
                    for _ in range(math.ceil(args.repeat_times * block_size) if step > args.learning_starts else 0):
                        run.record(replay(agent, buffer, priorities, progress=step / run.total))
                obs = envs.restart(episode_over, next_obs)

                if run.due(1000):
                    run.log()
                if run.due(args.eval_every):
                    run.evaluate()
                if run.due(args.checkpoint_every) or run.minutes_unsaved() > 5:
                    run.save()
    return agent


# ---------------------------- The algorithm ends here. The rest is housekeeping. ----------------------------
# ruff: noqa: E402
import contextlib
import traceback

import gymnasium as gym

ALGORITHM = "sac_elegant_ttur"
SCRIPT = {  # what the common block needs to know of this script
    "name": ALGORITHM,
    "fixed": [
        "hidden_sizes",
        "buffer_size",
        "num_envs",
        "num_steps",
        "per",
        "normalize",
    ],  # a resumed run must keep these
    "format_1": {"normalize": False},  # how the runs saved in format 1 were trained
}


def check_settings(args: Args) -> None:
    most = 128 if args.async_envs else 1024
    require(args, f"from 1 to {most}", lambda x: 1 <= x <= most, "num_envs")
    require(args, "at least 1", lambda x: x >= 1, "buffer_size num_steps")
    require(args, "0 or more", lambda x: x >= 0, "learning_starts alpha")
    require(args, "above 0", lambda x: x > 0, "repeat_times reward_scale max_grad_norm")
    require(args, "above 0 and at most 1", lambda x: 0 < x <= 1, "tau norm_rate")
    if args.autotune:
        require(args, "above 0 unless --no-autotune fixes it", lambda x: x > 0, "alpha")
    block_size = args.num_envs * args.num_steps
    first = (args.learning_starts // block_size + 1) * block_size
    require(args, f"at least {first}, or the run ends before the first update", lambda x: x >= first, "total_timesteps")


def make_env(args: Args, **extra: Any) -> Adapter:
    env = build_env(args, **extra)  # wrappers of your own go around this
    return Adapter(env)


def load_agent(run_dir: str | Path, name: str = "policy.pt") -> Agent:
    """A run's agent, on the CPU. It acts in `make_env(agent.args)`."""
    saved = load_file(run_dir, name, SCRIPT)
    agent = Agent(Args(**saved["args"] | {"preset": None}), *saved["sizes"])  # the preset's values are saved
    load_weights(agent, saved)
    return agent.eval()


class Envs(contextlib.ExitStack):
    """Several envs that step together. None restarts by itself, so `step` always gives the true next observation."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.workers: Any = None
        with contextlib.ExitStack() as opened:
            self.envs = [opened.enter_context(make_env(args))]
            self.obs_dim, self.action_dim = self.envs[0].obs_dim, self.envs[0].action_dim
            self.discrete = self.envs[0].discrete
            if args.async_envs:
                opened.close()  # that one only told us the sizes
                self.envs = []
                self.workers = opened.enter_context(contextlib.closing(start_workers(args)))
            else:
                try:
                    self.envs += [opened.enter_context(make_env(args)) for _ in range(args.num_envs - 1)]
                except Exception as error:
                    raise RunError(f"A second env failed: {error!r}\nAdd --num-envs 1 --eval-every 0.") from error
                if args.num_envs > 1 and disturbs(self.envs[1], self.envs[0]):
                    raise RunError("Copies of this env share one world. Use --num-envs 1, or --async-envs.")
            self.push(opened.pop_all())
        self.first = self.envs[0] if self.envs else None

    def reset(self, seed: int) -> Array:
        if self.workers:
            return unless_failed(self.workers.reset(seed=seed))[0]
        return np.array([env.reset(seed=seed + index)[0] for index, env in enumerate(self.envs)])

    def step(self, action: Array) -> tuple:
        """The last item has, for each env, None or the return and length of the episode that it finished."""
        if self.workers:
            *columns, info = unless_failed(self.workers.step(action))
            return *columns, info["task_episode"]
        *columns, infos = zip(*(env.step(row) for env, row in zip(self.envs, action, strict=True)), strict=True)
        return *map(np.array, columns), [info.get("task_episode") for info in infos]

    def restart(self, episode_over: Array, obs: Array) -> Array:
        """The observations to act on next: `obs`, or a new episode's first where one is over."""
        if not episode_over.any():
            return obs
        if self.workers:
            return unless_failed(self.workers.reset(options={"reset_mask": episode_over}))[0]
        return np.array([env.reset()[0] if episode_over[index] else obs[index] for index, env in enumerate(self.envs)])


class Worker(gym.Wrapper):
    """An env in a process of its own. Its info holds only what training reads, or the text of an error."""

    def __init__(self, args: Args, index: int, trainer_pid: int) -> None:
        if os.getpid() != trainer_pid:  # it must outlive a signal, so that the trainer can finish its step
            for name in {"SIGINT", "SIGTERM", "SIGHUP"} & set(dir(signal)):
                signal.signal(getattr(signal, name), signal.SIG_IGN)
            for set_seed in (random.seed, np.random.seed, torch.manual_seed):
                set_seed(derive_seed(args.seed, index, 0, 2))
        super().__init__(make_env(args))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        try:
            return self.env.reset(seed=seed)[0], {}
        except Exception as error:
            return self.observation_space.sample(), self.report(error)

    def step(self, action: Array) -> tuple[Any, Any, bool, bool, dict]:
        try:
            obs, reward, terminated, truncated, info = self.env.step(action)
        except Exception as error:
            return self.observation_space.sample(), 0.0, False, False, self.report(error)
        return obs, reward, terminated, truncated, {"task_episode": info.get("task_episode")}

    def report(self, error: Exception) -> dict[str, str]:
        """gymnasium would wait for ever for an exception that cannot be pickled."""
        return {"error": str(error) if isinstance(error, RunError) else traceback.format_exc()}


def start_workers(args: Args) -> gym.vector.VectorEnv:
    makers: list[Any] = [functools.partial(Worker, args, index, os.getpid()) for index in range(args.num_envs)]
    return gym.vector.AsyncVectorEnv(makers, context="spawn", autoreset_mode=gym.vector.AutoresetMode.DISABLED)


def unless_failed(result: tuple) -> tuple:
    for error in filter(None, result[-1].get("error", [])):
        raise RunError(error)
    return result


def disturbs(other: Any, env: Any) -> bool:
    """Whether stepping `other` changes what happens in `env`, as it does when they keep their state in a global."""

    def trial(meddle: bool) -> str:
        env.reset(seed=0)
        if meddle:
            other.reset(seed=1)
            other.step(first)
        set_random_states(states)  # sharing a generator is harmless
        outcome = env.step(second)[:2]
        set_random_states(states)
        return repr((outcome[0].tolist(), outcome[1]))

    states = random_states()
    first, second = (0, env.action_dim - 1) if env.discrete else np.outer([-0.5, 0.5], np.ones(env.action_dim))
    alone, disturbed = trial(False), trial(True)
    return alone != disturbed and all((trial(False), trial(True)) == (alone, disturbed) for _ in range(9))  # not luck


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
