"""Analyses, which are also the cache: a request's id is a digest of what it asks."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import PurePath
from typing import Any

from sqlalchemy import ColumnElement, Connection, RowMapping, Select, delete, exists, select, update

from stretchmap.schemas.resources import Analysis, AnalysisStatus, Artifact, Page, UploadedFile
from stretchmap.store import long_analyses, titles, uploads, webhooks
from stretchmap.store.files import blobs
from stretchmap.store.files.objects import DamagedBlob
from stretchmap.store.files.scratch import Spool
from stretchmap.store.keys import kept_key
from stretchmap.store.opening import Store
from stretchmap.store.queue import jobs, quota, shards
from stretchmap.store.queue.jobs import Lease, LeaseLost
from stretchmap.store.sql import tables
from stretchmap.store.sql.database import lock_tenant, upsert
from stretchmap.store.sql.paging import page
from stretchmap.store.sql.tables import analyses, analysis_uploads, now
from stretchmap.store.states import PROGRESS, State
from stretchmap.store.submissions import Submission
from stretchmap.store.upkeep import usage
from stretchmap_core.spec.abridging import abridge_result, with_stand_ins
from stretchmap_core.spec.catalog import REQUESTS, AnalysisRequest, AnalysisResult
from stretchmap_core.spec.errors import StretchmapError
from stretchmap_core.spec.titles import uploads_of
from stretchmap_core.spec.version import ENGINE_VERSION

UNFINISHED = ("queued", "running")
_MEDIA_TYPES = {".npz": "application/zip", ".png": "image/png", ".html": "text/html", ".json": "application/json"}
# Building a statement costs more than running it, and every poll needs one of these.
_STATE = select(analyses.c.status, *PROGRESS)
_RESOURCE = select(*long_analyses.COLUMNS, *PROGRESS).select_from(analyses)


@dataclass(frozen=True)
class Inputs:
    """What a worker needs to run an analysis."""

    seq: int
    tenant: str
    id: str
    work_key: str
    request: AnalysisRequest
    """If there is a `whole_request`, this has stand-ins for its lists."""
    whole_request: str | None
    """The JSON of a request that has long fields, for the child to parse."""
    uploads: dict[str, list[UploadedFile]]
    shards: dict[str, str]
    """The digest of each shard that is already finished, by name."""
    kept: dict[str, dict[str, str]]
    """The same for what inspections left, by the upload's id."""


def submit(store: Store, tenant: str, request: AnalysisRequest | Submission) -> tuple[str, bool]:
    """Queue a request unless an equal one has succeeded or is under way. Returns its id, and whether one had.

    One that has succeeded runs again if an artifact of it is damaged.
    """
    if not isinstance(request, Submission):
        request = Submission.of(request, ENGINE_VERSION)
    key = request.id
    if damaged_run := _damaged_run(store, tenant, key):
        # The result is given up only if it can be computed again.
        for kind, upload in request.uploads:
            uploads.check_files(store, tenant, kind, upload)
    identity = {"tenant": tenant, "id": key, "kind": request.kind, "work_key": request.work_key}
    run: dict[str, Any] = {"request": request.whole, "done": 0, "total": request.count}
    with store.database.write() as connection:
        named = [uploads.lock(connection, tenant, kind, upload) for kind, upload in request.uploads]
        # The outcome is the same whether an upload is found invalid before the request or after it.
        error = next((upload["error"] for upload in named if upload["status"] == "invalid"), None)
        run |= {"status": "failed" if error else "queued", "error": error}
        times = {"started_at": None, "finished_at": now() if error else None, "used_at": now()}
        known = select(*analyses.c["seq", "status", "used_at", "finished_at"]).where(_named(tenant, key))
        new = upsert(connection, analyses).values(**identity, **run, **times, engine_version=ENGINE_VERSION)
        # The second turn of the loop is for when another request has just inserted the row.
        while True:
            if row := connection.execute(known.with_for_update(key_share=True)).mappings().first():
                seq, cached = row["seq"], row["status"] not in ("failed", "canceled")
                if damaged_run and damaged_run == row["finished_at"] and not error:
                    blobs.release(connection, tenant, _owner(key))
                    run, cached = run | {"result": None, "artifacts": None}, False
                if cached:
                    usage.note_use(connection, analyses, row)
                else:
                    connection.execute(update(analyses).where(analyses.c.seq == seq).values(**run, **times))
                break
            inserted = new.values(created_at=now()).on_conflict_do_nothing().returning(analyses.c.seq)
            if seq := connection.scalar(inserted):
                cached = False
                break
        if not cached:
            if links := [{"analysis": seq, "upload": upload["seq"]} for upload in named]:
                connection.execute(upsert(connection, analysis_uploads).on_conflict_do_nothing(), links)
            long_analyses.keep_request(connection, seq, request.abridged)
        if request.webhook:
            webhooks.subscribe(connection, seq, tenant, request.webhook)
        if not cached and not error:
            jobs.enqueue(connection, jobs.queue_for(request.device), analysis=seq)
            quota.check_analyses(connection, tenant, store.max_queued_jobs)
    return key, cached


def _damaged_run(store: Store, tenant: str, key: str) -> datetime | None:
    """When the analysis succeeded, if one of the artifacts that it made then is damaged or gone."""
    succeeded = select(*analyses.c["id", "finished_at", "artifacts"]).where(analyses.c.status == "succeeded")
    with store.database.read() as connection:
        row = connection.execute(succeeded.where(_named(tenant, key))).mappings().first()
    if row is None:
        return None
    # While the storage is away, the result can still be given.
    with suppress(StretchmapError):
        try:
            for made in _artifacts(row):
                store.objects.check(tenant, made.sha256, made.size)
        except DamagedBlob:
            finished_at: datetime = row["finished_at"]
            return finished_at
    return None


def state(store: Store, tenant: str, key: str) -> State:
    """The analysis's status and progress. This is cheap enough to poll, however large the request and the result."""
    with store.database.read() as connection:
        return State(*_one(connection, _STATE, tenant, key).values())


def get(store: Store, tenant: str, key: str) -> Analysis:
    """One analysis. A long request or result is abridged, here and in `listing`; `long_analyses` gives the whole."""
    with store.database.read() as connection:
        row = _one(connection, _RESOURCE, tenant, key)
        (found,) = _resources(connection, tenant, [row])
    usage.note_read(store, analyses, row)
    return found


def listing(
    store: Store,
    tenant: str,
    status: AnalysisStatus | None,
    cursor: int | None,
    limit: int,
    kind: str | None = None,
    text: str = "",
) -> Page[Analysis]:
    """The newest first. With `text`, only those whose id starts so, or that have it in the title of an upload."""
    query = _RESOURCE.where(analyses.c.tenant == tenant)
    if kind:
        query = query.where(analyses.c.kind == kind)
    if text:
        found = titles.matching(store, tenant, text)
        named = select(analysis_uploads.c.analysis).where(analysis_uploads.c.upload.in_(found))
        query = query.where(analyses.c.id.startswith(text, autoescape=True) | analyses.c.seq.in_(named))
    if status:
        query = query.where(analyses.c.status == status)
    with store.database.read() as connection:
        rows, next_cursor = page(connection, query, analyses.c.seq, cursor, limit)
        return Page[Analysis](items=_resources(connection, tenant, rows), next_cursor=next_cursor)


def artifact(store: Store, tenant: str, key: str, name: str) -> Artifact:
    with store.database.read() as connection:
        row = _one(connection, select(*analyses.c["seq", "id", "status", "used_at", "artifacts"]), tenant, key)
    usage.note_read(store, analyses, row)
    if row["status"] != "succeeded":
        remedy = "Wait for it." if row["status"] in UNFINISHED else "Submit it again."
        raise StretchmapError("conflict", f"Only a succeeded analysis has files; this one is {row['status']}. {remedy}")
    made = {made.name: made for made in _artifacts(row)}
    if name not in made:
        raise StretchmapError("not_found", f"The analysis has no artifact {name!r}. It has: {', '.join(made)}.")
    return made[name]


def check_artifact(store: Store, tenant: str, key: str, made: Artifact) -> None:
    """Read one of an analysis's artifacts, and raise `damaged_file` unless it is whole."""
    try:
        store.objects.check(tenant, made.sha256, made.size)
    except DamagedBlob as damage:
        # This raises `not_found` if the file is gone because the analysis has just been deleted.
        artifact(store, tenant, key, made.name)
        raise damaged_artifact(key, made.name, damage) from damage


def damaged_artifact(key: str, name: str, damage: DamagedBlob) -> StretchmapError:
    detail = (
        f"The stored artifact {name!r} of the analysis {key} is {damage.state}. Submit the same request again, which "
        "makes it anew."
    )
    return StretchmapError("damaged_file", detail)


def cancel(store: Store, tenant: str, key: str) -> None:
    """Cancel an analysis by removing its jobs. Each worker's next heartbeat finds no row, and kills its child."""
    with store.database.write() as connection:
        row = _one(connection, select(analyses.c.seq, analyses.c.status).with_for_update(key_share=True), tenant, key)
        if not jobs.end_analysis(connection, row["seq"], "canceled") and row["status"] != "canceled":
            raise StretchmapError("conflict", "The analysis has already finished. To be rid of it, delete it.")


def remove(store: Store, tenant: str, key: str) -> None:
    with store.database.write() as connection:
        row = _one(connection, select(analyses.c.seq, analyses.c.status).with_for_update(), tenant, key)
        if row["status"] in UNFINISHED:
            raise StretchmapError("conflict", f"The analysis is {row['status']}. Cancel it, then delete it.")
        discard(connection, row["seq"])
    blobs.try_collect(store)


def discard(connection: Connection, seq: int) -> None:
    """Delete a finished analysis that is locked, and release its files."""
    columns = (analyses.c.tenant, analyses.c.id, analyses.c.work_key)
    tenant, key, work_key = connection.execute(delete(analyses).where(analyses.c.seq == seq).returning(*columns)).one()
    # Without the lock, two analyses deleted at once would each leave their shared shards to the other, and a new
    # analysis could be given shards that are being removed.
    lock_tenant(connection, tenant)
    blobs.release(connection, tenant, _owner(key))
    if not connection.scalar(select(exists().where(analyses.c.tenant == tenant, analyses.c.work_key == work_key))):
        shards.remove(connection, tenant, work_key)


def inputs(store: Store, lease: Lease) -> Inputs:
    """Read what a leased analysis needs. Raises `engine_changed` if another engine version accepted it."""
    columns = select(*long_analyses.COLUMNS, analyses.c.request.label("whole"))
    named = select(tables.uploads.c.id, tables.uploads.c.files).join(analysis_uploads)
    with store.database.read() as connection:
        row = connection.execute(columns.where(analyses.c.seq == lease.analysis)).first()
        if row is None:
            raise LeaseLost
        files = connection.execute(named.where(analysis_uploads.c.analysis == row.seq)).all()
        finished = shards.finished(connection, row.tenant, row.work_key)
        kept = {
            each.id: found for each in files if (found := shards.finished(connection, row.tenant, kept_key(each.id)))
        }
    if row.engine_version != ENGINE_VERSION:
        # Its id promises the numbers of an engine that is gone.
        detail = "The service was upgraded while this analysis waited. Submit it again; it will get a new id."
        raise StretchmapError("engine_changed", detail)
    listed = {upload.id: uploads.files_of(upload.files) for upload in files}
    fields, whole = json.loads(row.request), row.whole if row.is_abridged else None
    request = REQUESTS.validate_python(with_stand_ins(fields) if whole else fields)
    return Inputs(row.seq, row.tenant, row.id, row.work_key, request, whole, listed, finished, kept)


def finish(
    store: Store, lease: Lease, given: Inputs, result: AnalysisResult, files: Mapping[str, Spool], total: int
) -> None:
    """Publish a result and its artifacts, all at once or not at all."""
    listed, whole = uploads.files_json(files), result.model_dump_json()
    abridged = abridge_result(whole)
    succeeded = update(analyses).values(status="succeeded", result=whole, artifacts=listed, done=total, total=total)
    with blobs.stored(store, given.tenant, files.values()) as hold, store.database.write() as connection:
        jobs.end(connection, lease)
        hold.give_to(connection, _owner(given.id))
        connection.execute(succeeded.where(analyses.c.seq == lease.analysis).values(finished_at=now(), used_at=now()))
        if abridged:
            long_analyses.keep_result(connection, given.seq, abridged)
        webhooks.make_due(connection, given.seq)


def _named(tenant: str, key: str) -> ColumnElement[bool]:
    return (analyses.c.tenant == tenant) & (analyses.c.id == key)


def _owner(key: str) -> str:
    return f"analysis/{key}"


def _one(connection: Connection, query: Select[*tuple[Any, ...]], tenant: str, key: str) -> RowMapping:
    row = connection.execute(query.where(_named(tenant, key))).mappings().first()
    if row is None:
        raise StretchmapError("not_found", f"There is no analysis {key}. GET /v1/analyses lists those there are.")
    return row


def _artifacts(row: RowMapping) -> list[Artifact]:
    return [
        Artifact(
            **file,
            url=f"/v1/analyses/{row['id']}/artifacts/{file['name']}",
            media_type=_MEDIA_TYPES.get(PurePath(file["name"]).suffix, "application/octet-stream"),
        )
        for file in json.loads(row["artifacts"] or "[]")
    ]


def _resources(connection: Connection, tenant: str, rows: Sequence[RowMapping]) -> list[Analysis]:
    found = [_resource(row) for row in rows]
    known = titles.of(connection, tenant, {key for each in found for key in uploads_of(each.request)})
    for each in found:
        each.file_names = {key: known[key] for key in uploads_of(each.request) if key in known}
    return found


def _resource(row: RowMapping) -> Analysis:
    plain = {name: row[name] for name in ("id", "status", "engine_version", "created_at", "started_at", "finished_at")}
    parsed = {name: json.loads(row[name] or "null") for name in ("request", "result", "error")}
    progress = {"done": row["done_now"], "total": row["total_now"], "seconds_left": row["left_now"]}
    fields = plain | parsed | {"progress": progress, "artifacts": _artifacts(row)}
    return long_analyses.AbridgedAnalysis.of(row["seq"], fields) if row["is_abridged"] else Analysis(**fields)
