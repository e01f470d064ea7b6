"""Notes that a schema puts on its fields, as in `Annotated[int, StatisticsOnly()]`, and the ways to read them.

They let a kind say all that is special about a field where it declares the field. None of them shows in OpenAPI.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

Marker = TypeVar("Marker")


@dataclass(frozen=True)
class NamesModel:
    """The field holds the id of an uploaded model, or a list of them. Users give a file or a module in its place."""

    or_values: bool = False
    """The field may hold numbers instead, so a model is written `{"model": id}`."""
    in_order: bool = False
    """The order of the list matters, so numbered files that were sorted as text (1, 10, 2) are refused."""


@dataclass(frozen=True)
class StatisticsOnly:
    """The field changes no per-point value, so analyses that differ in nothing else share their per-point work."""


@dataclass(frozen=True)
class MayDiffer:
    """A baseline may have another value for this field of the request. Without the marker, it must have the same."""


class DependsOn:
    """Fields of the request that a baseline must share after all, where a rule reads this field of the result.

    On a field of the request, they must be shared whenever that field has a value.
    """

    def __init__(self, *fields: str) -> None:
        self.fields = fields


@dataclass(frozen=True)
class AnyMethod:
    """The methods `exact` and `top_k` both find this number, so it can be compared between them."""


@dataclass(frozen=True)
class ByDifference:
    """The number has a sign, or is a logarithm or a share. So its change is shown as a difference, not in percent."""


@dataclass(frozen=True)
class PairsBy:
    """In a list's entry: a comparison sets the entry beside the one that has the same value of this field."""


@dataclass(frozen=True)
class ListsPoints:
    """The list names the points that matter most, each by its `index`. A report shows their inputs with them."""


class Long:
    """The list can be too long to parse whenever an analysis is listed, so it is abridged.

    In a request, `stand_in` is the least value that is valid in its place. In a result, it is left empty.
    """

    def __init__(self, stand_in: list[Any] | None = None) -> None:
        self.stand_in = stand_in or []


@dataclass(frozen=True)
class Flag:
    """How the command line shows the field, where what follows from its name, type and docstring will not do."""

    metavar: str | None = None
    help: str | None = None
    name: str | None = None
    any_case: bool = False


@dataclass(frozen=True)
class Label:
    """What reports and the web form call the field, where its own name is not what people call it."""

    text: str


@dataclass(frozen=True)
class Meaning:
    """What a number means to someone who has never heard of it. A failed rule says "This is ...", and a policy too."""

    text: str


def marker(field: FieldInfo, wanted: type[Marker]) -> Marker | None:
    """The field's first marker of this type, if it has one."""
    return next(markers(field, wanted), None)


def markers(field: FieldInfo, wanted: type[Marker]) -> Iterator[Marker]:
    """The markers of this type on the field itself, then those on its alternatives and entries."""
    return (each for each in (*field.metadata, *parts(field.annotation)) if isinstance(each, wanted))


@cache
def marked(schema: type[BaseModel], wanted: type[Marker]) -> dict[str, Marker]:
    """The marker of each field that has one of this type, by the field's name."""
    return {name: found for name, field in schema.model_fields.items() if (found := marker(field, wanted))}


def parts(annotation: Any) -> Iterator[Any]:
    """The annotation and all that is written inside its brackets, at any depth."""
    yield annotation
    for inner in get_args(annotation):
        yield from parts(inner)


def inner_schemas(field: FieldInfo) -> list[type[BaseModel]]:
    """The schemas that the field's value, or an entry of it, may have."""
    types = (each for each in parts(field.annotation) if get_origin(each) is None and isinstance(each, type))
    return [each for each in types if issubclass(each, BaseModel)]


def alternatives(*annotations: Any) -> list[Any]:
    """The types that a value may have, apart from None: `Annotated[int, ...] | str | None` gives int and str."""
    found = []
    for each in annotations:
        if get_origin(each) is Annotated:
            found += alternatives(get_args(each)[0])
        elif get_origin(each) in (Union, UnionType):
            found += alternatives(*get_args(each))
        elif each not in (NoneType, ...):
            found.append(each)
    return found


def is_list(field: FieldInfo) -> bool:
    return all(get_origin(each) is list for each in alternatives(field.annotation))
