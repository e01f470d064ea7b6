import re

import typer.main

from stretchmap import Client
from stretchmap.cli.app import app
from tests.cli.command import ROOT, code_blocks

DOCS = ROOT / "docs"


def test_the_python_examples_run(service, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for code in code_blocks("python.md"):
        exec(code.replace("http://127.0.0.1:8000", service.url), {})
    printed = capsys.readouterr().out
    assert "over 200 points" in printed
    assert re.search("succeeded .*synthetic_points", printed)
    assert "Passed: True" in printed
    assert (tmp_path / "report/samples.npz").exists()


def test_every_method_is_documented():
    page = (DOCS / "python.md").read_text()
    methods = {name for name in dir(Client) if not name.startswith("_")} - {"close", "url"}
    assert methods == set(re.findall(r"`([a-z_]+)\(", page))


def test_every_flag_is_documented():
    top = typer.main.get_command(app).commands
    commands = [*top.values(), *top["policy"].commands.values()]
    flags = {name for command in commands for parameter in command.params for name in parameter.opts}
    documented = set(re.findall(r"--[a-z][a-z-]*", (DOCS / "cli.md").read_text()))
    assert {flag for flag in flags if flag.startswith("--")} == documented
