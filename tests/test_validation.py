"""Each script's own arguments, presets and validation. runtime_modules/test_arguments.py has the common ones."""

from pathlib import Path

import pytest
from harness import (
    get_cli_error,
    make_args,
    make_flags,
    parametrize_scripts,
    read_directory,
    train_agent,
)

from labkit.algorithms import DDPG, HER, PPO, SAC, TD3, TTUR, XQC
from runtime.arguments import format_flag

# An invalid value for each argument that has a range. A script is tested on those that it has.
INVALID_VALUES = {
    "action_l2": -1,
    "actor_sizes": (8, 0),
    "alpha": 0,
    "anneal_steps": 0,
    "buffer_size": 0,
    "clip_coef": 0,
    "ent_coef": -1,
    "episodes_per_cycle": 0,
    "exploration_noise": -1,
    "gae_lambda": 1.5,
    "gamma": 1.5,
    "gradient_steps": 0,
    "learning_starts": -1,
    "max_grad_norm": 0,
    "min_std": -1,
    "noise_clip": -1,
    "norm_rate": 0,
    "num_envs": 100_000,
    "num_steps": 0,
    "ou_sigma": -1,
    "ou_theta": 0,
    "policy_frequency": 0,
    "policy_noise": -1,
    "random_action_share": 1.5,
    "repeat_times": 0,
    "replay_k": -1,
    "reward_scale": 0,
    "target_kl": 0,
    "tau": 0,
    "train_every": 0,
    "update_epochs": 0,
    "vf_coef": -1,
}


def test_value_out_of_range_is_rejected_before_any_file_is_created(script):
    for name in sorted(INVALID_VALUES.keys() & vars(script.Args()).keys()):
        with pytest.raises(script.RunError, match=f"^{format_flag(name)} must be .*, got "):
            train_agent(script, **{name: INVALID_VALUES[name]})
    assert not list(Path().iterdir())


def test_run_that_would_end_before_its_first_update_is_rejected(script):
    message = get_cli_error(script, *make_flags(script, total_timesteps=3))
    assert "--total-timesteps must be at least" in message
    assert "first update" in message
    assert not list(Path().iterdir())


def test_buffer_that_cannot_fit_names_its_flag(script):
    flag = "--num-steps" if script.ALGORITHM == PPO else "--buffer-size"
    assert f"Lower {flag}" in get_cli_error(script, *make_flags(script), flag, "1e13", "--total-timesteps", "1e14")
    assert not list(Path().iterdir())


def test_defaults_and_presets_are_valid_and_flags_replace_them(script):
    script.validate_args(script.Args())
    for name, preset in script.PRESETS.items():
        args = script.parse_args(script.Args, ["--batch-size", "77", f"--preset={name}"])
        script.validate_args(args)
        assert vars(args).items() >= (preset | {"batch_size": 77}).items()


@parametrize_scripts(DDPG, TD3, SAC, XQC, TTUR)
def test_default_warm_up_is_short(script):
    assert script.Args().learning_starts <= 10_000


@parametrize_scripts(PPO, TTUR)
def test_subprocess_count_is_limited(script):
    assert "at most 128, got 200" in get_cli_error(script, "--num-envs", 200, "--async-envs")


@parametrize_scripts(DDPG, TD3, SAC, XQC, TTUR, HER)
def test_discrete_env_is_referred_to_ppo(script):
    assert "ppo_clip.py" in get_cli_error(script, "--env-id", "CartPole-v1")


@parametrize_scripts(HER)
def test_her_rejects_an_env_without_a_single_goal(script):
    assert "ddpg_continuous.py" in get_cli_error(script, "--env-id", "Pendulum-v1")
    assert "one Box" in get_cli_error(script, "--env-id", "FrankaKitchen-v1")


def test_argument_that_determines_a_saved_shape_cannot_change_on_resume(script):
    own_changes = {
        PPO: {"num_envs": 3, "num_steps": 3},
        TTUR: {"buffer_size": 9, "per": True, "num_envs": 3},
        TD3: {"buffer_size": 9, "twin_critics": False},
        XQC: {"buffer_size": 9, "num_envs": 4, "actor_sizes": (9,), "batch_norm": False, "categorical": False},
    }
    changes = {"hidden_sizes": (9,), "normalize": False} | own_changes.get(script.ALGORITHM, {"buffer_size": 9})
    train_agent(script, total_timesteps=16)
    expected_files = read_directory()
    for name, value in changes.items():
        with pytest.raises(script.RunError, match=f"Cannot change {format_flag(name)} on resume"):
            script.train(make_args(script, resume="run", **{name: value}))
    assert read_directory() == expected_files
