"""Programs that were written against the last release keep working."""

import json

import pytest

from tests.service.api.surface import FOLDER, breaches, released, surface
from tests.service.support import linear_onnx, request, succeed, upload


@pytest.fixture
def document():
    return json.loads((FOLDER / "openapi.json").read_text())


def test_nothing_that_was_released_is_dropped_or_tightened(document):
    # These are null only for requests that the release refused: those with `via`, or with wide hidden layers.
    nullable = [f"LinearNetworkGeodesicResult.{name} gained !null" for name in ("length", "method", "residual")]
    assert breaches(released(), surface(document)) == nullable


def test_an_answer_repeats_a_newer_field_only_if_it_was_used(http):
    model = upload(http, "model", linear_onnx())
    # The released schema of a request refuses unknown fields, also where a program reads an answer with it.
    known = {place.partition(".")[2] for place in released() if place.startswith("GeometryRequest.")}
    assert set(succeed(http, request(model))["request"]) == known
    assert succeed(http, request(model, matrices=["jacobians"]))["request"]["matrices"] == ["jacobians"]


REQUEST, ANSWER = "components|schemas|GeometryRequest", "components|schemas|Analysis"
LISTING = "paths|/v1/models|get"
RULE = "paths|/v1/analyses/{id}/verdict|post|requestBody|content|application/json|schema|properties|rules|items"


def new_field(schema):
    schema["properties"]["new"] = {"type": "integer", "minimum": 1}


@pytest.mark.parametrize(
    ("where", "change", "faults"),
    [
        ("paths|/healthz", dict.clear, ["GET /healthz answers 200 application/json is gone", "GET /healthz is gone"]),
        (LISTING, lambda it: it["parameters"].pop(0), ["GET /v1/models.limit (query) is gone"]),
        (
            LISTING,
            lambda it: it["parameters"].append({"name": "new", "in": "query", "required": True, "schema": {}}),
            ["GET /v1/models.new (query) is new and required"],
        ),
        (
            f"{RULE}|properties",
            lambda it: it.pop("max"),
            ["POST /v1/analyses/{id}/verdict takes application/json.rules.max is gone"],
        ),
        (f"{REQUEST}|required", lambda it: it.append("seed"), ["GeometryRequest.seed gained !required"]),
        (f"{REQUEST}|properties|bulk|enum", lambda it: it.remove("mean"), ['GeometryRequest.bulk lost "mean"']),
        (f"{REQUEST}|properties|top_k", lambda it: it.update(default=6), ["GeometryRequest.top_k lost default=5"]),
        (
            f"{REQUEST}|properties|top_k",
            lambda it: it.update(maximum=9),
            ["GeometryRequest.top_k gained !integer:maximum=9"],
        ),
        (f"{ANSWER}|properties", lambda it: it.pop("cached"), ["Analysis.cached is gone"]),
        (f"{ANSWER}|required", lambda it: it.remove("status"), ["Analysis.status lost always"]),
        (f"{ANSWER}|properties|id", lambda it: it.update(anyOf=[{"type": "null"}]), ["Analysis.id gained !null"]),
        ("paths", lambda it: it.update({"/v1/new/{id}": it["/v1/models/{id}"]}), []),
        (REQUEST, new_field, []),
        (f"{REQUEST}|required", list.clear, []),
        (f"{REQUEST}|properties|bulk|enum", lambda it: it.append("new"), []),
        (f"{REQUEST}|properties|top_k", lambda it: it.update(minimum=0, maximum=10**6), []),
        (f"{REQUEST}|properties|steps|anyOf", lambda it: it.append({"type": "array", "minItems": 1}), []),
        (ANSWER, lambda it: (new_field(it), it["required"].append("new")), []),
    ],
)
def test_a_loss_is_noticed_and_an_addition_is_not(document, where, change, faults):
    before, part = surface(document), document
    for step in where.split("|"):
        part = part[step]
    change(part)
    assert surface(document) != before
    assert breaches(before, surface(document)) == faults
