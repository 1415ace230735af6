"""Order one item with a lead time, when unmet demand is lost (Zipkin 2008).

Observation: the stock, and then the orders on their way, the next to arrive first. Action: the units to order, which
can be sold `lead_time` periods later. Demand is met from stock, and then the next order arrives; what exceeds
`max_stock` is discarded. The reward is minus the cost of the units left over and the sales lost. It starts empty.
"""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import scipy.stats
from gymnasium import spaces

from sbq_torch.errors import number, one_of, whole
from sbq_torch.jit import inline
from sbq_torch.streams import choose
from sbq_torch.tasks.compiled import Dynamics

from . import drawing
from .operations import OperationsTask, empty, whole_chances


class Params(NamedTuple):
    demand: np.ndarray  # the chance of each number of units
    holding_cost: float
    penalty: float
    max_stock: int
    max_order: int
    lead_time: int


@inline
def step(params: Params, state: np.ndarray, action: int, stream: np.ndarray) -> tuple[float, bool]:
    left = state[0] - choose(stream, params.demand)
    for place in range(len(state) - 1):
        state[place] = state[place + 1]
    state[-1] = action
    state[0] = min(state[0] + max(left, 0), params.max_stock)
    return -params.holding_cost * max(left, 0) - params.penalty * max(-left, 0), False


@inline
def capped_base_stock(params: Params, state: np.ndarray, knobs: np.ndarray) -> int:
    """Order up to a level, counting what is on its way, but never more than a cap (Xin 2021)."""
    return min(max(knobs[0] - state.sum(), 0), knobs[1])


class LostSales(OperationsTask):
    """Order stock ahead of demand that will not wait.

    `demand` is "poisson" or "geometric" (on 0, 1, ...). `penalty` is the cost of a lost sale.
    """

    dynamics, rule = Dynamics(empty, step), staticmethod(capped_base_stock)

    def __init__(
        self,
        lead_time: int = 3,
        penalty: float = 9.0,
        holding_cost: float = 1.0,
        demand: str = "poisson",
        demand_mean: float = 5.0,
        max_stock: int = 30,
        max_order: int = 10,
        max_steps: int | None = 200,
        render_mode: str | None = None,
    ) -> None:
        mean, lead_time = number("demand_mean", demand_mean, 0, 1000, above=True), whole("lead_time", lead_time, 1, 50)
        laws = {"poisson": scipy.stats.poisson(mean), "geometric": scipy.stats.geom(1 / (1 + mean), loc=-1)}
        costs = number("holding_cost", holding_cost, 0), number("penalty", penalty, 0)
        max_stock, max_order = whole("max_stock", max_stock, 1, 4000), whole("max_order", max_order, 1, 1000)
        self.factor_names = ["stock", *(f"due in {periods}" for periods in range(1, lead_time))]
        super().__init__(
            spaces.MultiDiscrete([max_stock + 1] + [max_order + 1] * (lead_time - 1)),
            spaces.Discrete(max_order + 1),
            state=np.zeros(lead_time, dtype=np.int64),
            params=Params(whole_chances(laws[one_of("demand", demand, laws)]), *costs, max_stock, max_order, lead_time),
            max_steps=max_steps,
            render_mode=render_mode,
        )

    def knob_choices(self) -> Iterable[tuple[int, ...]]:
        most = self.params.max_order
        return itertools.product(range((self.params.lead_time + 1) * most + 1), range(1, most + 1))

    def draw(self) -> np.ndarray:
        colours = [drawing.BLUE] + [drawing.ORANGE] * (len(self.state) - 1)
        return drawing.bars(self.state, max(self.params.max_stock, self.params.max_order), self.factor_names, colours)
