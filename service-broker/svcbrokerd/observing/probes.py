"""What the platforms' probes tell of the data path, which may differ from what daemons do."""

import logging
from collections.abc import Collection, Mapping

from svcbrokerd.domain import Hop
from svcbrokerd.observing.reports import PlatformReports

AVOIDED_SECONDS = 30.0
"""Nobody probes a link that all services have left, so it is tried again after this long."""

log = logging.getLogger(__name__)


class Probes:
    """Knows which links are dead, and which lost platforms still answer in their kernels."""

    def __init__(self, dead_after: float) -> None:
        self._dead_after = dead_after
        self.dead_links = frozenset[Hop]()
        self.forwarding = frozenset[str]()
        self._silent: dict[Hop, tuple[float, float]] = {}
        """When each link was first and last said to be down."""

    def review(
        self, platforms: Mapping[str, PlatformReports], lost: Collection[str], now: float
    ) -> bool:
        """Takes the latest reports, and returns whether a verdict has changed."""
        states = {
            (name, link.nic, link.platform): link.is_up
            for name, reports in platforms.items()
            if name not in lost
            for link in reports.links
        }
        down = {hop for hop, is_up in states.items() if not is_up}
        # One end alone may be left with a share that the other has dropped, or not loaded yet.
        pairs = {hop[::2] for hop in down}
        silent = {hop for hop in down if hop[::-2] in pairs}
        self._silent |= {hop: (self._silent.get(hop, (now,))[0], now) for hop in silent}
        # A lost platform is to blame for its links, and gets them back when it returns.
        self._silent = {
            hop: (first, last)
            for hop, (first, last) in self._silent.items()
            if hop[0] not in lost and hop[2] not in lost and not states.get(hop)
            if hop in silent or (hop in self.dead_links and now < last + AVOIDED_SECONDS)
        }
        dead = (
            hop for hop, (first, last) in self._silent.items() if last > first + self._dead_after
        )
        probed = {peer for _, _, peer in states if peer in lost}
        before = self.dead_links, self.forwarding
        self.dead_links = frozenset(dead)
        self.forwarding = frozenset(probed.difference(peer for _, _, peer in down))
        for platform, nic, peer in sorted(self.dead_links - before[0]):
            log.warning("the link from %s of %s to %s is dead", nic, platform, peer)
        return before != (self.dead_links, self.forwarding)
