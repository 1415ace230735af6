"""The one-page report on a policy from a log."""

import importlib.resources
from typing import Any

import jinja2
import numpy as np

from sbq_torch.agents.base import Agent

from .columns import Names
from .records import Layout, Records
from .result import LogResult
from .table import action_columns, state_columns

_SHOWN, _SAMPLE = 12, 20_000


def report_page(title: str, agent: Agent, result: LogResult, records: Records, names: Names, layout: Layout) -> str:
    template = importlib.resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined).render(
        title=title,
        agent=type(agent).__name__,
        result=result,
        records=records,
        layout=layout,
        bars=_bars(result),
        mix=[] if agent.actions.continuous else _mix(agent, records, names),
        changes=_changes(agent, names),
    )


def _bars(result: LogResult) -> dict[str, list[float]]:
    """Each policy's estimate and interval, in hundredths of the picture's width."""
    both = np.array([result.learned, result.logged])
    if not (np.isfinite(both).all() and np.ptp(both)):
        return {}
    return dict(
        zip(("Learned", "Logged"), (20 + 75 * (both - both.min()) / np.ptp(both)).round(1).tolist(), strict=True)
    )


def _words(columns: list[tuple[str, Any]]) -> list[str]:
    rows = zip(*(values.to_list() for _, values in columns), strict=True)
    return [
        ", ".join(
            f"{name} {cell:.6g}" if isinstance(cell, float) else f"{name} {cell}"
            for (name, _), cell in zip(columns, row, strict=True)
        )
        for row in rows
    ]


def _mix(agent: Agent, records: Records, names: Names) -> list[tuple[str, float, float]]:
    """How often each policy takes the commonest actions, in the log's states."""
    rows, actions = np.random.default_rng(0).permutation(len(records.obs))[:_SAMPLE], agent.actions
    chosen = agent.predict(agent.axes.shaped(records.obs[rows]), deterministic=True)[0]
    shares = [
        np.bincount(actions.codes(taken), minlength=actions.count) / len(taken)
        for taken in (actions.axes.shaped(records.actions), chosen)
    ]
    codes = np.sort(np.argsort(-sum(shares), kind="stable")[: min(_SHOWN, np.count_nonzero(sum(shares)))])
    return list(
        zip(_words(action_columns(agent, names.actions, codes)), *(share[codes] for share in shares), strict=True)
    )


def _changes(agent: Agent, names: Names) -> list[tuple[str, int, str, str]]:
    """The commonest states in which the learned policy departs from the usual action."""
    if agent.actions.continuous or not agent._is_cautious() or not len((caution := agent._caution()).visits):
        return []
    (factors, states, *_), totals = caution.cells, caution.visits.sum(axis=1)
    rows = np.argsort(-totals, kind="stable")[:_SAMPLE]
    values = agent.greedy_values(agent.axes.shaped(factors.observations(states[rows])))
    chosen, usual = values.argmax(dim=1).cpu().numpy(), caution.visits[rows].argmax(axis=1)
    shown = np.flatnonzero(chosen != usual)[:_SHOWN]
    actions = [_words(action_columns(agent, names.actions, codes[shown])) for codes in (usual, chosen)]
    return list(
        zip(
            _words(state_columns(factors, names.obs, states[rows[shown]], str)),
            totals[rows[shown]],
            *actions,
            strict=True,
        )
    )
