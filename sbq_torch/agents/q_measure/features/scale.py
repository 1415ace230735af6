"""The level from which values are measured, their unit, and their bounds. All follow from the rewards so far."""

import math
from typing import Any

import numpy as np

from sbq_torch.jit import inline, record_type

from .block import Block

# A stored number x stands for level + unit x, and a stored reward is less `rate`. A state's value is between `lowest`
# and `highest`. The unit is the largest stored reward, so that any scale of rewards fits in float32.
SCALE = record_type("unit level rate lowest highest")
_FAINT = 1e-30


def add_scale(agent: Any) -> None:
    agent.add_buffer("value_scale", np.array([1.0, 0.0, 0.0, 0.0, 0.0]))
    agent.add_buffer("reward_ranges", np.array([[math.inf, -math.inf]] * 2))  # of those that go on, and that terminate


def scale_of(agent: Any) -> Any:
    return agent._arrays["value_scale"].view(SCALE)


@inline
def bounded(scale: Any, stored: float) -> float:
    return min(max(scale.level + scale.unit * stored, scale.lowest), scale.highest)


def note_rewards(agent: Any, rows: Block) -> tuple[float, float]:
    """Update the scale. Return the factor and then the shift that take a stored value from the old one to the new.

    Endings pin values to 0. Until there has been one, the level is the best reward for ever, so that a constant added
    to all rewards changes nothing, and the unknown looks as good as anything. If all are equal, it is a little better.
    """
    ranges, scale = agent._arrays["reward_ranges"], scale_of(agent)[0]
    for ended, (low, high) in enumerate(ranges):
        paid = rows.rewards[rows.terminated == ended]
        ranges[ended] = paid.min(initial=low), paid.max(initial=high)
    (low, high), unit, level = ranges[0], scale.unit, scale.level
    horizon = 1 / (1 - agent.gamma) if agent.gamma < 1 else agent.steps
    if ranges[1, 0] == math.inf and agent.gamma < 1:
        scale.rate = high if high > low else high + (abs(high) or _FAINT)
        scale.unit, scale.lowest, scale.highest = scale.rate - low, horizon * low, horizon * high
    else:
        lows, highs = ranges[:, 0].clip(max=0), ranges[:, 1].clip(min=0)
        scale.rate, scale.unit = 0.0, max(*-lows, *highs) or _FAINT
        scale.lowest, scale.highest = horizon * lows[0] + lows[1], horizon * highs[0] + highs[1]
    scale.level = horizon * scale.rate
    if unit > horizon * scale.unit or abs(level - scale.level) > 2 * horizon * scale.unit:
        return 0.0, 0.0  # the old values are far outside the new bounds, as those from before any reward can be
    return unit / scale.unit, (level - scale.level) / scale.unit


def stored_bounds(scale: Any) -> tuple[float, float]:
    """The bounds as they are stored, widened to take in the level."""
    return (scale.lowest - scale.level) / scale.unit, max(scale.highest - scale.level, 0.0) / scale.unit
