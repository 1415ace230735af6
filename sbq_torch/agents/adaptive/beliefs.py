"""What AdaptiveSBQ keeps about each state and pair, and how it is looked up and kept up to date."""

from typing import Any, NamedTuple

import numpy as np

from sbq_torch.agents.tabular.table import Table
from sbq_torch.exploration import Policy, largest, largest_where
from sbq_torch.jit import inline, outline, record_type, unsigned
from sbq_torch.spaces.index import code_of, find_digits, insert, read_digits

from .idle_factors import Merging
from .trust import Trust

COUNTERS = record_type("repeats revisits next_review", np.int64)


class Beliefs(NamedTuple):
    """By row, and all but the last four by action."""

    effect: np.ndarray  # the checksum of the pair's usual or predicted effect
    votes: np.ndarray  # the majority for it among the pair's visits
    weight: np.ndarray  # w if the pair has been tried, and otherwise the trust in its prediction
    reward: np.ndarray
    allowed: np.ndarray  # on a task with masks, whether the action is known to be
    best: np.ndarray  # V
    arrival: np.ndarray  # the reward for arriving at a terminal state; NaN for other states
    code: np.ndarray  # of the state, as `code_of` gives it
    in_use: np.ndarray  # False where idle factors merge this state into another


class State(NamedTuple):
    policy: Policy
    table: Table
    beliefs: Beliefs
    trust: Trust
    merging: Merging
    counters: np.ndarray  # one record of COUNTERS
    has_masks: bool  # whether there has ever been one
    turn: np.ndarray  # per action, the row last offered its effect
    shift: np.ndarray  # scratch: (factor, change) for each factor that changed
    reach: int
    patience: float
    min_trust: float
    hope: float
    curiosity: float  # added to an untried pair's value, so that exploration is systematic until a reward is found


@inline
def _find_merged(agent: State) -> int:
    """The row that stands for the state in `index.digits`: its own, with idle factors set to 0."""
    index = agent.table.directory
    for factor in range(len(index.digits)):
        index.digits[factor] *= not agent.merging.idle[factor]
    return find_digits(index)


@inline
def appraise(agent: State, obs: np.ndarray, out: np.ndarray) -> tuple[int, float]:
    read_digits(agent.table.directory, obs)
    row = _find_merged(agent)
    known = row >= 0 and agent.beliefs.in_use[row, 0]
    for action in range(len(out)):
        out[action] = agent.table.q[row, action] if known else agent.table.initial_value
    return row if known else -1, agent.table.initial_value + agent.curiosity * known


@inline
def q_values(agent: State, obs: np.ndarray, out: np.ndarray) -> None:
    appraise(agent, obs, out)


@outline
def rows_of(agent: State, obs: np.ndarray) -> tuple[int, int]:
    """A state's own row and the one that stands for it. Either is added if it is new."""
    table = agent.table
    read_digits(table.directory, obs)
    own = find_digits(table.directory)
    own = own if own >= 0 else insert(table.directory, own)
    row = _find_merged(agent)
    row = row if row >= 0 else insert(table.directory, row)
    if not agent.beliefs.in_use[row, 0]:
        agent.beliefs.in_use[row, 0], agent.beliefs.best[row, 0] = True, table.initial_value + agent.curiosity
        agent.beliefs.code[row, 0] = code_of(table.directory, table.directory.digits)
        for action in range(table.q.shape[1]):
            table.q[row, action] = table.initial_value + agent.curiosity
    return own, row


@inline
def locate(agent: State, obs: np.ndarray) -> int:
    return rows_of(agent, obs)[1]


@inline
def fade(visits: Any, patience: float) -> Any:
    return 1.0 / (1.0 + (visits / patience) ** 2)


@inline
def vote(agent: State, row: int, action: int, effect: int, reward: float) -> None:
    """Keep the majority effect of a pair's visits (Boyer and Moore), its mean reward, and its weight w."""
    beliefs, visits = agent.beliefs, agent.table.visits[row, action]
    agrees = beliefs.effect[row, action] == effect
    if visits > 1:
        agent.counters[0].revisits += 1
        agent.counters[0].repeats += agrees
    votes = beliefs.votes[row, action] + (1 if agrees else -1)
    if votes <= 0 or visits == 1:
        beliefs.effect[row, action], votes = effect, 1
    beliefs.votes[row, action] = min(votes, visits)
    beliefs.reward[row, action] += (reward - beliefs.reward[row, action]) / visits
    weight = 0.7 ** float(visits - votes) * fade(visits, agent.patience)
    beliefs.weight[row, action] = weight if weight > 1e-6 else 0.0


@inline
def find_best(agent: State, row: int) -> None:
    values, count = agent.table.q[row], len(agent.policy.values)
    best = largest_where(values, agent.beliefs.allowed[row], count) if agent.has_masks else largest(values, count)
    agent.beliefs.best[row, 0] = best if best > -np.inf else agent.table.initial_value + agent.curiosity


@inline
def set_value(agent: State, row: int, action: int, value: float) -> None:
    q, best = agent.table.q, agent.beliefs.best
    was_best, q[row, action] = q[row, action] == best[row, 0], value
    if agent.has_masks and not agent.beliefs.allowed[row, action]:
        return
    if value >= best[row, 0]:
        best[row, 0] = value
    elif was_best:
        find_best(agent, row)


@inline
def next_in_turn(agent: State, row: int) -> int:
    """Newest first: states found late tend to lie near the goal, so values then flow the right way."""
    while True:
        row = (row if row else unsigned(agent.table.directory.used[0])) - unsigned(1)
        if agent.beliefs.in_use[row, 0]:
            return row
