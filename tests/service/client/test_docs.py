import ast
import inspect
import re

from stretchmap import Client
from tests.service.cli.command import ROOT, code_blocks

PAGE = (ROOT / "docs/python.md").read_text().partition("## With a service")[2]


def test_the_python_examples_run(service, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for code in code_blocks("python.md", "## With a service"):
        exec(code.replace("http://127.0.0.1:8000", service.url), {})
    printed = capsys.readouterr().out
    assert "over 200 points" in printed
    assert "Passed: True" in printed
    assert (tmp_path / "report/samples.npz").exists()


def test_every_method_is_documented():
    methods = {name for name in dir(Client) if not name.startswith("_")} - {"close", "url"}
    assert methods <= set(re.findall(r"`([a-z_]+)[(`]", PAGE))


def test_every_documented_signature_is_the_real_one():
    documented = re.findall(r"`(Client|[a-z_]+)\(([^`]*)\)`", PAGE)
    assert ("verdict", "id, rules, baseline=None") in documented
    for name, arguments in documented:
        written = ast.parse(f"def _({arguments}): ...").body[0].args
        real = inspect.signature(Client if name == "Client" else getattr(Client, name)).parameters.values()
        by_position = [each for each in real if each.kind is each.POSITIONAL_OR_KEYWORD and each.name != "self"]
        by_name = [each for each in real if each.kind is each.KEYWORD_ONLY]
        assert [each.arg for each in written.args] == [each.name for each in by_position], name
        assert [each.arg for each in written.kwonlyargs] == [each.name for each in by_name], name
        defaults = [each.default for each in by_position + by_name if each.default is not each.empty]
        assert list(map(ast.literal_eval, written.defaults + written.kw_defaults)) == defaults, name
