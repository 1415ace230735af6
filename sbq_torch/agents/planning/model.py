"""The model, in SBQ's form: a pair's own counts, plus a kernel estimate that fades as they grow.

    P(s' | s, a) = (N(s, a, s') + beta Pk(s' | s, a)) / (N(s, a) + beta)

Part of Pk is an unknown outcome, which the two views value differently. Without a kernel, that is all of it.
"""

import math
from typing import Any

import numpy as np

from sbq_torch.jit import inline, outline
from sbq_torch.spaces.index import Index, find_digits, insert

from .guessing import guessed, novelty
from .kernel.outcomes import FEWEST_SAMPLES, MOST_SAMPLES, TOO_MANY, spread_out
from .kernel.trees import ACTION, ONWARD_REWARD, STATE, predicts_allowed, reward_of
from .state import HOPEFUL, SOBER, State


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
    ledger = agent.ledger[0]
    if not len(agent.kernel.nodes):
        return ledger.unknown[SOBER], ledger.unknown[HOPEFUL], False
    row = _look_up(agent.imagined, digits, start)
    if row >= 0:
        return agent.imagined_values[row, SOBER], agent.imagined_values[row, HOPEFUL], False
    sober, hopeful = guessed(agent.guess, agent.imagined.digits)
    agent.graph.cursor[0].work += 20 + len(agent.guess.parts)
    return ledger.guess_level[SOBER] + sober, ledger.guess_level[HOPEFUL] + hopeful, True


@inline
def _lead_to(agent: State, pair: Any, row: int, chance: float, sober: float, hopeful: float) -> None:
    pair.onward[SOBER] += chance * sober
    pair.onward[HOPEFUL] += chance * hopeful
    pair.mass += chance
    if agent.graph.recording:
        cursor = agent.graph.cursor[0]
        agent.graph.next_rows[cursor.entries], agent.graph.chances[cursor.entries] = row, chance
        cursor.entries += 1


@inline
def _imagine(agent: State, pair: Any, context: np.ndarray, chance: float) -> int:
    """Lead to the next state of a context. Return the number of times that it has really been reached."""
    graph, table, start = agent.graph, agent.table, STATE + len(agent.imagined.digits)
    row = _look_up(graph.index, context, start)
    if row >= 0:
        sober, hopeful = graph.values[row, SOBER], graph.values[row, HOPEFUL]
        is_guess = not (graph.recording or table.rows[row].samples)
    else:
        sober, hopeful, is_guess = unseen_values(agent, context, start)
        if graph.recording:
            row = insert(graph.index, row)
            graph.values[row, SOBER], graph.values[row, HOPEFUL] = sober, hopeful
    _lead_to(agent, pair, row, chance, sober, hopeful)
    pair.guessed += chance * is_guess
    return table.rows[row].arrivals if 0 <= row < table.directory.used[0] else 0


@inline
def _add_own(agent: State, pair: Any, row: int, action: int) -> float:
    """Add a pair's own outcomes, and return the sum of their rewards."""
    table, at, total = agent.table, agent.table.first_link[row, action], 0.0
    while at:
        link = table.links[at]
        if not link.ended:
            values = table.values[link.next_row]
            _lead_to(agent, pair, link.next_row, float(link.count), values[SOBER], values[HOPEFUL])
        total, at = total + link.count * link.reward, link.same_pair
        agent.graph.cursor[0].work += 5
    return total


@inline
def _add_pooled(agent: State, pair: Any, count: int, visits: int, new: float) -> tuple[float, float, float, float, float]:
    """Add the outcomes in `agent.spread`. Return their weight, the sum of their rewards, and each view's unknown."""
    spread, beta, agreement = agent.spread, agent.ledger[0].beta, 0.0
    for at in range(count):
        agreement += spread.branches[at].chance ** 2
    # Pairs in a leaf differ from it by this much, in squared error, if they are Dirichlet draws of weight beta.
    scatter = max(1.0 - agreement, 0.0) / (1.0 + beta)
    weight, total, risk, doubt = beta * (1.0 - scatter), 0.0, scatter * max(1.0 - beta, 0.0), scatter
    ended, reward, leaf_doubt, leaf_risk, leaf_blur = -1, 0.0, 0.0, 0.0, 0.0
    for at in range(count):
        context, branch = spread.contexts[at], spread.branches[at]
        if context[-1] != ended or agent.kernel.targets[ONWARD_REWARD + ended].chained:
            ended, (reward, leaf_doubt, leaf_risk, leaf_blur) = context[-1], reward_of(agent.kernel, context)
        arrivals = 0 if context[-1] else _imagine(agent, pair, context, weight * branch.chance)
        total += weight * branch.chance * reward
        new += branch.chance * (branch.blur + leaf_blur)
        risk += branch.chance * (branch.risk + agent.knobs[21] * leaf_risk)
        doubt += branch.chance * (branch.doubt + agent.knobs[12] * leaf_doubt) / ((1.0 + visits) ** 2 * (1.0 + arrivals))
    agent.graph.cursor[0].work += count * (20 + spread.contexts.shape[1]) + 10 * (len(agent.kernel.targets) + len(agent.kernel.keys))
    return weight, total, beta * risk * agent.knobs[2], beta * doubt, new


@inline
def samples_for(agent: State, row: int) -> int:
    """States that are met more often get finer samples."""
    samples, arrivals = FEWEST_SAMPLES, agent.table.rows[row].arrivals if row >= 0 else 0
    while samples < min(agent.knobs[3] * arrivals, MOST_SAMPLES):
        samples *= 2
    return samples


@inline
def _is_allowed(agent: State, row: int, action: int) -> bool:
    if row >= 0 and agent.table.rows[row].has_mask:
        return not agent.table.forbidden[row, action]
    return (row >= 0 and agent.table.visits[row, action] > 0) or predicts_allowed(agent.kernel, agent.spread.contexts[0])


@outline
def describe(agent: State, row: int, digits: np.ndarray, pairs: Any, first: int, stop: int, samples: int) -> None:
    """Write `pairs[first:stop]` for the state with these digits. Its row is -1 if it has not been seen."""
    table, ledger, context, exact = agent.table, agent.ledger[0], agent.spread.contexts[0], True
    write_digits(context, STATE, digits, 0, len(digits))
    if len(agent.kernel.nodes) and ledger.seeking and agent.knobs[13]:
        novelty(agent.guess, digits, agent.novelty, agent.knobs[14])
        agent.graph.cursor[0].work += len(agent.guess.parts) * (2 + len(pairs) // 2)
    for action in range(first, stop):
        pair, context[ACTION] = pairs[action], action
        pair.allowed, pair.mass, pair.onward[SOBER], pair.onward[HOPEFUL] = _is_allowed(agent, row, action), 0.0, 0.0, 0.0
        pair.guessed = 0.0
        visits = table.visits[row, action] if row >= 0 and pair.allowed else 0
        surplus = table.surplus[row, action] if visits else 0.0
        own = _add_own(agent, pair, row, action) - surplus if visits else 0.0
        weight, pooled, risk, doubt, blur = 0.0, 0.0, ledger.beta, ledger.beta, 1.0
        if pair.allowed and len(agent.kernel.nodes):
            count = spread_out(agent.kernel, agent.spread, samples, True) if exact else TOO_MANY
            if count == TOO_MANY:
                exact, count = False, spread_out(agent.kernel, agent.spread, samples, False)
                agent.graph.cursor[0].work += samples * len(digits) // 2
            weight, pooled, risk, doubt, blur = _add_pooled(agent, pair, count, visits, agent.knobs[25] / (1.0 + table.action_counts[action]))
            doubt += ledger.beta * agent.knobs[13] * agent.novelty[action] * (visits == 0)
        # The rewards have a beta of their own, since either they or the moves may be the noisy part.
        correction = surplus / (visits + ledger.reward_beta) if visits else 0.0
        for view in range(2):
            unknown = doubt if view == HOPEFUL else 0.0 if visits else risk
            total = visits + weight + unknown
            pair.base[view] = (own + pooled + unknown * ledger.unknown[view]) / total + correction
            pair.share[view] = agent.gamma / total
        pair.base[HOPEFUL] += ledger.noise * 1 / math.sqrt(visits + 1.0 / (blur + 1.0 / (1.0 + ledger.beta)))
        pair.ending = (visits + weight - pair.mass) * pair.share[HOPEFUL]
        pair.stop = agent.graph.cursor[0].entries
        agent.graph.cursor[0].work += 20


@inline
def q_of(agent: State, pair: Any, view: int) -> float:
    return pair.base[view] + pair.share[view] * pair.onward[view] + (view == HOPEFUL) * pair.ending * agent.ledger[0].restart


@inline
def cautious_q(agent: State, pair: Any, view: int) -> float:
    return q_of(agent, pair, view) - agent.ledger[0].caution * pair.guessed * pair.share[view]


@inline
def store(agent: State, row: int, action: int, pair: Any) -> None:
    table = agent.table
    table.q[row, action], table.hopeful_q[row, action] = cautious_q(agent, pair, SOBER), cautious_q(agent, pair, HOPEFUL)
    table.shares[row, action, SOBER], table.shares[row, action, HOPEFUL] = pair.share[SOBER], pair.share[HOPEFUL]
    table.forbidden[row, action] = not pair.allowed
