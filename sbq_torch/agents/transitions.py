"""The checks on what an agent is asked to learn from."""

import math
from typing import Any, NamedTuple

import numpy as np

from sbq_torch.errors import InputError
from sbq_torch.spaces.actions import Actions
from sbq_torch.spaces.axes import Axes, numbers

_NUMBERS = (float, int)


class Transitions(NamedTuple):
    """Checked columns, with observations as vectors and actions as codes."""

    obs: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    ends: np.ndarray  # whether the row terminates, or the next one does not follow on from it
    next_masks: np.ndarray  # with no rows if there are no masks


def _scalar(value: Any) -> Any:
    """An array, tensor or list of one entry stands for that entry."""
    value = value.tolist() if callable(getattr(value, "tolist", None)) else value
    return _scalar(value[0]) if isinstance(value, list) and len(value) == 1 else value


def finite_reward(reward: Any) -> float:
    if type(reward) is float and math.isfinite(reward):
        return reward
    value = reward if isinstance(reward, _NUMBERS) else _scalar(reward)
    try:
        if math.isfinite(value):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"reward must be a finite number, not {reward!r}")


def truth(terminated: Any) -> bool:
    if type(terminated) is not bool and (terminated := _scalar(terminated)) not in (0, 1):
        raise InputError(f"terminated must be True or False, not {terminated!r}")
    return bool(terminated)


def _column(name: str, values: Any) -> np.ndarray:
    column = numbers(name, values)
    if column.ndim == 0 or column.shape[1:] not in ((), (1,)):
        raise InputError(f"{name} needs shape (rows,) or (rows, 1), not {column.shape}")
    return column.reshape(-1)


def checked_transitions(axes: Axes, actions: Actions, columns: tuple[Any, ...], next_masks: Any) -> Transitions:
    obs, codes, next_obs = axes.checked(columns[0]), actions.codes(columns[1]), axes.checked(columns[3])
    rewards, terminated = _column("rewards", columns[2]), _column("terminated", columns[4])
    masks = np.empty((0, actions.count), bool) if next_masks is None else actions.masks(next_masks, terminated != 0)
    lengths = [len(column) for column in (obs, codes, rewards, next_obs, terminated, masks)]
    lengths = lengths[:-1] if next_masks is None else lengths
    if len(set(lengths)) > 1:
        raise InputError(f"fit needs columns of one length, not {lengths}")
    for row in np.flatnonzero(~np.isfinite(rewards))[:1]:
        raise InputError(f"the reward in row {row} is {rewards[row]}, but must be finite")
    for row in np.flatnonzero((terminated != 0) & (terminated != 1))[:1]:
        raise InputError(f"terminated in row {row} is {terminated[row]}, but must be True or False")
    ends = terminated.astype(bool)
    ends[:-1] |= (obs[1:] != next_obs[:-1]).any(axis=1)
    return Transitions(obs, codes, rewards.astype(float), next_obs, terminated.astype(bool), ends, masks)
