"""How an analysis and its plots show themselves at a Python prompt and in a notebook."""

import textwrap
from functools import cache

from jinja2 import Template
from markupsafe import Markup

from stretchmap_core.report.html import embedded, environment
from stretchmap_core.spec.catalog import KINDS
from stretchmap_core.spec.requests import BaseRequest
from stretchmap_core.spec.results import BaseResult, MapResult

_WIDTH = 100
_MOST_FINDINGS = 12
_IMAGE = Markup('<img alt="Plot: {}" src="{}" style="zoom: .65; max-width: 100%; margin: 0 1em 1em 0">')


class Png(bytes):
    """The bytes of a plot. A notebook shows the picture."""

    def __repr__(self) -> str:
        return f"<PNG plot, {len(self):,} bytes>"

    def _repr_png_(self) -> bytes:
        return bytes(self)


class Plots(dict[str, Png]):
    """Plots by their file names. A notebook shows them all."""

    def _repr_html_(self) -> str:
        return "".join(_IMAGE.format(name, embedded(picture)) for name, picture in self.items())


def as_text(request: BaseRequest, result: BaseResult) -> str:
    """The heading, the findings, the checks and every warning, in lines that fit a terminal."""
    paragraphs = [f"- {finding}" for finding in _findings(result)]
    if checks := ", ".join(f"{name} {status}" for name, status in _checks(result).items()):
        paragraphs.append(f"Checks: {checks}.")
    paragraphs += [f"Warning {warning.code}: {warning.message}" for warning in result.warnings]
    # A name from a model or a table may hold a terminal's control codes.
    printable = ("".join(each if each.isprintable() else " " for each in text) for text in paragraphs)
    lines = (textwrap.fill(text, _WIDTH, subsequent_indent="  ", break_on_hyphens=False) for text in printable)
    return "\n".join([_heading(request, result), *lines])


def as_html(request: BaseRequest, result: BaseResult) -> str:
    """The same as a fragment of a page, with all the numbers folded away under it. No plot is drawn."""
    heading, findings, checks = _heading(request, result), _findings(result), _checks(result)
    return _template().render(heading=heading, findings=findings, checks=checks, result=result)


def _heading(request: BaseRequest, result: BaseResult) -> str:
    title = KINDS[request.kind].title
    if not isinstance(result, MapResult):
        return title
    used = result.map
    served = f", pooled ({used.pool})" * bool(used.pool) + ", normalised" * used.normalize
    return (
        f"{title} of the map from {used.input!r} ({used.input_dim:,} values) to {used.output!r}{served} "
        f"({used.output_dim:,}), depth {used.depth:,}"
    )


def _findings(result: BaseResult) -> list[str]:
    shown, rest = result.findings[:_MOST_FINDINGS], result.findings[_MOST_FINDINGS:]
    return [*shown, f"… and {len(rest):,} more in result.findings."] if rest else shown


def _checks(result: BaseResult) -> dict[str, str]:
    return {name: check.status for name, check in getattr(result, "checks", ()) if check is not None}


@cache
def _template() -> Template:
    return environment().get_template("notebook.html")
