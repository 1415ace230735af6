"""The command line and studies, in this process."""

import json
import shutil
import tomllib
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from helpers import build, files_under, rows, sbq
from PIL import Image

import sbq_envs
from sbq_torch import QLearning, Trainer, plan_study, write_report
from sbq_torch.storage.run_folder import RunFolder
from sbq_torch.studies import curves, figure, tuning
from sbq_torch.studies.plan import FIRST_TUNING_SEED, plan_pairs
from sbq_torch.studies.results import read_results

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
    assert sbq("eval out/my_code_lake/my_code_Mine/seed-14 --env my_code:lake --agent my_code:Mine") == 0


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
    assert all(len({run.agent_settings.get("gamma") for run in runs if run.env == env}) == 1 for env in nine)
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


def test_a_target_gives_the_steps_to_it_on_any_environment(workspace, capsys):
    assert sbq("train --env CartPole-v1 --agent random --steps 200 --eval-every 100 --target 5 --out out") == 0
    assert "Steps to target" in capsys.readouterr().out and float(rows("out/summary.csv")[0]["steps_to_target"]) == 0
    assert sbq("report out --target 400") == 0 and rows("out/summary.csv")[0]["steps_to_target"] == "inf"
    assert sbq("train --env CartPole-v1 --agent random --target nan --out other") == 2


def test_tuning_shows_the_winner_beside_the_defaults_and_never_searches_the_discount(workspace, capsys):
    assert (
        sbq("tune --env four-room --agent q-learning --steps 3000 --trials 5 --tuning-seeds 1 --target 0 --out out")
        == 0
    )
    defaults, best = rows("out/scores.csv")
    assert (defaults["trial"], best["trial"]) == ("defaults", "best") and float(best["loss"]) <= float(defaults["loss"])
    assert "defaults" in capsys.readouterr().out and "gamma" not in (workspace / "out/tuned.toml").read_text()


def test_reports_show_where_the_compared_runs_differ(workspace, capsys):
    assert sbq("train --env taxi --agent q-learning@none sbq@paper --set sbq.gamma=0.5 --steps 100 --out out") == 0
    ours, theirs = (row["differs_in"] for row in rows("out/summary.csv"))
    assert 'preset="none"' in ours and "gamma=0.99" in ours and 'preset="paper"' in theirs and "gamma=0.5" in theirs
    assert (
        "radius" not in theirs and "temperature" not in theirs and rows("out/improvements.csv")[0]["same_gamma"] == "no"
    )
    assert "gamma=0.5" in capsys.readouterr().out and "gamma=0.5" in (workspace / "out/report.html").read_text()


@pytest.mark.parametrize(
    ("env", "settings", "applies"),
    [
        ("taxi", {}, True),
        ("taxi", {"env.is_rainy": False, "env.max_steps": 200.0}, True),
        ("doorkey", {"env.compiled": True}, True),
        ("taxi", {"env.is_rainy": True}, False),
        ("taxi", {"env.masks": True}, False),
        ("four-room", {"env.slip": 0.3}, False),
    ],
)
def test_a_tuned_preset_applies_only_to_its_own_task(env, settings, applies):
    tuned, paper = plan_pairs(env, ["q-learning", "q-learning@paper"], settings=settings)
    assert bool(tuned.agent_settings) == applies == (tuned.preset.applied == "tuned") and paper.agent_settings


def test_smoothing_looks_only_backwards():
    assert figure.smoothed(np.array([[0.0, 0, 6, 6, 6]]), 3).tolist() == [[0, 0, 2, 4, 6]]


def test_an_agent_keeps_its_colour_and_the_optimum_and_target_are_drawn(workspace):
    for name in ("sbq", "mine:Agent"):
        assert figure.style_of(name, [name])["color"] == figure.style_of(name, ["dqn", "other", name])["color"]
    sbq(f"train {QUICK}")
    lines = figure.learning_curves(read_results(Path("out")).groups, target=0.5).axes[0].lines
    assert [line.get_ydata()[0] for line in lines[1:]] == pytest.approx([1, 0.5], abs=1e-3)


def test_names_with_dollar_signs_are_drawn_as_text(workspace):
    env = sbq_envs.make("dna-promoter")
    env.recipe = {"name": r"costs in $ and $\nothing_{", "settings": {}}
    Trainer(build(QLearning, env), env, "out/_$a^$/seed-0").train(10)
    assert write_report("out").summary[0]["agent"] == "_$a^$"


def test_a_layout_drawn_when_made_is_one_task_for_all_runs_and_for_eval(workspace, capsys):
    command = "train --env FrozenLake-v1 --set env.map_name=None --agent q-learning --seeds 0 1 --out out --steps"
    assert sbq(f"{command} 500") == sbq(f"{command} 3000") == 0 and len(rows("out/summary.csv")) == 1
    run = "out/FrozenLake-v1/q-learning/seed-1"
    assert sbq(f"eval {run}") == 0
    assert f"mean return {float(rows(f'{run}/eval.csv')[-1]['mean_return']):.6g} " in capsys.readouterr().out


def test_the_zoos_settings_are_the_default_preset_and_all_agents_share_its_discount(tmp_path):
    ours, theirs = plan_study("MountainCarContinuous-v0", ["q-measure", "sac"], out=tmp_path)
    assert ours.agent_settings == {"gamma": 0.9999} and theirs.trainer().agent.model.use_sde
    assert theirs.agent_settings["gamma"] == 0.9999
