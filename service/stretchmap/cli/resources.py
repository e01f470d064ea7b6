"""The commands that list, show, cancel, delete and download what a service keeps."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

import typer

from stretchmap.cli.connecting import Where, connected_to_stored
from stretchmap.cli.display.summary import print_summary
from stretchmap.cli.display.terminal import note, print_json, printable
from stretchmap.cli.flags import TableFlag, flag
from stretchmap.cli.gating.references import is_id, read_report
from stretchmap.cli.inspect import print_dataset, print_model
from stretchmap.cli.outputs import save_artifacts, save_table
from stretchmap.client import Analysis, Client, Dataset, Model
from stretchmap.judging.rules import check_succeeded
from stretchmap.schemas.resources import AnalysisStatus
from stretchmap_core.spec.catalog import kind_title
from stretchmap_core.spec.errors import StretchmapError
from stretchmap_core.spec.titles import upload_title

_Resource = Analysis | Model | Dataset
_Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]
_AnalysisId = Annotated[str, typer.Argument(metavar="ID", help="The analysis's id.")]


def list_(
    collection: Annotated[Literal["analyses", "models", "datasets"], typer.Argument(help="What to list.")] = "analyses",
    *,
    where: Where,
    as_json: _Json = False,
    status: Annotated[AnalysisStatus | None, flag(None, "List only the analyses with this status.")] = None,
    limit: Annotated[int, typer.Option(metavar="N", min=0, help="The most to list; 0 lists all.")] = 50,
) -> None:
    """List analyses, models or datasets, newest first."""
    if status and collection != "analyses":
        raise StretchmapError("invalid_request", f"--status chooses among analyses. Drop it to list {collection}.")
    with connected_to_stored(where) as client:
        lists: dict[str, Iterator[_Resource]] = {
            "analyses": client.list_analyses(status=status),
            "models": client.list_models(),
            "datasets": client.list_datasets(),
        }
        found = list(islice(lists[collection], limit + 1 if limit else None))
    shown = found[: limit or None]
    if as_json:
        print_json([resource.document for resource in shown])
    else:
        # Plain lines: a table would fold the ids, which are there to be copied.
        for resource in shown:
            print(
                printable(
                    f"{resource.id}  {resource.created_at:%Y-%m-%d %H:%M}  {resource.status:<9}  {_name(resource)}"
                )
            )
    if len(found) > len(shown):
        note(f"There are more than these {limit}. --limit 0 lists all.")
    elif not found:
        note(f"There are no {status + ' ' if status else ''}{collection}.")


def show(
    id: Annotated[str, typer.Argument(metavar="ID", help="An analysis, model or dataset, or a saved report.")],
    *,
    where: Where,
    as_json: _Json = False,
) -> None:
    """Show an analysis, a model or a dataset."""
    if is_id(id):
        with connected_to_stored(where) as client:
            resource = _find(client, id)[0]
    else:
        resource = read_report(Path(id))
    if as_json:
        print_json(resource.document)
    elif isinstance(resource, Analysis):
        print_summary(resource, resource.title)
    elif isinstance(resource, Model):
        print_model(resource, _name(resource))
    else:
        print_dataset(resource, _name(resource))


def cancel(id: _AnalysisId, *, where: Where) -> None:
    """Stop an analysis, for everyone who submitted it."""
    with connected_to_stored(where) as client:
        client.cancel(id)
    note(f"Canceled analysis {id}.")


def delete(
    ids: Annotated[list[str], typer.Argument(metavar="ID...", help="Finished analyses, models or datasets.")],
    *,
    where: Where,
) -> None:
    """Delete analyses, models or datasets."""
    with connected_to_stored(where) as client:
        deleting = {Analysis: client.delete_analysis, Model: client.delete_model, Dataset: client.delete_dataset}
        # All are found first, so that a mistyped id deletes nothing.
        for resource in [resource for id in dict.fromkeys(ids) for resource in _find(client, id)]:
            deleting[type(resource)](resource.id)
            note(f"Deleted {type(resource).__name__.lower()} {resource.id}.")


def download(
    id: _AnalysisId,
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="Default: every artifact.")] = None,
    *,
    where: Where,
    artifacts: Annotated[Path, flag("DIR", "The folder to save them in.")] = Path(),
    table: TableFlag = None,
) -> None:
    """Save an analysis's report, plots and arrays, or with --table its per-point table."""
    with connected_to_stored(where) as client:
        check_succeeded(client.get_analysis(id).document, "analysis")
        if table is not None:
            save_table(client, id, table)
        if names or table is None:
            save_artifacts(client, id, artifacts, names or ())


def _find(client: Client, id: str) -> Sequence[_Resource]:
    """A file that was sent as a model and as a dataset has the same id as both. The one that is valid comes first."""
    found: list[_Resource] = []
    for get in (client.get_analysis, client.get_model, client.get_dataset):
        try:
            found.append(get(id))
        except StretchmapError as error:
            if error.code != "not_found":
                raise
    if not found:
        raise StretchmapError(
            "not_found", f"No analysis, model or dataset has the id {id!r}. `stretchmap list` shows ids."
        )
    return sorted(found, key=lambda resource: resource.status == "invalid")


def _name(resource: _Resource) -> str:
    if isinstance(resource, Analysis):
        return f"{kind_title(resource.kind)}  {resource.title}".rstrip()
    return upload_title([file.name for file in resource.files])
