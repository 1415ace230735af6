"""The operations problems, their models, and how continuing tasks are reported."""

import collections
import io

import gymnasium
import numpy as np
import pytest
import scipy.stats
from gymnasium import spaces
from helpers import build, events, rows, sbq
from PIL import Image

import sbq_envs
from sbq_torch import CompiledEnv, Dynamics, InputError, QLearning, RandomAgent, Trainer, enumerate_model, evaluate
from sbq_torch.jit import inline
from sbq_torch.streams import below, choose, happens
from sbq_torch.tasks.description import heuristic_gap
from sbq_torch.training.policy_picture import policy_picture
from sbq_torch.training.policy_table import read_policy_table

SMALL = {
    "lost-sales": {"lead_time": 2, "max_stock": 12, "max_order": 7},
    "criss-cross": {"max_queue": 3},
    "sysadmin": {"machines": 4},
    "perishable": {},
}


@pytest.mark.parametrize(
    ("name", "settings", "cost"),
    [
        ("lost-sales", {}, 6.531),
        ("lost-sales", {"lead_time": 1, "penalty": 19, "max_order": 14}, 6.676),
        ("lost-sales", {"demand": "geometric", "lead_time": 2, "penalty": 4, "max_stock": 60}, 10.240),
        ("criss-cross", {}, 2.829),
        ("criss-cross", {"arrival": 0.3, "second_service": 1.5}, 0.671),
        ("perishable", {}, 15.921),
        ("perishable", {"oldest_first": True}, 14.954),
    ],
)
def test_the_published_optima(name, settings, cost):
    model = sbq_envs.make(name, **settings).finite_model()
    assert -model.optimal_average() == pytest.approx(cost, abs=5e-4)
    assert model.policy_average(model.optimal_policy().argmax(axis=1)) == pytest.approx(model.optimal_average(), 1e-8)


def test_sysadmins_published_returns():
    model = sbq_envs.make("sysadmin").finite_model()
    found = model.optimal_return(), model.random_return(), model.policy_return(np.full(1024, 10))
    assert found == pytest.approx((342.68, 215.94, 158.18), abs=5e-3)


@pytest.mark.parametrize("name", SMALL)
def test_episodes_have_the_models_mean_and_spread(name):
    env = sbq_envs.make(name, **SMALL[name], max_steps=10)
    model, agent = env.finite_model(), Trainer(build(QLearning, env), env).train(300).agent
    returns, score = evaluate(agent, env, 40_000).returns, model.score(model.greedy_chain(agent))
    assert score.mean_return == pytest.approx(returns.mean(), abs=5 * scipy.stats.sem(returns))
    assert score.std_return == pytest.approx(returns.std(), rel=0.03)


@pytest.mark.parametrize("name", SMALL)
def test_the_heuristic_is_near_the_optimum_but_not_past_it(name):
    assert -1e-6 < heuristic_gap(sbq_envs.make(name, **SMALL[name])) < 4


def test_a_task_too_large_to_solve_is_scored_against_its_heuristic():
    env = sbq_envs.make("lost-sales", lead_time=8)
    row = Trainer(build(QLearning, env), env, eval_every=1, eval_episodes=200).train(1).history[0]
    assert env.finite_model() is None and abs(row["normalised_return"]) < 0.1
    assert row["reward_per_step"] == row["mean_return"] / 200 and "gap_percent" not in row


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("lost-sales", {"demand": "poison"}, "did you mean 'poisson'"),
        ("criss-cross", {"arrival": 0}, "arrival must be above 0"),
        ("sysadmin", {"links": [[0, 0]]}, "two different nodes"),
        ("sysadmin", {"links": [[0, 1]], "machines": 3}, "not both"),
        ("perishable", {"waste_cost": -1}, "waste_cost must be at least 0"),
    ],
)
def test_bad_settings_are_named(name, settings, message):
    with pytest.raises(InputError, match=message):
        sbq_envs.make(name, **settings)


# A user's own task

DIE = np.array([0.0, 0.25, 0.75, 0.0])


@inline
def reset(params, state, stream):
    state[0] = 1 + happens(stream, 0.25)


@inline
def step(params, state, action, stream):
    if params[0] == 1:
        return float(below(stream, 2)), False
    state[0] = min(state[0] + choose(stream, DIE) * action, 3 + params[0])
    return 4.0 * happens(stream, 0.5), state[0] == 3


@inline
def mask(params, state, out):
    out[0] = state[0] == 1


def walk(fault=0):
    env = CompiledEnv(spaces.Discrete(3, start=1), spaces.Discrete(2), state=np.zeros(1, int), params=(fault,))
    env.dynamics = Dynamics(reset, step, mask=mask)
    return env


def test_a_model_is_enumerated_from_the_draws_of_a_step():
    model = enumerate_model(walk())
    assert model.observations.tolist() == [1, 2, 3] and model.start.tolist() == [0.75, 0.25, 0]
    assert model.allowed.tolist() == [[True, True], [False, True], [False, True]]
    onward = slice(*model.offsets[1:3])
    assert (model.next_state[onward].tolist(), model.probability[onward].tolist()) == ([1, 2], [0.25, 0.75])
    assert model.terminated[onward].tolist() == [False, True] and (model.reward == 2).all()
    assert model.score(model.greedy_chain(lambda obs: np.zeros((len(obs), 2))), 1).std_return == pytest.approx(2)
    assert enumerate_model(walk(), max_entries=6) and enumerate_model(walk(), max_entries=4) is None


@pytest.mark.parametrize(("fault", "message"), [(1, "only with choose and happens"), (2, r"can reach \[4\]")])
def test_what_cannot_be_enumerated_is_named(fault, message):
    with pytest.raises(InputError, match=message):
        enumerate_model(walk(fault))


def test_draws_follow_their_chances():
    stream = np.ones(1, dtype=np.int64)
    with np.errstate(over="ignore"):
        counts = collections.Counter((choose(stream, DIE), bool(happens(stream, 0.2))) for _ in range(3000))
    assert sorted(counts) == [(1, False), (1, True), (2, False), (2, True)]
    assert scipy.stats.chisquare([counts[key] for key in sorted(counts)], [600, 150, 1800, 450]).pvalue > 1e-4


# Reports


def test_the_gap_is_the_cost_over_the_optimal_cost_less_one():
    env = sbq_envs.make("perishable")
    exact, sampled = (
        Trainer(build(RandomAgent, env), env, eval_every=1, eval_exact=exact).train(1).history[-1]
        for exact in (True, False)
    )
    assert exact["reward_per_step"] == env.finite_model().random_average()
    assert exact["gap_percent"] == pytest.approx(100 * (-exact["reward_per_step"] / 15.92061 - 1), rel=1e-5)
    assert sampled["gap_percent"] == pytest.approx(exact["gap_percent"], rel=0.1)
    assert sampled["reward_per_step"] == sampled["mean_return"] / 200


def test_an_optimum_of_zero_has_no_gap():
    chances = np.random.default_rng(0).dirichlet(np.ones(30), (30, 2))
    chances[29, 0], costs = np.eye(30)[29], np.arange(60.0).reshape(30, 2) - 58
    env = sbq_envs.TableEnv.from_arrays(chances, -np.abs(costs))
    row = Trainer(build(RandomAgent, env), env, eval_every=1).train(1).history[-1]
    assert env.finite_model().optimal_average() == 0 > row["reward_per_step"] and "gap_percent" not in row


def test_only_a_continuing_task_has_a_reward_per_step():
    def columns(env):
        return Trainer(build(RandomAgent, env), env, eval_every=1, eval_episodes=1).train(1).history[-1]

    pendulum = gymnasium.make("Pendulum-v1")
    assert "reward_per_step" not in columns(pendulum) | columns(sbq_envs.make("taxi"))
    pendulum.continuing = True
    assert (row := columns(pendulum))["reward_per_step"] == row["mean_return"] / 200


def test_a_study_reports_gaps_and_draws_policies(workspace, capsys):
    command = (
        "train --env perishable --set env.life=3 env.max_order=6 --agent q-learning random --steps 40000 --out out"
    )
    assert sbq(f"{command} --target 10% --factors 2 0") == 0 and "Gap, %" in capsys.readouterr().out
    learned, random = rows("out/summary.csv")
    assert float(learned["gap_percent"]) < 10 < float(random["gap_percent"]) and float(random["heuristic_gap"]) > 0
    assert 0 < float(learned["steps_to_target"]) < float(random["steps_to_target"]) == np.inf

    folder, page = workspace / "out/perishable/q-learning/seed-0", workspace / "out/report.html"
    table, logged = read_policy_table(folder), events(folder).Images("maps/policy")[-1]
    assert 0.3 < np.average(table.learned == table.optimal, weights=table.visits) <= 1
    assert (read_policy_table(workspace / "out/perishable/random/seed-0").learned == -1).all()
    shown = np.asarray(Image.open(io.BytesIO(logged.encoded_image_string)).convert("RGB"), dtype=float)
    chosen, default = (np.asarray(policy_picture(table, factors)) for factors in (["age 2", "age 0"], None))
    assert np.abs(shown - chosen).mean() < np.abs(shown - default).mean()

    before = page.read_text()
    assert before.count("<figure>") == 2 and sbq("report out --target 10% --factors 1 2") == 0
    assert page.read_text() != before
    assert sbq("report out --factors age1 2") == 2 and "did you mean 'age 1'" in capsys.readouterr().err
    assert sbq(f"eval {folder}") == 0 and "% short of the optimum" in capsys.readouterr().out
    assert sbq("tune --env taxi --agent q-learning --target 5%") == 2 and "has no gap" in capsys.readouterr().err
    (folder / "policy.npz").write_bytes(b"PK")
    assert sbq("report out") == 2 and "policy.npz is damaged" in capsys.readouterr().err
