"""Fair tuning: the same trials, seeds and objective for every agent, on seeds that studies never report."""

import dataclasses
import functools
import json
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import optuna
import tomli_w

from ..agents.sbq import SBQ
from ..errors import DivergenceError, InputError, whole
from ..files import write_text
from ..run_folder import RunFolder
from ..settings import first_difference, plain
from ..training.environments import model_of
from .curves import Curves, mean_height, steps_to_target
from .overrides import read_settings
from .plan import FIRST_TUNING_SEED, Run, folder_name, plan_pairs
from .progress import progress_bar
from .workers import Task, run_tasks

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

    @property
    def config(self) -> dict[str, Any]:
        runs = [{key: value for key, value in vars(run).items() if key not in ("folder", "seed")} for run in self.runs]
        return plain({"seeds": self.seeds} | {f"task {position}": run for position, run in enumerate(runs)})

    def read(self) -> dict[str, Any]:
        path = self.folder / "trials.json"
        if not path.exists():
            return {"config": self.config, "trials": []}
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
        settings = cls.search_space(trial)
        if has_metric and issubclass(cls, SBQ):
            settings["metric"] = trial.suggest_categorical("metric", ["auto", "benchmark"])
        return {key: _rounded(value) for key, value in settings.items()}


def _rounded(value: Any) -> Any:
    """Three digits, so that the file is readable and holds exactly what was tried."""
    if hasattr(value, "_replace"):
        return plain(type(value)(*map(_rounded, value)))
    return float(f"{value:.3g}") if isinstance(value, float) else plain(value)


def loss(curves: Curves, has_optimum: bool) -> float:
    """Lower is better: the log of the steps to 90% plus the final shortfall, or else minus the area under the curve."""
    mean = curves.scores.mean(axis=0)
    if not has_optimum:
        return -float(mean_height(curves.steps, mean))
    steps = min(float(steps_to_target(curves.steps, mean)), 2 * curves.steps[-1])
    final = mean[curves.steps >= 0.8 * curves.steps[-1]].mean()
    return math.log(max(steps, 1.0)) + _SHORTFALL_WEIGHT * (1 - final)


def _try(search: Search, settings: dict[str, Any], seeds: range, checkpoint: Callable[..., None]) -> float | None:
    """The mean loss over the search's environments, or None if a run diverged."""
    losses = []
    for run in search.runs:
        histories = []
        for seed in seeds:
            seeded = dataclasses.replace(
                run, seed=FIRST_TUNING_SEED + seed, agent_settings=settings | run.agent_settings
            )
            trainer = seeded.trainer(callbacks=[checkpoint])
            try:
                histories.append(trainer.train(run.steps).history)
            except DivergenceError:
                return None
        losses.append(loss(Curves.from_histories(histories), model_of(trainer.env) is not None))
    return float(np.mean(losses))


def _new_study(seed: int) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=16, multivariate=True))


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


def _rank(trial: dict[str, Any], key: str = "loss") -> float:
    return math.inf if trial[key] is None else trial[key]


def _search(search: Search, checkpoint: Callable[..., None]) -> dict[str, Any]:
    has_metric = all(hasattr(run.make_env(), "metric") for run in search.runs)
    with RunFolder(search.folder).locked():
        record = search.read()
        done = record["trials"]

        def save() -> None:
            write_text(search.folder / "trials.json", json.dumps(record))

        while len(done) < search.trials:
            trial = _next_trial(search, done, has_metric)
            done.append(trial | {"loss": _try(search, trial["settings"], range(search.seeds), checkpoint)})
            save()
        # The best of many noisy trials is partly luck, so the leaders meet again on fresh seeds.
        finalists = sorted(done[: search.trials], key=_rank)[: max(1, search.trials // _TRIALS_PER_FINALIST)]
        if len(finalists) > 1:
            fresh = range(search.seeds, (1 + _FINAL_SEEDS) * search.seeds)
            for trial in (trial for trial in finalists if "final_loss" not in trial):
                trial["final_loss"] = _try(search, trial["settings"], fresh, checkpoint)
                save()
            finalists.sort(key=lambda trial: _rank(trial, "final_loss"))
    if finalists[0]["loss"] is None:
        raise DivergenceError("every trial diverged; narrow the search space")
    return finalists[0]["settings"]


def tune(
    envs: str | Sequence[str],
    agents: Any,
    out: str | os.PathLike[str] = "runs/tuning",
    *,
    trials: int = 50,
    seeds: int = 3,
    shared: bool = False,
    jobs: int = 1,
    scheduler: str | None = None,
    progress: bool = True,
    **options: Any,
) -> dict[str, str]:
    """Search each agent's `search_space` and write the winners to `out/tuned.toml`. Return the errors, by search.

    `seeds` is the number of runs per trial. `shared` finds one setting for all the environments. The options are
    those of `plan_study`; what they set stays fixed, and no preset applies unless one is named.
    """
    trials, seeds = whole("trials", trials, 1), whole("seeds", seeds, 1)
    by_search: dict[tuple[str, str], list[Run]] = {}
    options.setdefault("preset", "none")
    for run in plan_pairs(envs, agents, **options):
        run = dataclasses.replace(run, protocol={"eval_every": 1000, "eval_growth": 0.1} | run.protocol)
        run.trainer(), run.agent_class.search_space(_new_study(0).ask())  # both refuse bad input now
        by_search.setdefault(("shared" if shared else run.env, run.label), []).append(run)
    searches = [
        Search(tuple(runs), trials, seeds, Path(out, *map(folder_name, key)).absolute())
        for key, runs in by_search.items()
    ]

    def poll() -> tuple[float, str]:
        done = sum(min(len(search.read()["trials"]), trials) for search in searches)
        return done, f"{done}/{trials * len(searches)} trials"

    poll()
    tasks = [Task(functools.partial(_search, search), key) for key, search in zip(by_search, searches, strict=True)]
    with run_tasks(tasks, jobs, scheduler) as ends, progress_bar(trials * len(searches), poll, progress):
        outcomes = dict(ends)

    path = Path(out, "tuned.toml")
    tuned = read_settings(path) if path.exists() else {}  # other searches may share this folder
    failures = {}
    for position, ((env, label), runs) in enumerate(by_search.items()):
        result, error = outcomes[position]
        if error:
            failures[f"{env}/{label}"] = error
            print(f"tuning {env}/{label} failed: {error}", file=sys.stderr)
            continue
        settings = {key: value for key, value in plain(result | runs[0].agent_settings).items() if value is not None}
        (tuned if shared else tuned.setdefault(env, {}))[label] = settings
    if tuned:
        write_text(path, tomli_w.dumps(tuned))
    return failures
