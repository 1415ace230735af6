"""The one-dimensional illustration of Q-measure-learning.

There is one action. The next state is uniform on [0, 1], whatever the present one. The reward is chosen so that,
at the given discount, Q* is a curve with two bumps. Episodes never end.
"""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sbq_torch.errors import number
from sbq_torch.jit import inline
from sbq_torch.streams import uniform
from sbq_torch.tasks.compiled import CompiledEnv, Dynamics

from . import drawing

_MIDPOINTS = (np.arange(4000) + 0.5) / 4000  # for quadrature


class Params(NamedTuple):
    future: float  # gamma mean(Q*)


@inline
def optimal_q(x: Any) -> Any:
    bumps = 0.48 * np.exp(-(((x - 0.22) / 0.075) ** 2)) - 0.36 * np.exp(-(((x - 0.56) / 0.095) ** 2))
    return 0.40 + bumps + 0.20 * np.sin(2 * np.pi * x) + 0.16 * x


@inline
def reset(params: Params, state: np.ndarray, stream: np.ndarray) -> None:
    state[0] = uniform(stream)


@inline
def step(params: Params, state: np.ndarray, action: int, stream: np.ndarray) -> tuple[float, bool]:
    reward = optimal_q(state[0]) - params.future
    reset(params, state, stream)
    return reward, False


class Bumps(CompiledEnv):
    """Learn a curve with two bumps.

    Give the agent the same `gamma`.
    """

    dynamics = Dynamics(reset, step)

    def __init__(self, gamma: float = 0.75, max_steps: int | None = None, render_mode: str | None = None) -> None:
        self.gamma = number("gamma", gamma, 0, 0.9999)
        super().__init__(
            spaces.Box(0.0, 1.0, (1,), np.float64),
            spaces.Discrete(1),
            state=np.zeros(1),
            params=Params(self.gamma * optimal_q(_MIDPOINTS).mean()),
            max_steps=max_steps,
            render_mode=render_mode,
        )

    def _smoothed_reward(self, x: np.ndarray, sigma: float) -> np.ndarray:
        kernel = np.exp(-0.5 * (np.subtract.outer(x, _MIDPOINTS) / sigma) ** 2)
        return kernel @ (optimal_q(_MIDPOINTS) - self.params.future) / kernel.sum(axis=1)

    def _smoothed_future(self, sigma: float) -> float:
        return self.gamma * self._smoothed_reward(_MIDPOINTS[2::5], sigma).mean() / (1 - self.gamma)

    def smoothed_q(self, x: np.ndarray, sigma: float) -> np.ndarray:
        """q_sigma, the limit of Q-measure-learning with bandwidth sigma."""
        return self._smoothed_reward(x, sigma) + self._smoothed_future(sigma)

    def limit_mass(self, x: np.ndarray, sigma: float) -> np.ndarray:
        """The mass of [0, x] under the limit of the signed measure."""
        density = optimal_q(_MIDPOINTS) - self.params.future + self._smoothed_future(sigma)
        return np.interp(x, np.linspace(0, 1, len(density) + 1), np.cumsum([0, *density]) / len(density))

    def draw(self) -> np.ndarray:
        canvas, x = drawing.Canvas(8, 5), np.linspace(0, 1, 200)
        canvas.line(np.column_stack([8 * x, 4.5 - 3.5 * optimal_q(x)]))
        canvas.disc((8 * self.state[0], 4.5 - 3.5 * optimal_q(self.state[0])), 0.15, drawing.BLUE)
        canvas.text(7.3, 0.4, "Q*(x)")
        return canvas.pixels()
