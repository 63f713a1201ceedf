"""Tracks which share each appliance serves, and whether probes still come through it.

The verdict is in the PM's table, so it stands while the daemon is down.
"""

import contextlib
import logging
import socket
import struct
import time
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from flowsig.checksum import checksum
from flowsig.middleboxes.external import External, Pair
from flowsig.nslp.model import ServiceKey
from flowsig.pipeline.errors import Refusal
from flowsig.text import quoted
from flowstream.host.netlink import number, u32
from flowstream.maps.nics import Nics
from flowstream.maps.pins import Pins
from flowstream.programs import layout
from flowstream.programs.appliance import PROBE_MAC
from flowstream.shares.loader import ChainLoader
from flowstream.shares.share import InstalledShare

log = logging.getLogger(__name__)


def _probe() -> bytes:
    """Builds a UDP packet to the discard port, which takes the same path as real traffic."""
    payload = b"flowsig health probe"
    udp = struct.pack(">4H", 9, 9, 8 + len(payload), 0) + payload
    addresses = socket.inet_aton("169.254.102.1") + socket.inet_aton("169.254.102.2")
    start = struct.pack(">BBHHHBB", 0x45, 0, 20 + len(udp), 0, 0, 64, socket.IPPROTO_UDP)
    # No station has the destination, so a bridge floods it.
    ethernet = PROBE_MAC[:-1] + b"\0" + PROBE_MAC + b"\x08\x00"
    return ethernet + start + checksum(start + addresses).to_bytes(2) + addresses + udp


_PROBE = _probe()


@dataclass(slots=True, eq=False)
class _Appliance:
    nics: tuple[str, ...]
    users: dict[InstalledShare, int] = field(default_factory=dict)
    """The generations of one service that use it, each with the position of its PM."""
    is_down: bool | None = None
    due: float = 0.0
    answers: tuple[int, ...] = ()
    misses: tuple[int, ...] = (0, 0)
    """Like `answers`, it has an item for each direction."""

    def served(self) -> tuple[InstalledShare, External]:
        share = max(self.users, key=lambda each: each.is_active)
        return share, self.module(share)

    def module(self, share: InstalledShare) -> External:
        module = share.plan.modules[self.users[share]]
        assert isinstance(module, External)
        return module


class Appliances:
    def __init__(self, pins: Pins, nics: Nics, chains: ChainLoader) -> None:
        self._pins, self._nics, self._chains = pins, nics, chains
        self._by_nics: dict[tuple[str, ...], _Appliance] = {}
        self._socket: socket.socket | None = None

    def reserve(self, share: InstalledShare) -> None:
        for position, pair in _pairs(share):
            self._check_pair(share, pair)
            self._by_nics.setdefault(pair, _Appliance(pair)).users[share] = position

    def check(self, share: InstalledShare, without: Container[ServiceKey]) -> None:
        """Refuses as `reserve` would, if the services in `without` were gone."""
        for _, pair in _pairs(share):
            self._check_pair(share, pair, without)

    def _check_pair(
        self, share: InstalledShare, pair: tuple[str, ...], without: Container[ServiceKey] = ()
    ) -> None:
        for other in self._by_nics.values():
            common = set(other.nics) & set(pair)
            if common and next(iter(other.users)).key not in without:
                _check_shared(other, share, pair, min(common))

    def write(self, share: InstalledShare) -> None:
        """Sends what comes out of the share's appliances into the service's active generation."""
        for appliance in self._of(share):
            if appliance.is_down is None:
                with self._chains.tables_of(share, appliance.users[share]) as own:
                    appliance.is_down = appliance.nics in appliance.module(share).down(own)
        for appliance in self._of(share):
            self._write_verdict(appliance)
            self._write_dispatch(appliance)

    def release(self, share: InstalledShare) -> None:
        for appliance in self._of(share):
            del appliance.users[share]
            if appliance.users:
                self._write_dispatch(appliance)
                continue
            del self._by_nics[appliance.nics]
            for name in appliance.nics:
                self._pins[layout.APPLIANCES].discard(self._key(name))

    def probe(self) -> float | None:
        """Sends the probes that are due, and returns the seconds until the next.

        Misses are counted and not timed, so a daemon that was busy declares no appliance down.
        """
        now = time.monotonic()
        for appliance in self._by_nics.values():
            if appliance.due <= now:
                module = appliance.served()[1]
                appliance.due = now + module.interval / 10**9
                self._judge(appliance, module.misses)
                for name in appliance.nics:
                    self._send(name)
        return min((each.due - now for each in self._by_nics.values()), default=None)

    def faults(self) -> dict[InstalledShare, str]:
        found: dict[InstalledShare, str] = {}
        for appliance in self._by_nics.values():
            for share in appliance.users if appliance.is_down else ():
                module = appliance.module(share)
                down, which = self._down(module), "appliance"
                fate = "passes it by" if module.fails_open else "is dropped"
                if len(module.pairs) > 1:
                    names = " and ".join(into for into, _ in down)
                    which += f"{'s' * (len(down) > 1)} behind {names}"
                    fate = "goes to the others" if len(down) < len(module.pairs) else fate
                cause = f"no probe comes through the {which} of PM {quoted(module.pm.name)}"
                found[share] = f"{cause}; traffic {fate}"
        return found

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()

    def _of(self, share: InstalledShare) -> list[_Appliance]:
        found = (self._by_nics.get(pair) for _, pair in _pairs(share))
        return [each for each in dict.fromkeys(found) if each and share in each.users]

    def _key(self, nic: str) -> bytes:
        return u32(self._nics.by_name[nic].number)

    def _write_dispatch(self, appliance: _Appliance) -> None:
        share, _ = appliance.served()
        for interface in share.plan.interfaces:
            if (comeback := interface.comeback) is not None and interface.nic in appliance.nics:
                dispatch = share.dispatch(comeback.interface)
                row = layout.APPLIANCE.pack(dispatch=dispatch, start=comeback.start)
                self._pins[layout.APPLIANCES][self._key(interface.nic)] = row

    def _write_verdict(self, appliance: _Appliance) -> None:
        for share, position in appliance.users.items():
            with self._chains.tables_of(share, position) as own:
                appliance.module(share).set_down(own, self._down(appliance.module(share)))

    def _down(self, module: External) -> list[Pair]:
        found = (self._by_nics.get(each) for each in module.pairs)
        return [each.nics for each in found if each and each.is_down]

    def _judge(self, appliance: _Appliance, max_misses: int) -> None:
        probes, before = self._pins[layout.PROBES], appliance.answers
        appliance.answers = tuple(number(probes.get(self._key(n)) or b"") for n in appliance.nics)
        if not before:
            return
        counts = zip(before, appliance.answers, appliance.misses, strict=True)
        appliance.misses = tuple(0 if old != new else missed + 1 for old, new, missed in counts)
        is_down = max(appliance.misses) >= (1 if appliance.is_down else max_misses)
        if is_down != appliance.is_down:
            appliance.is_down = is_down
            self._write_verdict(appliance)
            state = "down" if is_down else "up"
            log.warning("the appliance behind %s is %s", " and ".join(appliance.nics), state)

    def _send(self, nic: str) -> None:
        # A probe that cannot be sent is one that is missed.
        with contextlib.suppress(OSError):
            if self._socket is None:
                self._socket = socket.socket(
                    socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK
                )
            self._socket.sendto(_PROBE, (nic, 0))


def _pairs(share: InstalledShare) -> Iterator[tuple[int, Pair]]:
    for position, module in enumerate(share.plan.modules):
        if isinstance(module, External):
            yield from ((position, each) for each in module.pairs)


def _check_shared(
    other: _Appliance, share: InstalledShare, nics: tuple[str, ...], nic: str
) -> None:
    owner = next(iter(other.users)).key
    if owner != share.key:
        who = owner if owner.tenant == share.key.tenant else "another tenant's service"
        raise Refusal(f"the appliance behind {nic} serves {who}")
    if share in other.users:
        raise Refusal(f"two PMs have their appliance behind {nic}")
    if other.nics != nics:
        raise Refusal(f"{nic} is paired otherwise in the running service: take that PM out first")
