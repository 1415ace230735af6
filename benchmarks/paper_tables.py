"""The tables of docs/results.md."""

import numpy as np

from sbq_torch.studies.curves import estimate
from sbq_torch.studies.report import cell
from sbq_torch.studies.results import read_results

EXACT_TASKS = ["dna-promoter", "lights-out", "danger-maze", "four-room", "doorkey", "lavagap", "taxi"]
AGENTS = ["q-learning@paper", "sbq@paper", "q-learning", "sbq", "adaptive-sbq", "dqn"]


def markdown(header, rows):
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + "\n"


def steps_text(curves):
    value, low, high = ("never" if steps == np.inf else f"{steps / 1000:.3g}k" for steps in curves.steps_to_target())
    return value if low == "never" else f"{value} [{low}, {high}]"


def speed_up(ours, theirs):
    """The geometric mean of their steps to 90% over ours. A curve that never gets there counts its whole budget."""

    def log_steps(group):
        budgets = np.array([[curves.steps[-1]] for curves in group])
        steps = [[curves.steps_to_target().value, *curves.resampled_steps_to_target] for curves in group]
        return np.log(np.minimum(steps, budgets)).mean(axis=0)

    ratios = np.exp(log_steps(theirs) - log_steps(ours))
    return "1" if ours is theirs else "{:.2f} [{:.2f}, {:.2f}]".format(*estimate(ratios[0], ratios[1:]))


def print_tables(runs, tasks):
    results = read_results(runs)
    curves = {agent: {task: results.group(task, agent).curves for task in tasks} for agent in AGENTS}
    exact = {agent: [curves[agent][task] for task in EXACT_TASKS] for agent in AGENTS}

    def table(title, chosen, text, *more):
        rows = [[task, *(text(curves[agent][task]) for agent in AGENTS)] for task in chosen]
        print(f"{title}\n\n{markdown(['Task', *AGENTS], [*rows, *more])}")

    gains = [
        [f"times fewer than {base}", *(speed_up(exact[agent], exact[base]) for agent in AGENTS)]
        for base in ("q-learning", "sbq")
    ]
    table("Steps to 90%", EXACT_TASKS, steps_text, *gains)
    table("Area under the normalised curve", tasks, lambda found: " ".join(cell({"": found.area()}, "")))
    table("Final return", tasks, lambda found: " ".join(cell({"": found.final_return()}, "")))
