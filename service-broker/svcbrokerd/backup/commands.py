"""`svcbrokerd backup` and `restore`, for either store."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from flowsig.runtime import sqlite_files
from flowsig.runtime.errors import StartError
from flowsig.runtime.logs import printable
from flowsig.runtime.process import pidfile
from flowsig.runtime.settings import Settings
from svcbrokerd.backup import in_flight, snapshot
from svcbrokerd.booking.capacity import MAX_BATCH_BYTES, MAX_IN_BATCH
from svcbrokerd.store import (
    ABSENT,
    RESTORING,
    Store,
    StoreError,
    StoreRefused,
    check_mark,
    mark_of,
    sqlite,
)
from svcbrokerd.store.etcd import LEASE_SECONDS
from svcbrokerd.store.opening import open_store
from svcbrokerd.store.records import SERVICES

ABSENCE_SECONDS = LEASE_SECONDS + 2
"""For how long a broker that has died may still count as alive."""


def backup(own: Settings, target: Path) -> int:
    if target.exists():
        raise StartError(f"{target} exists; name a new file")
    try:
        values = asyncio.run(_read(own))
    except (StoreError, StoreRefused) as error:
        raise StartError(str(error)) from None
    if not values:
        raise StartError("there is no store yet: no broker has run with this configuration")
    values = _marked(own, values)
    check_mark(values["format"], own.svcbrokerd.provider)
    snapshot.write(target, values)
    print(f"wrote {target}; services: {_services(values)}")
    return 0


def restore(own: Settings, source: Path) -> int:
    values = snapshot.read(source)
    check_mark(values["format"], own.svcbrokerd.provider, f"the backup {source}")
    values = in_flight.dropped_from(values)
    if pidfile.take_lock(own.sigmgr.run_dir) is None or pidfile.living(own.sigmgr.run_dir):
        raise StartError("run `svcbrokerd stop` first; services go on forwarding meanwhile")
    if not own.svcbrokerd.etcd:
        _put_aside_if_damaged(own.sigmgr.state_dir)
    try:
        asyncio.run(_replace(own, values))
    except (StoreError, StoreRefused) as error:
        raise StartError(f"{source} is not restored: {error}") from None
    print(f"restored {source}; services: {_services(values)}")
    print("now run `svcbrokerd start`")
    return 0


def _services(values: Mapping[str, bytes]) -> int:
    return sum(key.startswith(SERVICES) for key in values)


def _put_aside_if_damaged(folder: Path) -> None:
    try:
        sqlite.read(folder)
    except sqlite.Damaged:
        aside = sqlite_files.put_aside(folder / sqlite.FILE_NAME, "damaged")
        print(f"the store that was here is damaged, and is kept as {aside}")


def _marked(own: Settings, values: Mapping[str, bytes]) -> dict[str, bytes]:
    """Adds the key `format` if it is missing, as in an etcd that lost its data while
    brokers ran."""
    return {"format": mark_of(own.svcbrokerd.provider), **values}


async def _read(own: Settings) -> dict[str, bytes]:
    if not own.svcbrokerd.etcd:
        return sqlite.read(own.sigmgr.state_dir)
    store = open_store(own)
    try:
        return {key: entry.value for key, entry in (await store.items("")).items()}
    finally:
        await store.close()


async def _replace(own: Settings, values: dict[str, bytes]) -> None:
    """Replaces the store's content.

    The format says "restoring" until the last transaction is done.
    """
    store, provider = open_store(own), own.svcbrokerd.provider
    try:
        await _await_no_broker(store)
        await _try_largest(store, values)
        old = await store.items("")
        mark = old.get("format")
        if old:
            _keep(own, _marked(own, {key: entry.value for key, entry in old.items()}))
        changes: dict[str, bytes | None] = dict.fromkeys(old) | values
        whole = changes.pop("format")
        revision = mark.revision if mark else ABSENT
        revision = await _commit(store, revision, {"format": mark_of(provider, RESTORING)})
        for batch in _batches(changes):
            await _commit(store, revision, batch)
        await _await_no_broker(store)
        await _commit(store, revision, {"format": whole})
    finally:
        await store.close()


async def _await_no_broker(store: Store) -> None:
    deadline = time.monotonic() + ABSENCE_SECONDS
    while await store.brokers() - {store.me}:
        if time.monotonic() > deadline:
            raise StartError("a broker uses this etcd; run `svcbrokerd stop` on each one's host")
        await asyncio.sleep(0.1)


async def _try_largest(store: Store, values: Mapping[str, bytes]) -> None:
    """Tries the largest record first. etcd refuses some that SQLite takes, and nothing
    may be lost."""
    key = max(values, key=lambda each: len(values[each]))
    try:
        # No key has this revision, so nothing is written.
        await store.commit({"format": ABSENT - 1}, {key: values[key]})
    except StoreRefused as error:
        raise StoreRefused(f"{printable(key)}, of {len(values[key])} bytes: {error}") from None


def _keep(own: Settings, values: Mapping[str, bytes]) -> None:
    number, _, whose = values["format"].decode(errors="replace").partition(" ")
    if whose != own.svcbrokerd.provider:
        raise StartError(f"the store is that of provider {whose}, not {own.svcbrokerd.provider}")
    # A restore that was interrupted has kept the store already.
    if number != RESTORING:
        own.sigmgr.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        aside = sqlite_files.aside_name(own.sigmgr.state_dir / "broker.backup", "replaced")
        snapshot.write(aside, values)
        print(f"the store that was here is kept as the backup {aside}", flush=True)


async def _commit(store: Store, revision: int, changes: Mapping[str, bytes | None]) -> int:
    made = await store.commit({"format": revision}, changes)
    if made is None:
        raise StoreError("another restore or a broker has begun to use the store")
    return made


def _batches(changes: Mapping[str, bytes | None]) -> Iterator[dict[str, bytes | None]]:
    batch, size = dict[str, bytes | None](), 0
    for key, value in changes.items():
        more = len(key) + len(value or b"")
        if batch and (len(batch) == MAX_IN_BATCH or size + more > MAX_BATCH_BYTES):
            yield batch
            batch, size = {}, 0
        batch[key] = value
        size += more
    if batch:
        yield batch
