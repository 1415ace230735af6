"""Default settings on the four operations problems, beside tuned Q-learning. Every stage resumes where it stopped.

python benchmarks/operations_study.py tune train report milestones ablation held-out
python benchmarks/operations_study.py floor floor-planning floor-dqn
"""

import functools
import math
from pathlib import Path

import numpy as np
from paper_tables import markdown, speed_up, steps_text
from stages import run_stages

import sbq_envs
from sbq_torch import Trainer, plan_study, run_study, tune, write_report
from sbq_torch.agents.registry import agent_class
from sbq_torch.studies.curves import Gap
from sbq_torch.studies.results import read_results
from sbq_torch.tasks.description import gap_percent, heuristic_gap
from sbq_torch.training.policy_picture import policy_picture
from sbq_torch.training.policy_table import read_policy_table

GAP = Gap(5)  # for all four; fixed before any of these runs
SEEDS = range(20, 30)  # the defaults were chosen on others
STEPS = {"lost-sales": 3_000_000, "criss-cross": 2_000_000, "sysadmin": 300_000, "perishable": 30_000}
TUNING_STEPS = {"lost-sales": 1_000_000, "criss-cross": 600_000, "sysadmin": 120_000, "perishable": 10_000}
TRIALS, TUNING_SEEDS = 60, 2
TUNED = "q-learning@tuned"
# No default was chosen by its results on these.
HELD_OUT = [
    ("lost-sales", {"demand": "geometric", "lead_time": 2, "penalty": 19, "max_stock": 60, "max_order": 24}),
    ("lost-sales", {"lead_time": 4, "penalty": 19, "demand_mean": 4}),
    ("criss-cross", {"arrival": 0.3, "second_service": 1.5}),
    ("sysadmin", {"machines": 8}),
    ("perishable", {"life": 3, "oldest_first": True}),
]


def tune_baseline(out, jobs):
    for task, steps in TUNING_STEPS.items():
        options = {"steps": steps, "target": GAP, "trials": TRIALS, "seeds": TUNING_SEEDS}
        tune(task, "q-learning", out / "tuning", eval_every=steps // 10, jobs=jobs, **options)


def train(out, jobs):
    runs = []
    for task, steps in STEPS.items():
        runs += plan_study(task, "sbq", SEEDS, out / "runs", steps=steps, preset="none")
        runs += plan_study(task, TUNED, SEEDS, out / "runs", steps=steps, settings=out / "tuning" / "tuned.toml")
    run_study(runs, jobs)


def report(out, _jobs):
    write_report(out / "runs", target=GAP)
    results, agents = read_results(out / "runs"), [TUNED, "sbq"]
    curves = {agent: [results.group(task, agent).curves for task in STEPS] for agent in agents}
    rows = [[task, *(steps_text(curves[agent][at], GAP) for agent in agents)] for at, task in enumerate(STEPS)]
    rows.append(["times fewer", *(speed_up(curves[agent], curves[TUNED], GAP) for agent in agents)])
    print(markdown([f"Steps to a gap of {GAP}", *agents], rows))
    picture = policy_picture(read_policy_table(results.group("lost-sales", "sbq").first_run))
    picture.save(Path(__file__).parents[1] / "docs" / "lost-sales-policy.png")


def gaps(agent, env, points, seeds=SEEDS, **settings):
    """[seeds, points]: the exact gap of the greedy policy."""
    model, found = env.finite_model(), []
    for seed in seeds:
        learner = agent_class(agent)(env.observation_space, env.action_space, seed=seed, **settings)
        trainer = Trainer(learner, env, seed=seed)
        averages = [model.greedy_average(trainer.train(point - trainer.steps).agent) for point in points]
        found.append([gap_percent(average, model.optimal_average()) for average in averages])
    return np.array(found)


def mean_and_worst(found):
    return [f"{mean:.1f} ({worst:.1f})" for mean, worst in zip(found.mean(axis=0), found.max(axis=0), strict=True)]


def references(env):
    model = env.finite_model()
    return [f"{gap_percent(model.random_average(), model.optimal_average()):.0f}", f"{heuristic_gap(env):.1f}"]


def milestones(_out, _jobs):
    points = [10_000, 100_000, 1_000_000, 3_000_000]
    envs = {task: sbq_envs.make(task) for task in STEPS}
    rows = [[task, *references(env), *mean_and_worst(gaps("sbq", env, points))] for task, env in envs.items()]
    print(markdown(["SBQ's gap, %", "Random", "Heuristic", *(f"{point:,}" for point in points)], rows))


def floor(
    _out, _jobs, agents=("q-learning", "sbq", "adaptive-sbq", "q-measure"), seeds=SEEDS, tasks=None, most=math.inf
):
    """The mean and worst normalised return, after ten steps for each reachable pair. A random policy has 0."""
    rows = []
    for task, benchmark in sbq_envs.BENCHMARKS.items():
        env = sbq_envs.make(task, **({"compiled": True} if "compiled" in benchmark.settings else {}))
        if task == "bumps-1d" or task not in (tasks or [task]):  # the first has one action
            continue
        model = env.finite_model() if hasattr(env, "finite_model") else None
        steps = 10 * int(model.allowed[model.reachable].sum()) if model else min(benchmark.steps, 300_000)
        steps = min(steps, most)

        def score(agent, seed, env=env, steps=steps):
            learner = agent_class(agent)(env.observation_space, env.action_space, seed=seed)
            trainer = Trainer(learner, env, seed=seed, eval_every=steps, eval_episodes=200)
            return trainer.train(steps).history[-1]["normalised_return"]

        found = [[score(agent, seed) for seed in seeds] for agent in agents]
        rows.append([task, f"{steps:,}", *(f"{np.mean(scores):.2f} ({min(scores):.2f})" for scores in found)])
        print(*rows[-1], flush=True)
    print(markdown(["Task", "Steps", *agents], rows))


def ablation(_out, _jobs):
    changes = {
        "Defaults": {},
        "`tiles=False`": {"tiles": False},
        "`quantities=False`": {"quantities": False},
        "`kernel_alpha=0`": {"kernel_alpha": 0},
        "`beta_power=1`": {"beta_power": 1},
        "`initial_value=0`": {"initial_value": 0},
    }
    steps = {"lost-sales": 100_000, "criss-cross": 100_000, "sysadmin": 10_000, "perishable": 3000}
    rows = [
        [name, *(mean_and_worst(gaps("sbq", sbq_envs.make(task), [steps[task]], **given))[0] for task in steps)]
        for name, given in changes.items()
    ]
    print(markdown(["SBQ's gap, %", *(f"{task} at {count:,}" for task, count in steps.items())], rows))


def held_out(_out, _jobs):
    rows, points = [], [30_000, 300_000]
    for task, settings in HELD_OUT:
        env = sbq_envs.make(task, **settings)
        found = (cell for agent in ("q-learning", "sbq") for cell in mean_and_worst(gaps(agent, env, points)))
        rows.append([f"{task}: {', '.join(f'{key}={settings[key]}' for key in settings)}", *references(env), *found])
    columns = (f"{agent} at {point:,}" for agent in ("Q-learning", "SBQ") for point in points)
    print(markdown(["Gap, %", "Random", "Heuristic", *columns], rows))


STAGES = {
    "tune": tune_baseline,
    "train": train,
    "report": report,
    "milestones": milestones,
    "floor": floor,
    "floor-planning": functools.partial(floor, agents=["prioritized-sweeping", "planning-sbq"], most=10_000),
    "floor-dqn": functools.partial(floor, agents=["dqn"], seeds=SEEDS[:1], tasks=STEPS),
    "ablation": ablation,
    "held-out": held_out,
}

if __name__ == "__main__":
    run_stages(__doc__, STAGES, "runs/operations")
