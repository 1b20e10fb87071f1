"""Recover the env of a saved run: its id or factory, and its constructor's arguments."""

import inspect
import json
import pickle
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym

from labkit import LabError
from labkit.runs.origin import find_modified_env_file

NOTEBOOK_ENV_FILE = "notebook_env.pkl"  # a pickled dict with the env_id and env_kwargs that notebook cells defined
UNIMPORTABLE_MODULE = re.compile(r"__main__|script_[0-9a-f]{32}")  # the latter is from labkit.source.loading
UNSAVED_VALUE_KEY = "unsaved_value"  # the scripts save {"unsaved_value": text} for what JSON cannot represent
EnvId = str | Callable[..., gym.Env]


def parse_env_kwargs(env_kwargs: str | Mapping[str, Any]) -> dict[str, Any]:
    try:
        return {**(json.loads(env_kwargs) if isinstance(env_kwargs, str) else env_kwargs)}
    except (ValueError, TypeError):
        raise LabError(f"""--env-kwargs must be a JSON object such as '{{"g": 9.8}}', got {env_kwargs}""") from None


def has_unsaved_value(value: object) -> bool:
    if isinstance(value, dict):
        return UNSAVED_VALUE_KEY in value or any(map(has_unsaved_value, value.values()))
    return isinstance(value, list) and any(map(has_unsaved_value, value))


def encode_env_kwargs(env_kwargs: dict[str, Any]) -> str | dict[str, Any]:
    """Return a value for `Args.env_kwargs`. It is JSON if that is lossless, since 0.1.0 accepts nothing else."""
    for name, value in env_kwargs.items():
        if has_unsaved_value(value):
            raise LabError(
                f"The env argument {name} was not saved, because JSON cannot represent it.\n"
                f"""Pass it again with --env-kwargs '{{"{name}": ...}}', or from Python as """
                f"env_kwargs={{{name!r}: ...}} in labkit.evaluate, labkit.play or labkit.export."
            )
    try:
        text = json.dumps(env_kwargs)
    except (TypeError, ValueError):
        return env_kwargs
    return text if json.loads(text) == env_kwargs else env_kwargs


def require_module_outside(module_name: str, run_directory: Path) -> None:
    """Reject a saved module name whose import would execute a file in the run directory."""
    if Path(*module_name.split(".")).resolve().is_relative_to(run_directory.resolve()):
        raise LabError(f"Importing the env module {module_name} executes code in the run directory. Add --trust.")


def find_unimportable_env(script: ModuleType, env_id: str, trust: bool) -> EnvId:
    """Find an env that the training program defined: in the run's script, or else in the calling program."""
    _, separator, name = env_id.rpartition(":")
    if separator:
        candidate = vars(script).get(name) or vars(sys.modules["__main__"]).get(name)
    else:
        spec = gym.registry.get(name)
        candidate = spec and (spec.entry_point or spec.vector_entry_point)
    is_env_class = inspect.isclass(candidate) and issubclass(candidate, gym.Env | gym.vector.VectorEnv)
    if candidate is None or (separator and not is_env_class and not trust):  # a saved name must not call any function
        raise LabError(
            f"The env {env_id} was defined in the training program or in a notebook cell, so it cannot be imported.\n"
            "If the run's script defines it, add --trust. Otherwise move it to my_env.py, and add --env-id my_env:NAME."
        )
    if getattr(candidate, "__module__", None) != script.__name__:
        print(
            f"warning: using the current definition of {name}, which may have changed since training.", file=sys.stderr
        )
    return candidate if separator else env_id


def resolve_saved_env(
    script: ModuleType, checkpoint: dict[str, Any], run_directory: Path, trust: bool
) -> dict[str, Any]:
    """Return the fields of Args that rebuild the env that the policy was trained on."""
    if (run_directory / NOTEBOOK_ENV_FILE).exists():
        if not trust:
            raise LabError(
                f"The env of {run_directory} was defined in a notebook, and is saved in {NOTEBOOK_ENV_FILE}. "
                "Loading it executes code: add --trust, or call lab.watch(run) in the notebook."
            )
        return pickle.loads((run_directory / NOTEBOOK_ENV_FILE).read_bytes())

    env_id = checkpoint["args"]["env_id"]
    launch = checkpoint.get("launches", [checkpoint])[-1]  # format 1 has only "args"
    id_module = env_id.rpartition(":")[0]
    class_module = launch.get("env_module", id_module)
    if UNIMPORTABLE_MODULE.fullmatch(id_module or class_module):
        return {"env_id": find_unimportable_env(script, env_id, trust)}
    if id_module and not trust:
        require_module_outside(id_module, run_directory)
        require_module_outside(class_module, run_directory)
    if path := find_modified_env_file(launch):
        print(f"warning: {path} has changed since this policy was trained.", file=sys.stderr)
    return {"env_id": env_id}
