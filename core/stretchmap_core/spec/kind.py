"""What a kind of analysis declares about itself. docs/extending.md works through an example."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from stretchmap_core.spec.requests import BaseRequest
from stretchmap_core.spec.results import BaseResult


@dataclass(frozen=True)
class Table:
    """A list in the result, shown in the terminal with one row for each entry."""

    field: str
    columns: Mapping[str, str]
    """By heading, the dotted path of each column's value inside an entry."""


@dataclass(frozen=True)
class Measure:
    """One number of the result, shown in the terminal with its standard error and its meaning."""

    name: str
    path: str
    """Its dotted path, as a policy names it."""
    meaning: str
    why_null: str = "it has no value here"
    """Shown in place of the meaning when the number is null."""
    text: str | None = None
    """Shown in place of the number."""


Role: TypeAlias = Literal["classifier", "embedder", "regressor", "decoder", "dynamics"]
ANY_GROUP = r"(groups\.\d+\.)?"
"""Put before a guard's `paths`, it guards the number in each group too."""


@dataclass(frozen=True)
class Guard:
    """Numbers of the result that `stretchmap policy init` writes rules for."""

    paths: str
    """A regular expression for their dotted paths. The last entry of a list in the result is also at -1."""
    scale: Literal["ratio", "log", "near_zero", "share", "points", "count"]
    """How far one may move, given a policy's `--allow`. A `ratio` may move by that share of itself, a `log` as an
    exponent then would, and one `near_zero` by that share plus rounding. A `share` from 0 to 1 may move by a tenth of
    it, and a number of `points` may rise by as large a share of all points. A `count` may not rise."""
    lower: bool = True
    upper: bool = True
    """Whether a rise is limited, as `lower` is for a fall. Leave the side free on which the model gets better."""
    why: str = ""
    """What a failure would mean, for the rule's comment."""
    slack: float = 1
    """Multiplies `--allow`, for a number that differs more, or less, between sound models."""
    roles: Sequence[Role] = ()
    """The only models that it is for, as the kind's `role` tells them apart."""
    only_if: Callable[[Mapping[str, Any]], bool] = lambda result: True
    """Takes the good result's JSON, and tells whether the number means enough there to be limited."""
    needs_labels: bool = False
    """It shows a broken classifier, so a policy warns if the result lacks it."""


@dataclass(frozen=True, kw_only=True)
class Kind:
    """The `KIND` of a `kinds/NAME/spec.py`. What concerns a single field is a marker on that field instead."""

    request: type[BaseRequest]
    """Its field `kind` has the folder's name as its only value."""
    result: type[BaseResult]
    question: str
    """What it answers, in one sentence for someone who has never heard of it. The form and the report show it."""
    help: str
    """The help of its command. The list of commands shows the first line."""
    command: str | None = None
    """By default the name, with hyphens."""
    unit: str = "points"
    """What its progress counts."""
    plots: Mapping[str, str] = field(default_factory=dict)
    """The caption of each plot that it may draw, by file name, in the report's order. It says how to read the plot."""
    overlays: Sequence[str] = ()
    """The dotted paths of the numbers that a comparison draws for both analyses in one plot. Each names a list of
    numbers, a summary's mean, or with `*` a number in each entry of a list. Paths joined by `|` share one plot."""
    measures: Callable[[Any, Any], Iterable[Measure]] | None = None
    """Takes the request and the result. With neither this nor a table, the terminal lists the result's own values."""
    table: Table | None = None
    guards: Sequence[Guard] = ()
    role: Callable[[Mapping[str, Any]], Role] | None = None
    """Takes a result's JSON, and tells what the model is, if guards depend on that."""
    subject: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None
    """Takes a result's JSON, and names what a baseline's must have in common with it, beyond the map's dimensions."""

    @property
    def name(self) -> str:
        return str(self.request.model_fields["kind"].default)

    @property
    def command_name(self) -> str:
        return self.command or self.name.replace("_", "-")

    @property
    def title(self) -> str:
        """What pages, reports and summaries call it: its command, as words."""
        return self.command_name.replace("-", " ").capitalize()


# For a kind whose result lists the geometry of several maps, such as one for each layer.
VARIANT_COLUMNS = {
    "largest stretch": "spectrum.sigma_max.mean",
    "anisotropy Γ": "spectrum.anisotropy.mean",
    "exponent λ": "ftle.exponent.mean",
    "relative loss": "flatness.relative_loss",
}


VARIANT_CAPTION = (
    "Left: the exponent λ, with a band that holds 90% of the points. Above the dashed line, a small change of the "
    "input grows. Middle: how much the sensitivity differs between points. Right: how far the largest stretch s₁ "
    "stands out, where 1 means that none does."
)
GROUPS_CAPTION = (
    "One row for each group. The pale bar holds 90% of its points, and the dot is their mean. Groups whose short dark "
    "lines do not overlap differ by more than chance."
)


def variant_overlays(field: str) -> list[str]:
    """The overlays for the maps in the result's list `field`."""
    return [f"{field}.*.ftle.exponent.mean", f"{field}.*.spectrum.anisotropy.mean"]


def accuracy_guard(paths: str, roles: Sequence[Role] = ()) -> Guard:
    why = "A fall means wrong classes, which the geometry alone cannot show."
    return Guard(paths, "share", upper=False, why=why, roles=roles, needs_labels=True)


def left_out_guards(prefix: str = "") -> list[Guard]:
    """The guards on the points that statistics leave out. `prefix` is the pattern of the path to `samples`."""
    why = "Other numbers leave such points out."
    return [
        Guard(rf"{prefix}samples\.non_finite", "count", why=why),
        Guard(rf"{prefix}samples\.zero_jacobian", "points", why=why),
    ]


def variant_guards(field: str) -> list[Guard]:
    """The guards for each map in the result's list `field`."""
    return [
        *left_out_guards(rf"{field}\.\d+\."),
        Guard(rf"{field}\.\d+\.spectrum\.sigma_max\.mean", "ratio"),
        Guard(rf"{field}\.\d+\.spectrum\.anisotropy\.mean", "ratio", lower=False),
    ]
