"""AdaptiveSBQ: broadcast what an action did, to the states where it is trusted to do the same.

The effect of a transition (s, a, r, s') is its change of state, s' - s factor by factor, and whether it terminated.
After the usual Q-learning update, the next `reach` states seen, taken in turn, are offered that effect:

    x has tried a, and its checksum matches:    Q(x, a) += w(x, a) (R(x, a) + gamma V(x + effect) - Q(x, a))
    x has not, and k(s, x) is high enough:      Q(x, a)  = k (r + gamma V(x + effect)) + (1 - k) Q0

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
from ..jit import inline, outline, signed, unsigned
from ..packing import Packed
from ..schedules import Schedule
from ..settings import Setting
from ..state_index import SIZE, code_of, find_digits, insert, read_digits, rows_for_digits
from ..streams import scramble
from .compiled import Rules
from .idle_factors import ENDED, SIZE_BITS, Evidence, Merging, idle_factors, note_outcome, outcome_of, redrawn_factors
from .tabular import Table, TabularAgent, count_visit, finish_update
from .trust import KINDS, LEVELS, Trust, estimate, focus, kernel, score, trust_columns

_SCORED_VISITS = 2  # later visits to a pair would only repeat its comparisons
_DOUBT = 0.9  # what a prediction's trust keeps when it is contradicted or not renewed
_NOISE_POWER = 8  # all broadcasts are scaled by the share of revisits that repeat their effect, to this power
_CURIOSITY = 1e-12  # added to an untried pair's value, so that exploration is systematic until a reward is found
_MERGING_VISITS = 30  # per pair tried; after this many, no factor is merged any more
_REPEATS, _REVISITS, _NEXT_REVIEW = range(3)


class Beliefs(NamedTuple):
    """By row, and all but the last four by action."""

    effect: np.ndarray  # the checksum of the pair's usual or predicted effect
    votes: np.ndarray  # the majority for it among the pair's visits
    weight: np.ndarray  # w if the pair has been tried, and otherwise the trust in its prediction
    reward: np.ndarray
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
    counters: np.ndarray
    turn: np.ndarray  # per action, the row last offered its effect
    shift: np.ndarray  # scratch: (factor, change) for each factor that changed
    reach: int
    patience: float
    min_trust: float
    hope: float


@inline
def _find_merged(agent: State) -> int:
    """The row that stands for the state in `index.digits`: its own, with idle factors set to 0."""
    index = agent.table.directory
    for factor in range(len(index.digits)):
        index.digits[factor] *= not agent.merging.idle[factor]
    return find_digits(index)


@inline
def q_values(agent: State, obs: np.ndarray, out: np.ndarray) -> None:
    read_digits(agent.table.directory, obs)
    row = _find_merged(agent)
    known = row >= 0 and agent.beliefs.in_use[row, 0]
    for action in range(len(out)):
        out[action] = agent.table.q[row, action] if known else agent.table.initial_value


@outline
def _rows(agent: State, obs: np.ndarray) -> tuple[int, int]:
    """A state's own row and the one that stands for it. Either is added if it is new."""
    table = agent.table
    read_digits(table.directory, obs)
    own = find_digits(table.directory)
    own = own if own >= 0 else insert(table.directory, own)
    row = _find_merged(agent)
    row = row if row >= 0 else insert(table.directory, row)
    if not agent.beliefs.in_use[row, 0]:
        agent.beliefs.in_use[row, 0], agent.beliefs.best[row, 0] = True, table.initial_value + _CURIOSITY
        agent.beliefs.code[row, 0] = code_of(table.directory, table.directory.digits)
        for action in range(table.q.shape[1]):
            table.q[row, action] = table.initial_value + _CURIOSITY
    return own, row


@inline
def locate(agent: State, obs: np.ndarray) -> int:
    return _rows(agent, obs)[1]


@inline
def _checksum(first: int, second: int) -> int:
    """A hash from 1 to 2**31 - 1."""
    return signed(scramble(unsigned(first << 31) + unsigned(second)) >> unsigned(33)) | 1


@inline
def _read_effect(agent: State, own: int, next_own: int, action: int, terminated: bool) -> tuple[int, int]:
    """Fill in `shift`, and return its length and the effect's checksum."""
    index, merging = agent.table.directory, agent.merging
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
def _next_in_turn(agent: State, row: int) -> int:
    """Newest first: states found late tend to lie near the goal, so values then flow the right way."""
    while True:
        row = (row if row else unsigned(agent.table.directory.used[0])) - unsigned(1)
        if agent.beliefs.in_use[row, 0]:
            return row


@outline
def _learn_trust(agent: State, source: int, action: int, effect: int, reward: float, kind: int) -> None:
    """Score the kernel on those of the coming recipients that have tried the action."""
    beliefs, index, row = agent.beliefs, agent.table.directory, unsigned(agent.turn[action])
    focus(agent.trust, kind, index.states[source], agent.merging.idle)
    for _ in range(min(agent.reach, index.used[0])):
        row = _next_in_turn(agent, row)
        if row != unsigned(source) and agent.table.visits[row, action]:
            theirs = beliefs.reward[row, action]
            alike = abs(theirs - reward) <= 0.5 * max(abs(theirs), abs(reward))
            score(agent.trust, kind, action, index.states[row], alike and beliefs.effect[row, action] == effect)


@inline
def _shifted(agent: State, row: int, moved: int, factors: int) -> int:
    """The row of x + effect, or a negative number."""
    index, code = agent.table.directory, agent.beliefs.code[row, 0]
    for factor in range(0 if index.direct else factors):
        index.digits[factor] = index.states[row, factor]
    for entry in range(unsigned(moved)):
        factor, change = unsigned(agent.shift[entry, 0]), agent.shift[entry, 1]
        size = index.factors[factor, SIZE]
        change -= size if index.states[row, factor] + change >= size else 0
        code += change * index.strides[factor]
        if not index.direct:
            index.digits[factor] += change
    return index.slots[unsigned(code)] - 1 if index.direct else find_digits(index)


@inline
def _broadcast(agent: State, source: int, taken: int, effect: int, reward: float, moved: int, ended: bool) -> None:
    table, beliefs, factors = agent.table, agent.beliefs, len(agent.table.directory.digits)
    untried_value = table.initial_value + _CURIOSITY
    reliability = ((agent.counters[_REPEATS] + 1) / (agent.counters[_REVISITS] + 1)) ** _NOISE_POWER
    # A pair visited often has had its say, and speaks to fewer.
    reach = min(agent.reach, table.directory.used[0]) * agent.patience / (agent.patience + table.visits[source, taken])
    row, action = unsigned(agent.turn[taken]), unsigned(taken)  # unsigned indices skip a check
    for _ in range(math.ceil(reach)):
        row = _next_in_turn(agent, row)
        tried, weight = table.visits[row, action] > 0, beliefs.weight[row, action]
        matches = beliefs.effect[row, action] == effect
        if tried:
            if not matches or ended or row == unsigned(source) or weight == 0.0:
                continue
        else:
            chance = kernel(agent.trust, table.directory.states[row], factors)
            if not matches and chance <= max(weight, agent.min_trust):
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
            doubt = 1.0 - weight if target >= untried_value else (1.0 - weight) ** agent.hope
            value = target + doubt * (untried_value - target)
        _set_value(agent, row, action, value)
    agent.turn[action] = row


@inline
def update(agent: State, obs: np.ndarray, action: int, reward: float, next_obs: np.ndarray, terminated: bool) -> bool:
    table, beliefs, steps = agent.table, agent.beliefs, agent.policy.steps[0]
    assume(len(table.directory.digits) == len(obs))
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
    note_outcome(agent.merging, own, next_own, action, outcome, reward)
    _vote(agent, row, action, effect, reward)
    kind = (_checksum(0, outcome) >> 1) % KINDS
    if table.visits[row, action] <= _SCORED_VISITS:
        _learn_trust(agent, row, action, effect, reward, kind)
    focus(agent.trust, kind, table.directory.states[row], agent.merging.idle)
    _broadcast(agent, row, action, effect, reward, moved, terminated)
    return finish_update(table, reward, error) and steps + 1 < agent.counters[_NEXT_REVIEW]


class AdaptiveSBQ(TabularAgent):
    """SBQ with a kernel that it learns from its own transitions.

    reach: the states offered each transition's effect. Time per step grows with it; 0 leaves Q-learning.
    patience: the visits after which a pair takes half as much from a broadcast.
    min_trust: below this, an effect is not assumed for a pair that has not been tried. 1 never assumes one.
    hope: a prediction below the initial value counts 1 - (1 - trust) ** hope. So 0 ignores bad news.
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
        self.add_table("code", dtype=np.int64, columns=1)
        self.add_table("best", columns=1)
        self.add_table("arrival", math.nan, columns=1)
        self.add_table("in_use", dtype=bool, columns=1)
        actions, factors = self.actions.count, self.axes.size
        self.add_buffer("trust_counts", np.zeros((KINDS, trust_columns(self.factors.sizes)[-1], 2)))
        self.add_buffer("trust_by_action", np.zeros((actions, factors, 2)))
        counted: dict[str, Any] = {"tries": actions, "changes": (actions, factors), "revisits": (2, 2), "turn": actions}
        for name, shape in counted.items():
            self.add_buffer(name, np.zeros(shape, dtype=np.int64))
        self.add_buffer("counters", np.array([0, 0, max(50, 10 * actions) if self.merge_idle else 2**62]))
        self.add_buffer("idle", np.zeros(factors, dtype=bool))
        self.add_buffer("redrawn", np.zeros(factors, dtype=bool))

    @property
    def trust(self) -> torch.Tensor:
        """[actions, factors]: the chance that an action has the same effect in a state that differs in that factor."""
        held, compared = self.trust_by_action.unbind(dim=-1)
        return torch.where(self.idle, 1.0, estimate(held, compared, 0.5)).to(self.output)

    def _views(self, kind: Any) -> Any:
        return kind(*(self.get_buffer(name).numpy() for name in kind._fields))

    def compiled_state(self) -> State:
        names = ("trust_counts", "trust_by_action", "counters", "turn")
        counts, by_action, counters, turn = (self.get_buffer(name).numpy() for name in names)
        columns = trust_columns(self.factors.sizes)
        trust = Trust(counts, by_action, columns, np.array(self.factors.sizes) <= LEVELS, np.ones(columns[-1]))
        shift = np.zeros((self.axes.size, 2), dtype=np.int64)
        parts = (self.policy, self.table(), self._views(Beliefs), trust, self._views(Merging))
        return State(*parts, counters, turn, shift, self.reach, self.patience, self.min_trust, self.hope)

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
            self._regroup(idle, keep_values=bool(well_visited) or not (merging.idle & ~idle).any())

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
        tables.code[new, 0], self.idle.numpy()[:] = (states * ~idle) @ self.index.strides, idle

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
