"""Q-measure-learning (Wang, arXiv:2603.03523), for either store and either kind of action.

With z = (state, action), two measures on the pairs visited give q(z) = (kernel * nu)(z) / (kernel * mu)(z):

    mu <- (1 - beta)  mu + beta    at z
    Y   = r + gamma sup q(s', .)
    nu <- (1 - alpha) nu + alpha Y at z

With tied steps, alpha = beta = c / (n + c - 1) and Y is formed first, so q is an average of targets. Every old weight
shrinks by the same factor, so one running scale per measure stands in for rescaling them all.

Multi-step returns correct an atom afterwards: while the trajectory carries on greedily, each new TD error is added to
the last few targets, and each is written once, when it leaves the window. Otherwise the rule is one-step.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..agents import health
from ..agents.compiled import Rules
from ..exploration import Policy, acting_on, acts_at_random, largest
from ..jit import inline, outline
from ..schedules import Schedule, value_at
from ..streams import uniform
from .store import ESTIMATE, HIGHEST, LOWEST, MU, MU_WEIGHT, NEGLIGIBLE, NU, NU_WEIGHT, SHARPEN, TARGET, Sums
from .supremum import Search, height, supremum

TIED, SCHEDULED, LISTED = range(3)
MU_SCALE, NU_SCALE, LOWEST_TARGET, HIGHEST_TARGET, BOOTSTRAP, OLDEST, WAITING = range(7)  # the running figures
WEIGHT, EXTRA, DISCOUNT, PAIR = range(4)  # a row of the window; the state and the action's place start at PAIR
SMALLEST_SCALE = 1e-100
FRESH, BEST, FLAT, QUERY = range(4)  # what is remembered of the last state read


class Steps(NamedTuple):
    kind: int
    c: float
    alpha: Schedule
    beta: Schedule
    listed: np.ndarray  # [(alpha, beta)] from a user's functions, for the present block of steps


class State(NamedTuple):
    policy: Policy
    store: Any
    sums: Sums
    search: Search
    steps: Steps
    running: np.ndarray
    window: np.ndarray
    expected: np.ndarray  # the observation with which the trajectory would carry on
    early: np.ndarray  # the first transitions, while the bandwidth is being chosen
    health: np.ndarray
    mixing: np.ndarray  # the kernel between ordered actions, or empty
    action_bandwidth: np.ndarray
    action_box: np.ndarray
    gamma: float
    sharpen: float
    initial_value: float  # NaN for the default
    memo: np.ndarray  # scratch, like the rest
    values: np.ndarray
    place: np.ndarray
    atom: np.ndarray
    chosen: np.ndarray


@inline
def fallback(agent: State) -> float:
    """The value where there is no data: as given, or else the point nearest 0 in the range of the targets."""
    low, high = agent.running[LOWEST_TARGET], agent.running[HIGHEST_TARGET]
    if agent.initial_value == agent.initial_value:
        return agent.initial_value
    return min(max(0.0, low), high) if low <= high else 0.0


@inline
def units(agent: State) -> float:
    """What turns a ratio of stored weights into a value."""
    return agent.running[NU_SCALE] / agent.running[MU_SCALE]


@inline
def _step_sizes(steps: Steps, taken: int) -> tuple[float, float]:
    if steps.kind == TIED:
        return steps.c / (taken + steps.c), steps.c / (taken + steps.c)
    if steps.kind == LISTED:
        return steps.listed[taken % len(steps.listed), 0], steps.listed[taken % len(steps.listed), 1]
    return value_at(steps.alpha, taken, 1), value_at(steps.beta, taken, 1) if taken else 1.0


@inline
def _shrink(running: np.ndarray, scale: int, step: float) -> float:
    """Shrink a measure by 1 - step, and return the stored weight of a new atom."""
    running[scale] *= max(1.0 - step, 1e-50)
    return step / running[scale]


# Finite and continuous actions each have two functions. `summarise` turns the sums into the memo's best value.
# `appraise` notes an action's place, and returns its value and whether it is greedy.


@inline
def _summarise_finite(agent: State) -> None:
    weights, mixing = agent.sums.weights, agent.mixing
    for action in range(len(agent.values)):
        mu, nu = (0.0, 0.0) if len(mixing) else (weights[action, MU], weights[action, NU])
        for other in range(len(mixing)):
            mu, nu = mu + mixing[action, other] * weights[other, MU], nu + mixing[action, other] * weights[other, NU]
        agent.values[action] = nu / mu * units(agent) if mu > NEGLIGIBLE else fallback(agent)
    agent.memo[BEST] = largest(agent.values, len(agent.values))


@inline
def _appraise_finite(agent: State, action: int) -> tuple[float, bool]:
    agent.place[0] = action
    return agent.values[action], agent.values[action] == agent.memo[BEST]


@inline
def _summarise_box(agent: State) -> None:
    best, flat = supremum(agent.search, agent.sums, fallback(agent) / units(agent))
    agent.memo[BEST], agent.memo[FLAT] = best * units(agent), flat


@inline
def _appraise_box(agent: State, action: np.ndarray) -> tuple[float, bool]:
    greedy = True
    for axis in range(len(action)):
        agent.place[axis] = action[axis] / agent.action_bandwidth[axis]
        greedy &= abs(agent.place[axis] - agent.search.best[axis]) <= 0.5
    return height(agent.sums, agent.place, agent.search.slope, fallback(agent) / units(agent)) * units(agent), greedy


@functools.cache
def make_rules(read: Callable[..., None], deposit: Callable[..., bool], continuous: bool) -> Rules:
    summarise, appraise = (_summarise_box, _appraise_box) if continuous else (_summarise_finite, _appraise_finite)

    @outline
    def look(agent: State, obs: np.ndarray) -> float:
        """sup q(obs, .). `update` looks again where `act` just has, so the last answer is kept."""
        memo = agent.memo
        for axis in range(len(obs)):
            memo[FRESH] *= memo[QUERY + axis] == obs[axis]
            memo[QUERY + axis] = obs[axis]
        if not memo[FRESH]:
            read(agent.store, memo[QUERY:], agent.sums)
            summarise(agent)
            memo[FRESH] = 1.0
        return memo[BEST]

    @inline
    def write(agent: State, pair: np.ndarray, mu: float, nu: float, target: float, sharpen: float) -> bool:
        atom, axes = agent.atom, len(agent.expected)
        atom[MU_WEIGHT], atom[NU_WEIGHT], atom[TARGET], atom[SHARPEN] = mu, nu, target, sharpen
        atom[LOWEST], atom[HIGHEST] = agent.running[LOWEST_TARGET], agent.running[HIGHEST_TARGET]
        agent.memo[FRESH] = 0.0
        return deposit(agent.store, pair[:axes], pair[axes:], atom)

    @outline
    def settle(agent: State, keep: int) -> None:
        """Write the corrections of all but the newest `keep` atoms in the window."""
        running = agent.running
        while running[WAITING] > keep:
            row = agent.window[int(running[OLDEST])]
            if row[EXTRA]:
                write(agent, row[PAIR:], 0.0, row[WEIGHT], row[EXTRA], 0.0)
            running[OLDEST], running[WAITING] = (running[OLDEST] + 1) % len(agent.window), running[WAITING] - 1

    @inline
    def update(agent: State, obs: np.ndarray, action: Any, reward: float, next_obs: np.ndarray, ended: bool) -> bool:
        running, window, taken, axes = agent.running, agent.window, agent.policy.steps[0], len(obs)
        look(agent, obs)
        estimate, carries_on = appraise(agent, action)
        row = window[int(running[OLDEST] + running[WAITING]) % len(window)]
        for axis in range(axes):
            row[PAIR + axis], carries_on = obs[axis], carries_on and obs[axis] == agent.expected[axis]
            agent.expected[axis] = next_obs[axis]
        for axis in range(len(agent.place)):
            row[PAIR + axes + axis] = agent.place[axis]
        if not carries_on:
            settle(agent, 0)

        alpha, beta = _step_sizes(agent.steps, taken)
        tied, has_room = agent.steps.kind == TIED, True
        if not tied:
            has_room = write(agent, row[PAIR:], _shrink(running, MU_SCALE, beta), 0.0, 0.0, 0.0)
        future = 0.0 if ended else look(agent, next_obs)
        target = reward + agent.gamma * future
        running[LOWEST_TARGET], running[HIGHEST_TARGET] = (
            min(running[LOWEST_TARGET], target),
            max(running[HIGHEST_TARGET], target),
        )
        weight, agent.atom[ESTIMATE] = _shrink(running, NU_SCALE, alpha), estimate
        has_room &= write(
            agent, row[PAIR:], _shrink(running, MU_SCALE, beta) if tied else 0.0, weight, target, agent.sharpen
        )

        for waiting in range(int(running[WAITING])):
            earlier = window[(int(running[OLDEST]) + waiting) % len(window)]
            earlier[EXTRA] += earlier[DISCOUNT] * (target - running[BOOTSTRAP])
            earlier[DISCOUNT] *= agent.gamma
        row[WEIGHT], row[EXTRA], row[DISCOUNT], running[BOOTSTRAP] = weight, 0.0, agent.gamma, future
        running[WAITING] += 1
        settle(agent, 0 if ended else len(window) - 1)

        if taken < len(agent.early):
            kept = agent.early[taken]
            kept[0], kept[1] = reward, ended
            for axis in range(axes):
                kept[2 + axis] = next_obs[axis]
            for entry in range(len(row) - PAIR):
                kept[2 + axes + entry] = row[PAIR + entry]
            has_room &= taken & (taken + 1) != 0
        has_room &= agent.steps.kind != LISTED or (taken + 1) % len(agent.steps.listed) != 0
        in_range = min(running[MU_SCALE], running[NU_SCALE]) > SMALLEST_SCALE
        return health.record(agent.health, reward, target - estimate) and has_room and in_range

    @inline
    def q_values(agent: State, obs: np.ndarray, out: np.ndarray) -> None:
        best = look(agent, obs)
        for action in range(len(out)):
            out[action] = best if continuous else agent.values[action]

    @inline
    def act_in_box(agent: State, obs: np.ndarray, explore: bool) -> np.ndarray:
        at_random = acts_at_random(agent.policy, explore)
        if not at_random:
            look(agent, obs)
            at_random = agent.memo[FLAT] > 0
        for axis in range(len(agent.chosen)):
            low, high = agent.action_box[0, axis], agent.action_box[1, axis]
            wanted = agent.search.best[axis] * agent.action_bandwidth[axis]
            if at_random:
                wanted = low + (high - low) * uniform(agent.policy.stream if explore else agent.policy.greedy_stream)
            agent.chosen[axis] = min(max(wanted, low), high)
        return agent.chosen

    return Rules(act_in_box if continuous else acting_on(q_values), update, q_values)
