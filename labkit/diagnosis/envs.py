"""Examine an env: with Gymnasium's checker, with the scripts' own validation, and with random actions."""

import importlib.util
import json
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
from gymnasium.utils.env_checker import check_env

from labkit import LabError
from labkit.algorithms import ALGORITHMS, Algorithm, Traits
from labkit.diagnosis import Finding, env_probes
from labkit.diagnosis.explanations import explain_env_error
from labkit.files import quote_argument
from labkit.runs.saved_envs import EnvId
from labkit.runs.wrappers import install_recorder
from labkit.source.loading import load_script
from labkit.source.scripts import get_script_path

# Gymnasium's warnings about what the scripts' normalisation and action scaling handle.
IRRELEVANT_WARNING = re.compile("infinity|symmetric and normalized|minimum and maximum|maximum and minimum")
MAX_MESSAGE_LENGTH = 400
SLOW_STEP_SECONDS = 0.005  # about the time of one update on a CPU
ASYNC_FLAGS = "--num-envs 8 --async-envs"


def find_algorithm(predicate: Callable[[Traits], bool]) -> Algorithm:
    return next(algorithm for algorithm in ALGORITHMS.values() if predicate(algorithm.traits))


GOAL_ALGORITHM = find_algorithm(lambda traits: traits.goal_conditioned)
CONTINUOUS_ALGORITHM = find_algorithm(lambda traits: traits.entropy_regularized)
VECTORIZED_ALGORITHM = find_algorithm(lambda traits: traits.entropy_regularized and traits.vectorized)
GENERAL_ALGORITHM = find_algorithm(lambda traits: traits.on_policy and traits.discrete_actions)  # accepts the most envs


def examine_env(env_id: EnvId, env_kwargs: str | dict = "{}", max_episode_steps: int | None = None) -> list[Finding]:
    """The parameters are those of the scripts' Args."""
    import_env_package(env_id)
    script: Any = load_script(get_script_path(GENERAL_ALGORITHM.name))
    install_recorder(script)
    args = script.Args(env_id=env_id, env_kwargs=env_kwargs, max_episode_steps=max_episode_steps)
    findings: list[Finding] = []
    try:
        with script.build_env(args) as raw_env:
            findings += run_gymnasium_checker(raw_env.unwrapped)
            algorithm = select_algorithm(raw_env)
        with script.make_env(args) as env:
            transitions, seconds = env_probes.collect_random_transitions(env)
            findings += env_probes.check_array_reuse(env)
            findings += env_probes.check_determinism(env)
    except script.RunError as error:
        if str(error).startswith(("Cannot make", "--env-kwargs")):  # a mistake in the arguments, not in the env
            raise LabError(str(error)) from None
        return [*findings, Finding("PROBLEM", "The scripts reject this env.", explain_env_error(str(error)))]
    if algorithm.traits.goal_conditioned:
        findings += check_goal_interface(env_id, env_kwargs, max_episode_steps)
    findings += env_probes.check_terminations(transitions)
    findings += env_probes.check_learning_signal(transitions)
    findings += env_probes.report_statistics(transitions, seconds)
    is_slow = seconds / len(transitions) > SLOW_STEP_SECONDS and not algorithm.traits.goal_conditioned
    if is_slow:
        algorithm = algorithm if algorithm.traits.vectorized else VECTORIZED_ALGORITHM
        advice = (
            f"{ASYNC_FLAGS} steps eight copies at once, each in its own process. If a step computes\n"
            "rather than waits, use at most one copy per core. Omit both flags if there can be only one copy."
        )
        findings.append(Finding("note", "The env is slow enough to limit the speed of training.", advice))
    return [*findings, suggest_command(algorithm, script.serialize_args(args), ASYNC_FLAGS if is_slow else "")]


def import_env_package(env_id: EnvId) -> None:
    """Register the robotics envs if they are installed, and name a missing dependency of dm_control."""
    if "dm_control/" in str(env_id) and importlib.util.find_spec("tree") is None:
        raise LabError(
            f"{env_id} needs dm-tree, which is not installed. Run: pip install dm-tree\n"
            "It has no build for Python 3.15, so use dm_control on Python 3.14."
        )
    if isinstance(env_id, str) and env_id not in gym.registry and importlib.util.find_spec("gymnasium_robotics"):
        load_script(get_script_path(GOAL_ALGORITHM.name)).register_robotics_envs(env_id)


def run_gymnasium_checker(env: gym.Env) -> list[Finding]:
    findings = []
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        try:
            check_env(env, skip_render_check=True, skip_close_check=True)
        except Exception as error:  # it uses assertions, and propagates whatever the env raises
            details = f"{type(error).__name__}: {error}".removesuffix(": ")
            findings.append(Finding("PROBLEM", "Gymnasium's checker fails.", details[:MAX_MESSAGE_LENGTH]))
    for text in dict.fromkeys(re.sub(r"\x1b\[\d+m|WARN: ", "", str(warning.message)) for warning in caught_warnings):
        if not IRRELEVANT_WARNING.search(text):
            findings.append(Finding("note", "Gymnasium's checker warns.", text[:MAX_MESSAGE_LENGTH]))
    return findings


def check_goal_interface(env_id: EnvId, env_kwargs: str | dict, max_episode_steps: int | None) -> Iterator[Finding]:
    """Step the env through HER's adapter, which compares each reward with `compute_reward`."""
    script: Any = load_script(get_script_path(GOAL_ALGORITHM.name))
    args = script.Args(env_id=env_id, env_kwargs=env_kwargs, max_episode_steps=max_episode_steps)
    try:
        with script.make_env(args) as env:
            env_probes.collect_random_transitions(env)
            env.extra_reward_validator.validate()
    except script.RunError as error:
        yield Finding("PROBLEM", f"{GOAL_ALGORITHM.name}.py rejects this env.", explain_env_error(str(error)))


def select_algorithm(env: gym.Env) -> Algorithm:
    if not isinstance(env.action_space, gym.spaces.Box):
        return GENERAL_ALGORITHM
    has_goal = isinstance(env.observation_space, gym.spaces.Dict) and "desired_goal" in env.observation_space.spaces
    return GOAL_ALGORITHM if has_goal and hasattr(env.unwrapped, "compute_reward") else CONTINUOUS_ALGORITHM


def suggest_command(algorithm: Algorithm, args: dict[str, Any], extra_flags: str) -> Finding:
    arguments = [algorithm.name, f"--env-id {quote_argument(args['env_id'])}", algorithm.starter_flags, extra_flags]
    if json.loads(args["env_kwargs"]):
        arguments.append(f"--env-kwargs {quote_argument(args['env_kwargs'])}")
    if args["max_episode_steps"]:
        arguments.append(f"--max-episode-steps {args['max_episode_steps']}")
    return Finding("fact", "A command to start from:", f"python -m {' '.join(filter(None, arguments))}")
