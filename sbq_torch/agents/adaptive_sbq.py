"""AdaptiveSBQ: broadcast what an action did, to the states where it is trusted to do the same.

The effect of a transition (s, a, r, s') is its change of state, s' - s factor by factor, and whether it terminated.
After the usual Q-learning update, the next `reach` states seen, taken in turn, are offered that effect:

    x has tried a, and its checksum of the effect matches:   Q(x, a) += w(x, a) (R(x, a) + gamma V(x + effect) - Q(x, a))
    x has not tried a, and trust k(s, x) is high enough:     Q(x, a)  = k (r + gamma V(x + effect)) + (1 - k) Q0

R is a pair's mean reward and Q0 the initial value. The weight w fades with the pair's visits, and geometrically with
those that contradict its checksum, so that Q-learning takes over. The kernel k(s, x) is a product of one trust per
factor on which s and x differ, learned for each effect from whether it held at the states that have tried it.
No next state is stored: a checksum can confirm an effect that has just happened, but cannot produce one.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space

from ..errors import flag, number, whole
from ..exploration import Policy, acting_on, largest
from ..intrinsics import assume
from ..jit import inline, outline
from ..packing import Packed
from ..schedules import Schedule
from ..settings import Setting
from ..state_index import SIZE, find_digits, insert, read_digits, rows_for_digits
from ..streams import scramble
from .compiled import Rules
from .idle_factors import (
    AS_ONGOING,
    AS_TERMINAL,
    ENDED,
    SIZE_BITS,
    Evidence,
    idle_factors,
    note_revisit,
    outcome_of,
    redrawn_factors,
)
from .tabular import Table, TabularAgent, count_visit, finish_update

_KINDS = 1024  # of effect, by hash, each with its own trusts
_LEVELS = 32  # of a factor that get a trust each; further ones share
_PRIOR = 2.0  # the weight, in comparisons, of a factor's trust behind a level's, and of 1/2 behind a factor's
_SCORED_VISITS = 2  # later visits to a pair would only repeat its comparisons
_DOUBT = 0.9  # what a prediction's trust keeps when it is contradicted or not renewed
_NOISE_POWER = 8  # all broadcasts are scaled by the share of revisits that repeat their effect, to this power
_CURIOSITY = 1e-12  # added to an untried pair's value, so that exploration is systematic until a reward is found
_MERGING_VISITS = 30  # per pair tried; after this many, no factor is merged any more
_MAX_OWN_VISITS = 2**20
_HELD, _COMPARED = range(2)
_REPEATS, _REVISITS, _NEXT_REVIEW = range(3)


class Beliefs(NamedTuple):
    """By row, and all but the last three by action."""

    effect: np.ndarray  # the checksum of the pair's usual or predicted effect
    votes: np.ndarray  # the majority for it among the pair's visits
    weight: np.ndarray  # w if the pair has been tried, and otherwise the trust in its prediction
    reward: np.ndarray
    best: np.ndarray  # V
    arrival: np.ndarray  # the reward for arriving at a terminal state; NaN for other states
    in_use: np.ndarray  # False where idle factors merge this state into another


class Trust(NamedTuple):
    counts: np.ndarray  # [kind of effect, column, (held, compared)]: per factor, its levels and then their total
    by_action: np.ndarray  # [action, factor, (held, compared)], for display
    columns: np.ndarray  # each factor's first
    now: np.ndarray  # scratch: the trust for each column, for the effect being broadcast
    threshold: float
    hope: float


class Merging(NamedTuple):
    idle: np.ndarray
    redrawn: np.ndarray
    tries: np.ndarray
    changes: np.ndarray
    outcomes: np.ndarray  # these four are kept for each state itself, merged or not
    endings: np.ndarray
    own_visits: np.ndarray
    own_reward: np.ndarray
    revisits: np.ndarray


class State(NamedTuple):
    policy: Policy
    table: Table
    beliefs: Beliefs
    trust: Trust
    merging: Merging
    counters: np.ndarray
    turn: np.ndarray  # per action, the row last offered its effect
    shift: np.ndarray  # scratch: (factor, change) for each factor that changed
    reach: int
    patience: float


@inline
def _find_merged(agent: State) -> int:
    """The row that stands for the state in `index.digits`: its own, with idle factors set to 0."""
    index = agent.table.index
    for factor in range(len(index.digits)):
        index.digits[factor] *= not agent.merging.idle[factor]
    return find_digits(index)


@inline
def q_values(agent: State, obs: np.ndarray, out: np.ndarray) -> None:
    read_digits(agent.table.index, obs)
    row = _find_merged(agent)
    known = row >= 0 and agent.beliefs.in_use[row, 0]
    for action in range(len(out)):
        out[action] = agent.table.q[row, action] if known else agent.table.initial_value


@outline
def _rows(agent: State, obs: np.ndarray) -> tuple[int, int]:
    """A state's own row and the one that stands for it. Either is added if it is new."""
    table = agent.table
    read_digits(table.index, obs)
    own = find_digits(table.index)
    own = own if own >= 0 else insert(table.index, own)
    row = _find_merged(agent)
    row = row if row >= 0 else insert(table.index, row)
    if not agent.beliefs.in_use[row, 0]:
        agent.beliefs.in_use[row, 0], agent.beliefs.best[row, 0] = True, table.initial_value + _CURIOSITY
        for action in range(table.q.shape[1]):
            table.q[row, action] = table.initial_value + _CURIOSITY
    return own, row


@inline
def locate(agent: State, obs: np.ndarray) -> int:
    return _rows(agent, obs)[1]


@inline
def _checksum(first: int, second: int) -> int:
    """A hash from 1 to 2**31 - 1."""
    return np.int64(scramble(np.uint64(first << 31) + np.uint64(second)) >> np.uint64(33)) | 1


@inline
def _read_effect(agent: State, own: int, next_own: int, action: int, terminated: bool) -> tuple[int, int]:
    """Fill in `shift`, and return its length and the effect's checksum."""
    index, merging = agent.table.index, agent.merging
    moved, effect = 0, _checksum(action, terminated)
    merging.tries[action] += 1
    for factor in range(len(index.digits)):
        change = index.states[next_own, factor] - index.states[own, factor]
        if change:
            change += index.factors[factor, SIZE] if change < 0 else 0
            merging.changes[action, factor] += 1
            if not merging.idle[factor]:
                agent.shift[moved, 0], agent.shift[moved, 1] = factor, change
                moved += 1
            if not merging.redrawn[factor]:
                effect = _checksum(_checksum(effect, factor), change)
                if merging.idle[factor]:
                    agent.counters[_NEXT_REVIEW] = 0  # it was idle only for never having changed
    return moved, effect


@inline
def _note_outcome(merging: Merging, own: int, action: int, outcome: int, reward: float) -> None:
    earlier = merging.outcomes[own, action]
    if earlier:
        note_revisit(merging.revisits, earlier, outcome)
    merging.outcomes[own, action] = outcome
    merging.own_visits[own, action] = min(merging.own_visits[own, action] + 1, _MAX_OWN_VISITS)
    merging.own_reward[own, action] += (reward - merging.own_reward[own, action]) / merging.own_visits[own, action]


@inline
def fade(visits: Any, patience: float) -> Any:
    return 1.0 / (1.0 + (visits / patience) ** 2)


@inline
def _vote(agent: State, row: int, action: int, effect: int, reward: float) -> None:
    """Keep the majority effect of a pair's visits (Boyer and Moore), its mean reward, and its weight w."""
    beliefs, visits = agent.beliefs, agent.table.visits[row, action]
    agrees = beliefs.effect[row, action] == effect
    if visits > 1:
        agent.counters[_REVISITS] += 1
        agent.counters[_REPEATS] += agrees
    votes = beliefs.votes[row, action] + (1 if agrees else -1)
    if votes <= 0 or visits == 1:
        beliefs.effect[row, action], votes = effect, 1
    beliefs.votes[row, action] = min(votes, visits)
    beliefs.reward[row, action] += (reward - beliefs.reward[row, action]) / visits
    weight = 0.7 ** float(visits - votes) * fade(visits, agent.patience)
    beliefs.weight[row, action] = weight if weight > 1e-6 else 0.0


@inline
def _set_value(agent: State, row: int, action: int, value: float) -> None:
    q, best = agent.table.q, agent.beliefs.best
    was_best, q[row, action] = q[row, action] == best[row, 0], value
    if value >= best[row, 0]:
        best[row, 0] = value
    elif was_best:
        best[row, 0] = largest(q[row], len(agent.policy.values))


@inline
def _column(agent: State, row: int, factor: int) -> int:
    return agent.trust.columns[factor] + (agent.table.index.states[row, factor] & (_LEVELS - 1))


@inline
def _read_trust(agent: State, kind: int, source: int) -> None:
    trust, counts = agent.trust, agent.trust.counts
    for factor in range(len(trust.columns) - 1):
        total = trust.columns[factor + 1] - 1
        prior = _PRIOR * (counts[kind, total, _HELD] + _PRIOR / 2) / (counts[kind, total, _COMPARED] + _PRIOR)
        for column in range(trust.columns[factor], total):
            trust.now[column] = (counts[kind, column, _HELD] + prior) / (counts[kind, column, _COMPARED] + _PRIOR)
        if agent.table.index.factors[factor, SIZE] <= _LEVELS or agent.merging.idle[factor]:
            trust.now[_column(agent, source, factor)] = 1.0


@inline
def kernel(agent: State, row: int, factors: int) -> float:
    """k(s, x): the chance that the effect last read holds at this row."""
    chance = 1.0
    for factor in range(factors):
        chance *= agent.trust.now[np.uint64(_column(agent, row, factor))]
    return chance


@inline
def _next_in_turn(agent: State, row: int) -> int:
    """Newest first: states found late tend to lie near the goal, so values then flow the right way."""
    while True:
        row = row - 1 if row > 0 else agent.table.index.count[0] - 1
        if agent.beliefs.in_use[row, 0]:
            return row


@outline
def _score(agent: State, source: int, action: int, effect: int, reward: float, kind: int) -> None:
    """Learn the trusts from the recipients that have tried the action.

    Each differing factor is taken to spoil the effect independently, so a failure is shared out by the chance that
    each was to blame (one online EM step of a noisy-AND model).
    """
    trust, beliefs, factors = agent.trust, agent.beliefs, len(agent.merging.idle)
    _read_trust(agent, kind, source)
    row = agent.turn[action]
    for _ in range(min(agent.reach, agent.table.index.count[0])):
        row = _next_in_turn(agent, row)
        if row == source or not agent.table.visits[row, action]:
            continue
        theirs, chance = beliefs.reward[row, action], kernel(agent, row, factors)
        held = beliefs.effect[row, action] == effect and abs(theirs - reward) <= 0.5 * max(abs(theirs), abs(reward))
        for factor in range(factors):
            column = _column(agent, row, factor)
            if trust.now[column] < 1.0:
                innocent = 1.0 if held else (trust.now[column] - chance) / (1.0 - chance)
                for at in (column, trust.columns[factor + 1] - 1):
                    trust.counts[kind, at, _HELD] += innocent
                    trust.counts[kind, at, _COMPARED] += 1.0
                trust.by_action[action, factor, _HELD] += innocent
                trust.by_action[action, factor, _COMPARED] += 1.0


@inline
def _shifted(agent: State, row: int, moved: int, factors: int) -> int:
    """The row of x + effect, or a negative number."""
    index = agent.table.index
    for factor in range(factors):
        index.digits[factor] = index.states[row, factor]
    for entry in range(moved):
        factor = np.uint64(agent.shift[entry, 0])
        digit, size = index.digits[factor] + agent.shift[entry, 1], index.factors[factor, SIZE]
        index.digits[factor] = digit - size if digit >= size else digit
    return find_digits(index)


@inline
def _broadcast(agent: State, source: int, action: int, effect: int, reward: float, moved: int, ended: bool) -> None:
    table, beliefs, factors = agent.table, agent.beliefs, len(agent.table.index.digits)
    untried_value = table.initial_value + _CURIOSITY
    reliability = ((agent.counters[_REPEATS] + 1) / (agent.counters[_REVISITS] + 1)) ** _NOISE_POWER
    # A pair visited often has had its say, and speaks to fewer.
    reach = min(agent.reach, table.index.count[0]) * agent.patience / (agent.patience + table.visits[source, action])
    row = agent.turn[action]
    for _ in range(int(math.ceil(reach))):
        row = _next_in_turn(agent, row)
        tried, weight = table.visits[row, action] > 0, beliefs.weight[row, action]
        matches = beliefs.effect[row, action] == effect
        if tried:
            if not matches or ended or row == source or weight == 0.0:
                continue
        else:
            chance = kernel(agent, row, factors)
            if not matches and chance <= max(weight, agent.trust.threshold):
                beliefs.weight[row, action] = weight * (1.0 - (1.0 - _DOUBT) * chance)
                continue
            weight = max(chance, _DOUBT * weight) if matches else chance
            beliefs.effect[row, action], beliefs.weight[row, action] = effect, weight

        target = beliefs.reward[row, action] if tried else reward
        if not ended:
            reached = _shifted(agent, row, moved, factors)
            if reached < 0 or not beliefs.in_use[reached, 0]:
                target += table.gamma * untried_value
            elif tried or math.isnan(beliefs.arrival[reached, 0]):
                target += table.gamma * beliefs.best[reached, 0]
            else:
                target = beliefs.arrival[reached, 0]
        if tried:
            value = table.q[row, action] + weight * reliability * (target - table.q[row, action])
        else:
            # Bad news is discounted more, since a pair that is never tried is never corrected.
            doubt = 1.0 - weight if target >= untried_value else (1.0 - weight) ** agent.trust.hope
            value = target + doubt * (untried_value - target)
        _set_value(agent, row, action, value)
    agent.turn[action] = row


@inline
def update(agent: State, obs: np.ndarray, action: int, reward: float, next_obs: np.ndarray, terminated: bool) -> bool:
    table, beliefs, steps = agent.table, agent.beliefs, agent.policy.steps[0]
    assume(len(table.index.digits) == len(obs))
    own, row = _rows(agent, obs)
    next_own, next_row = _rows(agent, next_obs)
    beliefs.arrival[next_row, 0] = reward if terminated else np.nan
    beliefs.arrival[row, 0] = np.nan

    alpha = count_visit(table, steps, row, action)
    if table.visits[row, action] == 1:
        _set_value(agent, row, action, table.q[row, action] - _CURIOSITY)
    future = 0.0 if terminated else largest(table.q[next_row], len(agent.policy.values))
    error = reward + table.gamma * future - table.q[row, action]
    _set_value(agent, row, action, table.q[row, action] + alpha * error)

    moved, effect = _read_effect(agent, own, next_own, action, terminated)
    outcome = outcome_of(effect, reward, terminated)
    _note_outcome(agent.merging, own, action, outcome, reward)
    agent.merging.endings[own, 0] |= AS_ONGOING
    agent.merging.endings[next_own, 0] |= AS_TERMINAL if terminated else AS_ONGOING
    _vote(agent, row, action, effect, reward)
    kind = (_checksum(0, outcome) >> 1) % _KINDS
    if table.visits[row, action] <= _SCORED_VISITS:
        _score(agent, row, action, effect, reward, kind)
    _read_trust(agent, kind, row)
    _broadcast(agent, row, action, effect, reward, moved, terminated)
    return finish_update(table, reward, error) and steps + 1 < agent.counters[_NEXT_REVIEW]


class AdaptiveSBQ(TabularAgent):
    """SBQ with a kernel that it learns from its own transitions.

    reach: the states offered each transition's effect. Time per step grows with it; 0 leaves Q-learning.
    patience: the visits after which a pair takes half as much from a broadcast.
    min_trust: below this, an effect is not assumed for a pair that has not been tried. 1 never assumes one.
    hope: a prediction below the initial value counts 1 - (1 - trust) ** hope. 0 ignores bad news, 1 takes it at face value.
    merge_idle: treat states as one while they differ only in factors that seem to affect nothing.
    """

    rules = Rules(acting_on(q_values), update, q_values)
    locate = staticmethod(locate)
    reach = Setting(whole, 0, 10**6)
    patience = Setting(number, 0, above=True)
    min_trust = Setting(number, 0, 1)
    hope = Setting(number, 0, 1)
    merge_idle = Setting(flag, fixed=True)
    idle: torch.Tensor
    trust_by_action: torch.Tensor

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        gamma: float = 0.95,
        epsilon: float | str | Schedule = 0.05,
        reach: int = 96,
        patience: float = 100.0,
        min_trust: float = 0.8,
        hope: float = 0.2,
        merge_idle: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__(observation_space, action_space, gamma=gamma, epsilon=epsilon, **settings)
        self.reach, self.patience, self.min_trust = reach, patience, min_trust
        self.hope, self.merge_idle = hope, merge_idle
        for name in ("effect", "votes", "own_visits"):
            self.add_table(name, dtype=np.int32)
        for name in ("weight", "reward", "own_reward"):
            self.add_table(name)
        self.add_table("outcomes", dtype=np.int64)
        self.add_table("endings", dtype=np.int8, columns=1)
        self.add_table("best", columns=1)
        self.add_table("arrival", math.nan, columns=1)
        self.add_table("in_use", dtype=bool, columns=1)
        actions, factors = self.actions.count, self.axes.size
        self._columns = np.cumsum([0, *(min(size, _LEVELS) + 1 for size in self.factors.sizes)])
        self.add_buffer("trust_counts", np.zeros((_KINDS, self._columns[-1], 2)))
        self.add_buffer("trust_by_action", np.zeros((actions, factors, 2)))
        for name, shape in {
            "tries": actions,
            "changes": (actions, factors),
            "revisits": (2, 2),
            "turn": actions,
        }.items():
            self.add_buffer(name, np.zeros(shape, dtype=np.int64))
        self.add_buffer("counters", np.array([0, 0, max(50, 10 * actions) if self.merge_idle else 2**62]))
        self.add_buffer("idle", np.zeros(factors, dtype=bool))
        self.add_buffer("redrawn", np.zeros(factors, dtype=bool))

    @property
    def trust(self) -> torch.Tensor:
        """[actions, factors]: the chance that an action has the same effect in a state that differs in that factor."""
        held, compared = self.trust_by_action.unbind(dim=-1)
        return torch.where(self.idle, 1.0, (held + _PRIOR / 2) / (compared + _PRIOR)).to(self.output)

    def _views(self, kind: Any) -> Any:
        return kind(*(self.get_buffer(name).numpy() for name in kind._fields))

    def compiled_state(self) -> State:
        counts, by_action, counters, turn = (
            self.get_buffer(name).numpy() for name in ("trust_counts", "trust_by_action", "counters", "turn")
        )
        trust = Trust(counts, by_action, self._columns, np.ones(self._columns[-1]), self.min_trust, self.hope)
        shift = np.zeros((self.axes.size, 2), dtype=np.int64)
        parts = (self.policy, self.table(), self._views(Beliefs), trust, self._views(Merging))
        return State(*parts, counters, turn, shift, self.reach, self.patience)

    def attend(self) -> None:
        super().attend()
        counters = self.bound.state.value.counters
        if self.steps >= counters[_NEXT_REVIEW]:
            counters[_NEXT_REVIEW] = self.steps + max(50, self.steps // 8)
            self._review_factors()

    def _review_factors(self) -> None:
        merging, count = self._views(Merging), len(self.seen)
        redrawn = redrawn_factors(merging.tries, merging.changes, np.array(self.factors.sizes))
        if (redrawn != merging.redrawn).any():  # checksums leave out redrawn factors, so the old ones are void
            merging.redrawn[:], merging.outcomes[:count], merging.revisits[:] = redrawn, 0, 0
            self.tables.votes[:count] = self.bound.state.value.counters[:_NEXT_REVIEW] = 0
        idle = redrawn | ~merging.changes.any(axis=0)
        well_visited = self.steps > _MERGING_VISITS * np.count_nonzero(merging.own_visits[:count])
        if well_visited or idle.all():
            idle[:] = False
        if idle.any():
            codes = self.seen.numpy() * self.index.strides
            idle = idle_factors(
                Evidence(codes, merging.outcomes[:count], merging.endings[:count, 0], merging.revisits), idle
            )
        if (idle != merging.idle).any():
            self._regroup(idle, keep_values=well_visited or not (merging.idle & ~idle).any())

    def _regroup(self, idle: np.ndarray, keep_values: bool) -> None:
        """Merge by these factors from now on. Each group's beliefs are rebuilt from its members' own visits."""
        states = self.seen.numpy().copy()
        self.reserve(2 * len(states))
        tables, index = self.tables, Packed(self.index)
        old, new = rows_for_digits(index, states * ~self.idle.numpy()), rows_for_digits(index, states * ~idle)
        known, values = tables.in_use[old, 0], tables.q[old]
        for name in ("in_use", "visits", "effect", "votes", "weight", "reward", "arrival"):
            vars(tables)[name][: len(self.seen)] = self._fills[name]

        own = np.nonzero(tables.own_visits[: len(states)])
        pairs, outcomes = (new[own[0]], own[1]), tables.outcomes[own]
        tables.effect[pairs], tables.reward[pairs] = outcomes >> SIZE_BITS, tables.own_reward[own]
        if keep_values:
            tables.q[new[known]] = values[known]
            np.add.at(tables.visits, pairs, tables.own_visits[own])
        else:  # values learned under a wrong merge are void, and broadcasts soon rebuild them
            tables.q[new] = self.initial_value + _CURIOSITY
            onward = ~outcomes & ENDED
            tables.q[pairs] = tables.reward[pairs] + onward * self.gamma * (self.initial_value + _CURIOSITY)
            tables.visits[pairs] = 1
        tables.votes[pairs], tables.weight[pairs] = tables.visits[pairs], fade(tables.visits[pairs], self.patience)
        tables.in_use[new[known]], tables.best[new, 0] = True, tables.q[new].max(axis=1)
        self.idle.numpy()[:] = idle

    def diagnostics(self) -> dict[str, float]:
        means = self.trust.mean(dim=0)[:32].tolist()
        trusts = {f"trust/factor_{factor}": mean for factor, mean in enumerate(means)}
        return super().diagnostics() | trusts | {"train/idle_factors": int(self.idle.sum())}

    def heat_maps(self) -> dict[str, torch.Tensor]:
        return {"trust/action_by_factor": self.trust}

    @classmethod
    def search_space(cls, trial: Any) -> dict[str, Any]:
        return super().search_space(trial) | {
            "patience": trial.suggest_float("patience", 3, 300, log=True),
            "min_trust": trial.suggest_float("min_trust", 0.5, 1),
            "hope": trial.suggest_float("hope", 0, 1),
        }
