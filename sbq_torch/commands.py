"""What each command does and prints. Each returns its failures, if any, and imports only what it needs."""

import inspect
import json
import shlex
import sys
import textwrap
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

DEMO_ENV, DEMO_AGENTS, DEMO_STEPS = "dna-promoter", ("sbq", "q-learning", "dqn"), 50_000


def _study_options(arguments: Namespace) -> dict[str, Any]:
    from .studies.overrides import parse_assignments

    return {
        "envs": arguments.env or DEMO_ENV,
        "agents": arguments.agent or DEMO_AGENTS,
        "steps": DEMO_STEPS if arguments.steps is None and not arguments.env else arguments.steps,
        "settings": [*arguments.settings, parse_assignments(arguments.set)],
        "preset": arguments.preset,
        "eval_every": arguments.eval_every,
        "eval_episodes": arguments.eval_episodes,
    }


def train(arguments: Namespace) -> dict[str, str]:
    from .studies.plan import plan_study
    from .studies.runner import run_study

    out = arguments.out or Path("runs", "study" if arguments.env else "demo")
    runs = plan_study(seeds=arguments.seeds or [0], out=out, **_study_options(arguments))
    failures = run_study(runs, arguments.jobs, arguments.scheduler)
    if len(failures) < len(runs):
        _report(out)
        print(f"Watch it:  tensorboard --logdir {shlex.quote(str(out))} --host 127.0.0.1")
    if failures:
        print(f"{len(failures)} of {len(runs)} runs failed", file=sys.stderr)
    return failures


def tune(arguments: Namespace) -> dict[str, str]:
    from .studies import tuning

    out = arguments.out or Path("runs", "tuning")
    options = {name: getattr(arguments, name) for name in ("trials", "shared", "jobs", "scheduler")}
    failures = tuning.tune(out=out, seeds=arguments.tuning_seeds, **options, **_study_options(arguments))
    if (out / "tuned.toml").exists():
        print((out / "tuned.toml").read_text(encoding="utf-8"))
        print(f"Use them:  sbq train --preset none --settings {shlex.quote(str(out / 'tuned.toml'))} ...")
    return failures


def report(arguments: Namespace) -> None:
    _report(arguments.runs, arguments.out, arguments.smoothing)


def _report(runs: Path, out: Path | None = None, smoothing: int = 1) -> None:
    from rich import box, console, table, text

    from .studies.report import HEADINGS, cell, write_report

    written = write_report(runs, out, smoothing)
    names = ("env", "agent", "runs", "steps_to_90", "area", "final_return", "cpu_seconds")
    columns = [table.Column(HEADINGS[name], justify="left" if name in names[:2] else "right") for name in names]
    summary = table.Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in written.summary:
        summary.add_row(*(text.Text(" ".join(cell(row, name)).strip()) for name in names))
    console.Console(width=None if sys.stdout.isatty() else 1000).print(summary)
    for folder, reason in written.left_out.items():
        print(f"Left out:  {folder}: {reason}")
    print(f"Curves:    {written.folder / 'curves.png'}\nReport:    {written.folder / 'report.html'}")


def evaluate(arguments: Namespace) -> None:
    from .studies.playback import SavedRun, film
    from .training import evaluation

    run = SavedRun(arguments.run, arguments.env, arguments.agent)
    protocol = run.config["evaluation"]
    seed = run.config["seed"] if arguments.seed is None else arguments.seed
    episodes = protocol["episodes"] if arguments.episodes is None else arguments.episodes
    envs = [run.make_env() for _ in range(evaluation.copies_needed(run.agent, episodes))]
    returns, lengths = evaluation.evaluate(run.agent, envs, episodes, seed, protocol["max_steps"])
    print(f"mean return {returns.mean():.6g} (standard deviation {returns.std():.3g}) over {episodes} episodes")
    print(f"mean length {lengths.mean():.6g}, after {run.agent.steps:,} training steps")
    if arguments.video:
        path = arguments.run / "video.gif" if arguments.video is True else Path(arguments.video)
        film(run.agent, run.make_env(render_mode="rgb_array"), path, seed, protocol["max_steps"])
        print(f"Video: {path}")


def list_all(_arguments: Namespace) -> None:
    import pkgutil

    from sbq_envs import BENCHMARKS

    from .agents.registry import AGENTS, agent_class
    from .settings import defaults_of, plain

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
    "list": list_all,
}
