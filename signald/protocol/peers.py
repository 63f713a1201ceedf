"""The other platforms: whether they are there, and whether they agree with this one."""

from __future__ import annotations

import hashlib
import logging
import struct
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from flowsig.nslp import codec
from flowsig.nslp.model import Platform, ServiceKey
from flowsig.nslp.nni import Digest, Offer
from signald.protocol import commit, failover
from signald.protocol.state import Lost, Repair, Service

if TYPE_CHECKING:
    from signald.protocol.node import Node

INTERVAL = 1.0
SILENT_AFTER = 3.5 * INTERVAL
FORGOTTEN_AFTER = 30.0
BUCKETS = 64
MAX_PAUSE = 32
"""Digests to let pass before a difference that will not go away is worked on again."""

_SUMS = struct.Struct(f"!{BUCKETS}Q")
_AGREED = (0, 0)

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Difference:
    sums: tuple[int, int]
    seen: int = 0
    due: int = 0


@dataclass(slots=True)
class Peer:
    platform: Platform
    heard_at: float
    needed_at: float
    entries: list[dict[ServiceKey, tuple[int, int]]] = field(
        default_factory=lambda: [{} for _ in range(BUCKETS)]
    )
    sums: list[int] = field(default_factory=lambda: [0] * BUCKETS)
    contents: list[int] = field(default_factory=lambda: [0] * BUCKETS)
    differences: dict[int, _Difference] = field(default_factory=dict)
    instance: int = 0
    down: str = ""
    down_since: float = 0.0
    trouble: str = ""

    def toggle(self, bucket: int, entry: int, content: int) -> None:
        self.sums[bucket] ^= entry
        self.contents[bucket] ^= content


def _entry(key: bytes, live: int, fault: str) -> int:
    data = key + live.to_bytes(8) + fault.encode()
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


class Peers:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._instance = node.world.random_bits(62) + 1
        self._counted: dict[ServiceKey, tuple[object, int, tuple[str, ...]]] = {}
        self.known: dict[str, Peer] = {}

    def _peer(self, platform: Platform) -> Peer:
        now = self._node.world.now()
        peer = self.known.get(platform.name)
        if peer is None:
            peer = self.known[platform.name] = Peer(platform, now, now)
        return peer

    def is_down(self, platform: Platform) -> bool:
        peer = self.known.get(platform.name)
        return peer is not None and bool(peer.down) and peer.platform == platform

    def worth_trying(self, platform: Platform) -> bool:
        """A peer that is down gets digests alone, until it answers one."""
        self._peer(platform).needed_at = self._node.world.now()
        return not self.is_down(platform)

    def trouble(self, name: str) -> str:
        peer = self.known.get(name)
        if peer is None:
            return ""
        if peer.down:
            return f"the link from {self._node.me.name} to {name} is down: {peer.down}"
        return peer.trouble and f"{name}: {peer.trouble}"

    def heard(self, platform: Platform) -> None:
        peer = self._peer(platform)
        peer.heard_at = self._node.world.now()
        if peer.down:
            log.info("%s is back", platform.name)
            peer.down, peer.platform = "", platform
            self._node.post_to_unsettled(Repair())

    def lost(self, platform: Platform, cause: str) -> None:
        peer = self.known.get(platform.name)
        # A mistyped address in one request says nothing about the platform of that name.
        if peer is not None and peer.platform == platform:
            if not peer.down:
                log.warning("%s cannot be reached: %s", platform.name, cause)
                peer.down_since = self._node.world.now()
                failover.watch(self._node, peer)
            peer.down = cause
        self._node.post_to_busy(Lost(platform, cause))

    def count(self, service: Service) -> None:
        """Brings the digests up to date with a service."""
        key, current = service.key, service.record.current
        state = current and (codec.digest(current), service.fault, *service.faults.items())
        counted = self._counted.get(key)
        if state == (counted and counted[0]):
            return
        if counted is not None:
            _, bucket, names = self._counted.pop(key)
            for name in names:
                peer = self.known[name]
                peer.toggle(bucket, *peer.entries[bucket].pop(key))
        if current is None:
            return
        me, route = self._node.me.name, current.fpr.platforms
        if key.head == me:
            faults = {each: service.faults.get(each.name, "") for each in route[1:]}
        else:
            position = current.fpr.position(me) or 0
            faults = dict.fromkeys((route[position - 1], *route[position + 1 : position + 2]), "")
            faults[route[0]] = service.fault
        name_bytes = codec.encode(key)
        bucket = hashlib.sha256(name_bytes).digest()[0] % BUCKETS
        for platform, fault in faults.items():
            peer = self._peer(platform)
            peer.platform = platform
            entry = _entry(name_bytes, current.stamp, fault), int.from_bytes(codec.digest(current))
            peer.entries[bucket][key] = entry
            peer.toggle(bucket, *entry)
        self._counted[key] = state, bucket, tuple(each.name for each in faults)

    def beat(self) -> None:
        """Starts sending digests, for good."""
        node = self._node
        node.world.call_later(INTERVAL, self.beat)
        now = node.world.now()
        for peer in list(self.known.values()):
            if any(peer.entries):
                peer.needed_at = now
            elif now - peer.needed_at > FORGOTTEN_AFTER:
                del self.known[peer.platform.name]
                continue
            if not peer.down and now - peer.heard_at > SILENT_AFTER:
                self.lost(peer.platform, f"silent for {SILENT_AFTER:g} s")
            self._send_digest(peer)

    def keys_shared_with(self, peer: Peer) -> list[ServiceKey]:
        return [key for bucket in peer.entries for key in bucket]

    def _send_digest(self, peer: Peer) -> None:
        sums, contents = (_SUMS.pack(*e) if any(e) else b"" for e in (peer.sums, peer.contents))
        digest = Digest(self._instance, sums, self._node.trouble, contents)
        self._node.world.send(peer.platform, digest)

    def take_digest(self, sender: Platform, digest: Digest) -> None:
        peer = self._peer(sender)
        if not {len(digest.buckets), len(digest.contents)} <= {0, _SUMS.size}:
            return
        peer.trouble = digest.trouble
        if digest.buckets:
            peer.needed_at = peer.heard_at
        has_restarted = peer.instance != digest.instance
        if has_restarted:
            peer.instance = digest.instance
            peer.differences.clear()
            self._send_digest(peer)
        theirs = _SUMS.unpack(digest.buckets) if digest.buckets else (0,) * BUCKETS
        # A release that sends no contents is not thought to differ in them.
        contents = _SUMS.unpack(digest.contents) if digest.contents else peer.contents
        for bucket in range(BUCKETS):
            sums = peer.sums[bucket] ^ peer.contents[bucket], theirs[bucket] ^ contents[bucket]
            if sums[0] == sums[1]:
                peer.differences.pop(bucket, None)
            elif self._is_due(peer, bucket, sums) or has_restarted:
                for key in list(peer.entries[bucket]):
                    self._repair(self._node.services[key], peer.platform)

    def _is_due(self, peer: Peer, bucket: int, sums: tuple[int, int]) -> bool:
        """A difference that changes is most likely a request under way, and is given time."""
        difference = peer.differences.setdefault(bucket, _Difference(_AGREED, due=2))
        difference.seen += 1
        stands, difference.sums = difference.sums == sums, sums
        if difference.seen < difference.due + (0 if stands else MAX_PAUSE):
            return False
        difference.due = difference.seen + min(difference.seen, MAX_PAUSE)
        return True

    def _repair(self, service: Service, platform: Platform) -> None:
        node, current = self._node, service.record.current
        if service.key.head == node.me.name:
            commit.tell(node, service, platform)
        elif service.key.head == platform.name:
            node.post(service, Repair())
        elif current is not None:
            node.world.send(platform, Offer(current))
