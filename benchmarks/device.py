"""Many rows through each agent's copy in torch, beside a plain gather and the compiled rules.

python benchmarks/device.py        (on a CUDA device if there is one, and otherwise on the CPU)
"""

import copy

import numpy as np
import torch
from paper_tables import markdown
from torch.utils.benchmark import Timer

import sbq_envs
from sbq_torch import SBQ, PlanningSBQ, QLearning, QMeasure, Trainer

CASES = [
    (QLearning, "taxi", {}, 10**6),
    (SBQ, "dna-promoter", {}, 10**6),
    (PlanningSBQ, "taxi", {}, 10**6),
    (QMeasure, "CartPole-v1", {"store": "lattice"}, 10**5),
    (QMeasure, "CartPole-v1", {}, 10**5),
]


def milliseconds(work):
    """Torch's timer waits for the device."""
    work()
    return 1e3 * Timer("work()", globals={"work": work}).blocked_autorange(min_run_time=0.5).median


def row(cls, name, settings, rows, device):
    env = sbq_envs.make(name)
    agent = Trainer(cls(env.observation_space, env.action_space, seed=0, **settings), env).train(5000).agent
    rng, moved = np.random.default_rng(0), copy.deepcopy(agent).to(device)
    distinct = np.array([env.reset(seed=seed)[0] for seed in range(500)])
    picks = torch.from_numpy(rng.integers(len(distinct), size=rows))
    obs, table = torch.from_numpy(distinct)[picks], agent(distinct).to(device)
    there, picks, frozen = obs.to(device), picks.to(device), moved._on_device()
    in_torch = (lambda: moved(there)) if device == "cuda" else (lambda: frozen.values(there, False))
    gap = (in_torch().cpu() - agent(obs)).abs().max()
    times = [milliseconds(work) for work in (lambda: agent(obs), in_torch, lambda: table[picks])]
    label = cls.__name__ + (f", {agent.store_in_use}" if cls is QMeasure else "")
    gather = ["", ""] if cls is QMeasure else [f"{times[2]:,.1f}", f"{times[1] / times[2]:.1f}x"]
    return [label, name, f"{rows:,}", *(f"{took:,.1f}" for took in times[:2]), *gather, f"{gap:.1g}"]


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    header = ["Agent", "Task", "Rows", "Compiled, ms", f"Torch on {device}, ms", "A gather, ms", "Ratio", "Largest gap"]
    with torch.no_grad():
        print(markdown(header, [row(*case, device) for case in CASES]))
