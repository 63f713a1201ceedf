"""Tells each peer how the parts that are held for it fare, and hears the same of ours."""

import asyncio
import contextlib
import logging
import secrets
from collections import OrderedDict, defaultdict
from itertools import takewhile

from svcbrokerd.domain import Infeasible, PartState
from svcbrokerd.observing import conditions
from svcbrokerd.observing.conditions import ABSENT, Condition
from svcbrokerd.observing.reports import PeerReports, Reports
from svcbrokerd.providers import messages as m
from svcbrokerd.providers.links import PATIENCE, Links
from svcbrokerd.store.records import Booking

HOLD_SECONDS = 2.0
"""An answer comes at least this often, so that silence means something."""
FIRST_PAUSE, MAX_PAUSE = 0.25, 4.0
"""Seconds before a peer that has failed is asked again."""
SHORTEST_PAUSE = 0.05
MAX_KNOWN = 1_000_000
"""The most parts that one peer may report."""
MAX_ABSENT = 10_000
"""Of parts that are gone, so many are remembered for a peer that has not heard of it."""

log = logging.getLogger(__name__)


def is_unknown_request(error: Infeasible) -> bool:
    """Whether a refusal is that of an earlier release, which does not know the request."""
    return error.constraint == "message"


class _Feed:
    def __init__(self) -> None:
        self.id, self.position, self.absent = secrets.token_hex(16), 0, 0
        self.parts: OrderedDict[str, tuple[int, PartState]] = OrderedDict()
        """Each part's state with the position of its last change, in that order."""
        self.changed = asyncio.Event()

    def note(self, part: str, state: PartState) -> None:
        if self.parts.get(part, (0, ABSENT))[1] == state:
            return
        self.position += 1
        self.parts[part] = self.position, state
        self.parts.move_to_end(part)
        self.absent += state == ABSENT
        if self.absent > MAX_ABSENT:
            self.parts = OrderedDict(
                (k, each) for k, each in self.parts.items() if each[1] != ABSENT
            )
            self.id, self.absent = secrets.token_hex(16), 0
        self.changed.set()
        self.changed = asyncio.Event()


class Feeds:
    def __init__(self) -> None:
        self._feeds: defaultdict[str, _Feed] = defaultdict(_Feed)

    def note(self, booking_id: str, booking: Booking | None, condition: Condition) -> None:
        part, _, peer = booking_id.partition("@")
        if peer:
            self._feeds[peer].note(part, conditions.state_of_part(booking, condition))

    async def answer(self, peer: str, request: m.Watch) -> m.Parts:
        feed = self._feeds[peer]
        if (request.feed, request.position) == (feed.id, feed.position):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HOLD_SECONDS):
                    await feed.changed.wait()
        since = request.position if request.feed == feed.id else 0
        new = list(takewhile(lambda each: each[1][0] > since, reversed(feed.parts.items())))
        page, has_more = new[::-1][: m.MAX_PARTS], len(new) > m.MAX_PARTS
        position = page[-1][1][0] if has_more else feed.position
        return m.Parts(feed.id, position, {part: state for part, (_, state) in page}, has_more)


async def watch(peer: str, links: Links, reports: Reports) -> None:
    """Keeps `reports` up to date with what the peer says, until it is cancelled."""
    request, pause = m.Watch(), FIRST_PAUSE
    reports.peers[peer] = PeerReports()
    while True:
        try:
            news = await links.call(peer, request, m.Parts, HOLD_SECONDS + PATIENCE)
        except Infeasible as error:
            if is_unknown_request(error):
                reports.peers.pop(peer, None)
            else:
                reports.peers[peer] = PeerReports(silence=str(error))
            request = m.Watch()
            await asyncio.sleep(pause)
            pause = min(2 * pause, MAX_PAUSE)
            continue
        if news.feed != request.feed:
            reports.changed_parts.update(reports.peers.get(peer, PeerReports()).parts)
            reports.peers[peer] = PeerReports()
        known = reports.peers[peer]
        for part, state in news.parts.items():
            known.parts[part] = state
            if state == ABSENT:
                del known.parts[part]
        if len(known.parts) > MAX_KNOWN:
            log.warning("%s reports more than %d parts", peer, MAX_KNOWN)
            reports.peers[peer] = PeerReports(silence="it reports too many parts")
            news = m.Parts(secrets.token_hex(16), 0, {})
            await asyncio.sleep(MAX_PAUSE)
        known.is_complete |= not news.has_more
        reports.changed_parts.update(news.parts)
        request, pause = m.Watch(news.feed, news.position), FIRST_PAUSE
        # A peer that answers at once must not keep this broker busy.
        await asyncio.sleep(SHORTEST_PAUSE)
