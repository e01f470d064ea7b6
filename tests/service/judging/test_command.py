"""`--policy`, `verdict` and `policy init`."""

import json
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from tests.service.cli.command import call, code_blocks

FILES = ("--junit", "out/junit.xml", "--markdown", "out/summary.md", "--verdict", "out/verdict.json")
RULE = '[[rules]]\nmetric = "spectrum.sigma_max.mean"\n'

pytestmark = pytest.mark.usefixtures("workspace")


@pytest.fixture
def audit(service):
    return lambda model, *flags: call("audit", model, "points.npy", "--server", service.url, *flags)


def markdown_tokens():
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(Path("out/summary.md").read_text())
    return [token for block in blocks for token in block.children or [block]]


def test_the_three_kinds_of_baseline_give_one_verdict(audit, report):
    verdicts = []
    for baseline in ("baseline.json", report["id"], "good.pt"):
        assert audit("model.onnx", "--policy", "policy.toml", "--baseline", baseline).returncode == 0
        assert audit("tripled.onnx", "--policy", "policy.toml", "--baseline", baseline, *FILES).returncode == 1
        verdicts.append(json.loads(Path("out/verdict.json").read_text()))
    assert verdicts[0] == verdicts[1] == verdicts[2]


def test_every_format_names_the_failed_rules_and_json_stays_the_analysis(audit):
    process = audit("tripled.onnx", "--policy", "policy.toml", "--baseline", "baseline.json", "--json", *FILES)
    analysis, verdict = json.loads(process.stdout), json.loads(Path("out/verdict.json").read_text())
    assert (process.returncode, analysis["id"], verdict["passed"]) == (1, verdict["analysis"], False)
    failed = [rule["metric"] for rule in verdict["rules"] if not rule["passed"]]
    assert "spectrum.sigma_max.mean" in failed
    assert "samples.non_finite" not in failed

    assert [line.split()[1] for line in process.stderr.splitlines() if line.startswith("  FAIL ")] == failed
    suite = ElementTree.parse("out/junit.xml").find("testsuite")
    assert [case.get("name").split()[0] for case in suite.findall("testcase[failure]")] == failed
    assert (int(suite.get("tests")), int(suite.get("failures"))) == (len(verdict["rules"]), len(failed))
    texts = [token.content for token in markdown_tokens() if token.content]
    assert [texts[at + 1] for at, text in enumerate(texts) if text == "FAIL"] == failed
    assert any("how much a nudge to the input grows" in text for text in texts)
    assert analysis["result"]["findings"][0] in texts


def test_a_check_that_did_not_run_is_named_in_every_format_and_fails_a_first_policy(report):
    report["result"]["checks"]["forward"] |= {"status": "skipped", "detail": "The runtime lacks an operator."}
    Path("unchecked.json").write_text(json.dumps(report))
    Path("lenient.toml").write_text(RULE + "max = 1000")
    process = call("verdict", "unchecked.json", "--policy", "lenient.toml", *FILES)
    headline = "Passed: 1 rule. Checks that did not run: forward"
    assert (process.returncode, process.stdout.splitlines()[0]) == (0, headline)
    assert headline in [token.content for token in markdown_tokens()]
    suite = ElementTree.parse("out/junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("skipped")) == ("2", "1")
    assert suite.find("testcase[@name='checks.forward']/skipped").get("message") == "The runtime lacks an operator."
    verdict = json.loads(Path("out/verdict.json").read_text())
    assert verdict["skipped_checks"] == {"forward": "The runtime lacks an operator."}
    assert [warning["code"] for warning in verdict["warnings"]] == ["check_skipped"]

    process = call("verdict", "unchecked.json", "--policy", "policy.toml", "--baseline", "baseline.json")
    assert process.returncode == 1
    assert [line.split()[1] for line in process.stdout.splitlines() if line.startswith("  FAIL ")] == ["checks.skipped"]
    process = call("verdict", "baseline.json", "--policy", "policy.toml", "--baseline", "unchecked.json")
    assert process.returncode == 0
    assert "The baseline's forward check did not run" in process.stdout
    assert "its forward check did not run" in call("policy", "init", "unchecked.json", "new.toml").stderr


def test_a_policy_of_absolute_limits_needs_no_baseline(audit, report):
    assert "--force" in call("policy", "init", "baseline.json").stderr
    assert call("policy", "init", "baseline.json", "--force", "--allow", 0.1).returncode == 0
    rules = {rule["metric"]: rule for rule in tomllib.loads(Path("policy.toml").read_text())["rules"]}
    mean, rule = report["result"]["spectrum"]["sigma_max"]["mean"], rules["spectrum.sigma_max.mean"]
    assert mean / 1.11 < rule["min"] <= mean / 1.1
    assert mean * 1.1 <= rule["max"] < mean * 1.11
    assert rules["samples.non_finite"]["max"] == 0
    assert [audit(name, "--policy", "policy.toml").returncode for name in ("model.onnx", "tripled.onnx")] == [0, 1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_are_read(report, encoding):
    Path("policy.toml").write_text(f"# λ\n{code_blocks('policies.md', '## Rules')[0]}", encoding, newline="\r\n")
    Path("saved").write_text(json.dumps(report, indent=1), encoding, newline="\r\n")
    process = call("verdict", "baseline.json", "--policy", "policy.toml", "--baseline", "saved")
    assert (process.returncode, process.stdout.splitlines()[0]) == (0, "Passed: 2 rules")


def test_a_report_from_before_a_field_was_added_is_still_a_baseline(audit, report):
    del report["request"]["bulk"], report["request"]["points"]["at"]
    Path("old.json").write_text(json.dumps(report))
    assert audit("model.onnx", "--policy", "policy.toml", "--baseline", "old.json").returncode == 0
    report["request"]["points"]["added_later"] = 1
    Path("new.json").write_text(json.dumps(report))
    assert "points.added_later" in audit("model.onnx", "--policy", "policy.toml", "--baseline", "new.json").stderr


@pytest.mark.parametrize(
    ("policy", "flags", "code", "words"),
    [
        ("", [], "invalid_policy", "rules: Field required"),
        ("rules = []", [], "invalid_policy", "at least 1"),
        (RULE, [], "invalid_policy", "at least one of"),
        (RULE + "max = 9\n[[rule]]\nmax = 1", [], "invalid_policy", "rule: no such field"),
        (RULE + "min = 0\nmaximum = 1", [], "invalid_policy", "rules.0.maximum: no such field"),
        (RULE + "max = inf", [], "invalid_policy", "finite"),
        (RULE + "max = nan", [], "invalid_policy", "finite"),
        (RULE + "max = true", [], "invalid_policy", "rules.0.max"),
        (RULE + 'max_change = "10%"', [], "invalid_policy", "rules.0.max_change"),
        (RULE + "min = 2\nmax = 1", [], "invalid_policy", "no value could pass"),
        (RULE + "max = 0,5", [], "invalid_policy", "line 3"),
        (RULE.replace("mean", "meen") + "max = 1", [], "unknown_metric", "Did you mean 'mean'"),
        (RULE + "max_change = 1", [], "invalid_request", "no baseline"),
        (RULE + "max_change = 1", ["--baseline", ""], "invalid_request", "--baseline is empty"),
        (RULE + "max_change = 1", ["--baseline", "absent.onnx"], "invalid_model", "absent.onnx cannot be read"),
        (RULE + "max_change = 1", ["--baseline", "absent.json"], "invalid_report", "absent.json cannot be read"),
        (RULE + "max_change = 1", ["--baseline", "0" * 64], "invalid_request", "--server or --data-dir"),
        (RULE + "max = 1", ["--scale", "x"], "invalid_request", "--scale"),
    ],
)
def test_a_mistake_is_found_before_any_work_and_replaces_an_earlier_pass(policy, flags, code, words):
    assert (
        call("verdict", "baseline.json", "--policy", "policy.toml", "--baseline", "baseline.json", *FILES).returncode
        == 0
    )
    Path("policy.toml").write_text(policy)
    process = call("audit", "model.onnx", "points.npy", "--policy", "policy.toml", *flags, *FILES)
    assert (process.returncode, process.stdout) == (2, "")
    assert process.stderr.startswith(f"error[{code}]")
    assert words in process.stderr
    assert ElementTree.parse("out/junit.xml").find("testsuite/testcase/error").get("type") == code
    assert "no verdict" in Path("out/summary.md").read_text()
    verdict = json.loads(Path("out/verdict.json").read_text())
    assert (verdict["passed"], verdict["error"]["code"]) == (False, code)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("audit model.onnx --policy policy.toml --baseline baseline.json", "--policy needs points"),
        ("audit model.onnx points.npy --baseline baseline.json", "--baseline needs --policy"),
        ("audit model.onnx points.npy --junit junit.xml", "--junit needs --policy"),
        ("audit model.onnx --policy policy.toml --baseline baseline.json --verdict baseline.json", "would overwrite"),
        ("audit model.onnx points.npy --policy policy.toml --baseline good.pt --junit points.npy", "would overwrite"),
        ("verdict baseline.json --policy policy.toml --verdict baseline.json", "would overwrite"),
        ("verdict baseline.json", "Give --policy"),
        ("verdict baseline.json --policy policy.toml --baseline good.pt", "takes a model as its --baseline"),
        ("policy init baseline.json new.toml --allow 0", "--allow"),
        ("policy init model.onnx new.toml", "invalid_report"),
    ],
)
def test_a_gate_that_would_judge_nothing_or_lose_a_file_is_refused(workspace, line, words):
    before = {path: path.read_bytes() for path in workspace.iterdir()}
    process = call(*line.split())
    assert process.returncode == 2
    assert words in process.stderr
    assert {path: path.read_bytes() for path in workspace.iterdir()} == before


def test_a_damaged_failed_or_other_baseline_gives_no_verdict(audit, report):
    whole = json.dumps(report)
    mean = repr(report["result"]["spectrum"]["sigma_max"]["mean"])
    for text, words in [
        ("", "invalid_report"),
        (whole[:-9], "invalid_report"),
        (whole.replace(mean, "NaN"), "invalid_report"),
        (whole.replace(mean, "1e999"), "invalid_report"),
        ("[]", "invalid_report"),
        (audit("good.pt", "--output", "absent", "--json").stdout, "it is failed with unknown_tensor"),
        (audit("good.pt", "--limit", 9, "--json").stdout, "baseline_mismatch"),
    ]:
        Path("other.json").write_text(text)
        process = audit("model.onnx", "--policy", "policy.toml", "--baseline", "other.json")
        assert process.returncode == 2
        assert words in process.stderr
    process = audit("model.onnx", "--policy", "policy.toml", "--baseline", "policy.toml")
    assert process.returncode == 2
    assert "The baseline has no result" in process.stderr


def test_names_stay_text_in_markdown_xml_and_the_terminal(report):
    name = "<b>*a*_b_`c`|[d](e)~~f~~&amp;\\ ]]>"
    findings = [name, "# title", "1. item", "- item", "> quote", "a\n\n::error::\x1b[2J\uffff"]
    report["result"]["findings"] = findings
    report["request"]["output"] = report["result"]["map"]["output"] = name + "\x00\uffff"
    Path(f"{name}\x01.json").write_text(json.dumps(report))
    process = call("verdict", f"{name}\x01.json", "--policy", "policy.toml", "--baseline", "baseline.json", *FILES)
    assert process.returncode == 0, process.stderr

    suite = ElementTree.parse("out/junit.xml").find("testsuite")
    assert suite.get("name") == f"{name}\\x01.json"
    assert name[:-5] in suite.findtext("system-err")
    texts = [token.content for token in markdown_tokens() if token.type == "text"]
    assert {f"Stretchmap: {name}\\x01.json", *findings[:-1], r"a\n\n::error::\x1b[2J\uffff"} <= set(texts)
    assert "\x00" not in process.stdout
