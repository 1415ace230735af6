import collections
import copy
import itertools

import gymnasium
import numpy as np
import pytest
import scipy.stats
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from helpers import TABULAR, build, random_mdp
from stable_baselines3.common.env_checker import check_env as check_for_sb3

import sbq_envs
from sbq_envs import TableEnv, from_toy_text, so101_reach
from sbq_envs.bumps import optimal_q
from sbq_torch import SBQ, InputError, QLearning, QMeasure, RandomAgent, Trainer, evaluate

MODELLED = ["dna-promoter", "lights-out", "danger-maze", "four-room", "doorkey", "lavagap", "taxi"]


def play(env, seed, steps=60):
    env.action_space.seed(seed)
    trace = [env.reset(seed=seed)[0].tolist()]
    for _ in range(steps):
        obs, *outcome, _ = env.step(env.action_space.sample())
        assert env.observation_space.contains(obs)
        trace.append((obs.tolist(), *outcome))
        if any(outcome[1:]):
            trace.append(env.reset()[0].tolist())
    return trace


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", sbq_envs.BENCHMARKS)
def test_the_contract(name):
    env = gymnasium.make(sbq_envs.BENCHMARKS[name].gym_id, render_mode="rgb_array")
    check_env(env)
    check_for_sb3(env)
    assert play(env, 1) == play(copy.deepcopy(env), 1) != play(env, 2)
    pictures = [(play(env, seed, steps=20), env.render())[1] for seed in range(4)]
    assert pictures[0].dtype == np.uint8 and pictures[0].shape[2] == 3 and np.ptp(pictures, axis=0).any()


@pytest.mark.parametrize(
    ("name", "best"),
    [
        ("danger-maze", "13.67"),
        ("four-room", "8.92"),
        ("taxi", "7.93"),
        ("doorkey", "0.965"),
        ("lavagap", "0.952"),
        ("dna-promoter", "1.000"),
        ("lights-out", "1.000"),
    ],
)
def test_optimal_returns(name, best):
    assert f"{sbq_envs.make(name).finite_model().optimal_return():.{len(best.partition('.')[2])}f}" == best


def assert_follows(env, model, steps=6000):
    """Every transition is possible, and surprises come as often as the model says."""
    number = {tuple(np.ravel(obs)): state for state, obs in enumerate(model.observations)}
    rng, chances, variance, state = np.random.default_rng(0), [], 0.0, None
    env.reset(seed=0)
    for _ in range(steps):
        if state is None:
            state, clock = number[tuple(np.ravel(env.reset()[0]))], 0
            assert model.start[state] > 0
        action, clock = int(rng.integers(model.shape[1])), clock + 1
        obs, reward, terminated, truncated, _ = env.step(action)
        entries = slice(*model.offsets[state * model.shape[1] + action :][:2])
        state, odds = number[tuple(np.ravel(obs))], model.probability[entries]
        rewards = model.reward[entries] * (1 - model.reward_decay * clock)
        seen = (
            (model.next_state[entries] == state)
            & (np.abs(rewards - reward) < 1e-9)
            & (model.terminated[entries] == terminated)
        )
        assert seen.any() and truncated == (clock == model.max_steps)
        likeliest = odds[model.next_state[entries] == model.next_state[entries][odds.argmax()]].sum()
        chances.append((state == model.next_state[entries][odds.argmax()]) - likeliest)
        variance += likeliest * (1 - likeliest)
        state = None if terminated or truncated else state
    assert abs(sum(chances)) <= 4 * np.sqrt(max(variance, 0)) + 1e-6


@pytest.mark.parametrize("name", MODELLED)
def test_sampled_transitions_and_starts_match_the_model(name):
    env = sbq_envs.make(name)
    model = env.finite_model()
    assert_follows(env, model)
    starts = collections.Counter(tuple(env.reset()[0]) for _ in range(1000 if model.reward_decay else 20_000))
    order = np.argsort(model.start, kind="stable")[-np.count_nonzero(model.start) :]
    counts = np.array([starts[tuple(obs)] for obs in model.observations[order]])
    assert scipy.stats.chisquare(counts, model.start[order] * starts.total()).pvalue > 1e-4


@pytest.mark.parametrize(
    ("name", "options"),
    [("Taxi-v4", {}), ("Taxi-v4", {"is_rainy": True}), ("FrozenLake8x8-v1", {}), ("CliffWalkingSlippery-v1", {})],
)
def test_toy_text_tables_match_gymnasium(name, options):
    table = sbq_envs.make(name, **options)
    assert isinstance(table, TableEnv) and isinstance(table.observation_space, spaces.MultiDiscrete)
    for env in (sbq_envs.with_factors(gymnasium.make(name, **options)), table):
        assert_follows(env, table.finite_model())


def test_taxis_factors_are_gymnasiums():
    env = sbq_envs.make("Taxi-v4", fickle_passenger=True)
    assert env.reset(seed=5)[0].tolist() == list(env.unwrapped.decode(env.unwrapped.s))


def test_compiled_minigrid_is_the_same_mdp():
    assert_follows(sbq_envs.make("lavagap", compiled=True), sbq_envs.make("lavagap").finite_model())


def test_the_solver_by_hand():
    table = [
        [[(0.5, 0, 1.0, False), (0.5, 1, 0.0, True), (0.0, 1, 99.0, True)], [(1.0, 1, 0.6, True)]],
        [[(1.0, 1, 50.0, False)]] * 2,
    ]
    model = TableEnv(table, max_steps=2).finite_model()
    assert model.optimal_q(0.5)[0] == pytest.approx([2 / 3, 0.6])  # the terminal state's own rewards never count
    assert model.optimal_return() == pytest.approx(0.5 + 0.5 * 0.6)
    assert model.policy_return([0, 0]) == pytest.approx(0.75)
    assert model.random_return() == pytest.approx(0.55 + 0.25 * 0.55)
    assert model.reachable.tolist() == [True, False]


def test_a_policys_exact_value_matches_its_episodes():
    env = random_mdp()
    agent = Trainer(build(QLearning, env), env).train(20).agent
    returns = evaluate(agent, env, 20_000).returns
    assert env.finite_model().greedy_return(agent) == pytest.approx(returns.mean(), abs=4 * scipy.stats.sem(returns))


def test_dna_and_lights_by_hand():
    dna = sbq_envs.make("dna-promoter", targets=["GT"])
    while (start := dna.reset()[0].tolist()) != [3, 3]:
        assert start != [2, 3]
    assert [(obs.tolist(), *rest) for obs, *rest, _ in map(dna.step, (0, 1))] == [
        ([0, 3], 0, False, False),
        ([2, 3], 1, True, False),
    ]
    lights = sbq_envs.make("lights-out", size=3, slip=0)
    before = lights.reset(seed=0)[0]
    assert (lights.step(1)[0] ^ before).tolist() == [1, 1, 1, 0, 1, 0, 0, 0, 0]


@pytest.mark.parametrize(("name", "options"), [("lights-out", {"size": 5}), ("dna-promoter", {"length": 12})])
def test_larger_sizes_train(name, options):
    env = sbq_envs.make(name, **options)
    trainer = Trainer(build(SBQ, env), env, eval_every=20_000).train(20_000)
    assert trainer.compiled and len(trainer.agent.seen) > 10_000 and env.finite_model() is None


def test_routing_by_hand():
    env = sbq_envs.make("network-routing", arrival=0, service=0, observe_node=True)

    def step(node, action, queues):
        env.reset(seed=0)
        env.state[:] = [node, 7, *(queues.get(at, 0) for at in range(16))]
        obs, reward, terminated, *_ = env.step(action)
        return obs.tolist(), reward, terminated

    assert step(1, 0, {0: 2, 1: 1}) == ([7, 1, 0, 0, 0, 0, 0, 3, 3, 0], -5, False)
    assert step(0, 4, {5: 1})[1:] == (-2, False)
    assert step(5, 2, {})[1:] == (100, True)
    assert step(5, 2, {7: 3})[1:] == (-50, True)
    assert step(1, 1, {})[1:] == (-100, True)


def test_routing_queues_drift_at_their_rates():
    env, moves = sbq_envs.make("network-routing"), []
    for seed in range(1000):
        env.reset(seed=seed)
        env.state[:] = [1, 7, *[1] * 16]
        env.step(0)
        moves += env.state[3:].tolist()
    assert np.bincount(moves) / len(moves) == pytest.approx([0.8 * 0.5, 0.5, 0.2 * 0.5], abs=0.015)


def test_the_arm_tracks_within_its_limits_and_cannot_reach_everything():
    env, successes = sbq_envs.make("so101-reach", start_noise=0), 0
    env.reset(seed=0)
    assert env.state[so101_reach.GRIPPER :] == pytest.approx([0.299, 0, 0.166], abs=1e-3)
    for seed in range(200):
        env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            joints, before = env.state[:3].copy(), so101_reach.distance(env.state)
            _, reward, terminated, truncated, _ = env.step(env.reference_action())
            after = so101_reach.distance(env.state)
            assert reward == pytest.approx(10 * (before - after) - after + 10 * terminated)
            assert (np.abs(env.state[:3]) <= so101_reach.JOINT_RANGES).all() and np.abs(
                env.state[:3] - joints
            ).max() < 0.2501
        successes += terminated
    assert 0.65 < successes / 200 < 0.85 and env.reachable_share() == pytest.approx(0.79, abs=0.02)


@pytest.mark.parametrize(
    "name",
    [
        "DoorKey-6x6",
        "DoorKey-16x16",
        "LavaGapS5",
        "Empty-Random-6x6",
        "DistShift2",
        "LavaCrossingS9N3",
        "SimpleCrossingS11N5",
        "FourRooms",
        "Unlock",
    ],
)
def test_minigrids_factors_tell_apart_all_that_differs(name):
    """Equal factors must mean an equal grid, colours aside. And the wrapper must not change the task."""
    env, real, grids = sbq_envs.make(f"MiniGrid-{name}-v0"), gymnasium.make(f"MiniGrid-{name}-v0").unwrapped, {}
    real.gen_obs = dict
    rng = np.random.default_rng(0)
    for seed in range(60):
        obs, ended = env.reset(seed=seed)[0], False
        real.reset(seed=seed)
        for action in itertools.takewhile(lambda _: not ended, rng.integers(env.action_space.n, size=40)):  # noqa: B023
            kinds = [cell and (cell.type, getattr(cell, "is_open", None)) for cell in real.grid.grid]
            truth = (tuple(real.agent_pos), real.agent_dir, bool(real.carrying), kinds)
            assert env.observation_space.contains(obs) and grids.setdefault(tuple(obs), truth) == truth
            obs, reward, ended, *_ = env.step(action)
            assert (reward, ended) == real.step([0, 1, 2, 3, 5][action])[1:3]
    layouts = collections.defaultdict(set)
    for obs, truth in grids.items():
        layouts[obs[3:]].add(repr(truth[2:]))
    assert all(len(found) == 1 for found in layouts.values())


@pytest.mark.parametrize(
    ("sigma", "sup", "rms"), [(0.02, 0.0324, 0.0101), (0.05, 0.1392, 0.0463), (0.1, 0.2791, 0.1090)]
)
def test_the_smoothing_errors_of_the_illustration(sigma, sup, rms):
    x = np.linspace(0, 1, 2001)
    error = sbq_envs.make("bumps-1d").smoothed_q(x, sigma) - optimal_q(x)
    assert (np.abs(error).max(), np.sqrt(np.mean(error**2))) == pytest.approx((sup, rms), abs=2e-4)


@pytest.mark.parametrize("continuous", [False, True])
def test_the_inventory_reference_matches_simulation(continuous):
    env = sbq_envs.make("inventory", continuous=continuous)
    reference = env.reference()

    class Optimal(RandomAgent):
        def act(self, obs, explore=True):
            return reference.orders(obs[None])[0]

    for cls, expected in zip((RandomAgent, Optimal), reference.scores, strict=True):
        assert evaluate(build(cls, env), env, 40).returns.mean() == pytest.approx(expected, rel=0.02)
    assert env.action_space.contains(Trainer(build(QMeasure, env), env).train(50).agent.act([1.0, 2.0], explore=False))


@pytest.mark.parametrize("cls", TABULAR)
def test_tabular_agents_take_cartpole(cls):
    env = gymnasium.make("CartPole-v1")
    assert evaluate(Trainer(build(cls, env), env).train(20_000).agent, env, 10).returns.mean() > 35


ROW = [[(1.0, 0, 0.0, False)]]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: sbq_envs.make("dna-promotor"), "did you mean 'dna-promoter'"),
        (lambda: sbq_envs.make("Taxi-v3"), "did you mean 'Taxi-v4'"),
        (lambda: sbq_envs.make("taxi", rainy=True), "did you mean 'is_rainy'"),
        (lambda: sbq_envs.make("Mine-v0"), "module:id"),
        (lambda: sbq_envs.make("taxi", max_steps=2.5), "max_steps must be a whole number"),
        (lambda: sbq_envs.make("dna-promoter", targets=["TATA", "TAXA"]), "target 1 has 'X' at position 2"),
        (lambda: sbq_envs.make("dna-promoter", targets=["TATA", "TA"]), "target 1 .* has 2 bases"),
        (lambda: sbq_envs.make("four-room", map="...\n.?.\n..."), "row 1, column 1 is '[?]'"),
        (lambda: sbq_envs.make("four-room", map=["...", ".."]), "row 1 has 2 cells"),
        (lambda: sbq_envs.make("four-room", map="#.. ..."), r"goal 0 at \(0, 0\) is a wall"),
        (lambda: sbq_envs.make("four-room", map=".#. .#."), "row 0, column 2 is walled off"),
        (lambda: sbq_envs.make("danger-maze", goals=[(0, 0), (8, 1)]), "goal 1"),
        (lambda: sbq_envs.make("network-routing", links=[(0, 1), (2, 3)]), "node 2 has no path"),
        (lambda: sbq_envs.make("so101-reach", target_low=1), "x range"),
        (lambda: TableEnv([ROW, [[(0.5, 0, 0.0, False)]]]), "state 1, action 0 add up to 0.5"),
        (lambda: TableEnv([ROW, [[(1.0, 2, 0.0, False)]]]), "next state at state 1, action 0"),
        (lambda: TableEnv([[[(1.0, 0, np.nan, False)]]]), "reward at state 0, action 0"),
        (lambda: TableEnv([[[(1.0, 0, 0.0)]]]), "outcome at state 0, action 0"),
        (lambda: TableEnv({0: ROW, 2: ROW}), "no list at state 1"),
        (lambda: TableEnv([[[(1.0, 1, 0.0, False)]], []]), "state 1 has no allowed action"),
        (lambda: TableEnv([ROW, []], start=1), "state 1 has no allowed action"),
        (lambda: TableEnv([ROW], [0.5]), "add up to 1"),
        (lambda: TableEnv([ROW], factors=[2, 2]), "make 4 states"),
        (lambda: from_toy_text(gymnasium.make("Taxi-v4", fickle_passenger=True)), "fickle"),
        (lambda: from_toy_text(gymnasium.wrappers.ClipReward(gymnasium.make("Taxi-v4"), 0, 1)), "ClipReward"),
        (lambda: from_toy_text(gymnasium.make("Blackjack-v1")), "no P"),
    ],
)
def test_a_malformed_task_names_the_place(attempt, message):
    with pytest.raises(InputError, match=message):
        attempt()


def test_a_map_saved_on_windows_is_the_same_map():
    clean, saved = (
        sbq_envs.make("four-room", map=text) for text in ("...\n.#.\n...", "\ufeff... \r\n.#.\r\n...\r\n\r\n")
    )
    assert play(clean, 0) == play(saved, 0)


def test_a_step_cap_may_be_written_as_a_float():
    assert sbq_envs.make("taxi", max_steps=1e3).max_steps == sbq_envs.make("Taxi-v4", max_episode_steps=1e3).max_steps


@pytest.mark.parametrize(
    "name", ["MiniGrid-Dynamic-Obstacles-5x5-v0", "MiniGrid-KeyCorridorS3R1-v0", "BabyAI-GoToLocal-v0"]
)
def test_any_minigrid_task_shows_its_grid_and_what_is_carried(name, capsys):
    env = sbq_envs.make(name)
    real, rng, missions, carried = env.unwrapped, np.random.default_rng(0), {}, set()
    for seed in range(12):
        obs, ended = env.reset(seed=seed)[0], False
        assert missions.setdefault(tuple(obs[5:9]), real.mission) == real.mission
        while not ended and real.step_count < 60:
            obs, _, ended, *_ = env.step(int(rng.integers(env.action_space.n)))
            assert env.observation_space.contains(obs) and (obs[3] != 1) == bool(real.carrying)
            assert np.array_equal(obs[9:], real.grid.encode().transpose(1, 0, 2).ravel())
            carried.add(obs[3])
    assert len(carried) > 1 or "Obstacles" in name
    assert Trainer(build(SBQ, env), env, eval_every=50, eval_episodes=1).train(50).steps == 50
    assert not capsys.readouterr().out
