"""Say what "near" means: a metric for SBQ, and a kernel for Q-measure-learning."""

import math

import numpy as np
import torch

import sbq_envs
from sbq_torch import SBQ, Metric, QMeasure, Trainer, evaluate


def same_errand(x, y):
    """Taxi states are near if the taxi is, for the same passenger and destination."""
    return abs(x[0] - y[0]) + abs(x[1] - y[1]) if (x[2], x[3]) == (y[2], y[3]) else math.inf


def laplace(x, y):
    return torch.exp(-torch.cdist(x, y) / 0.02)


if __name__ == "__main__":
    taxi, values = sbq_envs.make("taxi"), []
    # The second says the same as data, which suits any number of states and is saved with the agent.
    for metric in (same_errand, Metric("manhattan", weights=[1, 1, math.inf, math.inf])):
        agent = SBQ(taxi.observation_space, taxi.action_space, metric=metric, seed=0)
        Trainer(agent, taxi).train(60_000)
        values.append(evaluate(agent, taxi).returns.mean())
    print("taxi:", values)
    assert min(values) > 5

    bumps = sbq_envs.make("bumps-1d")
    agent = QMeasure(bumps.observation_space, bumps.action_space, kernel=laplace, gamma=0.75, seed=0)
    Trainer(agent, bumps).train(1000)
    peak, trough = agent(np.array([[0.22], [0.56]]))[:, 0].tolist()
    print(f"bumps: {peak:.2f} at the peak, {trough:.2f} in the trough")
    assert peak > trough + 0.5
