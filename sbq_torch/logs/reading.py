"""The named columns of a CSV or Parquet file, as they stand in it."""

import csv
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from sbq_torch.errors import InputError, one_of

from .rows import MAX_ROWS

MAX_BYTES = 4 * 2**30
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50  # lines, since titles and notes may come first
_SPARE_CELLS = 3  # past the header's, to catch the rows that run over
_LONGEST_LINE = 2**20


class Sheet(NamedTuple):
    path: Path
    columns: dict[str, pl.Series]  # by the name asked for. Each keeps the file's own spelling as its name
    rows: np.ndarray  # the number of each, as a spreadsheet shows it. Blank ones are left out
    separator: str

    def fault(self, name: str, position: int, problem: str) -> InputError:
        return InputError(f"{self.path}, row {self.rows[position]}, column {self.columns[name].name!r}: {problem}")


def read_sheet(path: Path, names: Sequence[str]) -> Sheet:
    if not path.is_file():
        raise InputError(f"there is no file at {path}")
    if (size := path.stat().st_size) > MAX_BYTES:
        raise InputError(f"{path} has {size / 2**30:.1f} GiB, and a log may have {MAX_BYTES / 2**30:.0f} GiB at most")
    with path.open("rb") as file:
        is_parquet = file.read(4) == b"PAR1"
    try:
        sheet = (_read_parquet if is_parquet else _read_csv)(path, names)
    except (UnicodeError, pl.exceptions.PolarsError, csv.Error) as error:
        if isinstance(error, UnicodeError) or "utf" in str(error).lower():
            raise InputError(f"{path} is neither Parquet nor UTF-8 text; save it as 'CSV UTF-8'") from None
        advice = "" if is_parquet else '; look for a stray ". A cell that holds one must be in quotes, with it doubled'
        raise InputError(f"{path} cannot be read: {str(error).splitlines()[0]:.120}{advice}") from None
    if not len(sheet.rows):
        raise InputError(f"{path} has no rows under its header")
    return sheet


def _plain(name: str) -> str:
    return " ".join(name.split()).casefold()


def _position(path: Path, header: list[str], name: str) -> int:
    """Spaces and letter case matter only where they tell two columns apart."""
    alike = [at for at, found in enumerate(header) if _plain(found) == _plain(name)]
    matches = [at for at in alike if header[at] == name.strip()] or alike
    if len(matches) > 1:
        raise InputError(f"{path} has {len(matches)} columns named {name!r}; rename all but one")
    if not matches:
        try:
            one_of("column", name, header)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
    return matches[0]


def _require_size(path: Path, frame: pl.LazyFrame) -> None:
    if (rows := frame.select(pl.len()).collect().item()) > MAX_ROWS:
        raise InputError(
            f"{path} has {rows:,} rows, and a log may have {MAX_ROWS:,} at most; take some of its episodes"
        )


def _read_parquet(path: Path, names: Sequence[str]) -> Sheet:
    scan = pl.scan_parquet(path.resolve(), glob=False)
    header = [name.strip() for name in scan.collect_schema().names()]
    positions = {name: _position(path, header, name) for name in names}
    _require_size(path, scan)
    frame = scan.select(pl.nth(at).alias(name) for name, at in positions.items()).collect()
    columns = {name: frame[name].alias(header[at]) for name, at in positions.items()}
    return Sheet(path, columns, 1 + np.arange(len(frame)), "")


class _Header(NamedTuple):
    lines_above: int
    separator: str
    names: list[str]
    line_end: str


def _find_header(path: Path, names: Sequence[str]) -> _Header:
    """The line and the separator that show the most of the names."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = list(itertools.islice(iter(lambda: file.readline(_LONGEST_LINE), ""), _HEADER_WITHIN))
    if not any(line.strip() for line in lines):
        raise InputError(f"{path} is empty")
    wanted, readings = set(map(_plain, names)), []
    for (number, line), separator in itertools.product(enumerate(lines), _SEPARATORS):
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
        merit = len(wanted & set(map(_plain, cells))), len(cells) > 1, -number, len(cells)
        readings.append((merit, _Header(number, separator, cells, "\r" if line.endswith("\r") else "\n")))
    return max(readings)[1]


def _read_csv(path: Path, names: Sequence[str]) -> Sheet:
    above, separator, header, line_end = _find_header(path, names)
    positions = {name: _position(path, header, name) for name in names}
    places = [str(at) for at in range(len(header) + _SPARE_CELLS)]
    scan = pl.scan_csv(
        path.resolve(),
        glob=False,
        separator=separator,
        eol_char=line_end,
        has_header=False,
        skip_lines=above,
        schema=dict.fromkeys(places, pl.String),
        missing_columns="insert",
        truncate_ragged_lines=True,
    ).slice(1)
    _require_size(path, scan)
    every = pl.col(places)
    cells = scan.select(every.str.strip_chars().replace("", None)).with_row_index("row", above + 2)
    holds_a_row = every.str.contains(f"{re.escape(line_end)}(.*[{separator}]){{{len(header) - 1}}}")
    faults = {
        f"it has more cells than the header's {len(header)}; quote those with {separator!r}": pl.any_horizontal(
            pl.col(places[len(header) :]).is_not_null()
        ),
        "a quote opens here and takes in later rows; close it, or write it twice": pl.any_horizontal(holds_a_row),
    }
    kept = cells.filter(pl.any_horizontal(every.is_not_null()))
    frame = kept.select("row", *map(str, set(positions.values())), **faults).collect(engine="streaming")
    for fault in faults:
        for row in frame["row"].filter(frame[fault])[:1]:
            raise InputError(f"{path}, row {row}: {fault}")
    columns = {name: frame[str(at)].alias(header[at]) for name, at in positions.items()}
    return Sheet(path, columns, frame["row"].to_numpy(), separator)
