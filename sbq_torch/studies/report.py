"""A study's report: CSV tables, the curves as PNG and PDF, and one self-contained page."""

import base64
import io
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from sbq_torch.errors import InputError, whole
from sbq_torch.storage.files import csv_text, replacing, write_text
from sbq_torch.training.policy_picture import policy_picture
from sbq_torch.training.policy_table import Chosen, read_policy_table

from .curves import checked_target
from .figure import learning_curves
from .intervals import MIN_SEEDS, Estimate
from .results import Results, read_results

Table = list[dict[str, Any]]
HEADINGS = {
    "env": "Environment",
    "agent": "Agent",
    "runs": "Runs",
    "steps": "Steps",
    "steps_to_90": "Steps to 90%",
    "runs_reaching_90": "Runs reaching 90%",
    "steps_to_target": "Steps to target",
    "runs_reaching_target": "Runs reaching target",
    "area": "Area under curve",
    "final_return": "Final return",
    "reward_per_step": "Reward per step",
    "gap_percent": "Gap, %",
    "heuristic_gap": "Heuristic's gap, %",
    "cpu_seconds": "CPU seconds",
    "differs_in": "Settings that differ",
    "same_gamma": "Same gamma",
    "trial": "Trial",
    "loss": "Loss",
    "tasks": "Tasks",
    "area_iqm": "Area under curve",
    "final_iqm": "Final normalised return",
    "versus": "Versus",
    "chance_of_improvement": "Probability of improvement",
}


class Report(NamedTuple):
    summary: Table
    across_tasks: Table
    improvements: Table
    left_out: dict[str, str]
    folder: Path


def write_report(
    runs: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    smoothing: int = 1,
    target: float | str | None = None,
    factors: Chosen = None,
) -> Report:
    """Report on every run under a folder. The files go into `out`, by default that same folder.

    With a `target` return, or a gap such as "5%", it also gives the steps to reach that. Policies are drawn over the
    two `factors`, given by name or number.
    """
    target = checked_target(target)
    smoothing, results = whole("smoothing", smoothing, 1), read_results(Path(runs))
    report = Report(
        results.summary(target), results.across_tasks(), results.improvements(), results.left_out, Path(out or runs)
    )
    policies = _policy_pictures(results, factors)
    report.folder.mkdir(parents=True, exist_ok=True)
    for name in ("summary", "across_tasks", "improvements"):
        write_text(report.folder / f"{name}.csv", csv_text([_flat(row) for row in getattr(report, name)]))

    figure, png = learning_curves(results.groups, smoothing, target), io.BytesIO()
    figure.savefig(png, format="png", dpi=110)
    figure.set_layout_engine("none")  # laid out once is enough
    with replacing(report.folder / "curves.png") as file:
        file.write(png.getvalue())
    with replacing(report.folder / "curves.pdf") as file:
        figure.savefig(file, format="pdf", metadata={"CreationDate": None})

    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = templates.get_template("report.html").render(
        report=report,
        title=Path(runs).absolute().name,
        headings=HEADINGS,
        cell=cell,
        smoothing=smoothing,
        target=target,
        policies=policies,
        min_seeds=MIN_SEEDS,
        picture=base64.b64encode(png.getvalue()).decode(),
    )
    write_text(report.folder / "report.html", page)
    return report


def _policy_pictures(results: Results, factors: Chosen) -> dict[str, str]:
    """Of each group's first run, as base64 PNG by caption. A task that lacks the factors is drawn over its own."""
    pictures = {}
    faults: list[InputError] = []
    for group in results.groups:
        if table := read_policy_table(group.first_run):
            try:
                picture = policy_picture(table, factors)
            except InputError as fault:
                picture = policy_picture(table)
                faults.append(fault)
            picture.save(png := io.BytesIO(), "PNG")
            pictures[f"{group.env}, {group.agent}, seed {group.seeds[0]}"] = base64.b64encode(png.getvalue()).decode()
    if faults and len(faults) == len(pictures):
        raise faults[0]
    return pictures


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    """An estimate takes three columns. "inf" is never, and an empty cell is withheld or does not apply."""
    flat: dict[str, Any] = {}
    for name, value in row.items():
        if isinstance(value, Estimate) or name.startswith("steps_to") or name in ("reward_per_step", "gap_percent"):
            numbers = [None if math.isnan(entry) else entry for entry in value or [math.nan] * 3]
            flat |= dict(zip((name, f"{name}_low", f"{name}_high"), numbers, strict=True))
        else:
            flat[name] = value
    return flat


def cell(row: dict[str, Any], name: str) -> tuple[str, str]:
    """A table's entry as text: the value, and its interval if it has one."""

    def text(figure: float) -> str:
        if figure == math.inf:
            return "never"
        whole_number = isinstance(figure, int) or name.startswith("steps_to") or abs(figure) >= 1000
        return f"{figure:,.0f}" if whole_number else f"{figure:#.3g}".rstrip(".")

    value = row[name]
    if isinstance(value, Estimate):
        return text(value.value), "" if math.isnan(value.low) else f"[{text(value.low)}, {text(value.high)}]"
    return "n/a" if value is None else value if isinstance(value, str) else text(value), ""
