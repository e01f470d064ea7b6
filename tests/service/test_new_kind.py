"""A kind is one folder. These tests add docs/extending.md's to a copy of the library, and look for it everywhere."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import stretchmap_core
from stretchmap_core.spec.catalog import DEFAULT_KIND, KINDS
from tests.harness import environment, start_service
from tests.service.cli.command import ROOT, code_blocks
from tests.service.support import connect, linear_onnx, npy, succeed, upload

SPEC, COMPUTE, COMMAND, CALLS, OPERATOR, *_ = code_blocks("extending.md")
# Two more kinds, which only say which uploads they were given.
SEVERAL_SPEC = """
from typing import Literal
from stretchmap_core.spec.base import ModelRef
from stretchmap_core.spec.kind import Kind
from stretchmap_core.spec.points import PointsSpec
from stretchmap_core.spec.requests import MapChoice, MapRequest
from stretchmap_core.spec.results import BaseResult

class {name}Request({base}):
    kind: Literal["{name}"] = "{name}"
    {field}
    points: PointsSpec
    loudly: bool = False

class {name}Result(BaseResult):
    opened: int

KIND = Kind(request={name}Request, result={name}Result, question="Which?", help="Open models.")
"""
SEVERAL_COMPUTE = """
from stretchmap_core.measure.runtime import Output
from .spec import KIND

def compute(request, runtime):
    return Output(KIND.result(opened=len([runtime.model(key) for key in request.model_ids()]), warnings=[]), {})
"""
# Runs each command line in one interpreter, and prints what each gave.
COMMANDS = """
import json, sys
from tests.service.cli.command import call
done = [call(*line, STRETCHMAP_SERVER=sys.argv[1]) for line in json.loads(sys.argv[2])]
print(json.dumps([[each.returncode, each.stdout + each.stderr] for each in done]))
"""
# The model stretches by 3 everywhere.
LEVELS = [{"factor": 2, "share": 1}, {"factor": 5, "share": 0}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("new_kind")
    kinds = shutil.copytree(Path(stretchmap_core.__file__).parent, folder / "stretchmap_core") / "kinds"
    added = {"amplification": (SPEC, COMPUTE)}
    for name, base, field in [
        ("pair", "MapRequest", "baseline: ModelRef"),
        ("series", "MapChoice", "checkpoints: list[ModelRef]"),
    ]:
        added[name] = SEVERAL_SPEC.format(name=name, base=base, field=field), SEVERAL_COMPUTE
    for name, (spec, compute) in added.items():
        (kinds / name).mkdir()
        for file, text in {"__init__.py": "", "spec.py": spec, "compute.py": compute}.items():
            (kinds / name / file).write_text(text)
    for name in ("model.onnx", "other.onnx"):
        (folder / name).write_bytes(linear_onnx())
    (folder / "points.npy").write_bytes(npy([[0.0, 1.0], [1.0, 2.0], [3.0, -1.0]]))
    return folder


@pytest.fixture(scope="module")
def extended(folder):
    with start_service({"PYTHONPATH": str(folder)}) as service:
        yield service


def python(folder, code, *arguments):
    env = environment({"PYTHONPATH": f"{folder}:{ROOT}"})
    done = subprocess.run([sys.executable, "-c", code, *arguments], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def commands(folder, service, *lines):
    return python(folder, COMMANDS, service.url, json.dumps([shlex.split(line) for line in lines]))


def test_the_service_describes_runs_reports_and_judges_it(extended):
    with connect(extended.url) as http:
        schemas = http.get("/openapi.json").json()["components"]["schemas"]
        assert schemas["AmplificationRequest"]["properties"]["factors"]["default"] == [1, 10]
        assert "AmplificationResult" in json.dumps(schemas["Analysis"]["properties"]["result"])

        form = http.get("/").text
        assert re.search(r'<option value="amplification" data-question="How many[^>]*>Amplification</option>', form)
        assert re.search(r'data-kinds="amplification"[^>]*>Factors\s+<input name="factors" data-type="numbers"', form)

        model = upload(http, "model", linear_onnx())
        body = {"kind": "amplification", "model": model, "points": {"normal": {"count": 8}}, "factors": [2, 5]}
        analysis = succeed(http, body)
        assert analysis["result"]["levels"] == LEVELS
        assert {check["status"] for check in analysis["result"]["checks"].values()} == {"passed"}

        path = f"/v1/analyses/{analysis['id']}"
        assert "Share above" in http.get(f"{path}/artifacts/report.html").text
        assert "Share above" in http.get(path.removeprefix("/v1")).text
        rules = [{"metric": f"levels.{at}.share", "max": 0.5} for at in (0, 1)]
        verdict = http.post(f"{path}/verdict", json={"rules": rules}).json()
        assert [rule["passed"] for rule in verdict["rules"]] == [False, True]

        # Each field that takes a model, or a list of them, has a box to drop files in.
        form = http.get("/").text
        assert re.search(r'id="baseline" data-kinds="[^"]*pair', form)
        assert re.search(r'id="checkpoints" data-kinds="[^"]*series[^>]*data-list', form)


def test_it_has_a_command_a_summary_and_a_first_policy(folder, extended):
    line = COMMAND.removeprefix("stretchmap ")
    (folder / "strict.toml").write_text('[[rules]]\nmetric = "levels.0.share"\nmax = 0.5\n')
    lines = ["--help", "amplification --help", line, f"{line} --json", f"{line} --policy strict.toml"]
    statuses, texts = zip(*commands(folder, extended, *lines), strict=True)
    listed, help, summary, _, failed = (" ".join(text.split()) for text in texts)
    assert statuses == (0, 0, 0, 0, 1), texts
    assert "amplification Count the points" in listed
    assert "--factors X,... The stretches to count above. Default: 1,10." in help
    assert "Points 3 of 3 analysed" in summary
    assert "Levels factor share above 0 2 1 1 5 0" in summary
    assert "This is the share of points that are stretched more." in failed

    (folder / "good.json").write_text(texts[3][: texts[3].rindex("}") + 1])
    judged = "amplification other.onnx points.npy --policy policy.toml --baseline good.json --factors"
    _, passed, refused = commands(
        folder, extended, "policy init good.json --relative", f"{judged} 2,5", f"{judged} 2,6"
    )
    assert 'metric = "levels.1.share"' in (folder / "policy.toml").read_text()
    assert (passed[0], refused[0]) == (0, 2)
    assert "factors is [2.0, 6.0] here" in refused[1]


def test_the_client_and_the_library_run_it(folder, extended):
    code = f"""
import json, stretchmap
from stretchmap_core.spec.catalog import REQUESTS
from stretchmap.store.keys import analysis_id, work_key
with stretchmap.Client({extended.url!r}) as client:
    remote, local = (eval(line) for line in {CALLS.splitlines()!r})
both = remote.request, remote.request.model_copy(update={{"factors": [7.0]}})
keys = [len({{key(each, 3) for each in both}}) for key in (analysis_id, work_key)]
results = [[type(each.result).__name__, each.result.model_dump()["levels"]] for each in (remote, local)]
print(json.dumps([keys, *results]))
"""
    keys, remote, local = python(folder, code)
    assert remote == local == ["AmplificationResult", LEVELS]
    assert keys == [2, 1]


def test_kinds_of_several_models_upload_each_and_keep_their_own_result_types(folder, extended):
    lines = ["pair model.onnx other.onnx points.npy --loudly", "series other.onnx model.onnx --data points.npy"]
    pair, series, *documents = commands(folder, extended, *lines, *(f"{line} --json" for line in lines))
    assert re.search(r"model.onnx and other.onnx on points.npy.*Opened +2", pair[1], re.S), pair
    assert re.search(r"From other.onnx to model.onnx on points.npy.*Opened +2", series[1], re.S), series
    first, second = (json.JSONDecoder().raw_decode(text)[0] for _, text in documents)
    assert first["request"]["loudly"] is True
    assert second["request"]["checkpoints"] == [first["request"]["baseline"], first["request"]["model"]]

    # The two results have the same fields, so only the request tells them apart.
    code = """
import json, sys
from stretchmap.schemas.resources import Analysis
print(json.dumps([type(Analysis.model_validate(each).result).__name__ for each in json.loads(sys.argv[1])]))
"""
    assert python(folder, code, json.dumps([first, second])) == ["pairResult", "seriesResult"]


def test_no_shared_code_names_a_kind():
    names = "|".join(name for name in KINDS if name != DEFAULT_KIND)
    folders = [ROOT / "service", ROOT / "worker", ROOT / "core/stretchmap_core/spec"]
    files = [file for each in folders for file in each.rglob("*") if file.suffix in (".py", ".js", ".html")]
    # The client keeps a typed method for each kind of the first release.
    assert [file.name for file in files if re.search(rf"""["']({names})["']""", file.read_text())] == ["client.py"]


def test_the_worked_operator_is_the_real_one():
    assert OPERATOR in (ROOT / "core/stretchmap_core/models/onnx/operators/activations.py").read_text()
