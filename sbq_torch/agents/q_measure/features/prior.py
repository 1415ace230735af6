"""The defaults in feature space. These numbers were tuned together, on control tasks."""

import math
from typing import Any, NamedTuple

import numpy as np


class Prior(NamedTuple):
    """Values have the part that all actions share, and the advantages, which are far smaller and smoother."""

    advantage_size: float  # relative to the shared part
    advantage_width: float = 1.0  # of its kernel, likewise
    spreads: tuple[float, float] = (1.0, 1.0)  # for both: each feature's own width is within this factor, either way
    doubt: float = 0.0  # a ridge on the advantages that grows with the data, per transition
    noise: float = 3.0  # the variance of a return, over the square of the mean TD error
    c: float = 2.0
    n_steps: int = 4
    sweeps: int = 5  # after each block
    epsilon: str = "polynomial(1.0, 0.6, 700.0)"


STATE_SHARE = 0.68  # of the features, for the shared part
_FEW_AXES = 4


def prior_for(agent: Any) -> Prior:
    """With many axes the features cannot follow every fold of the values, however much data comes.

    Then recent data and longer returns serve better. And what the features miss looks like an advantage, of which a
    little is enough to change a choice among finite actions.
    """
    if agent.encoder is not None:  # it keeps no sums, so it remembers only the mistakes that it goes on making
        return Prior(0.5, spreads=(1.3, 1.3), n_steps=20, epsilon="linear(1.0, 0.2, 5000.0)")
    if agent.bandwidth is not None:
        return Prior(0.5)  # all features are of that one kernel
    prior = Prior(0.2, 2.0, (1.3, 1.8))
    if agent.actions.continuous:  # where exploring disturbs every step
        prior = prior._replace(advantage_size=0.3, epsilon="polynomial(1.0, 0.9, 1000.0)")
    if agent.axes.size <= _FEW_AXES and agent.actions.continuous:  # no return is quite greedy, so sweeps do the work
        return prior._replace(n_steps=2, sweeps=10, epsilon="polynomial(1.0, 0.7, 1000.0)")
    if agent.axes.size <= _FEW_AXES:
        return prior
    return prior._replace(doubt=0.0 if agent.actions.continuous else 7e-5, c=3.5, n_steps=8)


def relative_bandwidth(axes: int) -> float:
    """In units of an axis's spread. Distances grow with the root of the dimension, and features must cover more."""
    return math.sqrt(axes) * float(np.interp(axes, (3, 6), (0.33, 0.82)))
