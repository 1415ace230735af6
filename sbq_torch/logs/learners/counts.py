"""A log as counts of distinct transitions, the values that they give, and a table's `Caution` from any such values."""

import math

import numpy as np

from sbq_torch.agents import early
from sbq_torch.agents.caution import Caution
from sbq_torch.agents.planning.kernel.cells import groups
from sbq_torch.agents.planning.outlook import LARGEST_GAMMA
from sbq_torch.agents.planning.state import LINK
from sbq_torch.agents.tabular.tables import Tables
from sbq_torch.tasks.model import FiniteModel

from ..habits import habits_of, luck, require_room, tally, tree_for
from ..rows import Log, distinct

_FOR_BINS = 100_000  # rows
_PRIOR_ROWS = 4  # that the noise of all pairs counts for, in the noise of one
_CREDIT = 12  # visits that every state is granted, so that the common actions are usable in all
_THIN_LOG = 100_000  # rows, up to which an action needs only one row in a state, logged or to be expected
_TIE_BREAK = 0.01


class Counts:
    """Tables have a row for each of the `states`. `links` are the distinct transitions, in the order of their pairs."""

    def __init__(self, agent: Tables, log: Log) -> None:
        self.factors, self.gamma = agent._binning.factors(log.obs[:_FOR_BINS]), min(agent.gamma, LARGEST_GAMMA)
        self.states, (rows, next_rows) = distinct(self.factors.digits(log.obs), self.factors.digits(log.next_obs))
        self.shape = len(self.states), agent.actions.count
        require_room(*self.shape)
        self.links, self.visits = self._links(log, rows, next_rows), tally(rows, log.actions, self.shape)
        self.forbidden = np.zeros(self.shape, bool)
        if log.next_masks.size:
            self.forbidden[next_rows[~log.terminated]] = ~log.next_masks[~log.terminated]
            self.forbidden &= self.visits == 0
        self._habits = habits_of(log, agent.actions, self.factors, by_state=True)
        cells = self._habits.find(self.factors.observations(self.states))
        self._shares, self.usable = self._habits.shares[cells], self._habits.supported[cells] & ~self.forbidden
        # A kernel could reach further, but too few held-out rows would then bear it out. A larger log can ask for more.
        wanted = math.sqrt(max(log.size / _THIN_LOG, 1.0))
        rows = np.maximum((self.visits.sum(axis=1, keepdims=True) + _CREDIT * wanted) * self._shares, self.visits)
        self.usable &= rows >= np.minimum(wanted, rows.max(axis=1, keepdims=True))
        self.usable |= ~self.forbidden & ~self.usable.any(axis=1, keepdims=True)

    def _links(self, log: Log, rows: np.ndarray, next_rows: np.ndarray) -> np.ndarray:
        keys = ((rows * self.shape[1] + log.actions) * self.shape[0] + next_rows) * 2 + log.terminated
        firsts, of_row = groups(keys)
        links = np.zeros(len(firsts), LINK)
        links["row"], links["action"], links["next_row"] = rows[firsts], log.actions[firsts], next_rows[firsts]
        links["ended"], links["count"] = log.terminated[firsts], np.bincount(of_row)
        excess = log.rewards - log.rewards[firsts][of_row]  # so that equal rewards show no rounding as noise
        means = np.bincount(of_row, excess) / links["count"]
        links["reward"] = log.rewards[firsts] + means
        links["squares"] = np.bincount(of_row, (excess - means[of_row]) ** 2)
        return links[np.argsort(keys[firsts])]

    def make_room(self, agent: Tables, steps: int) -> None:
        """The bins are settled, so the agent needs no early transitions to measure the task."""
        early.add_sample(agent, 1, 0)
        agent._start(self.factors)
        agent._reserve(len(self.states))
        agent._arrays["step_count"][0] = steps

    def fears(self, values: np.ndarray) -> np.ndarray:
        """By pair, how far luck may raise one row's reward plus its next state's value. A last row is for any other."""
        links, visits = self.links, np.pad(self.visits, ((0, 1), (0, 0)))
        pairs, repeats, rows = (links["row"], links["action"]), (visits - 1).clip(0), visits.clip(1)
        targets = links["reward"] + self.gamma * (1 - links["ended"]) * values[links["next_row"]]
        means = tally(*pairs, visits.shape, links["count"] * targets) / rows
        squares = tally(*pairs, visits.shape, links["squares"] + links["count"] * (targets - means[pairs]) ** 2)
        typical = (squares / rows).sum() / max((repeats / rows).sum(), 0.5)  # each pair counts alike
        if typical <= (1e-12 * np.abs(targets).max()) ** 2:
            return np.zeros(visits.shape)
        return luck(self.shape[1]) * np.sqrt((squares + _PRIOR_ROWS * typical) / (repeats + _PRIOR_ROWS))

    def _optimal_q(self, penalties: np.ndarray, unknown: float) -> np.ndarray:
        """A state that the log never leaves is worth `unknown`."""
        links, pairs = self.links, (self.links["row"], self.links["action"])
        is_lost = (self.visits.sum(axis=1)[links["next_row"]] == 0) & (links["ended"] == 0)
        return FiniteModel(
            self.states,
            np.full(len(self.states), 1 / len(self.states)),
            np.cumsum(np.append(0, tally(*pairs, self.shape))),
            links["count"] / self.visits[pairs],
            links["next_row"].copy(),
            links["reward"] - penalties[pairs] + is_lost * self.gamma * unknown,
            (links["ended"] > 0) | is_lost,
        ).optimal_q(self.gamma)

    def solve(self) -> Caution:
        """On the counts alone. Only a departure from a state's surest action lowers the values of earlier states."""
        links, tried, acted = self.links, self.visits > 0, self.visits.any(axis=1)
        ending = np.average(links["ended"], weights=links["count"])
        typical = np.average(links["reward"], weights=links["count"]) / (1 - self.gamma * (1 - ending))
        values = np.where(acted, self._optimal_q(np.zeros(self.shape), typical).max(axis=1), typical)
        values[~acted] = values.min()
        penalties = np.where(tried, self.fears(values)[:-1] / np.sqrt(self.visits.clip(1)), np.inf)
        least = np.where(acted, penalties.min(axis=1), 0.0)[:, None]
        q = np.where(tried, self._optimal_q(penalties - least, values.min()) - least, 0.0)
        if least.any():  # with noise, one row says nothing for an unusual action, and the usual one may have had none
            usual = np.arange(len(q)), np.where(self.usable, self._shares, -1).argmax(axis=1)
            q[usual] = np.where(tried[usual], q[usual], (q * self.visits).sum(axis=1) / self.visits.sum(axis=1).clip(1))
            tried = self.visits > 1
            tried[usual] = True
        return self.caution(q, tried, np.flatnonzero(acted))

    def caution(self, q: np.ndarray, trusted: np.ndarray, rows: np.ndarray) -> Caution:
        """These rows keep their `trusted` values, with the rest ranked below. A tree extends their choices."""
        q, trusted, states, visits = q[rows], trusted[rows], self.states[rows], self.visits[rows]
        overall, totals = _TIE_BREAK * self.visits.sum(axis=0) / self.visits.sum(), visits.sum(axis=1)
        gap = max(np.ptp(self.links["reward"]), 1e-3 * np.abs(q[trusted]).max()) or 1.0
        lowest = np.where(trusted, q, np.inf).min(axis=1, keepdims=True)
        q = np.where(trusted, q, lowest - gap * (2 - self._shares[rows] - overall))

        tree = tree_for(self.factors, states, q.argmax(axis=1), totals, q.shape[1])
        leaves, shape = tree.finder()(self.factors.observations(states)), (len(tree.nodes), q.shape[1])
        in_leaf = np.bincount(leaves, totals, shape[0]).clip(1)[:, None]
        liking = tally(leaves, q.argmax(axis=1), shape, totals) / in_leaf + overall
        level = np.bincount(leaves, totals * q.max(axis=1), shape[0])[:, None] / in_leaf
        elsewhere = level + gap * (liking - liking.max(axis=1, keepdims=True))
        return Caution(
            tree._replace(states=states),
            np.vstack([q, elsewhere]),
            self._habits.choices,
            visits,
            self._habits.whitening,
            True,
        )
