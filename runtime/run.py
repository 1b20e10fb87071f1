"""Compose the other parts into the one object that a training loop calls."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping, Sized
from typing import Any, Self, SupportsFloat

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from runtime.checkpoints import Checkpointer, get_device
from runtime.compilation import Compiler
from runtime.envs import Adapter
from runtime.episode_history import replay_episode
from runtime.evaluation import EvaluationResult, Evaluator
from runtime.forks import rescale_changed_features
from runtime.interfaces import CommonArgs, ScriptInfo
from runtime.metrics import Console, MetricLogger
from runtime.outlier_reports import OutlierReporter
from runtime.progress import Progress
from runtime.run_directory import RunDirectory, quote_path
from runtime.run_store import RunStore
from runtime.signals import StopSignal


class RunLifecycle:
    """Build a run's parts. Entering opens the run directory and resumes; leaving always saves a checkpoint."""

    def __init__(
        self,
        script: ScriptInfo,
        args: CommonArgs,
        *,
        agent: nn.Module,
        buffers: list[Sized],
        env: gym.Env | None,  # the training env, if it is in this process
        make_env: Callable[[Any], gym.Env],
        step_multiple: int = 1,  # --total-timesteps is rounded to a multiple of this
        rank: int = 0,
        gather: Callable[[Any], Any] = lambda state: state,  # collects the state of every rank on rank 0
        launcher: str = "python",
    ) -> None:
        self.args = args
        self.agent = agent
        self.env = env
        self.gather = gather
        self.progress = Progress(round(args.total_timesteps / step_multiple) * step_multiple, args.stop_at_return)
        self.stop_signal = StopSignal(verbose=rank == 0)
        self.console = Console(on_closed=self.stop_signal.set_broken_pipe, enabled=rank == 0)
        self.logger = MetricLogger(self.progress)
        self.evaluator = Evaluator(args, make_env, self.logger, self.console, self.stop_signal)
        self.directory = RunDirectory(script, args, agent, launcher)
        self.checkpointer = Checkpointer(agent, buffers, self.console.print_message)
        self.outlier_reporter = OutlierReporter(agent, buffers, self.console.print_message)
        self.store = RunStore(script, self.directory, self.checkpointer, self.progress, rank)

    def __enter__(self) -> Self:
        self.store.restore_checkpoint(self.adapt_to_env)
        self.outlier_reporter.set_start_step(self.progress.step)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.stop_signal.install_handlers())
            if self.store.rank == 0:
                eval_env = stack.enter_context(self.evaluator.open(self.env))
                self.store.has_time_limit = eval_env.get_wrapper_attr("episode_monitor").time_limit is not None
                copy_history = self.store.continues_task and not self.directory.is_resumed_in_place
                stack.enter_context(self.directory.open(self.progress.step, eval_env, copy_history))
                stack.enter_context(self.logger.open(self.directory.path))
            self.console.print_message(format_start_message(self.progress, self.directory, get_device(self.agent)))
            self.progress.start_clock()
            if not self.directory.is_resumed_in_place:
                self.save_checkpoint()
            self.exit_stack = stack.pop_all()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        with self.exit_stack:
            process_state = self.save_checkpoint(include_episode=error is None)  # a replay might raise the error again
            self.logger.write_metrics()
            is_finished = False
            try:
                needs_final_evaluation = self.progress.eval_step < self.progress.total_steps <= self.progress.step
                if error is None and needs_final_evaluation:
                    self.evaluate()
                    with self.stop_signal.protect_save():
                        self.store.save_checkpoint(process_state)
                is_finished = error is None and self.progress.is_finished and not self.stop_signal.is_set
            finally:
                self.console.print_message(format_summary(self.progress, self.directory, is_finished))
        if error is None:
            self.stop_signal.raise_if_set()

    def adapt_to_env(self) -> bool:
        """Adapt a forked agent to observations in new units. Return True if there are any."""
        with contextlib.nullcontext(self.env) if self.env else self.evaluator.make_env(self.args) as env:
            indices = rescale_changed_features(self.agent, env)
        if indices:
            self.console.print_message(
                f"The observation features {indices} have a new scale or offset in this env. "
                "Their statistics were measured again, and the buffers start empty."
            )
        return bool(indices)

    def save_checkpoint(self, include_episode: bool = True) -> Any:
        """Save, and return the ranks' gathered state, which a second save at the same step can reuse."""
        with self.stop_signal.protect_save():
            history = self.env.history.state_dict() if include_episode and isinstance(self.env, Adapter) else None
            episode = self.store.saved_episode or history  # a saved episode stays until it has been replayed
            process_state = self.gather(self.checkpointer.get_process_state() | {"episode": episode})
            self.logger.flush()
            self.store.save_checkpoint(process_state)
        self.progress.checkpoint_time = time.monotonic()
        return process_state

    def evaluate(self, forward: Callable | None = None) -> EvaluationResult | None:
        """Evaluate the deterministic policy, and save it. `forward` is passed on to `agent.act`."""
        act: Any = self.agent.act
        options = {} if forward is None else {"forward": forward}
        result = self.evaluator.evaluate(lambda obs: act(obs, explore=False, **options))
        if result is not None:
            self.store.save_evaluated_policy(result.mean_return, self.args.keep_snapshots)
        return result


class Run(RunLifecycle):
    """The calls that a training loop makes, inside `with Run(...) as run:`."""

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def total_steps(self) -> int:
        return self.progress.total_steps

    def should_continue(self) -> bool:
        """Begin an iteration of the loop. Return False if the run is finished, or a signal has stopped it."""
        self.progress.iteration_start_step = self.step
        self.outlier_reporter.handle_outliers(is_learning=self.progress.update_count > 0)
        return not self.progress.is_finished and not self.stop_signal.is_set

    def is_due(self, interval: int) -> bool:
        """Return True every `interval` steps, except at the last step, which leaving the `with` block handles."""
        return self.progress.has_crossed_multiple(interval) and self.step < self.total_steps

    def get_minutes_since_checkpoint(self) -> float:
        return (time.monotonic() - self.progress.checkpoint_time) / 60

    def resume_episode(self) -> np.ndarray | None:
        """Continue the episode that the checkpoint interrupted. Return its observation, or None if that fails."""
        history = self.store.saved_episode
        self.store.saved_episode = None
        return replay_episode(self.env, history) if self.env and history else None

    def record_steps(self, step_count: int, episode_statistics: tuple[float, int] | None) -> None:
        """Count env steps. If they ended an episode, log its return and length."""
        self.progress.step += step_count
        self.logger.progress_bar.update(step_count)
        if episode_statistics:
            self.logger.write_episode(*episode_statistics)
            self.progress.recent_returns.append(episode_statistics[0])

    def record_metrics(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Add scalars, by tag, to the means that `write_metrics` writes."""
        self.logger.record_metrics(metrics)

    def write_metrics(self) -> None:
        self.logger.write_metrics()

    def write_histogram(self, tag: str, values: Any) -> None:
        self.logger.write_histogram(tag, values)

    def compile(self, forward: Callable, update: Callable, *, after: int) -> tuple[Callable, Callable]:
        """Return both functions, wrapped so that they are compiled once `update` has been called `after` times.

        A count, unlike a clock, keeps a seed repeatable, and a short run never waits for the compiler.
        --compile sets `after` to 0, and --no-compile to infinity.
        """
        threshold = {None: after, True: 0, False: math.inf}[self.args.compile]
        compiler = Compiler(
            self.agent,
            is_enabled=lambda: self.progress.update_count > threshold,
            use_cuda_graphs=self.args.cudagraphs,
            stop_signal=self.stop_signal,
            print_message=self.console.print_message,
        )
        self.exit_stack.enter_context(compiler.undo)
        compiled_forward = compiler.compile_with_fallback(forward)
        compiled_update = compiler.compile_with_fallback(update)

        def count_and_update(*args: Any, **kwargs: Any) -> Any:
            self.progress.update_count += 1
            return compiled_update(*args, **kwargs)

        return compiled_forward, count_and_update


def format_start_message(progress: Progress, directory: RunDirectory, device: torch.device) -> str:
    steps = f"steps {progress.step:,} to {progress.total_steps:,}"
    return f"Training on {directory.saved_args['env_id']} ({device.type}), {steps}, in {directory.path}"


def format_exploration_gap(progress: Progress, directory: RunDirectory) -> str:
    """Return a line if the latest training episodes clearly beat the evaluation, and otherwise an empty string."""
    returns = np.array(progress.recent_returns)
    if len(returns) < 10 or not returns.mean() - progress.eval_return > max(2 * returns.std(), abs(returns.mean()) / 4):
        return ""
    return (
        f"That is the deterministic policy. The stochastic one averaged {returns.mean():.5g} in the last "
        f"{len(returns)} training episodes: python -m labkit evaluate {quote_path(directory.path)} --stochastic\n"
    )


def format_summary(progress: Progress, directory: RunDirectory, is_finished: bool) -> str:
    """Return the message that ends a run, with the commands that a user is likely to need next."""
    resume_command = directory.format_resume_command()
    if not is_finished:
        return f"\nSaved at step {progress.step:,}. To continue:\n  {resume_command}"
    outcome = f"Return {progress.eval_return:.5g} at step {progress.step:,}"
    if progress.has_reached_target:
        outcome += ", which meets --stop-at-return"
        resume_command += " --stop-at-return None"
    return (
        f"{outcome}. The best was {progress.best_return:.5g}.\n"
        f"{format_exploration_gap(progress, directory)}"
        f"  curves:    tensorboard --logdir {quote_path(directory.path)}\n"
        f"  play:      python -m labkit play {quote_path(directory.path)}\n"
        f"  continue:  {resume_command} --total-timesteps {max(progress.total_steps, 2 * progress.step)}"
    )
