"""Merging the states that differ only in idle factors, and parting them again.

Each state keeps its own visits, rewards and outcomes, so a group's beliefs can be rebuilt from its members.
"""

from typing import NamedTuple

import numpy as np

from sbq_torch.jit import Packed
from sbq_torch.spaces.index import rows_for_digits

from .beliefs import State, fade
from .idle_factors import ENDED, SIZE_BITS, Evidence, idle_factors, redrawn_factors

NEVER = 2**62
_MERGING_VISITS = 30  # per pair tried; after this many, merging ends for good
_LEAST_GAP = 50  # steps between reviews


class _Members(NamedTuple):
    """The pairs that states have tried themselves, and the pairs of their new groups, as (rows, actions)."""

    own: tuple[np.ndarray, ...]
    grouped: tuple[np.ndarray, ...]


def first_review(actions: int) -> int:
    return max(_LEAST_GAP, 10 * actions)


def review(agent: State, sizes: np.ndarray) -> np.ndarray:
    """Return the factors that should be idle from now on, and set the time of the next review."""
    merging, index, steps, counters = agent.merging, agent.table.directory, agent.policy.steps[0], agent.counters[0]
    count = index.used[0]
    redrawn = redrawn_factors(merging.tries, merging.changes, sizes)
    if (redrawn != merging.redrawn).any():  # checksums leave out redrawn factors, so the old ones are void
        merging.redrawn[:], merging.outcomes[:count], merging.revisits[:] = redrawn, 0, 0
        agent.beliefs.votes[:count] = counters.repeats = counters.revisits = 0
    well_visited = steps > _MERGING_VISITS * np.count_nonzero(merging.own_visits[:count])
    counters.next_review = NEVER if well_visited else steps + max(_LEAST_GAP, steps // 8)
    candidates = redrawn | ~merging.changes.any(axis=0)
    if well_visited or candidates.all() or not candidates.any():
        return np.zeros_like(candidates)
    codes = index.states[:count] * index.strides
    evidence = Evidence(codes, merging.outcomes[:count], merging.endings[:count, 0], merging.revisits)
    return idle_factors(evidence, candidates)


def regroup(agent: State, idle: np.ndarray) -> None:
    """Merge by these factors from now on. The tables must have room for three times the states seen."""
    index, beliefs, q = agent.table.directory, agent.beliefs, agent.table.q
    states = index.states[: index.used[0]].copy()
    old, new = (rows_for_digits(Packed(index), states * ~factors) for factors in (agent.merging.idle, idle))
    known, values = beliefs.in_use[old, 0], q[old]
    was_wrong = (agent.merging.idle & ~idle).any() and agent.counters[0].next_review != NEVER

    members = _gather(agent, new)
    if was_wrong:
        _start_values_afresh(agent, new, members)
    else:
        q[new[known]] = values[known]
        np.add.at(agent.table.visits, members.grouped, agent.merging.own_visits[members.own])
    visits = agent.table.visits[members.grouped]
    beliefs.votes[members.grouped], beliefs.weight[members.grouped] = visits, fade(visits, agent.patience)
    beliefs.in_use[new[known]], beliefs.code[new, 0] = True, (states * ~idle) @ index.strides
    refresh_best(agent, new)
    agent.merging.idle[:] = idle


def refresh_best(agent: State, rows: np.ndarray) -> None:
    allowed = agent.beliefs.allowed[rows] | ~agent.beliefs.allowed[rows].any(axis=1, keepdims=True)
    agent.beliefs.best[rows, 0] = agent.table.q[rows].max(axis=1, where=allowed, initial=-np.inf)


def _gather(agent: State, new: np.ndarray) -> _Members:
    """Clear all beliefs, and give each group the effects and rewards that its members have met."""
    beliefs, merging, count = agent.beliefs, agent.merging, agent.table.directory.used[0]
    for table in (beliefs.in_use, agent.table.visits, beliefs.effect, beliefs.votes, beliefs.weight, beliefs.reward):
        table[:count] = 0
    beliefs.arrival[:count], beliefs.allowed[:count] = np.nan, False
    own = np.nonzero(merging.own_visits[: len(new)])
    grouped = new[own[0]], own[1]
    beliefs.effect[grouped], beliefs.reward[grouped] = merging.outcomes[own] >> SIZE_BITS, merging.own_reward[own]
    beliefs.allowed[grouped] = agent.has_masks
    return _Members(own, grouped)


def _start_values_afresh(agent: State, new: np.ndarray, members: _Members) -> None:
    """Values learned under a wrong merge are void, and broadcasts soon rebuild them."""
    table, untried = agent.table, agent.table.initial_value + agent.curiosity
    onward = ~agent.merging.outcomes[members.own] & ENDED
    table.q[new] = untried
    table.q[members.grouped] = agent.beliefs.reward[members.grouped] + onward * table.gamma * untried
    table.visits[members.grouped] = 1
