"""How a loop in Python calls an agent."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium.envs.toy_text import TaxiEnv

from sbq_torch.agents.base import Agent, act_with, require_masks, update_with
from sbq_torch.agents.compiled import CompiledAgent
from sbq_torch.overriding import overrides
from sbq_torch.tasks.compiled import MASK, CompiledEnv
from sbq_torch.tasks.layers import layers

Mask = np.ndarray | None


class Calls(NamedTuple):
    act: Callable[[Any, bool, Mask], Any]  # (obs, explore, mask) -> a checked action
    update: Callable[[Any, Any, float, Any, bool, Mask], None]
    end_episode: Callable[[bool], None]


def calls_of(agent: Agent, explore: bool) -> Calls:
    """Good until other code runs. A compiled agent is called beneath the checks that the loop has made already."""
    compiled: Any = agent if isinstance(agent, CompiledAgent) else None
    # The built-in `act` returns only valid actions.
    is_trusted = compiled is not None and not overrides(agent, CompiledAgent, "act")

    def act(obs: Any, explore: bool, mask: Mask) -> Any:
        action = act_with(agent, obs, explore, mask)
        return action if is_trusted else agent.actions.action(agent.actions.code(action))

    def update(obs: Any, action: Any, reward: float, next_obs: Any, terminated: bool, mask: Mask) -> None:
        update_with(agent, (obs, action, reward, next_obs, terminated), mask)

    def act_by_rules(obs: Any, explore: bool, mask: Mask) -> Any:
        return (compiled._binding or compiled._bound()).act(obs, explore, mask)

    def update_by_rules(obs: Any, action: Any, reward: float, next_obs: Any, terminated: bool, mask: Mask) -> None:
        if not (compiled._binding or compiled._bound()).update(obs, action, reward, next_obs, terminated, mask):
            compiled.attend()

    if compiled is None or not compiled._runs_compiled(explore):
        return Calls(act, update, agent.end_episode)
    agent._follow_buffers()
    return Calls(act_by_rules, update_by_rules, agent.end_episode)


class MaskReader:
    """Takes checked masks from an environment's `info`, for an agent that must then be able to honour them."""

    def __init__(self, agent: Agent, env: Any, wanted: bool, learning: bool) -> None:
        self._agent, self._learning, self.seen = agent, learning, False
        task = layers(env)[-1]
        # Taxi's mask marks moves that do nothing, and forbids none. A compiled environment refuses what it forbids.
        excused = isinstance(task, TaxiEnv) and agent._mask_obstacle(learning=True)
        self.active = (wanted and not excused) or (isinstance(task, CompiledEnv) and task.dynamics.mask is not None)

    def note(self) -> None:
        """This task has masks."""
        if not self.seen:
            require_masks(self._agent, self._learning)
            self.seen = True

    def read(self, info: dict[str, Any], terminal: bool = False) -> Mask:
        if not self.active or (given := info.get(MASK)) is None:
            return None
        self.note()
        return self._agent.actions.mask(given, terminal)
