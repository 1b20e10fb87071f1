"""The traits, checks, exercises and injected bugs of xqc_continuous.py."""

from labkit.algorithms._check_groups import (
    ACTOR_CRITIC_CHECKS,
    COMMON_CHECKS,
    OFF_POLICY_CHECKS,
    REPLAY_CHECKS,
    SQUASHED_GAUSSIAN_POLICY_CHECKS,
)
from labkit.algorithms._records import Algorithm, Bug, Stub, Traits

CHECKS = (
    *COMMON_CHECKS,
    *ACTOR_CRITIC_CHECKS,
    *OFF_POLICY_CHECKS,
    *REPLAY_CHECKS,
    *SQUASHED_GAUSSIAN_POLICY_CHECKS,
    "deferred_updates",
    "distribution_mean",
    "projection",
    "joint_batch",
    "target_distribution",
    "cross_entropy",
    "single_atom",
    "distributional_actor_objective",
    "weight_normalization",
    "average_network",
    "average_policy",
    "return_scaler",
    "modes",
    "normalized_update",
    "ablation_flags",
    "learning_rate_decay",
    "gamma_schedule",
    "discounted_return",
)

STUBS = (
    Stub(
        "project",
        "project_distribution",
        "Compute each shifted atom's position on the support, from 0 to Z - 1. Then call `scatter_add` twice.",
    ),
    Stub(
        "joint",
        "compute_joint_logits",
        "Concatenate the inputs, call the critic once, and split its output along the batch axis.",
    ),
)

BUGS = (
    Bug(
        "compute_joint_logits",
        "critic(torch.cat([batch.obs, batch.next_obs]), torch.cat([batch.action, next_action]))",
        "torch.cat([critic(batch.obs, batch.action), critic(batch.next_obs, next_action)], 1)",
        "(s, a) and (s', a') use separate forward passes",
        exercise="bug-1",
        hint="Over which samples does batch norm compute its mean?",
    ),
    Bug(
        "td_target",
        "torch.where((value_1 <= value_2)[:, None], logits[0], logits[1])",
        "logits.log_softmax(-1).amin(0)",
        "the minimum is taken per atom",
        exercise="bug-2",
        hint="A low probability is not a low value. Of which quantity should the minimum be taken?",
    ),
    Bug("td_target", "value_1 <= value_2", "value_1 >= value_2", "max is used in place of min"),
    Bug("td_target", "- alpha * log_prob", "+ alpha * log_prob", "the entropy term has the wrong sign"),
    Bug(
        "project_distribution",
        "probs * (1 - upper_fraction)",
        "probs * (position.ceil() - position)",
        "probability is lost where a value falls exactly on an atom",
    ),
    Bug("critic_loss", "logits, _ =", "_, logits =", "the loss uses the logits of (s', a')"),
    Bug("normalize_weights", "dim=1", "dim=0", "the outgoing weights are normalised"),
    Bug(
        "ReturnScaler.update_statistics",
        "max(math.sqrt(var), max_magnitude / VALUE_LIMIT)",
        "math.sqrt(var)",
        "values can be outside the support",
    ),
    Bug(
        "Agent.update_critic",
        "self.critic_target.train()",
        "self.critic_target.eval()",
        "the target uses running statistics that are never updated",
    ),
    Bug("Agent.update_actor", "normalize_weights(self.actor)", "pass", "the actor's weights are not normalised"),
    Bug(
        "update_average_network",
        "if tensor.is_floating_point():",
        "if tensor.requires_grad:",
        "the average keeps its initial running statistics",
    ),
    Bug(
        "train",
        "next_obs[index], terminated[index])",
        "next_obs[index], terminated[index] | truncated[index])",
        "a time limit is treated as termination",
    ),
)

ALGORITHM = Algorithm(
    name="xqc_continuous",
    short_name="xqc",
    title="XQC",
    reading_order=40,
    parent="sac_continuous",
    traits=Traits(
        policy="squashed_gaussian",
        target_entropy_per_action=-0.5,
        actor_objective="min",
        delayed_actor=True,
        twin_critics=True,
        categorical_critic=True,
        vectorized=True,
    ),
    notebook_arguments='env_id="Pendulum-v1", learning_starts=1000, total_timesteps=6000, eval_every=1000',
    starter_flags="--total-timesteps 5e4",
    checks=CHECKS,
    check_settings={"gaussian_actor": {"output_bias": 0.3}, "known_values": {"total_timesteps": 600}},
    stubs=STUBS,
    bugs=BUGS,
)
