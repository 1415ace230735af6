"""From names and settings to a checked list of runs. Nothing is written here."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium

import sbq_envs
from sbq_torch.agents.base import Agent
from sbq_torch.agents.registry import AGENTS, agent_class
from sbq_torch.errors import InputError, one_of, whole
from sbq_torch.settings.declared import defaults_of
from sbq_torch.storage.files import refuse_links
from sbq_torch.storage.run_folder import RunFolder
from sbq_torch.training.identity import Preset, reconciled

from . import overrides
from .overrides import Override
from .run import Run

FIRST_TUNING_SEED = 2**32  # studies report on the seeds below this, and tuning uses those from it on
DEFAULT_STEPS = 100_000
MAX_ENVS = 256
Settings = Mapping[str, Any] | str | os.PathLike[str]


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
    eval_exact: bool | None = None,
    parallel_envs: int = 1,
    factors: Sequence[int | str] | None = None,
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

    runs, count = [], whole("envs", parallel_envs, 1, MAX_ENVS)
    for env in envs:
        benchmark, protocol = sbq_envs.BENCHMARKS.get(env), {}
        if benchmark:
            protocol = {key: value for key, value in vars(benchmark).items() if key.startswith("eval_")}
        if eval_every is not None:
            protocol |= {"eval_every": eval_every, "eval_growth": 0.0}
        if eval_episodes is not None:
            protocol["eval_episodes"] = eval_episodes
        if eval_exact is not None:
            protocol["eval_exact"] = eval_exact
        if factors is not None:
            protocol["picture_factors"] = factors
        budget = whole("steps", steps, 1) if steps is not None else benchmark.steps if benchmark else DEFAULT_STEPS
        for agent, name, label, known in zip(agents, names, labels, takes, strict=True):
            run = Run(env, agent, label, overrides.for_env(given, env), {}, protocol, budget, envs=count)
            chosen = overrides.for_agent(given, env, (name, label), known)
            runs.append(_with_preset(run, label.partition("@")[2] or preset, (name, label), known, chosen))
    return runs


def _with_preset(run: Run, asked: str, names: tuple[str, str], takes: set[str], chosen: dict[str, Any]) -> Run:
    preset = overrides.for_agent(overrides.preset_overrides(asked, run.env), run.env, names, takes)
    is_tuned = asked == "tuned" and bool(preset)
    if is_tuned and not overrides.is_as_tuned(run.env, run.env_settings):
        preset = {}
    tuned = tuple(preset.keys() - chosen.keys()) if is_tuned and names[0] in AGENTS else ()
    origin = Preset(asked, asked if preset else "none", is_tuned)
    return dataclasses.replace(run, agent_settings=preset | chosen, preset=origin, tuned=tuple(sorted(tuned)))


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
    `settings` (a dict, a TOML file, or a list of these, later ones winning), `preset`, `eval_every`,
    `eval_episodes`, `eval_exact`, `parallel_envs` (the copies of the environment that each run steps together) and
    `factors` (the trainer's `picture_factors`).
    """
    seeds = [whole("a seed", seed, 0, FIRST_TUNING_SEED - 1) for seed in _listed("seed", seeds)]
    runs: dict[Path, Run] = {}
    for pair in plan_pairs(envs, agents, **options):
        with pair.training() as trainer:
            config = trainer.config()
        for seed in seeds:
            folder = Path(out, folder_name(pair.env), folder_name(pair.label), f"seed-{seed}").absolute()
            if folder in runs:
                raise InputError(f"{pair} and {runs[folder]} would share the folder {folder}; rename one")
            refuse_links(folder, Path(out))
            config["seed"] = config["agent"]["settings"]["seed"] = seed
            reconciled(config, RunFolder(folder), pair.preset)
            runs[folder] = dataclasses.replace(pair, seed=seed, folder=folder)
    return list(runs.values())
