"""What the benchmarks share: exact models drawn from their own dynamics, or scripted reference policies."""

import copy
import functools
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from sbq_torch.errors import InputError, whole
from sbq_torch.jit import Packed, native
from sbq_torch.tasks.compiled import CompiledEnv, Dynamics
from sbq_torch.tasks.model import FiniteModel, ScoreRange

MAX_MODEL_ENTRIES = 2**21
_REFERENCE_EPISODES = 1000
_CACHED = 32
_results: dict[Any, Any] = {}
Method = TypeVar("Method", bound=Callable[..., Any])


def once_per_task(method: Method) -> Method:
    """Cache a method by the environment's parameters, so that all the runs in a process share the work."""

    @functools.wraps(method)
    def cached(env: CompiledEnv, *args: Any, **named: Any) -> Any:
        key = (method, type(env), env.dynamics, pickle.dumps(env.params), env.max_steps, args, *named.items())
        if key not in _results:
            if len(_results) == _CACHED:
                del _results[next(iter(_results))]
            _results[key] = method(env, *args, **named)
        return _results[key]

    return cached  # type: ignore[return-value]


class Successors(NamedTuple):
    """Where each action leads without noise. `next_state` holds positions in `states`."""

    states: np.ndarray
    next_state: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray

    def model(self, env: CompiledEnv, start: np.ndarray, slips: np.ndarray | None = None) -> FiniteModel:
        """`slips[a, b]` is the chance that choosing a carries out b; `start` weighs the states."""
        slips = np.eye(env.actions.count) if slips is None else slips
        chosen, carried_out = np.nonzero(slips)
        count = len(self.states)
        return FiniteModel(
            observations=np.ascontiguousarray(self.states[:, : env.axes.size]),
            start=start / start.sum(),
            offsets=np.cumsum([0, *np.tile(np.bincount(chosen), count)]),
            probability=np.tile(slips[chosen, carried_out], count),
            next_state=self.next_state[:, carried_out].ravel(),
            reward=self.reward[:, carried_out].ravel(),
            terminated=self.terminated[:, carried_out].ravel(),
            max_steps=env.max_steps,
        )


class _Sweep(NamedTuple):
    params: Any
    states: np.ndarray  # [states, actions, entries]: each is stepped in place
    reward: np.ndarray
    terminated: np.ndarray
    stream: np.ndarray


@functools.cache
def _sweeper(dynamics: Dynamics) -> Callable[[Any], None]:
    step = dynamics.step

    @native
    def sweep(job: _Sweep) -> None:
        for row in range(job.reward.shape[0]):
            for action in range(job.reward.shape[1]):
                outcome = step(job.params, job.states[row, action], action, job.stream)
                job.reward[row, action], job.terminated[row, action] = outcome

    return sweep


def successors(env: CompiledEnv, params: Any, states: np.ndarray) -> Successors:
    """Take every action in every state with the environment's own `step`, under `params` that have no noise.

    The states must be sorted, last entry fastest, and include all that they lead to.
    """
    shape = (len(states), env.actions.count)
    moved = np.repeat(states[:, None], shape[1], axis=1)
    job = _Sweep(params, moved, np.zeros(shape), np.zeros(shape, dtype=bool), np.zeros(1, dtype=np.int64))
    _sweeper(env.dynamics)(Packed(job))
    strides = np.cumprod([1, *(states.max(axis=0) + 1)[:0:-1]])[::-1]
    return Successors(states, np.searchsorted(states @ strides, moved @ strides), job.reward, job.terminated)


def read_links(links: Any, last_node: int) -> np.ndarray:
    """A network's links, as [links, 2]."""
    if not isinstance(links, list | tuple) or not links:
        raise InputError(f"links must be a list of pairs of nodes, not {links!r:.60}")
    for index, link in enumerate(links):
        if np.shape(link) != (2,) or len({whole(f"a node of link {index}", node, 0, last_node) for node in link}) < 2:
            raise InputError(f"link {index} ({link!r}) must join two different nodes")
    return np.array(links, dtype=np.int64)


class ScriptedTask(CompiledEnv):
    """A task with no exact model, whose normalised return is measured against `reference_action`."""

    def reference_action(self) -> Any:
        """A good action in the present state."""
        raise NotImplementedError

    @once_per_task
    def score_range(self, max_steps: int) -> ScoreRange:
        env = copy.deepcopy(self)
        rng = np.random.default_rng(0)

        def mean_return(policy: Callable[[], Any]) -> float:
            env.reset(seed=0)
            total = 0.0
            for _ in range(_REFERENCE_EPISODES):
                env.reset()
                for _ in range(max_steps):
                    _, reward, terminated, truncated, _ = env.step(policy())
                    total += reward
                    if terminated or truncated:
                        break
            return total / _REFERENCE_EPISODES

        return ScoreRange(mean_return(lambda: int(rng.random() * env.actions.count)), mean_return(env.reference_action))
