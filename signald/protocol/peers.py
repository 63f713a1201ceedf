"""The other platforms that this one deals with, and whether they can be reached."""

import logging
from collections.abc import Callable

from msgspec import Struct, field

from flowsig.nslp.model import Platform, ServiceKey
from flowsig.nslp.nni import Abilities
from signald.protocol.core.environment import Environment
from signald.protocol.core.events import Lost, Repair
from signald.protocol.core.table import ServiceTable

BUCKETS = 64

log = logging.getLogger(__name__)


class Difference(Struct):
    """A bucket in which a peer's digests differ: how, how often so far, and when to act next."""

    sums: tuple[int, int] = (0, 0)
    seen: int = 0
    due: int = 2


class Peer(Struct):
    """Another platform. `Digests` keeps the fields from `entries` on."""

    platform: Platform
    heard_at: float
    needed_at: float
    down: str = ""
    """Why it cannot be reached, or ""."""
    down_since: float = 0.0
    entries: list[dict[ServiceKey, tuple[int, int]]] = field(
        default_factory=lambda: [{} for _ in range(BUCKETS)]
    )
    """By bucket, what each service in common adds to `sums` and to `contents`."""
    sums: list[int] = field(default_factory=lambda: [0] * BUCKETS)
    contents: list[int] = field(default_factory=lambda: [0] * BUCKETS)
    differences: dict[int, Difference] = field(default_factory=dict)
    instance: int = 0
    """A number that changes whenever the peer's signald starts."""
    platform_error: str = ""
    """What the peer says is wrong with its controller or its disk."""
    abilities: Abilities | None = None
    """None until this instance of the peer has told them."""
    abilities_since: float = 0.0

    def toggle(self, bucket: int, entry: int, content: int) -> None:
        """Adds an entry to a bucket's sums, or takes it out again."""
        self.sums[bucket] ^= entry
        self.contents[bucket] ^= content


class Peers:
    """Knows which peers are down, and tells the services when one goes or comes back."""

    def __init__(self, env: Environment, me: str, table: ServiceTable) -> None:
        self._env, self._me, self._table = env, me, table
        self.known: dict[str, Peer] = {}
        self.on_down: Callable[[Peer], None] = lambda _: None

    def peer(self, platform: Platform) -> Peer:
        """Returns the entry for a platform, and adds one if there is none."""
        now = self._env.now()
        peer = self.known.get(platform.name)
        if peer is None:
            peer = self.known[platform.name] = Peer(platform, now, now)
        return peer

    def is_down(self, platform: Platform) -> bool:
        peer = self.known.get(platform.name)
        return peer is not None and bool(peer.down) and peer.platform == platform

    def worth_trying(self, platform: Platform) -> bool:
        """Returns whether to send to a peer, and notes that it is still needed.

        A peer that is down gets only digests, until it answers one.
        """
        self.peer(platform).needed_at = self._env.now()
        return not self.is_down(platform)

    def error(self, name: str) -> str:
        """Returns what is wrong with a peer as a whole, or ""."""
        peer = self.known.get(name)
        if peer is None:
            return ""
        if peer.down:
            return f"the link from {self._me} to {name} is down: {peer.down}"
        return peer.platform_error and f"{name}: {peer.platform_error}"

    def heard(self, platform: Platform) -> None:
        """Notes a sign of life. If the peer was down, unsettled services try again at once."""
        peer = self.peer(platform)
        peer.heard_at = self._env.now()
        if peer.down:
            log.info("%s is back", platform.name)
            peer.down, peer.platform = "", platform
            self._table.post_to(self._table.unsettled, Repair())

    def lost(self, platform: Platform, cause: str) -> None:
        """Marks a peer as down, and tells the services that may be waiting for it."""
        peer = self.known.get(platform.name)
        # A mistyped address in one request says nothing about the platform of that name.
        if peer is not None and peer.platform == platform:
            if not peer.down:
                log.warning("%s cannot be reached: %s", platform.name, cause)
                peer.down_since = self._env.now()
                self.on_down(peer)
            peer.down = cause
        self._table.post_to(self._table.busy, Lost(platform, cause))
