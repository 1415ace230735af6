"""Exact values: Q* at any discount and scale, and a policy's score."""

import itertools

import numpy as np
import pytest
import scipy.sparse.linalg
import scipy.stats
from helpers import SEEDS, build, random_mdp
from hypothesis import given
from hypothesis import strategies as st

import sbq_envs
from sbq_envs import TableEnv
from sbq_torch import InputError, QLearning, RandomAgent, Trainer, evaluate, model_from_arrays


def solved(table, gamma):
    return TableEnv(table).finite_model().optimal_q(gamma)


def go(state, reward=0.0, ends=False):
    return [(1.0, state, reward, ends)]


@given(st.integers(0, 10**6), st.sampled_from([0.0, 0.5, 0.99, 0.99999, 1.0]), st.sampled_from([1e-9, 1.0, 1e9]))
def test_q_star_is_the_best_of_all_policies(seed, gamma, scale):
    rng, states = np.random.default_rng(seed), 4
    moves = rng.dirichlet(np.ones(states + 1), (states, 2))  # the last outcome ends the episode
    rewards = scale * rng.normal(size=(states, 2))
    table = [
        [[(p, to % states, rewards[s, a], to == states) for to, p in enumerate(moves[s, a])] for a in range(2)]
        for s in range(states)
    ]
    policies = [(range(states), policy) for policy in itertools.product(range(2), repeat=states)]
    best = np.max([np.linalg.solve(np.eye(states) - gamma * moves[p][:, :states], rewards[p]) for p in policies], 0)
    np.testing.assert_allclose(solved(table, gamma).max(axis=1), best, 1e-8, 1e-9 * scale)


@pytest.mark.parametrize("gamma", [0.99, 0.99999])
@pytest.mark.parametrize("penalty", [-1e6, -1e15])
def test_a_large_penalty_does_not_loosen_the_answer(gamma, penalty):
    table = [[go(min(s + 1, 3), 1e-3 * (s == 3)), go(s, penalty, True)] for s in range(4)]
    table.append([go(4, penalty)])  # whose values are huge whatever is done
    assert solved(table, gamma)[0, 0] == pytest.approx(1e-3 * gamma**3 / (1 - gamma), rel=1e-8)


def test_episodes_are_solved_without_a_discount():
    assert solved([[go(1, -1), go(0, -1)], {1: go(2, -2, True)}, []], 1).tolist() == [[-3, -4], [-np.inf, -2], [0, 0]]
    slow = [[[(1e-6, 1, 0.0, True), (1 - 1e-6, 0, -1.0, False)]], []]
    assert solved(slow, 1)[0, 0] == pytest.approx(1 - 1e6)
    assert solved([[go(0), go(1, 1)], [go(1, -2, True)]], 1)[0].tolist() == [0, -1]  # staying for ever is free
    assert sbq_envs.make("FrozenLake-v1").finite_model().optimal_q(1)[0].max() == pytest.approx(14 / 17)
    cliff = sbq_envs.make("CliffWalking-v1").finite_model()
    assert cliff.start @ cliff.optimal_q(1).max(axis=1) == pytest.approx(-13)


@pytest.mark.parametrize(
    ("table", "message"), [([[go(0, -1)]], "no episode can end"), ([[go(0, 1), go(0, 0, True)]], "can earn for ever")]
)
def test_what_has_no_undiscounted_value_is_named(table, message):
    with pytest.raises(InputError, match=message):
        solved(table, 1)


def test_an_exact_score_is_that_of_many_episodes():
    env = random_mdp()
    trainer = Trainer(build(QLearning, env, SEEDS[0]), env, eval_every=20, eval_episodes=1, eval_max_steps=7).train(20)
    (returns, lengths), row = evaluate(trainer.agent, env, 50_000, max_steps=7), trainer.history[-1]
    assert row["mean_return"] == pytest.approx(returns.mean(), abs=5 * scipy.stats.sem(returns))
    assert row["mean_length"] == pytest.approx(lengths.mean(), abs=5 * scipy.stats.sem(lengths))
    assert row["std_return"] == pytest.approx(returns.std(), rel=0.02)


def test_the_score_is_exact_only_for_an_agent_that_acts_on_its_values():
    class Contrary(QLearning):
        def act(self, obs, explore=True):
            return 0

    env = sbq_envs.make("FrozenLake-v1")
    assert Trainer(build(RandomAgent, env), env, eval_every=1).train(1).history[-1]["normalised_return"] == 0
    assert Trainer(build(Contrary, env), env, eval_every=1).train(1).history[-1]["mean_return"] == 0
    with pytest.raises(InputError, match="eval_exact needs"):
        Trainer(build(Contrary, env), env, eval_every=1, eval_exact=True).train(1)


def test_a_cap_set_after_construction_reaches_the_model():
    env = TableEnv([[go(0, 1.0)]], max_steps=10)
    env.max_steps = 4
    assert Trainer(build(QLearning, env), env, eval_every=1).train(1).history[-1]["mean_return"] == 4


# The long run


def random_arrays(rng, states, actions, outcomes):
    chances = np.zeros((states, actions, states))
    for pair in np.ndindex(states, actions):
        chances[pair][rng.choice(states, outcomes, replace=False)] = rng.dirichlet(np.ones(outcomes))
    return chances, rng.normal(size=(states, actions))


@given(st.integers(0, 10**6), st.integers(1, 3), st.sampled_from([1e-6, 1.0, 1e6]))
def test_long_run_averages_are_those_of_the_limit(seed, outcomes, scale):
    """With few outcomes, the chains have cycles, traps, and closed classes with averages of their own."""
    rng = np.random.default_rng(seed)
    (chances, rewards), start, averages = random_arrays(rng, 5, 2, outcomes), rng.dirichlet(np.ones(5)), []
    model = model_from_arrays(chances, scale * rewards, start)
    for policy in itertools.product(range(2), repeat=5):
        limit = (np.eye(5) + chances[range(5), policy]) / 2
        for _ in range(50):
            limit = limit @ limit
            limit /= limit.sum(axis=1, keepdims=True)
        averages.append(scale * start @ limit @ rewards[range(5), policy])
        assert model.policy_average(policy) == pytest.approx(averages[-1], abs=1e-8 * scale)
    assert model.optimal_average() == pytest.approx(max(averages), abs=1e-6 * scale)


def test_a_large_slow_chain_is_solved_to_its_closed_form():
    states, up = 2100, 0.45
    moves = scipy.sparse.diags_array([1 - up, up], offsets=[-1, 1], shape=(states, states)).tolil()
    moves[0, 0], moves[-1, -1] = 1 - up, up
    model, ratio = model_from_arrays([moves], -np.arange(states)), up / (1 - up)
    assert model.optimal_average() == pytest.approx(-ratio / (1 - ratio), rel=1e-7)
    assert model.random_average() == pytest.approx(-ratio / (1 - ratio), rel=1e-7)
    values = scipy.sparse.linalg.spsolve((scipy.sparse.eye_array(states) - 0.999 * moves).tocsc(), -np.arange(states))
    np.testing.assert_allclose(model.optimal_q(0.999)[:, 0], values, 1e-10)


def test_a_task_that_ends_has_no_long_run():
    with pytest.raises(InputError, match="no long-run average"):
        random_mdp().finite_model().optimal_average()


# Arrays


def test_every_form_of_array_gives_the_same_model():
    chances, rewards = random_arrays(np.random.default_rng(0), 6, 3, 2)
    chances[1, 2] = chances[5] = 0  # a forbidden action, and a terminal state
    table = [
        [[(p, to, rewards[s, a], to == 5) for to, p in enumerate(chances[s, a]) if p] for a in range(3)]
        for s in range(6)
    ]

    def forms(array):
        by_action = list(array.swapaxes(0, 1))
        pairs = scipy.sparse.coo_matrix(array.reshape(18, 6))
        return array, array.tolist(), pairs, by_action, list(map(scipy.sparse.csc_array, by_action))

    for transitions in forms(chances):
        for paid in (rewards, scipy.sparse.csr_array(rewards), *forms(np.repeat(rewards[..., None], 6, axis=2))):
            found = TableEnv.from_arrays(transitions, paid).finite_model().optimal_q(0.9)
            np.testing.assert_allclose(found, solved(table, 0.9), 0, 1e-9)


@pytest.mark.parametrize(
    ("transitions", "rewards", "message"),
    [
        (np.full((3, 2, 2), 0.5), np.zeros(2), r"pass list\(transitions\)"),
        (np.full((2, 3, 2), 0.4), np.zeros(2), "state 0, action 0 add up to 0.8"),
        ([[[1, 0]], [[2, -1]]], np.zeros(2), "state 1, action 0 is negative"),
        (scipy.sparse.csr_array([[1, 0], [np.nan, 1]]), np.zeros(2), "state 1, action 0 is negative or NaN"),
        (np.full((2, 3, 2), 0.5), np.zeros((3, 2)), r"rewards needs the shape \(2, 3\)"),
        (np.full((2, 1, 2), 0.5), [0, -np.inf], "reward at state 1, action 0 is not finite"),
        ([[[0, 0]], [[0, 1]]], np.zeros(2), "state 0 has no allowed action"),
        ([np.eye(2), np.eye(3)], np.zeros(2), "square and of one size"),
    ],
)
def test_bad_arrays_are_named(transitions, rewards, message):
    with pytest.raises(InputError, match=message):
        model_from_arrays(transitions, rewards)
