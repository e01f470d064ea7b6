"""The hooks of docs/gating.md and the action, run as they are written."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from tests.harness import program
from tests.service.cli.command import ROOT, STRETCHMAP, code_blocks, environment

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
RULE = "spectrum.sigma_max.mean"


def block(heading, page="gating.md"):
    return code_blocks(page, heading)[0]


@pytest.fixture
def shell(service, workspace):
    def shell(script, **added):
        # The flags that GitHub gives to `shell: bash`.
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", script]
        path = f"{STRETCHMAP.parent}{os.pathsep}{os.environ['PATH']}"
        variables = {"PATH": path, "STRETCHMAP_SERVER": service.url, "no_proxy": "127.0.0.1"} | added
        return subprocess.run(command, env=environment(**variables), capture_output=True, text=True, check=False)

    return shell


@pytest.fixture
def action(shell, service):
    def action(inputs):
        assert set(inputs) <= set(ACTION["inputs"])
        values = {f"inputs.{name}": each.get("default", "") for name, each in ACTION["inputs"].items()}
        values |= {f"inputs.{name}": value for name, value in (inputs | {"server": service.url}).items()}
        values["steps.install.outputs.program"] = ""
        step = ACTION["runs"]["steps"][-1]
        variables = {name: values[re.fullmatch(r"\$\{\{ (.*) }}", text)[1]] for name, text in step["env"].items()}
        for name in ("outputs", "summary"):
            Path(name).write_text("")
        process = shell(
            step["run"], **variables, GITHUB_OUTPUT="outputs", GITHUB_STEP_SUMMARY="summary", STRETCHMAP_SERVER=""
        )
        assert Path("outputs").read_text() == f"status={process.returncode}\n"
        return process

    return action


def test_the_gate_passes_another_format_and_fails_a_tripled_layer_by_name(shell):
    Path("baseline.json").unlink()
    Path("policy.toml").unlink()
    setup = shell(
        "stretchmap audit good.pt points.npy --json > baseline.json; stretchmap policy init baseline.json --relative"
    )
    assert setup.returncode == 0, setup.stderr

    gate = "stretchmap audit model.onnx points.npy --policy policy.toml --baseline baseline.json"
    twin = shell(gate)
    assert twin.returncode == 0, twin.stdout + twin.stderr
    shutil.copy("tripled.onnx", "model.onnx")
    tripled = shell(gate)
    assert tripled.returncode == 1, tripled.stderr
    assert re.search(rf"FAIL +{RULE} +\S+ rose by", tripled.stdout)


def test_the_gitlab_job(shell):
    job = yaml.safe_load(block("### GitLab CI"))["geometry"]
    shutil.copy("tripled.onnx", "model.onnx")
    assert shell("\n".join(job["script"])).returncode == 1
    failures = ElementTree.parse(job["artifacts"]["reports"]["junit"]).findall(".//testcase[failure]")
    assert RULE in [case.get("name").split()[0] for case in failures]
    assert Path(job["artifacts"]["paths"][0], "report.html").exists()


@pytest.mark.parametrize("has_server", [False, True])
def test_both_hooks_install_only_the_light_client_when_they_have_a_server(shell, tmp_path, has_server):
    # Stand-ins for Python and pip that print their last argument, which is what would be installed.
    stand_in = tmp_path / "stretchmap/bin/python"
    stand_in.parent.mkdir(parents=True)
    stand_in.write_text('#!/bin/bash\necho "${@: -1}"\n')
    stand_in.chmod(0o755)
    server = "http://127.0.0.1:1" if has_server else ""

    runner = {"PYTHON": "true", "RUNNER_TEMP": str(tmp_path), "GITHUB_ACTION_PATH": "clone", "GITHUB_OUTPUT": "outputs"}
    for given in ({"SERVER": server, "STRETCHMAP_SERVER": ""}, {"SERVER": "", "STRETCHMAP_SERVER": server}):
        github = shell(ACTION["runs"]["steps"][1]["run"], **runner, **given)
        assert github.stdout.strip() == ("clone/client" if has_server else "clone")

    (line,) = yaml.safe_load(block("### GitLab CI"))["geometry"]["before_script"]
    gitlab = shell(f'pip() {{ "{stand_in}" "$@"; }}; {line}', STRETCHMAP_GIT_URL="URL", STRETCHMAP_SERVER=server)
    assert gitlab.stdout.strip() == ("git+URL#subdirectory=client" if has_server else "git+URL")


def test_the_curl_script(shell):
    for name in ("curl", "jq"):
        program(name)
    twin = shell(block("## With curl", "policies.md"))
    assert (twin.returncode, twin.stdout.count("pass ")) == (0, 2), twin.stderr
    shutil.copy("tripled.onnx", "model.onnx")
    tripled = shell(block("## With curl", "policies.md"))
    assert (tripled.returncode, f"FAIL {RULE}" in tripled.stdout) == (1, True)
    Path("model.onnx").write_text("no model")
    broken = shell(block("## With curl", "policies.md"))
    assert (broken.returncode, "invalid_model" in broken.stderr) == (2, True), broken.stderr


def test_the_github_workflow(action):
    _, gate, upload = yaml.safe_load(block("### GitHub Actions"))["jobs"]["geometry"]["steps"]
    twin = action(gate["with"])
    assert twin.returncode == 0, twin.stderr
    assert "Passed" in Path("summary").read_text()
    saved = {path.name for path in Path(upload["with"]["path"]).iterdir()}
    assert {"report.html", "analysis.json", "verdict.json", "junit.xml", "summary.md"} <= saved

    assert action(gate["with"] | {"baseline": "stretchmap-report/analysis.json"}).returncode == 2
    assert json.loads(Path("stretchmap-report/analysis.json").read_text())["status"] == "succeeded"
    assert action(gate["with"] | {"policy": ""}).returncode == 2
    assert action(gate["with"] | {"arguments": "--help"}).returncode == 2


def test_a_diff_gates_an_export_in_the_action(shell, action):
    setup = shell(
        "stretchmap diff model.onnx good.pt points.npy --json > ok.json; stretchmap policy init ok.json export.toml"
    )
    assert setup.returncode == 0, setup.stdout + setup.stderr
    inputs = {"command": "diff", "model": "tripled.onnx", "data": "points.npy", "policy": "export.toml"}
    assert "diff needs the input baseline" in action(inputs).stdout
    assert action(inputs | {"baseline": "good.pt"}).returncode == 1
    summary = Path("summary").read_text()
    assert "| **FAIL** | output.relative\\_error." in summary
    assert "| Agreement |" in summary


def test_the_action_takes_robustness(action):
    Path("radius.toml").write_text('[[rules]]\nmetric = "radius.found.p50"\nmax_decrease = 0.05')
    inputs = {"model": "model.onnx", "baseline": "good.pt", "data": "points.npy", "policy": "radius.toml"}
    process = action(inputs | {"command": "robustness", "arguments": "--limit=20"})
    assert process.returncode == 0, process.stdout + process.stderr
    assert all(each in Path("summary").read_text() for each in ("| Median radius |", "### Most fragile"))


def test_the_actions_inputs_are_never_read_by_a_shell(action):
    name = "-a b;$(touch ran)`touch ran`'\"*"
    for source, suffix in (("tripled.onnx", "onnx"), ("points.npy", "npy"), ("policy.toml", "toml"), ("good.pt", "pt")):
        shutil.copy(source, f"{name}.{suffix}")
    inputs = {"model": f"{name}.onnx", "data": f"{name}.npy", "policy": f"{name}.toml", "baseline": f"{name}.pt"}
    process = action(inputs | {"folder": name, "arguments": "--bulk=mean\r\n\n  --seed\n3\n"})
    assert process.returncode == 1, process.stderr
    request = json.loads(Path(name, "analysis.json").read_text())["request"]
    assert (request["bulk"], request["seed"]) == ("mean", 3)
    assert "FAILED" in Path("summary").read_text()
    assert not Path("ran").exists()
    assert not any("${{" in step.get("run", "") for step in ACTION["runs"]["steps"])


def test_actionlint_accepts_the_action_and_the_documented_workflow(tmp_path):
    actionlint = program("actionlint")
    workflows = tmp_path / ".github/workflows"
    workflows.mkdir(parents=True)
    (tmp_path / ".git").mkdir()
    shutil.copy(ROOT / "action.yml", tmp_path)
    documented = block("### GitHub Actions").replace("OWNER/stretchmap@COMMIT", "./")
    # actionlint checks an action's metadata but not its steps, so they are also given to it as a workflow's.
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    job = {"runs-on": "ubuntu-latest", "steps": ACTION["runs"]["steps"]}
    job["outputs"] = {name: output["value"] for name, output in ACTION["outputs"].items()}
    (workflows / "steps.yml").write_text(yaml.dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"a": job}}))

    def lint(workflow):
        (workflows / "documented.yml").write_text(workflow)
        return subprocess.run([actionlint], cwd=tmp_path, capture_output=True, text=True, check=False)

    accepted = lint(documented)
    assert accepted.returncode == 0, accepted.stdout + accepted.stderr
    assert 'input "polcy" is not defined' in lint(documented.replace("policy:", "polcy:")).stdout


def test_every_input_is_documented():
    page = (ROOT / "docs/gating.md").read_text()
    named = re.findall("`([a-z-]+)`", page[page.index("### GitHub Actions") : page.index("### GitLab CI")])
    assert set(named) >= set(ACTION["inputs"])
