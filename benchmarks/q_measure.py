"""Q-measure-learning: accuracy, time per step, the supremum and inventory, on the lattice and the exact store.

python benchmarks/q_measure.py [accuracy] [cost] [supremum] [inventory]
"""

import sys
import time

import gymnasium
import numpy as np
import torch
from paper_tables import markdown

import sbq_envs
from sbq_torch import QMeasure, Trainer, evaluate
from sbq_torch.studies.plan import plan_pairs

SEEDS = range(5)


def spread(values, form):
    return f"{np.mean(values):{form}} ({np.min(values):{form}} to {np.max(values):{form}})"


def timed(work):
    started = time.process_time()
    result = work()
    return time.process_time() - started, result


def box(axes):
    return gymnasium.spaces.Box(0.0, 1.0, (axes,), np.float64)


def bumps_trainer(gamma, step_sizes, seed):
    env = sbq_envs.make("bumps-1d", gamma=gamma)
    agent = QMeasure(
        env.observation_space, env.action_space, gamma=gamma, bandwidth=0.05, step_sizes=step_sizes, seed=seed
    )
    return Trainer(agent, env, seed=seed)


def accuracy():
    x, rows = np.linspace(0, 1, 401), []

    def error(trainer):
        return np.abs(trainer.agent(x[:, None])[:, 0].numpy() - trainer.env.smoothed_q(x, 0.05)).max()

    for gamma, step_sizes in ((0.75, "tied"), (0.75, "paper"), (0.99, "tied"), (0.99, "paper")):
        errors = [error(bumps_trainer(gamma, step_sizes, seed).train(10**6)) for seed in SEEDS]
        rows.append([str(gamma), step_sizes, spread(errors, ".4f")])
    print(markdown(["gamma", "Step sizes", "Sup error after 1e6 steps"], rows))
    print(f"After 1e8 steps at gamma 0.99, tied: {error(bumps_trainer(0.99, 'tied', 0).train(10**8)):.4f}")


def literal(states, rewards, gamma, sigma):
    """The published recursion in NumPy. Returns q, and the seconds of its last 1,000 steps."""
    u, w = np.zeros((2, len(rewards)))

    def q(x, count):
        kernel = np.exp(-((states[:count] - x) ** 2).sum(axis=1) / (2 * sigma**2))
        return kernel @ w[:count] / (kernel @ u[:count])

    for n, reward in enumerate(rewards):
        if n == len(rewards) - 1000:
            started = time.process_time()
        alpha, beta = (n + 1) ** -0.9, 1 / (n + 1)
        u[:n] *= 1 - beta
        u[n] = beta
        target = reward + gamma * q(states[n + 1], n + 1)
        w[:n] *= 1 - alpha
        w[n] = alpha * target
    return lambda x: q(x, len(rewards)), time.process_time() - started


def cost():
    bumps_trainer(0.75, "tied", 0).train(10)
    ratios = []
    for seed in SEEDS:
        young, old = (bumps_trainer(0.75, "tied", seed).train(steps) for steps in (5000, 10**6))
        ratios.append(timed(lambda: old.train(10_000))[0] / timed(lambda: young.train(10_000))[0])  # noqa: B023
    print("Time per step at 1e6 steps over that at 1e4:", spread(ratios, ".2f"))
    for axes in (1, 2):
        rng, steps = np.random.default_rng(axes), 100_000
        states = rng.random((steps + 1, axes))
        rewards = np.sin(6 * states[:-1]).sum(axis=1) + rng.normal(size=steps)
        columns = states[:-1], np.zeros(steps, dtype=int), rewards, states[1:], np.zeros(steps, dtype=bool)
        agent = QMeasure(box(axes), gymnasium.spaces.Discrete(1), gamma=0.75, bandwidth=0.05, step_sizes="paper")
        agent.fit(*(column[:1000] for column in columns))
        ours = timed(lambda: agent.fit(*(column[1000:] for column in columns)))[0] / (steps - 1000)  # noqa: B023
        q, seconds = literal(states, rewards, 0.75, 0.05)
        queries = rng.random((200, axes))
        gap = np.abs(agent(queries)[:, 0].numpy() - [q(x) for x in queries]).max()
        print(f"{axes}-d, step 1e5: {ours * 1e6:.2f} us, {seconds / 1000 / ours:,.0f}x NumPy, q within {gap:.1e}")


def supremum():
    """Both searches read the same sums with the same compiled function, so only the search differs."""
    from sbq_torch.agents.q_measure.supremum import height, supremum
    from sbq_torch.jit import native

    @native
    def by_grid(agent, grid, repeats):
        best = -np.inf
        for _ in range(repeats):
            for point in grid:
                best = max(best, height(agent.sums, point, agent.search.slope, 0.0))
        return best

    @native
    def by_ascent(agent, repeats):
        best = -np.inf
        for _ in range(repeats):
            best = max(best, supremum(agent.search, agent.sums, 0.0)[0])
        return best

    rows = []
    for axes, sides in ((1, (9, 33, 129, 513)), (2, (9, 33, 129))):
        rng = np.random.default_rng(0)
        obs, actions = rng.random((20_000, 1)), rng.random((20_000, axes))
        rewards = np.sin(11 * actions + 6 * obs).sum(axis=1) + 0.3 * actions[:, 0]
        agent = QMeasure(box(1), box(axes), bandwidth=0.05, c=1).fit(
            obs, actions, rewards, obs, np.ones(20_000, dtype=bool)
        )
        state, results = agent._bound().state(), []
        grids = [np.stack(np.meshgrid(*[np.linspace(0, 8, side)] * axes), -1).reshape(-1, axes) for side in sides]
        by_ascent(state, 1), by_grid(state, grids[0], 1)
        for query in obs[:30]:
            agent([query])  # leaves this state's sums in place
            searches = [lambda: by_ascent(state, 3), *(lambda grid=grid: by_grid(state, grid, 3) for grid in grids)]  # noqa: B023
            results.append([timed(search) for search in searches])
        seconds, found = np.moveaxis(results, -1, 0)
        shortfall = (found.max(axis=1, keepdims=True) - found).mean(axis=0) / np.abs(found.max(axis=1)).mean()
        for name, took, gap in zip(
            ["scan and ascent", *(f"grid of {side}" for side in sides)], seconds.mean(0), shortfall, strict=True
        ):
            rows.append([f"{axes}-d, {name}", f"{took / 3 * 1e6:,.1f}", f"{gap:.0e}"])
    print(markdown(["Search", "Microseconds", "Mean shortfall from the best found"], rows))


def trained(name, seed, **options):
    (run,) = plan_pairs(name, "q-measure", **options)
    env = run.make_env()
    return Trainer(
        QMeasure(env.observation_space, env.action_space, seed=seed, **run.agent_settings), env, seed=seed
    ).train(run.steps)


def inventory():
    for label, options in {
        "Whole": {},
        "Continuous": {"steps": 500_000, "settings": {"env.continuous": True, "action_bandwidth": 1.0}},
    }.items():
        excess = []
        for seed in SEEDS:
            trainer = trained("inventory", seed, **options)
            env, episodes = trainer.env, 400
            reference = env.reference()

            class Optimal(QMeasure):
                def act(self, obs, explore=True):
                    return reference.orders(obs[None])[0]  # noqa: B023

            # The same starts and demands for both, so that their luck cancels.
            optimal = Optimal(env.observation_space, env.action_space)
            ours, theirs = (evaluate(agent, env, episodes, seed).returns.mean() for agent in (trainer.agent, optimal))
            excess.append(100 * (ours / theirs - 1))
        print(f"{label} orders, {trainer.steps:,} steps, {trainer.cpu_seconds:.0f} s: {spread(excess, '.2f')} % over")


if __name__ == "__main__":
    torch.set_num_threads(1)
    stages = {stage.__name__: stage for stage in (accuracy, cost, supremum, inventory)}
    for stage in sys.argv[1:] or stages:
        stages[stage]()
