"""The tables of docs/results.md."""

import numpy as np

from sbq_torch.studies.report import cell
from sbq_torch.studies.results import read_results

EXACT_TASKS = ["dna-promoter", "lights-out", "danger-maze", "four-room", "doorkey", "lavagap", "taxi"]
AGENTS = [
    "q-learning@paper",
    "sbq@paper",
    "q-learning",
    "sbq",
    "adaptive-sbq",
    "dqn",
    "prioritized-sweeping",
    "planning-sbq",
]


def markdown(header, rows):
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + "\n"


def _short(steps):
    return f"{steps / 1e6:.3g}M" if steps >= 1e6 else f"{steps / 1000:.3g}k"


def steps_text(curves, target=None):
    value, low, high = ("never" if steps == np.inf else _short(steps) for steps in curves.steps_to(target))
    return value if low == "never" else f"{value} [{low}, {high}]"


def speed_up(ours, theirs, target=None):
    """The geometric mean of their steps to 90%, or a target, over ours.

    A curve that never gets there counts its whole budget. The tasks are independent, so the margins of their
    intervals add in squares, on a log scale.
    """

    def logs(group):
        value, low, high = np.log([np.clip(curves.steps_to(target), 1, curves.steps[-1]) for curves in group]).T
        return value.mean(), *(np.linalg.norm(margin) / len(group) for margin in (value - low, high - value))

    (our_mean, our_below, our_above), (their_mean, their_below, their_above) = logs(ours), logs(theirs)
    ratio = np.exp(their_mean - our_mean)
    low, high = ratio / np.exp(np.hypot(their_below, our_above)), ratio * np.exp(np.hypot(their_above, our_below))
    return "1" if ours is theirs else f"{ratio:.2f} [{low:.2f}, {high:.2f}]"


def print_tables(runs, tasks):
    results = read_results(runs)
    curves = {agent: {task: results.group(task, agent).curves for task in tasks} for agent in AGENTS}
    exact = {agent: [curves[agent][task] for task in EXACT_TASKS] for agent in AGENTS}

    def table(title, chosen, text, *more):
        rows = [[task, *(text(curves[agent][task]) for agent in AGENTS)] for task in chosen]
        print(f"{title}\n\n{markdown(['Task', *AGENTS], [*rows, *more])}")

    rivals = zip(exact["prioritized-sweeping"], exact["adaptive-sbq"], strict=True)
    exact["the better rival"] = [min(pair, key=lambda found: found.steps_to().value) for pair in rivals]
    gains = [
        [f"times fewer than {base}", *(speed_up(exact[agent], exact[base]) for agent in AGENTS)]
        for base in ("q-learning", "sbq", "prioritized-sweeping", "the better rival")
    ]
    table("Steps to 90%", EXACT_TASKS, steps_text, *gains)
    table("Area under the normalised curve", tasks, lambda found: " ".join(cell({"": found.area()}, "")))
    table("Final return", tasks, lambda found: " ".join(cell({"": found.final_return()}, "")))
