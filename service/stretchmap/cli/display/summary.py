"""An analysis of any kind for a person, who may never have heard of a Lyapunov exponent."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

from rich.table import Table

from stretchmap.cli.display.terminal import Section, estimate, grid, measured, print_sections, printable
from stretchmap.client import Analysis
from stretchmap.judging.metrics import Document, read
from stretchmap_core.spec.catalog import KINDS, kind_title
from stretchmap_core.spec.errors import StretchmapError
from stretchmap_core.spec.groups import group_name
from stretchmap_core.spec.kind import Measure
from stretchmap_core.spec.progress import how_far
from stretchmap_core.spec.results import SampleCounts

Row: TypeAlias = tuple[str, ...]

_MOST_ROWS, _MOST_ENTRIES = 50, 4


def print_summary(analysis: Analysis, title: str) -> None:
    document = analysis.document
    result = document.get("result") or {}
    print_sections(
        (f"{kind_title(analysis.kind)}: {title}", grid(*_subject(analysis, result))),
        ("In short", grid(*((finding,) for finding in result.get("findings", [])))),
        *(_numbers(analysis, document) if result else ()),
        ("Checks", grid(*_checks(result))),
        ("Warnings", grid(*((warning["code"], warning["message"]) for warning in result.get("warnings", [])))),
    )


def _subject(analysis: Analysis, result: Document) -> Iterator[tuple[str, str]]:
    if map := result.get("map"):
        served = f", pooled ({map.get('pool')})" * bool(map.get("pool")) + ", normalised" * bool(map.get("normalize"))
        ends = f"{map['input']} ({map['input_dim']:,} values) -> {map['output']}{served} ({map['output_dim']:,})"
        yield "Map", f"{ends}, depth {map['depth']}" + (f", {map['steps']:,} steps" if map.get("steps") else "")
    if isinstance(samples := getattr(analysis.result, "samples", None), SampleCounts):
        points = f"{samples.analysed:,} of {samples.requested:,} analysed"
        if samples.non_finite:
            points += f", {samples.non_finite:,} left out as not finite"
        if samples.zero_jacobian:
            points += f", {samples.zero_jacobian:,} where the output does not move"
        if samples.kinks:
            points += f", {samples.kinks:,} exactly on a kink"
        yield "Points", points
    if map:
        yield "Method", f"{map['method']}, {map['precision']}, {map['device']}"
    if analysis.status != "succeeded":
        unit = KINDS[analysis.kind].unit if analysis.kind in KINDS else "points"
        yield "Status", f"{analysis.status}, {how_far(analysis.progress, unit)}"
    if analysis.error:
        yield "Error", f"{analysis.error.code}: {analysis.error.detail}"
    yield "Analysis", analysis.id + (", from the cache" if analysis.cached else "")


def measure_rows(analysis: Analysis) -> list[Row]:
    """The name, value and meaning of each single number that the kind declares."""
    kind = KINDS.get(analysis.kind)
    is_typed = kind and isinstance(analysis.request, kind.request) and isinstance(analysis.result, kind.result)
    if not (kind and kind.measures and is_typed):
        return []
    return list(_measures(analysis.document, kind.measures(analysis.request, analysis.result)))


def listed_rows(analysis: Analysis) -> tuple[str, Row, list[Row]]:
    """The title, header and rows of the list that the kind declares. There are no rows if it has none."""
    kind = KINDS.get(analysis.kind)
    return _table(analysis.document, kind.table.field, kind.table.columns) if kind and kind.table else ("", (), [])


def _numbers(analysis: Analysis, document: Document) -> Iterator[Section]:
    """What the kind declares, or else the values at the top of the result."""
    title, header, listed = listed_rows(analysis)
    if rows := measure_rows(analysis):
        table = Table(box=None, pad_edge=False, header_style="dim")
        table.add_column(no_wrap=True)
        table.add_column("value ± std. error", no_wrap=True, style="bold")
        table.add_column("meaning", overflow="fold")
        for row in rows:
            table.add_row(*map(printable, row))
        yield "Measures", table
    elif not listed:
        plain = {name: value for name, value in document["result"].items() if isinstance(value, str | int | float)}
        yield "Measures", grid(*((name.replace("_", " ").capitalize(), _cell(value)) for name, value in plain.items()))
    yield title, grid(*listed, header=header)


def _measures(document: Document, measures: Iterable[Measure]) -> Iterator[Row]:
    analysed = document["result"].get("samples", {}).get("analysed", 0)
    for measure in measures:
        if measure.text is not None:
            yield measure.name, measure.text, measure.meaning
            continue
        reading = read(document, measure.path)
        meaning = measure.why_null if reading.value is None else measure.meaning
        if reading.heavy_tail:
            meaning += " (a few points dominate it)"
        if reading.count is not None and reading.count < analysed:
            meaning += f" (only {reading.count:,} of the points have one)"
        yield measure.name, measured(reading), meaning


def _table(document: Document, field: str, columns: Mapping[str, str]) -> tuple[str, Row, list[Row]]:
    entries = document["result"].get(field) or []
    # A dataset may have no ids or labels.
    columns = {name: path for name, path in columns.items() if any(each.get(path, 0) is not None for each in entries)}

    def cell(at: int, path: str) -> str:
        if (field, path) == ("groups", "value"):
            return group_name(entries[at]["value"])
        try:
            return measured(read(document, f"{field}.{at}.{path}"))
        except StretchmapError:
            # It is no number, or another release's result lacks it.
            value = entries[at]
            for step in path.split("."):
                value = value.get(step) if isinstance(value, dict) else None
            if isinstance(value, list):
                return ", ".join(map(_cell, value[:_MOST_ENTRIES])) + ", ..." * (len(value) > _MOST_ENTRIES)
            return _cell(value if isinstance(value, str | bool) else None)

    rows = [(str(at), *(cell(at, path) for path in columns.values())) for at in range(min(len(entries), _MOST_ROWS))]
    more = f" (the first {_MOST_ROWS} of {len(entries):,}; --json has all)" if len(entries) > _MOST_ROWS else ""
    return field.replace("_", " ").capitalize() + more, ("", *columns), rows


def _cell(value: str | float | None) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return value if isinstance(value, str) else estimate(value, None)


def _checks(result: Document) -> Iterator[tuple[str, str, str]]:
    for name, check in (result.get("checks") or {}).items():
        if check is None:
            continue
        error, tolerance = check.get("error"), check.get("tolerance")
        measured = "" if error is None else f" Error {error:.1e}"
        if measured:
            measured += "." if tolerance is None else f", allowed {tolerance:.1e}."
        yield name.replace("_", " ").capitalize(), check["status"], check["detail"] + measured
