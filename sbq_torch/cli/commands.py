"""What each command does and prints. Each returns its failures, if any, and imports only what it needs."""

import csv
import inspect
import json
import shlex
import sys
import textwrap
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

DEMO_ENV, DEMO_AGENTS, DEMO_STEPS = "dna-promoter", ("sbq", "q-learning", "dqn"), 50_000


def _study_options(arguments: Namespace) -> dict[str, Any]:
    from sbq_torch.studies.overrides import parse_assignments

    return {
        "envs": arguments.env or DEMO_ENV,
        "agents": arguments.agent or DEMO_AGENTS,
        "steps": DEMO_STEPS if arguments.steps is None and not arguments.env else arguments.steps,
        "settings": [*arguments.settings, parse_assignments(arguments.set)],
        "preset": arguments.preset,
        "eval_every": arguments.eval_every,
        "eval_episodes": arguments.eval_episodes,
        "eval_exact": False if arguments.eval_sampled else None,
        "parallel_envs": arguments.envs,
    }


def train(arguments: Namespace) -> dict[str, str]:
    from sbq_torch.studies.curves import checked_target
    from sbq_torch.studies.plan import plan_study
    from sbq_torch.studies.runner import run_study

    out = arguments.out or Path("runs", "study" if arguments.env else "demo")
    checked_target(arguments.target)
    runs = plan_study(seeds=arguments.seeds or [0], out=out, factors=arguments.factors, **_study_options(arguments))
    failures = run_study(runs, arguments.jobs, arguments.scheduler)
    if len(failures) < len(runs):
        _report(out, target=arguments.target, factors=arguments.factors)
        print(f"Watch it:  tensorboard --logdir {shlex.quote(str(out))} --host 127.0.0.1")
    if failures:
        print(f"{len(failures)} of {len(runs)} runs failed", file=sys.stderr)
    return failures


def tune(arguments: Namespace) -> dict[str, str]:
    from sbq_torch.studies import tuning

    out = arguments.out or Path("runs", "tuning")
    options = {name: getattr(arguments, name) for name in ("trials", "shared", "target", "jobs", "scheduler")}
    failures = tuning.tune(out=out, seeds=arguments.tuning_seeds, **options, **_study_options(arguments))
    if (out / "scores.csv").exists():
        print((out / "tuned.toml").read_text(encoding="utf-8"))
        _print_scores(out / "scores.csv")
        print(f"Use them:  sbq train --preset none --settings {shlex.quote(str(out / 'tuned.toml'))} ...")
    return failures


def report(arguments: Namespace) -> None:
    _report(arguments.runs, arguments.out, arguments.smoothing, arguments.target, arguments.factors)


def _print_table(rows: list[dict[str, Any]], names: list[str]) -> None:
    from rich import box, console, table, text

    from sbq_torch.studies.report import HEADINGS, cell

    justified: list[Any] = ["left" if isinstance(rows[0][name], str) else "right" for name in names]
    columns = [table.Column(HEADINGS[name], justify=side) for name, side in zip(names, justified, strict=True)]
    printed = table.Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        printed.add_row(*(text.Text(" ".join(cell(row, name)).strip()) for name in names))
    console.Console(width=None if sys.stdout.isatty() else 1000).print(printed)


def _print_scores(path: Path) -> None:
    with path.open(newline="", encoding="utf-8") as file:
        rows: list[dict[str, Any]] = list(csv.DictReader(file))
    names = [name for name in rows[0] if name != "runs"]
    for row in rows:
        row |= {name: float(row[name]) if row[name] else None for name in names[3:]}
    _print_table(rows, names)
    print(f"Means over the {rows[0]['runs']} seeds on which the leaders met the defaults. A lower loss is better.")


def _report(runs: Path, out: Path | None = None, smoothing: int = 1, target: Any = None, factors: Any = None) -> None:
    from sbq_torch.studies.report import write_report

    written = write_report(runs, out, smoothing, target, factors)
    steps = "steps_to_90" if target is None else "steps_to_target"
    rates = [name for name in ("reward_per_step", "gap_percent") if name in written.summary[0]]
    _print_table(written.summary, ["env", "agent", "runs", steps, "area", "final_return", *rates, "cpu_seconds"])
    for row in written.summary:
        if row["differs_in"]:
            print(f"Differs:   {row['env']}/{row['agent']}: {row['differs_in']}")
    for folder, reason in written.left_out.items():
        print(f"Left out:  {folder}: {reason}")
    print(f"Curves:    {written.folder / 'curves.png'}\nReport:    {written.folder / 'report.html'}")


def evaluate(arguments: Namespace) -> None:
    from sbq_torch.studies.overrides import parse_assignments
    from sbq_torch.studies.playback import SavedRun, film
    from sbq_torch.training import evaluation

    run = SavedRun(arguments.run, arguments.env, arguments.agent, parse_assignments(arguments.set))
    agent, env, protocol, masks = run.agent, run.make_env(), run.config["evaluation"], run.config["masks"]
    seed, cap = run.config["seed"] if arguments.seed is None else arguments.seed, protocol["max_steps"]
    evaluation.check_pair(agent, env)
    sampled = arguments.episodes is not None or arguments.seed is not None
    if protocol["exact"] and not sampled and evaluation.can_score_exactly(agent, env):
        (score, average), method = evaluation.exact_score(agent, env, seed, cap), "exactly, from the task's model"
    else:
        episodes = protocol["episodes"] if arguments.episodes is None else arguments.episodes
        envs = evaluation.with_copies(agent, env, episodes)
        score = evaluation.evaluate(agent, envs, episodes, seed, cap, masks=masks).score()
        average, method = None, f"over {episodes} episodes"
    print(f"mean return {score.mean_return:.6g} (standard deviation {score.std_return:.3g}) {method}")
    print(f"mean length {score.mean_length:.6g}, after {agent.steps:,} training steps")
    if rates := evaluation.per_step(env, score, average, cap):
        gap = f", {rates['gap_percent']:.3g}% short of the optimum" if "gap_percent" in rates else ""
        print(f"reward per step {rates['reward_per_step']:.6g}{'' if average is None else ' in the long run'}{gap}")
    if arguments.video:
        path = arguments.run / "video.gif" if arguments.video is True else Path(arguments.video)
        film(agent, run.make_env(render_mode="rgb_array"), path, seed, cap, masks)
        print(f"Video: {path}")


def fit(arguments: Namespace) -> None:
    from sbq_torch.logs.records import Layout
    from sbq_torch.logs.run import REPORT, fit_file
    from sbq_torch.studies.overrides import parse_assignments

    out, started = arguments.out or Path("runs", arguments.log.stem), time.perf_counter()
    layout = Layout(**{name: getattr(arguments, name.replace("actions", "action")) for name in Layout._fields})

    def report(stage: str) -> None:
        print(f"{time.perf_counter() - started:5.0f} s  {stage}", file=sys.stderr, flush=True)

    agent, result, records = fit_file(
        arguments.log, layout, out, arguments.agent, parse_assignments(arguments.set), report
    )
    print(f"Read {records.summary(result.episodes)}")
    for found in (*records.obs_columns, *records.action_columns):
        print(f"  {found.column.name}: {found}".encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))
    print(f"\n{type(agent).__name__}, with returns discounted by {agent.gamma:g} a step:\n{result}\n")
    suffix = "csv" if all(found.is_discrete for found in records.obs_columns) else "onnx"
    print(f"Report:    {out / REPORT}\nExport it: sbq export {shlex.quote(str(out))} policy.{suffix}")


def export(arguments: Namespace) -> None:
    from sbq_torch.logs.export import export_policy

    export_policy(arguments.run, arguments.file, arguments.masks)
    print(f"Wrote {arguments.file}")


def list_all(_arguments: Namespace) -> None:
    import pkgutil

    from sbq_envs import BENCHMARKS
    from sbq_torch.agents.registry import AGENTS, agent_class
    from sbq_torch.settings.declared import defaults_of
    from sbq_torch.settings.plain import plain

    def show(name: str, source: Any, settings: dict[str, Any], note: str = "") -> None:
        print(f"  {name:<16} {(inspect.getdoc(source) or '').splitlines()[0].split('. ')[0].rstrip('.')}{note}")
        values = {key: json.dumps(plain(value), separators=(",", ":")) for key, value in settings.items()}
        listed = "  ".join(
            f"{key}={value.replace(' ', '') if len(value) < 40 else '...'}" for key, value in values.items()
        )
        print(textwrap.fill(listed, 118, initial_indent=" " * 21, subsequent_indent=" " * 21, break_on_hyphens=False))

    print("Environments (--env; also any Gymnasium id or module:callable; --set env.KEY=VALUE)")
    for name, benchmark in BENCHMARKS.items():
        show(name, pkgutil.resolve_name(benchmark.entry_point), benchmark.settings, f" ({benchmark.steps:,} steps)")
    print("\nAgents (--agent; also module:Class; --set KEY=VALUE or AGENT.KEY=VALUE)")
    for name in AGENTS:
        cls = agent_class(name)
        show(name, cls, {key: value for key, value in defaults_of(cls).items() if key != "seed"})
    print("\nOn a benchmark, its preset replaces these defaults (--preset tuned, paper or none).")


BY_NAME: dict[str, Callable[[Namespace], dict[str, str] | None]] = {
    "train": train,
    "tune": tune,
    "report": report,
    "eval": evaluate,
    "fit": fit,
    "export": export,
    "list": list_all,
}
