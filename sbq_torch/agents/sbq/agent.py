"""SBQ as an agent: its settings and tables. The rule is in `rule.py`."""

import functools
import warnings
import zlib
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from sbq_torch.agents.configured import rate
from sbq_torch.agents.rules import Rules
from sbq_torch.agents.tabular.agent import TabularAgent
from sbq_torch.errors import NoStructureWarning, flag, number
from sbq_torch.exploration import acting_on
from sbq_torch.settings.declared import Setting
from sbq_torch.spaces.factors import Factors
from sbq_torch.spaces.metric import as_metric

from .geometry import Geometry, build_geometry, lacks_structure, names_levels
from .neighbours import Graph, build_graph
from .rule import Kernel, State, locate, q_values, update


class SBQ(TabularAgent):
    """Q-learning that also broadcasts each TD error to nearby states, with a weight that fades as they are visited.

    kernel_alpha: the step size of the broadcast; a number or a schedule.
    kernel_decay, radius: weights are exp(-kernel_decay d) up to the distance `radius`.
    beta0, beta_power: the broadcast counts beta0 / (1 + visits) ** beta_power towards a value.
    normalize: divide the weights by their sum over the neighbourhood. False is the paper's rule, and can diverge.
    metric: "auto", "hamming", "manhattan", "euclidean", a `Metric`, or a function of two observations.
    """

    kernel_alpha = rate(0.1, per_pair=True)
    kernel_decay = Setting(1.0, number, 0, fixed=True)
    radius = Setting(2.0, number, 0, fixed=True)
    beta0 = Setting(1.0, number, 0, fixed=True)
    beta_power = Setting(1.0, number, 0, fixed=True)
    normalize = Setting(True, flag, fixed=True)
    metric = Setting("auto", as_metric, fixed=True)

    rules = Rules(acting_on(q_values), update, q_values, masks=True)
    divergence_advice = "lower kernel_alpha or beta0, or use normalize=True"
    _locate = staticmethod(locate)
    _shaped: tuple[Factors, Geometry] | None = None

    def __init__(self, observation_space: Space, action_space: Space, **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        if lacks_structure(self.metric, self._factors):
            warnings.warn(
                f"{observation_space} has no known structure, so SBQ broadcasts nowhere; describe the state by its "
                "factors (MultiDiscrete), as sbq_envs.make does for toy-text tasks",
                NoStructureWarning,
                stacklevel=1,  # one place, so Python shows it once
            )
        self.add_table("kernel_q")
        self.add_table("beta", self.beta0)
        self.add_table("sent")
        self.add_table("share", columns=1)

    def _needs_fixed_sizes(self) -> bool:
        return names_levels(self.metric)

    def _geometry(self, factors: Factors) -> Geometry:
        if self._shaped is None or self._shaped[0] is not factors:
            self._shaped = factors, build_geometry(self.metric, factors, self.radius, self._binning.fitted(factors))
        return self._shaped[1]

    def _layout(self, factors: Factors) -> np.ndarray:
        geometry = self._geometry(factors)
        shaping = [self.beta0, self.beta_power, self.kernel_decay, self.normalize, zlib.crc32(geometry.costs.data)]
        return np.concatenate([super()._layout(factors), shaping, geometry.distances])

    @functools.cached_property
    def _graph(self) -> Graph:
        return build_graph(self._geometry(self._factors), self._directory)

    def _forget_views(self, buffers_changed: bool = True) -> None:
        super()._forget_views(buffers_changed)
        if buffers_changed:
            vars(self).pop("_graph", None)

    def compiled_state(self) -> State:
        views, weights = self.tables, np.exp(-self.kernel_decay * self._graph.geometry.distances)
        settings = (self.kernel_alpha.schedule, self.beta0, self.beta_power, self.normalize)
        kernel = Kernel(views.kernel_q, views.beta, views.sent, views.share, weights, *settings)
        policy, table = super().compiled_state()
        return State(policy, table, kernel, self._graph)

    def value_parts(self, obs: Any) -> dict[str, torch.Tensor]:
        total = self(obs)
        learned = self.lookup("q", obs).to(total)
        return {"Q": total, "QG": learned, "beta QK": total - learned}

    def diagnostics(self) -> dict[str, float]:
        beta, kernel_q = self.tables.beta[: len(self.seen)], self.tables.kernel_q[: len(self.seen)]
        return super().diagnostics() | {
            "train/mean_beta": float(beta.mean()) if beta.size else self.beta0,
            "train/max_beta_qk": float(np.abs(beta * kernel_q).max(initial=0)),
        }

    @classmethod
    def search_space(cls, trial: Any) -> dict[str, Any]:
        return super().search_space(trial) | {
            "kernel_alpha": trial.suggest_float("kernel_alpha", 0.01, 10, log=True),
            "kernel_decay": trial.suggest_float("kernel_decay", 0.1, 3, log=True),
            "radius": trial.suggest_int("radius", 1, 3),
            "beta_power": trial.suggest_float("beta_power", 0.3, 3, log=True),
        }
