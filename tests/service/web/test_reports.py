"""report.html and the comparison, for every kind of analysis."""

import html
import json
import re

import pytest

from stretchmap.judging.metrics import read
from stretchmap.schemas.resources import Analysis
from stretchmap_core.report.changes import change
from stretchmap_core.report.quantities import MOST_ITEMS, Cell, Section, tables
from stretchmap_core.spec.catalog import KINDS, REQUEST_TYPES
from tests.service.support import UNKNOWN, refused, request, succeed, upload
from tests.service.web.models import two_layers

POINTS = {"normal": {"count": 8}}
FIELDS = {
    "geometry": {"points": {"grid": {"bounds": [[-1, 1], [-1, 1]], "resolution": 4}}},
    "depth_profile": {"points": POINTS},
    "gain_sweep": {"points": POINTS, "gains": [0.5, 1]},
    "diff": {"points": POINTS},
    "robustness": {"points": POINTS, "output": "@logits"},
    "training_profile": {"points": {"normal": {"count": 5}}},
    "geodesic": {"pairs": [[[0, 1], [1, 0]]], "samples": 5},
    "exp_map": {"starts": [[0, 1]] * 40, "velocities": [[1, 0]] * 40, "samples": 3},
    "distances": {"points": {"normal": {"count": 4}}},
    "frechet_mean": {"points": POINTS},
    "flatten": {"points": {"normal": {"count": 24}}, "iterations": 10},
    "linear_network_geodesic": {"start": [[4, 0], [0, 1]], "end": [[2, 0], [0, 3]], "depth": 2},
}


@pytest.fixture
def model(http):
    return upload(http, "model", two_layers())


def body(kind, model):
    models = {name: model for name in ("model", "baseline") if name in REQUEST_TYPES[kind].model_fields}
    return {"kind": kind, **FIELDS[kind]} | ({"checkpoints": [model] * 2} if kind == "training_profile" else models)


def report(http, analysis):
    return http.get(f"/v1/analyses/{analysis['id']}/artifacts/report.html").text


@pytest.mark.parametrize("kind", REQUEST_TYPES)
def test_every_kind_has_a_report_that_reproduces_it(http, model, kind):
    analysis = succeed(http, body(kind, model))
    text = report(http, analysis)
    headings = re.findall(r"<h2[^>]*>(.*?)</h2>", text)
    assert [each for each in headings if each not in ("Plots", "Points to look at")] == [
        "Findings",
        "Checks",
        "Warnings",
        "Numbers",
        "To reproduce",
    ]
    plots = [each["name"] for each in analysis["artifacts"] if each["name"].endswith(".png")]
    assert text.count("data:image/png") == len(plots)
    assert all(KINDS[kind].plots[name] in html.unescape(text) for name in plots)
    assert f"<h1>{KINDS[kind].title} report</h1>" in text
    assert all(finding in html.unescape(text) for finding in analysis["result"]["findings"])
    assert "<i id" not in text
    assert not re.search("G J|G λ", text)
    again = succeed(http, json.loads(html.unescape(re.search(r'<pre class="request">(.*)</pre>', text, re.S)[1])))
    assert (again["id"], again["cached"]) == (analysis["id"], True)

    # Each number stands under the name that a policy finds it by.
    shown = []
    for table in tables([Analysis.model_validate(analysis).result]):
        for quantity in table.quantities:
            if isinstance(table, Section):
                shown.append((quantity.path, quantity.cells[0]))
            else:
                assert table.shown[-1] == table.count - 1
                assert len(table.shown) == min(table.count, MOST_ITEMS)
                paths = [f"{table.path}.{index}.{quantity.path}" for index in table.shown]
                shown += zip(paths, quantity.cells, strict=True)
    numbers = {path: (cell.value, cell.stderr) for path, cell in shown if type(cell.value) is float}
    assert len(numbers) >= 2
    readings = {path: read(analysis, path) for path in numbers}
    assert numbers == {path: (each.value, each.stderr) for path, each in readings.items()}

    key = analysis["id"]
    for path in (
        f"/analyses/{key}",
        f"/compare?id={key}&id={key}",
        f"/v1/analyses/{key}/comparison?baseline={key}",
        "/",
    ):
        answer = http.get(path)
        assert (answer.status_code, "<i id" in answer.text) == (200, False), path
        assert ('class="overlay"' in answer.text) == ("compar" in path), path


def test_a_long_request_moves_to_a_file_of_its_own(http, model):
    analysis = succeed(http, request(model, points={"values": [[row / 7, 1 / 3] for row in range(5000)]}))
    text = report(http, analysis)
    assert "request.json" in text
    assert len(re.sub(r"data:image/png[^\"]+", "", text)) < 50_000
    whole = http.get(f"/v1/analyses/{analysis['id']}/artifacts/request.json").json()
    assert succeed(http, whole)["id"] == analysis["id"]


def test_what_cannot_be_compared(http, model):
    key = succeed(http, request(model))["id"]
    failed = http.post("/v1/analyses", json=request(model, output="nothing")).json()["id"]
    other_kind = succeed(http, body("linear_network_geodesic", model))["id"]
    for baseline, status, code in [
        (UNKNOWN, 404, "not_found"),
        ("\0", 404, "not_found"),
        (failed, 409, "conflict"),
        (other_kind, 422, "baseline_mismatch"),
    ]:
        refused(http.get(f"/v1/analyses/{key}/comparison", params={"baseline": baseline}), status, code)
        answer = http.get("/compare", params={"id": [key, baseline]})
        assert (answer.status_code, answer.headers["content-type"][:9], code in answer.text) == (
            status,
            "text/html",
            True,
        )
    assert "Tick two" in http.get("/compare", params={"id": key}).text


def test_a_change_is_set_against_both_errors():
    assert [change(Cell(10.0, 0.3), Cell(new, 0.4)).within_error for new in (10.9, 9.1, 11.1)] == [True, True, False]
    assert change(Cell(-2.0), Cell(-1.0, 0.1)).within_error is None
    assert [str(change(Cell(old), Cell(1.0))) for old in (2.0, 0.0, -2.0)] == ["-50%", "+1", "+3"]
    assert [change(Cell(old), Cell(1.0)) for old in (None, "exact", True)] == [None] * 3
