"""A file's rows as transitions."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sbq_torch.errors import InputError

from .cells import Cells
from .columns import Measured, measure
from .reading import Sheet, read_sheet

_SURE = 4.0  # standard errors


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
        return counts + f" Last rows with no next state, of which only the state was used: {last:,}." * bool(last)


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


class _Steps(NamedTuple):
    """By row of the file."""

    successors: np.ndarray  # the next row of its episode, or -1
    closing: np.ndarray  # whether it has only its episode's last state, and no decision
    rewards: np.ndarray
    terminated: np.ndarray


def _steps(sheet: Sheet, cells: Cells, layout: Layout, episodes: np.ndarray | None) -> _Steps:
    successors, paid = _successors(episodes, len(sheet.rows)), layout.reward or layout.cost or ""
    closing = (successors < 0) & (not layout.next_obs)
    for name in (*layout.actions, paid):
        closing &= cells.blanks(name)
    rewards = cells.numbers(paid, closing) * (1 if layout.reward else -1)
    is_last = ~closing & ((successors < 0) | closing[successors])
    terminated = is_last & (layout.last_rows == "end")
    if layout.terminated:
        flags = cells.flags(layout.terminated, closing) & ~(closing & cells.blanks(layout.terminated))
        terminated = flags | ((successors >= 0) & (closing & flags)[successors])
    elif layout.episode and not layout.last_rows:
        before = np.flatnonzero((successors >= 0) & is_last[successors])
        if _look_like_endings(
            rewards[is_last], rewards[~is_last & ~closing], rewards[successors[before]] - rewards[before]
        ):
            raise InputError(
                f"in {sheet.path}, the rewards suggest that episodes end at their last rows, rather than being cut "
                "short; name the column that says so with --terminated, or give --last-rows end or --last-rows cut"
            )
    return _Steps(successors, closing, rewards, terminated)


def _look_like_endings(last: np.ndarray, others: np.ndarray, jumps: np.ndarray) -> bool:
    """Taken for cut short, real endings would lose what they are about. `jumps` lead to the last rewards."""
    if not len(others) or not np.ptp(others):
        return True
    unlike = np.count_nonzero((last < others.min()) | (last > others.max())) > 1 + len(last) / 20
    return bool(unlike or abs(jumps.sum()) > _SURE * np.linalg.norm(jumps))


def read_records(path: Path, layout: Layout) -> Records:
    sheet = read_sheet(path, [*_names(layout), *layout.labels])
    cells = Cells(sheet, _check_roles(sheet, layout))
    episodes = cells.keys(layout.episode) if layout.episode else None
    successors, closing, rewards, terminated = _steps(sheet, cells, layout, episodes)
    kept = np.flatnonzero(~closing & (terminated | (successors >= 0) | bool(layout.next_obs)))
    if not len(kept):
        raise InputError(f"{path} has no row with a next state; give --next-obs, --terminated or --last-rows end")

    (obs, next_obs), obs_columns = np.empty((2, len(kept), len(layout.obs))), []
    for at, name in enumerate(layout.obs):
        after = layout.next_obs[at : at + 1]
        parts, labels = cells.values([name, *after], [None, *(terminated for _ in after)])
        obs[:, at] = parts[0][kept]
        next_obs[:, at] = np.where(terminated, parts[0], parts[1] if after else parts[0][successors])[kept]
        obs_columns.append(measure(sheet.columns[name].name, [obs[:, at], next_obs[:, at]], labels))
    actions, action_columns = np.empty((len(kept), len(layout.actions))), []
    for at, name in enumerate(layout.actions):
        (values,), labels = cells.values([name], [closing])
        action_columns.append(found := measure(sheet.columns[name].name, [values[kept]], labels, is_action=True))
        actions[:, at] = np.searchsorted(found.column.numbers, values[kept]) if found.column.numbers else values[kept]
    columns = obs, actions, rewards[kept], next_obs, terminated[kept], None if episodes is None else episodes[kept]
    return Records(*columns, obs_columns, action_columns, len(sheet.rows))
