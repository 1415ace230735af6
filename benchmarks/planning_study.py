"""PlanningSBQ with its defaults, beyond the paper's tasks. Run `race` and `speed` on a quiet machine.

python benchmarks/planning_study.py operations hard-queues long-lead unstructured held-out race speed
"""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np
import variants
from operations_study import SEEDS, gaps
from paper_tables import EXACT_TASKS, markdown, speed_up, steps_text
from stages import run_stages

import sbq_envs
from sbq_torch import Trainer
from sbq_torch.agents.registry import agent_class
from sbq_torch.studies.curves import Curves
from sbq_torch.studies.report import cell
from sbq_torch.tasks.description import gap_percent, heuristic_gap

PLANNERS = ["prioritized-sweeping", "planning-sbq"]
OPERATIONS = [
    *(
        ("lost-sales", {"lead_time": lead_time, "penalty": penalty}, [10_000, 100_000])
        for lead_time in (2, 3, 4)
        for penalty in (4, 9)
    ),
    ("sysadmin", {}, [2000]),
    ("perishable", {}, [10_000]),
    ("criss-cross", {}, [50_000]),
]
PERMUTED_STEPS = dict(zip(EXACT_TASKS, [15_000, 35_000, 5000, 4000, 1200, 9000, 5000], strict=True))
# The planning agents were not run on any of these until their design was fixed.
HELD_OUT = {
    "CliffWalking": (lambda: sbq_envs.make("CliffWalking-v1", max_episode_steps=200), 2000),
    "Taxi, rainy": (lambda: sbq_envs.make("Taxi-v4", is_rainy=True), 20_000),
    "MiniGrid SimpleCrossingS9N1": (lambda: sbq_envs.make("MiniGrid-SimpleCrossingS9N1-v0"), 8000),
    "A random table": (variants.random_table, 30_000),
    "Machine replacement": (variants.machine_replacement, 10_000),
    "Lost sales, geometric demand": (
        lambda: sbq_envs.make("lost-sales", demand="geometric", lead_time=2, penalty=19, max_stock=60, max_order=24),
        20_000,
    ),
    "SysAdmin, a ring of 8": (lambda: sbq_envs.make("sysadmin", machines=8), 3000),
    "Perishable, life 3": (lambda: sbq_envs.make("perishable", life=3, oldest_first=True), 20_000),
}


def trainer_for(agent, env, seed, settings=None, **options):
    learner = agent_class(agent)(env.observation_space, env.action_space, seed=seed, **settings or {})
    return Trainer(learner, env, seed=seed, **options)


def curves(agent, env, steps, growth=0.05, episodes=100):
    options = {"eval_every": max(steps // 200, 10), "eval_growth": growth, "eval_episodes": episodes}
    return Curves.from_histories([trainer_for(agent, env, seed, **options).train(steps).history for seed in SEEDS])


def mean_and_worst(found):
    return f"{np.mean(found):.2f} ({np.max(found):.2f})"


def in_processes(function, jobs):
    """Each seed has a fresh process, so that its peak memory is its own."""
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return np.array(list(pool.map(function, SEEDS)))


def operations(_out, _jobs):
    rows, agents = [], ["sbq", *PLANNERS]
    for task, settings, points in OPERATIONS:
        env, name = sbq_envs.make(task, **settings), ", ".join([task, *map("{0[0]}={0[1]}".format, settings.items())])
        found = np.array([gaps(agent, env, points) for agent in agents])
        for at, point in enumerate(points):
            rows.append([name, f"{point:,}", f"{heuristic_gap(env):.2f}", *map(mean_and_worst, found[:, :, at])])
            print(*rows[-1], flush=True)
    print(markdown(["Gap, %", "Steps", "Heuristic", *agents], rows))


def hard_queues(_out, _jobs):
    env = sbq_envs.make("criss-cross", arrival=0.9, max_queue=60, max_steps=100_000)
    model, rows = env.finite_model(), []
    for gamma, steps, seeds in ((0.9999, 1_000_000, SEEDS[:5]), (0.99, 1_000_000, SEEDS[:1])):
        trainers = (trainer_for("planning-sbq", env, seed, {"gamma": gamma}).train(steps) for seed in seeds)
        costs = [-model.greedy_average(trainer.agent) for trainer in trainers]
        rows.append([str(gamma), f"{steps:,}", str(len(seeds)), mean_and_worst(costs)])
        print(*rows[-1], costs, flush=True)
    print(f"The optimum is {-model.optimal_average():.3f}")
    print(markdown(["Discount", "Steps", "Seeds", "Jobs in the system"], rows))


def simulated_cost(env, policy, copies=2000, periods=550, warm_up=50):
    """The cost per period of lost sales under a policy. Every policy meets the same demands."""
    rng, task, costs = np.random.default_rng(0), env.params, []
    states = np.zeros((copies, task.lead_time), int)
    for _ in range(periods):
        left = states[:, 0] - rng.choice(len(task.demand), copies, p=task.demand)
        states = np.column_stack([states[:, 1:], policy(states)])
        states[:, 0] = np.minimum(states[:, 0] + left.clip(0), task.max_stock)
        costs.append(np.maximum(task.holding_cost * left, -task.penalty * left))
    return np.mean(costs[warm_up:])


def long_lead_run(seed, points=(200_000, 500_000)):
    env = sbq_envs.make("lost-sales", lead_time=6)
    trainer, heuristic, found = trainer_for("planning-sbq", env, seed), simulated_cost(env, env.heuristic), []
    for point in points:
        agent = trainer.train(point - trainer.steps).agent
        cost = simulated_cost(env, lambda states, agent=agent: agent.predict(states, deterministic=True)[0])
        found.append(100 * (cost / heuristic - 1))
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())  # ru_maxrss would be the parent's
    return [*found, int(peak[1]) / 2**20]


def long_lead(_out, jobs):
    header = ["Cost over capped base-stock at 200,000, %", "at 500,000", "Peak memory, GB"]
    print(markdown(header, [list(map(mean_and_worst, in_processes(long_lead_run, jobs).T))]))


def unstructured(_out, _jobs):
    envs = {f"{task}, permuted": (variants.permuted(task), steps) for task, steps in PERMUTED_STEPS.items()}
    envs["FrozenLake8x8-v1"] = sbq_envs.make("FrozenLake8x8-v1"), 80_000
    rows = []
    for name, (env, steps) in envs.items():
        theirs, ours = (curves(agent, env, steps) for agent in PLANNERS)
        rows.append([name, steps_text(theirs), steps_text(ours), speed_up([ours], [theirs])])
        print(*rows[-1], flush=True)
    print(markdown(["Steps to 90%", *PLANNERS, "times fewer"], rows))
    found = [curves(agent, sbq_envs.make("Blackjack-v1"), 20_000, 0.5, 2000) for agent in PLANNERS]
    print(
        markdown(
            ["Steps to a return of -0.1", *PLANNERS], [["Blackjack-v1", *(steps_text(one, -0.1) for one in found)]]
        )
    )


def held_out(_out, _jobs):
    rows, agents = [], ["sbq", "adaptive-sbq", *PLANNERS]
    for name, (make, steps) in HELD_OUT.items():
        found = [curves(agent, make(), steps, 0.4, 10) for agent in agents]
        rows.append([name, f"{steps:,}", *(" ".join(cell({"": one.area()}, "")) for one in found)])
        print(*rows[-1], "final", [f"{one.final_return().value:.4g}" for one in found], flush=True)
    print(markdown(["Area", "Steps", *agents], rows))


class PlainLostSales(gymnasium.Env):
    """The benchmark with a lead time of 3, as a user would write it."""

    observation_space, action_space = gymnasium.spaces.MultiDiscrete([31, 11, 11]), gymnasium.spaces.Discrete(11)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.period = (0, 0, 0), 0
        return np.array(self.state), {}

    def step(self, action):
        stock, first, second = self.state
        left = stock - int(self.np_random.poisson(5))
        self.state, self.period = (min(max(left, 0) + first, 30), second, int(action)), self.period + 1
        return np.array(self.state), -max(left, -9 * left), False, self.period == 200, {}


def race(_out, _jobs, limit=10.0):
    """CPU seconds of training, after compiling, until the exact gap is first 1%. Scoring is not timed."""
    model, rows = sbq_envs.make("lost-sales").finite_model(), []

    def run(agent, seed):
        trainer, seconds, gap = trainer_for(agent, PlainLostSales(), seed), 0.0, np.inf
        while gap > 1 and seconds < limit:
            started = time.process_time()
            trainer.train(max(trainer.steps // 4, 500))
            seconds += time.process_time() - started
            gap = gap_percent(model.greedy_average(trainer.agent), model.optimal_average())
        return seconds, trainer.steps, gap

    for agent in ["planning-sbq", "prioritized-sweeping", "sbq", "adaptive-sbq", "q-learning", "q-measure", "dqn"]:
        trainer_for(agent, PlainLostSales(), 0).train(2000)
        seconds, steps, gap = np.transpose([run(agent, seed) for seed in SEEDS[: 10 if agent == "planning-sbq" else 1]])
        rows.append([agent, mean_and_worst(seconds), f"{steps.mean():,.0f}", mean_and_worst(gap)])
    print(markdown(["Agent", "CPU seconds", "Steps", "Gap then, %"], rows))


def speed(_out, _jobs):
    """Over each benchmark's budget, up to 300,000 steps, without evaluation, after compiling."""
    rows = []
    for task, benchmark in sbq_envs.BENCHMARKS.items():
        env, row = sbq_envs.make(task, **({"compiled": True} if "compiled" in benchmark.settings else {})), []
        for agent in PLANNERS:
            trainer_for(agent, env, 1).train(1000)
            started = time.process_time()
            trainer_for(agent, env, 0).train(min(benchmark.steps, 300_000))
            row.append(f"{(time.process_time() - started) / min(benchmark.steps, 300_000) * 1e6:.1f}")
        rows.append([task, f"{min(benchmark.steps, 300_000):,}", *row])
        print(*rows[-1], flush=True)
    print(markdown(["Microseconds a step", "Steps", *PLANNERS], rows))


STAGES = {
    stage.__name__.replace("_", "-"): stage
    for stage in (operations, hard_queues, long_lead, unstructured, held_out, race, speed)
}

if __name__ == "__main__":
    run_stages(__doc__, STAGES, "runs/planning")
