"""Decide whether a native VectorEnv can step all envs as one batch, and reset part of that batch."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate

from runtime.discrete_actions import get_valid_action, read_action_mask
from runtime.envs import Adapter
from runtime.interfaces import RunError
from runtime.seeding import call_with_torch_seed, preserve_rng_states
from runtime.sub_envs import SubEnv, VectorEnvDriver, make_driver, select_info


def make_batch_driver(env: Adapter, env_count: int) -> VectorEnvDriver | None:
    """Return a driver of `env_count` envs like `env`, or None if each env needs an instance of its own."""
    sub_env = env.unwrapped
    if not isinstance(sub_env, SubEnv) or env_count == 1:
        return None
    if env.env is not env.monitor or env.monitor.env is not sub_env:
        print("Stepping the envs one by one, which is slower: make_env wraps each. Wrap the VectorEnv instead.")
        return None
    constructor = sub_env.driver.constructor
    vector_env = call_with_torch_seed(np.random.randint(2**31), constructor, num_envs=env_count)
    driver = make_driver(constructor, vector_env, env_count)
    needs_reset_mask = driver.autoreset_mode != AutoresetMode.SAME_STEP or env.monitor.time_limit is not None
    with contextlib.ExitStack() as stack, preserve_rng_states():
        stack.callback(vector_env.close)
        if needs_reset_mask and not supports_reset_mask(driver, env):
            print('Stepping the envs one by one, which is slower: the VectorEnv ignores options["reset_mask"].')
            return None
        driver.reset(seed=0)  # an Adapter reads the first info when it is built
        stack.pop_all()
    return driver


def reset_selected_envs(driver: VectorEnvDriver, mask: np.ndarray) -> None:
    """Reset the envs where `mask` is True, except those that have reset themselves in the last step."""
    mask = mask & ~np.isin(np.arange(len(mask)), list(driver.reset_results))
    if not mask.any():
        return
    flatten: Any = functools.partial(gym.spaces.flatten, driver.vector_env.single_observation_space)
    running_indices = [index for index in np.flatnonzero(~mask).tolist() if index not in driver.reset_results]
    expected = [flatten(driver.step_results[index][0]) for index in running_indices]
    observations, infos = driver.vector_env.reset(options={"reset_mask": mask.copy()})
    rows = list(iterate(driver.batched_space, observations))
    has_all_rows = len(rows) == len(mask)  # EnvPool returns only the envs that it has reset
    if has_all_rows and not np.array_equal(expected, [flatten(rows[index]) for index in running_indices]):
        raise RunError('The VectorEnv ignores options["reset_mask"]; expected it to reset only those envs.')
    for position, index in enumerate(np.flatnonzero(mask).tolist()):
        row_index = index if has_all_rows else position
        driver.reset_results[index] = (rows[row_index], select_info(infos, row_index, len(rows)))


def supports_reset_mask(driver: VectorEnvDriver, env: Adapter) -> bool:
    """Reset the first env after each of a few steps, and return True if that never changes another env."""

    def select_action(index: int) -> Any:
        if not env.has_action_mask:
            return env.convert_action(env.action_space.sample())
        info = (driver.reset_results.get(index) or driver.step_results[index])[-1]
        mask = read_action_mask(info, env.choice_counts or (env.action_dim,), episode_over=False)
        return env.convert_action(get_valid_action(env.action_space, mask, -1))

    has_shared_memory = getattr(driver.vector_env.unwrapped, "shared_memory", True)
    if driver.autoreset_mode == AutoresetMode.NEXT_STEP and not has_shared_memory:
        return False  # gymnasium's AsyncVectorEnv then resets a second time, in the next step
    env.action_space.seed(0)
    driver.reset(seed=0)
    for _ in range(10):
        driver.step([select_action(index) for index in range(driver.env_count)])
        mask = np.array([terminated or truncated for _, _, terminated, truncated, _ in driver.step_results])
        mask[0] = True
        try:
            reset_selected_envs(driver, mask)
        except Exception:  # an env that rejects the option can fail in any way
            return False
    return True


def call_driver(function: Callable[..., None], *args: Any) -> None:
    """Give the VectorEnv a torch RNG stream of its own, as EpisodeMonitor does for one env."""
    call_with_torch_seed(np.random.randint(2**31), function, *args)
