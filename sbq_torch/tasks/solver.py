"""Q* and the best long-run average of a finite model.

Each round takes the greedy policy and moves towards its values with a Krylov method, until the Bellman equation's
residual proves that the answer is close. Where that stalls, exact policy iteration takes over.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from sbq_torch.errors import InputError

from . import long_run
from .linear import approach, rounding, solve

_TOLERANCE = 1e-10  # of the smallest reward, so that a large one elsewhere cannot loosen it
_MAX_ROUNDS = 300
_FIRST_EFFORT, _MAX_EFFORT = 4, 1024  # iterations in a round
_MAX_IMPROVEMENTS = 10_000
_DAMPED = 1 - 1e-6  # keeps a step finite where a policy has several closed classes
_ALMOST_1 = 1 - 1e-9


class Problem(NamedTuple):
    reward: np.ndarray  # [states, actions]: the mean; minus infinity where the action is forbidden
    onward: Any  # [pairs, states]: the chance of carrying on in each state
    may_end: np.ndarray  # [states, actions]

    def backup(self, values: np.ndarray, gamma: float, reward_scale: float = 1.0) -> np.ndarray:
        reward = (
            self.reward if reward_scale == 1 else np.where(self.reward > -np.inf, reward_scale * self.reward, -np.inf)
        )
        return reward + (self.onward @ (gamma * values)).reshape(self.reward.shape)

    def following(self, policy: np.ndarray) -> tuple[np.ndarray, Any]:
        """Each state's reward under a policy, and the [states, states] chances of carrying on."""
        pairs = np.arange(len(policy)) * self.reward.shape[1] + policy
        return self.reward.ravel()[pairs], self.onward[pairs]

    def rounding(self, values: np.ndarray, policy: np.ndarray) -> np.ndarray:
        """How much of a change in each state's value may be mere rounding."""
        return rounding(*self.following(policy), values)


class _Improver:
    """Modified policy iteration. At a gamma of 1 it finds values relative to the long-run average."""

    def __init__(self, problem: Problem, gamma: float) -> None:
        self._problem, self._gamma, self._effort = problem, gamma, _FIRST_EFFORT
        self.values, self.policy = np.zeros(len(problem.reward)), np.full(len(problem.reward), -1)

    def choose(self) -> np.ndarray:
        """Take the greedy policy. Return the residual: how much a backup would change each value."""
        states, former = np.arange(len(self.values)), self.policy
        self.q = self._problem.backup(self.values, self._gamma)
        self.policy = self.q.argmax(axis=1)
        best, kept = self.q[states, self.policy], self.q[states, former]
        if not np.array_equal(self.policy, former):
            self.reward, self.onward = self._problem.following(self.policy)
        # Work goes where the error is: into a policy's values only once choosing gains less than they are off by.
        if former[0] >= 0:
            harder = (best - kept).max() < np.ptp(kept - self.values)
            self._effort = min(2 * self._effort, _MAX_EFFORT) if harder else max(self._effort // 2, _FIRST_EFFORT)
        return best - self.values

    def evaluate(self, residual: np.ndarray) -> None:
        gamma, onward = self._gamma, self.onward

        def apply(step: np.ndarray) -> np.ndarray:
            return step - gamma * (onward @ step) if gamma < 1 else step - _DAMPED * (onward @ step) + step.mean()

        step = approach(apply, residual - (gamma == 1) * residual.mean(), 1 / self._effort**2, self._effort)
        if step is not None:
            self.values = self.values + step
        for _ in range(1 if step is not None else 2 * self._effort):
            backed_up = self.reward + gamma * (onward @ self.values)
            self.values = backed_up if gamma < 1 else (self.values + backed_up - backed_up[0]) / 2  # damps cycles


def optimal_q(problem: Problem, gamma: float) -> np.ndarray:
    if gamma == 1:
        problem, actions = _with_resting(problem), problem.reward.shape[1]
        return _iterate_policies(problem, gamma, _policy_that_ends(problem))[:, :actions]
    sizes = np.abs(problem.reward[np.isfinite(problem.reward) & (problem.reward != 0)])
    tolerance, improver = _TOLERANCE * sizes.min(initial=np.inf), _Improver(problem, gamma)
    for _ in range(_MAX_ROUNDS):
        residual = improver.choose()
        noise = rounding(improver.reward, improver.onward, improver.values)
        # If a backup changes no value by more than e, no Q is off by more than e gamma / (1 - gamma).
        if (gamma * (np.abs(residual) - noise) <= tolerance * (1 - gamma)).all():
            return improver.q
        improver.evaluate(residual)
    return _iterate_policies(problem, gamma, improver.policy)


def optimal_average(problem: Problem, start: np.ndarray, reachable: np.ndarray) -> tuple[float, np.ndarray]:
    """The best long-run reward per step from `start`, and values whose largest in each state attain it."""
    improver = _Improver(problem, 1.0)
    for _ in range(_MAX_ROUNDS):
        residual = improver.choose()
        # The best average, and the greedy policy's, lie between the least and the largest residual (Odoni 1969).
        low, high = residual[reachable].min(), residual[reachable].max()
        if high - low <= long_run.TOLERANCE * np.abs(improver.reward[reachable]).max():
            return _unless_rounding((low + high) / 2, improver.reward[reachable]), improver.q
        improver.evaluate(residual)
    # The best average may differ between states. Near enough to 1, a discount's best policy attains it in all.
    q = _iterate_policies(problem, _ALMOST_1, improver.policy)
    reward, onward = problem.following(q.argmax(axis=1))
    average = long_run.average_reward(start[reachable], onward[reachable][:, reachable], reward[reachable])
    return _unless_rounding(average, reward[reachable]), q


def _unless_rounding(average: float, rewards: np.ndarray) -> float:
    """Gaps are shares of the optimum, so one of 0 must be exact."""
    return float(average) if abs(average) > long_run.TOLERANCE * np.abs(rewards).max() else 0.0


def _iterate_policies(problem: Problem, gamma: float, policy: np.ndarray) -> np.ndarray:
    """It stops when no action improves on the policy's own, which makes the policy optimal."""
    states, tried = np.arange(len(policy)), set()
    for _ in range(_MAX_IMPROVEMENTS):
        reward, onward = problem.following(policy)
        if gamma == 1 and len(
            endless := np.flatnonzero(_next_towards_end(onward, problem.may_end[states, policy]) < 0)
        ):
            raise InputError(f"Q* is infinite at gamma 1, since state {endless[0]} can earn for ever; lower gamma")
        values = solve(scipy.sparse.eye_array(len(reward), format="csr") - gamma * onward, reward)
        q = problem.backup(values, gamma)
        best = q.argmax(axis=1)
        noise = problem.rounding(values, best) + problem.rounding(values, policy)
        tried.add(hash(policy.tobytes()))
        policy = np.where(q[states, best] - q[states, policy] > 64 * noise, best, policy)
        if hash(policy.tobytes()) in tried:
            return q
    raise InputError(f"Q* did not settle in {_MAX_IMPROVEMENTS:,} rounds of policy iteration; lower gamma")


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
