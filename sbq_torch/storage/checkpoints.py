"""The checkpoint file: tensors and plain data only, written atomically and read without running code."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from sbq_torch.errors import InputError
from sbq_torch.settings.plain import plain

from .files import replacing
from .migrations import FORMAT, checked_format, upgrade_checkpoint
from .run_folder import CHECKPOINT, reading_checkpoint


def write_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    with replacing(path) as file:
        try:
            torch.save({"format": FORMAT, **contents}, file)
        except RuntimeError as error:
            # torch hides a failed write, such as a full disk, behind an error from closing its archive.
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
        file.flush()
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
            raise InputError(f"the agent's state holds a {unsafe[0]}, which could not be loaded safely; use tensors")


def weights_only(state: Any) -> Any:
    """Replace NumPy values, which torch saves but will not load, such as a learning rate from `np.logspace`."""
    if isinstance(state, dict):
        return {key: weights_only(value) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(weights_only, state))
    return state.tolist() if isinstance(state, np.generic | np.ndarray) else state


@contextlib.contextmanager
def understanding(path: Path) -> Iterator[None]:
    """Name the file, if its contents turn out not to have the shape of a checkpoint."""
    try:
        yield
    except (LookupError, AttributeError, StopIteration) as error:
        raise InputError(f"{path} is damaged, or is not an sbq_torch checkpoint ({error!r:.80})") from error


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read a checkpoint, or that of a run folder, in the present format."""
    path = path / CHECKPOINT if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"there is no checkpoint at {path}")
    with reading_checkpoint(path):
        contents = torch.load(path, map_location="cpu", weights_only=True)
        version = contents["format"]
    checked_format(path, version)
    with understanding(path):
        upgrade_checkpoint(contents)
        contents["agent"]["state"].keys()
    return contents


def space_to_data(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"Dict": [[plain(key), space_to_data(part)] for key, part in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"Tuple": [space_to_data(part) for part in space]}
    kind = next(kind for kind in _FIELDS if isinstance(space, getattr(spaces, kind)))
    return {kind: {field: plain(getattr(space, field)) for field in _FIELDS[kind]}, "dtype": str(space.dtype)}


def space_from_data(data: dict[str, Any]) -> Space:
    if "Dict" in data:
        return spaces.Dict([(key, space_from_data(part)) for key, part in data["Dict"]])
    if "Tuple" in data:
        return spaces.Tuple(space_from_data(part) for part in data["Tuple"])
    if "MultiBinary" in data:
        return spaces.MultiBinary(**data["MultiBinary"])
    kind = next(kind for kind in _FIELDS if kind in data)
    fields = {field: np.array(value, dtype=data["dtype"]) for field, value in data[kind].items()}
    if kind == "Discrete":
        return spaces.Discrete(int(fields["n"]), start=int(fields["start"]), dtype=data["dtype"])
    return getattr(spaces, kind)(**fields, dtype=data["dtype"])


_FIELDS = {
    "Discrete": ("n", "start"),
    "MultiDiscrete": ("nvec", "start"),
    "MultiBinary": ("n",),
    "Box": ("low", "high"),
}
