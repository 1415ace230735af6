"""A task's finite model, and the exact values that follow from it."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from sbq_torch.errors import InputError, number

from . import solver
from .long_run import average_reward
from .scoring import Chain, Entries, Score, chain_of, score

DEFAULT_CAP = 1000  # steps in an evaluation episode, where the environment has no cap of its own
_TIED = 1e-9  # of a value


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
    reward_variance: by pair, the variance of rewards around their entries' means, where an entry stands for several.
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
    reward_variance: np.ndarray | None = None
    _solved: dict[tuple[str, float | None], Any] = field(default_factory=dict, repr=False)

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

    def _by_pair(self, per_entry: np.ndarray) -> Any:
        """A [pairs, states] matrix. It shares the model's arrays, unless their indices are of different widths."""
        narrow = self.offsets[-1] <= np.iinfo(self.next_state.dtype).max
        offsets = self.offsets.astype(self.next_state.dtype) if narrow else self.offsets
        return scipy.sparse.csr_array((per_entry, self.next_state, offsets), (len(offsets) - 1, len(self.start)))

    def _sum(self, per_entry: np.ndarray) -> np.ndarray:
        return (self._by_pair(per_entry) @ np.ones(len(self.start))).reshape(self.shape)

    @functools.cached_property
    def _problem(self) -> solver.Problem:
        open_to = self.allowed | ~self.allowed.any(axis=1, keepdims=True)  # a terminal state ends at once, with 0
        reward = np.where(open_to, self._sum(self.probability * self.reward), -np.inf)
        carrying_on, may_end = self.probability, open_to & ~self.allowed
        if self.terminated.any():  # goals need not be absorbing
            may_end |= self._sum(self.probability * self.terminated) > 0
            carrying_on = self.probability * ~self.terminated
        return solver.Problem(reward, self._by_pair(carrying_on), may_end)

    @functools.cached_property
    def _entries(self) -> Entries:
        variance = np.zeros(0) if self.reward_variance is None else self.reward_variance
        columns = self.offsets, self.probability, self.next_state, self.reward, self.terminated, variance
        kinds = np.int64, float, np.int32, float, bool, float
        return Entries(*map(np.ascontiguousarray, columns, kinds))

    @functools.cached_property
    def reachable(self) -> np.ndarray:
        """Whether an agent can ever have to act in each state."""
        reached = self.start > 0
        newest = np.flatnonzero(reached)
        while len(newest) and not reached.all():
            rows = self._problem.onward[(self.shape[1] * newest[:, None] + np.arange(self.shape[1])).ravel()]
            met = rows.indices[(rows.data > 0) & ~reached[rows.indices]]
            reached[met], newest = True, np.unique(met)
        return reached

    @functools.cached_property
    def continuing(self) -> bool:
        """Whether no episode can terminate, so that a policy has a long-run average."""
        return not (self._problem.may_end[self.reachable].any() or self.reward_decay)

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

    def optimal_average(self) -> float:
        """The best long-run reward per step of a continuing task."""
        return self._best_average[0]

    def optimal_policy(self, gamma: float | None = None) -> np.ndarray:
        """[states, actions]: whether each action is best, at a discount or else for the long-run average."""
        q = self._best_average[1] if gamma is None else self.optimal_q(gamma)
        best = q.max(axis=1, keepdims=True)
        return q >= best - _TIED * np.abs(best)

    def optimal_visits(self, gamma: float | None = None) -> np.ndarray:
        """The mean number of times that an episode is in each state, under the first of those actions."""
        if ("visits", gamma) not in self._solved:
            backwards = self._problem.following(self.optimal_policy(gamma).argmax(axis=1))[1].T
            now, visits = self.start, np.zeros(len(self.start))
            for _ in range(self._horizon(None)):
                now, visits = backwards @ now, visits + now
            self._solved["visits", gamma] = visits
        return self._solved["visits", gamma]

    @functools.cached_property
    def _best_average(self) -> tuple[float, np.ndarray]:
        self._require_continuing()
        return solver.optimal_average(self._problem, self.start, self.reachable)

    def _require_continuing(self) -> None:
        if not self.continuing:
            raise InputError("episodes of this task can end, so it has no long-run average; use its returns")

    # Policies

    def policy_return(self, policy: Any, max_steps: int | None = None) -> float:
        """The mean undiscounted return of a policy: an action's index per state, or [states, actions] chances."""
        return self.score(self._chain(policy), max_steps).mean_return

    def policy_average(self, policy: Any) -> float:
        """Its long-run reward per step, from the start."""
        return self.average(self._chain(policy))

    def random_return(self, max_steps: int | None = None) -> float:
        return self.greedy_return(self._indifferent, max_steps)

    def random_average(self) -> float:
        return self.greedy_average(self._indifferent)

    def greedy_return(self, agent: Any, max_steps: int | None = None) -> float:
        """The exact mean return of an agent's greedy actions, or of the largest of any `values(observations)`."""
        return self.score(self.greedy_chain(agent), max_steps).mean_return

    def greedy_average(self, agent: Any) -> float:
        return self.average(self.greedy_chain(agent))

    def greedy_policy(self, agent: Any) -> np.ndarray:
        """As [states, actions] chances, with ties shared equally. It is 0 in the states that cannot be reached."""
        observations, allowed = self._reached
        q = np.where(allowed, _values(getattr(agent, "greedy_values", agent), observations), -np.inf)
        best, chances = (q == q.max(axis=1, keepdims=True)) & allowed, np.zeros(self.shape)
        chances[self.reachable] = best / np.maximum(best.sum(axis=1, keepdims=True), 1)
        return chances

    def greedy_chain(self, agent: Any) -> Chain:
        return chain_of(self._entries, self.start, self.greedy_policy(agent))

    def score(self, chain: Chain, max_steps: int | None = None) -> Score:
        """The mean and standard deviation of the return, and the mean length of an episode."""
        return score(chain, self._horizon(max_steps), self.reward_decay)

    def average(self, chain: Chain) -> float:
        self._require_continuing()
        onward = scipy.sparse.csr_array((chain.chance, chain.next_state, chain.first), (len(chain.start),) * 2)
        return average_reward(chain.start, onward, chain.mean)

    def _indifferent(self, observations: np.ndarray) -> np.ndarray:
        return np.zeros((len(observations), self.shape[1]))

    def _chain(self, policy: Any) -> Chain:
        policy = np.asarray(policy)
        chances = policy[:, None] == np.arange(self.shape[1]) if policy.ndim == 1 else policy
        acts = self.allowed.any(axis=1) & self.reachable
        if chances.shape != self.shape or (chances < 0).any() or not np.allclose(chances[acts].sum(axis=1), 1):
            raise InputError(f"a policy needs one action per state, or chances of shape {self.shape} that sum to 1")
        for state, action in np.argwhere((chances > 0) & ~self.allowed & acts[:, None])[:1]:
            raise InputError(f"the policy takes action {action} in state {state}, where it is forbidden")
        return chain_of(self._entries, self.start, chances / np.where(acts, chances.sum(axis=1), 1)[:, None])

    @functools.cached_property
    def _reached(self) -> tuple[np.ndarray, np.ndarray]:
        """The observations and allowed actions of the reachable states."""
        return self.observations[self.reachable], self.allowed[self.reachable]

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
