"""What is checked by which way, what may not be, and the verdict on each."""

import contextlib
import secrets
from collections.abc import Collection, Iterable
from ipaddress import ip_address, ip_network
from typing import NamedTuple

from flowsig.compiler import headers as h
from flowsig.fpr.health import Verdict
from flowsig.nslp.platform_api import Check
from flowsig.pipeline.plan import ShareInterface
from flowstream.host.network import IpAddress
from flowstream.shares.health.askers import Port, Request

TICK = 0.05
"""Seconds. All else is counted in ticks, so a daemon that was held up accuses nobody."""
_INTERVAL, _RETRY, _SILENCE, _FIRST_SILENCE, _HTTP_PATIENCE = 5, 2, 12, 16, 40
_RISE = 3
"""So many answers bring back what was down."""


class Way(NamedTuple):
    """A check as it leaves by one egress. Services with the same share its questions."""

    check: Check
    nic: str
    own: IpAddress
    hop: IpAddress

    @classmethod
    def by(cls, egress: ShareInterface, check: Check) -> "Way":
        address = ip_address(check.address)
        hops = (each for each in egress.next_hops if each.version == address.version)
        return cls(check, egress.nic, egress.address, next(hops, address))


def objection(check: Check, prefixes: Collection[str] | None, guarded: Collection[int]) -> str:
    """Says why a tenant with these prefixes may not have this checked, or returns ""."""
    address = ip_address(check.address)
    if address.is_multicast or address.is_unspecified or getattr(address, "ipv4_mapped", None):
        return "is no unicast address"
    if prefixes is None:
        return ""
    if address.is_link_local or not any(address in ip_network(each) for each in prefixes):
        return "is outside the tenant's prefixes"
    return "has a port that no tenant may send to" if check.port in guarded else ""


def is_hosts(way: Way, own: Iterable[tuple[IpAddress, int]]) -> bool:
    """Whether the host itself would get it. It takes all that is sent by way of its own address."""
    ends = {ip_address(way.check.address), way.hop}
    return any(end.is_loopback or end.is_unspecified for end in ends) or any(
        end.version == address.version and not (int(end) ^ int(address)) >> end.max_prefixlen - bits
        for address, bits in own
        for end in ends
    )


class Target:
    """The questions along one Way. Any answer counts, so a round trip may outlast the interval."""

    def __init__(self, way: Way) -> None:
        self.way, self.address = way, ip_address(way.check.address)
        self.token = secrets.randbits(32)
        self.holders: set[int] = set()
        self.verdict = Verdict.UNKNOWN
        self._silent = self._answers = self._sent = 0
        self._unasked = _INTERVAL
        self._requests: list[Request] = []

    def hear(self, port: Port, source: IpAddress | None) -> None:
        self._count_answer()
        if self.way.check.kind == "tcp" and source:
            ends = source, self.address, self.way.check.port
            port.send(port.segment(*ends, self.token + 1, h.TCP_RST), self.way.hop)

    def tick(self, port: Port | None, source: IpAddress | None) -> None:
        """Judges, and asks if that is due. A NIC that is gone or has no address is silent."""
        if self.verdict is Verdict.UNCHECKED:
            return
        self._follow_requests()
        self._silent += 1
        self._unasked += 1
        if self._silent > (_SILENCE if self.verdict else _FIRST_SILENCE):
            self.verdict, self._answers = Verdict.DOWN, 0
        is_overdue = self._silent > _INTERVAL and self.verdict is not Verdict.DOWN
        pause = _RETRY if is_overdue and self.way.check.kind != "http" else _INTERVAL
        if self._unasked >= pause and port and source:
            self._unasked = 0
            self._ask(port, source)

    def forbid(self, is_forbidden: bool) -> None:
        if is_forbidden != (self.verdict is Verdict.UNCHECKED):
            self.verdict, self._silent = Verdict.UNCHECKED if is_forbidden else Verdict.UNKNOWN, 0
            self.close()

    def close(self) -> None:
        while self._requests:
            self._requests.pop().close()

    def _count_answer(self) -> None:
        self._silent, self._answers = 0, self._answers + 1
        if not self.verdict or (self.verdict is Verdict.DOWN and self._answers >= _RISE):
            self.verdict = Verdict.UP

    def _ask(self, port: Port, source: IpAddress) -> None:
        check, self._sent = self.way.check, self._sent + 1
        if check.kind == "http":
            with contextlib.suppress(OSError):
                self._requests.append(Request(self.way.nic, source, check))
        elif check.kind == "tcp":
            syn = port.segment(source, self.address, check.port, self.token, h.TCP_SYN)
            port.send(syn, self.way.hop)
        else:
            port.send(port.ping(source, self.address, self.token, self._sent), self.way.hop)

    def _follow_requests(self) -> None:
        for each in list(self._requests):
            if each.advance():
                self._count_answer()
            if each.is_over or each.age > _HTTP_PATIENCE:
                each.close()
                self._requests.remove(each)
