"""What an environment may offer beyond Gymnasium's interface. Having the member is enough; none need be inherited."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from sbq_torch.spaces.metric import Metric

from .model import FiniteModel, ScoreRange


class GridView(NamedTuple):
    """A slice of a task's states laid out on a grid."""

    observations: np.ndarray  # one per open cell, row by row
    is_open: np.ndarray  # [rows, columns]
    arrows: tuple[tuple[int, int] | None, ...]  # per action, the (row, column) direction drawn, or None for a dot


@runtime_checkable
class HasActionMasks(Protocol):
    def action_masks(self) -> Any:
        """A truth value for each action in the present state. `info["action_mask"]` serves as well."""


@runtime_checkable
class HasModel(Protocol):
    def finite_model(self) -> FiniteModel | None:
        """The exact model, by which policies are then scored."""


@runtime_checkable
class IsContinuing(Protocol):
    continuing: bool  # True if no episode terminates, so that policies are judged by their reward per step


@runtime_checkable
class HasHeuristic(Protocol):
    def heuristic(self, observations: np.ndarray) -> np.ndarray:
        """The index of the action that a rule of thumb takes, for each of a batch. Reports show it as a reference."""


@runtime_checkable
class HasFactorNames(Protocol):
    factor_names: Sequence[str]


@runtime_checkable
class HasScoreRange(Protocol):
    def score_range(self, max_steps: int) -> ScoreRange | None:
        """A random policy's return and a good one's, where there is no model."""


@runtime_checkable
class HasGridView(Protocol):
    def grid_view(self) -> GridView | None:
        """The states to draw as a map of values."""


@runtime_checkable
class HasMetric(Protocol):
    metric: Metric  # what `metric=benchmark` gives SBQ


@runtime_checkable
class HasStepCap(Protocol):
    max_steps: int | None


@runtime_checkable
class HasRecipe(Protocol):
    recipe: dict[str, Any]  # the name and settings that `sbq_envs.make` was given


@runtime_checkable
class KeepsStatistics(Protocol):
    """A wrapper whose running statistics can be frozen, as Gymnasium's normalising ones can."""

    update_running_mean: bool
