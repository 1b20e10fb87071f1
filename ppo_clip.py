# /// script
# requires-python = ">=3.14"
# dependencies = [
#     "gymnasium[mujoco]>=1.4,<2",
#     "mujoco>=4.2,<4.3",
#     "numpy>=2.6",
#     "tensorboard>=2.22",
#     "torch>=2.16",
#     "tqdm>=4.70",
#     "tyro>=1.0.17,<2",
# ]
# ///
"""Proximal Policy Optimization (PPO): a policy gradient whose clipped objective limits the size of each update.

Schulman et al. 2017, "Proximal Policy Optimization Algorithms", https://arxiv.org/abs/1707.06347
Schulman et al. 2015, on generalized advantage estimation (GAE), https://arxiv.org/abs/1506.02438

    [1] δ = r + γ (1 - terminated) V(s') - V(s)
    [2] Â = δ + γ λ (1 - episode over) Â_next
    [3] actor loss = -mean min(ρ Â, clip(ρ, 1 - ε, 1 + ε) Â),  ρ = exp(log π(a|s) - log π_old(a|s))
    [4] critic loss = mean (V(s) - y)²,  y = Â + V(s),  normalised by its running mean and std, and clipped to ±10
    [5] log π(a|s) = Σ log N(a; μ(s), σ),  or for discrete actions log softmax(logits(s))[a]
    [6] loss = actor loss + c_v · critic loss - c_e · entropy

    python ppo_clip.py --env-id HalfCheetah-v4

Shapes: a rollout has T steps of N envs. B is the batch size, O the observation size, and A the action size.
The env clips actions to [-1, 1]; PPO stores them unclipped. A discrete action is an index from 0 to A - 1.

Names that the algorithm uses but does not define, such as `make_env`, `Run` and the NumPy generator `rng`, are
at the end of the file. Leaving `with Run(...)` saves a checkpoint, and after the last step it also evaluates.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

Array = np.ndarray
Metrics = dict[str, Tensor | float]


@dataclasses.dataclass(frozen=True, init=False)
class Args:
    """Train PPO on a gymnasium env with bounded continuous actions, or discrete ones."""

    gamma: float = 0.99  # discount factor γ
    gae_lambda: float = 0.95  # GAE's λ: 0 is the one-step TD error, 1 is the Monte Carlo return
    clip_coef: float | None = 0.2  # clipping range ε of the probability ratio; None turns clipping off
    learning_rate: float = 1e-3  # initial learning rate of Adam
    anneal_lr: bool = True  # decay the learning rate linearly to 0
    batch_size: int = 256  # transitions per gradient step
    hidden_sizes: tuple[int, ...] = (64, 64)  # hidden layer sizes of every network
    num_envs: int = 32  # envs N that are stepped together
    num_steps: int = 64  # steps T of each env per rollout
    update_epochs: int = 10  # passes over each rollout
    vf_coef: float = 0.5  # weight c_v of the critic loss
    ent_coef: float = 0.0  # weight c_e of the entropy bonus
    max_grad_norm: float = 0.5  # gradients are clipped to this norm
    target_kl: float | None = 0.04  # skip the remaining epochs past this KL divergence; None runs them all
    normalize: bool = True  # normalise observations and rewards; off is the paper's algorithm
    min_std: float = 0.0  # minimum std that the normalisers divide by
    action_mask: bool = True  # never take a discrete action that the env's info["action_mask"] marks with 0
    async_envs: bool = False  # one process per env, for slow simulators; set --num-envs near your core count

    env_id: str = "HalfCheetah-v4"  # a gymnasium id, or module:Env-v0 for a file in the current directory
    env_kwargs: str = "{}"  # arguments of the env's constructor, as one JSON object
    max_episode_steps: int | None = None  # time limit of an episode; None is the env's own
    total_timesteps: int = 1_000_000  # total env steps
    seed: int = 1  # seed of the weights, the noise and the episodes
    device: str = "auto"  # cpu, cuda, cuda:1 or mps; auto is cuda for large networks if that works, else cpu
    threads: int | None = 1  # CPU threads; networks this small gain nothing from more
    compile: tyro.conf.DisallowNone[bool | None] = None  # use torch.compile; None does so once a run is long
    cudagraphs: bool = False  # on a GPU, replay the compiled functions as CUDA graphs; experimental
    eval_every: int = 50_000  # steps between evaluations; 0 evaluates only at the end
    eval_episodes: int = 10  # episodes per evaluation
    stop_at_return: float | None = None  # stop once an evaluation reaches this return
    checkpoint_every: int = 50_000  # steps between checkpoints; there is also one every five minutes
    keep_snapshots: bool = False  # keep the agent of each evaluation, as policy_STEP.pt
    run_dir: str | Path | None = None  # directory of this run; None is a new one under runs/
    resume: str | Path | None = None  # run directory to continue; its arguments replace the defaults
    auto_resume: bool = False  # continue the run in --run-dir if it has a checkpoint, and otherwise start it
    preset: str | None = None  # named hyperparameters that replace the defaults: classic or a2c

    def __init__(self, **overrides: Any) -> None:
        vars(self).update(resolve_args(Args, overrides, PRESETS, SCRIPT))  # defaults < checkpoint < preset < overrides


PRESETS: dict[str, dict[str, Any]] = {
    "classic": {  # as in the paper
        "learning_rate": 3e-4,
        "batch_size": 64,
        "num_envs": 1,
        "num_steps": 2048,
        "target_kl": None,
    },
    "a2c": {  # the plain policy gradient with a baseline: one unclipped step for each rollout
        "gae_lambda": 1.0,
        "clip_coef": None,
        "num_envs": 8,
        "num_steps": 32,
        "batch_size": 256,
        "update_epochs": 1,
        "target_kl": None,
    },
}


def build_mlp(in_dim: int, hidden_sizes: tuple[int, ...], out_dim: int, last_gain: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for size in hidden_sizes:
        layers += [build_orthogonal_linear(in_dim, size, math.sqrt(2)), nn.Tanh()]
        in_dim = size
    return nn.Sequential(*layers, build_orthogonal_linear(in_dim, out_dim, last_gain))


def build_orthogonal_linear(in_dim: int, out_dim: int, gain: float) -> nn.Linear:
    layer = nn.Linear(in_dim, out_dim)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Actor(nn.Module):
    """π(a|s): a Gaussian whose mean depends on the observation, and whose std does not."""

    def __init__(self, obs_dim: int, action_dim: int, hidden_sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.mean = build_mlp(obs_dim, hidden_sizes, action_dim, last_gain=0.01)  # so that every mean starts near 0
        self.log_std = nn.Parameter(torch.full((action_dim,), -0.5))

    def get_deterministic_action(self, obs: Tensor) -> Tensor:
        return self.mean(obs).clamp(-1, 1)  # (B, A)

    def sample(self, obs: Tensor) -> Tensor:
        mean = self.mean(obs)
        return mean + self.log_std.exp() * torch.randn_like(mean)  # (B, A)

    def log_prob(self, obs: Tensor, action: Tensor) -> Tensor:
        """[5] The log density of the action."""
        noise = (action - self.mean(obs)) / self.log_std.exp()
        return (-0.5 * noise.square() - self.log_std - 0.5 * math.log(2 * math.pi)).sum(-1)  # (B,)

    def entropy(self, obs: Tensor) -> Tensor:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum()  # the same for every observation


class DiscreteActor(nn.Module):
    """π(a|s): a softmax over A actions. It has Actor's four methods, and nothing else in PPO changes."""

    def __init__(self, obs_dim: int, action_dim: int, hidden_sizes: tuple[int, ...], masked: bool = False) -> None:
        super().__init__()
        self.logits = build_mlp(obs_dim, hidden_sizes, action_dim, last_gain=0.01)  # so that all start equally likely
        self.masked = masked  # whether the last A values of an observation are the action mask

    def compute_logits(self, obs: Tensor) -> Tensor:
        """Give invalid actions a probability of 0. A logit of -inf would make the entropy NaN."""
        logits = self.logits(obs)
        return logits.masked_fill(obs[..., -logits.shape[-1] :] == 0, -1e9) if self.masked else logits  # (B, A)

    def get_deterministic_action(self, obs: Tensor) -> Tensor:
        return self.compute_logits(obs).argmax(-1)  # (B,)

    def sample(self, obs: Tensor) -> Tensor:
        return self.compute_logits(obs).softmax(-1).multinomial(1).squeeze(-1)  # (B,)

    def log_prob(self, obs: Tensor, action: Tensor) -> Tensor:
        """[5] The log probability of the action, which a rollout holds as a float of shape (B, 1)."""
        return self.compute_logits(obs).log_softmax(-1).gather(-1, action.long()).squeeze(-1)  # (B,)

    def entropy(self, obs: Tensor) -> Tensor:
        log_probs = self.compute_logits(obs).log_softmax(-1)
        return -(log_probs.exp() * log_probs).sum(-1).mean()


class MultiDiscreteActor(DiscreteActor):
    """π(a|s): an independent softmax for each of the action's K components, so that log π and entropy are sums."""

    def __init__(
        self, obs_dim: int, choice_counts: tuple[int, ...], hidden_sizes: tuple[int, ...], masked: bool
    ) -> None:
        super().__init__(obs_dim, sum(choice_counts), hidden_sizes, masked)
        self.choice_counts = choice_counts

    def split_logits(self, obs: Tensor) -> tuple[Tensor, ...]:
        return self.compute_logits(obs).split(self.choice_counts, -1)

    def get_deterministic_action(self, obs: Tensor) -> Tensor:
        return torch.stack([logits.argmax(-1) for logits in self.split_logits(obs)], -1)  # (B, K)

    def sample(self, obs: Tensor) -> Tensor:
        return torch.cat([logits.softmax(-1).multinomial(1) for logits in self.split_logits(obs)], -1)  # (B, K)

    def log_prob(self, obs: Tensor, action: Tensor) -> Tensor:
        pairs = zip(self.split_logits(obs), action.long().split(1, -1), strict=True)
        return torch.cat([logits.log_softmax(-1).gather(-1, choice) for logits, choice in pairs], -1).sum(-1)  # (B,)

    def entropy(self, obs: Tensor) -> Tensor:
        log_probs = torch.cat([logits.log_softmax(-1) for logits in self.split_logits(obs)], -1)
        return -(log_probs.exp() * log_probs).sum(-1).mean()


class Critic(nn.Module):
    """V(s): the expected discounted return of following the actor from s, in normalised units."""

    def __init__(self, obs_dim: int, hidden_sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.net = build_mlp(obs_dim, hidden_sizes, 1, last_gain=1.0)

    def forward(self, obs: Tensor) -> Tensor:
        return self.net(obs).squeeze(-1)  # (B,)


class Normalizer(nn.Module):
    """A running mean and std. They are buffers, so they are saved, evaluated and exported with the agent."""

    def __init__(self, shape: tuple[int, ...], min_std: float = 0.0, limit: float = 10.0) -> None:
        super().__init__()
        self.min_std = min_std
        self.limit = limit  # normalised values are clipped to ±limit
        self.mean = nn.Buffer(torch.zeros(shape))
        self.var = nn.Buffer(torch.ones(shape))
        self.count = nn.Buffer(torch.tensor(0))

    @property
    def std(self) -> Tensor:
        return self.var.sqrt().clamp(min=self.min_std)

    def forward(self, values: Tensor) -> Tensor:
        std = self.std
        std = torch.where(std > 0, std, math.inf)  # a constant feature becomes 0
        return ((values - self.mean) / std).clamp(-self.limit, self.limit)

    @torch.no_grad()
    def update_statistics(self, values: Tensor, min_weight: float = 0.0) -> None:
        """Merge a batch into the statistics. With `min_weight` 0, they are those of all values so far."""
        self.count.add_(len(values))
        weight = torch.div(len(values), self.count).clamp(min=min_weight)
        offsets = values - values[0]  # exactly 0 for a constant feature, whose plain mean would have rounding error
        mean_shift = values[0] + offsets.mean(0) - self.mean
        batch_var = (offsets - offsets.mean(0)).square().mean(0)
        self.mean.add_(weight * mean_shift)
        self.var.copy_((1 - weight) * self.var + weight * batch_var + weight * (1 - weight) * mean_shift**2)


class RolloutBatch(NamedTuple):
    obs: Tensor  # (T, N, O)
    action: Tensor  # (T, N, A)
    reward: Tensor  # (T, N)
    next_obs: Tensor  # (T, N, O); where an episode ended, its last observation, not the next one's first
    terminated: Tensor  # (T, N), 1 at a terminal state
    episode_over: Tensor  # (T, N), 1 where the episode terminated or was truncated


class Rollout:
    """The last T steps of N envs, in order."""

    def __init__(self, num_steps: int, num_envs: int, obs_dim: int, action_dim: int, device: torch.device) -> None:
        self.column_sizes = [obs_dim, action_dim, 1, obs_dim, 1, 1]
        storage = allocate_buffer(num_steps * num_envs, sum(self.column_sizes), "--num-steps")
        self.storage = storage.reshape(num_steps, num_envs, -1)
        self.step_count = 0
        self.outlier_filter = OutlierFilter(obs_dim, action_dim)  # one corrupt value would ruin the normalisers
        self.device = device

    def __len__(self) -> int:
        return self.step_count

    def add(
        self, obs: Array, action: Array, reward: Array, next_obs: Array, terminated: Array, episode_over: Array
    ) -> None:
        self.storage[self.step_count] = np.column_stack([obs, action, reward, next_obs, terminated, episode_over])
        self.step_count += 1

    def mark_truncated(self) -> None:
        """Mark every episode as truncated at the latest step."""
        self.storage[self.step_count - 1, :, -1] = 1

    def pop_batch(self) -> RolloutBatch:
        """Return the steps so far, and empty the rollout."""
        self.outlier_filter.update(self.storage[: self.step_count])
        rows = torch.tensor(self.outlier_filter.clip(self.storage[: self.step_count]), device=self.device)
        self.step_count = 0
        obs, action, reward, next_obs, terminated, episode_over = rows.split(self.column_sizes, dim=-1)
        return RolloutBatch(obs, action, reward.squeeze(-1), next_obs, terminated.squeeze(-1), episode_over.squeeze(-1))


class Batch(NamedTuple):
    obs: Tensor  # (B, O), normalised
    action: Tensor  # (B, A)
    old_log_prob: Tensor  # (B,), under the policy that sampled the action
    advantage: Tensor  # (B,), normalised over the rollout
    target: Tensor  # (B,), y, normalised


@torch.no_grad()
def compute_gae(
    value_function: Callable[[Tensor], Tensor], steps: RolloutBatch, gamma: float, gae_lambda: float
) -> tuple[Tensor, Tensor]:
    """[1] [2] Return each action's estimated advantage, and the values V(s).

    The two masks differ: truncation still bootstraps from V(s'), but no TD error carries over from the next episode.
    """
    value = value_function(steps.obs)
    delta = steps.reward + gamma * (1 - steps.terminated) * value_function(steps.next_obs) - value
    advantage = delta.numpy(force=True)  # NumPy runs the loop's small operations several times as fast as torch
    decay = (gamma * gae_lambda * (1 - steps.episode_over)).numpy(force=True)
    for t in reversed(range(len(advantage) - 1)):
        advantage[t] += decay[t] * advantage[t + 1]
    return torch.as_tensor(advantage, device=value.device), value  # (T, N), (T, N)


def actor_loss(actor: Actor | DiscreteActor, batch: Batch, clip_coef: float) -> tuple[Tensor, Tensor]:
    """[3] The clipped surrogate objective, which stops improving once the ratio leaves 1 ± ε. Also return the ratio."""
    ratio = (actor.log_prob(batch.obs, batch.action) - batch.old_log_prob).exp()  # (B,)
    clipped = ratio.clamp(1 - clip_coef, 1 + clip_coef)
    return -torch.minimum(ratio * batch.advantage, clipped * batch.advantage).mean(), ratio.detach()


def critic_loss(critic: Critic, batch: Batch) -> Tensor:
    """[4] The mean squared error between the value and its target."""
    return (critic(batch.obs) - batch.target).square().mean()


def take_gradient_step(optimizer: torch.optim.Optimizer, loss: Tensor, max_norm: float) -> None:
    """One clipped gradient step on this optimizer's parameters. Other networks in the loss get no gradients."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        parameter.grad.copy_(gradient)  # equals zero_grad() and backward(), but torch.compile traces it as one graph
    nn.utils.clip_grad_norm_(parameters, max_norm, foreach=False)
    optimizer.step()


class Agent(nn.Module):
    def __init__(
        self,
        args: Args,
        obs_dim: int,
        action_dim: int,
        discrete: bool = False,
        choice_counts: tuple[int, ...] | None = None,
        has_action_mask: bool = False,
    ) -> None:
        super().__init__()
        self.args = args
        self.obs_dim = obs_dim
        self.action_dim = action_dim
        self.has_action_mask = has_action_mask
        self.init_kwargs = {"choice_counts": choice_counts, "has_action_mask": has_action_mask}  # for load_agent
        limit = 10 if args.normalize else math.inf
        self.obs_norm = Normalizer((obs_dim,), args.min_std, limit)
        self.value_norm = Normalizer((), args.min_std, limit)
        if args.normalize:
            self.value_norm.var.zero_()  # V is 0 until the first returns give it a scale
        self.actor: Actor | DiscreteActor
        if choice_counts:
            self.actor = MultiDiscreteActor(obs_dim, choice_counts, args.hidden_sizes, has_action_mask)
        elif discrete:
            self.actor = DiscreteActor(obs_dim, action_dim, args.hidden_sizes, has_action_mask)
        else:
            self.actor = Actor(obs_dim, action_dim, args.hidden_sizes)
        self.critic = Critic(obs_dim, args.hidden_sizes)
        learning_rate = torch.tensor(args.learning_rate)  # a tensor, so that annealing does not trigger recompilation
        self.optimizer = torch.optim.Adam(self.parameters(), learning_rate, eps=1e-5, fused=True)

    def forward(self, obs: Tensor, explore: bool = False) -> Tensor:
        """Sample an action, or return the deterministic one."""
        self.actor.eval()  # in case an edit adds dropout or batch norm
        obs = self.obs_norm(obs)
        return self.actor.sample(obs) if explore else self.actor.get_deterministic_action(obs)

    def compute_value(self, obs: Tensor) -> Tensor:
        """V(s) in the env's own units."""
        return self.critic(self.obs_norm(obs)) * self.value_norm.std + self.value_norm.mean

    @torch.no_grad()
    def act(self, obs: Array, explore: bool = False, forward: Callable | None = None) -> Array:
        """Act on one observation or a batch. `forward` is a compiled `Agent.forward`, if the caller has one."""
        forward = forward or self
        obs_batch = torch.as_tensor(np.atleast_2d(obs), dtype=torch.float32, device=self.obs_norm.mean.device)
        action = forward(obs_batch, explore).cpu().numpy()
        return action if np.ndim(obs) > 1 else action[0]

    def learn(self, steps: RolloutBatch, progress: float, update: Callable | None = None) -> list[Metrics]:
        """Train on one rollout, `progress` of the way through the run. `update` is a compiled `Agent.update`."""
        update = update or self.update
        args = self.args
        learning_rate = args.learning_rate * (1 - progress if args.anneal_lr else 1)
        self.optimizer.param_groups[0]["lr"].fill_(learning_rate)
        obs = self.obs_norm(steps.obs).flatten(0, 1)  # (T N, O)
        action = steps.action.flatten(0, 1)  # (T N, A)
        with torch.no_grad():
            old_log_prob = self.actor.log_prob(obs, action)  # the policy is still the one that sampled the actions

        self.actor.train()
        metrics: list[Metrics] = [{"charts/learning_rate": learning_rate}]
        for epoch in range(args.update_epochs):
            # Recompute the advantages in each epoch, as the critic improves.
            advantage, value = compute_gae(self.compute_value, steps, args.gamma, args.gae_lambda)
            target = (advantage + value).flatten()
            advantage = advantage.flatten()
            if epoch == 0:
                explained_variance = 1 - advantage.var(correction=0) / target.var(correction=0)
                metrics.append({"values/estimate": value.mean(), "values/explained_variance": explained_variance})
                if args.normalize:
                    self.value_norm.update_statistics(target)
            advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-12)
            full_batch = Batch(obs, action, old_log_prob, advantage, self.value_norm(target))
            for indices in torch.randperm(len(obs), device=obs.device).split(args.batch_size):
                metrics.append(update(Batch(*(field[indices] for field in full_batch))))
            if args.target_kl is not None and metrics[-1]["policy/approx_kl"] > args.target_kl:
                break

        if args.normalize:
            self.obs_norm.update_statistics(steps.obs.flatten(0, 1))  # last, because it changes the policy
        if self.has_action_mask:  # the mask must pass through the normaliser unchanged
            self.obs_norm.mean[-self.action_dim :] = 0
            self.obs_norm.var[-self.action_dim :] = 1
        return metrics

    def update(self, batch: Batch) -> Metrics:
        """[6] One gradient step for both networks."""
        args = self.args
        clip_coef = math.inf if args.clip_coef is None else args.clip_coef
        actor_term, ratio = actor_loss(self.actor, batch, clip_coef)
        critic_term = critic_loss(self.critic, batch)
        entropy = self.actor.entropy(batch.obs)
        loss = actor_term + args.vf_coef * critic_term - args.ent_coef * entropy
        take_gradient_step(self.optimizer, loss, args.max_grad_norm)
        ratio_change = ratio - 1
        return {
            "losses/actor": actor_term.detach(),
            "losses/critic": critic_term.detach(),
            "policy/entropy": entropy.detach(),
            "policy/approx_kl": (ratio_change - ratio.clamp(min=1e-30).log()).mean(),
            "policy/clip_fraction": (ratio_change.abs() > clip_coef).float().mean(),
        }


def train(args: Args) -> Agent:
    validate_args(args)
    seed_rngs(args.seed)
    device = select_device(args)
    with configure_torch(args, device), make_vector_envs(args) as envs:
        agent = Agent(args, envs.obs_dim, envs.action_dim, envs.discrete, envs.choice_counts, envs.has_action_mask)
        agent.to(device)
        rollout = Rollout(args.num_steps, args.num_envs, envs.obs_dim, envs.action_size, device)
        rollout_size = args.num_steps * args.num_envs

        with Run(
            SCRIPT,
            args,
            agent=agent,
            buffers=[rollout],
            env=envs.first_env,
            make_env=make_env,
            step_multiple=rollout_size,
        ) as run:
            forward, update = run.compile(agent.forward, agent.update, after=4_000)
            rollout.mark_truncated()  # a resumed run starts new episodes
            obs = envs.reset(seed=derive_seed(args.seed, run.step))
            while run.should_continue():
                action = agent.act(obs, explore=True, forward=forward)
                next_obs, reward, terminated, truncated, infos = envs.step(action)
                episode_over = terminated | truncated
                rollout.add(obs, action, reward, next_obs, terminated, episode_over)
                for info in infos:
                    run.record_steps(1, info.get("episode_statistics"))

                if len(rollout) == args.num_steps:
                    progress = (run.step - rollout_size) / run.total_steps
                    for metrics in agent.learn(rollout.pop_batch(), progress, update):
                        run.record_metrics(metrics)
                obs = envs.reset_finished(episode_over, next_obs)

                if run.is_due(1000):
                    run.write_metrics()
                if run.is_due(args.eval_every):
                    run.evaluate(forward)
                if run.is_due(args.checkpoint_every) or run.get_minutes_since_checkpoint() > 5:
                    run.save_checkpoint()
    return agent


# ---------------------- The algorithm ends here. Validation, env construction and the runtime follow. -----------------

ALGORITHM = "ppo_clip"
API_VERSION = 3  # tells `labkit check` which names this script's functions have
SCRIPT: ScriptInfo = {
    "name": ALGORITHM,
    "fixed_args": ["hidden_sizes", "num_envs", "num_steps", "normalize", "action_mask"],
    "format_1_args": {"normalize": True, "min_std": 1e-4},
    "format_2_args": {"action_mask": False},
}


def validate_args(args: Args) -> None:
    validate_common_args(args)
    validate_range(args, "num_envs", at_least=1, at_most=128 if args.async_envs else 1024)
    validate_range(args, "num_steps", "update_epochs", at_least=1)
    validate_range(args, "vf_coef", "ent_coef", "min_std", at_least=0)
    validate_range(args, "clip_coef", "max_grad_norm", "target_kl", above=0)
    validate_range(args, "gae_lambda", at_least=0, at_most=1)
    first_update_step = args.num_envs * args.num_steps
    validate_range(args, "total_timesteps", at_least=first_update_step, reason="the step of the first update")


def make_env(args: Args, **extra: Any) -> Adapter:
    env = build_env(args, **extra)  # add your own wrappers around this
    return Adapter(env, allow_discrete=True, allow_multi_discrete=True, use_action_mask=args.action_mask)


def make_vector_envs(args: Args) -> VectorEnvs:
    make_one_env = functools.partial(make_env, args)
    return VectorEnvs(make_one_env, args.num_envs, use_subprocesses=args.async_envs, seed=args.seed)


def load_agent(run_dir: str | Path, name: str = "policy.pt") -> Agent:
    """Load a run's agent, on the CPU. It acts in `make_env(agent.args)`."""
    checkpoint = load_checkpoint(run_dir, name, SCRIPT)
    args = Args(**checkpoint["args"] | {"preset": None})  # the saved arguments already include their preset
    obs_dim, action_dim = checkpoint["sizes"]
    discrete = any(key.startswith("actor.logits") for key in checkpoint["agent"])
    agent = Agent(args, obs_dim, action_dim, discrete, **checkpoint["agent_kwargs"])
    restore_agent(agent, checkpoint)
    return agent.eval()


# ==== Generated runtime ===============================================================================================
# tools/sync.py pastes the rest of this file from runtime/. In a copy of the script, edit it like any other code.
#
#   interfaces        The types that a script and its runtime share.
#   arguments         Parse, resolve, validate and serialise the fields of `Args`.
#   devices           Select the device, configure torch for it, and allocate memory.
#   cpu_threads       Keep torch's CPU threads fast, both on an idle machine and beside other processes.
#   seeding           Seed, save and isolate the random number generators (RNGs).
#   env_builder       Build the env that --env-id names.
#   envs              The two wrappers around every env: `EpisodeMonitor` innermost, and `Adapter` outermost.
#   discrete_actions  Discrete action spaces, and the action masks that an env reports in its info.
#   episode_history   Resume in the middle of an episode, by replaying its seed and actions.
#   sub_envs          Present each env of a native gymnasium VectorEnv, such as EnvPool's, as an ordinary env.
#   vector_envs       Step several envs together, in this process, in one subprocess each, or as a native VectorEnv.
#   native_batches    Decide whether a native VectorEnv can step all envs as one batch, and reset part of that batch.
#   outliers          Keep a corrupt observation or reward out of the normalisers and the losses.
#   outlier_reports   Report each outlier, and repair statistics that it reached before it was detected.
#   checkpoint_files  Write and read the .pt files of a run directory.
#   serialization     Encode Python values as data that `torch.load(weights_only=True)` accepts, and decode them.
#   attributes        Save and restore the plain attributes of an agent or a buffer, which `state_dict` leaves out.
#   optimizers        Find an agent's optimizers, and save and restore their state.
#   checkpoints       Collect the state of a run for a checkpoint, and restore it.
#   progress          Count a run's steps and time, and decide what is due.
#   run_directory     Create and lock a run directory, and record the code and arguments of each launch in it.
#   run_store         Save a run's checkpoint and policy files, and resume from a checkpoint.
#   forks             Detect observations whose units differ in the env that a run is forked onto.
#   signals           Turn a signal into a request to stop, so that the loop can finish its iteration and save.
#   metrics           Write metrics to TensorBoard, and messages and a progress bar to the terminal.
#   evaluation        Evaluate a policy in an env of its own, without affecting training.
#   compilation       Compile acting and the update into one graph each, and fall back to eager execution if that fails.
#   cuda_graphs       Replay a compiled graph as a CUDA graph, which launches all its kernels with one call.
#   run               Compose the other parts into the one object that a training loop calls.
#
# ruff: noqa: E402, F811
import argparse
import collections
import contextlib
import copy
import ctypes
import dataclasses
import functools
import importlib
import inspect
import io
import json
import linecache
import logging
import math
import multiprocessing.connection
import operator
import os
import pickle
import random
import re
import shlex
import shutil
import signal
import sys
import threading
import time
import traceback
import types
import typing
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, Protocol, Self, SupportsFloat, TypedDict

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from torch import fx, nn
from torch.optim import Optimizer
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


# ---- interfaces: The types that a script and its runtime share.
class RunError(ValueError):
    """An error that the user can fix. The command line prints it without a traceback."""


class ScriptInfo(TypedDict):
    name: str  # the algorithm's name, which every checkpoint records
    fixed_args: list[str]  # the arguments that cannot change on resume
    format_1_args: dict[str, Any]  # the values that format 1 implies for arguments that it did not save
    format_2_args: NotRequired[dict[str, Any]]  # likewise for formats 1 and 2


class CommonArgs(Protocol):
    """The fields of `Args` that the runtime reads. They are properties because `Args` is frozen."""

    @property
    def batch_size(self) -> int: ...
    @property
    def hidden_sizes(self) -> tuple[int, ...]: ...
    @property
    def env_id(self) -> str: ...
    @property
    def env_kwargs(self) -> str: ...
    @property
    def max_episode_steps(self) -> int | None: ...
    @property
    def total_timesteps(self) -> int: ...
    @property
    def seed(self) -> int: ...
    @property
    def device(self) -> str: ...
    @property
    def threads(self) -> int | None: ...
    @property
    def compile(self) -> bool | None: ...
    @property
    def cudagraphs(self) -> bool: ...
    @property
    def eval_every(self) -> int: ...
    @property
    def eval_episodes(self) -> int: ...
    @property
    def stop_at_return(self) -> float | None: ...
    @property
    def keep_snapshots(self) -> bool: ...
    @property
    def run_dir(self) -> str | Path | None: ...
    @property
    def resume(self) -> str | Path | None: ...
    @property
    def auto_resume(self) -> bool: ...


# ---- arguments: Parse, resolve, validate and serialise the fields of `Args`.
def run_cli(args_class: type, train: Callable) -> None:
    """Parse the command line and train. Print a RunError as a message, without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Windows code pages cannot encode the γ in --help
    try:
        train(parse_args(args_class))
    except RunError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def parse_args[T](args_class: type[T], argv: list[str] | None = None) -> T:
    """Parse in two passes. The first reads only the flags that select the defaults of the second."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("--preset", nargs="?")
    parser.add_argument("--resume", nargs="?")
    parser.add_argument("--run-dir", "--run_dir", nargs="?")
    parser.add_argument("--auto-resume", "--auto_resume", action="store_true")
    known_flags, _ = parser.parse_known_args(argv)
    defaults = args_class(**vars(known_flags))

    integer_spec = tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT",
        instance_from_str=lambda tokens: parse_integer(tokens[0]),
        is_instance=lambda value: isinstance(value, int),
        str_from_instance=lambda value: [str(value)],
    )
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda field: integer_spec if field.type is int else None)
    return tyro.cli(args_class, args=argv, default=defaults, registry=registry)


def parse_integer(value: str | float) -> int:
    """Like `int`, but accept 1e6, and reject 1.5."""
    if not float(value).is_integer():
        raise RunError(f"Expected an integer, got {value}.")
    return int(float(value))


def resolve_args(
    args_class: type, overrides: dict[str, Any], presets: dict[str, dict[str, Any]], script: ScriptInfo
) -> dict[str, Any]:
    """Return the value of every field. Precedence: defaults < resumed checkpoint < preset < `overrides`."""
    overrides = apply_auto_resume(overrides)
    saved_args = load_saved_args(overrides.get("resume"), script)
    preset_name = overrides.get("preset")
    if preset_name is None or preset_name == saved_args.get("preset"):
        preset = {}  # the saved arguments already include their preset
    elif preset_name in presets:
        preset = presets[preset_name]
    else:
        raise RunError(f"--preset must be one of {', '.join(presets)}, got {preset_name}.")

    values = {field.name: get_default_value(field) for field in dataclasses.fields(args_class)}
    annotations = typing.get_type_hints(args_class)
    for name, value in (saved_args | preset | overrides).items():
        if name not in values:
            raise RunError(f"Args has no field {name}. To open a run that has it, use the script in its run directory.")
        values[name] = convert_value(value, annotations[name])

    is_requeued = values["auto_resume"] and values["run_dir"] in (None, values["resume"])
    fixed_names = script["fixed_args"] + (["seed"] if is_requeued else [])  # two seeds must not share a --run-dir
    for name in fixed_names:
        if name in saved_args and not np.array_equal(values[name], saved_args[name]):
            origin = "" if name in overrides else f" from --preset {preset_name}"
            saved_value = convert_value(saved_args[name], annotations[name])
            raise RunError(
                f"Cannot change {format_flag(name)} on resume: "
                f"the checkpoint has {saved_value}, got {values[name]}{origin}."
            )
    return values


def apply_auto_resume(overrides: dict[str, Any]) -> dict[str, Any]:
    """With `auto_resume`, set `resume` to `run_dir` if that directory has a checkpoint."""
    if not overrides.get("auto_resume"):
        return overrides
    run_dir = overrides.get("run_dir") or overrides.get("resume")
    if not run_dir:
        raise RunError("--auto-resume requires --run-dir.")
    if Path(run_dir, "checkpoint.pt").expanduser().is_file():
        return overrides | {"resume": run_dir}
    return overrides


def load_saved_args(resume: str | Path | None, script: ScriptInfo) -> dict[str, Any]:
    if not resume:
        return {}
    saved_args = load_checkpoint(resume, "checkpoint.pt", script)["args"]
    if not is_device_available(saved_args["device"]):  # the run may have moved to another machine
        saved_args["device"] = "auto"
    return saved_args


def get_default_value(field: dataclasses.Field) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def convert_value(value: Any, annotation: Any) -> Any:
    """Convert a value from JSON or NumPy to the annotated type. For `X | None`, that type is X."""
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):
        annotation = typing.get_args(annotation)[0]
    converters: dict[type, Callable] = {int: parse_integer, float: float, tuple: tuple, Path: Path}
    converter = converters.get(typing.get_origin(annotation) or annotation)
    return value if converter is None or value is None else converter(value)


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def validate_range(args: object, *names: str, reason: str = "", **bounds: float) -> None:
    """Raise RunError if a named field is out of `bounds`, whose keys are at_least, above, at_most and below.

    None is always valid. A tuple is validated element by element.
    """
    comparisons = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
    for name in names:
        for value in np.ravel(getattr(args, name)).tolist():
            if value is not None and not all(comparisons[key](value, bound) for key, bound in bounds.items()):
                expected = " and ".join(f"{key.replace('_', ' ')} {bound}" for key, bound in bounds.items())
                explanation = f" ({reason})" if reason else ""
                raise RunError(f"{format_flag(name)} must be {expected}{explanation}, got {value}.")


def validate_common_args(args: CommonArgs) -> None:
    """Validate the fields that every script has."""
    for name, value in vars(args).items():
        if isinstance(value, float) and not math.isfinite(value):
            raise RunError(f"{format_flag(name)} must be finite, got {value}.")
    validate_range(args, "learning_rate", "max_episode_steps", "eval_episodes", above=0)
    validate_range(args, "gamma", at_least=0, at_most=1)
    validate_range(args, "hidden_sizes", "threads", at_least=1, at_most=4096)
    validate_range(args, "batch_size", at_least=1, at_most=2**18)
    validate_range(args, "seed", "eval_every", "checkpoint_every", at_least=0, below=2**32)


def serialize_args(args: CommonArgs) -> dict[str, Any]:
    """Return the arguments as JSON values, without those that only locate the run directory."""
    values = {name: value for name, value in vars(args).items() if name not in ("run_dir", "resume", "auto_resume")}
    if not isinstance(args.env_kwargs, str):
        values["env_kwargs"] = json.dumps(args.env_kwargs, default=serialize_env_argument)
    return json.loads(json.dumps(values, default=to_json_value))


def to_json_value(value: Any) -> Any:
    """Convert a class or function to its name, a NumPy value to Python numbers, and anything else to text."""
    if callable(value):
        return f"{value.__module__}:{getattr(value, '__name__', 'factory')}"
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return str(value)


def serialize_env_argument(value: Any) -> Any:
    """Mark a value that JSON cannot represent, so that `build_env` never passes its description to an env."""
    if isinstance(value, np.ndarray | np.generic | Path):
        return to_json_value(value)
    return {"unsaved_value": re.sub(r" at 0x\w+", "", to_json_value(value))}  # an address differs in every process


# ---- devices: Select the device, configure torch for it, and allocate memory.
# SAC's defaults, a batch of 256 and two hidden layers of 256, are the smallest sizes at which a GPU was faster.
MIN_GPU_WORKLOAD = 256 * (256**2 + 256**2)


def select_device(args: CommonArgs) -> torch.device:
    """Resolve --device. "auto" selects CUDA for large networks, if every local rank can have a working GPU."""
    name = args.device
    if name == "auto":
        workload = args.batch_size * sum(size**2 for size in args.hidden_sizes)  # about the multiplications of a pass
        if workload < MIN_GPU_WORKLOAD and not args.cudagraphs:
            if torch.cuda.is_available():
                print("Using the CPU, since the networks are small. --device cuda selects the GPU.")
            return torch.device("cpu")
        rank_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if torch.cuda.device_count() >= rank_count and is_device_available("cuda"):
            return torch.device("cuda")
        if torch.cuda.is_available():
            print("Using the CPU: this PyTorch has no kernels for the GPU, or there are more ranks than GPUs.")
        return torch.device("cpu")
    if not is_device_available(name):
        raise RunError(f"--device must be a device that PyTorch can use here, such as cpu, got {name}.")
    if name.startswith("cuda:"):
        torch.cuda.set_device(name)
    return torch.device(name)


def is_device_available(name: str) -> bool:
    """Run one kernel, since torch.cuda.is_available() is also True for a GPU that this build does not support."""
    try:
        return torch.ones(1, device=name).exp().item() > 0
    except Exception:  # each backend raises a different type
        return False


@contextlib.contextmanager
def configure_torch(args: CommonArgs, device: torch.device) -> Iterator[None]:
    """Apply the process-wide torch settings for training, and restore the caller's on exit."""
    unset_invalid_cache_directory()
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(args.threads or min(2, torch.get_num_threads()))
        undo.enter_context(limit_spinning_under_load())

        # Adam's moments for dead ReLU units decay below 1e-38, where CPU arithmetic is slow.
        undo.callback(set_flush_denormal, torch.tensor(1e-40).item() == 0)
        set_flush_denormal(True)

        is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
        if is_amd and min((args.batch_size, *args.hidden_sizes)) >= 256:
            undo.enter_context(use_onednn_matmul())

        if device.type == "cuda":  # some CUDA kernels sum in a varying order, so that a seed would not repeat
            undo.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            torch.use_deterministic_algorithms(True, warn_only=True)
            deterministic: Any = torch.utils.deterministic  # that mode also fills each new tensor, at a kernel each
            undo.callback(setattr, deterministic, "fill_uninitialized_memory", deterministic.fill_uninitialized_memory)
            deterministic.fill_uninitialized_memory = False
        yield


def unset_invalid_cache_directory() -> None:
    """Unset TORCHINDUCTOR_CACHE_DIR if it cannot be created, since torch would then fail to build an optimizer."""
    try:
        os.makedirs(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or ".", exist_ok=True)
    except OSError as error:
        print(f"Cannot create TORCHINDUCTOR_CACHE_DIR, so using PyTorch's default cache directory: {error}")
        del os.environ["TORCHINDUCTOR_CACHE_DIR"]


@contextlib.contextmanager
def use_onednn_matmul() -> Iterator[None]:
    """On AMD processors, oneDNN multiplies large matrices faster than MKL. Allowing bf16 is how torch selects it."""
    matmul: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous_precision = matmul.fp32_precision
    matmul.fp32_precision = "bf16"
    probe = torch.full((256, 256), 1 + 2**-20)
    if not torch.equal(probe @ torch.eye(256), probe):  # this processor does round to bf16
        matmul.fp32_precision = previous_precision
    try:
        yield
    finally:
        matmul.fp32_precision = previous_precision


def allocate_buffer(capacity: int, width: int, flag: str = "--buffer-size") -> np.ndarray:
    """Allocate a (capacity, width) float32 array. Pages are committed lazily, so check physical memory now."""
    byte_count = 4 * capacity * width
    if sys.platform == "win32" or byte_count < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        with contextlib.suppress(MemoryError):
            return np.zeros((capacity, width), np.float32)
    raise RunError(f"The buffer needs {byte_count / 1e9:,.1f} GB, more than the available memory. Lower {flag}.")


# ---- cpu_threads: Keep torch's CPU threads fast, both on an idle machine and beside other processes.
POLL_SECONDS = 0.5
MAX_PREEMPTION_COUNT = 25  # per poll; with more, another process is competing for the cores
IDLE_POLL_COUNT = 20  # sleeping threads are preempted less, so the machine counts as idle only after this many polls


def find_openmp() -> ctypes.CDLL | None:
    """Return the OpenMP runtime that torch has loaded on Linux, or None."""
    if sys.platform != "linux":
        return None
    library = ctypes.CDLL(None)
    return library if hasattr(library, "GOMP_parallel") else None


def stop_openmp_threads() -> None:
    """Stop the OpenMP threads that the calling thread has started. The next parallel operation starts new ones."""
    if openmp := find_openmp():
        openmp.omp_pause_resource_all(1)  # 1 is omp_pause_soft


def set_flush_denormal(enabled: bool) -> None:
    """Set the mode in every thread. OpenMP's threads inherit it when they start, so stop the existing ones."""
    torch.set_flush_denormal(enabled)
    stop_openmp_threads()


def get_preemption_count() -> int:
    import resource  # Windows has no such module

    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw


@contextlib.contextmanager
def limit_spinning_under_load() -> Iterator[None]:
    """OpenMP's threads spin while they wait for each other. That is fastest, unless another process needs the cores.

    GNU OpenMP makes them sleep instead whenever the process has more OpenMP threads than cores. So while the machine
    is busy, a monitor thread keeps a pool of idle ones. The threads that compute stay the same, as do their results.
    """
    openmp = find_openmp()
    if openmp is None or torch.get_num_threads() == 1:
        yield
        return
    stop_event = threading.Event()

    def monitor_load() -> None:
        previous_count = get_preemption_count()
        idle_poll_count = 0
        while not stop_event.wait(POLL_SECONDS):
            count = get_preemption_count()
            if count - previous_count > MAX_PREEMPTION_COUNT:
                thread_count = len(os.sched_getaffinity(0)) + 1
                openmp.GOMP_parallel(openmp.getpid, None, thread_count, 0)  # start the pool, with a trivial task
                idle_poll_count = 0
            else:
                idle_poll_count += 1
            if idle_poll_count == IDLE_POLL_COUNT:
                stop_openmp_threads()
            previous_count = count
        stop_openmp_threads()

    monitor = threading.Thread(target=monitor_load, daemon=True)
    monitor.start()
    try:
        yield
    finally:
        stop_event.set()
        monitor.join()


# ---- seeding: Seed, save and isolate the random number generators (RNGs).
rng = np.random.RandomState()  # the agent's own NumPy generator, since an env may reseed the global one


def seed_rngs(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    rng.seed(seed)
    torch.manual_seed(seed)


def derive_seed(*numbers: int) -> int:
    """Hash integers into a seed. With seed + index, runs with adjacent seeds would share episodes."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0] >> 1)


def get_rng_states() -> dict[str, Any]:
    """Return the state of every RNG, in types that `torch.load(weights_only=True)` accepts."""
    states = {"python": random.getstate(), "torch": torch.get_rng_state()}
    for name, numpy_state in {"numpy": np.random.get_state(), "agent": rng.get_state()}.items():
        states[name] = tuple(item.tolist() if isinstance(item, np.ndarray) else item for item in numpy_state)
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state()
    return states


def set_rng_states(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    rng.set_state(states["agent"])
    torch.set_rng_state(states["torch"])
    if "cuda" in states and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(states["cuda"])


@contextlib.contextmanager
def preserve_rng_states() -> Iterator[None]:
    """Restore every RNG on exit, so that the enclosed code has no effect on training."""
    states = get_rng_states()
    try:
        yield
    finally:
        set_rng_states(states)


def call_with_torch_seed[T](seed: int, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call an env's code with a separate torch RNG stream, which it may sample or reseed without affecting the agent.

    This is torch.random.fork_rng, reduced to what is cheap enough for every env step.
    """
    cuda_state = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    cpu_state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(seed)
    if cuda_state is not None:
        torch.cuda.manual_seed(seed)
    try:
        return function(*args, **kwargs)
    finally:
        torch.default_generator.set_state(cpu_state)
        if cuda_state is not None:
            torch.cuda.set_rng_state(cuda_state)


# ---- env_builder: Build the env that --env-id names.
def build_env(args: CommonArgs, **extra: Any) -> EpisodeMonitor:
    """Build `args.env_id`: a gymnasium id, "module:Name-v0", "module:Class", or from Python a class or a factory."""
    kwargs = parse_env_kwargs(args.env_kwargs) | extra
    time_limit = kwargs.pop("max_episode_steps", args.max_episode_steps)
    if "sub_env" in extra:  # from VectorEnvs, which has already built the VectorEnv
        return EpisodeMonitor(extra["sub_env"], time_limit)
    constructor = find_env_constructor(args.env_id) or find_vector_entry_point(args.env_id, time_limit)
    redirect_mujoco_warnings()
    warnings.filterwarnings("ignore", ".*is out of date")  # published results use the v4 MuJoCo envs
    torch_seed = np.random.randint(2**31)
    try:
        if constructor is not None:
            return EpisodeMonitor(call_with_torch_seed(torch_seed, construct_env, constructor, kwargs), time_limit)
        kwargs |= {"max_episode_steps": -1, "disable_env_checker": True}  # EpisodeMonitor replaces both wrappers
        env = call_with_torch_seed(torch_seed, gym.make, args.env_id, **kwargs)
    except (gym.error.Error, ImportError) as error:
        raise make_build_error(args.env_id, error) from error
    except TypeError as error:
        if re.search(r"unexpected keyword argument|missing \d+ required", str(error)):
            raise make_build_error(args.env_id, error) from error
        raise  # a bug in the env's own code keeps its traceback
    assert env.unwrapped.spec is not None
    return EpisodeMonitor(env, time_limit or gym.spec(env.unwrapped.spec.id).max_episode_steps)


def construct_env(constructor: Callable[..., Any], kwargs: dict[str, Any]) -> gym.Env:
    """Call a class or a factory. If the result is a VectorEnv, return its one env."""
    takes_env_count = "num_envs" in inspect.signature(constructor).parameters
    env = constructor(**({"num_envs": 1} | kwargs if takes_env_count else kwargs))
    if isinstance(env, gym.vector.VectorEnv):
        return SubEnv(make_driver(functools.partial(constructor, **kwargs), env, env_count=1))
    return env


def parse_env_kwargs(env_kwargs: str | dict[str, Any]) -> dict[str, Any]:
    if not isinstance(env_kwargs, str):
        return dict(env_kwargs)
    try:
        kwargs = {**json.loads(env_kwargs)}
    except (ValueError, TypeError):
        raise RunError(f"""--env-kwargs must be a JSON object such as '{{"g": 9.8}}', got {env_kwargs}""") from None
    for name, value in kwargs.items():
        if '{"unsaved_value": ' in json.dumps(value):  # the marker that serialize_env_argument writes
            raise RunError(
                f"The env argument {name} was not saved, because JSON cannot represent it.\n"
                f"Pass all env arguments again, with --env-kwargs or from Python as env_kwargs={{{name!r}: ...}}."
            )
    return kwargs


def find_env_constructor(env_id: str | Callable[..., gym.Env]) -> Callable[..., gym.Env] | None:
    """Return the class or factory that `env_id` names, or None for an id in gymnasium's registry."""
    if callable(env_id):
        return env_id
    module_name, separator, name = env_id.partition(":")
    if not separator:
        return None
    if not re.fullmatch(r"[\w-][\w.-]*", module_name):
        raise make_build_error(env_id, f"{module_name} is not a module name.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if f"{module_name}.".startswith(f"{error.name}."):
            raise make_build_error(env_id, error) from error
        raise  # the module exists, and one of its own imports failed
    candidate = getattr(module, name, None)
    is_env_class = inspect.isclass(candidate) and issubclass(candidate, gym.Env | gym.vector.VectorEnv)
    return candidate if is_env_class else None  # never a function: a saved env_id must not call arbitrary code


def find_vector_entry_point(env_id: str, time_limit: int | None) -> Callable[..., Any] | None:
    """Return a constructor if `env_id` is registered with a vector_entry_point alone."""
    spec = gym.registry.get(env_id.rpartition(":")[2])
    if spec is None or spec.entry_point is not None:
        return None
    entry_point: Any = spec.vector_entry_point  # called directly, since gym.make_vec overwrites EnvPool's `spec`
    constructor = entry_point if callable(entry_point) else gym.envs.registration.load_env_creator(entry_point)
    limit_kwargs = {"max_episode_steps": time_limit or spec.max_episode_steps} if spec.max_episode_steps else {}
    return functools.partial(constructor, **spec.kwargs | limit_kwargs)


def make_build_error(env_id: object, cause: object) -> RunError:
    return RunError(
        f"Cannot make {to_json_value(env_id)}: {' '.join(str(cause).split())}\n"
        "Check --env-id and --env-kwargs. For Name-v0 in my_env.py, use --env-id my_env:Name-v0."
    )


def redirect_mujoco_warnings() -> None:
    """Print MuJoCo's warnings to stderr only. By default it also writes MUJOCO_LOG.TXT to the current directory."""

    def print_warning(message: str) -> None:
        if "'settotalmass' is deprecated" not in message:  # about gymnasium's HalfCheetah model, not the user's code
            print(f"MuJoCo warning: {message}", file=sys.stderr)

    with contextlib.suppress(Exception):  # if MuJoCo cannot be imported, only an env that needs it should fail
        mujoco = importlib.import_module("mujoco")
        if mujoco.get_mju_user_warning() is None:
            mujoco.set_mju_user_warning(print_warning)


# ---- envs: The two wrappers around every env: `EpisodeMonitor` innermost, and `Adapter` outermost.
MAX_UNLIMITED_EPISODE_STEPS = 100_000  # an episode without a time limit is assumed to be endless after this many
MAX_FLOAT32 = float(np.finfo(np.float32).max)


class EpisodeStatistics(NamedTuple):
    episode_return: float
    episode_length: int


def make_env_error(method: str, received: Any, expected: str) -> RunError:
    """Return the error for an env method whose result breaks the gymnasium API."""
    description = " ".join(str(received).split())[:120]
    if isinstance(received, tuple):
        description = f"{len(received)} values, {description}"
    elif isinstance(received, np.ndarray):
        description = f"shape {received.shape}, {description}"
    return RunError(f"env.{method} returned {description}; expected {expected}.")


class EpisodeMonitor(gym.Wrapper):
    """Validate the env's API, apply the time limit, and sum the return before any wrapper can change the rewards."""

    def __init__(self, env: gym.Env, time_limit: int | None) -> None:
        super().__init__(env)
        self.episode_monitor = self  # outer wrappers find it with get_wrapper_attr
        self.time_limit = time_limit
        self.episode_return = 0.0
        self.episode_length = 0
        self.torch_seed = 0
        signature = inspect.signature(env.unwrapped.reset)
        try:
            signature.bind_partial(seed=None, options=None)
        except TypeError:
            raise RunError(f"env.reset takes {list(signature.parameters)}; expected seed and options.") from None

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        self.episode_return = 0.0
        self.episode_length = 0
        self.torch_seed = np.random.randint(2**31)
        result = call_with_torch_seed(self.torch_seed, self.env.reset, seed=seed, options=options)
        match result:
            case (obs, dict() | None as info):
                return obs, info or {}
        raise make_env_error("reset", result, "2 values: (observation, info)")

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.torch_seed += 1
        result = call_with_torch_seed(self.torch_seed, self.env.step, action)
        try:
            obs, raw_reward, terminated, truncated, info = result
            reward = np.asarray(raw_reward, float).item()
            terminated = bool(terminated)
            info = {**(info or {})}
        except (TypeError, ValueError):
            expected = "5 values: (observation, scalar reward, terminated, truncated, info)"
            raise make_env_error("step", result, expected) from None
        self.episode_return += reward
        self.episode_length += 1
        if self.time_limit is None and self.episode_length > MAX_UNLIMITED_EPISODE_STEPS:
            raise RunError(
                f"An episode has lasted {MAX_UNLIMITED_EPISODE_STEPS:,} steps, and the env has no time limit. "
                "Add one to the command, such as --max-episode-steps 1000."
            )
        is_time_up = self.time_limit is not None and self.episode_length >= self.time_limit
        return obs, reward, terminated, truncated or is_time_up, info


def validate_observation_space(space: gym.Space, name: str = "observation_space") -> None:
    """Raise RunError unless every part of `space` is a fixed-size vector."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple) and len(space) > 0:
        for key in get_space_keys(space):
            validate_observation_space(space[key], f"{name}[{key!r}]")
    elif isinstance(space, gym.spaces.Box):
        if len(space.shape) >= (2 if space.dtype == np.uint8 else 3):
            raise RunError(f"{name} has shape {space.shape}; expected vectors, not images.")
    else:
        with contextlib.suppress(NotImplementedError, ValueError):
            if gym.spaces.flatdim(space) > 0:
                return
        raise RunError(f"{name} is a {type(space).__name__}; expected a fixed-size space, such as Box or Discrete.")


def get_space_keys(space: gym.spaces.Dict | gym.spaces.Tuple) -> list[Any]:
    return list(space.keys() if isinstance(space, gym.spaces.Dict) else range(len(space)))


def split_observation(space: gym.Space, obs: Any) -> list[Any]:
    """Return the arrays of `obs` in the order of gym.spaces.flatten, which would cast each to its Box's dtype."""
    if isinstance(space, gym.spaces.Box):
        return [obs]
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return [array for key in get_space_keys(space) for array in split_observation(space[key], obs[key])]
    return [gym.spaces.flatten(space, obs)]


def is_all_finite(values: np.ndarray) -> bool:
    is_finite = np.isfinite(values)
    return np.count_nonzero(is_finite) == is_finite.size  # faster than .all() on a small array


def detect_action_mask(env: gym.Env) -> bool:
    with preserve_rng_states():
        return "action_mask" in env.reset(seed=0)[1]


class Adapter(gym.Wrapper):
    """The env as the networks see it: flat float32 observations, actions in [-1, 1], and only finite values.

    The last `info` of an episode has its `EpisodeStatistics`, under "episode_statistics". If a discrete env reports
    info["action_mask"], the mask is appended to every observation, as its last `action_dim` values.
    """

    def __init__(
        self,
        env: gym.Env,
        allow_discrete: bool = False,
        allow_multi_discrete: bool = False,  # MultiDiscrete and MultiBinary
        use_action_mask: bool = True,
    ) -> None:
        super().__init__(env if env.has_wrapper_attr("episode_monitor") else EpisodeMonitor(env, time_limit=None))
        self.monitor: EpisodeMonitor = self.get_wrapper_attr("episode_monitor")
        self.history = EpisodeHistory()

        space: Any = env.action_space
        self.env_action_space = space
        self.discrete = not isinstance(space, gym.spaces.Box)
        self.choice_counts = get_choice_counts(space)
        if isinstance(space, gym.spaces.Discrete) and allow_discrete:
            self.action_dim = int(space.n)
            self.action_space = gym.spaces.Discrete(space.n)  # numbered from 0
        elif self.choice_counts and allow_multi_discrete:
            self.action_dim = sum(self.choice_counts)
            self.action_space = gym.spaces.MultiDiscrete(list(self.choice_counts))
        elif isinstance(space, gym.spaces.Box) and np.issubdtype(space.dtype, np.floating):
            low = space.low.astype(float)
            high = space.high.astype(float)
            if np.abs([low, high]).max() >= MAX_FLOAT32:
                raise RunError("action_space is unbounded; expected a Box with finite low and high.")
            self.action_center = (high + low) / 2
            self.action_radius = (high - low) / 2
            self.action_dim = low.size
            self.action_space = gym.spaces.Box(-1, 1, (self.action_dim,))
        else:
            raise RunError(f"action_space is {space}; expected a float Box. See ppo_clip.py and dqn_discrete.py.")

        validate_observation_space(env.observation_space)
        self.env_observation_space = env.observation_space
        self.use_action_mask = use_action_mask and self.discrete
        self.has_action_mask = self.use_action_mask and detect_action_mask(self.env)
        self.env_obs_dim = gym.spaces.flatdim(env.observation_space)
        self.obs_dim = self.env_obs_dim + (self.action_dim if self.has_action_mask else 0)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (self.obs_dim,))

    def flatten_observation(self, obs: Any, method: str) -> np.ndarray:
        """Flatten and validate an observation. `method` names the env method that returned it."""
        try:
            flat_obs = np.concatenate(split_observation(self.env_observation_space, obs), axis=None, dtype=np.float32)
            if len(flat_obs) == self.env_obs_dim and is_all_finite(flat_obs):
                return flat_obs
        except (TypeError, ValueError, LookupError):
            pass
        raise make_env_error(
            method, obs, f"a finite observation in its observation_space, {self.env_observation_space}"
        )

    def append_action_mask(self, flat_obs: np.ndarray, info: dict, episode_over: bool = False) -> np.ndarray:
        if self.has_action_mask:
            mask = read_action_mask(info, self.choice_counts or (self.action_dim,), episode_over)
            return np.concatenate([flat_obs, mask])
        if self.use_action_mask and "action_mask" in info:
            raise RunError('The first env.reset returned no info["action_mask"]; expected one always or never.')
        return flat_obs

    def convert_action(self, action: np.ndarray) -> Any:
        """Convert the agent's action to the env's action space."""
        space = self.env_action_space
        if self.discrete:
            return convert_discrete_action(space, action)
        if not is_all_finite(action):
            raise RunError(f"The agent returned the action {action}; expected finite values.")
        scaled_action = self.action_center + self.action_radius * np.asarray(action).reshape(space.shape)
        return np.asarray(np.minimum(np.maximum(scaled_action, space.low), space.high), space.dtype)  # faster than clip

    def convert_transition(self, obs: Any, action: Any, reward: float, next_obs: Any, terminated: bool) -> tuple:
        """Convert a demonstration's transition from the env's own units to the arguments of `ReplayBuffer.add`."""
        space = self.env_action_space
        if self.discrete:
            raise RunError(f"convert_transition needs a Box action_space, got {space}.")
        offset = np.ravel(action) - self.action_center.ravel() if np.size(action) == self.action_dim else np.inf
        radius = self.action_radius.ravel()
        if not (np.abs(offset) <= radius * (1 + 1e-6)).all():
            raise RunError(f"A demonstration has the action {action}; expected one in the env's action_space, {space}.")
        if not abs(reward) <= MAX_FLOAT32:
            raise RunError(f"A demonstration has the reward {reward}; expected a finite reward.")
        flat_action = (offset / np.where(radius > 0, radius, 1)).clip(-1, 1)
        source = "step, in a demonstration,"
        flat_obs = self.flatten_observation(obs, source)
        return flat_obs, flat_action, float(reward), self.flatten_observation(next_obs, source), bool(terminated)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        obs, info = self.env.reset(seed=seed, options=options)
        flat_obs = self.append_action_mask(self.flatten_observation(obs, "reset"), info)
        self.history.record_reset(seed, flat_obs)
        return flat_obs, info

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self.env.step(self.convert_action(action))
        if not abs(float(reward)) <= MAX_FLOAT32:
            raise make_env_error("step", f"the reward {reward}", "a finite reward that fits in float32")
        flat_obs = self.append_action_mask(self.flatten_observation(obs, "step"), info, terminated or truncated)
        self.history.record_step(action, flat_obs, episode_over=terminated or truncated)
        if terminated or truncated:
            info["episode_statistics"] = EpisodeStatistics(self.monitor.episode_return, self.monitor.episode_length)
        return flat_obs, float(reward), bool(terminated), bool(truncated), info


# ---- discrete_actions: Discrete action spaces, and the action masks that an env reports in its info.
def get_choice_counts(space: gym.Space) -> tuple[int, ...] | None:
    """Return the number of choices of each component of a MultiDiscrete or MultiBinary action, or else None."""
    if isinstance(space, gym.spaces.MultiDiscrete):
        return tuple(space.nvec.ravel().tolist())
    if isinstance(space, gym.spaces.MultiBinary):
        return (2,) * gym.spaces.flatdim(space)
    return None


def convert_discrete_action(space: Any, action: np.ndarray) -> Any:
    """Convert choices that are numbered from 0 to an element of `space`."""
    if isinstance(space, gym.spaces.Discrete):
        return int(space.start) + int(action)
    start = space.start if isinstance(space, gym.spaces.MultiDiscrete) else 0
    return (start + np.reshape(action, space.shape)).astype(space.dtype)


def read_action_mask(info: dict, choice_counts: tuple[int, ...], episode_over: bool) -> np.ndarray:
    """Return info["action_mask"] as one float32 vector, with 1 for each valid choice of each component."""
    raw_mask = info.get("action_mask")
    try:
        mask = np.concatenate([*raw_mask], axis=None, dtype=np.float32)  # type: ignore[misc]
    except (TypeError, ValueError):
        mask = np.empty(0, np.float32)
    if len(mask) == sum(choice_counts) and ((mask == 0) | (mask == 1)).all():
        component_masks = np.split(mask, np.cumsum(choice_counts[:-1], dtype=int))
        if all(component_mask.any() for component_mask in component_masks):
            return mask
    if episode_over:  # no action follows, so the env need not allow any
        return np.ones(sum(choice_counts), np.float32)
    raise RunError(
        f"""info["action_mask"] is {" ".join(str(raw_mask).split())[:120]}; expected {sum(choice_counts)} values, """
        "each 0 or 1, that allow at least one action."
    )


def get_valid_action(space: Any, mask: np.ndarray, index: int) -> Any:
    """Return the action that takes the valid choice number `index`, such as 0 or -1, in each component."""
    choice_counts = get_choice_counts(space) or (space.n,)
    component_masks = np.split(mask, np.cumsum(choice_counts[:-1], dtype=int))
    return np.reshape([np.flatnonzero(component_mask)[index] for component_mask in component_masks], space.shape)


# ---- episode_history: Resume in the middle of an episode, by replaying its seed and actions.
class EpisodeHistory:
    """An env's state cannot be saved, but the seed and the actions of the current episode reproduce it."""

    def __init__(self) -> None:
        self.seed: int | None = None  # None if the episode has ended, or was not seeded
        self.actions: list[np.ndarray] = []
        self.checksums: list[int] = []  # one for each observation, to verify a replay

    def record_reset(self, seed: int | None, obs: np.ndarray) -> None:
        self.seed = seed
        self.actions = []
        self.checksums = [zlib.crc32(obs.data)]

    def record_step(self, action: np.ndarray, obs: np.ndarray, episode_over: bool) -> None:
        if episode_over:
            self.seed = None
        elif self.seed is not None:
            self.actions.append(np.array(action))
            self.checksums.append(zlib.crc32(obs.data))

    def state_dict(self) -> dict[str, Any] | None:
        if self.seed is None:
            return None
        return {"seed": int(self.seed), "actions": torch.tensor(np.array(self.actions)), "checksums": self.checksums}


def replay_episode(env: gym.Env, history: dict[str, Any]) -> np.ndarray | None:
    """Repeat the actions of an `EpisodeHistory.state_dict()`, and return the last observation.

    Return None at the first observation that differs from the record, as in a noisy env or on a real robot. So an
    action is only ever repeated on the observation that the agent chose it for.
    """
    with preserve_rng_states():
        obs, _ = env.reset(seed=history["seed"])
        for action, checksum in zip(history["actions"].numpy(), history["checksums"], strict=False):
            if zlib.crc32(obs.data) != checksum:
                return None
            obs, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                return None
    return obs if zlib.crc32(obs.data) == history["checksums"][-1] else None


# ---- sub_envs: Present each env of a native gymnasium VectorEnv, such as EnvPool's, as an ordinary env.
class VectorEnvDriver:
    """Step and reset a VectorEnv, and keep each env's result in the form of gymnasium's Env API."""

    def __init__(self, constructor: functools.partial, vector_env: gym.vector.VectorEnv) -> None:
        self.constructor = constructor  # makes another instance, given `num_envs`
        self.vector_env = vector_env
        self.env_count = vector_env.num_envs
        self.batched_space = batch_space(vector_env.single_observation_space, self.env_count)
        self.autoreset_mode = AutoresetMode(vector_env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self.step_results: list[tuple] = []
        self.reset_results: dict[int, tuple] = {}  # by index, for the envs that are at the start of an episode

    def step(self, actions: list[Any]) -> None:
        space = self.vector_env.single_action_space
        output: Any = create_empty_array(space, self.env_count)
        batched_action = concatenate(space, actions, output)
        observations, rewards, terminations, truncations, infos = self.vector_env.step(batched_action)
        self.step_results = []
        self.reset_results = {}
        for index, obs in enumerate(iterate(self.batched_space, observations)):
            info = select_info(infos, index, self.env_count)
            is_same_step = self.autoreset_mode == AutoresetMode.SAME_STEP or "final_obs" in info
            if is_same_step and (terminations[index] or truncations[index]):
                if "final_obs" not in info:
                    raise RunError('A VectorEnv in the SAME_STEP mode ended an episode; expected info["final_obs"].')
                final_obs = info.pop("final_obs")
                final_info = info.pop("final_info", {})
                self.reset_results[index] = (obs, info)  # `obs` already belongs to the next episode
                obs = final_obs
                info = final_info
            self.step_results.append((obs, rewards[index], terminations[index], truncations[index], info))

    def reset(self, seed: int | None) -> None:
        observations, infos = self.vector_env.reset(seed=seed)
        rows = enumerate(iterate(self.batched_space, observations))
        self.reset_results = {index: (obs, select_info(infos, index, self.env_count)) for index, obs in rows}


def select_info(infos: dict | list[dict], index: int, row_count: int) -> dict:
    """Return one env's part of a VectorEnv's info, where the mask "_key" tells which envs have reported "key"."""
    if isinstance(infos, list):  # from gymnasium's DictInfoToList
        return dict(infos[index])
    info = {}
    for key, value in infos.items():
        mask = infos.get(f"_{key}")
        if str(key).startswith("_") or (mask is not None and not mask[index]):
            continue
        if isinstance(value, dict):
            info[key] = select_info(value, index, row_count)
        else:
            has_rows = isinstance(value, list | tuple) or np.ndim(value) > 0
            info[key] = value[index] if has_rows and len(value) == row_count else value
    return info


class SubEnv(gym.Env):
    """Env `index` of a VectorEnv. If there are several, `VectorEnvs` calls the driver first, for all of them."""

    def __init__(self, driver: VectorEnvDriver, index: int = 0) -> None:
        self.driver = driver
        self.index = index
        self.final_action: Any = None  # the action that ended the episode, until the next reset
        self.source_module = driver.constructor.func.__module__  # a run records whether this file changes
        self.observation_space = driver.vector_env.single_observation_space
        self.action_space = driver.vector_env.single_action_space
        self.metadata = driver.vector_env.metadata
        self.render_mode = driver.vector_env.render_mode

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        if self.driver.env_count == 1:
            if self.final_action is not None and self.driver.autoreset_mode == AutoresetMode.NEXT_STEP:
                self.driver.step([self.final_action])  # its autoreset, which an explicit reset may leave pending
            self.driver.reset(seed)
        self.final_action = None
        return self.driver.reset_results[self.index]

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        if self.driver.env_count == 1:
            self.driver.step([action])
        obs, reward, terminated, truncated, info = self.driver.step_results[self.index]
        self.final_action = action if terminated or truncated else None
        return obs, reward, terminated, truncated, info

    def render(self) -> Any:
        frames = self.driver.vector_env.render()
        return None if frames is None else frames[self.index]

    def close(self) -> None:
        self.driver.vector_env.close()


def make_driver(constructor: functools.partial, vector_env: gym.vector.VectorEnv, env_count: int) -> VectorEnvDriver:
    with contextlib.suppress(TypeError):
        inspect.signature(constructor).bind(num_envs=env_count)
        if vector_env.num_envs == env_count:
            return VectorEnvDriver(constructor, vector_env)
    vector_env.close()
    raise RunError("The VectorEnv's constructor must make num_envs envs. Set that with --num-envs, not --env-kwargs.")


# ---- vector_envs: Step several envs together, in this process, in one subprocess each, or as a native VectorEnv.
class VectorEnvs:
    """`env_count` envs without autoreset, so that `step` always returns the true next observation."""

    def __init__(self, make_env: Callable[..., Adapter], env_count: int, *, use_subprocesses: bool, seed: int) -> None:
        self.env_count = env_count
        self.envs: list[Adapter] = []
        self.subprocesses: SubprocessEnvs | None = None
        self.driver: VectorEnvDriver | None = None  # of a native VectorEnv, which steps all of `envs` at once
        with contextlib.ExitStack() as stack:  # closes the envs if a later one fails
            env = stack.enter_context(make_env())
            self.obs_dim = env.obs_dim
            self.action_dim = env.action_dim
            self.action_size = math.prod(env.action_space.shape or ())  # the number of values in one action
            self.discrete = env.discrete
            self.choice_counts = env.choice_counts
            self.has_action_mask = env.has_action_mask
            if use_subprocesses:
                stack.close()  # this env was needed only for its sizes
                self.subprocesses = SubprocessEnvs(make_env, env_count, seed)
                stack.callback(self.subprocesses.close)
            elif driver := make_batch_driver(env, env_count):
                stack.close()
                stack.callback(driver.vector_env.close)
                self.driver = driver
                self.envs = [make_env(sub_env=SubEnv(driver, index)) for index in range(env_count)]
            else:
                try:
                    self.envs = [env] + [stack.enter_context(make_env()) for _ in range(env_count - 1)]
                except Exception as error:
                    advice = "Use --num-envs 1 --eval-every 0."
                    raise RunError(f"Cannot make a second env: {error!r}\n{advice}") from error
                if env_count > 1 and detect_shared_state(env, self.envs[1]):
                    raise RunError(
                        f"Instances of {type(env.unwrapped).__name__} share global state: stepping one changed "
                        "another. Use --num-envs 1 or --async-envs."
                    )
            self.exit_stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.exit_stack.close()

    @property
    def first_env(self) -> Adapter | None:
        """The first env, or None if it cannot be stepped alone in this process."""
        return self.envs[0] if self.envs and not self.driver else None

    def resume_episodes(self, first_obs: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Return `obs` and `episode_over` for `reset_finished`. Only the first env can continue, from `first_obs`."""
        obs = np.zeros((self.env_count, self.obs_dim), np.float32)
        episode_over = np.ones(self.env_count, bool)
        if first_obs is not None:
            obs[0] = first_obs
            episode_over[0] = False
        return obs, episode_over

    def reset(self, seed: int) -> np.ndarray:
        if self.subprocesses:
            return self.subprocesses.call("reset", seed=seed)[0]
        if self.driver:
            call_driver(self.driver.reset, seed)
        return np.array([env.reset(seed=seed + index)[0] for index, env in enumerate(self.envs)])

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, list[dict]]:
        """Return next_obs, reward, terminated and truncated with one row per env, and a list of each env's info."""
        if self.subprocesses:
            next_obs, reward, terminated, truncated, batched_info = self.subprocesses.call("step", actions)
            return next_obs, reward, terminated, truncated, [dict(items) for items in batched_info["items"]]
        if self.driver:
            env_actions = [env.convert_action(action) for env, action in zip(self.envs, actions, strict=True)]
            call_driver(self.driver.step, env_actions)
        results = [env.step(action) for env, action in zip(self.envs, actions, strict=True)]
        next_obs, reward, terminated, truncated, infos = zip(*results, strict=True)
        return np.array(next_obs), np.array(reward), np.array(terminated), np.array(truncated), list(infos)

    def reset_finished(self, episode_over: np.ndarray, obs: np.ndarray, seed: int | None = None) -> np.ndarray:
        """Reset the envs where `episode_over` is True, and return `obs` with their new observations."""
        if not episode_over.any():
            return obs
        if seed is not None and episode_over.all():
            return self.reset(seed)
        if self.subprocesses:
            return self.subprocesses.call("reset", seed=seed, options={"reset_mask": episode_over})[0]
        if self.driver:
            call_driver(reset_selected_envs, self.driver, episode_over)  # unseeded, since its envs may share one RNG
        new_obs = obs.copy()
        for index in np.flatnonzero(episode_over).tolist():
            new_obs[index], _ = self.envs[index].reset(seed=None if seed is None else seed + index)
        return new_obs


class SubprocessEnvs:
    """gymnasium's AsyncVectorEnv, with a RunError in place of a hang when a worker fails."""

    def __init__(self, make_env: Callable[[], Adapter], env_count: int, seed: int) -> None:
        worker_seeds = [derive_seed(seed, index, 0, 2) for index in range(env_count)]
        other_processes = set(multiprocessing.active_children())
        try:
            self.vector_env = gym.vector.AsyncVectorEnv(
                [functools.partial(WorkerEnv, make_env, worker_seed, os.getpid()) for worker_seed in worker_seeds],
                context="spawn",
                autoreset_mode=gym.vector.AutoresetMode.DISABLED,
            )
        except (EOFError, ConnectionError):
            kill_processes(set(multiprocessing.active_children()) - other_processes)
            raise RunError("An env worker exited while it was starting. Its own error is printed above.") from None
        self.is_call_pending = False

    def call(self, method: str, *args: Any, **kwargs: Any) -> tuple:
        """Call "reset" or "step" in the workers."""
        self.is_call_pending = True
        try:
            result = getattr(self.vector_env, method)(*args, **kwargs)
        except (EOFError, ConnectionError):
            raise RunError(self.describe_dead_worker()) from None
        self.is_call_pending = False
        for message in result[-1].get("error", []):
            if message:
                raise RunError(message)
        return result

    def describe_dead_worker(self) -> str:
        processes = self.vector_env.processes
        exited = multiprocessing.connection.wait([process.sentinel for process in processes], timeout=5)
        for index, process in enumerate(processes):
            if process.sentinel in exited:
                process.join()
                return f"Env worker {index} (pid {process.pid}) died with exit code {process.exitcode}."
        return "An env worker closed its connection."

    def close(self) -> None:
        if self.is_call_pending:  # a worker is dead or stuck, so gymnasium's close would wait for ever
            kill_processes(self.vector_env.processes)
            self.vector_env.closed = True
        self.vector_env.close()


def kill_processes(processes: Iterable[multiprocessing.process.BaseProcess]) -> None:
    for process in processes:
        process.kill()  # workers ignore SIGTERM
        process.join()


class WorkerEnv(gym.Wrapper):
    """An env in a subprocess. It returns an exception as text, since gymnasium hangs on one that it cannot pickle."""

    def __init__(self, make_env: Callable[[], Adapter], seed: int, trainer_pid: int) -> None:
        if os.getpid() != trainer_pid:  # gymnasium also builds one instance in the trainer, to read its spaces
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)  # the trainer finishes its step, and then closes the workers
            seed_rngs(seed)
        super().__init__(make_env())

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        try:
            return self.env.reset(seed=seed)[0], {}
        except Exception as error:
            return self.observation_space.sample(), {"error": format_worker_error(error)}

    def step(self, action: np.ndarray) -> tuple[Any, Any, bool, bool, dict]:
        try:
            obs, reward, terminated, truncated, info = self.env.step(action)
        except Exception as error:
            return self.observation_space.sample(), 0.0, False, False, {"error": format_worker_error(error)}
        return obs, reward, terminated, truncated, {"items": get_picklable_items(info)}


def format_worker_error(error: Exception) -> str:
    return str(error) if isinstance(error, RunError) else "".join(traceback.format_exception(error))


def get_picklable_items(info: dict) -> list[tuple]:
    """Return the items of `info` that can be sent to the trainer. gymnasium passes a list on without batching it."""
    items = []
    for item in info.items():
        with contextlib.suppress(Exception):  # a value such as a simulator's handle can fail in any way
            pickle.dumps(item)
            items.append(item)
    return items


def detect_shared_state(env: Adapter, other_env: Adapter) -> bool:
    """Return True if stepping `other_env` changes a step of `env`, as when both keep their state in a global."""

    def get_action(obs: np.ndarray, index: int) -> Any:
        """Return one of two different actions, for an `index` of 0 or -1."""
        if not env.discrete:
            return np.full(env.action_dim, 0.5 if index else -0.5)
        mask = obs[-env.action_dim :] if env.has_action_mask else np.ones(env.action_dim)
        return get_valid_action(env.action_space, mask, index)

    def run_trial(step_other_env: bool) -> tuple[list[float], float]:
        with preserve_rng_states():
            obs, _ = env.reset(seed=0)
            if step_other_env:
                with preserve_rng_states():  # a shared RNG is harmless
                    other_obs, _ = other_env.reset(seed=1)
                    other_env.step(get_action(other_obs, 0))
            obs, reward, _, _, _ = env.step(get_action(obs, -1))
        return obs.tolist(), reward

    isolated = run_trial(step_other_env=False)
    interleaved = run_trial(step_other_env=True)
    if isolated == interleaved:
        return False
    # An env that ignores its seed also differs between trials, but not in the same way every time.
    return all(run_trial(False) == isolated and run_trial(True) == interleaved for _ in range(9))


# ---- native_batches: Decide whether a native VectorEnv can step all envs as one batch, and reset part of that batch.
def make_batch_driver(env: Adapter, env_count: int) -> VectorEnvDriver | None:
    """Return a driver of `env_count` envs like `env`, or None if each env needs an instance of its own."""
    sub_env = env.unwrapped
    if not isinstance(sub_env, SubEnv) or env_count == 1:
        return None
    if env.env is not env.monitor or env.monitor.env is not sub_env:
        print("Stepping the envs one by one, which is slower: make_env wraps each. Wrap the VectorEnv instead.")
        return None
    constructor = sub_env.driver.constructor
    vector_env = call_with_torch_seed(np.random.randint(2**31), constructor, num_envs=env_count)
    driver = make_driver(constructor, vector_env, env_count)
    needs_reset_mask = driver.autoreset_mode != AutoresetMode.SAME_STEP or env.monitor.time_limit is not None
    with contextlib.ExitStack() as stack, preserve_rng_states():
        stack.callback(vector_env.close)
        if needs_reset_mask and not supports_reset_mask(driver, env):
            print('Stepping the envs one by one, which is slower: the VectorEnv ignores options["reset_mask"].')
            return None
        driver.reset(seed=0)  # an Adapter reads the first info when it is built
        stack.pop_all()
    return driver


def reset_selected_envs(driver: VectorEnvDriver, mask: np.ndarray) -> None:
    """Reset the envs where `mask` is True, except those that have reset themselves in the last step."""
    mask = mask & ~np.isin(np.arange(len(mask)), list(driver.reset_results))
    if not mask.any():
        return
    flatten: Any = functools.partial(gym.spaces.flatten, driver.vector_env.single_observation_space)
    running_indices = [index for index in np.flatnonzero(~mask).tolist() if index not in driver.reset_results]
    expected = [flatten(driver.step_results[index][0]) for index in running_indices]
    observations, infos = driver.vector_env.reset(options={"reset_mask": mask.copy()})
    rows = list(iterate(driver.batched_space, observations))
    has_all_rows = len(rows) == len(mask)  # EnvPool returns only the envs that it has reset
    if has_all_rows and not np.array_equal(expected, [flatten(rows[index]) for index in running_indices]):
        raise RunError('The VectorEnv ignores options["reset_mask"]; expected it to reset only those envs.')
    for position, index in enumerate(np.flatnonzero(mask).tolist()):
        row_index = index if has_all_rows else position
        driver.reset_results[index] = (rows[row_index], select_info(infos, row_index, len(rows)))


def supports_reset_mask(driver: VectorEnvDriver, env: Adapter) -> bool:
    """Reset the first env after each of a few steps, and return True if that never changes another env."""

    def select_action(index: int) -> Any:
        if not env.has_action_mask:
            return env.convert_action(env.action_space.sample())
        info = (driver.reset_results.get(index) or driver.step_results[index])[-1]
        mask = read_action_mask(info, env.choice_counts or (env.action_dim,), episode_over=False)
        return env.convert_action(get_valid_action(env.action_space, mask, -1))

    has_shared_memory = getattr(driver.vector_env.unwrapped, "shared_memory", True)
    if driver.autoreset_mode == AutoresetMode.NEXT_STEP and not has_shared_memory:
        return False  # gymnasium's AsyncVectorEnv then resets a second time, in the next step
    env.action_space.seed(0)
    driver.reset(seed=0)
    for _ in range(10):
        driver.step([select_action(index) for index in range(driver.env_count)])
        mask = np.array([terminated or truncated for _, _, terminated, truncated, _ in driver.step_results])
        mask[0] = True
        try:
            reset_selected_envs(driver, mask)
        except Exception:  # an env that rejects the option can fail in any way
            return False
    return True


def call_driver(function: Callable[..., None], *args: Any) -> None:
    """Give the VectorEnv a torch RNG stream of its own, as EpisodeMonitor does for one env."""
    call_with_torch_seed(np.random.randint(2**31), function, *args)


# ---- outliers: Keep a corrupt observation or reward out of the normalisers and the losses.
# The rule: track each feature's range, leaving out its few most extreme values. A value that lies many widths outside
# that range is an outlier, and is clipped. If such values recur, they widen the range, and so become ordinary.

MIN_ROW_COUNT = 8  # fewer values than this do not define a range
MAX_MARGIN = 1e15  # the variance of larger values could overflow float32


class OutlierDetector:
    """Apply the rule to each column. Each value must be passed to `update` once, however often it is replayed.

    The range leaves out `ignored_count` values at each end, and an outlier lies over `factor` widths outside it.
    After `window` steps, an outlier no longer counts as a recurrence. `includes_zero` starts every range at 0.
    """

    def __init__(self, size: int, ignored_count: int, factor: float, window: float, includes_zero: bool) -> None:
        self.ignored_count = ignored_count
        self.factor = factor
        self.window = window
        # The ignored_count + 1 lowest and highest values of each column, sorted, and the step of each.
        self.extremes = np.zeros((2 * (ignored_count + 1) if includes_zero else 0, size))
        self.extreme_steps = np.zeros(self.extremes.shape, int)
        self.step = 0
        self.has_range = False
        self.row_count = 0  # counted until there is a range
        self.low = np.zeros(size)
        self.high = np.zeros(size)
        self.margin = np.full(size, MAX_MARGIN)
        self.expired_count = 0  # outliers that have left `extremes`, and may still be in a buffer
        self.has_outliers = False  # whether any value so far is an outlier
        self.has_new_outlier = False  # OutlierReporter reads and clears this and delayed_outlier_mask
        self.delayed_outlier_mask = np.zeros(size, bool)  # columns with a value that only a later update exposed

    def update(self, values: np.ndarray, step_count: int) -> None:
        """Merge the rows that the latest `step_count` steps produced."""
        self.step += step_count
        is_extreme = (values < self.low) | (values > self.high)
        if not self.has_range:
            is_extreme[:] = True
            self.row_count += len(values)
            self.has_range = self.row_count >= MIN_ROW_COUNT
        if not np.count_nonzero(is_extreme):
            return

        # Move old outliers into the range, so that isolated ones never add up to a recurrence.
        was_outlier = self.detect_outliers(self.extremes)
        is_expired = was_outlier & (self.extreme_steps < self.step - step_count - self.window)
        self.expired_count += int(is_expired.sum())
        self.extremes = np.where(is_expired, self.extremes.clip(self.low, self.high), self.extremes)

        indices = np.flatnonzero(is_extreme.any(1))
        self.merge_extremes(values[indices], self.step - len(values) + 1 + indices)
        if self.has_range:
            self.update_range()

        is_outlier = self.detect_outliers(self.extremes)
        self.has_outliers = bool(is_outlier.any()) or self.expired_count > 0
        if is_outlier.any():
            self.has_new_outlier = True
            is_old = self.extreme_steps <= self.step - step_count
            self.delayed_outlier_mask |= (is_outlier & is_old).any(0) & ~was_outlier.any(0)

    def merge_extremes(self, values: np.ndarray, steps: np.ndarray) -> None:
        candidates = np.vstack([self.extremes, values])
        value_steps = np.broadcast_to(steps[:, None], values.shape)
        candidate_steps = np.vstack([self.extreme_steps, value_steps])
        kept_count = self.ignored_count + 1
        order = np.delete(candidates.argsort(0), slice(kept_count, -kept_count), axis=0)
        self.extremes = np.take_along_axis(candidates, order, 0)
        self.extreme_steps = np.take_along_axis(candidate_steps, order, 0)

    def update_range(self) -> None:
        self.low = self.extremes[self.ignored_count]
        self.high = self.extremes[-self.ignored_count - 1]
        width = np.where(self.high > self.low, self.high - self.low, np.abs(self.high))  # a constant has its own scale
        if width.any():
            # A nearly constant column, such as an untouched block's velocity, takes the scale of the others.
            typical_width = np.quantile(width[width > 0], 0.75, method="lower")
            # A column that has always been 0, such as a sparse reward, has no scale to compare with.
            self.margin = np.where(width > 0, self.factor * np.maximum(width, typical_width), MAX_MARGIN)

    def detect_outliers(self, values: np.ndarray) -> np.ndarray:
        return (values < self.low - self.margin) | (values > self.high + self.margin)

    def clip(self, values: np.ndarray) -> np.ndarray:
        """Clip each row that has an outlier to one width outside the range, in place. Return a flag for each row."""
        has_outlier = self.detect_outliers(values).any(1)
        width = self.high - self.low
        values[has_outlier] = values[has_outlier].clip(self.low - width, self.high + width)
        return has_outlier

    def get_outliers(self) -> dict[int, float]:
        """Return the present outliers by step."""
        is_outlier = self.detect_outliers(self.extremes)
        return dict(zip(self.extreme_steps[is_outlier].tolist(), self.extremes[is_outlier].tolist(), strict=True))

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("ignored_count", "factor", "window")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def make_obs_detector(obs_dim: int) -> OutlierDetector:
    return OutlierDetector(obs_dim, ignored_count=2, factor=100, window=1000, includes_zero=False)


class OutlierFilter:
    """Detect and clip outliers in a buffer's rows, whose columns begin with obs, action, reward and next_obs."""

    def __init__(self, obs_dim: int, action_dim: int) -> None:
        reward_index = obs_dim + action_dim
        self.columns = {
            "next_obs": slice(reward_index + 1, reward_index + 1 + obs_dim),
            "obs": slice(obs_dim),
            "reward": slice(reward_index, reward_index + 1),
        }
        self.detectors = {
            "next_obs": make_obs_detector(obs_dim),
            "obs": make_obs_detector(obs_dim),
            # A goal's reward can be 1000 times the others, as in MountainCarContinuous, and can be arbitrarily rare.
            "reward": OutlierDetector(1, ignored_count=1, factor=2000, window=math.inf, includes_zero=True),
        }
        self.row_range: np.ndarray | None = None  # the low and high of every column, once all detectors have them

    @property
    def has_outliers(self) -> bool:
        return any(detector.has_outliers for detector in self.detectors.values())

    def update(self, rows: np.ndarray) -> None:
        """Merge one new row, or an array of them."""
        if rows.ndim == 1 and self.is_in_range(rows):  # almost every step, so one comparison replaces three updates
            for detector in self.detectors.values():
                detector.step += 1
            return
        rows = rows.reshape(-1, rows.shape[-1])
        row_range = np.full((2, rows.shape[1]), [[-np.inf], [np.inf]], rows.dtype)
        for name, detector in self.detectors.items():
            detector.update(rows[:, self.columns[name]], len(rows))
            row_range[:, self.columns[name]] = detector.low, detector.high
        self.row_range = row_range if self.detectors["obs"].has_range else None

    def is_in_range(self, row: np.ndarray) -> bool:
        return self.row_range is not None and not np.count_nonzero(
            (row < self.row_range[0]) | (row > self.row_range[1])
        )

    def clip(self, rows: np.ndarray) -> np.ndarray:
        """Return `rows` with the outliers clipped. A buffer keeps the originals, as later values may confirm them."""
        if not self.has_outliers:
            return rows
        clipped = rows.reshape(-1, rows.shape[-1]).copy()
        for name, detector in self.detectors.items():
            detector.clip(clipped[:, self.columns[name]])
        return clipped.reshape(rows.shape)

    def clip_episode(self, obs: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        """Merge an episode, and clip its T + 1 observations in place. Return which of its T steps had an outlier."""
        self.detectors["obs"].update(obs, len(rewards))
        self.detectors["reward"].update(rewards[:, None], len(rewards))
        return self.detectors["obs"].clip(obs)[1:] | self.detectors["reward"].detect_outliers(rewards)

    def clip_rewards(self, rewards: np.ndarray) -> np.ndarray:
        if not self.has_outliers:
            return rewards
        clipped = rewards[:, None].copy()
        self.detectors["reward"].clip(clipped)
        return clipped[:, 0]

    def state_dict(self) -> dict[str, Any]:
        return {name: detector.state_dict() for name, detector in self.detectors.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, detector in self.detectors.items():
            detector.load_state_dict(state[name])
        self.row_range = None


# ---- outlier_reports: Report each outlier, and repair statistics that it reached before it was detected.
REWARD_STATISTICS = ("reward_scaler", "value_norm", "discounted_return")  # an agent has some of these attributes


class OutlierReporter:
    """Watch the `outlier_filter` of each buffer that has one. Construct it before a checkpoint is restored.

    An outlier among the very first values is detected only once enough ordinary ones have followed, and by then it
    may be in the agent's statistics. A detector's `delayed_outlier_mask` marks the columns where that is so.
    """

    def __init__(self, agent: Any, buffers: list[Sized], print_message: Callable[[str], None]) -> None:
        self.agent = agent
        filters = [buffer.outlier_filter for buffer in buffers if hasattr(buffer, "outlier_filter")]
        self.detectors = [item for outlier_filter in filters for item in outlier_filter.detectors.items()]
        self.print_message = print_message
        self.initial_values = {
            name: copy.deepcopy(getattr(agent, name)) for name in REWARD_STATISTICS if hasattr(agent, name)
        }
        self.reported_values: set[tuple[str, float]] = set()

    def set_start_step(self, step: int) -> None:
        """Align the step count of detectors that the checkpoint did not restore."""
        for _, detector in self.detectors:
            if step == 0 or detector.step == 0:  # a new run's buffer may already hold demonstrations
                detector.step = step

    def handle_outliers(self, is_learning: bool) -> None:
        """Until `is_learning`, nothing is printed, since the ranges are still forming and no value has been used."""
        for name, detector in self.detectors:
            if not detector.has_new_outlier:
                continue
            if name == "obs":  # next_obs never enters the statistics
                self.repair_obs_statistics(detector)
            elif name == "reward" and detector.delayed_outlier_mask.any():
                self.reset_reward_statistics()
            detector.delayed_outlier_mask[:] = False
            if is_learning:
                self.print_outliers("reward" if name == "reward" else "observation", detector)
                detector.has_new_outlier = False

    def print_outliers(self, kind: str, detector: OutlierDetector) -> None:
        for step, value in detector.get_outliers().items():
            if (kind, value) not in self.reported_values:
                self.reported_values.add((kind, value))
                self.print_message(
                    f"Warning: the {kind} value {value:g} near step {step:,} is an outlier. "
                    "It is clipped, unless more values of that size follow."
                )

    def repair_obs_statistics(self, detector: OutlierDetector) -> None:
        """Replace each variance that is too large for the feature's range, and its mean, by those of the range."""
        obs_norm = getattr(self.agent, "obs_norm", None)
        if obs_norm is None or obs_norm.count == 0 or obs_norm.var.shape != detector.low.shape:
            return
        low = obs_norm.mean.new_tensor(detector.low)
        high = obs_norm.mean.new_tensor(detector.high)
        is_corrupt = torch.as_tensor(detector.delayed_outlier_mask, device=low.device) & (
            obs_norm.var > (high - low) ** 2
        )
        obs_norm.mean.copy_(torch.where(is_corrupt, (low + high) / 2, obs_norm.mean))
        obs_norm.var.copy_(torch.where(is_corrupt, (high - low) ** 2 / 12, obs_norm.var))  # of a uniform distribution

    def reset_reward_statistics(self) -> None:
        for name, value in self.initial_values.items():
            if isinstance(value, torch.nn.Module):
                module = getattr(self.agent, name)
                module.load_state_dict(value.state_dict())
                vars(module).update(get_attributes(value))
            else:
                setattr(self.agent, name, value)


# ---- checkpoint_files: Write and read the .pt files of a run directory.
# Each file is a dict. "agent" is the agent's state_dict, "counters" its numeric attributes, and "attributes" its other
# ones. checkpoint.pt adds "optimizers", "param_groups" and "process", which has the buffers and the RNG states.
CHECKPOINT_FORMAT = 3
RENAMED_IN_FORMAT_3 = {
    "reward_unit.size": "reward_scaler.scale",
    "reward_unit.count": "reward_scaler.count",
    "recent_rewards": "discounted_return",
    "actor_allowance": "actor_update_budget",
    "added": "insert_count",
    "filled": "step_count",
    "highest": "max_priority",
}


def save_atomic(path: Path, contents: str | dict[str, Any]) -> None:
    """Write text or a checkpoint to a temporary file, then rename it, so that a failure leaves the old file intact."""
    temporary_path = path.with_suffix(".partial")
    try:
        with temporary_path.open("wb") as file:
            if isinstance(contents, str):
                file.write(contents.encode())
            else:
                torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        if not isinstance(contents, str):
            torch.load(temporary_path, weights_only=True, mmap=True)  # a file that cannot be loaded replaces nothing
        replace_file(temporary_path, path)
    except pickle.UnpicklingError:
        names = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(temporary_path))
        raise RunError(f"Cannot write {path}: a state_dict holds {names}; expected tensors and numbers.") from None
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__ or error  # torch.save wraps the OSError
        raise RunError(f"Cannot write {path}: {cause}\n--resume continues from the last checkpoint.") from None
    finally:
        temporary_path.unlink(missing_ok=True)


def replace_file(source: Path, destination: Path) -> None:
    """Retry os.replace for 10 seconds, since on Windows it fails while another process reads `destination`."""
    for _ in range(100):
        with contextlib.suppress(PermissionError):
            return os.replace(source, destination)
        time.sleep(0.1)
    os.replace(source, destination)


def load_checkpoint(path: str | Path, name: str, script: ScriptInfo, verify: bool = True) -> dict[str, Any]:
    """Load the file `path`, or the file `name` in the directory `path`. No code from the file is run.

    Tensors are memory-mapped, and use no memory until they are read. `verify` checks the file's checksums.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        path = path / name
    if not path.is_file():
        raise RunError(f"{path} does not exist; expected the path of a run directory.")
    try:
        with zipfile.ZipFile(path) as archive:
            if verify and archive.testzip():  # torch.load ignores the checksums
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        version = int(checkpoint["format"])
        algorithm = checkpoint["algorithm"]
    except Exception:  # a corrupt file can fail in any way
        raise RunError(f"{path} is damaged, or is not a saved run. Restore a backup, or start a new run.") from None
    if version > CHECKPOINT_FORMAT or algorithm != script["name"]:
        raise RunError(
            f"{path} was saved by {algorithm}.py in format {version}; expected {script['name']}.py and at most format "
            f"{CHECKPOINT_FORMAT}. Open it with the script in its run directory."
        )
    if name == "checkpoint.pt" and "process" not in checkpoint:
        raise RunError(f"{path} holds only a policy. To resume, pass the run directory or its checkpoint.pt.")
    if name == "checkpoint.pt" and path.name != name:
        raise RunError(f"Cannot resume from {path}; expected a file named checkpoint.pt, in a directory of its own.")
    return migrate_checkpoint(checkpoint, script)


def migrate_checkpoint(checkpoint: dict[str, Any], script: ScriptInfo) -> dict[str, Any]:
    """Convert a policy or a checkpoint to the current format, in place. "format" keeps its saved value."""

    def rename_keys(mapping: dict[str, Any]) -> dict[str, Any]:
        return {RENAMED_IN_FORMAT_3.get(key, key): value for key, value in mapping.items()}

    process = checkpoint.get("process", [])
    process_states = process if isinstance(process, list) else [process]  # a list has one state per rank
    if checkpoint["format"] < 2:
        checkpoint["launches"] = [{"step": 0, "args": checkpoint["args"]}]
        checkpoint["args"] = script["format_1_args"] | checkpoint["args"]
        checkpoint["updates"] = 0
        for state in process_states:
            state["random"]["agent"] = state["random"]["numpy"]
    if checkpoint["format"] < 3:
        checkpoint["agent"] = rename_keys(checkpoint["agent"])
        checkpoint["counters"] = rename_keys(checkpoint.get("counters", {}))
        checkpoint["args"] = script.get("format_2_args", {}) | checkpoint["args"]
        checkpoint["agent_kwargs"] = {}
        checkpoint["attributes"] = {}
        checkpoint["param_groups"] = {}
        if script["name"] == "xqc_continuous":
            migrate_xqc_agent(checkpoint["agent"], checkpoint["attributes"])
        for state in process_states:
            state["buffers"] = [(rows, rename_keys(counters)) for rows, counters in state["buffers"]]
            state["episode"] = None
            if script["name"] == "ddpg_her":  # format 3 has a column for the extra reward
                ((rows, counters),) = state["buffers"]
                state["buffers"] = [(torch.hstack([rows[:, :-2], torch.zeros(len(rows), 1), rows[:, -2:]]), counters)]
    return checkpoint


def migrate_xqc_agent(weights: dict[str, torch.Tensor], attributes: dict[str, Any]) -> None:
    """In format 3, XQC has an average of its actor, and the statistics of its returns are a NumPy array."""
    weights |= {f"average_{name}": tensor for name, tensor in weights.items() if name.startswith("actor.")}
    weights["average_window"] = torch.tensor(1.0)
    attributes["reward_scaler.moments"] = encode_value(weights.pop("reward_unit.moments").numpy().copy())


# ---- serialization: Encode Python values as data that `torch.load(weights_only=True)` accepts, and decode them.
PRIMITIVE_TYPES = (type(None), bool, int, float, str)
CONTAINER_TYPES: dict[str, Any] = {
    container_type.__name__: container_type
    for container_type in (list, tuple, set, frozenset, dict, collections.OrderedDict, collections.Counter)
}


def has_state_dict(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def encode_value(value: Any) -> Any:
    """Return a primitive as it is, and anything else as a tuple (kind, *data). Raise TypeError if unsupported."""
    if type(value) in PRIMITIVE_TYPES:
        return value
    if isinstance(value, torch.Tensor):
        return "tensor", value.detach().to("cpu", copy=True), value.is_cpu, value.requires_grad
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
        stream = io.BytesIO()
        np.save(stream, value)
        return "numpy", torch.frombuffer(stream.getbuffer(), dtype=torch.uint8), isinstance(value, np.generic)
    if isinstance(value, np.random.Generator):
        return "numpy_generator", encode_value(value.bit_generator.state)
    if has_state_dict(value):
        return "state_dict", encode_value(value.state_dict())
    if isinstance(value, collections.deque):
        return "deque", encode_value(list(value)), value.maxlen
    if isinstance(value, collections.defaultdict):
        return "defaultdict", encode_value(dict(value))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "namedtuple", encode_value(tuple(value)), type(value).__name__, value._fields
    if type(value) in CONTAINER_TYPES.values():
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return type(value).__name__, [(encode_value(key), encode_value(item)) for key, item in items]
    raise TypeError(f"its type, {type(value).__name__}, has no state_dict and load_state_dict")


def decode_value(encoded: Any, current: Any, device: torch.device) -> Any:
    """Invert `encode_value`. `current` is the value that the result will replace, or None.

    A file cannot name a class to construct. So an object with a state_dict, a generator or a defaultdict is restored
    into `current`, and TypeError is raised if `current` is not one.
    """
    match encoded:
        case ("tensor", tensor, is_cpu, requires_grad):
            if isinstance(current, torch.Tensor) and current.requires_grad and current.shape == tensor.shape:
                current.detach().copy_(tensor)  # an optimizer may hold a reference to it
                return current
            return tensor.to("cpu" if is_cpu else device, copy=True).requires_grad_(requires_grad)
        case ("numpy", data, is_scalar):
            array = np.load(io.BytesIO(data.numpy()), allow_pickle=False)
            return array[()] if is_scalar else array
        case ("numpy_generator", state) if isinstance(current, np.random.Generator):
            current.bit_generator.state = decode_value(state, None, device)
            return current
        case ("state_dict", state) if has_state_dict(current):
            state = decode_value(state, None, device)
            if isinstance(current, torch.optim.lr_scheduler.LRScheduler):
                remove_base_learning_rates(state)
            current.load_state_dict(state)
            return current
        case ("deque", items, max_length):
            return collections.deque(decode_value(items, current, device), max_length)
        case ("defaultdict", items) if isinstance(current, collections.defaultdict):
            return collections.defaultdict(current.default_factory, decode_value(items, current, device))
        case ("namedtuple", items, _, fields) if getattr(current, "_fields", None) == fields:
            return type(current)(*decode_value(items, current, device))
        case ("namedtuple", items, name, fields):
            tuple_class: Any = collections.namedtuple(name, fields)  # type: ignore[misc]
            return tuple_class(*decode_value(items, current, device))
        case (kind, list() as items) if kind in CONTAINER_TYPES:
            return decode_container(CONTAINER_TYPES[kind], items, current, device)
        case (kind, *_):
            raise TypeError(f"__init__ must create it, for its {kind} to be loaded")
    return encoded


def decode_container(container_type: type, items: list[tuple], current: Any, device: torch.device) -> Any:
    current_items = dict(enumerate(current)) if isinstance(current, list | tuple | collections.deque) else current
    decoded_items = {}
    for encoded_key, encoded_item in items:
        key = decode_value(encoded_key, None, device)
        current_item = current_items.get(key) if isinstance(current_items, dict) else None
        decoded_items[key] = decode_value(encoded_item, current_item, device)
    return container_type(decoded_items if issubclass(container_type, dict) else decoded_items.values())


def remove_base_learning_rates(scheduler_state: dict[str, Any]) -> None:
    """A scheduler's initial learning rates come from the flags, which may have changed."""
    scheduler_state.pop("base_lrs", None)
    for phase_state in scheduler_state.get("_schedulers", []):  # SequentialLR and ChainedScheduler
        remove_base_learning_rates(phase_state)


# ---- attributes: Save and restore the plain attributes of an agent or a buffer, which `state_dict` leaves out.
MODULE_INTERNALS = frozenset(vars(nn.Module()))


def get_attributes(owner: object) -> dict[str, Any]:
    """Return the attributes of `owner` that may hold state. For a module, add its submodules' under dotted names."""
    if not isinstance(owner, nn.Module):
        return {name: value for name, value in vars(owner).items() if not is_configuration(value)}
    attributes = {}
    for prefix, module in owner.named_modules():
        is_builtin = type(module).__module__.startswith("torch.")
        for name, value in vars(module).items():
            is_internal = name in MODULE_INTERNALS or (is_builtin and name.startswith("_"))
            if not (is_internal or is_configuration(value) or find_optimizers(name, value)):
                attributes[f"{prefix}.{name}" if prefix else name] = value
    return attributes


def is_configuration(value: Any) -> bool:
    """Return True for a value that the script rebuilds at every start, such as a function or an env."""
    is_function = inspect.isroutine(value) or isinstance(value, type | functools.partial | np.ufunc)
    is_env = isinstance(value, gym.Env | gym.Space) and not has_state_dict(value)
    return is_function or is_env or isinstance(value, torch.device | torch.dtype | Path)


def is_frozen_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen  # type: ignore[union-attr]


def is_plain_data(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(is_plain_data, value.items() if isinstance(value, dict) else value))
    return type(value) in PRIMITIVE_TYPES


class AttributeTracker:
    """Encode the attributes of `owner`, except plain data that still has the value it was constructed with.

    Such constants are rebuilt on resume, so that a changed flag or an edit to `__init__` takes effect.
    """

    def __init__(self, owner: object) -> None:
        self.owner = owner
        attributes = get_attributes(owner)
        self.constants = {name: copy.deepcopy(value) for name, value in attributes.items() if is_plain_data(value)}
        self.frozen_objects = [value for value in attributes.values() if is_frozen_dataclass(value)]  # such as args
        self.stateful_attribute_names = {name for name, value in attributes.items() if has_state_dict(value)}
        self.errors: dict[str, str] = {}  # the attributes that cannot be saved, with the reason

    def encode_attributes(self, storage: np.ndarray | None = None) -> dict[str, Any]:
        """Return the encoded attributes. Arrays that share memory with `storage` are left to the caller."""
        encoded = {}
        for name, value in get_attributes(self.owner).items():
            if name in self.constants and is_plain_data(value) and value == self.constants[name]:
                continue
            if any(value is frozen_object for frozen_object in self.frozen_objects) and not has_state_dict(value):
                continue
            if isinstance(value, np.ndarray) and storage is not None and np.may_share_memory(value, storage):
                continue
            try:
                if has_state_dict(value) and name not in self.stateful_attribute_names:
                    raise TypeError("__init__ must create it, for its state_dict to be loaded")
                encoded[name] = encode_value(value)
            except TypeError as error:
                self.errors[f"{type(self.owner).__name__}.{name}"] = str(error)
        return encoded


def restore_attributes(owner: object, encoded: dict[str, Any], device: torch.device) -> dict[str, str]:
    """Set the attributes that `encode_attributes` returned. Return those that cannot be restored, with the reason."""
    owners_by_prefix = dict(owner.named_modules()) if isinstance(owner, nn.Module) else {"": owner}
    overwritten_ids = set()
    errors = {}
    for dotted_name, encoded_value in encoded.items():
        prefix, _, name = dotted_name.rpartition(".")
        if prefix not in owners_by_prefix:  # an edit has removed that submodule
            continue
        attributes = vars(owners_by_prefix[prefix])
        current: Any = attributes.get(name)
        try:
            value = decode_value(encoded_value, current, device)
        except TypeError as error:
            errors[f"{type(owner).__name__}.{dotted_name}"] = str(error)
            continue
        if has_same_layout(current, value) and id(current) not in overwritten_ids:  # two names may share one array
            overwritten_ids.add(id(current))
            with torch.no_grad():
                current[...] = value  # in place, so that views of it and references to it stay valid
        else:
            attributes[name] = value
    return errors


def has_same_layout(current: Any, value: Any) -> bool:
    """Return True if both are tensors, or both arrays, and `value` can be copied into `current` exactly."""
    if isinstance(current, torch.Tensor) and isinstance(value, torch.Tensor):
        is_writable = current.is_contiguous() and current.device == value.device
    elif isinstance(current, np.ndarray) and isinstance(value, np.ndarray):
        is_writable = current.flags.writeable
    else:
        return False
    return is_writable and current.shape == value.shape and current.dtype == value.dtype


# ---- optimizers: Find an agent's optimizers, and save and restore their state.
IMPLEMENTATION_KEYS = {"params", "param_names", "foreach", "capturable"}  # of a param group; never restored


def find_optimizers(name: str, value: Any) -> dict[str, Optimizer]:
    """Return the optimizers in one attribute, which may be an optimizer, or a list, tuple or dict of them."""
    if isinstance(value, Optimizer):
        return {name: value}
    items = dict(enumerate(value)) if isinstance(value, list | tuple) else value
    if isinstance(items, dict) and all(isinstance(item, Optimizer) for item in items.values()):
        return {f"{name}.{key}": optimizer for key, optimizer in items.items()}
    return {}


def get_optimizers(agent: nn.Module) -> dict[str, Optimizer]:
    """Return the optimizers that the agent and its submodules hold now, by dotted name."""
    optimizers: dict[str, Optimizer] = {}
    for prefix, module in agent.named_modules():
        for name, value in vars(module).items():
            optimizers |= find_optimizers(f"{prefix}.{name}" if prefix else name, value)
    return optimizers


def get_parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def get_hyperparameters(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Return a copy of each param group's hyperparameters, with a tensor converted to Python numbers."""
    return [
        {
            key: value.tolist() if hasattr(value, "tolist") else value
            for key, value in group.items()
            if key not in IMPLEMENTATION_KEYS and not (key == "fused" and value is False)  # compiling sets it to False
        }
        for group in optimizer.param_groups
    ]


def copy_to_cpu(value: Any) -> Any:
    """Copy the tensors in nested dicts to the CPU, so that the result needs neither a GPU nor a mapped file."""
    if isinstance(value, dict):
        return {key: copy_to_cpu(item) for key, item in value.items()}
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


class OptimizerTracker:
    """Save each optimizer's moments, and the hyperparameters that training has changed, as a scheduler does."""

    def __init__(self, agent: nn.Module) -> None:
        self.agent = agent
        self.initial_groups = {name: get_hyperparameters(value) for name, value in get_optimizers(agent).items()}

    def get_parameter_names(self, optimizer: Optimizer) -> list[str | int]:
        """Return the agent's name for each parameter of `optimizer`, or the index of one that has no name."""
        names: dict[torch.Tensor, str] = {parameter: name for name, parameter in self.agent.named_parameters()}
        return [names.get(parameter, index) for index, parameter in enumerate(get_parameters(optimizer))]

    def state_dict(self) -> dict[str, Any]:
        moments = {}
        param_groups = {}
        for name, optimizer in get_optimizers(self.agent).items():
            moments[name] = copy_to_cpu(optimizer.state_dict()["state"])
            param_groups[name] = {
                "parameter_names": self.get_parameter_names(optimizer),
                "initial": encode_value(self.initial_groups.get(name, [])),
                "current": encode_value(get_hyperparameters(optimizer)),
            }
        return {"optimizers": moments, "param_groups": param_groups}

    def load_state_dict(self, checkpoint: dict[str, Any]) -> None:
        """Restore every optimizer that the checkpoint has. A parameter that it lacks starts without moments."""
        for name, optimizer in get_optimizers(self.agent).items():
            moments = copy_to_cpu(checkpoint["optimizers"].get(name, {}))
            if saved := checkpoint["param_groups"].get(name):
                indices = {key: index for index, key in enumerate(self.get_parameter_names(optimizer))}
                saved_keys = saved["parameter_names"]
                moments = {indices[saved_keys[i]]: moments[i] for i in moments if saved_keys[i] in indices}
                saved_initial = decode_value(saved["initial"], None, torch.device("cpu"))
                saved_current = decode_value(saved["current"], None, torch.device("cpu"))
                new_initial = self.initial_groups[name]
                for versions in zip(optimizer.param_groups, new_initial, saved_initial, saved_current, strict=False):
                    restore_hyperparameters(*versions)
            groups = optimizer.param_groups
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
            optimizer.param_groups = groups  # load_state_dict copied them, which would detach a shared lr tensor


def get_base_learning_rate(hyperparameters: dict[str, Any]) -> float:
    return hyperparameters.get("initial_lr", hyperparameters["lr"])  # a scheduler adds initial_lr


def restore_hyperparameters(group: dict, new_initial: dict, saved_initial: dict, saved_current: dict) -> None:
    """Set in `group` the values that training had changed. The others come from this launch's flags."""
    for key, value in saved_current.items():
        if value == saved_initial.get(key):
            value = new_initial.get(key, value)
        elif key == "lr" and get_base_learning_rate(saved_initial) > 0:  # a changed --learning-rate scales a schedule
            value *= get_base_learning_rate(new_initial) / get_base_learning_rate(saved_initial)
        if isinstance(group.get(key), torch.Tensor):
            group[key].fill_(value)
        else:
            group[key] = value


# ---- checkpoints: Collect the state of a run for a checkpoint, and restore it.
RESTORE_CHUNK_SIZE = 20_000  # rows of a buffer that are read from a checkpoint at once


def get_device(agent: nn.Module) -> torch.device:
    return next(agent.parameters()).device


def restore_agent(
    agent: nn.Module, checkpoint: dict[str, Any], *, allow_added: bool = False, allow_removed: bool = False
) -> list[str]:
    """Load the agent's weights and attributes. Return a message for each part that was not restored.

    `allow_added` accepts weights that only the agent has, and `allow_removed` weights that only the checkpoint has.
    """
    expected = agent.state_dict()
    saved = checkpoint["agent"]
    if checkpoint["format"] == 1:  # it lacks the normalisers that were added later
        saved = dict(agent.named_buffers()) | saved
    for name, tensor in saved.items():
        if isinstance(tensor, torch.Tensor) and name in expected and tensor.shape != expected[name].shape:
            raise RunError(
                f"Cannot load the agent: {name} has shape {tuple(tensor.shape)} in the checkpoint, "
                f"expected {tuple(expected[name].shape)}."
            )
    added = summarize_keys([name for name in expected if name not in saved], saved)
    removed = summarize_keys([name for name in saved if name not in expected], expected)
    if added and not allow_added:
        raise RunError(f"Cannot load the agent: the checkpoint has no {added}. Use the script in its run directory.")
    if removed and not allow_removed:
        raise RunError(f"Cannot load the agent: this script has no {removed}. Use the script in the run directory.")

    errors = restore_attributes(agent, checkpoint["counters"] | checkpoint["attributes"], get_device(agent))
    agent.load_state_dict(saved, strict=False)
    messages = [f"Cannot restore {name}: {reason}." for name, reason in errors.items()]
    if added:
        messages.append(f"Not in the checkpoint, so newly initialised: {added}.")
    if removed:
        messages.append(f"Not in this script, so not loaded: {removed}.")
    return messages


def summarize_keys(keys: list[str], other_state: dict[str, Any]) -> str:
    """List state_dict keys. A submodule that `other_state` lacks entirely is listed once, by its name."""
    other_submodules = {key.partition(".")[0] for key in other_state}
    names = [key if key.partition(".")[0] in other_submodules else key.partition(".")[0] for key in keys]
    return ", ".join(dict.fromkeys(names))


def find_non_finite(state: dict[str, Any]) -> list[str]:
    return [name for name, value in state.items() if isinstance(value, torch.Tensor) and not value.isfinite().all()]


class Checkpointer:
    """Read the state of an agent and its buffers afresh at each save, so that whatever an edit adds is included.

    Construct it before training changes them. Of a buffer's `storage` array, only `len(buffer)` rows are saved.
    """

    def __init__(self, agent: nn.Module, buffers: list[Sized], print_message: Callable[[str], None]) -> None:
        self.agent = agent
        self.buffers = buffers
        self.print_message = print_message
        self.optimizer_tracker = OptimizerTracker(agent)
        self.agent_tracker = AttributeTracker(agent)
        self.buffer_trackers = [AttributeTracker(buffer) for buffer in buffers]
        self.reported_names: set[str] = set()
        self.initially_non_finite = find_non_finite(agent.state_dict())  # such as a running maximum, from -inf

    def get_agent_state(self) -> dict[str, Any]:
        """Return the part of the state that acting needs."""
        weights = copy_to_cpu(self.agent.state_dict())
        for name in find_non_finite(weights):
            if name not in self.initially_non_finite:
                raise RunError(f"Training diverged: {name} is not finite. Resume with a lower --learning-rate.")
        attributes = self.agent_tracker.encode_attributes()
        self.report_errors(self.agent_tracker)
        return {
            "sizes": (self.agent.obs_dim, self.agent.action_dim),
            "agent_kwargs": getattr(self.agent, "init_kwargs", {}),  # further constructor arguments, if Agent has any
            "agent": weights,
            "counters": {name: value for name, value in attributes.items() if isinstance(value, int | float)},
            "attributes": {name: value for name, value in attributes.items() if not isinstance(value, int | float)},
        }

    def get_process_state(self) -> dict[str, Any]:
        """Return the part of the state that differs between ranks: the buffers and the RNGs."""
        buffer_states = []
        for buffer, tracker in zip(self.buffers, self.buffer_trackers, strict=True):
            storage = get_storage(buffer)
            buffer_states.append((torch.from_numpy(storage[: len(buffer)]), tracker.encode_attributes(storage)))
            self.report_errors(tracker)
        return {"buffers": buffer_states, "random": get_rng_states()}

    def report_errors(self, tracker: AttributeTracker) -> None:
        for name in tracker.errors.keys() - self.reported_names:
            self.reported_names.add(name)
            self.print_message(f"Warning: {name} is not saved, and a resume will reset it: {tracker.errors[name]}.")

    def restore_learner(self, checkpoint: dict[str, Any], is_fork: bool) -> None:
        """Restore the agent and its optimizers. Only a fork, which leaves the original intact, may drop weights."""
        for message in restore_agent(self.agent, checkpoint, allow_added=True, allow_removed=is_fork):
            self.print_message(message)
        self.optimizer_tracker.load_state_dict(checkpoint)

    def restore_process_state(self, directory: Path, script: ScriptInfo, rank: int) -> None:
        """Restore this rank's buffers and RNGs from the checkpoint in `directory`."""

        step = load_checkpoint(directory, "checkpoint.pt", script, verify=False)["step"]

        def load_state() -> dict[str, Any]:
            checkpoint = load_checkpoint(directory, "checkpoint.pt", script, verify=False)
            if checkpoint["step"] != step:
                raise RunError(f"The run in {directory} saved a new checkpoint while it was being forked. Try again.")
            return get_rank_state(checkpoint, rank)

        state = load_state()
        for index, buffer in enumerate(self.buffers[: len(state["buffers"])]):
            rows, attributes = state["buffers"][index]
            for name, reason in restore_attributes(buffer, attributes, get_device(self.agent)).items():
                self.print_message(f"Cannot restore {name}: {reason}.")
            storage = get_storage(buffer)[: len(rows)]
            if len(rows) > 0 and storage.shape != rows.shape:
                raise RunError(
                    f"Cannot load {type(buffer).__name__}.storage: it has shape {tuple(rows.shape)} in the checkpoint, "
                    f"expected {storage.shape}."
                )
            for start in range(0, len(rows), RESTORE_CHUNK_SIZE):
                chunk = slice(start, start + RESTORE_CHUNK_SIZE)
                # Map the file again for each chunk. One mapping would keep a second copy of the rows in memory.
                mapped_rows, _ = load_state()["buffers"][index]
                storage[chunk] = mapped_rows[chunk].numpy()
        set_rng_states(state["random"])


def get_storage(buffer: Sized) -> np.ndarray:
    """Return the buffer's `storage` array. A buffer without one is saved through its attributes alone."""
    storage = getattr(buffer, "storage", None)
    return storage if isinstance(storage, np.ndarray) else np.empty(0)


def get_rank_state(checkpoint: dict[str, Any], rank: int) -> dict[str, Any]:
    process = checkpoint["process"]
    return process[rank] if isinstance(process, list) else process


# ---- progress: Count a run's steps and time, and decide what is due.
@dataclasses.dataclass
class Progress:
    total_steps: int
    target_return: float | None = None  # --stop-at-return
    step: int = 0  # env steps, over all envs and ranks
    iteration_start_step: int = 0  # the value of `step` when the loop's current iteration began
    update_count: int = 0
    eval_step: int = 0  # the step of the latest evaluation
    eval_return: float = math.nan  # the mean return of that evaluation
    best_return: float = -math.inf
    recent_returns: collections.deque[float] = dataclasses.field(default_factory=lambda: collections.deque(maxlen=50))
    previous_seconds: float = 0.0  # the training time of earlier launches
    start_time: float = 0.0  # time.monotonic() when this launch began to train
    checkpoint_time: float = 0.0  # time.monotonic() at the latest checkpoint

    def start_clock(self) -> None:
        self.start_time = time.monotonic()
        self.checkpoint_time = self.start_time

    def get_training_seconds(self) -> float:
        return self.previous_seconds + time.monotonic() - self.start_time

    @property
    def has_reached_target(self) -> bool:
        return self.target_return is not None and self.eval_return >= self.target_return

    @property
    def is_finished(self) -> bool:
        return self.step >= self.total_steps or self.has_reached_target

    def has_crossed_multiple(self, interval: int) -> bool:
        """Return True if the current iteration has reached or passed a multiple of `interval` steps."""
        return interval > 0 and self.iteration_start_step // interval < self.step // interval


# ---- run_directory: Create and lock a run directory, and record the code and arguments of each launch in it.
class RunDirectory:
    """The directory of a new run, of a run resumed in place, or of a fork: a resume into another --run-dir."""

    def __init__(self, script: ScriptInfo, args: CommonArgs, agent: nn.Module, launcher: str) -> None:
        self.launcher = launcher  # "python", or a torchrun command
        self.auto_resume = args.auto_resume
        self.saved_args = serialize_args(args)
        self.launches: list[dict[str, Any]] = []  # one record for each start and resume of this run
        self.script_path = Path(inspect.getfile(type(agent).__init__))  # in a notebook, the name of a cell
        self.script_name = self.script_path.name if self.script_path.is_file() else f"{script['name']}.py"

        self.resume_path = Path(args.resume).expanduser() if args.resume else None
        if self.resume_path and self.resume_path.is_file():
            self.resume_path = self.resume_path.parent
        self.path = Path(args.run_dir).expanduser() if args.run_dir else self.resume_path or self.generate_path()
        self.is_resumed_in_place = self.resume_path is not None and self.resume_path.resolve() == self.path.resolve()

    def generate_path(self) -> Path:
        env_name = self.saved_args["env_id"][-60:]
        timestamp = time.strftime("%Y%m%d-%H%M%S")
        name = f"{env_name}_{Path(self.script_name).stem}_{self.saved_args['seed']}_{timestamp}_{os.urandom(2).hex()}"
        return Path("runs", re.sub(r"[^\w-]", "_", name))

    @contextlib.contextmanager
    def open(self, step: int, env: gym.Env, copy_history: bool) -> Iterator[None]:
        """Create and lock the directory, and record this launch. `copy_history` copies a forked run's curves too."""
        with contextlib.ExitStack() as stack:
            try:
                self.validate_unused()
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(lock_run_directory(self.path))
                self.record_launch(step, env, copy_history)
            except OSError as error:
                raise RunError(f"Cannot write the run directory {self.path}: {error}") from None
            yield

    def validate_unused(self) -> None:
        if self.is_resumed_in_place or not self.path.exists():
            return
        # These files show that training began. A fork has a copy of best.pt before it does.
        policy_pattern = "policy.pt" if self.resume_path else "*.pt"
        if self.auto_resume and any(self.path.glob("launches.*")) and not any(self.path.glob(policy_pattern)):
            return  # an earlier launch was killed before its first checkpoint
        if self.path.is_file() or any(self.path.iterdir()):
            raise RunError(f"{self.path} is in use. Continue it with --resume, or choose another --run-dir.")

    def record_launch(self, step: int, env: gym.Env, copy_history: bool) -> None:
        """Write launches.json, args.json and a copy of the script. Keep an earlier copy if the script has changed."""
        source = read_source(self.script_path)
        env_module = getattr(env.unwrapped, "source_module", type(env.unwrapped).__module__)  # SubEnv has one
        env_source = read_source(getattr(sys.modules.get(env_module), "__file__", ""))
        launch = {
            "step": step,
            "script": self.script_name,
            "env_module": env_module,
            "script_crc": zlib.crc32(source.encode()),
            "env_crc": zlib.crc32(env_source.encode()),
            "args": self.saved_args,
        }
        self.launches.append(launch)
        save_atomic(self.path / "launches.json", json.dumps(self.launches, indent=2) + "\n")
        if copy_history and self.resume_path:
            for path in self.resume_path.iterdir():
                if path.is_file() and path.name not in ("launches.json", "checkpoint.pt", "policy.pt"):  # rewritten
                    shutil.copy(path, self.path)
        save_atomic(self.path / "args.json", json.dumps(self.saved_args, indent=2) + "\n")

        script_copy = self.path / self.script_name
        if script_copy.exists() and script_copy.read_text("utf-8-sig") != source:
            backup = script_copy.with_stem(f"{script_copy.stem}_until_{step}")
            if backup.exists():
                backup = backup.with_stem(f"{backup.stem}_{time.time_ns()}")
            shutil.copy(script_copy, backup)
        save_atomic(script_copy, source)

    def format_resume_command(self) -> str:
        script_path = self.script_path if self.script_path.is_file() else self.path / self.script_name
        if script_path.is_relative_to(Path.cwd()):
            script_path = script_path.relative_to(Path.cwd())
        return f"{self.launcher} {quote_path(script_path)} --resume {quote_path(self.path)}"


@contextlib.contextmanager
def lock_run_directory(path: Path) -> Iterator[None]:
    """Keep a second process from training in `path`. The operating system releases the lock if this one dies."""
    if sys.platform == "win32":  # it has no flock
        yield
        return
    import fcntl

    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RunError(f"Another process is training in {path}. Stop it first.") from None
        except OSError:
            pass  # some network file systems do not support locks
        yield
    finally:
        os.close(descriptor)


def read_source(path: str | Path) -> str:
    """Return the code in a file, or in a notebook's cell."""
    linecache.checkcache(str(path))
    return "".join(linecache.getlines(str(path)))


def quote_path(path: Path) -> str:
    return f'"{path.as_posix()}"' if sys.platform == "win32" else shlex.quote(path.as_posix())


def is_same_task(checkpoint: dict[str, Any], saved_args: dict[str, Any]) -> bool:
    """Return True if env_id, env_kwargs and max_episode_steps match the checkpoint's.

    An env that had no time limit may be given one.
    """

    def parse_kwargs(args: dict[str, Any]) -> Any:
        return json.loads(args["env_kwargs"], object_hook=lambda value: value.get("unsaved_value", value))

    old_args = checkpoint["args"]
    had_time_limit = checkpoint.get("has_time_limit", True)
    return (
        old_args["env_id"] == saved_args["env_id"]
        and parse_kwargs(old_args) == parse_kwargs(saved_args)
        and (old_args["max_episode_steps"] == saved_args["max_episode_steps"] or not had_time_limit)
    )


# ---- run_store: Save a run's checkpoint and policy files, and resume from a checkpoint.
class RunStore:
    """Write checkpoint.pt, policy.pt and best.pt from a `Checkpointer`'s state and the run's `Progress`."""

    def __init__(
        self, script: ScriptInfo, directory: RunDirectory, checkpointer: Checkpointer, progress: Progress, rank: int
    ) -> None:
        self.script = script
        self.directory = directory
        self.checkpointer = checkpointer
        self.progress = progress
        self.rank = rank  # only rank 0 writes
        self.has_time_limit = True  # whether the env ends an episode after a fixed number of steps
        self.continues_task = False  # whether a resume is on the checkpoint's env
        self.saved_episode: dict[str, Any] | None = None  # the episode that the checkpoint interrupted

    def build_policy_state(self) -> dict[str, Any]:
        """Return what every .pt file holds."""
        header = {
            "format": CHECKPOINT_FORMAT,
            "algorithm": self.script["name"],
            "args": self.directory.saved_args,
            "launches": self.directory.launches,
            "step": self.progress.step,
            "score": self.progress.eval_return,
        }
        return header | self.checkpointer.get_agent_state()

    def save_checkpoint(self, process_state: Any) -> None:
        """Write checkpoint.pt and policy.pt. With several ranks, `process_state` is a list."""
        policy = self.build_policy_state()  # on every rank, so that all of them raise if training has diverged
        if self.rank > 0:
            return
        training_state = {
            "process": process_state,
            "updates": self.progress.update_count,
            "evaluated_at": self.progress.eval_step,
            "seconds": self.progress.get_training_seconds(),
            "has_time_limit": self.has_time_limit,
        }
        optimizer_state = self.checkpointer.optimizer_tracker.state_dict()
        save_atomic(self.directory.path / "checkpoint.pt", policy | optimizer_state | training_state)
        save_atomic(self.directory.path / "policy.pt", policy)

    def save_evaluated_policy(self, eval_return: float, keep_snapshot: bool) -> None:
        """Record an evaluation. Write policy.pt, and where they apply best.pt and policy_STEP.pt."""
        self.progress.eval_step = self.progress.step
        self.progress.eval_return = eval_return
        policy = self.build_policy_state()
        save_atomic(self.directory.path / "policy.pt", policy)
        if keep_snapshot:
            save_atomic(self.directory.path / f"policy_{self.progress.step}.pt", policy)
        if eval_return > self.progress.best_return:
            save_atomic(self.directory.path / "best.pt", policy)
            self.progress.best_return = eval_return

    def restore_checkpoint(self, adapt_to_env: Callable[[], bool] = lambda: False) -> None:
        """Load the checkpoint of --resume, if there is one.

        On a changed env, `adapt_to_env` is called. It returns True if the saved transitions have the wrong units.
        """
        source = self.directory.resume_path
        if source is None:
            return
        checkpoint = load_checkpoint(source, "checkpoint.pt", self.script)
        self.continues_task = is_same_task(checkpoint, self.directory.saved_args)
        if self.directory.is_resumed_in_place and not self.continues_task:
            raise RunError(
                "Cannot change --env-id, --env-kwargs or --max-episode-steps in place. Add a new --run-dir to fork."
            )
        total_timesteps = self.directory.saved_args["total_timesteps"]
        if total_timesteps < min(checkpoint["step"], checkpoint["args"]["total_timesteps"]):
            raise RunError(
                f"The run is already at step {checkpoint['step']:,}, got --total-timesteps {total_timesteps}."
            )

        self.checkpointer.restore_learner(checkpoint, is_fork=not self.directory.is_resumed_in_place)
        has_new_units = False if self.continues_task else adapt_to_env()
        if not has_new_units:
            self.checkpointer.restore_process_state(source, self.script, self.rank)
        self.directory.launches = checkpoint["launches"]
        self.progress.step = checkpoint["step"]
        self.progress.update_count = checkpoint["updates"]
        self.progress.previous_seconds = checkpoint["seconds"]
        if self.continues_task:
            self.progress.eval_step = checkpoint["evaluated_at"]
            self.progress.eval_return = checkpoint["score"]
            self.saved_episode = copy_to_cpu(get_rank_state(checkpoint, self.rank)["episode"])
            if (source / "best.pt").exists():  # after a crash, it can be newer than the checkpoint
                self.progress.best_return = load_checkpoint(source, "best.pt", self.script)["score"]


# ---- forks: Detect observations whose units differ in the env that a run is forked onto.
PROBE_STEP_COUNT = 1000
MAX_SCALE_RATIO = 30  # a feature has new units if its std changes by this factor, or its mean by this many stds


def collect_normalizer_inputs(agent: Any, env: gym.Env) -> torch.Tensor:
    """Act as in training for PROBE_STEP_COUNT steps. Return what `agent.obs_norm` received, with outliers clipped."""
    inputs = []
    hook = agent.obs_norm.register_forward_pre_hook(lambda module, args: inputs.append(args[0].clone()))
    with hook, preserve_rng_states():
        seed_rngs(0)  # so that every rank has the same result
        episode_over = True
        for step in range(PROBE_STEP_COUNT):
            if episode_over:
                obs, _ = env.reset(seed=step)
            obs, _, terminated, truncated, _ = env.step(agent.act(obs, explore=True))
            episode_over = terminated or truncated
    values = torch.cat(inputs).cpu().double().numpy()
    detector = make_obs_detector(values.shape[1])
    detector.update(values, len(values))
    detector.clip(values)
    return agent.obs_norm.mean.new_tensor(values)


def rescale_changed_features(agent: Any, env: gym.Env) -> list[int]:
    """Replace the mean and variance of each feature that has new units in `env`. Return the indices of those."""
    obs_norm = getattr(agent, "obs_norm", None)
    if obs_norm is None or obs_norm.count == 0:  # the agent does not normalise
        return []
    values = collect_normalizer_inputs(agent, env)
    std, mean = torch.std_mean(values, dim=0)
    old_std = obs_norm.var.sqrt()
    larger_std = torch.maximum(std, old_std)
    smaller_std = torch.minimum(std, old_std)
    has_scale = (smaller_std > 0) & ((values != 0) & (values != 1)).any(0)  # neither constant nor binary
    is_rescaled = has_scale & (larger_std > MAX_SCALE_RATIO * smaller_std)
    is_shifted = (mean - obs_norm.mean).abs() > MAX_SCALE_RATIO * larger_std
    has_changed = is_rescaled | is_shifted
    obs_norm.mean[has_changed] = mean[has_changed]
    obs_norm.var[has_changed] = std[has_changed] ** 2
    return has_changed.nonzero().flatten().tolist()


# ---- signals: Turn a signal into a request to stop, so that the loop can finish its iteration and save.
# Ctrl-C, kill, a closed terminal, and the warnings that Slurm can send before it stops a job. Windows has only two.
STOP_SIGNALS = [
    number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
]


class CompilationInterrupt(KeyboardInterrupt):
    """Aborts torch.compile, which can take minutes: torchrun and Slurm kill a process 30 seconds after their signal."""


class StopSignal:
    """The first signal sets `number`. A second Ctrl-C raises KeyboardInterrupt, except while a save is in progress."""

    def __init__(self, verbose: bool = True) -> None:
        self.verbose = verbose
        self.number: int | None = None
        self.is_saving = False

    @property
    def is_set(self) -> bool:
        return self.number is not None

    @contextlib.contextmanager
    def install_handlers(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            is_main_thread = threading.current_thread() is threading.main_thread()  # no other thread receives signals
            for number in STOP_SIGNALS if is_main_thread else []:
                previous_handler = signal.getsignal(number)
                if previous_handler == signal.SIG_IGN:  # keep SIG_IGN if the parent process (nohup) set it
                    continue
                if number.name.startswith("SIGUSR") and previous_handler != signal.SIG_DFL:  # the caller uses it
                    continue
                signal.signal(number, self.handle_signal)
                undo.callback(signal.signal, number, previous_handler)
            yield

    def handle_signal(self, number: int, frame: object) -> None:
        if self.number == number == signal.SIGINT and not self.is_saving:
            raise KeyboardInterrupt
        if self.verbose and not self.is_set:
            with contextlib.suppress(OSError):
                os.write(2, b"\nSaving a checkpoint, and then stopping.\n")  # print is not reentrant
        self.number = number
        if torch.compiler.is_compiling():
            raise CompilationInterrupt

    def set_broken_pipe(self) -> None:
        """Request a stop because stdout has closed, with the exit status of SIGPIPE."""
        self.number = self.number or 13

    @contextlib.contextmanager
    def protect_save(self) -> Iterator[None]:
        self.is_saving = True
        try:
            yield
        finally:
            self.is_saving = False

    def raise_if_set(self) -> None:
        """Exit as the signal would have."""
        if self.number == signal.SIGINT:
            raise KeyboardInterrupt
        if self.number is not None:
            raise SystemExit(128 + self.number)


# ---- metrics: Write metrics to TensorBoard, and messages and a progress bar to the terminal.
class Console:
    """Print to stdout above the progress bar. If stdout has closed, call `on_closed` and discard further output."""

    def __init__(self, on_closed: Callable[[], None], enabled: bool = True) -> None:
        self.on_closed = on_closed
        self.enabled = enabled

    def print_message(self, message: str) -> None:
        if not self.enabled:
            return
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        try:
            tqdm.write(message.encode(encoding, "backslashreplace").decode(encoding))
            sys.stdout.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            self.on_closed()


def convert_scalar(tag: str, value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise RunError(f"The metric {tag} is {' '.join(repr(value).split())[:80]}; expected a scalar.") from None


class MetricLogger:
    """Average metrics between writes, and write them at `progress.step`. It writes nothing until it is opened."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.writer: SummaryWriter | None = None
        self.progress_bar = tqdm(disable=True)
        self.pending_values: dict[str, list[float]] = collections.defaultdict(list)
        self.pending_gpu_rows: dict[tuple[str, ...], list[torch.Tensor]] = collections.defaultdict(list)  # by tags
        self.start_step = 0
        self.written_step = 0

    @contextlib.contextmanager
    def open(self, directory: Path) -> Iterator[None]:
        step = self.progress.step
        self.start_step = step
        self.written_step = step
        purge_step = step + 1 if step else 0  # hide what a killed launch wrote after its last checkpoint
        self.writer = SummaryWriter(directory.resolve(), purge_step=purge_step, flush_secs=10)
        self.progress_bar = tqdm(
            total=self.progress.total_steps, initial=step, file=sys.stdout, disable=None, leave=False, miniters=1
        )
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # the disk is full, or the terminal has closed
                self.progress_bar.close()
                self.writer.close()

    def record_metrics(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Keep scalars for the next `write_metrics`. GPU tensors stay on the GPU, as reading one would wait for it."""
        gpu_values = {}
        for tag, value in metrics.items():
            if isinstance(value, torch.Tensor) and not value.is_cpu:
                gpu_values[tag] = value.detach().reshape(()) if value.requires_grad or value.ndim else value
            else:
                self.pending_values[tag].append(convert_scalar(tag, value))
        if gpu_values:
            self.pending_gpu_rows[tuple(gpu_values)].append(torch.stack(list(gpu_values.values())))

    def write_metrics(self) -> None:
        """Write the speed, and the mean of each metric's finite values since the last call."""
        for tags, rows in self.pending_gpu_rows.items():
            for tag, column in zip(tags, torch.stack(rows, dim=1).tolist(), strict=True):
                self.pending_values[tag] += column
        if self.progress.step > self.written_step:
            elapsed_seconds = time.monotonic() - self.progress.start_time + 1e-6
            self.write_scalar("charts/SPS", (self.progress.step - self.start_step) / elapsed_seconds)
            self.write_scalar("charts/seconds", self.progress.get_training_seconds())
            for tag, values in self.pending_values.items():
                finite_values = np.extract(np.isfinite(values), values)
                if len(finite_values) > 0:
                    self.write_scalar(tag, finite_values.mean())
        self.pending_values.clear()
        self.pending_gpu_rows.clear()
        self.written_step = self.progress.step

    def write_episode(self, episode_return: float, episode_length: int) -> None:
        self.write_scalar("charts/episodic_return", episode_return)
        self.write_scalar("charts/episodic_length", episode_length)
        self.progress_bar.set_postfix_str(f"return {episode_return:.5g}", refresh=False)

    def write_scalar(self, tag: str, value: float) -> None:
        if self.writer:
            self.writer.add_scalar(tag, value, self.progress.step)

    def write_histogram(self, tag: str, values: Any) -> None:
        """Write the distribution of the finite values in a tensor, an array or a list."""
        array = np.asarray(values.detach().cpu().double() if isinstance(values, torch.Tensor) else values, float)
        finite_values = array[np.isfinite(array)]
        if self.writer and len(finite_values) > 0:
            self.writer.add_histogram(tag, finite_values, self.progress.step)

    def flush(self) -> None:
        if self.writer:
            with contextlib.suppress(OSError):  # on a full disk, the checkpoint reports the error
                self.writer.flush()


# ---- evaluation: Evaluate a policy in an env of its own, without affecting training.
class EvaluationResult(NamedTuple):
    mean_return: float
    success_rate: float | None  # None unless the env reports "is_success" or "success" in its info


def evaluate_policy(
    env: gym.Env, policy: Callable[[Any], Any], seeds: list[int], should_stop: Callable[[], bool] = lambda: False
) -> EvaluationResult | None:
    """Run one episode for each seed. Return None if `should_stop` interrupts them."""
    returns = []
    successes = []
    for seed in seeds:
        obs, info = env.reset(seed=seed)
        while "episode_statistics" not in info:
            if should_stop():
                return None
            obs, _, _, _, info = env.step(policy(obs))
        returns.append(info["episode_statistics"].episode_return)
        successes.append(info.get("is_success", info.get("success")))
    reports_success = any(success is not None for success in successes)
    success_rate = float(np.mean([bool(success) for success in successes])) if reports_success else None
    return EvaluationResult(float(np.mean(returns)), success_rate)


def is_reset_repeatable(env: gym.Env) -> bool:
    """An env that samples from a global RNG also repeats, because the run seeds those."""
    with preserve_rng_states():
        first_obs, _ = env.reset(seed=0)
    with preserve_rng_states():
        second_obs, _ = env.reset(seed=0)
    return data_equivalence(first_obs, second_obs, exact=True)


class Evaluator:
    """Evaluate from the same start states every time, and log the result."""

    def __init__(
        self,
        args: CommonArgs,
        make_env: Callable[[Any], gym.Env],
        logger: MetricLogger,
        console: Console,
        stop_signal: StopSignal,
    ) -> None:
        self.args = args
        self.make_env = make_env
        self.logger = logger
        self.console = console
        self.stop_signal = stop_signal
        self.env: gym.Env | None = None
        self.has_checked_seed = False

    @contextlib.contextmanager
    def open(self, training_env: gym.Env | None) -> Iterator[gym.Env]:
        """Make the evaluation env. With --eval-every 0, the one evaluation comes last, and uses `training_env`."""
        if training_env is not None and self.args.eval_every == 0:
            self.env = training_env
            yield self.env
            return
        try:
            with preserve_rng_states():
                self.env = self.make_env(self.args)
        except Exception as error:
            raise RunError(f"Cannot make a second env for evaluation: {error!r}\nUse --eval-every 0.") from error
        with self.env:
            yield self.env

    def evaluate(self, policy: Callable[[Any], Any]) -> EvaluationResult | None:
        """Return None if a signal interrupts the evaluation, or if `open` was not called, as on ranks above 0."""
        if self.env is None:
            return None
        # The constants 0, 1 keep these seeds apart from those of the training episodes.
        seeds = [derive_seed(self.args.seed, index, 0, 1) for index in range(self.args.eval_episodes)]
        with preserve_rng_states():
            if not self.has_checked_seed and not is_reset_repeatable(self.env):
                self.console.print_message("Warning: env.reset ignores its seed, so this run will not repeat.")
            self.has_checked_seed = True
            seed_rngs(seeds[0])  # an env may sample its start states from a global RNG
            result = evaluate_policy(self.env, policy, seeds, lambda: self.stop_signal.is_set)
        if result is not None:
            self.log_result(result)
        return result

    def log_result(self, result: EvaluationResult) -> None:
        self.logger.write_scalar("eval/return", result.mean_return)
        duration = tqdm.format_interval(self.logger.progress.get_training_seconds())
        message = f"step {self.logger.progress.step:>9,}  {duration:>7}  return {result.mean_return:9.5g}"
        if result.success_rate is not None:
            self.logger.write_scalar("eval/success_rate", result.success_rate)
            message += f"  success {result.success_rate:.0%}"
        self.console.print_message(message)


# ---- compilation: Compile acting and the update into one graph each, and fall back to eager execution if that fails.
class Compiler:
    """Return callables that run eagerly until `is_enabled()` returns True, and compiled from then on.

    torch.compile's guards retrace a function when a value that it read changes, so an edit always takes effect.
    """

    def __init__(
        self,
        agent: nn.Module,
        *,
        is_enabled: Callable[[], bool],
        use_cuda_graphs: bool,
        stop_signal: StopSignal,
        print_message: Callable[[str], None],
    ) -> None:
        self.agent = agent
        self.is_enabled = is_enabled
        self.use_cuda_graphs = use_cuda_graphs
        self.stop_signal = stop_signal
        self.print_message = print_message
        self.functions: list[Callable] = []  # the forward pass, then the update
        self.compiled_functions: dict[Callable, Callable] = {}
        self.traced_objects: list[object] = []  # the optimizers and their state when compilation began
        self.undo = contextlib.ExitStack()  # reverts the changes to torch's settings and to the optimizers
        self.has_failed = False

    def compile_with_fallback(self, function: Callable) -> Callable:
        self.functions.append(function)
        return functools.partial(self.call, function)

    def call(self, function: Callable, *args: Any, **kwargs: Any) -> Any:
        is_stopping_before_compilation = self.stop_signal.is_set and not self.compiled_functions
        if self.has_failed or is_stopping_before_compilation or not self.is_enabled():
            return function(*args, **kwargs)
        try:
            return self.call_compiled(function, *args, **kwargs)
        except (Exception, CompilationInterrupt) as error:
            reason = describe_compile_error(error)
        self.has_failed = True
        self.undo.close()
        result = function(*args, **kwargs)  # if the error is a bug in `function`, it is raised again here
        if not self.stop_signal.is_set:
            self.print_message(f"Training uncompiled, which is slower: {reason}")
        return result

    def call_compiled(self, function: Callable, *args: Any, **kwargs: Any) -> Any:
        if not self.compiled_functions:
            self.print_message("Compiling, which takes about a minute the first time.")
            self.start_compilation()
        try:
            return self.compiled_functions[function](*args, **kwargs)
        except Exception:
            if list(map(id, self.get_optimizer_objects())) == list(map(id, self.traced_objects)):
                raise
        self.start_compilation()  # an edit has replaced or cleared an optimizer, as periodic resets do
        return self.compiled_functions[function](*args, **kwargs)

    def start_compilation(self) -> None:
        self.undo.close()
        self.traced_objects = self.get_optimizer_objects()
        self.compiled_functions = compile_functions(self.functions, self.agent, self.use_cuda_graphs, self.undo)

    def get_optimizer_objects(self) -> list[object]:
        optimizers = get_optimizers(self.agent).values()
        return [*optimizers, *(state for optimizer in optimizers for state in optimizer.state.values())]


def compile_functions(
    functions: list[Callable], agent: nn.Module, use_cuda_graphs: bool, undo: contextlib.ExitStack
) -> dict[Callable, Callable]:
    """Configure torch so that losses, gradients and optimizer steps form one graph, and compile each function.

    Every use of torch's private API is in this function. If a release changes one, `Compiler` falls back.
    """
    device = get_device(agent)
    for optimizer in get_optimizers(agent).values():
        # Optimizer.step has a decorator that breaks the graph. Use the same step without it.
        step = optimizer.profile_hook_step(torch.no_grad()(inspect.unwrap(type(optimizer).step)))
        bound_step: Any = functools.partial(step, optimizer)
        bound_step._wrapped_by_lr_sched = True  # with _opt_called, this prevents a false warning from an LR scheduler
        undo.callback(setattr, optimizer, "step", optimizer.step)
        vars(optimizer).update(step=bound_step, _opt_called=True)
        for group in optimizer.param_groups:
            undo.callback(group.update, fused=group.get("fused"), foreach=group.get("foreach"))
            group.update(fused=False, foreach=False)  # the compiler fuses the step itself
            if device.type == "cuda":
                move_param_group_to_gpu(group, optimizer, device)
        for parameter in get_parameters(optimizer):
            parameter.grad = torch.zeros_like(parameter)

    torch.compiler.reset()
    torch._logging.set_logs(dynamo=logging.ERROR)
    logging.getLogger("torch._inductor.scheduler").disabled = True  # it prints pages if there is no C++ compiler
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # "No CUDA runtime is found"

    # Make the agent's counters and coefficients inputs of the graph. Otherwise each new value would be retraced.
    # Sizes, such as obs_dim, stay constants.
    names = [name for name, value in vars(agent).items() if type(value) in (int, float) and not name.endswith("_dim")]
    compiler_config: Any = torch.compiler.config
    undo.enter_context(compiler_config.patch(dynamic_sources=",".join(rf".*\.{name}$" for name in names)))
    undo.enter_context(torch._dynamo.config.patch(trace_autograd_ops=True, allow_unspec_int_on_nn_module=True))
    # A delayed actor makes two graphs. A guard in Python would choose between them only after all the other guards.
    undo.enter_context(torch._dynamo.config.patch(enable_cpp_symbolic_shape_guards=True))

    options: dict[str, Any] = {
        "fallback_random": True,  # sample the same random numbers as eager execution
        "size_asserts": False,  # the guards already check the shapes
    }
    if device.type == "cpu":
        options["cpp_wrapper"] = True  # call the kernels from C++ rather than from Python
        options["cpp_wrapper_build_separate"] = True  # optimise only the kernels, since those calls compile slowly
        options["aot_inductor.enable_line_tables"] = False  # no debug information
        options["cpp.vec_isa_ok"] = True  # skip the test builds for SIMD support
        options["realize_opcount_threshold"] = 5  # compute Adam's bias corrections once, not in each loop iteration
        options["post_grad_fusion_options"] = {"decompose_mm_pass": {}}  # acting on one observation is then one kernel
    if not (use_cuda_graphs and device.type == "cuda") or torch.distributed.is_initialized():
        forward, update = functions
        forward_options = options | {"cpp_wrapper": False}  # for so few kernels, Python's calls are faster
        return {
            forward: torch.compile(forward, fullgraph=True, options=forward_options),
            update: torch.compile(update, fullgraph=True, options=options),
        }

    def compile_cuda_graph(module: fx.GraphModule, example_inputs: list) -> Callable:
        compute_counters = extract_counter_function(module.graph) if can_capture(module.graph) else None
        compiled = torch._inductor.compile(module, example_inputs, options)
        return CudaGraphFunction(compiled, compute_counters, attrgetter("_version")) if compute_counters else compiled

    return {function: torch.compile(function, fullgraph=True, backend=compile_cuda_graph) for function in functions}


def move_param_group_to_gpu(group: dict[str, Any], optimizer: torch.optim.Optimizer, device: torch.device) -> None:
    """Keep the step counts, and a learning rate that is a tensor, on the GPU, where a CUDA graph can read them."""
    if "capturable" not in group:
        return
    group["capturable"] = True
    step_counts = [optimizer.state.get(parameter, {}).get("step") for parameter in group["params"]]
    for tensor in [group["lr"], *step_counts]:
        if isinstance(tensor, torch.Tensor):
            tensor.data = tensor.to(device)  # in place, since the agent may hold the same tensor


def describe_compile_error(error: BaseException) -> str:
    """Return the cause in one line, with what the user can do about it."""
    if type(error).__name__ == "FailOnRecompileLimitHit":
        return "a Python value that the graph depends on keeps changing. Keep it in a tensor."
    cause = getattr(error, "inner_exception", error)  # a failure of the backend wraps its cause
    if re.search(r"No working C\+\+ compiler|Compiler: .* is not found|Python\.h: No such file", str(cause)):
        tools = "g++ and python3-dev on Linux, xcode-select --install on macOS, Visual Studio's C++ tools on Windows"
        return f"install a C++ compiler ({tools})."
    user_frames = [frame for frame in getattr(error, "real_stack", None) or [] if "site-packages" not in frame.filename]
    if user_frames:
        return f"line {user_frames[-1].lineno} cannot be traced into one graph: {user_frames[-1].line}"
    lines = str(cause).splitlines() or [""]
    error_lines = [line for line in lines if "error: " in line]  # from the C++ compiler, such as for a full disk
    return f"{type(cause).__name__}: {(error_lines or lines)[0]}"


# ---- cuda_graphs: Replay a compiled graph as a CUDA graph, which launches all its kernels with one call.
def can_capture(graph: fx.Graph) -> bool:
    """Return True if `graph` uses the CPU only to increment counters. A replay runs no other CPU code.

    So `.item()`, a CPU tensor, or a kernel that reads a changing Python number rules a graph out.
    """
    for node in graph.nodes:
        value = node.meta.get("example_value")
        if is_counter(node):
            reads_counters = all(is_counter(argument) for argument in node.all_input_nodes)
            feeds_counters = all(is_counter(user) or user.op == "output" for user in node.users)
            if not (reads_counters and feeds_counters):
                return False
        elif isinstance(value, torch.SymFloat | torch.SymBool):
            return False
        values = value if isinstance(value, tuple | list) else [value]
        if not all(is_static_cuda_tensor(item) for item in values if isinstance(item, torch.Tensor)):
            return False
    return True


def is_static_cuda_tensor(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and all(isinstance(size, int) for size in tensor.shape)


def is_counter(node: fx.Node) -> bool:
    """A counter is a Python int, such as an update count, that torch.compile traces as a variable."""
    return isinstance(node.meta.get("example_value"), torch.SymInt)


def extract_counter_function(graph: fx.Graph) -> Callable[..., list]:
    """Return a function of the graph's inputs that computes its counter outputs, with None for each other output."""
    counter_graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        if node.op == "placeholder" or is_counter(node):
            copies[node] = counter_graph.node_copy(node, copies.__getitem__)
    outputs: Any = graph.output_node().args[0]
    counter_graph.output([copies[node] if is_counter(node) else None for node in outputs])
    return fx.GraphModule({}, counter_graph).forward


class CudaGraphFunction:
    """Call `function` normally until the addresses of its inputs are known, then capture it once and replay it.

    A CUDA graph reads and writes fixed addresses. Parameters and optimizer state keep theirs. An input that moves,
    such as a batch, is copied into a fixed tensor. torch.compile's guards still run before every call.
    """

    def __init__(self, function: Callable, compute_counters: Callable, get_version: Callable[[Any], int]) -> None:
        self.function = function
        self.compute_counters = compute_counters
        self.get_version = get_version  # returns the number of in-place writes to a tensor
        self.fixed_inputs: dict[int, torch.Tensor] = {}  # by input index; references keep the addresses from reuse
        self.fixed_addresses: list[int] = []
        self.input_copies: dict[int, torch.Tensor] = {}  # by input index, for the inputs that move
        self.mutated_indices: set[int] = set()
        self.call_count = 0
        self.graph: torch.cuda.CUDAGraph | None = None
        self.outputs: Sequence[Any] = []

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        self.call_count += 1
        if self.call_count == 1:
            return self.warm_up(inputs)
        if [inputs[index].data_ptr() for index in self.fixed_inputs] != self.fixed_addresses:
            self.register_moved_inputs(inputs)
        if not self.mutated_indices.isdisjoint(self.input_copies):  # a replay would update the copy, not the input
            return self.function(*inputs)

        for index, input_copy in self.input_copies.items():
            input_copy.copy_(inputs[index].detach())
        if self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.outputs = self.function(*(self.input_copies.get(i, value) for i, value in enumerate(inputs)))
        self.graph.replay()
        counters = self.compute_counters(*inputs)
        return [  # cloned, since the next replay overwrites the outputs, and the caller may keep them
            output.clone() if isinstance(output, torch.Tensor) else counter
            for output, counter in zip(self.outputs, counters, strict=True)
        ]

    def warm_up(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Make the first call, which tunes the kernels and shows which inputs they write to."""
        self.fixed_inputs = {index: value for index, value in enumerate(inputs) if isinstance(value, torch.Tensor)}
        self.fixed_addresses = [tensor.data_ptr() for tensor in self.fixed_inputs.values()]
        versions = {index: self.get_version(tensor) for index, tensor in self.fixed_inputs.items()}
        outputs = self.function(*inputs)
        self.mutated_indices = {index for index in versions if self.get_version(inputs[index]) != versions[index]}
        return outputs

    def register_moved_inputs(self, inputs: Sequence[Any]) -> None:
        """Give each input whose address has changed a fixed copy, and discard the captured graph."""
        for index, address in zip(list(self.fixed_inputs), self.fixed_addresses, strict=True):
            tensor = inputs[index]
            if tensor.data_ptr() != address:
                del self.fixed_inputs[index]
                self.input_copies[index] = tensor.new_empty_strided(tensor.shape, tensor.stride())
        self.fixed_addresses = [tensor.data_ptr() for tensor in self.fixed_inputs.values()]
        self.graph = None


# ---- run: Compose the other parts into the one object that a training loop calls.
class RunLifecycle:
    """Build a run's parts. Entering opens the run directory and resumes; leaving always saves a checkpoint."""

    def __init__(
        self,
        script: ScriptInfo,
        args: CommonArgs,
        *,
        agent: nn.Module,
        buffers: list[Sized],
        env: gym.Env | None,  # the training env, if it is in this process
        make_env: Callable[[Any], gym.Env],
        step_multiple: int = 1,  # --total-timesteps is rounded to a multiple of this
        rank: int = 0,
        gather: Callable[[Any], Any] = lambda state: state,  # collects the state of every rank on rank 0
        launcher: str = "python",
    ) -> None:
        self.args = args
        self.agent = agent
        self.env = env
        self.gather = gather
        self.progress = Progress(round(args.total_timesteps / step_multiple) * step_multiple, args.stop_at_return)
        self.stop_signal = StopSignal(verbose=rank == 0)
        self.console = Console(on_closed=self.stop_signal.set_broken_pipe, enabled=rank == 0)
        self.logger = MetricLogger(self.progress)
        self.evaluator = Evaluator(args, make_env, self.logger, self.console, self.stop_signal)
        self.directory = RunDirectory(script, args, agent, launcher)
        self.checkpointer = Checkpointer(agent, buffers, self.console.print_message)
        self.outlier_reporter = OutlierReporter(agent, buffers, self.console.print_message)
        self.store = RunStore(script, self.directory, self.checkpointer, self.progress, rank)

    def __enter__(self) -> Self:
        self.store.restore_checkpoint(self.adapt_to_env)
        self.outlier_reporter.set_start_step(self.progress.step)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.stop_signal.install_handlers())
            if self.store.rank == 0:
                eval_env = stack.enter_context(self.evaluator.open(self.env))
                self.store.has_time_limit = eval_env.get_wrapper_attr("episode_monitor").time_limit is not None
                copy_history = self.store.continues_task and not self.directory.is_resumed_in_place
                stack.enter_context(self.directory.open(self.progress.step, eval_env, copy_history))
                stack.enter_context(self.logger.open(self.directory.path))
            self.console.print_message(format_start_message(self.progress, self.directory, get_device(self.agent)))
            self.progress.start_clock()
            if not self.directory.is_resumed_in_place:
                self.save_checkpoint()
            self.exit_stack = stack.pop_all()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        with self.exit_stack:
            process_state = self.save_checkpoint(include_episode=error is None)  # a replay might raise the error again
            self.logger.write_metrics()
            is_finished = False
            try:
                needs_final_evaluation = self.progress.eval_step < self.progress.total_steps <= self.progress.step
                if error is None and needs_final_evaluation:
                    self.evaluate()
                    with self.stop_signal.protect_save():
                        self.store.save_checkpoint(process_state)
                is_finished = error is None and self.progress.is_finished and not self.stop_signal.is_set
            finally:
                self.console.print_message(format_summary(self.progress, self.directory, is_finished))
        if error is None:
            self.stop_signal.raise_if_set()

    def adapt_to_env(self) -> bool:
        """Adapt a forked agent to observations in new units. Return True if there are any."""
        with contextlib.nullcontext(self.env) if self.env else self.evaluator.make_env(self.args) as env:
            indices = rescale_changed_features(self.agent, env)
        if indices:
            self.console.print_message(
                f"The observation features {indices} have a new scale or offset in this env. "
                "Their statistics were measured again, and the buffers start empty."
            )
        return bool(indices)

    def save_checkpoint(self, include_episode: bool = True) -> Any:
        """Save, and return the ranks' gathered state, which a second save at the same step can reuse."""
        with self.stop_signal.protect_save():
            history = self.env.history.state_dict() if include_episode and isinstance(self.env, Adapter) else None
            episode = self.store.saved_episode or history  # a saved episode stays until it has been replayed
            process_state = self.gather(self.checkpointer.get_process_state() | {"episode": episode})
            self.logger.flush()
            self.store.save_checkpoint(process_state)
        self.progress.checkpoint_time = time.monotonic()
        return process_state

    def evaluate(self, forward: Callable | None = None) -> EvaluationResult | None:
        """Evaluate the deterministic policy, and save it. `forward` is passed on to `agent.act`."""
        act: Any = self.agent.act
        options = {} if forward is None else {"forward": forward}
        result = self.evaluator.evaluate(lambda obs: act(obs, explore=False, **options))
        if result is not None:
            self.store.save_evaluated_policy(result.mean_return, self.args.keep_snapshots)
        return result


class Run(RunLifecycle):
    """The calls that a training loop makes, inside `with Run(...) as run:`."""

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def total_steps(self) -> int:
        return self.progress.total_steps

    def should_continue(self) -> bool:
        """Begin an iteration of the loop. Return False if the run is finished, or a signal has stopped it."""
        self.progress.iteration_start_step = self.step
        self.outlier_reporter.handle_outliers(is_learning=self.progress.update_count > 0)
        return not self.progress.is_finished and not self.stop_signal.is_set

    def is_due(self, interval: int) -> bool:
        """Return True every `interval` steps, except at the last step, which leaving the `with` block handles."""
        return self.progress.has_crossed_multiple(interval) and self.step < self.total_steps

    def get_minutes_since_checkpoint(self) -> float:
        return (time.monotonic() - self.progress.checkpoint_time) / 60

    def resume_episode(self) -> np.ndarray | None:
        """Continue the episode that the checkpoint interrupted. Return its observation, or None if that fails."""
        history = self.store.saved_episode
        self.store.saved_episode = None
        return replay_episode(self.env, history) if self.env and history else None

    def record_steps(self, step_count: int, episode_statistics: tuple[float, int] | None) -> None:
        """Count env steps. If they ended an episode, log its return and length."""
        self.progress.step += step_count
        self.logger.progress_bar.update(step_count)
        if episode_statistics:
            self.logger.write_episode(*episode_statistics)
            self.progress.recent_returns.append(episode_statistics[0])

    def record_metrics(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Add scalars, by tag, to the means that `write_metrics` writes."""
        self.logger.record_metrics(metrics)

    def write_metrics(self) -> None:
        self.logger.write_metrics()

    def write_histogram(self, tag: str, values: Any) -> None:
        self.logger.write_histogram(tag, values)

    def compile(self, forward: Callable, update: Callable, *, after: int) -> tuple[Callable, Callable]:
        """Return both functions, wrapped so that they are compiled once `update` has been called `after` times.

        A count, unlike a clock, keeps a seed repeatable, and a short run never waits for the compiler.
        --compile sets `after` to 0, and --no-compile to infinity.
        """
        threshold = {None: after, True: 0, False: math.inf}[self.args.compile]
        compiler = Compiler(
            self.agent,
            is_enabled=lambda: self.progress.update_count > threshold,
            use_cuda_graphs=self.args.cudagraphs,
            stop_signal=self.stop_signal,
            print_message=self.console.print_message,
        )
        self.exit_stack.enter_context(compiler.undo)
        compiled_forward = compiler.compile_with_fallback(forward)
        compiled_update = compiler.compile_with_fallback(update)

        def count_and_update(*args: Any, **kwargs: Any) -> Any:
            self.progress.update_count += 1
            return compiled_update(*args, **kwargs)

        return compiled_forward, count_and_update


def format_start_message(progress: Progress, directory: RunDirectory, device: torch.device) -> str:
    steps = f"steps {progress.step:,} to {progress.total_steps:,}"
    return f"Training on {directory.saved_args['env_id']} ({device.type}), {steps}, in {directory.path}"


def format_exploration_gap(progress: Progress, directory: RunDirectory) -> str:
    """Return a line if the latest training episodes clearly beat the evaluation, and otherwise an empty string."""
    returns = np.array(progress.recent_returns)
    if len(returns) < 10 or not returns.mean() - progress.eval_return > max(2 * returns.std(), abs(returns.mean()) / 4):
        return ""
    return (
        f"That is the deterministic policy. The stochastic one averaged {returns.mean():.5g} in the last "
        f"{len(returns)} training episodes: python -m labkit evaluate {quote_path(directory.path)} --stochastic\n"
    )


def format_summary(progress: Progress, directory: RunDirectory, is_finished: bool) -> str:
    """Return the message that ends a run, with the commands that a user is likely to need next."""
    resume_command = directory.format_resume_command()
    if not is_finished:
        return f"\nSaved at step {progress.step:,}. To continue:\n  {resume_command}"
    outcome = f"Return {progress.eval_return:.5g} at step {progress.step:,}"
    if progress.has_reached_target:
        outcome += ", which meets --stop-at-return"
        resume_command += " --stop-at-return None"
    return (
        f"{outcome}. The best was {progress.best_return:.5g}.\n"
        f"{format_exploration_gap(progress, directory)}"
        f"  curves:    tensorboard --logdir {quote_path(directory.path)}\n"
        f"  play:      python -m labkit play {quote_path(directory.path)}\n"
        f"  continue:  {resume_command} --total-timesteps {max(progress.total_steps, 2 * progress.step)}"
    )


if __name__ == "__main__" and "__file__" in globals():  # a notebook cell has no __file__
    run_cli(Args, train)
