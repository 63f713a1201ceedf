"""Keeps DNS in step with the attract-dns actions of the services that stand here."""

from __future__ import annotations

from typing import TYPE_CHECKING

from flowsig.nslp.model import ActionKind, ServiceKey
from flowsig.nslp.nni import DnsName
from signald.protocol.state import DNS_REFUSAL, Progress, Service

if TYPE_CHECKING:
    from signald.protocol.node import Node


class Names:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._users: dict[tuple[str, str], set[ServiceKey]] = {}
        """Services may share a name and an address, and differ in their ports."""

    def _wanted(self, service: Service) -> tuple[DnsName, ...]:
        current = service.record.current
        position = current.fpr.position(self._node.me.name) if current else None
        if current is None or position is None or not service.loaded.get(current.stamp):
            return ()
        fpro = current.fpr.fpros[position]
        return tuple(
            DnsName(
                each.hostname.lower().rstrip("."), fpro.interface(each.interface).address, each.ttl
            )
            for each in fpro.actions_of(ActionKind.ATTRACT_DNS)
        )

    def converge(self, service: Service) -> None:
        """Call once the platform is in step."""
        # A change to the record while the head writes the next one would be lost.
        if DNS_REFUSAL in service.refusals or service.draft is not None:
            return
        wanted, published = self._wanted(service), service.record.published
        if wanted == published == service.names:
            return
        for name in published:
            users = self._users.get((name.hostname, name.address), set())
            users.discard(service.key)
            if not users:
                self._users.pop((name.hostname, name.address), None)
        for name in wanted:
            self._users.setdefault((name.hostname, name.address), set()).add(service.key)
        stale = tuple(
            each for each in published if (each.hostname, each.address) not in self._users
        )

        def updated(cause: str) -> None:
            service.asking = False
            if cause:
                service.refusals[DNS_REFUSAL] = (cause, "")
            else:
                service.names = wanted
                service.change(published=wanted)
            self._node.post(service, Progress())

        # On record before it is in DNS, so that it is taken out again whatever happens.
        service.change(published=tuple(dict.fromkeys(published + wanted)))
        service.asking = service.urgent = True
        self._node.world.update_dns(wanted, stale, updated)
