"""Learning curves: a panel per environment, a line and a 95% band per agent."""

import math
import re
import zlib
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from .curves import Gap
from .intervals import mean_interval
from .results import Group

_DASHES = ("-", "--", ":", "-.")
_COLOURS = matplotlib.color_sequences["tab10"]
_OTHER_COLOURS = (*_COLOURS[8:], *matplotlib.color_sequences["tab20b"][::4])
_PLACES = {"qlearning": 0, "sbq": 1, "adaptivesbq": 2, "dqn": 3, "qmeasure": 4, "random": 7, "randomagent": 7}
_PLACES |= {"prioritizedsweeping": 5, "planningsbq": 6, "sac": 3}  # no task takes both SAC and DQN
_MAX_POINTS = 2000  # of a band; finer curves are thinned for it
_LEVELS: dict[str, Any] = {
    "best": {"color": "0.35", "linestyle": (0, (1, 2))},
    "heuristic": {"color": "0.35", "linestyle": (0, (4, 2, 1, 2))},
    "target": {"color": "black", "linestyle": (0, (6, 3))},
}


def smoothed(values: np.ndarray, count: int) -> np.ndarray:
    """The mean of each point and up to `count` - 1 before it, so that no curve rises before its agent did."""
    sums = np.cumsum(np.insert(values, 0, 0.0, axis=-1), axis=-1)
    ends = np.arange(1, values.shape[-1] + 1)
    starts = np.maximum(ends - count, 0)
    return (sums[..., ends] - sums[..., starts]) / (ends - starts)


def learning_curves(groups: list[Group], smoothing: int = 1, target: float | None = None) -> Figure:
    """`smoothing` averages over that many evaluations, for display only."""
    envs = list(dict.fromkeys(group.env for group in groups))
    agents = list(dict.fromkeys(group.agent for group in groups))
    styles = {agent: style_of(agent, agents) for agent in agents}
    columns = math.ceil(math.sqrt(len(envs)))
    rows = math.ceil(len(envs) / columns)
    size = (7.5, 4.8) if len(envs) == 1 else (4.2 * columns, 3 * rows + 0.5)
    figure, drawn = Figure(figsize=size, layout="constrained"), {}
    for position, env in enumerate(envs):
        here = [group for group in groups if group.env == env]
        by_gap = all(group.curves.gaps is not None for group in here) and (target is None or isinstance(target, Gap))
        axes = figure.add_subplot(rows, columns, position + 1, xlabel="steps", ylabel="mean return")
        axes.set_title(_as_text(env), wrap=True)
        _draw_curves(axes, here, styles, smoothing, by_gap)
        levels = {"best": next((group.best for group in here if group.best is not None), None)}
        if by_gap:
            levels = {"heuristic": here[0].heuristic_gap}
            axes.set_ylabel("gap to the optimum, %")
            axes.set_yscale("symlog", linthresh=1)
            gaps: Any = [group.curves.gaps.ravel() for group in here if group.curves.gaps is not None]
            axes.set_ylim(np.concatenate(gaps).min(initial=0), 1.5 * np.concatenate(gaps).max(initial=1))
            axes.yaxis.set_major_formatter("{x:g}")
        for name, level in (levels | {"target": target if by_gap == isinstance(target, Gap) else None}).items():
            if level is not None:
                drawn[name] = axes.axhline(level, linewidth=1, **_LEVELS[name])
    lines = [*(Line2D([], [], **styles[agent]) for agent in agents), *drawn.values()]
    labels = [*map(_as_text, agents), *({"best": "optimal or scripted"}.get(name, name) for name in drawn)]
    figure.legend(lines, labels, loc="outside lower center", ncols=min(len(lines), 2 + 2 * columns), frameon=False)
    return figure


def _as_text(name: str) -> str:
    """Matplotlib reads what lies between dollar signs as a formula, and hides a label that begins with "_"."""
    return name.replace("$", r"\$").replace("_", " _", name.startswith("_"))


def _draw_curves(axes: Any, groups: list[Group], styles: dict[str, Any], smoothing: int, by_gap: bool) -> None:
    curves: list[Any] = [group.curves.gaps if by_gap else group.curves.returns for group in groups]
    visible = min(map(np.min, curves)), max(map(np.max, curves))  # a band can reach far past these, and flatten all
    for group, runs in zip(groups, curves, strict=True):
        steps, style, returns = group.curves.steps, styles[group.agent], smoothed(runs, smoothing)
        axes.plot(steps, returns.mean(axis=0), marker="o" * (len(steps) < 3), **style)
        thinned = slice(None, None, 1 + len(steps) // _MAX_POINTS)
        band = np.clip(mean_interval(returns[:, thinned]), *visible)
        axes.fill_between(steps[thinned], *band, color=style["color"], alpha=0.18, lw=0)
    if len(steps) > 2 and np.diff(steps).max() > 4 * steps[1]:  # evaluations spread out, so the axis does too
        axes.set_xscale("log")
        axes.set_xlim(steps[1], None)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _colour(agent: str) -> Any:
    family = re.split(r"@| \(", agent)[0]
    place = _PLACES.get(family.replace("-", "").lower())
    return _OTHER_COLOURS[zlib.crc32(family.encode()) % len(_OTHER_COLOURS)] if place is None else _COLOURS[place]


def style_of(agent: str, agents: list[str]) -> dict[str, Any]:
    """The colour follows from the agent's name alone. Those that share one, such as its presets, differ in dashes."""
    alike = sorted(name for name in agents if _colour(name) == _colour(agent))
    return {"color": _colour(agent), "linestyle": _DASHES[alike.index(agent) % len(_DASHES)], "linewidth": 1.5}
