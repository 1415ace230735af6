"""A file's rows as transitions."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sbq_torch.errors import InputError

from .cells import Cells
from .columns import Measured, measure
from .reading import Sheet, read_sheet


class Layout(NamedTuple):
    """Which columns hold what. Either `reward` or `cost` is given."""

    obs: Sequence[str]
    actions: Sequence[str]
    reward: str | None = None
    cost: str | None = None
    episode: str | None = None
    terminated: str | None = None
    next_obs: Sequence[str] = ()
    labels: Sequence[str] = ()
    last_rows: str | None = None  # "end" or "cut", in place of a `terminated` column


class Records(NamedTuple):
    obs: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    episodes: np.ndarray | None
    obs_columns: list[Measured]
    action_columns: list[Measured]
    rows_read: int  # the others were the last of an episode that was cut short, and gave only their state

    def summary(self, episodes: int) -> str:
        ended, last = np.count_nonzero(self.terminated), self.rows_read - len(self.rewards)
        counts = f"{self.rows_read:,} rows in {episodes:,} episode{'s' * (episodes != 1)}, of which {ended:,} ended."
        return counts + f" The last rows of {last:,} have no next state, so only their own state was used." * bool(last)


def _names(layout: Layout) -> list[str]:
    singles = (layout.reward, layout.cost, layout.episode, layout.terminated)
    if layout.next_obs and len(layout.next_obs) != len(layout.obs):
        raise InputError(f"--next-obs needs a column for each of the {len(layout.obs)} in --obs, in the same order")
    return [*layout.obs, *layout.actions, *layout.next_obs, *filter(None, singles)]


def _check_roles(sheet: Sheet, layout: Layout) -> list[str]:
    """Return the names of the columns with labels, as their roles spell them."""
    spelled = [sheet.columns[name].name for name in (*layout.obs, *layout.actions, *layout.next_obs)]
    for name in spelled:
        if spelled.count(name) > 1:
            raise InputError(f"the column {name!r} is named twice among --obs, --action and --next-obs")
    labelled = {sheet.columns[name].name for name in layout.labels}
    return [name for name, column in sheet.columns.items() if column.name in labelled]


def _successors(episodes: np.ndarray | None, count: int) -> np.ndarray:
    """By row, the next one with the same episode, or -1."""
    if episodes is None:
        return np.append(np.arange(1, count), -1)
    order, successors = np.argsort(episodes, kind="stable"), np.full(count, -1)
    successors[order[:-1]] = np.where(episodes[order[1:]] == episodes[order[:-1]], order[1:], -1)
    return successors


def read_records(path: Path, layout: Layout) -> Records:
    sheet = read_sheet(path, [*_names(layout), *layout.labels])
    cells, count, paid = Cells(sheet, _check_roles(sheet, layout)), len(sheet.rows), layout.reward or layout.cost or ""
    episodes = cells.keys(layout.episode) if layout.episode else None
    successors = _successors(episodes, count)
    # An episode may close with a row that has only its last state.
    closing = (successors < 0) & (not layout.next_obs)
    for name in (*layout.actions, paid):
        closing &= sheet.columns[name].is_null().to_numpy()
    rewards = cells.numbers(paid, closing) * (1 if layout.reward else -1)
    terminated = np.zeros(count, bool)
    if layout.terminated:
        terminated = cells.flags(layout.terminated, closing) & sheet.columns[layout.terminated].is_not_null().to_numpy()
    is_last = np.where(successors < 0, ~closing, closing[successors])
    terminated = terminated | (
        is_last & ((layout.last_rows == "end") | (closing & terminated)[successors] & (successors >= 0))
    )
    if not (layout.terminated or layout.last_rows) and layout.episode:
        _require_plain_last_rows(path, rewards[is_last], rewards[~is_last & ~closing])
    kept = np.flatnonzero(~closing & (terminated | (successors >= 0) | bool(layout.next_obs)))
    if not len(kept):
        raise InputError(f"{path} has no row with a next state; give --next-obs, --terminated or --last-rows end")

    obs_columns, obs, next_obs = [], [], []
    for at, name in enumerate(layout.obs):
        parts, labels = cells.values(
            [name, *layout.next_obs[at : at + 1]], [None, terminated][: 1 + bool(layout.next_obs)]
        )
        after = parts[1] if layout.next_obs else parts[0][successors]
        obs.append(parts[0][kept])
        next_obs.append(np.where(terminated, parts[0], after)[kept])
        obs_columns.append(measure(sheet.columns[name].name, [obs[-1], next_obs[-1]], labels))
    action_columns, actions = [], []
    for name in layout.actions:
        (values,), labels = cells.values([name], [closing])
        action_columns.append(found := measure(sheet.columns[name].name, [values[kept]], labels, is_action=True))
        actions.append(
            np.searchsorted(found.column.labels, values[kept]) if found.column.labels and not labels else values[kept]
        )
    stacked = map(np.column_stack, (obs, actions, next_obs))
    columns = next(stacked), next(stacked), rewards[kept], next(stacked), terminated[kept]
    return Records(*columns, None if episodes is None else episodes[kept], obs_columns, action_columns, count)


def _require_plain_last_rows(path: Path, last: np.ndarray, others: np.ndarray) -> None:
    """Taken for cut short, episodes that really end would lose what they are about."""
    if len(others) and np.ptp(others) and ((last < others.min()) | (last > others.max())).sum() <= 1 + len(last) / 20:
        return
    raise InputError(
        f"in {path}, the rewards suggest that episodes end at their last rows, rather than being cut short; "
        "name the column that says so with --terminated, or give --last-rows end or --last-rows cut"
    )
