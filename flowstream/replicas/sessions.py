"""The probes of one link, and the verdict on it."""

import secrets
import time
from typing import NamedTuple

from flowstream.host.network import Endpoint
from flowstream.maps.interfaces import InterfaceRow

MISSES = 3
"""So many probes in a row without an answer mean that a link is down."""
FIRST_ANSWER_SECONDS = 1.0
"""The peer gets this long to load its own share."""
HOLD_DOWN, MAX_HOLD_DOWN, CALM_AFTER = 1.0, 30.0, 60.0
"""Seconds for which a link that is back is avoided. They double while it flaps."""


class Link(NamedTuple):
    """The way from one of a share's interfaces to one platform at the other end."""

    position: int
    step: int
    """1 if it leads to the next stage, -1 if to the one before, and 0 if to an end's sibling."""
    platform: str
    row: InterfaceRow

    @property
    def for_probes(self) -> InterfaceRow:
        return probe_row(self.row.endpoint)


def probe_row(endpoint: Endpoint) -> InterfaceRow:
    """Describes the row by which probes and their answers leave."""
    return InterfaceRow(endpoint, endpoint.address.packed, False, False, (), 0, False, False)


class Session:
    """Counts missed probes rather than time, so that a sender that was held up accuses nobody."""

    def __init__(self, link: Link, is_up: bool = True, is_steady: bool = True) -> None:
        self.link, self.key = link, link.for_probes.key
        self.token = secrets.randbits(64)
        self.holders: set[int] = set()
        self.sent = self.answered = 0
        self._misses = 0 if is_up else MISSES
        self._began = time.monotonic()
        self._steady_at = 0.0 if is_steady else self._began + HOLD_DOWN
        self._hold_down, self._failed_at = HOLD_DOWN, -CALM_AFTER

    @property
    def is_up(self) -> bool:
        return self._misses < MISSES

    @property
    def is_heard(self) -> bool:
        """Whether the latest probe was answered."""
        return bool(self.answered) and not self._misses

    @property
    def is_steady(self) -> bool:
        return self.is_up and time.monotonic() >= self._steady_at

    def judge(self, answered: int) -> bool:
        """Takes the number of the latest answer, once for each probe. Returns whether it is new.

        Any new answer counts, so a round trip may take longer than the time between two probes.
        """
        now, is_new = time.monotonic(), answered > self.answered
        if is_new:
            if not self.is_up and (self.answered or self._steady_at):
                self._steady_at = now + self._hold_down
            self.answered, self._misses = answered, 0
        elif self.answered or now > self._began + FIRST_ANSWER_SECONDS:
            self._misses += 1
            if self._misses == MISSES:
                has_flapped = now < self._failed_at + CALM_AFTER
                doubled = min(2 * self._hold_down, MAX_HOLD_DOWN)
                self._hold_down, self._failed_at = doubled if has_flapped else HOLD_DOWN, now
        return is_new

    @property
    def silence(self) -> str:
        """Tells the operator that the link is down."""
        ends = self.link.row.endpoint
        where = f"{ends.address} to {ends.peer} on {ends.nic}"
        kind = "tunnel" if self.link.step else "link"
        return f"its {kind} to {self.link.platform} ({where}) answers no probe"
