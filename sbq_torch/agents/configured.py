"""The part of an agent that holds its settings, its spaces and its random state."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import torch
from gymnasium import Space

from sbq_torch.errors import InputError, number, one_of, whole
from sbq_torch.exploration import Policy
from sbq_torch.schedules import Rate, as_schedule
from sbq_torch.settings.declared import Entry, Setting, declared, defaults_of, enter_settings, named_arguments
from sbq_torch.spaces.actions import Actions
from sbq_torch.spaces.axes import Axes
from sbq_torch.streams import derive_seed, new_stream

from .buffers import Buffered

Behaviour = Callable[[Any, np.random.Generator], Any]
_RESERVED = ("axes", "actions", "steps")


def _exploration(name: str, value: Any) -> str | Behaviour:
    return value if callable(value) else one_of(name, value, ("epsilon-greedy", "boltzmann"))


def rate(default: Any, high: float = np.inf, *, per_pair: bool = False) -> Setting[Rate]:
    """Declare a setting that takes a number or a schedule."""
    return Setting(default, as_schedule, high, per_pair=per_pair)  # type: ignore[arg-type]


class Configured(Buffered):
    """See `Agent` for the settings."""

    gamma = Setting(0.99, number, 0, 1)
    epsilon = rate("linear(1.0, 0.1, 5000.0)", 1)
    exploration = Setting("epsilon-greedy", _exploration)
    temperature = rate(1.0)
    seed = Setting(None, whole, fixed=True)

    axes: Axes
    actions: Actions
    _setting_entries: dict[str, Entry]
    _call_arguments: dict[str, Any]
    _stored_defaults: dict[str, Any]
    _hidden_names: set[str]

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        # A subclass with a constructor of its own can be rebuilt only from the arguments that it was given.
        agent = super().__new__(cls)
        arguments = named_arguments(cls, args, keywords)
        vars(agent).update(_call_arguments=arguments, _stored_defaults={}, _setting_entries={}, _hidden_names=set())
        return agent

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, setting in declared(cls).items():
            if isinstance(vars(cls).get(name), int | float | str | tuple):  # a plain value is another default
                setattr(cls, name, setting.with_default(vars(cls)[name]))

    def __init__(self, observation_space: Space, action_space: Space, **settings: Any) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        vars(self).update(axes=Axes(observation_space), actions=Actions(action_space))
        self._env_index = np.zeros(1, dtype=np.int64)
        self.add_buffer("step_count", np.zeros(1, dtype=np.int64))
        self._add_optional_buffer("has_masks", np.zeros(0, dtype=bool))
        enter_settings(self, settings, self._stored_defaults)
        self.rng = np.random.default_rng(derive_seed(self.seed, "generator"))
        self.add_buffer("streams", np.stack([new_stream(self.seed, "agent"), new_stream(self.seed, "greedy")]))

    @property
    def steps(self) -> int:
        """Updates so far. Schedules follow this count."""
        return self._arrays["step_count"].item()

    @property
    def env_index(self) -> int:
        """Which of a vector's environments the present call is about. The trainer sets it; it is 0 otherwise."""
        return self._env_index.item()

    @env_index.setter
    def env_index(self, index: int) -> None:
        self._make_room_for_env(whole("env_index", index))
        self._env_index[0] = index

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting, as it is now."""
        stated = {name: entry.stated for name, entry in self._setting_entries.items()}
        return defaults_of(type(self)) | self._call_arguments | stated

    # A subclass's layers may have any name that the contract does not need.

    def __setattr__(self, name: str, value: Any) -> None:
        is_layer = isinstance(value, torch.nn.Module | torch.nn.Parameter) and name != "exploration"
        is_buffer = name in vars(self).get("_arrays", ()) and type(value) is not torch.Tensor
        if name in _RESERVED or is_buffer or (is_layer and callable(getattr(type(self), name, None))):
            raise InputError(f"every {type(self).__name__} has its own {name}, which cannot be replaced; rename yours")
        if is_layer:
            self._hidden_names.add(name)
        super().__setattr__(name, value)

    def register_buffer(self, name: str, tensor: torch.Tensor | None, persistent: bool = True) -> None:
        self._hidden_names.add(name)
        super().register_buffer(name, tensor, persistent)

    # Randomness

    @functools.cached_property
    def _acting(self) -> tuple[Policy, Policy]:
        """Without a mask, and with one."""
        boltzmann, count = self.exploration == "boltzmann", self.actions.count
        schedule = self._setting_entries["temperature" if boltzmann else "epsilon"].value
        counters, (stream, greedy) = (self._arrays["step_count"], self._env_index), self._arrays["streams"]
        policy = Policy(*counters, stream, greedy, np.zeros(count), boltzmann, schedule, False, np.ones(count, bool))
        return policy, policy._replace(masked=True)

    def _forget_views(self, buffers_changed: bool = True) -> None:
        super()._forget_views(buffers_changed)
        vars(self).pop("_acting", None)

    @contextlib.contextmanager
    def seeded_torch(self, seed: int | None = None) -> Iterator[None]:
        """Seed torch's generators, by default from `self.rng`, and put them back afterwards."""
        seed, device = int(self.rng.integers(2**62)) if seed is None else seed, self._result_like.device
        indices = [device.index] if device.type == "cuda" else []
        with torch.random.fork_rng(devices=indices):
            for generator in (torch.default_generator, *(torch.cuda.default_generators[index] for index in indices)):
                generator.manual_seed(seed)
            yield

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


@contextlib.contextmanager
def evaluating(agent: Configured, seed: int) -> Iterator[None]:
    """Enter eval mode with fresh random streams, and put the old ones back afterwards."""
    streams, rng = agent.get_buffer("streams").clone(), agent.rng.bit_generator.state
    modes = {module: module.training for module in agent.modules()}
    try:
        agent.get_buffer("streams").numpy()[:] = new_stream(seed, "evaluation")
        agent.rng.bit_generator.state = np.random.PCG64(seed).state
        agent.eval()
        with torch.no_grad():
            yield
    finally:
        agent.get_buffer("streams").copy_(streams)
        agent.rng.bit_generator.state = rng
        for module, mode in modes.items():
            module.training = mode
