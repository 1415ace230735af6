"""Default settings on the paper's nine tasks, beside the textbook start that `initial_value=0` gives.

python benchmarks/defaults_study.py
"""

import argparse

import numpy as np
from paper_study import AS_TABLES, TASKS
from paper_tables import markdown

import sbq_envs
from sbq_torch import Trainer
from sbq_torch.agents.registry import agent_class
from sbq_torch.studies.curves import Curves
from sbq_torch.studies.intervals import first_reaching

TEXTBOOK = {"initial_value": 0.0, "needs_evidence": False}  # the defaults of 0.1.0


def curves(agent, task, settings, seeds, steps):
    benchmark, env = sbq_envs.BENCHMARKS[task], sbq_envs.make(task, **({"compiled": True} if task in AS_TABLES else {}))
    histories = []
    for seed in seeds:
        learner = agent_class(agent)(env.observation_space, env.action_space, seed=seed, **settings)
        trainer = Trainer(learner, env, seed=seed, eval_every=100, eval_growth=0.05, eval_episodes=100)
        histories.append(trainer.train(steps or benchmark.steps).history)
    return Curves.from_histories(histories)


def steps_needed(old, new):
    """To 90%, or where the textbook start never gets there, to 90% of the way to its own final score."""
    means = [side.normalised.mean(axis=0) for side in (old, new)]
    level = 0.9 if means[0].max() >= 0.9 else 0.9 * means[0][-1]
    return [float(first_reaching(old.steps, mean, level)) for mean in means], level


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", nargs="+", default=["q-learning", "sbq", "adaptive-sbq"])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(20, 30))
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--steps", type=int, help="in place of each task's budget")
    arguments = parser.parse_args()
    for agent in arguments.agents:
        rows, ratios = [], []
        for task in arguments.tasks:
            (old, new), level = steps_needed(
                *(curves(agent, task, given, arguments.seeds, arguments.steps) for given in (TEXTBOOK, {}))
            )
            ratios.append(new / old)
            rows.append([task, f"{level:.0%}", f"{old:,.0f}", f"{new:,.0f}", f"{ratios[-1]:.2f}"])
        rows.append(["geometric mean", "", "", "", f"{np.exp(np.log(ratios).mean()):.2f}"])
        print(markdown([agent, "Level", "Textbook start", "Defaults", "Ratio"], rows), flush=True)
