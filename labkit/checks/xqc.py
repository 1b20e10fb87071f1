"""What XQC changes in SAC: the categorical critic, the joint batch, weight normalisation and return scaling."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, tensor

from labkit.checks.assertions import (
    assert_close,
    assert_condition,
    assert_rewards,
    describe_loss_scale,
    estimate_loss_scale,
)
from labkit.checks.core import LOOP, REWARDS, Script, register_check
from labkit.checks.equations import assert_constant_target, assert_differentiable_loss, make_fixed_batch
from labkit.checks.fixtures import (
    Call,
    flatten_parameters,
    get_optimizers,
    get_toy_env_args,
    make_random_batch,
    make_small_agent,
    record_calls,
    run_training,
)
from labkit.checks.updates import LOSS_FUNCTIONS, record_update

# Over the atoms -5, 0 and 5, these distributions have means of 1.5 and 0. Neither is lower at every atom.
HIGH_MEAN_PROBS = [0.1, 0.5, 0.4]
LOW_MEAN_PROBS = [0.4, 0.2, 0.4]
NEXT_LOG_PROB = [-5.0, -5, 5]


def make_stub_critic(gain: Tensor | float = 1.0) -> Callable:
    """Return twin critics with the high and the low mean where s > 3, as for the fixed batch's s', else swapped."""
    logits = tensor([HIGH_MEAN_PROBS, LOW_MEAN_PROBS]).log()[:, None]
    return lambda obs, action: gain * torch.where(obs > 3, logits, logits.flip(0))


def compute_weight_norms(network: nn.Module) -> Tensor:
    layers = (layer for layer in network.modules() if isinstance(layer, nn.Linear))
    return torch.cat([layer.weight.detach().norm(dim=1) for layer in layers])


@register_check("compute_mean_value", "Q is the mean of the distribution")
def check_distribution_mean(script: Script) -> None:
    value = script.compute_mean_value(tensor([[HIGH_MEAN_PROBS], [LOW_MEAN_PROBS]]).log() + 7)
    assert_close("Q for two distributions over -5, 0, 5", value, [[1.5], [0]], "it is not Σ softmax(logits) z")


@register_check("project_distribution", "[8]")
def check_projection(script: Script) -> None:
    probs = tensor([HIGH_MEAN_PROBS])
    assert_close(
        "[0.1, 0.5, 0.4] at -4, 1, 9, projected onto -5, 0, 5",
        script.project_distribution(tensor([[-4.0, 1, 9]]), probs)[0],
        [0.08, 0.42, 0.5],
        "probability is split wrongly between neighbouring atoms",
        {"the nearer atom receives the smaller fraction": [0.02, 0.58, 0.4]},
    )
    assert_close(
        "the same probabilities at -5, 0, 5",
        script.project_distribution(tensor([[-5.0, 0, 5]]), probs)[0],
        HIGH_MEAN_PROBS,
        "probability is lost where a value falls exactly on an atom",
    )


@register_check("compute_joint_logits", "[9]")
def check_joint_batch(script: Script) -> None:
    def center_observations(obs: Tensor, action: Tensor) -> Tensor:
        return (obs - obs.mean() + 10 * action).expand(2, -1, -1)

    batch = make_fixed_batch(script)
    assert_close(
        "the outputs of a critic that subtracts the batch mean from s",
        torch.stack(script.compute_joint_logits(center_observations, batch, 0 * batch.action))[:, 0, :, 0],
        [[2.5, -6.5, -0.5], [0.5, 1.5, 2.5]],
        "the two halves of the batch are swapped",
        {"(s, a) and (s', a') use separate forward passes": [[4, -5, 1], [-1, 0, 1]]},
    )


@register_check("td_target", "[1]", needs=("project_distribution",))
def check_target_distribution(script: Script) -> None:
    batch = make_fixed_batch(script)
    critic = make_stub_critic(tensor(1.0, requires_grad=True))
    arguments = (batch, batch.action, tensor(NEXT_LOG_PROB), 0.2, 0.5)
    with record_calls(script, "project_distribution") as calls:
        target = script.td_target(critic, *arguments)
    assert_close("calls of project_distribution", len(calls), 1, "the shifted atoms are not projected")
    shifted_atoms, probs = calls[0].inputs
    assert_close(
        "the atoms -5, 0, 5 after r = [1, 2, 3], terminated = [0, 1, 0], γ = 0.5",
        shifted_atoms,
        [[-1, 1.5, 4], [2, 2, 2], [0, 2.5, 5]],
        "they are not shifted as SAC's target is",
        {
            "the entropy term has the wrong sign": [[-2, 0.5, 3], [2, 2, 2], [1, 3.5, 6]],
            "the value of the next state is added after a termination": [[-1, 1.5, 4], [0, 2.5, 5], [0, 2.5, 5]],
        },
    )
    assert_close(
        "their probabilities",
        probs,
        [LOW_MEAN_PROBS] * 3,
        "they are not those of the critic with the lower mean at s'",
        {
            "the critic with the higher mean is used": [HIGH_MEAN_PROBS] * 3,
            "the minimum is taken per atom": [[1 / 7, 2 / 7, 4 / 7]] * 3,
        },
    )
    assert_constant_target(target)
    swapped = script.td_target(lambda obs, action: critic(obs, action).flip(0), *arguments)
    assert_close("y with the two critics swapped", swapped, target, "the same critic is always used")


@register_check("critic_loss", "[2]")
def check_cross_entropy(script: Script) -> str | None:
    batch = make_fixed_batch(script)
    critic = make_stub_critic(tensor(1.0, requires_grad=True))
    losses, value = script.critic_loss(critic, batch, batch.action, tensor([[0.5, 0.5, 0]] * 3))
    doubled_batch = script.Batch(*(torch.cat([column] * 2) for column in batch))
    doubled_losses, _ = script.critic_loss(critic, doubled_batch, doubled_batch.action, tensor([[0.5, 0.5, 0]] * 6))
    expected = [-math.log(0.4 * 0.2) / 2, -math.log(0.1 * 0.5) / 2]
    scale = estimate_loss_scale(torch.stack([losses, doubled_losses]), [expected] * 2)
    known = {"it trains on (s', a')": expected[::-1], "the sign is flipped": [-loss for loss in expected]}
    assert_close("each critic's loss", losses / scale, expected, "it is not the cross-entropy with y", known)
    assert_close("the values", value[:, 0], [0, 1.5], "they are not Q(s, a)")
    assert_differentiable_loss(losses)
    return describe_loss_scale(scale)


@register_check("critic_loss", "with one atom, the target and the loss are SAC's", needs=("td_target",))
def check_single_atom(script: Script) -> None:
    def critic(obs: Tensor, action: Tensor) -> Tensor:
        return torch.stack([obs, 10 - obs])

    batch = make_fixed_batch(script)
    target = script.td_target(critic, batch, batch.action, tensor(NEXT_LOG_PROB), 0.2, 0.5)
    mistake = "it is not r + γ (1 - terminated) (min Q' - α log π)"
    assert_close("y for min Q' = [4, 5, 4]", target, [[3.5], [2], [4.5]], mistake)
    losses, _ = script.critic_loss(critic, batch, batch.action, target)
    expected = [8.5 / 3, 72.5 / 3]
    scale = estimate_loss_scale(losses, expected)
    assert_close("each critic's loss", losses / scale, expected, "it is not the mean squared error")


@register_check("actor_loss", "[3]")
def check_distributional_actor_objective(script: Script) -> str | None:
    gain = tensor(1.0, requires_grad=True)

    def critic(obs: Tensor, action: Tensor) -> Tensor:
        return torch.stack([obs * action, 5 * action])  # one atom each: Q_1 = s a and Q_2 = 5 a

    def actor(obs: Tensor) -> tuple[Tensor, Tensor]:
        return gain * obs, -3 * gain.expand(len(obs))

    loss, _ = script.actor_loss(actor, critic, tensor([[2.0]]), 0.1)
    batch_loss, _ = script.actor_loss(actor, critic, tensor([[2.0], [6]]), 0.1)
    scale = estimate_loss_scale(torch.stack([loss, batch_loss]), [-4.3, -17.3])
    known = {"the actor maximises the maximum of the critics": -10.3, "the entropy term has the wrong sign": -3.7}
    assert_close("the loss for Q = 4 and 10, log π = -3, α = 0.1", loss / scale, -4.3, "a term is wrong", known)
    assert_close("with a second sample, Q = 36 and 30", batch_loss / scale, -17.3, "the batch is not averaged")
    assert_close("its gradient", torch.autograd.grad(loss, gain)[0] / scale, -4.3, "a or log π is detached")
    return describe_loss_scale(scale)


@register_check("normalize_weights", "[10]")
def check_weight_normalization(script: Script) -> None:
    layer = nn.Linear(2, 2)
    layer.weight.data = tensor([[3.0, 4], [0, -2]])
    script.normalize_weights(nn.Sequential(layer))
    known = {"the outgoing weights are normalised, not the incoming": [[1, 0.8944], [0, -0.4472]]}
    assert_close("the weights [3, 4] and [0, -2]", layer.weight, [[0.6, 0.8], [0, -1]], "their norm is not 1", known)


@register_check("update_average_network", "[11]")
def check_average_network(script: Script) -> None:
    average = nn.BatchNorm1d(1).requires_grad_(False)
    online: Any = nn.BatchNorm1d(1)
    online.weight.data.fill_(5)
    online.running_mean.fill_(8)
    script.update_average_network(average, online, tensor(4.0))
    known = {"the average moves by 1 - 1 / n": [4], "the online network is copied": [5]}
    assert_close("the average of 1 after a weight of 5, with n = 4", average.weight, [2], "the step is wrong", known)
    mistake = "batch norm's running statistics are not averaged"
    assert_close("the average of 0 after a running mean of 8", average.running_mean, [2], mistake)
    assert_close("the online weight", online.weight, [5], "the online network is changed")


@register_check("Agent.update", "the deterministic policy is the actor's average", needs=LOSS_FUNCTIONS)
def check_average_policy(script: Script) -> None:
    agent = make_small_agent(script, averaged_updates=2)
    expected = flatten_parameters(agent.actor)
    for update_count in range(1, 14):
        agent.update(make_random_batch(script))
        expected = expected.lerp(flatten_parameters(agent.actor), 1 / min(1 + update_count / 10, 2))
    mistake = "it does not follow each actor update, with n growing by 0.1 up to --averaged-updates"
    assert_close("the average's weights", flatten_parameters(agent.average_actor), expected, mistake)
    obs = make_random_batch(script).obs
    expected_action = agent.average_actor.eval().get_deterministic_action(obs)
    assert_close("the deterministic actions", agent(obs), expected_action, "they are not the average actor's")
    with record_calls(agent.average_actor, "forward") as calls:
        agent(obs, explore=True)
    assert_close("calls of the average actor while exploring", len(calls), 0, "the latest actor does not explore")


@register_check("ReturnScaler", "[7]")
def check_return_scaler(script: Script) -> None:
    for returns, expected, mistake in (
        ([0.0], 1, "it would divide by 0"),
        ([-1.0, 3, -1, 3], 2, "it is not the std of G"),
        ([-50.0, -51], 10.2, "the value of a constant reward would be outside the support"),
    ):
        scaler = script.ReturnScaler()
        scaler.update_statistics(np.array(returns[:1]))
        scaler.update_statistics(np.array(returns[1:]))
        assert_close(f"the scale after G = {returns}", scaler.scale, expected, mistake)


@register_check("Agent.update", "each network is in the right mode, train or eval", needs=LOSS_FUNCTIONS)
def check_modes(script: Script) -> None:
    agent = make_small_agent(script)
    actual: list[str] = []

    def record_mode(name: str, network: nn.Module, *_: object) -> None:
        actual.append(f"{name}.{'train' if network.training else 'eval'}")

    for name, network in agent.named_children():
        if name in ("actor", "critic", "critic_target"):
            network.register_forward_hook(functools.partial(record_mode, name))
    for _ in range(2):
        agent.update(make_random_batch(script))
    expected = ["actor.eval", "critic_target.train", "critic.train", "actor.train", "critic.eval"]
    mistake = "batch norm confuses batch statistics with running statistics, or the wrong network is called"
    assert_condition(actual == expected * 2, f"{expected} in each of two updates", f"{actual}", mistake)


@register_check("Agent.update", "[7] [10]", needs=LOSS_FUNCTIONS)
def check_normalized_update(script: Script) -> None:
    agent = make_small_agent(script, normalize=True, alpha=0.3)
    agent.reward_scaler.update_statistics(np.array([20.0]))
    batch = make_random_batch(script)
    normalizer = copy.deepcopy(agent.obs_norm)
    normalizer.update_statistics(batch.obs)
    actor_inputs: list[Tensor] = []
    agent.actor.register_forward_pre_hook(lambda _, inputs: actor_inputs.append(inputs[0]))
    metrics, target_call, critic_call, actor_call = record_update(script, agent, batch)

    _, received, next_action, _, alpha, gamma = target_call.inputs[:6]
    expected_obs = normalizer(torch.cat([batch.obs, batch.next_obs]))
    assert_close("s and s'", torch.cat([received.obs, received.next_obs]), expected_obs, "they are not normalised")
    assert_close("α and γ", [float(alpha), float(gamma)], [0.3, 0.9], "two arguments are swapped")
    assert_close("actor_loss's observations", actor_call.inputs[2], received.obs, "they are not batch.obs")
    assert_close("the observations for which a' is sampled", actor_inputs[0], received.next_obs, "they are not s'")
    assert_close("a' in critic_loss", critic_call.inputs[2], next_action, "it is not td_target's a'")
    expected_value = 4 * critic_call.output[1].mean()
    assert_close("values/estimate", metrics["values/estimate"], expected_value, "it is not multiplied by the scale")
    for name in ("actor", "critic"):
        extremes = compute_weight_norms(getattr(agent, name)).aminmax()
        assert_close(f"the {name}'s minimum and maximum weight norms", extremes, [1, 1], "they are not normalised")
    assert_rewards("rewards, for a scale of 4", received.reward, batch.reward / 4)


@register_check("Agent.__init__", "each of the four ablation flags takes effect")
def check_ablation_flags(script: Script) -> None:
    for enabled in (True, False):
        flags = dict.fromkeys(["batch_norm", "unit_weights", "categorical", "scale_rewards"], enabled)
        agent = make_small_agent(script, **flags)
        agent.update_statistics(np.array([20.0, 0]), np.array([False, False]), 1)
        batch = make_random_batch(script)
        layers = [*agent.actor.modules(), *agent.critic.modules()]
        weight_norms = torch.cat([compute_weight_norms(agent.actor), compute_weight_norms(agent.critic)])
        effects = {
            "batch_norm": any(isinstance(layer, nn.BatchNorm1d) for layer in layers),
            "unit_weights": (weight_norms - 1).abs().max() < 1e-4,
            "categorical": agent.critic(batch.obs, batch.action).shape[-1] > 1,
            "scale_rewards": agent.reward_scaler.scale != 1,
        }
        for flag, has_effect in effects.items():
            assert_condition(has_effect == enabled, f"an agent with {flag}={enabled}", "the opposite", "it is misread")


@register_check("train", "the learning rate decays as 1 / (1 + step / anneal_steps)", stage=LOOP)
def check_learning_rate_decay(script: Script) -> None:
    def get_learning_rates(agent: nn.Module) -> list[float]:
        return [float(optimizer.param_groups[0]["lr"]) for optimizer in get_optimizers(agent).values()]

    learning_rates: list[list[float]] = []

    def record_learning_rates(call: Call) -> None:
        learning_rates.append(get_learning_rates(call.inputs[0]))

    with record_calls(script.Agent, "update", record_learning_rates):
        run_training(script, **get_toy_env_args("Counter"), num_envs=1, total_timesteps=10, anneal_steps=3)
    names = list(get_optimizers(make_small_agent(script)))
    factors = tensor(learning_rates) / tensor(get_learning_rates(make_small_agent(script)))
    for name in ("actor_optimizer", "critic_optimizer", "alpha_optimizer"):
        description = f"the decay factor of {name} at steps 9 and 10, with anneal_steps=3"
        assert_close(description, factors[:, names.index(name)], [3 / 12, 3 / 13], "the schedule is wrong")


@register_check("train", "γ rises linearly from --initial-gamma to --gamma", stage=LOOP)
def check_gamma_schedule(script: Script) -> None:
    gammas: list[float] = []
    settings = {"num_envs": 1, "total_timesteps": 11, "initial_gamma": 0.5, "gamma_steps": 10}
    with record_calls(script, "td_target", lambda call: gammas.append(float(call.inputs[5]))):
        run_training(script, **get_toy_env_args("Counter"), **settings)
    assert_close("γ at steps 9 to 11, from 0.5 to 0.9 in 10 steps", gammas, [0.86, 0.9, 0.9], "the schedule is wrong")


@register_check("train", "G is the discounted sum of rewards, and is reset at termination only", stage=LOOP)
def check_discounted_return(script: Script) -> None:
    for terminate, expected in ((True, [1, 1.9, 1, 1.9]), (False, [1, 1.9, 2.71, 3.439])):
        with record_calls(script.ReturnScaler, "update_statistics") as calls:
            run_training(script, **get_toy_env_args("Counter", length=2, terminate=terminate), total_timesteps=12)
        assert_close(
            "each env's G for rewards of 1, in episodes of two steps",
            np.transpose([call.inputs[1] for call in calls[:4]]),
            [expected] * 2,
            "it is reset at the wrong times, or a term is added to the rewards",
            waiver=REWARDS,
        )
