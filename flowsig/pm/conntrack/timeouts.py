"""How long an idle connection is remembered."""

from __future__ import annotations

from typing import NamedTuple

from flowsig.pm import arguments as a

KEYWORDS = "UDP_TIMEOUT TCP_TIMEOUT TCP_TRANSITORY_TIMEOUT ICMP_TIMEOUT"

_MAX_SECONDS = 30 * 86400


class Timeouts(NamedTuple):
    """A PM's time-outs in seconds. `udp` is also for every protocol that has none of its own."""

    udp: int = 300
    tcp: int = 5 * 86400
    tcp_transitory: int = 0
    """The time-out while a connection opens or closes. With 0, each state has Linux's own."""
    icmp: int = 60
    tcp_closed: int = 0
    """Replaces `tcp_transitory` after a FIN in each direction, or a reset."""

    def overridden(self, arguments: a.Arguments) -> Timeouts:
        """Returns these time-outs, with those that a configuration gives in their place."""
        named = zip(KEYWORDS.split(), self._fields, self, strict=False)
        return self._replace(**{to: arguments.get(name, _timeout, was) for name, to, was in named})

    def __str__(self) -> str:
        transitory = self.tcp_transitory or "10 to 120"
        return (
            f"forget UDP after {self.udp} s, ICMP after {self.icmp} s, and TCP after {self.tcp} s"
            f" ({transitory} s while it opens or closes)"
        )


def seconds(text: str) -> int:
    """Reads a time, and rounds it up."""
    whole = -(-a.time(text) // a.SECOND)
    if whole > _MAX_SECONDS:
        raise a.expected("at most 30 days", text)
    return whole


def _timeout(text: str) -> int:
    if not (whole := seconds(text)):
        raise a.expected("a time of a second or more", text)
    return whole
