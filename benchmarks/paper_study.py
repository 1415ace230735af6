"""The SBQ paper's experiment, with fair tuning, one discount and many seeds. Every stage resumes where it stopped.

python benchmarks/paper_study.py tune-tabular tune-sweeping tune-dqn ship
python benchmarks/paper_study.py tabular paper adaptive sweeping planning dqn report
"""

import dataclasses
import functools
import shutil
import tomllib
from pathlib import Path

import tomli_w
from paper_tables import EXACT_TASKS, print_tables
from stages import run_stages

from sbq_torch import plan_study, run_study, tune, write_report

ROOT = Path(__file__).resolve().parents[1]
# Steps per tuning run: about three times what tuned Q-learning needs, or the whole budget if that is less.
TUNING_STEPS = {
    "dna-promoter": 60_000,
    "lights-out": 150_000,
    "network-routing": 20_000,
    "so101-reach": 100_000,
    "danger-maze": 50_000,
    "four-room": 50_000,
    "doorkey": 15_000,
    "lavagap": 60_000,
    "taxi": 60_000,
}
TASKS = list(TUNING_STEPS)
AS_TABLES = {"doorkey": {"env.compiled": True}, "lavagap": {"env.compiled": True}}  # the same MDPs
TRIALS, TUNING_SEEDS = 96, 3
SAMPLED = {"eval_episodes": 50, "eval_exact": False}  # for tuning, where exact scores would take most of the time
# Likewise for prioritized sweeping.
SWEEPING_STEPS = {
    "dna-promoter": 12_000,
    "lights-out": 35_000,
    "network-routing": 20_000,
    "so101-reach": 30_000,
    "danger-maze": 6000,
    "four-room": 5000,
    "doorkey": 1500,
    "lavagap": 12_000,
    "taxi": 7000,
}
DQN_TRIALS, DQN_TUNING_STEPS, DQN_STEPS = 6, 20_000, 50_000
PLANNER_STEPS = 30_000
SHORT_BUDGETS = {"network-routing": 20_000, "doorkey": 30_000}


def tune_tabular(out, jobs):
    agents = ("q-learning", "sbq", "adaptive-sbq")
    for task, steps in TUNING_STEPS.items():
        options = {"steps": steps, "settings": {task: AS_TABLES.get(task, {})}, **SAMPLED}
        tune(task, agents, out / "tuning" / task, trials=TRIALS, seeds=TUNING_SEEDS, jobs=jobs, **options)


def tune_sweeping(out, jobs):
    for task, steps in SWEEPING_STEPS.items():
        options = {"steps": steps, "settings": {task: AS_TABLES.get(task, {})}, "eval_every": steps // 50, **SAMPLED}
        folder = out / "tuning" / f"{task}-sweeping"
        tune(task, "prioritized-sweeping", folder, trials=TRIALS, seeds=TUNING_SEEDS, jobs=jobs, **options)


def tune_dqn(out, jobs):
    options = {"steps": DQN_TUNING_STEPS, "settings": AS_TABLES, "eval_every": 2000, "eval_episodes": 30}
    tune(TASKS, "dqn", out / "tuning" / "dqn", trials=DQN_TRIALS, seeds=1, jobs=jobs, **options)


def ship(out, _jobs):
    """Copy the winners into the benchmarks' default preset."""
    path = ROOT / "envs" / "presets" / "tuned.toml"
    preset = tomllib.loads(path.read_text())
    for found in sorted(out.glob("tuning/*/tuned.toml")):
        for task, agents in tomllib.loads(found.read_text()).items():
            preset[task] = dict(sorted((preset.get(task, {}) | agents).items()))
    heading = (
        "# The benchmarks' default settings. Those of the nine SBQ tasks are written by benchmarks/paper_study.py.\n\n"
    )
    path.write_text(heading + tomli_w.dumps(dict(sorted(preset.items()))))


def study(agents):
    settings = AS_TABLES | {"needs_evidence": False}  # as for the authors' agents
    return lambda out, jobs: run_study(plan_study(TASKS, agents, range(10), out / "runs", settings=settings), jobs)


def planner(agent, out, jobs):
    """It is scored more often, since some tasks take it only a few hundred steps."""
    runs = []
    for task in TASKS:
        steps, protocol = (PLANNER_STEPS, {"eval_every": 20}) if task in EXACT_TASKS else (None, {})
        for run in plan_study(
            task, agent, range(10), out / "runs", steps=steps, settings={task: AS_TABLES.get(task, {})}
        ):
            runs.append(dataclasses.replace(run, protocol=run.protocol | protocol))
    run_study(runs, jobs)


def dqn(out, jobs):
    runs = []
    for task in TASKS:
        options = {"steps": SHORT_BUDGETS.get(task, DQN_STEPS), "settings": {task: AS_TABLES.get(task, {})}}
        runs += plan_study(task, "dqn", range(5), out / "runs", eval_every=1000, **options)
    run_study(runs, jobs)


def report(out, _jobs):
    write_report(out / "runs")
    shutil.copy(out / "runs" / "curves.png", ROOT / "docs" / "results.png")
    print_tables(out / "runs", TASKS)


STAGES = {
    "tune-tabular": tune_tabular,
    "tune-sweeping": tune_sweeping,
    "tune-dqn": tune_dqn,
    "ship": ship,
    "tabular": study(["q-learning", "sbq"]),
    "paper": study(["q-learning@paper", "sbq@paper"]),
    "adaptive": study(["adaptive-sbq"]),
    "sweeping": functools.partial(planner, "prioritized-sweeping"),
    "planning": functools.partial(planner, "planning-sbq"),
    "dqn": dqn,
    "report": report,
}

if __name__ == "__main__":
    run_stages(__doc__, STAGES, "runs/paper")
