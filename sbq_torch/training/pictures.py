"""Value and policy maps for TensorBoard. They are drawn with Pillow, which takes milliseconds."""

import functools
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sbq_torch.tasks.protocols import GridView

_CELL, _MARGIN, _TITLE = 22, 8, 18
_MOST_CELLS, _LONGEST_LABEL = 64, 60
_WALL = (70, 70, 70)
_BLUE, _WHITE, _RED = np.array([(40, 100, 190), (250, 250, 250), (205, 55, 45)])


font = functools.cache(lambda: ImageFont.load_default(12))


def _colour(value: float, scale: float) -> tuple[int, ...]:
    """Blue below zero, red above."""
    strength = min(abs(value) / scale, 1.0) if scale > 0 else 0.0
    return tuple(int(level) for level in _WHITE + strength * ((_RED if value > 0 else _BLUE) - _WHITE))


def value_maps(view: GridView, parts: Mapping[str, Any]) -> Image.Image:
    """Draw each part's value for the greedy action, on a scale of its own. The first panel also shows the policy."""
    tables = {name: part.cpu().double().numpy() for name, part in parts.items()}
    acted_on = next(iter(tables.values()))
    greedy, decided = acted_on.argmax(axis=1), np.ptp(acted_on, axis=1) > 0
    rows, columns = view.is_open.shape
    width = max(columns * _CELL, 130) + _MARGIN
    image = Image.new("RGB", (len(tables) * width + _MARGIN, rows * _CELL + _TITLE + _MARGIN), "white")
    pen = ImageDraw.Draw(image)
    for panel, (name, table) in enumerate(tables.items()):
        values, left = table[np.arange(len(table)), greedy], _MARGIN + panel * width
        scale = np.abs(values).max()
        pen.text((left, 2), f"{name}  ±{scale:.2g}", "black", font())
        pen.rectangle((left, _TITLE, left + columns * _CELL - 1, _TITLE + rows * _CELL - 1), _WALL)
        for cell, (row, column) in enumerate(np.argwhere(view.is_open)):
            x, y = left + column * _CELL, _TITLE + row * _CELL
            pen.rectangle((x, y, x + _CELL - 1, y + _CELL - 1), _colour(values[cell], scale), (225, 225, 225))
            if panel == 0 and decided[cell]:
                _arrow(pen, x + _CELL // 2, y + _CELL // 2, view.arrows[greedy[cell]])
    return image


def _arrow(pen: ImageDraw.ImageDraw, x: int, y: int, direction: tuple[int, int] | None) -> None:
    if direction is None:
        pen.circle((x, y), 3, "black")
        return
    down, right = direction
    back = (x - 3 * right, y - 3 * down)
    wings = [(back[0] + side * down, back[1] + side * right) for side in (-4, 4)]
    pen.polygon([(x + 6 * right, y + 6 * down), *wings], "black")


def heat_map(matrix: Any, rows: Sequence[str] = (), columns: Sequence[str] = ()) -> Image.Image:
    """Draw a matrix of values in [-1, 1], or a corner of a large one. Rows and columns without names get numbers."""
    values = matrix.cpu().double().numpy()[:_MOST_CELLS, :_MOST_CELLS]
    left, top = (
        _labels(names or range(count), count) for names, count in zip((rows, columns), values.shape, strict=True)
    )
    image = Image.new("RGB", (left.width + top.height, top.width + left.height), "white")
    image.paste(left, (0, top.width))
    image.paste(top.transpose(Image.Transpose.ROTATE_90), (left.width, 0))
    pen = ImageDraw.Draw(image)
    for (row, column), value in np.ndenumerate(values):
        x, y = left.width + column * _CELL, top.width + row * _CELL
        pen.rectangle((x, y, x + _CELL - 1, y + _CELL - 1), _colour(value, 1.0), (225, 225, 225))
    return image


def _labels(names: Sequence[Any], count: int) -> Image.Image:
    texts = [textwrap.shorten(str(name), _LONGEST_LABEL, placeholder="...") for name in names[:count]]
    width = int(max(map(font().getlength, texts), default=0)) + _MARGIN
    image = Image.new("RGB", (width, count * _CELL), "white")
    for row, text in enumerate(texts):
        ImageDraw.Draw(image).text((_MARGIN // 2, (row + 0.5) * _CELL), text, "black", font(), "lm")
    return image
