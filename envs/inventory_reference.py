"""The inventory task solved by backward induction on a grid of stock levels."""

from typing import Any

import numpy as np
import scipy.ndimage
import scipy.signal
import scipy.special
import scipy.stats.qmc

from sbq_torch.errors import InputError
from sbq_torch.tasks.model import ScoreRange

_PER_UNIT = 4  # grid points
_MAX_LEVEL = 40


class Reference:
    """`scores` holds the mean returns of random and optimal ordering; `orders` is the policy far from the end."""

    @staticmethod
    def can_solve(params: Any) -> bool:
        return max(params.capacity, *(params.demand_mean + 5 * params.demand_std)) <= _MAX_LEVEL

    def __init__(self, params: Any, steps: int) -> None:
        if not self.can_solve(params):
            raise InputError(f"the reference handles a capacity and demands of up to {_MAX_LEVEL} units")
        self._params, size = params, params.capacity * _PER_UNIT + 1
        amounts = np.arange(params.max_order + 1.0)
        if params.continuous:
            amounts = np.array([0, *np.arange(_PER_UNIT, params.max_order * _PER_UNIT + 1) / _PER_UNIT])
        self._orders = np.stack(np.meshgrid(amounts, amounts, indexing="ij"), axis=-1).reshape(-1, 2)
        self._prices = self._orders @ params.unit_cost + params.fixed_cost * self._orders.any(axis=1)
        odds = np.ones(len(amounts))
        if params.continuous:  # the share of [0, max_order] that each amount stands for
            odds = np.diff([0, 1, *(amounts[1:-1] + amounts[2:]) / 2, params.max_order])
        chances = np.outer(odds, odds).ravel() / odds.sum() ** 2

        demand = _demand_samples(params)
        self._demand = _on_grid(demand * _PER_UNIT)
        left = np.arange(size)[:, None, None] / _PER_UNIT - demand
        period = np.maximum(params.holding_cost * left, -params.shortage_cost * left).mean(axis=1)
        self._period_cost = period[:, :1] + period[:, 1]

        best = random = np.zeros((size, size))
        for _ in range(steps):
            self._after_order = self._stocked_cost(best)
            best = self._order_costs(self._after_order).min(axis=0)
            random = np.tensordot(chances, self._order_costs(self._stocked_cost(random)), 1)
        self.scores = ScoreRange(*(-np.trapezoid(np.trapezoid(cost)) / (size - 1) ** 2 for cost in (random, best)))

    def _stocked_cost(self, onward: np.ndarray) -> np.ndarray:
        """The expected cost from each stock level once orders have arrived."""
        floored = np.pad(onward, [(length - 1, 0) for length in self._demand.shape], "edge")
        return self._period_cost + scipy.signal.fftconvolve(floored, self._demand, "valid")

    def _order_costs(self, stocked: np.ndarray) -> np.ndarray:
        """[order, stock, stock]."""
        capped = np.pad(stocked, (0, self._params.max_order * _PER_UNIT), "edge")
        shifts = (self._orders.T * _PER_UNIT).astype(int)
        return np.lib.stride_tricks.sliding_window_view(capped, stocked.shape)[*shifts] + self._prices[:, None, None]

    def orders(self, stock: np.ndarray) -> np.ndarray:
        """The best orders for a batch of stock levels."""
        levels = np.moveaxis(np.asarray(stock)[:, None] + self._orders, -1, 0) * _PER_UNIT
        costs = scipy.ndimage.map_coordinates(self._after_order, levels, order=1, mode="nearest") + self._prices
        return self._orders[costs.argmin(axis=1)].astype(float if self._params.continuous else np.int64)


def _demand_samples(params: Any) -> np.ndarray:
    first, second = scipy.special.ndtri(scipy.stats.qmc.Sobol(2, rng=0).random_base2(15)).T
    noise = np.column_stack([first, params.correlation * first + np.sqrt(1 - params.correlation**2) * second])
    return np.maximum(params.demand_mean + params.demand_std * noise, 0)


def _on_grid(points: np.ndarray) -> np.ndarray:
    """The chance of each grid point, by rounding."""
    nearest = np.rint(points).astype(int)
    chances = np.zeros(nearest.max(axis=0) + 1)
    np.add.at(chances, tuple(nearest.T), 1 / len(points))
    return chances
