"""From names and settings to a checked list of runs. Nothing is written here."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium

import sbq_envs

from ..agents.base import Agent
from ..agents.registry import AGENTS, agent_class
from ..errors import InputError, one_of, whole
from ..imports import import_object
from ..run_folder import RunFolder
from ..settings import defaults_of
from ..training.trainer import Trainer
from . import overrides
from .overrides import Override

FIRST_TUNING_SEED = 2**32  # studies report on the seeds below this, and tuning uses those from it on
DEFAULT_STEPS = 100_000
Settings = Mapping[str, Any] | str | os.PathLike[str]
_IMPORT_PATH = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*")


@dataclasses.dataclass(frozen=True)
class Run:
    """All that a worker needs to do one run."""

    env: str
    agent: str | type[Agent]
    label: str
    env_settings: dict[str, Any]
    agent_settings: dict[str, Any]
    protocol: dict[str, Any]  # Trainer's eval_ arguments
    steps: int
    seed: int = 0
    folder: Path | None = None

    def __str__(self) -> str:
        return f"{self.env}/{self.label}/seed-{self.seed}"

    @property
    def agent_class(self) -> type[Agent]:
        return agent_class(self.agent) if isinstance(self.agent, str) else self.agent

    def make_env(self) -> gymnasium.Env:
        return sbq_envs.make(self.env, **self.env_settings)

    def trainer(self, **options: Any) -> Trainer:
        env = self.make_env()
        settings = {key: _resolve(key, value, env) for key, value in self.agent_settings.items()}
        try:
            agent = self.agent_class(env.observation_space, env.action_space, seed=self.seed, **settings)
        except (InputError, TypeError) as error:
            raise InputError(f"{self.label} on {self.env}: {error}") from error
        return Trainer(agent, env, self.folder, self.seed, eval_env=self.make_env, **self.protocol, **options)


def _resolve(key: str, value: Any, env: Any) -> Any:
    if not isinstance(value, str):
        return value
    if (key, value) == ("metric", "benchmark"):
        if not hasattr(env, "metric"):
            raise InputError("this environment carries no metric; use metric=auto")
        return env.metric
    return import_object(value) if _IMPORT_PATH.fullmatch(value) else value


def folder_name(name: str) -> str:
    return re.sub(r"[^\w@.+-]|^\.", "_", name)


def _listed(kind: str, values: Any) -> list[Any]:
    values = list(dict.fromkeys([values] if isinstance(values, str | type | int) else values))
    if not values:
        raise InputError(f"a study needs at least one {kind}")
    return values


def plan_pairs(
    envs: str | Sequence[str],
    agents: str | type[Agent] | Sequence[str | type[Agent]],
    *,
    steps: int | None = None,
    settings: Settings | Sequence[Settings] = (),
    preset: str = "tuned",
    eval_every: int | None = None,
    eval_episodes: int | None = None,
) -> list[Run]:
    """One run per environment and agent, with its settings worked out but no seed or folder yet."""
    envs, agents = _listed("environment", envs), _listed("agent", agents)
    labels = [agent if isinstance(agent, str) else agent.__name__ for agent in agents]
    names = [label.partition("@")[0] for label in labels]
    agents = [name if isinstance(agent, str) else agent for agent, name in zip(agents, names, strict=True)]
    takes = [set(defaults_of(agent_class(agent) if isinstance(agent, str) else agent)) - {"seed"} for agent in agents]
    given: list[Override] = []
    for source in settings if isinstance(settings, list | tuple) else [settings]:
        from_file = not isinstance(source, Mapping)
        table = overrides.read_settings(Path(source)) if from_file else source  # type: ignore[arg-type]
        scoped = overrides.scope(table, envs, [*labels, *names])  # type: ignore[arg-type]
        _check_used(scoped, envs, [*labels, *names], set().union(*takes), from_file)
        given += scoped

    runs = []
    for env in envs:
        benchmark, protocol = sbq_envs.BENCHMARKS.get(env), {}
        if benchmark:
            protocol = {key: value for key, value in vars(benchmark).items() if key.startswith("eval_")}
        if eval_every is not None:
            protocol |= {"eval_every": eval_every, "eval_growth": 0.0}
        if eval_episodes is not None:
            protocol["eval_episodes"] = eval_episodes
        budget = whole("steps", steps, 1) if steps is not None else benchmark.steps if benchmark else DEFAULT_STEPS
        for agent, name, label, known in zip(agents, names, labels, takes, strict=True):
            applying = overrides.preset_overrides(label.partition("@")[2] or preset, env) + given
            agent_settings = overrides.for_agent(applying, env, (name, label), known)
            runs.append(Run(env, agent, label, overrides.for_env(applying, env), agent_settings, protocol, budget))
    return runs


def _check_used(given: list[Override], envs: list[str], agents: list[str], takes: set[str], from_file: bool) -> None:
    """Refuse a setting that would do nothing. A file may also hold settings for other studies."""
    for env, agent, key, value in given:
        if env not in (None, *envs) or agent not in (None, overrides.ENV, *agents):
            if not from_file:
                absent = env if env not in (None, *envs) else agent
                raise InputError(f"{key} is set for {absent}, which is not in this study; add it or drop the setting")
        elif key == "seed":
            raise InputError("seed is not a setting; list the seeds with --seeds")
        elif agent is None and key not in takes:
            for_another_study = from_file and isinstance(value, Mapping) and (":" in key or key in gymnasium.registry)
            if not for_another_study:
                one_of("setting", key, [*sorted(takes), *([*envs, *AGENTS] if isinstance(value, Mapping) else [])])


def plan_study(
    envs: str | Sequence[str],
    agents: str | type[Agent] | Sequence[str | type[Agent]],
    seeds: int | Sequence[int] = (0,),
    out: str | os.PathLike[str] = "runs/study",
    **options: Any,
) -> list[Run]:
    """Return the runs of environments x agents x seeds, having checked every setting and folder.

    An agent is a name, `module:Class` or a class; `name@preset` gives it a preset of its own. The options are `steps`,
    `settings` (a dict, a TOML file, or a list of these, later ones winning), `preset`, `eval_every` and
    `eval_episodes`.
    """
    seeds = [whole("a seed", seed, 0, FIRST_TUNING_SEED - 1) for seed in _listed("seed", seeds)]
    runs: dict[Path, Run] = {}
    for pair in plan_pairs(envs, agents, **options):
        trainer = pair.trainer()
        config = trainer.config()
        trainer.env.close()
        for seed in seeds:
            folder = Path(out, folder_name(pair.env), folder_name(pair.label), f"seed-{seed}").absolute()
            if folder in runs:
                raise InputError(f"{pair} and {runs[folder]} would share the folder {folder}; rename one")
            config["seed"] = config["agent"]["settings"]["seed"] = seed
            RunFolder(folder).check(config)
            runs[folder] = dataclasses.replace(pair, seed=seed, folder=folder)
    return list(runs.values())
