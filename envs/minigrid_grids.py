"""Any MiniGrid or BabyAI task, observed in full.

Observation: the agent's row, column and heading; the kind and colour of what it carries; a code for the mission's
text; and then the kind, colour and state of each cell, row by row. The actions are MiniGrid's seven.
"""

import contextlib
import io
import zlib
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX, STATE_TO_IDX

from .minigrid_tasks import FactoredMiniGrid, known_layouts, without_image

_CELL_SIZES = (len(OBJECT_TO_IDX), len(COLOR_TO_IDX), len(STATE_TO_IDX))
_EMPTY = (OBJECT_TO_IDX["empty"], 0, 0)
_MISSION_BYTES = 4


class WholeGrid(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    def __init__(self, env: gymnasium.Env) -> None:
        inner = without_image(env)
        gymnasium.utils.RecordConstructorArgs.__init__(self)
        gymnasium.Wrapper.__init__(self, inner)
        own = [inner.height, inner.width, 4, *_CELL_SIZES[:2], *[256] * _MISSION_BYTES]
        self.observation_space = spaces.MultiDiscrete([*own, *_CELL_SIZES * (inner.height * inner.width)])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        with contextlib.redirect_stdout(io.StringIO()):  # BabyAI prints each level that it rejects
            _, info = self.env.reset(seed=seed, options=options)
        return self._observe(self.env), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        _, reward, terminated, truncated, info = self.env.step(action)
        return self._observe(self.env), float(reward), terminated, truncated, info

    def _observe(self, env: Any) -> np.ndarray:
        carried = env.carrying.encode() if env.carrying else _EMPTY
        mission = zlib.crc32(env.mission.encode()).to_bytes(_MISSION_BYTES)
        cells = [code for cell in env.grid.grid for code in (cell.encode() if cell else _EMPTY)]
        return np.array([*env.agent_pos[::-1], env.agent_dir, *carried[:2], *mission, *cells], dtype=np.int64)


def with_state(env: gymnasium.Env) -> gymnasium.Env:
    """A task by its hand-made factors if it has any, and otherwise in full."""
    return FactoredMiniGrid(env) if type(env.unwrapped) in known_layouts(env.unwrapped) else WholeGrid(env)
