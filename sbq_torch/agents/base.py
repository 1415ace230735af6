"""What every agent is: a torch module that acts and learns from one transition at a time."""

import contextlib
import functools
import inspect
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from gymnasium import Space

from ..checkpoints import space_to_data, weights_only, write_checkpoint
from ..errors import DivergenceError, InputError, number, one_of, whole
from ..exploration import Policy, acts_at_random, pick
from ..jit import native
from ..schedules import Schedule, as_schedule
from ..settings import Setting, defaults_of, first_difference, is_python_object, plain
from ..spaces import Actions, Axes, numbers
from ..streams import below, derive_seed, new_stream

Behaviour = Callable[[Any, np.random.Generator], Any]

_draw_action = native(
    lambda policy, explore: below(policy.stream, len(policy.values)) if acts_at_random(policy, explore) else -1
)


def finite_reward(reward: Any) -> float:
    try:
        if math.isfinite(reward):
            return float(reward)
    except (TypeError, ValueError):
        pass
    raise InputError(f"reward must be a finite number, not {reward!r}")


def truth(terminated: Any) -> bool:
    if type(terminated) is not bool and (np.ndim(terminated) or terminated not in (0, 1)):
        raise InputError(f"terminated must be True or False, not {terminated!r}")
    return bool(terminated)


def _exploration(name: str, value: Any) -> str | Behaviour:
    return value if callable(value) else one_of(name, value, ("epsilon-greedy", "boltzmann"))


def _checked_and_counted(update: Callable[..., Any]) -> Callable[..., Any]:
    """Give a subclass's `update` the input checks and the step count, whether or not it calls `super().update`."""

    @functools.wraps(update)
    def wrapper(self: Agent, obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any) -> Any:
        self.axes.require(obs)
        self.axes.require(next_obs)
        self.actions.code(action), finite_reward(reward), truth(terminated)
        before = self.policy.steps.item()
        result = update(self, obs, action, reward, next_obs, terminated)
        if self.policy.steps.item() == before:
            self.policy.steps[0] = before + 1
        return result

    wrapper.checks_and_counts = wrapper  # type: ignore[attr-defined]
    return wrapper


class Agent(torch.nn.Module):
    """The base of all agents. A subclass writes `update`, and either `act` or `forward`.

    gamma: the discount.
    epsilon: the chance of a uniformly random action; a number or a schedule.
    exploration: "epsilon-greedy", "boltzmann", or a behaviour policy `(obs, rng) -> action`.
    temperature: of Boltzmann exploration, in units of reward; a number or a schedule.
    seed: of all the agent's own randomness, including `self.rng`.
    """

    gamma = Setting(number, 0, 1)
    epsilon = Setting(as_schedule, 1)
    temperature = Setting(as_schedule)
    exploration = Setting(_exploration)
    given_settings: dict[str, Any]  # to the constructor
    initial_settings: dict[str, Any]  # the value of each `Setting` when learning began
    changed_settings: dict[str, Any]  # by assignment
    step_count: torch.Tensor
    streams: torch.Tensor

    def __new__(cls, *args: Any, **settings: Any) -> Self:
        # Remembering the arguments here lets `load` rebuild any subclass with no code of its own.
        agent = super().__new__(cls)
        names = list(inspect.signature(cls.__init__).parameters)[3:] if len(args) > 2 else []
        given = dict(zip(names, args[2:], strict=False)) | settings
        vars(agent)["given_settings"] = {name: given[name] for name in given if not name.endswith("_space")}
        vars(agent).update(initial_settings={}, changed_settings={})
        return agent

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if getattr(cls.update, "checks_and_counts", None) is not cls.update:  # a decorator copies attributes
            cls.update = _checked_and_counted(cls.update)  # type: ignore[method-assign]

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        gamma: float = 0.99,
        epsilon: float | str | Schedule = "linear(1.0, 0.1, 5000.0)",
        exploration: str | Behaviour = "epsilon-greedy",
        temperature: float | str | Schedule = 1.0,
        seed: int | None = None,
        **unknown: Any,
    ) -> None:
        super().__init__()
        for name in unknown:
            one_of(f"{type(self).__name__} setting", name, [key for key in defaults_of(type(self)) if key != name])
        self.observation_space, self.action_space = observation_space, action_space
        self.axes, self.actions = Axes(observation_space), Actions(action_space)
        self.gamma, self.epsilon, self.exploration, self.temperature = gamma, epsilon, exploration, temperature
        self.seed = None if seed is None else whole("seed", seed)
        self.rng = np.random.default_rng(derive_seed(self.seed, "generator"))
        self.output = torch.empty(0, dtype=torch.float64)  # follows `.to()`; results take its dtype and device
        self._pinned: set[str] = set()
        self.add_buffer("step_count", np.zeros(1, dtype=np.int64))
        self.add_buffer("streams", np.stack([new_stream(self.seed, "agent"), new_stream(self.seed, "greedy")]))

    # Acting and learning

    def act(self, obs: Any, explore: bool = True) -> Any:
        """Return an action that `env.step` accepts. By default it is chosen from `forward`."""
        vector = self.axes.vector(obs)
        if explore and callable(self.exploration):
            return self.actions.action(self.actions.code(self.exploration(obs, self.rng)))
        if self.actions.continuous:
            raise InputError(f"{type(self).__name__} must define act to use the continuous actions of a Box")
        code = _draw_action(self.policy, bool(explore))
        if code < 0:
            with torch.no_grad():
                self.policy.values[:] = self(torch.from_numpy(self.axes.batch(vector[None])))[0].cpu().double().numpy()
            code = native(pick)(self.policy, bool(explore))
        return self.actions.action(code)

    def update(self, obs: Any, action: Any, reward: float, next_obs: Any, terminated: bool) -> None:
        """Learn from one transition. `terminated` is False when an episode was merely cut short."""
        raise NotImplementedError(f"{type(self).__name__} must define update")

    def forward(self, obs: Any) -> torch.Tensor:
        """Return the Q-values of a batch of observations, as a new tensor of shape [batch, actions]."""
        raise NotImplementedError(f"{type(self).__name__} must define act or forward")

    def fit(self, obs: Any, actions: Any, rewards: Any, next_obs: Any, terminated: Any) -> Self:
        """Learn from logged transitions, as `update` would row by row. One bad row refuses them all."""
        rewards, terminated = numbers("rewards", rewards), numbers("terminated", terminated)
        if rewards.ndim != 1 or terminated.ndim != 1:
            raise InputError(f"rewards and terminated need shape (rows,), not {rewards.shape} and {terminated.shape}")
        columns = (
            self.axes.checked(obs),
            self.actions.codes(actions),
            rewards,
            self.axes.checked(next_obs),
            terminated,
        )
        if len({len(column) for column in columns}) > 1:
            raise InputError(f"fit needs five columns of one length, not {[len(column) for column in columns]}")
        for row in np.flatnonzero(~np.isfinite(rewards))[:1]:
            raise InputError(f"the reward in row {row} is {rewards[row]}, but must be finite")
        for row in np.flatnonzero((terminated != 0) & (terminated != 1))[:1]:
            raise InputError(f"terminated in row {row} is {terminated[row]}, but must be True or False")
        self._fit_rows(columns[0], columns[1], rewards.astype(float), columns[3], terminated.astype(bool))
        self.check_values()
        return self

    def _fit_rows(self, *columns: np.ndarray) -> None:
        value = self.axes.value
        for obs, code, reward, next_obs, terminated in zip(*columns, strict=True):
            self.update(value(obs), self.actions.action(code), float(reward), value(next_obs), bool(terminated))

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = False
    ) -> tuple[Any, Any]:
        """Return (actions, state) for one observation or a batch, as Stable-Baselines3's models do."""
        if self.axes.is_single(observation):
            return self.act(observation, explore=not deterministic), state
        return self._act_rows(self.axes.checked(observation), not deterministic), state

    def _act_rows(self, rows: np.ndarray, explore: bool) -> np.ndarray:
        return np.array([self.act(self.axes.value(row), explore=explore) for row in rows])

    # What the trainer and the tuner ask for

    @property
    def steps(self) -> int:
        """Updates so far. Schedules follow this count."""
        return self.policy.steps.item()

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting, as it is now."""
        return defaults_of(type(self)) | self.given_settings | self.initial_settings | self.changed_settings

    def diagnostics(self) -> dict[str, float]:
        """Scalars to log, by TensorBoard tag."""
        if self.exploration == "boltzmann":
            return {"rollout/temperature": self.temperature(self.steps)}
        return {} if callable(self.exploration) else {"rollout/exploration_rate": self.epsilon(self.steps)}

    def value_parts(self, obs: Any) -> dict[str, torch.Tensor]:
        """Named [batch, actions] tensors to draw side by side as maps. The first is the one acted on."""
        return {"Q": self(obs)} if self.overrides(Agent, "forward") else {}

    def evaluates_in_batches(self) -> bool:
        """Whether to evaluate through `predict` on many episodes at once, rather than through `act` on each."""
        return False

    def heat_maps(self) -> dict[str, torch.Tensor]:
        """Matrices to log as pictures, by TensorBoard tag."""
        return {}

    def check_values(self) -> None:
        """Raise DivergenceError if learning has blown up."""
        for name, parameter in self.named_parameters():
            if not parameter.isfinite().all():
                raise DivergenceError(f"{name} is no longer finite at step {self.steps:,}; lower the learning rate")

    @classmethod
    def search_space(cls, trial: Any) -> dict[str, Any]:
        """Draw settings from an Optuna trial. `sbq tune` calls this."""
        raise InputError(f"{cls.__name__} has nothing to tune; give it a search_space(cls, trial) class method")

    def overrides(self, base: type, *methods: str) -> bool:
        """Whether a subclass, or an attribute of this agent, replaces any of these methods of `base`."""
        return any(getattr(getattr(self, name), "__func__", None) is not vars(base)[name] for name in methods)

    @contextlib.contextmanager
    def evaluating(self, seed: int) -> Iterator[None]:
        """Enter eval mode with fresh random streams, and put the old ones back afterwards."""
        streams, rng = self.streams.clone(), self.rng.bit_generator.state
        modes = {module: module.training for module in self.modules()}
        try:
            self.streams.numpy()[:] = new_stream(seed, "evaluation")
            self.rng.bit_generator.state = np.random.PCG64(seed).state
            self.eval()
            with torch.no_grad():
                yield
        finally:
            self.streams.copy_(streams)
            self.rng.bit_generator.state = rng
            for module, mode in modes.items():
                module.training = mode

    @contextlib.contextmanager
    def seeded_torch(self) -> Iterator[None]:
        """Seed torch's CPU generator from `self.rng`, to build layers, and put it back afterwards."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(self.rng.integers(2**62)))
            yield

    # Buffers that compiled code sees through NumPy views

    def add_buffer(self, name: str, array: np.ndarray) -> None:
        """Register or replace a buffer for compiled code. `.to()` leaves it on the CPU with its own dtype."""
        self._pinned.add(name)
        self.register_buffer(name, torch.from_numpy(array))

    @functools.cached_property
    def policy(self) -> Policy:
        boltzmann, streams = self.exploration == "boltzmann", self.streams.numpy()
        rate = self.temperature if boltzmann else self.epsilon
        return Policy(self.step_count.numpy(), streams[0], streams[1], np.zeros(self.actions.count), boltzmann, rate)

    def forget_views(self, buffers_changed: bool = True) -> None:
        """Drop what was built from settings and buffers. A NumPy view does not follow a replaced tensor."""
        vars(self).pop("policy", None)

    def register_buffer(self, name: str, tensor: torch.Tensor | None, persistent: bool = True) -> None:
        super().register_buffer(name, tensor, persistent)  # assigning to a buffer comes through here too
        if name in self._pinned:
            self.forget_views()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        pinned = {name: self._buffers[name] for name in self._pinned}
        self._buffers.update(dict.fromkeys(pinned))
        try:
            super()._apply(fn, recurse)
            self.output = fn(self.output)
        finally:
            self._buffers.update(pinned)
        return self

    def __getstate__(self) -> dict[str, Any]:
        self.forget_views()
        return super().__getstate__()

    # Saving

    def get_extra_state(self) -> torch.Tensor:
        state = self.rng.bit_generator.state
        words = [*divmod(state["state"]["state"], 2**64), *divmod(state["state"]["inc"], 2**64)]
        return torch.from_numpy(np.array([*words, state["has_uint32"], state["uinteger"]], np.uint64).view(np.int64))

    def set_extra_state(self, state: torch.Tensor) -> None:
        words = state.cpu().numpy().view(np.uint64).tolist()
        self.rng.bit_generator.state = {
            "bit_generator": "PCG64",
            "state": {"state": words[0] << 64 | words[1], "inc": words[2] << 64 | words[3]},
            "has_uint32": words[4],
            "uinteger": words[5],
        }

    def resizable_buffers(self) -> list[str]:
        """The buffers whose first dimension grows with learning, and so may differ in a `state_dict`."""
        return []

    def layout_buffers(self) -> list[str]:
        """The buffers that say what the others mean. A `state_dict` must agree on them."""
        return []

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Copies, since sending a tensor to another process moves its memory from under the views.
        for name in () if keep_vars else self._pinned:
            destination[prefix + name] = destination[prefix + name].clone()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        incoming = {name: state[prefix + name] for name in self._pinned if prefix + name in state}
        resizable, layout = self.resizable_buffers(), self.layout_buffers()
        direct = {key[len(prefix) :] for key in state if key.startswith(prefix) and "." not in key[len(prefix) :]}
        odd = (self._pinned - direct) | (direct - {*self._buffers, *self._parameters, "_extra_state"})
        if incoming and odd and layout:  # tables are of no use apart
            raise InputError(f"this state is not from a {type(self).__name__}: they differ in {prefix}{min(odd)}")
        for name, theirs in incoming.items():
            ours, skip = self.get_buffer(name), int(name in resizable)
            if theirs.shape[skip:] != ours.shape[skip:] or (name in layout and not torch.equal(theirs.cpu(), ours)):
                raise InputError(f"this state is for other spaces or settings: {prefix}{name} does not match")
        for name, theirs in incoming.items():
            self._buffers[name] = torch.empty_like(theirs, dtype=self.get_buffer(name).dtype, device="cpu")
            state[prefix + name] = theirs.to(self.get_buffer(name)).contiguous()
        super()._load_from_state_dict(state, prefix, *args)
        self.forget_views()

    def identity(self) -> dict[str, Any]:
        """The class, the spaces and the settings with which learning began, as plain data."""
        return {
            "class": f"{type(self).__module__}:{type(self).__qualname__}",
            "observation_space": space_to_data(self.observation_space),
            "action_space": space_to_data(self.action_space),
            "settings": plain(self.settings | self.initial_settings),
        }

    def snapshot(self) -> dict[str, Any]:
        """All that a checkpoint holds, including the state of each optimiser that is an attribute."""
        return self.identity() | {
            "given": plain(self.given_settings),
            "changed": plain(self.changed_settings),
            "state": self.state_dict(),
            "optimizers": {
                name: weights_only(optimizer.state_dict()) for name, optimizer in self._optimizers().items()
            },
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Continue from a snapshot of an agent of the same class and spaces."""
        ours = self.identity()
        for key in ("observation_space", "action_space"):
            if difference := first_difference(ours[key], snapshot[key], f".{key}"):
                raise InputError(f"the checkpoint is for another space: {difference}")
        if snapshot["class"].partition(":")[2] != type(self).__qualname__:
            raise InputError(f"the checkpoint holds a {snapshot['class']}, not a {type(self).__name__}")
        self.load_state_dict(snapshot["state"])
        for name, optimizer in self._optimizers().items():
            optimizer.load_state_dict(snapshot["optimizers"][name])
        for name, value in snapshot["changed"].items():
            if not is_python_object(value):
                setattr(self, name, value)

    def _optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {name: value for name, value in vars(self).items() if isinstance(value, torch.optim.Optimizer)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint that `sbq_torch.load` reads."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_checkpoint(Path(path), {"agent": self.snapshot()})
