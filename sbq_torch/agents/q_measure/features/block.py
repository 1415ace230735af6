"""The latest transitions, which wait to be learned together, and are then dropped."""

from typing import Any, NamedTuple

import numpy as np

from sbq_torch.exploration import Policy, allows
from sbq_torch.jit import inline, outline

WAITING, DUE, LEARNED = range(3)


class Block(NamedTuple):
    obs: np.ndarray
    codes: np.ndarray  # of the actions, as vectors
    rewards: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    allowed: np.ndarray  # at next_obs
    follows: np.ndarray  # whether the transition carries on from its environment's last
    envs: np.ndarray


class Waiting(NamedTuple):
    block: Block
    counts: np.ndarray  # the rows WAITING, how many make learning DUE, and those LEARNED and dropped
    expected: np.ndarray  # per environment, the observation with which its episode carries on; NaN once it has ended
    tried: np.ndarray  # by finite action


def add_block(agent: Any, rows: int, due: int) -> None:
    axes, count = agent.axes.size, agent.actions.count
    shapes = [(axes,), (1 if count else agent.actions.axes.size,), (), (axes,), (), (count,), (), ()]
    for name, shape, kind in zip(Block._fields, shapes, [float] * 4 + [bool] * 3 + [np.int64], strict=True):
        agent.add_buffer(f"block_{name}", np.zeros((rows, *shape), kind))
    agent.add_buffer("block_counts", np.array([0, due, 0]))
    agent.add_buffer("expected", np.full(axes, np.nan), per_env=True)
    agent.add_buffer("actions_tried", np.zeros(count, bool))


def waiting_of(agent: Any) -> Waiting:
    arrays = agent._arrays
    block = Block._make(arrays[f"block_{name}"] for name in Block._fields)
    return Waiting(block, arrays["block_counts"], arrays["expected"], arrays["actions_tried"])


def rows_waiting(waiting: Waiting) -> Block:
    return Block._make(column[: waiting.counts[WAITING]] for column in waiting.block)


@inline
def next_row(waiting: Waiting) -> int:
    if not 0 <= waiting.counts[WAITING] < len(waiting.block.rewards):
        raise MemoryError("the transitions that were waiting have not been learned")
    return waiting.counts[WAITING]


@outline
def add(waiting: Waiting, policy: Policy, obs: np.ndarray, reward: float, next_obs: np.ndarray, ended: bool) -> bool:
    """Add all of a transition but its action. Return False if learning is due."""
    block, row, env, follows = waiting.block, next_row(waiting), policy.env_index[0], True
    for axis in range(len(obs)):
        follows &= obs[axis] == waiting.expected[env, axis]  # the rows given to `fit` need not be one trajectory
        block.obs[row, axis], block.next_obs[row, axis] = obs[axis], next_obs[axis]
        waiting.expected[env, axis] = np.nan if ended else next_obs[axis]
    for action in range(len(policy.values)):
        block.allowed[row, action] = ended or allows(policy, action)
    block.rewards[row], block.terminated[row], block.follows[row], block.envs[row] = reward, ended, follows, env
    waiting.counts[WAITING] += 1
    return waiting.counts[WAITING] < waiting.counts[DUE]


def candidates(agent: Any, allowed: np.ndarray) -> np.ndarray:
    """The actions to bootstrap from: those allowed, and among them those ever tried, if there are any."""
    both = allowed & agent._arrays["actions_tried"]
    return np.where(both.any(axis=1, keepdims=True), both, allowed)
