"""The command line and studies, in this process."""

import csv
import json
import shutil
import tomllib
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from helpers import build, files_under
from PIL import Image

import sbq_envs
from sbq_torch import QLearning, Trainer, load, plan_study, write_report
from sbq_torch.cli import main
from sbq_torch.storage.run_folder import RunFolder
from sbq_torch.studies import curves, tuning
from sbq_torch.studies.plan import FIRST_TUNING_SEED, plan_pairs

QUICK = "--env dna-promoter --agent q-learning --steps 300 --eval-every 100 --eval-episodes 3 --out out"
RUN = "out/dna-promoter/q-learning/seed-0"
USER_CODE = """
import gymnasium, sbq_torch
class Mine(sbq_torch.QLearning):
    seeds = []
    def __init__(self, *spaces, boost=0.0, **settings):
        super().__init__(*spaces, **settings)
        self.seeds.append(self.seed)
    def update(self, *transition):
        if self.seed == 13:
            raise RuntimeError("unlucky")
        super().update(*transition)
    @classmethod
    def search_space(cls, trial):
        return {"boost": trial.suggest_float("boost", 0, 1), "alpha": trial.suggest_float("alpha", 0.01, 1)}
def lake():
    return gymnasium.make("FrozenLake-v1", is_slippery=False)
"""


def sbq(command):
    return main(command.split())


def rows(path):
    with open(path, newline="") as file:  # noqa: PTH123
        return list(csv.DictReader(file))


def test_a_study_runs_skips_extends_reloads_and_films(workspace, capsys):
    command = "train --env dna-promoter four-room --agent sbq q-learning@paper --seeds 0 1 --eval-every 500 --out out"
    assert sbq(f"{command} --steps 750") == 0
    printed, run = capsys.readouterr().out, workspace / "out/four-room/sbq/seed-1"
    assert "q-learning@paper" in printed and "tensorboard --logdir out" in printed
    before = files_under(run)
    assert sbq(f"{command} --steps 750") == 0 and files_under(run) == before
    assert sbq(f"{command} --steps 1e3") == 0
    assert [row["step"] for row in rows(run / "eval.csv")] == ["0", "500", "1000"]
    config = json.loads((run / "config.json").read_text())
    assert config["seed"] == 1 and config["steps"] == 1000 and "torch" in config["versions"]
    assert len(rows("out/summary.csv")) == 4 and (workspace / "out/curves.pdf").read_bytes().startswith(b"%PDF")
    capsys.readouterr()
    assert sbq(f"eval {run} --video") == 0
    assert f"mean return {float(rows(run / 'eval.csv')[-1]['mean_return']):.6g} " in capsys.readouterr().out
    assert Image.open(run / "video.gif").n_frames > 1


def test_a_users_code_is_found_and_one_failure_spares_the_rest(workspace, capsys):
    (workspace / "my_code.py").write_text(USER_CODE)
    assert sbq("train --env my_code:lake --agent my_code:Mine --seeds 13 14 --steps 50 --set boost=1 --out out") == 1
    assert "seed-13 failed: RuntimeError: unlucky" in capsys.readouterr().err
    assert rows("out/summary.csv")[0]["runs"] == "1" and "seed-13" in (workspace / "out/report.html").read_text()
    assert sbq("eval out/my_code_lake/my_code_Mine/seed-14") == 0


def test_a_run_folder_cannot_name_code_to_run(workspace, capsys):
    sbq(f"train {QUICK}")
    config = json.loads((workspace / RUN / "config.json").read_text())
    config["env"] = {"name": "os:mkdir", "settings": {"path": "sprung"}}
    (workspace / RUN / "config.json").write_text(json.dumps(config))
    assert sbq(f"eval {RUN}") == 2 and not (workspace / "sprung").exists()
    assert "name it with --env" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --agent sqb", "did you mean 'sbq'"),
        ("train --agent sbq --env taxy", "did you mean 'taxi'"),
        ("train --agent nowhere:Agent", "cannot import nowhere:Agent"),
        ("train --agent sbq --set gama=0.9", "did you mean 'gamma'"),
        ("train --agent sbq --set gamma=2", "gamma must be"),
        ("train --agent sbq --set gamma", "key=value"),
        ("train --agent sbq --set dqn.gamma=0.9", "not in this study"),
        ("train --agent sbq --set sqb.gamma=0.9", "did you mean 'sbq'"),
        ("train --agent q-learning --set radius=1", "unknown setting 'radius'"),
        ("train --agent sbq --set env.lenght=8", "did you mean 'length'"),
        ("train --agent sbq --env taxi Pendulum-v1", "needs discrete actions"),
        ("train --agent sbq --env CartPole-v1 --set env.mass=2", "cannot make CartPole-v1"),
        ("train --agent sbq --settings missing.toml", "cannot read"),
        ("train --agent sbq --preset papers", "did you mean 'paper'"),
        ("train --agent sbq --steps 0", "steps must be at least 1"),
        ("train --agent sbq --steps many", "--steps"),
        ("train --agent sbq --seeds -1", "a seed must be"),
        ("train --agent sbq --jobs 0", "jobs must be"),
        ("train --agent sbq --eval-every 0", "eval_every must be"),
        ("tune --agent random", "nothing to tune"),
        ("report nowhere", "no finished runs"),
        ("eval .", "is not a run"),
        ("frobnicate", "invalid choice"),
    ],
)
def test_bad_input_gives_one_line_and_writes_nothing(arguments, message, workspace, capsys):
    assert sbq(arguments) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1 and not list(workspace.iterdir())


def test_other_settings_and_a_damaged_checkpoint_spoil_nothing(workspace, capsys):
    sbq(f"train {QUICK} --seeds 0 1")
    checkpoint = workspace / RUN / "checkpoint.pt"
    checkpoint.write_bytes(checkpoint.read_bytes()[:999])
    before = files_under(workspace)
    assert sbq(f"train {QUICK} --seeds 2 0 --set gamma=0.5") == 2 and files_under(workspace) == before
    assert "agent.settings.gamma" in capsys.readouterr().err
    assert sbq(f"train {QUICK} --seeds 0 1 --steps 400") == 1 and "checkpoint.pt is damaged" in capsys.readouterr().err
    assert files_under(workspace / RUN).items() <= before.items()
    assert rows("out/dna-promoter/q-learning/seed-1/eval.csv")[-1]["step"] == "400"


def test_the_more_specific_and_the_later_setting_wins():
    file = {"gamma": 0.1, "radius": 1, "sbq": {"gamma": 0.2}, "taxi": {"gamma": 0.3, "env": {"max_steps": 7}}}
    runs = plan_pairs(
        ["taxi", "four-room"], ["sbq", "dqn"], preset="none", settings=[file, {"four-room.dqn.gamma": 0.4}]
    )
    assert [run.agent_settings["gamma"] for run in runs] == [0.3, 0.3, 0.2, 0.4]
    assert [("radius" in run.agent_settings, run.env_settings) for run in runs[:2]] == [
        (True, {"max_steps": 7}),
        (False, {"max_steps": 7}),
    ]


def test_a_settings_file_as_people_save_it_is_the_same_run(workspace):
    (workspace / "clean.toml").write_text("[q-learning]\nalpha = 1.0\ninitial_value = 2.0\n")
    (workspace / "saved.toml").write_bytes(b"\xef\xbb\xbf# mine\r\n[q-learning]\r\nalpha = 1\r\ninitial_value=2 \r\n")
    assert sbq(f"train {QUICK} --settings clean.toml") == 0
    before = files_under(workspace / RUN)
    assert sbq(f"train {QUICK} --settings saved.toml") == 0 and files_under(workspace / RUN) == before


@pytest.mark.parametrize("preset", ["tuned", "paper"])
def test_every_preset_builds(preset, tmp_path):
    nine = list(sbq_envs.BENCHMARKS)[:9]
    runs = plan_study(
        nine, ["q-learning", "sbq", "dqn", *["adaptive-sbq"] * (preset == "tuned")], out=tmp_path, preset=preset
    )
    assert all("gamma" in run.agent_settings or run.label in ("dqn", "adaptive-sbq") for run in runs)
    assert (
        plan_study(["bumps-1d", "inventory"], "q-measure", out=tmp_path, preset=preset)[0].agent_settings["gamma"]
        == 0.75
    )


def test_list_names_everything(capsys):
    assert sbq("list") == 0
    printed = capsys.readouterr().out
    assert all(name in printed for name in (*sbq_envs.BENCHMARKS, "adaptive-sbq", "kernel_decay=1.0", "slip=0.05"))


def test_tuning_is_equal_resumable_apart_from_reported_seeds_and_usable(workspace):
    (workspace / "tuned_code.py").write_text(USER_CODE)
    command = (
        "tune --env dna-promoter --agent q-learning tuned_code:Mine --steps 200 --eval-episodes 2 --tuning-seeds 1"
    )
    assert sbq(f"{command} --set gamma=0.9 --trials 24 --out whole") == 0
    assert sbq(f"{command} --set gamma=0.9 --trials 18 --out parts") == 0
    assert sbq(f"{command} --set gamma=0.9 --trials 24 --out parts") == 0
    assert sbq(f"{command} --trials 24 --out parts") == 2
    for whole in workspace.glob("whole/*/*/trials.json"):
        assert len(json.loads(whole.read_text())["trials"]) == 24
        assert whole.read_text() == (workspace / "parts" / whole.relative_to(workspace / "whole")).read_text()
    assert min(set(__import__("tuned_code").Mine.seeds) - {0}) == FIRST_TUNING_SEED
    assert (
        tomllib.loads((workspace / "whole/tuned.toml").read_text())["dna-promoter"]["tuned_code:Mine"]["gamma"] == 0.9
    )
    assert sbq(f"train {QUICK} --preset none --settings whole/tuned.toml") == 0


def curves_of(*runs):
    return curves.Curves([{"step": [0, 10, 30], "mean_return": run, "normalised_return": run} for run in runs])


def test_tuning_prefers_the_faster_curve_unless_it_ends_lower():
    fast, slow, relapsing = (tuning.loss(curves_of(run), True) for run in ([0, 1, 1], [0, 0, 1], [0, 1, 0.9]))
    assert fast < slow < relapsing


def test_the_statistics_by_hand():
    found = curves_of([0, 1, 1], [0, 0.6, 1])
    assert found.steps_to_target() == (30, 10, 30)
    assert found.area().value == pytest.approx((25 + 19) / 2 / 30)
    assert curves_of([0, 1, 1], [0, 0, 0]).steps_to_target() == (np.inf, 10, np.inf)
    assert curves.interquartile_mean([np.array([0, 1, 2, 3]), np.array([4, 5, 6, 700])]).value == 3.5
    ours, theirs = [np.array([1, 3]), np.array([9, 9])], [np.array([1, 2]), np.array([0, 0, 0])]
    assert curves.chance_of_improvement(ours, theirs).value == (2.5 / 4 + 1) / 2


def test_intervals_cover_the_truth_about_as_often_as_they_claim():
    rng = np.random.default_rng(0)
    intervals = [curves_of(*rng.normal(size=(30, 3))).final_return() for _ in range(100)]
    assert 88 <= sum(low < 0 < high for _, low, high in intervals) < 100


def test_the_report_keeps_names_as_text_and_failures_in_view(workspace):
    sbq(f"train {QUICK} --seeds 0 1")
    name = "=1+1<script>$x^^$"
    shutil.copytree("out/dna-promoter/q-learning", workspace / "out/dna-promoter" / name)
    write_report("out")
    summary, page = rows("out/summary.csv"), (workspace / "out/report.html").read_text()
    assert [(row["agent"], row["steps_to_90"], row["runs"]) for row in summary] == [
        (f"'{name}", "inf", "2"),
        ("q-learning", "inf", "2"),
    ]
    assert (
        "&lt;script&gt;" in page
        and "<script>" not in page
        and "never" in page
        and "http" not in page.split("base64")[0]
    )
    write_report("out", "smoothed", smoothing=3)
    assert rows("smoothed/summary.csv") == summary


def test_runs_with_other_settings_are_never_pooled(workspace):
    sbq(f"train {QUICK}")
    sbq(f"train {QUICK} --seeds 1 --set gamma=0.5")
    agents = [row["agent"] for row in rows("out/summary.csv")]
    assert len(set(agents)) == 2 and RunFolder(workspace / RUN).status()["finished"]


def test_a_shorter_run_does_not_cut_the_others(workspace):
    sbq(f"train {QUICK}")
    sbq(f"train {QUICK} --seeds 1 2 --steps 500")
    assert [(row["agent"], row["runs"]) for row in rows("out/summary.csv")] == [
        ("q-learning (300 steps)", "1"),
        ("q-learning (500 steps)", "2"),
    ]


def test_searches_that_share_a_folder_keep_each_others_winners(workspace):
    for env in ("taxi", "four-room"):
        assert sbq(f"tune --env {env} --agent q-learning --steps 100 --trials 2 --tuning-seeds 1 --out out") == 0
    assert set(tomllib.loads((workspace / "out/tuned.toml").read_text())) == {"taxi", "four-room"}


def test_eval_rebuilds_an_environment_made_by_gymnasium(workspace, capsys):
    env = gymnasium.make("Taxi-v4", max_episode_steps=333)
    history = Trainer(build(QLearning, env), env, "run", eval_episodes=2).train(5).history
    assert sbq("eval run") == 0 and f"mean return {history[-1]['mean_return']:.6g} " in capsys.readouterr().out


@pytest.mark.parametrize(
    "run", sorted(Path(__file__).parent.glob("data/format-*/*/*/seed-*")), ids=lambda run: run.parent.name
)
def test_runs_of_every_released_format_open_and_resume(run, workspace):
    shutil.copytree(run, "run")
    agent, last = load("run"), rows("run/eval.csv")[-1]
    env = sbq_envs.make("dna-promoter", targets=["TA"])
    trainer = Trainer(agent, env, "run", eval_every=100, eval_episodes=5)
    assert (trainer.steps, trainer.evaluate().lengths.mean()) == (int(last["step"]), float(last["mean_length"]))
    assert trainer.train(100).steps == 250 and write_report("run").summary[0]["steps"] == 250
