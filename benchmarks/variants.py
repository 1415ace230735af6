"""The benchmarks with their structure spoiled: scrambled labels, or added factors that affect nothing."""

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
