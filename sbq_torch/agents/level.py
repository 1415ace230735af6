"""Values measured from a level that comes from the data, so that the level and unit of rewards do not matter.

With Q = rate / (1 - gamma) + stored value, a rule for the stored values sees each reward less `rate`. So nothing
depends on a constant added to all rewards, until an episode terminates and shows where 0 is. The early transitions
decide between two ways to set the rate:

- On a noisy task it is learned from the TD errors (reward centring; Naik, Wan, Tomar and Sutton 2024).
- On a steady one it is a little above the best reward. Whatever has been tried then looks worse than what has not,
  which drives the search for a goal. Once an episode terminates, values start from 0.
"""

from typing import Any, NamedTuple

import numpy as np

from sbq_torch.jit import inline, record_type

from .early import Early

LEVEL = record_type(
    "rate "
    "curiosity "  # taken from each reward of a steady task, so that there is a drive even where all are the same
    "margin "  # of a steady task's rate above its best reward, with the curiosity; 0 once an episode has terminated
    "noisy "
    "steers "  # 1 if a noisy task's moves are mostly up to the agent, so that it may have a goal to search for
    "sparse "  # 1 if a steady task's usual reward is 0
    "evidence "  # the steps on which a noisy task's rate rests
    "unit "  # the size of the first centred reward that was not 0
    "ended"  # 1 from a first termination until `end_search`
)
CURIOSITY = 2.0**-332  # too small to outweigh any difference between rewards, whatever their unit
_NEGLIGIBLE = 1e40  # curiosities
_LONG = 1e6  # steps, in place of a horizon
_MARGIN = 0.1  # of the range of rewards. It must outweigh the errors that a broadcast of them leaves
_USUAL = 0.6  # the share of steps that makes a reward the usual one
_STEERED, _CERTAIN = 0.5, 0.9  # the shares of repeats that lead to the same state, and have the same reward too
_FEWEST_STEPS, _FEWEST_REPEATS = 64, 5  # from which noise is judged


def _row(**fields: float) -> np.ndarray:
    return np.array([[fields.get(name, 0.0) for name in LEVEL.names or ()]])


def steady_level(best: float = 0.0, spread: float = 0.0, has_ended: bool = False, sparse: bool = False) -> np.ndarray:
    if has_ended:
        return _row(curiosity=CURIOSITY, sparse=sparse)
    return _row(rate=best + _MARGIN * spread, curiosity=CURIOSITY, margin=_MARGIN * spread + CURIOSITY, sparse=sparse)


def level_for(sample: Early, states: np.ndarray, reached: np.ndarray, gamma: float, can_search: bool) -> np.ndarray:
    """The level that suits the early transitions, given their states as the agent tells them apart."""
    rewards, ended, pairs = sample.rewards, sample.terminated, np.hstack([states, sample.actions])
    kinds, counts = np.unique(rewards, return_counts=True)
    seeks_goal = counts.max() >= _USUAL * len(rewards) and (ended.any() or counts.argmax() == len(kinds) - 1)
    steers = _share_repeated(pairs[~ended], reached[~ended]) >= _STEERED
    is_certain = _share_repeated(pairs, np.column_stack([rewards, reached])) >= _CERTAIN
    if len(rewards) < _FEWEST_STEPS or seeks_goal or is_certain or (steers and (ended.any() or not can_search)):
        return steady_level(rewards.max(), np.ptp(rewards), bool(ended.any()), (rewards == 0).mean() >= _USUAL)
    evidence = np.where(ended, horizon(gamma), 1.0).sum()
    return _row(rate=rewards.sum() / evidence if gamma < 1 else 0.0, noisy=1.0, steers=steers, evidence=evidence)


def _share_repeated(pairs: np.ndarray, outcomes: np.ndarray) -> float:
    """Of the pairs that were met again, the share that had the same outcome as the time before."""
    order = np.lexsort(pairs.T)
    again = (pairs[order[1:]] == pairs[order[:-1]]).all(axis=1)
    same = (outcomes[order[1:]] == outcomes[order[:-1]]).all(axis=1)[again]
    return float(same.mean()) if len(same) >= _FEWEST_REPEATS else 0.0


def level_of(agent: Any) -> np.ndarray:
    """One record for compiled code: the agent's buffer, or a level of 0 if that is empty."""
    stored = agent._arrays["centring"]
    return (stored if len(stored) else _row()).view(LEVEL)[:, 0]


def value_of_level(agent: Any) -> float:
    """The value from which an agent's stored ones are measured."""
    agent._follow_buffers()
    return float(level_of(agent)[0].rate * horizon(agent.gamma))


def calls_for_restart(found: np.ndarray, agent: Any) -> bool:
    """Whether the agent has learned from another level than the one found."""
    new, old = found.view(LEVEL)[0, 0], level_of(agent)[0]
    return bool(new.noisy or old.noisy or any(new[name] != old[name] for name in ("rate", "margin", "sparse")))


class Lift(NamedTuple):
    """What keeps a steady task's stored values in step when its first episode terminates, and the level goes to 0.

    They become what a start from 0 would have given: near 0 where little has been learned, and true where much has.
    """

    rate: float  # that was taken from each reward
    margin: float
    horizon: float

    def charge(self, stored: np.ndarray, weights: Any = 1.0) -> None:
        """Where each step was charged only curiosity, charge its cost. Elsewhere, too little is merely optimistic."""
        if self.rate < 0 and self.margin == CURIOSITY:
            stored[np.abs(stored) < _NEGLIGIBLE * CURIOSITY * weights] *= -self.rate / CURIOSITY

    def credit(self, stored: np.ndarray, weights: Any = 1.0) -> None:
        """A level above 0 goes into each value, as far as the margin shows that it has been learned."""
        if self.rate > 0:
            stored += self.rate * np.minimum(np.abs(stored) / self.margin, self.horizon * weights)


def end_search(agent: Any) -> Lift | None:
    """After a first termination, move a steady task's level to 0."""
    record = level_of(agent)[0]
    if not record.ended:
        return None
    lift = Lift(float(record.rate) * (agent.gamma < 1), float(record.margin), horizon(agent.gamma))
    record.rate, record.margin, record.ended = record.rate * record.noisy, 0.0, 0.0
    return lift


@inline
def horizon(gamma: float) -> float:
    """The value of a reward of 1 for ever. Without a discount there is no such value, and no level."""
    return 1.0 / (1.0 - gamma) if gamma < 1.0 else 0.0


@inline
def centred(level: np.ndarray, gamma: float, reward: float, terminated: bool) -> float:
    """The reward that a rule for the stored values should see, with the curiosity taken from it."""
    record = level[0]
    if not terminated:
        return reward - record.rate * (gamma < 1.0) - record.curiosity
    if record.margin:
        record.ended = 1.0
        if record.rate < 0.0 and record.margin == CURIOSITY and gamma < 1.0:
            return reward * CURIOSITY / -record.rate  # which `Lift.charge` is about to undo
    else:
        reward -= record.rate * horizon(gamma)
    return reward - record.curiosity * (horizon(gamma) or _LONG)  # or ending for nothing would be a way out


@inline
def learn_level(level: np.ndarray, gamma: float, error: float, terminated: bool) -> float:
    """Move the level so that the TD errors so far average 0. Return what that leaves of this one."""
    record, weight = level[0], horizon(gamma) if terminated else 1.0
    if gamma == 1.0:
        return error
    record.evidence += weight
    record.rate += error / record.evidence
    return error * (1.0 - weight / record.evidence)


@inline
def without_curiosity(level: np.ndarray, amount: float) -> float:
    return 0.0 if abs(amount) < _NEGLIGIBLE * level[0].curiosity else amount


@inline
def with_level(level: np.ndarray, gamma: float, stored: float) -> float:
    """The value that a stored one stands for."""
    return level[0].rate * horizon(gamma) + without_curiosity(level, stored)


@inline
def in_units(level: np.ndarray, reward: float) -> float:
    """A centred reward, as a multiple of the first that was not 0."""
    if not level[0].unit:
        level[0].unit = abs(reward)
    return reward / level[0].unit if reward else 0.0
