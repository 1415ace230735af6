"""Every agent through every interface, on a small and a large task, and the report at two sizes.

python benchmarks/interfaces.py [agents] [report]
"""

import copy
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
import torch
from paper_tables import markdown

import sbq_envs
from sbq_torch import (
    DQN,
    SBQ,
    AdaptiveSBQ,
    PlanningSBQ,
    PrioritizedSweeping,
    QLearning,
    QMeasure,
    Trainer,
    evaluate,
    load,
    plan_study,
    write_report,
)

TASKS = {
    "taxi": ("taxi", {}),
    "DNA of length 10": ("dna-promoter", {"length": 10}),
    "inventory": ("inventory", {"max_order": 2}),
}
AGENTS = [QLearning, SBQ, AdaptiveSBQ, PrioritizedSweeping, PlanningSBQ, QMeasure, DQN]
ROWS = {DQN: 1200, PrioritizedSweeping: 20_000, PlanningSBQ: 20_000}  # the others get the whole log


def seconds(work):
    """The best of two, after a first call that compiles."""
    times = []
    for _ in range(3):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return min(times[1:])


def random_log(env, rows):
    rng, log, obs = np.random.default_rng(0), [], env.reset(seed=0)[0]
    for action in map(env.actions.action, rng.integers(env.actions.count, size=rows)):
        next_obs, reward, terminated, truncated, _ = env.step(action)
        log.append((obs, action, reward, next_obs, terminated))
        obs = env.reset()[0] if terminated or truncated else next_obs
    return log


def measure(cls, env, log, folder):
    """Microseconds per step or row, and milliseconds to save and load."""
    agent = cls(env.observation_space, env.action_space, seed=0)
    log = log[: ROWS.get(cls)]
    columns, few = [np.array(column) for column in zip(*log, strict=True)], log[: len(log) // 10]

    def by_hand():
        for transition in few:
            agent.act(transition[0])
            agent.update(*transition)

    compiled, interpreted = Trainer(agent, env), Trainer(agent, gymnasium.Wrapper(env))
    times = [seconds(lambda: agent.fit(*columns)) / len(log), seconds(by_hand) / len(few)]
    with torch.no_grad():
        times.append(seconds(lambda: agent(columns[0])) / len(log))
    times.append(seconds(lambda: agent.predict(columns[0], deterministic=True)) / len(log))
    times += [
        seconds(lambda: compiled.train(len(log))) / len(log),
        seconds(lambda: interpreted.train(len(few))) / len(few),
    ]
    envs = [copy.deepcopy(env) for _ in range(50 if cls is DQN else 1)]
    times.append(seconds(lambda: evaluate(agent, envs, 50)) / evaluate(agent, envs, 50).lengths.sum())
    times += [
        seconds(lambda: agent.save(folder / "agent.pt")) / 1000,
        seconds(lambda: load(folder / "agent.pt")) / 1000,
    ]
    return [f"{time * 1e6:#.3g}".rstrip(".") if time < 1e-3 else f"{time * 1e6:,.0f}" for time in times]


def agents():
    torch.set_num_threads(1)
    rows = []
    for label, (name, options) in TASKS.items():
        env = sbq_envs.make(name, **options)
        log = random_log(env, 100_000)
        for cls in (cls for cls in AGENTS if os.environ.get("ONLY", "") in cls.__name__):
            with tempfile.TemporaryDirectory() as folder:
                rows.append([f"{cls.__name__}, {label}", *measure(cls, env, log, Path(folder))])
            print(*rows[-1], file=sys.stderr)
    header = [
        "fit",
        "act + update",
        "forward",
        "predict",
        "Trainer",
        "interpreted",
        "evaluate",
        "save (ms)",
        "load (ms)",
    ]
    print(markdown(["Agent, task", *header], rows))


def report():
    """Real runs, copied under further agent names and seeds."""
    tasks = ["dna-promoter", "lights-out", "danger-maze", "four-room", "taxi"]
    with tempfile.TemporaryDirectory() as real:
        runs = plan_study(tasks, "q-learning", range(2), real, steps=100_000)
        for run in runs:
            run.trainer().train(run.steps)
        for agents, seeds in ((2, 10), (10, 20)):
            with tempfile.TemporaryDirectory() as out:
                for run, agent, seed in (
                    (r, a, s) for r in runs for a in range(agents) for s in range(r.seed, seeds, 2)
                ):
                    folder = Path(out, run.env, f"agent-{agent}", f"seed-{seed}")
                    shutil.copytree(run.folder, folder, ignore=shutil.ignore_patterns("*.pt", "events*"))
                    config = json.loads((folder / "config.json").read_text())
                    (folder / "config.json").write_text(json.dumps(config | {"seed": seed}))
                started = time.perf_counter()
                count = sum(row["runs"] for row in write_report(out).summary)
                print(f"report over {count:,} runs: {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    for stage in sys.argv[1:] or ["agents", "report"]:
        {"agents": agents, "report": report}[stage]()
