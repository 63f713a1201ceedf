"""The configuration of a GIST node."""

from dataclasses import dataclass

from flowsig.gist.api import MAX_PAYLOAD

NSLP_ID = 32704
"""Flowsig's NSLP id is the first of the range for private use (RFC 5971, §9)."""


@dataclass(frozen=True, slots=True)
class Config:
    """A node's name and port, with its timers and limits. Times are in seconds, sizes in bytes."""

    name: str
    port: int
    """The node listens on this port for both UDP and TCP."""
    secure: bool = True
    nslp_id: int = NSLP_ID

    first_retransmission: float = 0.1
    """A Query is first repeated after this time, which then doubles up to `max_retransmission`."""
    max_retransmission: float = 0.5
    handshake_time: float = 3.0
    hold_time: float = 3.0
    """An association is dead when its peer has been silent for this long."""
    validity_time: float = 30.0
    """Routing state expires after this time unless it is refreshed."""

    max_peers: int = 1024
    max_connections: int = 2048
    max_unconfirmed: int = 256
    max_associations_per_name: int = 16
    max_queued_per_peer: int = 4 * MAX_PAYLOAD
    max_queued: int = 16 * MAX_PAYLOAD
    max_half_received: int = 16 * MAX_PAYLOAD
    max_datagrams_per_source: int = 200
    """At most this many datagrams from one address are answered in a second."""

    def __post_init__(self) -> None:
        if not 0 < len(self.name.encode()) < 256:
            raise ValueError("a node's name must have 1 to 255 bytes")
