"""Learning the kernel from counts: which targets there are, in what order, and what each may depend on."""

import itertools
import math
import operator
from typing import NamedTuple

import numpy as np

from .cells import first_rows, is_function, keys_of
from .growing import LEVELS
from .joining import Target, joined, no_kernel
from .picking import picks_of
from .predictors import Predictor, noisy_classes, noisy_mean, steady
from .references import changes_of, graded, likely_ways, own_way
from .rewards import explain_rewards
from .sample import Sample, Tree
from .trees import ACTION, PICKED, PLACE, STATE, ZERO, Difference, Kernel

ROUNDING = 1e-6  # of a reward, which may have passed through float32
_MOST_COMPARED = 10
_LEAST_SKILL = 0.3


class Evidence(NamedTuple):
    """A row for each distinct transition."""

    contexts: np.ndarray
    counts: np.ndarray
    support: np.ndarray
    pairs: np.ndarray  # a number for each
    rewards: np.ndarray  # the mean, and the sum of squares round it

    def ending(self, ended: bool) -> "Evidence":
        """The rows that end an episode, or those that do not. If there are none, any row stands in."""
        chosen = self.contexts[:, -1] == ended
        return self if chosen.all() else Evidence(*(column[chosen if chosen.any() else [0]] for column in self))


class Fit:
    """One fit of the kernel, and the work that it took."""

    def __init__(self, sizes: list[int], actions: int) -> None:
        self._sizes, self._actions = sizes, actions
        self._state, self._next = (range(STATE + at * len(sizes), STATE + (at + 1) * len(sizes)) for at in (0, 1))
        self._places = np.zeros(self._next.stop + 1, PLACE)
        self._places["levels"][STATE:] = [*sizes, *sizes, 2]
        self._changes: list[Difference] = []
        self._samples: list[Sample] = []
        self._forks = False  # whether any pair has had two outcomes

    @property
    def work(self) -> float:
        return sum(sample.work for sample in self._samples)

    def kernel(self, evidence: Evidence, masks: tuple[np.ndarray, np.ndarray]) -> Kernel:
        """`masks` are contexts, and whether each one's action is allowed. There is no kernel if it has no skill."""
        picks = picks_of(evidence.contexts, evidence.rewards[:, 0], self._sizes, self._actions)
        for contexts in (evidence.contexts, masks[0]):
            contexts[:, PICKED] = contexts[np.arange(len(contexts)), picks[contexts[:, ACTION]]]
        self._forks = not is_function(evidence.pairs, np.arange(len(evidence.pairs)))
        end, by_arrival = self._end(evidence)
        onward = evidence if by_arrival else evidence.ending(False)
        moves = self._moves(onward)
        if not self._has_skill(onward, moves):
            return no_kernel()
        rewards = self._reward(evidence.ending(False), True), self._reward(evidence.ending(True), by_arrival)
        outcomes = [*moves, end] if by_arrival else [end, *moves]
        return joined([*outcomes, *rewards, self._allowed(*masks)], self._places, picks, self._next.start)

    def _has_skill(self, evidence: Evidence, moves: list[Target]) -> bool:
        """Whether other pairs foretell a move at all well, beside its own other tries. Staying put is too easy."""
        pairs, counts = first_rows(evidence.pairs), evidence.counts
        tries = np.bincount(pairs, counts)[pairs]
        moved = (evidence.contexts[:, self._state] != evidence.contexts[:, self._next]).any(axis=1)
        weights = (moved & (tries > 1)) * counts / tries
        by_others = (weights * math.prod(target.predictor.hits for target in moves if target.predictor)).sum()
        return 1 + by_others >= _LEAST_SKILL * (weights * (counts - 1) / np.maximum(tries - 1, 1)).sum()

    # Columns

    def _sample(self, contexts: np.ndarray, counts: np.ndarray, support: np.ndarray) -> Sample:
        self._samples.append(Sample(contexts, counts, support))
        return self._samples[-1]

    def _factors(self, sample: Sample, places: range) -> list[Difference]:
        """Where moves have no noise, a few factors are also compared with each other."""
        plain = sample.add_columns([(place, ZERO) for place in places])
        wide = [place for place, _ in plain if self._places["levels"][place] > 2]
        compares = 1 < len(wide) <= _MOST_COMPARED and not self._forks
        return plain + sample.add_columns(list(itertools.combinations(wide, 2))) if compares else plain

    def _before(self, sample: Sample) -> list[Difference]:
        return sample.add_columns([(ACTION, ZERO), (PICKED, ZERO)]) + self._factors(sample, self._state)

    def _plain(self, columns: list[Difference]) -> list[Difference]:
        """Those that are no comparison, in the order in which to do without them."""
        kept = [column for column in columns if column[1] == ZERO or column in self._changes]
        return sorted(kept, key=lambda column: (column[0] not in self._state, column[1] != ZERO))

    # Targets

    def _classes(
        self, sample: Sample, pairs: np.ndarray, tree: Tree, columns: list[Difference], classes: np.ndarray, size: int
    ) -> Predictor:
        plain = self._plain(columns)
        found = steady(sample, tree, plain, classes=classes, size=size) if is_function(pairs, classes) else None
        choices = [column for column in plain if column[0] < self._next.start]
        return found or noisy_classes(sample, tree, choices, classes)

    def _end(self, evidence: Evidence) -> tuple[Target, bool]:
        """Goals and hazards are usually places. If the next state tells whether an episode ends, it is asked last."""
        sample, found = self._sample(*evidence[:3]), None
        ends, classes = np.unique(sample.contexts[-1], return_inverse=True)
        after = self._factors(sample, self._next) if len(ends) > 1 else []
        if not ends.all() and is_function(keys_of(sample, self._plain(after)), classes):
            found = steady(sample, sample.tree(after, classes, 2), self._plain(after), classes=classes, size=2)
        by_arrival = found is not None
        if found is None:
            before = self._before(sample)
            found = self._classes(sample, evidence.pairs, sample.tree(before, classes, 2), before, classes, 2)
        return Target(found, self._next.stop, ends[:, None]), by_arrival

    def _moves(self, evidence: Evidence) -> list[Target]:
        sample = self._sample(*evidence[:3])
        columns = self._before(sample)
        if events := self._events(sample, evidence.pairs, columns):
            return [events]
        return [self._factor(sample, evidence.pairs, factor, columns) for factor in range(len(self._state))]

    def _events(self, sample: Sample, pairs: np.ndarray, columns: list[Difference]) -> Target | None:
        """Where a few random events each move many factors, one tree predicts the event."""
        few = sample.contexts[:, : 2 * LEVELS]
        for contexts in (few, sample.contexts):
            places = zip(self._state, self._next, self._places["levels"][self._next], strict=True)
            ways = [(place, own_way(contexts, place, own, size), size) for own, place, size in places]
            changes = np.array([changes_of(contexts, *way) for way in ways])
            firsts, classes = np.unique(first_rows(sample.mixed(changes)), return_inverse=True)
            are_few = len(firsts) <= min(2 * changes.any(axis=1).sum(), LEVELS)
            if not are_few or np.count_nonzero(changes[:, firsts]) < 2 * len(firsts):
                return None
        self._places[self._next] = [(*way, size) for _, way, size in ways]
        self._changes += zip(self._next, self._state, strict=True)
        tree = sample.tree(columns, classes, len(firsts))
        predictor = self._classes(sample, pairs, tree, columns, classes, len(firsts))
        return Target(predictor, self._next.start, changes.T[firsts])

    def _factor(self, sample: Sample, pairs: np.ndarray, factor: int, columns: list[Difference]) -> Target:
        """The columns gain this factor's change, since one event may move several factors."""
        own, place, found = self._state[factor], self._next[factor], []
        size, others = int(self._places["levels"][place]), [other for other in (ACTION, *self._state) if other != own]
        for way in likely_ways(sample, place, own, others, size):
            changes, classes, widths = graded(changes_of(sample.contexts, place, way, size))
            tree = sample.tree(columns, classes, size if widths.max() == 1 else len(changes))
            evidence = round(tree.evidence - sample.counts @ np.log(widths)[classes], 6)
            found.append((evidence, tree, changes, classes, way))
            sample.work += 20_000 + 30 * len(classes)
            if len(changes) == 1:
                break
        _, tree, changes, classes, way = max(found, key=operator.itemgetter(0))
        predictor, self._places[place] = self._classes(sample, pairs, tree, columns, classes, size), (*way, size)
        if len(changes) > 1:
            self._changes.append((place, way.reference))
            columns += sample.add_columns([(place, way.reference)])
        return Target(predictor, place, changes[:, None])

    def _reward(self, evidence: Evidence, knows_arrival: bool, noisy: bool = False) -> Target:
        """A noisy reward is predicted from the pair alone, which is all that its mean needs."""
        sample, values = self._sample(*evidence[:3]), np.ascontiguousarray(evidence.rewards)
        negligible = ROUNDING * np.ptp(values[:, 0])
        noisy |= (values[:, 1] > sample.counts * negligible**2).any()
        noisy |= not (knows_arrival or is_function(evidence.pairs, values[:, 0], negligible))
        looks_ahead = bool(negligible and knows_arrival and not noisy)
        columns = self._before(sample) + sample.add_columns(self._changes if looks_ahead else []) if negligible else []
        summed = self._plain(columns)
        columns += self._factors(sample, self._next) if looks_ahead else []
        states = first_rows(keys_of(sample, [(place, ZERO) for place in self._state])) if noisy else None
        _, terms, columns, tree, left, variances = explain_rewards(sample, values, negligible, columns, summed, states)
        if noisy:
            causes = {*tree.columns, *terms[["plus", "minus"]][terms["plus"] != ACTION].tolist()}
            return Target(noisy_mean(sample, tree, self._plain(columns), left, variances, causes), terms=terms)
        predictor = steady(sample, tree, self._plain(columns), values=left, negligible=negligible)
        return Target(predictor, terms=terms) if predictor else self._reward(evidence, knows_arrival, noisy=True)

    def _allowed(self, contexts: np.ndarray, allowed: np.ndarray) -> Target:
        if allowed.all():
            return Target(None)
        sample = self._sample(contexts, np.ones(len(allowed)), np.ones(len(allowed)))
        columns, values = self._before(sample), np.column_stack([allowed - 0.499, np.zeros(len(allowed))])
        tree, plain = sample.tree(columns, values=values, negligible=0.1), self._plain(columns)
        certain = steady(sample, tree, plain, values=values, negligible=0.1)
        return Target(certain or noisy_mean(sample, tree, plain, values))
