"""Each script resumes with all of its own state. runtime_modules/test_run_store.py has what they share."""

import shutil
from pathlib import Path

import pytest
import torch
from harness import (
    SCRIPT_NAMES,
    assert_identical,
    assert_steps_increase,
    get_custom_env_args,
    interrupt_at_step,
    parametrize_scripts,
    read_checkpoint,
    read_learner_state,
    train_agent,
)

from labkit.algorithms import PPO, SAC, TTUR, XQC
from labkit.checks.fixtures import record_calls

# The scripts with several envs start new episodes on resume.
EXACTLY_RESUMING_SCRIPTS = [name for name in SCRIPT_NAMES if name not in (PPO, TTUR)]


def resume_run(script, **overrides):
    return script.train(script.Args(resume="run", **overrides))


def assert_resume_is_exact(script, step, **overrides):
    overrides.setdefault("num_envs", 1)
    overrides |= {"total_timesteps": 64, "noise": "ou", "policy_frequency": 3, "buffer_size": 40, "anneal_steps": 8}
    train_agent(script, **overrides, run_dir="uninterrupted")
    with interrupt_at_step(script, step):
        train_agent(script, **overrides)
    assert step <= read_checkpoint()["step"] < 64
    resume_run(script)
    assert_identical(read_learner_state(), read_learner_state("uninterrupted"))
    assert_steps_increase()


@parametrize_scripts(*EXACTLY_RESUMING_SCRIPTS)
def test_resume_in_the_middle_of_an_episode_is_exact(script, device, capsys):
    assert_resume_is_exact(script, 43, device=device)
    assert "Warning" not in capsys.readouterr().out  # every attribute was saved


@parametrize_scripts(SAC, XQC)
@pytest.mark.parametrize(
    ("step", "overrides"),
    [(5, {}), (43, {"train_after_episode": True}), (48, {"env_id": "user_envs:Custom-v0"})],
    ids=["during_warm_up", "with_pending_updates", "between_episodes_of_an_env_with_a_global_rng"],
)
def test_resume_is_exact(script, step, overrides):
    assert_resume_is_exact(script, step, **overrides)


@parametrize_scripts(XQC)
def test_resume_with_several_envs_is_exact_between_episodes(script):
    assert_resume_is_exact(script, 48, num_envs=2, averaged_updates=3, initial_gamma=0.5, gamma_steps=100)


@parametrize_scripts(XQC)
def test_resume_with_several_envs_continues_only_the_first_episode(script):
    train_agent(script, num_envs=2, total_timesteps=10)
    resume_run(script, total_timesteps=12)
    rows = read_learner_state()["buffer_rows"][0]
    assert (rows[8:10, 5:8] == rows[10:12, :3]).all(1).tolist() == [True, False]  # next_obs, and the following obs


@parametrize_scripts(PPO, TTUR)
def test_resume_in_the_middle_of_a_rollout_keeps_all_learner_state(script, capsys):
    with interrupt_at_step(script, 42):
        train_agent(script, **get_custom_env_args(script), num_envs=1, per=True, total_timesteps=64)
    expected = read_learner_state()
    rollout_rows = expected["buffer_rows"][0]
    assert len(rollout_rows) == 2
    rollout_rows[-1, :, -1] = 1  # the unfinished episodes are marked as truncated
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(script.Run, "should_continue", lambda run: False)  # load, and save again at once
        resume_run(script)
    assert_identical(read_learner_state(), expected)

    shutil.copytree("run", "copy")
    with record_calls(script.Agent, "learn" if script.ALGORITHM == PPO else "update") as calls:
        agent = resume_run(script)
    assert read_checkpoint()["step"] == 64
    if script.ALGORITHM == PPO:
        assert calls[0].inputs[2] == 40 / 64  # the learning rate's schedule continues
    else:
        assert len(calls[0].inputs[1].reward.unique()) > 4  # the restored transitions are sampled by priority
    assert_identical(script.train(script.Args(resume="copy")).state_dict(), agent.state_dict())
    assert "Warning" not in capsys.readouterr().out


def test_checkpoint_has_only_filled_rows_and_only_cpu_tensors(script, device):
    train_agent(script, buffer_size=1_000_000, per=True, total_timesteps=16, device=device)
    assert Path("run/checkpoint.pt").stat().st_size < 300_000
    locations = set()
    torch.load("run/checkpoint.pt", lambda storage, location: locations.add(location) or storage)
    assert locations == {"cpu"}


def test_changed_learning_rate_takes_effect(script):
    train_agent(script, anneal_lr=False, total_timesteps=16)
    agent = resume_run(script, total_timesteps=32, learning_rate=0.002)
    optimizer = agent.optimizer if script.ALGORITHM == PPO else agent.critic_optimizer
    assert float(optimizer.param_groups[0]["lr"]) == pytest.approx(0.002)


def test_run_moves_between_devices(script, device):
    train_agent(script, device=device, total_timesteps=16)
    checkpoint = read_checkpoint()
    checkpoint["args"]["device"] = "cuda"  # without a GPU, this is a run from another machine
    torch.save(checkpoint, "run/checkpoint.pt")
    launches = [{}, {"device": "cpu"}, {"device": device}] if device == "cuda" else [{}]
    for overrides in launches:
        total_timesteps = read_checkpoint()["step"] + 16
        resume_run(script, total_timesteps=total_timesteps, **overrides)
        assert read_checkpoint()["step"] == total_timesteps
