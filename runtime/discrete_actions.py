"""Discrete action spaces, and the action masks that an env reports in its info."""

from typing import Any

import gymnasium as gym
import numpy as np

from runtime.interfaces import RunError


def get_choice_counts(space: gym.Space) -> tuple[int, ...] | None:
    """Return the number of choices of each component of a MultiDiscrete or MultiBinary action, or else None."""
    if isinstance(space, gym.spaces.MultiDiscrete):
        return tuple(space.nvec.ravel().tolist())
    if isinstance(space, gym.spaces.MultiBinary):
        return (2,) * gym.spaces.flatdim(space)
    return None


def convert_discrete_action(space: Any, action: np.ndarray) -> Any:
    """Convert choices that are numbered from 0 to an element of `space`."""
    if isinstance(space, gym.spaces.Discrete):
        return int(space.start) + int(action)
    start = space.start if isinstance(space, gym.spaces.MultiDiscrete) else 0
    return (start + np.reshape(action, space.shape)).astype(space.dtype)


def read_action_mask(info: dict, choice_counts: tuple[int, ...], episode_over: bool) -> np.ndarray:
    """Return info["action_mask"] as one float32 vector, with 1 for each valid choice of each component."""
    raw_mask = info.get("action_mask")
    try:
        mask = np.concatenate([*raw_mask], axis=None, dtype=np.float32)  # type: ignore[misc]
    except (TypeError, ValueError):
        mask = np.empty(0, np.float32)
    if len(mask) == sum(choice_counts) and ((mask == 0) | (mask == 1)).all():
        component_masks = np.split(mask, np.cumsum(choice_counts[:-1], dtype=int))
        if all(component_mask.any() for component_mask in component_masks):
            return mask
    if episode_over:  # no action follows, so the env need not allow any
        return np.ones(sum(choice_counts), np.float32)
    raise RunError(
        f"""info["action_mask"] is {" ".join(str(raw_mask).split())[:120]}; expected {sum(choice_counts)} values, """
        "each 0 or 1, that allow at least one action."
    )


def get_valid_action(space: Any, mask: np.ndarray, index: int) -> Any:
    """Return the action that takes the valid choice number `index`, such as 0 or -1, in each component."""
    choice_counts = get_choice_counts(space) or (space.n,)
    component_masks = np.split(mask, np.cumsum(choice_counts[:-1], dtype=int))
    return np.reshape([np.flatnonzero(component_mask)[index] for component_mask in component_masks], space.shape)
