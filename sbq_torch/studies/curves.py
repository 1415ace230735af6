"""The learning curves of one agent on one environment, and what they say."""

from collections.abc import Mapping, Sequence

import numpy as np

from sbq_torch.errors import InputError, number

from .intervals import Estimate, first_reaching, mean_estimate, steps_estimate

NINETY = 0.9  # of the way from a random policy's return to the best


class Gap(float):
    """A target that is a gap to the optimum, in per cent. Any other number is a return."""

    def __str__(self) -> str:
        return f"{self:g}%"


def checked_target(target: float | str | None) -> float | None:
    """From a return, or text such as "-200" or "5%"."""
    if not isinstance(target, str):
        return target if target is None or isinstance(target, Gap) else number("target", target)
    try:
        level = float(target.strip().removesuffix("%"))
    except ValueError:
        raise InputError(f"target must be a return, or a gap such as 5%, not {target!r}") from None
    return Gap(number("target", level, 0)) if "%" in target else number("target", level)


def mean_height(steps: np.ndarray, curves: np.ndarray) -> np.ndarray:
    """The area under each curve, divided by the steps."""
    return np.trapezoid(curves, steps) / steps[-1] if steps[-1] else curves[..., 0]


class Curves:
    """Runs with the same evaluation points. Each kind has shape [runs, points], or is None if a run lacks it."""

    def __init__(self, runs: Sequence[Mapping[str, Sequence[float]]]) -> None:
        self.steps = np.array(runs[0]["step"])
        self.returns = np.array([run["mean_return"] for run in runs])
        self.normalised, self.per_step, self.gaps = (
            np.array([run[name] for run in runs]) if all(name in run for run in runs) else None
            for name in ("normalised_return", "reward_per_step", "gap_percent")
        )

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

    def against(self, target: float | None) -> tuple[np.ndarray | None, float]:
        """Curves that rise as an agent learns, and the level that they must reach."""
        if isinstance(target, Gap):
            return None if self.gaps is None else -self.gaps, -target
        return (self.normalised, NINETY) if target is None else (self.returns, target)

    def steps_to(self, target: float | None = None) -> Estimate | None:
        """To a target, or else to 90%. It is for the mean curve, so runs that never get there count against it."""
        curves, level = self.against(target)
        return None if curves is None else steps_estimate(self.steps, curves, level)

    def runs_reaching(self, target: float | None = None) -> int | None:
        curves, level = self.against(target)
        return None if curves is None else int((first_reaching(self.steps, curves, level) < np.inf).sum())
