"""Judges a share without taking anything for it, for `svcmgrd plan`.

The dry runs of one batch are also judged against each other. What they would take is noted here,
apart from what real shares have taken, so a plan never stands in the way of a set-up.
"""

from collections.abc import Callable

from flowsig.fpr.batches import Batches
from flowsig.nslp import platform_api as api
from flowsig.nslp.model import ServiceKey
from flowstream.ends.roles import EndShare
from flowstream.maps.classifier import Overlaps
from flowstream.maps.nics import check_use
from flowstream.programs.enums import Listening
from flowstream.shares import host_ports
from flowstream.shares.appliances import Appliances
from flowstream.shares.claims import Claims
from flowstream.shares.installer import Shares
from flowstream.shares.share import InstalledShare, blaming, check_tunnel_ids


class _Batch:
    """What the shares of one batch would take."""

    def __init__(self, appliances: Appliances) -> None:
        self._overlaps, self._claims, self._appliances = Overlaps(), Claims(), appliances
        self._nics: dict[str, tuple[int, Listening]] = {}
        self._borders: dict[int, list[InstalledShare]] = {}
        self.ends: list[tuple[ServiceKey, EndShare]] = []

    def take(self, share: InstalledShare) -> None:
        """Adds a share, or raises Refusal if it conflicts with an earlier one or with itself."""
        borders = {each: self._borders.setdefault(each, []) for each in share.borders}
        check_tunnel_ids(share, lambda number: borders.get(number, ()))
        for users in borders.values():
            users.append(share)
        for claim in share.claims:
            self._claims.check(claim, share.key)
            self._claims.take(claim, share.key, share.number)
        for position, interface in enumerate(share.plan.interfaces):
            wanted = share.listening(position)[1]
            number, use = self._nics.setdefault(interface.nic, (len(self._nics), wanted))
            with blaming(interface):
                check_use(interface.nic, use, wanted)
                for entry in share.entries_at(position, number):
                    self._overlaps.check(entry)
                    self._overlaps.add(entry)
        self._appliances.reserve(share)
        if share.end:
            self.ends.append((share.key, share.end))


class DryRuns:
    """Holds the batches that are under way."""

    def __init__(self, shares: Shares, new_appliances: Callable[[], Appliances]) -> None:
        self._shares = shares
        self.batches = Batches(lambda: _Batch(new_appliances()))

    def check(self, share: InstalledShare, request: api.DryRun, now: float) -> None:
        """Raises Refusal if the share could not be installed."""
        tenant = "" if request.share.by_admin else share.key.tenant
        without, batch = frozenset(request.without), self.batches.get(tenant, request.batch, now)
        self._shares.check(share, without)
        if share.end:
            self._shares.ends.check(share.key, share.end, without, batch.ends)
        if request.share.by_admin:
            host_ports.reserve(share.claims, is_dry_run=True)
        batch.take(share)
