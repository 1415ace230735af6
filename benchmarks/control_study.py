"""QMeasure with its defaults on control tasks, beside RL Zoo's DQN and SAC. It needs `pip install ".[control]"`.

python benchmarks/control_study.py returns race units discounts stores encoders

Each run's result is kept under --out, so a stage can be stopped and started again.
"""

import dataclasses
from typing import NamedTuple

import gymnasium
import numpy as np
from paper_tables import markdown
from stages import results, run_stages, spread

from sbq_torch import Trainer
from sbq_torch.studies.plan import plan_pairs


class Goal(NamedTuple):
    threshold: float
    budget: int
    baseline: str | None = None
    zoo_budget: int = 0  # the length of the Zoo's own run, or twice our budget where it has no entry


GOALS = {
    "CartPole-v1": Goal(475, 25_000, "dqn", 50_000),
    "Acrobot-v1": Goal(-90, 50_000, "dqn", 100_000),
    "MountainCar-v0": Goal(-110, 40_000, "dqn", 120_000),
    "Pendulum-v1": Goal(-200, 10_000, "sac", 20_000),
    "MountainCarContinuous-v0": Goal(90, 50_000, "sac", 50_000),
    "InvertedPendulum-v5": Goal(950, 50_000, "sac", 100_000),
    "LunarLander-v3": Goal(200, 300_000, "dqn", 100_000),
    "InvertedDoublePendulum-v5": Goal(9000, 50_000),
    "Reacher-v5": Goal(-6, 50_000),
}
RACED = [task for task, goal in GOALS.items() if goal.baseline]
SEEDS, EPISODES = range(20, 25), 20
RACE_SEEDS = {"q-measure": SEEDS[:3], "dqn": range(3), "sac": range(3)}
UNEVEN = ["Acrobot-v1", "MountainCar-v0", "Pendulum-v1", "LunarLander-v3"]  # their returns vary most: 100 episodes
MOMENTS = (1, 1.25, 1.5, 1.75, 2)  # in budgets
HIDDEN = {"sensed_pole": ("dense_encoder", 100_000), "Catch": ("picture_encoder", 50_000)}
DQN_TRIALS = {
    "defaults": {},
    "slower": {"learning_rate": 3e-4},
    "faster": {"learning_rate": 2e-3, "target_update_interval": 250, "net_arch": [128, 128]},
    "zoo": plan_pairs("CartPole-v1", "dqn")[0].agent_settings,
}
TUNING_SEED = 100


def training(task, agent, seed, settings=(), episodes=EPISODES):
    preset = "none" if agent == "q-measure" else "tuned"
    (run,) = plan_pairs(task, agent, settings=dict(settings), preset=preset, eval_episodes=episodes)
    return dataclasses.replace(run, seed=seed).training()


def curve(trainer: Trainer, points, threshold=np.inf):
    """Rows of (steps, CPU seconds of training, mean greedy return), until the threshold is reached."""
    rows = []
    for point in points:
        trainer.train(int(point) - trainer.steps)
        rows.append((trainer.steps, trainer.cpu_seconds, trainer.evaluate().returns.mean()))
        if rows[-1][2] >= threshold:
            break
    return rows


# Returns at the budget, and up to twice as late


def disguised(task):
    """The task with its axes shuffled, shifted, in other units, and without bounds."""
    env, rng = gymnasium.make(task), np.random.default_rng(0)
    (axes,) = env.observation_space.shape
    order, scale, shift = (
        rng.permutation(axes),
        rng.choice([-1, 1], axes) * 10 ** rng.uniform(-3, 3, axes),
        rng.random(axes),
    )
    space = gymnasium.spaces.Box(-np.inf, np.inf, (axes,), np.float64)
    return gymnasium.wrappers.TransformObservation(env, lambda obs: scale * (obs[order] + 100 * shift), space)


def held(task, variant, seed):
    settings = (
        {"gamma": zoo_discount(task)} if variant == "discount" else {"sharpen": 0.9} if variant == "lattice" else {}
    )
    name, settings = ("control_study:disguised", {"env.task": task}) if variant == "disguised" else (task, settings)
    with training(name, "q-measure", seed, settings, 100 if task in UNEVEN else EPISODES) as trainer:
        return curve(trainer, GOALS[task].budget * np.array(MOMENTS if variant == "plain" else MOMENTS[:1]))


def zoo_discount(task):
    return plan_pairs(task, GOALS[task].baseline or "sac")[0].agent_settings.get("gamma", 0.99)


def returns_of(out, jobs, tasks, variant):
    """By task: [seeds, moments, (steps, seconds, return)]."""
    found = results(out / "returns", jobs, held, [(task, variant, seed) for seed in SEEDS for task in tasks])
    return {task: np.array([found[task, variant, seed] for seed in SEEDS]) for task in tasks}


def returns(out, jobs):
    rows = []
    for task, found in returns_of(out, jobs, GOALS, "plain").items():
        goal, (_, seconds, scores) = GOALS[task], found.T
        cells = spread(scores[0]), spread(min(scores, key=np.median)), spread(scores[-1])
        rows.append([task, f"{goal.threshold:,}", f"{goal.budget:,}", *cells, f"{np.median(seconds[0]):.1f}"])
    print(markdown(["Task", "Goal", "Budget", "At the budget", "Worst moment", "At twice the budget", "CPU s"], rows))


def beside_plain(variant, title, tasks):
    def stage(out, jobs):
        sides = [returns_of(out, jobs, tasks, side) for side in ("plain", variant)]
        print(
            markdown(
                ["Task", "Defaults", title], [[task, *(spread(s[task][:, 0, 2]) for s in sides)] for task in tasks]
            )
        )

    return stage


# CPU time to each threshold


def race_one(task, agent, seed):
    limit, points = GOALS[task].budget * 2 if agent == "q-measure" else GOALS[task].zoo_budget, [500]
    while points[-1] < limit:
        points.append(min(points[-1] + max(500, points[-1] // 20), limit))
    with training(task, agent, seed) as trainer:
        return curve(trainer, points, GOALS[task].threshold)


def race(out, jobs):
    pairs = [(task, agent) for task in RACED for agent in ("q-measure", GOALS[task].baseline)]
    cases = [(task, agent, RACE_SEEDS[agent][turn]) for turn in range(3) for task, agent in pairs]
    found, rows = results(out / "race", jobs, race_one, cases), []
    for task in RACED:
        row, medians = [task, GOALS[task].baseline.upper()], []
        for agent in (GOALS[task].baseline, "q-measure"):
            steps, seconds, scores = np.transpose([found[task, agent, seed][-1] for seed in RACE_SEEDS[agent]])
            misses = (scores < GOALS[task].threshold).sum()
            row += [f"{np.median(steps):,.0f}" + f" ({misses} never)" * int(misses > 0), spread(seconds)]
            medians.append(np.median(seconds))
        rows.append([*row, f"{medians[0] / medians[1]:.0f}x"])
    print(markdown(["Task", "Baseline", "Its steps", "Its CPU s", "Our steps", "Our CPU s", "Ratio"], rows))


# Encoders


def hidden_one(task, method, seed):
    encoder, steps = HIDDEN[task]
    ours = {"bare": {}, "encoder": {"encoder": f"sensor_tasks:{encoder}"}}
    agent, settings = ("q-measure", ours[method]) if method in ours else ("dqn", DQN_TRIALS[method])
    with training(f"sensor_tasks:{task}", agent, seed, settings) as trainer:
        return curve(trainer, steps * np.arange(1, 5) / 4)


def best_dqn(out, jobs):
    """By task, the trial with the best mean evaluation on the tuning seed."""
    found = results(
        out / "encoders", jobs, hidden_one, [(t, trial, TUNING_SEED) for t in HIDDEN for trial in DQN_TRIALS]
    )
    return {
        task: max(DQN_TRIALS, key=lambda trial: np.mean(found[task, trial, TUNING_SEED], axis=0)[2]) for task in HIDDEN
    }


def encoders(out, jobs):
    rows = []
    for task, trial in best_dqn(out, jobs).items():
        for method, seeds in (("bare", SEEDS[:3]), ("encoder", range(10, 15)), (trial, range(5, 10))):
            found = results(out / "encoders", jobs, hidden_one, [(task, method, seed) for seed in seeds])
            _, seconds, scores = np.array(list(found.values())).T
            label = method if method != trial else f"DQN, {trial}"
            rows.append([task, label, *map(spread, scores), f"{np.median(seconds[-1]):.0f}"])
    print(markdown(["Task", "Agent", "A quarter", "Half", "Three quarters", "All the steps", "CPU s"], rows))


STAGES = {
    "returns": returns,
    "race": race,
    "units": beside_plain("disguised", "Shuffled, shifted and in other units", RACED),
    "discounts": beside_plain("discount", "At the Zoo's discount", ["MountainCar-v0", "MountainCarContinuous-v0"]),
    "stores": beside_plain("lattice", "The lattice, or else 4,096 atoms", RACED[:5]),
    "encoders": encoders,
}

if __name__ == "__main__":
    run_stages(__doc__, STAGES, "runs/control")
