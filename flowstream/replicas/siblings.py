"""Tells the kernel of an active end how to reach the other replicas, for its `handover`."""

import contextlib
import hashlib
import time
from collections.abc import Collection
from functools import lru_cache

from flowsig.bpf.maps import Map
from flowstream.host import neighbours
from flowstream.host.network import Endpoint, IpAddress
from flowstream.programs import layout
from flowstream.replicas.paths import Flag, Topology
from flowstream.replicas.sessions import Session

SETTLING_SECONDS = 2.0
"""For so long after a change, the replicas may disagree on a flow's owner."""
_ASKED_EVERY = 1.0
_NOBODY = bytes(8)


@lru_cache(1024)
def key_of(topology: int, nic: str, own: IpAddress) -> int:
    """Returns the key in SIBLINGS for an outer interface."""
    text = f"{topology} {nic} {own}".encode(errors="backslashreplace")
    return int.from_bytes(hashlib.sha256(text).digest()[:8]) | 1


class Siblings:
    """The rows of one topology, one for each outer interface."""

    def __init__(self, table: Map, number: int) -> None:
        self._table, self._number = table, number
        self._macs: dict[Endpoint, bytes] = {}
        self._keys: set[bytes] = set()
        self._written: object = None
        self._settled_at = self._asked_at = 0.0

    def write(self, topology: Topology, sessions: Collection[Session], has_changed: bool) -> None:
        """Follows the path and the probes. It does little unless something is new."""
        now, beside = time.monotonic(), [each for each in sessions if not each.link.step]
        if has_changed:
            self._settled_at = now + SETTLING_SECONDS
        is_due = has_changed or now > self._asked_at + _ASKED_EVERY
        self._asked_at = now if is_due else self._asked_at
        for session in (each for each in beside if each.is_up):
            ends = session.link.row.endpoint
            if ends.peer and (is_due or ends not in self._macs):
                # The probes keep the host's entry fresh.
                with contextlib.suppress(OSError):
                    self._macs[ends] = neighbours.mac_of(ends.nic, ends.peer).ljust(8, b"\0")
        is_settling = now < self._settled_at
        facts = self._settled_at, is_settling, [e.is_up for e in beside], [*self._macs.values()]
        if facts == self._written:
            return
        self._written = facts
        by_key: dict[bytes, list[Session]] = {}
        for session in beside:
            ends = session.link.row.endpoint
            key = key_of(self._number, ends.nic, ends.address).to_bytes(8, "little")
            by_key.setdefault(key, []).append(session)
        for key, here in by_key.items():
            self._table[key] = self._row(topology, here, is_settling)
            self._keys.add(key)

    def discard(self) -> None:
        for key in self._keys:
            self._table.discard(key)

    def _row(self, topology: Topology, sessions: list[Session], is_settling: bool) -> bytes:
        me, stage = topology.me, topology.near(topology.me, 0)
        known = {e.link.platform: self._macs.get(e.link.row.endpoint, _NOBODY) for e in sessions}
        up = (each.link.platform for each in sessions if each.is_up)
        reached = {name: known[name] for name in up if known[name] != _NOBODY}
        # A replica that has just been drained may still have flows that no other has.
        visited = sorted(
            name
            for name in reached
            if name in topology.carrying
            or (is_settling and topology.states[name].flags == Flag.DRAINED)
        )
        return layout.SIBLING_ROW.pack(
            choice=topology.choice(0),
            known=b"".join(known.get(name, _NOBODY) for name in stage),
            reached=b"".join(reached.get(name, _NOBODY) for name in stage),
            first=int.from_bytes(reached[visited[0]], "little") if visited else 0,
            onward=b"".join([reached[name] for name in visited if name > me][:2]),
            settled=int(self._settled_at * 1e9),
        )
