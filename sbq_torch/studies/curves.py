"""The learning curves of one agent on one environment, and what they say."""

from collections.abc import Mapping, Sequence

import numpy as np

from .intervals import Estimate, first_reaching, mean_estimate, steps_estimate

NINETY = 0.9  # of the way from a random policy's return to the best


def mean_height(steps: np.ndarray, curves: np.ndarray) -> np.ndarray:
    """The area under each curve, divided by the steps."""
    return np.trapezoid(curves, steps) / steps[-1] if steps[-1] else curves[..., 0]


class Curves:
    """Runs with the same evaluation points. `returns` and `normalised` have shape [runs, points]."""

    def __init__(self, runs: Sequence[Mapping[str, Sequence[float]]]) -> None:
        self.steps = np.array(runs[0]["step"])
        self.returns = np.array([run["mean_return"] for run in runs])
        has_range = all("normalised_return" in run for run in runs)
        self.normalised = np.array([run["normalised_return"] for run in runs]) if has_range else None

    @classmethod
    def from_histories(cls, histories: Sequence[Sequence[Mapping[str, float]]]) -> "Curves":
        """From each run's `Trainer.history`."""
        return cls([{name: [row[name] for row in rows] for name in rows[0]} for rows in histories])

    @property
    def scores(self) -> np.ndarray:
        """Normalised returns where there are any, and plain ones otherwise."""
        return self.returns if self.normalised is None else self.normalised

    def final_return(self) -> Estimate:
        return mean_estimate(self.returns[:, -1])

    def area(self) -> Estimate:
        return mean_estimate(mean_height(self.steps, self.scores))

    def _against(self, target: float | None) -> tuple[np.ndarray | None, float]:
        return (self.normalised, NINETY) if target is None else (self.returns, target)

    def steps_to(self, target: float | None = None) -> Estimate | None:
        """To a return, or else to 90%. It is for the mean curve, so runs that never get there count against it."""
        curves, level = self._against(target)
        return None if curves is None else steps_estimate(self.steps, curves, level)

    def runs_reaching(self, target: float | None = None) -> int | None:
        curves, level = self._against(target)
        return None if curves is None else int((first_reaching(self.steps, curves, level) < np.inf).sum())
