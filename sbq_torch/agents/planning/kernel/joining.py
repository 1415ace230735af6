"""Putting the targets' predictors together as one kernel."""

from typing import Any, NamedTuple

import numpy as np

from .cells import fill_slots, new_slots
from .predictors import Predictor
from .trees import KEY, NODE, NONE, OUTCOME, PLACE, TARGET, TERM, Kernel, key_factor

_NO_CHANGES = np.zeros((0, 0), np.int64)
_NO_TERMS = np.zeros(0, TERM)


class Target(NamedTuple):
    predictor: Predictor | None
    place: int = 0
    changes: np.ndarray = _NO_CHANGES  # [classes, places]
    terms: Any = _NO_TERMS


def no_kernel() -> Kernel:
    targets, places, nodes, outcomes, keys = (np.zeros(0, kind) for kind in (TARGET, PLACE, NODE, OUTCOME, KEY))
    return Kernel(
        targets, places, nodes, outcomes, _NO_CHANGES.ravel(), _NO_TERMS, keys, new_slots(0), np.zeros(0, np.int64)
    )


def joined(fitted: list[Target], places: Any, picks: np.ndarray, first_predicted: int) -> Kernel:
    targets, empty = np.zeros(len(fitted), TARGET), no_kernel()
    cells = new_slots(sum(len(found.predictor.keys) for found in fitted if found.predictor))
    parts = {name: [getattr(empty, name)] for name in ("nodes", "outcomes", "changes", "terms", "keys")}
    used = dict.fromkeys(parts, 0)
    for target, (predictor, place, changes, terms) in zip(targets, fitted, strict=True):
        if predictor is None:
            target.root = NONE
            continue
        nodes, outcomes, columns, cell_keys, _ = predictor
        keys, root = np.array([(*column, key_factor(*column)) for column in columns], KEY), used["nodes"]
        nodes["child"] += root * (nodes["child"] > 0)
        nodes["first"] += used["outcomes"]
        nodes["stop"] += used["outcomes"]
        outcomes["first_change"] = used["changes"] + outcomes["first_change"] * changes.shape[1]
        fill_slots(cells, cell_keys + root, root + len(nodes) + np.arange(-len(cell_keys), 0))
        target.root, target.place, target.width = root, place, changes.shape[1]
        target.first_key, target.stop_key = used["keys"], used["keys"] + len(keys)
        target.first_term, target.stop_term = used["terms"], used["terms"] + len(terms)
        target.chained = any((part["plus"] >= first_predicted).any() for part in (nodes, keys, terms))
        for name, part in zip(parts, (nodes, outcomes, changes.ravel(), terms, keys), strict=True):
            parts[name].append(part)
            used[name] += len(part)
    return Kernel(
        targets, places, cells=cells, picks=picks, **{name: np.concatenate(part) for name, part in parts.items()}
    )
