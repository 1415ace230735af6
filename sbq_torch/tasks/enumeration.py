"""A compiled environment's exact model, found by taking its `step` through every draw that it can make."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sbq_torch.errors import InputError, whole
from sbq_torch.jit import Packed, inline, native
from sbq_torch.streams import CHANCE, DEPTH, NO_OTHER, SCRIPT

from .compiled import CompiledEnv, Dynamics, observe_state
from .model import FiniteModel
from .scoring import Entries

MAX_ENTRIES = 2**25  # of 21 bytes each
_MAX_DRAWS = 1024  # in one step
_RUNS_PER_ENTRY = 8  # of `step`, on average; a step whose draws mostly merge could otherwise run for ever
_PAIRS_PER_CALL = 4096  # Ctrl-C waits for a compiled call to end
_ENTRIES, _RUNS = range(2)
_BY_ENTRY = ("probability", "next_state", "reward", "terminated")


class _Job(NamedTuple):
    params: Any
    states: np.ndarray
    low: np.ndarray
    sizes: np.ndarray
    state: np.ndarray  # scratch, as are the next three
    stream: np.ndarray
    allowed: np.ndarray
    latest: np.ndarray  # by (state, terminated): the latest entry that leads there
    used: np.ndarray
    start: np.ndarray
    model: Entries


class _Outside(Exception):
    pass


@inline
def _begin(job: _Job, state: int) -> None:
    job.stream[DEPTH], job.stream.view(np.float64)[CHANCE] = 0, 1.0
    job.used[_RUNS] += 1
    for axis in range(len(job.state)):
        job.state[axis] = job.states[state, axis]


@inline
def _turn(stream: np.ndarray) -> bool:
    """Move the script on to the next sequence of draws, as an odometer does. False if there is none."""
    for place in range(SCRIPT + 2 * stream[DEPTH] - 2, SCRIPT - 1, -2):
        if stream[place + 1] != NO_OTHER:
            stream[place] = stream[place + 1]
            return True
        stream[place] = 0
    return False


@inline
def _number(job: _Job) -> int:
    number = 0
    for axis in range(len(job.state)):
        digit = job.state[axis] - job.low[axis]
        if not 0 <= digit < job.sizes[axis] or digit != int(digit):
            raise _Outside("state")
        number = number * job.sizes[axis] + int(digit)
    return number


@inline
def _is_full(job: _Job) -> bool:
    return job.used[_ENTRIES] == len(job.model.reward) or job.used[_RUNS] > _RUNS_PER_ENTRY * len(job.model.reward)


@inline
def _note(job: _Job, pair: int, reward: float, terminated: bool) -> None:
    """Outcomes that differ only in their reward share an entry, with a running mean and variance (West 1979)."""
    chance = job.stream.view(np.float64)[CHANCE]
    if not chance:
        return
    model, reached, ended = job.model, _number(job), int(terminated)
    entry = job.latest[reached, ended]
    if entry < model.offsets[pair]:
        entry = job.latest[reached, ended] = job.used[_ENTRIES]
        job.used[_ENTRIES] += 1
        model.next_state[entry], model.terminated[entry], model.reward[entry] = reached, terminated, reward
    model.probability[entry] += chance
    surprise = reward - model.reward[entry]
    model.reward[entry] += surprise * chance / model.probability[entry]
    model.reward_variance[pair] += chance * surprise * (reward - model.reward[entry])


@functools.cache
def _lister(dynamics: Dynamics) -> Callable[[Any, int, int], bool]:
    reset, step, mask = dynamics.reset, dynamics.step, dynamics.mask or inline(lambda _params, _state, _out: None)

    @native
    def list_pairs(job: _Job, first: int, stop: int) -> bool:
        more = first == 0
        while more and not _is_full(job):
            _begin(job, 0)
            reset(job.params, job.state, job.stream)
            job.start[_number(job)] += job.stream.view(np.float64)[CHANCE]
            more = _turn(job.stream)
        for pair in range(first, stop):
            state, action = divmod(pair, len(job.allowed))
            job.allowed[action] = True
            mask(job.params, job.states[state], job.allowed)
            more = job.allowed[action]
            while more and not _is_full(job):
                _begin(job, state)
                reward, terminated = step(job.params, job.state, action, job.stream)
                _note(job, pair, float(reward), bool(terminated))
                more = _turn(job.stream)
            job.model.offsets[pair + 1] = job.used[_ENTRIES]
        return not _is_full(job)

    return list_pairs


def all_states(*sizes: int) -> np.ndarray:
    return np.ascontiguousarray(np.indices(sizes).reshape(len(sizes), -1).T)


def enumerate_model(env: CompiledEnv, max_entries: int = MAX_ENTRIES) -> FiniteModel | None:
    """The exact model, or None if it would have more than `max_entries`.

    The environment must show its whole state, which is discrete, and draw only with `choose` and `happens`.
    """
    axes, actions, name = env.axes, env.actions.count, type(env).__name__
    if not (actions and axes.discrete.all() and env.dynamics.observe is observe_state and len(env.state) == axes.size):
        raise InputError(f"to be enumerated, {name} needs discrete actions, and a discrete state that it shows whole")
    sizes, room = [int(size) for size in axes.high - axes.low + 1], whole("max_entries", max_entries, 1, 2**31 - 2) + 1
    count, pairs = math.prod(sizes), math.prod(sizes) * actions
    if pairs >= room:
        return None
    states = (all_states(*sizes) + axes.low).astype(env.state.dtype, order="C")
    scratch = env.state.copy(), np.zeros(SCRIPT + 2 * _MAX_DRAWS, np.int64), np.ones(actions, bool)
    counts = np.full((count, 2), -1), np.zeros(2, np.int64), np.zeros(count)
    # Memory that is never touched costs nothing.
    columns = np.zeros(room), np.zeros(room, np.int32), np.zeros(room), np.zeros(room, bool)
    model = Entries(np.zeros(pairs + 1, np.int64), *columns, np.zeros(pairs))
    job = _Job(env.params, states, axes.low, np.array(sizes), *scratch, *counts, model)
    packed, list_pairs = Packed(job), _lister(env.dynamics)
    try:
        if not all(list_pairs(packed, at, min(at + _PAIRS_PER_CALL, pairs)) for at in range(0, pairs, _PAIRS_PER_CALL)):
            return None
    except _Outside:
        raise InputError(f"{name} can reach {job.state.tolist()}, which is outside its observation space") from None
    except OverflowError:
        return None
    if job.stream[0]:
        raise InputError(f"to be enumerated, {name} must draw only with choose and happens from sbq_torch.streams")
    used = {field: getattr(model, field)[: job.used[_ENTRIES]] for field in _BY_ENTRY}
    return FiniteModel(axes.batch(states), job.start, max_steps=env.max_steps, **model._asdict() | used)
