"""Bring an SO-101 arm's gripper to a target. This is a kinematic model, with no gravity, torque or contact.

Observation: target minus gripper, each axis in 11 bins. Actions: stay, +x, -x, +y, -y, +z, -z. An action shifts a
set-point, by less when the target is near. Damped least squares on pan, lift and elbow then tracks it for five
ticks, within the joints' ranges and speed limit. The reward is 10 (d before - d after) - d after, plus 10 and
termination once the distance d is within `tolerance`. Lengths are in metres.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sbq_torch.errors import InputError, number
from sbq_torch.jit import inline
from sbq_torch.settings.plain import per_axis
from sbq_torch.spaces.metric import Metric
from sbq_torch.streams import uniform
from sbq_torch.tasks.compiled import Dynamics

from . import drawing
from .task import ScriptedTask

JOINTS, SET_POINT, TARGET, GRIPPER = 0, 3, 6, 9  # where each triple starts in the state
CUTS = (-0.2, -0.1, -0.05, -0.025, -0.01, 0.01, 0.025, 0.05, 0.1, 0.2)
JOINT_RANGES = (1.920, 1.745, 1.69)
_BASE_X, _SHOULDER, _UPPER_ARM, _FOREARM = 0.0388, (0.0304, 0.1166), (0.0280, 0.1126), (0.1349, -0.0559)
_TICKS, _MAX_TURN, _DAMPING, _MAX_LEAD = 5, 1.5 / 30, 0.01, 0.08
_SETTLED = 1e-8  # squared metres; ticks after this would move the gripper by under 0.1 mm
Triple = tuple[float, float, float]


class Params(NamedTuple):
    target_low: np.ndarray
    target_high: np.ndarray
    tolerance: float
    start_noise: float


@inline
def link(shape: tuple[float, float], angle: float) -> tuple[float, float]:
    """A link's (outward, upward) extent when turned by `angle`."""
    cos, sin = math.cos(angle), math.sin(angle)
    return shape[0] * cos + shape[1] * sin, shape[1] * cos - shape[0] * sin


@inline
def place_gripper(state: np.ndarray) -> tuple[float, float, float, float, float, float]:
    """Forward kinematics. Returns the pan's cosine and sine, and the extents of the whole arm and the forearm."""
    cos, sin = math.cos(state[JOINTS]), math.sin(state[JOINTS])
    upper, fore = link(_UPPER_ARM, state[JOINTS + 1]), link(_FOREARM, state[JOINTS + 1] + state[JOINTS + 2])
    out, up = upper[0] + fore[0], upper[1] + fore[1]
    reach = _SHOULDER[0] + out
    state[GRIPPER], state[GRIPPER + 1], state[GRIPPER + 2] = _BASE_X + reach * cos, -reach * sin, _SHOULDER[1] + up
    return cos, sin, out, up, fore[0], fore[1]


@inline
def offset(state: np.ndarray, point: int) -> Triple:
    return state[point] - state[GRIPPER], state[point + 1] - state[GRIPPER + 1], state[point + 2] - state[GRIPPER + 2]


@inline
def distance(state: np.ndarray) -> float:
    x, y, z = offset(state, TARGET)
    return math.sqrt(x * x + y * y + z * z)


@inline
def track(state: np.ndarray) -> None:
    """Turn the joints by J'(J J' + damping^2 I)^-1 error, each tick. In the arm's own frame, pan separates out."""
    for tick in range(_TICKS + 1):
        cos, sin, out, up, fore_out, fore_up = place_gripper(state)
        x, y, z = offset(state, SET_POINT)
        if tick == _TICKS or x * x + y * y + z * z < _SETTLED:
            return
        outward, sideways, reach = x * cos - y * sin, -x * sin - y * cos, _SHOULDER[0] + out
        a, d = up * up + fore_up * fore_up + _DAMPING**2, out * out + fore_out * fore_out + _DAMPING**2
        b = -up * out - fore_up * fore_out
        u, v = (d * outward - b * z) / (a * d - b * b), (a * z - b * outward) / (a * d - b * b)
        turns = (reach * sideways / (reach * reach + _DAMPING**2), up * u - out * v, fore_up * u - fore_out * v)
        for joint in range(3):
            angle = state[JOINTS + joint] + min(max(turns[joint], -_MAX_TURN), _MAX_TURN)
            state[JOINTS + joint] = min(max(angle, -JOINT_RANGES[joint]), JOINT_RANGES[joint])


@inline
def reset(params: Params, state: np.ndarray, stream: np.ndarray) -> None:
    state[JOINTS] = 0.0
    state[JOINTS + 1] = 0.6 * (1 + params.start_noise * (2 * uniform(stream) - 1))
    state[JOINTS + 2] = -0.8 * (1 + params.start_noise * (2 * uniform(stream) - 1))
    place_gripper(state)
    for axis in range(3):
        low, high = params.target_low[axis], params.target_high[axis]
        state[SET_POINT + axis], state[TARGET + axis] = state[GRIPPER + axis], low + (high - low) * uniform(stream)


@inline
def step(params: Params, state: np.ndarray, action: int, stream: np.ndarray) -> tuple[float, bool]:
    before = distance(state)
    if action:
        stride = (0.01, 0.015, 0.03, 0.05, 0.08)[
            (before >= 0.04) + (before >= 0.08) + (before >= 0.15) + (before >= 0.25)
        ]
        state[SET_POINT + (action - 1) // 2] += stride if action & 1 else -stride
    for axis in range(3):
        at = state[GRIPPER + axis]
        state[SET_POINT + axis] = min(max(state[SET_POINT + axis], at - _MAX_LEAD), at + _MAX_LEAD)
    track(state)
    after = distance(state)
    return 10 * (before - after) - after + (10.0 if after <= params.tolerance else 0.0), after <= params.tolerance


@inline
def observe(params: Params, state: np.ndarray, obs: np.ndarray) -> None:
    for axis in range(3):
        level = 0
        for cut in CUTS:
            level += state[TARGET + axis] - state[GRIPPER + axis] >= cut
        obs[axis] = level


def _paper_metric() -> Metric:
    """Euclidean on bin centres over 0.05; on each axis at most three bins away, and never across the middle bin."""
    edges = np.array([-0.3, *CUTS, 0.3])
    centres, sides = (edges[1:] + edges[:-1]) / 2 / 0.05, np.arange(11) - 5
    allowed = (np.abs(np.subtract.outer(sides, sides)) <= 3) & (np.outer(sides, sides) >= 0)
    table = np.where(allowed, np.abs(np.subtract.outer(centres, centres)).round(6), np.inf).tolist()
    return Metric("euclidean", tables=[table] * 3)


class So101Reach(ScriptedTask):
    """Bring a kinematic arm to a target.

    Targets are uniform in a box. `start_noise` scales the starting joint angles by up to that share.
    """

    dynamics = Dynamics(reset, step, observe)
    metric = _paper_metric()

    def __init__(
        self,
        target_low: Sequence[float] = (-0.1, -0.25, 0.10),
        target_high: Sequence[float] = (0.1, -0.1, 0.18),
        tolerance: float = 0.03,
        start_noise: float = 0.05,
        max_steps: int | None = 80,
        render_mode: str | None = None,
    ) -> None:
        low, high = per_axis("target_low", target_low, 3), per_axis("target_high", target_high, 3)
        for axis in np.flatnonzero(~(np.isfinite(low + high) & (low <= high)))[:1]:
            raise InputError(
                f"the targets' {'xyz'[axis]} range, {low[axis]} to {high[axis]}, must be finite and rising"
            )
        super().__init__(
            spaces.MultiDiscrete([len(CUTS) + 1] * 3),
            spaces.Discrete(7),
            state=np.zeros(12),
            params=Params(low, high, number("tolerance", tolerance, 0), number("start_noise", start_noise, 0, 1)),
            max_steps=max_steps,
            render_mode=render_mode,
        )

    def reference_action(self) -> int:
        """Step along the axis on which the target is furthest from the gripper, using the exact offset."""
        gap = offset(self.state, TARGET)
        axis = max(range(3), key=lambda axis: abs(gap[axis]))
        return 1 + 2 * axis + int(gap[axis] < 0)

    def reachable_share(self, samples: int = 2000) -> float:
        """The share of targets within `tolerance` of some pose in the joints' ranges, with the arm reaching forward."""
        angles = [np.linspace(-limit, limit, 120) for limit in JOINT_RANGES[1:]]
        arms = [np.add(link(_UPPER_ARM, a), link(_FOREARM, a + b)) for a in angles[0] for b in angles[1]]
        reach, height = (np.array(arms) + _SHOULDER).T
        targets = np.random.default_rng(0).uniform(self.params.target_low, self.params.target_high, (samples, 3))
        reached = 0
        for x, y, z in targets - (_BASE_X, 0, 0):
            pan = np.clip(math.atan2(-y, x), -JOINT_RANGES[0], JOINT_RANGES[0])
            gaps = (reach * math.cos(pan) - x) ** 2 + (reach * math.sin(pan) + y) ** 2 + (height - z) ** 2
            reached += gaps[reach > 0].min() <= self.params.tolerance**2
        return reached / samples

    def draw(self) -> np.ndarray:
        pan, lift, elbow = self.state[:3]
        reach, height = np.cumsum([(0, 0), _SHOULDER, link(_UPPER_ARM, lift), link(_FOREARM, lift + elbow)], axis=0).T
        points = np.column_stack([_BASE_X + reach * math.cos(pan), -reach * math.sin(pan), height])
        points = 10 * np.vstack([points, self.state[TARGET : TARGET + 3]])
        canvas = drawing.Canvas(12, 6)
        for title, origin, vertical in (("from above (x, y)", (2.2, 2.6), 1), ("from the side (x, z)", (8.2, 4.8), 2)):
            flat = origin + points[:, [0, vertical]] * (1, -1)
            canvas.text(origin[0] + 0.8, 0.35, title)
            canvas.disc(flat[-1], 10 * self.params.tolerance, drawing.GREEN)
            canvas.line(flat[:-1], drawing.DARK, 7)
            for joint, colour in zip(flat, (drawing.INK, drawing.ORANGE, drawing.ORANGE, drawing.BLUE), strict=False):
                canvas.disc(joint, 0.14, colour)
        canvas.line([(6, 0), (6, 6)], drawing.GREY)
        return canvas.pixels()
