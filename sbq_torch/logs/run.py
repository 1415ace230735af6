"""`sbq fit`: from a file to a run folder, with a checkpoint, the estimate and a report."""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sbq_torch.agents import snapshots
from sbq_torch.agents.base import Agent
from sbq_torch.agents.planning.agent import MAX_POOLED_FACTORS
from sbq_torch.agents.q_measure.agent import QMeasure
from sbq_torch.agents.registry import agent_class
from sbq_torch.agents.tabular.tables import Tables
from sbq_torch.errors import InputError
from sbq_torch.storage.checkpoints import write_checkpoint
from sbq_torch.storage.files import write_text
from sbq_torch.storage.migrations import FORMAT
from sbq_torch.storage.run_folder import RunFolder

from .columns import Names, as_quantities, bins_for, space_for
from .fitting import fit_log
from .habits import MAX_PAIRS
from .records import Layout, Records, read_records
from .report import report_page
from .result import LogResult
from .rows import distinct

RESULT, REPORT = "estimate.json", "report.html"


class Fitted(NamedTuple):
    agent: Agent
    result: LogResult
    records: Records


def fit_file(
    path: Path, layout: Layout, out: Path, agent: str | None, settings: Mapping[str, Any], report: Callable[[str], None]
) -> Fitted:
    folder = RunFolder(out)
    if out.is_file() or (any(out.glob("[!.]*")) and not (out / RESULT).exists()):
        raise InputError(f"{out} holds something else than an earlier fit; choose another --out")
    cls = agent_class(agent) if agent else None
    report(f"reading {path}")
    records = read_records(path, layout)
    built, records = _build(cls, records, settings)
    obs, next_obs = built.axes.shaped(records.obs), built.axes.shaped(records.next_obs)
    columns = obs, built.actions.axes.shaped(records.actions), records.rewards, next_obs, records.terminated
    result = fit_log(built, *columns, records.episodes, report=report)
    with folder.locked():
        report(f"writing {out}")
        names = Names(*([found.column for found in part] for part in (records.obs_columns, records.action_columns)))
        page = report_page(path.name, built, result, records, names, layout)
        write_text(out / RESULT, json.dumps(_as_data(result), indent=1) + "\n")
        write_checkpoint(folder.checkpoint, {"agent": snapshots.snapshot(built), "columns": names.to_data()})
        write_text(out / REPORT, page)
    return Fitted(built, result, records)


def _suits_a_table(records: Records) -> bool:
    if not all(found.is_discrete for found in (*records.obs_columns, *records.action_columns)):
        return False
    actions = math.prod(found.high - found.low + 1 for found in records.action_columns)
    has_room = (
        2 * len(records.obs) * actions <= MAX_PAIRS
        or len(distinct(records.obs, records.next_obs)[0]) * actions <= MAX_PAIRS
    )
    return has_room and len(records.obs_columns) <= MAX_POOLED_FACTORS


def _build(cls: type[Agent] | None, records: Records, settings: Mapping[str, Any]) -> tuple[Agent, Records]:
    suits_a_table, chosen = _suits_a_table(records), dict[str, Any](seed=0)
    cls = cls or agent_class("planning-sbq" if suits_a_table else "q-measure")
    if issubclass(cls, Tables):
        chosen |= {"bins": bins} if any(bins := bins_for(records.obs_columns)) else {}
    elif not suits_a_table:
        records = records._replace(obs_columns=as_quantities(records.obs_columns))
        chosen |= {"store": "features"} if issubclass(cls, QMeasure) else {}
    return cls(space_for(records.obs_columns), space_for(records.action_columns), **chosen | dict(settings)), records


def _as_data(result: LogResult) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, tuple):
            return dict(zip(value._fields, map(plain, value), strict=True))  # type: ignore[attr-defined]
        return value if math.isfinite(value) else None

    fields = {field.name: plain(getattr(result, field.name)) for field in dataclasses.fields(result)}
    return {"format": FORMAT, **fields, "improved": result.improved, "verdict": result.verdict}
