"""Agents by name, and from checkpoints."""

import inspect
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sbq_torch

from ..checkpoints import read_checkpoint, space_from_data
from ..errors import InputError, one_of
from ..imports import import_object
from ..settings import PYTHON_OBJECT, is_python_object
from .base import Agent

AGENTS = {
    "q-learning": "QLearning",
    "sbq": "SBQ",
    "adaptive-sbq": "AdaptiveSBQ",
    "q-measure": "QMeasure",
    "dqn": "DQN",
    "random": "RandomAgent",
}


def agent_class(name: str) -> type[Agent]:
    """Return the class for a built-in name or for `module:Class`."""
    if ":" not in name:
        return getattr(sbq_torch, AGENTS[one_of("agent", name, [*AGENTS, "module:Class"])])
    cls = import_object(name)
    if not (inspect.isclass(cls) and issubclass(cls, Agent)):
        raise InputError(f"{name} is not an agent class; it must subclass sbq_torch.Agent")
    return cls


def load(path: str | os.PathLike[str], **settings: Any) -> Agent:
    """Rebuild an agent from `agent.save` or from a run folder. No code in the file is run, and none is imported.

    So a user's agent class must already be imported, and settings that were Python functions must be passed again.
    Other `settings` replace the saved ones.
    """
    snapshot = read_checkpoint(Path(path))["agent"]
    cls = _known_class(snapshot["class"])
    # A user's class may fix settings of its base, so it gets only those that it was given.
    built_with = snapshot["settings" if cls.__module__.startswith("sbq_torch.") else "given"]
    for name, value in (built_with | snapshot["changed"] | settings).items():
        if is_python_object(value):
            raise InputError(
                f"{name} was the Python object {value[PYTHON_OBJECT]}; pass it again: load(path, {name}=...)"
            )
    built_with = built_with | {
        name: value
        for name, value in settings.items()
        if name not in snapshot["changed"] or is_python_object(built_with.get(name))
    }
    agent = cls(space_from_data(snapshot["observation_space"]), space_from_data(snapshot["action_space"]), **built_with)
    agent.restore(snapshot)
    for name in settings.keys() & snapshot["changed"].keys():
        setattr(agent, name, settings[name])
    # Assignments made before learning began are part of the run's identity, whichever way they were rebuilt.
    agent.initial_settings |= {name: snapshot["settings"][name] for name in snapshot["changed"]}
    return agent


def _known_class(path: str) -> type[Agent]:
    module, _, name = path.partition(":")
    if module.startswith("sbq_torch.") and name in AGENTS.values():
        return getattr(sbq_torch, name)
    named = [cls for cls in _descendants(Agent) if cls.__qualname__ == name]
    # A class saved from a script is in `__main__` there, and in a module of the script's name elsewhere.
    matches = [cls for cls in named if cls.__module__ == module or "__main__" in (module, cls.__module__)]
    if not matches:
        raise InputError(f"the checkpoint holds a {path}; import that class before loading it")
    return max(reversed(matches), key=lambda cls: cls.__module__ == module)


def _descendants(cls: type[Agent]) -> Iterator[type[Agent]]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)
