"""`/docs`: the OpenAPI document as a page. It is rendered here, so it needs no script and no internet."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter, Request, Response
from markupsafe import Markup, escape

from stretchmap.web.example_calls import example_calls
from stretchmap.web.pages import PageRoute, page
from stretchmap_core.spec.errors import ERRORS

router = APIRouter(route_class=PageRoute, include_in_schema=False)
_BOUNDS = {
    "minimum": "≥ {}",
    "exclusiveMinimum": "> {}",
    "maximum": "≤ {}",
    "exclusiveMaximum": "< {}",
    "minItems": "length ≥ {}",
    "maxItems": "length ≤ {}",
    "maxLength": "length ≤ {}",
}


@router.get("/docs")
def reference(request: Request) -> Response:
    document = request.app.openapi()
    operations = [(method, path, each) for path, item in document["paths"].items() for method, each in item.items()]
    calls = example_calls(str(request.base_url).rstrip("/"), needs_key=bool(request.app.state.context.keyring))
    return page(
        request,
        "reference.html",
        document=document,
        operations=operations,
        errors=ERRORS,
        type_of=_type,
        json=_json,
        calls=calls,
    )


def _type(schema: Mapping[str, Any]) -> Markup:
    """A schema in a few words, with links to the schemas that it names."""
    if "$ref" in schema:
        return Markup('<a href="#schema-{0}">{0}</a>').format(schema["$ref"].rpartition("/")[2])
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return Markup(" | ").join(map(_type, choices))
    if "const" in schema or "enum" in schema:
        return escape(" | ".join(map(_json, schema.get("enum") or [schema["const"]])))
    if "prefixItems" in schema:
        return Markup("[{}]").format(Markup(", ").join(map(_type, schema["prefixItems"])))
    if schema.get("type") == "array":
        name = Markup("[{}, …]").format(_type(schema.get("items", {})))
    else:
        name = escape("file" if schema.get("format") == "binary" else schema.get("type", "any"))
    bounds = [form.format(f"{schema[key]:.10g}") for key, form in _BOUNDS.items() if key in schema]
    return Markup("{} ({})").format(name, ", ".join(bounds)) if bounds else name


def _json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)
