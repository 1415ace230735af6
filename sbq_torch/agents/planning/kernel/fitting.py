"""Learning the kernel from counts."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from .cells import fill_slots, first_rows, keys_of, new_slots
from .growing import LEVELS
from .predictors import Predictor, noisy_classes, noisy_mean, steady
from .references import changes_of, likely_references
from .rewards import explain_rewards
from .sample import Sample, Tree
from .trees import ACTION, ALLOWED, KEY, NODE, NONE, ONWARD_REWARD, OUTCOME, STATE, TARGET, TERM, ZERO, Difference, Kernel, key_factor, KNOBS

_ROUNDING = 1e-6  # of a reward, which may have passed through float32
_MOST_COMPARED = 10


class Evidence(NamedTuple):
    """A row for each distinct transition."""

    contexts: np.ndarray
    counts: np.ndarray
    support: np.ndarray
    rewards: np.ndarray  # the mean, and the sum of squares round it

    def rows(self, chosen: Any) -> "Evidence":
        return Evidence(*(column[chosen] for column in self))


def no_kernel() -> Kernel:
    return Kernel(*(np.zeros(0, kind) for kind in (TARGET, NODE, OUTCOME, TERM, KEY)), new_slots(0))


class Fit:
    """`noisy` says, for each factor and the end, whether the same context has ever led to two values."""

    def __init__(self, sizes: list[int], noisy: np.ndarray) -> None:
        self._sizes, self._noisy, self.work = sizes, noisy, 0.0
        self._state, self._next = (range(STATE + at * len(sizes), STATE + (at + 1) * len(sizes)) for at in (0, 1))
        self._targets = np.zeros(len(sizes) + 1 - ONWARD_REWARD, TARGET)
        self._predictors: list[Predictor] = []
        self._terms: list[Any] = []
        self._changes: list[Difference] = []

    def kernel(self, evidence: Evidence, masks: tuple[np.ndarray, np.ndarray]) -> Kernel:
        """`masks` are contexts, and whether each one's action is allowed. There is no kernel if a factor defies it."""
        sample = Sample(*evidence[:3])
        columns = self._before(sample)
        predictable = all(self._fit_factor(sample, factor, columns) for factor in range(len(self._sizes)))
        if predictable:
            self._fit_end(sample, columns)
            for ended in (0, 1):
                chosen = evidence.contexts[:, -1] == ended
                self._fit_reward(evidence.rows(chosen if chosen.any() else [0]))
            self._fit_allowed(*masks)
        self.work += sample.work
        return self._joined() if predictable else no_kernel()

    def _factors(self, sample: Sample, places: range) -> list[Difference]:
        """Only a few factors are also compared with each other, since the comparisons grow as their square."""
        plain = sample.add_columns([(place, ZERO) for place in places])
        wide = [place for place, _ in plain if self._sizes[place - places[0]] > 2]
        compares = len(wide) <= _MOST_COMPARED and (KNOBS[0] or not self._noisy.any())
        return plain + sample.add_columns(list(itertools.combinations(wide, 2)) if compares else [])

    def _before(self, sample: Sample) -> list[Difference]:
        return sample.add_columns([(ACTION, ZERO)]) + self._factors(sample, self._state)

    def _plain(self, columns: list[Difference]) -> list[Difference]:
        """Those that are no comparison, in the order in which to do without them."""
        kept = [column for column in columns if column[1] == ZERO or column in self._changes]
        return sorted(kept, key=lambda column: (column[0] not in self._state, column[1] != ZERO))

    def _classes(self, sample: Sample, tree: Tree, columns: list[Difference], changes: np.ndarray, **target: Any) -> None:
        plain = self._plain(columns)
        found = None if self._noisy[len(self._predictors)] else steady(sample, tree, plain, changes, **target)
        choices = [column for column in plain if column[0] < self._next[0]]
        self._predictors.append(found or noisy_classes(sample, tree, choices, changes, target["classes"]))

    def _fit_factor(self, sample: Sample, factor: int, columns: list[Difference]) -> bool:
        """The columns gain this factor's change, since one event may move several factors."""
        size, own, place, best = self._sizes[factor], self._state[factor], self._next[factor], None
        others = [other for other in (ACTION, *self._state) if other != own]
        for reference, wraps in likely_references(sample.contexts, place, own, others, size):
            changes, classes = np.unique(changes_of(sample.contexts, place, reference, wraps, size), return_inverse=True)
            sample.work += 20_000 + 30 * len(classes) + len(others) * (2000 + 5 * min(len(classes), 512))
            if len(changes) <= LEVELS:
                tree = sample.tree(columns, classes, size)
                if best is None or tree.evidence > best[0].evidence + 1e-6:
                    best = tree, changes, classes, reference, wraps
            if len(changes) == 1:
                break
        if best is None:
            return False
        tree, changes, classes, reference, wraps = best
        self._classes(sample, tree, columns, changes, classes=classes, size=size)
        self._targets[["reference", "size", "wraps"]][factor] = reference, size, wraps
        if len(changes) > 1:
            self._changes.append((place, reference))
            columns += sample.add_columns([(place, reference)])
        return True

    def _fit_end(self, sample: Sample, columns: list[Difference]) -> None:
        ends, classes = np.unique(sample.contexts[-1], return_inverse=True)
        columns = columns + self._factors(sample, self._next) if len(ends) > 1 else []
        self._classes(sample, sample.tree(columns, classes, 2), columns, ends, classes=classes, size=2)
        self._targets["size"][len(self._sizes)] = 2

    def _fit_reward(self, evidence: Evidence, noisy: bool = False) -> None:
        """A noisy reward is predicted from the pair alone, which is all that its mean needs."""
        sample, values = Sample(*evidence[:3]), np.ascontiguousarray(evidence.rewards)
        negligible = _ROUNDING * np.ptp(values[:, 0])
        noisy |= (values[:, 1] > sample.counts * negligible**2).any()
        columns = self._before(sample) + sample.add_columns([] if noisy else self._changes) if negligible else []
        plain = self._plain(columns)
        columns += self._factors(sample, self._next) if negligible and not noisy else []
        states = first_rows(keys_of(sample, [(place, ZERO) for place in self._state])) if noisy else None
        found = explain_rewards(sample, values, negligible, columns, plain, states)
        if noisy:
            predictor = noisy_mean(sample, found.tree, self._plain(found.columns), found.left)
        else:
            predictor = steady(sample, found.tree, self._plain(columns), None, values=found.left, negligible=negligible)
        self.work += sample.work
        if predictor is None:
            return self._fit_reward(evidence, noisy=True)
        self._predictors.append(predictor)
        self._terms.append(found.terms)

    def _fit_allowed(self, contexts: np.ndarray, allowed: np.ndarray) -> None:
        if not allowed.all():
            sample = Sample(contexts, np.ones(len(allowed)), np.ones(len(allowed)))
            columns, values = self._before(sample), np.column_stack([allowed - 0.499, np.zeros(len(allowed))])
            tree = sample.tree(columns, values=values, negligible=0.1)
            found = steady(sample, tree, self._plain(columns), None, values=values, negligible=0.1)
            self._predictors.append(found or noisy_mean(sample, tree, self._plain(columns), values))
            self.work += sample.work

    def _joined(self) -> Kernel:
        targets, root, outcomes, keys = self._targets, 0, 0, []
        targets["root"], cells = NONE, new_slots(sum(len(predictor.keys) for predictor in self._predictors))
        for target, (nodes, own_outcomes, columns, cell_keys) in zip(targets, self._predictors, strict=False):
            nodes["child"] += root * (nodes["child"] > 0)
            nodes["first"] += outcomes
            nodes["stop"] += outcomes
            target.root, target.first_key, target.stop_key = root, len(keys), len(keys) + len(columns)
            keys += [(*column, key_factor(*column)) for column in columns]
            target.chained = max([nodes["plus"].max(), *(plus for plus, _ in columns)]) >= self._next[0]
            fill_slots(cells, cell_keys + root, root + len(nodes) + np.arange(-len(cell_keys), 0))
            root, outcomes = root + len(nodes), outcomes + len(own_outcomes)
        onward, last = map(len, self._terms)
        targets[["first_term", "stop_term"]][ONWARD_REWARD:ALLOWED] = [(0, onward), (onward, onward + last)]
        targets["chained"][ONWARD_REWARD:ALLOWED] |= [(terms["plus"] >= self._next[0]).any() for terms in self._terms]
        nodes, outcomes = (np.concatenate(part) for part in list(zip(*self._predictors, strict=True))[:2])
        return Kernel(targets, nodes, outcomes, np.concatenate(self._terms), np.array(keys, KEY), cells)
