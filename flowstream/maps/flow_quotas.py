"""Divides SENT_FLOWS among the tenants that have a contested reply match.

A flow has no time-out, so in the end each tenant fills its quota. The quotas therefore shrink as
tenants come, and together always leave enough for one more.
"""

from collections.abc import Set

from flowstream.host.netlink import u32
from flowstream.maps.pins import Pins
from flowstream.programs import layout

_MAX_AT_ONCE = 8192


class FlowQuotas:
    def __init__(self, pins: Pins) -> None:
        self._flows, self._turns = pins[layout.SENT_FLOWS], pins[layout.FLOW_TURNS]
        self._counts = pins[layout.FLOW_COUNTS]
        self._tenants: Set[bytes] = set(self._counts)
        self._needs_look = True
        self._surplus: list[bytes] = []

    @property
    def quota(self) -> int:
        """The number of flows that each tenant may have. It is a power of two."""
        share = layout.SENT_FLOWS.capacity >> len(self._tenants).bit_length()
        return min(share, layout.SENT_FLOWS_A_TENANT)

    def share_among(self, tenants: Set[bytes]) -> None:
        earlier, quota, self._tenants = self._tenants, self.quota, tenants
        for tenant in tenants - earlier:
            self._counts[tenant] = u32(0)
        for tenant in earlier - tenants:
            self._counts.discard(tenant)
        if self.quota < quota or not earlier <= tenants:
            self._needs_look = True
            self.sweep()

    def sweep(self) -> None:
        """Forgets some flows that are beyond a quota, or of a tenant that has none any more."""
        if self._needs_look:
            self._needs_look = False
            self._surplus = [key for key, _ in self._turns.items() if self._is_surplus(key)]
        for key in self._surplus[-_MAX_AT_ONCE:]:
            if self._is_surplus(key) and (row := self._turns.get(key)):
                self._forget(row)
                self._turns.discard(key)
        del self._surplus[-_MAX_AT_ONCE:]

    def _is_surplus(self, key: bytes) -> bool:
        tenant, place = key[:8], int.from_bytes(key[8:], "little")
        return place >= self.quota or tenant not in self._tenants

    def _forget(self, row: bytes) -> None:
        """Deletes the flow of a ring's row, unless the flow has since taken a later turn."""
        noted = layout.FLOW_TURN.unpack(row)
        if found := self._flows.get(noted["flow"]):
            sender = layout.SENDER.unpack(found)
            if (sender["owner"], sender["turn"]) == (noted["owner"], noted["turn"]):
                self._flows.discard(noted["flow"])
