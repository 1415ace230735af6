"""What every agent is: a torch module that acts, and learns from one transition at a time."""

import copy
import functools
import inspect
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from sbq_torch.errors import InputError
from sbq_torch.exploration import Policy, acts_at_random, pick, random_action
from sbq_torch.jit import native
from sbq_torch.overriding import overrides, takes_keyword
from sbq_torch.spaces.tensors import as_batch, vectors_of
from sbq_torch.storage.checkpoints import write_checkpoint

from . import snapshots
from .caution import Cautious
from .frozen import Frozen, GreedyPolicy
from .hooks import has_values
from .transitions import Transitions, checked_transitions, finite_reward, truth

_MAX_REDRAWS = 1000  # of a behaviour policy that is not told the mask


class Agent(Cautious):
    """The base of all agents. A subclass writes `update`, and either `act` or `forward`.

    forward(obs) returns the Q-values of a batch of observations, as a new tensor of shape [batch, actions].

    gamma: the discount.
    epsilon: the chance of a uniformly random action; a number or a schedule.
    exploration: "epsilon-greedy", "boltzmann", or a behaviour policy `(obs, rng) -> action`.
    temperature: of Boltzmann exploration, in units of reward; a number or a schedule.
    seed: of all the agent's own randomness, including `self.rng`.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if getattr(cls.update, "checks_and_counts", None) is not cls.update:  # a decorator copies attributes
            cls.update = _checked_and_counted(cls.update)  # type: ignore[method-assign]

    # The contract

    def act(self, obs: Any, explore: bool = True, mask: Any = None) -> Any:
        """Return an action that `env.step` accepts and `mask` allows. By default it is chosen from `forward`."""
        vector, mask = self.axes.vector(obs), self.actions.mask(mask)
        if explore and callable(self.exploration):
            return _behave(self, obs, mask)
        if self.actions.continuous and not explore and self._is_cautious():
            vectors = torch.from_numpy(vector[None]).to(self._result_like.device)
            with torch.no_grad():
                return self.actions.action(self._greedy_codes(vectors, None)[0])
        if self.actions.continuous:
            raise InputError(f"{type(self).__name__} must define act to use the continuous actions of a Box")
        self._follow_buffers()
        policy = self._acting[mask is not None]
        if mask is not None:
            policy.mask[:] = mask
        code = _draw_action(policy, bool(explore))
        if code < 0:
            values = self if explore else self.greedy_values
            with torch.no_grad():
                policy.values[:] = values(torch.from_numpy(self.axes.batch(vector[None])))[0].cpu().double().numpy()
            code = native(pick)(policy, bool(explore))
        return self.actions.action(code)

    def update(
        self, obs: Any, action: Any, reward: float, next_obs: Any, terminated: bool, next_mask: Any = None
    ) -> None:
        """Learn from one transition. `terminated` is False when an episode was merely cut short.

        A subclass's `update` is wrapped so that its input is checked and its steps are counted. It gets `next_mask`
        as None or as a flat array of truth values. Without that parameter, it cannot be used on a task with masks.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update")

    def end_episode(self, terminated: bool) -> None:
        """Called after the last `update` of each training episode, whether it terminated or was cut short.

        A trainer also calls it before it begins with an agent that has learned elsewhere.
        """

    # What follows from it

    def fit(self, obs: Any, actions: Any, rewards: Any, next_obs: Any, terminated: Any, next_masks: Any = None) -> Self:
        """Learn from transitions as `update` would, row by row. One bad row refuses them all.

        An episode ends at a row that terminates, or from which the next row does not follow on. To find a policy from
        a log, use `sbq_torch.fit_log`.
        """
        rows = checked_transitions(self.axes, self.actions, (obs, actions, rewards, next_obs, terminated), next_masks)
        if next_masks is not None:
            require_masks(self)
        self._fit_rows(rows)
        self.check_values()
        return self

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """Return (actions, state) for one observation or a batch, as Stable-Baselines3's models do."""
        if action_masks is not None:
            require_masks(self, learning=False)
        if self.axes.is_single(observation):
            return act_with(self, observation, not deterministic, self.actions.mask(action_masks)), state
        on_device = deterministic and self._predicts_on_device(observation)
        rows: Any = vectors_of(self.axes, observation) if on_device else self.axes.checked(observation)
        masks = None if action_masks is None else self.actions.masks(action_masks)
        if masks is not None and len(masks) != len(rows):
            raise InputError(f"predict needs an action mask for each of {len(rows)} observations, not {len(masks)}")
        if on_device:
            with torch.no_grad():
                return self.actions.batch(self._greedy_codes(rows.to(self._result_like.device), masks)), state
        return self._act_rows(rows, not deterministic, masks), state

    def greedy_values(self, obs: Any) -> torch.Tensor:
        """[batch, actions]: the values whose largest `act` takes when it does not explore. By default, `forward`."""
        return self(obs)

    def greedy_policy(self) -> GreedyPolicy:
        """A copy of the greedy policy as it is now, in plain torch operations, which `torch.export` accepts."""
        return GreedyPolicy(self._freeze(), self.axes, self.actions).to(self._result_like.device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint that `sbq_torch.load` reads."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_checkpoint(Path(path), {"agent": snapshots.snapshot(self)})

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        for optimizer in snapshots.optimizers(self).values():
            optimizer.load_state_dict(optimizer.state_dict())  # which casts its state to match the weights
        return self

    # For the trainer, and overridden only by the built-in agents

    def _fit_rows(self, rows: Transitions) -> None:
        value, masks = self.axes.value, rows.next_masks if len(rows.next_masks) else itertools.repeat(None)
        for obs, code, reward, next_obs, terminated, ends, mask in zip(*rows[:-1], masks, strict=False):
            transition = value(obs), self.actions.action(code), float(reward), value(next_obs), bool(terminated)
            update_with(self, transition, mask)
            if ends:
                self.end_episode(bool(terminated))

    def _act_rows(self, rows: np.ndarray, explore: bool, masks: np.ndarray | None) -> np.ndarray:
        listed = [None] * len(rows) if masks is None else masks
        codes = self.actions.empty_codes(len(rows))
        for row, (vector, mask) in enumerate(zip(rows, listed, strict=True)):
            codes[row] = self.actions.code(act_with(self, self.axes.value(vector), explore, mask))
        return self.actions.batch(codes)

    def _foresee(self, observations: list[Any]) -> None:
        """`act` is about to be called on these, one for each of a vector's environments."""

    def _predicts_on_device(self, batch: Any) -> bool:
        """Whether greedy actions for this batch come from `_greedy_codes`, rather than from `_act_rows`."""
        return False

    def _greedy_codes(self, vectors: torch.Tensor, masks: np.ndarray | None) -> np.ndarray:
        raise NotImplementedError

    def _greedy_on(self) -> Callable[[Any], torch.Tensor] | None:
        """The values whose largest `act` takes when it does not explore, if that is all it does."""
        return self.greedy_values if has_values(self) and not overrides(self, Agent, "act") else None

    def _freeze(self) -> Frozen:
        if self._greedy_on() is None:
            raise InputError(f"{type(self).__name__} acts by Python code of its own, which torch cannot record")
        return _OwnValues(self)

    def _mask_obstacle(self, learning: bool) -> str | None:
        """What this agent would need in order to honour action masks."""
        if not takes_keyword(self.act, "mask"):
            return "give its act a parameter mask=None"
        if learning and not takes_keyword(self.update, "next_mask"):
            return "give its update a parameter next_mask=None"
        return None

    def _note_masks(self) -> None:
        """The task has masks."""
        if not self._has_met_masks():
            self._hold("has_masks", np.ones(1, dtype=bool))

    def _has_met_masks(self) -> bool:
        return len(self._arrays["has_masks"]) > 0

    def _counted(self, obs: Any, action: Any, reward: float, next_obs: Any, terminated: bool, next_mask: Any) -> None:
        """Count an update that a subclass has made by itself."""
        self._arrays["step_count"][0] += 1


class _OwnValues(Frozen):
    """For an agent whose `forward` is in torch already."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent = copy.deepcopy(agent).eval()

    def values(self, vectors: torch.Tensor, greedy: bool) -> torch.Tensor:
        return self.agent.greedy_values(as_batch(self.agent.axes, vectors))


def act_with(agent: Agent, obs: Any, explore: bool, mask: np.ndarray | None) -> Any:
    """Call `act`, which need have no `mask` parameter unless there is a mask."""
    if mask is None:
        return agent.act(obs, explore=explore)
    action = agent.act(obs, explore=explore, mask=mask)
    if not mask[agent.actions.code(action)]:
        raise InputError(f"{type(agent).__name__} chose the action {action}, which its mask forbids")
    return action


def update_with(agent: Agent, transition: tuple[Any, ...], next_mask: np.ndarray | None) -> None:
    """Call `update`, likewise."""
    update: Any = agent.update
    update(*transition) if next_mask is None else update(*transition, next_mask=next_mask)


def require_masks(agent: Agent, learning: bool = True) -> None:
    if obstacle := agent._mask_obstacle(learning):
        raise InputError(f"this task forbids some actions, which {type(agent).__name__} would ignore; {obstacle}")
    if learning:
        agent._note_masks()


@native
def _draw_action(policy: Policy, explore: bool) -> int:
    return random_action(policy) if acts_at_random(policy, explore) else -1


def _behave(agent: Any, obs: Any, mask: np.ndarray | None) -> Any:
    """Draw from a user's behaviour policy until the action is allowed."""
    for _ in range(_MAX_REDRAWS):
        code = agent.actions.code(agent.exploration(obs, agent.rng))
        if mask is None or mask[code]:
            return agent.actions.action(code)
    return agent.actions.random(agent.rng, mask)


def _checked_and_counted(update: Callable[..., Any]) -> Callable[..., Any]:
    """Give a subclass's `update` the input checks and the step count, whether or not it calls `super().update`."""
    takes_mask = takes_keyword(update, "next_mask")
    mask_comes_next = list(inspect.signature(update).parameters)[6:7] == ["next_mask"]

    @functools.wraps(update)
    def wrapper(
        self: Agent, obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any, *more: Any, **named: Any
    ) -> Any:
        self.axes.require(obs)
        self.axes.require(next_obs)
        self.actions.code(action)
        transition = obs, action, finite_reward(reward), next_obs, truth(terminated)
        if more and mask_comes_next:
            mask = self.actions.mask(more[0], transition[-1])
            more = (mask, *more[1:])
        elif (mask := named.pop("next_mask", None)) is not None:
            mask = named["next_mask"] = self.actions.mask(mask, transition[-1])
        if mask is not None:
            self._note_masks() if takes_mask else require_masks(self)
        self._follow_buffers()
        before = self._arrays["step_count"].item()
        result = update(self, *transition, *more, **named)
        if self._arrays["step_count"].item() == before:
            self._counted(*transition, mask)
        return result

    wrapper.checks_and_counts = wrapper  # type: ignore[attr-defined]
    return wrapper
