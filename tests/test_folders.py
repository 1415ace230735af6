"""A run folder is data: it runs nothing, spoils nothing else, and opens in every later release."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from helpers import build, files_under, rows, sbq

import sbq_envs
from sbq_torch import AdaptiveSBQ, InputError, QLearning, Trainer, load, write_report
from sbq_torch.tasks import attributes
from sbq_torch.tasks.description import describe_env

QUICK = "train --env dna-promoter --agent q-learning --steps 350 --eval-every 100 --out out"
RUN = Path("out/dna-promoter/q-learning/seed-0")
TRAP = "import os, sbq_torch\nopen('sprung', 'w').close()\nclass Agent(sbq_torch.QLearning): pass\nmake = print"


def edit_json(path, change):
    contents = json.loads(path.read_text())
    change(contents)
    path.write_text(json.dumps(contents))


def edit_checkpoint(path, change):
    contents = torch.load(path)
    change(contents["agent"])
    torch.save(contents, path)


@pytest.mark.parametrize(
    ("env", "advice"),
    [
        ({"name": "os:mkdir", "settings": {"path": "sprung"}}, "--env"),
        ({"name": "trap:make", "settings": {}}, "--env"),
        ({"name": "trap:Taxi-v4", "settings": {}}, "--env"),
        ({"name": "GymV26Environment-v0", "settings": {"env_id": "Taxi-v4"}}, "--env"),
        ({"name": "CartPole-v1", "settings": {"anything": ["trap:make"]}}, "--env"),
        ({"name": "CartPole-v1", "settings": {"id": "x"}, "max_steps": 5}, "cannot make"),
    ],
)
def test_a_folder_cannot_name_an_environment_to_import(env, advice, workspace, capsys):
    sbq(QUICK)
    (workspace / "trap.py").write_text(TRAP)
    edit_json(RUN / "config.json", lambda config: config.update(env=env))
    assert sbq(f"eval {RUN}") == 2 and advice in capsys.readouterr().err and not (workspace / "sprung").exists()


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"class": "trap:Agent"}, "--agent"),
        ({"given": {"exploration": {"python object": "trap:make"}}}, "--set exploration="),
    ],
)
def test_nor_an_agent_or_a_function(change, advice, workspace, capsys):
    sbq(QUICK)
    (workspace / "trap.py").write_text(TRAP)
    edit_checkpoint(RUN / "checkpoint.pt", lambda agent: agent.update(change))
    assert sbq(f"eval {RUN}") == 2 and advice in capsys.readouterr().err and not (workspace / "sprung").exists()


def test_a_function_that_the_user_names_again_is_used(workspace):
    (workspace / "behaviours.py").write_text("def first(obs, rng): return 0")
    assert (
        sbq(f"{QUICK} --set exploration=behaviours:first") == sbq(f"eval {RUN} --set exploration=behaviours:first") == 0
    )


def test_a_module_in_the_folder_does_not_stand_in_for_a_library(workspace):
    sbq("train --env MiniGrid-Empty-5x5-v0 --agent random --steps 5 --eval-episodes 1 --out out")
    run = workspace / "out/MiniGrid-Empty-5x5-v0/random/seed-0"
    for name in ("minigrid", "torch"):
        (run / f"{name}.py").write_text(TRAP)
    subprocess.run([sys.executable, "-m", "sbq_torch", "eval", "."], cwd=run, check=True, capture_output=True)
    assert not (run / "sprung").exists()


def test_saved_attributes_build_nothing_but_numbers_and_replace_no_text(workspace):
    with pytest.raises(InputError, match="damaged"):
        attributes.from_bytes(b"cos\nmkdir\n(S'sprung'\ntR.")
    env = gymnasium.Env()
    env.command, env.options, env.count = "safe", {"program": "safe", "rate": 1}, 1
    saved = {"0.command": "other", "0.options": {"program": "other", "rate": 2}, "0.count": "other", "0.step": 3}
    attributes.restore(env, {path: attributes.to_bytes(value) for path, value in saved.items()})
    assert vars(env) == {"command": "safe", "options": {"program": "safe", "rate": 2}, "count": 1}
    assert not (workspace / "sprung").exists()


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_writing_never_follows_a_link(link, workspace):
    sbq(QUICK)
    (mine := workspace / "mine.txt").write_text("mine")
    names = [RUN / name for name in ("eval.csv", "status.json", "video.gif", ".lock")]
    names += [Path("out", name) for name in ("summary.csv", "curves.png", "report.html")]
    for path in [*names, *(path.with_name(f".{path.name}.partial") for path in [*names, RUN / "checkpoint.pt"])]:
        path.unlink(missing_ok=True)
        link(mine, path)
    assert sbq(f"{QUICK} --steps 500") == sbq(f"eval {RUN} --video") == 0 and mine.read_text() == "mine"


@pytest.mark.parametrize("command", [QUICK, QUICK.replace("train", "tune")])
def test_a_linked_folder_is_refused(command, workspace, capsys):
    for folder in ("elsewhere", "out"):
        (workspace / folder).mkdir()
    (workspace / "out/dna-promoter").symlink_to("../elsewhere")
    assert (
        sbq(command) == 2
        and "through a link" in capsys.readouterr().err
        and not list((workspace / "elsewhere").iterdir())
    )


def lines(change):
    return lambda path: path.write_text("".join(change(path.read_text().splitlines(True))))


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip_a_bit(path):
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)


DAMAGE = {
    "shortened": ("eval.csv", lines(lambda found: found[:3])),
    "a row missing": ("eval.csv", lines(lambda found: found[:2] + found[3:])),
    "a row twice": ("eval.csv", lines(lambda found: found[:3] + found[2:])),
    "re-sorted": ("eval.csv", lines(lambda found: found[:1] + found[:0:-1])),
    "a digit changed": ("eval.csv", lines(lambda found: [*found[:-1], found[-1].replace(",0.", ",1.", 1)])),
    "not a number": ("eval.csv", lines(lambda found: [*found[:-1], "350,nan,0,0,0,0\n"])),
    "cut within a row": ("eval.csv", halve),
    "emptied": ("eval.csv", lines(lambda _: [])),
    "deleted": ("eval.csv", Path.unlink),
    "a status cut": ("status.json", halve),
    "other steps": ("status.json", lambda path: edit_json(path, lambda status: status.update(steps=100))),
    "text for seconds": ("status.json", lambda path: edit_json(path, lambda status: status.update(cpu_seconds="x"))),
    "a checkpoint cut": ("checkpoint.pt", halve),
    "a bit flipped": ("checkpoint.pt", flip_a_bit),
    "no keys": ("config.json", lambda path: path.write_text('{"format": 1}')),
    "a list": ("config.json", lambda path: path.write_text("[1]")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_run_is_named_and_changes_no_other(damage, workspace):
    sbq(f"{QUICK} --seeds 1 2")
    others = write_report("out").summary
    sbq(QUICK)
    whole, (name, spoil) = (RUN / "eval.csv").read_bytes(), DAMAGE[damage]
    spoil(RUN / name)
    report = write_report("out")
    assert str(report.summary) == str(others) and name in report.left_out[str(RUN)]
    if name in ("eval.csv", "status.json"):
        assert sbq(QUICK) == 0 and (RUN / "eval.csv").read_bytes() == whole and not write_report("out").left_out
    else:
        assert sbq(QUICK) != 0 and sbq(f"eval {RUN}") == 2


def test_a_curve_as_a_spreadsheet_saves_it_is_the_same_curve(workspace):
    sbq(QUICK)
    table, before = rows(RUN / "eval.csv"), write_report("out").summary[0]["area"].value
    cells = [table[0], *([f"{float(cell):.9g}" for cell in row.values()] for row in table)]
    (RUN / "eval.csv").write_bytes(("\ufeff" + "".join(",".join(row) + "\r\n" for row in cells) + ",,,,,\r\n").encode())
    assert write_report("out").summary[0]["area"].value == pytest.approx(before)


def test_another_seeds_checkpoint_is_not_resumed(workspace, capsys):
    sbq(f"{QUICK} --seeds 0 1")
    shutil.copy(RUN.with_name("seed-1") / "checkpoint.pt", RUN)
    assert sbq(f"{QUICK} --steps 400") == 1 and "from another run" in capsys.readouterr().err


DATA = Path(__file__).parent / "data"
# By run: its command, and what the release that wrote it gave, then and after going on to 700 steps.
RELEASED = {
    path.parent / run: facts
    for path in DATA.glob("format-*/runs.json")
    for run, facts in json.loads(path.read_text()).items()
}


@pytest.mark.filterwarnings("ignore:.*goes on with the settings", "error:the environment")
@pytest.mark.parametrize("run", RELEASED, ids=lambda run: "-".join(run.parts[-4:-1]))
def test_a_released_run_opens_with_its_values_and_its_command_extends_it(run, workspace):
    facts, copy = RELEASED[run], Path("out", *run.parts[-3:])
    shutil.copytree(run, copy)
    np.testing.assert_allclose(load(copy)(facts["observations"]).detach(), facts["values"], 1e-5, 1e-9)
    before = files_under(copy)
    assert sbq(f"{facts['command']} --out out --steps 150") == sbq(f"eval {copy}") == 0
    assert sbq(f"{facts['command']} --out out --steps 400 --set gamma=0.123") == 2 and files_under(copy) == before
    for steps in (400, 700):
        assert sbq(f"{facts['command']} --out out --steps {steps}") == 0
    np.testing.assert_allclose(load(copy)(facts["observations"]).detach(), facts["later_values"], 1e-4, 1e-6)
    assert float(rows("out/summary.csv")[0]["final_return"]) == pytest.approx(facts["later_return"])


def test_a_released_program_extends_its_run_although_defaults_have_changed(workspace):
    shutil.copytree(DATA / "format-1/FrozenLake-v1/adaptive-sbq/seed-0", "run")
    env, options = sbq_envs.make("FrozenLake-v1"), {"eval_every": 100, "eval_episodes": 5}
    with pytest.raises(InputError, match=r"gamma is 0\.95 there"):
        Trainer(build(AdaptiveSBQ, env, gamma=0.99), env, "run", **options)
    with pytest.warns(UserWarning, match="goes on with the settings"):
        agent = Trainer(build(AdaptiveSBQ, env), env, "run", **options).train(50).agent
    assert (agent.gamma, agent.merge_idle, agent.steps) == (0.95, True, 200)
    assert Trainer(load("run"), env, "run", **options).train(50).steps == 250


def test_a_run_keeps_its_defaults_when_they_change_but_not_a_choice_that_is_dropped(workspace, monkeypatch):
    assert sbq(f"{QUICK} --preset none --set epsilon=0.5") == 0
    monkeypatch.setattr(QLearning.gamma, "default", 0.5)
    assert sbq(f"{QUICK} --preset none --set epsilon=0.5 --steps 400") == 0 and load(RUN).gamma == 0.99
    assert (
        sbq(f"{QUICK} --preset none --steps 500") == sbq(f"{QUICK} --preset paper --set epsilon=0.5 --steps 500") == 2
    )


def test_a_table_is_known_by_the_digest_that_format_1_gave_it():
    assert describe_env(sbq_envs.TableEnv([[[(1.0, 0, 1.0, False)]]]))["params"] == "af7f58ac0d009e7f"
