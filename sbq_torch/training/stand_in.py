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

_NORMALISERS = (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation)


@contextlib.contextmanager
def stand_in(journal: Journal, abandon_episode: Callable[[], None]) -> Iterator[Any]:
    """Lend a copy, or the environment itself if it cannot be copied.

    Afterwards the latest training steps are repeated on whichever was lent. That puts back a simulator which a copy
    shares with the original, and is harmless where they share nothing.
    """
    env, twin = journal.env, copy_env(journal.env)
    before = attributes.capture(env) if twin is None else {}
    try:
        yield env if twin is None else twin
    finally:
        if twin is None:
            if not journal.replay_on(env):
                abandon_episode()
                _warn("can be neither copied nor repeated, so each evaluation ends the training episode in progress")
            attributes.put_back(env, before)
        elif not is_self_contained(env) and not journal.replay_on(twin):
            _warn("does not repeat its episodes; if its copies share a simulator, evaluating disturbs training")


def _warn(problem: str) -> None:
    warnings.warn(f"the environment {problem}. Pass an eval_env that is separate from it", stacklevel=1)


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
