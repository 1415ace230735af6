"""AdaptiveSBQ as an agent: its settings and tables. The rule is in `rule.py`."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from sbq_torch.agents import level
from sbq_torch.agents.tabular.adapting import Adapting
from sbq_torch.agents.tabular.greedy import tabular_rules
from sbq_torch.errors import flag, number, whole
from sbq_torch.schedules import Schedule, by_visits
from sbq_torch.settings.declared import Setting
from sbq_torch.spaces.factors import Factors

from . import regrouping
from .beliefs import COUNTERS, Beliefs, State, appraise, locate, q_values
from .idle_factors import Merging
from .rule import update
from .trust import KINDS, LEVELS, Trust, estimate, trust_columns

_LONG_HORIZON = 0.95
_CURIOSITY = 1e-12  # large enough to show beside an initial value


class AdaptiveSBQ(Adapting):
    """SBQ with a kernel that it learns from its own transitions.

    alpha: as for Q-learning, but by default by_visits(1, 0.6, 4) where gamma is above 0.95.
    reach: the states offered each transition's effect. Time per step grows with it; 0 leaves Q-learning.
    patience: the visits after which a pair takes half as much from a broadcast.
    min_trust: below this, an effect is not assumed for a pair that has not been tried. 1 never assumes one.
    hope: a prediction below the initial value counts 1 - (1 - trust) ** hope. So 0 ignores bad news.
    merge_idle: treat states as one while they differ only in factors that seem to affect nothing.
    """

    epsilon = Adapting.epsilon.with_default(0.05)
    reach = Setting(96, whole, 0, 10**6)
    patience = Setting(100.0, number, 0, above=True)
    min_trust = Setting(0.8, number, 0, 1)
    hope = Setting(0.2, number, 0, 1)
    merge_idle = Setting(False, flag, fixed=True)

    rules = tabular_rules(q_values, appraise, update)
    idle: torch.Tensor
    _locate = staticmethod(locate)

    def __init__(self, observation_space: Space, action_space: Space, **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        for name in ("effect", "votes", "own_visits"):
            self.add_table(name, dtype=np.int32)
        for name in ("weight", "reward", "own_reward"):
            self.add_table(name)
        self.add_table("allowed", dtype=bool)
        self.add_table("outcomes", dtype=np.int64)
        self.add_table("endings", dtype=np.int8, columns=1)
        self.add_table("code", dtype=np.int64, columns=1)
        self.add_table("best", columns=1)
        self.add_table("arrival", math.nan, columns=1)
        self.add_table("in_use", dtype=bool, columns=1)

    def _use(self, factors: Factors) -> None:
        super()._use(factors)
        if used := len(self.seen):  # its rows have moved to other bins, where their effects mean nothing
            tables = self.tables
            tables.effect[:used] = tables.weight[:used] = tables.outcomes[:used] = 0
            tables.code[:used, 0] = self.seen.numpy() @ self._directory.strides
        actions, count = self.actions.count, self.axes.size
        self.add_buffer("trust_counts", np.zeros((KINDS, trust_columns(factors.sizes)[-1], 2)))
        self.add_buffer("trust_by_action", np.zeros((actions, count, 2)))
        counted: dict[str, Any] = {"tries": actions, "changes": (actions, count), "revisits": (2, 2), "turn": actions}
        for name, shape in counted.items():
            self.add_buffer(name, np.zeros(shape, dtype=np.int64))
        review = regrouping.first_review(actions) if self.merge_idle else regrouping.NEVER
        self.add_buffer("counters", np.array([0, 0, review]))
        self.add_buffer("idle", np.zeros(count, dtype=bool))
        self.add_buffer("redrawn", np.zeros(count, dtype=bool))

    @property
    def trust(self) -> torch.Tensor:
        """[actions, factors]: the chance that an action has the same effect in a state that differs in that factor."""
        held, compared = self.get_buffer("trust_by_action").unbind(dim=-1)
        return torch.where(self.idle, 1.0, estimate(held, compared, 0.5)).to(self._result_like)

    def compiled_state(self) -> State:
        arrays, sizes = self._arrays, self._factors.sizes
        columns, (policy, table) = trust_columns(sizes), super().compiled_state()
        counts = arrays["trust_counts"], arrays["trust_by_action"]
        return State(
            policy,
            table,
            Beliefs(*(arrays[name] for name in Beliefs._fields)),
            Trust(*counts, columns, unshared=np.array(sizes) <= LEVELS, now=np.ones(columns[-1])),
            Merging(*(arrays[name] for name in Merging._fields)),
            counters=arrays["counters"].view(COUNTERS),
            has_masks=self._has_met_masks(),
            turn=arrays["turn"],
            shift=np.zeros((self.axes.size, 2), dtype=np.int64),
            reach=0 if table.noisy else self.reach,  # effects say little there, and their predictions mislead
            patience=self.patience,
            min_trust=self.min_trust,
            hope=self.hope,
            curiosity=level.CURIOSITY if table.judges else _CURIOSITY,
        )

    def _unseen_are_alike(self) -> bool:
        return self.rules is AdaptiveSBQ.rules

    def _heeded_sizes(self) -> list[int]:
        return np.where(self._arrays["idle"], 1, self._factors.sizes).tolist()

    def _default_alpha(self) -> Schedule:
        """Near a discount of 1, Q-learning's default stays large, and broadcasts would spread its noise.

        This one falls sooner, and then slowly enough to converge at any discount.
        """
        return (
            by_visits(1, 0.6, 4) if self.gamma > _LONG_HORIZON and not self.task_is_noisy else super()._default_alpha()
        )

    def attend(self) -> None:
        super().attend()
        state = self._bound().value
        if self.steps >= state.counters[0].next_review:
            idle = regrouping.review(state, np.array(self._factors.sizes))
            if (idle != state.merging.idle).any():
                self._reserve(2 * len(self.seen))
                regrouping.regroup(self._bound().value, idle)

    def _lift(self, lift: level.Lift) -> None:
        """It keeps rewards, from which broadcasts soon rebuild its values."""
        tables = self.tables
        lift.credit(tables.q)
        tables.q[(tables.visits > 0) | (tables.weight > 0)] += min(lift.rate, 0.0)
        tables.reward[tables.visits > 0] += lift.rate
        tables.arrival[:] += lift.rate
        tables.own_reward[tables.own_visits > 0] += lift.rate
        regrouping.refresh_best(self._bound().value, np.arange(len(self.seen)))

    def diagnostics(self) -> dict[str, float]:
        means = self.trust.mean(dim=0)[:32].tolist()
        trusts = {f"trust/factor_{factor}": mean for factor, mean in enumerate(means)}
        return super().diagnostics() | trusts | {"train/idle_factors": int(self.idle.sum())}

    def heat_maps(self) -> dict[str, torch.Tensor]:
        return {"trust/action_by_factor": self.trust}

    @classmethod
    def search_space(cls, trial: Any) -> dict[str, Any]:
        return super().search_space(trial) | {
            "patience": trial.suggest_float("patience", 3, 300, log=True),
            "min_trust": trial.suggest_float("min_trust", 0.5, 1),
            "hope": trial.suggest_float("hope", 0, 1),
        }
