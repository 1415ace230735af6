"""Agents whose per-step maths is compiled. The same functions serve the fused loop, `act`, `update` and `fit`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from sbq_torch.errors import InputError
from sbq_torch.exploration import Policy
from sbq_torch.jit import Packed, native
from sbq_torch.overriding import overrides
from sbq_torch.spaces.tensors import is_off_cpu, is_tracing, plain_builtins, vectors_of
from sbq_torch.streams import below

from .base import Agent, require_masks
from .frozen import Frozen, GreedyPolicy, only_allowed
from .rules import Batch, Binding, Rules
from .transitions import Transitions, finite_reward, truth

_ROWS_PER_CALL = 20_000  # Ctrl-C waits for a compiled call to end
_MANY_ROWS = 1024


class CompiledAgent(Agent):
    """An agent made of `rules` and a `compiled_state`: a NamedTuple whose field `policy` is `self.policy`.

    The trainer fuses the rules with a compiled environment unless a method of the contract is overridden.
    """

    rules: Rules
    policy: Policy
    _binding: Binding | None = None

    def compiled_state(self) -> Any:
        """Build the first argument of the rules. It is rebuilt whenever a `Setting` or an added buffer is replaced."""
        raise NotImplementedError(f"{type(self).__name__} must define compiled_state")

    def attend(self) -> None:
        """Do what compiled code cannot, such as growing a buffer. This may be called when nothing needs doing."""

    def __getattr__(self, name: str) -> Any:
        if name == "policy" and name not in self._hidden_names:  # a subclass may have a layer of this name
            return self._acting[0]
        return super().__getattr__(name)

    def _bound(self) -> Binding:
        """Where torch has had no chance to move a buffer, `self._binding or self._bound()` is quicker."""
        self._follow_buffers()
        if self._binding is None:
            self._make_room_for_env(self.env_index)  # a loaded state may have had fewer environments
            vars(self)["_binding"] = binding = Binding(self)
            return binding
        return self._binding

    def _forget_views(self, buffers_changed: bool = True) -> None:
        super()._forget_views(buffers_changed)
        vars(self).pop("_binding", None)

    def _runs_compiled(self, explore: bool) -> bool:
        """Whether the rules alone say how this agent acts and learns."""
        if callable(self.exploration) if explore else self._is_cautious():
            return False
        return self._acts_by_rules() and not overrides(self, CompiledAgent, "update", "end_episode")

    def _acts_by_rules(self) -> bool:
        return not (overrides(self, CompiledAgent, "act") or self._overrides_forward())

    def _overrides_forward(self) -> bool:
        """Whether `forward` may give other values than the rules do."""
        return overrides(self, CompiledAgent, "forward")

    def _greedy_on(self) -> Callable[[Any], torch.Tensor] | None:
        on_values = self._overrides_forward() or hasattr(self.rules.act, "greedy_values")
        return self.greedy_values if on_values and not overrides(self, CompiledAgent, "act") else None

    def _mask_obstacle(self, learning: bool) -> str | None:
        if learning and not self.rules.masks:
            return "have its compiled update use exploration.best_allowed, and give its Rules masks=True"
        return super()._mask_obstacle(learning)

    def act(self, obs: Any, explore: bool = True, mask: Any = None) -> Any:
        binding = self._bound()
        if binding.own_forward or (binding.acts_in_python if explore else binding.had_log and self._is_cautious()):
            return super().act(obs, explore, mask)
        self._look(obs)
        return binding.act(obs, bool(explore), None if mask is None else self.actions.mask(mask))

    def _look(self, obs: Any) -> None:
        """Work out in Python whatever the rules need in order to act here."""

    def update(
        self, obs: Any, action: Any, reward: float, next_obs: Any, terminated: bool, next_mask: Any = None
    ) -> None:
        terminated = truth(terminated)
        mask = self.actions.mask(next_mask, terminated)
        if mask is not None:
            self._note_masks() if self.rules.masks else require_masks(self)
        if not self._bound().update(obs, action, finite_reward(reward), next_obs, terminated, mask):
            self.attend()

    update.checks_and_counts = update  # type: ignore[attr-defined]

    def end_episode(self, terminated: bool) -> None:
        self._bound().end_episode(truth(terminated))

    def forward(self, obs: Any) -> torch.Tensor:
        return self._values(obs, greedy=False)

    def greedy_values(self, obs: Any) -> torch.Tensor:
        return self(obs) if self._overrides_forward() else self._values(obs, greedy=True)

    def _values(self, obs: Any, greedy: bool) -> torch.Tensor:
        if is_tracing():
            vectors = vectors_of(self.axes, obs)
            return self._freeze().on(vectors.device).values(vectors, greedy).to(self._result_like.dtype)
        if self._reads_on_device(obs):
            vectors = vectors_of(self.axes, obs).to(self._result_like.device)
            return self._on_device().values(vectors, greedy).to(self._result_like)
        return self._values_on_cpu(self.axes.checked(obs), greedy).to(self._result_like)

    def _values_on_cpu(self, rows: np.ndarray, greedy: bool) -> torch.Tensor:
        if not self._is_cautious():
            return torch.from_numpy(self._compiled_values(rows, greedy))
        return self._cautious_values(
            torch.from_numpy(rows), lambda: torch.from_numpy(self._compiled_values(rows, False))
        )

    def _compiled_values(self, rows: np.ndarray, greedy: bool) -> np.ndarray:
        binding, out = self._bound(), np.empty((len(rows), self.actions.count or 1))
        binding.entry.value_rows(binding.state(), rows, out, greedy)
        return out

    # In torch

    def _torch_obstacle(self) -> str | None:
        """Why `_in_torch` cannot give the values of the rules."""
        return "its compiled rules have no twin in torch"

    def _in_torch(self) -> Frozen:
        raise NotImplementedError

    def _freeze(self) -> Frozen:
        if obstacle := self._torch_obstacle():
            raise InputError(f"torch cannot record this {type(self).__name__}: {obstacle}")
        with plain_builtins():
            return self._guarded(self._in_torch)

    def greedy_policy(self) -> GreedyPolicy:
        if not self._acts_by_rules():
            return GreedyPolicy(Agent._freeze(self), self.axes, self.actions).to(self._result_like.device)
        return super().greedy_policy()

    def _on_device(self) -> Frozen:
        """A copy in torch, which is kept until the agent learns or changes."""
        binding = self._bound()
        edits = [tensor._version for tensor in self.buffers() if not tensor.is_inference()]
        moment = self.steps, edits, torch.is_inference_mode_enabled()
        if binding.frozen is None or binding.frozen[0] != moment:
            binding.frozen = moment, self._freeze().on(self._result_like.device)
        return binding.frozen[1]

    def _reads_on_device(self, batch: Any) -> bool:
        """A few rows that are on the CPU already are quicker to read there."""
        if self.actions.continuous and self._is_cautious():
            return True
        if self._result_like.is_cpu:
            return False
        is_large = getattr(batch, "ndim", 0) > 0 and len(batch) >= _MANY_ROWS
        return (is_large or is_off_cpu(batch)) and self._torch_obstacle() is None

    def _predicts_on_device(self, batch: Any) -> bool:
        return (self._reads_on_device(batch) or self._is_cautious()) and self._acts_by_rules()

    def evaluates_in_batches(self) -> bool:
        return self._is_cautious() and self._acts_by_rules()

    def _greedy_codes(self, vectors: torch.Tensor, masks: np.ndarray | None) -> np.ndarray:
        if self.actions.continuous:
            return self._on_device().best(vectors).double().cpu().numpy()
        on_device = self._reads_on_device(vectors)
        values = self._on_device().values(vectors, True) if on_device else self._values_on_cpu(vectors.numpy(), True)
        values = only_allowed(values, masks)
        generator = torch.Generator(values.device).manual_seed(native(below)(self._acting[0].greedy_stream, 2**24))
        draws = 1 + torch.rand(values.shape, generator=generator, device=values.device)  # to break ties
        return (draws * (values == values.amax(dim=1, keepdim=True))).argmax(dim=1).cpu().numpy()

    # Many rows at once

    def _act_rows(self, rows: np.ndarray, explore: bool, masks: np.ndarray | None) -> np.ndarray:
        if not self._runs_compiled(explore):
            return super()._act_rows(rows, explore, masks)
        binding, codes = self._bound(), self.actions.empty_codes(len(rows))
        batch = Packed(Batch(rows, np.empty((0, 0), bool) if masks is None else masks, codes))
        binding.entry.act_rows(binding.state(masks is not None), batch, explore)
        if masks is not None and not masks[np.arange(len(rows)), codes].all():
            raise InputError(f"{type(self).__name__} chose an action that its mask forbids")
        return self.actions.batch(codes)

    def _fit_rows(self, rows: Transitions) -> None:
        if overrides(self, CompiledAgent, "update", "end_episode"):
            return super()._fit_rows(rows)
        log, row, count = Packed(rows), 0, len(rows.obs)
        while row < count:
            binding = self._bound()
            state = binding.state(len(rows.next_masks) > 0)
            row = binding.entry.fit_rows(state, log, row, min(row + _ROWS_PER_CALL, count))
            self.attend()
