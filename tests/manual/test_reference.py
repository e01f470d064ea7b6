"""The manual agrees with the source, and with itself."""

import ast
import re
import runpy

import pytest

from stretchmap_core.spec.warning_codes import WARNINGS
from tests.service.cli.command import ROOT

MANUAL = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "examples/README.md"])
SOURCE = [path for package in ("core", "service", "worker") for path in (ROOT / package).rglob("*.py")]


def test_the_generated_pages_are_up_to_date():
    folder = ROOT / "docs/reference"
    pages = runpy.run_path(str(folder / "generate.py"))["pages"]()
    assert {name: (folder / name).read_text() for name in pages} == pages, "run: make docs"


def test_the_listed_warnings_are_those_of_the_source():
    listed = {code for meanings in WARNINGS.values() for codes in meanings for code in codes.split()}
    nodes = [node for path in SOURCE if path.stem != "warning_codes" for node in ast.walk(ast.parse(path.read_text()))]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    warnings = [call for call in calls if getattr(call.func, "id", "") in ("Notice", "warn_of_paths")]
    codes = [
        each for call in warnings for each in [*call.args[:1], *(k.value for k in call.keywords if k.arg == "code")]
    ]
    assert {code.value for code in codes if isinstance(code, ast.Constant)} - listed == set()
    assert listed - {node.value for node in nodes if isinstance(node, ast.Constant)} == set()


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_every_page_and_picture_is_linked_to():
    linked = {(page.parent / path).resolve() for page in MANUAL for path in re.findall(r"\]\(([^)#]+)", prose(page))}
    assert {*ROOT.glob("docs/**/*.md"), *ROOT.glob("docs/images/*")} - linked == set()


def test_the_source_points_to_pages_that_exist():
    named = {page for path in SOURCE for page in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text())}
    assert [page for page in named if not (ROOT / page).exists()] == []
