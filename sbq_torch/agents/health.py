"""Running figures on an agent's TD errors, which feed its diagnostics and reveal divergence."""

import numpy as np

from sbq_torch.errors import DivergenceError
from sbq_torch.jit import inline, native

MEAN_ERROR, PEAK_ERROR, PEAK_REWARD = range(3)
_OVERFLOWING = 1e150
_TOLERATED_GROWTH = 1e6


def new_health() -> np.ndarray:
    return np.zeros(3)


@inline
def record(health: np.ndarray, reward: float, error: float) -> bool:
    """Note one TD error, and return whether it is safe to go on. The mean spans about 1,000 steps."""
    size = abs(error)
    health[MEAN_ERROR] = 0.999 * health[MEAN_ERROR] + (0.001 * size + 1e-300)  # denormal numbers are slow
    if abs(reward) > health[PEAK_REWARD]:
        health[PEAK_REWARD] = abs(reward)
    if not size <= health[PEAK_ERROR]:
        health[PEAK_ERROR] = size
    return size < _OVERFLOWING


@native
def record_all(health: np.ndarray, rewards: np.ndarray, errors: np.ndarray) -> None:
    for row in range(len(rewards)):
        record(health, rewards[row], errors[row])


def mean_error(health: np.ndarray, steps: int) -> float:
    return float(health[MEAN_ERROR]) / (1 - 0.999 ** max(steps, 1))


def check_overflow(health: np.ndarray, advice: str) -> None:
    if not health[PEAK_ERROR] < _OVERFLOWING:
        raise DivergenceError(f"the values diverged: TD errors reached {health[PEAK_ERROR]:.3g}; {advice}")


def check_growth(health: np.ndarray, gamma: float, steps: int, initial_value: float, advice: str) -> None:
    """Raise if a TD error was far larger than any return that the rewards so far could add up to."""
    explained = health[PEAK_REWARD] / max(1 - gamma, 1 / max(steps, 1)) + abs(initial_value)
    if health[PEAK_REWARD] > 0 and not health[PEAK_ERROR] <= _TOLERATED_GROWTH * explained:
        raise DivergenceError(
            f"the values diverged by step {steps:,}: TD errors reached {health[PEAK_ERROR]:.3g} "
            f"with rewards of at most {health[PEAK_REWARD]:.3g}; {advice}"
        )
