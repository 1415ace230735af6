"""QMeasure in feature space: one pass adds the whole log to the sums, and then sweeps go on until the values settle."""

import functools
from collections.abc import Callable

import numpy as np
import torch

from sbq_torch.agents.caution import Caution
from sbq_torch.agents.q_measure.agent import QMeasure
from sbq_torch.agents.q_measure.features import measures, samples
from sbq_torch.agents.q_measure.features.block import DUE, LEARNED, Block
from sbq_torch.agents.q_measure.features.scale import stored_bounds
from sbq_torch.agents.q_measure.features.waves import features_of, parts_of

from ..habits import Doubt, Habits
from ..rows import Log
from .fitted import Onward, Probe, as_block, horizon_of, take_in

_CHUNK = 2048
_SAMPLE = 4096  # of next states, on which their values are fitted
_ROUNDS, _PROBES = 6, 8
_SETTLED = 1e-3  # the change that may still be to come, as a share of the values' spread


def learn(agent: QMeasure, log: Log, habits: Habits) -> Caution:
    store, state, rows = agent._keeper, agent._bound().value, take_in(agent, log)
    samples.offer(agent, _part(rows, slice(_SAMPLE)), 1.0)
    store.follow_spread(agent, state, None, True)
    sums = store.sums(agent)
    for first in range(0, log.size, _CHUNK):
        part = _part(rows, slice(first, first + _CHUNK))
        here, there = features_of(state.waves, part.obs), features_of(state.waves, part.next_obs)
        measures.add(sums, store.embedded(agent, part, here, there, np.zeros(len(here))), 1.0)
    state.weights[:], doubt = _solve(agent, log, habits)
    state.waiting.counts[[LEARNED, DUE]] = log.size, 1
    return habits.caution(doubt, state.scale[0].unit)


def _part(rows: Block, part: slice) -> Block:
    return Block._make(column[part] for column in rows)


class _Values:
    """The cautious values of some rows' next states, by q's weights."""

    def __init__(self, agent: QMeasure, log: Log, habits: Habits) -> None:
        self._state, basis = agent._bound().value, agent._keeper.in_torch
        self.onward, self.features = Onward(log, habits), features_of(self._state.waves, log.next_obs)
        choices = torch.from_numpy(self.onward.choices)
        self._coefficients = basis.coefficients(choices.flatten(0, 1)).unflatten(0, choices.shape[:2]).numpy()

    def __call__(self, weights: np.ndarray, penalties: np.ndarray) -> np.ndarray:
        parts = parts_of(self._state.waves, self.features, weights)
        shared = len(self._coefficients) == 1
        values = parts @ self._coefficients[0].T if shared else np.einsum("rcp,rp->rc", self._coefficients, parts)
        return (values - penalties).max(axis=1).clip(*stored_bounds(self._state.scale[0]))


def _solve(agent: QMeasure, log: Log, habits: Habits) -> tuple[np.ndarray, Doubt]:
    """Return q's weights, and their errors. Those and the ridge settle along with the values."""
    store, state, probe = agent._keeper, agent._bound().value, Probe(log, habits)
    sums, scale, ridge, rows = store.sums(agent), state.scale[0], agent._arrays["feature_ridge"], probe.rows
    anchors = _Values(agent, log.take(np.flatnonzero(~log.terminated)[:_SAMPLE]), habits)
    after, here = _Values(agent, rows, habits), features_of(state.waves, rows.obs)
    coefficients, paid = store.coefficients(as_block(agent, rows)), (rows.rewards - scale.rate) / scale.unit
    weights, doubt = np.zeros(len(sums.mu), np.float32), Doubt()
    for _ in range(_ROUNDS):
        sweep = measures.Sweep(sums, scale, anchors.features[:, : len(sums.onward)], ridge.item())
        values_of = functools.partial(anchors, penalties=anchors.onward.penalties(doubt))
        weights = _settled(sweep, values_of, weights, horizon_of(agent))
        targets = paid + agent.gamma * ~rows.terminated * after(weights, after.onward.penalties(doubt))
        errors = targets - (parts_of(state.waves, here, weights) * coefficients).sum(axis=1)
        freedom = sweep.freedom(agent.rng, _PROBES)
        ridge[:] = sweep.likelier_ridge(ridge.item(), weights, np.mean(errors**2), freedom)
        doubt = probe.doubt(errors, freedom / max(coefficients.shape[1] - 1, 1))
    agent._arrays["feature_error"][:] = np.abs(errors).mean()
    return weights, doubt


def _settled(sweep: measures.Sweep, values_of: Callable, weights: np.ndarray, horizon: int) -> np.ndarray:
    """Sweep for a horizon at most. Sweeps that have not settled by then may be circling, so the last are averaged."""
    values, found = values_of(weights), []
    for _ in range(horizon):
        found.append(sweep(values))
        values, before = values_of(found[-1]), values
        if not len(values) or horizon * np.abs(values - before).max() <= _SETTLED * np.ptp(values):
            return found[-1]
    return np.mean(found[-horizon // 8 :], axis=0)
