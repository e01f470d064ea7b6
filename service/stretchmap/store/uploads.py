"""Uploaded models and datasets: storing their files, queueing their inspection, and reading what it found."""

import json
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, get_args

from pydantic_core import to_json
from sqlalchemy import Connection, RowMapping, Select, delete, select, update

from stretchmap.identity import upload_id
from stretchmap.schemas.resources import UploadedFile
from stretchmap.store.files import blobs
from stretchmap.store.files.objects import DamagedBlob
from stretchmap.store.files.scratch import Spool
from stretchmap.store.keys import kept_key
from stretchmap.store.opening import Store
from stretchmap.store.queue import jobs, quota, shards
from stretchmap.store.queue.jobs import Lease, LeaseLost
from stretchmap.store.sql import paging
from stretchmap.store.sql.database import upsert
from stretchmap.store.sql.tables import analyses, now, uploads
from stretchmap.store.upkeep import usage
from stretchmap_core.spec.errors import StretchmapError
from stretchmap_core.spec.inspection import DatasetInfo, ModelInfo
from stretchmap_core.spec.problem import Problem
from stretchmap_core.spec.version import ENGINE_VERSION

Kind: TypeAlias = Literal["model", "dataset"]
_PASSING_ERRORS = ("unavailable", "worker_lost", "damaged_file")
_STATE = (uploads.c.seq, uploads.c.status, uploads.c.engine_version, uploads.c.used_at, uploads.c.error)


def add(store: Store, tenant: str, kind: Kind, files: Mapping[str, Spool]) -> str:
    """Store files, queue their inspection unless it has succeeded or is under way, and return the id."""
    listed = files_json(dict(sorted(files.items())))
    key = upload_id([(name, spool.sha256) for name, spool in files.items()])
    row = {"tenant": tenant, "kind": kind, "id": key, "status": "pending", "files": listed}
    with blobs.stored(store, tenant, files.values()) as hold, store.database.write() as connection:
        new = upsert(connection, uploads).values(**row, engine_version=ENGINE_VERSION, created_at=now())
        seq = connection.scalar(new.on_conflict_do_nothing().returning(uploads.c.seq))
        if seq is not None:
            hold.give_to(connection, _owner(kind, key))
            jobs.enqueue(connection, "short", upload=seq)
        elif (known := lock(connection, tenant, kind, key))["status"] == "invalid":
            # The cause may have been the worker's: a limit since raised, a crash.
            _inspect_again(connection, known["seq"])
        else:
            return key
        quota.check_uploads(connection, tenant, store.max_queued_jobs)
    return key


def lock(connection: Connection, tenant: str, kind: Kind, key: str) -> RowMapping:
    """Lock an upload against deletion for this transaction, and return its state.

    It is inspected again if an older engine did that, if an outage kept the inspection from ending, or if its files
    were damaged: they may have been sent again or restored since.
    """
    query = select(*_STATE).with_for_update()
    row = _one(connection, query, tenant, kind, key)
    usage.note_use(connection, uploads, row)
    may_have_mended = row["error"] and json.loads(row["error"])["code"] in _PASSING_ERRORS
    if not (_outdated(row) or may_have_mended):
        return row
    _inspect_again(connection, row["seq"])
    return _one(connection, query, tenant, kind, key)


def inspect_again_if_outdated(store: Store, tenant: str, kind: Kind, key: str) -> None:
    """Queue a new inspection if an older engine did the last one. Raises `not_found` if there is no such upload."""
    with store.database.read() as connection:
        row = _one(connection, select(*_STATE), tenant, kind, key)
    if _outdated(row):
        with store.database.write() as connection:
            lock(connection, tenant, kind, key)


def get_json(store: Store, tenant: str, kind: Kind, key: str) -> tuple[str, str]:
    """The upload's status, and the upload as the API gives it: the JSON of a `Model` or a `Dataset`."""
    with store.database.read() as connection:
        row = _one(connection, select(uploads), tenant, kind, key)
    # A client that finds its upload here goes on to name it.
    usage.note_read(store, uploads, row)
    return row["status"], _json(row)


def list_json(store: Store, tenant: str, kind: Kind, cursor: int | None, limit: int) -> str:
    query = select(uploads).where(uploads.c.tenant == tenant, uploads.c.kind == kind)
    with store.database.read() as connection:
        rows, next_cursor = paging.page(connection, query, uploads.c.seq, cursor, limit)
    return paging.page_json(map(_json, rows), next_cursor)


def remove(store: Store, tenant: str, kind: Kind, key: str) -> None:
    with store.database.write() as connection:
        seq = lock(connection, tenant, kind, key)["seq"]
        if users := jobs.unfinished_users(connection, seq):
            user = connection.scalar(select(analyses.c.id).where(analyses.c.seq == users[0]))
            detail = f"The unfinished analysis {user} uses this {kind}. Wait for it or cancel it, then delete again."
            raise StretchmapError("conflict", detail)
        discard(connection, seq)
    blobs.try_collect(store)


def discard(connection: Connection, seq: int) -> None:
    """Delete an upload that is locked and that no job needs, and release its files."""
    removed = delete(uploads).where(uploads.c.seq == seq).returning(uploads.c.tenant, uploads.c.kind, uploads.c.id)
    tenant, kind, key = connection.execute(removed).one()
    blobs.release(connection, tenant, _owner(kind, key))
    _forget_kept(connection, tenant, kind, key)


def check_files(store: Store, tenant: str, kind: Kind, key: str) -> None:
    """Read an upload's stored files. If one is damaged or gone, note that and raise `damaged_file`."""
    with store.database.read() as connection:
        row = _one(connection, select(uploads.c.files), tenant, kind, key)
    try:
        for file in files_of(row["files"]):
            store.objects.check(tenant, file.sha256, file.size)
    except DamagedBlob as damage:
        raise note_damage(store, tenant, key, damage) from damage


def note_damage(store: Store, tenant: str, key: str, damage: DamagedBlob) -> StretchmapError:
    """Make the upload with this id `invalid`, which has clients send it again. Returns the error that names it."""
    error: StretchmapError = damage
    # The same files have the same id as a model and as a dataset.
    named = (uploads.c.tenant == tenant) & uploads.c.kind.in_(get_args(Kind)) & (uploads.c.id == key)
    with store.database.write() as connection:
        for row in connection.execute(select(uploads.c.seq, uploads.c.kind, uploads.c.files).where(named)).all():
            name = next(file.name for file in files_of(row.files) if file.sha256 == damage.sha256)
            detail = (
                f"The stored file {name!r} of the {row.kind} {key} is {damage.state}. Upload the same {row.kind} "
                "again, which repairs it."
            )
            error = StretchmapError("damaged_file", detail)
            invalid = update(uploads).values(status="invalid", info=None, error=Problem.of(error).model_dump_json())
            # A pending one has an inspection to come, which reads the files itself.
            connection.execute(invalid.where(uploads.c.seq == row.seq, uploads.c.status != "pending"))
    return error


def to_inspect(store: Store, lease: Lease) -> tuple[str, Kind, str, list[UploadedFile]]:
    """The tenant, kind, id and files of the upload that a job has leased."""
    with store.database.read() as connection:
        row = connection.execute(select(uploads).where(uploads.c.seq == lease.upload)).first()
    if row is None:
        raise LeaseLost
    return row.tenant, row.kind, row.id, files_of(row.files)


def files_json(files: Mapping[str, Spool]) -> str:
    """How a row lists an upload's files or an analysis's artifacts. `files_of` reads it back."""
    return json.dumps([{"name": name, "size": spool.size, "sha256": spool.sha256} for name, spool in files.items()])


def files_of(stored: str) -> list[UploadedFile]:
    return [UploadedFile.model_validate(file) for file in json.loads(stored)]


def finish(store: Store, lease: Lease, info: ModelInfo | DatasetInfo) -> None:
    """End an inspection with what it found, which makes the upload `ready`."""
    # The child runs uploaded programs. A field that it invented could pass for the upload's own `id` or `status`.
    found = info.model_dump_json(include=set(type(info).model_fields))
    ready = update(uploads).values(status="ready", info=found, engine_version=ENGINE_VERSION)
    with store.database.write() as connection:
        jobs.end(connection, lease)
        connection.execute(ready.where(uploads.c.seq == lease.upload))


def _owner(kind: Kind, key: str) -> str:
    return f"{kind}/{key}"


def _one(connection: Connection, query: Select[*tuple[Any, ...]], tenant: str, kind: Kind, key: str) -> RowMapping:
    row = connection.execute(query.filter_by(tenant=tenant, kind=kind, id=key)).mappings().first()
    if row is None:
        raise StretchmapError("not_found", f"There is no {kind} {key}. Upload it with POST /v1/{kind}s.")
    return row


def _outdated(row: RowMapping) -> bool:
    return bool(row["status"] != "pending" and row["engine_version"] < ENGINE_VERSION)


def _inspect_again(connection: Connection, seq: int) -> None:
    pending = update(uploads).where(uploads.c.seq == seq).values(status="pending", info=None, error=None)
    # A new engine may read the same file differently.
    _forget_kept(
        connection, *connection.execute(pending.returning(uploads.c.tenant, uploads.c.kind, uploads.c.id)).one()
    )
    jobs.enqueue(connection, "short", upload=seq)


def _forget_kept(connection: Connection, tenant: str, kind: Kind, key: str) -> None:
    if kind == "dataset":
        shards.remove(connection, tenant, kept_key(key))


def _json(row: RowMapping) -> str:
    """Join the row's stored JSON as text. Parsing the names of 200,000 columns would take a second of every GET."""
    head = to_json({name: row[name] for name in ("id", "status", "created_at")}).decode().removesuffix("}")
    info = row["info"] or (ModelInfo if row["kind"] == "model" else DatasetInfo)().model_dump_json()
    return f'{head},"files":{row["files"]},"error":{row["error"] or "null"},{info.removeprefix("{")}'
