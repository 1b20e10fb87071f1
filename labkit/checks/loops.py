"""The training loop: what it does in the env, what it passes to the agent, and when."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from labkit.checks.assertions import assert_close, assert_condition, assert_rewards, format_array, to_array
from labkit.checks.core import LOOP, Script, get_traits, register_check
from labkit.checks.fixtures import Call, get_counter_env_args, make_small_args, record_calls, run_training
from labkit.checks.recording import TOTAL_STEPS, WARMUP_STEPS, Recording, Step, record_training

NEXT_OBS_MISTAKE = "s' does not follow s in its episode: it may be the next episode's first observation, or s itself"


def get_key(obs: Any) -> bytes:
    """The env's observations are random, so each one identifies its step."""
    return np.asarray(obs["observation"] if isinstance(obs, dict) else obs, np.float32).tobytes()


def concatenate_fields(batches: list[Any]) -> dict[str, np.ndarray]:
    return {name: np.concatenate([to_array(getattr(batch, name)) for batch in batches]) for name in batches[0]._fields}


def get_sampled_transitions(recording: Recording) -> dict[str, np.ndarray]:
    """Return the distinct transitions that the agent was trained on."""
    assert_condition(recording.updates, "updates", "none", "Agent.update is never called")
    fields = concatenate_fields([update.batch for update in recording.updates])
    _, indices = np.unique(np.column_stack(list(fields.values())), axis=0, return_index=True)
    return {name: values[indices] for name, values in fields.items()}


def index_remaining_steps(recording: Recording) -> dict[bytes, list[Step]]:
    """Map each observation to the steps from it to the end of its episode."""
    return {get_key(step.obs): episode[index:] for episode in recording.episodes for index, step in enumerate(episode)}


def assert_all_sampled(steps: list[Step], sampled_steps: list[Step]) -> None:
    sampled_keys = {get_key(step.obs) for step in sampled_steps}
    missing = [number for number, step in enumerate(steps, 1) if get_key(step.obs) not in sampled_keys]
    actual = f"no sample of steps {format_array(missing)}"
    assert_condition(not missing, "every early step to be sampled", actual, "those steps are not stored")


def compare_transitions(
    stored: dict[str, np.ndarray], first_steps: list[Step], last_steps: list[Step], rewards: list[float]
) -> str | None:
    """Compare stored transitions with the env's record. Each starts at a first step and ends at a last step."""
    assert_close(
        "the stored actions",
        stored["action"].clip(-1, 1),
        np.clip([step.action for step in first_steps], -1, 1),
        "it is not the action that the env received: it may be the deterministic action, or another step's",
    )
    assert_close(
        "terminated",
        stored["terminated"],
        [step.terminated for step in last_steps],
        "a termination is not stored",
        {"a time limit is treated as termination": [step.episode_over for step in last_steps]},
    )
    actual = stored["reward"]
    expected = np.array(rewards)
    scale = np.abs(actual).sum() / np.abs(expected).sum()
    if scale > 0 and not np.isclose(scale, 1, rtol=1e-3) and np.allclose(actual / scale, expected, 1e-3, 1e-4):
        return f"rewards are multiplied by {scale:.3g}"
    known = {
        "the rewards are clipped": expected.clip(actual.min(), actual.max()),
        "only the sign of each reward is stored": np.sign(expected),
    }
    assert_rewards("the stored rewards", actual, expected, known)
    return None


@register_check("train", "each episode has a different start, determined by the seed", stage=LOOP)
def check_episodes_are_seeded(script: Script) -> None:
    def get_starts(**settings: Any) -> list[bytes]:
        return [get_key(episode[0].obs) for episode in record_training(script, **settings).episodes]

    starts = get_starts()
    mistake = "the same seed is used for every episode, or for every env"
    assert_condition(len(set(starts)) == len(starts), f"{len(starts)} different starts", f"{len(set(starts))}", mistake)
    short_run = {"learning_starts": 8, "total_timesteps": 24}
    is_repeatable = get_starts(**short_run)[0] == starts[0]
    assert_condition(is_repeatable, "the same start for the same seed", "a different one", "the env is not seeded")
    shared = set(get_starts(seed=2, **short_run)) & set(starts)
    assert_condition(not shared, "different starts for another seed", f"{len(shared)} equal ones", "--seed is ignored")


@register_check("train", "warm-up actions are uniform in [-1, 1]", stage=LOOP)
def check_warm_up_actions(script: Script) -> None:
    actions = np.array([step.action for step in record_training(script).steps[:WARMUP_STEPS]])
    mistake = "they are not uniform in [-1, 1]"
    known = {"they cover only [0, 1)": [[0, 0], [1, 1]]}
    extremes = [actions.min(0), actions.max(0)]
    assert_close("the minimum and maximum actions", extremes, [[-1, -1], [1, 1]], mistake, known, atol=0.25)
    assert_condition(abs(actions).max() <= 1, "actions in [-1, 1]", f"{abs(actions).max():.2f}", mistake)
    unique_count = len(np.unique(actions))
    mistake = "one sample is shared by all envs, all steps, or all action dimensions"
    assert_condition(unique_count > 0.9 * actions.size, f"{actions.size} different values", f"{unique_count}", mistake)


@register_check("train", "after any warm-up, the agent explores from the current observation", stage=LOOP)
def check_exploration(script: Script) -> None:
    traits = get_traits(script)
    recording = record_training(script)
    explored_keys = {get_key(obs) for obs, _ in recording.explored}
    assert_condition(explored_keys, "calls of act with explore=True", "none", "it acts deterministically in training")
    actual = [index for index, step in enumerate(recording.steps) if get_key(step.obs) in explored_keys]
    first_index = 0 if traits.on_policy or traits.goal_conditioned else WARMUP_STEPS
    expected = list(range(first_index, len(recording.steps)))
    is_contiguous = actual and actual == list(range(actual[0], len(recording.steps)))
    mistake = "the warm-up has the wrong length" if is_contiguous else "obs is not updated after a step or a reset"
    assert_condition(actual == expected, f"exploration at {format_array(expected)}", format_array(actual), mistake)


@register_check("train", "each update receives a new batch", stage=LOOP)
def check_fresh_batches(script: Script) -> None:
    batches = [update.batch for update in record_training(script).updates]
    assert_condition(batches, "updates", "none", "Agent.update is never called")
    assert_close("batch sizes", np.unique([len(batch.obs) for batch in batches]), [256], "--batch-size is misread")
    repeat_count = sum(get_key(first.obs) == get_key(second.obs) for first, second in itertools.pairwise(batches))
    assert_close("updates that repeat the previous batch", repeat_count, 0, "one batch is reused for several updates")


@register_check("train", "each sampled transition happened in the env", stage=LOOP)
def check_sampled_transitions(script: Script) -> str | None:
    recording = record_training(script)
    sampled = get_sampled_transitions(recording)
    remaining_steps = index_remaining_steps(recording)
    spans = []  # the env steps from s to s', which are several with n-step returns
    for obs, next_obs in zip(sampled["obs"], sampled["next_obs"], strict=True):
        steps = remaining_steps.get(get_key(obs), [])
        assert_condition(steps, "an s in which the agent acted", format_array(obs), "obs is stored after it is updated")
        next_keys = [get_key(step.next_obs) for step in steps]
        expected = f"s' = {format_array(steps[0].next_obs)}"
        assert_condition(get_key(next_obs) in next_keys, expected, format_array(next_obs), NEXT_OBS_MISTAKE)
        spans.append(steps[: next_keys.index(get_key(next_obs)) + 1])
    first_steps = [span[0] for span in spans]
    assert_all_sampled(recording.steps[:WARMUP_STEPS], first_steps)
    rewards = [sum(0.9**index * step.reward for index, step in enumerate(span)) for span in spans]
    warning = compare_transitions(sampled, first_steps, [span[-1] for span in spans], rewards)
    if (max_length := max(map(len, spans))) > 1:
        return f"transitions span up to {max_length} steps of one episode, and their rewards are correctly discounted"
    return warning


@register_check("train", "a rollout contains the steps in the order in which they happened", stage=LOOP)
def check_rollouts(script: Script) -> str | None:
    recording = record_training(script)
    steps = recording.steps
    shapes = [tuple(rollout.reward.shape) for rollout in recording.rollouts]
    expected = f"{TOTAL_STEPS // 8} rollouts of 4 steps in 2 envs"
    assert_condition(shapes == [(4, 2)] * (TOTAL_STEPS // 8), expected, f"{shapes}", "some steps are lost")
    fields = concatenate_fields(recording.rollouts)
    stored = {name: values.reshape(TOTAL_STEPS, *values.shape[2:]) for name, values in fields.items()}
    assert_close("obs", stored["obs"], [step.obs for step in steps], "obs is stored after it is updated")
    assert_close("next_obs", stored["next_obs"], [step.next_obs for step in steps], NEXT_OBS_MISTAKE)
    if get_traits(script).on_policy:
        actions = np.array([action for _, action in recording.explored])
        known = {"the clipped action is stored, but log π is the density of the unclipped one": actions.clip(-1, 1)}
        assert_close("the actions", stored["action"], actions, "they are not the policy's samples", known)
    episode_over = [step.episode_over for step in steps]
    assert_close("episode_over", stored["episode_over"], episode_over, "the end of an episode is not stored")
    return compare_transitions(stored, steps, steps, [step.reward for step in steps])


@register_check("train", "each transition happened, and has its own goal or one achieved later", stage=LOOP)
def check_relabelled_transitions(script: Script) -> str | None:
    recording = record_training(script, episodes_per_cycle=4)
    sampled = get_sampled_transitions(recording)
    remaining_steps = index_remaining_steps(recording)
    first_steps = []
    rewards = []
    for obs, next_obs in zip(sampled["obs"], sampled["next_obs"], strict=True):
        steps = remaining_steps.get(get_key(obs[:-1]), [])
        assert_condition(steps, "an s in which the agent acted", f"{obs.tolist()}", "observations are misaligned")
        step = steps[0]
        expected = step.next_obs["observation"]
        is_next = get_key(next_obs[:-1]) == get_key(expected)
        assert_condition(is_next, f"s' = {expected.tolist()}", f"{next_obs[:-1].tolist()}", NEXT_OBS_MISTAKE)
        goal = obs[-1]
        goals = np.concatenate([step.obs["desired_goal"], *(later.next_obs["achieved_goal"] for later in steps)])
        assert_condition(goal in goals, f"a goal in {goals.tolist()}", f"{goal}", "the goals are misaligned")
        first_steps.append(step)
        rewards.append(-abs(step.next_obs["achieved_goal"][0] - goal))
    assert_all_sampled(recording.steps[: TOTAL_STEPS // 4], first_steps)
    return compare_transitions(sampled, first_steps, first_steps, rewards)


def get_expected_update_steps(script: Script) -> np.ndarray:
    interval = 8 if get_traits(script).rollout_method else 4  # one rollout, or --train-every
    return np.repeat(range(WARMUP_STEPS + interval, TOTAL_STEPS + 1, interval), interval // 2)


@register_check("train", "updates start after the warm-up, at the configured rate", stage=LOOP)
def check_update_schedule(script: Script) -> None:
    actual = [update.step_count for update in record_training(script).updates]
    expected = get_expected_update_steps(script)
    mistake = "it trains during the warm-up" if actual and actual[0] <= WARMUP_STEPS else "the schedule is wrong"
    description = f"updates after steps {format_array(expected)}"
    assert_condition(np.array_equal(actual, expected), description, format_array(actual), mistake)


@register_check("train", "--train-after-episode defers updates to the end of each episode", stage=LOOP)
def check_deferred_updates(script: Script) -> None:
    recording = record_training(script, train_after_episode=True)
    env_count = getattr(make_small_args(script), "num_envs", 1)  # updates wait until every env has stepped
    final_steps = [number for number, step in enumerate(recording.steps, 1) if step.episode_over]
    episode_ends = [math.ceil(number / env_count) * env_count for number in final_steps]
    due_steps = [step for step in get_expected_update_steps(script).tolist() if step <= episode_ends[-1]]
    expected = [min(end for end in episode_ends if end >= step) for step in due_steps]
    actual = [update.step_count for update in recording.updates]
    assert_close("the steps of the updates", actual, expected, "they do not wait for the end of the episode")


@register_check("train", "episodes, losses and evaluations are written to TensorBoard", stage=LOOP)
def check_curves_are_written(script: Script) -> None:
    recording = record_training(script)
    curves = recording.curves
    policy_tag = "losses/actor" if get_traits(script).has_actor else "values/estimate"
    for tag in ("charts/episodic_return", "charts/episodic_length", "eval/return", "losses/critic", policy_tag):
        assert_condition(tag in curves, f"the tag {tag}", "no such tag", "it is not recorded")
    lengths = [len(step.episode) for step in recording.steps if step.episode_over]
    assert_close("episode lengths", curves["charts/episodic_length"][:, 1], lengths, "episodes are misreported")
    last_step = curves["eval/return"][-1, 0]
    assert_close("the step of the last evaluation", last_step, len(recording.steps), "env steps are miscounted")
    assert_close("evaluations with --eval-every 32", len(curves["eval/return"]), 4, "--eval-every is misread")


@register_check("train", "it writes metrics and checkpoints during the run", stage=LOOP)
def check_logging_and_saving(script: Script) -> None:
    metric_steps: set[int] = set()
    checkpoint_steps: set[int] = set()

    def record_step(steps: set[int], call: Call) -> None:
        steps.add(call.inputs[0].step)

    # Few updates, since only the schedule matters.
    settings = {"learning_starts": 1100, "train_every": 100, "repeat_times": 0.01, "num_steps": 50}
    settings |= {"episodes_per_cycle": 10, "update_epochs": 1, "total_timesteps": 1200, "checkpoint_every": 500}
    with (
        record_calls(script.Run, "write_metrics", functools.partial(record_step, metric_steps)),
        record_calls(script.Run, "save_checkpoint", functools.partial(record_step, checkpoint_steps)),
    ):
        run_training(script, **get_counter_env_args(script, length=10), **settings)
    has_logged = any(0 < step < 1200 for step in metric_steps)
    assert_condition(has_logged, "metrics before the run ends", "none", "run.write_metrics is not called")
    actual = sorted(checkpoint_steps - {0, 1200})
    expected = "checkpoints at steps [500, 1000]"
    assert_condition(actual == [500, 1000], expected, format_array(actual), "--checkpoint-every is misread")


@register_check("train", "the OU noise is reset in each episode", needs=("sample_ou_noise",), stage=LOOP)
def check_ou_noise_is_reset(script: Script) -> None:
    with record_calls(script, "sample_ou_noise") as calls:
        run_training(script, **get_counter_env_args(script), noise="ou", learning_starts=3, total_timesteps=9)
    starts_from_zero = [call.inputs[0][0] == 0 for call in calls]
    assert_close("steps whose noise starts from 0", starts_from_zero, [1, 0, 0] * 2, "the noise is not reset")


@register_check("train", "a cycle collects episodes, runs updates, and then updates the targets once", stage=LOOP)
def check_cycles(script: Script) -> None:
    with (
        record_calls(script.Agent, "update") as updates,
        record_calls(script.Agent, "update_target_networks") as target_updates,
    ):
        agent = run_training(script, **get_counter_env_args(script), gradient_steps=5, total_timesteps=24)
    counts = [len(updates), len(target_updates)]
    assert_close("updates and target updates in 4 cycles", counts, [20, 4], "the schedule is wrong")
    assert_close("the mean observation", agent.obs_norm.mean[0], 1.5, "episodes never update obs_norm")
