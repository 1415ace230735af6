"""A sheet's cells as numbers, flags or labels. A cell that fits none is an error, which says where it is."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from .reading import Sheet

_FLAGS = dict.fromkeys(["true", "yes", "y", "t"], 1.0) | dict.fromkeys(["false", "no", "n", "f"], 0.0)
_FLAG_WORDS = {word for word in _FLAGS if len(word) > 1}  # in a state, a letter may mean anything
_NO_VALUE = r"^(?i:n/?a|nan|null|#n/a|#(div/0|value|ref|num|null)!|#name\?)$"
_GROUPED = r"^[+-]?[1-9]\d{{0,2}}\{}\d{{3}}$"  # as in 1,234
_ZERO_LED = r"^0\d+$"  # as in a postcode
_DRESSED = r"^[-+(\p{Sc} ]*\d[\d.,' \u00a0\u202f]*[%)\p{Sc}]?$"  # as in 12.5% or $1,000,000
_FEW_LABELS = 20
_AS_LABELS = "if the column holds labels, name it in --labels"


class Cells:
    """Cells that are marked `optional` may be blank, and then read as any value."""

    def __init__(self, sheet: Sheet, labelled: Sequence[str]) -> None:
        self._sheet, self._labelled = sheet, labelled

    def _refuse(self, name: str, bad: pl.Series, problem: str) -> None:
        for position in bad.arg_true()[:1]:
            raise self._sheet.fault(
                name, position, problem.replace("{}", f"{self._sheet.columns[name][position]!r:.40}")
            )

    def blanks(self, name: str) -> np.ndarray:
        """The cells that are empty, or stand for a missing value."""
        column = self._plain(name)
        return (column.is_null() | _is_no_value(column)).to_numpy()

    def _plain(self, name: str) -> pl.Series:
        """Numbers or text. Float32 goes through text, so that 9.99 stays 9.99."""
        column = self._sheet.columns[name]
        if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object, pl.Duration):
            raise self._sheet.fault(name, 0, f"it holds {column.dtype}, where a plain number or text is needed")
        if self._sheet.separator or (column.dtype.is_numeric() and column.dtype != pl.Float32):
            return column
        return column.cast(pl.String).str.strip_chars().replace("", None)

    def _filled(self, name: str, optional: np.ndarray | None) -> pl.Series:
        """The column, with the `optional` cells that are blank given some other cell's value."""
        column = self._plain(name)
        if optional is not None and optional.any() and not (blank := self.blanks(name)).all():
            column = column.zip_with(pl.Series(~(blank & optional)), column.filter(~blank)[:1])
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
            self._refuse(name, _is_no_value(column), f"{{}} stands for a missing value; {_AS_LABELS}")

    def values(self, names: Sequence[str], optional: Sequence[np.ndarray | None]) -> tuple[list[np.ndarray], list[str]]:
        """Columns that measure one thing, as numbers. If they hold labels, these are positions in the list returned."""
        columns = {name: self._filled(name, rows) for name, rows in zip(names, optional, strict=True)}
        if not columns.keys() & self._labelled:
            found, first = {name: self._parsed(name, column) for name, column in columns.items()}, names[0]
            if 2 * found[first].null_count() <= len(found[first]) and not _are_codes(columns[first], found[first]):
                return [self._numbers(name, columns[name], found[name], f"; {_AS_LABELS}") for name in names], []
            self._check_labels(columns)
        texts = [column.cast(pl.String) for column in columns.values()]
        labels = sorted(pl.concat(text.unique().alias("") for text in texts).unique())
        meanings = {label: label for label in labels}
        if {label.lower() for label in labels} <= _FLAG_WORDS:  # however they are spelled
            spellings: dict[float, str] = {_FLAGS[label.lower()]: label for label in labels}
            labels, meanings = (
                [spellings[flag] for flag in sorted(spellings)],
                {one: spellings[_FLAGS[one.lower()]] for one in labels},
            )
        places = {label: float(place) for place, label in enumerate(labels)}
        codes = {label: places[meaning] for label, meaning in meanings.items()}
        return [text.replace_strict(codes, return_dtype=pl.Float64).to_numpy() for text in texts], labels

    def _check_labels(self, columns: dict[str, pl.Series]) -> None:
        """Refuse what looks like numbers with signs on them, or like one label written in two ways."""
        counts = pl.concat(column.cast(pl.String).alias("label") for column in columns.values()).value_counts()
        labels = counts.sort("count", "label", descending=True)["label"]
        dressed = labels.filter(labels.str.contains(_DRESSED) & labels.str.contains(r"\D")).to_list()
        plain = labels.str.normalize("NFKC").str.to_lowercase().str.replace(r"^0+(\d+)$", "$1")
        rarer = labels.filter(~plain.is_first_distinct() & ~plain.is_in(list(_FLAG_WORDS))).to_list()
        for name, column in columns.items():
            self._refuse_no_value(name, column)
            if len(dressed) > max(len(labels) / 2, _FEW_LABELS):
                self._refuse(name, column.is_in(dressed), f"{{}} is not a plain number; {_AS_LABELS}")
            if rarer:
                advice = "if they are different labels, name the column in --labels"
                self._refuse(name, column.is_in(rarer), f"{{}} is also written in another way; {advice}")


def _is_no_value(column: pl.Series) -> pl.Series:
    return (
        column.str.contains(_NO_VALUE) if column.dtype == pl.String else column.cast(pl.Float64).is_nan()
    ).fill_null(False)


def _are_codes(column: pl.Series, numbers: pl.Series) -> bool:
    """Digits that a number would not keep: leading zeros, or more than a float holds."""
    if column.dtype == pl.String:
        return column.str.contains(f"{_ZERO_LED}|^\\d{{16,}}$").any()
    return column.dtype.is_integer() and (numbers.abs() >= 2**53).any()
