"""The code in the manual and the examples runs, and its own assertions hold."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch

from sbq_torch.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ARGUMENTS = {"inventory_policy": ["figures", "150000"]}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page, workspace):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if language == "python":
            exec(compile(code, page.name, "exec"), {"__name__": "page"})
        elif language == "toml":
            (workspace / re.match(r"# (\S+\.toml)", code)[1]).write_text(code)
        for line in code.splitlines() if language == "sh" else ():
            assert not line.startswith("sbq ") or main(shlex.split(line, comments=True)[1:]) == 0


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_an_example(example, workspace, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [example.name, *ARGUMENTS.get(example.stem, [])])
    with torch.random.fork_rng(devices=[]):
        runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out
