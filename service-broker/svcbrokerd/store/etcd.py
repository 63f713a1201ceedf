"""The store of several brokers: an etcd cluster."""

import asyncio
import contextlib
import logging
import secrets
from base64 import b64decode, b64encode
from collections.abc import AsyncGenerator, Mapping
from urllib.parse import quote

from flowsig.runtime.settings import SvcbrokerdSection
from svcbrokerd.store import BROKERS, Change, Entry, StoreError, StoreRefused
from svcbrokerd.store.compaction import Compactor
from svcbrokerd.store.gateway import PATIENCE, Gateway, Json, NoSpace, RevisionGone, TooLarge

LEASE_SECONDS = 3
"""A broker that has been silent for so long is dead to the others."""
FIRST_PAGE, MAX_PAGE = 32, 2048
"""The least and the most keys in one page. Between these, a page has about PAGE_BYTES."""
PAGE_BYTES = 2 << 20
MAX_READS = 3
KEY_OVERHEAD = 100
"""About the bytes that etcd keeps beside each value."""
RECONNECT_SECONDS = 0.1

log = logging.getLogger(__name__)


class EtcdStore:
    def __init__(self, section: SvcbrokerdSection) -> None:
        self._lease = secrets.randbits(62) + 1
        self.me = f"{self._lease:x}"
        self._root = f"/flowsig/{quote(section.provider, safe='')}/"
        self._gateway = Gateway(section)
        self._compactor = Compactor(self._gateway) if section.etcd_compaction else None
        self._max_request_bytes = section.etcd_max_request_bytes
        self._is_announced = False

    def _key(self, key: str, suffix: bytes = b"") -> str:
        return b64encode((self._root + key).encode() + suffix).decode()

    def _under(self, prefix: str) -> Json:
        return {"key": self._key(prefix), "range_end": self._key(prefix, b"\xff")}

    def _name(self, pair: Json) -> str:
        return b64decode(pair["key"]).decode().removeprefix(self._root)

    async def get(self, key: str) -> Entry | None:
        pairs = (await self._gateway.call("kv/range", {"key": self._key(key)})).get("kvs")
        return _entry(pairs[0]) if pairs else None

    async def items(self, prefix: str, *, with_values: bool = True) -> dict[str, Entry]:
        for _ in range(MAX_READS - 1):
            with contextlib.suppress(RevisionGone):
                return (await self._read(prefix, with_values))[0]
        return (await self._read(prefix, with_values))[0]

    async def _read(self, prefix: str, with_values: bool = True) -> tuple[dict[str, Entry], int]:
        """Reads page by page at one revision, and returns that too."""
        page_size = FIRST_PAGE if with_values else MAX_PAGE
        request = self._under(prefix) | {"limit": page_size, "keys_only": not with_values}
        found: dict[str, Entry] = {}
        while True:
            try:
                reply = await self._gateway.call("kv/range", request)
            except TooLarge:
                if request["limit"] == 1:
                    raise
                request["limit"] = max(request["limit"] // 4, 1)
                continue
            revision = request.setdefault("revision", _revision(reply))
            page = {self._name(each): _entry(each) for each in reply.get("kvs", ())}
            found |= page
            if not reply.get("more"):
                return found, revision
            size = sum(len(key) + len(entry.value) for key, entry in page.items())
            request["limit"] = min(1 + len(page) * PAGE_BYTES // size, MAX_PAGE)
            request["key"] = self._key(next(reversed(page)), b"\0")

    async def watch(self, prefix: str) -> AsyncGenerator[Change, None]:
        revision, is_failing = 0, False
        while True:
            try:
                if not revision:
                    found, revision = await self._read(prefix)
                    yield Change(dict(found), is_whole=True)
                async with contextlib.aclosing(self._follow(prefix, revision)) as changes:
                    async for entries, reached in changes:
                        revision, is_failing = reached, False
                        if entries:
                            yield Change(entries, is_whole=False)
            except RevisionGone:
                revision = 0
            except (StoreError, StoreRefused) as error:
                if isinstance(error, TooLarge):
                    # The commits that were missed do not fit into a reply, but pages do.
                    revision = 0
                if not is_failing:
                    log.warning("the watch of the store is interrupted: %s", error)
                is_failing = True
                await asyncio.sleep(RECONNECT_SECONDS)

    async def _follow(
        self, prefix: str, revision: int
    ) -> AsyncGenerator[tuple[dict[str, Entry | None], int], None]:
        """Yields what one member tells of later commits, each time with the revision reached."""
        # It begins one early, as etcd loses a deletion at the very revision of a compaction.
        request = {"create_request": self._under(prefix) | {"start_revision": revision}}
        probe = {"key": self._key("format"), "count_only": True}
        async with contextlib.aclosing(self._gateway.stream("watch", request, probe)) as replies:
            if _revision(await anext(replies)) < revision:
                raise RevisionGone("the cluster has lost its data, or is back at a snapshot")
            async for reply in replies:
                if int(reply.get("compact_revision", 0)):
                    raise RevisionGone("the history has been compacted")
                if reply.get("canceled"):
                    raise StoreError(f"etcd has cancelled it: {reply.get('cancel_reason')}")
                entries, known = dict[str, Entry | None](), revision
                for event in reply.get("events", ()):
                    entry, is_deleted = _entry(event["kv"]), event.get("type") == "DELETE"
                    if entry.revision > known:
                        entries[self._name(event["kv"])] = None if is_deleted else entry
                        revision = entry.revision
                yield entries, revision

    async def commit(
        self, expected: Mapping[str, int], changes: Mapping[str, bytes | None]
    ) -> int | None:
        self._check_size(expected, changes)
        compare = [
            {"key": self._key(key), "target": "MOD", "result": "EQUAL", "mod_revision": revision}
            for key, revision in expected.items()
        ]
        steps = [
            {"request_delete_range": {"key": self._key(key)}}
            if value is None
            else {"request_put": {"key": self._key(key), "value": b64encode(value).decode()}}
            for key, value in changes.items()
        ]
        request, before = {"compare": compare, "success": steps}, self._gateway.revision
        try:
            # Repeated, a swap that was made would look as if it had been refused.
            reply = await self._write("kv/txn", request, may_repeat=not expected)
        except NoSpace as refusal:
            # It is definite only if a key that it would have set is older than the request.
            put = next((key for key, value in changes.items() if value is not None), None)
            if put is not None and (found := await self.get(put)) and found.revision > before:
                raise StoreError(str(refusal)) from None
            raise
        if not reply.get("succeeded"):
            return None
        if self._compactor is not None:
            sizes = (KEY_OVERHEAD + len(key) + len(value or b"") for key, value in changes.items())
            self._compactor.count(sum(sizes))
        return _revision(reply)

    def _check_size(self, expected: Mapping[str, int], changes: Mapping[str, bytes | None]) -> None:
        """Refuses what etcd would. If etcd is sent far more than its limit, it stops reading, and
        its gateway may then answer no client until a restart (golang/go#40423)."""
        size = sum(len((self._root + key).encode()) for key in (*expected, *changes))
        size += sum(len(value or b"") for value in changes.values())
        if size > self._max_request_bytes:
            raise StoreRefused(
                f"a write of {size} bytes is too large for etcd: "
                f"etcd-max-request-bytes is {self._max_request_bytes}"
            )

    async def _write(self, method: str, request: Json, *, may_repeat: bool = False) -> Json:
        try:
            return await self._gateway.call(method, request, may_repeat=may_repeat)
        except NoSpace:
            if self._compactor is not None:
                self._compactor.reclaim_space()
            raise

    async def brokers(self) -> set[str]:
        return {key.removeprefix(BROKERS) for key in await self.items(BROKERS)}

    async def keep_alive(self) -> None:
        lease = {"ID": str(self._lease)}
        if self._is_announced:
            reply = await self._gateway.call("lease/keepalive", lease)
            if int(reply.get("result", {}).get("TTL", 0)) > 0:
                return
        self._is_announced, self._lease = False, secrets.randbits(62) + 1
        lease = {"ID": str(self._lease)}
        await self._write("lease/grant", lease | {"TTL": str(LEASE_SECONDS)})
        request = {"key": self._key(BROKERS + self.me), "lease": lease["ID"]}
        await self._write("kv/put", request)
        self._is_announced = True

    async def close(self) -> None:
        if self._compactor is not None:
            await self._compactor.close()
        with contextlib.suppress(StoreError, StoreRefused, TimeoutError):
            async with asyncio.timeout(PATIENCE):
                await self._gateway.call("lease/revoke", {"ID": str(self._lease)}, may_repeat=False)
        self._gateway.close()


def _entry(pair: Json) -> Entry:
    return Entry(b64decode(pair.get("value", "")), int(pair["mod_revision"]))


def _revision(reply: Json) -> int:
    return int(reply["header"]["revision"])
