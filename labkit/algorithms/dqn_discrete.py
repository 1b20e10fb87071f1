"""The traits, checks, exercises and injected bugs of dqn_discrete.py."""

from labkit.algorithms._check_groups import BATCH_NORMALIZATION_CHECKS, COMMON_CHECKS
from labkit.algorithms._records import Algorithm, Bug, Stub, Traits

CHECKS = (
    *COMMON_CHECKS,
    *BATCH_NORMALIZATION_CHECKS,
    "polyak_average",
    "targets_start_equal",
    "replay_buffer",
    "large_replay_buffer",
    "exploration",
    "fresh_batches",
    "sampled_transitions",
    "update_schedule",
    "deferred_updates",
    "known_values",
    # In labkit.checks.dqn
    "greedy_action",
    "epsilon_decay",
    "double_q_target",
    "huber_objective",
    "action_values",
    "greedy_policy",
    "epsilon_greedy",
    "masked_acting",
    "double_q_arguments",
    "masked_update",
    "critic_update",
    "discrete_warm_up",
    "annealing",
    "known_greedy_action",
)

STUBS = (
    Stub("target", "td_target", "Select a* with `selector`, and gather its value from the target critic's output."),
    Stub(
        "critic", "critic_loss", "Gather the stored action's value, as (B,). Return the loss and the detached values."
    ),
    Stub("greedy", "select_greedy_action", "Values can be negative. What value can never be the maximum?"),
    Stub("epsilon", "compute_epsilon", "Interpolate from 1 to final_epsilon, by a fraction that never exceeds 1."),
)

BUGS = (
    Bug(
        "td_target",
        "select_greedy_action(selector(",
        "select_greedy_action(critic_target(",
        "one network both selects and evaluates a*",
        exercise="bug-1",
        hint="Would --no-double-q change anything in this copy?",
    ),
    Bug("td_target", "gamma * (1 - batch.terminated) *", "gamma *", "the target bootstraps after a termination"),
    Bug("td_target", ".unsqueeze(1)).squeeze(1)", ".unsqueeze(1))", "the gathered value broadcasts y to (B, B)"),
    Bug("td_target", "(batch.next_obs), next_mask)", "(batch.next_obs))", "a* can be an invalid action"),
    Bug(
        "critic_loss",
        ".gather(1, batch.action.long()).squeeze(1)",
        "[:, batch.action.long().squeeze(1)]",
        "indexing returns a (B, B) table of values",
        exercise="bug-2",
        hint="Print the shape of each tensor in the loss.",
    ),
    Bug(
        "select_greedy_action",
        ".masked_fill(mask == 0, -math.inf)",
        " * mask",
        "an invalid action is greedy if all values are negative",
    ),
    Bug("compute_epsilon", "min(step / exploration_steps, 1)", "step / exploration_steps", "ε falls below 0"),
    Bug("Agent.act", "if explore and rng.random()", "if rng.random()", "evaluation also takes random actions"),
    Bug("Agent.forward", "self.critic(self.obs_norm(obs))", "self.critic(obs)", "the policy's input is not normalised"),
    Bug("Agent.update", "(batch.next_obs)", "(batch.obs)", "the mask of s is applied to s'"),
    Bug("Agent.update_critic", "if self.args.double_q", "if not self.args.double_q", "--double-q is inverted"),
    Bug(
        "train",
        "reward, next_obs, terminated)",
        "reward, next_obs, terminated or truncated)",
        "a time limit is treated as termination",
    ),
    Bug("train", "compute_epsilon(step,", "compute_epsilon(env.monitor.episode_length,", "ε restarts in each episode"),
)

ALGORITHM = Algorithm(
    name="dqn_discrete",
    short_name="dqn",
    title="DQN",
    reading_order=5,
    parent=None,
    traits=Traits(policy="greedy", discrete_actions=True),
    notebook_arguments='preset="quick", env_id="CartPole-v1", total_timesteps=20000, eval_every=2000',
    checks=CHECKS,
    check_settings={"known_values": {"anneal_lr": False}},
    stubs=STUBS,
    bugs=BUGS,
)
