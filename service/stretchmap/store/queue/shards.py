"""Shards: the finished values of a range of points, which all analyses with the same work key can reuse.

What a dataset's inspection keeps for its analyses is stored in the same way, under `kept_key`.
"""

from sqlalchemy import Connection, delete, select, update

from stretchmap.store.files import blobs
from stretchmap.store.files.scratch import Spool
from stretchmap.store.opening import Store
from stretchmap.store.queue import jobs
from stretchmap.store.queue.jobs import Lease
from stretchmap.store.sql import tables
from stretchmap.store.sql.database import upsert
from stretchmap.store.sql.tables import shards


def add(store: Store, lease: Lease, tenant: str, work_key: str, name: str, spool: Spool) -> None:
    """Keep a shard. Where two analyses computed it at once, the first stays."""
    with blobs.stored(store, tenant, [spool]) as hold, store.database.write() as connection:
        jobs.require(connection, lease)
        # A job that finishes shards is not what kills its workers, so its lost attempts are forgiven.
        connection.execute(update(tables.jobs).where(lease.held).values(losses=0))
        new = upsert(connection, shards).values(tenant=tenant, work_key=work_key, name=name, sha256=spool.sha256)
        if connection.scalar(new.on_conflict_do_nothing().returning(shards.c.name)):
            hold.give_to(connection, _owner(work_key, name))


def finished(connection: Connection, tenant: str, work_key: str) -> dict[str, str]:
    """Each stored shard's digest, by name."""
    query = select(shards.c.name, shards.c.sha256).where(shards.c.tenant == tenant, shards.c.work_key == work_key)
    return {row.name: row.sha256 for row in connection.execute(query)}


def forget(store: Store, tenant: str, work_key: str, name: str, sha256: str) -> None:
    """Drop a damaged shard, so that the next job that needs it computes it again."""
    which = delete(shards).filter_by(tenant=tenant, work_key=work_key, name=name, sha256=sha256)
    with store.database.write() as connection:
        if connection.execute(which).rowcount:
            blobs.release(connection, tenant, _owner(work_key, name))


def remove(connection: Connection, tenant: str, work_key: str) -> None:
    removed = delete(shards).where(shards.c.tenant == tenant, shards.c.work_key == work_key).returning(shards.c.name)
    for name in connection.scalars(removed).all():
        blobs.release(connection, tenant, _owner(work_key, name))


def _owner(work_key: str, name: str) -> str:
    return f"shard/{work_key}/{name}"
