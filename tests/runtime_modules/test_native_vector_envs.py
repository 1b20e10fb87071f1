"""A native VectorEnv gives the same transitions as separate envs, in every autoreset mode."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from runtime.env_builder import build_env
from runtime.envs import Adapter
from runtime.interfaces import RunError
from runtime.sub_envs import select_info
from runtime.vector_envs import VectorEnvs
from runtime_modules.minimal_script import Args

ACTIONS = np.random.default_rng(0).uniform(-1, 1, (30, 3, 1))


class Countdown(gym.Env):
    """It observes its step count and its episode's length. An episode of odd length terminates."""

    observation_space = gym.spaces.Dict(step=gym.spaces.Box(0, 9, (1,)), length=gym.spaces.Discrete(6))
    action_space = gym.spaces.Box(0, 4, (1,))

    def get_observation(self):
        return {"step": np.array([self.step_count], np.float32), "length": self.length}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        self.length = self.np_random.integers(2, 6)
        return self.get_observation(), {}

    def step(self, action):
        self.step_count += 1
        is_last = self.step_count == self.length
        terminated = is_last and self.length % 2 == 1
        info = {"is_success": terminated} if is_last else {}
        return self.get_observation(), float(action[0]), terminated, is_last and not terminated, info


class IgnoresResetMask(gym.vector.VectorWrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed)


class ReturnsOnlyResetRows(gym.vector.VectorWrapper):
    """As EnvPool does."""

    def reset(self, *, seed=None, options=None):
        mask = options["reset_mask"] if options else slice(None)
        obs, info = self.env.reset(seed=seed, options=options)
        return {key: value[mask] for key, value in obs.items()}, info


def make_countdowns(num_envs, mode, wrapper=gym.vector.VectorWrapper):
    return wrapper(SyncVectorEnv([Countdown] * num_envs, autoreset_mode=mode))


def make_vector_envs(env_id, wrapper=lambda env: env, **overrides):
    def make_env(**extra):
        return Adapter(wrapper(build_env(Args(env_id=env_id, **overrides), **extra)), allow_discrete=True)

    return VectorEnvs(make_env, 3, use_subprocesses=False, seed=1)


def collect_transitions(envs, actions=ACTIONS):
    transitions = []
    with envs:
        obs = envs.reset(seed=7)
        for action in actions:
            next_obs, reward, terminated, truncated, infos = envs.step(action)
            transitions.append((obs, reward, next_obs, terminated, truncated, infos))
            obs = envs.reset_finished(terminated | truncated, next_obs)
    return transitions


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("wrapper", [gym.vector.VectorWrapper, ReturnsOnlyResetRows])
@pytest.mark.parametrize("time_limit", [None, 3])
def test_batch_equals_separate_envs(mode, wrapper, time_limit):
    constructor = functools.partial(make_countdowns, mode=mode, wrapper=wrapper)
    envs = make_vector_envs(constructor, max_episode_steps=time_limit)
    assert envs.driver.env_count == 3
    expected = collect_transitions(make_vector_envs(Countdown, max_episode_steps=time_limit))
    np.testing.assert_equal(collect_transitions(envs), expected)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_env_without_reset_mask_is_batched_only_if_it_resets_itself(mode, capsys):
    envs = make_vector_envs(functools.partial(make_countdowns, mode=mode, wrapper=IgnoresResetMask))
    assert (envs.driver is None) == ("one by one" in capsys.readouterr().out) == (mode != AutoresetMode.SAME_STEP)
    for obs, _, next_obs, terminated, truncated, _ in collect_transitions(envs):
        np.testing.assert_equal(next_obs - obs, [[1, 0, 0, 0, 0, 0, 0]] * 3)  # the same episode, one step later
        np.testing.assert_equal(terminated | truncated, next_obs[:, 0] == next_obs[:, 1:].argmax(1))


def test_async_env_without_shared_memory_is_not_reset_twice():
    def make_cartpoles(num_envs):
        return AsyncVectorEnv([lambda: gym.make("CartPole-v1", max_episode_steps=12)] * num_envs, shared_memory=False)

    for _, reward, *_ in collect_transitions(make_vector_envs(make_cartpoles), actions=np.ones((30, 3), int)):
        assert reward.tolist() == [1, 1, 1]  # a step that resets has a reward of 0


def test_final_observation_is_used_without_a_declared_mode():
    def remove_metadata(env):
        env.metadata = {}
        return env

    envs = make_vector_envs(functools.partial(make_countdowns, mode=AutoresetMode.SAME_STEP, wrapper=remove_metadata))
    np.testing.assert_equal(collect_transitions(envs), collect_transitions(make_vector_envs(Countdown)))


def test_batch_has_its_own_torch_rng():
    class ReseedsTorch(Countdown):
        def get_observation(self):
            torch.manual_seed(0)
            return super().get_observation()

    torch.manual_seed(1)
    expected = torch.get_rng_state()
    collect_transitions(make_vector_envs(lambda num_envs: SyncVectorEnv([ReseedsTorch] * num_envs)))
    assert torch.equal(torch.get_rng_state(), expected)


def test_batch_is_never_sent_a_masked_action():
    class Masked(Countdown):
        action_space = gym.spaces.Discrete(3)

        def reset(self, **kwargs):
            return super().reset(**kwargs)[0], {"action_mask": np.eye(3)[0]}

        def step(self, action):
            assert action == self.step_count % 3
            return *super().step([action])[:4], {"action_mask": np.eye(3)[self.step_count % 3]}

    with make_vector_envs(lambda num_envs: SyncVectorEnv([Masked] * num_envs)) as envs:
        assert envs.driver is not None
        assert envs.reset(seed=0)[:, -3:].tolist() == [[1, 0, 0]] * 3


def test_info_of_one_env():
    infos = {"cost": {0: np.array([1, 2])}, "active": [], "name": "arm", "won": [0, 1], "_won": [False, True]}
    assert select_info(infos, 0, 2) == {"cost": {0: 1}, "active": [], "name": "arm"}
    assert select_info(infos, 1, 2)["won"] == select_info([{}, {"won": 1}], 1, 2)["won"] == 1


def test_wrapper_in_make_env_applies_to_each_env(capsys):
    def halve_actions(env):
        return gym.wrappers.TransformAction(env, lambda action: action / 2, None)

    envs = make_vector_envs(functools.partial(make_countdowns, mode=AutoresetMode.DISABLED), halve_actions)
    assert "Wrap the VectorEnv instead" in capsys.readouterr().out
    np.testing.assert_equal(collect_transitions(envs), collect_transitions(make_vector_envs(Countdown, halve_actions)))


@pytest.mark.parametrize(("time_limit", "expected_length"), [(None, 4), (2, 2), (6, 6)])
def test_registered_vector_entry_point_has_its_time_limit(time_limit, expected_length, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Poles-v0", vector_entry_point=CartPoleVectorEnv, max_episode_steps=4)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with make_vector_envs(spec.id, max_episode_steps=time_limit) as envs:
        envs.reset(seed=0)
        for step in range(expected_length):
            *_, infos = envs.step(np.full(3, step % 2))
    assert [info["episode_statistics"] for info in infos] == [(expected_length, expected_length)] * 3


@pytest.mark.parametrize(
    "constructor", [lambda: CartPoleVectorEnv(5), lambda: CartPoleVectorEnv(1), lambda num_envs: CartPoleVectorEnv(1)]
)
def test_constructor_that_ignores_the_env_count_is_rejected(constructor):
    with pytest.raises(RunError, match="constructor must make num_envs envs"):
        make_vector_envs(constructor)
