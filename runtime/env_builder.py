"""Build the env that --env-id names."""

import contextlib
import functools
import importlib
import inspect
import json
import os
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from runtime.arguments import to_json_value
from runtime.envs import EpisodeMonitor
from runtime.interfaces import CommonArgs, RunError
from runtime.seeding import call_with_torch_seed
from runtime.sub_envs import SubEnv, make_driver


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
