"""Tasks for the studies: the benchmarks with their structure spoiled, and two small tables."""

import dataclasses
import functools

import numpy as np
from gymnasium import spaces

import sbq_envs
from sbq_envs import TableEnv
from sbq_envs import table as dynamics
from sbq_torch import CompiledEnv, Dynamics
from sbq_torch.jit import inline
from sbq_torch.streams import below

EXTRA_SIZE = 4


@functools.cache
def as_table(task):
    env = sbq_envs.make(task)
    return TableEnv.from_model(env.finite_model(), env.observation_space)


def permuted(task):
    """The same MDP, with each state wearing the label of a random other one."""
    env = as_table(task)
    labels = np.random.default_rng(0).permutation(env.finite_model().observations)
    model = dataclasses.replace(env.finite_model(), observations=labels, _solved={})
    return TableEnv.from_model(model, env.observation_space)


def random_table(states=100, actions=4, outcomes=3):
    """Each pair has a reward and a few next states of its own, drawn at random."""
    rng = np.random.default_rng(0)

    def pair():
        chances, reward = rng.dirichlet(np.ones(outcomes)), rng.random()
        return [(chance, rng.integers(states), reward, False) for chance in chances]

    table = [[pair() for _ in range(actions)] for _ in range(states)]
    return TableEnv(table, np.full(states, 1 / states), factors=(10, 10), max_steps=100)


def machine_replacement(ages=30, loads=4):
    """A machine wears faster under a higher load, which drifts. It costs more as it wears; a new one costs 40."""

    def pair(wear, load, replaces):
        wear, cost = (0, 40.0) if replaces else (wear, 0.02 * wear**2)
        wears = [(0.15 * (load + 1), min(wear + 2, ages - 1)), (1 - 0.15 * (load + 1), wear)]
        drifts = [(0.1, max(load - 1, 0)), (0.8, load), (0.1, min(load + 1, loads - 1))]
        return [(first * second, after * loads + to, -cost, False) for first, after in wears for second, to in drifts]

    table = [[pair(wear, load, action) for action in range(2)] for wear in range(ages) for load in range(loads)]
    return TableEnv(table, np.eye(ages * loads)[0], factors=(ages, loads), max_steps=200)


@inline
def draw_extras(state, stream):
    state[2], state[3] = below(stream, EXTRA_SIZE), below(stream, EXTRA_SIZE)


table_reset, table_step, table_observe = dynamics.reset, dynamics.step, dynamics.observe


@inline
def reset(params, state, stream):
    table_reset(params, state, stream)
    draw_extras(state, stream)


@inline
def step_redrawing(params, state, action, stream):
    draw_extras(state, stream)
    return table_step(params, state, action, stream)


@inline
def observe(params, state, obs):
    table_observe(params, state, obs[:-2])
    obs[-2], obs[-1] = state[2], state[3]


class Padded(CompiledEnv):
    """Two more factors of four levels, drawn once per episode, or at every step if `redrawn`."""

    def __init__(self, task, redrawn=False):
        table = as_table(task)
        self.dynamics = Dynamics(reset, step_redrawing if redrawn else table_step, observe)
        self.score_range = table.finite_model().score_range
        super().__init__(
            spaces.MultiDiscrete([*table.observation_space.nvec, EXTRA_SIZE, EXTRA_SIZE]),
            table.action_space,
            state=np.zeros(4, dtype=np.int64),
            params=table.params,
            max_steps=table.max_steps,
        )
