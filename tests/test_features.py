"""Q-measure-learning in feature space, with and without an encoder, and exploration in a Box."""

import copy
import types

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import SEEDS, assert_same_state, build, cloned_state, random_transitions
from scipy.stats import kstest

from sbq_torch import InputError, QMeasure, Trainer, evaluate, load, plan_study
from sbq_torch.agents.q_measure.features import measures, waves

ONE, TWO = spaces.Discrete(1), spaces.Discrete(2)
SMALL = {"store": "features", "features": 128, "seed": SEEDS[0]}


def box(axes, bound=np.inf):
    return spaces.Box(-bound, bound, (axes,), np.float64)


def slide(count, seed=SEEDS[0]):
    """Random play on [0, 1]^2, where action 1 moves right by 0.25, and leaving on that side pays 1 and terminates."""
    rng = np.random.default_rng(seed)
    obs, actions, start = np.zeros((count + 1, 2)), rng.integers(2, size=count), rng.random((count + 1, 2))
    next_obs, obs[0] = np.zeros((count, 2)), start[0]
    for row, action in enumerate(actions):
        next_obs[row] = obs[row, 0] + 0.25 * action, rng.random()
        obs[row + 1] = start[row + 1] if next_obs[row, 0] > 1 else next_obs[row]
    return obs[:-1], actions, 1.0 * (next_obs[:, 0] > 1), next_obs, next_obs[:, 0] > 1


MIDDLES = np.array([[0.125, 0.3], [0.375, 0.7], [0.625, 0.5], [0.875, 0.4]])


def test_the_features_are_those_of_the_gaussian_kernel():
    agent = QMeasure(box(3), ONE, bandwidth=[0.5, 1, 2], store="features", features=4096, seed=SEEDS[0])
    points = np.random.default_rng(0).normal(size=(30, 3))
    features = waves.features_of(agent._bound().value.waves, points)[:, 1:]  # the first is the constant
    kernel = np.exp(-0.5 * (((points[:, None] - points) / [0.5, 1, 2]) ** 2).sum(axis=-1))
    np.testing.assert_allclose(features @ features.T, kernel, atol=0.08)


def test_it_is_ridge_regression_on_the_targets_that_the_paper_would_form_now():
    rng = np.random.default_rng(0)
    pairs, there = rng.normal(size=(2, 200, 12)).astype(np.float32)
    rewards, v, shapes = rng.normal(size=200), rng.normal(size=5), ((12, 12), (2, 12), (5, 12), (1, 12))
    sums = measures.Sums(*(np.zeros(shape, float if shape == (2, 12) else np.float32) for shape in shapes))
    for half in (slice(100), slice(100, 200)):
        links = np.tile([0.0, 0.9 * 0.5], (100, 1))
        measures.add(sums, measures.Embedded(pairs[half], rewards[half], 0.9 * there[half, :5], links), 1.0)
    returns = rewards + 0.9 * there[:, :5] @ v
    for row in reversed(range(199)):
        returns[row] += 0.9 * 0.5 * (returns[row + 1] - pairs[row + 1, :5] @ v)
    states = 100 * np.eye(5, dtype=np.float32)
    found = measures.Sweep(sums, types.SimpleNamespace(rate=0.0, unit=1.0), states, 0.0)(states @ v)
    expected = np.linalg.solve(pairs.T @ pairs + measures.RIDGE * np.eye(12), pairs.T @ returns)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_gaps_between_actions_are_learned_where_all_states_are_worth_the_same():
    rng = np.random.default_rng(SEEDS[0])
    (obs, next_obs), actions = rng.uniform(-1, 1, (2, 1500, 2)), rng.integers(2, size=1500)
    agent = QMeasure(box(2), TWO, gamma=0.9, **SMALL)
    agent.fit(obs, actions, obs[:, 0] * (2 * actions - 1), next_obs, np.zeros(1500, bool))
    np.testing.assert_allclose(agent(np.array([[0.5, 0.0], [-0.5, 0.0]])).diff()[:, 0], [1, -1], atol=0.3)


def test_it_finds_the_optimal_values_from_random_play_and_keeps_to_masks():
    columns, best = slide(4000), 0.7 ** np.arange(3, -1, -1)
    agent = QMeasure(box(2), TWO, gamma=0.7, **SMALL).fit(*columns)
    np.testing.assert_allclose(agent(MIDDLES), np.column_stack([0.7 * best, best]), atol=0.1)
    masks = np.column_stack([np.ones(4000), columns[3][:, 0] < 0.5])  # so that nothing is ever paid from the left
    masked = QMeasure(box(2), TWO, gamma=0.7, n_steps=1, **SMALL).fit(*columns, next_masks=masks)
    np.testing.assert_allclose(masked(MIDDLES)[:, 1], [0, 0, 0, 1], atol=0.33)


@pytest.mark.parametrize("gamma", [0.99, 1.0])
def test_values_do_not_diverge_where_the_next_states_are_never_trained_on(gamma):
    """Tsitsiklis and Van Roy's trap: each state leads further out, where a wide kernel extrapolates."""
    obs = np.random.default_rng(SEEDS[0]).uniform(-1, 1, (20_000, 2))
    columns = obs, np.arange(20_000) % 2, np.tanh(obs[:, 0]), 2 * obs, np.zeros(20_000, bool)
    agent = QMeasure(box(2), TWO, gamma=gamma, bandwidth=3.0, **SMALL).fit(*columns)
    horizon = 100 if gamma < 1 else 20_000
    assert agent([*obs[:100], [1e300, -1e300]]).amax(dim=1).abs().max() <= horizon
    assert agent.feature_weights.abs().max() < 100 * horizon


def test_noisy_rewards_do_not_inflate_the_values_in_a_box_of_actions():
    """Actions change nothing and rewards average 0, so every value is 0. The bounds alone would allow about 350."""
    rng = np.random.default_rng(SEEDS[0])
    obs, actions = rng.uniform(-1, 1, (8001, 2)), rng.normal(0, 0.3, (8000, 2)).clip(-1, 1)
    columns = obs[:-1], actions, rng.normal(size=8000), obs[1:], [False] * 8000
    assert QMeasure(box(2), box(2, 1.0), **SMALL).fit(*columns)(obs[:200]).abs().mean() < 30


def test_the_units_of_axes_and_rewards_change_nothing():
    (obs, actions, rewards, next_obs, ended), scale, shift = slide(1500), [1e-6, 1e9], [5.0, -1e10]
    plain = QMeasure(box(2), TWO, **SMALL).fit(obs, actions, rewards, next_obs, ended)
    other = QMeasure(box(2), TWO, **SMALL)
    other.fit(obs * scale + shift, actions, 1e40 * rewards, next_obs * scale + shift, ended)
    torch.testing.assert_close(other(MIDDLES * scale + shift) / 1e40, plain(MIDDLES), rtol=0, atol=2e-3)


def test_a_constant_added_to_the_rewards_of_an_endless_task_changes_nothing():
    obs, actions, rewards, next_obs, _ = slide(1500)
    plain, raised = (
        QMeasure(box(2), TWO, gamma=0.9, **SMALL).fit(obs, actions, rewards + offset, next_obs, [False] * 1500)(MIDDLES)
        for offset in (0, -1e6)
    )
    torch.testing.assert_close(raised + 1e7, plain, rtol=0, atol=0.01)
    assert (plain[:, 1] > plain[:, 0] + 0.05).all()


def test_what_was_learned_survives_a_change_of_bandwidth():
    rng = np.random.default_rng(SEEDS[0])
    near, far = rng.uniform(-1, 1, (3000, 2)), rng.uniform(1, 4, (300, 2))
    agent = QMeasure(box(2), ONE, c=1, **SMALL).fit(near, [0] * 3000, np.sin(near).sum(axis=1), near, [True] * 3000)
    before = agent.sigma.clone()
    agent.fit(far, [0] * 300, np.sin(far).sum(axis=1), far, [True] * 300)
    assert (agent.sigma > 1.5 * before).all()
    np.testing.assert_allclose(agent(0.8 * near[:50])[:, 0], np.sin(0.8 * near[:50]).sum(axis=1), atol=0.1)


def test_labels_and_each_axis_of_a_box_have_their_own_best_action():
    space = spaces.Tuple([spaces.Discrete(3, start=7), box(2, 1.0)])
    obs, *_ = random_transitions(space, 1, 6000)
    actions, aims = np.random.default_rng(0).uniform(-2, 2, (6000, 2)), {7: 1.0, 8: -1.0, 9: 3.0}
    rewards = [-((action - [aims[label], x[0]]) ** 2).sum() for (label, x), action in zip(obs, actions, strict=True)]
    agent = QMeasure(space, box(2, 2.0), seed=SEEDS[0]).fit(obs, actions, rewards, obs, [True] * 6000)
    chosen = [agent.act((label, np.array([0.5, 0.0])), explore=False) for label in aims]
    np.testing.assert_allclose(chosen, [[1, 0.5], [-1, 0.5], [2, 0.5]], atol=0.35)


@pytest.mark.parametrize(
    ("actions", "reward", "goal"),
    [
        (box(2, 1.0), lambda a: a[:, 0] * a[:, 1], 0.9),
        (box(1, 1.0), lambda a: np.exp(-(((a[:, 0] - 0.6) / 0.25) ** 2)), 0.7),
        (spaces.MultiDiscrete([5] * 4), lambda a: -np.abs(a - [1, 3, 0, 4]).sum(axis=1), -0.5),
    ],
    ids=["two axes together", "a narrow peak", "many actions"],
)
def test_values_need_not_be_quadratic_in_the_action(actions, reward, goal):
    obs = np.random.default_rng(0).normal(size=(3000, 2))
    actions.seed(SEEDS[0])
    taken = np.array([actions.sample() for _ in obs])
    agent = QMeasure(box(2), actions, **SMALL).fit(obs, taken, reward(taken), obs, [True] * 3000)
    assert reward(agent.predict(obs[:200], deterministic=True)[0]).mean() > goal


def test_the_state_of_a_lattice_brings_its_store_and_a_bad_one_changes_nothing():
    columns, agent = slide(700), QMeasure(box(2), TWO)
    with pytest.raises(InputError, match="other spaces"):
        agent.load_state_dict(QMeasure(box(2), ONE, store="lattice").state_dict())
    assert agent.store_in_use == "features"
    old = QMeasure(box(2), TWO, store="lattice").fit(*columns)
    agent.load_state_dict(old.state_dict())
    assert_same_state(agent.fit(*columns), old.fit(*columns))


def test_torch_gives_the_same_values_with_gradients_and_a_wider_kernel_smooths_them():
    agent = QMeasure(box(2), TWO, gamma=0.7, **SMALL).fit(*slide(1000))
    queries = torch.tensor(MIDDLES, requires_grad=True)
    torch.testing.assert_close(agent(queries, bandwidth=agent.sigma), agent(MIDDLES), rtol=0, atol=1e-4)
    assert torch.autograd.gradcheck(agent, (queries, None, (1.2 * agent.sigma).requires_grad_()))
    blurred = MIDDLES[1] + np.random.default_rng(0).normal(size=(20_000, 2)) * agent.sigma.numpy() * 0.5
    wider = agent(MIDDLES[1:2], bandwidth=agent.sigma * 1.25**0.5)[0]
    torch.testing.assert_close(wider, agent(blurred).mean(dim=0), rtol=0, atol=0.005)
    states, actions, mu, nu = agent.measures()
    torch.testing.assert_close(nu / mu, agent(states, actions), rtol=0, atol=1e-4)


def test_auto_goes_by_the_dimensions_unless_a_setting_is_for_the_ratio():
    def store(axes, **settings):
        return QMeasure(box(axes, 1.0), TWO, **settings).store_in_use

    assert [store(axes) for axes in (1, 2, 30)] == ["lattice", "features", "features"]
    assert [store(2, bandwidth=0.2), store(2, sharpen=0.5), store(6, step_sizes="paper")] == ["lattice"] * 2 + ["exact"]
    with pytest.raises(InputError, match="max_atoms is for store='exact'"):
        store(2, store="features", max_atoms=9)


@pytest.mark.parametrize(("name", "steps", "goal"), [("CartPole-v1", 8000, 300), ("Pendulum-v1", 10_000, -450)])
def test_defaults_learn_control(name, steps, goal):
    env = gymnasium.make(name)
    agents = [Trainer(build(QMeasure, env, seed), env, seed=seed).train(steps).agent for seed in SEEDS[:3]]
    assert np.median([evaluate(agent, env, 4).returns.mean() for agent in agents]) > goal


@pytest.mark.parametrize("store", ["exact", "lattice", "features"])
def test_exploration_in_a_box_is_uniform_and_correlated_in_each_environment(store):
    def actions(**settings):
        agent, drawn = QMeasure(box(1), box(1, 2.0), store=store, epsilon=1, seed=SEEDS[0], **settings), []
        for step in range(8000):
            agent.env_index = step % 2
            drawn.append(agent.act([0.0])[0])
        return np.array(drawn)

    lasting, fresh = actions(persistence=10), actions(persistence=0)
    assert np.corrcoef(lasting[2:], lasting[:-2])[0, 1] == pytest.approx(np.exp(-0.1), abs=0.05)
    assert (
        abs(np.corrcoef(lasting[1:], lasting[:-1])[0, 1]) < 0.25 and abs(np.corrcoef(fresh[2:], fresh[:-2])[0, 1]) < 0.1
    )
    assert max(kstest(drawn, "uniform", (-2, 4)).statistic for drawn in (lasting, fresh)) < 0.1


# Encoders


class Needle(gymnasium.Env):
    """One step, which pays for naming the sign of one mix of 60 sensors."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (6, 10)), TWO

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = self.np_random.normal(size=(6, 10)).astype(np.float32)
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == (self.obs.sum() > 0)), True, False, {}


def encoder():
    return torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Dropout(0.1), torch.nn.Linear(60, 8), torch.nn.BatchNorm1d(8)
    )


def test_an_encoder_is_trained_in_batches_from_a_vector():
    envs, sizes = gymnasium.vector.SyncVectorEnv([Needle] * 8), set()
    agent = build(QMeasure, envs, SEEDS[0], encoder=encoder, encoder_rate=0.005)
    agent.network.encoder.register_forward_hook(lambda _module, inputs, _output: sizes.add(len(inputs[0])))
    Trainer(agent, envs).train(4000)
    assert min(sizes) == 8 and evaluate(agent, [Needle() for _ in range(20)], 300).returns.mean() > 0.85


def test_an_encoder_resumes_exactly_and_is_given_to_load_again(tmp_path):
    def trainer(folder):
        envs = gymnasium.vector.SyncVectorEnv([Needle] * 3)
        return Trainer(build(QMeasure, envs, encoder=encoder), envs, tmp_path / folder, eval_every=500, eval_episodes=2)

    before, whole = torch.get_rng_state(), trainer("whole").train(800).agent
    trainer("parts").train(400)
    assert_same_state(whole, trainer("parts").train(400).agent)
    assert torch.equal(torch.get_rng_state(), before)
    with pytest.raises(InputError, match=r"pass it again: load\(path, encoder="):
        load(tmp_path / "whole")
    module, obs = encoder(), torch.ones(2, 6, 10)
    loaded = load(tmp_path / "whole", encoder=module)
    torch.testing.assert_close(loaded(obs), whole(obs), rtol=0, atol=0)
    loaded(obs).sum().backward()
    assert module[2].weight.grad.any()
    doubled = Trainer(copy.deepcopy(whole).double(), Needle()).train(300).agent
    assert not torch.allclose(doubled(obs), whole(obs))


def test_a_frozen_part_of_an_encoder_stays_as_it_is():
    fixed = encoder().requires_grad_(False)
    before, agent = (
        cloned_state(fixed),
        build(QMeasure, Needle(), encoder=torch.nn.Sequential(fixed, torch.nn.LazyLinear(4))),
    )
    assert Trainer(agent, Needle()).train(600).agent.encoder[1].weight.grad.any()
    assert_same_state(before, fixed)


def test_each_run_of_a_study_trains_its_own_copy_of_an_encoder(tmp_path):
    module = torch.nn.Linear(4, 3)
    (run,) = plan_study("CartPole-v1", "q-measure", out=tmp_path, settings={"encoder": module})
    own = run.trainer().agent.encoder
    assert own is not module and torch.equal(own.weight, module.weight)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder": "mlp"}, "must be a torch.nn.Module"),
        ({"encoder": lambda: 3}, "must return a torch.nn.Module"),
        ({"encoder": torch.nn.Linear(5, 2)}, r"must take a batch of shape \(rows, 3\)"),
        ({"encoder": torch.nn.LSTM(3, 2)}, "must return one tensor"),
        ({"encoder": torch.nn.Identity(), "store": "lattice"}, "needs store='features'"),
        ({"encoder": torch.nn.Identity(), "bandwidth": 1.0}, "use bandwidth_scale"),
    ],
)
def test_a_bad_encoder_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        QMeasure(box(3), TWO, **settings)
