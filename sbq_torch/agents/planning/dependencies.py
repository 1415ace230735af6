"""What a kernel has learned, as a table of what depends on what."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .kernel.trees import ACTION, ALLOWED, NONE, ONWARD_REWARD, PICKED, STATE, Kernel


@dataclass(frozen=True, eq=False)
class Dependencies:
    """`table[row, column]` says whether the effect in `rows` depends on the cause in `columns`.

    A name with a prime is the factor in the next state. Print it for a list, or index it by an effect for the causes.
    """

    rows: list[str]
    columns: list[str]
    table: np.ndarray

    def __getitem__(self, effect: str) -> list[str]:
        causes = dict(zip(self.rows, self.table, strict=True))[effect]
        return [name for name, matters in zip(self.columns, causes, strict=True) if matters]

    def __str__(self) -> str:
        width = max(map(len, self.rows))
        return "\n".join(f"{effect:{width}}  {', '.join(self[effect]) or '(nothing)'}" for effect in self.rows)


def _places_read(kernel: Kernel, target: Any) -> set[int]:
    tests, waiting = [], [target.root]
    while waiting:
        if (node := kernel.nodes[waiting.pop()]).child:
            tests.append(node)
            waiting += [node.child, node.child + 1]
    tests += [*kernel.keys[target.first_key : target.stop_key], *kernel.terms[target.first_term : target.stop_term]]
    return {place for test in tests for place in (test.plus, test.minus)}


def dependencies_of(kernel: Kernel, names: Sequence[str]) -> Dependencies:
    """Without a kernel nothing is pooled, which is as if all depended on the whole state and the action."""
    after, first_next = [f"{name}'" for name in names], STATE + len(names)
    rows, count = [*after, "end", "reward", "allowed"], len(kernel.targets)
    table = np.zeros((len(rows), first_next + len(names) + 1), bool)
    table[:ALLOWED, :first_next] = not count
    for at, target in enumerate(kernel.targets):
        read = list(_places_read(kernel, target)) if target.root != NONE else []
        if at - count >= ONWARD_REWARD:
            table[-1 if at - count == ALLOWED else -2, read] = True
        for place in range(target.place, target.place + target.width):
            table[place - first_next, [*read, kernel.places[place].reference, kernel.places[place].inflow]] = True
    table[:, [ACTION, *kernel.picks]] |= table[:, [PICKED]]
    shown = len(rows) - (not count or kernel.targets[ALLOWED].root == NONE)
    return Dependencies(
        rows[:shown], ["action", *names, *after], table[:shown, [ACTION, *range(STATE, STATE + 2 * len(names))]]
    )
