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

import numpy as np

from sbq_torch.agents.level import centred, in_units, learn_level, without_curiosity
from sbq_torch.agents.tabular.greedy import add_to_average
from sbq_torch.agents.tabular.table import count_visit, finish_update
from sbq_torch.exploration import allows, best_allowed
from sbq_torch.jit import assume, inline, outline, unsigned

from .beliefs import State, find_best, next_in_turn, rows_of, set_value, vote
from .effects import checksum, read_effect, shifted
from .idle_factors import note_outcome, outcome_of
from .trust import KINDS, focus, kernel, score

_SCORED_VISITS = 2  # later visits to a pair would only repeat its comparisons
_DOUBT = 0.9  # what a prediction's trust keeps when it is contradicted or not renewed
_NOISE_POWER = 8  # all broadcasts are scaled by the share of revisits that repeat their effect, to this power


@outline
def _learn_trust(agent: State, source: int, action: int, effect: int, reward: float, kind: int) -> None:
    """Score the kernel on those of the coming recipients that have tried the action."""
    beliefs, index, row = agent.beliefs, agent.table.directory, unsigned(agent.turn[action])
    focus(agent.trust, kind, index.states[source], agent.merging.idle)
    for _ in range(min(agent.reach, index.used[0])):
        row = next_in_turn(agent, row)
        if row != unsigned(source) and agent.table.visits[row, action]:
            theirs = beliefs.reward[row, action]
            alike = abs(theirs - reward) <= 0.5 * max(abs(theirs), abs(reward))
            score(agent.trust, kind, action, index.states[row], alike and beliefs.effect[row, action] == effect)


@inline
def _broadcast(agent: State, source: int, taken: int, effect: int, reward: float, moved: int, ended: bool) -> None:
    table, beliefs, factors = agent.table, agent.beliefs, len(agent.table.directory.digits)
    untried_value = table.initial_value + agent.curiosity
    reliability = ((agent.counters[0].repeats + 1) / (agent.counters[0].revisits + 1)) ** _NOISE_POWER
    # A pair visited often has had its say, and speaks to fewer.
    reach = min(agent.reach, table.directory.used[0]) * agent.patience / (agent.patience + table.visits[source, taken])
    row, action = unsigned(agent.turn[taken]), unsigned(taken)  # unsigned indices skip a check
    for _ in range(math.ceil(reach)):
        row = next_in_turn(agent, row)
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
            reached = shifted(agent, row, moved, factors)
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
        set_value(agent, row, action, value)
    agent.turn[action] = row


@inline
def _learn_masks(agent: State, row: int, action: int, next_row: int, terminated: bool) -> None:
    """Broadcasts bootstrap from states far from this one, so each state's mask is kept."""
    allowed, changed = agent.beliefs.allowed, False
    if not allowed[row, action]:
        allowed[row, action] = True
        find_best(agent, row)
    for other in range(0 if terminated else len(agent.policy.values)):
        changed |= allowed[next_row, other] != allows(agent.policy, other)
        allowed[next_row, other] = allows(agent.policy, other)
    if changed:
        find_best(agent, next_row)


@inline
def update(agent: State, obs: np.ndarray, action: int, paid: float, next_obs: np.ndarray, terminated: bool) -> bool:
    table, beliefs = agent.table, agent.beliefs
    reward = without_curiosity(table.level, centred(table.level, table.gamma, paid, terminated))  # it has its own
    if table.level[0].ended:  # its lift adds the rate back to every reward
        reward = paid - table.level[0].rate * (table.gamma < 1.0)
    assume(len(table.directory.digits) == len(obs))
    own, row = rows_of(agent, obs)
    next_own, next_row = rows_of(agent, next_obs)
    beliefs.arrival[next_row, 0] = reward if terminated else np.nan
    beliefs.arrival[row, 0] = np.nan
    if agent.has_masks:
        _learn_masks(agent, row, action, next_row, terminated)

    alpha = count_visit(agent, row, action)
    if table.visits[row, action] == 1:
        set_value(agent, row, action, table.q[row, action] - agent.curiosity)
    future = 0.0 if terminated else best_allowed(agent.policy, table.q[next_row])
    error = reward + table.gamma * future - table.q[row, action]
    if table.noisy:
        error = learn_level(table.level, table.gamma, error, terminated)
    set_value(agent, row, action, table.q[row, action] + alpha * error)
    if table.noisy:
        add_to_average(table, row, table.q[row])

    moved, effect = read_effect(agent, own, next_own, action, terminated)
    outcome = outcome_of(effect, in_units(table.level, reward) if table.judges else reward, terminated)
    note_outcome(agent.merging, own, next_own, action, outcome, reward)
    vote(agent, row, action, effect, reward)
    kind = (checksum(0, outcome) >> 1) % KINDS
    if table.visits[row, action] <= _SCORED_VISITS:
        _learn_trust(agent, row, action, effect, reward, kind)
    focus(agent.trust, kind, table.directory.states[row], agent.merging.idle)
    _broadcast(agent, row, action, effect, reward, moved, terminated)
    carry_on = finish_update(agent, obs, action, paid, next_obs, terminated, error)
    return carry_on and agent.policy.steps[0] + 1 < agent.counters[0].next_review
