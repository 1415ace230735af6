"""Fair tuning: the same trials, seeds and objective for every agent, on seeds that studies never report."""

import dataclasses
import functools
import json
import math
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import tomli_w

from sbq_torch.agents.hooks import ValueScale
from sbq_torch.agents.sbq.agent import SBQ
from sbq_torch.errors import DivergenceError, InputError, whole
from sbq_torch.schedules import Schedule
from sbq_torch.settings.plain import first_difference, plain
from sbq_torch.storage.files import csv_text, refuse_links, write_text
from sbq_torch.storage.run_folder import RunFolder
from sbq_torch.tasks.description import model_of
from sbq_torch.tasks.protocols import HasMetric

from .curves import Curves, Gap, checked_target, mean_height
from .overrides import read_settings
from .plan import FIRST_TUNING_SEED, folder_name, plan_pairs
from .progress import progress_bar
from .run import Run
from .tasks import Task
from .value_scale import value_scale
from .workers import run_tasks

_SHORTFALL_WEIGHT = 20.0  # 1% of the final normalised return is worth 20% of the steps
_TRIALS_PER_FINALIST = 12
_FINAL_SEEDS = 3  # times those of a trial


@dataclasses.dataclass(frozen=True)
class Search:
    """One agent's search, for one environment or for several at once."""

    runs: tuple[Run, ...]
    trials: int
    seeds: int
    folder: Path
    target: float | None
    scale: ValueScale

    @property
    def config(self) -> dict[str, Any]:
        runs = [
            {key: value for key, value in vars(run).items() if key not in ("folder", "seed", "preset", "tuned")}
            for run in self.runs
        ]
        return plain(
            {"seeds": self.seeds, "target": str(self.target) if isinstance(self.target, Gap) else self.target}
            | {"draws_on_the_tasks_scale": True}
            | {f"task {position}": run for position, run in enumerate(runs)}
        )

    def read(self) -> dict[str, Any]:
        path = self.folder / "trials.json"
        if not path.exists():
            return {"config": self.config, "scale": list(self.scale), "trials": []}
        try:
            record = json.loads(path.read_bytes())
            difference = first_difference(self.config, record["config"])
        except (ValueError, LookupError):
            raise InputError(f"{path} is damaged; delete it to tune afresh") from None
        if difference:
            raise InputError(f"{self.folder} holds a search with other settings ({difference}); choose another folder")
        return record

    def draw(self, trial: Any, has_metric: bool) -> dict[str, Any]:
        cls = self.runs[0].agent_class
        trial.set_user_attr("value_scale", self.scale)
        settings = cls.search_space(trial)
        if has_metric and issubclass(cls, SBQ):
            settings["metric"] = trial.suggest_categorical("metric", ["auto", "benchmark"])
        return {key: _rounded(value, 6 if key == "initial_value" else 3) for key, value in settings.items()}


def _rounded(value: Any, digits: int = 3) -> Any:
    """Few digits, so that the file is readable and holds exactly what was tried."""
    if isinstance(value, Schedule):
        return plain(Schedule(*map(_rounded, value)))
    return float(f"{value:.{digits}g}") if isinstance(value, float) else plain(value)


def loss(curves: Curves, has_optimum: bool, target: float | None = None) -> float:
    """Lower is better: the log of the steps to the goal plus the final shortfall, or else minus the area."""
    steps = curves.steps_to(target)
    if steps is None or (target is None and not has_optimum):
        return -float(mean_height(curves.steps, curves.scores.mean(axis=0)))
    late = curves.steps >= 0.8 * curves.steps[-1]
    if target is None:
        shortfall = 1 - curves.scores[:, late].mean()
    else:  # as a share of the way from the untrained agent
        heights, level = curves.against(target)
        assert heights is not None
        shortfall = max(level - heights[:, late].mean(), 0) / (abs(level - heights[:, 0].mean()) or 1)
    return math.log(max(min(steps.value, 2 * curves.steps[-1]), 1.0)) + _SHORTFALL_WEIGHT * float(shortfall)


def _try(search: Search, settings: dict[str, Any], seeds: range, checkpoint: Callable[..., None]) -> dict[str, Any]:
    """The mean loss over the search's environments, or None if a run diverged, and the scores on each."""
    scores: list[dict[str, Any]] = []
    for run in search.runs:
        histories = []
        for seed in seeds:
            merged = settings | run.agent_settings
            seeded = dataclasses.replace(run, seed=FIRST_TUNING_SEED + seed, agent_settings=merged)
            with seeded.training(callbacks=[checkpoint]) as trainer:
                try:
                    histories.append(trainer.train(run.steps).history)
                except DivergenceError:
                    return {"loss": None, "scores": [{"env": run.env, "runs": len(seeds), "loss": None}]}
        curves = Curves.from_histories(histories)
        steps, has_optimum = curves.steps_to(search.target), model_of(run.make_env()) is not None
        score: dict[str, Any] = {"env": run.env, "runs": len(seeds), "loss": loss(curves, has_optimum, search.target)}
        score |= {"steps_to_90" if search.target is None else "steps_to_target": steps and plain(steps.value)}
        scores.append(score | {"area": curves.area().value, "final_return": curves.final_return().value})
    return {"loss": float(np.mean([score["loss"] for score in scores])), "scores": scores}


def _new_study(seed: int) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=16, multivariate=True)
    return optuna.create_study(sampler=sampler)


def _next_trial(search: Search, done: list[dict[str, Any]], has_metric: bool) -> dict[str, Any]:
    """The first trial is the defaults. Later ones depend only on those before, so resuming changes nothing."""
    if not done:
        return {"settings": {}, "params": {}, "ranges": {}}
    study = _new_study(len(done))
    for trial in done[1:]:
        ranges = {name: optuna.distributions.json_to_distribution(text) for name, text in trial["ranges"].items()}
        study.add_trial(optuna.trial.create_trial(params=trial["params"], distributions=ranges, value=_rank(trial)))
    asked = study.ask()
    settings = search.draw(asked, has_metric)
    texts = {name: optuna.distributions.distribution_to_json(value) for name, value in asked.distributions.items()}
    return {"settings": settings, "params": asked.params, "ranges": texts}


def _rank(result: dict[str, Any]) -> float:
    return math.inf if result["loss"] is None else result["loss"]


def _search(search: Search, checkpoint: Callable[..., None]) -> dict[str, Any]:
    has_metric = all(isinstance(run.make_env(), HasMetric) for run in search.runs)
    with RunFolder(search.folder).locked():
        record = search.read()
        done = record["trials"]
        search = dataclasses.replace(search, scale=ValueScale(*record["scale"]))  # a task need not repeat its steps

        def save() -> None:
            write_text(search.folder / "trials.json", json.dumps(record))

        while len(done) < search.trials:
            trial = _next_trial(search, done, has_metric)
            done.append(trial | _try(search, trial["settings"], range(search.seeds), checkpoint))
            save()
        # The best of many noisy trials is partly luck, so the leaders meet again on fresh seeds, with the defaults.
        leaders = sorted(done[: search.trials], key=_rank)[: max(1, search.trials // _TRIALS_PER_FINALIST)]
        finalists, fresh = [done[0], *leaders], range(search.seeds, (1 + _FINAL_SEEDS) * search.seeds)
        for trial in (trial for trial in finalists if "final" not in trial):
            trial["final"] = _try(search, trial["settings"], fresh, checkpoint)
            save()
    best = min(finalists, key=lambda trial: _rank(trial["final"]))
    if best["final"]["loss"] is None:
        raise DivergenceError("every trial diverged; narrow the search space")
    return {"settings": best["settings"], "best": best["final"]["scores"], "defaults": done[0]["final"]["scores"]}


def tune(
    envs: str | Sequence[str],
    agents: Any,
    out: str | os.PathLike[str] = "runs/tuning",
    *,
    trials: int = 50,
    seeds: int = 3,
    shared: bool = False,
    target: float | str | None = None,
    jobs: int = 1,
    scheduler: str | None = None,
    progress: bool = True,
    **options: Any,
) -> dict[str, str]:
    """Search each agent's `search_space` and write the winners to `out/tuned.toml`. Return the errors, by search.

    `seeds` is the number of runs per trial. `shared` finds one setting for all the environments. With a `target`
    return, or a gap such as "5%", the search is for the fewest steps to it. `out/scores.csv` compares each winner
    with the defaults. The options are those of `plan_study`; what they set stays fixed, and no preset applies unless
    one is named.
    """
    trials, seeds = whole("trials", trials, 1), whole("seeds", seeds, 1)
    target, gammas = checked_target(target), {}
    by_search: dict[tuple[str, str], list[Run]] = {}
    options.setdefault("preset", "none")
    for run in plan_pairs(envs, agents, **options):
        run = dataclasses.replace(run, protocol={"eval_every": 1000, "eval_growth": 0.1} | run.protocol)
        with run.training() as trainer:  # both of these refuse bad input now
            run.agent_class.search_space(_new_study(0).ask())
            gammas[run.env, run.label] = trainer.agent.gamma
        if isinstance(target, Gap) and not ((model := model_of(run.make_env())) and model.continuing):
            raise InputError(f"{run.env} has no gap, which needs a continuing task with a model; give a return instead")
        by_search.setdefault(("shared" if shared else run.env, run.label), []).append(run)
    searches = []
    for key, runs in by_search.items():
        scale = value_scale(runs, [gammas[run.env, run.label] for run in runs])
        searches.append(Search(tuple(runs), trials, seeds, Path(out, *map(folder_name, key)).absolute(), target, scale))

    def poll() -> tuple[float, str]:
        done = sum(min(len(search.read()["trials"]), trials) for search in searches)
        return done, f"{done}/{trials * len(searches)} trials"

    for search in searches:
        refuse_links(search.folder, Path(out))
    poll()
    tasks = [Task(functools.partial(_search, search), key) for key, search in zip(by_search, searches, strict=True)]
    with run_tasks(tasks, jobs, scheduler, Path(out)) as ends, progress_bar(trials * len(searches), poll, progress):
        outcomes = dict(ends)

    path = Path(out, "tuned.toml")
    tuned = read_settings(path) if path.exists() else {}  # other searches may share this folder
    failures, scores = {}, []
    for position, ((env, label), runs) in enumerate(by_search.items()):
        result, error = outcomes[position]
        if error:
            failures[f"{env}/{label}"] = error
            print(f"tuning {env}/{label} failed: {error}", file=sys.stderr)
            continue
        settings = {
            key: value for key, value in plain(result["settings"] | runs[0].agent_settings).items() if value is not None
        }
        (tuned if shared else tuned.setdefault(env, {}))[label] = settings
        scores += [
            {"agent": label, "trial": trial} | score for trial in ("defaults", "best") for score in result[trial]
        ]
    if scores:
        write_text(path, tomli_w.dumps(tuned))
        write_text(Path(out, "scores.csv"), csv_text([{"env": score["env"]} | score for score in scores]))
    return failures
