"""Anti-entropy: peers exchange digests of the services that they have in common, once a second.

A digest is also the heartbeat. Where two differ, each side repeats what it knows of the services
in that bucket. docs/protocol.md has the format.
"""

import hashlib
import struct

from flowsig.nslp import codec
from flowsig.nslp.model import Platform, ServiceKey, Term, rank
from flowsig.nslp.nni import Abilities, Digest, Offer
from signald.protocol.core.environment import Environment
from signald.protocol.core.events import Repair
from signald.protocol.core.state import Service, participants
from signald.protocol.core.table import ServiceTable
from signald.protocol.head import commit
from signald.protocol.peers import BUCKETS, Difference, Peer, Peers
from signald.protocol.status import Status

INTERVAL = 1.0
SILENT_AFTER = 3.5 * INTERVAL
FORGOTTEN_AFTER = 30.0
MAX_PAUSE = 32
"""At most this many digests pass before a lasting difference is acted on again."""

_SUMS = struct.Struct(f"!{BUCKETS}Q")


def _entry(key: bytes, live: int, fault: str, term: Term | None) -> int:
    data = key + live.to_bytes(8) + fault.encode()
    if term:
        data += term.number.to_bytes(8) + term.coordinator.name.encode()
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


class Digests:
    """Keeps the sums for each peer up to date, sends them, and acts on those that it receives."""

    def __init__(
        self, env: Environment, me: str, table: ServiceTable, peers: Peers, status: Status
    ) -> None:
        self._env, self._me, self._table, self._peers, self._status = env, me, table, peers, status
        self._instance = env.random_bits(62) + 1
        self._counted: dict[ServiceKey, tuple[object, int, tuple[str, ...]]] = {}
        """For each service: its state when it was last counted, its bucket, and its peers."""

    def update(self, service: Service) -> None:
        """Brings the digests up to date with a service."""
        key, current = service.key, service.record.current
        state = current and (
            codec.digest(current),
            rank(service.record.term),
            service.share.fault,
            *service.at_head.faults.items(),
        )
        counted = self._counted.get(key)
        if state == (counted and counted[0]):
            return
        if counted is not None:
            _, bucket, names = self._counted.pop(key)
            for name in names:
                peer = self._peers.known[name]
                peer.toggle(bucket, *peer.entries[bucket].pop(key))
        if current is None:
            return
        me, head = self._me, service.record.coordinator
        if head == me:
            others = participants([current], me)
            faults = {each: service.at_head.faults.get(each.name, "") for each in others}
        else:
            position, members = current.position(me) or 0, current.members
            near = (*members[:position][-1:], *members[position + 1 :][:1])
            faults = {each: "" for stage in near for each in stage}
            listed = (each for each in current.platforms if each.name == head)
            faults[next(listed, service.record.head)] = service.share.fault
        name_bytes = codec.encode(key)
        bucket = hashlib.sha256(name_bytes).digest()[0] % BUCKETS
        for platform, fault in faults.items():
            peer = self._peers.peer(platform)
            peer.platform = platform
            summed = _entry(name_bytes, current.stamp, fault, service.record.term)
            entry = summed, int.from_bytes(codec.digest(current))
            peer.entries[bucket][key] = entry
            peer.toggle(bucket, *entry)
        self._counted[key] = state, bucket, tuple(each.name for each in faults)

    def send_periodically(self) -> None:
        """Sends digests now and once a second, and finds peers that are silent or unused."""
        self._env.call_later(INTERVAL, self.send_periodically)
        now = self._env.now()
        for peer in list(self._peers.known.values()):
            if any(peer.entries):
                peer.needed_at = now
            elif now - peer.needed_at > FORGOTTEN_AFTER:
                del self._peers.known[peer.platform.name]
                continue
            if not peer.down and now - peer.heard_at > SILENT_AFTER:
                self._peers.lost(peer.platform, f"silent for {SILENT_AFTER:g} s")
            self._send_digest(peer)

    def _send_digest(self, peer: Peer) -> None:
        sums, contents = (_SUMS.pack(*e) if any(e) else b"" for e in (peer.sums, peer.contents))
        error, abilities = self._status.platform_error, self._status.abilities_of(self._me)
        digest = Digest(self._instance, sums, error, contents, abilities)
        self._env.send(peer.platform, digest)

    def take(self, sender: Platform, digest: Digest) -> None:
        """Compares a peer's digest, and repairs the services in each bucket that differs."""
        peer = self._peers.peer(sender)
        if not {len(digest.buckets), len(digest.contents)} <= {0, _SUMS.size}:
            return
        peer.platform_error = digest.trouble
        if digest.buckets:
            peer.needed_at = peer.heard_at
        has_restarted = peer.instance != digest.instance
        if has_restarted:
            peer.instance, peer.abilities = digest.instance, None
            peer.differences.clear()
            self._send_digest(peer)
        if peer.abilities is None:
            peer.abilities_since = peer.heard_at
        # Without trouble, only the first release tells none.
        peer.abilities = digest.abilities or (peer.abilities if digest.trouble else Abilities())
        theirs = _SUMS.unpack(digest.buckets) if digest.buckets else (0,) * BUCKETS
        # A release that sends no contents is not thought to differ in them.
        contents = _SUMS.unpack(digest.contents) if digest.contents else peer.contents
        if list(theirs) == peer.sums and list(contents) == peer.contents:
            peer.differences.clear()
            return
        for bucket in range(BUCKETS):
            sums = peer.sums[bucket] ^ peer.contents[bucket], theirs[bucket] ^ contents[bucket]
            if sums[0] == sums[1]:
                peer.differences.pop(bucket, None)
            elif self._is_due(peer, bucket, sums) or has_restarted:
                for key in list(peer.entries[bucket]):
                    self._repair(self._table.services[key], peer.platform)

    def _is_due(self, peer: Peer, bucket: int, sums: tuple[int, int]) -> bool:
        """Returns whether to act on a difference now.

        One that keeps changing is most likely a request under way, and is given time. One that
        stays is acted on less and less often.
        """
        difference = peer.differences.setdefault(bucket, Difference())
        difference.seen += 1
        stands, difference.sums = difference.sums == sums, sums
        if difference.seen < difference.due + (0 if stands else MAX_PAUSE):
            return False
        difference.due = difference.seen + min(difference.seen, MAX_PAUSE)
        return True

    def _repair(self, service: Service, platform: Platform) -> None:
        """Tells a peer what this platform knows of a service, in the way that its role allows."""
        current = service.record.current
        if service.record.coordinator == self._me:
            commit.tell(self._env, service, platform)
        elif service.record.coordinator == platform.name:
            self._table.post(service, Repair())
        elif current is not None:
            self._env.send(platform, Offer(current))
