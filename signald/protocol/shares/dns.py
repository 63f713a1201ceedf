"""Keeps DNS in step with the attract-dns actions of the services that run here."""

from flowsig.fpr.standby import fpro_of
from flowsig.nslp.model import ActionKind, ServiceKey
from flowsig.nslp.nni import DnsName
from signald.protocol.core.environment import Environment
from signald.protocol.core.events import DnsUpdated
from signald.protocol.core.state import DNS_REFUSAL, Service
from signald.protocol.core.table import ServiceTable


class DnsPublisher:
    """Adds a service's names to DNS, and removes each when no service has it any more."""

    def __init__(self, env: Environment, me: str, table: ServiceTable) -> None:
        self._env, self._me, self._table = env, me, table
        self._users: dict[tuple[str, str], set[ServiceKey]] = {}
        """The services that use each name and address. Several may, with different ports."""

    def _wanted(self, service: Service) -> tuple[DnsName, ...]:
        current = service.record.current
        position = current.position(self._me) if current else None
        if current is None or position is None or not service.share.loaded.get(current.stamp):
            return ()
        fpro = fpro_of(current.fpr, self._me)
        return tuple(
            DnsName(
                each.hostname.lower().rstrip("."), fpro.interface(each.interface).address, each.ttl
            )
            for each in fpro.actions_of(ActionKind.ATTRACT_DNS)
        )

    def converge(self, service: Service) -> None:
        """Starts an update if DNS differs from the record. Call it once the shares are in step."""
        # A change to the record while the head writes the next one would be lost.
        if DNS_REFUSAL in service.share.refusals or service.at_head.draft is not None:
            return
        wanted, published = self._wanted(service), service.record.published
        if wanted == published == service.share.names:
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

        # The name goes on record first, so that it is taken out of DNS even after a crash.
        service.change(published=tuple(dict.fromkeys(published + wanted)))
        service.share.asking = service.disk.urgent = True
        self._env.update_dns(
            wanted, stale, lambda cause: self._table.post(service, DnsUpdated(wanted, cause))
        )


def take_update(_: object, service: Service, event: DnsUpdated) -> None:
    """Notes the names that DNS now has, or its refusal."""
    service.share.asking = False
    if event.cause:
        service.share.refusals[DNS_REFUSAL] = (event.cause, "")
    else:
        service.share.names = event.names
        service.change(published=event.names)
