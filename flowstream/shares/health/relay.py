"""Carries verdicts from the tail to a balancer on an earlier platform, hop by hop.

Each platform puts what it knows into ADVERTS, where the one before fetches it by a tunnel's probe.
So verdicts need no port of their own, and are as safe as the tunnel.
"""

import hashlib
import secrets
from collections.abc import Collection

from flowsig.bpf.programs import Program
from flowstream.maps.pins import Pins
from flowstream.programs import layout
from flowstream.programs.answers import probes
from flowstream.shares.share import InstalledShare

_PATIENCE = 20
"""A platform that has left so many questions unanswered has no say."""


class Relay:
    """One share's advert, and its questions to the next stage. A verdict is a byte."""

    def __init__(self, pins: Pins, sender: Program, share: InstalledShare) -> None:
        self._pins, self._sender, self._size = pins, sender, len(share.checks)
        key = share.key
        name = repr((key.head, key.tenant, key.service, key.flow, share.stamp)).encode()
        # It is odd, and the number of a topology is even.
        self._number = int.from_bytes(hashlib.sha256(name).digest()[:8]) | 1
        self._links = {secrets.randbits(64): each for each in share.links if each.step > 0}
        self._sent = 0
        for token in self._links:
            pins[layout.ANSWERS][_key(token)] = bytes(layout.ANSWER.size)

    @property
    def has_peers(self) -> bool:
        return bool(self._links)

    def tell(self, verdicts: bytes) -> None:
        row = verdicts.ljust(layout.LINK_STATES.size, b"\0")
        self._pins[layout.ADVERTS][_key(self._number)] = row

    def ask(self) -> None:
        self._sent += 1
        for token, link in self._links.items():
            way = link.for_probes.key
            self._sender.run(probes.frame(way, self._number, token, self._sent, self._size))

    def heard(self, carrying: Collection[str]) -> list[bytes]:
        """Returns the verdicts of the next stage's replicas that carry traffic, or else of all."""
        found = {}
        for token, link in self._links.items():
            row = self._pins[layout.ANSWERS].get(_key(token)) or b""
            if int.from_bytes(row[:8], "little") > max(self._sent - _PATIENCE, 0):
                found[link.platform] = row[8 : 8 + self._size]
        return [found[each] for each in carrying if each in found] or list(found.values())

    def close(self) -> None:
        self._pins[layout.ADVERTS].discard(_key(self._number))
        for token in self._links:
            self._pins[layout.ANSWERS].discard(_key(token))


def _key(number: int) -> bytes:
    return number.to_bytes(8, "little")
