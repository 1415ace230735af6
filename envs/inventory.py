"""Keep two items in stock under correlated demand.

Observation: both stock levels. Action: both order quantities, whole or continuous; one under 1 unit is not placed.
Orders arrive at once, and what exceeds the capacity is paid for but lost. Demand is normal, cut off at 0, and unmet
demand is lost. The reward is minus the cost: a fixed cost if anything is ordered, and costs per unit ordered, held
over and short. The start is uniform.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sbq_torch.errors import InputError, flag, number, whole
from sbq_torch.jit import inline
from sbq_torch.settings.plain import per_axis
from sbq_torch.streams import normal, uniform
from sbq_torch.tasks.compiled import CompiledEnv, Dynamics
from sbq_torch.tasks.model import ScoreRange

from . import drawing
from .inventory_reference import Reference
from .task import once_per_task

Pair = float | Sequence[float]


class Params(NamedTuple):
    capacity: int
    max_order: int
    continuous: bool
    correlation: float
    fixed_cost: float
    demand_mean: np.ndarray
    demand_std: np.ndarray
    unit_cost: np.ndarray
    holding_cost: np.ndarray
    shortage_cost: np.ndarray


@inline
def reset(params: Params, state: np.ndarray, stream: np.ndarray) -> None:
    state[0], state[1] = params.capacity * uniform(stream), params.capacity * uniform(stream)


@inline
def order(params: Params, state: np.ndarray, orders: tuple[float, float], stream: np.ndarray) -> tuple[float, bool]:
    shared = normal(stream)
    noise = shared, params.correlation * shared + math.sqrt(1 - params.correlation**2) * normal(stream)
    cost = params.fixed_cost if max(orders[0], orders[1]) >= 1 else 0.0
    for item in range(2):
        placed = orders[item] if orders[item] >= 1 else 0.0
        demand = max(params.demand_mean[item] + params.demand_std[item] * noise[item], 0.0)
        left = min(state[item] + placed, float(params.capacity)) - demand
        cost += params.unit_cost[item] * placed + max(
            params.holding_cost[item] * left, -params.shortage_cost[item] * left
        )
        state[item] = max(left, 0.0)
    return -cost, False


@inline
def step_whole(params: Params, state: np.ndarray, action: int, stream: np.ndarray) -> tuple[float, bool]:
    first, second = divmod(action, params.max_order + 1)
    return order(params, state, (float(first), float(second)), stream)


@inline
def step_continuous(params: Params, state: np.ndarray, action: np.ndarray, stream: np.ndarray) -> tuple[float, bool]:
    return order(params, state, (action[0], action[1]), stream)


class Inventory(CompiledEnv):
    """Keep two items in stock.

    Demands and costs take one number, or one per item. `orders` are whole unless `continuous`.
    """

    def __init__(
        self,
        continuous: bool = False,
        capacity: int = 12,
        max_order: int = 8,
        demand_mean: Pair = (4.0, 3.0),
        demand_std: Pair = (1.5, 1.2),
        correlation: float = 0.6,
        fixed_cost: float = 6.0,
        unit_cost: Pair = 1.0,
        holding_cost: Pair = 0.4,
        shortage_cost: Pair = (5.0, 6.0),
        max_steps: int | None = 100,
        render_mode: str | None = None,
    ) -> None:
        capacity = whole("capacity", capacity, 1, 10**6)
        max_order = whole("max_order", max_order, 1, capacity)
        given = {"demand_mean": demand_mean, "demand_std": demand_std, "unit_cost": unit_cost}
        given |= {"holding_cost": holding_cost, "shortage_cost": shortage_cost}
        pairs = {name: per_axis(name, value, 2) for name, value in given.items()}
        for name, pair in pairs.items():
            if not (np.isfinite(pair) & (pair >= 0)).all():
                raise InputError(f"{name} must be finite and at least 0, not {given[name]!r}")
        self.dynamics = Dynamics(reset, step_continuous if flag("continuous", continuous) else step_whole)
        correlation, fixed_cost = number("correlation", correlation, -1, 1), number("fixed_cost", fixed_cost, 0)
        super().__init__(
            spaces.Box(0.0, capacity, (2,), np.float64),
            spaces.Box(0.0, max_order, (2,), np.float64) if continuous else spaces.MultiDiscrete([max_order + 1] * 2),
            state=np.zeros(2),
            params=Params(capacity, max_order, continuous, correlation, fixed_cost, **pairs),
            max_steps=max_steps,
            render_mode=render_mode,
        )

    @once_per_task
    def reference(self, max_steps: int = 100) -> Reference:
        """The solution by dynamic programming."""
        return Reference(self.params, max_steps)

    def score_range(self, max_steps: int) -> ScoreRange | None:
        if not Reference.can_solve(self.params):
            return None
        return self.reference(min(max_steps, self.max_steps or max_steps)).scores

    def draw(self) -> np.ndarray:
        return drawing.bars(self.state, self.params.capacity, ["item 0", "item 1"], [drawing.BLUE, drawing.ORANGE])
