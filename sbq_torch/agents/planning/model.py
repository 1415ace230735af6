"""The model, in SBQ's form: a pair's own counts, plus a kernel estimate that fades as they grow.

    P(s' | s, a) = (N(s, a, s') + beta Pk(s' | s, a)) / (N(s, a) + beta)

Part of Pk is an unknown outcome, which the two views value differently. Without a kernel, that is all of it.
"""

import math
from typing import Any

import numpy as np

from sbq_torch.jit import inline, outline
from sbq_torch.spaces.index import Index, find_digits, insert

from .fading import LEAST_BETA
from .guessing import find_novelty, guessed
from .kernel.outcomes import FEWEST_SAMPLES, MOST_SAMPLES, TOO_MANY, spread_out
from .kernel.trees import ONWARD_REWARD, STATE, predicts_allowed, reward_of, set_action
from .state import HOPEFUL, SOBER, State

_FAMILIAR = 0.1  # of the risk: a wrong rule, such as one that misses a wall, seldom leads to a state that is real


@inline
def pools(agent: State) -> bool:
    return len(agent.kernel.nodes) > 0


@inline
def charge(agent: State, backups: float) -> None:
    agent.graph.cursor[0].work += backups


@inline
def write_digits(into: np.ndarray, first: int, source: np.ndarray, start: int, count: int) -> None:
    for factor in range(count):
        into[first + factor] = source[start + factor]


@inline
def _look_up(index: Index, digits: np.ndarray, start: int) -> int:
    write_digits(index.digits, 0, digits, start, len(index.digits))
    return find_digits(index)


@outline
def unseen_values(agent: State, digits: np.ndarray, start: int) -> tuple[float, float, bool]:
    """The values of the state at `digits[start:]`, and whether they are a guess."""
    outlook = agent.outlook[0]
    if not pools(agent):
        return outlook.unknown[SOBER], outlook.unknown[HOPEFUL], False
    row = _look_up(agent.imagined, digits, start)
    if row >= 0:
        return agent.imagined_values[row, SOBER], agent.imagined_values[row, HOPEFUL], False
    sober, hopeful = guessed(agent.guess, agent.imagined.digits)
    charge(agent, 40 + 2 * len(agent.guess.parts))
    return outlook.guess_level[SOBER] + sober, outlook.guess_level[HOPEFUL] + hopeful, True


@inline
def _lead_to(agent: State, pair: Any, row: int, weight: float, sober: float, hopeful: float) -> None:
    pair.onward[SOBER] += weight * sober
    pair.onward[HOPEFUL] += weight * hopeful
    pair.mass += weight
    if agent.graph.recording:
        cursor = agent.graph.cursor[0]
        agent.graph.next_rows[cursor.entries], agent.graph.weights[cursor.entries] = row, weight
        cursor.entries += 1


@inline
def _imagine(agent: State, pair: Any, context: np.ndarray, weight: float) -> int:
    """Lead to the next state of a context. Return the number of times that it has really been reached."""
    graph, table, start = agent.graph, agent.table, STATE + len(agent.imagined.digits)
    row = _look_up(graph.directory, context, start)
    if row >= 0:
        sober, hopeful = graph.values[row, SOBER], graph.values[row, HOPEFUL]
        is_guess = not (graph.recording or table.rows[row].samples)
    else:
        sober, hopeful, is_guess = unseen_values(agent, context, start)
        if graph.recording:
            row = insert(graph.directory, row)
            graph.values[row, SOBER], graph.values[row, HOPEFUL] = sober, hopeful
    _lead_to(agent, pair, row, weight, sober, hopeful)
    pair.guessed += weight * is_guess
    return table.rows[row].arrivals if 0 <= row < table.directory.used[0] else 0


@inline
def _add_own(agent: State, pair: Any, row: int, action: int) -> float:
    """Add a pair's own outcomes, and return the sum of their rewards. One that the kernel rules out overrules it."""
    table, at, total = agent.table, agent.table.first_link[row, action], 0.0
    while at:
        link = table.links[at]
        if not link.ended:
            values = table.values[link.next_row]
            _lead_to(agent, pair, link.next_row, float(link.count), values[SOBER], values[HOPEFUL])
        if not link.chance and agent.outlook[0].seeking and pools(agent):
            pair.beta = LEAST_BETA
        total, at = total + link.count * link.reward, link.same_pair
        charge(agent, 10)
    return total


@inline
def _add_pooled(agent: State, pair: Any, count: int, visits: int) -> tuple[float, float, float, float, float]:
    """Add the outcomes in `agent.spread`. Return their weight, the sum of their rewards, the risk, doubt and blur."""
    kernel, spread, beta, agreement = agent.kernel, agent.spread, pair.beta, 0.0
    for branch in spread.branches[:count]:
        agreement += branch.chance**2
    # The mean squared error of Pk for a pair whose own chances are a Dirichlet draw of weight beta round it.
    scatter = max(1.0 - agreement, 0.0) / (1.0 + beta)
    # However sure the kernel is, the next transition may be the first exception, and that may be the goal.
    exception = agent.outlook[0].seeking / (1.0 + agent.table.link_count[0])
    weight, total, blur = beta * (1.0 - scatter), 0.0, 0.0
    risk, doubt = scatter * max(1.0 - beta, 0.0), scatter + exception / (1.0 + visits)
    ended, reward, reward_doubt, reward_blur = -1, 0.0, 0.0, 0.0
    for at in range(count):
        context, branch = spread.contexts[at], spread.branches[at]
        if context[-1] != ended or kernel.targets[ONWARD_REWARD + ended].chained:
            ended, (reward, reward_doubt, reward_blur) = context[-1], reward_of(kernel, context)
        arrivals = 0 if ended else _imagine(agent, pair, context, weight * branch.chance)
        total += weight * branch.chance * reward
        risk += branch.chance * branch.risk * (_FAMILIAR if arrivals else 1.0)
        doubt += branch.chance * (branch.doubt + reward_doubt + exception) / ((1.0 + visits) ** 2 * (1.0 + arrivals))
        blur += branch.chance * (branch.blur + reward_blur)
    charge(agent, count * (20 + spread.contexts.shape[1]) + 10 * (len(kernel.targets) + len(kernel.keys)))
    return weight, total, risk, doubt, blur


@inline
def samples_for(agent: State, row: int) -> int:
    """States that are met more often get finer samples."""
    samples, arrivals = FEWEST_SAMPLES, agent.table.rows[row].arrivals if row >= 0 else 0
    while samples < min(2 * arrivals, MOST_SAMPLES):
        samples *= 2
    return samples


@inline
def _is_allowed(agent: State, row: int, action: int) -> bool:
    if row >= 0 and agent.table.rows[row].has_mask:
        return not agent.table.forbidden[row, action]
    tried = row >= 0 and agent.table.visits[row, action] > 0
    return tried or predicts_allowed(agent.kernel, agent.spread.contexts[0])


@outline
def describe(agent: State, row: int, digits: np.ndarray, pairs: Any, first: int, stop: int, samples: int) -> None:
    """Write `pairs[first:stop]` for the state with these digits. Its row is -1 if it has not been seen."""
    table, outlook, context, exact = agent.table, agent.outlook[0], agent.spread.contexts[0], True
    write_digits(context, STATE, digits, 0, len(digits))
    if pools(agent) and outlook.seeking:
        find_novelty(agent.guess, digits)
        charge(agent, len(agent.guess.parts) * (2 + len(pairs) // 2))
    for action in range(first, stop):
        pair = pairs[action]
        set_action(agent.kernel, context, action)
        fear = agent.fears[row, action] if len(agent.fears) else 0.0
        pair.allowed = fear < math.inf and _is_allowed(agent, row, action)
        pair.mass = pair.guessed = pair.onward[SOBER] = pair.onward[HOPEFUL] = 0.0
        pair.beta = outlook.beta
        visits = table.visits[row, action] if row >= 0 and pair.allowed else 0
        surplus = table.surplus[row, action] if visits else 0.0
        own = _add_own(agent, pair, row, action) - surplus if visits else 0.0
        weight, pooled, risk, doubt, blur = 0.0, 0.0, 1.0, 1.0, 1.0
        if pair.allowed and pools(agent) and table.ever_tried[action]:
            count = spread_out(agent.kernel, agent.spread, samples, True) if exact else TOO_MANY
            if count == TOO_MANY:
                exact, count = False, spread_out(agent.kernel, agent.spread, samples, False)
                charge(agent, samples * (len(agent.kernel.targets) + 2))
            weight, pooled, risk, doubt, blur = _add_pooled(agent, pair, count, visits)
            doubt += agent.guess.novelty[action] if outlook.seeking and not visits else 0.0
        # Rewards fade by a beta of their own, since either they or the moves may be the noisy part.
        correction = surplus / (visits + outlook.reward_beta) if visits else 0.0
        for view in range(2):
            unknown = pair.beta * (doubt if view == HOPEFUL else 0.0 if visits else risk)
            total = visits + weight + unknown
            worth = outlook.unknown[view] if view == HOPEFUL or table.ever_tried[action] else outlook.floor
            pair.offset[view] = (own + pooled + unknown * worth) / total + correction
            pair.share[view] = agent.gamma / total
        sureness = math.sqrt(visits + 1.0 / (blur + 1.0 / (1.0 + outlook.beta)))
        pair.offset[HOPEFUL] += outlook.noise / sureness
        pair.pooled, pair.fear = weight, fear / sureness if pair.allowed else 0.0
        pair.ending, pair.stop = (visits + weight - pair.mass) * pair.share[HOPEFUL], agent.graph.cursor[0].entries
        charge(agent, 20)


@inline
def q_of(agent: State, pair: Any, view: int) -> float:
    restart = pair.ending * agent.outlook[0].restart if view == HOPEFUL else 0.0
    return pair.offset[view] + pair.share[view] * pair.onward[view] + restart


@inline
def caution_for(agent: State, pair: Any, view: int) -> float:
    """What to take off a pair when choosing, or the best would tend to be the one with the luckiest guesses."""
    return agent.outlook[0].caution * pair.guessed * pair.share[view] + pair.fear


@inline
def choice_value(agent: State, pair: Any, view: int) -> float:
    return q_of(agent, pair, view) - caution_for(agent, pair, view)


@inline
def store(agent: State, row: int, action: int, pair: Any) -> None:
    table = agent.table
    table.q[row, action] = choice_value(agent, pair, SOBER)
    table.hopeful_q[row, action] = choice_value(agent, pair, HOPEFUL)
    table.shares[row, action, SOBER], table.shares[row, action, HOPEFUL] = pair.share[SOBER], pair.share[HOPEFUL]
    table.pooled[row, action], table.forbidden[row, action] = pair.pooled, not pair.allowed
