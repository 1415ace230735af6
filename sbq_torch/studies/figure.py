"""Learning curves: a panel per environment, a line and a 95% band per agent."""

import math

import matplotlib
import numpy as np
import scipy.ndimage
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from .results import Group

_DASHES = ("-", "--", ":", "-.")


def learning_curves(groups: list[Group], smoothing: int = 1) -> Figure:
    """`smoothing` averages over that many evaluations, for display only."""
    envs = list(dict.fromkeys(group.env for group in groups))
    agents = list(dict.fromkeys(group.agent for group in groups))
    styles = {agent: _style(agent, agents) for agent in agents}
    columns = math.ceil(math.sqrt(len(envs)))
    rows = math.ceil(len(envs) / columns)
    size = (7.5, 4.8) if len(envs) == 1 else (4.2 * columns, 3 * rows + 0.5)
    figure = Figure(figsize=size, layout="constrained")

    def smooth(values: np.ndarray) -> np.ndarray:
        return scipy.ndimage.uniform_filter1d(values, smoothing, mode="nearest")

    for position, env in enumerate(envs):
        axes = figure.add_subplot(rows, columns, position + 1, xlabel="steps", ylabel="mean return")
        axes.set_title(env, parse_math=False, wrap=True)
        for group in (group for group in groups if group.env == env):
            steps, style = group.curves.steps, styles[group.agent]
            axes.plot(steps, smooth(group.curves.returns.mean(axis=0)), marker="o" * (len(steps) < 3), **style)
            if band := group.curves.band():
                axes.fill_between(band[0], smooth(band[1]), smooth(band[2]), color=style["color"], alpha=0.18, lw=0)
        if len(steps) > 2 and np.diff(steps).max() > 4 * steps[1]:  # evaluations spread out, so the axis does too
            axes.set_xscale("log")
            axes.set_xlim(steps[1], None)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    lines = [Line2D([], [], **styles[agent]) for agent in agents]
    legend = figure.legend(
        lines, agents, loc="outside lower center", ncols=min(len(agents), 2 + 2 * columns), frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _style(agent: str, agents: list[str]) -> dict:
    """One colour per agent, and a dash per preset of it."""
    families = list(dict.fromkeys(name.partition("@")[0] for name in agents))
    family = agent.partition("@")[0]
    colours = matplotlib.color_sequences["tab10"]
    turn, colour = divmod(families.index(family), len(colours))
    variant = sorted(name for name in agents if name.partition("@")[0] == family).index(agent)
    return {"color": colours[colour], "linestyle": _DASHES[(turn + variant) % len(_DASHES)], "linewidth": 1.5}
