"""labkit doctor, on envs and runs with injected faults, and on correct ones."""

import importlib
import shlex
import sys

import gymnasium as gym
import numpy as np
import pytest
from harness import run_labkit, train_agent

import ddpg_continuous
import dqn_discrete
import labkit
import ppo_clip
import sac_continuous
import xqc_continuous
from labkit.checks.fixtures import get_toy_env_args
from labkit.diagnosis.runs import RunMetrics
from labkit.runs.directories import load_runs
from labkit.toy_envs import Reach


@pytest.fixture(autouse=True)
def use_a_fixed_step_count(monkeypatch):
    monkeypatch.setattr("labkit.diagnosis.env_probes.MAX_STEP_COUNT", 1000)
    monkeypatch.setattr("labkit.diagnosis.env_probes.MAX_SECONDS", 600)
    monkeypatch.setattr("labkit.diagnosis.envs.SLOW_STEP_SECONDS", 600)


class PointMass(gym.Env):
    observation_space = gym.spaces.Box(-99, 99, (2,), float)
    action_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, fault=""):
        self.fault = fault

    def get_observation(self):
        return self.position if self.fault == "reused_array" else self.position * (self.fault != "constant_obs")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = (np.random if self.fault == "global_rng" else self.np_random).normal(size=2)
        self.step_count = 0
        return self.get_observation(), {}

    def step(self, action):
        self.position += action * {"ignored_action": 0, "ignored_dimension": np.array([1, 0])}.get(self.fault, 1)
        self.step_count += 1
        faulty_rewards = {"constant_reward": -1.0, "sparse_reward": float(self.position[0] > 5.5), "nan_reward": np.nan}
        reward = faulty_rewards.get(self.fault, -np.abs(self.position).sum())
        terminated = self.step_count == 20 and self.fault == "terminal_time_limit"
        truncated = self.step_count == 20 and not terminated
        return self.get_observation(), reward, terminated, truncated, {}


class MissionSpace(gym.Space):
    """A custom space, as in MiniGrid."""


class AliasedCorridor(gym.Env):
    """Every cell has the same observation and one reverses the actions, so only a stochastic policy reaches the end."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        direction = (2 * int(action) - 1) * (-1 if self.cell == 1 else 1)
        self.cell = max(0, self.cell + direction)
        return np.ones(1, np.float32), -1.0, self.cell == 3, False, {}


def format_problems(findings):
    return " ".join(" ".join(str(finding) for finding in findings if finding.level != "fact").split())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("reused_array", "the same array"),
        ("global_rng", "same seed and actions give different episodes"),
        ("ignored_action", "actions have no effect"),
        ("ignored_dimension", "had no effect within 20 steps: [1]"),
        ("terminal_time_limit", "terminate at exactly step 20"),
        ("constant_reward", "reward was -1 at all"),
        ("sparse_reward", "reward is sparse"),
        ("constant_obs", "never changes"),
        ("nan_reward", "makes every weight NaN"),
    ],
)
def test_doctor_finds_a_fault_in_an_env(fault, message):
    assert message in format_problems(labkit.examine_env(PointMass, {"fault": fault}))


@pytest.mark.parametrize(
    ("attributes", "messages"),
    [
        ({"reset": lambda self: (np.zeros(2), {})}, ["Declare reset(self, *, seed=None, options=None)"]),
        ({"reset": lambda self, **_: np.zeros(2)}, ["return observation, {}"]),
        ({"step": lambda self, action: (np.zeros(2), 0, False, {})}, ["Split done into terminated"]),
        ({"get_observation": lambda self: np.zeros(3)}, ["Compare it with observation_space.sample()"]),
        (
            {"action_space": gym.spaces.Discrete(2), "reset": lambda self, **_: (np.zeros(2), {"action_mask": [0, 0]})},
            ["add a no-op action"],
        ),
        ({"action_space": gym.spaces.Box(0, np.inf, (2,))}, ["limits of the actuator"]),
        ({"action_space": gym.spaces.Dict(move=PointMass.action_space)}, ["Combine the parts"]),
        ({"observation_space": gym.spaces.Box(0, 255, (8, 8, 3), np.uint8)}, ["FlattenObservation"]),
        (
            {"observation_space": gym.spaces.Dict(mission=MissionSpace())},
            ["observation_space['mission'] is a MissionSpace", "FilterObservation"],
        ),
    ],
)
def test_doctor_explains_why_the_scripts_reject_an_env(attributes, messages):
    problems = format_problems(labkit.examine_env(type("Faulty", (PointMass,), attributes)))
    for message in messages:
        assert message in problems


def test_doctor_checks_the_reward_of_a_goal_env():
    class InconsistentReach(Reach):
        def step(self, action):
            obs, _, terminated, truncated, info = super().step(action)
            return obs, -abs(obs["achieved_goal"][0] - obs["desired_goal"][0]), terminated, truncated, info

    assert "HER relabels" in format_problems(labkit.examine_env(InconsistentReach, max_episode_steps=10))
    *findings, command = labkit.examine_env(Reach, max_episode_steps=10)
    assert "compute_reward" not in format_problems(findings)
    assert command.advice.startswith("python -m ddpg_her --env-id labkit.toy_envs:Reach ")


def test_random_actions_respect_the_action_mask():
    report = " ".join(map(str, labkit.examine_env("Taxi-v4")))
    assert -200 <= float(report.partition("random policy's return is ")[2].split()[0]) < 0  # an invalid one costs 10


@pytest.mark.parametrize(
    ("env_id", "script_name"),
    [
        ("test_doctor:PointMass", "sac_continuous"),
        ("CartPole-v1", "ppo_clip"),
        ("Hopper-v4", "sac_continuous"),
    ],
)
def test_doctor_measures_a_correct_env_and_suggests_a_command(env_id, script_name, capsys):
    assert run_labkit("doctor", env_id) == 0
    output = capsys.readouterr().out
    assert "note" not in output
    assert "random policy's return" in output
    assert "steps per second" in output
    _, _, module_name, *argv = shlex.split(output.partition("start from:\n")[2].splitlines()[0])
    script = importlib.import_module(module_name)
    assert (module_name, script.parse_args(script.Args, argv).env_id) == (script_name, env_id)


@pytest.mark.parametrize(("env_id", "script"), [(PointMass, xqc_continuous), ("CartPole-v1", ppo_clip)])
def test_doctor_recommends_subprocesses_for_a_slow_env(env_id, script, monkeypatch):
    monkeypatch.setattr("labkit.diagnosis.envs.SLOW_STEP_SECONDS", 0)
    *findings, command = labkit.examine_env(env_id)
    assert "slow enough to limit" in format_problems(findings)
    _, _, module_name, *argv = shlex.split(command.advice)
    args = script.parse_args(script.Args, argv)
    assert (module_name, args.num_envs, args.async_envs) == (script.ALGORITHM, 8, True)


def test_doctor_rejects_an_unknown_target(capsys):
    assert run_labkit("doctor", "runs/none") == 2
    assert run_labkit("doctor", "Pendulum-v9") == 2
    assert "Cannot make Pendulum-v9" in capsys.readouterr().err


def test_doctor_names_a_missing_dm_tree(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tree", None)
    assert run_labkit("doctor", "shimmy:dm_control/cartpole-swingup-v0") == 2
    assert "needs dm-tree" in capsys.readouterr().err


AIM = get_toy_env_args("Aim")
OFF_POLICY = AIM | {"learning_starts": 100, "total_timesteps": 300, "learning_rate": 1e-2, "batch_size": 32}
ON_POLICY = AIM | {"num_envs": 8, "num_steps": 32, "total_timesteps": 2048, "batch_size": 64, "update_epochs": 4}
SHORT_ON_POLICY = ON_POLICY | {"total_timesteps": 512}
UNSTABLE = {"learning_rate": 0.1, "tau": 1.0, "gamma": 0.99, "normalize": False, "total_timesteps": 400}
UNSCALED = get_toy_env_args("Counter", constant=True) | {
    "scale_rewards": False,
    "unit_weights": False,
    "learning_rate": 0.03,
    "learning_starts": 850,
    "total_timesteps": 1020,
    "tau": 1.0,
}
CONSTANT_RETURN = get_toy_env_args("Counter", length=5) | {"learning_starts": 130, "total_timesteps": 150, "gamma": 0.5}


@pytest.mark.parametrize(
    ("script", "overrides", "message"),
    [
        (sac_continuous, OFF_POLICY, None),
        (dqn_discrete, OFF_POLICY | get_toy_env_args("Pick") | {"exploration_steps": 100}, None),
        (ppo_clip, ON_POLICY | get_toy_env_args("Pick"), None),
        (ddpg_continuous, UNSTABLE, "values diverge"),
        (sac_continuous, OFF_POLICY | {"target_entropy": 5.0, "total_timesteps": 120}, "--target-entropy -2"),
        (sac_continuous, OFF_POLICY | {"autotune": False, "alpha": 100.0}, "stays near its maximum"),
        (sac_continuous, OFF_POLICY | {"autotune": False, "alpha": 0.0, "learning_rate": 0.03}, "has collapsed"),
        (xqc_continuous, UNSCALED, "last atom"),
        (ppo_clip, SHORT_ON_POLICY | {"clip_coef": None, "learning_rate": 0.1}, "--clip-coef 0.2"),
        (ppo_clip, SHORT_ON_POLICY | {"learning_rate": 1e-7}, "barely changes"),
        (sac_continuous, CONSTANT_RETURN, "Every episode's return is 5"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_doctor_diagnoses_a_run(script, overrides, message, capsys):
    train_agent(script, **overrides)
    capsys.readouterr()
    assert run_labkit("doctor", "run") == int(bool(message)), capsys.readouterr().out
    assert (message or "none of the known symptoms") in capsys.readouterr().out


def test_doctor_names_the_gap_between_the_stochastic_and_the_deterministic_policy(capsys):
    train_agent(ppo_clip, **ON_POLICY | {"env_id": AliasedCorridor, "max_episode_steps": 100})
    capsys.readouterr()
    assert run_labkit("doctor", "run") == 1
    output = capsys.readouterr().out
    assert "The deterministic policy's return is -100, but the stochastic policy's is -1" in output
    assert "critic" not in output
    assert "labkit evaluate run --stochastic" in output
    assert labkit.evaluate("run", episodes=20, stochastic=True).returns.mean() > -25


def test_advice_scales_the_default_learning_rate_of_xqc():
    train_agent(xqc_continuous, learning_rate=None, total_timesteps=24)
    assert RunMetrics(*load_runs("run")).format_scaled_flag("learning_rate", 0.2) == "--learning-rate 0.0006"
