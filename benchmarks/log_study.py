"""`fit_log` on simulated logs: the policies, the intervals, a comparison with CQL, speed and export.

python benchmarks/log_study.py returns agents others intervals speed exports
python -m venv runs/d3rlpy && runs/d3rlpy/bin/pip install d3rlpy
CQL_PYTHON=runs/d3rlpy/bin/python python benchmarks/log_study.py cql

Each run's result is kept under --out, so a stage can be stopped and started again.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import polars as pl
import torch
from logged_tasks import GAMMA, OPERATIONS, TASKS, agents_return, logged_return, make_log, task, true_return
from paper_tables import markdown
from stages import results, run_stages, spread

import sbq_envs
from sbq_torch import Trainer, export_policy, fit_log
from sbq_torch.agents.registry import agent_class

SIZES, SEEDS, TUNING_SEED = (10_000, 100_000), range(5), 100
CQL_ALPHAS, CQL_STEPS, CQL_SEEDS = (0.01, 0.1, 1.0), 10_000, range(3)
INTERVALS = [("lost-sales", 100_000), ("sysadmin", 10_000), ("criss-cross", 10_000), ("inventory", 10_000)]


def fitted(name, rows, seed, agent="auto"):
    env, log = task(name), make_log(name, rows, seed)
    agent = agent if agent != "auto" else "q-measure" if log[0].dtype.kind == "f" else "planning-sbq"
    built = agent_class(agent)(env.observation_space, env.action_space, gamma=GAMMA, seed=seed)
    started = time.process_time()
    result = fit_log(built, *log)
    return built, result, time.process_time() - started


def trial(name, rows, seed, agent="auto"):
    built, result, seconds = fitted(name, rows, seed, agent)
    value, logged = agents_return(name, built), logged_return(name)
    truths = zip((result.learned, result.logged, result.gain), (value, logged, value - logged), strict=True)
    holds = [low <= truth <= high for (_, low, high), truth in truths]
    return [value, result.estimate, (result.high - result.low) / 2, result.improved, seconds, *holds]


def trials(out, jobs, name, rows, seeds, agent="auto"):
    """By quantity of `trial`, over the seeds."""
    return np.array([*results(out / "fits", jobs, trial, [(name, rows, seed, agent) for seed in seeds]).values()]).T


def returns_of(names, seeds):
    def stage(out, jobs):
        table = []
        for name in names:
            model = task(name).finite_model() if TASKS[name].exact else None
            best = f"{model.start @ model.optimal_q(GAMMA).max(axis=1):,.0f}" if model else ""
            for rows in SIZES:
                value, estimate, half, improved, seconds, *_ = trials(out, jobs, name, rows, seeds)
                guess = f"{np.median(estimate):,.0f} ± {np.median(half):,.0f}"
                cells = spread(value), best, guess, f"{improved.sum():.0f} of {len(seeds)}", f"{np.median(seconds):.1f}"
                table.append([name, f"{rows:,}", f"{logged_return(name):,.0f}", *cells])
        print(markdown(["Task", "Rows", "Logged", "Learned", "Best", "Estimate", "Established", "CPU s"], table))

    return stage


def agents(out, jobs):
    table = []
    for agent in ("planning-sbq", "q-learning", "q-measure", "dqn"):
        found = [trials(out, jobs, name, SIZES[1], SEEDS[:1], agent) for name in OPERATIONS]
        table.append([agent, *(f"{one[0, 0]:,.0f}" for one in found), f"{np.median([one[4] for one in found]):.1f}"])
    print(markdown(["Agent", *OPERATIONS, "CPU s"], table))


def intervals(out, jobs):
    table = []
    for name, rows in INTERVALS:
        _, _, half, improved, _, *holds = trials(out, jobs, name, rows, range(100))
        table.append(
            [name, f"{rows:,}", *(f"{count.sum():.0f}" for count in (*holds, improved)), f"{np.median(half):.1f}"]
        )
    print(markdown(["Task", "Rows", "Learned", "Logged", "Gain", "Established", "Half the width"], table))


# CQL


def cql_trial(name, rows, seed, alpha):
    obs, actions, rewards, _, _, episodes = make_log(name, rows, seed)
    model = task(name).finite_model()
    with tempfile.TemporaryDirectory() as folder:
        log, result = Path(folder, "log.npz"), Path(folder, "result.npz")
        columns = {"obs": obs, "actions": actions, "rewards": rewards, "episodes": episodes}
        np.savez(log, **columns, states=model.observations, action_count=model.shape[1], gamma=GAMMA)
        command = [os.environ["CQL_PYTHON"], Path(__file__).with_name("cql.py"), log, result, alpha, CQL_STEPS, seed]
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
        with np.load(result) as found:
            return true_return(name, lambda _: found["actions"]), float(found["seconds"])


def cql_trials(out, jobs, name):
    """Its alpha is the one with the best true return on another log, which no user could know. Then by size."""
    tuned = results(out / "cql", jobs, cql_trial, [(name, SIZES[1], TUNING_SEED, alpha) for alpha in CQL_ALPHAS])
    alpha = max(tuned, key=tuned.get)[-1]
    found = [results(out / "cql", jobs, cql_trial, [(name, rows, seed, alpha) for seed in CQL_SEEDS]) for rows in SIZES]
    return alpha, [np.array([*one.values()]).T for one in found]


def cql(out, jobs):
    table = []
    for name in OPERATIONS:
        alpha, by_size = cql_trials(out, jobs, name)
        for rows, (theirs, their_seconds) in zip(SIZES, by_size, strict=True):
            ours, _, _, _, seconds, *_ = trials(out, jobs, name, rows, CQL_SEEDS)
            times = np.median(their_seconds), np.median(seconds)
            cells = spread(theirs), spread(ours), f"{times[0]:.0f}", f"{times[1]:.1f}", f"{times[0] / times[1]:.0f}x"
            table.append([name, f"{rows:,}", f"{alpha:g}", *cells])
    print(markdown(["Task", "Rows", "Alpha", "CQL", "PlanningSBQ", "Its CPU s", "Our CPU s", "Ratio"], table))


# From a file


def _fit_file(folder, name, rows):
    """Megabytes, and then the seconds and peak gigabytes of a whole `sbq fit` process."""
    obs, actions, rewards, _, terminated, episodes = make_log(name, rows, 0)
    state = {f"x{at}": column for at, column in enumerate(obs.T)}
    action = {f"a{at}": column for at, column in enumerate(np.atleast_2d(actions.T))}
    path = folder / "log.csv"
    pl.DataFrame({"episode": episodes, **state, **action, "reward": rewards, "done": terminated}).write_csv(path)
    roles = ["--obs", *state, "--action", *action, "--reward", "reward", "--episode", "episode", "--terminated", "done"]
    script = "from sbq_torch.cli import main; assert not main(); print(open('/proc/self/status').read())"
    command, started = [sys.executable, "-c", script, "fit", path, *roles, "--out", folder / "fit"], time.perf_counter()
    cache = {"NUMBA_CACHE_DIR": str(folder)}
    printed = subprocess.run(command, check=True, capture_output=True, text=True, env=os.environ | cache).stdout
    seconds, peak = time.perf_counter() - started, int(printed.split("VmHWM:")[1].split()[0])
    return [f"{figure:,.1f}" for figure in (path.stat().st_size / 1e6, seconds, peak / 1e6)]


def speed(_out, _jobs):
    first = [("lost-sales", 10**4), ("CartPole", 10**4)]
    large = [(name, 10**6) for name in ("sysadmin", "sysadmin, 20 machines", "CartPole", "inventory")]
    cases = [*first, *(("lost-sales", 10**power) for power in (4, 6, 7)), *large]
    with tempfile.TemporaryDirectory() as folder:
        table = [[name, f"{rows:,}", *_fit_file(Path(folder), name, rows)] for name, rows in cases]
    for row in table[: len(first)]:
        row[0] += ", first launch"
    print(markdown(["Task", "Rows", "File, MB", "Seconds", "Peak memory, GB"], table))


def _trained(env_name, agent, **settings):
    env = sbq_envs.make(env_name)
    built = agent_class(agent)(env.observation_space, env.action_space, seed=0, **settings)
    return Trainer(built, env, seed=0).train(1000 if agent == "sac" else 5000).agent


def _actions_in_table(agent, path, vectors):
    listed, factors = pl.read_csv(path).to_numpy(), agent._factors if hasattr(agent, "_factors") else None
    if agent.axes.discrete.all():
        rows = {tuple(row): at for at, row in enumerate(listed[:, : agent.axes.size].tolist())}
        return listed[[rows[tuple(vector)] for vector in vectors.tolist()], agent.axes.size][:, None]
    bins = [
        np.searchsorted(np.unique(listed[:, 2 * axis + 1]), column, "right") for axis, column in enumerate(vectors.T)
    ]
    return listed[np.ravel_multi_index(bins, factors.sizes), 2 * agent.axes.size][:, None]


def _misses(agent, obs, vectors):
    """Actions that are not the agent's own: in a Box by a thousandth of its range, and else by more than a tie."""
    if agent.actions.continuous:
        own, axes = agent.actions.codes(agent.predict(obs, deterministic=True)[0]), agent.actions.axes
        return int((np.abs(vectors - own) > 1e-3 * (axes.high - axes.low)).any(axis=1).sum())
    with torch.no_grad():
        values = agent.greedy_values(obs).double().numpy()
    taken = values[np.arange(len(obs)), agent.actions.codes(agent.actions.axes.shaped(vectors))]
    return int((values.max(axis=1) - taken > 1e-6 * np.abs(taken)).sum())


def exports(out, _jobs):
    cases = {
        **{
            f"{agent}, lost-sales log": lambda agent=agent: fitted("lost-sales", 10_000, 0, agent)[0]
            for agent in ("planning-sbq", "q-learning", "dqn")
        },
        "planning-sbq, log with lead time 6": lambda: fitted("lost-sales, lead time 6", 10_000, 0)[0],
        "q-measure, inventory log": lambda: fitted("inventory", 10_000, 0)[0],
        "q-measure, inventory log in a Box": lambda: fitted("inventory, Box", 10_000, 0)[0],
        **{
            f"{agent}, taxi": lambda agent=agent: _trained("taxi", agent)
            for agent in ("sbq", "adaptive-sbq", "prioritized-sweeping")
        },
        "q-learning, MountainCar": lambda: _trained("MountainCar-v0", "q-learning"),
        "q-measure, CartPole": lambda: _trained("CartPole-v1", "q-measure"),
        "q-measure on a lattice, MountainCar": lambda: _trained("MountainCar-v0", "q-measure", store="lattice"),
        **{f"{agent}, Pendulum": lambda agent=agent: _trained("Pendulum-v1", agent) for agent in ("q-measure", "sac")},
    }
    table, rng = [], np.random.default_rng(0)
    for name, make in cases.items():
        axes = (agent := make()).axes
        low, high = axes.low.clip(-3), np.where(np.isfinite(axes.high), axes.high, 3) + axes.discrete
        drawn = rng.uniform(low, high, (100_000, axes.size))
        obs = axes.batch(np.where(axes.discrete, np.floor(drawn), drawn))
        export_policy(agent, out / "policy.onnx")
        session = onnxruntime.InferenceSession(out / "policy.onnx")
        chosen = np.concatenate([session.run(None, {"obs": part})[0] for part in np.split(obs, 10)])
        row = [name, _misses(agent, obs, chosen.reshape(len(obs), -1)), ""]
        if "q-measure" not in name and "sac" not in name and "lead time" not in name:
            export_policy(agent, out / "policy.csv")
            row[2] = _misses(agent, obs, _actions_in_table(agent, out / "policy.csv", axes.checked(obs)))
        table.append(list(map(str, row)))
    print(markdown(["Agent", "Other actions from the ONNX file", "From the table"], table))


STAGES = {
    "returns": returns_of(OPERATIONS, SEEDS),
    "others": returns_of([name for name in TASKS if name not in OPERATIONS], SEEDS[:3]),
    "agents": agents,
    "intervals": intervals,
    "cql": cql,
    "speed": speed,
    "exports": exports,
}

if __name__ == "__main__":
    run_stages(__doc__, STAGES, "runs/logs")
