"""A small canvas for `rgb_array` pictures."""

from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

INK, PAPER, GREY, DARK = "#202020", "#fafafa", "#d8d8d8", "#464646"
BLUE, GREEN, RED, YELLOW, ORANGE = "#2864be", "#3ca050", "#cd372d", "#f5cd3c", "#eb8c28"


class Canvas:
    """Coordinates are in cells, x to the right and y down."""

    def __init__(self, width: float, height: float, cell: int = 40) -> None:
        self._cell = cell
        self._image = Image.new("RGB", (int(width * cell), int(height * cell)), PAPER)
        self._pen = ImageDraw.Draw(self._image)

    def box(self, x: float, y: float, colour: str, width: float = 1, height: float = 1) -> None:
        self._pen.rectangle([self._cell * value for value in (x, y, x + width, y + height)], colour, GREY)

    def disc(self, centre: Any, radius: float, colour: str) -> None:
        self._pen.circle((centre[0] * self._cell, centre[1] * self._cell), radius * self._cell, colour)

    def line(self, points: Any, colour: str = INK, width: int = 2) -> None:
        self._pen.line((np.asarray(points) * self._cell).ravel().tolist(), colour, width, "curve")

    def text(self, x: float, y: float, text: str, size: float = 0.35, colour: str = INK) -> None:
        font = ImageFont.load_default(size * self._cell)
        self._pen.text((x * self._cell, y * self._cell), text, colour, font, "mm")

    def pixels(self) -> np.ndarray:
        return np.array(self._image)


def bars(levels: Any, most: float, labels: list[str], colours: list[str]) -> np.ndarray:
    """A labelled bar for each level, side by side."""
    canvas = Canvas(1.8 * len(labels) + 0.4, 5.6)
    for place, (level, label, colour) in enumerate(zip(levels, labels, colours, strict=True)):
        x, height = 0.4 + 1.8 * place, 4.2 * level / most
        canvas.box(x, 0.3, PAPER, 1.4, 4.2)
        canvas.box(x, 4.5 - height, colour, 1.4, height)
        canvas.text(x + 0.7, 4.85, label, 0.3)
        canvas.text(x + 0.7, 5.25, f"{level:.3g}")
    return canvas.pixels()
