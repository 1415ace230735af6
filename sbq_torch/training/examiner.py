"""Evaluating an agent in the course of its training."""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium

from sbq_torch.agents.configured import evaluating
from sbq_torch.agents.hooks import has_values
from sbq_torch.errors import InputError
from sbq_torch.tasks.description import model_of, score_range_of
from sbq_torch.tasks.generators import own_globals
from sbq_torch.tasks.layers import layers

from .evaluation import Evaluation, check_pair, copies_needed, evaluate, exact_score, per_step, with_copies
from .policy_table import MAX_SOLVED_GAMMA
from .protocol import Protocol
from .rollout import Rollout
from .stand_in import share_statistics
from .vector import VectorRollout

EvalEnv = gymnasium.Env | Callable[[], gymnasium.Env] | None


class Examiner:
    """It uses the user's `eval_env`, or else a stand-in for the training environment."""

    def __init__(self, rollout: Rollout | VectorRollout, eval_env: EvalEnv, seed: int) -> None:
        self._rollout, self._agent, self._source, self._seed = rollout, rollout.agent, eval_env, seed
        self._own_envs: list[gymnasium.Env] = []
        if eval_env is not None:
            with own_globals():
                self._own_envs.append(eval_env() if callable(eval_env) else eval_env)
            check_pair(self._agent, self._own_envs[0])
            if layers(self._own_envs[0])[-1] is layers(rollout.env)[-1]:
                raise InputError("eval_env must not be the training environment; leave it out to evaluate on that")

    @functools.cached_property
    def task(self) -> Any:
        """The environment to ask for a model, a step cap or pictures."""
        return self._own_envs[0] if self._own_envs else self._rollout.task

    def episodes(self, protocol: Protocol) -> Evaluation:
        def play(envs: list[gymnasium.Env]) -> Evaluation:
            statistics = self._rollout.statistics() if self._own_envs else []
            for env in self._own_envs:
                share_statistics(statistics, env)
            masks = self._rollout.masks.active
            return evaluate(self._agent, envs, protocol.episodes, self._seed, protocol.max_steps, masks=masks)

        stand_ins = self._rollout.stand_ins
        if not self._own_envs:
            with self._rollout.stand_in() as env:
                return play(
                    with_copies(
                        self._agent, env, protocol.episodes, bool(stand_ins and stand_ins.copies_are_independent)
                    )
                )
        with own_globals():
            while callable(self._source) and len(self._own_envs) < copies_needed(self._agent, protocol.episodes):
                self._own_envs.append(self._source())
        if stand_ins is None:
            return play(self._own_envs)
        with stand_ins.protected_from(self._own_envs[0]):
            return play(self._own_envs[: 1 if stand_ins.shares_a_simulator else None])

    def row(self, protocol: Protocol, with_q_error: bool) -> dict[str, float]:
        """A row of eval.csv, apart from its step."""
        agent, task = self._agent, self.task
        score, average = (
            exact_score(agent, task, self._seed, protocol.max_steps)
            if protocol.exact
            else (self.episodes(protocol).score(), None)
        )
        row = score._asdict()
        if scores := score_range_of(task, protocol.max_steps):
            row["normalised_return"] = scores.normalise(score.mean_return)
        row |= per_step(task, score, average, protocol.max_steps)
        model = model_of(task) if with_q_error and has_values(agent) else None
        if model and not model.reward_decay and agent.gamma <= MAX_SOLVED_GAMMA:
            with evaluating(agent, self._seed), own_globals():
                row["q_error"] = model.q_error(agent)
        return {name: float(value) for name, value in row.items()}
