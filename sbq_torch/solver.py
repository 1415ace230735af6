"""Exact values for a task whose finite model is known."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from .errors import InputError, number

DEFAULT_CAP = 1000  # steps in an evaluation episode, where the environment has no cap of its own
_MAX_SWEEPS = 100_000


class ScoreRange(NamedTuple):
    """The mean returns that normalised returns map to 0 and 1."""

    random: float
    best: float

    def normalise(self, mean_return: float) -> float:
        return (mean_return - self.random) / (self.best - self.random) if self.best > self.random else 1.0


@dataclass(eq=False)
class FiniteModel:
    """A finite MDP. The outcomes of state s and action a are entries `offsets[i]:offsets[i + 1]`, i = s * actions + a.

    observations: what an agent sees in each state, as a batch.
    start: the chance of starting in each state.
    reward_decay: the reward of an episode's step t (the first is 1) is scaled by 1 - reward_decay * t, as in MiniGrid.
    """

    observations: np.ndarray
    start: np.ndarray
    offsets: np.ndarray
    probability: np.ndarray
    next_state: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    max_steps: int | None = None
    reward_decay: float = 0.0
    _solved: dict[tuple[str, float], Any] = field(default_factory=dict, repr=False)

    def __deepcopy__(self, memo: dict) -> "FiniteModel":
        return self  # never changed, and often large

    @property
    def shape(self) -> tuple[int, int]:
        """(states, actions)."""
        return len(self.start), (len(self.offsets) - 1) // len(self.start)

    @functools.cached_property
    def _mean_reward(self) -> np.ndarray:
        return np.add.reduceat(self.probability * self.reward, self.offsets[:-1]).reshape(self.shape)

    @functools.cached_property
    def _onward(self) -> Any:
        """[pairs, states]: the chance of carrying on in each state. Goal states need not be absorbing."""
        entries = (self.probability * ~self.terminated, self.next_state, self.offsets)
        return scipy.sparse.csr_array(entries, shape=(len(self.offsets) - 1, len(self.start)))

    def _backup(self, values: np.ndarray, gamma: float = 1.0, reward_scale: float = 1.0) -> np.ndarray:
        return reward_scale * self._mean_reward + gamma * (self._onward @ values).reshape(self.shape)

    @functools.cached_property
    def reachable(self) -> np.ndarray:
        """Whether an agent can ever have to act in each state."""
        reached, count = self.start > 0, 0
        while count < (count := reached.sum()):
            reached = reached | (np.repeat(reached, self.shape[1]) @ self._onward > 0)
        return reached

    def optimal_q(self, gamma: float) -> np.ndarray:
        """Q*, of shape [states, actions], for a discount below 1. It ignores the step cap and `reward_decay`."""
        if number("gamma", gamma, 0, 1) == 1:
            raise InputError("Q* needs a gamma below 1; optimal_return gives the undiscounted return under the cap")
        if ("q", gamma) not in self._solved:
            values, tolerance = np.zeros(len(self.start)), 1e-12 * np.abs(self._mean_reward).max()
            for _ in range(_MAX_SWEEPS):
                q = self._backup(values, gamma)
                values, previous = q.max(axis=1), values
                if np.abs(values - previous).max() <= tolerance:
                    break
            else:
                raise InputError(f"Q* did not settle in {_MAX_SWEEPS:,} sweeps; use a gamma below {gamma}")
            self._solved["q", gamma] = q
        return self._solved["q", gamma]

    def _return(self, policy: np.ndarray | None, max_steps: int | None) -> float:
        values = np.zeros(len(self.start))
        for step in range(min(max_steps or self.max_steps or DEFAULT_CAP, self.max_steps or np.inf), 0, -1):  # type: ignore[arg-type]
            q = self._backup(values, reward_scale=1 - self.reward_decay * step)
            values = q.max(axis=1) if policy is None else (policy * q).sum(axis=1)
        return float(self.start @ values)

    def optimal_return(self, max_steps: int | None = None) -> float:
        """The best mean undiscounted return under the step cap."""
        return self._return(None, max_steps)

    def policy_return(self, policy: Any, max_steps: int | None = None) -> float:
        """The mean undiscounted return of a policy: an action's index per state, or [states, actions] chances."""
        policy = np.asarray(policy)
        chances = policy[:, None] == np.arange(self.shape[1]) if policy.ndim == 1 else policy
        if chances.shape != self.shape or (chances < 0).any() or not np.allclose(chances.sum(axis=1), 1):
            raise InputError(f"a policy needs one action per state, or chances of shape {self.shape} that sum to 1")
        return self._return(chances, max_steps)

    def random_return(self, max_steps: int | None = None) -> float:
        return self.policy_return(np.full(self.shape, 1 / self.shape[1]), max_steps)

    def greedy_return(self, agent: Any, max_steps: int | None = None) -> float:
        """The exact mean return of acting greedily on `agent(observations)`, with ties broken at random."""
        q = _values(agent, self.observations)
        best = q == q.max(axis=1, keepdims=True)
        return self.policy_return(best / best.sum(axis=1, keepdims=True), max_steps)

    def q_error(self, agent: Any) -> float:
        """The root mean square of Q - Q* over the reachable states, at the agent's discount."""
        error = _values(agent, self.observations[self.reachable]) - self.optimal_q(agent.gamma)[self.reachable]
        return float(np.sqrt(np.mean(error**2)))

    def score_range(self, max_steps: int) -> ScoreRange:
        if ("range", max_steps) not in self._solved:
            self._solved["range", max_steps] = ScoreRange(self.random_return(max_steps), self.optimal_return(max_steps))
        return self._solved["range", max_steps]


def _values(agent: Any, observations: np.ndarray) -> np.ndarray:
    return agent(observations).detach().cpu().double().numpy()
