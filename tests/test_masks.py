"""A forbidden action is never explored, chosen or bootstrapped from."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import LEARNERS, SEEDS, assert_same_state, build

import sbq_envs
from sbq_envs import TableEnv
from sbq_torch import (
    DQN,
    CompiledEnv,
    Dynamics,
    InputError,
    QLearning,
    QMeasure,
    RandomAgent,
    Rules,
    Trainer,
    evaluate,
    load,
)
from sbq_torch.jit import inline

COMPILED = LEARNERS[:-1]


def masked_table():
    """Every reward is a cost, so an untried action, at 0, always looks best. Stepping one that is forbidden raises."""
    rng = np.random.default_rng(1)

    def outcomes():
        return [(0.45, rng.integers(6), -1 - rng.random(), False) for _ in range(2)] + [(0.1, 0, -1.0, True)]

    table = [{action: outcomes() for action in rng.choice(4, 1 + state % 3, replace=False)} for state in range(6)]
    return TableEnv(table, np.full(6, 1 / 6), factors=(2, 3), max_steps=15)


class ByMethod(gymnasium.Wrapper):
    """The masks come only from `action_masks`, as for sb3-contrib."""

    def reset(self, **options):
        return self.env.reset(**options)[0], {}

    def step(self, action):
        return *self.env.step(action)[:4], {}

    def action_masks(self):
        return self.env.action_masks().tolist()


@pytest.mark.parametrize("cls", LEARNERS)
def test_values_approach_the_masked_optimum(cls):
    env, steps = masked_table(), 2500 if cls is DQN else 200_000
    settings = {"train_freq": 2, "batch_size": 32, "buffer_size": 2500, "learning_rate": 0.005} if cls is DQN else {}
    agent = (
        Trainer(build(cls, env, SEEDS[0], gamma=0.7, epsilon=0.5, **settings), env, seed=SEEDS[0]).train(steps).agent
    )
    model = env.finite_model()
    # Bootstrapping from a forbidden action would leave every value near -1.5, an error of 2.5.
    # DQN's Huber loss gives too little weight to the rare terminations, so its values settle a little low.
    assert model.optimal_q(0.7)[model.allowed].max() < -3 and model.q_error(agent) < (1.25 if cls is DQN else 0.1)
    assert evaluate(agent, env, 20).lengths.max() <= 15


@pytest.mark.parametrize("cls", COMPILED)
def test_both_loops_and_both_sources_of_masks_agree(cls):
    envs = masked_table(), gymnasium.Wrapper(masked_table()), ByMethod(masked_table())
    trainers = [Trainer(build(cls, env), env, eval_every=100).train(700) for env in envs]
    assert [trainer.compiled for trainer in trainers] == [True, False, False]
    for other in trainers[1:]:
        assert_same_state(trainers[0].agent, other.agent)


@pytest.mark.parametrize("cls", [*LEARNERS, RandomAgent])
def test_fit_equals_update_and_predict_keeps_to_the_masks(cls):
    env, rng, log = masked_table(), np.random.default_rng(0), []
    obs, stepped = env.reset(seed=0)[0], build(cls, env)
    for _ in range(150):
        action = int(rng.choice(np.flatnonzero(env.action_masks())))
        next_obs, reward, terminated, _, info = env.step(action)
        log.append((obs, action, reward, next_obs, terminated, info["action_mask"] * (not terminated)))
        stepped.update(*log[-1])
        obs = env.reset()[0] if terminated else next_obs
    columns = list(zip(*log, strict=True))
    fitted = build(cls, env).fit(*columns)
    assert_same_state(stepped, fitted)
    masks = np.eye(4, dtype=bool)[rng.integers(4, size=150)]
    for deterministic in (True, False):
        assert (
            fitted.predict(list(columns[0]), deterministic=deterministic, action_masks=masks)[0] == masks.argmax(1)
        ).all()
        assert (
            fitted.predict(obs, deterministic=deterministic, action_masks=torch.tensor(masks[0]))[0]
            == masks[0].argmax()
        )


@pytest.mark.parametrize(
    "settings", [{"epsilon": 1}, {"exploration": "boltzmann"}, {"exploration": lambda _, rng: rng.integers(4)}]
)
def test_exploration_is_even_among_the_allowed(settings):
    agent = QLearning(spaces.Discrete(1), spaces.Discrete(4, start=0), seed=0, **settings)
    counts = np.bincount([agent.act(0, mask=[0, 1, 0, 1]) for _ in range(2000)])
    assert counts / 2000 == pytest.approx([0, 0.5, 0, 0.5], abs=0.05)


@pytest.mark.parametrize("mask", [([0, 1], [1, 0, 0]), [0, 1, 1, 0, 0], [0, 0, 0, 1, 0, 0], [[0, 0, 0], [1, 0, 0]]])
def test_a_mask_of_several_axes_may_be_per_axis_or_per_action(mask):
    assert QLearning(spaces.Discrete(1), spaces.MultiDiscrete([2, 3])).act(0, mask=mask).tolist() == [1, 0]


@pytest.mark.parametrize("cls", [QMeasure, DQN])
@pytest.mark.parametrize("wrap", [lambda env: env, ByMethod], ids=["compiled", "by method"])
def test_a_masked_run_resumes_exactly(cls, wrap, tmp_path):
    def trainer(folder=None):
        env = wrap(masked_table())
        return Trainer(build(cls, env), env, folder, eval_episodes=3, eval_exact=False)

    trainer(tmp_path).train(103)
    trainer(tmp_path).train(97)
    assert_same_state(load(tmp_path), trainer().train(200).agent)


def test_bins_that_are_fitted_to_data_are_learned_again_under_the_masks():
    env = gymnasium.wrappers.TransformObservation(masked_table(), np.float32, spaces.Box(-np.inf, np.inf, (2,)))
    agent, plain = (Trainer(build(QLearning, side, epsilon=1), side).train(600).agent for side in (env, masked_table()))
    states = plain.table().observations
    assert torch.equal(agent(states), plain(states))


def test_the_taxi_benchmark_is_unmasked_unless_asked():
    assert sbq_envs.make("taxi").reset(seed=0)[1] == {}
    env, original = sbq_envs.make("taxi", masks=True), gymnasium.make("Taxi-v4").unwrapped
    obs, info = env.reset(seed=0)
    assert info["action_mask"].tolist() == original.action_mask(original.encode(*obs)).tolist()
    model = env.finite_model()
    assert model.optimal_return() == pytest.approx(7.93) and model.random_return() > -200
    with pytest.raises(InputError, match="forbids"):
        env.step(5)
    with pytest.raises(InputError, match="forbidden"):
        model.policy_return(np.full(500, 5))


@inline
def start(params, state, stream):
    state[0] = 0


@inline
def onward(params, state, action, stream):
    state[0] += 1
    return 0.0, params[0] and state[0] == 2


@inline
def until_two(params, state, out):
    out[0], out[1] = False, state[0] < 2


class DeadEnd(CompiledEnv):
    dynamics = Dynamics(start, onward, mask=until_two)

    def __init__(self, ends):
        super().__init__(spaces.Discrete(3), spaces.Discrete(2), state=np.zeros(1, int), params=(ends,))


@pytest.mark.parametrize("wrap", [lambda env: env, gymnasium.Wrapper], ids=["compiled", "interpreted"])
def test_only_a_terminal_state_may_allow_nothing(wrap):
    assert Trainer(build(QLearning, DeadEnd(True)), wrap(DeadEnd(True))).train(10).episodes == 5
    with pytest.raises(InputError, match=r"allows no action.*not terminal"):
        Trainer(build(QLearning, DeadEnd(False)), wrap(DeadEnd(False))).train(10)


@pytest.mark.parametrize(
    ("mask", "message"), [([1, 0], "each of the 3"), ([0, 2, 1], "True or 1"), ([0, 0, 0], "no action")]
)
def test_a_bad_mask_is_named_and_changes_nothing(mask, message):
    agent = QLearning(spaces.Discrete(1), spaces.Discrete(3))
    for call in (
        lambda: agent.act(0, mask=np.int8(mask)),
        lambda: agent.update(0, 0, 1.0, 0, False, next_mask=mask),
        lambda: agent.fit([0], [0], [1.0], [0], [False], next_masks=[mask]),
    ):
        with pytest.raises(InputError, match=message):
            call()
    assert agent.steps == 0


class OldUpdate(QLearning):
    def update(self, obs, action, reward, next_obs, terminated):
        super().update(obs, action, reward, next_obs, terminated)


class OldAct(QLearning):
    def act(self, obs, explore=True):
        return super().act(obs, explore)


class OldRules(QLearning):
    rules = Rules(*QLearning.rules[:3])


@pytest.mark.parametrize(
    ("cls", "advice"), [(OldUpdate, "next_mask=None"), (OldAct, "mask=None"), (OldRules, "masks=True")]
)
def test_an_agent_that_would_ignore_masks_is_refused_except_on_gymnasiums_taxi(cls, advice):
    for env in (masked_table(), ByMethod(masked_table())):
        with pytest.raises(InputError, match=advice):
            Trainer(build(cls, env), env).train(5)
    taxi = gymnasium.make("Taxi-v4")
    unmasked = Trainer(build(QLearning, taxi), taxi, masks=False).train(300).agent
    assert_same_state(Trainer(build(cls, taxi), taxi, eval_every=100, eval_episodes=1).train(300).agent, unmasked)
    assert unmasked.q.min() <= -9 < Trainer(build(QLearning, taxi), taxi).train(300).agent.q.min()


def test_an_act_that_breaks_its_mask_is_stopped_before_the_environment():
    class Careless(QLearning):
        def act(self, obs, explore=True, mask=None):
            return int(np.argmin(mask))

    with pytest.raises(InputError, match="which its mask forbids"):
        Trainer(build(Careless, masked_table()), masked_table()).train(5)


@pytest.mark.parametrize("cls", COMPILED[:-1])
def test_the_table_names_no_forbidden_action(cls, tmp_path):
    env = masked_table()
    Trainer(build(cls, env, epsilon=1), env, tmp_path).train(2000)
    observations, values, _, actions = load(tmp_path).table()
    allowed = env.finite_model().allowed[observations @ (3, 1)]
    assert np.array_equal(values.isfinite(), allowed) and allowed[range(6), actions].all()
