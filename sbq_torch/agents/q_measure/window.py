"""Multi-step returns, as corrections to atoms that have already been added.

While an episode carries on greedily, each new TD error is added to its last few targets. Each correction is written
once, when its atom leaves the window. So any other transition is learned in one step, and off-policy data stays valid.
"""

from collections.abc import Callable

import numpy as np

from sbq_torch.exploration import allows
from sbq_torch.jit import inline, outline

from .state import State


@inline
def enter(agent: State, obs: np.ndarray, next_obs: np.ndarray) -> tuple[np.ndarray, bool]:
    """Put the pair (obs, `agent.place`) into the next slot. Return it, and whether it follows on from the last."""
    window, env = agent.window, agent.policy.env_index[0]
    trail, expected, follows = window.trails[env, 0], window.expected[env], True
    pair = window.pairs[env, int(trail.oldest + trail.waiting) % window.pairs.shape[1]]
    for axis in range(len(obs)):
        follows &= obs[axis] == expected[axis]  # the rows given to `fit` need not be one trajectory
        pair[axis], expected[axis] = obs[axis], next_obs[axis]
    for axis in range(len(agent.place)):
        pair[len(obs) + axis] = agent.place[axis]
    for action in range(len(agent.values)):
        window.allowed[env, action] = allows(agent.policy, action)
    return pair, follows


@inline
def extend_returns(agent: State, weight: float, target: float, future: float) -> None:
    """Pass the newest atom's TD error back to those waiting, and have it wait in its turn."""
    trail, ring = agent.window.trails[agent.policy.env_index[0], 0], agent.window.pending[agent.policy.env_index[0]]
    for waiting in range(int(trail.waiting)):
        earlier = ring[(int(trail.oldest) + waiting) % len(ring), 0]
        earlier.extra += earlier.discount * (target - trail.bootstrap)
        earlier.discount *= agent.gamma
    newest = ring[int(trail.oldest + trail.waiting) % len(ring), 0]
    newest.weight, newest.extra, newest.discount = weight, 0.0, agent.gamma
    trail.bootstrap, trail.waiting = future, trail.waiting + 1


def settling(write: Callable[..., bool]) -> Callable[[State, int], None]:
    @outline
    def settle(agent: State, keep: int) -> None:
        """Write the corrections of all but the newest `keep` atoms."""
        window, env = agent.window, agent.policy.env_index[0]
        trail = window.trails[env, 0]
        while trail.waiting > keep:
            oldest = window.pending[env, int(trail.oldest), 0]
            if oldest.extra:
                write(agent, window.pairs[env, int(trail.oldest)], 0.0, oldest.weight, oldest.extra, 0.0)
            trail.oldest, trail.waiting = (trail.oldest + 1) % window.pairs.shape[1], trail.waiting - 1

    return settle


@inline
def end_episode(agent: State, terminated: bool) -> None:
    if not terminated:  # a termination has emptied the window already
        agent.window.expected[agent.policy.env_index[0], 0] = np.nan
