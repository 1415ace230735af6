"""Finding runs on disk, and summing them up by environment and agent."""

import collections
import itertools
import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sbq_torch.errors import InputError
from sbq_torch.storage.run_folder import Columns, RunFolder
from sbq_torch.training.protocol import Protocol

from .curves import Curves, mean_height
from .intervals import Estimate, chance_of_improvement, interquartile_mean, mean_estimate


@dataclass
class Group:
    """The finished runs that differ only in their seed."""

    env: str
    agent: str
    seeds: list[int]
    cpu_seconds: list[float]
    curves: Curves
    conditions: dict[str, Any]  # the agent's settings, its preset and how it was evaluated
    best: float | None  # the optimal return, or a scripted policy's
    heuristic_gap: float | None
    first_run: Path

    def scores_until(self, steps: float) -> tuple[np.ndarray, np.ndarray]:
        """Each run's area and final score over the first `steps`."""
        points = np.append(self.curves.steps[self.curves.steps < steps], steps)
        scores = np.array([np.interp(points, self.curves.steps, run) for run in self.curves.scores])
        return mean_height(points, scores), scores[:, -1]


@dataclass
class Results:
    groups: list[Group]
    left_out: dict[str, str]  # why, by folder

    def group(self, env: str, agent: str) -> Group:
        return next(group for group in self.groups if (group.env, group.agent) == (env, agent))

    def differences(self, group: Group) -> dict[str, Any]:
        """A group's conditions that some other group on its environment has too, with another value."""
        others = [other.conditions for other in self.groups if other.env == group.env]
        return {
            name: value
            for name, value in group.conditions.items()
            if any(other.get(name, value) != value for other in others)
        }

    def summary(self, target: float | None = None) -> list[dict[str, Any]]:
        rows = []
        for group in self.groups:
            curves = group.curves
            row = {"env": group.env, "agent": group.agent, "runs": len(group.seeds), "steps": int(curves.steps[-1])}
            row |= {"steps_to_90": curves.steps_to(), "runs_reaching_90": curves.runs_reaching()}
            if target is not None:
                row |= {
                    "steps_to_target": curves.steps_to(target),
                    "runs_reaching_target": curves.runs_reaching(target),
                }
            row |= {"area": curves.area(), "final_return": curves.final_return()}
            if any(other.curves.per_step is not None for other in self.groups):
                finals = {"reward_per_step": curves.per_step, "gap_percent": curves.gaps}
                row |= {name: None if runs is None else mean_estimate(runs[:, -1]) for name, runs in finals.items()}
                row["heuristic_gap"] = group.heuristic_gap
            differences = (f"{name}={json.dumps(value)}" for name, value in self.differences(group).items())
            rows.append(row | {"cpu_seconds": float(np.mean(group.cpu_seconds)), "differs_in": ", ".join(differences)})
        return rows

    def _comparable(self) -> dict[str, dict[str, tuple[np.ndarray, np.ndarray]]]:
        """Scores by agent and environment, over the steps that all of an environment's agents have taken."""
        scores: dict[str, dict[str, tuple[np.ndarray, np.ndarray]]] = collections.defaultdict(dict)
        for group in self.groups:
            shared = min(other.curves.steps[-1] for other in self.groups if other.env == group.env)
            scores[group.agent][group.env] = group.scores_until(shared)
        return scores

    def across_tasks(self) -> list[dict[str, Any]]:
        """Interquartile means, over the tasks that have normalised returns and that every agent has run."""
        scores = self._comparable()
        plain = {group.env for group in self.groups if group.curves.normalised is None}
        tasks = sorted(set.intersection(*map(set, scores.values())) - plain)
        return [
            {
                "agent": agent,
                "tasks": len(tasks),
                "area_iqm": interquartile_mean([by_task[task][0] for task in tasks]),
                "final_iqm": interquartile_mean([by_task[task][1] for task in tasks]),
            }
            for agent, by_task in scores.items()
            if tasks
        ]

    def improvements(self) -> list[dict[str, Any]]:
        rows = []
        for (first, ours), (second, theirs) in itertools.combinations(self._comparable().items(), 2):
            if tasks := sorted(ours.keys() & theirs.keys()):
                chance = chance_of_improvement([ours[task][0] for task in tasks], [theirs[task][0] for task in tasks])
                names = (first, second)
                if chance.value < 0.5:
                    names, chance = (second, first), Estimate(1 - chance.value, 1 - chance.high, 1 - chance.low)
                discounts = [{self.group(task, name).conditions.get("gamma") for name in names} for task in tasks]
                row = {"agent": names[0], "versus": names[1], "tasks": len(tasks), "chance_of_improvement": chance}
                rows.append(row | {"same_gamma": "yes" if max(map(len, discounts)) == 1 else "no"})
        return rows


class _Kind(NamedTuple):
    """Runs are pooled only if they agree on all of this."""

    env_name: str
    env: str
    label: str
    setup: str
    steps: int
    folder: Path | None  # of a study's seeds


class StoredRun(NamedTuple):
    seed: int
    path: Path
    config: dict[str, Any]
    status: dict[str, Any]
    columns: Columns

    def conditions(self) -> dict[str, Any]:
        settings = {name: value for name, value in self.config["agent"]["settings"].items() if name != "seed"}
        protocol = {f"eval_{name}": value for name, value in self.config["evaluation"].items()}
        return settings | protocol | {"masks": bool(self.status.get("masked"))}

    def kind(self) -> _Kind:
        cls, env, in_study = self.config["agent"]["class"], self.config["env"], self.path.name == f"seed-{self.seed}"
        setup = json.dumps([cls, self.conditions()], sort_keys=True)
        details = json.dumps({key: value for key, value in env.items() if key != "name"}, sort_keys=True)
        label = self.path.parent.name if in_study else cls.partition(":")[2]
        return _Kind(env["name"], details, label, setup, self.status["steps"], self.path.parent if in_study else None)


def read_run(path: Path) -> StoredRun:
    folder = RunFolder(path)
    config = folder.config()
    if config is None:
        raise InputError("it has no config.json")
    status, columns = folder.results()
    protocol = Protocol(**{name: config["evaluation"][name] for name in ("every", "growth", "episodes", "max_steps")})
    if columns["step"] != protocol.points(status["steps"], at_most=len(columns["step"]) + 1):
        raise InputError(
            f"{path / 'eval.csv'} lacks some evaluations; run the same training command again to rewrite it"
        )
    return StoredRun(config["seed"], path, config, status, columns)


def _names(kind: _Kind, path: Path, kinds: Collection[_Kind]) -> tuple[str, str]:
    """The environment's and agent's names, with whatever tells them apart from like-named ones."""
    same_task = [other for other in kinds if other.env_name == kind.env_name]
    env = f"{kind.env_name} {kind.env}" if any(other.env != kind.env for other in same_task) else kind.env_name
    rivals = [other for other in same_task if (other.env, other.label) == (kind.env, kind.label) and other != kind]
    if not rivals:
        return env, kind.label
    return (
        env,
        f"{kind.label} ({path if any(other.steps == kind.steps for other in rivals) else f'{kind.steps:,} steps'})",
    )


def _group(names: tuple[str, str], runs: list[StoredRun]) -> Group:
    config = runs[0].config
    preset, scores = (config["origin"] or {}).get("preset"), config.get("scores")
    conditions = ({"preset": preset} if preset else {}) | runs[0].conditions()
    best = scores[-1] if isinstance(scores, list) and scores and isinstance(scores[-1], float) else None
    seconds = [run.status["cpu_seconds"] for run in runs]
    heuristic = gap if isinstance(gap := config.get("heuristic_gap"), float) else None
    curves = Curves([run.columns for run in runs])
    return Group(*names, [run.seed for run in runs], seconds, curves, conditions, best, heuristic, runs[0].path)


def read_results(root: Path) -> Results:
    """Read every run under a folder. Unfinished and damaged ones are named in `left_out`."""
    found: dict[_Kind, list[StoredRun]] = collections.defaultdict(list)
    left_out = {}
    for path in sorted({file.parent for name in ("config.json", "eval.csv") for file in root.rglob(name)}):
        try:
            run = read_run(path)
            found[run.kind()].append(run)
        except (InputError, OSError) as error:
            left_out[str(path)] = str(error)
    if not found:
        reason = next((f" ({path}: {why})" for path, why in left_out.items()), "")
        raise InputError(f"there are no finished runs under {root}{reason}")
    ordered = {kind: sorted(runs, key=lambda run: (run.seed, run.path)) for kind, runs in found.items()}
    return Results([_group(_names(kind, runs[0].path, found), runs) for kind, runs in ordered.items()], left_out)
