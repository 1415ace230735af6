"""An environment to evaluate on, which is the training environment as it is now and yet leaves it undisturbed."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from gymnasium import wrappers

from sbq_torch.errors import InputError
from sbq_torch.tasks import attributes
from sbq_torch.tasks.journal import Journal
from sbq_torch.tasks.layers import copy_env, is_self_contained, layers
from sbq_torch.tasks.sharing import is_disturbed_by

_NORMALISERS = (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation)


class StandIns:
    """For the environment of one journal. `abandon` ends the training episode, if it cannot be put back."""

    def __init__(self, journal: Journal, abandon: Callable[[], None]) -> None:
        self._journal, self._abandon, self._probed = journal, abandon, False
        self._shared: bool | None = False

    @property
    def copies_are_independent(self) -> bool:
        return self._probed and self._shared is False

    @property
    def shares_a_simulator(self) -> bool:
        return bool(self._shared)

    @contextlib.contextmanager
    def lend(self) -> Iterator[Any]:
        """Lend a copy, or the environment itself if it cannot be copied."""
        env, twin = self._journal.env, copy_env(self._journal.env)
        if twin is not None:
            with self.protected_from(twin if self._probed else copy_env(env)):  # probing must not use up the twin
                if self._shared is None:
                    _warn("does not repeat its episodes, so if its copies share a simulator, evaluating disturbs it")
                yield twin
            return
        before = attributes.capture(env)
        try:
            yield env
        finally:
            if not self._journal.replay_on(env):
                self._abandon()
                _warn("can be neither copied nor repeated, so each evaluation ends the training episode in progress")
            attributes.put_back(env, before)

    @contextlib.contextmanager
    def protected_from(self, other: Any) -> Iterator[None]:
        """If `other` shares a simulator with the environment, put that back by repeating the latest steps."""
        disturbed = self._probe(other)
        try:
            yield
        finally:
            repeated = not disturbed or self._journal.replay_on(copy_env(self._journal.env))
            if self._shared and not repeated:
                self._abandon()
                _warn("shares a simulator that cannot be put back, so evaluating ends the training episode in progress")

    def _probe(self, other: Any) -> bool:
        """Find out, the first time, whether they share one. Return whether the simulator may need putting back."""
        env, is_first, self._probed = self._journal.env, not self._probed, True
        may_share = type(layers(other)[-1]) is type(layers(env)[-1]) and not is_self_contained(env)
        if not (is_first and may_share and copy_env(env) is not None):
            return bool(self._shared)
        self._shared = is_disturbed_by(env, other)
        self._journal.keeps_whole_episodes = bool(self._shared)
        return True  # the probe's own copies share whatever copies do, even if `other` does not


def _warn(problem: str) -> None:
    warnings.warn(f"the environment {problem}. An eval_env that shares nothing with it avoids this", stacklevel=1)


def statistics_of(env: Any) -> list[Any]:
    """Those by which its wrappers normalise observations."""
    return [layer.obs_rms for layer in layers(env) if isinstance(layer, _NORMALISERS)]


def share_statistics(statistics: list[Any], env: Any) -> None:
    normalisers = [layer for layer in layers(env) if isinstance(layer, _NORMALISERS)]
    if len(normalisers) != len(statistics):
        raise InputError(
            "the environments for training and for evaluation must both have NormalizeObservation, or neither"
        )
    for layer, theirs in zip(normalisers, statistics, strict=True):
        layer.obs_rms = copy.deepcopy(theirs)
