"""All that the planning agents' compiled code reads and writes.

Values come in two views. The sober one takes what is unknown to be bad, and is the agent's answer. The hopeful one takes
it to be better than anything seen, and guides exploration.
"""

from typing import Any, NamedTuple

import numpy as np

from sbq_torch.agents.early import Early
from sbq_torch.exploration import Policy
from sbq_torch.spaces.index import Index

from .kernel.outcomes import Spread
from .kernel.trees import Kernel
from .records import record

SOBER, HOPEFUL = range(2)

# A distinct transition. Link 0 is unused, so 0 ends the list of a pair's links and of those that lead to a state.
LINK = record("row action next_row ended count same_pair same_next", "reward squares")
# A state seen. `samples` is the number that its values were worked out with, or 0 if they are out of date.
ROW = record("first_in arrivals waiting starts samples has_mask")
# `unknown` is the value of what is unknown. `news` is how much has been learned since the last plan.
LEDGER = record(
    "links queued due earliest_plan next_plan plan_number starts seeking complete",
    "savings price news beta reward_beta lowest_reward highest_reward fit_cost promise restart noise caution good agreement",
    "unknown tolerance guess_level",
)
# A pair as a line in the values: Q = base + share * sum(chance * V(next)), over the entries that end at `stop`.
PAIR = record("stop allowed", "mass ending guessed", "base share onward")
CURSOR = record("expanded entries", "work")


class Table(NamedTuple):
    directory: Index
    early: Early
    health: np.ndarray
    rows: Any
    values: np.ndarray  # [rows, views]: as the pairs that lead to each state last heard them
    q: np.ndarray
    hopeful_q: np.ndarray
    shares: np.ndarray  # [rows, actions, views]
    visits: np.ndarray
    forbidden: np.ndarray
    surplus: np.ndarray  # by pair: the sum of its rewards, less what the kernel expects of them
    first_link: np.ndarray
    links: Any
    action_counts: np.ndarray


class Queue(NamedTuple):
    """A binary heap of rows, the highest priority first."""

    heap: np.ndarray
    places: np.ndarray  # by row: its place in the heap plus 1, or 0
    priorities: np.ndarray  # by row
    size: np.ndarray


class Guess(NamedTuple):
    """Values for states that no plan has reached. See `guessing.py`."""

    parts: np.ndarray  # [parts, 6]
    weights: np.ndarray  # [cells, views]
    tried: np.ndarray  # [cells, actions]


class Graph(NamedTuple):
    """The model written out for sweeps, while a plan is made. At other times it holds what the last plan imagined."""

    recording: bool
    index: Index  # of states; in a plan, the states seen come first and keep their rows
    values: np.ndarray
    pairs: Any  # those of the states expanded, in order; between plans, scratch for one state
    next_rows: np.ndarray  # by entry
    chances: np.ndarray
    cursor: Any


class State(NamedTuple):
    policy: Policy
    table: Table
    queue: Queue
    kernel: Kernel
    spread: Spread
    guess: Guess
    imagined: Index  # states that the last plan valued, though they have not been seen
    imagined_values: np.ndarray
    graph: Graph
    ledger: Any
    gamma: float
    planning: float
    novelty: np.ndarray
    knobs: np.ndarray
