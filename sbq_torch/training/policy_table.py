"""The learned policy beside the optimal one, as a table that a run keeps so that any part of it can be drawn."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sbq_torch.agents.base import Agent
from sbq_torch.errors import InputError, one_of
from sbq_torch.spaces.axes import Axes
from sbq_torch.storage.files import replacing
from sbq_torch.tasks.description import model_of
from sbq_torch.tasks.protocols import HasFactorNames

FILE = "policy.npz"
MAX_SOLVED_GAMMA = 0.999
UNDECIDED = -1
Chosen = Sequence[int | str] | None


class PolicyTable(NamedTuple):
    """A row for each reachable state. Actions are indices."""

    names: np.ndarray  # of the factors
    states: np.ndarray  # [rows, factors]
    learned: np.ndarray  # UNDECIDED where all of several actions tie
    optimal: np.ndarray  # the learned action, if that is one of the best
    visits: np.ndarray  # in an episode of the optimal policy

    def save(self, folder: Path) -> None:
        with replacing(folder / FILE) as file:
            np.savez_compressed(file, **self._asdict())


def read_policy_table(folder: Path) -> PolicyTable | None:
    if not (folder / FILE).is_file():
        return None
    try:
        with np.load(folder / FILE) as arrays:
            table = PolicyTable(**arrays)
        if table.states.shape != (len(table.visits), len(table.names)) or len(set(map(len, table[1:]))) > 1:
            raise ValueError
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"{folder / FILE} is damaged; delete it, or train the run further") from None
    return table


def factor_names(env: Any) -> list[str]:
    numbered = [f"factor {factor}" for factor in range(Axes(env.observation_space).size)]
    return [str(name) for name in env.factor_names] if isinstance(env, HasFactorNames) else numbered


def find_factors(names: Sequence[str], chosen: Chosen) -> list[int] | None:
    """The positions of two factors that are given by name or by number."""
    if chosen is None:
        return None
    known = [*map(str, names), *map(str, range(len(names)))]
    found = [known.index(one_of("factor", str(factor), known)) % len(names) for factor in chosen]
    if len(found) != 2 or found[0] == found[1]:
        raise InputError(f"a policy is drawn over two different factors, not {chosen!r}")
    return found


def policy_table(agent: Agent, env: Any) -> PolicyTable | None:
    """The optimum is that of the long run on a continuing task, and otherwise that at the agent's discount."""
    model, values = model_of(env), agent._greedy_on()
    if not (model and values and agent.axes.discrete.all()):
        return None
    gamma, kept = None if model.continuing else min(agent.gamma, MAX_SOLVED_GAMMA), model.reachable
    greedy, best = model.greedy_policy(values)[kept] > 0, model.optimal_policy(gamma)[kept]
    learned = greedy.argmax(axis=1)
    optimal = np.where(best[np.arange(len(best)), learned], learned, best.argmax(axis=1))
    learned[(greedy == model.allowed[kept]).all(axis=1) & (greedy.sum(axis=1) > 1)] = UNDECIDED
    states = agent.axes.checked(model.observations[kept]).astype(np.int64)
    visits = model.optimal_visits(gamma)[kept].astype(np.float32)
    return PolicyTable(np.array(factor_names(env)), states, learned.astype(np.int32), optimal.astype(np.int32), visits)
