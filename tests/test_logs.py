"""`fit_log`: what each agent learns from a log, and what is said of the policy."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import SEEDS

import sbq_envs
from sbq_torch import (
    DQN,
    SAC,
    SBQ,
    AdaptiveSBQ,
    Agent,
    InputError,
    PlanningSBQ,
    PrioritizedSweeping,
    QLearning,
    QMeasure,
    RandomAgent,
    Trainer,
    evaluate,
    fit_log,
    load,
)
from sbq_torch.logs import habits, judging, rows

GRID, FOUR = spaces.MultiDiscrete([3, 2]), spaces.Discrete(4)
SQUARE, LINE = spaces.Box(0.0, 1.0, (2,), np.float64), spaces.Box(-1.0, 1.0, (1,), np.float64)
TABLES = [QLearning, SBQ, AdaptiveSBQ, PrioritizedSweeping, PlanningSBQ]
SMALL = {"features": 64}
FINITE = {cls.__name__: (cls, GRID, {}) for cls in TABLES} | {
    "bins": (QLearning, SQUARE, {"bins": 2}),
    "features": (QMeasure, SQUARE, SMALL),
    "lattice": (QMeasure, SQUARE, {"store": "lattice"}),
    "atoms on labels": (QMeasure, GRID, {"store": "exact"}),
    "encoder": (QMeasure, SQUARE, {"encoder": lambda: torch.nn.Linear(2, 4), **SMALL}),
    "dqn": (DQN, SQUARE, {"net_arch": [32]}),
}
IN_A_BOX = {
    "features": (QMeasure, SMALL),
    "lattice": (QMeasure, {"store": "lattice"}),
    "sac": (SAC, {"net_arch": [32]}),
}
pytestmark = pytest.mark.filterwarnings("ignore::sbq_torch.errors.NoStructureWarning")


def states(space, rng, count):
    return rng.integers(space.nvec, size=(count, 2)) if space is GRID else rng.random((count, 2))


def side(obs):
    return (obs[:, 1] >= 0.5).astype(int)


def sides(space, count, seed, noise=0.3):
    """Every step costs 10, or 9 with the action that names the state's side. The log prefers 2, and never takes 3."""
    rng = np.random.default_rng(seed)
    path, actions = states(space, rng, count + 1), rng.choice(3, count, p=[0.25, 0.25, 0.5])
    rewards = (actions == side(path[:-1])) - 10 + noise * rng.normal(size=count)
    return path[:-1], actions, rewards, path[1:], np.zeros(count, bool)


def greedy(agent, obs, **options):
    return agent.predict(obs, deterministic=True, **options)[0]


def random_task(seed, size=8):
    rng = np.random.default_rng(seed)
    return rng.dirichlet(np.full(size, 0.3), (size, 4)), rng.normal(size=(size, 4))


def play(task, policy, episodes, length, seed, noise=1.0):
    (moves, means), rng, steps = task, np.random.default_rng(seed), []
    obs = np.zeros(episodes, int)
    for _ in range(length):
        actions = (rng.random((episodes, 1)) > policy[obs].cumsum(axis=1)[:, :-1]).sum(axis=1)
        after = (rng.random((episodes, 1)) > moves[obs, actions].cumsum(axis=1)[:, :-1]).sum(axis=1)
        steps.append(
            (obs, actions, means[obs, actions] + noise * rng.normal(size=episodes), after, obs < 0, np.arange(episodes))
        )
        obs = after
    return [np.concatenate(column) for column in zip(*steps, strict=True)]


def true_return(task, policy, gamma):
    moves, means = np.einsum("sa,san->sn", policy, task[0]), (policy * task[1]).sum(axis=1)
    return np.linalg.solve(np.eye(len(moves)) - gamma * moves, means)[0]


@pytest.fixture
def one_copy(monkeypatch):
    """As for a large log, which is quicker."""
    monkeypatch.setattr(judging, "_MOST_ROWS", 0)


@pytest.mark.parametrize("case", FINITE)
def test_every_agent_improves_on_the_log_within_its_actions(case, one_copy, tmp_path):
    cls, space, settings = FINITE[case]
    agent, obs = cls(space, FOUR, gamma=0.5, seed=0, **settings), states(space, np.random.default_rng(1), 200)
    obs = obs[np.abs(obs[:, 1] - 0.5) > 0.2]
    result = fit_log(agent, *sides(space, 6000, SEEDS[0]))
    chosen = greedy(agent, obs)
    assert (chosen == side(obs)).mean() > 0.9 and 3 not in chosen
    assert agent.greedy_values(obs).amax(dim=1).mean().item() == pytest.approx(-18, abs=0.6)
    assert result.improved and result.estimate == pytest.approx(-18.2, abs=0.5)
    assert result.logged.estimate == pytest.approx(-19.5, abs=0.5)

    agent.save(tmp_path / "agent.pt")
    again = load(tmp_path / "agent.pt", **{name: settings[name] for name in settings.keys() & {"encoder"}})
    for one in (agent, again, copy.deepcopy(agent)):
        assert [one.act(row, explore=False) for row in obs[:20]] == chosen[:20].tolist()
    np.testing.assert_array_equal(agent.greedy_policy()(torch.tensor(obs)), chosen)
    assert agent.act(obs[0], explore=False, mask=[0, 0, 0, 1]) == 3

    assert agent._is_cautious()
    agent.fit(*(column[:50] for column in sides(space, 50, 1)))
    assert not agent._is_cautious() and agent(obs).amax(dim=1).median().item() == pytest.approx(-18, abs=3)


@pytest.mark.parametrize("case", IN_A_BOX)
def test_in_a_box_it_keeps_to_the_actions_logged(case, one_copy):
    (cls, settings), rng = IN_A_BOX[case], np.random.default_rng(SEEDS[0])
    path, actions = rng.random((4001, 2)), rng.uniform(-0.5, 0.3, (4000, 1))
    agent = cls(SQUARE, LINE, gamma=0.5, seed=0, **settings)
    result = fit_log(agent, path[:-1], actions, actions[:, 0] + 0.1 * rng.normal(size=4000), path[1:], np.zeros(4000))
    chosen = greedy(agent, path[:200])
    assert np.median(chosen) > 0.2 and chosen.max() <= 0.3
    assert result.improved and result.estimate == pytest.approx(2 * chosen.mean(), abs=0.1)
    np.testing.assert_allclose(agent.act(path[0], explore=False), chosen[0])
    np.testing.assert_allclose(agent.greedy_policy()(torch.tensor(path[:200])), chosen)


@pytest.mark.parametrize("case", ["SBQ", "PlanningSBQ", "bins", "features", "dqn"])
def test_the_order_of_the_rows_changes_nothing(case, one_copy):
    (cls, space, settings), order = FINITE[case], np.random.default_rng(0).permutation(600)
    log = sides(space, 600, SEEDS[0])
    agents = [cls(space, FOUR, gamma=0.5, seed=0, **settings) for _ in range(2)]
    fit_log(agents[0], *log)
    fit_log(agents[1], *(column[order] for column in log))
    assert torch.equal(*(agent.greedy_values(log[0]) for agent in agents))


def test_interleaved_episodes_give_the_same_estimate():
    *log, episodes = play(random_task(0), np.full((8, 4), 0.25), 40, 30, SEEDS[0])
    order = np.argsort(episodes, kind="stable")
    first = fit_log(QLearning(spaces.Discrete(8), FOUR), *log, episodes=[f"day {label}" for label in episodes])
    second = fit_log(QLearning(spaces.Discrete(8), FOUR), *(column[order] for column in log), episodes[order])
    assert first == second and first.episodes == 40


@pytest.mark.parametrize("cls", [QLearning, PlanningSBQ])
def test_without_noise_it_reaches_the_optimal_values(cls):
    env = sbq_envs.make("taxi")
    model = env.finite_model()
    pairs = np.flatnonzero(model.allowed & model.reachable[:, None])
    entries, obs = model.offsets[pairs], model.observations
    log = obs[pairs // 6], pairs % 6, model.reward[entries], obs[model.next_state[entries]], model.terminated[entries]
    agent = cls(env.observation_space, env.action_space, seed=0)
    fit_log(agent, *log)
    np.testing.assert_allclose(agent(obs[model.reachable]), model.optimal_q(0.99)[model.reachable], atol=1e-3)
    assert evaluate(agent, env).returns.mean() > 7
    assert evaluate(Trainer(agent, env, seed=0).train(500).agent, env).returns.mean() > 7


@pytest.mark.parametrize(
    ("cls", "settings"), [(SBQ, {}), (PlanningSBQ, {}), (QMeasure, {"store": "features", **SMALL})]
)
def test_with_one_action_in_each_state_it_returns_the_logged_policy(cls, settings):
    usual = np.random.default_rng(SEEDS[0]).integers(4, size=60)
    log = play(random_task(1, 60), np.eye(4)[usual], 30, 10, SEEDS[0])
    agent = cls(spaces.Discrete(60), FOUR, gamma=0.9, seed=0, **settings)
    result = fit_log(agent, *log)
    np.testing.assert_array_equal(greedy(agent, log[0]), log[1])
    assert not result.improved and "cannot tell" in str(result)


@pytest.mark.parametrize("cls", [QLearning, PlanningSBQ])
def test_luck_in_thin_data_is_not_taken_for_merit(cls):
    task = random_task(2, 40)[0], np.tile([0.0, -0.3, -0.3, -0.3], (40, 1))
    log = play(task, np.tile([0.94, 0.02, 0.02, 0.02], (40, 1)), 100, 50, SEEDS[0], noise=2.0)
    agent = cls(spaces.Discrete(40), FOUR, gamma=0.0, seed=0)
    fit_log(agent, *log)
    means = habits.tally(log[0], log[1], (40, 4), log[2]) / habits.tally(log[0], log[1], (40, 4)).clip(1)
    assert (means.argmax(axis=1) == 0).mean() < 0.55 < 0.7 < (greedy(agent, np.arange(40)) == 0).mean()


@pytest.mark.parametrize("cls", [QLearning, PlanningSBQ])
def test_among_many_states_it_follows_the_logged_rule_where_it_has_not_been(cls):
    rng, space = np.random.default_rng(SEEDS[0]), spaces.MultiDiscrete([10] * 12)
    path = rng.integers(10, size=(4501, 12))
    rule = (path[:, :3].sum(axis=1) > 13) * 2
    actions = np.where(rng.random(4000) < 0.2, rng.integers(3, size=4000), rule[:4000])
    agent = cls(space, FOUR, seed=0)
    fit_log(agent, path[:4000], actions, rng.normal(size=4000), path[1:4001], np.zeros(4000))
    assert (greedy(agent, path[4001:]) == rule[4001:]).mean() > 0.97


def test_pooling_finds_what_counts_alone_cannot():
    env, rng, log = sbq_envs.make("perishable"), np.random.default_rng(SEEDS[0]), []
    obs, model = env.reset(seed=SEEDS[0])[0], env.finite_model()
    for _ in range(6000):
        action = int(rng.integers(11) if rng.random() < 0.3 else max(10 - obs.sum(), 0))
        log.append((obs, action, *env.step(action)[2::-1]))
        obs = log[-1][-1] if len(log) % 100 else env.reset()[0]
    obs, actions, ended, rewards, next_obs = map(np.array, zip(*log, strict=True))
    agents = [cls(env.observation_space, env.action_space, seed=0) for cls in (PlanningSBQ, PrioritizedSweeping)]
    for agent in agents:
        fit_log(agent, obs, actions, rewards, next_obs, ended)
    pooled, counted = (model.greedy_average(agent) / model.optimal_average() for agent in agents)
    assert pooled < 1.04 < counted


@pytest.mark.parametrize("case", ["QLearning", "PlanningSBQ", "features"])
def test_values_rest_only_on_allowed_actions(case):
    cls, space, settings = FINITE[case]
    obs, actions, rewards, next_obs, ended = sides(space, 3000, SEEDS[0])
    allowed = lambda obs: np.arange(4) != np.where(side(obs), 1, -1)[:, None]  # noqa: E731
    kept = allowed(obs)[np.arange(3000), actions]
    rewards = np.where(actions == 1, -5.0, -10.0)
    agent = cls(space, FOUR, gamma=0.5, seed=0, **settings)
    result = fit_log(
        agent,
        *(column[kept] for column in (obs, actions, rewards, next_obs, ended)),
        next_masks=allowed(next_obs)[kept],
    )
    assert agent(obs[side(obs) == 0])[:, 1].median().item() == pytest.approx(-5 - 7.5, abs=0.5)
    assert result.estimate == pytest.approx(-15, abs=1)


def test_the_intervals_hold_the_true_returns_where_a_models_own_values_are_too_high():
    task, logged, found = random_task(3), np.tile([0.55, 0.15, 0.15, 0.15], (8, 1)), []
    for seed in range(SEEDS[0], SEEDS[0] + 40):
        agent = QLearning(spaces.Discrete(8), FOUR, gamma=0.9, seed=0)
        result = fit_log(agent, *play(task, logged, 40, 50, seed))
        learned, before = (
            true_return(task, policy, 0.9) for policy in (np.eye(4)[greedy(agent, np.arange(8))], logged)
        )
        intervals = zip((result.learned, result.logged, result.gain), (learned, before, learned - before), strict=True)
        found.append([*(low <= value <= high for (_, low, high), value in intervals), result.improved])
    assert (np.mean(found, axis=0) >= 0.8).all()


def test_pure_noise_seldom_establishes_an_improvement():
    task, policy = (random_task(4, 30)[0], np.zeros((30, 4))), np.full((30, 4), 0.25)
    results = [
        fit_log(QLearning(spaces.Discrete(30), FOUR, gamma=0.8, seed=0), *play(task, policy, 40, 25, seed))
        for seed in range(SEEDS[0], SEEDS[0] + 30)
    ]
    assert sum(result.improved for result in results) <= 5
    assert abs(np.mean([result.estimate for result in results])) < 0.4


def test_what_the_log_does_not_show_is_not_taken_for_known():
    rng = np.random.default_rng(SEEDS[0])
    ages, saves = np.tile(np.arange(8), 100), rng.integers(2, size=(100, 8))
    spent = (1 - saves).cumsum(axis=1)  # spending pays, for all that eight steps show
    obs, next_obs = np.column_stack([ages, (spent - 1 + saves).ravel()]), np.column_stack([ages + 1, spent.ravel()])
    agent = QLearning(spaces.MultiDiscrete([30, 30]), spaces.Discrete(2), gamma=0.95)
    cut_short = fit_log(agent, obs, saves.ravel(), 1.0 - saves.ravel(), next_obs, ages < 0)
    numbered = fit_log(
        QLearning(spaces.Discrete(300), FOUR, gamma=0.9), *play(random_task(5, 300), np.full((300, 4), 0.25), 30, 10, 0)
    )
    for result in (cut_short, numbered):
        assert not result.improved and "too little" in result.verdict and result.high - result.low > 3


def test_a_random_agent_is_judged_as_it_is():
    log = sides(SQUARE, 3000, SEEDS[0])
    result = fit_log(RandomAgent(SQUARE, spaces.Discrete(3), gamma=0.5, seed=0), *log)
    assert result.estimate == pytest.approx(2 * (1 / 3 - 10), abs=0.2)


@pytest.mark.parametrize("case", FINITE)
def test_a_tiny_log_gives_a_policy_and_no_estimate(case):
    cls, space, settings = FINITE[case]
    obs = np.array([[0, 0], [1, 1]])
    result = fit_log(agent := cls(space, FOUR, gamma=0.5, **settings), obs, [2, 2], [1.0, 3.0], obs[::-1], [True, True])
    assert greedy(agent, obs).tolist() == [2, 2]
    assert np.isnan(result.estimate) and result.low == -np.inf and "cannot tell" in result.verdict


def test_what_cannot_be_fitted_is_refused_and_leaves_the_agent_new(monkeypatch):
    class Own(Agent):
        def update(self, obs, action, reward, next_obs, terminated):
            pass

    log, agent = sides(GRID, 100, 0), QLearning(GRID, FOUR)
    with pytest.raises(InputError, match="built-in agent"):
        fit_log(Own(GRID, FOUR), *log)
    with pytest.raises(InputError, match="needs a new agent"):
        fit_log(QLearning(GRID, FOUR).fit(*log), *log)
    with pytest.raises(InputError, match="use a Box"):
        fit_log(QLearning(GRID, spaces.Discrete(5000)), *log)
    with pytest.raises(InputError, match="gamma below 1"):
        fit_log(QLearning(GRID, FOUR, gamma=1), *log)
    with pytest.raises(InputError, match="a label for each"):
        fit_log(agent, *log, episodes=[0, 1])
    with pytest.raises(InputError, match="row 0 is nan"):
        fit_log(agent, *log[:2], log[2] * np.nan, *log[3:])
    monkeypatch.setattr(habits, "MAX_PAIRS", 20)
    with pytest.raises(InputError, match="at most 20 pairs"):
        fit_log(agent, *log)
    monkeypatch.setattr(rows, "MAX_ROWS", 99)
    with pytest.raises(InputError, match="to 99 rows"):
        fit_log(agent, *log)
    assert agent.steps == 0
