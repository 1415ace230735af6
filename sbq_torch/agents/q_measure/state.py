"""What Q-measure-learning's compiled code works on."""

from typing import Any, NamedTuple

import numpy as np

from sbq_torch.agents.early import Early
from sbq_torch.exploration import Policy
from sbq_torch.jit import inline, record_type

from .step_sizes import Steps
from .store import Sums
from .supremum import Search
from .wandering import Wandering

SMALLEST_SCALE = 1e-100
# Every old weight shrinks by the same factor at each step, so one scale per measure stands in for rescaling them all.
RUNNING = record_type("mu_scale nu_scale lowest_target highest_target")
TRAIL = record_type("bootstrap oldest waiting")  # the last value bootstrapped from, and the part of the ring in use
PENDING = record_type("weight extra discount")  # an atom's weight in nu, and the correction gathered for its target
MEMO = record_type("fresh best is_flat")  # of the last state read; the last two are for a Box of actions


class Window(NamedTuple):
    """The latest atoms, whose targets may still be corrected. Every array has a row per environment."""

    trails: np.ndarray
    pending: np.ndarray  # a ring
    pairs: np.ndarray  # beside it: each atom's state, and then its action's place
    expected: np.ndarray  # the observation with which the episode carries on; NaN once it has ended
    allowed: np.ndarray  # the actions there


class State(NamedTuple):
    policy: Policy
    store: Any
    sums: Sums
    search: Search
    steps: Steps
    running: np.ndarray  # one record
    window: Window
    early: Early
    health: np.ndarray
    mixing: np.ndarray  # the kernel between ordered actions, or empty
    action_bandwidth: np.ndarray
    wandering: Wandering
    gamma: float
    sharpen: float
    initial_value: float  # NaN for the default
    level: np.ndarray  # one record, from which the stored values are measured
    needs_evidence: bool
    memo: np.ndarray  # scratch, like the rest: one record
    known: np.ndarray  # by action: whether its value rests on any data
    query: np.ndarray
    values: np.ndarray
    place: np.ndarray
    atom: np.ndarray  # one record
    chosen: np.ndarray


@inline
def fallback(agent: State) -> float:
    """The value where there is no data: as given, or else the point nearest 0 in the range of the targets."""
    low, high = agent.running[0].lowest_target, agent.running[0].highest_target
    if agent.initial_value == agent.initial_value:
        return agent.initial_value
    return min(max(0.0, low), high) if low <= high else 0.0


@inline
def units(agent: State) -> float:
    """What turns a ratio of stored weights into a value."""
    return agent.running[0].nu_scale / agent.running[0].mu_scale
