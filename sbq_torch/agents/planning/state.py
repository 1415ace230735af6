"""All that the planning agents' compiled code reads and writes.

Values come in two views. The sober one takes what is unknown to be bad, and is the agent's answer. The hopeful one
takes it to be better than anything seen, and guides exploration. Work is counted in backups: one carries the value of
one outcome to one pair, and anything else is charged as the number of those that would take as long.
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

# A distinct transition, with its mean reward, the sum of squares round that, and its chance under the kernel. Link 0 is
# unused, so 0 ends the list of a pair's links, and that of the links which lead to a state.
LINK = record("row action next_row ended count same_pair same_next", "reward squares chance")
# A state seen. `waiting` counts the arrivals that no step has yet left from. `samples` is the number with which its
# values were worked out, or 0 if they are out of date.
ROW = record("first_in arrivals waiting starts samples has_mask")
# When to plan: see `planner.py`. `news` is how much has been learned since the last plan, and it is `urgent` after a
# reward far above all before it.
SCHEDULE = record("plans earliest latest urgent due", "savings price news fit_cost")
# What holds for all pairs: see `outlook.py`, `fading.py` and `guessing.py`.
OUTLOOK = record(
    "seeking",
    "beta reward_beta lowest_reward highest_reward scale noise promising floor restart caution agreement",
    "unknown tolerance guess_level",
)
# A pair, as Q = offset + share * onward, where `onward` sums weight * V(next) over the graph's entries up to `stop`.
# `mass` sums those weights, `guessed` those whose V is a guess, and `ending` is the share of a restart's value.
# `pooled` is the weight of the kernel's outcomes: `beta`, less what is held back for the unknown. `fear` is for logs.
PAIR = record("stop allowed", "mass guessed ending beta pooled fear", "offset share onward")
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
    pooled: np.ndarray  # by pair: the weight of the kernel's outcomes, beside its own visits
    visits: np.ndarray
    forbidden: np.ndarray
    surplus: np.ndarray  # by pair: the sum of its rewards, less what the kernel expects of them
    first_link: np.ndarray
    links: Any
    link_count: np.ndarray
    ever_tried: np.ndarray  # by action: the kernel can say nothing of one that is not


class Queue(NamedTuple):
    """A binary heap of rows, the highest priority first."""

    heap: np.ndarray
    places: np.ndarray  # by row: its place in the heap plus 1, or 0
    priorities: np.ndarray  # by row
    size: np.ndarray


class Guess(NamedTuple):
    """What is known of states that no plan has reached. See `guessing.py`."""

    parts: Any
    weights: np.ndarray  # [cells, views]
    tried: np.ndarray  # [cells, actions]
    novelty: np.ndarray  # scratch, by action


class Graph(NamedTuple):
    """The model written out for sweeps, while a plan is made. Between plans it is a view of the states seen."""

    recording: bool
    directory: Index  # states that have been seen come first, and keep their rows
    values: np.ndarray
    pairs: Any  # those of the states expanded, in order; between plans, scratch for one state
    next_rows: np.ndarray  # by entry
    weights: np.ndarray
    cursor: Any


class State(NamedTuple):
    policy: Policy
    table: Table
    queue: Queue
    kernel: Kernel
    spread: Spread
    guess: Guess
    imagined: Index  # states that the last plan valued, though they had not been seen
    imagined_values: np.ndarray
    graph: Graph
    schedule: Any
    outlook: Any
    gamma: float
    planning: float
    greedy_share: float
    # Only while planning on a log: by pair, what to take off a value that rests on one row, or infinity to rule it out.
    # The last row is for the states not seen.
    fears: np.ndarray


def links_of(agent: State) -> Any:
    return agent.table.links[1 : agent.table.link_count[0] + 1]
