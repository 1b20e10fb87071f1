"""The maths against independent derivations, on seeded random input. labkit/checks has the hand-computed cases."""

import collections

import numpy as np
import pytest
import torch
from harness import parametrize_scripts
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from labkit.algorithms import HER, PPO, SAC, TD3, TTUR, XQC
from labkit.checks.fixtures import CPU, make_random_batch, make_random_rollout, make_small_agent, record_calls
from labkit.checks.hindsight import make_buffer, make_episode


@pytest.fixture(autouse=True)
def seed_rngs(script):
    script.rng.seed(0)
    torch.manual_seed(0)
    np.random.seed(0)


@parametrize_scripts(TTUR)
def test_observation_statistics_weight_all_rollouts_equally(script):
    """One atypical rollout must not dominate the normalisation of the networks' inputs."""
    agent = make_small_agent(script)
    rollouts = [make_random_rollout(script) for _ in range(50)]
    rollouts[-1].obs.add_(10)
    for rollout in rollouts:
        agent.update_statistics(rollout)
    obs = torch.cat([rollout.obs for rollout in rollouts]).flatten(0, 1)
    torch.testing.assert_close(agent.obs_norm.mean, obs.mean(0))
    torch.testing.assert_close(agent.obs_norm.std, obs.std(0, correction=0))


@parametrize_scripts(SAC, TTUR)
def test_log_prob_matches_torch_distributions(script):
    actor = make_small_agent(script).actor.double()
    obs = torch.randn(99, 3, dtype=torch.float64)
    action, log_prob = actor(obs)
    mean, log_std = actor.net(obs).chunk(2, -1)
    expected = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform()).log_prob(action).sum(-1)
    torch.testing.assert_close(log_prob, expected)


@parametrize_scripts(PPO)
@pytest.mark.parametrize("gae_lambda", [0, 0.7, 1])
def test_gae_equals_the_explicit_sum_of_td_errors(script, gae_lambda):
    steps = make_random_rollout(script, length=12)
    steps = steps._replace(terminated=steps.episode_over * (torch.rand(12, 4) < 0.5))
    delta = steps.reward + 0.9 * (1 - steps.terminated) * steps.next_obs.sum(-1) - steps.obs.sum(-1)
    expected = torch.zeros(12, 4)
    for t, env in np.ndindex(12, 4):
        for later in range(t, 12):
            expected[t, env] += (0.9 * gae_lambda) ** (later - t) * delta[later, env]
            if steps.episode_over[later, env]:
                break
    torch.testing.assert_close(script.compute_gae(lambda obs: obs.sum(-1), steps, 0.9, gae_lambda)[0], expected)


@parametrize_scripts(PPO)
def test_the_first_ratio_is_one_and_a_large_kl_ends_the_epochs(script):
    agent = make_small_agent(script, update_epochs=9, target_kl=1e-9, batch_size=10)
    for _ in range(2):
        with record_calls(script, "actor_loss") as calls:
            agent.learn(make_random_rollout(script), 0)
        torch.testing.assert_close(calls[0].output[1], torch.ones(10))
        assert len(calls) == 2


@parametrize_scripts(TD3)
def test_td3_with_all_changes_disabled_has_the_ddpg_target(script):
    agent = make_small_agent(script, twin_critics=False, policy_noise=0.0, policy_frequency=1)
    batch = make_random_batch(script)
    (next_value,) = agent.critic_target(batch.next_obs, agent.actor_target(batch.next_obs))
    with record_calls(script, "td_target") as calls:
        assert "losses/actor" in agent.update(batch)
    torch.testing.assert_close(calls[0].output, batch.reward + 0.9 * (1 - batch.terminated) * next_value)


@parametrize_scripts(XQC)
def test_xqc_default_learning_rate_falls_with_input_size_and_an_explicit_one_is_kept(script):
    default = script.Args()
    explicit = script.Args(learning_rate=0.01, anneal_steps=None)
    assert [script.compute_learning_rate(default, inputs, 0) for inputs in (14, 625)] == pytest.approx([3e-3, 1e-3])
    assert script.compute_learning_rate(default, 14, 80_000) == pytest.approx(1e-3)
    assert script.compute_learning_rate(explicit, 625, 80_000) == 0.01
    assert script.compute_learning_rate(script.Args(preset="large"), 625, 1_000_000) == pytest.approx(3e-5, rel=0.01)


@parametrize_scripts(XQC)
def test_the_projection_preserves_total_probability_and_the_mean(script):
    shifted_atoms = 12 * torch.rand(50, 101) - 6
    probs = torch.rand(50, 101).softmax(-1)
    shifted_atoms[0] = script.get_atoms(probs)
    target = script.project_distribution(shifted_atoms, probs)
    torch.testing.assert_close(target.sum(-1), torch.ones(50))
    torch.testing.assert_close(target @ script.get_atoms(probs), (probs * shifted_atoms.clamp(-5, 5)).sum(-1))


@parametrize_scripts(XQC)
@pytest.mark.parametrize("change", ["batch_norm", "unit_weights", "categorical", "scale_rewards"])
def test_each_xqc_ablation_flag_disables_only_its_feature(script, change):
    agent = make_small_agent(script, **{change: False})
    agent.update_statistics(np.array([30.0, 0]), np.array([False, False]), 1)
    agent.update(make_random_batch(script))
    head = agent.critic.nets[0][-1].weight
    is_enabled = {
        "batch_norm": any(isinstance(layer, torch.nn.BatchNorm1d) for layer in agent.modules()),
        "unit_weights": torch.allclose(head.norm(dim=1), torch.tensor(1.0)),
        "categorical": len(head) > 1,
        "scale_rewards": agent.reward_scaler.scale != 1,
    }
    assert [name for name in is_enabled if not is_enabled[name]] == [change]


@parametrize_scripts(TTUR)
def test_alpha_has_its_own_learning_rate_and_no_weight_decay(script):
    agent = script.Agent(script.Args(hidden_sizes=(8,)), 3, 2)
    agent.update(make_random_batch(script))
    assert abs(agent.log_alpha.item() + 1) == pytest.approx(4 * agent.args.learning_rate, rel=1e-3)


@parametrize_scripts(SAC)
@pytest.mark.parametrize("seed", range(10))
def test_replay_buffer_matches_a_bounded_deque(script, seed):
    rng = np.random.default_rng(seed)
    capacity, obs_dim, action_dim = rng.integers(1, 9, 3).tolist()
    buffer = script.ReplayBuffer(capacity, obs_dim, action_dim, CPU)
    queue = collections.deque(maxlen=capacity)
    for _ in range(30):
        obs, next_obs = rng.integers(-99, 99, (2, obs_dim))
        transition = obs, rng.integers(-9, 9, action_dim), int(rng.integers(99)), next_obs, bool(rng.integers(2))
        buffer.add(*transition)
        queue.append(tuple(np.hstack(transition)))
        assert set(map(tuple, np.column_stack(buffer.sample(400)))) == set(queue)


@parametrize_scripts(TTUR)
@pytest.mark.parametrize("capacity", [1, 2, 5, 8, 37])
def test_sampling_frequency_follows_priorities_before_and_after_wraparound(script, capacity):
    priorities = script.PriorityTree(capacity)
    expected = np.zeros(capacity)
    for _ in range(12):
        priorities.add(np.random.randint(1, 7))
        indices = np.arange(len(priorities))
        errors = np.random.uniform(0.01, 9, len(indices))
        priorities.update(indices, errors)
        expected[indices] = errors**0.6 / (errors**0.6).sum()
        counts = np.bincount(priorities.sample(20_000, 1.0)[0], minlength=capacity)
        np.testing.assert_allclose(counts / 20_000, expected, atol=2e-4)
        assert ((counts > 0) == (expected > 0)).all()


@parametrize_scripts(HER)
@pytest.mark.parametrize("capacity", [3, 17, 500])
def test_future_goals_stay_in_their_episode_at_any_length(script, capacity):
    buffer = make_buffer(script, [], capacity, replay_k=10**9)
    for episode_index in range(20):
        buffer.add(make_episode(script, 100 * episode_index, length=np.random.randint(1, 12)))
        position, goal = buffer.sample(200).obs.T
        assert ((goal > position) & (goal // 100 == position // 100)).all()


@parametrize_scripts(HER)
def test_targets_of_relabelled_successes_and_failures(script):
    batch = make_buffer(script, [make_episode(script, 0, goal=3)], terminal_reward=True, strategy="episode").sample(300)
    target = script.td_target(lambda obs: obs, lambda *_: torch.full((300,), 5.0), batch, 0.9, torch.tensor([0.0, 1]))
    reached, goal = batch.next_obs.T
    assert target[(reached == 1) & (goal == 1)].unique().tolist() == [1]
    assert target[(reached == 3) & (goal != 3)].unique().tolist() == [4.5]


def test_normaliser_matches_numpy_far_from_zero(script):
    norm = script.Normalizer((2,))
    values = 100 + torch.randn(500, 2)
    for batch in values.split(37):
        norm.update_statistics(batch)
    torch.testing.assert_close((norm.mean, norm.std), (values.mean(0), values.std(0, correction=0)), atol=1e-4, rtol=0)
