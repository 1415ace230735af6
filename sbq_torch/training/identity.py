"""Whether a folder holds this same run, and what the run takes over from it.

Defaults and presets change between releases. A value that the user chose neither then nor now is *open*, and a stored
run keeps its own. Any other difference makes it another run.
"""

import copy
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from sbq_torch.errors import InputError
from sbq_torch.settings.plain import first_difference
from sbq_torch.storage.checkpoints import read_checkpoint, understanding
from sbq_torch.storage.run_folder import RunFolder
from sbq_torch.tasks.layers import layers
from sbq_torch.tasks.model import DEFAULT_CAP
from sbq_torch.tasks.protocols import HasStepCap

SETTINGS = "agent.settings."
_ESSENTIALS = ("env", "agent", "seed", "evaluation", "masks")  # a run may be resumed with other steps or versions


class Preset(NamedTuple):
    asked: str = "none"
    applied: str = "none"  # a tuned preset does not apply to a task that has been changed
    has_settings: bool = False  # whether the one asked for has tuned settings for this agent and task


def in_format_1(env: Any, cap_is_given: bool) -> dict[str, Any]:
    """What format 1 would have stored for an environment, where that may differ from what is stored now.

    It overlooked some step caps, and did not tell apart the tables that a user's function makes.
    """
    own = next((layer.max_steps for layer in layers(env) if isinstance(layer, HasStepCap)), None)
    cap = (env.spec and env.spec.max_episode_steps) or (own if isinstance(own, int) else None) or DEFAULT_CAP
    former = {"env.max_steps": cap, "env.wrappers": None, "env.params": None}
    return former if cap_is_given else former | {"evaluation.max_steps": cap}


def _slot(config: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    *parents, name = key.split(".", 2)
    for parent in parents:
        config = config[parent]
    return config, name


def stored_origin(
    folder: RunFolder, stored: dict[str, Any], preset: Preset, formerly: Mapping[str, Any]
) -> dict[str, Any]:
    """The preset that a stored run was given, and which of its values are open. Format 1 did not record these."""
    if stored["origin"]:
        return stored["origin"]
    given: Collection[str] = ()
    if folder.checkpoint.exists() and not preset.has_settings:  # a preset's settings were given like the user's
        with understanding(folder.checkpoint):
            given = read_checkpoint(folder.checkpoint)["agent"]["given"]
    keys = [SETTINGS + name for name in stored["agent"]["settings"] if name not in given and name != "seed"]
    for key, former in formerly.items():
        values, name = _slot(stored, key)
        keys += [key] if values.get(name) in (None, former) else []
    keys += ["evaluation.exact", "masks"]
    return {"asked": preset.asked, "preset": None, "open": keys}


def open_settings(folder: RunFolder, preset: Preset) -> dict[str, Any]:
    """The agent's settings that a stored run would pass on, unless the user now chooses others."""
    stored = folder.config()
    if stored is None or not folder.checkpoint.exists():
        return {}
    origin, settings = stored_origin(folder, stored, preset, {}), stored["agent"]["settings"]
    return {
        name: settings[name]
        for name in settings
        if SETTINGS + name in origin["open"] and origin.get("asked") == preset.asked
    }


def reconciled(config: dict[str, Any], folder: RunFolder, preset: Preset) -> dict[str, Any]:
    """The config with which this run goes on in a folder. One that holds another run is refused."""
    config = copy.deepcopy(config)
    formerly = config["origin"].pop("in_format_1")
    if any(path.exists() and not path.is_dir() for path in (folder.path, *folder.path.parents)):
        raise InputError(f"{folder.path} cannot be a folder, since a file is in the way; choose another")
    stored = folder.config()
    if stored is None:
        if folder.checkpoint.exists() or (folder.path / "eval.csv").exists():
            raise InputError(f"{folder.path} holds results but no config.json; choose another folder")
        return config
    origin = stored_origin(folder, stored, preset, formerly)
    merged = copy.deepcopy(config) | {"origin": origin}
    for key in {*config["origin"]["open"], *formerly}.intersection(map(str, origin["open"])):
        if origin.get("asked") == preset.asked or not key.startswith(SETTINGS):
            (ours, name), (theirs, _) = _slot(merged, key), _slot(stored, key)
            ours.pop(name, None)
            ours.update({name: theirs[name]} if name in theirs else {})
    here, there = ({key: side[key] for key in _ESSENTIALS} for side in (merged, stored))
    if difference := first_difference(here, there):
        raise InputError(f"{folder.path} holds a run with other settings ({difference}); choose another folder")
    return merged if folder.checkpoint.exists() else config
