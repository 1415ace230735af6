"""SBQ as an agent: its settings and tables. The rule is in `rule.py`."""

import functools
import warnings
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from sbq_torch.agents.configured import rate
from sbq_torch.agents.early import Early
from sbq_torch.agents.level import Lift
from sbq_torch.agents.tabular.adapting import Adapting
from sbq_torch.agents.tabular.greedy import tabular_rules
from sbq_torch.errors import InputError, NoStructureWarning, flag, number
from sbq_torch.schedules import Schedule, by_visits
from sbq_torch.settings.declared import Setting
from sbq_torch.spaces.factors import Factors
from sbq_torch.spaces.metric import as_metric

from .frozen import Broadcasts
from .geometry import Geometry, build_geometry, is_plain, lacks_structure, names_levels
from .neighbours import Graph, build_graph
from .quantities import checked_quantities, find_quantities, told_quantities
from .rule import Kernel, State, appraise, locate, q_values, update
from .tiles import FIRST_ACTION, ROWS, Tiles, lay_tiles, level_units

_NOISY_BETA_POWER = 0.2
_TILES_AVERAGED_AFTER = 40


class SBQ(Adapting):
    """Q-learning that also broadcasts each TD error to nearby states, with a weight that fades as they are visited.

    kernel_alpha: the step size of the broadcast; a number or a schedule.
    kernel_decay, radius: weights are exp(-kernel_decay d) up to the distance `radius`.
    beta0, beta_power: the broadcast counts beta0 / (1 + visits) ** beta_power towards a value. The power
        is 1 by default, and 0.2 on a noisy task.
    normalize: divide the weights by their sum over the neighbourhood. False is the paper's rule, and can diverge.
    metric: "auto", "hamming", "manhattan", "euclidean", a `Metric`, or a function of two observations.
    quantities: the discrete factors whose levels are ordered, for the "auto" metric: a list, or True for all. By
        default none is, except on a noisy task, where the first transitions decide.
    tiles: on a noisy task with the "auto" metric, also broadcast far, along one factor or a few at a time.
    """

    kernel_alpha = rate(0.1, per_pair=True)
    kernel_decay = Setting(1.0, number, 0, fixed=True)
    radius = Setting(2.0, number, 0, fixed=True)
    beta0 = Setting(1.0, number, 0, fixed=True)
    beta_power: Setting[float | None] = Setting(None, number, 0, fixed=True)
    normalize = Setting(True, flag, fixed=True)
    metric = Setting("auto", as_metric, fixed=True)
    quantities: Setting[bool | list[int] | None] = Setting(None, checked_quantities, fixed=True)
    tiles = Setting(True, flag, fixed=True)

    rules = tabular_rules(q_values, appraise, update)
    divergence_advice = "lower kernel_alpha or beta0, or use normalize=True"
    _locate = staticmethod(locate)
    _shaped: tuple[Factors, dict[bytes, Geometry]] | None = None

    def __init__(self, observation_space: Space, action_space: Space, **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        if lacks_structure(self.metric, self._told_labels()):
            warnings.warn(
                f"{observation_space} has no known structure, so SBQ broadcasts nowhere; describe the state by its "
                "factors (MultiDiscrete), as sbq_envs.make does for toy-text tasks, or pass quantities=True",
                NoStructureWarning,
                stacklevel=1,  # one place, so Python shows it once
            )
        self.add_table("kernel_q")
        self.add_table("beta", self.beta0)
        self.add_table("sent")
        self.add_table("share", columns=1)
        self._add_optional_buffer("tile_units", np.zeros(0, dtype=np.int64))  # on a noisy task; see `level_units`
        self._add_optional_buffer("tile_values", np.zeros((0, FIRST_ACTION + self.actions.count)))
        self._add_optional_buffer("tile_tries", np.zeros(0))

    @property
    def quantities_in_use(self) -> list[int]:
        """The factors that the "auto" metric treats as ordered."""
        return np.flatnonzero(~self._labels()).tolist()

    def _told_labels(self) -> np.ndarray:
        return self.axes.discrete & ~told_quantities(self.quantities, self.axes.size)

    def _labels(self) -> np.ndarray:
        self._follow_buffers()
        return self._arrays["tile_units"] == 0 if len(self._arrays["tile_units"]) else self._told_labels()

    def _may_adapt(self) -> bool:
        """Raw weights ask for the paper's rule to the letter."""
        return self.normalize and super()._may_adapt()

    def _lift(self, lift: Lift) -> None:
        super()._lift(lift)
        lift.charge(self.tables.kernel_q)
        lift.charge(self.tables.sent)

    # Noisy tasks

    def _adapt_to_noise(self, sample: Early, factors: Factors) -> None:
        states, ordered = factors.digits(sample.obs), ~self._told_labels()
        if self.quantities is None:
            ordered |= find_quantities(states, factors.digits(sample.next_obs), sample.rewards)
        self._hold("tile_units", level_units(states, ordered))
        if self.tiles and is_plain(self.metric) and self.beta0 and self.radius:
            rows = lay_tiles(factors.sizes, self._arrays["tile_units"], self.actions.count).tilings[:, ROWS].sum()
            self._resize("tile_values", rows)
            self._resize("tile_tries", self.actions.count)

    def _take_level(self, level: np.ndarray) -> None:
        super()._take_level(level)
        for name in ("tile_units", "tile_values", "tile_tries"):
            self._resize(name, 0)

    def _default_alpha(self) -> Schedule:
        """Where tiles do most of the learning, a pair's own step has only to correct them."""
        return by_visits(0.02, 0.6, 100) if len(self._arrays["tile_tries"]) else super()._default_alpha()

    @functools.cached_property
    def _tiles(self) -> Tiles:
        table, tries, units = (self._arrays[name] for name in ("tile_values", "tile_tries", "tile_units"))
        layout = lay_tiles(self._factors.sizes, units if len(tries) else units[:0], self.actions.count)
        if len(table) != layout.tilings[:, ROWS].sum() or len(tries) not in (0, self.actions.count):
            raise InputError("the agent's tiles do not match its factors; load a whole state_dict")
        return Tiles(layout, table, tries, np.zeros(len(layout.tilings), dtype=np.uint64))

    # The kernel

    def _needs_fixed_sizes(self) -> bool:
        return names_levels(self.metric)

    def _geometry(self, factors: Factors, labels: np.ndarray) -> Geometry:
        if self._shaped is None or self._shaped[0] is not factors:
            self._shaped = factors, {}
        known, key = self._shaped[1], labels.tobytes()
        if key not in known:
            known[key] = build_geometry(self.metric, factors, self.radius, self._binning.fitted(factors), labels)
        return known[key]

    def _layout(self, factors: Factors) -> np.ndarray:
        geometry, power = self._geometry(factors, self._told_labels()), self._beta_power(noisy=False)
        shaping = [self.beta0, power, self.kernel_decay, self.normalize, zlib.crc32(geometry.costs.data)]
        return np.concatenate([super()._layout(factors), shaping, geometry.distances])

    def _beta_power(self, noisy: bool) -> float:
        return self.beta_power if self.beta_power is not None else _NOISY_BETA_POWER if noisy else 1.0

    @functools.cached_property
    def _graph(self) -> Graph:
        # A lone factor can have too many levels for a table of distances, so only its tiles follow what was found.
        labels = self._labels() if self.axes.size > 1 else self._told_labels()
        return build_graph(self._geometry(self._factors, labels), self._directory)

    def _forget_views(self, buffers_changed: bool = True) -> None:
        super()._forget_views(buffers_changed)
        for name in ("_graph", "_tiles") if buffers_changed else ():
            vars(self).pop(name, None)

    def compiled_state(self) -> State:
        views, weights = self.tables, np.exp(-self.kernel_decay * self._graph.geometry.distances)
        settings = (self.kernel_alpha.schedule, self.beta0, self._beta_power(self.task_is_noisy), self.normalize)
        kernel = Kernel(views.kernel_q, views.beta, views.sent, views.share, weights, *settings)
        policy, table = super().compiled_state()
        if len(self._tiles.rows):  # a rare state's few visits may be long past, while its tiles have gone on learning
            table = table._replace(averaged_after=_TILES_AVERAGED_AFTER)
        return State(policy, table, kernel, self._graph, self._tiles)

    def _unseen_in_torch(self) -> Callable[[], Broadcasts] | None:
        if self.rules is not SBQ.rules or callable(self.metric):
            return None
        return lambda: Broadcasts(self._bound().value, self.value_level)

    def value_parts(self, obs: Any) -> dict[str, torch.Tensor]:
        total = self(obs)
        learned = self.lookup("q", obs).to(total) + self.value_level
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
