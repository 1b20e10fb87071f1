"""Present each env of a native gymnasium VectorEnv, such as EnvPool's, as an ordinary env."""

import contextlib
import functools
import inspect
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from runtime.interfaces import RunError


class VectorEnvDriver:
    """Step and reset a VectorEnv, and keep each env's result in the form of gymnasium's Env API."""

    def __init__(self, constructor: functools.partial, vector_env: gym.vector.VectorEnv) -> None:
        self.constructor = constructor  # makes another instance, given `num_envs`
        self.vector_env = vector_env
        self.env_count = vector_env.num_envs
        self.batched_space = batch_space(vector_env.single_observation_space, self.env_count)
        self.autoreset_mode = AutoresetMode(vector_env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self.step_results: list[tuple] = []
        self.reset_results: dict[int, tuple] = {}  # by index, for the envs that are at the start of an episode

    def step(self, actions: list[Any]) -> None:
        space = self.vector_env.single_action_space
        output: Any = create_empty_array(space, self.env_count)
        batched_action = concatenate(space, actions, output)
        observations, rewards, terminations, truncations, infos = self.vector_env.step(batched_action)
        self.step_results = []
        self.reset_results = {}
        for index, obs in enumerate(iterate(self.batched_space, observations)):
            info = select_info(infos, index, self.env_count)
            is_same_step = self.autoreset_mode == AutoresetMode.SAME_STEP or "final_obs" in info
            if is_same_step and (terminations[index] or truncations[index]):
                if "final_obs" not in info:
                    raise RunError('A VectorEnv in the SAME_STEP mode ended an episode; expected info["final_obs"].')
                final_obs = info.pop("final_obs")
                final_info = info.pop("final_info", {})
                self.reset_results[index] = (obs, info)  # `obs` already belongs to the next episode
                obs = final_obs
                info = final_info
            self.step_results.append((obs, rewards[index], terminations[index], truncations[index], info))

    def reset(self, seed: int | None) -> None:
        observations, infos = self.vector_env.reset(seed=seed)
        rows = enumerate(iterate(self.batched_space, observations))
        self.reset_results = {index: (obs, select_info(infos, index, self.env_count)) for index, obs in rows}


def select_info(infos: dict | list[dict], index: int, row_count: int) -> dict:
    """Return one env's part of a VectorEnv's info, where the mask "_key" tells which envs have reported "key"."""
    if isinstance(infos, list):  # from gymnasium's DictInfoToList
        return dict(infos[index])
    info = {}
    for key, value in infos.items():
        mask = infos.get(f"_{key}")
        if str(key).startswith("_") or (mask is not None and not mask[index]):
            continue
        if isinstance(value, dict):
            info[key] = select_info(value, index, row_count)
        else:
            has_rows = isinstance(value, list | tuple) or np.ndim(value) > 0
            info[key] = value[index] if has_rows and len(value) == row_count else value
    return info


class SubEnv(gym.Env):
    """Env `index` of a VectorEnv. If there are several, `VectorEnvs` calls the driver first, for all of them."""

    def __init__(self, driver: VectorEnvDriver, index: int = 0) -> None:
        self.driver = driver
        self.index = index
        self.final_action: Any = None  # the action that ended the episode, until the next reset
        self.source_module = driver.constructor.func.__module__  # a run records whether this file changes
        self.observation_space = driver.vector_env.single_observation_space
        self.action_space = driver.vector_env.single_action_space
        self.metadata = driver.vector_env.metadata
        self.render_mode = driver.vector_env.render_mode

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        if self.driver.env_count == 1:
            if self.final_action is not None and self.driver.autoreset_mode == AutoresetMode.NEXT_STEP:
                self.driver.step([self.final_action])  # its autoreset, which an explicit reset may leave pending
            self.driver.reset(seed)
        self.final_action = None
        return self.driver.reset_results[self.index]

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        if self.driver.env_count == 1:
            self.driver.step([action])
        obs, reward, terminated, truncated, info = self.driver.step_results[self.index]
        self.final_action = action if terminated or truncated else None
        return obs, reward, terminated, truncated, info

    def render(self) -> Any:
        frames = self.driver.vector_env.render()
        return None if frames is None else frames[self.index]

    def close(self) -> None:
        self.driver.vector_env.close()


def make_driver(constructor: functools.partial, vector_env: gym.vector.VectorEnv, env_count: int) -> VectorEnvDriver:
    with contextlib.suppress(TypeError):
        inspect.signature(constructor).bind(num_envs=env_count)
        if vector_env.num_envs == env_count:
            return VectorEnvDriver(constructor, vector_env)
    vector_env.close()
    raise RunError("The VectorEnv's constructor must make num_envs envs. Set that with --num-envs, not --env-kwargs.")
