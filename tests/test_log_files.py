"""`sbq fit` on files as people save them, and `sbq export`."""

import csv
import html
import json

import numpy as np
import onnxruntime
import polars as pl
import pytest
import torch
from gymnasium import spaces
from helpers import SEEDS
from test_export import CASES, assert_greedy, learned
from test_logs import FOUR, LINE, SQUARE, sides

import sbq_envs
from sbq_torch import DQN, InputError, QLearning, QMeasure, Trainer, export_policy, fit_log, load
from sbq_torch.cli import main
from sbq_torch.logs import reading, table
from sbq_torch.logs.records import Layout, read_records

CLEAN = """run,stock,mood,order,profit,done
a,3,calm,1,1.5,false
a,4,busy,0,-2.25,false
a,2,calm,1,0.5,true
b,5,busy,1,4,false
b,3,calm,0,1,false
b,3,busy,0,7,false
"""
LAYOUT = Layout(["stock", "mood"], ["order"], "profit", episode="run", terminated="done")
LINES = CLEAN.splitlines()
SAVED = {
    "a byte order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "CR": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "another header": CLEAN.replace(LINES[0], " Run ,STOCK, Mood,Order ,Profit,Done"),
    "spaces": CLEAN.replace(",", " , "),
    "blank rows": "\n" + CLEAN.replace("true\n", "true\n\n,,,,,\n") + "\n\n",
    "a title": "Shop log, March\n\n" + CLEAN,
    "interleaved": "\n".join(LINES[at] for at in (0, 1, 4, 2, 5, 6, 3)),
    "TRUE": CLEAN.replace("true", "TRUE").replace("false", "FALSE"),
    "yes": CLEAN.replace("true", "Yes").replace("false", "no"),
    "ones": CLEAN.replace("true", "1.0").replace("false", "0"),
    "quotes": "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in LINES),
    "more columns": "\n".join(f'{at},{line},"a, b",' for at, line in enumerate(LINES)),
    "closing rows": CLEAN.replace("b,3,busy,0,7,false", "b,3,busy,NA,NaN,").replace("true\n", "true\na,2,calm,,,\n"),
}
FAULTS = {
    "row 3, column 'stock': the cell is empty": CLEAN.replace("a,4", "a,"),
    "row 4, column 'stock': 'four' is not a finite": CLEAN.replace("a,4", "\na,four"),
    "row 5, column 'profit': 'inf' is not": CLEAN.replace("1,4,", "1,inf,"),
    "row 3, column 'mood': 'N/A' stands for a missing": CLEAN.replace("4,busy", "4,N/A"),
    "row 4, column 'done': 'maybe' is not a flag": CLEAN.replace("true", "maybe"),
    "row 5, column 'run': the cell is empty": CLEAN.replace("b,5", ",5"),
    "row 3, column 'profit': the cell is empty": CLEAN.replace(",-2.25,false", ""),
    "row 3: it has more cells": CLEAN.replace("-2.25", "-2,25"),
    "row 3, column 'profit': '-2,25' has another decimal mark": CLEAN.replace("-2.25", '"-2,25"'),
    "'1,500' may mark decimals or thousands": CLEAN.replace("1.5", '"1,500"').replace(".", ""),
    "'1.500' may mark decimals or thousands": CLEAN.replace(",", ";").replace(".", "").replace(";15;", ";1.500;"),
    "row 5: it has more cells": CLEAN.replace("4,false", "4,false,,5"),
    "row 3: a quote opens here": CLEAN.replace("4,busy", '4,"busy').replace("b,3,calm", 'b,3,calm"'),
    "row 2, column 'mood': 'Calm' is also written": CLEAN.replace("a,3,calm", "a,3,Calm"),
    "'03' is also written in another way": CLEAN.replace("a,3", "a,03"),
    "row 2, column 'stock': '0.5%' is not a plain": "\n".join(
        [LINES[0], *(f"a,{n}.5%,calm,1,2,no" for n in range(30))]
    ),
    "did you mean 'profits'": CLEAN.replace("profit", "profits"),
    "2 columns named 'stock'": CLEAN.replace("mood", "stock"),
    "no rows": LINES[0],
    "is empty": "",
}


def read(folder, text, layout=LAYOUT):
    (folder / "log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_records(folder / "log.csv", layout)


def transitions(records):
    return sorted(np.column_stack(records[:5]).tolist())


def run_onnx(path, obs, mask=None):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {"obs": np.asarray(obs)} | ({} if mask is None else {"mask": mask}))[0]


def test_a_rows_next_state_is_its_episodes_next_row(tmp_path):
    records = read(tmp_path, CLEAN)
    expected = [
        [3, 1, 1, 1.5, 4, 0, 0],
        [4, 0, 0, -2.25, 2, 1, 0],
        [2, 1, 1, 0.5, 2, 1, 1],
        [5, 0, 1, 4, 3, 1, 0],
        [3, 1, 0, 1, 3, 0, 0],
    ]
    assert transitions(records) == sorted(expected)
    assert "6 rows" in records.summary(2) and "state was used: 1." in records.summary(2)
    assert [str(found) for found in records.obs_columns] == ["whole numbers from 2 to 5", "busy, calm"]


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_as_the_clean_one(form, tmp_path):
    assert transitions(read(tmp_path, SAVED[form])) == transitions(read(tmp_path, CLEAN))


def test_parquet_reads_as_csv_does(tmp_path):
    frame = pl.read_csv(CLEAN.encode()).with_columns(pl.col("mood").cast(pl.Categorical))
    frame.write_parquet(tmp_path / "log[1].parquet")
    assert transitions(read_records(tmp_path / "log[1].parquet", LAYOUT)) == transitions(read(tmp_path, CLEAN))
    frame.with_columns(pl.col("profit").replace(4.0, None)).write_parquet(tmp_path / "log.parquet")
    with pytest.raises(InputError, match="row 4, column 'profit'"):
        read_records(tmp_path / "log.parquet", LAYOUT)


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_with_its_place(message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, FAULTS[message])


def test_other_encodings_and_files_past_the_limits_are_refused(tmp_path, monkeypatch):
    for encoding in ("utf-16", "cp1252"):
        with pytest.raises(InputError, match="save it as"):
            read(tmp_path, CLEAN.replace("busy", "pressé").encode(encoding))
    for limit, message in {"MAX_ROWS": "may have 5 at most", "MAX_BYTES": "GiB at most"}.items():
        monkeypatch.setattr(reading, limit, 5)
        with pytest.raises(InputError, match=message):
            read(tmp_path, CLEAN)


def test_last_rows_that_look_like_endings_must_be_explained(tmp_path):
    text, layout = (
        "run,x,a,r\n" + "".join(f"{run},0,0,-1\n{run},1,1,0\n{run},2,0,10\n" for run in range(5)),
        Layout(["x"], ["a"], "r", episode="run"),
    )
    with pytest.raises(InputError, match="--last-rows end"):
        read(tmp_path, text, layout)
    with pytest.raises(InputError, match="--last-rows end"):
        read(
            tmp_path,
            text.replace(",-1\n", ",10\n") + "".join(f"{run},1,1,0\n{run},2,0,10\n" for run in range(5, 25)),
            layout,
        )
    assert read(tmp_path, text, layout._replace(last_rows="end")).terminated.tolist() == [False, False, True] * 5
    assert read(tmp_path, text, layout._replace(last_rows="cut")).rewards.tolist() == [-1, 0] * 5


def test_kinds_of_column(tmp_path):
    rows = [
        f"0{at % 3}1,{('no', 'TRUE')[at % 2]},{at % 3 / 2},{at / 7},NA,{at % 3 * 500},2,{at % 2},{(at + 1) / 7}"
        for at in range(60)
    ]
    layout = Layout(["zip", "flag", "level", "real", "region"], ["price"], cost="cost", labels=["Region"])
    records = read(tmp_path, "\n".join(["zip,flag,level,real,region,price,cost,end,after", *rows]), layout)
    described = ["001, 011, 021", "no, TRUE", "0, 0.5, 1", "numbers from 0 to 8.42857", "NA", "0, 500, 1000"]
    assert [str(found) for found in records.obs_columns + records.action_columns] == described
    assert records.actions[:3, 0].tolist() == [0, 1, 2] and (records.rewards == -2).all()
    given = read_records(tmp_path / "log.csv", Layout(["real"], ["price"], "cost", next_obs=["after"]))
    assert len(given.rewards) == 60 and given.next_obs[-1] == 60 / 7


def test_from_a_log_to_a_table_a_model_and_a_report_in_its_own_words(workspace, capsys):
    obs, actions, rewards, *_ = sides(spaces.Box(0, 1, (2,)), 3000, SEEDS[0])
    sizes, moods = 10 + (3 * obs[:, 0]).astype(int), np.array(["<b>calm</b>", "=busy"])[(obs[:, 1] >= 0.5) * 1]
    pl.DataFrame({"Size": sizes, "value": moods, "price": np.array([9.5, 20, 300])[actions], "r": rewards}).write_csv(
        "shop.csv"
    )
    command = "fit shop.csv --obs size value --action price --reward r --set gamma=0.5"
    assert main(command.split()) == 0 and "An improvement is established" in capsys.readouterr().out
    assert json.loads((workspace / "runs/shop/estimate.json").read_text())["estimate"] == pytest.approx(-18, abs=0.2)
    page = (workspace / "runs/shop/report.html").read_text()
    assert html.escape("<b>calm</b>") in page and "<b>" not in page

    assert main(["export", "runs/shop", "policy.csv"]) == main(["export", "runs/shop", "policy.onnx"]) == 0
    rows = list(csv.DictReader((workspace / "policy.csv").read_text().splitlines()))
    assert list(rows[0]) == ["Size", "value", "price", "policy_value", "lead", "visits", "state_visits"]
    assert [(row["Size"], row["value"], row["price"]) for row in rows[:2]] == [
        ("10", "<b>calm</b>", "9.5"),
        ("10", "'=busy", "20.0"),
    ]
    assert len(rows) == 6 and sum(int(row["state_visits"]) for row in rows) == 2999
    assert all(0.8 < float(row["lead"]) < 1.2 and 80 < int(row["visits"]) < 170 for row in rows)
    assert run_onnx("policy.onnx", [[10, 0], [12, 1], [99, 1]]).tolist() == [9.5, 20, 20]
    with pytest.raises(Exception, match="inside_its_space"):
        run_onnx("policy.onnx", [[10, 2]])
    assert type(load("runs/shop")).__name__ == "PlanningSBQ"
    assert str(workspace.parent).encode() not in (workspace / "policy.onnx").read_bytes()
    assert b"sbq_torch/" not in (workspace / "policy.onnx").read_bytes()

    assert main([*command.split(), "--out", "."]) == 2 and "something else" in capsys.readouterr().err


def test_continuous_columns_get_q_measure_or_bins(workspace, capsys):
    obs, actions, rewards, *_ = sides(SQUARE, 1500, SEEDS[0])
    kinds, moves = np.array(["u", "v"])[np.arange(1500) % 2], np.array(["left", "right", "stay"])[actions]
    pl.DataFrame({"y": obs[:, 1], "kind": kinds, "move": moves, "r": rewards}).write_parquet("log.parquet")
    command = "fit log.parquet --obs y kind --action move --reward r --set gamma=0.5"
    assert main([*command.split(), "features=64"]) == 0 and "QMeasure" in capsys.readouterr().out
    assert main(["export", "runs/log", "policy.csv"]) == 2 and ".onnx" in capsys.readouterr().err

    assert main([*command.split(), "--agent", "q-learning"]) == main(["export", "runs/log", "policy.csv"]) == 0
    listed, agent = pl.read_csv("policy.csv").filter(pl.col("kind") == "v"), load("runs/log")
    points = np.append(np.random.default_rng(0).uniform(-0.5, 1.5, 500), listed["y_from"][1:])
    found = listed["move"].to_numpy()[np.searchsorted(listed["y_below"], points, side="right")]
    chosen = agent.predict(np.column_stack([points, np.ones(len(points))]), deterministic=True)[0]
    np.testing.assert_array_equal(found, np.array(["left", "right", "stay"])[chosen])


def test_a_trained_runs_table_keeps_to_its_masks(workspace, monkeypatch):
    env = sbq_envs.make("taxi", masks=True)
    agent = (
        Trainer(QLearning(env.observation_space, env.action_space, seed=0), env, run_dir="run", seed=0)
        .train(3000)
        .agent
    )
    export_policy("run", "policy.csv")
    listed, model = pl.read_csv("policy.csv"), env.finite_model()
    assert listed.columns[3:5] == ["obs_3", "action"] and len(listed) == 500
    allowed = model.allowed[np.lexsort(model.observations.T[::-1])]
    values = agent.greedy_values(listed[:, :4].to_numpy()).numpy()
    for row in np.flatnonzero(allowed.any(axis=1)):
        first_allowed = next(
            action for action in map(int, listed["ranking"][int(row)].split(" > ")) if allowed[row, action]
        )
        assert listed["action"][int(row)] == first_allowed == np.where(allowed[row], values[row], -np.inf).argmax()
    monkeypatch.setattr(table, "MAX_STATES", 400)
    with pytest.warns(UserWarning, match="only the"):
        export_policy(agent, "seen.csv")
    assert len(pl.read_csv("seen.csv")) == len(agent.seen)


@pytest.mark.parametrize("case", ["a vast table", "bins", "atoms", "features", "sac"])
def test_the_onnx_file_chooses_as_the_agent_does(case, tmp_path):
    agent, obs = learned(*CASES[case])
    mask = None if agent.actions.continuous else np.arange(agent.actions.count) != np.arange(len(obs))[:, None] % 3
    export_policy(agent, tmp_path / "policy.onnx", masks=mask is not None)
    chosen = torch.from_numpy(run_onnx(tmp_path / "policy.onnx", obs, mask))
    assert_greedy(agent, obs, chosen, mask if mask is None else torch.from_numpy(mask))


@pytest.mark.parametrize(("cls", "actions", "settings"), [(QMeasure, LINE, {"features": 64}), (DQN, FOUR, {})])
def test_and_as_it_does_after_a_log(cls, actions, settings, tmp_path):
    obs, codes, *rest = sides(SQUARE, 1000, SEEDS[0])
    fit_log(
        agent := cls(SQUARE, actions, gamma=0.5, seed=0, **settings),
        obs,
        codes if actions is FOUR else codes[:, None] / 2,
        *rest,
    )
    export_policy(agent, tmp_path / "policy.onnx")
    assert_greedy(agent, torch.tensor(obs), torch.from_numpy(run_onnx(tmp_path / "policy.onnx", obs)))
