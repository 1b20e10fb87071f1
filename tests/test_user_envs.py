"""The scripts on envs with unusual spaces, side effects or failures."""

import os
import re
import shlex
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from awkward_envs import ExclusiveHardware
from harness import (
    TIMEOUT_SECONDS,
    assert_identical,
    get_cli_error,
    get_custom_env_args,
    inject_fault,
    make_flags,
    parametrize_scripts,
    read_checkpoint,
    run_main,
    start_python,
    train_agent,
    wait_for_output,
)
from tasks import get_task_class

from labkit.algorithms import DDPG, HER, PPO, SAC, TD3, TTUR, XQC
from labkit.checks.fixtures import record_calls

CONTINUOUS_SCRIPTS = (DDPG, TD3, SAC, XQC, TTUR, PPO, HER)
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


def list_running_processes(group_id):
    """Return the ids of the processes in a group. Zombies, which have exited, do not count."""
    process_ids = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, process_group_id, *_ = path.read_text().rpartition(")")[2].split()
        except OSError:
            continue
        if int(process_group_id) == group_id and state != "Z":
            process_ids.append(path.parent.name)
    return process_ids


@parametrize_scripts(*CONTINUOUS_SCRIPTS)
def test_nested_observations_train_and_no_action_leaves_the_box(script):
    env_args = get_custom_env_args(script, obs="dict", action="matrix")  # the env asserts on each action
    agent = train_agent(script, **env_args, exploration_noise=9.0, total_timesteps=32)
    assert agent.obs_dim == (10 if script.ALGORITHM == HER else 8)
    assert agent.action_dim == 4


@parametrize_scripts(PPO)
def test_ppo_explores_both_sides_of_an_asymmetric_box(script):
    with record_calls(script.Adapter, "convert_action") as calls:
        train_agent(script, **get_custom_env_args(script, action="asymmetric"))
    assert (np.std([call.output for call in calls], axis=0) > [0.3, 1.5]).all()


@parametrize_scripts(SAC, TTUR)
def test_alpha_gradient_is_independent_of_the_size_of_the_box(script):
    gradients = set()
    for size in (0.1, 1, 10):
        agent = train_agent(script, **get_custom_env_args(script, size=size), total_timesteps=16, run_dir=None)
        gradients.add(agent.log_alpha.grad.item())
    assert len(gradients) == 1
    assert gradients != {0}


@parametrize_scripts(*CONTINUOUS_SCRIPTS)
def test_env_that_reseeds_the_global_rngs_changes_nothing(script):
    def reseed_rngs():
        np.random.seed(7)
        torch.manual_seed(7)

    class Reseeds(get_task_class(script)):
        def __init__(self):
            reseed_rngs()
            super().__init__()

        def reset(self, *, seed=None, options=None):
            reseed_rngs()
            return super().reset(seed=seed)

        def step(self, action):
            reseed_rngs()
            return super().step(action)

    expected = train_agent(script, env_id=get_task_class(script), total_timesteps=32, run_dir=None).state_dict()
    assert_identical(train_agent(script, env_id=Reseeds, total_timesteps=32).state_dict(), expected)


@parametrize_scripts(*CONTINUOUS_SCRIPTS)
def test_env_that_allows_one_instance_trains_with_the_advised_flags(script):
    env_class = type("Robot", (ExclusiveHardware, get_task_class(script)), {})
    if script.ALGORITHM in (PPO, TTUR):
        with pytest.raises(script.RunError, match="Use --num-envs 1 --eval-every 0"):
            train_agent(script, env_id=env_class)
    with pytest.raises(script.RunError, match="Use --eval-every 0"):
        train_agent(script, env_id=env_class, num_envs=1, eval_every=8)
    train_agent(script, env_id=env_class, num_envs=1, eval_every=0, total_timesteps=16)
    assert read_checkpoint()["evaluated_at"] == 16
    assert not Path("port").exists()


@parametrize_scripts(PPO)
def test_advice_for_an_env_without_a_time_limit_works_as_typed(script, monkeypatch, capsys):
    monkeypatch.setattr(script, "MAX_UNLIMITED_EPISODE_STEPS", 200)
    flags = make_flags(script, env_id="CliffWalking-v1", max_episode_steps=None, run_dir=None, eval_every=32)
    advised_flags = re.search(r"--max-episode-steps \d+", get_cli_error(script, *flags))[0].split()
    _, _, *resume_flags = shlex.split(capsys.readouterr().out.splitlines()[-1])
    run_main(script, *resume_flags, *advised_flags, "--eval-every", 0)
    run_main(script, *flags, *advised_flags, "--eval-every", 0)
    assert [read_checkpoint(path)["evaluated_at"] for path in Path("runs").iterdir()] == [96, 96]


@parametrize_scripts(HER)
def test_her_stops_collecting_an_endless_episode(script, monkeypatch):
    monkeypatch.setattr(script, "MAX_UNLIMITED_EPISODE_STEPS", 50)
    with pytest.raises(script.RunError, match="--max-episode-steps"):
        train_agent(script, env_id=get_task_class(script), max_episode_steps=None)


@parametrize_scripts(XQC, TTUR, PPO)
def test_native_vector_env_gives_the_same_weights(script):
    def make_pendulums(num_envs):
        return gym.make_vec("Pendulum-v1", num_envs, vector_kwargs={"autoreset_mode": "NextStep"})

    overrides = {"max_episode_steps": 8, "total_timesteps": 32, "eval_every": 16, "run_dir": None}
    expected = train_agent(script, **overrides).state_dict()
    assert_identical(train_agent(script, **overrides, env_id=make_pendulums).state_dict(), expected)


@pytest.mark.parametrize(
    ("script", "env_id"), [(PPO, "CartPole-v1"), (TTUR, "Pendulum-v1"), (XQC, "Pendulum-v1")], indirect=["script"]
)
def test_async_envs_give_the_same_weights(script, env_id):
    overrides = {"env_id": env_id, "num_envs": 1, "total_timesteps": 32, "run_dir": None}
    expected = train_agent(script, **overrides).state_dict()
    assert_identical(train_agent(script, **overrides, async_envs=True).state_dict(), expected)


@posix_only
@parametrize_scripts(PPO)
def test_ctrl_c_also_reaches_the_workers_and_still_saves(script):
    flags = make_flags(script, **get_custom_env_args(script), async_envs=True, num_envs=1)
    with inject_fault("group_sigint", step=20), start_python(script.__file__, *flags) as child:
        assert "Traceback" not in wait_for_output(child, status=130)
    assert read_checkpoint()["step"] == 20


@pytest.mark.skipif(sys.platform != "linux", reason="lists processes in /proc")
@parametrize_scripts(PPO)
def test_dead_worker_is_named_and_the_run_saves_and_leaves_no_process(script):
    flags = make_flags(script, env_id="awkward_envs:WorkerCrash", async_envs=True)
    with start_python(script.__file__, *flags) as child:
        assert os.getpgid(child.pid) == child.pid
        output = wait_for_output(child, status=1)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while list_running_processes(child.pid):  # multiprocessing's resource tracker exits just after the trainer
            assert time.monotonic() < deadline
            time.sleep(0.05)
    assert re.search(r"error: Env worker 1 \(pid \d+\) died with exit code -9", output)
    assert "--resume run" in output
    assert "Traceback" not in output
    assert read_checkpoint()["step"] == 38
