"""Q* of a finite model: by value iteration where that can bound its error, and otherwise by policy iteration."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
import scipy.sparse.linalg

from sbq_torch.errors import InputError

_TOLERANCE = 1e-10  # of the smallest reward, so that a large one elsewhere cannot loosen it
_ROUNDING = 8 * np.finfo(float).eps
_MAX_SWEEPS = 4000
_MAX_IMPROVEMENTS = 10_000


class Problem(NamedTuple):
    reward: np.ndarray  # [states, actions]: the mean; minus infinity where the action is forbidden
    onward: Any  # [pairs, states]: the chance of carrying on in each state
    may_end: np.ndarray  # [states, actions]

    def backup(self, values: np.ndarray, gamma: float, reward_scale: float = 1.0) -> np.ndarray:
        reward = (
            self.reward if reward_scale == 1 else np.where(self.reward > -np.inf, reward_scale * self.reward, -np.inf)
        )
        return reward + gamma * (self.onward @ values).reshape(self.reward.shape)

    def following(self, policy: np.ndarray) -> tuple[np.ndarray, Any]:
        """Each state's reward under a policy, and the [states, states] chances of carrying on."""
        pairs = np.arange(len(policy)) * self.reward.shape[1] + policy
        return self.reward.ravel()[pairs], self.onward[pairs]

    def rounding(self, values: np.ndarray, policy: np.ndarray) -> np.ndarray:
        """How much of a change in each state's value may be mere rounding."""
        reward, onward = self.following(policy)
        return _ROUNDING * (np.abs(reward) + onward @ np.abs(values))


def optimal_q(problem: Problem, gamma: float) -> np.ndarray:
    if gamma == 1:
        problem, actions = _with_resting(problem), problem.reward.shape[1]
        return _iterate_policies(problem, gamma, _policy_that_ends(problem))[:, :actions]
    sizes = np.abs(problem.reward[np.isfinite(problem.reward) & (problem.reward != 0)])
    tolerance, values = _TOLERANCE * sizes.min(initial=np.inf), np.zeros(len(problem.reward))
    for sweep in range(_MAX_SWEEPS):
        q = problem.backup(values, gamma)
        values, change = q.max(axis=1), np.abs(q.max(axis=1) - values)
        # After a sweep that changes no value by more than e, none is off by more than e gamma / (1 - gamma).
        if (
            sweep % 16 == 0
            and (gamma * (change - problem.rounding(values, q.argmax(axis=1))) <= tolerance * (1 - gamma)).all()
        ):
            return q
    return _iterate_policies(problem, gamma, q.argmax(axis=1))


def _iterate_policies(problem: Problem, gamma: float, policy: np.ndarray) -> np.ndarray:
    """It stops when no action improves on the policy's own, which makes the policy optimal."""
    states, tried = np.arange(len(policy)), set()
    for _ in range(_MAX_IMPROVEMENTS):
        reward, onward = problem.following(policy)
        if gamma == 1 and len(
            endless := np.flatnonzero(_next_towards_end(onward, problem.may_end[states, policy]) < 0)
        ):
            raise InputError(f"Q* is infinite at gamma 1, since state {endless[0]} can earn for ever; lower gamma")
        values = _evaluate(reward, gamma * onward)
        q = problem.backup(values, gamma)
        best = q.argmax(axis=1)
        noise = problem.rounding(values, best) + problem.rounding(values, policy)
        tried.add(hash(policy.tobytes()))
        policy = np.where(q[states, best] - q[states, policy] > 64 * noise, best, policy)
        if hash(policy.tobytes()) in tried:
            return q
    raise InputError(f"Q* did not settle in {_MAX_IMPROVEMENTS:,} rounds of policy iteration; lower gamma")


def _evaluate(reward: np.ndarray, onward: Any) -> np.ndarray:
    """Solve v = reward + onward v. Sweeps suit large, well-mixed models, and factorising suits long episodes."""
    values = reward
    for _ in range(_MAX_SWEEPS if len(reward) > 2000 else 0):
        values, previous = reward + onward @ values, values
        if np.array_equal(values, previous):
            return values
    solve = scipy.sparse.linalg.factorized((scipy.sparse.eye_array(len(reward)) - onward).tocsc())
    values = solve(reward)
    return values + solve(reward + onward @ values - values)


def _with_resting(problem: Problem) -> Problem:
    """Add a last action that ends the episode with 0, in the states where one could go on for ever at no reward."""
    (states, actions), free = problem.reward.shape, problem.reward == 0
    resting = free.any(axis=1)
    while not np.array_equal(
        resting, kept := (free & (problem.onward @ ~resting == 0).reshape(free.shape)).any(axis=1)
    ):
        resting = kept
    rows = np.column_stack([np.arange(states * actions).reshape(states, actions), np.full(states, states * actions)])
    onward = scipy.sparse.vstack([problem.onward, scipy.sparse.csr_array((1, states))], format="csr")[rows.ravel()]
    reward = np.column_stack([problem.reward, np.where(resting, 0.0, -np.inf)])
    return Problem(reward, onward, np.column_stack([problem.may_end, resting]))


def _next_towards_end(links: Any, ends: np.ndarray) -> np.ndarray:
    """For each node, the next on a shortest way to one that `ends`; the number of nodes for those; else negative."""
    count = len(ends)
    backwards = scipy.sparse.vstack([links.T, scipy.sparse.csr_array(ends[None].astype(float))], format="csr")
    backwards.resize((count + 1, count + 1))
    backwards.eliminate_zeros()
    return scipy.sparse.csgraph.breadth_first_order(backwards, count)[1][:count]


def _policy_that_ends(problem: Problem) -> np.ndarray:
    """Each state takes an action that may lead a step nearer to an end."""
    states, actions = problem.reward.shape
    choices = scipy.sparse.kron(scipy.sparse.eye_array(states), np.ones((1, actions)))
    links = scipy.sparse.block_array([[None, choices], [problem.onward, None]])  # states lead to pairs, and back
    nearer = _next_towards_end(links, np.concatenate([np.zeros(states, bool), problem.may_end.ravel()]))[:states]
    for state in np.flatnonzero(nearer < 0)[:1]:
        raise InputError(f"Q* needs a gamma below 1 here, since no episode can end from state {state}")
    return (nearer - states) % actions
