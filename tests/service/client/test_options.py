"""A field that is added to a request needs a keyword and a flag."""

import inspect
from typing import get_args, get_type_hints

import pytest
import typer.main
from pydantic import BaseModel

from stretchmap import Client
from stretchmap.cli.app import app
from stretchmap_core.spec.catalog import REQUEST_TYPES, RESULT_TYPES
from stretchmap_core.spec.points import DatasetPoints

# Where a field goes by another name on the command line.
FLAGS = {"type": "metric", "dataset": "data", "bounds": "grid", "through": "slice", "count": "normal"}


def fields_of(kind):
    # The schema of exp_map inherits `preprocess`, only to refuse it.
    refused = {"kind", "preprocess"} if kind == "exp_map" else {"kind"}
    return {name: field for name, field in REQUEST_TYPES[kind].model_fields.items() if name not in refused}


def leaves(name, annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return {leaf for key, field in annotation.model_fields.items() for leaf in leaves(key, field.annotation)}
    return {leaf for each in get_args(annotation) for leaf in leaves(name, each) if leaf != name} or {name}


def name_of(kind):
    return "audit" if kind == "geometry" else kind


@pytest.mark.parametrize("kind", REQUEST_TYPES)
def test_every_field_has_a_keyword_and_the_result_has_its_type(kind):
    method = getattr(Client, name_of(kind))
    hints = get_type_hints(method)
    keywords = {*inspect.signature(method).parameters, *get_args(hints["options"])[0].__annotations__}
    fields = set(fields_of(kind))
    if "points" in fields:
        fields |= {"data", *DatasetPoints.model_fields} - {"dataset"}
    assert keywords - {"self", "options", "timeout", "on_progress", "on_upload", "example"} == fields
    assert hints["return"].model_fields["result"].annotation is RESULT_TYPES[kind]


@pytest.mark.parametrize("kind", REQUEST_TYPES)
def test_every_field_has_a_flag(kind):
    command = typer.main.get_command(app).commands[name_of(kind).replace("_", "-")]
    needed = set()
    for name, field in fields_of(kind).items():
        needed |= {name} if name in ("start", "end", "via") else leaves(name, field.annotation)
    if kind == "exp_map":
        # Its only `std` is the metric's.
        needed ^= {"std", "metric_std"}
    assert {FLAGS.get(name, name) for name in needed} <= {
        each.name.removesuffix("_argument") for each in command.params
    }
