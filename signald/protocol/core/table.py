"""The services that this platform knows, and the queue of their events."""

from collections import deque
from collections.abc import Callable, Iterable

from flowsig.nslp.model import Platform, ServiceKey
from flowsig.nslp.nni import Record
from signald.protocol.core.bounded import BoundedMap
from signald.protocol.core.events import Event
from signald.protocol.core.state import DiskState, Phase, Service

_AT_REST = (Phase.IDLE, Phase.FOLLOWING)


class ServiceTable:
    """Holds the services, and passes their events to `handle`, one at a time and each to its end.

    A deleted service stays for a while as a tombstone, so that a late message cannot revive it.
    `erase` removes its record from the disk when it is finally dropped.
    """

    def __init__(
        self, me: str, handle: Callable[[Service, Event], None], erase: Callable[[ServiceKey], None]
    ) -> None:
        self._me, self._handle, self._erase = me, handle, erase
        self.services: dict[ServiceKey, Service] = {}
        # Dictionaries serve as sets here, for their order: a simulation must repeat exactly.
        self.busy: dict[Service, None] = {}
        """The services that are in the middle of a request or a vote."""
        self.unsettled: dict[Service, None] = {}
        self.with_expectations: dict[Service, None] = {}
        """The services that this platform heads, and that have expectations."""
        self.inherited: dict[Service, None] = {}
        """The services that this platform coordinates since a promotion."""
        self.presuming: dict[Service, None] = {}
        """The services that presume one of their replicas dead."""
        self._tombstones: BoundedMap[ServiceKey, Service] = BoundedMap()
        self._events: deque[tuple[Service, Event]] = deque()
        self._is_handling = False

    def service(self, key: ServiceKey, head: Platform) -> Service:
        """Returns the service with this key, and adds an empty one if there is none."""
        service = self.services.get(key)
        if service is None:
            record, phase = (
                Record(key, head),
                Phase.IDLE if key.head == self._me else Phase.FOLLOWING,
            )
            service = self.services[key] = Service(record, phase, DiskState(record))
        return service

    def coordinator(self, key: ServiceKey) -> str:
        """Names the platform whose word counts on the service, as far as is known here."""
        return self.services[key].record.coordinator if key in self.services else key.head

    def is_decided(self, key: ServiceKey) -> bool:
        """Returns whether this platform knows of any decision on the service."""
        return key in self.services and bool(self.services[key].record.decided)

    def post(self, service: Service, event: Event) -> None:
        """Handles an event now or, if another is being handled, after that one."""
        self._events.append((service, event))
        if self._is_handling:
            return
        self._is_handling = True
        try:
            while self._events:
                service, event = self._events.popleft()
                if self.services.get(service.key) is service:
                    self._handle(service, event)
        finally:
            self._is_handling = False

    def post_to(self, services: Iterable[Service], event: Event) -> None:
        for service in list(services):
            self.post(service, event)

    def index(self, service: Service, is_unsettled: bool) -> None:
        """Files a service under the groups that it now belongs to, and drops it if it is over."""
        record, share, is_busy = service.record, service.share, service.phase not in _AT_REST
        leads = record.coordinator == self._me
        has_expectations = leads and any(each.expectations for each in service.routes)
        if record.term:
            _mark(self.inherited, service, leads)
        _mark(self.presuming, service, bool(record.presumed_dead))
        _mark(self.busy, service, is_busy)
        _mark(self.unsettled, service, is_unsettled)
        _mark(self.with_expectations, service, has_expectations)
        if is_busy or is_unsettled or record.generations or share.loaded or share.asking:
            self._tombstones.discard(record.key)
        elif not (record.decided or service.floor or record.term):
            # Nothing ever came of it, so it must not push the tombstone of a deletion out.
            del self.services[record.key]
        elif oldest := self._tombstones.put(record.key, service, is_trivial=not record.number):
            del self.services[oldest.key]
            self.inherited.pop(oldest, None)
            self.presuming.pop(oldest, None)
            self._erase(oldest.key)


def _mark(group: dict[Service, None], service: Service, belongs: bool) -> None:
    if belongs:
        group[service] = None
    else:
        group.pop(service, None)
