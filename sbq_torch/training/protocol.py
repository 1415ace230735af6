"""When and how a run is evaluated."""

from dataclasses import dataclass

from sbq_torch.errors import number, whole


@dataclass
class Protocol:
    """Evaluate `episodes` episodes of at most `max_steps`, at step 0 and then `every` steps apart.

    With `exact`, the score comes from the task's model and no episodes are played.
    With `growth`, the gap widens to that share of the steps so far, in multiples of `every`. The points never depend
    on a run's length, so a longer run passes through those of a shorter one.
    """

    every: int
    growth: float
    episodes: int
    max_steps: int
    exact: bool = False

    def __post_init__(self) -> None:
        self.every, self.growth = whole("eval_every", self.every, 1), number("eval_growth", self.growth, 0)
        self.episodes = whole("eval_episodes", self.episodes, 1, 10**6)
        self.max_steps = whole("eval_max_steps", self.max_steps, 1)

    def next_point(self, step: int) -> int:
        """The first evaluation point at or after `step`."""
        if not self.growth:
            return -(-step // self.every) * self.every
        point = 0
        while point < step:
            point += self._gap(point)
        return point

    def points(self, steps: int, at_most: int) -> list[int]:
        """The first evaluations of a run of this length."""
        points = [0]
        while points[-1] < steps and len(points) < at_most:
            points.append(min(points[-1] + self._gap(points[-1]), steps))
        return points

    def _gap(self, point: int) -> int:
        return max(1, int(point * self.growth) // self.every) * self.every
