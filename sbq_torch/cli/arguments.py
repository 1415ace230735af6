"""The `sbq` command: its arguments and exit statuses. Nothing slow is imported until they have been read."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from sbq_torch.errors import InputError

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
_TARGET: dict[str, Any] = {"metavar": "RETURN", "help": "count the steps to this return, or to a gap such as 5%%"}
_FACTORS: dict[str, Any] = {
    "nargs": 2,
    "metavar": "FACTOR",
    "help": "draw policies over these, by name or number",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def _add_study_arguments(parser: argparse.ArgumentParser, out: str, preset: str) -> None:
    add = parser.add_argument
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add("--env", **many, help="benchmark names, Gymnasium ids or module:callable (default: dna-promoter)")
    add("--agent", **many, help="agent names or module:Class; NAME@PRESET picks a preset (default: sbq q-learning dqn)")
    add("--steps", type=float, help="per run (default: the benchmark's budget, or 100000)")
    add("--out", type=Path, help=f"the folder to write (default: {out})")
    add("--set", **many, default=[], metavar="KEY=VALUE", help="such as gamma=0.95, sbq.radius=1 or env.size=5")
    add("--settings", **many, type=Path, default=[], metavar="FILE.toml", help="settings files; --set overrides them")
    add("--preset", default=preset, help=f"the benchmarks' settings: tuned, paper or none (default: {preset})")
    add("--eval-every", type=float, metavar="STEPS", help="evaluate at even gaps (default: gaps that widen)")
    add("--eval-episodes", type=int, metavar="N", help="per evaluation (default: the benchmark's, or 20)")
    add("--eval-sampled", action="store_true", help="play episodes even where the model gives an exact score")
    add("--target", **_TARGET)
    add("--envs", type=int, default=1, metavar="N", help="copies of the environment that a run steps together")
    add("--jobs", type=int, default=1, metavar="N", help="worker processes (default: 1)")
    add("--scheduler", metavar="ADDRESS", help="run on this Dask scheduler instead")


def _add_log_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    many: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "COLUMN"}
    add("log", type=Path, help="a row for each decision, with each episode's rows in order")
    add("--obs", **many, required=True, help="the state in which the decision was made")
    add("--action", **many, required=True, help="the decision")
    paid = parser.add_mutually_exclusive_group(required=True)
    paid.add_argument("--reward", metavar="COLUMN", help="what it earned")
    paid.add_argument("--cost", metavar="COLUMN", help="or what it cost")
    add("--episode", metavar="COLUMN", help="which episode the row belongs to (default: they follow each other)")
    ends = parser.add_mutually_exclusive_group()
    ends.add_argument("--terminated", metavar="COLUMN", help="true where the episode ends for good after the row")
    ends.add_argument("--last-rows", choices=("end", "cut"), help="whether all episodes end for good (default: cut)")
    add("--next-obs", **many, help="the state that followed (default: that of the episode's next row)")
    add("--labels", **many, help="columns to read as labels, whatever they look like")
    add("--agent", help="a name or module:Class (default: planning-sbq for discrete columns, or else q-measure)")
    settings: dict[str, Any] = many | {"metavar": "KEY=VALUE"}
    add("--set", **settings, help="the agent's settings, such as gamma=0.95 (default: 0.99)")
    add("--out", type=Path, help="the folder to write (default: runs/ and the log's name)")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="sbq", description="Reinforcement learning that generalises through kernels.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    train = command("train", "train environments x agents x seeds and report; the same command again resumes")
    _add_study_arguments(train, "runs/study, or runs/demo without --env", "tuned")
    train.add_argument("--seeds", nargs="+", action="extend", type=int, help="the seeds to run (default: 0)")
    train.add_argument("--factors", **_FACTORS)

    tune = command("tune", "search each agent's settings, with equal trials, and write OUT/tuned.toml")
    _add_study_arguments(tune, "runs/tuning", "none")
    tune.add_argument("--trials", type=int, default=50, metavar="N", help="per agent and environment (default: 50)")
    tune.add_argument("--tuning-seeds", type=int, default=3, metavar="N", help="runs per trial (default: 3)")
    tune.add_argument("--shared", action="store_true", help="find one setting for all the environments")

    report = command("report", "write tables, curves and a page for the runs under a folder")
    report.add_argument("runs", type=Path)
    report.add_argument("--out", type=Path, help="the folder to write (default: the same)")
    report.add_argument(
        "--smoothing", type=int, default=1, metavar="N", help="evaluations averaged, in the picture only"
    )
    report.add_argument("--target", **_TARGET)
    report.add_argument("--factors", **_FACTORS)

    evaluate = command("eval", "reload a run and evaluate it")
    evaluate.add_argument("run", type=Path)
    evaluate.add_argument("--episodes", type=int, metavar="N", help="play this many (default: score as the run did)")
    evaluate.add_argument("--seed", type=int, help="of the starts (default: the run's)")
    evaluate.add_argument("--video", nargs="?", const=True, metavar="FILE.gif", help="film it (default: RUN/video.gif)")
    evaluate.add_argument("--env", help="the environment, unless it is a benchmark or a Gymnasium id")
    evaluate.add_argument("--agent", metavar="module:Class", help="the agent's class, unless it is built in")
    evaluate.add_argument(
        "--set", nargs="+", action="extend", default=[], metavar="KEY=module:function", help="a setting that was code"
    )

    _add_log_arguments(command("fit", "learn a policy from a CSV or Parquet log, estimate its return, and report"))

    export = command("export", "write a run's policy as a table or an ONNX model")
    export.add_argument("run", type=Path, help="a run folder or a checkpoint")
    export.add_argument("file", type=Path, help="FILE.csv or FILE.onnx")
    export.add_argument(
        "--masks", action=argparse.BooleanOptionalAction, help="allow for forbidden actions (default: if it met any)"
    )

    command("list", "show the environments, the agents and their settings")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = build_parser().parse_args(argv)
        from . import commands

        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            return FAILED if commands.BY_NAME[arguments.command](arguments) else 0
    except (InputError, OSError) as error:
        print(f"error: {' '.join(str(error).split())}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except KeyboardInterrupt:
        print("interrupted; the same command resumes", file=sys.stderr)
        return INTERRUPTED
