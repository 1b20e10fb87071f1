"""Report each outlier, and repair statistics that it reached before it was detected."""

import copy
from collections.abc import Callable, Sized
from typing import Any

import torch

from runtime.attributes import get_attributes
from runtime.outliers import OutlierDetector

REWARD_STATISTICS = ("reward_scaler", "value_norm", "discounted_return")  # an agent has some of these attributes


class OutlierReporter:
    """Watch the `outlier_filter` of each buffer that has one. Construct it before a checkpoint is restored.

    An outlier among the very first values is detected only once enough ordinary ones have followed, and by then it
    may be in the agent's statistics. A detector's `delayed_outlier_mask` marks the columns where that is so.
    """

    def __init__(self, agent: Any, buffers: list[Sized], print_message: Callable[[str], None]) -> None:
        self.agent = agent
        filters = [buffer.outlier_filter for buffer in buffers if hasattr(buffer, "outlier_filter")]
        self.detectors = [item for outlier_filter in filters for item in outlier_filter.detectors.items()]
        self.print_message = print_message
        self.initial_values = {
            name: copy.deepcopy(getattr(agent, name)) for name in REWARD_STATISTICS if hasattr(agent, name)
        }
        self.reported_values: set[tuple[str, float]] = set()

    def set_start_step(self, step: int) -> None:
        """Align the step count of detectors that the checkpoint did not restore."""
        for _, detector in self.detectors:
            if step == 0 or detector.step == 0:  # a new run's buffer may already hold demonstrations
                detector.step = step

    def handle_outliers(self, is_learning: bool) -> None:
        """Until `is_learning`, nothing is printed, since the ranges are still forming and no value has been used."""
        for name, detector in self.detectors:
            if not detector.has_new_outlier:
                continue
            if name == "obs":  # next_obs never enters the statistics
                self.repair_obs_statistics(detector)
            elif name == "reward" and detector.delayed_outlier_mask.any():
                self.reset_reward_statistics()
            detector.delayed_outlier_mask[:] = False
            if is_learning:
                self.print_outliers("reward" if name == "reward" else "observation", detector)
                detector.has_new_outlier = False

    def print_outliers(self, kind: str, detector: OutlierDetector) -> None:
        for step, value in detector.get_outliers().items():
            if (kind, value) not in self.reported_values:
                self.reported_values.add((kind, value))
                self.print_message(
                    f"Warning: the {kind} value {value:g} near step {step:,} is an outlier. "
                    "It is clipped, unless more values of that size follow."
                )

    def repair_obs_statistics(self, detector: OutlierDetector) -> None:
        """Replace each variance that is too large for the feature's range, and its mean, by those of the range."""
        obs_norm = getattr(self.agent, "obs_norm", None)
        if obs_norm is None or obs_norm.count == 0 or obs_norm.var.shape != detector.low.shape:
            return
        low = obs_norm.mean.new_tensor(detector.low)
        high = obs_norm.mean.new_tensor(detector.high)
        is_corrupt = torch.as_tensor(detector.delayed_outlier_mask, device=low.device) & (
            obs_norm.var > (high - low) ** 2
        )
        obs_norm.mean.copy_(torch.where(is_corrupt, (low + high) / 2, obs_norm.mean))
        obs_norm.var.copy_(torch.where(is_corrupt, (high - low) ** 2 / 12, obs_norm.var))  # of a uniform distribution

    def reset_reward_statistics(self) -> None:
        for name, value in self.initial_values.items():
            if isinstance(value, torch.nn.Module):
                module = getattr(self.agent, name)
                module.load_state_dict(value.state_dict())
                vars(module).update(get_attributes(value))
            else:
                setattr(self.agent, name, value)
