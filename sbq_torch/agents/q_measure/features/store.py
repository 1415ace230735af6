"""The features store: its buffers, when it learns, and how its bandwidth follows the data."""

import functools
from typing import Any

import numpy as np
import threadpoolctl
import torch

from ..choices import WIDEST, checked_bandwidth, checked_widening
from ..store import Measures
from . import block, measures, samples, waves
from .block import DUE, LEARNED, WAITING, Block
from .frozen import FrozenFeatures
from .keeper import InFeatureSpace
from .prior import relative_bandwidth
from .rule import ACTING, LATEST, State
from .scale import note_rewards
from .waves import Waves, features_of, parts_of

_BLOCK = 512
_PROBES = 2
# A sweep's policy has errors of its own, which averages cancel. By row of the weights: the c of each average.
_AVERAGES = np.array([[3.0], [10.0], [np.inf]])
_OUTGROWN = 1.5
_ERROR_MEMORY = 1000  # steps, in the mean TD error


@functools.cache
def _blas() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def _steps_until_learning(steps: int) -> int:
    """Soon while each transition is news, and at most a block."""
    return min(max(steps // 32, min(steps // 3, 64), 1), _BLOCK)


class FeatureStore(InFeatureSpace):
    """Until the first block is full, its transitions are learned afresh each time, as the bandwidth is far from set."""

    def __init__(self, agent: Any) -> None:
        axes, given = agent.axes, agent.bandwidth is not None
        super().__init__(agent, _BLOCK, 1)
        self._labels, count = axes.discrete & (not given), self.cuts[-1]
        sigma = (
            checked_bandwidth("bandwidth", agent.bandwidth, axes.size) if given else np.where(self._labels, 1, WIDEST)
        )
        agent.add_buffer("sigma", sigma, layout=given)
        arrays = dict(
            zip(("directions", "phases"), waves.draw(agent.rng, self._labels, self.cuts, self.prior), strict=True)
        )
        shapes = {"mu": (count, count), "onward": (self.cuts[1], count), "weights": (len(_AVERAGES), count)}
        arrays |= {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        arrays |= {"paid": np.zeros((2, count)), "centre": np.zeros(axes.size)}
        arrays |= {"error": np.zeros(1), "ridge": np.ones(1)}
        for name, array in arrays.items():
            agent.add_buffer(f"feature_{name}", array)
        agent.add_buffer("feature_traces", np.zeros(count, np.float32), per_env=True)
        samples.add_samples(agent)

    def compiled_state(self, agent: Any) -> State:
        names = ("directions", "phases", "centre", "weights")
        directions, phases, centre, weights = (agent._arrays[f"feature_{name}"] for name in names)
        found = Waves(directions, phases, self.amplitudes, self.cuts, centre, 1 / agent._arrays["sigma"])
        return self._state(agent, found, weights)

    def attend(self, agent: Any) -> None:
        state = agent._bound().value
        counts = state.waiting.counts
        if counts[WAITING] < counts[DUE]:
            return
        steps = int(counts[LEARNED] + counts[WAITING])
        with _blas().limit(limits=1):  # these matrices are small, and results must not depend on the cores
            self._learn(agent, state, block.rows_waiting(state.waiting), steps)
        if steps >= _BLOCK:
            counts[LEARNED], counts[WAITING] = steps, 0
        counts[DUE] = min(counts[WAITING] + _steps_until_learning(steps), _BLOCK)

    def sums(self, agent: Any) -> measures.Sums:
        return measures.Sums._make(agent._arrays[f"feature_{name}"] for name in measures.Sums._fields)

    def _learn(self, agent: Any, state: State, rows: Block, steps: int) -> None:
        sums, share, c = self.sums(agent), len(rows.rewards) / steps, agent.c or self.prior.c
        afresh = share == 1
        for array in (*sums, agent._arrays["sample_offers"]) if afresh else ():
            array[:] = 0
        samples.offer(agent, rows, c)
        self.follow_spread(agent, state, None if afresh else sums, steps == 1)
        factor, shift = note_rewards(agent, rows)
        state.weights[:] *= factor
        agent._arrays["feature_error"] *= factor
        state.weights[:, 0] += shift
        # Tied steps of c / (n + c - 1) give transition n a weight of about n ** (c - 1).
        measures.add(sums, self._embed(agent, state, rows, afresh), (1 - share) ** (c - 1))
        latest = self._sweep(agent, state, sums)
        state.weights[:] += np.minimum(_AVERAGES * share, 1) * (latest - state.weights)

    def follow_spread(self, agent: Any, state: State, sums: measures.Sums | None, is_first: bool) -> None:
        """Take up another bandwidth once the states have spread much further than this one suits, or much less."""
        sample, sigma = samples.samples_of(agent), agent._arrays["sigma"]
        states = np.vstack([sample.obs[::2], sample.next_obs[::2]])
        centre, spread = samples.centre_and_spread(states)
        suited = agent.bandwidth_scale * relative_bandwidth(len(sigma)) * spread.clip(1 / WIDEST, WIDEST)
        suited = np.where(spread > 0, suited.clip(1 / WIDEST, WIDEST), WIDEST)
        suited = np.where(self._labels | (agent.bandwidth is not None), sigma, suited)
        if not is_first and (np.maximum(suited / sigma, sigma / suited) <= _OUTGROWN).all():
            return
        old = None if sums is None else features_of(state.waves, states)
        sigma[:], state.waves.scale[:] = suited, 1 / suited
        state.waves.centre[:] = np.where(self._labels, agent.axes.low, centre)
        if sums is None or old is None:
            state.weights[:] = 0.0
        else:
            measures.carry_over(sums, state.weights, old, features_of(state.waves, states), self.cuts)

    def _embed(self, agent: Any, state: State, rows: Block, afresh: bool) -> measures.Embedded:
        here, there = features_of(state.waves, rows.obs), features_of(state.waves, rows.next_obs)
        parts = [parts_of(state.waves, features, state.weights[ACTING]) for features in (here, there)]
        error, errors = agent._arrays["feature_error"], self._futures(agent, rows, *parts)[1]
        error += (1.0 if afresh else len(errors) / _ERROR_MEMORY) * (np.abs(errors).mean() - error)
        carried = np.zeros(len(errors)) if afresh else agent.gamma * self._carried(agent, rows, parts[0])
        return self.embedded(agent, rows, here, there, carried)

    def embedded(self, agent: Any, rows: Block, here: np.ndarray, there: np.ndarray, carried: Any) -> measures.Embedded:
        pairs = here * np.repeat(self.coefficients(rows).astype(np.float32), np.diff(self.cuts), axis=1)
        onward = there[:, : self.cuts[1]] * (agent.gamma * ~rows.terminated[:, None]).astype(np.float32)
        return measures.Embedded(pairs, rows.rewards, onward, np.column_stack([rows.envs, carried]))

    def _sweep(self, agent: Any, state: State, sums: measures.Sums) -> np.ndarray:
        sample = samples.samples_of(agent)
        features, allowed = features_of(state.waves, sample.next_obs), block.candidates(agent, sample.allowed)
        weights, ridge = state.weights[LATEST], agent._arrays["feature_ridge"]
        doubt = self.prior.doubt * float(sums.mu[0, 0])
        sweep = measures.Sweep(sums, state.scale[0], features[:, : self.cuts[1]], ridge.item() + doubt)
        for _ in range(self.prior.sweeps):
            weights = sweep(self._suprema(agent, parts_of(state.waves, features, weights), allowed))
        noise = self.prior.noise * agent._arrays["feature_error"].item() ** 2
        ridge[:] = sweep.likelier_ridge(ridge.item(), weights, noise, sweep.freedom(agent.rng, _PROBES))
        return weights

    # Tensors

    def frozen(self, agent: Any, bandwidth: torch.Tensor | None = None) -> FrozenFeatures:
        frozen, sigma = FrozenFeatures(agent._bound().value), agent._arrays["sigma"]
        if bandwidth is not None:
            smoothed = ~self._labels & (sigma < WIDEST)
            frozen.widen(checked_widening(bandwidth, sigma * smoothed), torch.from_numpy(smoothed))
        return frozen

    def measures(self, agent: Any) -> Measures:
        states, codes = map(torch.tensor, samples.samples_of(agent)[:2])
        frozen, mu = self.frozen(agent), states.new_full((len(states),), 1 / max(len(states), 1))
        if agent.actions.continuous:
            values = frozen.at(states, codes)
        else:
            values, codes = frozen.values(states, False).gather(1, codes.long())[:, 0], codes[:, 0].long()
        return Measures(states, codes, mu, mu * (values - self.value_level(agent)))

    def diagnostics(self, agent: Any) -> dict[str, float]:
        return {"train/atoms": len(samples.samples_of(agent).obs)}
