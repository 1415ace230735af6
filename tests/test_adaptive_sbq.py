import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from helpers import all_states, build, events, random_transitions

import sbq_envs
from sbq_torch import AdaptiveSBQ, QLearning, Trainer

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import variants


def trained(cls, env, steps, **settings):
    return Trainer(build(cls, env, **settings), env).train(steps).agent


def test_without_broadcasts_it_is_q_learning():
    space, actions = spaces.MultiDiscrete([3, 4]), spaces.Discrete(3)
    columns, states = random_transitions(space, 3, 500), all_states((3, 4))
    ours = AdaptiveSBQ(space, actions, gamma=0.9, reach=0, merge_idle=False).fit(*columns)
    np.testing.assert_allclose(ours(states), QLearning(space, actions, gamma=0.9).fit(*columns)(states), 0, 1e-9)


def test_an_effect_reaches_the_states_that_had_it_and_no_others():
    agent = AdaptiveSBQ(spaces.Discrete(9), spaces.Discrete(2), gamma=0.5, patience=1e9, min_trust=1, merge_idle=False)
    agent.update(1, 0, -1.0, 2, False)  # one step up
    agent.update(4, 0, -1.0, 2, False)  # two steps down, to the same state
    agent.update(2, 1, 10.0, 3, True)
    agent.update(7, 0, -3.0, 8, False)  # one step up again, elsewhere and at another price
    assert agent([1, 4])[:, 0].tolist() == pytest.approx([-1 + 0.5 * 10, -1])


def test_it_learns_which_factors_each_action_ignores(tmp_path):
    env = sbq_envs.make("taxi")
    agent = Trainer(build(AdaptiveSBQ, env), env, tmp_path).train(10_000).agent
    south, east = agent.trust[0], agent.trust[2]
    assert min(south[1:]) > 0.9 > south[0]  # only the bottom row stops a move south
    assert min(east[2:]) > 0.9 > east[1]
    tags = events(tmp_path).Tags()
    assert "trust/factor_3" in tags["scalars"] and "trust/action_by_factor" in tags["images"]


def test_it_solves_a_maze_long_before_q_learning():
    env = variants.as_table("danger-maze")
    model = env.finite_model()
    assert model.greedy_return(trained(AdaptiveSBQ, env, 6000)) > 3  # 95% of the way from random
    assert model.greedy_return(trained(QLearning, env, 6000, gamma=0.95, epsilon=0.05)) < -50


@pytest.mark.parametrize("redrawn", [False, True])
def test_factors_that_affect_nothing_are_merged_and_others_are_not(redrawn):
    agent = trained(AdaptiveSBQ, variants.Padded("danger-maze", redrawn), 6000)
    assert agent.idle.tolist() == [False, False, False, False, True, True]


def test_merging_ends_once_the_states_are_well_visited():
    env = variants.Padded("doorkey")
    trainer = Trainer(build(AdaptiveSBQ, env), env)
    assert trainer.train(5000).agent.idle.any()
    assert not trainer.train(500_000).agent.idle.any()


def test_scrambled_labels_still_give_the_optimal_policy():
    env = variants.permuted("taxi")
    assert env.finite_model().greedy_return(trained(AdaptiveSBQ, env, 60_000)) > 7.5


def test_scrambled_labels_are_not_taken_for_noise():
    assert not trained(AdaptiveSBQ, variants.permuted("lights-out"), 30_000).redrawn.any()
