"""Finds the kinds of analysis, and joins their schemas into one request type and one result type."""

import pkgutil
from functools import reduce
from importlib import import_module
from operator import or_
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from pydantic import BeforeValidator, Field, TypeAdapter

from stretchmap_core.spec.errors import StretchmapError
from stretchmap_core.spec.kind import Kind
from stretchmap_core.spec.points import PointsSpec
from stretchmap_core.spec.requests import BaseRequest
from stretchmap_core.spec.results import BaseResult

DEFAULT_KIND = "geometry"
KINDS_PACKAGE = "stretchmap_core.kinds"


def _declared(folder: str) -> Kind:
    kind: Kind = import_module(f"{KINDS_PACKAGE}.{folder}.spec").KIND
    if kind.name != folder:
        raise ImportError(f"The request in kinds/{folder}/spec.py must have {folder!r} as its `kind`.")
    return kind


_FOLDERS = [each.name for each in pkgutil.iter_modules(import_module(KINDS_PACKAGE).__path__) if each.ispkg]
# By name: the default kind, then the others in alphabetical order.
KINDS = {name: _declared(name) for name in sorted(_FOLDERS, key=lambda name: (name != DEFAULT_KIND, name))}
REQUEST_TYPES = {name: kind.request for name, kind in KINDS.items()}
RESULT_TYPES = {name: kind.result for name, kind in KINDS.items()}


def _with_kind(request: Any) -> Any:
    return {"kind": DEFAULT_KIND, **request} if isinstance(request, dict) else request


# A type checker cannot know the members of the two unions, so it is given what they have in common.
if TYPE_CHECKING:
    AnalysisRequest: TypeAlias = BaseRequest
    AnalysisResult: TypeAlias = BaseResult
else:
    AnalysisRequest = Annotated[
        reduce(or_, REQUEST_TYPES.values()), Field(discriminator="kind"), BeforeValidator(_with_kind)
    ]
    # A result does not name its kind. Parse it with the type that its request's kind declares, never with this.
    AnalysisResult = reduce(or_, RESULT_TYPES.values())

REQUESTS: TypeAdapter[AnalysisRequest] = TypeAdapter(AnalysisRequest)


def kind_named(name: str) -> Kind:
    """For a name that a user gave."""
    if name not in KINDS:
        raise StretchmapError("invalid_request", f"There is no kind {name!r}. Use one of: {', '.join(KINDS)}.")
    return KINDS[name]


def kind_title(name: str) -> str:
    """What people call a kind, which may be one that only a newer service has."""
    return KINDS[name].title if name in KINDS else name


def points_of(request: BaseRequest) -> PointsSpec | None:
    points: PointsSpec | None = getattr(request, "points", None)
    return points
