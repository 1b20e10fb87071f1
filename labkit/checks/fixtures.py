"""Small agents, batches and training runs for checks and tests, and recorders for a script's calls."""

import contextlib
import inspect
import json
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import labkit.toy_envs
from labkit.checks.core import Script, get_traits

OBS_DIM = 3
ACTION_DIM = 2
CPU = torch.device("cpu")

# Every Args field that a check relies on, so that a copy may have other defaults.
SMALL_SETTINGS = {
    "hidden_sizes": (32, 32),
    "batch_size": 64,
    "buffer_size": 5000,
    "learning_starts": 8,
    "learning_rate": 0.01,
    "gamma": 0.9,
    "tau": 0.1,
    "train_every": 1,
    "gradient_steps": 1,
    "policy_frequency": 1,
    "repeat_times": 1.0,
    "num_envs": 2,
    "num_steps": 4,
    "episodes_per_cycle": 2,
    "update_epochs": 2,
    "reward_scale": 1.0,
    "per": False,
    "autotune": True,
    "target_entropy": None,
    "target_kl": None,
    "twin_critics": True,
    "noise": "gaussian",
    "strategy": "future",
    "replay_k": 4,
    "async_envs": False,
    "compile": False,
    "device": "cpu",
    "threads": 1,
    "seed": 1,
    "eval_every": 0,
    "eval_episodes": 1,
    "env_kwargs": "{}",
    "max_episode_steps": None,
    "normalize": True,
    "min_std": 0.0,
    "train_after_episode": False,
    "actor_sizes": (32, 32),
    "batch_norm": True,
    "unit_weights": True,
    "categorical": True,
    "scale_rewards": True,
    "anneal_steps": None,
    "initial_gamma": 1.0,
    "averaged_updates": 1,
    "ttur": True,
    "stop_at_return": None,
    "clip_coef": 0.2,
    "ent_coef": 0.0,
    "vf_coef": 0.5,
    "gae_lambda": 0.95,
    "anneal_lr": True,
}


def make_small_args(script: Script, **settings: Any) -> Any:
    """Return Args for a small agent. Settings that are not fields of this script's Args are ignored."""
    fields = script.Args.__dataclass_fields__
    return script.Args(**{name: value for name, value in (SMALL_SETTINGS | settings).items() if name in fields})


def make_small_agent(script: Script, **settings: Any) -> Any:
    """Unless `normalize=True` is given, an off-policy agent trains on batches without normalising them."""
    settings = {"normalize": get_traits(script).on_policy} | settings
    return script.Agent(make_small_args(script, **settings), OBS_DIM, ACTION_DIM)


def get_toy_env_args(name: str, **env_kwargs: Any) -> dict[str, str]:
    """Return the Args fields that select the env `name` from labkit.toy_envs."""
    return {"env_id": f"{labkit.toy_envs.__name__}:{name}-v0", "env_kwargs": json.dumps(env_kwargs)}


def get_toy_env_name(script: Script, name: str) -> str:
    """Return the variant of the toy env `name`, Counter or Noise, that `script` can train on."""
    traits = get_traits(script)
    if traits.goal_conditioned:
        return f"Goal{name}"
    return name if traits.has_actor else f"Discrete{name}"


def get_counter_env_args(script: Script, **env_kwargs: Any) -> dict[str, str]:
    return get_toy_env_args(get_toy_env_name(script, "Counter"), **env_kwargs)


def run_training(script: Script, **settings: Any) -> Any:
    """Train a small agent in a temporary run directory, and return it."""
    with tempfile.TemporaryDirectory() as run_directory:
        return script.train(make_small_args(script, run_dir=run_directory, **settings))


def make_batch(script: Script, *columns: Any) -> Any:
    """Fields that a copy has added to Batch, such as a weight or a step count, are filled with 1."""
    added_fields = script.Batch._fields[len(columns) :]
    return script.Batch(*columns, *(torch.ones(len(columns[0])) for _ in added_fields))


def make_random_batch(script: Script, batch_size: int = 16) -> Any:
    obs = torch.randn(batch_size, OBS_DIM)
    action = torch.rand(batch_size, ACTION_DIM) * 2 - 1
    if not get_traits(script).has_actor:
        action = torch.randint(ACTION_DIM, (batch_size, 1)).float()
    if get_traits(script).on_policy:
        old_log_prob = torch.randn(batch_size) * 0.1 - 2
        return make_batch(script, obs, action, old_log_prob, torch.randn(batch_size), torch.randn(batch_size))
    terminated = (torch.rand(batch_size) < 0.3).float()
    return make_batch(script, obs, action, torch.randn(batch_size), torch.randn(batch_size, OBS_DIM), terminated)


def make_random_rollout(script: Script, length: int = 5, env_count: int = 4) -> Any:
    """Return a RolloutBatch with observations near 5, far from a new normaliser's mean."""
    obs, next_obs = 5 + torch.randn(2, length, env_count, OBS_DIM)
    episode_over = (torch.rand(length, env_count) < 0.3).float()
    action = torch.randn(length, env_count, ACTION_DIM)
    reward = torch.randn(length, env_count)
    return script.RolloutBatch(obs, action, reward, next_obs, torch.zeros_like(episode_over), episode_over)


def get_loss(result: Any) -> Tensor:
    """Return the loss from the result of a function that may return a tuple."""
    return result[0] if isinstance(result, tuple) else result


def get_optimizers(agent: nn.Module) -> dict[str, torch.optim.Optimizer]:
    return {name: value for name, value in vars(agent).items() if isinstance(value, torch.optim.Optimizer)}


def get_optimized_parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def flatten_parameters(network: nn.Module) -> Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in network.parameters()])


class Call(NamedTuple):
    inputs: list[Any]  # in the order of the signature, whether they were passed by position or by keyword
    output: Any


@contextlib.contextmanager
def record_calls(owner: Any, name: str, callback: Callable[[Call], Any] = lambda call: None) -> Iterator[list[Call]]:
    """Record each call of the function or method `name`, and pass it to `callback` when it returns."""
    function = getattr(owner, name)
    signature = inspect.signature(function)
    calls: list[Call] = []

    def record_call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        call = Call(list(bound.arguments.values()), function(*args, **kwargs))
        calls.append(call)
        callback(call)
        return call.output

    record_call.__signature__ = signature  # type: ignore[attr-defined]  # so that recorders can be nested
    with mock.patch.object(owner, name, record_call):
        yield calls


@contextlib.contextmanager
def record_gradients() -> Iterator[dict[Tensor, Tensor]]:
    """Record each parameter's gradient at the moment that an optimiser steps."""
    gradients: dict[Tensor, Tensor] = {}

    def record_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for parameter in get_optimized_parameters(optimizer):
            if parameter.grad is not None:
                gradients[parameter] = parameter.grad.clone()

    with register_optimizer_step_pre_hook(record_step):
        yield gradients


def compute_gradient(loss: Tensor, network: nn.Module) -> Tensor:
    gradients = torch.autograd.grad(loss, list(network.parameters()), retain_graph=True, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


def compute_gradient_cosine(gradients: dict[Tensor, Tensor], network: nn.Module, expected: Tensor) -> Tensor:
    """Return the cosine similarity of the recorded gradient with `expected`. Clipping by norm or value leaves it 1."""
    parts = [gradients.get(parameter, torch.zeros_like(parameter)).flatten() for parameter in network.parameters()]
    actual = torch.cat(parts)
    limit = actual.abs().max()
    candidates = torch.stack([expected, expected.clamp(-limit, limit)])
    cosines = torch.cosine_similarity(actual, candidates, dim=-1, eps=1e-20)
    return cosines[cosines.abs().argmax()]
