"""Q-measure-learning against the paper's recursion, written out slowly."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import SEEDS, build, random_transitions

import sbq_envs
from sbq_torch import InputError, QMeasure, Trainer, evaluate
from sbq_torch.agents import frozen
from sbq_torch.agents.q_measure import lattice

TWO = spaces.Discrete(2)
PAPER = (lambda n: n**-0.9, lambda n: 1 / (n + 1))
EXACT = {"store": "exact", "n_steps": 1, "initial_value": 0.0, "gamma": 0.9}


def box(axes, bound=1.0):
    return spaces.Box(-bound, bound, (axes,), np.float64)


def gaussian(sigma):
    return lambda x, y: np.exp(-0.5 * (((x - y) / sigma) ** 2).sum(axis=-1))


def recursion(columns, kernel, steps=None, actions=2, between=np.equal, gamma=0.9):
    """Returns q(x, a), mu and nu. Without `steps`, they are tied."""
    states, taken, u, w = np.array(columns[0], dtype=float).reshape(len(columns[0]), -1), columns[1], [], []

    def q(x, a):
        k = kernel(np.ravel(x), states[: len(u)]) * between(taken[: len(u)], a)
        return k[: len(w)] @ w / (k @ u) if k.any() else 0.0

    for n, (_, _, reward, next_obs, terminated) in enumerate(zip(*columns, strict=True)):
        c = 1 / (1 - gamma)
        alpha, beta = (steps[0](n + 1), steps[1](n) if n else 1) if steps else (c / (n + c),) * 2
        if steps:
            u = [(1 - beta) * weight for weight in u] + [beta]
        target = reward + (0 if terminated else gamma * max(q(next_obs, a) for a in range(actions)))
        w = [(1 - alpha) * weight for weight in w] + [alpha * target]
        if not steps:
            u = [(1 - beta) * weight for weight in u] + [beta]
    return q, u, w


def table(q, queries, actions=2):
    return [[q(x, a) for a in range(actions)] for x in queries]


@pytest.mark.parametrize(
    ("setting", "steps"),
    [("paper", PAPER), ("tied", None), (PAPER, PAPER), ((0.6, 0.5), (lambda n: 0.6, lambda n: 0.5))],
    ids=["paper", "tied", "functions", "constants that force rescaling"],
)
def test_the_exact_store_matches_the_recursion(setting, steps):
    columns = random_transitions(box(2), 2, 400)
    agent = QMeasure(box(2), TWO, bandwidth=[0.3, 0.5], step_sizes=setting, **EXACT)
    for row in zip(*columns, strict=True):
        agent.update(*row)
    q, u, w = recursion(columns, gaussian([0.3, 0.5]), steps)
    queries = torch.tensor(np.array(columns[3][:30]))
    for values in (agent(queries), agent(queries.clone().requires_grad_()).detach()):  # compiled, then torch
        np.testing.assert_allclose(values, table(q, queries.numpy()), 1e-9, 1e-9)
    measures = agent.measures()
    np.testing.assert_allclose(measures.states, columns[0])
    np.testing.assert_allclose(np.stack([measures.mu, measures.nu]), [u, w], 1e-9, 1e-12)


def test_step_size_functions_carry_on_past_a_block():
    columns = random_transitions(box(1), 2, 2500)
    named, given = (QMeasure(box(1), TWO, bandwidth=0.2, step_sizes=steps).fit(*columns) for steps in ("paper", PAPER))
    np.testing.assert_allclose(named(columns[0]), given(columns[0]), 0, 1e-9)


def test_a_users_kernel_matches_the_recursion():
    columns = random_transitions(box(3), 2, 100)
    agent = QMeasure(box(3), TWO, kernel=lambda x, y: 1 / (1 + torch.cdist(x, y, p=1)), sharpen=0, **EXACT).fit(
        *columns
    )
    q = recursion(columns, lambda x, y: 1 / (1 + np.abs(x - y).sum(axis=-1)))[0]
    np.testing.assert_allclose(agent(columns[3][:9]), table(q, columns[3][:9]), 0, 1e-9)


def test_repeated_atoms_merge_exactly():
    columns = random_transitions(spaces.Discrete(6), 2, 300)
    agent = QMeasure(spaces.Discrete(6), TWO, bandwidth=1.0, step_sizes="paper", **EXACT).fit(*columns)
    assert len(agent.measures().mu) == 12
    np.testing.assert_allclose(agent(range(6)), table(recursion(columns, gaussian(1), PAPER)[0], range(6)), 0, 1e-9)


def test_ordered_actions_share_a_kernel():
    columns = random_transitions(box(1), 4, 200)
    agent = QMeasure(box(1), spaces.Discrete(4), bandwidth=0.3, action_bandwidth=1.0, **EXACT).fit(*columns)
    q = recursion(columns, gaussian(0.3), actions=4, between=lambda a, b: np.exp(-0.5 * (a - b) ** 2))[0]
    np.testing.assert_allclose(agent(columns[3][:9]), table(q, columns[3][:9], 4), 0, 1e-9)


@pytest.mark.parametrize(("axes", "tolerance"), [(1, 1e-5), (2, 1e-3), (3, 0.02), (4, 0.1)])
@pytest.mark.parametrize("step_sizes", ["paper", "tied"])
def test_the_lattice_is_close_to_the_exact_store(axes, tolerance, step_sizes):
    """The tolerances are those stated in docs/q-measure.md, for rewards of unit variance."""
    columns = random_transitions(box(axes), 2, 3000)
    values = [
        QMeasure(box(axes, np.inf), TWO, bandwidth=0.1 * axes, gamma=0.75, step_sizes=step_sizes, store=store).fit(
            *columns
        )(columns[3][:200])
        for store in ("lattice", "exact")
    ]
    assert (values[0] - values[1]).abs().max() < tolerance


def test_the_lattices_measures_have_the_right_mass():
    columns = random_transitions(box(2), 2, 300)
    ours, exact = (QMeasure(box(2), TWO, bandwidth=0.3, store=s).fit(*columns).measures() for s in ("lattice", "exact"))
    assert float(ours.mu.sum()) == pytest.approx(1, abs=1e-5)
    torch.testing.assert_close(ours.nu @ ours.states, exact.nu @ exact.states, rtol=0, atol=1e-4)


def test_multi_step_returns_follow_only_a_greedy_unbroken_trajectory():
    def first_value(second_obs, second_action):
        agent = QMeasure(spaces.Discrete(9), TWO, gamma=0.5, n_steps=3, sharpen=0, initial_value=0.0)
        agent.update(1, 1, -8.0, 8, True)  # so action 1 is not greedy in state 1
        agent.update(0, 0, 1.0, 1, False)
        agent.update(second_obs, second_action, 2.0, 2, False)
        agent.update(2, 0, 4.0, 3, True)
        return float(agent([0])[0, 0])

    assert first_value(1, 0) == pytest.approx(1 + 2 / 2 + 4 / 4)
    assert first_value(1, 1) == first_value(5, 0) == pytest.approx(1)


@pytest.mark.parametrize(
    ("gamma", "step_sizes", "bound"), [(0.75, "tied", 0.02), (0.75, "paper", 0.02), (0.99, "tied", 0.15)]
)
def test_it_converges_on_the_illustration(gamma, step_sizes, bound):
    env, x = sbq_envs.make("bumps-1d", gamma=gamma), np.linspace(0, 1, 101)
    agent = Trainer(build(QMeasure, env, gamma=gamma, bandwidth=0.05, step_sizes=step_sizes), env).train(200_000).agent
    assert np.abs(agent(x[:, None])[:, 0].numpy() - env.unwrapped.smoothed_q(x, 0.05)).max() < bound


@pytest.mark.parametrize("store", ["exact", "lattice"])
@pytest.mark.parametrize("bandwidth", [1e-9, 0.1, None])
def test_values_stay_among_the_targets_far_from_data_and_outside_the_bounds(store, bandwidth):
    obs, actions, rewards, next_obs, _ = random_transitions(box(2, 5.0), 2, 300)
    agent = QMeasure(box(2, np.inf if bandwidth else 1.0), TWO, bandwidth=bandwidth, store=store)
    agent.fit(obs, actions, 100 + np.tanh(rewards), next_obs, np.ones(300, dtype=bool))
    values = agent([*obs, [50, 50], [-1e300, 1e300]])
    drift = 0 if bandwidth else 0.1  # of a learned level, which carries all values with it
    assert values.min() >= 99 - drift and values.max() <= 101 + drift and values.std() > 0.1


def test_the_scales_survive_a_very_long_run():
    columns = random_transitions(box(1), 2, 20_000)
    agent = QMeasure(box(1), TWO, bandwidth=0.2, c=1e5, gamma=0.5).fit(*columns[:2], np.ones(20_000), *columns[3:])
    agent.step_count += 10**8
    agent.fit(*columns[:2], np.ones(20_000), columns[3], np.zeros(20_000, dtype=bool))
    np.testing.assert_allclose(agent(columns[0][:20]), 2, atol=0.02)


def test_gradients_reach_the_query_and_the_bandwidth_through_chunks(monkeypatch):
    monkeypatch.setitem(frozen._CHUNK_ENTRIES, "cpu", 100)
    agent = QMeasure(box(2), TWO, bandwidth=0.4, store="exact").fit(*random_transitions(box(2), 2, 40))
    queries = torch.tensor([[0.1, 0.2], [0.5, -0.3], [0, 0]], dtype=torch.float64, requires_grad=True)
    bandwidth = torch.tensor([0.4, 0.6], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x, sigma: agent(x, bandwidth=sigma), (queries, bandwidth))


def test_many_dimensions_get_a_budget_of_atoms():
    obs, actions, _, next_obs, _ = random_transitions(box(6), 2, 3000)
    rewards = np.array(obs)[:, 0]
    agent = QMeasure(box(6), TWO, bandwidth=0.3, max_atoms=300, c=1).fit(obs, actions, rewards, next_obs, [True] * 3000)
    measures = agent.measures()
    assert len(measures.mu) <= 300 and float(measures.mu.sum()) == pytest.approx(1)
    assert np.corrcoef(agent(obs)[:, 0], rewards)[0, 1] > 0.9


@pytest.mark.parametrize("store", ["exact", "lattice"])
@pytest.mark.parametrize("axes", [1, 2])
def test_the_supremum_is_as_high_as_a_dense_grid(store, axes):
    rng, count = np.random.default_rng(0), 1500
    obs, actions = rng.uniform(-1, 1, (count, 1)), rng.uniform(-1, 1, (count, axes))
    rewards = np.sin(5 * actions + 2 * obs).sum(axis=1) + 0.3 * actions[:, 0]
    agent = QMeasure(box(1), box(axes), bandwidth=0.2, store=store, c=1)
    agent.fit(obs, actions, rewards, obs, np.ones(count, dtype=bool))
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 41)] * axes), axis=-1).reshape(-1, axes)
    for state in obs[:6]:
        chosen = agent.act(state, explore=False)
        assert box(axes).contains(chosen)
        assert agent([state], [chosen]) >= agent([state] * len(grid), grid).max() - 1e-3


def test_the_bandwidth_of_an_unbounded_axis_follows_the_data():
    obs, actions, rewards, next_obs, ended = random_transitions(box(2), 2, 600)
    scaled = [np.array(column) * (1e-3, 1e4) for column in (obs, next_obs)]
    plain = QMeasure(box(2, np.inf), TWO, store="lattice").fit(obs, actions, rewards, next_obs, ended)
    agent = QMeasure(box(2, np.inf), TWO, store="lattice").fit(scaled[0], actions, rewards, scaled[1], ended)
    np.testing.assert_allclose(agent.sigma / plain.sigma, (1e-3, 1e4))
    np.testing.assert_allclose(agent(scaled[0]), plain(obs), atol=1e-6)
    assert agent.steps == 600


def test_a_lattice_balances_a_pole():
    env = gymnasium.make("CartPole-v1")
    agents = [
        Trainer(build(QMeasure, env, seed, store="lattice"), env, seed=seed).train(20_000).agent for seed in SEEDS
    ]
    assert np.median([evaluate(agent, env, 5).returns.mean() for agent in agents]) > 150  # a random policy gets 22


def test_sharpening_keeps_detail_that_smoothing_blurs():
    rng, x = np.random.default_rng(0), np.linspace(-0.8, 0.8, 81)[:, None]
    obs = rng.uniform(-1, 1, (40_000, 1))

    def error(sharpen):
        agent = QMeasure(box(1), spaces.Discrete(1), bandwidth=0.1, sharpen=sharpen, c=5)
        agent.fit(obs, [0] * len(obs), np.sin(10 * obs), obs, [True] * len(obs))
        return np.abs(agent(x).numpy() - np.sin(10 * x)).max()

    assert error(0) == pytest.approx(1 - np.exp(-0.5), abs=0.05) and error(0.9) < error(0) / 2


def test_a_given_bandwidth_turns_off_all_that_would_move_the_limit():
    columns = random_transitions(box(1), 2, 300)
    trajectory = columns[0], columns[1], columns[2], [*columns[0][1:], columns[0][0]], columns[4]
    agent = QMeasure(box(1), TWO, bandwidth=0.3, store="exact", initial_value=0.0, gamma=0.9).fit(*trajectory)
    np.testing.assert_allclose(
        agent(columns[3][:9]), table(recursion(trajectory, gaussian(0.3))[0], columns[3][:9]), 0, 1e-9
    )


def test_returns_stop_at_the_end_of_an_episode_and_keep_to_their_own_environment():
    def first_value(interrupt):
        agent = QMeasure(spaces.Discrete(9), TWO, gamma=0.5, n_steps=3, sharpen=0, initial_value=0.0)
        agent.update(0, 0, 1.0, 1, False)
        interrupt(agent)
        agent.update(1, 0, 2.0, 2, True)
        return float(agent([0])[0, 0])

    def another_environment_steps(agent):
        agent.env_index = 1
        agent.update(5, 0, 9.0, 6, False)
        agent.env_index = 0

    assert first_value(another_environment_steps) == pytest.approx(1 + 2 / 2)
    assert first_value(lambda agent: agent.end_episode(False)) == pytest.approx(1)


MIXED = spaces.Tuple([spaces.Discrete(3), box(1)])


@pytest.mark.parametrize("rows", [40, 900], ids=["few", "many"])
@pytest.mark.parametrize(
    ("space", "actions", "settings"),
    [
        (box(4, np.inf), TWO, {"store": "lattice"}),
        (box(2), TWO, {"bandwidth": 0.05}),
        (box(3), spaces.Discrete(3), {"action_bandwidth": 0.7}),
        (MIXED, TWO, {}),
        (box(2), box(1), {"store": "lattice"}),
        (box(5), box(1), {"store": "exact"}),
    ],
    ids=["sharpened", "first atoms", "ordered actions", "a discrete axis", "a Box on a lattice", "a Box on atoms"],
)
def test_an_agent_is_one_function_with_or_without_a_gradient(space, actions, settings, rows):
    obs, _, rewards, next_obs, ended = random_transitions(space, 2, rows)
    actions.seed(0)
    agent = QMeasure(space, actions, **settings)
    agent.fit(obs, [actions.sample() for _ in obs], rewards, next_obs, ended)
    queries = torch.tensor(agent.axes.checked(obs[:20] + next_obs[:20]))
    queries = torch.vstack([queries, queries * torch.where(torch.tensor(agent.axes.discrete), 1, 3)])  # far ones too
    plain, differentiable = agent(queries), agent(queries.clone().requires_grad_())
    torch.testing.assert_close(differentiable, plain, rtol=0, atol=1e-8)
    torch.testing.assert_close(agent(queries, bandwidth=agent.sigma), plain, rtol=0, atol=1e-5)
    assert differentiable.requires_grad and plain.std() > 0.01


def test_an_action_may_have_a_discrete_part_and_a_continuous_one():
    MIXED.seed(0)
    actions = [MIXED.sample() for _ in range(3000)]
    rewards = [(level == 1) - (amount[0] - 0.4) ** 2 - 5 for level, amount in actions]
    agent = QMeasure(TWO, MIXED, seed=0).fit([0] * 3000, actions, rewards, [0] * 3000, [True] * 3000)
    level, amount = agent.act(0, explore=False)
    assert level == 1 and amount[0] == pytest.approx(0.4, abs=0.1)
    assert all(MIXED.contains(action) for action in agent.predict([1] * 50)[0])


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        (box(2), {"bandwidth": 0}, "must be positive"),
        (box(2), {"bandwidth": [1, 2, 3]}, "one per axis"),
        (box(2), {"step_sizes": "papre"}, "did you mean 'paper'"),
        (box(2), {"step_sizes": "paper", "sharpen": 0.5}, "need step_sizes='tied'"),
        (box(2), {"kernel": lambda x, y: x}, "shape"),
        (box(2), {"store": "lattice", "bandwidth": 1e-6}, "widen bandwidth"),
        (box(12), {"store": "lattice"}, "up to 6 dimensions"),
    ],
)
def test_bad_settings_are_refused(space, settings, message):
    with pytest.raises(InputError, match=message):
        QMeasure(space, TWO, **settings)


def test_a_lattice_stops_growing_at_its_limit(monkeypatch):
    agent = QMeasure(box(2, np.inf), TWO, bandwidth=1e-3)
    monkeypatch.setattr(lattice, "MAX_WEIGHTS", 10**5)
    with pytest.raises(InputError, match="lattice has reached"):
        agent.fit(*random_transitions(box(2), 2, 1000))


@pytest.mark.parametrize(
    ("space", "settings"),
    [
        (box(3), {"store": "lattice"}),
        (box(3, np.inf), {"store": "lattice"}),
        (box(6, np.inf), {"max_atoms": 4096}),
        (box(6, np.inf), {}),
    ],
    ids=["bounded", "unbounded", "atoms", "features"],
)
def test_a_quiet_start_does_not_fix_the_bandwidth(space, settings):
    rng = np.random.default_rng(0)
    obs = rng.uniform(-1, 1, (6000, *space.shape)) * np.where(np.arange(6000) < 600, 1e-4, 1)[:, None]
    agent = QMeasure(space, spaces.Discrete(1), **settings).fit(obs, [0] * 6000, obs[:, 0], obs, [True] * 6000)
    fresh = rng.uniform(-1, 1, (100, *space.shape))
    assert np.corrcoef(agent(fresh)[:, 0], fresh[:, 0])[0, 1] > 0.8
    assert float(agent.measures().mu.sum()) == pytest.approx(1, abs=0.05)
