import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import SEEDS, all_states, build, events, random_transitions

import sbq_envs
from sbq_torch import AdaptiveSBQ, QLearning, Trainer

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import variants


def trained(cls, env, steps, seed=0, **settings):
    return Trainer(build(cls, env, seed, **settings), env, seed=seed).train(steps).agent


def test_without_broadcasts_it_is_q_learning():
    space, actions = spaces.MultiDiscrete([3, 4]), spaces.Discrete(3)
    columns, states = random_transitions(space, 3, 500), all_states((3, 4))
    ours = AdaptiveSBQ(space, actions, gamma=0.9, reach=0, merge_idle=False).fit(*columns)
    np.testing.assert_allclose(ours(states), QLearning(space, actions, gamma=0.9).fit(*columns)(states), 0, 1e-9)


def test_an_effect_reaches_the_states_that_had_it_and_no_others():
    agent = AdaptiveSBQ(spaces.Discrete(9), spaces.Discrete(2), gamma=0.5, patience=1e9, min_trust=1, initial_value=0)
    agent.update(1, 0, -1.0, 2, False)  # one step up
    agent.update(4, 0, -1.0, 2, False)  # two steps down, to the same state
    agent.update(2, 1, 10.0, 3, True)
    agent.update(7, 0, -3.0, 8, False)  # one step up again, elsewhere and at another price
    assert agent([1, 4])[:, 0].tolist() == pytest.approx([-1 + 0.5 * 10, -1])


def test_bad_news_about_an_untried_pair_counts_less_than_good_news():
    def predicted(reward, hope):
        agent = AdaptiveSBQ(spaces.Discrete(9), spaces.Discrete(2), min_trust=0.1, hope=hope, initial_value=0)
        agent.update(1, 1, 0.0, 1, False)  # so that state 1 has a row, where action 0 is untried
        agent.update(4, 0, reward, 5, True)
        return float(agent([1])[0, 0])

    trust = 0.5  # with no evidence yet
    assert predicted(8.0, 0.25) == predicted(8.0, 1) == pytest.approx(8 * trust)
    assert predicted(-8.0, 0.25) == pytest.approx(-8 * (1 - (1 - trust) ** 0.25))


def test_a_prediction_loses_trust_each_time_that_another_effect_is_seen():
    agent = AdaptiveSBQ(spaces.Discrete(30), spaces.Discrete(2), min_trust=0.1)
    agent.update(0, 1, 0.0, 0, False)
    trusts = []
    for state in range(1, 6):
        agent.update(state, 0, 8.0, 2 * state + 3, True)  # each with an effect of its own
        trusts.append(float(agent.lookup("weight", [0])[0, 0]))
    assert trusts[0] == 0.5 and (np.diff(trusts) < 0).all()


def test_broadcasts_shrink_once_the_task_has_shown_itself_noisy():
    def received(noisy):
        agent = AdaptiveSBQ(spaces.Discrete(20), spaces.Discrete(2), gamma=0.5, patience=1e9, min_trust=1)
        for visit in range(6):
            agent.update(10, 1, 0.0, 12 + visit * noisy, False)
        agent.update(1, 0, 0.0, 2, False)
        agent.update(2, 1, 10.0, 3, True)
        agent.update(7, 0, 0.0, 8, False)
        return float(agent([1])[0, 0])

    assert received(noisy=False) == pytest.approx(5) and received(noisy=True) < 0.01


def test_it_learns_which_factors_each_action_ignores(tmp_path):
    env = sbq_envs.make("taxi")
    trusts = [trained(AdaptiveSBQ, env, 10_000, seed=seed).trust for seed in SEEDS]
    south, _, east, *_ = torch.stack(trusts).mean(dim=0)
    assert min(south[1:]) > south[0] + 0.05  # only the bottom row stops a move south
    assert min(east[2:]) > east[1] + 0.05
    Trainer(build(AdaptiveSBQ, env), env, tmp_path).train(100)
    tags = events(tmp_path).Tags()
    assert "trust/factor_3" in tags["scalars"] and "trust/action_by_factor" in tags["images"]


def median_return(cls, env, steps, **settings):
    return np.median([env.finite_model().greedy_return(trained(cls, env, steps, seed=s, **settings)) for s in SEEDS])


def test_it_solves_a_maze_long_before_q_learning():
    env = variants.as_table("danger-maze")
    assert median_return(AdaptiveSBQ, env, 6000) > 3  # 95% of the way from random
    assert median_return(QLearning, env, 6000, epsilon=0.05) < -50


def test_its_defaults_settle_on_a_noisy_task():
    assert median_return(AdaptiveSBQ, sbq_envs.make("taxi", is_rainy=True), 200_000) > 3.5  # the optimum is 3.95


@pytest.mark.parametrize("redrawn", [False, True])
def test_factors_that_affect_nothing_are_merged_and_others_are_not(redrawn):
    env = variants.Padded("danger-maze", redrawn)
    idle = [trained(AdaptiveSBQ, env, 6000, seed=seed, merge_idle=True).idle.tolist() for seed in SEEDS]
    assert np.median(idle, axis=0).tolist() == [False, False, False, False, True, True]
    assert not trained(AdaptiveSBQ, env, 6000).idle.any()


def test_merging_ends_for_good_once_the_states_are_well_visited():
    agent = AdaptiveSBQ(spaces.MultiDiscrete([50, 40]), spaces.Discrete(1), merge_idle=True)

    def walk(states, label, laps):
        for state in np.tile(range(states), laps):
            agent.update([state, label], 0, 0.0, [(state + 1) % states, label], False)

    walk(5, 0, 12)
    assert agent.idle.tolist() == [False, True]
    walk(5, 0, 40)
    assert not agent.idle.any()
    for label in range(1, 20):  # so many new pairs that they are thinly visited again
        walk(50, label, 1)
        assert not agent.idle.any()


def test_scrambled_labels_still_give_the_optimal_policy():
    assert median_return(AdaptiveSBQ, variants.permuted("taxi"), 60_000) > 7.5


def test_scrambled_labels_are_not_taken_for_noise():
    env = variants.permuted("lights-out")
    assert not any(trained(AdaptiveSBQ, env, 30_000, seed=seed, merge_idle=True).redrawn.any() for seed in SEEDS)
