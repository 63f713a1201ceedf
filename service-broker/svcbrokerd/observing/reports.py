"""What platforms and peers say that they run. It is kept in memory: they say it again."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from flowsig.nslp.broker import News, Report
from flowsig.nslp.platform_api import ProbedLink
from svcbrokerd.domain import PartState


@dataclass
class PlatformReports:
    by_booking: dict[str, Report] = field(default_factory=dict)
    links: tuple[ProbedLink, ...] = ()
    heir_of: tuple[str, ...] = ()
    is_complete: bool = False
    heard_at: float = float("-inf")
    as_of: float = float("-inf")
    """The reports show all that happened before this time."""


@dataclass
class PeerReports:
    """What another provider says of the parts that it runs for us."""

    parts: dict[str, PartState] = field(default_factory=dict)
    is_complete: bool = False
    silence: str = ""
    """Why nothing is heard from it."""


class Reports:
    """The latest reports. Platforms and peers whose release makes none have no entry."""

    def __init__(self) -> None:
        self.platforms: dict[str, PlatformReports] = {}
        self.peers: dict[str, PeerReports] = {}
        self.changed_bookings: set[str] = set()
        self.changed_shares: set[str] = set()
        """The bookings of which only a platform after the head has said something new."""
        self.changed_parts: set[str] = set()
        self.connections = 0
        """Counts each time that a platform or a peer has begun, or ceased, to report."""

    def hear(self, platform: str, news: News | None) -> None:
        if news is None:
            self.connections += self.platforms.pop(platform, None) is not None
            return
        if news.is_first or platform not in self.platforms:
            self.platforms[platform] = PlatformReports()
        known = self.platforms[platform]
        if news.links is not None:
            known.links = news.links
        if news.heir_of is not None:
            known.heir_of = news.heir_of
        known.by_booking |= {each.booking: each for each in news.reports}
        gone = [known.by_booking.pop(booking, None) for booking in news.gone]
        for each in (*news.reports, *filter(None, gone)):
            is_head = each.key.head == platform or each.term
            changed = self.changed_bookings if is_head else self.changed_shares
            changed.add(each.booking)
        if not news.has_more:
            now = time.monotonic()
            self.connections += not known.is_complete
            known.is_complete, known.as_of, known.heard_at = True, known.heard_at, now

    def of(self, platform: str, booking: str) -> Report | None:
        known = self.platforms.get(platform)
        return known.by_booking.get(booking) if known else None

    def holders(self, booking: str) -> dict[str, Report]:
        """Returns each platform's report on a booking."""
        found = ((name, each.by_booking.get(booking)) for name, each in self.platforms.items())
        return {name: report for name, report in found if report}

    def coordinator(self, booking: str, members: Sequence[str]) -> str:
        """Names the platform that takes a booking's changes. Until a promotion, it is the first."""
        found = (report for name in members if (report := self.of(name, booking)))
        return max(((e.term, e.coordinator) for e in found if e.term), default=(0, members[0]))[1]

    def bookings(self) -> set[str]:
        return {booking for each in self.platforms.values() for booking in each.by_booking}
