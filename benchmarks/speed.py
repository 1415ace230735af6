"""Start-up time and memory, the gain from vectors, training speed over the yardstick's, and the cost of masks.

Run it on a quiet machine:
python benchmarks/speed.py [launch] [envs] [training] [masks]
python benchmarks/speed.py versus REVISION
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from subprocess import PIPE

import gymnasium
import numpy as np
from paper_tables import markdown

from sbq_torch import QLearning, Trainer
from sbq_torch.studies.plan import plan_pairs

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "examples"))
ROUNDS, ROUND_SECONDS = 7, 0.7
COMPILED_AGENTS = ["q-learning", "sbq", "adaptive-sbq", "q-measure"]
COMPILED = ["dna-promoter", "lights-out", "network-routing", "so101-reach", "danger-maze", "four-room", "taxi"]


class Yardstick:
    """The loop that a user would write first: NumPy Q-learning on Gymnasium's Taxi, with no logging."""

    def __init__(self):
        self.env, self.q, self.rng = gymnasium.make("Taxi-v4"), np.zeros((500, 6)), np.random.default_rng(0)
        self.state, _ = self.env.reset(seed=0)
        self.train(100_000)

    def train(self, steps):
        env, q, rng, state = self.env, self.q, self.rng, self.state
        for _ in range(steps):
            action = int(rng.integers(6)) if rng.random() < 0.1 else int(np.argmax(q[state]))
            next_state, reward, terminated, truncated, _ = env.step(action)
            future = 0.0 if terminated else np.max(q[next_state])
            q[state, action] += 0.1 * (reward + 0.99 * future - q[state, action])
            state = env.reset()[0] if terminated or truncated else next_state
        self.state = state


def rate(learner, steps):
    started = time.process_time()
    learner.train(steps)
    return steps / (time.process_time() - started)


def against(yardstick, trainer):
    """Whole `train` calls, with their evaluations, logs and checkpoint, alternating with the yardstick."""
    trainer.train(100_000)
    steps = int(rate(trainer, 200_000) * ROUND_SECONDS)
    steps = int(rate(trainer, steps) * ROUND_SECONDS)
    rounds = [(rate(trainer, steps), rate(yardstick, 15_000)) for _ in range(ROUNDS)]
    ratio = statistics.median(ours / theirs for ours, theirs in rounds)
    return [f"{statistics.median(column) / 1000:,.0f}k" for column in zip(*rounds, strict=True)] + [f"{ratio:.3g}x"]


def named(env, agent, **options):
    """Default settings, so that the figures do not move with tuning."""
    return lambda folder: replace(plan_pairs(env, agent, preset="none", **options)[0], folder=folder).trainer()


def on_gymnasium_taxi(cls):
    env = gymnasium.make("Taxi-v4")
    return lambda folder: Trainer(cls(env.observation_space, env.action_space, seed=0), env, folder, masks=False)


def training():
    from tabular_subclasses import ExpectedSarsa

    cases = {
        "Q-learning, dna-promoter": (named("dna-promoter", "q-learning"), 150),
        "Q-learning, taxi": (named("taxi", "q-learning"), 250),
        "Q-learning, Gymnasium's Taxi-v4": (on_gymnasium_taxi(QLearning), 0.8),
        "A Python subclass, Gymnasium's Taxi-v4": (on_gymnasium_taxi(ExpectedSarsa), 0.5),
        **{f"SBQ, {env}": (named(env, "sbq"), 20 if env == "dna-promoter" else 10) for env in COMPILED},
        "SBQ, doorkey": (named("doorkey", "sbq"), 0.7),
        **{f"AdaptiveSBQ, {env}": (named(env, "adaptive-sbq"), 5) for env in COMPILED},
    }
    yardstick, rows = Yardstick(), []
    for name, (build, target) in cases.items():
        if os.environ.get("ONLY", "") in name:
            with tempfile.TemporaryDirectory() as folder:
                rows.append([name, *against(yardstick, build(Path(folder))), f"{target}x"])
            print(*rows[-1], file=sys.stderr)
    print(markdown(["Work", "Steps/s", "Yardstick", "Ratio", "Target"], rows))


def median_ratio(first, second, rounds=15):
    """Of two rates, measured in turn."""
    return statistics.median(first() / second() for _ in range(rounds))


def steady(trainer):
    """A function that measures the rate of one more round."""
    trainer.train(300_000)
    steps = int(rate(trainer, 200_000) * 0.15)
    return lambda: rate(trainer, steps)


def masks():
    rows = []
    for agent in COMPILED_AGENTS:
        masked, plain = (steady(named("taxi", agent, settings={"env.masks": on})(None)) for on in (True, False))
        rows.append([agent, f"{median_ratio(masked, plain):.2f}"])
    print(markdown(["Agent on taxi", "Speed with masks, over that without"], rows))


class Waiting(gymnasium.Wrapper):
    """A simulator that takes a millisecond a step, and no CPU time."""

    def step(self, action):
        time.sleep(0.001)
        return self.env.step(action)


def waiting():
    return Waiting(gymnasium.make("FrozenLake8x8-v1"))


def envs():
    """As `sbq train --envs N` makes them. Evaluation is left out, since it plays one episode at a time."""

    def per_second(trainer, steps):
        started = time.perf_counter()
        trainer.train(steps)
        return steps / (time.perf_counter() - started)

    rows = []
    for count in (2, 4, 8, 16):
        one, many = (named("speed:waiting", "q-learning", parallel_envs=n)(None).train(100) for n in (1, count))
        ratio = median_ratio(partial(per_second, many, 300 * count), partial(per_second, one, 300), 7)
        rows.append([str(count), f"{ratio:.1f}x"])
        many.env.close()
    print(markdown(["Environments", "Steps per second, over those of one"], rows))


SERVER = """
import sys, time, sbq_envs, sbq_torch
from sbq_torch.agents.registry import agent_class
env, settings = sbq_envs.make(sys.argv[1]), {"gamma": 0.95, "merge_idle": False} if "adaptive" in sys.argv[2] else {}
agent = agent_class(sys.argv[2])(env.observation_space, env.action_space, seed=0, **settings)
trainer = sbq_torch.Trainer(agent, env)
for line in sys.stdin:
    started = time.process_time()
    trainer.train(int(line))
    print(int(line) / (time.process_time() - started), flush=True)
"""


def versus(revision):
    """Compiled training here over that at another revision, each in a process of its own, taking the same steps."""

    def ask(process, steps):
        print(steps, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    with tempfile.TemporaryDirectory() as other:
        archive = subprocess.run(["git", "archive", revision], cwd=ROOT, capture_output=True, check=True).stdout
        subprocess.run(["tar", "x"], input=archive, cwd=other, check=True)
        Path(other, "sbq_envs").symlink_to("envs")
        rows = []
        cases = [(env, agent) for env in COMPILED for agent in COMPILED_AGENTS[:3]] + [
            ("inventory", "q-measure"),
            ("bumps-1d", "q-measure"),
        ]
        for env, agent in (case for case in cases if os.environ.get("ONLY", "") in " ".join(case)):
            start = partial(
                subprocess.Popen, [sys.executable, "-c", SERVER, env, agent], stdin=PIPE, stdout=PIPE, text=True
            )
            with start(cwd=ROOT) as ours, start(cwd=other) as theirs:
                for steps in (100_000, 100_000):
                    speed = min(ask(ours, steps), ask(theirs, steps))
                steps = int(speed * 0.05)
                rows.append(
                    [env, agent, f"{median_ratio(partial(ask, ours, steps), partial(ask, theirs, steps), 25):.2f}"]
                )
            print(*rows[-1], file=sys.stderr)
    print(markdown(["Task", "Agent", f"Speed here over that at {revision}"], rows))


def launched(arguments, cache):
    """Seconds until the first evaluation row after step 0, and the peak memory of the whole command."""
    with tempfile.TemporaryDirectory() as out:
        started, command = time.perf_counter(), [sys.executable, ROOT / "train.py", *arguments.split(), "--out", out]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(command, env=os.environ | {"NUMBA_CACHE_DIR": cache}, **quiet)
        while process.poll() is None and all(path.read_text().count("\n") < 3 for path in Path(out).rglob("eval.csv")):
            time.sleep(0.01)
        seconds = time.perf_counter() - started
        return f"{seconds:.1f} s", f"{os.wait4(process.pid, 0)[2].ru_maxrss / 1024:.0f} MB"


def launch():
    rows = []
    for arguments in (
        "--env dna-promoter --agent q-learning",
        "--env dna-promoter --agent sbq",
        "--env network-routing --agent sbq --preset paper --steps 1000000",
    ):
        with tempfile.TemporaryDirectory() as cache:
            (cold, cold_memory), (warm, memory) = launched(arguments, cache), launched(arguments, cache)
        rows.append([f"`{arguments}`", cold, warm, cold_memory, memory])
    print(markdown(["train.py", "First steps, first launch", "later launches", "Peak memory, first", "later"], rows))
    for name, arguments in {
        "sbq --help": ["-m", "sbq_torch", "--help"],
        "python train.py": [ROOT / "train.py"],
    }.items():
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
        print(f"{name}: {time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    # A child's peak memory starts from this process's, so `launch` runs before anything is compiled here.
    stages = {stage.__name__: stage for stage in (launch, envs, training, masks)}
    if sys.argv[1:2] == ["versus"]:
        versus(sys.argv[2])
    else:
        for stage in sorted(sys.argv[1:] or stages, key=list(stages).index):
            stages[stage]()
