"""Environments whose dynamics are compiled functions, under a Gymnasium shell."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from sbq_torch.errors import InputError, one_of, whole
from sbq_torch.jit import Packed, inline, native
from sbq_torch.overriding import overrides
from sbq_torch.spaces.actions import Actions
from sbq_torch.spaces.axes import Axes, round_to
from sbq_torch.streams import new_stream, reseed

MASK = "action_mask"  # its key in `info`


@inline
def observe_state(params: Any, state: np.ndarray, obs: np.ndarray) -> None:
    """Show the first entries of the state; any further ones stay hidden."""
    for axis in range(len(obs)):
        obs[axis] = state[axis]


class Dynamics(NamedTuple):
    """Functions marked `inline` or `numba.njit`, which change nothing but `state`, `stream`, `obs` and `out`.

    reset(params, state, stream): draw a start into `state`.
    step(params, state, action, stream) -> (reward, terminated): `action` is an index, or a vector for a Box.
    observe(params, state, obs): write the observation, one float per axis.
    mask(params, state, out): write whether each action is allowed. Without it, all are.
    """

    reset: Callable[..., None]
    step: Callable[..., tuple[float, bool]]
    observe: Callable[..., None] = observe_state
    mask: Callable[..., None] | None = None


class World(NamedTuple):
    """All that an episode depends on."""

    params: Any
    state: np.ndarray
    stream: np.ndarray
    clock: np.ndarray  # one entry: steps taken in this episode
    max_steps: int
    precision: np.ndarray  # of each axis of the observation


@functools.cache
def episodic(dynamics: Dynamics, rounds: bool) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Add seeding, observing and the step cap. The Gymnasium shell and the compiled loop both call these.

    With `rounds`, observations are rounded to their space's dtype, as they would be on their way through Python.
    """
    reset, step, observe, _ = dynamics

    @inline
    def begin(world: World, seed: int, obs: np.ndarray) -> None:
        if seed >= 0:
            reseed(world.stream, seed)
        world.clock[0] = 0
        reset(world.params, world.state, world.stream)
        observe(world.params, world.state, obs)
        if rounds:
            round_to(world.precision, obs)

    @inline
    def advance(world: World, action: Any, obs: np.ndarray) -> tuple[float, bool, bool]:
        reward, terminated = step(world.params, world.state, action, world.stream)
        observe(world.params, world.state, obs)
        if rounds:
            round_to(world.precision, obs)
        world.clock[0] += 1
        return float(reward), bool(terminated), world.clock[0] >= world.max_steps

    return begin, advance


@functools.cache
def _entry_points(dynamics: Dynamics, rounds: bool) -> list[Callable[..., Any]]:
    return [native(function) for function in episodic(dynamics, rounds)]


@functools.cache
def _mask_writer(mask: Callable[..., None]) -> Callable[..., None]:
    return native(lambda world, out: mask(world.params, world.state, out))


class CompiledEnv(gymnasium.Env):
    """A Gymnasium environment that the trainer can run without returning to Python.

    A subclass sets `dynamics`, and passes its `params` (a NamedTuple of numbers and arrays) and an array to hold its
    state. `max_steps` truncates episodes; None lets them run on. Overriding `reset`, `step` or `action_masks` is
    allowed, and moves training to the interpreted loop.
    """

    dynamics: Dynamics
    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(
        self,
        observation_space: gymnasium.Space,
        action_space: gymnasium.Space,
        *,
        state: np.ndarray,
        params: Any = (),
        max_steps: int | None = None,
        render_mode: str | None = None,
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.max_steps = None if max_steps is None else whole("max_steps", max_steps, 1)
        self.render_mode = render_mode and one_of("render_mode", render_mode, self.metadata["render_modes"])
        self.params, self.state = params, state
        self.axes, self.actions = Axes(observation_space), Actions(action_space)
        self._stream, self._clock = new_stream(None, "environment"), np.full(1, -1)
        self._obs = np.zeros(self.axes.size)

    @functools.cached_property
    def world(self) -> Packed:
        return Packed(
            World(self.params, self.state, self._stream, self._clock, self.max_steps or 2**62, self.axes.precision)
        )

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("params", "state", "max_steps"):
            vars(self).pop("world", None)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        _entry_points(self.dynamics, self.axes.rounds)[0](self.world, -1 if seed is None else seed % 2**63, self._obs)
        return self._observation(), self._info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._clock[0] < 0:
            raise gymnasium.error.ResetNeeded("call reset before step")
        code = self.actions.code(action)
        if self.dynamics.mask and not CompiledEnv.action_masks(self)[code]:
            raise InputError(f"{type(self).__name__} forbids the action {action} in its present state")
        reward, terminated, truncated = _entry_points(self.dynamics, self.axes.rounds)[1](self.world, code, self._obs)
        return self._observation(), reward, terminated, truncated, self._info()

    def action_masks(self) -> np.ndarray:
        """Whether each action is allowed in the present state."""
        mask = np.ones(self.actions.count, dtype=bool)
        if self.dynamics.mask:
            _mask_writer(self.dynamics.mask)(self.world, mask)
        return mask

    def _info(self) -> dict[str, Any]:
        return {MASK: CompiledEnv.action_masks(self).view(np.int8)} if self.dynamics.mask else {}

    def _observation(self) -> Any:
        return self.axes.value(self.axes.check(self._obs[None])[0])  # a cast alone would hide 0.5 or NaN

    def render(self) -> Any:
        return self.draw() if self.render_mode else None

    def draw(self) -> np.ndarray:
        """Return the present state as an RGB array of shape [height, width, 3]."""
        raise InputError(f"{type(self).__name__} has no picture; give it a draw method")


def is_bare_compiled(env: Any) -> bool:
    """Whether the dynamics alone say what this environment does: it has no wrapper and no override."""
    return isinstance(env, CompiledEnv) and not overrides(env, CompiledEnv, "reset", "step", "action_masks")
