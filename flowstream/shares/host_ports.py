"""Tells each NAT that shares the host's address which ports the host's own sockets have."""

import time

from flowsig.compiler.ir.types import index_key
from flowsig.pattern.names import TCP, UDP
from flowsig.pm import host_ports
from flowstream.host import ports
from flowstream.programs.enums import DispatchFlag
from flowstream.shares.loader import ChainLoader
from flowstream.shares.share import InstalledShare

_MIN_PAUSE, _PAUSE_A_SECOND_OF_WORK = 0.9, 50


def reserve_claimed(share: InstalledShare) -> None:
    """Keeps the host from drawing the ports that an administrator's NAT has of its address."""
    claimed = (each for claim in share.claims if claim.is_implied for each in claim.ports or ())
    spans = [span for protocol, span in claimed if protocol in (TCP, UDP)]
    if spans and DispatchFlag.MAY_REACH_HOST in share.flags:
        ports.reserve(spans)


class HostPorts:
    """Keeps the table HOST_PORTS of each PM that has one."""

    def __init__(self, chains: ChainLoader) -> None:
        self._chains = chains
        self._shares: set[InstalledShare] = set()
        self._row, self._due = b"", 0.0

    def take(self, share: InstalledShare) -> None:
        if any(each.shares_ports for each in share.plan.modules):
            self._shares.add(share)
            self.follow()
            self._write(share)

    def release(self, share: InstalledShare) -> None:
        self._shares.discard(share)

    def follow(self) -> None:
        """Reads the host's sockets anew, if that is due."""
        started = time.monotonic()
        if not self._shares or started < self._due:
            return
        earlier, self._row = self._row, host_ports.row_of(ports.in_use())
        now = time.monotonic()
        self._due = now + max(_MIN_PAUSE, (now - started) * _PAUSE_A_SECOND_OF_WORK)
        for share in self._shares if self._row != earlier else ():
            self._write(share)

    def _write(self, share: InstalledShare) -> None:
        for position, module in enumerate(share.plan.modules):
            if module.shares_ports:
                with self._chains.tables_of(share, position) as own:
                    own.put(host_ports.HOST_PORTS, index_key(0), self._row)
