"""Prioritized sweeping, and PlanningSBQ: the same planner on a model that is pooled through a learned kernel."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from gymnasium import Space

from sbq_torch.agents import early
from sbq_torch.agents.tabular.tables import Tables
from sbq_torch.errors import InputError, flag, number, whole
from sbq_torch.settings.declared import Setting
from sbq_torch.spaces.factors import Factors
from sbq_torch.spaces.index import hashed_index

from .dependencies import Dependencies, dependencies_of
from .guessing import guess_parts
from .kernel.joining import no_kernel
from .kernel.outcomes import new_spread
from .kernel.trees import Kernel
from .outlook import LARGEST_GAMMA
from .planner import HEAD_START, Planned, replan
from .records import as_records, as_words, words
from .rule import RULES
from .state import CURSOR, HOPEFUL, LINK, OUTLOOK, PAIR, ROW, SCHEDULE, Graph, Guess, Queue, State, Table

MAX_POOLED_FACTORS = 64
_FIRST_LINKS = 1024
_KERNEL_KINDS = {f"kernel_{name}": part.dtype for name, part in no_kernel()._asdict().items()}


class PrioritizedSweeping(Tables):
    """A model-based agent: it counts each pair's outcomes, and plans on the counts.

    planning: the most work per step, on average, in backups. What a step does not use is saved for whole plans.
    optimism: how far the unknown is hoped to exceed the best that has been seen, on the scale of the task's rewards.
    greedy_share: the share of the time for which it follows its greedy policy, where that leads to a goal.
    bins: how Box axes are cut; see `Binning`.
    """

    epsilon = Tables.epsilon.with_default(0.1)
    planning = Setting(50_000, whole, 100, 10**12)
    optimism = Setting(1.0, number, 0, 1e6)
    greedy_share = Setting(0.7, number, 0, 1)
    rules = RULES
    divergence_advice = "check the rewards"

    def __init__(self, observation_space: Space, action_space: Space, **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        if self._pools() and self.axes.size > MAX_POOLED_FACTORS:
            raise InputError(
                f"{type(self).__name__} pools over at most {MAX_POOLED_FACTORS} factors, not {self.axes.size:,}; "
                "encode them in fewer, or pass pooling=False"
            )
        for name in ("q", "hopeful_q", "surplus", "pooled"):
            self.add_table(name)
        for name, dtype in dict(visits=np.int64, first_link=np.int32, forbidden=bool).items():
            self.add_table(name, dtype=dtype)
        for name, columns in dict(shares=2 * self.actions.count, state_values=2, priorities=1).items():
            self.add_table(name, columns=columns)
        for name, columns in dict(state_notes=words(ROW), heap=1, heap_places=1).items():
            self.add_table(name, dtype=np.int64, columns=columns)
        self._start(self._binning.factors())

    def _pools(self) -> bool:
        return False

    def _unseen_are_alike(self) -> bool:
        return self.rules is RULES and not self._pools()

    def _start(self, factors: Factors) -> None:
        super()._start(factors)
        schedule, outlook = np.zeros(1, SCHEDULE), np.zeros(1, OUTLOOK)
        schedule["savings"] = HEAD_START * self.planning
        outlook["beta"] = outlook["tolerance"] = outlook["unknown"][0, HOPEFUL] = 1.0
        outlook["promising"] = np.inf
        self._parts, cells = guess_parts(factors.sizes)
        self.add_buffer("schedule", as_words(schedule))
        self.add_buffer("outlook", as_words(outlook))
        self.add_buffer("heap_size", np.zeros(1, np.int64))
        self.add_buffer("link_count", np.zeros(1, np.int64))
        self.add_buffer("ever_tried", np.zeros(self.actions.count, bool))
        self.add_buffer("links", np.zeros((_FIRST_LINKS, words(LINK)), np.int64), grows=True)
        self.add_buffer("guess", np.zeros((cells * self._pools(), 2)))
        self.add_buffer("tried", np.zeros((cells * self._pools(), self.actions.count), bool))
        self._keep(Planned(no_kernel(), np.zeros((0, self.axes.size), np.int64), np.zeros((0, 2))))

    def _keep(self, planned: Planned) -> None:
        arrays = [*map(as_words, planned.kernel), *planned[1:]]
        for name, array in zip([*_KERNEL_KINDS, *planned._fields[1:]], arrays, strict=True):
            self.add_buffer(name, array, grows=True)

    def _kernel(self) -> Kernel:
        return Kernel(*(as_records(self._arrays[name], kind) for name, kind in _KERNEL_KINDS.items()))

    def _states_to_list(self) -> np.ndarray:
        """A state in which episodes have only ended has no action."""
        notes = as_records(self.tables.state_notes, ROW)[: len(self.seen)]
        return self.seen.numpy()[notes["arrivals"] + notes["starts"] > 0]

    def compiled_state(self) -> State:
        arrays, count = self._arrays, self.actions.count
        views = {
            "rows": as_records(arrays["state_notes"], ROW),
            "values": arrays["state_values"],
            "shares": arrays["shares"].reshape(-1, count, 2),
            "links": as_records(arrays["links"], LINK),
        }
        parts = arrays | views | {"directory": self._directory, "early": early.sample_of(self)}
        table = Table._make(parts[name] for name in Table._fields)
        no_entries = np.zeros(0, np.int32), np.zeros(0)
        return State(
            self._acting[0],
            table,
            Queue(*(arrays[name].ravel() for name in ("heap", "heap_places", "priorities", "heap_size"))),
            self._kernel(),
            new_spread(self.axes.size),
            Guess(self._parts, arrays["guess"], arrays["tried"], np.zeros(count)),
            hashed_index(arrays["imagined"], np.array([len(arrays["imagined"])]), 0),
            arrays["imagined_values"],
            Graph(False, table.directory, table.values, np.zeros(count, PAIR), *no_entries, np.zeros(1, CURSOR)),
            as_records(arrays["schedule"], SCHEDULE),
            as_records(arrays["outlook"], OUTLOOK),
            min(float(self.gamma), LARGEST_GAMMA),
            float(self.planning),
            float(self.greedy_share),
            np.zeros((0, count)),
        )

    def attend(self) -> None:
        super().attend()
        if self._arrays["link_count"][0] + 1 >= len(self._arrays["links"]):
            self._resize("links", 2 * len(self._arrays["links"]))
        if self._schedule().due:
            self._replan()

    def plan(self) -> Self:
        """Plan now on all the counts, as it otherwise does at widening intervals. That is worth doing after `fit`."""
        self._follow_buffers()
        if self._arrays["link_count"][0]:
            self._schedule().urgent = True
            self._replan()
        return self

    def _schedule(self) -> Any:
        return as_records(self._arrays["schedule"], SCHEDULE)[0]

    def _replan(self) -> None:
        self._keep(replan(self._bound().value, self._factors, self._pools(), self.optimism))

    def diagnostics(self) -> dict[str, float]:
        return super().diagnostics() | {
            "train/plans": float(self._schedule().plans),
            "train/beta": float(as_records(self._arrays["outlook"], OUTLOOK)[0].beta),
            "train/states_imagined": len(self._arrays["imagined"]),
        }

    @classmethod
    def search_space(cls, trial: Any) -> dict[str, Any]:
        """How it explores. More `planning` only costs time, so that is left to the user."""
        return {
            "epsilon": trial.suggest_float("epsilon", 0.002, 0.5, log=True),
            "optimism": trial.suggest_float("optimism", 1e-4, 10, log=True),
            "greedy_share": trial.suggest_float("greedy_share", 0, 1),
        }


class PlanningSBQ(PrioritizedSweeping):
    """Prioritized sweeping on a model that pools transitions through a kernel, which it learns from them.

    pooling: without it, this is `PrioritizedSweeping`.
    """

    pooling = Setting(True, flag, fixed=True)

    def _pools(self) -> bool:
        return self.pooling

    def dependencies(self, names: Sequence[str] | None = None) -> Dependencies:
        """What the kernel takes each factor, the end and the reward to depend on. `names` are those of the factors."""
        names = [f"factor {factor}" for factor in range(self.axes.size)] if names is None else list(map(str, names))
        if len(names) != self.axes.size:
            raise InputError(f"names needs one for each of {self.axes.size} factors, not {len(names)}")
        self._follow_buffers()
        return dependencies_of(self._kernel(), names)

    def labelled_maps(self, factor_names: list[str]) -> dict[str, tuple[torch.Tensor, list[str], list[str]]]:
        if not self.pooling:
            return {}
        found = self.dependencies(factor_names)
        return {"kernel/dependencies": (torch.from_numpy(found.table), found.rows, found.columns)}
