"""The domain's platforms, as this broker hears them. Each tells every broker, twice a second."""

import asyncio
import contextlib
import ipaddress
import logging
import time

import msgspec
from msgspec.structs import replace

from flowsig import pattern
from flowsig.nslp.broker import News, Registration, Report
from flowsig.nslp.broker_api import HEARTBEAT, MAX_FIGURE
from svcbrokerd.observing.probes import Probes
from svcbrokerd.observing.reports import Reports
from svcbrokerd.store import Store, StoreError

PREFIX = "platforms/"
SILENT_AFTER = 3 * HEARTBEAT
"""After this much silence a platform's services count as degraded, though they are not moved yet.
"""

log = logging.getLogger(__name__)


def validation_error(registration: Registration) -> str:
    """Says what is wrong with a registration.

    One platform's mistake must not upset all planning.
    """
    figures = [registration.capacity, registration.load, registration.stated_load]
    try:
        ipaddress.ip_address(registration.platform.address)
        ipaddress.ip_address(registration.service_address or registration.platform.address)
        prefixes = list(registration.claim_addresses)
        for nic in registration.attachments:
            for address in (nic.address, *nic.floating):
                ipaddress.ip_address(address)
            prefixes += nic.prefixes
            for each in (*nic.neighbours, *nic.providers):
                figures += each.delay, each.bandwidth
        if registration.passes:
            pattern.parse_filter(registration.passes)
        for prefix in prefixes:
            ipaddress.ip_network(prefix)
    except ValueError as error:
        return str(error)
    ports = [registration.platform.port, registration.service_port]
    ports += (port for pair in registration.claim_ports for port in pair)
    if not all(0 < port < 65_536 for port in ports):
        return "a port is not 1 to 65535"
    if not registration.capacity or not all(0 <= each <= MAX_FIGURE for each in figures):
        return "a capacity, load, delay or bandwidth is out of range"
    return ""


class Registry:
    """Knows what each platform offers, and which ones are silent or lost."""

    def __init__(self, store: Store, lost_after: float) -> None:
        self._store, self.lost_after = store, lost_after
        self.known: dict[str, Registration] = {}
        self.lost: set[str] = set()
        self.silent: set[str] = set()
        self.reports, self.probes = Reports(), Probes(lost_after)
        self.changes = 0
        """Counts the changes to what is offered, and to which platforms and links are lost."""
        self._heard_at: dict[str, float] = {}
        self._unsaved: set[str] = set()
        self._started = self._reviewed = time.monotonic()

    async def load(self) -> None:
        """Reads the stored registrations.

        Those platforms count as alive until they have had time to speak.
        """
        self._started = self._reviewed = time.monotonic()
        for entry in (await self._store.items(PREFIX)).values():
            registration = msgspec.json.decode(entry.value, type=Registration)
            self.known[registration.platform.name] = registration
            self._heard_at[registration.platform.name] = self._started + HEARTBEAT
        self.changes += 1

    @property
    def is_warm(self) -> bool:
        """Whether every running platform has had the time to find this broker."""
        return time.monotonic() >= self._started + 2 * HEARTBEAT

    @property
    def outdated(self) -> set[str]:
        """The platforms that make no reports, and so may run an earlier release."""
        return self.known.keys() - self.reports.platforms.keys()

    async def warm(self) -> None:
        while not self.is_warm:
            await asyncio.sleep(0.01)

    def hear(self, registration: Registration, news: News | None = None) -> None:
        name = registration.platform.name
        before = self.known.get(name)
        self.known[name] = registration
        if before is None or replace(before, load=registration.load) != registration:
            log.info("%s has registered", name)
            self._unsaved.add(name)
            self.changes += 1
        if name in self.lost:
            log.info("%s is back", name)
            self.lost.remove(name)
            self.changes += 1
        self.silent.discard(name)
        self._heard_at[name] = time.monotonic()
        self.reports.hear(name, news)

    def is_gone(self, name: str) -> bool:
        return name in self.lost or name not in self.known

    def is_dead(self, name: str) -> bool:
        """Whether it is gone, and not known to forward all the same."""
        return self.is_gone(name) and name not in self.probes.forwarding

    def holders(self, booking: str) -> dict[str, Report]:
        """The living platforms that say that they have a share of it."""
        found = self.reports.holders(booking)
        return {name: report for name, report in found.items() if name not in self.lost}

    def silence(self, name: str) -> float:
        return max(time.monotonic() - self._heard_at[name], 0)

    def review(self) -> None:
        """Finds who is lost. Call it many times a second."""
        now = time.monotonic()
        pause, self._reviewed = now - self._reviewed, now
        for name in self.known.keys() - self.lost:
            if pause > HEARTBEAT:
                # It was this broker that did not listen.
                self._heard_at[name] = min(self._heard_at[name] + pause, now)
            elif now - self._heard_at[name] > self.lost_after:
                log.warning("%s is lost: silent for %g s", name, self.lost_after)
                self.lost.add(name)
                self.changes += 1
            elif now - self._heard_at[name] > SILENT_AFTER:
                self.silent.add(name)
        self.changes += self.probes.review(self.reports.platforms, self.lost, now)

    async def save(self) -> None:
        with contextlib.suppress(StoreError):
            for name in list(self._unsaved):
                registration = self.known[name]
                await self._store.commit({}, {PREFIX + name: msgspec.json.encode(registration)})
                if self.known[name] == registration:
                    self._unsaved.remove(name)
