"""The form for a new analysis. Every control follows from a field of some kind's request."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from stretchmap_core.spec.catalog import DEFAULT_KIND, KINDS
from stretchmap_core.spec.markers import Label, NamesModel, alternatives, inner_schemas, is_list, marked, marker
from stretchmap_core.spec.notations import choices, notation, written
from stretchmap_core.spec.points import DatasetPoints, Grid, Normal, Slice, ValuePoints
from stretchmap_core.spec.requests import DELIVERY_FIELDS, SpectraRequest

# The page's script fills these lists from the chosen model or dataset.
_TENSORS = ("input", "output", "baseline_input", "baseline_output", "metric.std", "metric.log_var")
_PARTS = ("labels", "groups", "rows.array")
_DATA, _MAP, _WORK = GROUPS = ("Preparing the data", "The part of the model", "The computation")
_COMMON = ("input", "output", "labels", "groups")
# A path that starts with `rows.` is for the dataset, wherever the source of the points keeps that.
_WITH_DATA = ("dataset", "slice", "grid")


@dataclass(frozen=True)
class Control:
    name: str
    """Its field's dotted path in the request."""
    label: str
    meaning: str
    type: str
    """How the page's script reads what is typed."""
    hint: str
    options: tuple[tuple[str, str], ...]
    """For a list to choose from: each value and its text. The empty value leaves the field out."""
    group: str = ""
    """Its heading under "More options". The common controls have none, and stand above that."""
    is_required: bool = False
    sources: Sequence[str] = ()
    """The only sources of points that it is for."""
    kinds: tuple[str, ...] = ()


@dataclass(frozen=True)
class ModelBox:
    """A place to drop the model, or the models, of one field."""

    name: str
    is_list: bool
    or_values: bool
    is_required: bool
    kinds: tuple[str, ...] = ()


Part = TypeVar("Part", Control, ModelBox)


def _control(name: str, field: FieldInfo) -> Control:
    label, type = marker(field, Label) or Label(name.rpartition(".")[2]), str(notation(field))
    example = next(iter(field.examples or ()), None)
    hint = "" if example is None else f"such as {_typed(example)}"
    if not field.is_required() and field.default is not None:
        hint = _typed(field.default)
    if name == "rows.columns":
        type, hint = "columns", "all columns of numbers"
    elif type == "json":
        type = {1: "integers", 2: "rows", 3: "pairs"}.get(_depth(example), "json")
    options = {}
    if name in _TENSORS or name in _PARTS:
        options = {"": "none" if name in ("labels", "groups") or name.startswith("metric") else "automatic"}
        type = "tensor" if name in _TENSORS else "part"
    elif type == "switch":
        default = {None: "automatic", True: "yes", False: "no"}[field.default]
        options = {"": default} | {value: text for value, text in (("true", "yes"), ("false", "no")) if text != default}
    elif type == "choice":
        options = {"": field.default or "automatic"} | {each: each for each in choices(field) if each != field.default}
    meaning = " ".join((field.description or "").split())
    return Control(name, label.text, meaning, type, hint, tuple(options.items()), is_required=field.is_required())


def _depth(value: object) -> int:
    return 1 + _depth(value[0]) if isinstance(value, list) and value else 0


def _typed(value: object) -> str:
    if not isinstance(value, list | tuple):
        return written(value)
    if _depth(value) == 3:
        return "; ".join(" to ".join(map(_typed, pair)) for pair in value)
    return ("; " if _depth(value) == 2 else ", ").join(map(_typed, value))


def _of_points() -> Iterator[Control]:
    rows = DatasetPoints.model_fields
    for name in ("array", "columns", "limit"):
        yield replace(_control(f"rows.{name}", rows[name]), sources=_WITH_DATA, group=_DATA * (name == "limit"))
    yield replace(_control("points.at", rows["at"]), group=_DATA, sources=(*_WITH_DATA, "normal", "values"))
    yield replace(_control("points.values", ValuePoints.model_fields["values"]), sources=("values",))
    own: dict[str, type[BaseModel]] = {"normal": Normal, "grid": Grid, "slice": Slice}
    for source, schema in own.items():
        for name, field in schema.model_fields.items():
            if name not in rows:
                yield replace(_control(f"points.{source}.{name}", field), sources=(source,))


def _controls(kind: str) -> Iterator[Control]:
    fields = KINDS[kind].request.model_fields
    for name, field in fields.items():
        sections = inner_schemas(field)
        if name == "points":
            yield from _of_points()
        elif (
            name == "kind"
            or name in marked(KINDS[kind].request, NamesModel)
            or (name == "preprocess" and "points" not in fields)
        ):
            continue
        elif len(sections) == 1 and sections == alternatives(field.annotation):
            for inner, own in sections[0].model_fields.items():
                yield replace(_control(f"{name}.{inner}", own), group=_DATA if name == "preprocess" else _MAP)
        else:
            # The default kind is for a first look, so all that is its own is under "More options".
            usual = SpectraRequest.model_fields.get(name)
            is_shared = usual is not None and (field.default is not None or field.description == usual.description)
            is_shared |= kind == DEFAULT_KIND
            group = _MAP if name in ("input_shape", "pool", "normalize", "depth") else _WORK
            yield replace(_control(name, field), group=group * (is_shared and name not in _COMMON))


def _boxes(kind: str) -> Iterator[ModelBox]:
    for name, field in KINDS[kind].request.model_fields.items():
        if how := marker(field, NamesModel):
            yield ModelBox(name, is_list(field), how.or_values, field.is_required())


def _merged(of_kind: Callable[[str], Iterator[Part]]) -> list[Part]:
    """What several kinds have in the same form is on the page once."""
    kinds: dict[Part, list[str]] = {}
    for kind in KINDS:
        for each in of_kind(kind):
            kinds.setdefault(each, []).append(kind)
    merged = [replace(each, kinds=tuple(names)) for each, names in kinds.items()]
    return sorted(merged, key=lambda each: each.name in DELIVERY_FIELDS)


CONTROLS, BOXES = _merged(_controls), _merged(_boxes)
TAKES_POINTS = {
    name: field.is_required() for name, kind in KINDS.items() if (field := kind.request.model_fields.get("points"))
}
"""The kinds that take points, and whether each needs them."""
PAIRED_KIND = next(name for name, kind in KINDS.items() if {"model", "baseline"} <= kind.request.model_fields.keys())
"""The kind that a comparison of two models offers."""
