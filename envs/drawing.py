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
