"""What every kind's command does: check, upload, wait, print and judge."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from stretchmap.cli.connecting import Where, connected
from stretchmap.cli.display.progress import progress_display
from stretchmap.cli.display.summary import print_summary
from stretchmap.cli.display.terminal import note, print_json
from stretchmap.cli.flags import Flags, TableFlag, flag
from stretchmap.cli.gating.gate import Gate, GateFlags, gating
from stretchmap.cli.outputs import check_spared, make_folder, save_artifacts, save_table
from stretchmap.client import Analysis, Client
from stretchmap.client.files import StrPath
from stretchmap.client.outcomes import raise_unless_succeeded
from stretchmap.client.running import check, finish, start
from stretchmap.judging.rules import check_succeeded
from stretchmap_core.spec.catalog import KINDS
from stretchmap_core.spec.drafts import Draft
from stretchmap_core.spec.errors import StretchmapError
from stretchmap_core.spec.point_tables import table_format


class RunFlags(Flags):
    as_json: Annotated[bool, typer.Option("--json", help="Print the analysis as JSON, and nothing else.")] = False
    artifacts: Annotated[Path | None, flag("DIR", "Save the report, plots and arrays into this folder.")] = None
    table: TableFlag = None
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", min=0, help="Give up after waiting this long for a result.")
    ] = None


def run(
    make_draft: Callable[[], Draft], where: Where, gate_flags: GateFlags, flags: RunFlags, *inputs: StrPath | None
) -> None:
    """The draft is made in here, so that the gate's files also report a mistake in a flag. They spare `inputs`."""
    with gating(gate_flags, inputs) as gate:
        draft = make_draft()
        # Starting a service takes seconds, and an analysis may take hours: whatever can be refused now, is.
        check(draft)
        if draft.options.get("webhook") is not None and where.server is None:
            raise StretchmapError(
                "invalid_request", "--webhook needs --server: a private service ends before it could deliver one."
            )
        if gate:
            _check_gate(gate, draft, where)
        if flags.artifacts is not None:
            make_folder(flags.artifacts)
        if flags.table is not None:
            table_format(flags.table)
            check_spared(flags.table.parent, [flags.table.name], inputs, "--table")

        with connected(where) as client:

            def analysed(draft: Draft, what: str) -> Analysis:
                return analyse(client, draft, what, timeout=flags.timeout, private=where.server is None)

            baseline = gate.baseline if gate else None
            if isinstance(baseline, str):
                baseline = client.get_analysis(baseline)
            elif isinstance(baseline, Path):
                baseline = analysed(_of_baseline(draft, baseline), "the baseline")
            if baseline is not None:
                _raise_unless_usable(baseline)

            analysis = analysed(draft, "the model")
            if flags.as_json:
                print_json(analysis.document)
            raise_unless_succeeded(analysis)
            if not flags.as_json:
                print_summary(analysis, title_of(draft))
            if flags.artifacts is not None:
                check_spared(flags.artifacts, (artifact.name for artifact in analysis.artifacts), inputs)
                save_artifacts(client, analysis.id, flags.artifacts)
            if flags.table is not None:
                save_table(client, analysis.id, flags.table)
        if gate:
            gate.decide(analysis, baseline, title_of(draft), stderr=flags.as_json)


def analyse(client: Client, draft: Draft, what: str, *, timeout: float | None, private: bool) -> Analysis:
    """Carry out a draft with a progress bar, and return the analysis in whatever state it ends."""
    with progress_display(KINDS[draft.kind].unit) as display:
        display.stage(f"Preparing {what}")
        submitted = start(client, draft, display.uploaded)
        try:
            display.stage(f"Analysing {what}")
            return finish(client, submitted, timeout, display.advance)
        except KeyboardInterrupt:
            note(f"Interrupted. {_leave(client, submitted, private)}")
            raise
        except TimeoutError:
            raise StretchmapError(
                "timed_out", f"No result within the --timeout of {timeout:g} s. {_leave(client, submitted, private)}"
            ) from None


def title_of(draft: Draft) -> str:
    def name(end: object) -> str:
        return end.name or str(end) if isinstance(end, Path) else "a matrix"

    names = [name(model) for model in draft.models]
    models = " and ".join(names) if "model" in draft.options else f"From {names[0]} to {names[-1]}"
    return models + ("" if draft.data is None else f" on {name(draft.data)}")


def _check_gate(gate: Gate, draft: Draft, where: Where) -> None:
    if draft.uses_default_points:
        raise StretchmapError(
            "invalid_request",
            "--policy needs points that you chose, since a network may behave very differently on real data than on "
            "random points. Give DATA, or ask for random points with --normal N.",
        )
    gate.check_paths(draft.kind)
    if isinstance(gate.baseline, str):
        where.check_stored()
    elif isinstance(gate.baseline, Path):
        check(_of_baseline(draft, gate.baseline))


def _of_baseline(draft: Draft, model: Path) -> Draft:
    if "model" not in draft.options:
        raise StretchmapError(
            "invalid_request", "This analysis has no one model, so its --baseline must be an id or a saved report."
        )
    # The webhook's receiver expects to hear of one analysis.
    return replace(draft, options={**draft.options, "model": model, "webhook": None})


def _raise_unless_usable(baseline: Analysis) -> None:
    if baseline.error is None:
        check_succeeded(baseline.document, "baseline")
    try:
        raise_unless_succeeded(baseline)
    except StretchmapError as error:
        raise StretchmapError(error.code, f"The baseline has no result. {error.detail}", status=error.status) from None


def _leave(client: Client, analysis: Analysis, private: bool) -> str:
    if not private:
        # Others may have submitted the same request, so it is not ours to cancel.
        return f"The analysis goes on at {client.url}/v1/analyses/{analysis.id}; the same command picks it up again."
    # Left unfinished in a --data-dir, it would start again and hold up the next audit there.
    try:
        client.cancel(analysis.id)
    except StretchmapError as error:
        return f"The analysis could not be canceled: {error.detail}"
    return "The analysis was canceled."
