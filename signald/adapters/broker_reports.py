"""Reports to brokers what this platform has of their services. Only changes are sent."""

from itertools import islice

from flowsig.nslp.broker import News, Report
from flowsig.nslp.model import rank
from flowsig.nslp.platform_api import ProbedLink
from signald.protocol.node import SignallingNode
from signald.uni.event_log import MAX_TEXT_LENGTH, EventLog

MAX_REPORTS = 1000
"""One message holds at most this many, so that it stays far below the limit of a request."""
FRESH_SECONDS = 0.05
"""One pass over the services serves all brokers for this long."""


class Reporter:
    """Lists the services here that a broker owns, with their versions and health."""

    def __init__(self, node: SignallingNode, events: EventLog) -> None:
        self._node, self._events = node, events
        self._reports: dict[str, Report] = {}
        self._made_at = float("-inf")
        self.heir_of: tuple[str, ...] = ()
        """The heads that this platform could take over from, as of the last `reports`."""

    @property
    def links(self) -> tuple[ProbedLink, ...]:
        return self._node.reconciler.links

    def reports(self) -> dict[str, Report]:
        """Returns the reports by booking, in the same dictionary for as long as none changes."""
        node = self._node
        if node.env.now() - self._made_at < FRESH_SECONDS:
            return self._reports
        self._events.review()
        degraded, made, me, heads = self._events.degraded, {}, node.me.name, set()
        for key, service in node.services.items():
            record, current = service.record, service.record.current
            if record.heirs and current and current.position(me) == 0:
                heads.add(record.coordinator)
            if current is None or (owner := current.owner) is None:
                continue
            is_degraded = degraded and key in degraded and record.coordinator == me
            cause = node.status.degraded_cause(service)[:MAX_TEXT_LENGTH] if is_degraded else ""
            made[owner.booking] = Report(
                owner.booking, key, owner.version, owner.is_edited, cause, *rank(record.term)
            )
        self._made_at, self.heir_of = node.env.now(), tuple(sorted(heads - {me}))
        if made != self._reports:
            self._reports = made
        return self._reports


class Feed:
    """Remembers what one broker has been told on one connection."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._told: dict[str, Report] | None = None
        self._links: tuple[ProbedLink, ...] = ()
        self._heir_of: tuple[str, ...] = ()

    def news(self) -> News:
        """Returns what has changed since the last call, or the first part of it."""
        reports, told, is_first = self._reporter.reports(), self._told or {}, self._told is None
        links = None if self._links == self._reporter.links else self._reporter.links
        heir_of = None if self._heir_of == self._reporter.heir_of else self._reporter.heir_of
        self._links, self._heir_of = self._reporter.links, self._reporter.heir_of
        if reports is self._told:
            return News(links=links, heir_of=heir_of)
        differing = (each for booking, each in reports.items() if told.get(booking) != each)
        changed = tuple(islice(differing, MAX_REPORTS))
        gone = tuple(islice(told.keys() - reports.keys(), MAX_REPORTS))
        has_more = MAX_REPORTS in (len(changed), len(gone))
        self._told = reports
        if has_more:
            self._told = told | {each.booking: each for each in changed}
            for booking in gone:
                del self._told[booking]
        return News(changed, gone, is_first, has_more, links, heir_of)
