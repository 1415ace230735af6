"""Defaults that suit the task: its level and unit of rewards, its noise, and its factors."""

import dataclasses
import itertools

import gymnasium
import numpy as np
import optuna
import pytest
import torch
from gymnasium import spaces
from helpers import LEARNERS, SEEDS, TABULAR, all_states, assert_same_state, build
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import sbq_envs
from sbq_envs import TableEnv
from sbq_torch import SBQ, InputError, QLearning, QMeasure, Trainer, load, plan_study
from sbq_torch.agents.sbq import tiles
from sbq_torch.agents.sbq.quantities import find_quantities
from sbq_torch.studies.value_scale import value_scale

ADAPTING = [*TABULAR, QMeasure]
GRID, THREE = spaces.MultiDiscrete([3, 4]), spaces.Discrete(3)


def perishable():
    return gymnasium.Wrapper(sbq_envs.make("perishable"))  # short runs take less time than compiling a loop


def continuing_task(kind, seed):
    """Twelve states. Moves and rewards are random, or certain; or one reward is the best and by far the commonest."""
    rng = np.random.default_rng(seed)
    chances = rng.dirichlet(np.full(12, 0.02 if kind == "steered" else 1.0), (12, 3))
    if kind in ("certain", "usual"):
        chances = np.eye(12)[np.column_stack([np.roll(range(12), -1), rng.integers(12, size=(12, 2))])]
    rewards = rng.normal(size=(12, 3, 12)) + rng.normal(size=(12, 3, 1))
    return chances, np.where(rng.random((12, 3, 1)) < 0.85, 0, -np.abs(rewards)) if kind == "usual" else rewards


@pytest.mark.parametrize("kind", ["noisy", "steered", "certain", "usual"])
@pytest.mark.parametrize("cls", ADAPTING)
@settings(max_examples=4, phases=[Phase.generate])
@given(
    seed=st.integers(0, 1000),
    shift=st.integers(-9999, 9999).map(lambda tenths: tenths / 10),
    scale=st.floats(1e-3, 1e3),
)
def test_the_level_and_unit_of_rewards_do_not_change_what_is_learned(cls, kind, seed, shift, scale):
    chances, rewards = continuing_task(kind, seed)
    found = []
    for paid in (rewards, scale * (rewards + shift)):
        env = TableEnv.from_arrays(chances, paid, factors=(3, 4), max_steps=50)
        found.append(Trainer(build(cls, env, seed), env, seed=seed).train(3000).agent.greedy_values(all_states((3, 4))))
    values, restored = found[0], found[1] / scale - shift / (1 - 0.99)
    best = restored.argmax(dim=1, keepdim=True)
    assert (values.gather(1, best) >= values.amax(dim=1, keepdim=True) - 1e-6).all()
    torch.testing.assert_close(restored.amax(dim=1), values.amax(dim=1), rtol=0, atol=1e-4)


@pytest.mark.parametrize("cls", [QLearning, SBQ])
def test_a_search_at_a_constant_cost_is_the_textbooks(cls):
    """Until the goal is found, there is nothing to show what a step costs. Then all is as if it had been known."""
    chances = np.eye(100)[np.column_stack([np.arange(-3, 97).clip(0), np.arange(1, 101).clip(0, 99)])]
    chances[99] = 0
    env = TableEnv.from_arrays(chances, np.full(100, -1.0), factors=(1, 100), max_steps=2000)
    ours, textbook = (
        Trainer(build(cls, env, alpha=0.9, epsilon=0.05, **more), env) for more in ({}, {"initial_value": 0})
    )
    assert ours.train(600).agent.value_level == pytest.approx(-100)
    while ours.agent.value_level:
        ours.train(100)
    values = [side.train(ours.steps - side.steps).agent.lookup("q", all_states((1, 99))) for side in (ours, textbook)]
    assert values[1].min() < -5
    np.testing.assert_allclose(*values, 0, 1e-9)


@pytest.mark.parametrize("cls", ADAPTING)
def test_a_late_first_termination_keeps_what_was_learned(cls):
    states, actions = all_states((5, 1))[np.arange(20_001) % 5], np.arange(20_000) // 5 % 2
    log = states[:-1], actions, actions, states[1:], np.zeros(20_000, dtype=bool)
    agent = cls(spaces.MultiDiscrete([6, 1]), spaces.Discrete(2), gamma=0.9).fit(*log)
    agent.update([5, 0], 0, 1.0, [5, 0], True)
    agent.check_values()
    assert agent.value_level == 0
    np.testing.assert_allclose(agent(states[:5]), [[9, 10]] * 5, atol=0.15)


@pytest.mark.parametrize("cls", TABULAR)
def test_a_distant_goal_is_found_although_costs_are_noisy(cls):
    def outcomes(state, move):
        reached = min(max(state + move, 0), 59)
        return [(1 / 3, reached, -(1 + state / 60) * size, reached == 59) for size in (0.5, 1, 1.5)]

    env = TableEnv([[outcomes(state, move) for move in (-2, 1)] for state in range(60)], factors=(1, 60), max_steps=500)
    trainers = [Trainer(build(cls, env, seed), env, seed=seed).train(600) for seed in SEEDS]
    assert all(trainer.agent.task_is_noisy for trainer in trainers)
    assert np.median([env.finite_model().greedy_return(trainer.train(60_000).agent) for trainer in trainers]) > -100


def test_sbq_nears_the_optimum_of_lost_sales_with_its_defaults():
    env = sbq_envs.make("lost-sales")
    trainers = [Trainer(build(SBQ, env, seed), env, seed=seed, eval_every=100_000).train(100_000) for seed in SEEDS]
    assert np.median([trainer.history[-1]["gap_percent"] for trainer in trainers]) < 6
    assert trainers[0].agent.quantities_in_use == [0, 1, 2]


@pytest.mark.parametrize("cls", ADAPTING)
def test_defaults_beat_random_on_a_task_with_costs(cls):
    env = sbq_envs.make("perishable")
    agents = [Trainer(build(cls, env, seed), perishable(), seed=seed).train(13_310).agent for seed in SEEDS]
    assert np.median([env.finite_model().greedy_average(agent) for agent in agents]) > -18  # from -31.8 to -15.9


@pytest.mark.parametrize("cls", ADAPTING)
@pytest.mark.parametrize("pause", [40, 300, 900])
def test_a_noisy_run_resumes_exactly(cls, pause, tmp_path):
    def train(folder, steps):
        env = perishable()
        trainer = Trainer(build(cls, env), env, tmp_path / folder, eval_every=1500, eval_episodes=1)
        return trainer.train(steps - trainer.steps).agent

    train("paused", pause)
    assert_same_state(whole := train("whole", 1500), train("paused", 1500))
    assert torch.equal(load(tmp_path / "whole")(all_states((11, 11))), whole(all_states((11, 11))))


@pytest.mark.parametrize("cls", TABULAR)
def test_a_state_carries_its_level_into_an_agent_of_either_kind(cls):
    env, states = perishable(), all_states((11, 11))
    adapting, textbook = (Trainer(build(cls, env, **more), env).train(700).agent for more in ({}, {"initial_value": 0}))
    twin = build(cls, env)
    for source in (adapting, textbook, adapting):
        twin.load_state_dict(source.state_dict())
        assert torch.equal(twin(states), source(states)) and twin.task_is_noisy == (source is adapting)


def test_a_subclass_that_writes_the_tables_sees_true_values():
    class Halving(QLearning):
        def update(self, obs, action, reward, next_obs, terminated):
            super().update(obs, action, reward, next_obs, terminated)
            row, next_row = self.row(obs), self.row(next_obs)
            q = self.tables.q
            q[row, action] += (reward + self.gamma * q[next_row].max() - q[row, action]) / 2

    env = sbq_envs.make("perishable")
    ours, textbook = (Trainer(build(Halving, env, **more), env).train(600).agent for more in ({}, {"initial_value": 0}))
    assert ours.value_level == 0 and torch.equal(ours.q, textbook.q)


def test_a_table_may_be_filled_before_learning():
    agent = QLearning(GRID, THREE)
    row = agent.row([2, 3])
    agent.tables.q[row] = [1, 5, 2]
    agent.update([0, 0], 0, -1.0, [0, 1], False)
    assert agent.row([2, 3]) == row and agent([[2, 3]]).tolist() == [[1, 5, 2]]


# Evidence


def costly_log(space, actions, rows=400):
    rng, _ = np.random.default_rng(0), space.seed(0)
    obs = [space.sample() for _ in range(rows + 1)]
    return obs[:-1], rng.choice(actions, rows), -10 - rng.random(rows), obs[1:], rng.random(rows) < 0.02


@pytest.mark.parametrize("start", [{}, {"initial_value": 50}])
@pytest.mark.parametrize("cls", LEARNERS)
def test_a_greedy_choice_keeps_to_actions_with_evidence(cls, start):
    env, states = TableEnv.from_arrays(*continuing_task("noisy", 0), factors=(3, 4)), all_states((3, 4))
    agent = build(cls, env, **(start if hasattr(cls, "initial_value") else {})).fit(*costly_log(GRID, [0, 2]))
    assert 1 not in agent.predict(states, deterministic=True)[0] and agent.act(states[0], explore=False) != 1
    assert not env.finite_model().greedy_policy(agent)[:, 1].any()
    assert agent.act(states[0], explore=False, mask=[False, True, False]) == 1


@pytest.mark.parametrize("cls", ADAPTING)
def test_optimism_still_drives_exploration_and_can_drive_all(cls):
    agent = cls(GRID, THREE, initial_value=50, epsilon=0).fit(*costly_log(GRID, [0, 2]))
    assert agent.act([0, 0]) == 1 != agent.act([0, 0], explore=False)
    agent.needs_evidence = False
    assert agent.act([0, 0], explore=False) == 1


def test_a_continuous_greedy_action_stays_near_the_data():
    space, box = spaces.Box(0, 1, (1,)), spaces.Box(-1, 1, (1,))
    agent = QMeasure(space, box, action_bandwidth=0.02, initial_value=50, epsilon=0)
    agent.fit(*costly_log(space, np.linspace(0.5, 0.7, 9)[:, None]))
    assert 0.35 < agent.act([0.5], explore=False)[0] < 0.85 and not 0.35 < agent.act([0.5])[0] < 0.85


def test_the_paper_preset_is_the_authors_agent():
    for run in plan_study(["taxi", "lost-sales"], ["sbq", "q-learning"], preset="paper", settings={"metric": "auto"}):
        agent = run.trainer().agent
        assert (agent.initial_value, agent.needs_evidence) == (0, False)


# Quantities and tiles


def test_quantities_are_told_from_labels():
    rng, found = np.random.default_rng(SEEDS[0]), []
    for _ in range(9):
        walk, order, label, idle = np.cumsum(rng.choice([-1, 1], 513)), *rng.integers(12, size=(3, 513))
        states = np.column_stack([walk - walk.min(), order, label, idle])
        rewards = order + 3 * rng.normal(size=12)[label] + rng.normal(size=513)
        found.append(find_quantities(states[:-1], states[1:], rewards[:-1]))
    assert (np.mean(found, axis=0) > 0.5).tolist() == [True, True, False, False]


@pytest.mark.parametrize(("quantities", "heard"), [(None, [1, 1]), ([0], [1, 0]), (True, [1, 0]), ([1], [1, 1])])
def test_a_quantity_broadcasts_only_to_nearby_levels(quantities, heard):
    agent = SBQ(spaces.MultiDiscrete([9, 2]), THREE, quantities=quantities, initial_value=0)
    agent.update([0, 0], 0, 1.0, [0, 0], True)
    assert (agent([[1, 0], [8, 0]])[:, 0] > 0).tolist() == heard


@pytest.mark.parametrize(("quantities", "message"), [([2], "at most 1"), ("all", "list of factors")])
def test_bad_quantities_are_named(quantities, message):
    with pytest.raises(InputError, match=message):
        SBQ(GRID, THREE, quantities=quantities)


def test_a_tile_hears_just_the_states_that_share_it():
    sizes, units = [20, 3, 40], np.array([1, 0, 2])
    layout, states = tiles.lay_tiles(sizes, units, 2), all_states(sizes)[::37]
    table = np.zeros((layout.tilings[:, tiles.ROWS].sum(), tiles.FIRST_ACTION + 2))
    state = tiles.Tiles(layout, table, np.zeros(2), np.zeros(len(layout.tilings), dtype=np.uint64))
    rows = np.array([(tiles.add_tiles(state, digits, np.zeros(2)), state.rows.copy())[1] for digits in states])
    for tiling, parts in enumerate(itertools.chain(*tiles._tilings(units))):
        cells = np.column_stack([(states[:, factor] + shift) // width for factor, width, shift in parts])
        assert ((cells[:, None] == cells).all(axis=-1) == (rows[:, None, tiling] == rows[:, tiling])).all()


# Tuning


@pytest.mark.parametrize(("task", "low", "high"), [("lost-sales", -1000, -500), ("taxi", 1e-3, 20), ("taxi", -300, -1)])
def test_a_search_draws_initial_values_on_the_tasks_scale(task, low, high, tmp_path):
    run = dataclasses.replace(plan_study(task, "q-learning", out=tmp_path)[0], folder=None)
    study, scale, drawn = optuna.create_study(sampler=optuna.samplers.RandomSampler(0)), value_scale([run], [0.99]), []
    for _ in range(100):
        (trial := study.ask()).set_user_attr("value_scale", scale)
        drawn.append(QLearning.search_space(trial)["initial_value"])
    assert None in drawn and sum(low < value < high for value in drawn if value is not None) >= 3
