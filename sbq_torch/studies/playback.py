"""Reloading a run, to evaluate or film it.

A run folder may come from anyone, so it is data. It can name a built-in agent, a benchmark or a registered Gymnasium
id. Any other code is imported only when the user names it again.
"""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.wrappers.utils import RunningMeanStd
from PIL import Image

import sbq_envs
from sbq_envs.catalogue import is_registered
from sbq_torch.agents.base import Agent
from sbq_torch.agents.registry import agent_class, load
from sbq_torch.errors import InputError
from sbq_torch.settings.imports import import_object, is_import_path
from sbq_torch.settings.plain import PYTHON_OBJECT, is_python_object
from sbq_torch.storage.checkpoints import read_checkpoint, understanding
from sbq_torch.storage.files import replacing
from sbq_torch.storage.run_folder import RunFolder
from sbq_torch.tasks.attributes import from_bytes
from sbq_torch.tasks.compiled import is_bare_compiled
from sbq_torch.tasks.description import describe_env
from sbq_torch.tasks.generators import own_globals
from sbq_torch.tasks.journal import Journal, Resumed
from sbq_torch.training.evaluation import evaluate
from sbq_torch.training.slices import as_bytes
from sbq_torch.training.stand_in import share_statistics, statistics_of

from .run import LAYOUT_SEED

_MAX_FRAMES = 300
_EPISODES = 3


def _names_code(value: Any) -> bool:
    if isinstance(value, dict | list):
        return is_python_object(value) or any(map(_names_code, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and ":" in value


class SavedRun:
    """`env`, `agent` and `functions` (by setting) are the code that the user has named, as `module:object`."""

    def __init__(
        self, path: Path, env: str | None = None, agent: str | None = None, functions: Mapping[str, Any] | None = None
    ) -> None:
        config = RunFolder(path).config()
        if config is None:
            raise InputError(f"{path} is not a run; name a folder that holds config.json, such as OUT/ENV/AGENT/seed-0")
        self.config, self._named = config, env
        self._stored = {key: value for key, value in config["env"].items() if key != "vector"}
        if env is None and not self._is_built_in():
            raise InputError(
                f"this run's environment ({self._stored['name']}) needs code that a run folder may not name by "
                "itself; if you trust it, name it with --env module:callable"
            )
        checkpoint = read_checkpoint(path)
        self._kept_statistics = checkpoint["format"] > 1
        with understanding(path):
            self.agent = _load_agent(path, checkpoint["agent"], agent, functions or {})
            self._journal, self._vector_attributes = _saved_state(checkpoint["trainer"]["rollout"])

    def _is_built_in(self) -> bool:
        name, wrapped = (
            self._stored["name"],
            self._stored.get("wrappers") or self.config["env"].get("vector", {}).get("wrappers"),
        )
        # Gymnasium's GymV ids make whatever their settings name.
        known = name in sbq_envs.BENCHMARKS or (":" not in name and not name.startswith("GymV") and is_registered(name))
        return known and not wrapped and not _names_code(self._stored["settings"])

    def _build(self, options: dict[str, Any]) -> tuple[gymnasium.Env, bool]:
        """The environment, and whether it is the run's own task."""
        stored, name = self._stored, self._named or self._stored["name"]
        if name == stored["name"]:
            if _names_code(stored["settings"]) and not is_import_path(name):
                raise InputError(
                    f"this run's settings for {name} name code; make it in a function, and name that with --env"
                )
            if "max_steps" in stored and name in gymnasium.registry:  # straight from Gymnasium, so with no factors
                env = _called(
                    gymnasium.make, name, max_episode_steps=stored["max_steps"], **stored["settings"] | options
                )
                if env.observation_space == self.agent.observation_space:
                    return env, True
            env = _called(sbq_envs.make, name, **stored["settings"] | options)
            if stored.get("params") not in (None, describe_env(env).get("params")):
                raise InputError(f"{name} makes another task than it did for this run; seed whatever it draws")
            return env, True
        if is_import_path(name):  # the run may have been made in Python, by this function
            env = _called(import_object(name), **options)
            if isinstance(env, gymnasium.Env) and describe_env(env) | {"max_steps": 0} == stored | {"max_steps": 0}:
                return env, True
        return sbq_envs.make(name, **options), False

    def make_env(self, **options: Any) -> gymnasium.Env:
        """The run's task as it was at the checkpoint. Another task takes only the statistics of observations."""
        with own_globals(LAYOUT_SEED):
            env, same = self._build(options)
            resumed = Journal(env).restore(self._journal) if same and not is_bare_compiled(env) else Resumed(True, [])
        for difference in resumed.changed[:3] if self._named else ():
            warnings.warn(f"the environment differs from the run's: {difference}", stacklevel=1)
        if not resumed.repeated:
            warnings.warn(
                "the environment did not repeat the run's last steps, so it may be another task", stacklevel=1
            )
        if self._kept_statistics:
            share_statistics(self._statistics(), env)
        elif statistics_of(env):
            warnings.warn(
                "this run is too old to hold its NormalizeObservation statistics, so the score will be off",
                stacklevel=1,
            )
        return env

    def _statistics(self) -> list[RunningMeanStd]:
        found = []
        for saved in (self._vector_attributes, from_bytes(self._journal)["attributes"] if self._journal else {}):
            for path in reversed([path for path in saved if path.endswith(".obs_rms.mean")]):
                found.append(statistics := RunningMeanStd())
                statistics.mean, statistics.var = (
                    from_bytes(saved[path.removesuffix("mean") + name]) for name in ("mean", "var")
                )
        return found


def _called(maker: Any, /, *args: Any, **settings: Any) -> Any:
    try:
        return maker(*args, **settings)
    except (TypeError, AssertionError, gymnasium.error.Error) as error:
        raise InputError(f"cannot make this run's environment ({error})") from error


def _load_agent(path: Path, saved: dict[str, Any], named: str | None, functions: Mapping[str, Any]) -> Agent:
    module, _, name = saved["class"].partition(":")
    if module != "sbq_torch" and (named is None or agent_class(named).__qualname__ != name):
        raise InputError(f"this run's agent is {saved['class']}; if you trust it, name it with --agent module:Class")
    for setting, value in (saved["given"] | saved["changed"]).items():
        if is_python_object(value) and setting not in functions:
            raise InputError(
                f"this run's {setting} was {value[PYTHON_OBJECT]}; if you trust it, name it with "
                f"--set {setting}=module:function"
            )
    resolved = {key: import_object(value) if is_import_path(str(value)) else value for key, value in functions.items()}
    return load(path, **resolved)


def _saved_state(rollout: dict[str, Any]) -> tuple[bytes, dict[str, bytes]]:
    """The journal of the run's environment, or of the first of its vector, and the attributes of that vector."""
    if "vector" not in rollout:
        return as_bytes(rollout["journal"]), {}
    state = from_bytes(as_bytes(rollout["vector"]))
    return state["members"][0][1] if state["members"] else b"", state["attributes"]


class _Filmed(gymnasium.Wrapper):
    """Keeps a frame of every state, and cuts episodes short once it has enough."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.frames: list[Image.Image] = []

    def _capture(self) -> None:
        pixels: Any = self.env.render()
        if pixels is None:
            raise InputError("this environment draws no rgb_array picture, so there is nothing to film")
        self.frames += [Image.fromarray(pixels)] if len(self.frames) < _MAX_FRAMES else []

    def reset(self, **options: Any) -> Any:
        result = self.env.reset(**options)
        self._capture()
        return result

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._capture()
        return obs, reward, terminated, truncated or len(self.frames) == _MAX_FRAMES, info


def film(agent: Agent, env: gymnasium.Env, path: Path, seed: int, max_steps: int, masks: bool) -> None:
    """Write a GIF of the first evaluation episodes."""
    filmed = _Filmed(env)
    evaluate(agent, filmed, _EPISODES, seed, max_steps, masks=masks)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        first, *rest = filmed.frames
        first.save(
            file, "GIF", save_all=True, append_images=rest, duration=1000 / env.metadata.get("render_fps", 4), loop=0
        )
