"""An agent's greedy policy as a table, in the user's own names and units."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl
import torch

from sbq_torch.agents.base import Agent
from sbq_torch.agents.hooks import has_values
from sbq_torch.agents.tabular.tables import Tables
from sbq_torch.errors import InputError
from sbq_torch.spaces.factors import Factors
from sbq_torch.storage.files import inert

from .columns import Column, Names

MAX_STATES = 2**20 - 1  # what a spreadsheet shows under a header
_AT_ONCE = 2**15  # rows
Allowed = Callable[[np.ndarray], np.ndarray]  # vectors -> [rows, actions], with no action where they are not known


def factors_of(agent: Agent) -> Factors:
    if isinstance(agent, Tables):
        return agent._factors
    if not agent.axes.discrete.all():
        raise InputError(
            f"this {type(agent).__name__} acts on continuous observations, which no table can list exactly; "
            "export it as .onnx, or use an agent with bins, such as planning-sbq"
        )
    return Factors(agent.axes, [np.empty(0)] * agent.axes.size)


def states_to_list(agent: Agent) -> tuple[np.ndarray, bool]:
    """Their digits, and whether they are all that there are. Otherwise they are those that it has learned from."""
    factors = factors_of(agent)
    if factors.states <= MAX_STATES:
        return np.column_stack(np.unravel_index(np.arange(factors.states), factors.sizes)), True
    seen = agent._caution().cells.states if agent._is_cautious() else np.zeros(0)
    seen = agent._states_to_list() if isinstance(agent, Tables) else seen
    if not len(seen):
        raise InputError(f"a table would need {factors.states:,} rows, and takes {MAX_STATES:,}; export it as .onnx")
    return np.unique(seen, axis=0), False


def _shown(column: Column, values: np.ndarray, whole: bool, text: Callable[[str], str] = str) -> pl.Series:
    """Positions among labels become the labels."""
    if column.labels:
        labels = (
            _plainly(column.numbers) if column.numbers else pl.Series([text(str(label)) for label in column.labels])
        )
        return labels.gather(values.astype(np.int64))
    return pl.Series(values.astype(np.int64) if whole else values)


def _plainly(numbers: Sequence[float]) -> pl.Series:
    """Whole numbers are written without a point."""
    return pl.Series(np.array(numbers, np.int64 if all(n == round(n) and abs(n) < 2**53 for n in numbers) else float))


def state_columns(
    factors: Factors, columns: list[Column], digits: np.ndarray, text: Callable[[str], str]
) -> list[tuple[str, pl.Series]]:
    found, axes = [], factors.axes
    for axis, (column, cuts, levels) in enumerate(zip(columns, factors.cuts, digits.T, strict=True)):
        if axes.discrete[axis]:
            found.append((column.name, _shown(column, levels + axes.low[axis], True, text)))
        elif column.levels and np.array_equal(np.searchsorted(cuts, column.levels, "right"), np.arange(len(cuts) + 1)):
            found.append((column.name, _plainly(column.levels).gather(levels)))
        else:
            edges = np.concatenate([[-np.inf], cuts, [np.inf]])
            found += [
                (f"{column.name}_from", pl.Series(edges[levels])),
                (f"{column.name}_below", pl.Series(edges[levels + 1])),
            ]
    return found


def action_columns(
    agent: Agent, columns: list[Column], codes: np.ndarray, text: Callable[[str], str] = str
) -> list[tuple[str, pl.Series]]:
    parts = zip(columns, agent.actions.vectors(codes).T, agent.actions.axes.discrete, strict=True)
    return [(column.name, _shown(column, values, whole, text)) for column, values, whole in parts]


def _visits(agent: Agent, vectors: np.ndarray) -> np.ndarray | None:
    if isinstance(agent, Tables):
        return agent.lookup("visits", agent.axes.shaped(vectors)).numpy()
    if not agent._is_cautious() or not len((caution := agent._caution()).visits):
        return None
    return np.pad(caution.visits, ((0, len(caution.cells.nodes)), (0, 0)))[caution.cells.finder()(vectors)]


def _ranking(agent: Agent, values: np.ndarray) -> pl.Series:
    listed = agent.actions.vectors(np.arange(agent.actions.count)).astype(np.int64)
    names = np.array(["/".join(map(str, action)) for action in listed])
    return pl.Series([inert(" > ".join(row)) for row in names[np.argsort(-values, axis=1, kind="stable")]])


def _among_finite(values: np.ndarray, usable: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
    """The best codes, and their values and leads. Where no action is known to be usable, all are."""
    among = np.where(usable | ~usable.any(axis=1, keepdims=True), values, -np.inf)
    second, best = np.sort(np.pad(among, ((0, 0), (1, 0)), constant_values=-np.inf))[:, -2:].T
    return among.argmax(axis=1), {"value": best, "lead": pl.Series(best - second).replace(np.inf, None)}


def policy_frame(agent: Agent, names: Names, digits: np.ndarray, masked: bool, allowed: Allowed | None) -> pl.DataFrame:
    """Where actions are `masked` and not known to be `allowed`, the action is the best of those that were tried."""
    factors, greedy = factors_of(agent), agent if agent.actions.continuous else agent._greedy_on()
    if greedy is None or not (has_values(agent) or agent.actions.count):
        raise InputError(f"{type(agent).__name__} acts by code of its own, which has no values to list")
    vectors = factors.observations(digits)
    obs, visits, blank = agent.axes.shaped(vectors), _visits(agent, vectors), [None] * len(vectors)
    with torch.no_grad():
        values = torch.cat([greedy(part) for part in np.array_split(obs, 1 + len(obs) // _AT_ONCE)]).cpu().numpy()
    evidence: dict[str, Any]
    if agent.actions.continuous:
        codes, evidence = agent.actions.codes(agent.predict(obs, deterministic=True)[0]), {"value": values[:, 0]}
    else:
        usable = allowed(vectors) if allowed else np.zeros(values.shape, bool)
        if masked and visits is not None:
            usable |= (visits > 0) & ~usable.any(axis=1, keepdims=True)
        codes, evidence = _among_finite(values, usable)
        evidence["visits"] = blank if visits is None else visits[np.arange(len(codes)), codes]
    evidence["state_visits"] = blank if visits is None else visits.sum(axis=1)
    if masked:
        evidence["ranking"] = _ranking(agent, values)
    theirs = state_columns(factors, names.obs, digits, inert) + action_columns(agent, names.actions, codes, inert)
    frame: dict[str, Any] = {}
    for name, column in [*theirs, *evidence.items()]:
        while inert(name) in frame:
            name = f"policy_{name}"
        frame[inert(name)] = column
    return pl.DataFrame(frame)
