"""What the unknown is taken to be worth. It follows from the rewards seen, so it needs no tuning."""

from typing import Any

import numpy as np

from sbq_torch.agents import health

from .state import HOPEFUL, SOBER, State, links_of

LARGEST_GAMMA = 0.9999  # without any discount, waiting for ever is as good as arriving
_PREDICTABLE = 0.75  # the chance that two tries of a pair agree
_SEEKING_HOPE = 30  # enough that a small doubt outweighs the cost of finding out
_PROMISING = 0.05  # of the way from the worst prospect to the best


def is_flat(links: Any) -> bool:
    """Whether most transitions pay the same."""
    return bool(2 * np.count_nonzero(links["reward"] == np.median(links["reward"])) > len(links))


def _is_seeking(links: Any, agreement: float) -> bool:
    """Whether the best rewards may be hidden, as a goal is. If they are spread over a noisy task, they show a slope."""
    return bool(links["ended"].any() or agreement > _PREDICTABLE or is_flat(links))


def set_outlook(agent: State, optimism: float, agreement: float) -> None:
    outlook, links, horizon = agent.outlook[0], links_of(agent), 1 / (1 - agent.gamma)
    rewards, ended, spread = links["reward"], links["ended"] > 0, np.sqrt(links["squares"] / links["count"])
    outlook.lowest_reward, outlook.highest_reward = (rewards - 3 * spread).min(), (rewards + 3 * spread).max()
    prospects = np.where(ended, rewards, rewards * horizon)  # of ending so, or of going on like this for ever
    best, typical = prospects.max(), np.inf
    if not ended.all():
        typical = np.quantile(prospects[~ended], 0.5, weights=links["count"][~ended], method="inverted_cdf")

    outlook.agreement = agreement
    outlook.seeking = _is_seeking(links, agreement)
    scale = np.ptp(prospects) if outlook.seeking else max(best - typical, np.ptp(rewards) * horizon**0.5)
    outlook.scale = scale = scale or abs(best) or 1.0
    if ended.any():
        worst = min(typical, prospects[ended].min())
    else:
        known = agent.table.values[links["row"], SOBER].min() if agent.schedule[0].plans else np.inf
        worst = max(min(typical, known), prospects.min())
    outlook.unknown[SOBER], outlook.floor = worst - 1e-3 * scale, prospects.min() - 1e-3 * scale
    outlook.unknown[HOPEFUL] = best + optimism * scale * (_SEEKING_HOPE if outlook.seeking else 1)
    outlook.promising = worst + _PROMISING * (best - worst) if ended.any() and best > worst + 1e-3 * scale else np.inf
    outlook.noise = 0.0 if outlook.seeking else optimism * health.mean_error(agent.table.health, agent.policy.steps[0])
