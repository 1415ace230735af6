"""The transitions that trees are grown on, with the columns that they may split on."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sbq_torch.jit import Packed

from .growing import BUD, LEVELS, MEAN_TALLY, Job, entropy_table, grow
from .trees import NODE, ZERO, Difference, key_factor

_ANY = 2**62
_CALL = 40_000  # the work of the Python round a tree
_MOST_NODES = 2**13
_NO_CLASSES, _NO_VALUES = np.zeros(0, np.int64), np.zeros((0, 2))


class Tree(NamedTuple):
    nodes: Any  # with its root at 0, and nothing in its leaves yet
    leaves: np.ndarray  # by row
    evidence: float
    columns: list[Difference]  # those that it tests, the one nearest the root first


class Sample:
    """A row for each distinct transition. `support` is the number of independent observations that it is worth."""

    def __init__(self, contexts: np.ndarray, counts: np.ndarray, support: np.ndarray) -> None:
        self.contexts, self.counts, self.support = np.ascontiguousarray(contexts.T), counts.astype(float), support
        self.work = 0.0
        self.known: dict[Difference, int] = {}  # each column's place in the arrays below
        self.codes = np.zeros((0, len(counts)), np.uint8)
        self.tests = np.zeros((0, 5), np.int64)  # plus, minus, the lowest value, bits dropped, levels

    def add_columns(self, differences: Sequence[Difference]) -> list[Difference]:
        """Return those that are new and vary."""
        differences = [difference for difference in dict.fromkeys(differences) if difference not in self.known]
        plus, minus = np.array(differences, np.int64).reshape(-1, 2).T
        values = self.contexts[plus] - self.contexts[minus]
        low, high = values.min(axis=1), values.max(axis=1)
        shift, varies = np.frexp((high - low) // LEVELS)[1], high > low
        codes = ((values - low[:, None]) >> shift[:, None]).astype(np.uint8)
        tests = np.column_stack([plus, minus, low, shift, (high - low >> shift) + 1])
        added = [differences[at] for at in np.flatnonzero(varies)]
        self.known |= {difference: len(self.tests) + at for at, difference in enumerate(added)}
        self.codes, self.tests = np.vstack([self.codes, codes[varies]]), np.vstack([self.tests, tests[varies]])
        self.work += _CALL + 3 * values.size
        return added

    def mixed(self, rows: np.ndarray) -> np.ndarray:
        """A key for each column of these integers."""
        self.work += 200_000 + 30 * rows.size
        return (rows * np.array([key_factor(row, ZERO) for row in range(len(rows))])[:, None]).sum(axis=0)

    def places(self, columns: list[Difference]) -> np.ndarray:
        return np.array([self.known[column] for column in columns], np.int64)

    def levels(self, column: Difference) -> int:
        return self.tests[self.known[column], -1]

    def tree(
        self,
        columns: list[Difference],
        classes: np.ndarray = _NO_CLASSES,
        size: int = 1,
        values: np.ndarray = _NO_VALUES,
        negligible: float = 0.0,
        variances: np.ndarray | None = None,
    ) -> Tree:
        """For `classes` out of `size` possible ones, or else for `values`, whose noise may have known `variances`."""
        rows, places = len(self.counts), self.places(columns)
        kinds = int(classes.max()) + 1 if len(classes) else MEAN_TALLY
        job = Job(
            self.codes,
            places,
            self.counts,
            classes,
            values,
            np.zeros(rows) if variances is None else variances,
            prior=1 / size,
            negligible=float(negligible),
            price=math.log(max(2 * self.tests[places, -1].sum() - 3 * len(places), 1)),
            order=np.arange(rows),
            buds=np.zeros(min(2 * rows, _MOST_NODES), BUD),
            leaves=np.zeros(rows, np.int64),
            tallies=np.zeros((LEVELS + 2, kinds)),
            present=np.zeros(kinds, np.int64),
            entropies=entropy_table(),
            result=np.zeros(2),
        )
        buds = job.buds[: grow(Packed(job))]
        self.work += _CALL + 1.5 * job.result[1]
        nodes = np.zeros(len(buds), NODE)
        if len(buds) > 1:
            nodes["plus"], nodes["minus"], lowest, shift, _ = self.tests[buds["column"]].T
            nodes["low"] = np.where(buds["low"] < 0, -_ANY, lowest + (buds["low"] << shift))
            nodes["high"], nodes["child"] = lowest + (buds["high"] + 1 << shift) - 1, buds["child"]
        tested = nodes[["plus", "minus"]][nodes["child"] > 0].tolist()
        return Tree(nodes, job.leaves, job.result[0], list(dict.fromkeys(tested)))
