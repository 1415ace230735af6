"""A sheet's cells as numbers, flags or labels. A cell that fits none is an error, which says where it is."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from .reading import Sheet

_FLAGS = dict.fromkeys(["true", "yes", "y", "t"], 1.0) | dict.fromkeys(["false", "no", "n", "f"], 0.0)
_NO_VALUE = r"^(?i:n/?a|nan|null|#n/a|#(div/0|value|ref|num|null)!|#name\?)$"
_GROUPED = r"^[+-]?[1-9]\d{{0,2}}\{}\d{{3}}$"  # as in 1,234
_ZERO_LED = r"^0\d+$"  # as in a postcode
_AS_LABELS = "if the column holds labels, name it in --labels"


class Cells:
    """Reads the rows that are `needed`, or else all."""

    def __init__(self, sheet: Sheet, labelled: Sequence[str]) -> None:
        self._sheet, self._labelled = sheet, labelled

    def _refuse(self, name: str, bad: pl.Series, problem: str) -> None:
        for position in bad.arg_true()[:1]:
            raise self._sheet.fault(
                name, position, problem.replace("{}", f"{self._sheet.columns[name][position]!r:.40}")
            )

    def _filled(self, name: str, optional: np.ndarray | None) -> pl.Series:
        """The column, with the `optional` cells that are empty given some other cell's value."""
        column = self._sheet.columns[name]
        if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object):
            raise self._sheet.fault(name, 0, f"it holds {column.dtype}; give each number a column of its own")
        if not column.dtype.is_numeric() and not self._sheet.separator:
            column = column.cast(pl.String).str.strip_chars().replace("", None)
        if optional is not None and column.null_count() < len(column):
            column = column.zip_with(column.is_not_null() | ~pl.Series(optional), column.drop_nulls()[:1])
        self._refuse(name, column.is_null(), "the cell is empty")
        return column

    def _parsed(self, name: str, column: pl.Series) -> pl.Series:
        """Null where a cell is no number."""
        found = column.cast(pl.Float64, strict=False)
        if column.dtype != pl.String or not found.null_count():
            return found
        text = column.str.replace("\N{MINUS SIGN}", "-", literal=True)
        found = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
        commas = text.str.contains(",", literal=True) & found.is_not_null()
        if commas.any():
            points = text.str.contains(".", literal=True) & found.is_not_null()
            if points.any():
                rarer = min(commas, points, key=pl.Series.sum)
                self._refuse(name, rarer, "{} has another decimal mark than most of the column; use one throughout")
            if self._sheet.separator != ";" and text.filter(commas).str.contains(_GROUPED.format(",")).all():
                self._refuse(name, commas, "the comma in {} may mark decimals or thousands; write it without")
        return found

    def _check_points(self, name: str, column: pl.Series) -> None:
        """With semicolons, 1.234 may well be over a thousand."""
        points = column.str.contains(".", literal=True)
        if points.any() and column.filter(points).str.contains(_GROUPED.format(".")).all():
            self._refuse(
                name, points, "the point in {} may mark decimals or thousands; write it with a comma or without"
            )

    def _numbers(self, name: str, column: pl.Series, found: pl.Series, advice: str = "") -> np.ndarray:
        self._refuse(name, ~found.is_finite().fill_null(False), "{} is not a finite number" + advice)
        if self._sheet.separator == ";":
            self._check_points(name, column)
        return found.to_numpy()

    def numbers(self, name: str, optional: np.ndarray | None = None) -> np.ndarray:
        column = self._filled(name, optional)
        return self._numbers(name, column, self._parsed(name, column))

    def flags(self, name: str, optional: np.ndarray | None = None) -> np.ndarray:
        column = self._filled(name, optional)
        found = self._parsed(name, column)
        if column.dtype == pl.String and found.null_count():
            found = found.fill_null(column.str.to_lowercase().replace_strict(_FLAGS, default=None))
        self._refuse(name, ~found.is_in([0.0, 1.0]).fill_null(False), "{} is not a flag such as true, no, 1 or 0")
        return found.to_numpy() > 0

    def keys(self, name: str) -> np.ndarray:
        """Equal for equal cells."""
        column = self._filled(name, None)
        self._refuse_no_value(name, column)
        return column.hash().to_numpy()

    def _refuse_no_value(self, name: str, column: pl.Series) -> None:
        if name not in self._labelled:
            empty = column.str.contains(_NO_VALUE) if column.dtype == pl.String else column.cast(pl.Float64).is_nan()
            self._refuse(name, empty, f"{{}} stands for a missing value; {_AS_LABELS}")

    def values(self, names: Sequence[str], optional: Sequence[np.ndarray | None]) -> tuple[list[np.ndarray], list[str]]:
        """Columns that measure one thing, as numbers. If they hold labels, these are positions in the list returned."""
        columns = [self._filled(name, rows) for name, rows in zip(names, optional, strict=True)]
        if not any(name in self._labelled for name in names):
            found = [self._parsed(name, column) for name, column in zip(names, columns, strict=True)]
            is_code = columns[0].dtype == pl.String and columns[0].str.contains(_ZERO_LED).any()
            if 2 * found[0].null_count() <= len(found[0]) and not is_code:
                parts = zip(names, columns, found, strict=True)
                return [self._numbers(*part, advice=f"; {_AS_LABELS}") for part in parts], []
            for name, column in zip(names, columns, strict=True):
                self._refuse_no_value(name, column)
        texts = [column.cast(pl.String) for column in columns]
        labels = sorted(pl.concat(text.unique().alias("") for text in texts).unique())
        codes = {label: float(code) for code, label in enumerate(labels)}
        if {label.lower() for label in labels} <= _FLAGS.keys() - {"y", "t", "n", "f"}:  # however they are spelled
            codes = {label: _FLAGS[label.lower()] for label in labels}
            labels = [next((label for label in labels if codes[label] == code), str(bool(code))) for code in (0, 1)]
        return [text.replace_strict(codes, return_dtype=pl.Float64).to_numpy() for text in texts], labels
