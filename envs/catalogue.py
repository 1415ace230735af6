"""Environments by name."""

import difflib
import importlib
import pkgutil
import warnings
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

from sbq_torch.errors import InputError, one_of, whole
from sbq_torch.settings.declared import defaults_of
from sbq_torch.settings.imports import import_object, is_import_path

from .toy_text import as_table_if_possible, with_factors


@dataclass(frozen=True)
class Benchmark:
    """A task, its step budget and its evaluation protocol. The environment's `metric` is the paper's metric."""

    gym_id: str
    entry_point: str
    steps: int
    eval_every: int = 100
    eval_growth: float = 0.05
    eval_episodes: int = 100

    @property
    def settings(self) -> dict[str, Any]:
        defaults = defaults_of(pkgutil.resolve_name(self.entry_point))
        return {name: value for name, value in defaults.items() if name != "render_mode"}


BENCHMARKS = {
    "dna-promoter": Benchmark("sbq/DnaPromoter-v0", "sbq_envs.dna_promoter:DnaPromoter", 300_000),
    "lights-out": Benchmark("sbq/LightsOut-v0", "sbq_envs.lights_out:LightsOut", 150_000),
    "network-routing": Benchmark("sbq/NetworkRouting-v0", "sbq_envs.network_routing:NetworkRouting", 20_000),
    "so101-reach": Benchmark("sbq/So101Reach-v0", "sbq_envs.so101_reach:So101Reach", 300_000),
    "danger-maze": Benchmark("sbq/DangerMaze-v0", "sbq_envs.grids:DangerMaze", 100_000),
    "four-room": Benchmark("sbq/FourRoom-v0", "sbq_envs.grids:FourRoom", 80_000),
    "doorkey": Benchmark("sbq/DoorKey-v0", "sbq_envs.minigrid_tasks:doorkey", 30_000, eval_episodes=50),
    "lavagap": Benchmark("sbq/LavaGap-v0", "sbq_envs.minigrid_tasks:lavagap", 500_000, eval_episodes=50),
    "taxi": Benchmark("sbq/Taxi-v0", "sbq_envs.toy_text:taxi", 200_000),
    "bumps-1d": Benchmark("sbq/Bumps1d-v0", "sbq_envs.bumps:Bumps", 100_000, 1000, 0.2, 20),
    "inventory": Benchmark("sbq/Inventory-v0", "sbq_envs.inventory:Inventory", 2_000_000, 10_000, 0.2),
    "lost-sales": Benchmark("sbq/LostSales-v0", "sbq_envs.lost_sales:LostSales", 1_000_000, 100, 0.15),
    "criss-cross": Benchmark("sbq/CrissCross-v0", "sbq_envs.criss_cross:CrissCross", 1_000_000, 100, 0.15),
    "sysadmin": Benchmark("sbq/SysAdmin-v0", "sbq_envs.sysadmin:SysAdmin", 1_000_000, 100, 0.15),
    "perishable": Benchmark("sbq/Perishable-v0", "sbq_envs.perishable:Perishable", 300_000, 100, 0.15),
}

for _benchmark in BENCHMARKS.values():
    # Gymnasium's default wrappers would force the interpreted loop; the environments make these checks themselves.
    gymnasium.register(_benchmark.gym_id, _benchmark.entry_point, order_enforce=False, disable_env_checker=True)


def make(name: str, **settings: Any) -> gymnasium.Env:
    """Make a benchmark, any Gymnasium id, or `module:callable`.

    Toy-text and MiniGrid tasks get their natural factors, and toy-text ids run as compiled tables where they can.
    """
    name = next((key for key, benchmark in BENCHMARKS.items() if benchmark.gym_id == name), name)
    env: Any
    if name in BENCHMARKS:
        for key in settings:
            one_of(f"{name} setting", key, [*BENCHMARKS[name].settings, "render_mode"])
        env = gymnasium.make(BENCHMARKS[name].gym_id, **settings)
    elif is_import_path(name):
        env = _factored(_call(name, import_object(name), **settings))
    else:
        if name.startswith("FrozenLake") and settings.get("map_name", "") is None and settings.get("desc") is None:
            # Drawn here, so that the recipe holds it, and from the generator that studies seed.
            settings["desc"] = generate_random_map(seed=np.random.randint(2**31))  # noqa: NPY002
        env = _factored(as_table_if_possible(_registered(name, settings)))
    env.recipe = {"name": name, "settings": {key: value for key, value in settings.items() if key != "render_mode"}}
    return env


def _call(name: str, factory: Any, /, *args: Any, **settings: Any) -> gymnasium.Env:
    try:
        env = factory(*args, **settings)
    except (TypeError, ValueError, KeyError, AssertionError, ImportError, gymnasium.error.Error) as error:
        raise InputError(f"cannot make {name} with settings {settings} ({type(error).__name__}: {error})") from error
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"{name} must return one gymnasium.Env (not a vector or old Gym one), not {env!r:.60}")
    return env


def is_registered(gym_id: str) -> bool:
    if gym_id.startswith(("MiniGrid-", "BabyAI-")):
        importlib.import_module("minigrid")  # which registers them, and is slow to import
    return gym_id in gymnasium.registry


def _registered(name: str, settings: dict[str, Any]) -> gymnasium.Env:
    module, _, gym_id = name.rpartition(":")
    if module:
        import_object(module)
    if not is_registered(gym_id):
        nearest = difflib.get_close_matches(gym_id, [*BENCHMARKS, *gymnasium.registry], n=1)
        guess = f"did you mean {nearest[0]!r}? Otherwise " if nearest else ""
        raise InputError(
            f"unknown environment {name!r}; {guess}use a name from `sbq list`, a Gymnasium id, module:callable, "
            "or module:id for an id that a module registers"
        )
    if settings.get("max_episode_steps") is not None:
        settings = settings | {"max_episode_steps": whole("max_episode_steps", settings["max_episode_steps"], -1)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*out of date")
        return _call(name, gymnasium.make, gym_id, **settings)


def _factored(env: gymnasium.Env) -> gymnasium.Env:
    inner = env.unwrapped
    if env.observation_space == inner.observation_space and any(
        cls.__name__ == "MiniGridEnv" for cls in type(inner).__mro__
    ):
        from .minigrid_grids import with_state  # MiniGrid is slow to import

        return with_state(env)
    return with_factors(env)
