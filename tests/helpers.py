import csv
import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sbq_envs import TableEnv
from sbq_torch import DQN, SAC, SBQ, AdaptiveSBQ, PlanningSBQ, QLearning, QMeasure
from sbq_torch.cli import main
from sbq_torch.tasks.description import spaces_of

# Tests of learning take the median over these. Setting FIRST_SEED shows whether any of them depends on luck.
SEEDS = range(first := int(os.environ.get("FIRST_SEED", "0")), first + 5)
TABULAR = [QLearning, SBQ, AdaptiveSBQ]
LEARNERS = [*TABULAR, PlanningSBQ, QMeasure, DQN]
QUICK_SAC = {"learning_starts": 20, "batch_size": 8, "net_arch": [16], "buffer_size": 150, "train_freq": 4}
QUICK_DQN = {"learning_starts": 20, "batch_size": 8, "net_arch": [16], "target_update_interval": 30, "buffer_size": 150}
QUICK = {DQN: QUICK_DQN, SAC: QUICK_SAC}


def build(cls, env, seed=0, **settings):
    return cls(*spaces_of(env), seed=seed, **QUICK.get(cls, {}) | settings)


def all_states(sizes):
    return np.array(list(itertools.product(*map(range, sizes))))


def random_transitions(space, actions, count, seed=0):
    """Columns for `fit`, with no link from one row to the next."""
    rng = np.random.default_rng(seed)
    space.seed(seed + 1000)  # the same seed would draw the same numbers
    obs, next_obs = ([space.sample() for _ in range(count)] for _ in range(2))
    return obs, rng.integers(actions, size=count), rng.normal(size=count), next_obs, rng.random(count) < 0.1


def random_mdp(scale=1.0, offset=0.0, seed=0):
    """Twelve states in two factors, three actions, three outcomes each, one of which may terminate."""
    rng = np.random.default_rng(seed)

    def outcomes():
        chances = rng.dirichlet([2, 2, 2])
        return [(chance, rng.integers(12), scale * (rng.normal() + offset), rng.random() < 0.1) for chance in chances]

    table = [[outcomes() for _ in range(3)] for _ in range(12)]
    return TableEnv(table, np.full(12, 1 / 12), factors=(3, 4), max_steps=10)


def cloned_state(agent):
    return {name: tensor.clone() for name, tensor in agent.state_dict().items()}


def assert_same_state(first, second):
    first, second = (side if isinstance(side, dict) else side.state_dict() for side in (first, second))
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0, equal_nan=True)


def events(folder):
    return EventAccumulator(str(folder), size_guidance={"scalars": 0, "images": 0}).Reload()


def files_under(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def sbq(command):
    return main(command.split())


def rows(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def python(script, cwd=None, **variables):
    """What a script prints, in a process of its own."""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=cwd, env=os.environ | variables
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
