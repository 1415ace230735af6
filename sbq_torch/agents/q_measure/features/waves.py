"""Random Fourier features of the Gaussian kernel (Rahimi and Recht 2007): cosines in random directions.

The features come in runs, one for each part of `actions.py`. The first feature of a run is a constant.
"""

import math
from typing import NamedTuple

import numpy as np

from sbq_torch.jit import native, unsigned, vectorised

from .prior import STATE_SHARE, Prior

FAR = 1e4  # bandwidths from the centre; positions stop here, before float32 loses the phase
_FEWEST = 16  # features for a part
_single = np.float32
_SINE = tuple(map(_single, (1.570791, -0.645892, 0.079434, -0.004333)))  # sin(pi u / 2) within 1e-6, in odd powers


class Waves(NamedTuple):
    directions: np.ndarray  # [axes, features], in turns per bandwidth
    phases: np.ndarray  # in turns
    amplitudes: np.ndarray
    cuts: np.ndarray  # where each part's run begins, and the last ends
    centre: np.ndarray
    scale: np.ndarray  # per axis, 1 / bandwidth


def lay_out(count: int, shares: np.ndarray, prior: Prior) -> tuple[np.ndarray, np.ndarray]:
    """The amplitudes and cuts of about `count` features, for an action basis with these shares of the variance."""
    for_state = round(STATE_SHARE * count) if len(shares) else count
    sizes = np.maximum(np.round([for_state, *(count - for_state) * shares]), _FEWEST).astype(np.int64)
    variances, cuts = np.array([1.0, *prior.advantage_size**2 * shares]), np.cumsum([0, *sizes])
    amplitudes = np.repeat(np.sqrt(2 * variances / sizes), sizes)
    amplitudes[cuts[:-1]] = np.sqrt(variances)
    return amplitudes.astype(_single), cuts


def by_part(cuts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[features, parts]: each weight in its own part's column."""
    return np.repeat(np.eye(len(cuts) - 1), np.diff(cuts), axis=0) * weights[:, None]


def draw(rng: np.random.Generator, labels: np.ndarray, cuts: np.ndarray, prior: Prior) -> tuple[np.ndarray, np.ndarray]:
    """Directions and phases."""
    shape, shared = (len(labels), cuts[-1]), np.arange(cuts[-1]) < cuts[1]
    widths = np.where(shared, 1, prior.advantage_width) * np.where(shared, *prior.spreads) ** rng.uniform(
        -1, 1, cuts[-1]
    )
    # A uniform turn per level makes any two labels unrelated. Each feature heeds about one discrete axis.
    heeds = rng.random(shape) < 1 / max(labels.sum(), 2)
    directions = np.where(labels[:, None], rng.random(shape) * heeds, rng.normal(size=shape) / (math.tau * widths))
    phases = rng.random(cuts[-1])
    directions[:, cuts[:-1]] = phases[cuts[:-1]] = 0.0
    return directions.astype(_single), phases.astype(_single)


@vectorised
def _cosines(waves: Waves, turns: np.ndarray) -> None:
    """Turn angles into features, in place. It uses a polynomial, since calls to cos would not be vectorised."""
    for feature in range(unsigned(len(turns))):
        turn = turns[feature] + waves.phases[feature]
        u = abs(turn - np.floor(turn) - _single(0.5)) * _single(4.0) - _single(1.0)
        v = u * u
        turns[feature] = waves.amplitudes[feature] * u * (_SINE[0] + v * (_SINE[1] + v * (_SINE[2] + v * _SINE[3])))


@vectorised
def embed(waves: Waves, obs: np.ndarray, out: np.ndarray) -> None:
    for feature in range(unsigned(len(out))):
        out[feature] = 0.0
    for axis in range(unsigned(len(obs))):
        position = _single(min(max((obs[axis] - waves.centre[axis]) * waves.scale[axis], -FAR), FAR))
        for feature in range(unsigned(len(out))):
            out[feature] += position * waves.directions[axis, feature]
    _cosines(waves, out)


@vectorised
def add_up(cuts: np.ndarray, features: np.ndarray, weights: np.ndarray, parts: np.ndarray) -> None:
    for part in range(len(parts)):
        total = _single(0.0)
        for feature in range(unsigned(cuts[part]), unsigned(cuts[part + 1])):
            total += features[feature] * weights[feature]
        parts[part] = total


@native
def _cosine_rows(waves: Waves, turns: np.ndarray) -> None:
    for row in range(len(turns)):
        _cosines(waves, turns[row])


@native
def _add_up_rows(cuts: np.ndarray, features: np.ndarray, weights: np.ndarray, parts: np.ndarray) -> None:
    for row in range(len(features)):
        add_up(cuts, features[row], weights, parts[row])


def features_of(waves: Waves, obs: np.ndarray) -> np.ndarray:
    """`embed`, for a batch."""
    with np.errstate(over="ignore"):
        turns = ((obs - waves.centre) * waves.scale).clip(-FAR, FAR).astype(_single) @ waves.directions
    _cosine_rows(waves, turns)
    return turns


def parts_of(waves: Waves, features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    _add_up_rows(waves.cuts, features, weights, parts := np.empty((len(features), len(waves.cuts) - 1)))
    return parts
