"""SBQ and Q-learning against the paper, written out slowly."""

import collections
import math
import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import SEEDS, TABULAR, all_states, build, random_mdp, random_transitions
from hypothesis import given
from hypothesis import strategies as st

import sbq_envs
from sbq_torch import SBQ, DivergenceError, InputError, Metric, QLearning, Trainer, evaluate
from sbq_torch.agents.sbq import neighbours

SIZES, ACTIONS = (3, 4, 5), spaces.Discrete(3)
SPACE, STATES = spaces.MultiDiscrete(SIZES), all_states(SIZES)
SETTINGS = dict(gamma=0.9, alpha=0.3, kernel_alpha=0.05, kernel_decay=0.7, radius=2, beta0=0.8, beta_power=0.6)


def algorithm_1(
    columns, states, distance, normalize, *, gamma, alpha, kernel_alpha, kernel_decay, radius, beta0, beta_power
):
    qg, qk, n = (collections.defaultdict(float) for _ in range(3))

    def q(s, a):
        return qg[s, a] + beta0 / (1 + n[s, a]) ** beta_power * qk[s, a]

    for s, a, r, s2, terminated in zip(*columns, strict=True):
        s, s2 = tuple(s), tuple(s2)
        n[s, a] += 1
        delta = r + (0 if terminated else gamma * max(q(s2, b) for b in range(3))) - q(s, a)
        qg[s, a] += alpha * delta
        distances = {tuple(x): distance(np.array(s), x) for x in states}
        weights = {x: math.exp(-kernel_decay * d) for x, d in distances.items() if d <= radius}
        for x, weight in weights.items():
            qk[x, a] += kernel_alpha * weight / (sum(weights.values()) if normalize else 1) * delta
    return [[q(tuple(s), a) for a in range(3)] for s in states]


def hamming(x, y):
    return (x != y).sum()


def chebyshev(x, y):
    return np.abs(x - y).max()


RING = [[min(abs(a - b), 5 - abs(a - b)) for a in range(5)] for b in range(5)]
METRICS = {
    "hamming": ("hamming", hamming),
    "manhattan": ("manhattan", lambda x, y: np.abs(x - y).sum()),
    "euclidean": ("euclidean", lambda x, y: math.dist(x, y)),
    "weights": (Metric("manhattan", (0, 0.7, math.inf)), lambda x, y: 0.7 * abs(x - y)[1] + (99 * (x != y))[2]),
    "table": (Metric("hamming", tables=(None, None, RING)), lambda x, y: hamming(x[:2], y[:2]) + RING[x[2]][y[2]]),
    "function": (chebyshev, chebyshev),
}


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("name", METRICS)
@pytest.mark.parametrize("count", [12, 250])  # the first leaves most states unseen
def test_matches_algorithm_1(name, normalize, count):
    metric, distance = METRICS[name]
    columns = random_transitions(SPACE, 3, count)
    agent = SBQ(SPACE, ACTIONS, metric=metric, normalize=normalize, initial_value=0, **SETTINGS)
    for row in zip(*columns, strict=True):
        agent.update(*row)
    np.testing.assert_allclose(agent(STATES), algorithm_1(columns, STATES, distance, normalize, **SETTINGS), 0, 1e-9)


def test_excluded_states_take_no_share():
    states = STATES[(STATES[:, 0] != 1) & ((STATES[:, 1] != 2) | (STATES[:, 0] != 0))]
    _, actions, rewards, _, ended = random_transitions(SPACE, 3, 100)
    obs, next_obs = np.random.default_rng(0).choice(states, (2, 100))
    columns = obs, actions, rewards, next_obs, ended
    metric = Metric("hamming", excluded=[(1, -1, -1), (0, 2, -1)])
    agent = SBQ(SPACE, ACTIONS, metric=metric, initial_value=0, **SETTINGS).fit(*columns)
    np.testing.assert_allclose(agent(states), algorithm_1(columns, states, hamming, True, **SETTINGS), 0, 1e-9)


def test_euclidean_distance_on_a_box_is_between_bin_centres():
    box = spaces.Box(0.0, 8.0, (1,))
    agent = SBQ(box, ACTIONS, bins=[[1, 4]], metric="euclidean", radius=3, kernel_alpha=1, normalize=False)
    agent.update([0.2], 0, 1.0, [0.2], True)
    np.testing.assert_allclose(agent([[3.9], [4.0]])[:, 0], [math.exp(-2), 0])  # centres 0.5, 2.5 and 6


def test_q_learning_by_hand():
    agent = QLearning(spaces.Discrete(2), spaces.Discrete(2), alpha=0.5, gamma=0.5, initial_value=4)
    agent.update(0, 1, 1.0, 1, False)
    agent.update(1, 0, 2.0, 0, True)
    assert agent([0, 1]).tolist() == [[4, 3.5], [3, 4]]


def test_without_beta_it_is_q_learning():
    env = sbq_envs.make("dna-promoter")
    agents = build(SBQ, env, beta0=0), build(QLearning, env)
    values = [Trainer(agent, env).train(20_000).agent(all_states([4] * 6)) for agent in agents]
    assert torch.equal(*values) and values[0].max() > 0


@given(st.integers(0, 1000), st.floats(0.05, 1), st.floats(0, 2), st.integers(0, 3))
def test_with_constant_steps_the_kernel_table_is_the_smoothed_global_one(seed, alpha, decay, radius):
    agent = SBQ(SPACE, ACTIONS, alpha=alpha, kernel_alpha=0.01, kernel_decay=decay, radius=radius, normalize=False)
    agent.fit(*random_transitions(SPACE, 3, 60, seed))
    seen = agent.seen.numpy()
    distances = (seen[:, None] != seen).sum(axis=-1)
    expected = 0.01 / alpha * (np.exp(-decay * distances) * (distances <= radius)) @ agent.q[: len(seen)].numpy()
    np.testing.assert_allclose(agent.kernel_q[: len(seen)], expected, 0, 1e-9)


def test_results_do_not_depend_on_the_neighbour_cache(monkeypatch):
    columns = random_transitions(SPACE, 3, 2000)
    roomy = SBQ(SPACE, ACTIONS).fit(*columns)
    monkeypatch.setattr(neighbours, "_POOL_ENTRIES", 50)
    assert torch.equal(SBQ(SPACE, ACTIONS).fit(*columns)(STATES), roomy(STATES))


@pytest.mark.parametrize("cls", TABULAR)
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-3, 1), (1e3, 1), (-1e-3, 1), (-1e3, 1)])
def test_defaults_approach_the_optimal_values_at_any_reward_scale(cls, scale, offset):
    env = random_mdp(scale, offset)
    model, agent = env.finite_model(), build(cls, env)
    trainer, errors = Trainer(agent, env), []
    for steps in (2_000, 18_000, 580_000):
        trainer.train(steps)
        errors.append(model.q_error(agent))
        assert agent(model.observations).abs().max() <= np.abs(model.reward).max() / (1 - agent.gamma)
    assert errors[-1] < errors[0] / 2 and errors[-1] < 0.1 * np.abs(model.optimal_q(agent.gamma)).mean()


def test_defaults_solve_dna_in_ten_thousand_steps():
    env = sbq_envs.make("dna-promoter")
    agents = [Trainer(build(SBQ, env, seed), env, seed=seed).train(10_000).agent for seed in SEEDS]
    assert np.mean([evaluate(agent, env).returns.mean() for agent in agents]) >= 0.9


@pytest.mark.parametrize("cls", TABULAR)
@pytest.mark.parametrize("space", [spaces.MultiBinary(64), spaces.MultiDiscrete([10] * 20), spaces.Discrete(2**40)])
@pytest.mark.filterwarnings("ignore:.*no known structure")
def test_memory_follows_the_states_seen(cls, space):
    obs, actions, rewards, next_obs, _ = random_transitions(space, 3, 5000)
    agent = cls(space, ACTIONS, initial_value=0).fit(obs, actions, rewards, next_obs, np.ones(5000, dtype=bool))
    for learner in (agent, cls(space, ACTIONS).fit(obs, actions, rewards, next_obs, np.zeros(5000, dtype=bool))):
        assert sum(buffer.nbytes for buffer in learner.buffers()) < 30e6
    np.testing.assert_allclose(agent(obs)[range(5000), actions], rewards, rtol=0.06, atol=1e-9)


def test_an_unseen_neighbour_in_a_huge_space_hears_the_broadcast():
    agent, state = SBQ(spaces.MultiBinary(64), ACTIONS), np.zeros(64, dtype=np.int8)
    agent.update(state, 1, 1.0, state, True)
    share = 0.1 / (1 + 64 / math.e + math.comb(64, 2) / math.e**2)
    np.testing.assert_allclose(agent(np.tri(3, 64))[:, 1], [share / math.e, share / math.e**2, 0])


def test_a_bare_discrete_space_broadcasts_nowhere_and_says_so_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        agent, _ = (SBQ(spaces.Discrete(100), ACTIONS) for _ in range(2))
    agent.update(9, 0, 1.0, 4, True)
    assert len(caught) == 1 and "broadcasts nowhere" in str(caught[0].message)
    assert agent(np.arange(100)).nonzero().tolist() == [[9, 0]]


def test_raw_weights_that_diverge_stop_the_run():
    env = sbq_envs.make("dna-promoter")
    with pytest.raises(DivergenceError, match="lower kernel_alpha"):
        Trainer(build(SBQ, env, normalize=False, kernel_alpha=3), env).train(200_000)


@pytest.mark.parametrize(
    ("space", "metric", "message"),
    [
        (SPACE, "haming", "did you mean 'hamming'"),
        (SPACE, Metric(weights=[1, 2]), "one per axis"),
        (SPACE, Metric(weights=[1, -1, 1]), "weights of 0 or more"),
        (SPACE, Metric(tables=[None, None, [[0, 1], [1, 0]]]), "factor 2 needs shape"),
        (SPACE, Metric(excluded=[(1, -1, -1), (-1, 1, -1)]), "pattern 1 overlaps"),
        (SPACE, lambda x, y: max(x[0] - y[0], 0), "symmetric"),
        (spaces.MultiBinary(64), hamming, "allows 4,096 states"),
        (spaces.MultiDiscrete([10**6, 2]), "hamming", "too large at factor 0"),
        (spaces.MultiBinary(40), Metric(weights=np.linspace(0.1, 0.5, 40) ** 0.9), "distinct distances"),
    ],
)
def test_a_bad_metric_is_refused(space, metric, message):
    with pytest.raises(InputError, match=message):
        SBQ(space, ACTIONS, metric=metric)
