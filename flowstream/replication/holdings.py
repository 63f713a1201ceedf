"""What the replicator's thread knows of the shares. The main thread hands it over unchanging."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from flowsig.nslp.model import ServiceKey
from flowsig.nslp.platform_api import Replica
from flowstream.replicas.paths import Flag, Topology
from flowstream.replication.messages import Name
from flowstream.replication.stores import Store


@dataclass(frozen=True, eq=False)
class Holding:
    """The flow state of one share."""

    key: ServiceKey
    stamp: int
    topology: int
    me: Replica
    siblings: tuple[Replica, ...]
    stores: dict[bytes, tuple[Name, Store]]
    """By the origin that their notices have."""
    leases: dict[Path, str]
    """The pins of its NATs' leases, each with the name of its PM."""


class Service:
    """The flow state of all generations of a service."""

    def __init__(self, holdings: Iterable[Holding]) -> None:
        self.holdings = sorted(holdings, key=lambda each: -each.stamp)
        self.key, self.topology = self.holdings[0].key, self.holdings[0].topology
        self.siblings = {e.platform: e for held in self.holdings[::-1] for e in held.siblings}
        self.leases = {pin for held in self.holdings for pin in held.leases}

    @cached_property
    def stores(self) -> list[tuple[Name, Store]]:
        """Each table once, the newest generation's first."""
        found: dict[object, tuple[Name, Store]] = {}
        for held in self.holdings:
            for name, store in held.stores.values():
                found.setdefault(store.identity, (name, store))
        return list(found.values())

    @property
    def all_stores(self) -> Iterator[Store]:
        return (store for held in self.holdings for _, store in held.stores.values())

    @cached_property
    def identity(self) -> frozenset[object]:
        return frozenset(store.identity for _, store in self.stores)

    def counterparts(self, name: Name) -> Iterator[tuple[Name, Store]]:
        """Yields the tables of the PM with that name and type, or else with that place and type."""
        alike = [each for each in self.stores if each[0].type == name.type]
        named = [each for each in alike if each[0].pm == name.pm]
        return iter(named or (each for each in alike if each[0].ordinal == name.ordinal))

    def find(self, name: Name) -> Store | None:
        found = self.counterparts(name)
        return next(
            (s for own, s in found if (own.table, own.form) == (name.table, name.form)), None
        )


class Holdings:
    """All services with flow state here, and who carries their traffic."""

    def __init__(self) -> None:
        self.services: dict[ServiceKey, Service] = {}
        self.by_origin: dict[bytes, dict[ServiceKey, tuple[Name, Store]]] = {}
        """A table has a second name while its PM moves."""
        self.topologies: dict[int, Topology] = {}
        """The probes' thread keeps these up to date."""
        self.silent: dict[ServiceKey, set[int]] = {}
        """The shares that leave no notices. The main thread keeps these up to date."""
        self.following: set[ServiceKey] = set()
        """The services of which this replica has only a copy of those that carry traffic."""

    @property
    def pause(self) -> float:
        """Seconds between two rounds over all services, which must not hold the probes up."""
        return 0.05 + 0.0005 * len(self.services)

    def put(self, key: ServiceKey, holdings: tuple[Holding, ...]) -> None:
        if earlier := self.services.pop(key, None):
            for origin in (each for held in earlier.holdings for each in held.stores):
                del self.by_origin[origin][key]
                if not self.by_origin[origin]:
                    del self.by_origin[origin]
        if holdings:
            self.services[key] = Service(holdings)
        for held in holdings:
            for origin, named in held.stores.items():
                self.by_origin.setdefault(origin, {})[key] = named

    def shared_with(self, platform: str, key: ServiceKey) -> Service | None:
        service = self.services.get(key)
        return service if service and platform in service.siblings else None

    def carries(self, service: Service) -> bool:
        topology = self.topologies.get(service.topology)
        return topology is not None and topology.me in carriers(topology)

    def leads(self, service: Service) -> bool:
        """Whether this replica carries the traffic, is sure of that, and notices all changes."""
        topology = self.topologies.get(service.topology)
        is_sure = topology is not None and not topology.states[topology.me].flags & Flag.BEHIND
        return is_sure and self.carries(service) and service.key not in self.silent


def carriers(topology: Topology) -> tuple[str, ...]:
    """Names the replicas of this platform's stage that carry traffic."""
    return topology.path[topology.places[topology.me][0]]
