"""A domain's part of a service: what is asked for, what there is, and how it would be done."""

from collections.abc import Collection, Mapping
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from flowsig.nslp.broker import Objective, Part, Registration, ReplicaMode, Trait, WantedPm
from flowsig.nslp.model import DEFAULT_HEARTBEAT_MS, Expected


class Infeasible(Exception):
    """No plan meets a constraint. The text names it, and may name platforms and loads."""

    def __init__(self, constraint: str, text: str) -> None:
        super().__init__(text)
        self.constraint = constraint
        """One word that another provider may hear: end-point, path, bandwidth, capacity, ..."""


class Undecided(Exception):
    """It is not known yet how a change has ended. The broker goes on asking."""


class End(Struct, frozen=True, omit_defaults=True):
    """Where a segment begins or ends: at an end point's prefix, or at the border to a provider."""

    prefix: str = ""
    provider: str = ""


class Segment(Struct, frozen=True, omit_defaults=True):
    """What one domain is to do."""

    entry: End
    exit: End
    traffic: tuple[str, ...]
    """The filters that describe what comes in, after the PMs of earlier providers."""
    chain: tuple[WantedPm, ...]
    bandwidth: float
    packet_size: int
    most_delay: float | None = None
    objective: Objective = "balance"
    keeps: tuple[Trait, ...] = ()
    expectations: tuple[Expected, ...] = ()
    """Only where the segment is the whole service."""
    confined_to: tuple[str, ...] = ()
    """The prefixes that a packet's source must lie in when it leaves. Without any, no limit."""
    encrypt: bool = False
    """The tunnels within the domain go through WireGuard, and so do its borders."""
    replicas: int = 1
    replica_mode: ReplicaMode = "standby"
    heartbeat_ms: int = DEFAULT_HEARTBEAT_MS


KeyText = Annotated[str, Meta(pattern=r"\A([A-Za-z0-9+/]{43}=)?\Z")]
Port = Annotated[int, Meta(ge=0, le=65535)]


class Border(Struct, frozen=True, omit_defaults=True):
    """The other provider's end of a tunnel between two domains."""

    address: str
    tunnel_id: int
    secret: Annotated[str, Meta(pattern=r"\A([0-9a-f]{16})?\Z")] = ""
    """Without one the border is open."""
    own_key: KeyText = ""
    peer_key: KeyText = ""
    peer_port: Port = 0
    """With the public keys of both ends, and the port of the other's, it is encrypted."""


class Usage(Struct, frozen=True):
    """What a segment takes, or what all bookings take together."""

    cycles: dict[str, float] = {}
    """The cycles a second on each platform."""
    bandwidth: dict[str, float] = {}
    """The Mbit/s on each link, by the name that `planning` gives it."""
    blocks: dict[str, float] = {}
    """1 for each block of ports that a NAT was given."""


NOTHING = Usage()


Hop = tuple[str, str, str]
"""A link as one end names it: that platform, its NIC, and the other platform."""


class View(NamedTuple):
    """A domain at one moment."""

    provider: str
    platforms: Mapping[str, Registration]
    """The platforms that are alive and not drained."""
    booked: Usage
    granted: Usage = NOTHING
    """What the service in hand has already. It may keep that, however little is free now."""
    outdated: Collection[str] = ()
    """The platforms whose release cannot confine a broker's service."""
    dead_links: Collection[Hop] = ()
    """The links that answer no probe, or did not when they were last used."""
    tolerated_links: Collection[Hop] = ()
    """Dead ones that a replica may keep, if no other platform can take its place."""


class Solution(Struct, frozen=True):
    """How a domain would do a segment."""

    part: Part
    usage: Usage
    chain: tuple[WantedPm, ...]
    """The PMs, with the configurations that were left to the broker filled in."""
    entry_address: str
    exit_address: str
    """The addresses of the first ingress and the last egress, which a border's peer needs."""
    leaving: tuple[str, ...]
    """The filters that describe what goes out."""
    reasons: tuple[str, ...] = ()


Revision = Annotated[str, Meta(pattern=r"\A[0-9a-f]{0,32}\Z")]
"""Names a version of a service across providers. It is empty until the first change."""


class PartState(Struct, frozen=True):
    """All that a provider tells another of the part that it runs for it."""

    health: Literal["active", "degraded", "broken", "absent"]
    """A part is broken if it passes nothing, and only a new path would help."""
    revision: Revision = ""
