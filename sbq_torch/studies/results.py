"""Finding runs on disk, and summing them up by environment and agent."""

import collections
import itertools
import json
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from ..run_folder import RunFolder
from .curves import Curves, Estimate, chance_of_improvement, interquartile_mean, mean_height, steps_to_target


@dataclass
class Group:
    """The finished runs that differ only in their seed."""

    env: str
    agent: str
    seeds: list[int]
    cpu_seconds: list[float]
    curves: Curves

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

    def summary(self) -> list[dict[str, Any]]:
        rows = []
        for group in self.groups:
            curves = group.curves
            reached = None if curves.normalised is None else steps_to_target(curves.steps, curves.normalised) < np.inf
            rows.append(
                {
                    "env": group.env,
                    "agent": group.agent,
                    "runs": len(group.seeds),
                    "steps": int(curves.steps[-1]),
                    "steps_to_90": curves.steps_to_target(),
                    "runs_reaching_90": None if reached is None else int(reached.sum()),
                    "area": curves.area(),
                    "final_return": curves.final_return(),
                    "cpu_seconds": float(np.mean(group.cpu_seconds)),
                }
            )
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
                rows.append(
                    {"agent": names[0], "versus": names[1], "tasks": len(tasks), "chance_of_improvement": chance}
                )
        return rows


class _Kind(NamedTuple):
    """Runs are pooled only if they agree on all of this."""

    env_name: str
    env: str
    label: str
    setup: str
    steps: int
    folder: Path | None  # of a study's seeds


def _kind(path: Path, config: dict[str, Any], steps: int) -> _Kind:
    agent, in_study = config["agent"], path.name == f"seed-{config['seed']}"
    setup = json.dumps([agent["class"], agent["settings"] | {"seed": None}, config["evaluation"]], sort_keys=True)
    env = json.dumps({key: value for key, value in config["env"].items() if key != "name"}, sort_keys=True)
    label = path.parent.name if in_study else agent["class"].partition(":")[2]
    return _Kind(config["env"]["name"], env, label, setup, steps, path.parent if in_study else None)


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


def read_results(root: Path) -> Results:
    """Read every run under a folder. Unfinished and damaged ones are named in `left_out`."""
    found: dict[_Kind, list[tuple[int, Path, float, dict[str, list[float]]]]] = collections.defaultdict(list)
    left_out = {}
    for path in sorted(config.parent for config in root.rglob("config.json")):
        folder = RunFolder(path)
        try:
            config, status, columns = folder.config() or {}, folder.status(), folder.columns()
            if not (status["finished"] and columns):
                raise InputError(f"unfinished, at step {int(columns.get('step', [0])[-1]):,}")
            run = (config["seed"], path, status["cpu_seconds"], columns)
            found[_kind(path, config, status["steps"])].append(run)
        except (InputError, LookupError, TypeError) as error:
            left_out[str(path)] = str(error) if isinstance(error, InputError) else "its config.json is incomplete"
    if not found:
        reason = next((f" ({path}: {why})" for path, why in left_out.items()), "")
        raise InputError(f"there are no finished runs under {root}{reason}")

    groups = []
    for kind, runs in found.items():
        seeds, paths, seconds, tables = zip(*sorted(runs), strict=True)
        env, agent = _names(kind, paths[0], found)
        groups.append(
            Group(env, agent, list(seeds), list(seconds), Curves(tables, zlib.crc32(f"{env}{agent}".encode())))
        )
    return Results(groups, left_out)
