"""QMeasure in feature space: one pass adds the whole log to the sums, and then sweeps go on until the values settle."""

import math

import numpy as np
import torch

from sbq_torch.agents.caution import Caution
from sbq_torch.agents.q_measure.agent import QMeasure
from sbq_torch.agents.q_measure.features import measures, samples
from sbq_torch.agents.q_measure.features.block import DUE, LEARNED, Block
from sbq_torch.agents.q_measure.features.scale import note_rewards, stored_bounds
from sbq_torch.agents.q_measure.features.waves import features_of, parts_of

from ..habits import Habits
from ..rows import Log
from .fitted import Onward, as_block, horizon_of, misfit

_CHUNK = 2048
_SAMPLE = 4096  # of next states, on which their values are fitted; and of rows, on which the noise is measured
_ROUNDS, _PROBES = 6, 8
MIS=1
_FAINTEST = 1e-3  # gain to go by, in the unit of the rewards: rounding and the ridge leave about as much
_SETTLED = 1e-3  # the change that may still be to come, as a share of the values' spread


def learn(agent: QMeasure, log: Log, habits: Habits) -> Caution:
    store, state, rows = agent._keeper, agent._bound().value, as_block(agent, log)
    note_rewards(agent, rows)
    samples.offer(agent, _part(rows, slice(_SAMPLE)), 1.0)
    store.follow_spread(agent, state, None, True)
    sums = store.sums(agent)
    for first in range(0, log.size, _CHUNK):
        part = _part(rows, slice(first, first + _CHUNK))
        here, there = features_of(state.waves, part.obs), features_of(state.waves, part.next_obs)
        measures.add(sums, store.embedded(agent, part, here, there, np.zeros(len(here))), 1.0)
    state.weights[:], noise = _solve(agent, log, habits)
    state.waiting.counts[[LEARNED, DUE]] = log.size, 1
    return habits.caution(noise * state.scale[0].unit)


def _part(rows: Block, part: slice) -> Block:
    return Block._make(column[part] for column in rows)


class _Values:
    """The cautious values of some rows' next states, by q's weights."""

    def __init__(self, agent: QMeasure, log: Log, habits: Habits) -> None:
        self._state, basis = agent._bound().value, agent._keeper.in_torch
        self._onward, self.features = Onward(log, habits), features_of(self._state.waves, log.next_obs)
        choices = torch.from_numpy(self._onward.choices)
        self._coefficients = basis.coefficients(choices.flatten(0, 1)).unflatten(0, choices.shape[:2]).numpy()

    def __call__(self, weights: np.ndarray, noise: float) -> np.ndarray:
        parts = parts_of(self._state.waves, self.features, weights)
        shared = len(self._coefficients) == 1
        values = parts @ self._coefficients[0].T if shared else np.einsum("rcp,rp->rc", self._coefficients, parts)
        return self._onward.cautious(values, noise).max(axis=1).clip(*stored_bounds(self._state.scale[0]))


def _solve(agent: QMeasure, log: Log, habits: Habits) -> tuple[np.ndarray, float]:
    """Return q's weights, and the noise for `Habits.caution`. The ridge and the noise settle along with the values."""
    store, state, horizon = agent._keeper, agent._bound().value, horizon_of(agent)
    sums, scale, ridge, probe = (
        store.sums(agent),
        state.scale[0],
        agent._arrays["feature_ridge"],
        log.take(slice(_SAMPLE)),
    )
    anchors, probed = (
        _Values(agent, log.take(np.flatnonzero(~log.terminated)[:_SAMPLE]), habits),
        _Values(agent, probe, habits),
    )
    here, coefficients = features_of(state.waves, probe.obs), store.coefficients(as_block(agent, probe, counts=False))
    weights, noise = np.zeros(len(sums.mu), np.float32), 0.0
    for _ in range(_ROUNDS):
        sweep, recent = measures.Sweep(sums, scale, anchors.features[:, : len(sums.onward)], ridge.item()), []
        values = anchors(weights, noise)
        for _ in range(horizon):
            recent.append(sweep(values))
            values, before = anchors(recent[-1], noise), values
            if not len(values) or horizon * np.abs(values - before).max() <= _SETTLED * np.ptp(values):
                recent = recent[-1:]
                break
        weights = recent[-1]
        targets = (probe.rewards - scale.rate) / scale.unit + agent.gamma * ~probe.terminated * probed(weights, noise)
        errors = targets - (parts_of(state.waves, here, weights) * coefficients).sum(axis=1)
        variance, freedom = np.mean(errors**2), sweep.freedom(agent.rng, _PROBES)
        ridge[:] = sweep.likelier_ridge(ridge.item(), weights, variance, freedom)
        regions = max(freedom / max(coefficients.shape[1] - 1, 1), 1.0)
        noise = math.sqrt(variance * regions / log.size + MIS*misfit(log, habits, errors)) + _FAINTEST
    agent._arrays["feature_error"][:] = math.sqrt(variance)
    return np.mean(recent[-max(len(recent) // 4, 1) :], axis=0), noise  # sweeps may circle rather than settle
