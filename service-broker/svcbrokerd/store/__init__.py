"""What the brokers of a domain keep: keys and values, changed by compare-and-swap.

Start with `Store` below, which `sqlite` and `etcd` implement. `records` has what is stored, and
`locks` lets one broker at a time work on a record.
"""

from collections.abc import AsyncGenerator, Mapping
from typing import NamedTuple, Protocol

from flowsig.runtime.errors import StartError

FORMAT = 2
"""Format 2 adds optional fields to format 1, which a broker of that format would drop."""
RESTORING = "restoring"
"""Stands in the place of the format's number until a restore is complete."""
BROKERS = "brokers/"
"""Where a store of several brokers has a key for each that is alive."""
ABSENT = 0
"""The revision of a key that does not exist."""


class StoreError(Exception):
    """The store cannot be used just now. A write may or may not have been made."""


class StoreRefused(Exception):
    """Nothing was written, and trying again will not help."""


class Entry(NamedTuple):
    """A stored value with its revision."""

    value: bytes
    revision: int
    """Every write gives the key a revision that it never had."""


class Change(NamedTuple):
    entries: dict[str, Entry | None]
    """The changed entries, by whole key. None is for a key that was deleted."""
    is_whole: bool
    """Whether these are all that there are, so that any other key is gone."""


class Store(Protocol):
    """A key-value store with transactions and watches, as SQLite and etcd both offer it."""

    me: str
    """Names this run of this broker."""

    async def get(self, key: str) -> Entry | None: ...

    async def items(self, prefix: str, *, with_values: bool = True) -> dict[str, Entry]:
        """Reads all keys under the prefix, as they were at one moment.

        Without values, each entry has only its revision, which is far quicker.
        """

    def watch(self, prefix: str) -> AsyncGenerator[Change, None]:
        """Yields all under the prefix, and then what any broker commits there, in order.

        Commits may be merged, but none is split or missed. It outlasts the store's failures, and
        yields a whole Change again if it cannot tell what happened meanwhile.
        """

    async def commit(
        self, expected: Mapping[str, int], changes: Mapping[str, bytes | None]
    ) -> int | None:
        """Makes all changes, if every key has the expected revision. None deletes a key.

        Returns their revision once they are on disk, or None if a key had another. While etcd
        elects a leader, a commit that expects nothing may be made twice.
        """

    async def brokers(self) -> set[str]:
        """Returns the names of the brokers that are alive."""

    async def keep_alive(self) -> None:
        """Tells the store that this broker is alive. Call it twice a second."""

    async def close(self) -> None: ...


def mark_of(provider: str, number: int | str = FORMAT) -> bytes:
    """Returns the value of the key `format`."""
    return f"{number} {provider}".encode()


def check_mark(mark: bytes, provider: str, what: str = "the store") -> None:
    """Raises StartError unless the key `format` names a known format and this provider."""
    number, _, whose = mark.decode(errors="replace").partition(" ")
    if number == RESTORING:
        raise StartError(f"{what} is only partly restored; run `svcbrokerd restore` again")
    if number not in ("1", str(FORMAT)):
        raise StartError(f"{what} has format {number}; this version knows formats 1 to {FORMAT}")
    if whose != provider:
        raise StartError(f"{what} is that of provider {whose}, not {provider}")


async def check_format(store: Store, provider: str) -> None:
    """Marks a new store, upgrades an older one, and refuses one of another format or domain."""
    own = mark_of(provider)
    while (found := await store.get("format")) is None or found.value != own:
        if found is not None:
            check_mark(found.value, provider)
            # A broker looks at the format only when it starts.
            if await store.brokers() - {store.me}:
                raise StoreError("a broker of an earlier release still runs; stop all of them")
        await store.commit({"format": found.revision if found else ABSENT}, {"format": own})


class PeerStore:
    """The part of the store that holds what is agreed with other providers."""

    _CORNER = "notes/"

    def __init__(self, store: Store) -> None:
        self._store = store

    async def get(self, key: str) -> bytes | None:
        entry = await self._store.get(self._CORNER + key)
        return None if entry is None else entry.value

    async def put(self, key: str, value: bytes) -> None:
        await self._store.commit({}, {self._CORNER + key: value})

    async def delete(self, key: str) -> None:
        await self._store.commit({}, {self._CORNER + key: None})

    async def items(self, prefix: str) -> dict[str, bytes]:
        found = await self._store.items(self._CORNER + prefix)
        return {key.removeprefix(self._CORNER): entry.value for key, entry in found.items()}

    async def watch(self, prefix: str) -> AsyncGenerator[Change, None]:
        async for entries, is_whole in self._store.watch(self._CORNER + prefix):
            yield Change(
                {key.removeprefix(self._CORNER): entries[key] for key in entries}, is_whole
            )
