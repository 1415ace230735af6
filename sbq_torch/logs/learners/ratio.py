"""QMeasure's lattice and exact store: the log is solved in another form, and the values become their atoms.

Every action gets an atom at the same states. Smoothing then blurs all actions alike, where atoms at the logged pairs
would credit an action with the value of the states in which it tends to be taken.
"""

import numpy as np
import torch

from sbq_torch.agents.base import Agent
from sbq_torch.agents.caution import Caution
from sbq_torch.agents.q_measure.agent import QMeasure
from sbq_torch.agents.q_measure.store import Contents

from ..rows import Log, distinct

_MOST_ATOMS = 2**15


def learn(agent: QMeasure, log: Log, solved: Agent) -> Caution:
    caution: Caution = solved._caution()
    width = caution.offsets.shape[1]
    states = distinct(log.obs)[0][: max(_MOST_ATOMS // width, 1)]
    vectors, frozen = torch.from_numpy(states), solved._freeze()
    if agent.actions.continuous:
        choices = caution.choices[caution.cells.finder()(states)]
        values = frozen.own.among(vectors, torch.from_numpy(choices)).numpy()
        places = choices.reshape(values.size, -1) / agent._kernel_on_actions.sigma
    else:
        tried = np.unique(log.actions)
        values = (frozen if caution.stands_alone else frozen.own).values(vectors, False).numpy()[:, tried]
        places = np.tile(tried, len(states))[:, None].astype(float)
    weights = np.column_stack([np.ones(values.size), values.ravel()]) / values.size
    agent._arrays["step_count"][0] = log.size
    agent._keeper.begin_with(agent, Contents(np.repeat(states, values.shape[1], axis=0), places, weights), log.obs)
    return caution
