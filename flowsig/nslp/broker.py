"""What a broker is asked for, what it knows of its domain, and what it answers.

A delay is one way, in milliseconds. A bandwidth is in Mbit/s. Processing is in cycles a second.
"""

from __future__ import annotations

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from flowsig.nslp.model import (
    DEFAULT_HEARTBEAT_MS,
    Direction,
    Expected,
    Interface,
    Platform,
    Pm,
    ServiceKey,
)
from flowsig.nslp.platform_api import ProbedLink

Method = Literal["auto", "midas", "distnse"]
Trait = Literal["addresses", "ports", "options", "payload"]
Objective = Literal["balance", "delay"]
ReplicaMode = Literal["standby", "active"]


class WantedPm(Struct, frozen=True, omit_defaults=True):
    """A PM of an intent's chain, which has no platform yet."""

    name: str
    type: str
    config: str = ""
    """A NAT without one gets the address of the place where it is put."""
    near: Literal["", "source", "destination"] = ""
    cycles: int = 0
    """The CPU cycles for each packet. With 0, the measured cost of its type counts."""

    def as_pm(self) -> Pm:
        """Returns it as a PM with the ports `in` and `out`, which a Click configuration knows as
        devices.
        """
        ports = (
            Interface(f"{self.name}:in", "in", Direction.INGRESS, number=1),
            Interface(f"{self.name}:out", "out", Direction.EGRESS, number=2),
        )
        return Pm(self.name, self.type, ports, self.config)


class Intent(Struct, frozen=True, omit_defaults=True):
    """Two end points and a chain."""

    service: str
    tenant: str
    source: str
    destination: str
    """The source and the destination are prefixes."""
    chain: tuple[WantedPm, ...] = ()
    only: str = ""
    """A filter that narrows the traffic between them."""
    bandwidth: float = 10.0
    packet_size: int = 1000
    """The mean packet size in bytes. With the bandwidth, it gives the packets a second."""
    most_delay: float | None = None
    objective: Objective = "balance"
    keeps: tuple[Trait, ...] = ()
    """What no middlebox that already stands on the way may change."""
    method: Method = "auto"
    """How providers are chosen, if the end points are not both in one domain."""
    expectations: tuple[Expected, ...] | None = None
    """What must hold of the service. None keeps the expectations in force."""
    confined_to: tuple[str, ...] = ()
    """The tenant's prefixes, once the tenant itself has sent it. Only the broker sets them."""
    encrypt: bool = False
    """All its tunnels go through WireGuard, in every domain."""
    replicas: int = 1
    """How many platforms run each stage between the head and the tail."""
    replica_mode: ReplicaMode = "standby"
    heartbeat_ms: int = DEFAULT_HEARTBEAT_MS

    def following(self, current: Intent | None) -> Intent:
        """Returns what is asked for, given that `current` is in force."""
        if self.expectations is None and current:
            return replace(self, expectations=current.expectations)
        return replace(self, expectations=self.expectations or None)


class Adjacency(Struct, frozen=True):
    """A platform of the same domain, or another provider, that a tunnel from a NIC reaches."""

    name: str
    delay: float = 1.0
    bandwidth: float = 10_000.0


class Attachment(Struct, frozen=True, omit_defaults=True):
    """A NIC that a platform offers."""

    nic: str
    address: str
    prefixes: tuple[str, ...] = ()
    """The end points behind it."""
    neighbours: tuple[Adjacency, ...] = ()
    providers: tuple[Adjacency, ...] = ()
    floating: tuple[str, ...] = ()
    """The addresses by which routers reach whichever of the platforms that offer them is active."""


class Registration(Struct, frozen=True, omit_defaults=True):
    """What a platform offers to brokers: its NICs, links and capacity."""

    platform: Platform
    attachments: tuple[Attachment, ...]
    capacity: float
    load: float = 0.0
    """What it uses for other work than the broker's services."""
    claim_addresses: tuple[str, ...] = ()
    claim_ports: tuple[tuple[int, int], ...] = ()
    passes: str = ""
    """If all traffic through the platform meets a middlebox, the filter that this lets pass."""
    changes: tuple[Trait, ...] = ()
    """What that middlebox changes."""
    service_address: str = ""
    service_port: int = 50001
    """The address and port of its Service-UNI. With no address, it is that of `platform`."""
    stated_load: float = 0.0
    """The load, if its configuration gives it. One that is measured is no reason to move."""


class Report(Struct, frozen=True, omit_defaults=True):
    """What a platform has of a service that a broker made."""

    booking: str
    key: ServiceKey
    version: int
    is_edited: bool = False
    health_error: str = ""
    """From the head: why the service is degraded."""
    term: int = 0
    coordinator: str = ""
    """After a promotion, the highest term that it has seen, and the platform that leads it."""


class News(Struct, frozen=True, omit_defaults=True):
    """How a platform's reports have changed since its last registration on this connection."""

    reports: tuple[Report, ...] = ()
    gone: tuple[str, ...] = ()
    """The bookings of which it has nothing any more."""
    is_first: bool = False
    """Whether these are the first news on the connection, so that earlier reports count no longer.
    """
    has_more: bool = False
    """The rest follows at once."""
    links: tuple[ProbedLink, ...] | None = None
    """All links that it probes, if those or their states have changed."""
    heir_of: tuple[str, ...] | None = None
    """All heads of which it is a replica, in any service, if those have changed."""


class Placed(Struct, frozen=True, omit_defaults=True):
    """A platform of a plan, with the PMs that it gets."""

    platform: str
    ingress: str
    egress: str
    """The NICs by which traffic enters and leaves."""
    pms: tuple[str, ...] = ()
    replicas: tuple[Placed, ...] = ()
    """The other platforms of its stage. They run the same PMs, and do not list them."""
    is_active: bool = False
    """Of a replica: it carries a part of the flows."""

    @property
    def stage(self) -> tuple[Placed, ...]:
        """This platform and its replicas."""
        return self, *self.replicas


class Part(Struct, frozen=True, omit_defaults=True):
    """One provider's part of a plan. Only the broker's own has platforms."""

    provider: str
    pms: tuple[str, ...] = ()
    route: tuple[Placed, ...] = ()
    delay: float = 0.0
    price: float = 0.0


class Plan(Struct, frozen=True, omit_defaults=True):
    """Where a broker puts a service: one part for each provider."""

    parts: tuple[Part, ...]
    reasons: tuple[str, ...] = ()
    """Why it is so, for the operator."""
