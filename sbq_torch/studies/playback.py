"""Reloading a run, to evaluate or film it."""

import importlib.machinery
from pathlib import Path
from typing import Any

import gymnasium
from PIL import Image

import sbq_envs

from ..agents.base import Agent
from ..agents.registry import agent_class, load
from ..errors import InputError
from ..files import replacing
from ..imports import import_object
from ..run_folder import RunFolder
from ..settings import PYTHON_OBJECT, is_python_object
from ..streams import derive_seed
from ..training.rollout import SEEDS

_MAX_FRAMES = 300
_EPISODES = 3


def _is_local(name: str) -> bool:
    module = name.partition(":")[0].partition(".")[0]
    return importlib.machinery.PathFinder.find_spec(module, [str(Path.cwd())]) is not None


class SavedRun:
    """A run folder may come from anyone, so it can name only code in the working folder. The caller names any other."""

    def __init__(self, path: Path, env: str | None = None, agent: str | None = None) -> None:
        config = RunFolder(path).config()
        if config is None:
            raise InputError(f"{path} is not a run; name a folder that holds config.json, such as OUT/ENV/AGENT/seed-0")
        self.config, self._env = config, env or config["env"]["name"]
        if env is None and ((":" in self._env and not _is_local(self._env)) or config["env"].get("wrappers")):
            raise InputError(
                f"this run's environment ({self._env}) needs code of yours; name it with --env module:callable"
            )
        self._settings = config["env"]["settings"] if self._env == config["env"]["name"] else {}
        cls = config["agent"]["class"]
        if agent or (_is_local(cls) and not cls.startswith("sbq_torch.")):
            agent_class(agent or cls)
        functions = {
            name: import_object(value[PYTHON_OBJECT])
            for name, value in config["agent"]["settings"].items()
            if is_python_object(value) and _is_local(value[PYTHON_OBJECT])
        }
        self.agent = load(path, **functions)

    def make_env(self, **settings: Any) -> gymnasium.Env:
        stored = self.config["env"]
        if "max_steps" in stored and self._env == stored["name"] and self._env in gymnasium.registry:
            # It came straight from Gymnasium, so it must not get factors now.
            return gymnasium.make(self._env, max_episode_steps=stored["max_steps"], **self._settings, **settings)
        return sbq_envs.make(self._env, **self._settings, **settings)


def film(agent: Agent, env: gymnasium.Env, path: Path, seed: int, max_steps: int) -> None:
    """Write a GIF of the first evaluation episodes."""
    first_seed, frames = derive_seed(seed, "evaluation"), []

    def capture() -> None:
        pixels: Any = env.render()
        if pixels is None:
            raise InputError("this environment draws no rgb_array picture, so there is nothing to film")
        frames.append(Image.fromarray(pixels))

    with agent.evaluating(first_seed):
        for episode in range(_EPISODES):
            obs, _ = env.reset(seed=(first_seed + episode) % SEEDS)
            capture()
            for _ in range(min(max_steps, _MAX_FRAMES - len(frames))):
                obs, _, terminated, truncated, _ = env.step(agent.act(obs, explore=False))
                capture()
                if terminated or truncated:
                    break
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        duration = 1000 / env.metadata.get("render_fps", 4)
        frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0)
