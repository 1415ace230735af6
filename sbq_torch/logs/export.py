"""Handing a policy over, as a table or an ONNX model."""

import contextlib
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from sbq_torch.agents.base import Agent
from sbq_torch.agents.registry import load
from sbq_torch.errors import InputError
from sbq_torch.spaces.axes import Axes
from sbq_torch.storage.checkpoints import read_checkpoint, understanding
from sbq_torch.storage.files import replacing
from sbq_torch.storage.run_folder import CHECKPOINT, RunFolder
from sbq_torch.studies.playback import SavedRun
from sbq_torch.tasks.description import model_of
from sbq_torch.tasks.protocols import HasFactorNames

from .columns import Column, Names
from .rows import first_among
from .table import MAX_STATES, Allowed, policy_frame, states_to_list


def export_policy(
    source: Agent | str | os.PathLike[str], path: str | os.PathLike[str], masks: bool | None = None
) -> None:
    """Write the greedy policy of an agent, a checkpoint or a run folder, to a .csv or .onnx file.

    masks: whether some actions are forbidden in some states. By default, whether the agent has met any masks.
    """
    path = Path(path)
    if path.suffix.lower() not in (".csv", ".onnx"):
        raise InputError(f"a policy is exported as .csv or .onnx, not as {path.name}")
    agent, names, env = (source, None, None) if isinstance(source, Agent) else _open(Path(source))
    masked = agent._has_met_masks() if masks is None else masks
    if masked and agent.actions.continuous:
        raise InputError(f"an action mask needs discrete actions, not {agent.action_space}")
    named = names or _names_for(agent, env)
    if path.suffix.lower() == ".onnx":
        from .onnx_file import onnx_bytes

        contents = onnx_bytes(agent, named, masked, from_log=names is not None)
    else:
        digits, is_whole = states_to_list(agent)
        if not is_whole:
            warnings.warn(
                f"there are over {MAX_STATES:,} states, so the table has only the {len(digits):,} that were seen; "
                "an .onnx file acts in all",
                stacklevel=2,
            )
        allowed = _allowed_in(agent, env) if masked and env else None
        contents = policy_frame(agent, named, digits, masked, allowed).write_csv().encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(contents)


def _open(path: Path) -> tuple[Agent, Names | None, Any]:
    """The agent, the names from its log if it had one, and its environment if that needs none of the user's code."""
    if not (path / CHECKPOINT).exists() and (runs := sorted(path.glob(f"*/*/*/{CHECKPOINT}"))):
        if len(runs) > 1:
            raise InputError(f"{path} holds {len(runs)} runs; name one, such as {runs[0].parent}")
        path = runs[0].parent
    if path.is_dir() and RunFolder(path).config():
        with contextlib.suppress(InputError):
            run = SavedRun(path)
            return run.agent, None, run.make_env()
    columns = read_checkpoint(path).get("columns")
    with understanding(path):
        return load(path), columns and Names.from_data(columns), None


def _names_for(agent: Agent, env: Any) -> Names:
    def numbered(axes: Axes, stem: str) -> list[str]:
        return [stem] if axes.size == 1 else [f"{stem}_{axis}" for axis in range(axes.size)]

    obs = list(map(str, env.factor_names)) if isinstance(env, HasFactorNames) else numbered(agent.axes, "obs")
    return Names(list(map(Column, obs)), list(map(Column, numbered(agent.actions.axes, "action"))))


def _allowed_in(agent: Agent, env: Any) -> Allowed | None:
    if not (model := model_of(env)):
        return None

    def allowed(vectors: np.ndarray) -> np.ndarray:
        rows = first_among(agent.axes.checked(model.observations), vectors)
        return np.pad(model.allowed, ((0, 1), (0, 0)))[rows]

    return allowed
