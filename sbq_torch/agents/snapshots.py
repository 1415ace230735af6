"""An agent as tensors and plain data, and back."""

from collections.abc import Mapping
from typing import Any, Protocol, TypeVar, runtime_checkable

import torch
from gymnasium import Space

from sbq_torch.errors import InputError
from sbq_torch.settings.declared import declared
from sbq_torch.settings.plain import first_difference, is_python_object, plain
from sbq_torch.storage.checkpoints import space_to_data, weights_only

from .configured import Configured

AnyAgent = TypeVar("AnyAgent", bound=Configured)


@runtime_checkable
class SavesMore(Protocol):
    """An agent with something for its checkpoints that would be out of place in a `state_dict`."""

    def checkpoint_extras(self) -> dict[str, Any]: ...
    def restore_extras(self, snapshot: dict[str, Any]) -> None: ...


def class_name(cls: type) -> str:
    """A built-in class goes by its public name, wherever it is defined."""
    return f"{'sbq_torch' if cls.__module__.startswith('sbq_torch.') else cls.__module__}:{cls.__qualname__}"


def identity(agent: Configured) -> dict[str, Any]:
    """The class, the spaces and the settings with which learning began, as plain data."""
    return {
        "class": class_name(type(agent)),
        "observation_space": space_to_data(agent.observation_space),
        "action_space": space_to_data(agent.action_space),
        "settings": plain(agent.settings | {name: entry.initial for name, entry in agent._setting_entries.items()}),
    }


def left_to_default(agent: Configured) -> list[str]:
    return [name for name, entry in agent._setting_entries.items() if not entry.chosen]


def changes(agent: Configured) -> dict[str, Any]:
    """The settings that have been assigned since learning began."""
    return {name: entry.stated for name, entry in agent._setting_entries.items() if entry.stated is not entry.initial}


def snapshot(agent: Configured) -> dict[str, Any]:
    """All that a checkpoint holds, including the state of each optimiser that is an attribute."""
    return {
        **identity(agent),
        "given": plain(agent._call_arguments),
        "changed": plain(changes(agent)),
        "state": agent.state_dict(),
        "optimizers": {name: weights_only(optimizer.state_dict()) for name, optimizer in optimizers(agent).items()},
        **(agent.checkpoint_extras() if isinstance(agent, SavesMore) else {}),
    }


def restore(agent: Configured, saved: dict[str, Any]) -> None:
    """Continue from a snapshot of an agent of the same class and spaces."""
    ours = identity(agent)
    for key in ("observation_space", "action_space"):
        if difference := first_difference(ours[key], saved[key], f".{key}"):
            raise InputError(f"the checkpoint is for another space: {difference}")
    if saved["class"].partition(":")[2] != type(agent).__qualname__:
        raise InputError(f"the checkpoint holds a {saved['class']}, not a {type(agent).__name__}")
    agent.load_state_dict(saved["state"])
    if isinstance(agent, SavesMore):
        agent.restore_extras(saved)
    for name, optimizer in optimizers(agent).items():
        optimizer.load_state_dict(saved["optimizers"][name])
    for name, value in saved["changed"].items():
        if name in agent._setting_entries and not is_python_object(value):
            setattr(agent, name, value)


def build(
    cls: type[AnyAgent], spaces: tuple[Space, Space], arguments: Mapping[str, Any], defaults: Mapping[str, Any]
) -> AnyAgent:
    """Call a constructor, with a stored run's settings in place of the class's defaults, which may have changed."""
    agent = cls.__new__(cls, *spaces, **arguments)
    agent._stored_defaults = dict(defaults)
    cls.__init__(agent, *spaces, **arguments)
    return agent


def adopt(agent: Configured, settings: Mapping[str, Any]) -> None:
    """Have these be the settings with which learning began. A stored state must be restored next."""
    for name, value in settings.items():
        agent._setting_entries[name] = declared(type(agent))[name].entry(value, agent._setting_entries[name].chosen)
    agent._forget_views(buffers_changed=False)


def optimizers(agent: Configured) -> dict[str, torch.optim.Optimizer]:
    return {name: value for name, value in vars(agent).items() if isinstance(value, torch.optim.Optimizer)}
