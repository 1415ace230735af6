"""Which factors make no difference, judged by comparing states that differ only in them.

Only factors that the agent cannot steer are considered: those that have never changed within an episode, and those
that are redrawn uniformly at every step. They count as idle until merging them brings together more conflicting
outcomes than revisiting a single pair does.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from sbq_torch.jit import inline

SIZE_BITS, ENDED = 16, 1  # an outcome's bits: its effect's checksum, the rough size of its reward, termination
_AS_TERMINAL, _AS_ONGOING = 1, 2
_EFFECTS, _REWARDS = range(2)
_COMPARED, _CONFLICTS = range(2)
_SIGNIFICANT = 3.0  # standard deviations
_MAX_NOISE = 0.3  # beyond this share of conflicting revisits, a factor's effect could not be told from chance
_NOISY_REWARDS = 0.5  # the least share of conflicts expected, once any pair's reward has been seen to vary
_MAX_CANDIDATES = 12
_ORDERLY = 0.2  # how far from chance the share of steps that change a factor must be
_ENOUGH_STEPS = 50
_MAX_VISITS = 2**20


class Merging(NamedTuple):
    """The agent's buffers on this matter. The last four are tables, kept for each state itself, merged or not."""

    idle: np.ndarray
    redrawn: np.ndarray
    tries: np.ndarray  # per action
    changes: np.ndarray  # [action, factor]
    revisits: np.ndarray
    outcomes: np.ndarray
    endings: np.ndarray
    own_visits: np.ndarray
    own_reward: np.ndarray


class Evidence(NamedTuple):
    codes: np.ndarray  # [states, factors]: summed over any factors, they identify a state by those factors
    outcomes: np.ndarray  # [states, actions]: the latest, or 0 if untried
    endings: np.ndarray  # per state, the bits _AS_TERMINAL and _AS_ONGOING for how it has been met
    revisits: np.ndarray  # [(effects, rewards), (compared, conflicts)], between visits to one and the same pair


@inline
def outcome_of(effect: int, reward: float, terminated: bool) -> int:
    size = 0 if reward == 0 else 2 * round(2 * math.log2(abs(reward))) + (reward > 0) + 10_000  # in half octaves
    return effect << SIZE_BITS | size << 1 | terminated * ENDED


@inline
def compare(first: Any, second: Any) -> tuple[Any, Any, Any]:
    """Whether outcomes conflict in effect; whether they have rewards to compare; whether those conflict."""
    alike = first >> SIZE_BITS == second >> SIZE_BITS
    return (
        first >> SIZE_BITS != second >> SIZE_BITS,
        alike & ((first | second) % 2**SIZE_BITS > ENDED),
        alike & (first != second),
    )


@inline
def note_outcome(merging: Merging, row: int, next_row: int, action: int, outcome: int, reward: float) -> None:
    if merging.outcomes[row, action]:
        effects_conflict, rewarded, rewards_conflict = compare(merging.outcomes[row, action], outcome)
        merging.revisits[_EFFECTS, _COMPARED] += 1
        merging.revisits[_EFFECTS, _CONFLICTS] += effects_conflict
        merging.revisits[_REWARDS, _COMPARED] += rewarded
        merging.revisits[_REWARDS, _CONFLICTS] += rewards_conflict
    merging.outcomes[row, action] = outcome
    merging.own_visits[row, action] = visits = min(merging.own_visits[row, action] + 1, _MAX_VISITS)
    merging.own_reward[row, action] += (reward - merging.own_reward[row, action]) / visits
    merging.endings[row, 0] |= _AS_ONGOING
    merging.endings[next_row, 0] |= _AS_TERMINAL if outcome & ENDED else _AS_ONGOING


def redrawn_factors(tries: np.ndarray, changes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The factors that change, under every action, just as often as a uniform draw would."""
    chance, tries = 1 - 1 / sizes, tries[:, None]
    each = np.abs(changes - chance * tries) <= 4.5 * np.sqrt(chance * (1 - chance) * tries)
    overall = np.abs(changes.sum(axis=0) - chance * tries.sum()) <= 4.5 * np.sqrt(chance * (1 - chance) * tries.sum())
    redrawn = each.all(axis=0) & overall & (sizes > 1) & (tries.sum() >= _ENOUGH_STEPS)
    # Unless some other factor moves in a clearly orderly way, this is a scrambled state and not noise beside one.
    rates = changes.sum(axis=0) / tries.sum()
    return redrawn & (~redrawn & (rates > 0) & (np.abs(rates - chance) > _ORDERLY)).any()


def idle_factors(evidence: Evidence, candidates: np.ndarray) -> np.ndarray:
    """Start with all the candidates merged, and restore the most helpful one until the conflicts are explained."""
    noise = evidence.revisits[:, _CONFLICTS] / np.maximum(evidence.revisits[:, _COMPARED], 1)
    idle = candidates & (noise[_EFFECTS] <= _MAX_NOISE) & (np.cumsum(candidates) <= _MAX_CANDIDATES)
    noise[_REWARDS] = noise[_REWARDS] and max(noise[_REWARDS], _NOISY_REWARDS)
    varied = (evidence.codes != evidence.codes[0]).any(axis=0)
    excess = _excess_conflict(evidence, idle, noise)
    while excess > _SIGNIFICANT and (idle & varied).any():
        options = [idle & (np.arange(len(idle)) != factor) for factor in np.flatnonzero(idle & varied)]
        excess, idle = min(
            ((_excess_conflict(evidence, option, noise), option) for option in options), key=lambda o: o[0]
        )
    return idle


def _excess_conflict(evidence: Evidence, idle: np.ndarray, noise: np.ndarray) -> float:
    """By how many standard deviations merging these factors gives more conflicts than noise would."""
    if not idle.any():
        return 0.0
    codes = evidence.codes[:, ~idle].sum(axis=1)
    mixed = np.intersect1d(codes[evidence.endings & _AS_TERMINAL > 0], codes[evidence.endings & _AS_ONGOING > 0])
    rows, actions = np.nonzero(evidence.outcomes)
    pairs = codes[rows] * evidence.outcomes.shape[1] + actions
    order = np.argsort(pairs, kind="stable")
    twins, outcomes = np.diff(pairs[order]) == 0, evidence.outcomes[rows, actions][order]
    effect_conflicts, rewarded, reward_conflicts = map(np.sum, compare(outcomes[:-1][twins], outcomes[1:][twins]))
    expected = noise * (twins.sum(), rewarded)
    variance = 2 * expected + expected**2 / np.maximum(
        evidence.revisits[:, _CONFLICTS], 1
    )  # the noise is estimated too
    excess = (np.array([effect_conflicts, reward_conflicts]) - expected) / np.sqrt(variance + 0.05)
    return float(excess.max().clip(0) + 2 * _SIGNIFICANT * len(mixed))  # a state cannot both end episodes and not
