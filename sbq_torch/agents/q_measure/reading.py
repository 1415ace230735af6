"""q(z) = (kernel * nu)(z) / (kernel * mu)(z), and acting on it, for finite and for continuous actions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sbq_torch.agents.level import with_level
from sbq_torch.exploration import acting_on, best_allowed, demote, largest_where
from sbq_torch.jit import inline, outline

from .state import State, fallback, units
from .store import MU, NEGLIGIBLE, NU
from .supremum import NO_DATA, height, supremum
from .wandering import draws_afresh, finish_action


class Reading(NamedTuple):
    """Compiled functions of the agent's state.

    supremum(agent, obs): sup q(obs, .), over the actions that the policy's mask allows.
    appraise(agent, obs, action): q(obs, action), and whether the action is greedy. It leaves its place in `place`.
    """

    supremum: Callable[..., float]
    appraise: Callable[..., tuple[float, bool]]
    q_values: Callable[..., None]
    act: Callable[..., Any]


def _looking(read: Callable[..., None], summarise: Callable[[State], None]) -> Callable[[State, np.ndarray], None]:
    @outline
    def look(agent: State, obs: np.ndarray) -> None:
        """Sum both measures at a state. `update` looks again where `act` just has, so the last answer is kept."""
        memo = agent.memo[0]
        for axis in range(len(obs)):
            memo.fresh *= agent.query[axis] == obs[axis]
            agent.query[axis] = obs[axis]
        if not memo.fresh:
            read(agent.store, agent.query, agent.sums)
            summarise(agent)
            memo.fresh = 1.0

    return look


@inline
def _divide_sums(agent: State) -> None:
    weights, mixing = agent.sums.weights, agent.mixing
    for action in range(len(agent.values)):
        mu, nu = (0.0, 0.0) if len(mixing) else (weights[action, MU], weights[action, NU])
        for other in range(len(mixing)):
            mu, nu = mu + mixing[action, other] * weights[other, MU], nu + mixing[action, other] * weights[other, NU]
        agent.known[action] = mu > NEGLIGIBLE
        agent.values[action] = nu / mu * units(agent) if mu > NEGLIGIBLE else fallback(agent)


def finite_reading(read: Callable[..., None]) -> Reading:
    look = _looking(read, _divide_sums)

    @inline
    def best(agent: State, obs: np.ndarray) -> float:
        look(agent, obs)
        return best_allowed(agent.policy, agent.values)

    @inline
    def appraise(agent: State, obs: np.ndarray, action: int) -> tuple[float, bool]:
        look(agent, obs)
        agent.place[0], values = action, agent.values
        allowed = agent.window.allowed[agent.policy.env_index[0]]
        return values[action], values[action] == largest_where(values, allowed, len(values))

    @inline
    def stored(agent: State, obs: np.ndarray, out: np.ndarray) -> None:
        look(agent, obs)
        for action in range(len(out)):
            out[action] = agent.values[action]

    @inline
    def q_values(agent: State, obs: np.ndarray, out: np.ndarray) -> None:
        look(agent, obs)
        for action in range(len(out)):
            out[action] = with_level(agent.level, agent.gamma, agent.values[action])

    @inline
    def greedy_values(agent: State, obs: np.ndarray, out: np.ndarray) -> None:
        q_values(agent, obs, out)
        if agent.needs_evidence:
            demote(out, agent.known)

    return Reading(best, appraise, q_values, acting_on(stored, greedy_values))


@inline
def _search_box(agent: State) -> None:
    best, flat = supremum(agent.search, agent.sums, fallback(agent) / units(agent))
    agent.memo[0].best, agent.memo[0].is_flat = best * units(agent), flat


@inline
def _has_data(agent: State) -> bool:
    """At the best action found."""
    return height(agent.sums, agent.search.best, agent.search.slope, NO_DATA) > NO_DATA


def continuous_reading(read: Callable[..., None]) -> Reading:
    look = _looking(read, _search_box)

    @inline
    def best(agent: State, obs: np.ndarray) -> float:
        look(agent, obs)
        return agent.memo[0].best

    @inline
    def appraise(agent: State, obs: np.ndarray, action: np.ndarray) -> tuple[float, bool]:
        look(agent, obs)
        greedy = True
        for axis in range(len(action)):
            agent.place[axis] = action[axis] / agent.action_bandwidth[axis]
            reach = 0.5 / agent.action_bandwidth[axis] if agent.wandering.whole[axis] else 0.5
            greedy &= abs(agent.place[axis] - agent.search.best[axis]) <= reach
        value = height(agent.sums, agent.place, agent.search.slope, fallback(agent) / units(agent))
        return value * units(agent), greedy

    @inline
    def q_values(agent: State, obs: np.ndarray, out: np.ndarray) -> None:
        out[0] = with_level(agent.level, agent.gamma, best(agent, obs))

    @inline
    def act(agent: State, obs: np.ndarray, explore: bool) -> np.ndarray:
        at_random = draws_afresh(agent.wandering, agent.policy, explore)
        if not at_random:
            look(agent, obs)
            at_random = agent.memo[0].is_flat > 0
        if not explore and agent.needs_evidence and not _has_data(agent):
            agent.memo[0].fresh = 0.0  # the search below is not the one that learning goes by
            at_random = supremum(agent.search, agent.sums, NO_DATA)[1]
        for axis in range(len(agent.chosen)):
            agent.chosen[axis] = agent.search.best[axis] * agent.action_bandwidth[axis]
        finish_action(agent.wandering, agent.policy, explore, at_random, agent.chosen)
        return agent.chosen

    return Reading(best, appraise, q_values, act)
