"""The learned policy beside the optimal one, over two factors."""

import colorsys
import functools

import numpy as np
from PIL import Image, ImageDraw

from .pictures import font
from .policy_table import UNDECIDED, Chosen, PolicyTable, find_factors

_CELL, _LEFT, _TOP, _BOTTOM, _LINE = 20, 34, 36, 38, 15
_MAX_LEVELS = 32  # of a factor, around those that matter
_RARE = 1e-3  # of the visits to the busiest cell
_KEY = "Numbers are actions. Framed: not optimal. Pale: the optimal policy is seldom there."


@functools.cache
def _tile(action: int, actions: int, rare: bool, wrong: bool) -> Image.Image:
    tile = Image.new("RGB", (_CELL, _CELL), "#e4e4e4")
    pen = ImageDraw.Draw(tile)
    if action >= 0:
        colour = colorsys.hls_to_rgb(0.62 - 0.55 * action / max(actions - 1, 1), 0.93 if rare else 0.72, 0.7)
        pen.rectangle((0, 0, _CELL, _CELL), tuple(int(255 * level) for level in colour))
        pen.text((_CELL / 2, _CELL / 2), str(action), "#909090" if rare else "black", font(), "mm")
    if wrong and not rare:
        pen.rectangle((0, 0, _CELL - 1, _CELL - 1), outline="black")
    return tile


def _levels(column: np.ndarray, visits: np.ndarray) -> np.ndarray:
    """The run of a factor's levels that has the most visits."""
    levels, places = np.unique(column, return_inverse=True)
    count = min(len(levels), _MAX_LEVELS)
    first = np.convolve(np.bincount(places, visits), np.ones(count), "valid").argmax()
    return levels[first : first + count]


def policy_picture(table: PolicyTable, chosen: Chosen = None) -> Image.Image:
    """By default over the two factors with the most levels. The others are held where the optimal policy most is."""
    names, states = [*map(str, table.names)], table.states
    factors = find_factors(names, chosen) or np.argsort(-np.ptp(states, axis=0), kind="stable")[:2].tolist()
    others = [factor for factor in range(len(names)) if factor not in factors]
    slices, places = np.unique(states[:, others], axis=0, return_inverse=True)
    busiest = np.bincount(places.ravel(), table.visits).argmax()
    rows = np.flatnonzero(places.ravel() == busiest)
    x, y = states[rows, factors[0]], states[rows, factors[-1]] * (len(factors) > 1)
    across, up = _levels(x, table.visits[rows]), _levels(y, table.visits[rows])[::-1]
    row_at = dict(zip(zip(x.tolist(), y.tolist(), strict=True), rows.tolist(), strict=True))

    held = ", ".join(f"{names[factor]} = {level}" for factor, level in zip(others, slices[busiest], strict=True))
    notes = [_KEY, held and f"At {held}"]
    width, bottom = _LEFT + max(len(across) * _CELL, 150), _TOP + len(up) * _CELL
    total_width = max(2 * width, *(_LEFT + int(font().getlength(note)) for note in notes)) + _CELL
    image = Image.new("RGB", (total_width, bottom + _BOTTOM + 2 * _LINE), "white")
    pen, actions = ImageDraw.Draw(image), int(max(table.learned.max(), table.optimal.max())) + 1
    rare = table.visits <= _RARE * table.visits[rows].max()
    for panel, (title, policy) in enumerate((("Learned", table.learned), ("Optimal", table.optimal))):
        left = _LEFT + panel * width
        pen.text((left, 2), title, "black", font())
        pen.text((left - 20, _TOP - _LINE - 2), names[factors[-1]] * (len(factors) > 1), "#555555", font())
        pen.text((left, bottom + _LINE + 2), names[factors[0]], "#555555", font())
        for column, level in enumerate(across.tolist()):
            if len(str(across[-1])) < 3 or column % 2 == 0:
                pen.text((left + (column + 0.5) * _CELL, bottom + 8), str(level), "#555555", font(), "mm")
            for line, height in enumerate(up.tolist()):
                if (row := row_at.get((level, height))) is not None:
                    wrong = policy[row] not in (table.optimal[row], UNDECIDED)
                    tile = _tile(int(policy[row]), actions, bool(rare[row]), wrong)
                    image.paste(tile, (left + column * _CELL, _TOP + line * _CELL))
        for line, height in enumerate(up.tolist() * (len(factors) > 1)):
            pen.text((left - 4, _TOP + (line + 0.5) * _CELL), str(height), "#555555", font(), "rm")
    pen.multiline_text((_LEFT, bottom + _BOTTOM - 2), "\n".join(notes), "black", font(), spacing=2)
    return image
