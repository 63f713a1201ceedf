"""The results of a trace, which scripts may use."""

from dataclasses import dataclass
from typing import Any, Literal

from flowtrace.packet import Packet


@dataclass(frozen=True)
class Change:
    """One changed field. `old` is None if it was added, and `new` if it was removed."""

    field: str
    old: Any
    new: Any


@dataclass(frozen=True)
class Hop:
    """One probe, and the reply to it."""

    ttl: int
    sent: Packet
    address: str | None = None
    """It is None if the hop is silent."""
    rtt_ms: float | None = None
    kind: str | None = None
    """The kind of the reply, such as `time exceeded` or `SYN+ACK`."""
    reply: Packet | None = None
    quote: Packet | None = None
    quoted: Literal["full", "partial", "short", "damaged"] | None = None
    changes: tuple[Change, ...] = ()
    """All changes since the probe was sent, wherever they were made."""
    is_last: bool = False
    """The probe ended here for another reason than its TTL."""
    labels: tuple[int, ...] = ()
    mtu: int | None = None

    def change(self, field: str) -> Change | None:
        return next((each for each in self.changes if each.field == field), None)


@dataclass(frozen=True)
class Finding:
    """Something happened after hop `after` looked at the probe, and before hop `by` did."""

    kind: Literal["changed", "added", "removed", "nat", "proxy", "firewall"]
    field: str
    after: int
    """0 is this host."""
    by: int
    old: Any = None
    new: Any = None
    inferred_from: str | None = None
    """The evidence in words, or None for what was seen in a quote."""


@dataclass(frozen=True)
class Trace:
    source: str
    destination: str
    probe: str
    hops: tuple[Hop, ...]
    findings: tuple[Finding, ...]
    nat_tested_to: int
    """The last hop whose quote passed the test for a NAT that restores quotes; 0 for none."""

    @property
    def answer(self) -> Hop | None:
        """The last hop, if the destination answered there, or something did in its name."""
        last = self.hops[-1] if self.hops else None
        if last and last.is_last and (last.address == self.destination or last.quoted is None):
            return last
        return None
