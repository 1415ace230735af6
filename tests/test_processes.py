"""Real processes: workers, signals and a Dask cluster. Every server is bound to 127.0.0.1."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import assert_same_state, events, python, rows

from sbq_torch import load
from sbq_torch.cli import main
from sbq_torch.studies.tasks import Task
from sbq_torch.studies.workers import run_tasks

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
STUDY = shlex.split("--env CartPole-v1 --agent q-learning --seeds 0 1 --steps 1e5 --eval-every 5000 --eval-episodes 1")
RUNS = [Path("CartPole-v1/q-learning", f"seed-{seed}") for seed in range(2)]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert main(["train", *STUDY, "--out", str(out)]) == 0
    return out


@contextlib.contextmanager
def started(*arguments):
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def training(out, *more):
    return started(Path(__file__).parents[1] / "train.py", *STUDY, "--out", out, *more)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def rows_written(out):
    return [path.read_text().count("\n") if (path := out / run / "eval.csv").exists() else 0 for run in RUNS]


def assert_same_study(out, unbroken):
    for run in RUNS:
        assert (out / run / "eval.csv").read_bytes() == (unbroken / run / "eval.csv").read_bytes()
        assert_same_state(load(out / run), load(unbroken / run))
        assert [point.step for point in events(out / run).Scalars("eval/mean_reward")] == list(range(0, 100_001, 5000))


def test_ctrl_c_then_kill_then_other_jobs_equal_an_unbroken_study(tmp_path, unbroken):
    with training(tmp_path) as process:
        wait_for(lambda: rows_written(tmp_path)[0] > 3)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert 0 < json.loads((tmp_path / RUNS[0] / "status.json").read_text())["steps"] < 100_000
    with training(tmp_path, "--jobs", 2) as process:
        wait_for(lambda: rows_written(tmp_path)[1] > 3)
        process.kill()
    with training(tmp_path, "--jobs", 2) as process:  # which fails if a worker was left behind, holding its run
        assert process.wait(120) == 0
    assert_same_study(tmp_path, unbroken)


def test_a_crashing_worker_ends_only_its_own_task():
    tasks = [Task(lambda _: os._exit(1), ("a",)), Task(lambda _: 1 / 0, ("b",)), Task(lambda _: 7, ("b",))]
    with run_tasks(tasks, jobs=2) as ends:
        outcomes = dict(ends)
    assert "worker failed" in outcomes[0].error and "ZeroDivisionError" in outcomes[1].error and outcomes[2].result == 7


@contextlib.contextmanager
def cluster(folder, count):
    """A client, and its workers' processes."""
    distributed, address_file = pytest.importorskip("distributed"), folder / "scheduler.json"
    local = [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        address_file,
    ]
    worker = ["-m", "distributed.cli.dask_worker", *local, "--nthreads", 1, "--no-nanny", "--local-directory", folder]
    with contextlib.ExitStack() as stack:
        stack.enter_context(started("-m", "distributed.cli.dask_scheduler", *local, "--port", 0))
        workers = [stack.enter_context(started(*worker)) for _ in range(count)]
        wait_for(lambda: address_file.exists() and address_file.read_text().endswith("}"))
        with distributed.Client(json.loads(address_file.read_text())["address"], set_as_default=False) as client:
            client.wait_for_workers(count, timeout=60)
            yield client, workers


def test_a_cluster_survives_losing_a_worker(tmp_path, unbroken):
    out = tmp_path / "out"
    with cluster(tmp_path, 2) as (client, workers), training(out, "--scheduler", client.scheduler.address) as process:
        wait_for(lambda: min(rows_written(out)) > 1)
        assert all(client.processing().values())
        workers[0].kill()
        assert process.wait(180) == 0
    assert_same_study(out, unbroken)


REGISTERING = """
import gymnasium
from gymnasium.envs.toy_text import FrozenLakeEnv
from sbq_torch import plan_study, run_study

class Lake(FrozenLakeEnv):
    def step(self, action):
        return super().step(action)

gymnasium.register("ByClass-v0", Lake, max_episode_steps=5)
gymnasium.register("ByName-v0", "__main__:Lake", max_episode_steps=5)
runs = plan_study(["ByClass-v0", "ByName-v0"], "random", out="out", steps=20, eval_episodes=1, parallel_envs=2)
print(run_study(runs, jobs=2, progress=False))
"""


def test_workers_know_the_environments_that_a_script_has_registered(tmp_path):
    assert python(REGISTERING, tmp_path).strip() == "{}"


PAYING = """
import gymnasium, rate
def make():
    return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1", max_episode_steps=1), lambda _: rate.PAY)
"""


def test_a_clusters_worker_runs_the_present_version_of_a_users_module(tmp_path):
    (tmp_path / "paying.py").write_text(PAYING)
    with cluster(tmp_path, 1) as (client, _):
        for pay in (1, 20):
            (tmp_path / "rate.py").write_text(f"PAY = {pay}")
            arguments = (
                f"train --env paying:make --agent random --steps 5 --out {pay} --scheduler {client.scheduler.address}"
            )
            python(f"from sbq_torch.cli import main; assert not main({arguments.split()})", tmp_path)
            assert float(rows(tmp_path / f"{pay}/summary.csv")[0]["final_return"]) == pay
