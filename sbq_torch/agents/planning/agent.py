"""Prioritized sweeping, and PlanningSBQ: the same planner on a model that is pooled through a learned kernel."""

from typing import Any

import numpy as np
from gymnasium import Space

from sbq_torch.agents import early
from sbq_torch.agents.tabular.tables import Tables
from sbq_torch.errors import flag, number, whole
from sbq_torch.settings.declared import Setting
from sbq_torch.spaces.factors import Factors
from sbq_torch.spaces.index import hashed_index

from . import planner
from .guessing import guess_parts
from .kernel.fitting import KNOBS
from .kernel.joining import no_kernel
from .kernel.outcomes import new_spread
from .kernel.trees import Kernel
from .records import as_records, as_words, words
from .rule import RULES
from .state import CURSOR, HOPEFUL, LEDGER, LINK, PAIR, ROW, Graph, Guess, Queue, State, Table

_FIRST_LINKS = 1024
KNOBS[:35] = 0, 0.6, 1, 2, 1, 1, 1e-2, 1e-1, 1.2, 1.4, 7000, 0, 1, 1, 0, 2, 0.02, 2, 0.3, 0, 0, 0, 0.1, 0.01, 0.01, 1, 0.9, 1, 3, 0.7, 30, 0, 0.05, 1, 1


class PrioritizedSweeping(Tables):
    """Counts each pair's outcomes, and plans on the counts."""

    epsilon = Tables.epsilon.with_default(0.1)
    optimism = Setting(2.0, number, 0)
    planning = Setting(50_000, whole, 100)
    rules = RULES
    divergence_advice = "check the rewards"

    def __init__(self, observation_space: Space, action_space: Space, **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        for name in ("q", "hopeful_q", "surplus"):
            self.add_table(name)
        self.add_table("visits", dtype=np.int64)
        self.add_table("forbidden", dtype=bool)
        self.add_table("first_link", dtype=np.int32)
        self.add_table("shares", columns=2 * self.actions.count)
        self.add_table("state_values", columns=2)
        self.add_table("state_notes", dtype=np.int64, columns=words(ROW))
        for name, dtype in (("heap", np.int64), ("heap_places", np.int64), ("priorities", float)):
            self.add_table(name, dtype=dtype, columns=1)
        self._start(self._binning.factors())

    def _pools(self) -> bool:
        return False

    def _start(self, factors: Factors) -> None:
        super()._start(factors)
        ledger = np.zeros(1, LEDGER)
        ledger["beta"], ledger["tolerance"], ledger["unknown"][0, HOPEFUL] = 1.0, 1.0, 1.0
        ledger["savings"] = KNOBS[10] * self.planning
        self.add_buffer("ledger", as_words(ledger))
        self.add_buffer("heap_size", np.zeros(1, np.int64))
        self.add_buffer("links", np.zeros((_FIRST_LINKS, words(LINK)), np.int64), grows=True)
        self._parts, cells = guess_parts(factors.sizes)
        self.add_buffer("guess", np.zeros((cells * self._pools(), 2)), grows=True)
        self.add_buffer("action_counts", np.zeros(self.actions.count))
        self.add_buffer("tried", np.zeros((cells * self._pools(), self.actions.count), np.float32), grows=True)
        self._keep_kernel(no_kernel())
        self._keep_imagined(np.zeros((0, self.axes.size), np.int64), np.zeros((0, 2)))

    def _keep_kernel(self, kernel: Kernel) -> None:
        for name, part in kernel._asdict().items():
            self._keep(f"kernel_{name}", as_words(part))

    def _keep_imagined(self, states: np.ndarray, values: np.ndarray) -> None:
        self._keep("imagined", states)
        self._keep("imagined_values", values)

    def _keep(self, name: str, array: np.ndarray) -> None:
        self._hold(name, array) if name in self._arrays else self.add_buffer(name, array, grows=True)

    def _states_to_list(self) -> np.ndarray:
        """A state in which episodes only end has no action."""
        count = len(self.seen)
        arrivals = as_records(self._arrays["state_notes"], ROW)["arrivals"]
        return self.seen.numpy()[(arrivals[:count] > 0) | self._arrays["visits"][:count].any(axis=1)]

    def compiled_state(self) -> State:
        arrays, count = self._arrays, self.actions.count
        table = Table(
            self._directory,
            early.sample_of(self),
            arrays["health"],
            as_records(arrays["state_notes"], ROW),
            arrays["state_values"],
            arrays["q"],
            arrays["hopeful_q"],
            arrays["shares"].reshape(-1, count, 2),
            arrays["visits"],
            arrays["forbidden"],
            arrays["surplus"],
            arrays["first_link"],
            as_records(arrays["links"], LINK),
            arrays["action_counts"],
        )
        kernel = (as_records(arrays[f"kernel_{name}"], part.dtype) for name, part in no_kernel()._asdict().items())
        entries = np.zeros(0, np.int32), np.zeros(0)
        return State(
            self._acting[0],
            table,
            Queue(*(arrays[name].ravel() for name in ("heap", "heap_places", "priorities", "heap_size"))),
            Kernel(*kernel),
            new_spread(self.axes.size),
            Guess(self._parts, arrays["guess"], arrays["tried"]),
            hashed_index(arrays["imagined"], np.array([len(arrays["imagined"])]), 0),
            arrays["imagined_values"],
            Graph(False, table.directory, table.values, np.zeros(count, PAIR), *entries, np.zeros(1, CURSOR)),
            as_records(arrays["ledger"], LEDGER),
            float(self.gamma),
            float(self.planning),
            np.zeros(count),
            KNOBS,
        )

    def attend(self) -> None:
        ledger = as_records(self._arrays["ledger"], LEDGER)[0]
        if ledger.links + 1 >= len(self._arrays["links"]):
            self._resize("links", 2 * len(self._arrays["links"]))
        if ledger.due:
            self._plan()
        super().attend()

    def _plan(self) -> None:
        import time
        t0 = time.process_time()
        state = self._bound().value
        ledger, work = state.ledger[0], 0.0
        budget = min(ledger.savings, self.planning * (self.steps + 100) * 0.5)
        if self._pools():
            kernel, work = planner.fit_kernel(state, self._factors.sizes, budget / 3)
            state = state._replace(kernel=kernel)
        t1, w1 = time.process_time(), work
        work += planner.weigh_kernel(state)
        scale = planner.bound_values(state, self.optimism)
        t2, w2 = time.process_time(), work
        imagined, values, planned, enough = planner.plan(state, self._factors, max(budget - work, budget / 2), scale)
        work += planned + 300_000
        for part in state.queue:
            part[:] = 0
        ledger.savings -= work
        ledger.price = work if enough else max(work, budget) * KNOBS[9]
        ledger.due, ledger.news, ledger.next_plan = False, 0.0, int(self.steps * KNOBS[8])
        ledger.plan_number += 1
        ledger.earliest_plan = int(self.steps * (1 + KNOBS[16])) + int(work / self.planning / KNOBS[17])
        self._keep_kernel(state.kernel)
        self._keep_imagined(imagined, values)
        if KNOBS[11]:
            t3 = time.process_time()
            print(self.steps, f"fit {1e3*(t1-t0):.1f}/{w1*1.6e-6:.1f} weigh {1e3*(t2-t1):.1f}/{(w2-w1)*1.6e-6:.1f} plan {1e3*(t3-t2):.1f}/{(work-w2)*1.6e-6:.1f} b {ledger.beta:.2g} {ledger.reward_beta:.2g} unk {ledger.unknown.round(2)}", *(f"{k}={v}" for k, v in planner.LAST.items()), np.diff(state.kernel.targets["root"][:-1], append=len(state.kernel.nodes)), len(state.kernel.terms))


class PlanningSBQ(PrioritizedSweeping):
    """Pools what it sees through a learned kernel."""

    pooling = Setting(True, flag, fixed=True)

    def _pools(self) -> bool:
        return self.pooling
