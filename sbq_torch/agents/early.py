"""An agent's first transitions, kept while it measures its task.

Each time their number doubles, the agent looks at them. If they call for other bins, bandwidth or level, it starts
afresh and learns from them again. After the last look they are dropped.
"""

from typing import Any, NamedTuple

import numpy as np

from sbq_torch.exploration import Policy, allows
from sbq_torch.jit import inline, outline

STEPS = 512


class Early(NamedTuple):
    """By step. There are no rows if no sample is being taken."""

    obs: np.ndarray
    actions: np.ndarray  # which the agent's own rule writes, in any form
    rewards: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    forbidden: np.ndarray  # at next_obs
    env_index: np.ndarray


def add_sample(agent: Any, action_size: int, rows: int) -> None:
    vectors, flags = (agent.axes.size, float), (None, bool)
    kinds = (vectors, (action_size, float), (None, float), vectors, flags, (agent.actions.count, bool))
    for name, (width, dtype) in zip(Early._fields, (*kinds, (None, np.int64)), strict=True):
        agent._add_optional_buffer(f"early_{name}", np.zeros((rows,) if width is None else (rows, width), dtype))


def sample_of(agent: Any) -> Early:
    return Early(*(agent._arrays[f"early_{name}"] for name in Early._fields))


def taken_so_far(agent: Any) -> Early:
    return Early(*(column[: agent.steps] for column in sample_of(agent)))


@inline
def is_sampling(early: Early, policy: Policy) -> bool:
    return policy.steps[0] < len(early.rewards)


@outline
def keep(early: Early, policy: Policy, obs: np.ndarray, reward: float, next_obs: np.ndarray, terminated: bool) -> bool:
    """Keep the transition being learned, all but its action. Return False if it is time for a look."""
    step = policy.steps[0]
    for axis in range(len(obs)):
        early.obs[step, axis], early.next_obs[step, axis] = obs[axis], next_obs[axis]
    for action in range(len(policy.values)):
        early.forbidden[step, action] = not (terminated or allows(policy, action))
    early.rewards[step], early.terminated[step], early.env_index[step] = reward, terminated, policy.env_index[0]
    return step & (step + 1) != 0


def observations_to_review(agent: Any) -> np.ndarray | None:
    """The observations so far, if it is time for a look."""
    steps, early = agent.steps, sample_of(agent)
    if 0 < steps <= len(early.rewards) and steps & (steps - 1) == 0:
        return np.vstack([early.obs[:steps], early.next_obs[:steps]])
    return None


def learn_again(agent: Any, codes: np.ndarray) -> None:
    """Give the sample to the rules of an agent that has just started afresh."""
    steps, present, early = agent.steps, agent.env_index, sample_of(agent)
    masked = early.forbidden.any()
    add_sample(agent, early.actions.shape[1], 0)  # so that nothing is sampled twice
    agent._arrays["step_count"][0] = 0
    for row in range(steps):
        agent.env_index, terminated, binding = int(early.env_index[row]), bool(early.terminated[row]), agent._bound()
        binding.obs[:], binding.next_obs[:] = early.obs[row], early.next_obs[row]
        if not binding.learn(codes[row], early.rewards[row], terminated, ~early.forbidden[row] if masked else None):
            agent.attend()
        later = row + 1 + np.flatnonzero(early.env_index[row + 1 : steps] == early.env_index[row])[:1]
        if row < steps - 1 and (terminated or (early.obs[later] != early.next_obs[row]).any()):
            agent._bound().end_episode(terminated)
    agent.env_index = present
    for name, column in early._asdict().items():
        agent._hold(f"early_{name}", column)


def drop_if_complete(agent: Any) -> None:
    early = sample_of(agent)
    if 0 < len(early.rewards) <= agent.steps:
        add_sample(agent, early.actions.shape[1], 0)
