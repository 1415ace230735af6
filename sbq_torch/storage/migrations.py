"""Bringing what earlier releases stored up to the present format, as it is read. No file is changed by this."""

from pathlib import Path
from typing import Any

import numpy as np

from sbq_torch.errors import InputError
from sbq_torch.tasks.attributes import to_bytes

FORMAT = 2


def checked_format(path: Path, version: Any) -> int:
    if version not in range(1, FORMAT + 1):
        raise InputError(f"{path} has format {version!r}, but this release reads up to {FORMAT}; upgrade sbq_torch")
    return version


def _upgrade_identity(agent: dict[str, Any]) -> None:
    module, _, name = agent["class"].partition(":")
    if module.startswith("sbq_torch."):
        agent["class"] = f"sbq_torch:{name}"
    if {"target_update_interval", "net_arch", "max_grad_norm", "gradient_steps"} <= agent["settings"].keys():
        agent["settings"].setdefault("normalize_images", False)  # DQN took images unscaled
    if "initial_value" in agent["settings"] and agent["settings"].keys() & {"bins", "bandwidth"}:
        agent["settings"].setdefault("needs_evidence", False)
    if {"bandwidth", "step_sizes", "sharpen"} <= agent["settings"].keys():
        added = {"persistence": 0.0, "features": None, "encoder": None, "encoder_rate": 1e-3}
        agent["settings"] = added | agent["settings"]
    if {"kernel_alpha", "beta_power", "metric"} <= agent["settings"].keys():
        agent["settings"] = {"quantities": None, "tiles": True} | agent["settings"]


def upgrade_config(config: dict[str, Any]) -> None:
    """Format 1 read no masks, sampled every evaluation, and did not say where its settings came from."""
    if config["format"] == 1:
        _upgrade_identity(config["agent"])
        config["evaluation"]["exact"] = False
        config |= {"masks": False, "origin": None, "scores": None}


def upgrade_checkpoint(contents: dict[str, Any]) -> None:
    if contents["format"] == 1:
        _upgrade_identity(contents["agent"])
        contents["agent"]["forbidden"] = None
        upgrade_state(contents["agent"]["state"], "")
        if "trainer" in contents:
            _upgrade_rollout(contents["trainer"]["rollout"])


def _upgrade_rollout(rollout: dict[str, Any]) -> None:
    """Format 1 kept the present episode's actions, and nothing of the environment's attributes."""
    progress, actions = rollout["progress"], rollout.pop("actions").numpy()
    journal: dict[str, Any] = {
        "attributes": {},
        "marked": {},
        "constant": [],
        "generators": [{}, {}],
        "checks": (0, None),
    }
    journal |= {"resets": [(0, (progress["seed"] + progress["episodes"]) % 2**32)], "actions": actions}
    has_episode = progress["running"] and not rollout["world"]
    rollout |= {"journal": np.frombuffer(to_bytes(journal) if has_episode else b"", np.uint8), "mask": None}


def upgrade_state(state: dict[str, Any], prefix: str) -> None:
    """A `state_dict` carries no format, so an old one is known by its keys."""
    if {f"{prefix}trust_counts", f"{prefix}effect"} <= state.keys() and f"{prefix}allowed" not in state:
        state[f"{prefix}allowed"] = (state[f"{prefix}effect"] * 0).bool()
    if {f"{prefix}{name}" for name in ("sigma", "running", "window", "expected", "early")} <= state.keys():
        state |= {prefix + name: value for name, value in _q_measure(state, prefix).items()}


def _q_measure(state: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Format 1 had one environment's window, and kept the early transitions as one matrix for good."""
    running, window, expected, early = (state.pop(prefix + name) for name in ("running", "window", "expected", "early"))
    actions, axes = int(state[f"{prefix}layout"][0]), len(expected)
    early = early if int(state[f"{prefix}step_count"]) < len(early) else early[:0]
    rewards, ended, next_obs, obs, places = early.split([1, 1, axes, axes, early.shape[1] - 2 - 2 * axes], dim=1)
    return {
        "running": running[:4],
        "trails": running[None, 4:],
        "pending": window[None, :, :3],
        "pairs": window[None, :, 3:],
        "expected": expected[None],
        "wandering_noise": expected.new_zeros(1, places.shape[1]),
        "allowed": running.new_ones(1, actions).bool(),
        "early_obs": obs,
        "early_actions": places,
        "early_rewards": rewards[:, 0],
        "early_next_obs": next_obs,
        "early_terminated": ended[:, 0].bool(),
        "early_forbidden": early.new_zeros(len(early), actions).bool(),
        "early_env_index": early.new_zeros(len(early)).long(),
    }
