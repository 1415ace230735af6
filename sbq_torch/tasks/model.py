"""A task's finite model, and the exact values that follow from it."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from sbq_torch.errors import InputError, number

from . import solver
from .scoring import Moves, Score, score

DEFAULT_CAP = 1000  # steps in an evaluation episode, where the environment has no cap of its own


class ScoreRange(NamedTuple):
    """The mean returns that normalised returns map to 0 and 1."""

    random: float
    best: float

    def normalise(self, mean_return: float) -> float:
        return (mean_return - self.random) / (self.best - self.random) if self.best > self.random else 1.0


@dataclass(eq=False)
class FiniteModel:
    """A finite MDP. The outcomes of state s and action a are entries `offsets[i]:offsets[i + 1]`, i = s * actions + a.

    An action with no outcomes is forbidden, and a state in which all are is terminal.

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
    def allowed(self) -> np.ndarray:
        """[states, actions]."""
        return np.diff(self.offsets).reshape(self.shape) > 0

    @functools.cached_property
    def _pair(self) -> np.ndarray:
        """Of each entry."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    def _mean(self, per_entry: np.ndarray) -> np.ndarray:
        return np.bincount(self._pair, self.probability * per_entry, len(self.offsets) - 1).reshape(self.shape)

    @functools.cached_property
    def _problem(self) -> solver.Problem:
        open_to = self.allowed | ~self.allowed.any(axis=1, keepdims=True)  # a terminal state ends at once, with 0
        entries = (self.probability * ~self.terminated, self.next_state, self.offsets)  # goals need not be absorbing
        onward = scipy.sparse.csr_array(entries, shape=(len(self.offsets) - 1, len(self.start)))
        may_end = (self._mean(self.terminated) > 0) | (open_to & ~self.allowed)
        return solver.Problem(np.where(open_to, self._mean(self.reward), -np.inf), onward, may_end)

    @functools.cached_property
    def reachable(self) -> np.ndarray:
        """Whether an agent can ever have to act in each state."""
        reached, count = self.start > 0, 0
        while count < (count := reached.sum()):
            reached = reached | (np.repeat(reached, self.shape[1]) @ self._problem.onward > 0)
        return reached

    def optimal_q(self, gamma: float) -> np.ndarray:
        """Q*, of shape [states, actions], with minus infinity for a forbidden action.

        It ignores the step cap and `reward_decay`. A gamma of 1 needs a task in which episodes can always end.
        """
        if ("q", gamma) not in self._solved:
            self._solved["q", gamma] = solver.optimal_q(self._problem, number("gamma", gamma, 0, 1))
        return self._solved["q", gamma]

    def _horizon(self, max_steps: int | None) -> int:
        cap = max_steps or self.max_steps or DEFAULT_CAP
        return min(cap, self.max_steps or cap)

    def optimal_return(self, max_steps: int | None = None) -> float:
        """The best mean undiscounted return under the step cap."""
        values = np.zeros(len(self.start))
        for step in range(self._horizon(max_steps), 0, -1):
            values, later = self._problem.backup(values, 1.0, 1 - self.reward_decay * step).max(axis=1), values
            if not self.reward_decay and np.array_equal(values, later):
                break
        return float(self.start @ values)

    def policy_return(self, policy: Any, max_steps: int | None = None) -> float:
        """The mean undiscounted return of a policy: an action's index per state, or [states, actions] chances."""
        policy = np.asarray(policy)
        chances = policy[:, None] == np.arange(self.shape[1]) if policy.ndim == 1 else policy
        acts = self.allowed.any(axis=1)
        if chances.shape != self.shape or (chances < 0).any() or not np.allclose(chances[acts].sum(axis=1), 1):
            raise InputError(f"a policy needs one action per state, or chances of shape {self.shape} that sum to 1")
        for state, action in np.argwhere((chances > 0) & ~self.allowed & self.reachable[:, None])[:1]:
            raise InputError(f"the policy takes action {action} in state {state}, where it is forbidden")
        return self._score(chances[self.reachable], max_steps).mean_return

    def random_return(self, max_steps: int | None = None) -> float:
        return self.greedy_score(lambda states: np.zeros((len(states), self.shape[1])), max_steps).mean_return

    def greedy_return(self, agent: Any, max_steps: int | None = None) -> float:
        """The exact mean return of acting greedily on `agent(observations)`, with ties broken at random."""
        return self.greedy_score(agent, max_steps).mean_return

    def greedy_score(self, agent: Any, max_steps: int | None = None) -> Score:
        """Likewise, with the return's standard deviation and the mean length of an episode."""
        observations, allowed = self._reached
        q = np.where(allowed, _values(agent, observations), -np.inf)
        best = (q == q.max(axis=1, keepdims=True)) & allowed
        return self._score(best / np.maximum(best.sum(axis=1, keepdims=True), 1), max_steps)

    @functools.cached_property
    def _reached(self) -> tuple[np.ndarray, np.ndarray]:
        """The observations and allowed actions of the reachable states."""
        return self.observations[self.reachable], self.allowed[self.reachable]

    @functools.cached_property
    def _moves(self) -> Moves:
        reachable, count = self.reachable, int(self.reachable.sum())
        number, entries = np.cumsum(reachable) - 1, reachable[self._pair // self.shape[1]]
        sources = number[self._pair[entries] // self.shape[1]]
        reached = np.where(self.terminated, count, number[self.next_state])[entries]
        rewards, kinds = np.unique(self.reward[entries].astype(float), return_inverse=True)
        links, linked = np.unique(sources * (count + 1) + reached, return_inverse=True)
        moves, move = np.unique(linked * len(rewards) + kinds, return_inverse=True)
        move_sources, move_ends = np.divmod(links[moves // len(rewards)], count + 1)
        return Moves(
            start=self.start[reachable].astype(float),
            first_entry=np.append(0, np.cumsum(np.diff(self.offsets).reshape(self.shape)[reachable])),
            probability=self.probability[entries].astype(float),
            move=move.astype(np.uint32),
            first_move=np.searchsorted(move_sources, np.arange(count + 1)),
            reward=rewards[moves % len(rewards)],
            next_state=move_ends.astype(np.uint32),
            reward_decay=float(self.reward_decay),
        )

    def _score(self, chances: np.ndarray, max_steps: int | None) -> Score:
        """`chances` has a row for each reachable state."""
        return score(self._moves, chances, self._horizon(max_steps))

    def q_error(self, agent: Any) -> float:
        """The root mean square of Q - Q* over the reachable states and allowed actions, at the agent's discount."""
        observations, allowed = self._reached
        error = _values(agent, observations) - self.optimal_q(agent.gamma)[self.reachable]
        return float(np.sqrt(np.mean(error[allowed] ** 2)))

    def score_range(self, max_steps: int) -> ScoreRange:
        key = "range", self._horizon(max_steps)
        if key not in self._solved:
            self._solved[key] = ScoreRange(self.random_return(max_steps), self.optimal_return(max_steps))
        return self._solved[key]


def _values(agent: Any, observations: np.ndarray) -> np.ndarray:
    values = agent(observations)
    return values if isinstance(values, np.ndarray) else values.detach().cpu().double().numpy()
