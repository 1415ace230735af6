"""Q-measure-learning (Wang, arXiv:2603.03523), for either store and either kind of action.

With z = (state, action), two measures on the pairs visited give q(z) = (kernel * nu)(z) / (kernel * mu)(z):

    mu <- (1 - beta)  mu + beta    at z        `shrink_mu`
    Y   = r + gamma sup q(s', .)               `form_target`
    nu <- (1 - alpha) nu + alpha Y at z        `shrink_nu`

With tied steps, alpha = beta = c / (n + c - 1) and Y is formed first, so q is an average of targets.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from sbq_torch.agents import early, health
from sbq_torch.agents.level import centred, learn_level
from sbq_torch.agents.rules import Rules
from sbq_torch.jit import inline

from . import window
from .reading import continuous_reading, finite_reading
from .state import SMALLEST_SCALE, State
from .step_sizes import TIED, needs_next_block, step_sizes

_LEAST_KEPT = 1e-50  # a step size of 1 must not leave a scale of 0


@inline
def shrink_mu(agent: State, beta: float) -> float:
    """mu <- (1 - beta) mu. Return the stored weight that adds beta."""
    agent.running[0].mu_scale *= max(1.0 - beta, _LEAST_KEPT)
    return beta / agent.running[0].mu_scale


@inline
def form_target(agent: State, reward: float, future: float) -> float:
    """Y = r + gamma sup q(s', .)"""
    target, running = reward + agent.gamma * future, agent.running[0]
    running.lowest_target = min(running.lowest_target, target)
    running.highest_target = max(running.highest_target, target)
    return target


@inline
def shrink_nu(agent: State, alpha: float) -> float:
    """nu <- (1 - alpha) nu. Return the stored weight that adds alpha."""
    agent.running[0].nu_scale *= max(1.0 - alpha, _LEAST_KEPT)
    return alpha / agent.running[0].nu_scale


def _writing(deposit: Callable[..., bool]) -> Callable[..., bool]:
    @inline
    def write(agent: State, pair: np.ndarray, mu: float, nu: float, target: float, sharpen: float) -> bool:
        """Add the weight `mu` to mu, and `nu` times `target` to nu, at a pair. Return whether there is still room."""
        atom, running, axes = agent.atom[0], agent.running[0], len(agent.query)
        atom.mu, atom.nu, atom.target, atom.sharpen = mu, nu, target, sharpen
        atom.lowest, atom.highest = running.lowest_target, running.highest_target
        agent.memo[0].fresh = 0.0
        return deposit(agent.store, pair[:axes], pair[axes:], atom)

    return write


@inline
def _finish_update(agent: State, obs: np.ndarray, reward: float, next_obs: np.ndarray, terminated: bool) -> bool:
    """Keep an early transition. Return False if the bandwidth, the step sizes, scales or level need attention."""
    taken, running, carry_on = agent.policy.steps[0], agent.running[0], True
    if early.is_sampling(agent.early, agent.policy):
        for axis in range(len(agent.place)):
            agent.early.actions[taken, axis] = agent.place[axis]
        carry_on = early.keep(agent.early, agent.policy, obs, reward, next_obs, terminated)
    in_range = min(running.mu_scale, running.nu_scale) > SMALLEST_SCALE
    return carry_on and in_range and not agent.level[0].ended and not needs_next_block(agent.steps, taken + 1)


@functools.cache
def make_rules(read: Callable[..., None], deposit: Callable[..., bool], continuous: bool) -> Rules:
    supremum, appraise, q_values, act = (continuous_reading if continuous else finite_reading)(read)
    write = _writing(deposit)
    settle = window.settling(write)

    @inline
    def update(agent: State, obs: np.ndarray, action: Any, reward: float, next_obs: np.ndarray, ended: bool) -> bool:
        estimate, greedy = appraise(agent, obs, action)
        pair, follows = window.enter(agent, obs, next_obs)
        if not (greedy and follows):
            settle(agent, 0)

        alpha, beta = step_sizes(agent.steps, agent.policy.steps[0])
        tied = agent.steps.kind == TIED
        has_room = tied or write(agent, pair, shrink_mu(agent, beta), 0.0, 0.0, 0.0)
        future = 0.0 if ended else supremum(agent, next_obs)
        gain = centred(agent.level, agent.gamma, reward, ended)
        target, weight = form_target(agent, gain, future), shrink_nu(agent, alpha)
        if agent.level[0].noisy:
            learn_level(agent.level, agent.gamma, target - estimate, ended)
        agent.atom[0].estimate = estimate
        has_room &= write(agent, pair, shrink_mu(agent, beta) if tied else 0.0, weight, target, agent.sharpen)

        window.extend_returns(agent, weight, target, future)
        settle(agent, 0 if ended else agent.window.pairs.shape[1] - 1)
        carry_on = _finish_update(agent, obs, reward, next_obs, ended)
        return health.record(agent.health, reward, target - estimate) and has_room and carry_on

    return Rules(act, update, q_values, window.end_episode, masks=True)
