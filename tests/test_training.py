"""Each script's training loop: what it logs, when it updates and saves, and what its seed determines."""

import itertools
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import (
    assert_identical,
    get_custom_env_args,
    inject_fault,
    parametrize_scripts,
    read_checkpoint,
    train_agent,
)

from labkit.algorithms import DDPG, HER, PPO, SAC, TD3, TTUR, XQC
from labkit.checks.fixtures import get_counter_env_args, record_calls
from labkit.runs.events import read_curves

CONTINUOUS_SCRIPTS = (DDPG, TD3, SAC, XQC, TTUR, PPO, HER)
COMMON_TAGS = {"charts/episodic_return", "charts/episodic_length", "charts/SPS", "losses/critic", "values/estimate"}


def test_loop_logs_evaluates_and_saves_on_schedule(script):
    saved_steps = []
    with record_calls(script.Run, "save_checkpoint", lambda call: saved_steps.append(call.inputs[0].step)):
        agent = train_agent(script, eval_every=32, checkpoint_every=48)
    curves = read_curves(Path("run"))
    assert saved_steps == [0, 48, 96]
    assert curves["eval/return"][:, 0].tolist() == [32, 64, 96]
    assert curves.keys() >= COMMON_TAGS
    assert ("losses/actor" in curves) == hasattr(agent, "actor")
    assert ("eval/success_rate" in curves) == (script.ALGORITHM == HER)


@parametrize_scripts(*CONTINUOUS_SCRIPTS)
def test_metrics_are_written_every_thousand_steps_over_all_envs(script):
    few_updates = {"train_every": 100, "repeat_times": 0.01, "num_envs": 4, "num_steps": 25, "episodes_per_cycle": 25}
    train_agent(script, **get_counter_env_args(script, length=4), **few_updates, total_timesteps=1100, batch_size=100)
    curves = read_curves(Path("run"))
    assert curves["losses/critic"][:, 0].tolist() == [1000, 1100]
    assert curves["charts/episodic_length"][:, 1].sum() == (1088 if script.ALGORITHM in (PPO, TTUR, XQC) else 1100)


@parametrize_scripts(TD3, SAC, XQC, TTUR)
def test_each_critic_loss_and_alpha_are_logged(script):
    train_agent(script, total_timesteps=16)
    values = {tag: points[-1, 1] for tag, points in read_curves(Path("run")).items()}
    assert values["losses/critic_1"] != values["losses/critic_2"]
    assert values["losses/critic_1"] + values["losses/critic_2"] == pytest.approx(values["losses/critic"], rel=1e-4)
    assert ("policy/alpha" in values) == (script.ALGORITHM != TD3)


@parametrize_scripts(DDPG, TD3, SAC, XQC)
def test_train_after_episode_defers_the_updates(script):
    buffer_lengths = []
    with record_calls(script.ReplayBuffer, "sample", lambda call: buffer_lengths.append(len(call.inputs[0]))):
        train_agent(script, train_after_episode=True, learning_starts=10, total_timesteps=24, num_envs=1)
    assert buffer_lengths == [16] * 6 + [24] * 8


@parametrize_scripts(*CONTINUOUS_SCRIPTS)
def test_each_episode_is_logged_once(script):
    train_agent(script, **get_counter_env_args(script), max_episode_steps=3, num_steps=3, total_timesteps=18)
    curves = read_curves(Path("run"))
    assert curves["charts/episodic_return"][:, 1].tolist() == [3] * 6
    assert curves["charts/episodic_length"][:, 1].tolist() == [3] * 6


@parametrize_scripts(PPO, TTUR, HER)
def test_total_timesteps_is_rounded_to_whole_rollouts(script, capsys):
    train_agent(script, total_timesteps=30)
    assert "at step 32" in capsys.readouterr().out
    assert read_checkpoint()["step"] == 32


def test_stop_at_return_ends_the_loop(script):
    train_agent(script, eval_every=16, stop_at_return=-1e6)
    assert read_checkpoint()["step"] == 16


def test_exception_in_the_env_saves_the_steps_and_updates_before_it(script):
    with pytest.raises(ZeroDivisionError), inject_fault("exception", step=19):
        train_agent(script, **get_custom_env_args(script), num_envs=1)
    checkpoint = read_checkpoint()
    assert checkpoint["step"] == (16 if script.ALGORITHM == HER else 18)  # HER counts whole episodes
    assert all(checkpoint["optimizers"].values())


def test_slow_env_is_saved_by_the_clock(script, monkeypatch):
    save_times = []
    with (
        record_calls(script.EpisodeMonitor, "step") as env_steps,
        record_calls(script.Run, "save_checkpoint", lambda call: save_times.append(time.monotonic())),
    ):
        monkeypatch.setattr(time, "monotonic", lambda: 25 * len(env_steps))
        train_agent(script, checkpoint_every=0, total_timesteps=48)
    assert max(later - earlier for earlier, later in itertools.pairwise(save_times)) <= 400
    assert save_times[-1] >= 1200


def test_weights_depend_on_the_seed_and_not_on_evaluation(script):
    def train_weights(**overrides):
        agent = train_agent(script, **get_custom_env_args(script), **overrides, total_timesteps=32, run_dir=None)
        return agent.state_dict()

    expected = train_weights()
    assert_identical(train_weights(eval_every=16), expected)
    assert not all(map(torch.equal, train_weights(seed=2).values(), expected.values()))


@parametrize_scripts(PPO, TTUR)
def test_adjacent_seeds_share_no_episodes(script):
    first_observations = []
    for seed in (1, 2):
        with record_calls(script.Rollout, "add") as calls:
            train_agent(script, seed=seed, num_envs=4, total_timesteps=16, run_dir=None)
        first_observations += calls[0].inputs[1].tolist()
    assert len(np.unique(first_observations, axis=0)) == 8


def test_compiling_replaces_no_method_of_the_agent(script, monkeypatch):
    def compile_to_eager(function, **options):
        def call_and_inspect(*args, **kwargs):
            agent = function.__self__
            assert [name for name in vars(agent) if callable(getattr(script.Agent, name, None))] == []
            assert dict(vars(script.Agent)) == class_attributes
            called_functions.add(function)
            return function(*args, **kwargs)

        return call_and_inspect

    class_attributes = dict(vars(script.Agent))
    called_functions = set()
    monkeypatch.setattr(torch, "compile", compile_to_eager)
    train_agent(script, compile=True, total_timesteps=32, exploration_steps=1)
    assert len(called_functions) == 2  # acting and the update; a failed assertion above would fall back to eager


@parametrize_scripts(PPO)
def test_last_minibatch_of_one_transition(script):
    agent = train_agent(script, batch_size=7)
    assert all(parameter.isfinite().all() for parameter in agent.parameters())


@parametrize_scripts(TTUR)
@pytest.mark.parametrize("reward_scale", [1e-3, 1e3])
def test_actor_update_ratio_adapts_at_any_reward_scale(script, reward_scale):
    overrides = {"normalize": False, "autotune": False, "alpha": 0.0, "num_steps": 25, "tau": 0.005}
    overrides |= {"repeat_times": 0.5, "total_timesteps": 3000, "max_episode_steps": 50}
    train_agent(script, **overrides, reward_scale=reward_scale)
    ratios = read_curves(Path("run"))["ttur/ratio"][:, 1]
    assert ratios.min() >= 0.5
    assert np.ptp(ratios) > 0.05
