"""Step several envs together, in this process, in one subprocess each, or as a native VectorEnv."""

import contextlib
import functools
import math
import multiprocessing.connection
import os
import pickle
import signal
import traceback
from collections.abc import Callable, Iterable
from typing import Any, Self

import gymnasium as gym
import numpy as np

from runtime.discrete_actions import get_valid_action
from runtime.envs import Adapter
from runtime.interfaces import RunError
from runtime.native_batches import call_driver, make_batch_driver, reset_selected_envs
from runtime.seeding import derive_seed, preserve_rng_states, seed_rngs
from runtime.signals import STOP_SIGNALS
from runtime.sub_envs import SubEnv, VectorEnvDriver


class VectorEnvs:
    """`env_count` envs without autoreset, so that `step` always returns the true next observation."""

    def __init__(self, make_env: Callable[..., Adapter], env_count: int, *, use_subprocesses: bool, seed: int) -> None:
        self.env_count = env_count
        self.envs: list[Adapter] = []
        self.subprocesses: SubprocessEnvs | None = None
        self.driver: VectorEnvDriver | None = None  # of a native VectorEnv, which steps all of `envs` at once
        with contextlib.ExitStack() as stack:  # closes the envs if a later one fails
            env = stack.enter_context(make_env())
            self.obs_dim = env.obs_dim
            self.action_dim = env.action_dim
            self.action_size = math.prod(env.action_space.shape or ())  # the number of values in one action
            self.discrete = env.discrete
            self.choice_counts = env.choice_counts
            self.has_action_mask = env.has_action_mask
            if use_subprocesses:
                stack.close()  # this env was needed only for its sizes
                self.subprocesses = SubprocessEnvs(make_env, env_count, seed)
                stack.callback(self.subprocesses.close)
            elif driver := make_batch_driver(env, env_count):
                stack.close()
                stack.callback(driver.vector_env.close)
                self.driver = driver
                self.envs = [make_env(sub_env=SubEnv(driver, index)) for index in range(env_count)]
            else:
                try:
                    self.envs = [env] + [stack.enter_context(make_env()) for _ in range(env_count - 1)]
                except Exception as error:
                    advice = "Use --num-envs 1 --eval-every 0."
                    raise RunError(f"Cannot make a second env: {error!r}\n{advice}") from error
                if env_count > 1 and detect_shared_state(env, self.envs[1]):
                    raise RunError(
                        f"Instances of {type(env.unwrapped).__name__} share global state: stepping one changed "
                        "another. Use --num-envs 1 or --async-envs."
                    )
            self.exit_stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.exit_stack.close()

    @property
    def first_env(self) -> Adapter | None:
        """The first env, or None if it cannot be stepped alone in this process."""
        return self.envs[0] if self.envs and not self.driver else None

    def resume_episodes(self, first_obs: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Return `obs` and `episode_over` for `reset_finished`. Only the first env can continue, from `first_obs`."""
        obs = np.zeros((self.env_count, self.obs_dim), np.float32)
        episode_over = np.ones(self.env_count, bool)
        if first_obs is not None:
            obs[0] = first_obs
            episode_over[0] = False
        return obs, episode_over

    def reset(self, seed: int) -> np.ndarray:
        if self.subprocesses:
            return self.subprocesses.call("reset", seed=seed)[0]
        if self.driver:
            call_driver(self.driver.reset, seed)
        return np.array([env.reset(seed=seed + index)[0] for index, env in enumerate(self.envs)])

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, list[dict]]:
        """Return next_obs, reward, terminated and truncated with one row per env, and a list of each env's info."""
        if self.subprocesses:
            next_obs, reward, terminated, truncated, batched_info = self.subprocesses.call("step", actions)
            return next_obs, reward, terminated, truncated, [dict(items) for items in batched_info["items"]]
        if self.driver:
            env_actions = [env.convert_action(action) for env, action in zip(self.envs, actions, strict=True)]
            call_driver(self.driver.step, env_actions)
        results = [env.step(action) for env, action in zip(self.envs, actions, strict=True)]
        next_obs, reward, terminated, truncated, infos = zip(*results, strict=True)
        return np.array(next_obs), np.array(reward), np.array(terminated), np.array(truncated), list(infos)

    def reset_finished(self, episode_over: np.ndarray, obs: np.ndarray, seed: int | None = None) -> np.ndarray:
        """Reset the envs where `episode_over` is True, and return `obs` with their new observations."""
        if not episode_over.any():
            return obs
        if seed is not None and episode_over.all():
            return self.reset(seed)
        if self.subprocesses:
            return self.subprocesses.call("reset", seed=seed, options={"reset_mask": episode_over})[0]
        if self.driver:
            call_driver(reset_selected_envs, self.driver, episode_over)  # unseeded, since its envs may share one RNG
        new_obs = obs.copy()
        for index in np.flatnonzero(episode_over).tolist():
            new_obs[index], _ = self.envs[index].reset(seed=None if seed is None else seed + index)
        return new_obs


class SubprocessEnvs:
    """gymnasium's AsyncVectorEnv, with a RunError in place of a hang when a worker fails."""

    def __init__(self, make_env: Callable[[], Adapter], env_count: int, seed: int) -> None:
        worker_seeds = [derive_seed(seed, index, 0, 2) for index in range(env_count)]
        other_processes = set(multiprocessing.active_children())
        try:
            self.vector_env = gym.vector.AsyncVectorEnv(
                [functools.partial(WorkerEnv, make_env, worker_seed, os.getpid()) for worker_seed in worker_seeds],
                context="spawn",
                autoreset_mode=gym.vector.AutoresetMode.DISABLED,
            )
        except (EOFError, ConnectionError):
            kill_processes(set(multiprocessing.active_children()) - other_processes)
            raise RunError("An env worker exited while it was starting. Its own error is printed above.") from None
        self.is_call_pending = False

    def call(self, method: str, *args: Any, **kwargs: Any) -> tuple:
        """Call "reset" or "step" in the workers."""
        self.is_call_pending = True
        try:
            result = getattr(self.vector_env, method)(*args, **kwargs)
        except (EOFError, ConnectionError):
            raise RunError(self.describe_dead_worker()) from None
        self.is_call_pending = False
        for message in result[-1].get("error", []):
            if message:
                raise RunError(message)
        return result

    def describe_dead_worker(self) -> str:
        processes = self.vector_env.processes
        exited = multiprocessing.connection.wait([process.sentinel for process in processes], timeout=5)
        for index, process in enumerate(processes):
            if process.sentinel in exited:
                process.join()
                return f"Env worker {index} (pid {process.pid}) died with exit code {process.exitcode}."
        return "An env worker closed its connection."

    def close(self) -> None:
        if self.is_call_pending:  # a worker is dead or stuck, so gymnasium's close would wait for ever
            kill_processes(self.vector_env.processes)
            self.vector_env.closed = True
        self.vector_env.close()


def kill_processes(processes: Iterable[multiprocessing.process.BaseProcess]) -> None:
    for process in processes:
        process.kill()  # workers ignore SIGTERM
        process.join()


class WorkerEnv(gym.Wrapper):
    """An env in a subprocess. It returns an exception as text, since gymnasium hangs on one that it cannot pickle."""

    def __init__(self, make_env: Callable[[], Adapter], seed: int, trainer_pid: int) -> None:
        if os.getpid() != trainer_pid:  # gymnasium also builds one instance in the trainer, to read its spaces
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)  # the trainer finishes its step, and then closes the workers
            seed_rngs(seed)
        super().__init__(make_env())

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        try:
            return self.env.reset(seed=seed)[0], {}
        except Exception as error:
            return self.observation_space.sample(), {"error": format_worker_error(error)}

    def step(self, action: np.ndarray) -> tuple[Any, Any, bool, bool, dict]:
        try:
            obs, reward, terminated, truncated, info = self.env.step(action)
        except Exception as error:
            return self.observation_space.sample(), 0.0, False, False, {"error": format_worker_error(error)}
        return obs, reward, terminated, truncated, {"items": get_picklable_items(info)}


def format_worker_error(error: Exception) -> str:
    return str(error) if isinstance(error, RunError) else "".join(traceback.format_exception(error))


def get_picklable_items(info: dict) -> list[tuple]:
    """Return the items of `info` that can be sent to the trainer. gymnasium passes a list on without batching it."""
    items = []
    for item in info.items():
        with contextlib.suppress(Exception):  # a value such as a simulator's handle can fail in any way
            pickle.dumps(item)
            items.append(item)
    return items


def detect_shared_state(env: Adapter, other_env: Adapter) -> bool:
    """Return True if stepping `other_env` changes a step of `env`, as when both keep their state in a global."""

    def get_action(obs: np.ndarray, index: int) -> Any:
        """Return one of two different actions, for an `index` of 0 or -1."""
        if not env.discrete:
            return np.full(env.action_dim, 0.5 if index else -0.5)
        mask = obs[-env.action_dim :] if env.has_action_mask else np.ones(env.action_dim)
        return get_valid_action(env.action_space, mask, index)

    def run_trial(step_other_env: bool) -> tuple[list[float], float]:
        with preserve_rng_states():
            obs, _ = env.reset(seed=0)
            if step_other_env:
                with preserve_rng_states():  # a shared RNG is harmless
                    other_obs, _ = other_env.reset(seed=1)
                    other_env.step(get_action(other_obs, 0))
            obs, reward, _, _, _ = env.step(get_action(obs, -1))
        return obs.tolist(), reward

    isolated = run_trial(step_other_env=False)
    interleaved = run_trial(step_other_env=True)
    if isolated == interleaved:
        return False
    # An env that ignores its seed also differs between trials, but not in the same way every time.
    return all(run_trial(False) == isolated and run_trial(True) == interleaved for _ in range(9))
