"""AdaptiveSBQ beyond the tuned comparison: one setting for all tasks, spoiled structure, ablations, unseen tasks.

python benchmarks/adaptive_study.py tune-shared single spoiled ablation held-out
"""

import functools
import itertools
import tomllib

import variants
from defaults_study import TEXTBOOK
from paper_study import AS_TABLES, SAMPLED, TRIALS, TUNING_SEEDS
from paper_tables import EXACT_TASKS, markdown, speed_up, steps_text
from stages import run_stages

import sbq_envs
from sbq_torch import AdaptiveSBQ, QLearning, Trainer, tune
from sbq_torch.studies.curves import Curves
from sbq_torch.studies.report import cell

SEEDS = range(10)
# None of these was run with AdaptiveSBQ before its design was fixed. The lake and Taxi guided its default step size.
HELD_OUT = {
    "FrozenLake8x8-v1": ({}, 300_000),
    "CliffWalking-v1": ({"max_episode_steps": 200}, 20_000),
    "Taxi-v4": ({"is_rainy": True}, 100_000),
    "MiniGrid-DoorKey-6x6-v0": ({}, 60_000),
    "MiniGrid-SimpleCrossingS9N1-v0": ({}, 100_000),
    "Blackjack-v1": ({}, 10_000),
}


def curves(cls, env, steps, settings=None, growth=0.05, episodes=100):
    histories = []
    for seed in SEEDS:
        agent = cls(env.observation_space, env.action_space, seed=seed, **TEXTBOOK | (settings or {}))
        trainer = Trainer(agent, env, seed=seed, eval_every=100, eval_growth=growth, eval_episodes=episodes)
        histories.append(trainer.train(steps).history)
    return Curves.from_histories(histories)


@functools.cache
def adaptive_defaults(task):
    return curves(AdaptiveSBQ, variants.as_table(task), 60_000)


def best_single_setting(out):
    return tomllib.loads((out / "shared" / "tuned.toml").read_text())["q-learning"]


def tune_shared(out, _jobs):
    options = {"steps": 80_000, "settings": AS_TABLES, **SAMPLED}
    tune(EXACT_TASKS, "q-learning", out / "shared", shared=True, trials=TRIALS, seeds=TUNING_SEEDS, **options)


def print_comparison(columns):
    """Steps to 90% by task, and how many times fewer each column needs than the first."""
    first = next(iter(columns.values()))
    rows = [[task, *(steps_text(column[at]) for column in columns.values())] for at, task in enumerate(EXACT_TASKS)]
    rows.append(["times fewer", *(speed_up(column, first) for column in columns.values())])
    print(markdown(["Task", *columns], rows))


def single(out, _jobs):
    settings = best_single_setting(out)
    baseline = [curves(QLearning, variants.as_table(task), 150_000, settings) for task in EXACT_TASKS]
    print(settings)
    print_comparison(
        {"Q-learning, best single setting": baseline, "AdaptiveSBQ": list(map(adaptive_defaults, EXACT_TASKS))}
    )


def spoiled(out, _jobs):
    # Labels mean nothing to Q-learning, so its runs on the real tasks are its runs on the permuted ones.
    settings = best_single_setting(out)
    baseline = [curves(QLearning, variants.as_table(task), 150_000, settings) for task in EXACT_TASKS]
    permuted = [curves(AdaptiveSBQ, variants.permuted(task), 100_000) for task in EXACT_TASKS]
    print_comparison({"Q-learning": baseline, "AdaptiveSBQ, labels permuted": permuted})
    columns = {"AdaptiveSBQ": list(map(adaptive_defaults, EXACT_TASKS))}
    for (name, redrawn), merging in itertools.product({"per episode": False, "per step": True}.items(), (False, True)):
        envs = [variants.Padded(task, redrawn) for task in EXACT_TASKS]
        found = [curves(AdaptiveSBQ, env, 60_000, {"merge_idle": merging}) for env in envs]
        columns[f"Padded {name}{', merging' * merging}"] = found
    print_comparison(columns)


def ablation(_out, _jobs):
    changes = {
        "Merging": ({"merge_idle": True}, 60_000),
        "No hope": ({"hope": 1.0}, 60_000),
        "No predictions": ({"min_trust": 1.0}, 80_000),
        "Little patience": ({"patience": 1.0}, 60_000),
        "No broadcast": ({"reach": 0}, 150_000),
    }
    columns = {"Defaults": list(map(adaptive_defaults, EXACT_TASKS))}
    for name, (settings, steps) in changes.items():
        columns[name] = [curves(AdaptiveSBQ, variants.as_table(task), steps, settings) for task in EXACT_TASKS]
    print_comparison(columns)


def held_out(out, _jobs):
    rows = []
    for name, (options, steps) in HELD_OUT.items():
        env, row = sbq_envs.make(name, **options), [name, f"{steps:,}"]
        episodes = 10 if name.startswith("MiniGrid") else 200
        for cls, settings in ((QLearning, best_single_setting(out)), (AdaptiveSBQ, {})):
            found = curves(cls, env, steps, settings, growth=0.3, episodes=episodes)
            for estimate in (found.area(), found.final_return()):
                row.append(" ".join(cell({"value": estimate}, "value")))
        rows.append(row)
    print(markdown(["Task", "Steps", "Q-learning: area", "final", "AdaptiveSBQ: area", "final"], rows))


STAGES = {"tune-shared": tune_shared, "single": single, "spoiled": spoiled, "ablation": ablation, "held-out": held_out}

if __name__ == "__main__":
    run_stages(__doc__, STAGES, "runs/paper")
