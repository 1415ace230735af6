"""A log as arrays, in an order that depends on its contents alone, and its division into parts to hold out."""

import math
from typing import Any, NamedTuple

import numpy as np

from sbq_torch.agents.planning.kernel.cells import first_rows, groups
from sbq_torch.agents.transitions import Transitions
from sbq_torch.errors import InputError
from sbq_torch.jit import native, signed, unsigned
from sbq_torch.streams import scramble

MAX_ROWS = 20_000_000
_LARGEST_REWARD = 1e100
_FEWEST_UNITS = 60  # longer episodes are cut into stretches, so that there are about this many to share out


class Log(NamedTuple):
    """Observations are vectors, and actions are codes."""

    obs: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    masks: np.ndarray  # at obs, as far as the log shows them; like the next, it has no columns if there are none
    next_masks: np.ndarray
    starts: np.ndarray  # whether the row begins an episode
    units: np.ndarray  # its episode, or its stretch of a long one. They are numbered in no meaningful order

    @property
    def size(self) -> int:
        return len(self.rewards)

    def take(self, rows: Any) -> "Log":
        return Log._make(column[rows] for column in self)


@native
def _mix_into(keys: np.ndarray, words: np.ndarray) -> None:
    for row in range(len(keys)):
        for word in words[row]:
            keys[row] = signed(scramble(unsigned(keys[row]) + scramble(unsigned(word) + unsigned(1))))


def keys_for(*columns: np.ndarray) -> np.ndarray:
    """A hash of each row of these arrays."""
    keys = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        floats = np.add(column, 0.0, dtype=float, order="C")  # adding makes -0 the same as 0
        _mix_into(keys, floats.reshape(len(keys), math.prod(floats.shape[1:])).view(np.int64))
    return keys


def distinct(*matrices: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """The distinct rows of some matrices, and for each matrix the positions of its own among them."""
    firsts, positions = groups(np.concatenate([keys_for(matrix) for matrix in matrices]))
    cuts = np.cumsum([0, *map(len, matrices)])
    found = [
        rows[firsts[(a <= firsts) & (firsts < b)] - a] for rows, a, b in zip(matrices, cuts, cuts[1:], strict=False)
    ]
    return np.concatenate(found), np.split(positions, cuts[1:-1])


def first_among(known: np.ndarray, sought: np.ndarray) -> np.ndarray:
    """For each row sought, the first equal one of those known, or their number if there is none."""
    return first_rows(np.append(keys_for(known), keys_for(sought)))[len(known) :].clip(max=len(known))


def as_log(rows: Transitions, episodes: Any) -> Log:
    count = len(rows.rewards)
    if not 0 < count <= MAX_ROWS:
        raise InputError(f"a log needs from 1 to {MAX_ROWS:,} rows, not {count:,}")
    for row in np.flatnonzero(np.abs(rows.rewards) > _LARGEST_REWARD)[:1]:
        raise InputError(
            f"a reward is {rows.rewards[row]:g}, and those of a log must be within {_LARGEST_REWARD:g} of 0"
        )
    order, ends = (np.arange(count), rows.ends) if episodes is None else _by_episode(episodes, rows.terminated)
    keys = keys_for(rows.obs, rows.actions, rows.rewards, rows.next_obs, rows.terminated)
    starts, units = np.zeros(count, bool), np.zeros(count, np.int64)
    starts[order] = np.append(True, ends[:-1])
    units[order] = _units(starts[order], keys[order])
    log = Log(*rows[:5], *_masks(rows), starts, units)
    return log.take(np.argsort(keys, kind="stable"))


def _by_episode(episodes: Any, terminated: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows with each episode's together, and which of them end one."""
    labels = np.asarray(episodes.cpu() if hasattr(episodes, "detach") else episodes)
    if labels.shape not in ((len(terminated),), (len(terminated), 1)):
        raise InputError(f"episodes needs a label for each of the {len(terminated):,} rows, not shape {labels.shape}")
    labels = labels.ravel().astype(str) if labels.dtype == object else labels.ravel()
    for row in np.flatnonzero(labels != labels)[:1]:
        raise InputError(f"the episode in row {row} is missing")
    order = np.argsort(labels, kind="stable")
    return order, terminated[order] | np.append(labels[order[1:]] != labels[order[:-1]], True)


def _units(starts: np.ndarray, keys: np.ndarray) -> np.ndarray:
    positions = np.arange(len(starts))
    ages = positions - np.maximum.accumulate(positions * starts)
    begins = starts if starts.sum() >= _FEWEST_UNITS / 2 else ages % max(len(starts) // _FEWEST_UNITS, 1) == 0
    contents = np.add.reduceat(keys, np.flatnonzero(begins))
    return np.argsort(np.argsort(contents, kind="stable"))[np.cumsum(begins) - 1]


def _masks(rows: Transitions) -> tuple[np.ndarray, np.ndarray]:
    """A state's mask is the one with which it was reached. Where it never was, all actions count as allowed."""
    count = len(rows.rewards)
    if not len(rows.next_masks):
        return np.zeros((count, 0), bool), np.zeros((count, 0), bool)
    onward = np.flatnonzero(~rows.terminated)
    arrivals = first_among(rows.next_obs[onward], rows.obs)
    masks, reached = np.ones_like(rows.next_masks), arrivals < len(onward)
    masks[reached] = rows.next_masks[onward[arrivals[reached]]]
    follows = np.flatnonzero(~rows.ends[:-1])
    masks[follows + 1] = rows.next_masks[follows]
    masks[np.arange(count), rows.actions] = True
    return masks, rows.next_masks
