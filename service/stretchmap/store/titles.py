"""Reads the titles of uploads from their first few file names, since there may be thousands."""

import json
from collections.abc import Collection
from contextlib import suppress
from itertools import islice

from sqlalchemy import Connection, bindparam, func, select

from stretchmap.store.opening import Store
from stretchmap.store.sql.tables import uploads
from stretchmap_core.spec.titles import upload_title

# Room for the longest name, with every character escaped.
_HEAD = 4000
_MOST_MATCHES = 5000
_HEADS = select(uploads.c.id, func.substr(uploads.c.files, 1, _HEAD)).where(uploads.c.tenant == bindparam("tenant"))
# Building a statement costs more than running it, and every poll of an analysis needs this one.
_NAMED = _HEADS.where(uploads.c.kind.in_(["model", "dataset"]), uploads.c.id.in_(bindparam("ids")))


def of(connection: Connection, tenant: str, ids: Collection[str]) -> dict[str, str]:
    """The title of each of these uploads, by id. A deleted one is left out."""
    return {key: _title(head) for key, head in connection.execute(_NAMED, {"tenant": tenant, "ids": list(ids)})}


def newest(store: Store, tenant: str, kind: str, limit: int) -> dict[str, str]:
    query = _HEADS.where(uploads.c.kind == kind, uploads.c.status != "invalid").order_by(uploads.c.seq.desc())
    with store.database.read() as connection:
        return {key: _title(head) for key, head in connection.execute(query.limit(limit), {"tenant": tenant})}


def matching(store: Store, tenant: str, text: str) -> list[int]:
    """The row numbers of the newest uploads whose titles have the text in them, in any case."""
    query = _HEADS.add_columns(uploads.c.seq).order_by(uploads.c.seq.desc()).execution_options(yield_per=256)
    with store.database.read() as connection, connection.execute(query, {"tenant": tenant}) as rows:
        found = (seq for _, head, seq in rows if text.casefold() in _title(head).casefold())
        return list(islice(found, _MOST_MATCHES))


def _title(head: str) -> str:
    """A title from the start of an upload's JSON list of files, which may break off in the middle of one."""
    names: list[str] = []
    end = 0
    with suppress(ValueError):
        while True:
            file, end = json.JSONDecoder().raw_decode(head, head.index("{", end))
            names.append(file["name"])
    return upload_title(names)
