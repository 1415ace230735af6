"""Order stock that spoils (De Moor, Gijsbrechts and Boute 2022).

Observation: the units by age, freshest first. Action: the units to order, which arrive fresh the next morning. Demand
is a gamma variable, rounded. It takes the newest units first, or the oldest, and what is not met is lost. Units that
are left at the end of their life are wasted. The reward is minus the cost of the units ordered, short, wasted and kept
overnight. It starts empty.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import scipy.stats
from gymnasium import spaces

from sbq_torch.errors import flag, number, whole
from sbq_torch.jit import inline
from sbq_torch.streams import choose
from sbq_torch.tasks.compiled import Dynamics

from . import drawing
from .operations import OperationsTask, empty, whole_chances


class Params(NamedTuple):
    demand: np.ndarray  # the chance of each number of units
    order_cost: float
    shortage_cost: float
    waste_cost: float
    holding_cost: float
    oldest_first: bool
    max_order: int
    life: int


@inline
def step(params: Params, state: np.ndarray, action: int, stream: np.ndarray) -> tuple[float, bool]:
    short, last = choose(stream, params.demand), len(state) - 1
    for turn in range(len(state)):
        age = last - turn if params.oldest_first else turn
        sold = min(short, state[age])
        state[age], short = state[age] - sold, short - sold
    cost = params.order_cost * action + params.shortage_cost * short + params.waste_cost * state[last]
    for age in range(last, 0, -1):
        state[age] = state[age - 1]
        cost += params.holding_cost * state[age]
    state[0] = action
    return -cost, False


@inline
def base_stock(params: Params, state: np.ndarray, knobs: np.ndarray) -> int:
    """Order up to a level."""
    return min(max(knobs[0] - state.sum(), 0), params.max_order)


class Perishable(OperationsTask):
    """Order stock that spoils.

    Units last `life` days. Demand has the mean `demand_mean` and the standard deviation `demand_std`, before rounding.
    """

    dynamics, rule = Dynamics(empty, step), staticmethod(base_stock)

    def __init__(
        self,
        life: int = 2,
        oldest_first: bool = False,
        demand_mean: float = 4.0,
        demand_std: float = 2.0,
        order_cost: float = 3.0,
        shortage_cost: float = 5.0,
        waste_cost: float = 7.0,
        holding_cost: float = 1.0,
        max_order: int = 10,
        max_steps: int | None = 200,
        render_mode: str | None = None,
    ) -> None:
        life, max_order = whole("life", life, 1, 50), whole("max_order", max_order, 1, 1000)
        mean = number("demand_mean", demand_mean, 0, 1000, above=True)
        scale = number("demand_std", demand_std, 0, 3 * mean, above=True) ** 2 / mean
        costs = number("order_cost", order_cost, 0), number("shortage_cost", shortage_cost, 0)
        keeping = number("waste_cost", waste_cost, 0), number("holding_cost", holding_cost, 0)
        demand = whole_chances(scipy.stats.gamma(mean / scale, scale=scale), shift=0.5)
        self.factor_names = [f"age {age}" for age in range(life)]
        super().__init__(
            spaces.MultiDiscrete([max_order + 1] * life),
            spaces.Discrete(max_order + 1),
            state=np.zeros(life, dtype=np.int64),
            params=Params(demand, *costs, *keeping, flag("oldest_first", oldest_first), max_order, life),
            max_steps=max_steps,
            render_mode=render_mode,
        )

    def knob_choices(self) -> Iterable[tuple[int, ...]]:
        return [(level,) for level in range((self.params.life + 1) * self.params.max_order + 1)]

    def draw(self) -> np.ndarray:
        colours = [drawing.GREEN] * (len(self.state) - 1) + [drawing.ORANGE]
        return drawing.bars(self.state, self.params.max_order, self.factor_names, colours)
