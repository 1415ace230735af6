"""What the broadcasting agents share: a metric, a radius, and the neighbours that these give each state."""

import functools
import warnings
from typing import Any

from gymnasium import Space

from ..errors import number
from ..metrics import MetricLike, as_metric, build_geometry, lacks_structure
from ..neighbours import Graph, build_graph
from ..settings import Setting
from .tabular import TabularAgent


class NoStructureWarning(UserWarning):
    """The observation space gives a broadcasting agent nothing to generalise over."""


class BroadcastingAgent(TabularAgent):
    """A tabular agent whose updates reach the states within `radius` of the one visited."""

    radius = Setting(number, 0, fixed=True)
    metric = Setting(as_metric, fixed=True)

    def __init__(
        self, observation_space: Space, action_space: Space, *, metric: MetricLike, radius: float, **settings: Any
    ) -> None:
        super().__init__(observation_space, action_space, **settings)
        self.metric, self.radius = metric, radius
        self.geometry = build_geometry(self.metric, self.factors, self.radius)
        if lacks_structure(self.metric, self.factors):
            warnings.warn(
                f"{observation_space} has no known structure, so {type(self).__name__} broadcasts nowhere; "
                "describe the state by its factors (MultiDiscrete), as sbq_envs.make does for toy-text tasks",
                NoStructureWarning,
                stacklevel=1,  # one place, so Python shows it once
            )

    @functools.cached_property
    def graph(self) -> Graph:
        return build_graph(self.geometry, self.index)

    def forget_views(self, buffers_changed: bool = True) -> None:
        super().forget_views(buffers_changed)
        if buffers_changed:
            vars(self).pop("graph", None)
