"""Keep a corrupt observation or reward out of the normalisers and the losses."""

import math
from typing import Any

import numpy as np

# The rule: track each feature's range, leaving out its few most extreme values. A value that lies many widths outside
# that range is an outlier, and is clipped. If such values recur, they widen the range, and so become ordinary.

MIN_ROW_COUNT = 8  # fewer values than this do not define a range
MAX_MARGIN = 1e15  # the variance of larger values could overflow float32


class OutlierDetector:
    """Apply the rule to each column. Each value must be passed to `update` once, however often it is replayed.

    The range leaves out `ignored_count` values at each end, and an outlier lies over `factor` widths outside it.
    After `window` steps, an outlier no longer counts as a recurrence. `includes_zero` starts every range at 0.
    """

    def __init__(self, size: int, ignored_count: int, factor: float, window: float, includes_zero: bool) -> None:
        self.ignored_count = ignored_count
        self.factor = factor
        self.window = window
        # The ignored_count + 1 lowest and highest values of each column, sorted, and the step of each.
        self.extremes = np.zeros((2 * (ignored_count + 1) if includes_zero else 0, size))
        self.extreme_steps = np.zeros(self.extremes.shape, int)
        self.step = 0
        self.has_range = False
        self.row_count = 0  # counted until there is a range
        self.low = np.zeros(size)
        self.high = np.zeros(size)
        self.margin = np.full(size, MAX_MARGIN)
        self.expired_count = 0  # outliers that have left `extremes`, and may still be in a buffer
        self.has_outliers = False  # whether any value so far is an outlier
        self.has_new_outlier = False  # OutlierReporter reads and clears this and delayed_outlier_mask
        self.delayed_outlier_mask = np.zeros(size, bool)  # columns with a value that only a later update exposed

    def update(self, values: np.ndarray, step_count: int) -> None:
        """Merge the rows that the latest `step_count` steps produced."""
        self.step += step_count
        is_extreme = (values < self.low) | (values > self.high)
        if not self.has_range:
            is_extreme[:] = True
            self.row_count += len(values)
            self.has_range = self.row_count >= MIN_ROW_COUNT
        if not np.count_nonzero(is_extreme):
            return

        # Move old outliers into the range, so that isolated ones never add up to a recurrence.
        was_outlier = self.detect_outliers(self.extremes)
        is_expired = was_outlier & (self.extreme_steps < self.step - step_count - self.window)
        self.expired_count += int(is_expired.sum())
        self.extremes = np.where(is_expired, self.extremes.clip(self.low, self.high), self.extremes)

        indices = np.flatnonzero(is_extreme.any(1))
        self.merge_extremes(values[indices], self.step - len(values) + 1 + indices)
        if self.has_range:
            self.update_range()

        is_outlier = self.detect_outliers(self.extremes)
        self.has_outliers = bool(is_outlier.any()) or self.expired_count > 0
        if is_outlier.any():
            self.has_new_outlier = True
            is_old = self.extreme_steps <= self.step - step_count
            self.delayed_outlier_mask |= (is_outlier & is_old).any(0) & ~was_outlier.any(0)

    def merge_extremes(self, values: np.ndarray, steps: np.ndarray) -> None:
        candidates = np.vstack([self.extremes, values])
        value_steps = np.broadcast_to(steps[:, None], values.shape)
        candidate_steps = np.vstack([self.extreme_steps, value_steps])
        kept_count = self.ignored_count + 1
        order = np.delete(candidates.argsort(0), slice(kept_count, -kept_count), axis=0)
        self.extremes = np.take_along_axis(candidates, order, 0)
        self.extreme_steps = np.take_along_axis(candidate_steps, order, 0)

    def update_range(self) -> None:
        self.low = self.extremes[self.ignored_count]
        self.high = self.extremes[-self.ignored_count - 1]
        width = np.where(self.high > self.low, self.high - self.low, np.abs(self.high))  # a constant has its own scale
        if width.any():
            # A nearly constant column, such as an untouched block's velocity, takes the scale of the others.
            typical_width = np.quantile(width[width > 0], 0.75, method="lower")
            # A column that has always been 0, such as a sparse reward, has no scale to compare with.
            self.margin = np.where(width > 0, self.factor * np.maximum(width, typical_width), MAX_MARGIN)

    def detect_outliers(self, values: np.ndarray) -> np.ndarray:
        return (values < self.low - self.margin) | (values > self.high + self.margin)

    def clip(self, values: np.ndarray) -> np.ndarray:
        """Clip each row that has an outlier to one width outside the range, in place. Return a flag for each row."""
        has_outlier = self.detect_outliers(values).any(1)
        width = self.high - self.low
        values[has_outlier] = values[has_outlier].clip(self.low - width, self.high + width)
        return has_outlier

    def get_outliers(self) -> dict[int, float]:
        """Return the present outliers by step."""
        is_outlier = self.detect_outliers(self.extremes)
        return dict(zip(self.extreme_steps[is_outlier].tolist(), self.extremes[is_outlier].tolist(), strict=True))

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("ignored_count", "factor", "window")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def make_obs_detector(obs_dim: int) -> OutlierDetector:
    return OutlierDetector(obs_dim, ignored_count=2, factor=100, window=1000, includes_zero=False)


class OutlierFilter:
    """Detect and clip outliers in a buffer's rows, whose columns begin with obs, action, reward and next_obs."""

    def __init__(self, obs_dim: int, action_dim: int) -> None:
        reward_index = obs_dim + action_dim
        self.columns = {
            "next_obs": slice(reward_index + 1, reward_index + 1 + obs_dim),
            "obs": slice(obs_dim),
            "reward": slice(reward_index, reward_index + 1),
        }
        self.detectors = {
            "next_obs": make_obs_detector(obs_dim),
            "obs": make_obs_detector(obs_dim),
            # A goal's reward can be 1000 times the others, as in MountainCarContinuous, and can be arbitrarily rare.
            "reward": OutlierDetector(1, ignored_count=1, factor=2000, window=math.inf, includes_zero=True),
        }
        self.row_range: np.ndarray | None = None  # the low and high of every column, once all detectors have them

    @property
    def has_outliers(self) -> bool:
        return any(detector.has_outliers for detector in self.detectors.values())

    def update(self, rows: np.ndarray) -> None:
        """Merge one new row, or an array of them."""
        if rows.ndim == 1 and self.is_in_range(rows):  # almost every step, so one comparison replaces three updates
            for detector in self.detectors.values():
                detector.step += 1
            return
        rows = rows.reshape(-1, rows.shape[-1])
        row_range = np.full((2, rows.shape[1]), [[-np.inf], [np.inf]], rows.dtype)
        for name, detector in self.detectors.items():
            detector.update(rows[:, self.columns[name]], len(rows))
            row_range[:, self.columns[name]] = detector.low, detector.high
        self.row_range = row_range if self.detectors["obs"].has_range else None

    def is_in_range(self, row: np.ndarray) -> bool:
        return self.row_range is not None and not np.count_nonzero(
            (row < self.row_range[0]) | (row > self.row_range[1])
        )

    def clip(self, rows: np.ndarray) -> np.ndarray:
        """Return `rows` with the outliers clipped. A buffer keeps the originals, as later values may confirm them."""
        if not self.has_outliers:
            return rows
        clipped = rows.reshape(-1, rows.shape[-1]).copy()
        for name, detector in self.detectors.items():
            detector.clip(clipped[:, self.columns[name]])
        return clipped.reshape(rows.shape)

    def clip_episode(self, obs: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        """Merge an episode, and clip its T + 1 observations in place. Return which of its T steps had an outlier."""
        self.detectors["obs"].update(obs, len(rewards))
        self.detectors["reward"].update(rewards[:, None], len(rewards))
        return self.detectors["obs"].clip(obs)[1:] | self.detectors["reward"].detect_outliers(rewards)

    def clip_rewards(self, rewards: np.ndarray) -> np.ndarray:
        if not self.has_outliers:
            return rewards
        clipped = rewards[:, None].copy()
        self.detectors["reward"].clip(clipped)
        return clipped[:, 0]

    def state_dict(self) -> dict[str, Any]:
        return {name: detector.state_dict() for name, detector in self.detectors.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, detector in self.detectors.items():
            detector.load_state_dict(state[name])
        self.row_range = None
