"""Default bins come from the data wherever the bounds say little."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import SEEDS, TABULAR, assert_same_state, build, random_transitions
from test_agents import learned, make

from sbq_torch import SBQ, QLearning, TabularAgent, Trainer, evaluate, load


class Heater(gymnasium.Env):
    """The reading lies within 10 units of `middle`, and the heater should be on below it."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, middle=20.0, unit=1.0):
        self.observation_space, self.middle, self.unit = space, middle, unit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.reading = np.array(
            [self.middle + self.unit * self.np_random.uniform(-10, 10)], self.observation_space.dtype
        )
        return self.reading, {}

    def step(self, action):
        reward = float(action == (self.reading[0] < self.middle))
        return self.reset()[0], reward, True, False, {}


class ByHand(TabularAgent):
    def update(self, obs, action, reward, next_obs, terminated):
        row = self.row(obs)
        self.tables.q[row, action] += self.visit(row, action) * (reward - self.tables.q[row, action])


LOOSE = {
    "infinite": (spaces.Box(-np.inf, np.inf), 5000.0, 1.0),
    "tiny": (spaces.Box(0, np.inf), 2e-5, 1e-6),
    "wide": (spaces.Box(0, 100), 23.0, 1.0),
    "wrong": (spaces.Box(-1, 1), 40.0, 1.0),
    "the dtype's": (spaces.Box(-(2**31), 2**31 - 1, (1,), np.int32), -70.0, 1.0),
    "counts": (spaces.Box(0, np.inf, (1,), np.int64), 3e6, 1e3),
}


@pytest.mark.parametrize("bounds", LOOSE)
@pytest.mark.parametrize("cls", [*TABULAR, ByHand])
def test_default_bins_follow_the_data(cls, bounds, tmp_path):
    def trainer(folder=None):
        env = Heater(*LOOSE[bounds])
        return Trainer(build(cls, env, SEEDS[0], epsilon=1), env, folder, SEEDS[0], eval_episodes=1)

    whole = trainer().train(700)
    assert evaluate(whole.agent, whole.env, 200).returns.mean() > 0.9 and whole.agent.visits.sum() == 700
    trainer(tmp_path).train(100)
    trainer(tmp_path).train(600)
    assert_same_state(load(tmp_path), whole.agent)


def test_bins_keep_their_resolution_where_the_states_spread_later():
    rng = np.random.default_rng(0)
    obs = rng.uniform(-1, 1, (6000, 1)) * np.where(np.arange(6000) < 600, 1e-3, 1)[:, None]
    agent = QLearning(spaces.Box(-np.inf, np.inf), spaces.Discrete(1)).fit(obs, [0] * 6000, obs, obs, [True] * 6000)
    assert np.abs(agent(obs).numpy() - obs).max() < 0.2


def test_bounds_that_the_data_fills_and_bins_that_were_asked_for_are_kept():
    columns = random_transitions(spaces.Box(0, 1), 3, 600)
    assert make(QLearning, spaces.Box(0, 1)).fit(*columns).table().observations.min() == pytest.approx(0.05)
    assert make(QLearning, spaces.Box(0, 100), bins=10).fit(*columns).table().observations.tolist() == [[5]]


@pytest.mark.parametrize("metric", ["manhattan", "euclidean", lambda x, y: np.abs(x - y).sum()])
def test_a_metric_in_the_observations_units_survives_new_bins(metric):
    space = spaces.Box(-np.inf, np.inf, (2 if callable(metric) else 4,))
    assert len(learned(SBQ, space, 40, metric=metric).seen) > 20


@pytest.mark.parametrize("base", TABULAR)
def test_a_subclass_learns_each_transition_once_and_keeps_its_rows(base):
    class Counting(base):
        def __init__(self, *spaces, **settings):
            super().__init__(*spaces, **settings)
            self.add_table("own")
            self.rows = []

        def update(self, obs, action, reward, next_obs, terminated, weight):
            self.rows.append(self.row(obs))
            self.tables.own[self.rows[-1], action] += weight
            super().update(obs, action, reward, next_obs, terminated)

    space = spaces.Box(-np.inf, np.inf, (2,))
    agent, (obs, actions, *_) = make(Counting, space), random_transitions(space, 3, 900)
    for x, action in zip(5000 + np.array(obs), actions, strict=True):
        agent.update(x, action, float(x[0] > 5000), x, True, 2.0)
    assert (
        agent.own.sum(dim=1)[: len(agent.seen)].tolist()
        == (2 * np.bincount(agent.rows, minlength=len(agent.seen))).tolist()
    )
    observations, values, visits, _ = agent.table()
    assert np.mean(((values > 0.5).numpy() == (observations[:, :1] > 5000))[visits > 2]) > 0.8


@pytest.mark.parametrize("kind", ["a code for no reading", "still at first"])
def test_awkward_data_is_told_apart_too(kind):
    rng = np.random.default_rng(0)
    shares = rng.random((5000, 1)) * (kind != "still at first" or np.arange(5000)[:, None] > 1200)
    obs = np.where(rng.random((5000, 1)) < 0.05 * (kind != "still at first"), 1000, 0.005 * shares)
    agent = QLearning(spaces.Box(0, 1000), spaces.Discrete(1)).fit(obs, [0] * 5000, shares, obs, [True] * 5000)
    assert np.abs(agent(obs).numpy() - shares)[obs < 1000].max() < 0.2
