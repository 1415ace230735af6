"""Agents by name, and from checkpoints."""

import inspect
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sbq_torch
from sbq_torch.errors import InputError, one_of
from sbq_torch.settings.imports import import_object
from sbq_torch.settings.plain import PYTHON_OBJECT, is_python_object
from sbq_torch.storage.checkpoints import read_checkpoint, space_from_data, understanding

from . import snapshots
from .base import Agent

AGENTS = {
    "q-learning": "QLearning",
    "sbq": "SBQ",
    "adaptive-sbq": "AdaptiveSBQ",
    "prioritized-sweeping": "PrioritizedSweeping",
    "planning-sbq": "PlanningSBQ",
    "q-measure": "QMeasure",
    "dqn": "DQN",
    "sac": "SAC",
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
    saved = read_checkpoint(Path(path))["agent"]
    with understanding(Path(path)):
        cls, changed = _known_class(saved["class"]), saved["changed"]
        spaces = space_from_data(saved["observation_space"]), space_from_data(saved["action_space"])
        for name, value in (saved["given"] | changed | settings).items():
            if is_python_object(value):
                raise InputError(
                    f"{name} was the Python object {value[PYTHON_OBJECT]}; pass it again: load(path, {name}=...)"
                )
        initial = {name: value for name, value in saved["settings"].items() if not is_python_object(value)}
        # A setting that was assigned after learning began is replaced afterwards, so that the run stays the same run.
        later = {name: value for name, value in settings.items() if name in changed and name in initial}
        arguments = saved["given"] | {name: value for name, value in settings.items() if name not in later}
        agent = snapshots.build(cls, spaces, arguments, initial)
        assigned = agent._setting_entries.keys() & initial.keys() - (settings.keys() - later.keys())
        snapshots.adopt(agent, {name: initial[name] for name in assigned})
        snapshots.restore(agent, saved | {"changed": {name: changed[name] for name in changed.keys() - settings}})
    for name, value in later.items():
        setattr(agent, name, value)
    return agent


def _known_class(path: str) -> type[Agent]:
    module, _, name = path.partition(":")
    if module == "sbq_torch" and name in AGENTS.values():
        return getattr(sbq_torch, name)
    named = [cls for cls in _descendants(Agent) if cls.__qualname__ == name]
    # A class saved from a script is in `__main__` there, and in a module of the script's name elsewhere.
    matches = [cls for cls in named if cls.__module__ == module or "__main__" in (module, cls.__module__)]
    if not matches:
        raise InputError(f"the checkpoint holds a {path}; import that class first, or name it with --agent")
    return max(reversed(matches), key=lambda cls: cls.__module__ == module)


def _descendants(cls: type[Agent]) -> Iterator[type[Agent]]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)
