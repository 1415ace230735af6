"""What a log says about the policy learned from it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

ENOUGH_COVERAGE = 0.8  # below this, too much of an estimate is a guess from other states


class Interval(NamedTuple):
    estimate: float
    low: float  # of the 95% interval
    high: float

    def __str__(self) -> str:
        if math.isnan(self.estimate):
            return "unknown"
        width = max(self.high - self.low, 1e-4 * abs(self.estimate)) or 1.0
        digits = max(1 - math.floor(math.log10(width)), 0)
        return "{:,.{d}f} (95% interval {:,.{d}f} to {:,.{d}f})".format(*self, d=digits)


@dataclass(frozen=True)
class LogResult:
    """Returns are discounted, from the first states of the log's episodes. An episode that was cut short goes on.

    estimate, low, high: the learned policy's return, and its 95% interval. The estimate is NaN if nothing can be said.
    logged: the same for the policy that made the log.
    gain: the same for the first less the second.
    coverage: the share of the learned policy's steps for which the log shows its action, in or near that state.
    """

    estimate: float
    low: float
    high: float
    logged: Interval
    gain: Interval
    coverage: float
    rows: int
    episodes: int
    gamma: float

    @property
    def learned(self) -> Interval:
        return Interval(self.estimate, self.low, self.high)

    @property
    def improved(self) -> bool:
        """Whether the log establishes that the learned policy is the better one."""
        return self.gain.low > self._rounding and self.coverage >= ENOUGH_COVERAGE

    @property
    def _rounding(self) -> float:
        return 1e-6 * abs(self.estimate)

    @property
    def verdict(self) -> str:
        if self.improved:
            return "An improvement is established: the learned policy is better than the logged one."
        if self.coverage < ENOUGH_COVERAGE:
            return "The log cannot tell which policy is better: it shows too little of what the learned one would do."
        if self.gain.high < -self._rounding:
            return "The learned policy is worse than the logged one. Keep the logged one."
        return "The log cannot tell which policy is better: the difference is within the noise."

    def lines(self) -> dict[str, str]:
        return {
            "Learned policy's return": str(self.learned),
            "Logged policy's return": str(self.logged),
            "Gain": str(self.gain),
            "Coverage": f"{self.coverage:.0%} of the learned policy's steps",
        }

    def __str__(self) -> str:
        return "\n".join([*(f"{name + ':':25} {text}" for name, text in self.lines().items()), self.verdict])
