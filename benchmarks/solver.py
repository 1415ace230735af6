"""The exact solver: the published optima, its speed beside mdpsolver's, and its memory on a large table.

python benchmarks/solver.py optima speed memory          (speed needs `pip install mdpsolver`; ONLY=name picks a table)
"""

import argparse
import os
import resource
import statistics
import time

import numpy as np
import scipy.sparse
from paper_tables import markdown

import sbq_envs
from sbq_envs import task
from sbq_torch import model_from_arrays

GAMMA = 0.99
ALGORITHMS = "mpi", "pi", "vi"  # of mdpsolver, of which the fastest counts
# Zipkin (2008), by demand and penalty, for lead times 1 to 4.
LOST_SALES = {
    ("poisson", 4): (4.041, 4.395, 4.599, 4.729),
    ("poisson", 9): (5.438, 6.094, 6.531, 6.836),
    ("poisson", 19): (6.676, 7.664, 8.363, 8.887),
    ("geometric", 4): (9.818, 10.240, 10.467, 10.607),
    ("geometric", 9): (14.508, 15.503, 16.137, 16.577),
    ("geometric", 19): (19.218, 20.891, 22.065, 22.953),
}
# Dai and Gluzman (2022), by arrival rate and station 2's rate.
CRISS_CROSS = {
    (0.3, 1.5): 0.671,
    (0.3, 1): 0.843,
    (0.6, 1.5): 2.084,
    (0.6, 1): 2.829,
    (0.9, 1.5): 9.970,
    (0.9, 1): 15.228,
}


def optima():
    def show(name, known, figure=lambda model: -model.optimal_average(), **settings):
        started, model = time.perf_counter(), sbq_envs.make(name, **settings).finite_model(250_000_000)
        found, seconds = figure(model), time.perf_counter() - started
        print(
            f"{name} {settings}: {found:.4f}, known {known}; {len(model.reward):,} entries, {seconds:.1f} s", flush=True
        )
        task._results.clear()

    for (demand, penalty), costs in LOST_SALES.items():
        for lead_time, cost in enumerate(costs, 1):
            # At a lead time of 4, orders up to 24 would make 700M entries.
            stock, order = (40, 14) if demand == "poisson" else (60, 24 if lead_time < 4 else 16)
            show(
                "lost-sales",
                cost,
                demand=demand,
                penalty=penalty,
                lead_time=lead_time,
                max_stock=stock,
                max_order=order,
            )
    for (arrival, service), cost in CRISS_CROSS.items():
        show("criss-cross", cost, arrival=arrival, second_service=service, max_queue=100 if arrival > 0.6 else 30)
    show("sysadmin", 342.68, lambda model: model.optimal_return())
    show("sysadmin", 215.94, lambda model: model.random_return())
    show("sysadmin", 158.18, lambda model: model.policy_return(np.full(1024, 10)))
    show("perishable", 15.921)
    show("perishable", 14.954, oldest_first=True)


def as_arrays(name, **settings):
    model = sbq_envs.make(name, **settings).finite_model()
    shape = len(model.offsets) - 1, len(model.start)
    chances = scipy.sparse.csr_array((model.probability, model.next_state, model.offsets), shape)
    return chances, np.add.reduceat(model.probability * model.reward, model.offsets[:-1]).reshape(model.shape)


def random_arrays(states, actions, outcomes):
    rng, pairs = np.random.default_rng(0), states * actions
    reached = rng.integers(states // outcomes, size=(pairs, outcomes), dtype=np.int32)
    reached += np.arange(outcomes, dtype=np.int32) * (states // outcomes)
    chances = rng.dirichlet(np.ones(outcomes), pairs).ravel()
    offsets = np.arange(pairs + 1, dtype=np.int32) * outcomes
    return scipy.sparse.csr_array((chances, reached.ravel(), offsets), (pairs, states)), rng.random((states, actions))


def speed():
    import mdpsolver

    tables = {
        "lost sales, lead time 4": lambda: as_arrays("lost-sales", lead_time=4),
        "criss-cross, 0.9 and 1": lambda: as_arrays("criss-cross", arrival=0.9, max_queue=50),
        "random": lambda: random_arrays(20_000, 50, 5),
    }
    rows = []
    for name, make in tables.items():
        if os.environ.get("ONLY", "") not in name:
            continue
        chances, rewards = make()
        (states, actions), cuts = rewards.shape, chances.indptr[1:-1]
        lists = {"rewards": rewards.tolist()}
        for key, column in (("tranMatProbs", chances.data), ("tranMatColumns", chances.indices)):
            by_pair = [part.tolist() for part in np.split(column, cuts)]
            lists[key] = [by_pair[state * actions : (state + 1) * actions] for state in range(states)]

        def theirs(tolerance, algorithm, lists=lists):
            """Only the solving is timed, and not the loading of its lists."""
            model = mdpsolver.model()
            model.mdp(GAMMA, **lists)
            started = time.perf_counter()
            model.solve(algorithm, tolerance, parallel=False)
            return time.perf_counter() - started, np.array(model.getValueVector())

        def ours(chances=chances, rewards=rewards):
            model = model_from_arrays(chances, rewards)
            started = time.perf_counter()
            values = model.optimal_q(GAMMA).max(axis=1)
            return time.perf_counter() - started, values

        row = [name, f"{states:,} x {actions} x {chances.nnz / rewards.size:.0f}"]
        for tolerance in (1e-8, 1e-3):  # the second is its default; ours is always 1e-10 of the smallest reward
            own, other = zip(*((ours(), theirs(tolerance, algorithm)) for algorithm in ALGORITHMS), strict=True)
            assert np.abs(own[0][1] - other[0][1]).max() < 100 * tolerance
            own, best = statistics.median(seconds for seconds, _ in own), min(seconds for seconds, _ in other)
            row += [f"{own:.2f}"] * (len(row) == 2) + [f"{best:.2f} ({best / own:.1f}x)"]
        rows.append(row)
        print(*row, flush=True)
    print(markdown(["Table", "States x actions x outcomes", "Ours, s", "mdpsolver to 1e-8", "to 1e-3"], rows))


def memory():
    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    before, (chances, rewards) = peak(), random_arrays(1_000_000, 10, 10)
    started, model = time.perf_counter(), model_from_arrays(chances, rewards)
    model.optimal_q(GAMMA)
    print(f"{chances.nnz:,} entries: Q* in {time.perf_counter() - started:.0f} s", end=", ")
    print(f"{(peak() - before) / chances.nnz:.0f} bytes an entry at the peak, with the 12 of the arrays given")


STAGES = {"optima": optima, "speed": speed, "memory": memory}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="+", choices=STAGES)
    for stage in parser.parse_args().stages:
        STAGES[stage]()
