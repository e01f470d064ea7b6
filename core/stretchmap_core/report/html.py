"""The template environment, and the two documents that need nothing else to be read."""

import base64
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from stretchmap_core.report import symbols
from stretchmap_core.report.changes import Changes, change
from stretchmap_core.report.overlays import overlays
from stretchmap_core.report.quantities import tables
from stretchmap_core.report.request_text import RequestText
from stretchmap_core.report.rounding import digits_apart, rounded
from stretchmap_core.spec.catalog import KINDS
from stretchmap_core.spec.kind import Kind
from stretchmap_core.spec.point_views import PointView
from stretchmap_core.spec.requests import BaseRequest
from stretchmap_core.spec.results import BaseResult
from stretchmap_core.spec.titles import models_title, points_title

_MOST_VALUES = 6
_MOST_CHARACTERS = 600


@dataclass(frozen=True)
class Report:
    """What is shown of one analysis."""

    request: BaseRequest
    result: BaseResult
    plots: Mapping[str, str]
    """Each picture's URL, by name."""
    versions: str
    names: Mapping[str, str]
    """What each model and dataset is called, by id."""
    date: datetime
    views: Sequence[PointView] = ()

    @property
    def kind(self) -> Kind:
        return KINDS[self.request.kind]

    @property
    def models(self) -> str:
        return models_title(self.request, self.names)

    @property
    def points(self) -> str:
        return points_title(self.request, self.names)

    @property
    def point_count(self) -> int | None:
        parts = [self.result, *(value[0] for _, value in self.result if isinstance(value, list) and value)]
        counts = (each.samples.requested for each in parts if hasattr(each, "samples"))
        return next(counts, getattr(self.result, "count", None))

    @cached_property
    def request_text(self) -> RequestText:
        return RequestText.of(self.request)


@dataclass(frozen=True)
class Comparison:
    baseline: Report
    other: Report
    cautions: Sequence[str]
    """Why a change may not be the model's."""


def embedded(picture: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(picture).decode()}"


def render_report(report: Report) -> str:
    return _DOCUMENTS.get_template("document.html").render(reports=[report], cautions=[])


def render_comparison(comparison: Comparison) -> str:
    both = [comparison.baseline, comparison.other]
    return _DOCUMENTS.get_template("document.html").render(reports=both, cautions=comparison.cautions)


def environment(*packages: str) -> Environment:
    """For this package's templates, and those in the `templates` folders of `packages`."""
    made = Environment(
        loader=ChoiceLoader([PackageLoader(package) for package in (*packages, "stretchmap_core.report")]),
        autoescape=True,
        undefined=StrictUndefined,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.filters.update(
        value=_value, prose=_prose, heading=_heading, explained=symbols.explained, digits_apart=digits_apart
    )
    made.globals.update(
        tables=tables, change=change, changes=Changes.between, overlays=overlays, NOTE=symbols.NOTE, KINDS=KINDS
    )
    return made


def _value(value: Any, digits: int = 4) -> str:
    match value:
        case None:
            return "–"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return rounded(value, digits)
        case list() | tuple():
            return _values(value)
    text = str(value)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"


def _values(values: Sequence[Any]) -> str:
    shape, inner = [], values
    while isinstance(inner, list | tuple) and inner:
        shape.append(len(inner))
        inner = inner[0]
    if len(shape) > 1:
        return f"{' × '.join(map(str, shape))} values"
    digits = digits_apart(values[:_MOST_VALUES], 3)
    listed = ", ".join(_value(each, digits) for each in values[:_MOST_VALUES])
    return f"{listed}, … ({len(values):,} values)" if len(values) > _MOST_VALUES else listed or "none"


def _prose(text: str) -> Markup:
    """For our own descriptions, never for a name from an upload: `code` is set as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def _heading(name: str) -> str:
    # A symbol such as G_J keeps its underscore, and a Greek letter its case.
    words = name.replace("_", " ") if name.islower() else name
    return words[:1].upper() + words[1:] if words[:1].isascii() else words


_DOCUMENTS = environment()
