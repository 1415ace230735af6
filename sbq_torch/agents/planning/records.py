"""Rows with named fields, held in plain integer buffers so that a checkpoint can store them."""

from typing import Any

import numpy as np


def record(whole: str, real: str = "", by_view: str = "") -> np.dtype:
    """The fields named in `by_view` hold two reals: one for the sober values, and one for the hopeful.

    Uncompiled, a field is hidden by any NumPy attribute of its name, such as `size` or `mean`.
    """
    kinds = (whole, np.int64, ()), (real, float, ()), (by_view, float, (2,))
    return np.dtype((np.record, [(name, kind, shape) for names, kind, shape in kinds for name in names.split()]))


def words(kind: np.dtype) -> int:
    return kind.itemsize // 8


def as_records(array: np.ndarray, kind: np.dtype) -> Any:
    return array.view(kind).reshape(-1) if kind.names else array


def as_words(records: np.ndarray) -> np.ndarray:
    return records.view(np.int64).reshape(-1, words(records.dtype)) if records.dtype.names else records
