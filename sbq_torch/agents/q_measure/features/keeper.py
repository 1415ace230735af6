"""What the features store shares with an encoder: the block of transitions, the actions, and the bounds on values."""

from typing import Any

import numpy as np
import torch

from sbq_torch.agents import health
from sbq_torch.agents.rules import Rules

from ..wandering import wandering_of
from . import block, waves
from .actions import action_basis, best_of
from .block import Block
from .frozen import ActionsInTorch
from .prior import prior_for
from .rule import State, make_rules
from .scale import add_scale, scale_of, stored_bounds


class InFeatureSpace:
    name = "features"

    def __init__(self, agent: Any, rows: int, due: int) -> None:
        self.prior, self.action_bandwidth = prior_for(agent), agent._kernel_on_actions.sigma
        self.actions, shares = action_basis(
            agent.actions, None if agent.action_bandwidth is None else self.action_bandwidth
        )
        self.amplitudes, self.cuts = waves.lay_out(agent.features, shares, self.prior)
        self.in_torch = ActionsInTorch(self.actions)
        block.add_block(agent, rows, due)
        agent.add_buffer("layout", np.array([agent.actions.count, *self.actions.box.ravel(), *self.cuts]), layout=True)
        add_scale(agent)
        agent.add_buffer("health", health.new_health())

    def rules(self, agent: Any) -> Rules:
        return make_rules(agent.actions.continuous)

    def diagnostics(self, agent: Any) -> dict[str, float]:
        return {}

    def _state(self, agent: Any, found: waves.Waves, weights: np.ndarray) -> State:
        scratch = np.zeros_like(found.phases), np.zeros(len(self.cuts) - 1), np.zeros(agent.actions.axes.size)
        held = block.waiting_of(agent), self.actions, found, weights, scale_of(agent)
        return State(agent._acting[0], wandering_of(agent), *held, agent.needs_evidence, *scratch)

    def value_level(self, agent: Any) -> float:
        agent._follow_buffers()
        return float(scale_of(agent)[0].level)

    def _stored_rewards(self, agent: Any, rows: Block) -> np.ndarray:
        return (rows.rewards - scale_of(agent)[0].rate) / scale_of(agent)[0].unit

    def _suprema(self, agent: Any, parts: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        return best_of(self.actions, parts, allowed)[0].clip(*stored_bounds(scale_of(agent)[0]))

    def coefficients(self, rows: Block) -> np.ndarray:
        return self.in_torch.coefficients(torch.from_numpy(rows.codes)).numpy()

    def _futures(self, agent: Any, rows: Block, here: np.ndarray, there: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """sup q(s', .) from the parts at s and s', or 0 at a termination; and the TD errors."""
        futures = self._suprema(agent, there, block.candidates(agent, rows.allowed)) * ~rows.terminated
        errors = (
            self._stored_rewards(agent, rows) + agent.gamma * futures - (here * self.coefficients(rows)).sum(axis=1)
        )
        health.record_all(agent._arrays["health"], rows.rewards, scale_of(agent)[0].unit * errors)
        return futures, errors

    def _carried(self, agent: Any, rows: Block, here: np.ndarray) -> np.ndarray:
        """For each row, the share of its predecessor's return that goes on through it: lambda, if it is greedy."""
        allowed = np.ones_like(rows.allowed)
        for env in () if rows.allowed.all() else np.unique(rows.envs):
            own = np.flatnonzero(rows.envs == env)
            allowed[own[1:]] = rows.allowed[own[:-1]]
        best = best_of(self.actions, here, block.candidates(agent, allowed))[1]
        if agent.actions.continuous:  # the kernel says how far an action counts as the greedy one
            greedy = np.exp(-0.5 * (((rows.codes - best) / self.action_bandwidth) ** 2).sum(axis=1))
        else:
            greedy = (rows.codes == best)[:, 0]
        return (1 - 1 / agent.n_steps) * rows.follows * greedy
