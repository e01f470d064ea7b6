"""The tutorial and the guides, done as they are written.

Every command of a `console` block is run, and must print the lines that follow it. Numbers may differ, since training
does between processors, and `…` stands for what a page leaves out. `python` blocks are run too.
"""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import environment, program
from tests.service.cli.command import ROOT, call, code_blocks

GUIDES = ["tutorial", "gating", "diff", "robustness", "training", "latent", "team"]
PAGES = [ROOT / "README.md", *(ROOT / f"docs/{name}.md" for name in GUIDES)]

# At full size, these two would take a minute.
LESS_WORK = {"distances": ["--limit", "8"], "flatten": ["--iterations", "60"]}


@pytest.fixture(scope="module")
def guide_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guide_files")
    subprocess.run([sys.executable, ROOT / "examples/guide_files.py", folder], check=True)
    return folder


@pytest.fixture(autouse=True)
def _in_a_copy(guide_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(guide_files, tmp_path / "work"))


def wording(text):
    return " ".join(re.sub(r"-?\d[\d.,]*(e[-+]\d+)?(?<![.,])", "#", text).split())


def check_command(line, shown, server):
    command, _, target = line.partition(" > ")
    _, name, *arguments = shlex.split(command)
    process = call(name, *arguments, *LESS_WORK.get(name, ()), STRETCHMAP_SERVER=server)
    assert process.returncode == ("FAILED" in shown), process.stdout + process.stderr
    if target:
        Path(target).write_text(process.stdout)
    printed = wording(process.stdout + process.stderr)
    assert [part for part in re.split("[…\n]", shown) if wording(part) not in printed] == [], printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_can_be_followed(page, service):
    blocks = re.findall(r"^```(console|python)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    for language, text in blocks:
        if language == "python":
            exec(text, {})
            continue
        for step in re.split(r"(?m)^\$ ", text)[1:]:
            line, _, shown = step.partition("\n")
            check_command(line, shown, service.url)


def test_the_curl_calls_fetch_a_report(service):
    for name in ("curl", "jq"):
        program(name)
    script = code_blocks("api.md")[0].replace("http://127.0.0.1:8000", service.url)
    printed = subprocess.check_output(["sh", "-ec", script], env=environment({"no_proxy": "127.0.0.1"}), text=True)
    assert "most sensitive" in printed
    assert "digits.csv" in Path("report.html").read_text()
