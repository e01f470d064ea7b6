"""The OpenAPI document and the pages that describe the service."""

import json
import re
from pathlib import Path

from stretchmap.api.app import create_app

ROOT = Path(__file__).parents[3]
COMMITTED = json.loads((ROOT / "openapi/openapi.json").read_text())


def test_the_committed_document_is_the_served_one(http):
    assert http.get("/openapi.json").json() == COMMITTED, "run: make docs"


def test_the_document_is_whole_and_described():
    document = create_app().openapi()
    schemas = document["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document))) == set(schemas)
    for path, item in document["paths"].items():
        for operation in item.values():
            assert operation["description"], path
            assert all(parameter.get("description") for parameter in operation.get("parameters", [])), path
            errors = [answer for status, answer in operation["responses"].items() if status >= "400"]
            assert {media for answer in errors for media in answer["content"]} == {"application/problem+json"}
    fields = [(name, *field) for name, schema in schemas.items() for field in schema.get("properties", {}).items()]
    # A bare reference is described by its target.
    bare = [(name, field) for name, field, schema in fields if not {"description", "$ref"} & set(schema)]
    assert bare == []


def test_health(http):
    assert http.get("/healthz").json()["version"] == COMMITTED["info"]["version"]
    assert http.get("/readyz").json()["mode"] == "embedded"
