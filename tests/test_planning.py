"""The planning agents. Most tasks here are tables, or are stepped from Python, so that few loops are compiled."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from helpers import SEEDS, all_states, assert_same_state, build, cloned_state, events, random_mdp, random_transitions
from planning_reference import SlowKernel, reference_values

import sbq_envs
from sbq_envs import TableEnv
from sbq_torch import InputError, PlanningSBQ, PrioritizedSweeping, Trainer, load
from sbq_torch.agents.planning import planner
from sbq_torch.tasks.description import gap_percent

PLANNERS = [PrioritizedSweeping, PlanningSBQ]
SIZES, THREE = (6, 4), spaces.Discrete(3)
SPACE = spaces.MultiDiscrete(SIZES)


def stock(state, action, rng):
    left = state[0] - rng.integers(4)
    return -abs(left) - 0.3 * action, (min(max(left, 0) + state[1], 5), action), False


def walk(state, action, rng):
    after = (np.clip(state[0] + (action - 1) * (rng.random() < 0.8), 0, 5), (state[1] + 1) % 4)
    return 3.0 if after[0] == 5 else -1.0, after, after[0] == 5


def quirky(state, action, rng):
    """Each pair has chances of its own, which no rule foretells."""
    quirk = np.random.default_rng([*state, action])
    after = (np.clip(state[0] + rng.choice(3, p=quirk.dirichlet([3] * 3)) - 1, 0, 5), action)
    return quirk.normal() + rng.normal(), after, rng.random() < 0.1


def logged(step, tries, seed, sizes=SIZES, actions=3):
    """Every pair, so many times, in a random order."""
    rng, rows = np.random.default_rng(seed), []
    pairs = np.repeat(all_states([*sizes, actions]), tries, axis=0)
    for *state, action in rng.permutation(pairs).tolist():
        reward, after, ended = step(state, action, rng)
        rows.append((state, action, reward, after, ended))
    return [np.array(column) for column in zip(*rows, strict=True)]


def stepped(name, **settings):
    return gymnasium.Wrapper(sbq_envs.make(name, **settings))


@pytest.mark.parametrize("step", [stock, walk, quirky])
@pytest.mark.parametrize("cls", PLANNERS)
def test_values_are_those_of_the_slow_reference(cls, step, monkeypatch):
    monkeypatch.setattr(planner, "_PRECISION", np.array([1e-7, 0.1]))
    log = logged(step, 12, SEEDS[0])
    agent = cls(SPACE, THREE, gamma=0.9).fit(*log).plan()
    state = agent.compiled_state()
    pooled = (
        (SlowKernel(state.kernel, SIZES), state.outlook[0].beta, state.outlook[0].reward_beta)
        if cls is PlanningSBQ
        else ()
    )
    expected = reference_values(log, SIZES, 3, 0.9, *pooled)
    np.testing.assert_allclose(agent.double()(all_states(SIZES)), expected, atol=1e-4)


def test_between_plans_the_queue_keeps_the_values_those_of_the_counts():
    log, more = logged(quirky, 30, SEEDS[0]), logged(quirky, 1, SEEDS[1])
    agent = PrioritizedSweeping(SPACE, THREE, gamma=0.9).fit(*log).plan()
    plans, before = agent.diagnostics()["train/plans"], agent(all_states(SIZES)).numpy()
    more = [column[:20] for column in more]
    more[2] = more[2] * 0 + log[2].max()
    after = agent.fit(*more)(all_states(SIZES)).numpy()
    expected = reference_values([np.concatenate(both) for both in zip(log, more, strict=True)], SIZES, 3, 0.9)
    assert agent.diagnostics()["train/plans"] == plans
    assert np.abs(after - expected).max() < 0.2 * np.abs(before - expected).mean()


def test_without_pooling_it_is_prioritized_sweeping():
    env = random_mdp()
    agents = build(PrioritizedSweeping, env), build(PlanningSBQ, env, pooling=False)
    assert_same_state(*(Trainer(agent, env, seed=1).train(2000).agent for agent in agents))


def test_own_counts_correct_a_structure_that_is_wrong():
    """With 200 tries a pair, the pooled values must be near those of the counts alone."""
    log = logged(quirky, 200, SEEDS[0])
    values = PlanningSBQ(SPACE, THREE, gamma=0.9).fit(*log).plan()(all_states(SIZES)).numpy()
    expected = reference_values(log, SIZES, 3, 0.9)
    assert np.abs(values - expected).max() < 0.1 * np.ptp(expected)


def test_one_exception_to_a_certain_rule_is_believed_at_once():
    def climb(state, action, _):
        return -1.0, (min(state[0] + action, 5), state[1]), min(state[0] + action, 5) == 5

    log = logged(climb, 1, 0)
    is_trap = (log[0] == [1, 2]).all(axis=1) & (log[1] == 2)
    agent = PlanningSBQ(SPACE, THREE).fit(*(column[~is_trap] for column in log)).plan()
    assert agent.act([1, 2], explore=False) == 2
    agent.update([1, 2], 2, -1.0, [0, 2], False)
    assert agent.act([1, 2], explore=False) == 1 and agent.act([1, 1], explore=False) == 2


@pytest.mark.parametrize("cls", PLANNERS)
def test_hope_finds_a_reward_that_a_random_walk_would_miss(cls):
    def river(state):
        down, up = max(state - 1, 0), min(state + 1, 11)
        swim = [
            (chance, after, float(state == 11), False) for chance, after in [(0.05, down), (0.6, state), (0.35, up)]
        ]
        return [[(1.0, down, 0.005 * (state == 0), False)], swim]

    env = TableEnv([river(state) for state in range(12)], np.eye(12)[0], max_steps=200)
    agents = [Trainer(build(cls, env, seed), env, seed=seed).train(4000).agent for seed in SEEDS]
    assert np.median([agent(np.arange(12)).argmax(dim=1).sum() for agent in agents]) == 12


def test_pooling_learns_lost_sales_from_a_few_thousand_steps_and_says_how():
    env, gaps = stepped("lost-sales", lead_time=2), {cls: [] for cls in PLANNERS}
    model, causes = env.unwrapped.finite_model(), []
    for cls in PLANNERS:
        for seed in SEEDS:
            agent = Trainer(build(cls, env, seed), env, seed=seed).train(4000).agent
            gaps[cls].append(gap_percent(model.greedy_average(agent), model.optimal_average()))
            causes += [agent.dependencies(["stock", "due"])] if cls is PlanningSBQ else []
    assert np.median(gaps[PlanningSBQ]) < 2 and np.median(gaps[PrioritizedSweeping]) > 10
    true = {"stock'": ["stock", "due"], "due'": ["action"], "end": [], "reward": ["stock"]}
    assert all(np.median([found[effect] == true[effect] for found in causes]) for effect in true)


def test_the_thing_that_an_action_picks_is_found():
    def serve(state, action, rng):
        return float(state[(action + 1) % 4]) ** 2, rng.integers(3, size=4), False

    log, states = logged(serve, 1, SEEDS[0], [3] * 4, 4), all_states([3] * 4)
    agent = PlanningSBQ(spaces.MultiDiscrete([3] * 4), spaces.Discrete(4), gamma=0)
    values = agent.fit(*(column[:200] for column in log)).plan()(states).numpy()
    assert (states[np.arange(81), (values.argmax(axis=1) + 1) % 4] == states.max(axis=1)).all()


def test_it_acts_well_in_a_space_too_large_to_list_and_keeps_little():
    """Each of 30 switches pays while it is on, and fails at random. An action turns one of the first five on."""
    rng = np.random.default_rng(SEEDS[0])
    obs, actions = rng.integers(2, size=(1500, 30)), rng.integers(5, size=1500)
    after = obs * (rng.random(obs.shape) > 0.05)
    after[np.arange(1500), actions] = 1
    agent = PlanningSBQ(spaces.MultiBinary(30), spaces.Discrete(5), gamma=0.5)
    agent.fit(obs, actions, after.sum(axis=1), after, np.zeros(1500, bool)).plan()
    unseen = rng.integers(2, size=(200, 30))
    unseen[:, :5] = 1 - np.eye(5, dtype=int)[np.arange(200) % 5]
    assert (agent.predict(unseen, deterministic=True)[0] == np.arange(200) % 5).mean() > 0.9
    assert sum(tensor.nbytes for tensor in agent.state_dict().values()) < 10e6


@pytest.mark.parametrize("planning", [300, 5000])
def test_planning_bounds_the_work(planning, monkeypatch):
    work, make_plan = [], planner.make_plan

    def counted(plan, sweeping):
        enough = make_plan(plan, sweeping)
        work.append(plan.value.agent.graph.cursor[0].work)
        return enough

    monkeypatch.setattr(planner, "make_plan", counted)
    env = stepped("lost-sales", lead_time=5)
    Trainer(build(PlanningSBQ, env, planning=planning), env).train(10_000)
    assert 0 < sum(work) < planning * (10_000 + planner.HEAD_START)


def test_the_unit_of_rewards_changes_nothing():
    envs = [random_mdp(scale) for scale in (1, 2.0**-12, 2.0**12)]
    agents = [Trainer(build(PlanningSBQ, env), env, seed=1).train(1500).agent for env in envs]
    for agent, scale in zip(agents[1:], (2.0**-12, 2.0**12), strict=True):
        assert torch.equal(agent.visits, agents[0].visits)
        torch.testing.assert_close(agent(all_states((3, 4))) / scale, agents[0](all_states((3, 4))))


@pytest.mark.parametrize("envs", [0, 3])
@pytest.mark.parametrize("cls", PLANNERS)
def test_resuming_is_exact(cls, envs, tmp_path):
    def trainer(folder):
        make = lambda: stepped("lost-sales", lead_time=4, max_steps=50)  # noqa: E731
        env = SyncVectorEnv([make] * envs) if envs else make()
        options = {"seed": 2, "eval_every": 450, "eval_episodes": 1, "eval_exact": False}
        return Trainer(build(cls, env), env, tmp_path / folder, **options)

    whole = trainer("whole").train(900)
    for steps in (6, 291, 603):
        trainer("parts").train(steps)
    assert_same_state(whole.agent, load(tmp_path / "parts"))


def test_reading_values_changes_nothing_and_an_untrained_agent_can_plan():
    agent = PlanningSBQ(SPACE, THREE).plan().fit(*(column[:30] for column in logged(stock, 1, 0)))
    before = cloned_state(agent)
    assert agent(all_states(SIZES)).isfinite().all() and agent.dependencies().table.any()
    assert_same_state(agent, before)


def test_the_dependencies_are_drawn(tmp_path):
    env = random_mdp()
    Trainer(build(PlanningSBQ, env), env, tmp_path, eval_every=100).train(200)
    assert "kernel/dependencies" in events(tmp_path).Tags()["images"]


def test_bad_input_is_named():
    many = spaces.MultiBinary(65)
    with pytest.raises(InputError, match="at most 64 factors, not 65"):
        PlanningSBQ(many, THREE)
    assert PlanningSBQ(many, THREE, pooling=False).fit(*random_transitions(many, 3, 50)).steps == 50
    with pytest.raises(InputError, match="one for each of 2 factors, not 1"):
        PlanningSBQ(SPACE, THREE).dependencies(["stock"])
    with pytest.raises(InputError, match="needs discrete actions"):
        PrioritizedSweeping(SPACE, spaces.Box(0, 1, (1,)))


@pytest.mark.parametrize("ends", [False, True])
def test_a_wide_factor_that_is_mere_noise_does_not_stop_pooling(ends):
    space = spaces.MultiDiscrete([2000, 3])
    obs, actions, _, after, _ = map(np.array, random_transitions(space, 3, 1000, SEEDS[0]))
    agent = PlanningSBQ(space, THREE).fit(obs, actions, actions == obs[:, 1], after, np.full(1000, ends)).plan()
    assert (agent.predict(after, deterministic=True)[0] == after[:, 1]).mean() > 0.9
    assert "factor 1" in agent.dependencies()["reward"]


@pytest.mark.parametrize("cls", PLANNERS)
def test_without_a_discount_it_does_not_wait_for_ever(cls):
    def work(state, action, rng):
        done = state[0] + (action and rng.random() < 0.7)
        return 10.0 if done == 6 else -0.1 * action, (min(done, 5),), done == 6

    agent = cls(spaces.MultiDiscrete([6]), spaces.Discrete(2), gamma=1).fit(*logged(work, 50, SEEDS[0], [6], 2)).plan()
    assert agent(all_states([6])).argmax(dim=1).all()


@pytest.mark.parametrize("cls", PLANNERS)
def test_values_of_costs_stay_below_zero_however_far_it_looks(cls):
    env = stepped("criss-cross")
    trainer = Trainer(build(cls, env, SEEDS[0], gamma=1), env, seed=SEEDS[0])
    assert all(trainer.train(500).agent.table().values.max() <= 0 for _ in range(6))


@pytest.mark.parametrize("cls", PLANNERS)
def test_an_action_that_was_never_tried_is_not_chosen_to_escape_a_cost(cls):
    states = np.arange(300) % 3
    agent = cls(THREE, THREE).fit(states, 0 * states, np.array([-1, -1, -100])[states], (states + 1) % 3, states < 0)
    assert not agent.plan()([0, 1, 2]).argmax(dim=1).any()
