"""The layers of the package, plain Python under NUMBA_DISABLE_JIT, and the disk cache."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from gymnasium.spaces import Discrete
from helpers import python

from sbq_torch import InputError, QLearning
from sbq_torch.agents.tabular.table import State
from sbq_torch.jit import inline

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "sbq_torch"
LAYERS = """errors overriding _numba jit streams schedules exploration
    settings spaces tasks storage agents training sbq_envs studies logs cli"""


def imported_by(path):
    """The layers that a module imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            names = [f"sbq_torch.{node.module}" if node.level and path.parent == PACKAGE else node.module] * (
                not node.level or path.parent == PACKAGE
            )
        yield from (
            name.removeprefix("sbq_torch.").split(".")[0]
            for name in names
            if name.startswith(("sbq_torch.", "sbq_envs"))
        )


def test_no_import_runs_upward():
    order = LAYERS.split()
    homes = {path: path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    for path, home in (homes | dict.fromkeys(ROOT.glob("envs/*.py"), "sbq_envs")).items():
        if not home.startswith("__"):
            assert all(order.index(layer) <= order.index(home) for layer in imported_by(path)), path


def test_numbas_private_interface_is_used_in_one_file():
    users = [
        path.name
        for path in PACKAGE.rglob("*.py")
        if re.search(r"import numba\.core|from numba\.core", path.read_text())
    ]
    assert users == ["internals.py"]


def test_slow_imports_wait_until_they_are_needed():
    def modules_after(code):
        script = f"import sys; {code}; print(*sys.modules)"
        return set(
            subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
        )

    assert not modules_after("import sbq_torch.cli") & {"numpy", "torch"}
    assert not modules_after("import sbq_envs; sbq_envs.make('taxi')") & {"torch", "minigrid"}
    slow = {"sbq_envs", "stable_baselines3", "matplotlib", "optuna", "distributed", "tensorboard"}
    assert not modules_after("from sbq_torch import SBQ, QMeasure, Trainer") & slow


EVERY_RULE = """
import gymnasium, numpy, torch, sbq_envs
from sbq_torch import *
for cls, name, options, settings in [
    (QLearning, "taxi", {"masks": True}, {"exploration": "boltzmann"}),
    (SBQ, "dna-promoter", {"targets": ["TAT"]}, {}),
    (AdaptiveSBQ, "four-room", {}, {"merge_idle": True}),
    (PlanningSBQ, "four-room", {}, {"planning": 5000}),
    (QMeasure, "bumps-1d", {}, {}),
    (QMeasure, "Pendulum-v1", {}, {"store": "exact"}),
]:
    env = sbq_envs.make(name, **options)
    agent = cls(env.observation_space, env.action_space, seed=0, **settings)
    trainer = Trainer(agent, env, eval_every=80, eval_episodes=1, eval_max_steps=5).train(80)
    print(trainer.history[-1]["mean_return"], agent([env.reset(seed=seed)[0] for seed in range(5)]).sum().item())
"""


def test_the_rules_run_as_plain_python_and_give_the_same_values(capsys):
    exec(EVERY_RULE.replace("import *", "import SBQ, AdaptiveSBQ, PlanningSBQ, QLearning, QMeasure, Trainer"), {})
    compiled, plain = (
        capsys.readouterr().out,
        python(EVERY_RULE, NUMBA_DISABLE_JIT="1", PYTHONWARNINGS="error::RuntimeWarning"),
    )
    assert list(map(float, plain.split())) == pytest.approx(list(map(float, compiled.split())), rel=1e-9)


PROBE = """
import sys
from sbq_torch import probe, probed
{between}
print(probe.entry()(1), sum(probe.entry().stats.cache_hits.values()))
"""


def test_the_cache_never_runs_stale_or_damaged_code(tmp_path):
    shutil.copytree(PACKAGE, package := tmp_path / "sbq_torch", ignore=shutil.ignore_patterns("__pycache__"))
    (package / "probe.py").write_text(
        "from . import jit, probed\ndef call(x): return probed.add(x)\nentry = lambda: jit.native(call)"
    )
    source = "from .jit import inline\n@inline\ndef add(x): return x + {}"
    (package / "probed.py").write_text(source.format(1))

    def run(between=""):
        return python(PROBE.format(between=between), tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "cache")).split()

    assert (run(), run()) == (["2", "0"], ["2", "1"])
    (package / "probed.py").write_text(source.format(20))  # a module that is reached by attribute
    assert run(f"open(probed.__file__, 'w').write({source.format(300)!r})") == ["21", "0"]  # changed after import
    assert run() == ["301", "0"]
    (cached,) = (tmp_path / "cache").rglob("*.nbc")
    cached.write_bytes(cached.read_bytes()[:-9] + os.urandom(9))
    assert (run(), run()) == (["301", "0"], ["301", "1"])


@pytest.mark.parametrize(
    ("members", "error", "message"),
    [
        ({"rules": QLearning.rules._replace(end_episode=lambda agent, terminated: None)}, InputError, "must be marked"),
        ({"rules": QLearning.rules._replace(end_episode=inline(lambda agent: None))}, InputError, "must take"),
        ({"compiled_state": lambda self: self.tables.missing}, AttributeError, "missing"),
        ({"compiled_state": lambda self: State(self.policy, self.q)}, InputError, "field table holds a Tensor"),
        ({"compiled_state": lambda self: self.add_buffer("visits", [0], per_env=True)}, InputError, "its own visits"),
        ({"compiled_state": lambda self: self.add_buffer("actions", [0])}, InputError, "its own actions"),
        ({"compiled_state": lambda self: self.add_table("states")}, InputError, "its own states"),
    ],
)
def test_a_first_compiled_agents_mistakes_are_named(members, error, message):
    with pytest.raises(error, match=message):
        type("Mine", (QLearning,), members)(Discrete(2), Discrete(2)).act(0)


CLOSURES = f"""
import math
from .jit import native, outline

def entry(factor):
    @outline
    def scaled(x):  # long enough to stay a call
        {"x = math.sin(x) + x; " * 100}return factor * x

    return native(lambda x: scaled(x) + scaled(x + 1))
"""


def test_closures_that_different_processes_cached_do_not_stand_in_for_each_other(tmp_path):
    shutil.copytree(PACKAGE, package := tmp_path / "sbq_torch", ignore=shutil.ignore_patterns("__pycache__"))
    (package / "probe.py").write_text(CLOSURES)

    def run(*factors):
        script = f"from sbq_torch import probe; print(*(probe.entry(factor)(1.0) for factor in {factors}))"
        return python(script, tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "cache")).split()

    apart = run(2.0) + run(3.0)
    assert apart[0] != apart[1] and run(2.0, 3.0) == apart
